"""Runs every plan again on buffers that lie against inaccessible pages, with NaN in its scratch and result.

A kernel that strays from a buffer, or writes to an operand, ends the process. Unlike Oclgrind, this
runs the x86 code.
"""

import contextlib
import ctypes
import mmap

import jax
import numpy as np
import pytest

import opencl_ffi
from opencl_ffi import Constant, Derived, Image, Operand, Result, Scratch, builtin, driver, native
from opencl_ffi.queue import queue_for

_GUARD = 1 << 20  # more than a row of any buffer here
_GPU_ALIGNMENT = 16  # the GPU kernels may rely on it, as a driver gives them more


def _protect(memory, access):
    address, size = ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(memory.size)
    assert ctypes.CDLL(None).mprotect(address, size, access) == 0


def guarded(data, *, at_end, alignment=1, is_written=True):
    """A copy of `data`'s bytes that ends, or else starts, at a guard."""
    data = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    room = -(-data.size // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, room + 2 * _GUARD), np.uint8)
    pages = whole[_GUARD:-_GUARD]
    copy = pages[(room - data.size) // alignment * alignment if at_end else 0 :][: data.size]
    copy[:] = data
    _protect(whole, 0)
    _protect(pages, mmap.PROT_READ | mmap.PROT_WRITE * is_written)
    return copy


def _nans(nbytes):
    return np.full(nbytes, 0xFF, np.uint8)


def _run_builtin(launch, arguments, device):
    arrays = [np.asarray(argument) for argument in arguments]
    addresses, grid = (
        np.uintp([array.ctypes.data for array in arrays]),
        np.uintp([1, *launch.global_size, *[1] * 5]),
    )
    entry = ctypes.c_void_p(builtin.entry(launch, device.features, device.driver))
    share = (ctypes.c_size_t(0), ctypes.c_size_t(1))
    native._library().opencl_ffi_run_items(entry, addresses.ctypes, grid.ctypes, *share)


def run_guarded(plan, operands, device, at_end):
    """The bytes of the plan's result."""
    cl, is_inline = driver.pyopencl(), device.inline_handle and all(each.anonymous for each in plan.launches)
    queue = None if device.is_builtin else queue_for(device.inline_handle if is_inline else device.handle)
    place = {"at_end": at_end, "alignment": _GPU_ALIGNMENT if device.is_gpu else 1}
    inputs = [guarded(each, **place, is_written=False) for each in operands]
    scratch = {slot: guarded(_nans(nbytes), **place) for slot, nbytes in plan.scratch_sizes().items()}

    def bind(argument, result):
        match argument:
            case Image(index, width, height):
                pixel = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.UNSIGNED_INT32)
                flags = cl.mem_flags.USE_HOST_PTR | cl.mem_flags.READ_ONLY
                return cl.create_image(queue.context, flags, pixel, (width, height), hostbuf=inputs[index])
            case Operand(index):
                memory = inputs[index]
            case Scratch(_, slot):
                memory = scratch[slot]
            case Constant(data):
                memory = guarded(np.frombuffer(data, np.uint8), **place)
            case Derived(launches, nbytes):
                memory = run(launches, nbytes)
            case Result():
                memory = result
            case _:
                return argument
        return (
            memory if queue is None else cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=memory)
        )

    def run(launches, nbytes):
        result = guarded(_nans(nbytes), **place)
        for launch in launches:
            arguments = [bind(each, result) for each in launch.args]
            if queue is None:
                _run_builtin(launch, arguments, device)
            else:
                queue.kernel(launch)(queue.commands, launch.global_size, launch.local_size, *arguments).wait()
        return result

    return run(plan.launches, plan.result.size * plan.result.dtype.itemsize)


@contextlib.contextmanager
def guard_pages():
    """Covers the calls that are lowered inside it. Their guarded runs must give the same bits."""
    call, verdicts = opencl_ffi.call, []

    def guarded_call(plan, *operands, device, **options):
        def compare(result, *arrays):
            result, arrays = np.asarray(result), [np.asarray(each) for each in arrays]
            for at_end in (True, False):
                verdicts.append(run_guarded(plan, arrays, device, at_end).tobytes() == result.tobytes())
            return result

        assert options.get("layer") is None
        return jax.pure_callback(
            compare, plan.result, call(plan, *operands, device=device, **options), *operands
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(opencl_ffi, "call", guarded_call)
        yield
    assert verdicts, "no kernel ran between guard pages"
    assert all(verdicts), "the result depends on what scratch or the result's buffer held"
