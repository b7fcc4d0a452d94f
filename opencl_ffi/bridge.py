"""Runs a plan from inside a JAX computation."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from opencl_ffi import driver, native
from opencl_ffi.device import Device, current_device
from opencl_ffi.fitting import fitted
from opencl_ffi.in_place import InPlaceRunner
from opencl_ffi.plan import Derived, Image, OperandSpec, Plan
from opencl_ffi.uploading import UploadingRunner

Runner = Callable[[np.ndarray, Sequence[np.ndarray], np.ndarray | None], None]


def _nbytes(array: Any) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


_in_place_runner = functools.cache(InPlaceRunner)


def _host_call(
    runner: Runner, plan: Plan, arrays: Sequence[Any], has_layer: bool, jax_on_cpu: bool
) -> jax.Array:
    def run(result: np.ndarray, buffers: Sequence[Any]) -> None:
        driver.check_not_forked()
        operands = [np.asarray(buffer) for buffer in buffers]
        layer = operands.pop() if has_layer else None
        runner(result, operands, layer)

    def in_place(context: Any, result: Any, *buffers: Any) -> None:
        run(np.asarray(result), buffers)

    def by_copy(*buffers: Any) -> np.ndarray:
        result = np.empty(plan.result.shape, plan.result.dtype)
        run(result, [np.ascontiguousarray(buffer).reshape(buffer.shape) for buffer in buffers])
        return result

    if jax_on_cpu:
        return buffer_callback(in_place, plan.result, vmap_method="sequential")(*arrays)
    return jax.pure_callback(by_copy, plan.result, *arrays, vmap_method="sequential")


def call(
    plan: Plan,
    *operands: Any,
    device: Device | None = None,
    layer: Any = None,
    stacked: Collection[int] = (),
    constant: Mapping[int, Callable[[], bool]] | None = None,
    jax_platform: str | None = None,
) -> jax.Array:
    """Runs `plan` on `operands`, eagerly or inside `jit`. Programs are built now, not when it runs.

    Args:
        plan: The launches, and the shape and dtype of their result.
        operands: Arrays, which the plan refers to as `Operand(index)`.
        device: The default is `current_device()`.
        layer: An integer scalar that picks from the leading axis of the `stacked` operands.
        stacked: The indices of the operands of which kernels see only one layer.
        constant: By an operand's index, a function that says whether it is the same on every run of the
            calling executable. A device with its own memory asks at the first run, and uploads those once.
        jax_platform: Where JAX runs the calling computation. The default is JAX's default back end.

    Raises:
        DeviceError: A program does not build, or the plan does not fit the device.
    """
    device = device or current_device()
    arrays = [jnp.asarray(operand) for operand in operands]
    if bool(stacked) != (layer is not None):
        raise ValueError("call: layer= and stacked= go together. Pass both or neither.")
    layers = [len(array) if index in stacked else 0 for index, array in enumerate(arrays)]
    specs = tuple(
        OperandSpec(_nbytes(array) // max(1, count), count)
        for index, (array, count) in enumerate(zip(arrays, layers, strict=True))
    )
    arrays += [] if layer is None else [jnp.asarray(layer, jnp.int32)]
    jax_on_cpu = (jax_platform or jax.default_backend()) == "cpu"
    with driver.device_errors(f"{device} cannot prepare a kernel"):
        plan = fitted(device, plan, specs)
        if not device.shares_memory or any(isinstance(each, Image | Derived) for each in plan.arguments()):
            runner = UploadingRunner(device, plan, specs, constant or {})
            return _host_call(runner, plan, arrays, layer is not None, jax_on_cpu)
        # The handler and the callback have separate locks, so a process must use only one of them.
        if native.is_available():
            key = native.register(device, plan, specs)
            return jax.ffi.ffi_call(native.TARGET, plan.result, vmap_method="sequential")(*arrays, plan=key)
        return _host_call(_in_place_runner(device, plan, specs), plan, arrays, layer is not None, jax_on_cpu)
