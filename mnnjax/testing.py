"""Equivalence assertions in the style of chex."""

import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import numpy as np

import opencl_ffi
from mnnjax._ops import primitive
from mnnjax._ops.explain import recorded_explanations
from mnnjax._ops.op import Op, Operands
from mnnjax._ops.tolerance import error_bound, largest_finite, mismatches

__all__ = ["assert_backends_close"]


def _magnitudes(run: Callable[[], Any]) -> list[tuple[float, float]]:
    """Returns two sizes for each op that `run` calls: its largest sum of |x| |w|, and its largest output."""
    found = []

    def note(call: Op, device: Any, operands: Operands) -> None:
        outputs = [primitive.evaluate(call, operands)]

        def bare(op: Op, operands: Operands) -> jax.Array:
            outputs.append(primitive.evaluate(op.on(operands), operands))
            return outputs[-1]

        # The output before the activation counts too. Otherwise an activation that saturates would look as if
        # the function had scaled the output down.
        if call.is_fused:
            call.unfused(bare, operands)
        found.append((float(call.largest_terms(operands)), max(map(largest_finite, outputs))))

    with primitive.observe(note), jax.disable_jit():
        run()
    return found


def assert_backends_close(op: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Asserts that `op(*args, backend=..., **kwargs)` agrees on OpenCL and on the reference.

    The results may differ by 2e-5 of the largest output before the activation, or by 1e-4 if Strassen
    or Winograd ran, plus 1e-7 of the largest sum of |x| |w|, plus one unit in the last place of their type.
    They must be finite in the same places.

    Args:
        op: An op, or any function that takes `backend=` and returns a pytree of arrays.

    Raises:
        AssertionError: If the results differ, or if no OpenCL kernel ran.

    Example:
        >>> import jax.numpy as jnp, mnnjax as mj
        >>> assert_backends_close(mj.linear, jnp.ones((2, 64)), mj.pack_quant(jnp.ones((64, 8))))
    """
    expected = op(*args, **kwargs, backend="reference")
    launches = opencl_ffi.stats().launches
    got = jax.block_until_ready(op(*args, **kwargs, backend="opencl"))
    if opencl_ffi.stats().launches == launches:
        raise AssertionError(
            f"No OpenCL kernel ran in {op!r}. Does it pass backend= on, and is its result empty?"
        )
    chex.assert_trees_all_equal_shapes_and_dtypes(got, expected)

    algorithms = {plan.algorithm for plan in recorded_explanations(op, *args, **kwargs, backend="opencl")}
    # Strassen and Winograd have a wider bound than all other algorithms.
    algorithm = min(algorithms & {"strassen", "winograd"}, default="direct")
    unclamped = expected
    if kwargs.get("activation") is not None:
        unclamped = op(*args, **kwargs | {"activation": None}, backend="reference")

    magnitudes = functools.cache(lambda: _magnitudes(lambda: op(*args, **kwargs, backend="opencl")))

    def compare(path: Any, ours: Any, reference: Any, before_activation: Any) -> None:
        bound = error_bound(reference, algorithm, before_activation)
        if mismatches(ours, reference, bound).any():
            # The bound's term for cancellation takes another run, so it is added only where it could matter.
            # A function may scale an op's output down, and then that term shrinks alike.
            largest = max(largest_finite(reference), largest_finite(before_activation))
            scaled = [sums * (largest / output if output > largest else 1) for sums, output in magnitudes()]
            bound = error_bound(reference, algorithm, before_activation, max(scaled, default=0))
        wrong = np.argwhere(mismatches(ours, reference, bound))
        if len(wrong):
            at = tuple(wrong[0].tolist())
            raise AssertionError(
                f"The back ends differ in {len(wrong)} of {reference.size} values of "
                f"result{jax.tree_util.keystr(path)}. At {at}, OpenCL gives {ours[at]} and the reference "
                f"{reference[at]}, but only {bound[at]:.3g} is allowed."
            )

    jax.tree.map_with_path(compare, got, expected, unclamped)
