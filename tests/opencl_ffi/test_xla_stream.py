"""How a plan becomes XLA's operations with JAX on CUDA. Here OpenCL stands in for XLA's launch of PTX."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import opencl_ffi
from opencl_ffi import (
    Constant,
    Derived,
    DeviceError,
    Image,
    Launch,
    Operand,
    Plan,
    Program,
    Result,
    Scratch,
)
from opencl_ffi.queue import Queue
from support.emulated_cuda import emulate_launches

PROGRAM = Program("""
kernel void add(global const int* a, global const int* b, global int* y, int start) {
  const size_t i = start + get_global_id(0);
  y[i] = a[i] + b[i];
}""")


def add(a, b, y, start=0, count=4):
    return Launch(PROGRAM, "add", (count,), (1,), (a, b, y, np.int32(start)))


@pytest.fixture
def call():
    device = dataclasses.replace(opencl_ffi.current_device(), shares_memory=False, runs_in_xla=True)
    return functools.partial(opencl_ffi.call, device=device, jax_platform="cuda")


@pytest.fixture
def emulated(monkeypatch):
    emulate_launches(monkeypatch.setattr)


def test_scratch_constants_derived_buffers_and_the_result_pass_between_launches(call, emulated):
    a, b, table = np.int32([[1, 2, 3, 4], [10, 20, 30, 40], [100, 200, 300, 400]])
    doubled = Derived((add(Operand(1), Operand(1), Result()),), 16)
    launches = (
        add(Operand(0), Constant(table.tobytes()), Scratch(8, 3), count=2),
        add(Operand(0), Constant(table.tobytes()), Scratch(16, 3), start=2, count=2),
        add(Scratch(16, 3), doubled, Scratch(16)),
        add(Scratch(16), Scratch(16, 3), Result(), count=3),
        add(doubled, Operand(0), Result(), start=3, count=1),
    )
    got = jax.jit(functools.partial(call, Plan(launches, jax.ShapeDtypeStruct((4,), np.int32))))(a, b)
    np.testing.assert_array_equal(got, [222, 444, 666, 84])


@pytest.mark.parametrize("size", [4, 3], ids=["aligned", "unaligned"])
def test_a_layer_is_picked_from_stacked_operands_only(call, emulated, size):
    stack, b = np.arange(3 * size, dtype=np.int32).reshape(3, size), np.full(size, 100, np.int32)
    plan = Plan((add(Operand(0), Operand(1), Result(), count=size),), jax.ShapeDtypeStruct((size,), np.int32))
    picked = jax.jit(lambda index: call(plan, stack, b, layer=index, stacked=[0]))
    np.testing.assert_array_equal([picked(index) for index in range(3)], stack + b)
    assert ("dynamic_slice" in str(jax.make_jaxpr(picked)(0))) == (size == 3)


def test_an_operand_is_updated_in_place_beside_another_result(call, emulated):
    """The second launch reads what the first has written. The caller's own array stays as it was."""
    a, b, four = *jnp.int32([[1, 2, 3, 4], [10, 20, 30, 40]]), jax.ShapeDtypeStruct((4,), np.int32)
    launches = (
        add(Operand(1), Operand(1), Result(1), start=1, count=1),
        add(Operand(0), Operand(1), Result()),
    )
    plan = Plan(launches, (four, four), aliases=((1, 0),))
    np.testing.assert_array_equal(
        jax.jit(functools.partial(call, plan))(a, b), [[11, 60, 33, 44], [1, 40, 3, 4]]
    )
    np.testing.assert_array_equal(a, [1, 2, 3, 4])
    with pytest.raises(DeviceError, match="Only a plan inside XLA's program"):
        opencl_ffi.call(plan, a, b)


def test_an_image_and_too_tall_a_grid_are_refused(call, emulated):
    result, x = jax.ShapeDtypeStruct((4,), np.int32), jnp.zeros(4, np.int32)
    with pytest.raises(DeviceError, match="no images"):
        call(Plan((add(Image(0, 1, 1), Operand(0), Result()),), result), x)
    tall = dataclasses.replace(
        add(Operand(0), Operand(0), Result()), global_size=(1, 2**16), local_size=(1, 1)
    )
    with pytest.raises(DeviceError, match="CUDA allows"):
        call(Plan((tall,), result), x)


def test_the_lowered_program_holds_the_kernel_and_no_callback(call, monkeypatch):
    pointers = "".join(f".param .u64 .ptr .global .align 4 add_param_{index}," for index in range(3))
    module = f".address_size 64\n.entry add({pointers} .param .u32 add_param_3)\n{{ ret; }}"
    monkeypatch.setattr(Queue, "ptx", lambda *_: module)
    plan = Plan((add(Operand(0), Operand(0), Result()),), jax.ShapeDtypeStruct((4,), np.int32))
    traced = jax.jit(functools.partial(call, plan)).trace(jnp.zeros(4, np.int32))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call") == 1 and "callback" not in text
    assert all(
        part in text for part in ("xla.gpu.ptx", ".entry add(", "grid_x = 4 : i32", "block_x = 1 : i32")
    )
