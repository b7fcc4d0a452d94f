"""opencl_ffi by itself, and the ops under threads and loops."""

import concurrent.futures
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
import opencl_ffi
from mnnjax._ops.convolution.call import RunOptions, fused_linear
from opencl_ffi import Constant, DeviceError, Launch, Operand, Plan, Program, Result, driver, native
from opencl_ffi.queue import Queue

SCALE = Program(
    "kernel void scale(global const float* x, global float* y, float by) "
    "{ y[get_global_id(0)] = by * x[get_global_id(0)]; }"
)
X = np.arange(8, dtype=np.float32)


def scale_plan(program=SCALE, args=(Operand(0), Result(), np.float32(3)), local_size=(4,)):  # noqa: B008
    return Plan((Launch(program, "scale", (8,), local_size, args),), jax.ShapeDtypeStruct((8,), jnp.float32))


def test_a_users_kernel_runs_eagerly_and_under_jit(kernels_ran):
    np.testing.assert_array_equal(opencl_ffi.call(scale_plan(), X), 3 * X)
    picked = jax.jit(lambda i: opencl_ffi.call(scale_plan(), np.stack([X, -X]), layer=i, stacked=[0]))
    np.testing.assert_array_equal([picked(i) for i in (0, 1, 99, -99)], np.outer([3, -3, -3, 3], X))


@pytest.mark.parametrize(
    ("plan", "error", "message"),
    [
        (scale_plan(Program("kernel void scale() { typo; }")), DeviceError, "typo"),
        (scale_plan(args=(Operand(0), Result())), ValueError, "takes 3 arguments"),
        (scale_plan(args=(Operand(1), Result(), np.float32(3))), ValueError, "1 operands"),
        (scale_plan(args=(Operand(0), Result(), 3.0)), ValueError, "3.0.*NumPy scalar"),
        (scale_plan(local_size=(3,)), ValueError, "divide"),
        (scale_plan(local_size=(1 << 20,)), DeviceError, "items a group"),
    ],
)
def test_a_bad_plan_is_refused_while_tracing(plan, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(functools.partial(opencl_ffi.call, plan), X)


def test_a_group_beyond_its_kernels_limit_is_refused_unless_it_may_shrink(monkeypatch):
    monkeypatch.setattr(Queue, "largest_group", lambda *_: 3)
    program = Program("kernel void size(global int* y) { y[get_global_id(0)] = get_local_size(0); }")
    launch, result = Launch(program, "size", (8,), (4,), (Result(),)), jax.ShapeDtypeStruct((8,), jnp.int32)
    with pytest.raises(DeviceError, match="at most 3 items a group"):
        opencl_ffi.call(Plan((launch,), result))
    shrinking = dataclasses.replace(launch, independent=True)
    np.testing.assert_array_equal(opencl_ffi.call(Plan((shrinking,), result)), [2] * 8)


def test_a_drivers_error_while_preparing_is_a_device_error(monkeypatch):
    def refuse(*_):
        raise driver.pyopencl().RuntimeError("OUT_OF_RESOURCES")

    opencl_ffi.current_device()
    monkeypatch.setattr(driver.pyopencl(), "Kernel", refuse)
    with pytest.raises(DeviceError, match="OUT_OF_RESOURCES"):
        opencl_ffi.call(scale_plan(), X)


def test_a_choice_is_told_from_the_default(monkeypatch):
    host = opencl_ffi.host_device()
    assert host.shares_memory
    monkeypatch.delenv("PYOPENCL_CTX", raising=False)
    assert not opencl_ffi.is_chosen()
    with opencl_ffi.use_device(dataclasses.replace(host, shares_memory=False)):
        assert opencl_ffi.is_chosen() and opencl_ffi.host_device() is host
    monkeypatch.setenv("PYOPENCL_CTX", "0")
    assert opencl_ffi.is_chosen()


def test_use_device_retraces_and_restores():
    devices, seen = [device for device in opencl_ffi.devices() if not device.is_builtin], []
    jitted = jax.jit(lambda: seen.append(opencl_ffi.current_device()))
    jitted()
    with opencl_ffi.use_device(len(devices) - 1):
        jitted()
    assert seen == [opencl_ffi.current_device(), devices[-1]]
    with opencl_ffi.use_device(devices[0].name.upper()) as chosen:
        assert chosen.name == devices[0].name
    for wrong in (99, "no such device"):
        with pytest.raises(DeviceError, match="The devices are 0: "):
            opencl_ffi.use_device(wrong)


def test_calls_that_nobody_waits_for_and_long_loops_finish(every_backend):
    step = functools.partial(
        mj.linear, resource=mj.pack_dense(np.roll(np.eye(256, dtype=np.float32), 1, 1)), backend=every_backend
    )
    y = x = jnp.arange(4 * 256.0).reshape(4, 256)
    for _ in range(100):
        y = step(y)
    scanned, _ = jax.lax.scan(lambda h, _: (step(h), None), x, length=100)
    _, looped = jax.lax.while_loop(
        lambda state: state[0] < 100, lambda state: (state[0] + 1, step(state[1])), (0, x)
    )
    np.testing.assert_array_equal([y, scanned, looped], [np.roll(x, 100, 1)] * 3)


def test_threads_and_independent_ops_each_get_their_own_result(every_backend):
    x, op = jnp.ones((8, 256)), functools.partial(mj.linear, backend=every_backend)
    both = jax.jit(lambda first, second: (op(x, first), op(x, second)))

    def work(number):
        first, second = (mj.pack_dense(np.full((256, 256), value, np.float32)) for value in (number, -number))
        for _ in range(30):
            np.testing.assert_array_equal(
                both(first, second), np.full((8, 256), 256 * number) * [[[1]], [[-1]]]
            )

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(1, 9)))


