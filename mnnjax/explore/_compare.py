"""A report of a model against its compressed self."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from mnnjax._accelerate.accelerate import accelerate
from mnnjax._accelerate.summary import describe_form
from mnnjax._compress.batches import Metric, StaticJit, total_nbytes
from mnnjax._compress.compress import check_moments
from mnnjax._compress.measuring.agreement import Original
from mnnjax._compress.measuring.sensitivity import Candidate, check_sensitivity, measure_sensitivity
from mnnjax._compress.solvers.moment import host_moment
from mnnjax._divergence import decibels
from mnnjax._ops.resource import Resource, format_bytes, is_resource
from mnnjax._params.weights import Weights, restore


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Report:
    """The result of `compare`.

    Attributes:
        layers: A row for each packed weight, by path: its `form`, `dense_bytes`, `bytes`, `snr_db` (the
            weight over its error, in decibels) and `sensitivity`. With moments, `output_snr_db` is the
            same ratio at the layer's output.
        nbytes, dense_nbytes: The size of all parameters, after and before.
        kl: The mean KL divergence, in nats, of the compressed model's predictions from the original's.
        top1: The share of predictions whose likeliest class is unchanged.
        snr_db: The output over its error, in decibels.
        metric, dense_metric: What `metric` returned, after and before; None without one.
    """

    layers: pd.DataFrame
    nbytes: int
    dense_nbytes: int
    kl: float
    top1: float
    snr_db: float
    metric: Any = None
    dense_metric: Any = None

    def __repr__(self) -> str:
        lines = [f"{format_bytes(self.nbytes)}, from {format_bytes(self.dense_nbytes)}"]
        if not math.isnan(self.top1):
            lines.append(f"KL divergence {self.kl:.3g}, top-1 agreement {self.top1:.1%}")
        lines.append(f"output signal-to-noise ratio {self.snr_db:.1f} dB")
        if self.metric is not None:
            lines.append(f"metric {self.metric}, from {self.dense_metric}")
        if len(self.layers):
            ranked = self.layers.sort_values("sensitivity", ascending=False)
            lines.append(ranked.to_string(max_rows=12, float_format="{:.3g}".format, index_names=False))
        return "\n".join(lines)


def _packed_weights(original: Original, small: Any) -> list[Candidate]:
    dense, packed = original.weights, Weights.of("compare", small)
    places = dict(zip(dense.names, dense.slots, strict=True))
    found = []
    for path, value in zip(packed.paths, packed.values, strict=True):
        if not is_resource(value):
            continue
        place = places.get(path)
        if place is None or dense.values[place].shape != (*value.stack_shape, *value.shape):
            raise ValueError(
                f"compare: small has {value} at {path!r}, but params has no weight of that shape there. "
                "Pass the parameters that small was compressed from."
            )
        found.append((place, value))
    return found


def _output_power(path: str, weight: np.ndarray, resource: Resource, moment: Any) -> float:
    """The mean square of the layer's output, summed over its channels and over a stack."""
    spec, total = resource.spec, 0.0
    for index in np.ndindex(resource.stack_shape):
        own = host_moment(f"compare: {path!r}", np.asarray(moment)[index], spec.groups, spec.depth)
        rows = spec.to_matrix(weight[index]).reshape(spec.groups, -1, spec.depth)
        total += np.sum(rows @ own * rows, dtype=np.float64)
    return max(total, 0.0)


def _describe(path: str, dense: Any, resource: Resource, moment: Any) -> dict[str, Any]:
    weight = np.asarray(dense, np.float32)
    error = np.asarray(restore(resource), np.float32) - weight
    row = {
        "path": path,
        "form": describe_form(resource),
        "dense_bytes": dense.nbytes,
        "bytes": resource.nbytes,
    }
    row["snr_db"] = decibels(*(np.square(w).sum(dtype=np.float64) for w in (weight, error)))
    if moment is not None:
        row["output_snr_db"] = decibels(*(_output_power(path, w, resource, moment) for w in (weight, error)))
    return row


def compare(
    apply: Callable[..., Any],
    params: Any,
    small: Any,
    batches: Iterable[Any],
    *,
    metric: Metric | None = None,
    logits: bool = True,
    sensitivity: str | None = "auto",
    moments: Mapping[str, Any] | None = None,
    backend: str = "auto",
    compute_dtype: Any = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Report:
    """Measures what compression did to a model, overall and layer by layer.

    Args:
        apply: The model, `apply(params, *batch, **kwargs)`. It returns one float array, or a dict of one.
        params: Its original parameters.
        small: The result of `compress`.
        batches: Tuples of arguments; what is not a tuple is the only argument. Keep them apart from
            the calibration data.
        metric: Your own score, `metric(apply, params)`. It is called with the original, and then with
            the accelerated function and `small`. `partial(perplexity, tokens=...)` is one.
        logits: Whether the output's last axis holds logits. If not, `kl` and `top1` are NaN.
        sensitivity: How to find the KL divergence that each weight would cause alone, or without logits
            the output's relative squared error. "gradient" estimates it for all weights at once from
            one backward pass per batch, which suits quantized weights only. "swap" runs the model again
            for each weight. "auto" swaps the pruned weights and estimates the others. None skips it.
        moments: From `calibrate`, to add each layer's `output_snr_db`.
        backend, compute_dtype: As for `accelerate`.
        kwargs: Keyword arguments for `apply`.

    Example:
        >>> import mnnjax as mj
        >>> rng = np.random.default_rng(0)
        >>> params, x = {"w": rng.standard_normal((64, 32), "f") / 8}, rng.standard_normal((100, 64), "f")
        >>> def apply(params, x):
        ...     return x @ params["w"]
        >>> report = compare(apply, params, mj.compress(apply, params, x, scheme=mj.Quant(8)), [x])
        >>> report.nbytes, round(report.layers.snr_db["w"])
        (2304, 46)
    """
    check_sensitivity("compare", sensitivity, ("auto", "gradient", "swap", None))
    check_moments("compare", moments)
    accelerated = accelerate(apply, backend=backend, compute_dtype=compute_dtype)
    original = Original("compare", apply, params, batches, kwargs, logits)
    packed, weights = _packed_weights(original, small), original.weights
    agreement = original.agreement(StaticJit(accelerated, kwargs), small, "Comparing")
    rows = [
        _describe(weights.paths[at], weights.values[at], resource, (moments or {}).get(weights.paths[at]))
        for at, resource in packed
    ]
    columns = ["path", "form", "dense_bytes", "bytes", "snr_db", *(["output_snr_db"] if moments else [])]
    layers = pd.DataFrame(rows, columns=columns).set_index("path")
    layers["sensitivity"] = measure_sensitivity(original, packed, sensitivity) if sensitivity else np.nan
    before, after = (None, None) if metric is None else (metric(apply, params), metric(accelerated, small))
    return Report(
        layers,
        total_nbytes("compare", small),
        total_nbytes("compare", params),
        *agreement,
        metric=after,
        dense_metric=before,
    )
