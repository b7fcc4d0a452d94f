"""Measures how much of its bounds a compressed model uses up, on batches that nothing was fitted to."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._accelerate.accelerate import accelerate
from mnnjax._compress.auto.scheme import Auto
from mnnjax._compress.batches import Arguments, StaticJit
from mnnjax._compress.measuring.output_error import SHORTEST_ROW, OutputError
from mnnjax._divergence import row_sums, without_masked
from mnnjax._params.skeleton import is_array

_DEFAULT_RATIO = 0.007  # of a squared error to its output
_DEFAULT_RATIO_AS_LOGITS = 0.002  # On average, this costs an ImageNet classifier half a point of top-1.
_DEFAULT_SQUARED_RATIO = 0.15  # This holds even where the error falls on unlikely classes.
_FEWEST_ROWS = 16
_FEWEST_WINNERS = 8  # In logits, at least this many classes come first in some row, if there are enough.
_MARGIN = 1.5  # The error of one row varies by about this many times its mean.


class UnmeasurableError(ValueError):
    """The calibration or the function's outputs do not suffice to measure a bound."""


def margin(rows: int) -> float:
    """Returns the factor by which a loss that is measured on this many rows may have come out low."""
    return 1 + _MARGIN / math.sqrt(rows)


def _float_outputs(result: Any) -> dict[str, jax.Array]:
    return {
        jax.tree_util.keystr(path): jnp.atleast_1d(leaf)
        for path, leaf in jax.tree.leaves_with_path(result)
        if is_array(leaf) and leaf.size and jnp.issubdtype(leaf.dtype, jnp.floating)
    }


def _is_probabilities(output: jax.Array) -> bool:
    return bool(output.shape[-1] > 1 and output.min() >= 0 and jnp.allclose(output.sum(-1), 1, atol=1e-3))


def _rows(outputs: list[jax.Array]) -> np.ndarray | None:
    """Stacks the rows of one output from all batches, if there are enough and they have one length."""
    if len({output.shape[-1] for output in outputs}) > 1:
        return None
    rows = np.concatenate([without_masked(output).reshape(-1, output.shape[-1]) for output in outputs])
    return rows if len(rows) >= _FEWEST_ROWS else None


def _could_be_logits(outputs: list[jax.Array]) -> bool:
    """Where the same few columns always win, as a box's corners do, a softmax would hide all the others."""
    rows = _rows(outputs)
    if rows is None or rows.shape[1] < SHORTEST_ROW:
        return False
    winners = {*np.concatenate([np.ravel(output.argmax(axis=-1)) for output in outputs])}
    return len(winners) >= min(_FEWEST_WINNERS, min(rows.shape) / 4)


def _ratio_by_column(expected: np.ndarray, actual: np.ndarray) -> float:
    """Averages each column's squared error over its own variance, or the median one if that is larger."""
    variances = expected.var(axis=0, dtype=np.float64)
    floor = np.median(variances) or variances.mean() or np.square(expected).mean() or 1
    return float((np.square(actual - expected).mean(axis=0) / np.maximum(variances, floor)).mean())


class _Model:
    """A function, compiled to give its float outputs by name."""

    def __init__(self, apply: Callable[..., Any], kwargs: Mapping[str, Any] | None) -> None:
        self.apply = apply
        self._run = StaticJit(lambda *args, **kwargs: [_float_outputs(apply(*args, **kwargs))], kwargs)

    def outputs(self, params: Any, batches: list[Arguments]) -> list[dict[str, Any]]:
        return [self._run(params, *batch)[0] for batch in batches]


