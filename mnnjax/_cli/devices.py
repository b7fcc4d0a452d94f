"""List the OpenCL devices, try a launch on each, and say how to mend what fails."""

import argparse
import platform

import jax
import numpy as np

import opencl_ffi
from mnnjax._cli.check import check_families
from mnnjax._cli.output import installed_version
from mnnjax._ops.resource import format_bytes
from opencl_ffi import Device, DeviceError, Launch, Operand, Plan, Program, Result

_DOUBLE = Program(
    "kernel void twice(global const int* x, global int* y) { y[get_global_id(0)] = 2 * x[get_global_id(0)]; }"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--check",
        action="store_true",
        help="also run every kernel family against the reference on the device in use, for a bug report",
    )


def _launch_fault(device: Device) -> str | None:
    """Runs a tiny kernel on the device, and says what went wrong, if anything did."""
    x = np.arange(8, dtype=np.int32)
    plan = Plan(
        (Launch(_DOUBLE, "twice", (8,), (1,), (Operand(0), Result())),),
        jax.ShapeDtypeStruct(x.shape, x.dtype),
    )
    try:
        with opencl_ffi.use_device(device):
            y = np.asarray(opencl_ffi.call(plan, x))
    except RuntimeError as error:
        return str(error)
    if (y != 2 * x).any():
        return "A test kernel gave a wrong result. Reinstall or update the driver."
    return None


def _route(device: Device) -> str:
    """Says how JAX reaches the kernels, and why not by a faster way if there is one."""
    if jax.default_backend() != "cpu":
        if fault := opencl_ffi.why_not_in_xla():
            return f'backend="auto" takes the reference: {fault.rstrip(".")}.'
        return "Kernels run inside JAX's own program, on its CUDA stream."
    if not device.shares_memory:
        return "Kernels run through the host callback, which uploads their inputs."
    if absence := opencl_ffi.why_no_handler():
        return f"Kernels run through the host callback. The compiled handler is faster, but {absence}."
    return "Kernels run through the compiled handler."


def _report(device: Device) -> int:
    """Prints what a bug report needs, and returns the command's exit status."""
    versions = [
        f"{name} {installed_version(name)}" for name in ("mnnjax", "jax", "jaxlib", "pyopencl", "numpy")
    ]
    print(f"\n{', '.join(versions)}\nPython {platform.python_version()} on {platform.platform()}")
    print(f"JAX on {jax.default_backend()}; kernels on {device!r}\n")
    faults = check_families()
    for name, fault in faults.items():
        print(f"ok      {name}" if fault is None else f"FAILED  {name}: {fault}")
    failed = sum(fault is not None for fault in faults.values())
    print(f"\n{len(faults) - failed} of {len(faults)} kernel families agree with the reference.")
    return 1 if failed else 0


def run(args: argparse.Namespace) -> int:
    devices = opencl_ffi.devices()
    faults = [_launch_fault(device) for device in devices]
    for index, (device, fault) in enumerate(zip(devices, faults, strict=True)):
        kind = "GPU" if device.is_gpu else "CPU"
        print(
            f"{index}: {device}: {kind}, {device.compute_units} compute units, {format_bytes(device.memory)}"
        )
        print("   A test launch works." if fault is None else f"   FAILED. {fault}")
    if not devices and jax.default_backend() != "cpu":
        raise DeviceError(str(opencl_ffi.why_not_in_xla()))
    device = opencl_ffi.current_device()
    print(f"In use: {device}. {_route(device)}")
    print("To choose another, set PYOPENCL_CTX to part of its name or call opencl_ffi.use_device.")
    if dict(zip(devices, faults, strict=True)).get(device):
        raise DeviceError(f"{device} failed its test launch.")
    return _report(device) if args.check else 0
