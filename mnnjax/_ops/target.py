"""What machine this is. `policy.py` decides every "auto" from the record that `current_target` gives."""

import contextlib
import dataclasses
import enum

import jax

import opencl_ffi
from opencl_ffi import Device, DeviceError, host_device, is_chosen, why_no_handler, why_not_in_xla


class Route(enum.Enum):
    """How JAX's arrays reach the kernels."""

    SHARED = "JAX runs on the CPU, and the device works on its buffers in place"
    GPU = "JAX runs on the CPU, and the device is a GPU with its own memory, so ops run in regions"
    COPIED = "JAX runs on the CPU, and the device is no GPU, but needs copies all the same"
    CUDA = "JAX runs on an NVIDIA GPU, and the kernels become part of its program"
    ACCELERATOR = "JAX runs on an accelerator, which the kernels reach only through the host"
    NO_DEVICE = "JAX runs on the CPU, and no device is in use"


@dataclasses.dataclass(frozen=True)
class Rates:
    """Rough speeds of one class of device, good enough to tell a clear loss from a clear gain."""

    multiply_adds: float  # per second, of one SIMD lane of a CPU or one compute unit of a GPU
    bytes: float  # per second, of one core or compute unit
    most_bytes: float = float("inf")  # per second, of all of them together


CPU_RATES = Rates(multiply_adds=3e9, bytes=10e9, most_bytes=60e9)
GPU_RATES = Rates(multiply_adds=30e9, bytes=10e9)


@dataclasses.dataclass(frozen=True)
class Crossovers:
    """The sizes at which XLA overtakes the kernels, with JAX on CUDA. The defaults are a Hopper's."""

    # One op, whose reference is exact in float32: cuBLAS wins products that are this wide and this long.
    float32_outputs: int = 2048
    float32_work: int = 1 << 30
    # A model's own product, per second and compute unit: in 16 bits, in TF32, and in full float32.
    unit_multiply_adds: float = 2.75e12
    unit_tf32_multiply_adds: float = 1.25e12
    unit_exact_multiply_adds: float = 0.18e12
    # Where such a product overtakes kernels that have no estimate, as those of convolutions.
    unpacking_work: int = 1 << 28  # multiply-adds; below it, launches and the fused epilogue count for more
    unpacking_rows: int = 64
    unpacking_rows_against_codes: int = 512  # where the kernels use tensor cores too, on the exact codes
    even_density: float = 0.25  # at which the sparse kernels take as long as the dense ones
    least_density: float = 0.04  # below it they win at any size
    fewest_inputs: int = 16  # fewer input channels leave tensor cores mostly idle
    # Two gated products run as one up to this many rows, since a launch costs more than XLA's gating.
    merged_gate_rows: int = 32


@dataclasses.dataclass(frozen=True)
class Target:
    """The machine that a function is traced for.

    Attributes:
        jax_platform: What JAX computes on: "cpu", "gpu" or "tpu".
        device: What runs the kernels, or None if nothing does. Its `features` and `vector_width` tell
            planners about the hardware.
        why_no_device: The reason for that, with the way out.
        alternative: For a GPU that the user did not choose, the CPU device that "auto" may prefer.
        is_chosen: Whether the user picked the device.
        has_handler: Whether calls go through the compiled handler, which is quicker than the callback.
    """

    jax_platform: str = "cpu"
    device: Device | None = None
    why_no_device: str = "there is no OpenCL device"
    alternative: Device | None = None
    is_chosen: bool = False
    has_handler: bool = False
    crossovers: Crossovers = Crossovers()

    @property
    def route(self) -> Route:
        if self.jax_platform != "cpu":
            return Route.CUDA if self.device and self.device.runs_in_xla else Route.ACCELERATOR
        if self.device is None:
            return Route.NO_DEVICE
        if self.device.shares_memory:
            return Route.SHARED
        return Route.GPU if self.device.is_gpu else Route.COPIED


_override = jax.make_user_context(None)  # It is part of jit's cache key, so another target retraces.


def use_target(target: Target) -> contextlib.AbstractContextManager[None]:
    """Makes `current_target` give `target`, in this thread and within a `with` block."""
    return _override(target)


def current_target(backend: str = "auto") -> Target:
    """Describes the machine as `backend` may use it. For "reference", no driver is loaded."""
    override: Target | None = _override.value
    platform = override.jax_platform if override else jax.default_backend()
    if backend == "reference":
        return Target(platform, why_no_device='backend="reference" was asked for')
    if override:
        return override
    if backend == "auto" and platform != "cpu" and (fault := why_not_in_xla()):
        return Target(platform, why_no_device=fault)
    try:
        device = opencl_ffi.current_device()
    except DeviceError as error:
        return Target(platform, why_no_device=str(error))
    target = Target(platform, device, is_chosen=is_chosen())
    alternative = host_device() if target.route is Route.GPU and not target.is_chosen else None
    has_handler = (device.shares_memory or alternative is not None) and not why_no_handler()
    return dataclasses.replace(target, alternative=alternative, has_handler=has_handler)
