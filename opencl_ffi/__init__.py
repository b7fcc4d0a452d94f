"""Runs OpenCL kernels from inside `jax.jit`. Importing it loads no driver."""

from opencl_ffi.bridge import call
from opencl_ffi.counters import stats
from opencl_ffi.device import Device, current_device, devices, use_device
from opencl_ffi.errors import DeviceError
from opencl_ffi.plan import Constant, Derived, Image, Launch, Operand, Plan, Program, Result, Scratch

__all__ = [
    "Constant",
    "Derived",
    "Device",
    "DeviceError",
    "Image",
    "Launch",
    "Operand",
    "Plan",
    "Program",
    "Result",
    "Scratch",
    "call",
    "current_device",
    "devices",
    "stats",
    "use_device",
]
