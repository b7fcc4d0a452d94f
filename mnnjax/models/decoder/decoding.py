"""Runs a decoder token by token, keeping its cache from one prompt to the next."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from mnnjax._accelerate.accelerate import accelerate
from mnnjax._ops import policy
from mnnjax._ops.target import current_target
from mnnjax.models.decoder.model import Llama
from mnnjax.models.decoder.sampling import Sampler

_WIDE, _WIDEST = 64, 256  # tokens of a prompt in one step, which bounds the memory of attention
_PREPARING = 4 << 30  # a step of another width takes as long to prepare as this many bytes take to read
_LEAST_CAPACITY = 256
_BURST = 16  # tokens in one call of a GPU that the cache must travel to


class DecodingLoop:
    """A step is compiled for each width and each size of the cache, so all prompts share a few of both."""

    def __init__(self, model: Llama, params: Any, sampler: Sampler, **options: Any) -> None:
        """`options` are those of `accelerate`."""
        self._model, self._params, self._sampler = model, params, sampler
        self._has_bursts = policy.region_device(current_target(options["backend"])) is not None
        self._decode = jax.jit(accelerate(model.decode, **options), donate_argnums=2)
        self._burst = jax.jit(accelerate(self._several, **options), donate_argnums=2)
        self._capacity, self._cache = 0, None
        self._held: list[int] = []  # the tokens in the cache
        self._compiled = functools.cache(self._compile)
        self._compiled_burst = functools.cache(self._compile_burst)

    def _compile(self, width: int, capacity: int) -> Callable[..., Any]:
        return self._decode.lower(self._params, np.zeros((1, width), np.int32), self._cache, 0).compile()

    def _compile_burst(self, capacity: int) -> Callable[..., Any]:
        noise = np.zeros((_BURST, self._model.vocabulary), np.float32) if self._sampler.temperature else None
        return self._burst.lower(self._params, np.int32(0), self._cache, 0, noise).compile()

    def _several(self, params: Any, token: Any, memory: Any, position: Any, noise: Any) -> Any:
        """Returns the next `_BURST` tokens, and the cache."""

        def step(state: Any, inputs: Any) -> Any:
            logits, memory = self._model.decode(params, state[0].reshape(1, 1), state[1], inputs[0])
            token = self._sampler.in_jax(logits[0], inputs[1])
            return (token, memory), token

        (_, memory), tokens = jax.lax.scan(step, (token, memory), (position + np.arange(_BURST), noise))
        return tokens, memory

    def _after(self, token: int) -> list[int]:
        """Returns one or more tokens. Those past the cache's end mean nothing."""
        if not self._has_bursts:
            return [self._sampler(np.asarray(self._step(len(self._held), [token]))[0])]
        noise = self._sampler.noise(_BURST, self._model.vocabulary)
        burst = self._compiled_burst(self._capacity)
        tokens, self._cache = burst(self._params, np.int32(token), self._cache, len(self._held), noise)
        return np.asarray(tokens).tolist()

    def _width(self, unread: int) -> int:
        is_quick = unread * sum(leaf.nbytes for leaf in jax.tree.leaves(self._params)) < _PREPARING
        if is_quick and unread < _WIDE and not self._has_bursts:
            return 1
        return _WIDE if unread < 2 * _WIDEST else _WIDEST

    def _steps(self, prompt: list[int]) -> list[tuple[int, list[int]]]:
        """Returns the position and the tokens of each step that reads what the cache lacks of a prompt."""
        last = len(prompt) - 1
        known = sum(itertools.takewhile(bool, map(operator.eq, self._held, prompt[:last])))
        # A step may run past the prompt, since later tokens replace what it writes there, or repeat some.
        width = min(self._width(last - known), self._capacity)
        starts = [min(start, self._capacity - width) for start in range(known, last, width)]
        padded = prompt + [0] * width
        return [*((start, padded[start : start + width]) for start in starts), (last, prompt[last:])]

    def _step(self, position: int, tokens: list[int]) -> Any:
        step = self._compiled(len(tokens), self._capacity)
        logits, self._cache = step(self._params, np.array([tokens], np.int32), self._cache, position)
        return logits

    def start(self, prompt: list[int], length: int) -> Iterator[int]:
        """Compiles what a sequence of up to `length` tokens needs. The result yields those after `prompt`."""
        if length > self._capacity:
            self._capacity = min(max(_LEAST_CAPACITY, 1 << (length - 1).bit_length()), self._model.context)
            self._cache, self._held = self._model.new_cache(1, self._capacity), []
        steps = self._steps(prompt)
        for _, chunk in steps:
            self._compiled(len(chunk), self._capacity)
        if self._has_bursts:
            self._compiled_burst(self._capacity)
        else:
            self._compiled(1, self._capacity)

        def tokens() -> Iterator[int]:
            for step in steps:
                logits = self._step(*step)
            self._held = list(prompt)
            ahead = [self._sampler(np.asarray(logits)[0])]
            while True:
                token, *ahead = ahead
                yield token
                if len(self._held) + 1 >= length:
                    return
                ahead = ahead or self._after(token)
                self._held.append(token)

        return tokens()
