"""The perplexity of a language model."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._compress.batches import StaticJit
from mnnjax._progress import track


class Perplexity(NamedTuple):
    """A perplexity with its standard error. `float()` gives the value."""

    value: float
    standard_error: float

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        return f"{self.value:.2f} ± {self.standard_error:.2f}"


def perplexity(
    apply: Callable[..., Any], params: Any, tokens: Any, *, kwargs: Mapping[str, Any] | None = None
) -> Perplexity:
    """Returns e to the mean loss of predicting each token from those before it in its window.

    The standard error treats tokens as independent. It says how well the text was sampled: two models
    that are scored on the same text can be told apart far more finely.

    Args:
        apply: `apply(params, tokens[1, length])` returns logits `[1, length, vocabulary]`. For
            compressed parameters, pass `accelerate(apply)`.
        params: Its parameters.
        tokens: Integers `[windows, length]`, or one window. They are run one window at a time.
        kwargs: Keyword arguments for `apply`.

    Example:
        >>> print(perplexity(lambda params, ids: jnp.zeros((*ids.shape, 10)), {}, [[1, 2, 3, 4]]))
        10.00 ± 0.00
    """
    windows = np.atleast_2d(tokens)
    if windows.ndim != 2 or windows.dtype.kind not in "iu" or not len(windows) or windows.shape[1] < 2:
        raise ValueError(
            f"perplexity: tokens are {windows.dtype}{list(windows.shape)}, but must be integers "
            "[windows, length], with at least one window of at least 2. Tokenize the text, and reshape it."
        )

    def losses(params: Any, window: jax.Array, /, **kwargs: Any) -> jax.Array:
        logits = apply(params, window[None], **kwargs)
        shape = getattr(logits, "shape", type(logits).__name__)
        if shape[:-1] != (1, len(window)):
            raise ValueError(
                f"perplexity: the function gave {shape} for tokens of shape {(1, len(window))}, but must "
                "give logits [1, length, vocabulary]. Wrap it so that it returns only those."
            )
        if windows.min() < 0 or windows.max() >= logits.shape[-1]:
            raise ValueError(
                f"perplexity: tokens run from {windows.min()} to {windows.max()}, but the vocabulary has "
                f"{logits.shape[-1]} ids. Use the model's own tokenizer, without padding."
            )
        logits = logits[0, :-1].astype(jnp.float32)
        return jax.nn.logsumexp(logits, axis=-1) - jnp.take_along_axis(logits, window[1:, None], -1)[:, 0]

    run = StaticJit(losses, kwargs)
    found = [np.asarray(run(params, window)) for window in track(list(windows), "Scoring")]
    loss = np.concatenate(found, dtype=np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        value = float(np.exp(loss.mean()))
        spread = float(loss.std(ddof=1)) if len(loss) > 1 else math.nan
    return Perplexity(value, value * spread / math.sqrt(len(loss)))
