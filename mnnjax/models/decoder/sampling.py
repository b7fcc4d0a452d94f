"""Chooses the next token from logits, on the host or inside a model's own call."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._formats.json_settings import Settings

# The search for a gap narrows it 64-fold in each round, so five rounds reach float32's precision.
_BOUNDS_PER_ROUND, _ROUNDS = 64, 5
_WIDEST_GAP = 40  # A token that is further than this from the top has no chance worth counting.
_TRANSFORMERS_TOP_K = 50  # Transformers takes this for a model that samples, unless its file says otherwise.

_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "temperature": (lambda value: 0 <= value < np.inf, "a finite number of at least 0"),
    "top_p": (lambda value: 0 < value <= 1, "above 0 and at most 1, such as 0.9 for 90%"),
    "top_k": (lambda value: value >= 0 and value % 1 == 0, "a whole number, or 0 for no limit"),
    "min_p": (lambda value: 0 <= value <= 1, "from 0 to 1"),
    "repetition_penalty": (lambda value: 0 < value < np.inf, "a finite number above 0"),
}


def _gap_that_reaches(gaps: jax.Array, weights: jax.Array, target: Any) -> jax.Array:
    """Returns the least gap for which the weights of the tokens within it add up to `target`.

    A token's gap is how far its logit is below the top one, over the temperature. Sorting would answer this
    directly, but a GPU's region cannot sort. So each round tries evenly spaced bounds, and the next one
    searches beyond the last bound that fell short.
    """
    too_near, width = jnp.float32(-1), _WIDEST_GAP + 1.0
    for _ in range(_ROUNDS):
        width /= _BOUNDS_PER_ROUND
        tried = too_near + width * jnp.arange(1, _BOUNDS_PER_ROUND + 1)
        is_short = jnp.where(gaps <= tried[:, None], weights, 0).sum(1) < target
        too_near = jnp.where(is_short, tried, too_near).max()
    return jnp.where(gaps > too_near, gaps, jnp.inf).min()


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Applies the penalty, the temperature, `top_k`, `top_p` and `min_p` in turn, as Transformers does.

    A token is drawn by adding Gumbel noise to the logits that are left, and taking the largest.
    """

    temperature: float = 0
    top_p: float = 1
    top_k: int = 0
    min_p: float = 0
    repetition_penalty: float = 1

    @classmethod
    def of(cls, op: str, config: Settings, options: Mapping[str, Any]) -> Self:
        """Takes the options that are not None, and the others from a generation_config.json."""
        given = {name: value for name, value in options.items() if value is not None}
        values = {name: config.values[name] for name in _RULES if name in config} | given
        for name, value in values.items():
            is_valid, rule = _RULES[name]
            if not isinstance(value, numbers.Real) or not is_valid(value):
                if name in given:
                    raise ValueError(f"{op}: {name}={value!r} must be {rule}.")
                raise config.refusal(name, f"it must be {rule}")
        if config.flag("do_sample", False):
            values.setdefault("top_k", _TRANSFORMERS_TOP_K)
        elif given.keys() <= {"repetition_penalty"}:  # Neither the model nor the caller asks for sampling.
            values["temperature"] = 0
        return cls(**{"temperature": 1} | values | {"top_k": int(values.get("top_k", 0))})

    def noise(self, random: np.random.Generator, *shape: int) -> np.ndarray | None:
        """Draws the noise that is added to the logits, or returns None if the likeliest token is wanted."""
        if not self.temperature:
            return None
        return (self.temperature * random.gumbel(size=shape)).astype(np.float32)

    def _penalized(self, numpy: Any, logits: Any, is_seen: Any) -> Any:
        penalty = self.repetition_penalty
        if penalty == 1:
            return logits
        return numpy.where(is_seen, numpy.where(logits < 0, logits * penalty, logits / penalty), logits)

    def on_host(self, logits: np.ndarray, is_seen: np.ndarray, noise: np.ndarray | None) -> int:
        """Returns a token, or -1 if the logits are not finite. `is_seen` marks the tokens so far."""
        logits = self._penalized(np, logits, is_seen)
        if not np.isfinite(top := logits.max()):
            return -1
        if noise is None:
            return int(logits.argmax())
        if 0 < self.top_k < len(logits):
            logits = np.where(logits >= np.partition(logits, -self.top_k)[-self.top_k], logits, -np.inf)
        if self.top_p < 1:
            ranked = np.sort(logits[logits > -np.inf])[::-1].astype(np.float64)
            with np.errstate(over="ignore"):
                mass = np.exp((ranked - ranked[0]) / self.temperature).cumsum()
            least = ranked[np.searchsorted(mass, self.top_p * mass[-1])]
            logits = np.where(logits >= least, logits, -np.inf)
        if self.min_p:
            logits = np.where(logits >= top + self.temperature * np.log(self.min_p), logits, -np.inf)
        return int((logits + noise).argmax())

    def in_jax(self, logits: jax.Array, is_seen: jax.Array, noise: jax.Array | None) -> jax.Array:
        """Makes the same choice as `on_host`."""
        logits = self._penalized(jnp, logits, is_seen)
        top = logits.max()
        if noise is not None:
            gaps = jnp.where(logits == top, 0, (top - logits) / self.temperature)
            widest: Any = -np.log(self.min_p) if self.min_p else np.inf
            mass = jnp.exp(-gaps)
            if 0 < self.top_k < len(logits):
                last = _gap_that_reaches(gaps, jnp.ones_like(gaps), self.top_k)
                widest, mass = jnp.minimum(widest, last), jnp.where(gaps <= last, mass, 0)
            if self.top_p < 1:
                widest = jnp.minimum(widest, _gap_that_reaches(gaps, mass, self.top_p * mass.sum()))
            logits = jnp.where(gaps <= widest, logits + noise, -jnp.inf)
        return jnp.where(jnp.abs(top) < jnp.inf, logits.argmax(), -1).astype(jnp.int32)
