"""Generates text: from a prompt or a conversation to tokens, through the model, and back."""

import dataclasses
import functools
import time
from collections.abc import Iterator, Sequence
from typing import Any

from mnnjax._compress.schemes import Scheme
from mnnjax.models.decoder.checkpoint import Checkpoint, assemble
from mnnjax.models.decoder.decoding import DecodingLoop
from mnnjax.models.decoder.layerwise import without_data
from mnnjax.models.decoder.model import Params
from mnnjax.models.decoder.sampling import Sampler
from mnnjax.models.decoder.tokenizer import Message


class Generator:
    """A model with its tokenizer. The weights are read when they are first needed.

    Attributes:
        times: When the latest answer began, and when each of its tokens came.
    """

    def __init__(self, checkpoint: Checkpoint, scheme: Scheme, sampler: Sampler, **options: Any) -> None:
        """`scheme` is for a float model, and `options` are those of `accelerate`."""
        self.model, self.tokenizer = dataclasses.replace(checkpoint.model, scan=True), checkpoint.tokenizer()
        self._checkpoint, self._scheme, self._sampler, self._options = checkpoint, scheme, sampler, options
        self.times: list[float] = []

    @functools.cached_property
    def params(self) -> Params:
        if self._checkpoint.is_compressed:
            return assemble(*self._checkpoint.read(), scan=True)
        return assemble(*without_data(self._checkpoint, self._scheme.for_layer), scan=True)

    @functools.cached_property
    def _loop(self) -> DecodingLoop:
        return DecodingLoop(self.model, self.params, self._sampler, **self._options)

    def encode(self, prompt: str | Sequence[Message]) -> list[int]:
        """Returns the tokens of a text or a conversation, if the model can go on from them."""
        tokens = (
            self.tokenizer.encode(prompt) if isinstance(prompt, str) else self.tokenizer.encode_chat(prompt)
        )
        if not tokens:
            raise ValueError("the prompt is empty. Give some text to continue.")
        if len(tokens) >= self.model.context:
            raise ValueError(
                f"the prompt has {len(tokens)} tokens, but the model's context holds {self.model.context}, "
                "the answer included. Shorten the prompt."
            )
        self._checkpoint.check_ids(max(tokens))
        return tokens

    def _tokens(self, prompt: list[int], max_tokens: int, stop_tokens: set[int | None]) -> Iterator[int]:
        tokens = self._loop.start(prompt, min(len(prompt) + max_tokens, self.model.context))
        self.times = [time.perf_counter()]
        for token in tokens:
            self.times.append(time.perf_counter())
            if token in stop_tokens:
                return
            yield token

    def stream(self, prompt: str | Sequence[Message], max_tokens: int) -> Iterator[str]:
        """Yields the pieces of text that continue a text, or that answer a conversation."""
        tokens, is_chat = self.encode(prompt), not isinstance(prompt, str)
        stop_tokens = {*self.model.stop_tokens, self.tokenizer.named_id("eos_token") if is_chat else None}
        return self.tokenizer.pieces(self._tokens(tokens, max_tokens, stop_tokens), [] if is_chat else tokens)