@pytest.mark.parametrize(("rows", "bits"), [(1, (4, 4, 4)), (3, (8, 8)), (2, (4, 8)), (40, (4, 4))])
def test_projections_of_one_input_equal_their_parts(every_backend, rows, bits):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, 192), np.float32)
    parts = [
        mj.pack_quant(rng.standard_normal((192, n), np.float32), np.ones(n), bits=b)
        for n, b in zip((530, 33, 200), bits, strict=False)
    ]
    expected = np.concatenate([x @ np.asarray(mj.unpack(part), np.float64) + 1 for part in parts], axis=1)
    got = fused_linear(jnp.asarray(x), parts, (), RunOptions(every_backend))
    np.testing.assert_allclose(got, expected, rtol=0, atol=2e-5 * np.abs(expected).max())


def test_thousands_of_calls_on_all_cores_give_the_same_bits(kernels_ran):
    rng = np.random.default_rng(0)
    layers = mj.stack([mj.pack_quant(rng.standard_normal((576, 960), np.float32)) for _ in range(4)])
    x = rng.standard_normal(576, np.float32)
    results = jax.lax.map(lambda i: mj.linear(x, layers, layer=i % 4, backend="opencl"), jnp.arange(8000))
    np.testing.assert_array_equal(results, np.tile(results[:4], (2000, 1)))


def test_plans_that_differ_only_in_their_arguments_leave_nothing_behind():
    program = Program("kernel void add(global const int* a, global int* y, int b) { *y = a[1] + b; }")

    def run(number):
        args = (Constant(np.int32([0, number]).tobytes()), Result(), np.int32(1000 * number))
        return opencl_ffi.call(
            Plan((Launch(program, "add", (1,), (1,), args),), jax.ShapeDtypeStruct((), "i"))
        )

    assert run(1) == 1001
    kernels = len(native._kernels)
    assert [run(2), run(3), run(1)] == [2002, 3003, 1001]
    assert len(native._kernels) == kernels
