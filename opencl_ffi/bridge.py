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
from opencl_ffi.errors import DeviceError
from opencl_ffi.in_place import InPlaceRunner
from opencl_ffi.plan import Constant, Derived, Image, Operand, OperandSpec, Plan, Result, Scratch
from opencl_ffi.uploading import UploadingRunner

Runner = Callable[[np.ndarray, Sequence[np.ndarray], np.ndarray | None], None]


def _nbytes(array: Any) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def _check(device: Device, plan: Plan, operands: Sequence[OperandSpec]) -> None:
    for argument in plan.arguments():
        if isinstance(argument, Operand | Image) and not 0 <= argument.index < len(operands):
            raise ValueError(f"call: the plan uses {argument}, but there are {len(operands)} operands.")
        if not isinstance(argument, Operand | Result | Scratch | Constant | Image | Derived | np.generic):
            raise ValueError(
                f"call: the argument {argument!r} has no OpenCL type. Pass a NumPy scalar, such as np.int32."
            )
    sizes = [_nbytes(plan.result), *(spec.nbytes for spec in operands), *plan.scratch_sizes().values()]
    sizes += [argument.nbytes for argument in plan.arguments() if isinstance(argument, Derived)]
    if min(sizes) == 0:
        raise ValueError("call: an operand or the result is empty, which OpenCL does not allow.")
    if max(sizes) > device.max_allocation:
        raise DeviceError(
            f"A buffer of {max(sizes):,} bytes is needed, but {device} allocates at most "
            f"{device.max_allocation:,} at once. Use a smaller batch, or split the weight."
        )
    for launch in plan.launches:
        if math.prod(launch.local_size) > device.max_group_size:
            raise DeviceError(
                f"Kernel {launch.kernel!r} has work-groups of {launch.local_size}, but {device} allows "
                f"at most {device.max_group_size} items a group."
            )
        if any(size % group for size, group in zip(launch.global_size, launch.local_size, strict=True)):
            raise ValueError(
                f"call: local_size={launch.local_size} must divide global_size={launch.global_size}."
            )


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
    _check(device, plan, specs)
    arrays += [] if layer is None else [jnp.asarray(layer, jnp.int32)]
    jax_on_cpu = (jax_platform or jax.default_backend()) == "cpu"
    if not device.shares_memory or any(isinstance(each, Image | Derived) for each in plan.arguments()):
        runner = UploadingRunner(device, plan, specs, constant or {})
        return _host_call(runner, plan, arrays, layer is not None, jax_on_cpu)
    # The handler and the callback have separate locks, so a process must use only one of them.
    if native.is_available():
        key = native.register(device, plan, specs)
        return jax.ffi.ffi_call(native.TARGET, plan.result, vmap_method="sequential")(*arrays, plan=key)
    return _host_call(_in_place_runner(device, plan, specs), plan, arrays, layer is not None, jax_on_cpu)
