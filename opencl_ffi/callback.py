"""Runs a plan through pyopencl, from a host callback."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from opencl_ffi import driver
from opencl_ffi.exiting import wait_for_jax_at_exit

# A runner is called with the results to fill, the operands, and the layer if any operand is stacked.
Runner = Callable[[Sequence[np.ndarray], Sequence[np.ndarray], np.ndarray | None], None]


def stage(
    runner: Runner, result_type: Any, arrays: Sequence[jax.Array], layer: jax.Array | None, jax_on_cpu: bool
) -> Any:
    """Adds a call of `runner` to the computation that is being traced."""

    def in_place(context: Any, result: Any, operands: Sequence[Any], index: Any) -> None:
        driver.check_not_forked()
        results = result if isinstance(result, tuple) else (result,)
        index = None if index is None else np.asarray(index)
        runner(list(map(np.asarray, results)), list(map(np.asarray, operands)), index)

    def by_copy(operands: Sequence[Any], index: Any) -> Any:
        result = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), result_type)
        in_place(None, result, [np.asarray(operand, order="C") for operand in operands], index)
        return result

    wait_for_jax_at_exit()
    if jax_on_cpu:
        return buffer_callback(in_place, result_type, vmap_method="sequential")(arrays, layer)
    return jax.pure_callback(by_copy, result_type, arrays, layer, vmap_method="sequential")
