"""Runs a decoder token by token, keeping its cache from one prompt to the next."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from mnnjax.models._llama import Llama

_CHUNK = 256  # tokens of a prompt in one step, which bounds the memory of attention
_TURN_CHUNK, _FIRST_CAPACITY = 64, 1024  # for a conversation, whose lengths are not known ahead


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
    """A step is compiled for each width and each size of the cache, so a conversation uses few of both."""

    def __init__(self, model: Llama, decode: Callable[..., Any], params: Any, is_conversation: bool) -> None:
        self._model, self._params, self._is_conversation = model, params, is_conversation
        self._decode = jax.jit(decode, donate_argnums=2)
        self._capacity, self._cache = 0, None
        self._held: list[int] = []  # the tokens in the cache
        self._compiled = functools.cache(self._compile)

    def _compile(self, width: int, capacity: int) -> Callable[..., Any]:
        return self._decode.lower(self._params, np.zeros((1, width), np.int32), self._cache, 0).compile()

    def _steps(self, prompt: list[int]) -> list[tuple[int, list[int]]]:
        """The position and the tokens of each step that reads what the cache lacks of a prompt."""
        if not self._is_conversation:
            return [(start, prompt[start : start + _CHUNK]) for start in range(0, len(prompt), _CHUNK)]
        last = len(prompt) - 1
        known = sum(itertools.takewhile(bool, map(operator.eq, self._held, prompt[:last])))
        # A step may run past the prompt, since later tokens replace what it writes there, or repeat some.
        width = min(_TURN_CHUNK, self._capacity)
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
            roomy = min(max(_FIRST_CAPACITY, 1 << (length - 1).bit_length()), self._model.context)
            self._capacity = roomy if self._is_conversation else length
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
