"""A layer's `input_moment`: the mean of x xᵀ, which turns an error e in a row into e H eᵀ in its output."""

from typing import Any

import jax
import numpy as np

from mnnjax._weight_spec import WeightSpec, check_finite

_SYMMETRY_TOLERANCE = 0.02  # as a correlation; wide enough for a moment that was summed in bfloat16


def host_moment(op: str, input_moment: Any, groups: int, depth: int) -> np.ndarray:
    """Checks a moment for a weight with K = `depth`, and returns it as float32 `[groups, K, K]`."""
    if isinstance(input_moment, jax.core.Tracer):
        raise ValueError(f"{op}: input_moment is traced, but its values are needed. Close over it instead.")
    moment = np.asarray(input_moment)
    shape = (groups, depth, depth)
    if moment.shape != shape and not (groups == 1 and moment.shape == shape[1:]):
        got = type(input_moment).__name__ if moment.dtype == object else f"of shape {moment.shape}"
        raise ValueError(
            f"{op}: input_moment is {got}, but this weight needs {shape if groups > 1 else shape[1:]}: the "
            "mean of x xᵀ over its unfolded inputs. Pass this layer's entry from calibrate, and check layout."
        )
    if not np.can_cast(moment.dtype, np.float64):
        raise ValueError(f"{op}: input_moment is {moment.dtype}, but must be real. Cast it to float32.")
    check_finite(op, "input_moment", moment)
    moment = moment.astype(np.float32, copy=False).reshape(shape)
    squares = np.diagonal(moment, axis1=1, axis2=2)
    if squares.min() < 0:
        raise not_a_moment(op, f"has {squares.min():g} on its diagonal")
    size = np.sqrt(squares)
    for start in range(0, depth, 256):
        part = slice(start, start + 256)
        mismatch = np.abs(moment[:, part] - moment[:, :, part].swapaxes(1, 2))
        if (mismatch > _SYMMETRY_TOLERANCE * size[:, part, None] * size[:, None] + 1e-20).any():
            raise not_a_moment(op, "is not symmetric")
    return moment


def not_a_moment(op: str, fault: str) -> ValueError:
    return ValueError(
        f"{op}: input_moment {fault}, so it is no mean of x xᵀ. For inputs x of shape [samples, K], pass "
        "x.T @ x / len(x) in float32, or use calibrate."
    )


def missing_moment(op: str, method: str, instead: str) -> ValueError:
    return ValueError(
        f'{op}: method="{method}" needs input_moment, which calibrate gives. With compress, pass '
        f'calibration= or moments=. Or use method="{instead}", which needs no data.'
    )


def importance(moment: np.ndarray, floor: float = 0.01) -> np.ndarray:
    """Returns each input's mean square plus `floor` times the typical one, so that none is worthless."""
    squares = np.diagonal(moment).astype(np.float64)
    seen = squares[squares > 0]
    # The mean would not do: a few of a language model's inputs have squares a million times the rest.
    return squares + floor * np.median(seen) if seen.size else np.ones_like(squares)


def correlation(moment: np.ndarray, damping: float) -> tuple[np.ndarray, np.ndarray]:
    """Splits `[K, K]` into each input's size, at most 1, and a positive definite matrix with a unit diagonal.

    `damping` shrinks the correlations, which a finite sample overstates, and raises the small inputs.
    """
    size = np.sqrt(importance(moment, damping))
    unit = moment / (size * (1 + damping)).astype(np.float32)
    unit /= size.astype(np.float32)[:, None]
    np.fill_diagonal(unit, 1)
    return (size / size.max()).astype(np.float32), unit


def cholesky(op: str, unit: np.ndarray) -> np.ndarray:
    """Returns the lower factor of a matrix from `correlation`."""
    import scipy.linalg

    try:
        return scipy.linalg.cholesky(unit, lower=True, check_finite=False)
    except np.linalg.LinAlgError:
        raise not_a_moment(op, "is not positive semi-definite") from None


def typical_moment(spec: WeightSpec) -> np.ndarray:
    """Returns a moment `[groups, K, K]` like that of any convolution's inputs, for when none is measured.

    Inputs share a positive mean, and the taps of one channel are the more correlated the nearer they are.
    So rounding errors are made to cancel within a kernel and within an output channel, as in SQuant.
    """
    taps = np.array(list(np.ndindex(spec.kernel)))
    nearness = 0.7 ** np.linalg.norm(taps[:, None] - taps, axis=-1) + 0.05 * np.eye(len(taps))
    moment = np.kron(nearness.astype(np.float32), np.eye(spec.group_inputs, dtype=np.float32)) + 0.3
    return np.broadcast_to(moment, (spec.groups, *moment.shape))
