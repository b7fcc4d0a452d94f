"""A layer's `input_moment`: the mean of x xᵀ, which turns an error e in a row into e H eᵀ in its output."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._compress.solvers.device import exact_jit
from mnnjax._weight_spec import WeightSpec, check_finite

Moment = np.ndarray | jax.Array  # A user's is on the host, and one measured in sequence stays on the device.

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


def importance(moment: Moment, floor: float = 0.01) -> np.ndarray:
    """Returns each input's mean square plus `floor` times the typical one, so that none is worthless."""

    def raised(squares: np.ndarray) -> np.ndarray:
        seen = squares[squares > 0]
        # The mean would not do: a few of a language model's inputs have squares a million times the rest.
        return squares + floor * np.median(seen) if seen.size else np.ones_like(squares)

    return np.apply_along_axis(raised, -1, mean_squares(moment))


def mean_squares(moment: Moment) -> np.ndarray:
    """Returns the diagonals of `[..., K, K]` as float64. No more than that leaves a GPU."""
    if isinstance(moment, jax.Array) and jax.default_backend() == "cpu":
        moment = np.asarray(moment)  # This copies nothing, and spares a compilation.
    return np.asarray(moment.diagonal(axis1=-2, axis2=-1), np.float64)


def input_sizes(moment: Moment, damping: float) -> np.ndarray:
    """Returns each input's root mean square in float32, with the small ones raised by `damping`."""
    return np.sqrt(importance(moment, damping)).astype(np.float32)


def correlation(moment: jax.Array, sizes: jax.Array, damping: float | jax.Array) -> jax.Array:
    """Divides `[..., K, K]` by its `input_sizes`, for a positive definite matrix with a unit diagonal.

    `damping` shrinks the correlations, which a finite sample overstates.
    """
    unit = moment * (1 / (sizes * (1 + damping)))[..., None, :] * (1 / sizes)[..., None]
    return jnp.where(jnp.eye(sizes.shape[-1], dtype=bool), 1, unit)


def check_pivots(op: str, pivots: jax.Array) -> None:
    """Refuses the moment whose Cholesky factor has this diagonal, if there was no factor."""
    if np.isnan(np.asarray(pivots)).any():
        raise not_a_moment(op, "is not positive semi-definite")


@exact_jit
def _factor(moment: jax.Array, sizes: jax.Array, damping: float) -> tuple[jax.Array, jax.Array]:
    lower = jax.lax.linalg.cholesky(correlation(moment, sizes, damping), symmetrize_input=False)
    return lower, lower.diagonal(axis1=-2, axis2=-1)


def cholesky(op: str, moment: Moment, sizes: np.ndarray, damping: float) -> tuple[jax.Array, np.ndarray]:
    """Returns the lower factor of a moment's `correlation`, and its diagonal."""
    lower, pivots = _factor(moment, sizes, damping)
    check_pivots(op, pivots)
    return lower, np.asarray(pivots)


def typical_moment(spec: WeightSpec) -> np.ndarray:
    """Returns a moment `[groups, K, K]` like that of any convolution's inputs, for when none is measured.

    Inputs share a positive mean, and the taps of one channel are the more correlated the nearer they are.
    So rounding errors are made to cancel within a kernel and within an output channel, as in SQuant.
    """
    taps = np.array(list(np.ndindex(spec.kernel)))
    nearness = 0.7 ** np.linalg.norm(taps[:, None] - taps, axis=-1) + 0.05 * np.eye(len(taps))
    moment = np.kron(nearness.astype(np.float32), np.eye(spec.group_inputs, dtype=np.float32)) + 0.3
    return np.broadcast_to(moment, (spec.groups, *moment.shape))