class Bound:
    """The bounds of an `Auto`, with the float model's outputs on the batches held back.

    Attributes:
        classes: The name of the output whose KL divergence matters most, or None if squared errors do.
    """

    def __init__(
        self,
        auto: Auto,
        apply: Callable[..., Any],
        params: Any,
        batches: list[Arguments],
        kwargs: Mapping[str, Any] | None,
    ) -> None:
        self._auto, self._apply, self._batches = auto, apply, batches
        self._on_floats, self._on_resources = _Model(apply, kwargs), _Model(accelerate(apply), kwargs)
        self._expected = self._on_floats.outputs(params, batches)
        first = self._expected[0]
        if not first or any(np.isnan(output).any() for found in self._expected for output in found.values()):
            raise UnmeasurableError(
                "compress: Auto measures the function's float outputs, but on the last calibration batches "
                "they are missing or NaN. Return the logits or values, and check those batches."
            )
        self._probabilities = {name for name, output in first.items() if _is_probabilities(output)}
        self._sizes = {
            name: float(np.linalg.norm(without_masked(first[name]).ravel())) or 1 for name in first
        }
        self._logit_names = {name for name in first if _could_be_logits([x[name] for x in self._expected])}
        self.classes = self._find_classes(first)
        rows = max(sum(math.prod(found[name].shape[:-1]) for found in self._expected) for name in first)
        if all(output.ndim == 1 for output in first.values()) and self.classes is None:
            rows = max(sum(found[name].size for found in self._expected) for name in first)
        if rows < _FEWEST_ROWS:
            raise UnmeasurableError(
                f"compress: Auto measures its bound on the last quarter of calibration, which gives {rows} "
                f"rows of output, but at least {_FEWEST_ROWS} are needed. Pass more items, or name a scheme "
                "such as Quant(8)."
            )
        self._margin = margin(rows)
        self._score = self._metric(apply, params)

    def _find_classes(self, outputs: Mapping[str, jax.Array]) -> str | None:
        names = [name for name, output in outputs.items() if output.shape[-1] > 1]
        if len(outputs) > 1:
            names = [name for name in names if name in self._probabilities or "logit" in name.lower()]
        if self._auto.max_kl is None:
            is_one_classifier = len(outputs) == len(names) == 1 and names[0] in self._logit_names
            return names[0] if is_one_classifier and self._auto.min_snr_db is None else None
        if len(names) != 1:
            shapes = {name or "the result": output.shape for name, output in outputs.items()}
            raise ValueError(
                f"compress: max_kl needs one output with classes on its last axis, but the function gives "
                f"{shapes}. Return only the logits, or use min_snr_db."
            )
        return names[0]

    def _metric(self, apply: Callable[..., Any], params: Any) -> float:
        return 0.0 if self._auto.metric is None else float(self._auto.metric(apply, params))

    def _logits(self, outputs: Mapping[str, jax.Array], name: str) -> jax.Array:
        output = outputs[name].astype(jnp.float32) if name in self._probabilities else outputs[name]
        return jnp.log(jnp.maximum(output, 1e-30)) if name in self._probabilities else output

    def watched(self, params: Any, /, *args: Any, **kwargs: Any) -> jax.Array:
        """Returns one array for sensitivities to be measured on: the logits, or all outputs at one size."""
        outputs = _float_outputs(self._apply(params, *args, **kwargs))
        if self.classes is not None:
            return self._logits(outputs, self.classes)
        return jnp.concatenate(
            [without_masked(outputs[name]).ravel() / self._sizes[name] for name in outputs]
        )

    def _default_shares(self, name: str, pairs: list[tuple[Any, Any]]) -> list[float]:
        """Returns the shares that one output uses of the bounds that hold when none is named."""
        if name in self._logit_names:
            error = OutputError.of((self._logits(want, name), self._logits(got, name)) for want, got in pairs)
            as_logits = error.ratio if math.isnan(error.ratio_as_logits) else error.ratio_as_logits
            return [as_logits / _DEFAULT_RATIO_AS_LOGITS, error.ratio / _DEFAULT_SQUARED_RATIO]
        ratios = [OutputError.of((want[name], got[name]) for want, got in pairs).ratio]
        expected, actual = (_rows([pair[side][name] for pair in pairs]) for side in (0, 1))
        if expected is not None and actual is not None:
            ratios.append(_ratio_by_column(expected, actual))
        return [ratio / _DEFAULT_RATIO for ratio in ratios]

    def used(self, params: Any, *, is_packed: bool = False) -> float:
        """Returns the share that these parameters use of the tightest bound. Over 1, it is broken."""
        auto, model, shares = self._auto, self._on_resources if is_packed else self._on_floats, []
        pairs = list(zip(self._expected, model.outputs(params, self._batches), strict=True))
        if auto.max_kl is not None and (name := self.classes) is not None:
            sums = [row_sums(self._logits(want, name), self._logits(got, name), True) for want, got in pairs]
            shares.append(np.concatenate(sums, axis=1)[0].mean() / auto.max_kl)
        if auto.min_snr_db is not None:
            for name in self._expected[0]:
                sums = [row_sums(want[name], got[name], False) for want, got in pairs]
                *_, signal, noise = np.concatenate(sums, axis=1).sum(axis=1, dtype=np.float64)
                shares.append(noise and noise / signal * 10 ** (auto.min_snr_db / 10))
        if not shares and auto.metric is None:
            for name in self._expected[0]:
                shares += self._default_shares(name, pairs)
        shares = [share * self._margin for share in shares]
        if auto.max_drop is not None:
            shares.append(abs(self._metric(model.apply, params) - self._score) / auto.max_drop)
        return float(np.nan_to_num(np.max(shares), nan=np.inf, posinf=np.inf))
