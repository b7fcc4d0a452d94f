"""Generates text: from a prompt or a conversation to tokens, through the model, and back."""

import dataclasses
import functools
import itertools
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from mnnjax._accelerate.accelerate import accelerate
from mnnjax._compress.schemes import Quant, Scheme
from mnnjax._weight_spec import whole_number
from mnnjax.models.decoder.checkpoint import Checkpoint, assemble
from mnnjax.models.decoder.decoding import DecodingLoop
from mnnjax.models.decoder.layerwise import Chooser, chooser, without_data
from mnnjax.models.decoder.loading import open_checkpoint
from mnnjax.models.decoder.model import Params
from mnnjax.models.decoder.sampling import Sampler
from mnnjax.models.decoder.tokenizer import Message

Prompt = str | Sequence[Message]

# An answer has at most this many tokens, unless the caller or the model gives a limit.
TEXT_TOKENS, CHAT_TOKENS = 64, 512

_OP = "generate"
# These settings of generation_config.json are not implemented. Each is allowed only at the value given here,
# at which it does nothing.
_UNSUPPORTED = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(
        ("no_repeat_ngram_size", "min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"), 0
    ),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias"), ()),
}


@dataclasses.dataclass
class Usage:
    """The tokens and the time that an answer has taken so far. Compiling before it is not counted.

    Attributes:
        prompt_tokens: The length of the prompt.
        cached_tokens: How many of those the cache held already.
        output_tokens: The tokens that the model chose, a stop token included.
        prompt_seconds: The time to the first of them.
        output_seconds: The time that the others took.
    """

    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    prompt_seconds: float = 0
    output_seconds: float = 0


