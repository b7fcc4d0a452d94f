"""Runs a plan from inside a JAX computation."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from opencl_ffi import callback, cuda, driver, native
from opencl_ffi.choice import current_device
from opencl_ffi.device import Device
from opencl_ffi.errors import DeviceError
from opencl_ffi.fitting import fitted
from opencl_ffi.in_place import InPlaceRunner
from opencl_ffi.plan import Derived, Image, OperandSpec, Plan
from opencl_ffi.queue import queue_for
from opencl_ffi.uploading import UploadingRunner


def _check_builtin(is_in_place: bool, jax_on_cpu: bool) -> None:
    if not is_in_place:
        raise DeviceError(
            "The built-in device runs only plans that work in place, with one result and no Image, Derived, "
            "Part or Loop. Install an OpenCL driver for this one."
        )
    if reason := native.why_no_handler() if jax_on_cpu else "JAX runs on an accelerator":
        raise DeviceError(f"The built-in device needs the compiled handler, but {reason}.")


def call(
    plan: Plan,
    *operands: Any,
    device: Device | None = None,
    layer: Any = None,
    stacked: Collection[int] = (),
    constant: Mapping[int, Callable[[], bool]] | None = None,
    compared: Collection[int] = (),
    jax_platform: str | None = None,
) -> Any:
    """Runs `plan` on `operands`, eagerly or inside `jit`. Programs are built now, not when it runs.

    Args:
        plan: The launches, and the shape and dtype of their result.
        operands: Arrays, which the plan refers to as `Operand(index)`.
        device: The default is `current_device()`.
        layer: An integer scalar that picks from the leading axis of the `stacked` operands.
        stacked: The indices of the operands of which kernels see only one layer.
        constant: By an operand's index, a function that says whether it is the same on every run of the
            calling executable. A device with its own memory asks at the first run, and uploads those once.
        compared: The indices of operands that rarely change. For such a device, the host keeps a copy of
            each, and uploads it again only if it differs from that.
        jax_platform: Where JAX runs the calling computation. The default is JAX's default back end.

    Raises:
        DeviceError: A program does not build, or the plan does not fit the device.
    """
    driver.check_not_forked()
    device = device or current_device()
    arrays = [jnp.asarray(operand) for operand in operands]
    if bool(stacked) != (layer is not None):
        raise ValueError("call: layer= and stacked= go together. Pass both or neither.")
    specs = [OperandSpec.of(array, is_stacked=index in stacked) for index, array in enumerate(arrays)]
    layer = None if layer is None else jnp.asarray(layer, jnp.int32)
    jax_on_cpu = (jax_platform or jax.default_backend()) == "cpu"
    with driver.device_errors(f"{device} cannot prepare a kernel"):
        plan = fitted(device, plan, specs)
        if device.runs_in_xla and not jax_on_cpu and plan.is_plain:
            return cuda.stage(queue_for(device.handle).ptx, plan, specs, arrays, layer)
        if plan.aliases:
            raise DeviceError("Only a plan inside XLA's program, with JAX on CUDA, can update an operand.")
        needs_copies = any(isinstance(argument, Image | Derived) for argument in plan.arguments())
        runner: callback.Runner
        has_one_result = not isinstance(plan.result, tuple)
        is_in_place = device.shares_memory and plan.is_plain and has_one_result and not needs_copies
        if device.is_builtin:
            _check_builtin(is_in_place, jax_on_cpu)
        if not is_in_place:
            runner = UploadingRunner(device, plan, specs, constant or {}, compared)
        elif native.why_no_handler():  # The two have separate locks, so a process uses only one of them.
            runner = InPlaceRunner(device, plan, specs)
        else:
            return native.stage(device, plan, specs, arrays if layer is None else [*arrays, layer])
        return callback.stage(runner, plan.result, arrays, layer, jax_on_cpu)
