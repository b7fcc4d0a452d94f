"""Chooses the next token from logits, on the host or inside a model's own call."""

import jax
import jax.numpy as jnp
import numpy as np

_WAYS, _ROUNDS = 64, 5  # of the search for top-p's threshold, which then has float32's precision
_NEGLIGIBLE = 40  # temperatures below the top logit


class Sampler:
    """Draws from the fewest likeliest tokens whose probabilities, at that temperature, reach `top_p`."""

    def __init__(self, temperature: float, top_p: float, seed: int) -> None:
        self.temperature, self._top_p, self._random = temperature, top_p, np.random.default_rng(seed)

    def noise(self, *shape: int) -> np.ndarray | None:
        """Draws what is added to the logits before the largest is taken."""
        if not self.temperature:
            return None
        return (self.temperature * self._random.gumbel(size=shape)).astype(np.float32)

    def __call__(self, logits: np.ndarray) -> int:
        noise = self.noise(len(logits))
        if noise is not None and self._top_p < 1:
            ranked = np.sort(logits)[::-1].astype(np.float64)
            with np.errstate(over="ignore"):
                mass = np.exp((ranked - ranked[0]) / self.temperature).cumsum()
            least = ranked[np.searchsorted(mass, self._top_p * mass[-1])]
            logits = np.where(logits >= least, logits, -np.inf)
        return int((logits if noise is None else logits + noise).argmax())

    def in_jax(self, logits: jax.Array, noise: jax.Array | None) -> jax.Array:
        """Makes the same choice. It searches for the threshold, since a sort would end a region."""
        if noise is not None and self._top_p < 1:
            gaps = jnp.where(logits == logits.max(), 0, (logits.max() - logits) / self.temperature)
            mass, too_near, width = jnp.exp(-gaps), jnp.float32(-1), _NEGLIGIBLE + 1.0
            for _ in range(_ROUNDS):
                width /= _WAYS
                tried = too_near + width * jnp.arange(1, _WAYS + 1)
                is_short = jnp.where(gaps <= tried[:, None], mass, 0).sum(1) < self._top_p * mass.sum()
                too_near = jnp.where(is_short, tried, too_near).max()
            last = jnp.where(gaps > too_near, gaps, jnp.inf).min()
            logits = jnp.where(gaps <= last, logits, -jnp.inf)
        return (logits if noise is None else logits + noise).argmax().astype(jnp.int32)