def _until_stop(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """Ends a text before its first stop string. An ending that could begin one waits for the next piece."""
    pending = ""
    for piece in pieces:
        pending += piece
        if found := [pending.index(stop) for stop in stops if stop in pending]:
            pending = pending[: min(found)]
            break
        possible_starts = (
            start for start in range(len(pending)) if any(stop.startswith(pending[start:]) for stop in stops)
        )
        if safe_length := next(possible_starts, len(pending)):
            yield pending[:safe_length]
            pending = pending[safe_length:]
    if pending:
        yield pending


def _is_chat(prompt: Prompt, system: str | None, template_options: Mapping[str, Any] | None) -> bool:
    """Whether the prompt goes through the chat template, rather than being continued as it is."""
    return not isinstance(prompt, str) or system is not None or template_options is not None


def _messages(prompt: Any, system: str | None) -> list[Message]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(messages, list | tuple) or not all(
        isinstance(message, Mapping) and "role" in message and message.keys() & {"content", "tool_calls"}
        for message in messages
    ):
        raise TypeError(
            f"{_OP}: the prompt is {prompt!r:.80}, but must be a string, or a list of messages such as "
            '{"role": "user", "content": "Hello"}.'
        )
    if not messages:
        raise ValueError(f"{_OP}: there are no messages. Give at least one.")
    if system is None:
        return list(messages)
    if messages[0]["role"] == "system":
        raise ValueError(f"{_OP}: got system=, but the messages begin with a system message. Give only one.")
    return [{"role": "system", "content": system}, *messages]


class Generator:
    """A compressed model with its tokenizer and its cache, from `load_generator`.

    It keeps the tokens of the latest call in its cache. A prompt that begins with them, as the next turn of a
    conversation does, costs only its new tokens.

    Attributes:
        model: The `Llama`.
        usage: The `prompt_tokens`, `cached_tokens`, `output_tokens`, `prompt_seconds` and `output_seconds` of
            the latest answer.
    """

    def __init__(
        self, checkpoint: Checkpoint, scheme: Scheme | Chooser | None, backend: Any, compute_dtype: Any
    ) -> None:
        if checkpoint.is_compressed and scheme is not None:
            raise checkpoint.refusal(
                "is compressed already, and would lose accuracy twice. Leave out scheme=."
            )
        self.model, self.tokenizer = dataclasses.replace(checkpoint.model, scan=True), checkpoint.tokenizer()
        self._choose = chooser("load_generator", self.model, Quant(8) if scheme is None else scheme)
        self._checkpoint, self._options = checkpoint, {"backend": backend, "compute_dtype": compute_dtype}
        accelerate(self.model.decode, **self._options)  # This only checks the options.
        self._config, self.usage = checkpoint.generation_config(), Usage()
        for key, harmless in _UNSUPPORTED.items():
            if self._config.values.get(key) and self._config.values[key] != harmless:
                raise self._config.refusal(key, "that is not supported. Remove it from a copy of the folder")

    @functools.cached_property
    def params(self) -> Params:
        """The compressed parameters, with the layers stacked."""
        if self._checkpoint.is_compressed:
            return assemble(*self._checkpoint.read(), scan=True)
        return assemble(*without_data(self._checkpoint, self._choose), scan=True)

    @functools.cached_property
    def _loop(self) -> DecodingLoop:
        return DecodingLoop(self.model, self.params, **self._options)

    def encode(
        self, prompt: Prompt, *, system: str | None = None, template_options: Mapping[str, Any] | None = None
    ) -> list[int]:
        """Returns the token ids that `stream` gives the model for these arguments."""
        if isinstance(prompt, str) and not _is_chat(prompt, system, template_options):
            return self.tokenizer.encode(prompt)
        if not isinstance(template_options, Mapping | None):
            raise ValueError(f"{_OP}: template_options={template_options!r} must map names to values.")
        return self.tokenizer.encode_chat(_messages(prompt, system), template_options or {})

    def max_tokens(self, given: int | None, is_chat: bool) -> int:
        """Returns the most tokens that `stream` adds, when it is given this limit."""
        if given is None:
            return self._config.size("max_new_tokens", CHAT_TOKENS if is_chat else TEXT_TOKENS)
        return whole_number(_OP, "max_tokens", given)

    def _check_prompt(self, tokens: list[int]) -> None:
        if not tokens:
            raise ValueError("the prompt is empty. Give some text to continue.")
        if len(tokens) >= self.model.context:
            raise ValueError(
                f"the prompt has {len(tokens)} tokens, but the model's context holds {self.model.context}, "
                "the answer included. Shorten the prompt."
            )
        self._checkpoint.check_ids(max(tokens))

    def _stop_strings(self, stop: Any) -> Sequence[str]:
        if stop is None:
            stop = self._config.texts("stop_strings", ())
        stops = stop if isinstance(stop, list | tuple) else [stop]
        if not all(isinstance(text, str) and text for text in stops):
            raise ValueError(f"{_OP}: stop={stop!r} must be a string or a list of strings, and none empty.")
        return stops

    def _stop_tokens(self, stops: Sequence[str], is_chat: bool) -> set[int | None]:
        # A special token decodes to no text, so a stop string that spells one must be matched by its id.
        ids = {*self.model.stop_tokens, *map(self.tokenizer.special_id, stops)}
        if is_chat:
            ids.add(self.tokenizer.named_id("eos_token"))
        return ids

    def _timed_tokens(
        self, prompt: list[int], count: int, sampler: Sampler, random: np.random.Generator
    ) -> Iterator[int]:
        """Yields up to `count` tokens, and records in `usage` the time that the model takes for them."""
        self._loop.prepare(prompt, count, sampler)
        self.usage = usage = Usage(len(prompt), self._loop.count_cached(prompt))
        start = time.perf_counter()
        for token in itertools.islice(self._loop.tokens(prompt, sampler, random), count):
            if usage.output_tokens:
                usage.output_seconds += time.perf_counter() - start
            else:
                usage.prompt_seconds = time.perf_counter() - start
            usage.output_tokens += 1
            yield token
            start = time.perf_counter()

    def stream(
        self,
        prompt_or_messages: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        stop: str | Sequence[str] | None = None,
        seed: int | np.random.Generator | None = 0,
        system: str | None = None,
        template_options: Mapping[str, Any] | None = None,
    ) -> Iterator[str]:
        """Yields the pieces of text that continue a prompt, or that answer a conversation.

        An option that is None comes from the model's generation_config.json, or from its GGUF file, and means
        what it does in Transformers. Unless that or an option asks for sampling, the likeliest token wins.

        Args:
            prompt_or_messages: A text to continue, or messages such as `{"role": "user", "content": "Hello"}`
                for the model's chat template. In a message, a special token's spelling is plain text.
            max_tokens: The most tokens to add. Without the model's own limit, it is 64, or 512 in a chat.
            temperature: What the logits are divided by. At 0, the likeliest token is taken.
            top_p: Draws among the fewest likeliest tokens whose probabilities reach this.
            top_k: Draws among this many likeliest tokens, or among all at 0.
            min_p: Leaves out the tokens with less than this share of the likeliest one's probability.
            repetition_penalty: Above 1, it makes the tokens of the prompt and of the answer less likely.
            stop: One or more strings. The text ends before the first that it would contain.
            seed: For sampling. None gives another text each time.
            system: A system message to put first. With it, a text is taken as the user's message.
            template_options: The template's own variables, such as `{"enable_thinking": False}` or `tools`.
                With them too, a text is taken as the user's message.

        Raises:
            ValueError: The prompt does not fit in the context. Or the answer fills the context before it ends
                or has `max_tokens`, in which case all that fits is yielded first.
        """
        prompt = self.encode(prompt_or_messages, system=system, template_options=template_options)
        self._check_prompt(prompt)
        is_chat = _is_chat(prompt_or_messages, system, template_options)
        max_tokens = self.max_tokens(max_tokens, is_chat)
        stops = self._stop_strings(stop)
        if not isinstance(seed, np.random.Generator | None):
            whole_number(_OP, "seed", seed, 0)
        options = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "min_p": min_p}
        sampler = Sampler.of(_OP, self._config, options | {"repetition_penalty": repetition_penalty})

        ends = self._stop_tokens(stops, is_chat)
        tokens = self._timed_tokens(prompt, max_tokens, sampler, np.random.default_rng(seed))
        answer = itertools.takewhile(lambda token: token not in ends, tokens)
        return _until_stop(self.tokenizer.pieces(answer, [] if is_chat else prompt), stops)

    def generate(self, prompt_or_messages: Prompt, **options: Any) -> str:
        """Returns all that `stream` yields with the same options, which leaves out the prompt."""
        return "".join(self.stream(prompt_or_messages, **options))


def load_generator(
    name_or_path: str | os.PathLike[str],
    scheme: Scheme | Chooser | None = None,
    *,
    backend: str = "auto",
    compute_dtype: DTypeLike | None = None,
) -> Generator:
    """Loads a decoder with its tokenizer, ready to generate text. It needs `pip install 'mnnjax[hub]'`.

    Args:
        name_or_path: Any model that `load_llama` opens.
        scheme: How a float model is compressed, a layer at a time and without calibration, as in
            `mnnjax.compress`. The default is `Quant(8)`, and `Dense()` loses nothing. A model that is
            compressed already keeps its weights, and takes no scheme.
        backend: As for `mnnjax.accelerate`.
        compute_dtype: As for `mnnjax.accelerate`.

    Example:
        ```py
        generator = load_generator("HuggingFaceTB/SmolLM2-135M-Instruct")
        print(generator.generate([{"role": "user", "content": "What is the capital of France?"}]))
        ```
    """
    generator = Generator(open_checkpoint("load_generator", name_or_path), scheme, backend, compute_dtype)
    _ = generator.params  # A fault in the weights should show here, and the files may go afterwards.
    return generator
