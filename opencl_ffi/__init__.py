"""Runs OpenCL kernels from inside `jax.jit`. Importing it loads no driver.

`__all__` is everything that mnnjax may use of this package. Its modules `pinned` and `tuning` have their own.
"""

from opencl_ffi import pinned, tuning
from opencl_ffi.bridge import call
from opencl_ffi.cache import folder as cache_folder
from opencl_ffi.choice import (
    add_gpu_check,
    current_device,
    devices,
    host_device,
    is_chosen,
    use_device,
    why_not_in_xla,
)
from opencl_ffi.counters import stats
from opencl_ffi.device import Device
from opencl_ffi.driver import check_not_forked
from opencl_ffi.errors import DeviceError
from opencl_ffi.fitting import can_build, fitted_launches
from opencl_ffi.native import has_team, why_no_handler
from opencl_ffi.plan import (
    Constant,
    Derived,
    Image,
    Launch,
    Loop,
    Operand,
    Part,
    Plan,
    Program,
    Result,
    Scratch,
    arguments_of,
    pick_layer,
)

__all__ = [
    "Constant",
    "Derived",
    "Device",
    "DeviceError",
    "Image",
    "Launch",
    "Loop",
    "Operand",
    "Part",
    "Plan",
    "Program",
    "Result",
    "Scratch",
    "add_gpu_check",
    "arguments_of",
    "cache_folder",
    "call",
    "can_build",
    "check_not_forked",
    "current_device",
    "devices",
    "fitted_launches",
    "has_team",
    "host_device",
    "is_chosen",
    "pick_layer",
    "pinned",
    "stats",
    "tuning",
    "use_device",
    "why_no_handler",
    "why_not_in_xla",
]
