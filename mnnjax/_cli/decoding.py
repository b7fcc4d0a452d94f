"""Runs a decoder token by token, keeping its cache from one prompt to the next."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from mnnjax.models._llama import Llama
from opencl_ffi import cache

_WIDE, _WIDEST = 64, 256  # tokens of a prompt in one step, which bounds the memory of attention
_PREPARING = 4 << 30  # a step of another width takes as long to prepare as this many bytes take to read
_LEAST_CAPACITY = 256


def keep_compiled_steps() -> None:
    """Lets later processes start sooner. It is a setting of the whole process."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache.folder("xla")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def sampler(temperature: float, top_p: float, seed: int) -> Callable[[np.ndarray], int]:
    """Draws from the fewest likeliest tokens whose probabilities, at that temperature, reach `top_p`."""
    random = np.random.default_rng(seed)

    def choose(logits: np.ndarray) -> int:
        if not temperature:
            return int(logits.argmax())
        if top_p < 1:
            ranked = np.sort(logits)[::-1].astype(np.float64)
            with np.errstate(over="ignore"):
                mass = np.exp((ranked - ranked[0]) / temperature).cumsum()
            logits = np.where(logits >= ranked[np.searchsorted(mass, top_p * mass[-1])], logits, -np.inf)
        return int((logits + temperature * random.gumbel(size=len(logits))).argmax())

    return choose


class Decoder:
    """A step is compiled for each width and each size of the cache, so all prompts share a few of both."""

    def __init__(self, model: Llama, decode: Callable[..., Any], params: Any) -> None:
        self._model, self._params = model, params
        self._decode = jax.jit(decode, donate_argnums=2)
        self._capacity, self._cache = 0, None
        self._held: list[int] = []  # the tokens in the cache
        self._compiled = functools.cache(self._compile)

    def _compile(self, width: int, capacity: int) -> Callable[..., Any]:
        return self._decode.lower(self._params, np.zeros((1, width), np.int32), self._cache, 0).compile()

    def _width(self, unread: int) -> int:
        if (
            unread * sum(leaf.nbytes for leaf in jax.tree.leaves(self._params)) < _PREPARING
            and unread < _WIDE
        ):
            return 1
        return _WIDE if unread < 2 * _WIDEST else _WIDEST

    def _steps(self, prompt: list[int]) -> list[tuple[int, list[int]]]:
        """The position and the tokens of each step that reads what the cache lacks of a prompt."""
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

    def start(self, prompt: list[int], length: int, choose: Callable[[np.ndarray], int]) -> Iterator[int]:
        """Compiles what a sequence of up to `length` tokens needs. The result yields those after `prompt`."""
        if length > self._capacity:
            self._capacity = min(max(_LEAST_CAPACITY, 1 << (length - 1).bit_length()), self._model.context)
            self._cache, self._held = self._model.new_cache(1, self._capacity), []
        steps = self._steps(prompt)
        for width in {1, *(len(tokens) for _, tokens in steps)}:
            self._compiled(width, self._capacity)

        def tokens() -> Iterator[int]:
            for step in steps:
                logits = self._step(*step)
            self._held = list(prompt)
            while True:
                token = choose(np.asarray(logits)[0])
                yield token
                if len(self._held) + 1 >= length:
                    return
                logits = self._step(len(self._held), [token])
                self._held.append(token)

        return tokens()
