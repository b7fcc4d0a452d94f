"""Runs a plan on a CPU device, directly on the caller's memory."""

import math
from collections.abc import Sequence

import numpy as np

from opencl_ffi import driver
from opencl_ffi.counters import count
from opencl_ffi.device import Device
from opencl_ffi.plan import Operand, OperandSpec, Plan, pick_layer
from opencl_ffi.queue import ReadyLaunch, queue_for
from opencl_ffi.sequence import as_bytes


class InPlaceRunner:
    """Wraps each operand as an OpenCL buffer for one call. Nothing is copied, so nothing can be stale."""

    def __init__(self, device: Device, plan: Plan, operands: Sequence[OperandSpec]) -> None:
        is_serial = all(math.prod(launch.global_size) == 1 for launch in plan.launches)
        self.queue = queue_for(device.inline_handle if is_serial and device.inline_handle else device.handle)
        scratch = self.queue.scratch(plan)
        self.launches = [ReadyLaunch(self.queue, launch, scratch) for launch in plan.launches]
        self.operands = operands

    def __call__(
        self, results: Sequence[np.ndarray], operands: Sequence[np.ndarray], layer: np.ndarray | None
    ) -> None:
        cl, queue = driver.pyopencl(), self.queue
        in_place = cl.mem_flags.USE_HOST_PTR
        output = cl.Buffer(queue.context, in_place, hostbuf=as_bytes(results[0]))
        inputs = []
        for array, spec in zip(operands, self.operands, strict=True):
            array = array[pick_layer(layer, spec.layers)] if layer is not None and spec.layers else array
            inputs.append(
                cl.Buffer(queue.context, in_place | cl.mem_flags.READ_ONLY, hostbuf=as_bytes(array))
            )
        with queue.lock:
            try:
                for launch in self.launches:
                    for position, argument in launch.per_call:
                        buffer = inputs[argument.index] if isinstance(argument, Operand) else output
                        launch.kernel.set_arg(position, buffer)
                    launch.enqueue(queue.commands)
            finally:  # whatever happens, XLA must not get its buffers back while a kernel uses them
                queue.commands.finish()
        count("launches", len(self.launches))
