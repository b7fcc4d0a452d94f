"""Runs a decoder token by token, keeping its cache from one prompt to the next."""

import functools
import itertools
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._accelerate.accelerate import accelerate
from mnnjax._ops.target import Route, current_target
from mnnjax.models.decoder.model import Cache, Llama, Params
from mnnjax.models.decoder.sampling import Sampler

# A prompt is read in chunks of this many tokens, which bounds the memory of attention.
_SHORT_CHUNK, _LONG_CHUNK = 64, 256
# Compiling a step for chunks takes about as long as reading this many bytes of weights.
_COMPILING_IN_BYTES = 4 << 30
_LEAST_CAPACITY = 256
_FIRST_ROOM = 1024  # The cache starts with room for at most this many new tokens, and grows for more.
# Without CUDA, every call copies the cache to the GPU and back. There, one call decodes a *burst* of tokens.
_BURST_TOKENS = 16
_KEPT_BURSTS = 8  # Each setting of the sampler compiles a burst of its own, and only the latest are kept.


class DecodingLoop:
    """Yields the tokens that follow a prompt, and keeps one KV cache for all prompts.

    A step is compiled for each width and each size of the cache, so all prompts share a few of both.

    Before each step, the cache keeps the tokens with which the current sequence begins, and the rest of that
    sequence is read into it. So the next turn of a chat reads only its new tokens. Two sequences that take
    turns undo each other's work, which is slow but gives the right tokens.
    """

    def __init__(self, model: Llama, params: Params, **options: Any) -> None:
        """`options` are those of `accelerate`."""
        self._model, self._params, self._options = model, params, options
        self._has_bursts = current_target(options["backend"]).route is Route.GPU
        self._decode = jax.jit(accelerate(model.decode, **options), donate_argnums=2)
        self._capacity, self._lock = 0, threading.Lock()
        self._cache: Cache = None
        self._cached_tokens: list[int] = []
        self._compiled = functools.cache(self._compile)
        self._compiled_burst = functools.lru_cache(_KEPT_BURSTS)(self._compile_burst)

    def _compile(self, width: int, capacity: int) -> Callable[..., Any]:
        """Compiles a step for the current cache. Its `capacity` is passed only to key the memo."""
        return self._decode.lower(self._params, np.zeros((1, width), np.int32), self._cache, 0).compile()

    def _compile_burst(self, sampler: Sampler, capacity: int) -> Callable[..., Any]:
        model = self._model

        def burst(params: Params, token: Any, cache: Cache, position: Any, is_seen: Any, noise: Any) -> Any:
            def step(state: Any, inputs: Any) -> Any:
                (token, cache, is_seen), (position, noise) = state, inputs
                logits, cache = model.decode(params, token.reshape(1, 1), cache, position)
                token = sampler.in_jax(logits[0], is_seen, noise)
                return (token, cache, is_seen | (jnp.arange(model.vocabulary) == token)), token

            state, tokens = jax.lax.scan(
                step, (token, cache, is_seen), (position + np.arange(_BURST_TOKENS), noise)
            )
            return tokens, state[1]

        noise = np.zeros((_BURST_TOKENS, model.vocabulary), np.float32) if sampler.temperature else None
        arguments = self._params, np.int32(0), self._cache, 0, np.zeros(model.vocabulary, bool), noise
        return jax.jit(accelerate(burst, **self._options), donate_argnums=2).lower(*arguments).compile()

    def _reserve(self, length: int) -> None:
        """Lengthens the cache to a power of two, or to the context. It keeps what it holds."""
        if length > self._capacity:
            capacity = min(max(_LEAST_CAPACITY, 1 << (length - 1).bit_length()), self._model.context)
            cache = self._model.new_cache(1, capacity)
            if self._cached_tokens:
                cache = jax.tree.map(
                    lambda new, old: new.at[..., : self._capacity, :].set(old), cache, self._cache
                )
            self._cache, self._capacity = cache, capacity

    def count_cached(self, sequence: list[int]) -> int:
        """Counts the leading tokens that the cache holds. The last token is always read, for its logits."""
        if self._cached_tokens == sequence[:-1]:
            return len(self._cached_tokens)
        return sum(itertools.takewhile(bool, map(operator.eq, self._cached_tokens, sequence[:-1])))

    def _chunk_width(self, unread: int) -> int:
        """Chooses how many tokens a step reads. A few are read one by one, which compiles nothing more."""
        weight_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(self._params))
        is_few = unread < _SHORT_CHUNK and unread * weight_bytes < _COMPILING_IN_BYTES
        if is_few and not self._has_bursts:
            return 1
        return _SHORT_CHUNK if unread < 2 * _LONG_CHUNK else _LONG_CHUNK

    def _chunks(self, sequence: list[int], cached: int) -> list[tuple[int, list[int]]]:
        """Returns the position and the tokens of each step that reads from `cached` up to the last token."""
        if (last := len(sequence) - 1) == cached:
            return []
        # All chunks have one width. The last is padded, and later tokens overwrite what the padding leaves in
        # the cache. If it would pass the cache's end, it starts earlier and reads some tokens again.
        width = min(self._chunk_width(last - cached), self._capacity)
        starts = [min(start, self._capacity - width) for start in range(cached, last, width)]
        padded = sequence + [0] * width
        return [(start, padded[start : start + width]) for start in starts]

    def _step(self, position: int, tokens: list[int]) -> jax.Array:
        step = self._compiled(len(tokens), self._capacity)
        logits, self._cache = step(self._params, np.array([tokens], np.int32), self._cache, position)
        return logits

    def _next_tokens(
        self,
        sequence: list[int],
        sampler: Sampler,
        is_seen: np.ndarray,
        random: np.random.Generator,
        is_first: bool,
    ) -> list[int]:
        """Returns the next token, or a burst of them. An answer's first token never waits for a burst."""
        self._reserve(len(sequence) + 1)
        cached, last = self.count_cached(sequence), len(sequence) - 1
        del self._cached_tokens[cached:]
        for step in self._chunks(sequence, cached):
            self._step(*step)
        if self._has_bursts and not is_first:
            noise = sampler.noise(random, _BURST_TOKENS, len(is_seen))
            burst = self._compiled_burst(sampler, self._capacity)
            chosen, self._cache = burst(
                self._params, np.int32(sequence[-1]), self._cache, last, is_seen, noise
            )
            # The steps past the cache's end all write to its last place, and their tokens mean nothing.
            tokens = np.asarray(chosen).tolist()[: self._capacity - len(sequence)]
        else:
            logits = np.asarray(self._step(last, sequence[last:]))[0]
            tokens = [sampler.on_host(logits, is_seen, sampler.noise(random, len(is_seen)))]
        self._cached_tokens = sequence + tokens[:-1]
        return tokens

    def prepare(self, prompt: list[int], count: int, sampler: Sampler) -> None:
        """Compiles what `count` tokens after a prompt need, so that they come at an even pace."""
        with self._lock:
            self._reserve(min(len(prompt) + min(count, _FIRST_ROOM), self._model.context))
            for width in {1, *(len(chunk) for _, chunk in self._chunks(prompt, self.count_cached(prompt)))}:
                self._compiled(width, self._capacity)
            if self._has_bursts:
                self._compiled_burst(sampler, self._capacity)

    def tokens(self, prompt: list[int], sampler: Sampler, random: np.random.Generator) -> Iterator[int]:
        """Yields the tokens that follow a prompt. It raises if one is asked for past the context."""
        sequence, is_seen = list(prompt), np.zeros(self._model.vocabulary, bool)
        is_seen[prompt] = True
        while len(sequence) < self._model.context:
            with self._lock:
                tokens = self._next_tokens(sequence, sampler, is_seen, random, len(sequence) == len(prompt))
            for token in tokens:
                if token < 0:
                    raise ValueError(
                        "the model gave logits that are not finite. Check its weights and compute_dtype."
                    )
                sequence.append(token)
                is_seen[token] = True
                yield token
        raise ValueError(
            f"the model's context of {self._model.context} tokens ran out before the answer ended. Shorten "
            f"the prompt, or ask for at most {len(sequence) - len(prompt)} tokens."
        )
