"""Stands in for an NVIDIA GPU: OpenCL launches what XLA would, and portable C does what the PTX would."""

import dataclasses

import jax
import numpy as np

import opencl_ffi
from mnnjax._ops import kernel_source
from mnnjax._ops.gpu import tensor_cores
from mnnjax._ops.quant import gpu_rounded
from opencl_ffi import cuda, driver, ptx
from opencl_ffi.queue import Queue, queue_for
from support.paths import DATA

HOPPER = {
    "platform": "NVIDIA CUDA",
    "is_gpu": True,
    "shares_memory": False,
    "runs_in_xla": True,
    "compute_units": 132,
    "local_memory": 49152,
    "max_group_size": 1024,
    "max_image": (0, 0),
    "features": frozenset({"tensor_cores", "warpgroups"}),
}


def hopper(**traits):
    """The current device with a Hopper's traits, which is enough to plan for."""
    return dataclasses.replace(opencl_ffi.current_device(), **HOPPER | traits)


def launch_by_opencl(kernel_data, name, grid, block, operands, results, aliases):
    """What XLA does: results start undefined, unless they alias an operand."""
    program, arguments, layer_buffer = kernel_data
    cl, queue = driver.pyopencl(), queue_for(opencl_ffi.current_device().handle)

    def run(*arrays):
        memory = [np.array(each).reshape(-1).view(np.uint8) for each in arrays]
        memory += [np.full(each.size * each.dtype.itemsize, 0xFF, np.uint8) for each in results]
        for operand, result in aliases.items():
            memory[len(arrays) + result][:] = memory[operand]
        wholes = [cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=each) for each in memory]

        def buffer(pointer):
            whole, start = (
                wholes[pointer.buffer],
                pointer.layers and pointer.layer_bytes * int(arrays[layer_buffer]),
            )
            if not start:
                return whole
            if pointer.buffer >= len(arrays):  # A layer that is written shares its memory with the whole.
                return whole.get_sub_region(start, pointer.layer_bytes)
            return cl.Buffer(
                queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=memory[pointer.buffer][start:]
            )

        values = [buffer(each) if isinstance(each, ptx.Pointer) else each for each in arguments]
        cl.Kernel(queue.build(program), name)(
            queue.commands, np.multiply(grid, block).tolist(), block, *values
        )
        for data, whole in zip(memory[len(arrays) :], wholes[len(arrays) :], strict=True):
            cl.enqueue_copy(queue.commands, data, whole)
        written = zip(memory[len(arrays) :], results, strict=True)
        return [data.view(each.dtype).reshape(each.shape) for data, each in written]

    return jax.pure_callback(run, results, *operands)


def emulate_launches(patch=setattr, launch=launch_by_opencl):
    patch(Queue, "ptx", lambda _, program: program)
    patch(cuda, "_specialized", lambda program, _, args, layer_buffer, **__: (program, args, layer_buffer))
    patch(cuda, "_ptx_call", launch)


def _with_emulated_ptx(name, read=kernel_source._source):
    return (DATA / "emulated_ptx.h").read_text() if name == "gpu/ptx.h" else read(name)


def emulate_tensor_cores(patch=setattr):
    patch(kernel_source, "_source", _with_emulated_ptx)
    patch(gpu_rounded, "_FILLERS", 0)
    patch(tensor_cores, "_edits", lambda *_: ())
