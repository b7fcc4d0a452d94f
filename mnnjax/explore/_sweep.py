"""Accuracy, size and speed of one model under several schemes."""

import collections
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import pandas as pd

from mnnjax._accelerate.accelerate import accelerate
from mnnjax._compress.batches import Metric, StaticJit, check_batches, total_nbytes
from mnnjax._compress.compress import compress
from mnnjax._compress.measuring.agreement import Original
from mnnjax._compress.schemes import Scheme
from mnnjax._progress import track
from opencl_ffi.tuning import median_seconds

ORIGINAL = "original"

_TURNS = 5
_TURN_SECONDS = 0.05  # a short call is repeated for this long


def _label(scheme: Any) -> str:
    """A scheme as it would be typed, without its defaults."""
    if not isinstance(scheme, Scheme):
        return getattr(scheme, "__name__", type(scheme).__name__)
    options = [
        f"{name}={getattr(value, '__name__', None) or repr(value)}"
        for name, value in vars(scheme).items()
        if (name in ("bits", "sparsity") and value is not None) or value != getattr(type(scheme), name)
    ]
    return f"{type(scheme).__name__}({', '.join(options)})"


def _named(schemes: Any) -> dict[Any, Any]:
    if not isinstance(schemes, Iterable):
        raise TypeError(f"sweep: schemes={schemes!r} must be a list of schemes, or a dict of them by name.")
    pairs = list(schemes.items()) if isinstance(schemes, Mapping) else [(_label(s), s) for s in schemes]
    for name, scheme in pairs:
        if isinstance(scheme, type) or not (isinstance(scheme, Scheme) or callable(scheme)):
            raise TypeError(f"sweep: {name!r} is {scheme!r}, but must be a scheme, such as Quant(bits=4).")
    for name, count in collections.Counter([ORIGINAL, *(name for name, _ in pairs)]).items():
        if count > 1:
            raise ValueError(f"sweep: {count} rows would be named {name!r}. Pass a dict with other names.")
    return dict(pairs)


def _turn(call: Callable[[], Any]) -> float:
    return median_seconds(lambda: jax.block_until_ready(call()), _TURN_SECONDS)


def _time_in_turns(calls: list[Callable[[], Any]], description: str) -> list[float]:
    """The median seconds of each call. They take turns, so that other load slows all alike."""
    for call in calls:
        jax.block_until_ready(call())
    turns = [[_turn(call) for call in calls] for _ in track(range(_TURNS), description)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def sweep(
    apply: Callable[..., Any],
    params: Any,
    schemes: Mapping[Any, Any] | Iterable[Any],
    batches: Iterable[Any],
    *,
    moments: Mapping[str, Any] | None = None,
    calibration: Iterable[Any] | None = None,
    metric: Metric | None = None,
    logits: bool = True,
    timed_batch: Any = None,
    backend: str = "auto",
    compute_dtype: Any = None,
    kwargs: Mapping[str, Any] | None = None,
) -> pd.DataFrame:
    """Compresses a model with each scheme in turn, and measures its accuracy, size and speed.

    Args:
        schemes: A list of what `compress` takes as `scheme`, or a dict of them by name.
        moments, calibration: One or the other, for `compress`. `calibration` is run for every scheme.
        metric: As for `compare`, but its result must convert to a float.
        timed_batch: The batch to time, such as a single token or image. The default is the first.
        apply, params, batches, logits, backend, compute_dtype, kwargs: As for `compare`.

    Returns:
        A row named "original", and one for each scheme. The columns are `bytes`, `kl`, `top1`,
        `snr_db` and, if given, `metric`, as in a `Report`; `seconds`, the median time of one jitted
        call; and `speedup` over the original, which is timed again in turns with each scheme.

    Example:
        >>> import mnnjax as mj, numpy as np
        >>> params, x = {"w": np.eye(64, dtype="f")}, np.eye(64, dtype="f")
        >>> sweep(lambda params, x: x @ params["w"], params, [mj.Quant(8), mj.Quant(4)], [x]).bytes.to_dict()
        {'original': 16384, 'Quant(bits=8)': 4608, 'Quant(bits=4)': 2560}
    """
    schemes, accelerated = _named(schemes), accelerate(apply, backend=backend, compute_dtype=compute_dtype)
    original = Original("sweep", apply, params, batches, kwargs, logits)
    timed = original.batches[0] if timed_batch is None else check_batches("sweep", [timed_batch])[0]
    baseline = original.run.bind(params, *timed)

    def measure(description: str, function: Callable[..., Any], run: StaticJit, tree: Any) -> dict[str, Any]:
        row = {"bytes": total_nbytes("sweep", tree), **original.agreement(run, tree, description)._asdict()}
        if metric is not None:
            row["metric"] = float(metric(function, tree))
        calls = [baseline] if tree is params else [baseline, run.bind(tree, *timed)]
        seconds = _time_in_turns(calls, f"{description}, timing")
        return row | {"seconds": seconds[-1], "speedup": seconds[0] / seconds[-1]}

    calibration = list(calibration) if isinstance(calibration, Iterator) else calibration
    options: dict[str, Any] = {"moments": moments, "calibration": calibration, "kwargs": kwargs}
    rows = {ORIGINAL: measure(ORIGINAL, apply, original.run, params)}
    for number, (name, scheme) in enumerate(schemes.items(), 1):
        small = compress(apply, params, *original.batches[0], scheme=scheme, **options)
        description = f"{number} of {len(schemes)}: {name}"
        rows[name] = measure(description, accelerated, StaticJit(accelerated, kwargs), small)
    return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="scheme", tupleize_cols=False))
