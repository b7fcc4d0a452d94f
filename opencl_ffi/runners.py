"""The ways to run a plan. The first that the device and the plan allow is taken."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from opencl_ffi import cuda, driver, native
from opencl_ffi.device import Device
from opencl_ffi.exiting import wait_for_jax_at_exit
from opencl_ffi.in_place import InPlaceRunner
from opencl_ffi.plan import Derived, Image, OperandSpec, Plan
from opencl_ffi.queue import queue_for
from opencl_ffi.uploading import UploadingRunner


@dataclasses.dataclass(frozen=True)
class Call:
    """A plan that fits its device, with the arguments of `opencl_ffi.call`."""

    device: Device
    plan: Plan
    specs: tuple[OperandSpec, ...]
    arrays: Sequence[jax.Array]
    layer: jax.Array | None
    constant: Mapping[int, Callable[[], bool]]
    compared: Collection[int]
    jax_on_cpu: bool

    @property
    def buffers(self) -> list[jax.Array]:
        return [*self.arrays] if self.layer is None else [*self.arrays, self.layer]

    @property
    def is_in_place(self) -> bool:
        """Whether kernels can use the host's buffers as they are."""
        needs_copies = any(isinstance(each, Image | Derived) for each in self.plan.arguments())
        return self.device.shares_memory and self.plan.is_plain and not needs_copies


@dataclasses.dataclass(frozen=True)
class Runner:
    can_run: Callable[[Call], bool]
    stage: Callable[[Call], jax.Array]  # builds the programs, and adds the call to JAX's computation


def _callback(call: Call, run: Callable[[Sequence[np.ndarray], Sequence[np.ndarray], Any], None]) -> Any:
    result_type, has_layer = call.plan.result, call.layer is not None  # `call` holds tracers, which must go

    def run_on(result: Any, operands: list[np.ndarray]) -> None:
        driver.check_not_forked()
        layer = operands.pop() if has_layer else None
        results = result if isinstance(result, tuple) else (result,)
        run([np.asarray(each) for each in results], operands, layer)

    def in_place(context: Any, result: Any, *buffers: Any) -> None:
        run_on(result, [np.asarray(buffer) for buffer in buffers])

    def by_copy(*buffers: Any) -> Any:
        result = jax.tree.map(lambda each: np.empty(each.shape, each.dtype), result_type)
        run_on(result, [np.ascontiguousarray(buffer).reshape(buffer.shape) for buffer in buffers])
        return result

    wait_for_jax_at_exit()
    if call.jax_on_cpu:
        return buffer_callback(in_place, result_type, vmap_method="sequential")(*call.buffers)
    return jax.pure_callback(by_copy, result_type, *call.buffers, vmap_method="sequential")


RUNNERS = (
    Runner(
        can_run=lambda call: call.device.runs_in_xla and not call.jax_on_cpu and call.plan.is_plain,
        stage=lambda call: cuda.stage(
            queue_for(call.device.handle).ptx, call.plan, call.specs, call.arrays, call.layer
        ),
    ),
    # The handler and the callback have separate locks, so a process uses only one of the next two.
    Runner(
        can_run=lambda call: call.is_in_place and native.is_available(),
        stage=lambda call: native.stage(call.device, call.plan, call.specs, call.buffers),
    ),
    Runner(
        can_run=lambda call: call.is_in_place,
        stage=lambda call: _callback(call, InPlaceRunner(call.device, call.plan, call.specs)),
    ),
    Runner(
        can_run=lambda call: True,
        stage=lambda call: _callback(
            call, UploadingRunner(call.device, call.plan, call.specs, call.constant, call.compared)
        ),
    ),
)


def runner_for(call: Call) -> Runner:
    return next(runner for runner in RUNNERS if runner.can_run(call))
