"""Kinds of fault that kernels are prone to, each with an input that would show it."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
import opencl_ffi
from mnnjax._ops import primitive
from mnnjax._ops.op import candidate
from mnnjax._ops.planning import run_candidate
from mnnjax._ops.quant.cpu import in_registers
from support.cases import PACKERS, Case, assert_within_bound, oracle, weight_with_zeros
from support.devices import cpu_device
from support.guard_pages import guard_pages

FAMILIES = [
    Case("dense", (2, 9, 10, 19), (3, 3, 19, 21)),
    Case("dense", (2, 9, 17, 19), (3, 3, 1, 19), {"groups": 19}),
    Case("winograd", (2, 9, 10, 19), (3, 3, 19, 21), {}, {"algorithm": "winograd"}),
    Case("strassen", (37, 75), (75, 83)),
    Case("sparse", (2, 9, 10, 19), (3, 3, 19, 21)),
    Case("int4", (2, 9, 10, 19), (3, 3, 19, 21)),
    Case("int4", (3, 147), (147, 70)),
    Case("int8", (3, 147), (147, 70), {}, {"compute_dtype": jnp.int8}),
]
rng = np.random.default_rng(0)


def call_of(case, x, resource):
    seen = []
    with primitive.observe(lambda *call: seen.append(call)):
        case.op(x, resource, backend="opencl", **case.call)
    return seen[0]


@pytest.mark.parametrize("case", FAMILIES, ids=str)
def test_scratch_full_of_nan_changes_no_bit(case, kernels_ran):
    x, resource, _ = case.make()
    op = jax.jit(functools.partial(case.op, backend="opencl", **case.call))
    first = np.asarray(op(x, resource))
    spoiler = mj.pack_dense(np.ones((3, 3, 64, 64), np.float32), winograd=True)
    for _ in range(20):  # both calls leave NaN all over the device's scratch memory
        mj.conv(jnp.full((1, 24, 24, 64), jnp.nan), spoiler, backend="opencl").block_until_ready()
        op(x * jnp.nan, resource).block_until_ready()
        np.testing.assert_array_equal(op(x, resource), first)
    assert np.isfinite(first).all()


@pytest.mark.slow
@pytest.mark.parametrize("case", FAMILIES, ids=str)
def test_every_tuning_candidate_builds_and_is_right(case, kernels_ran):
    x, resource, bias = case.make()
    op, device, operands = call_of(case, x, resource)
    expected, largest = oracle(x, resource, bias, **case.call)
    for each in op.candidates(device):
        got = run_candidate(each, op, device, operands)
        assert_within_bound(got.reshape(expected.shape), expected, largest, each.algorithm)


@pytest.mark.slow
@pytest.mark.parametrize(("vector_width", "cores"), [(4, 1), (8, 3), (16, 7)])
@pytest.mark.parametrize(
    "case",
    [
        Case("dense", (2, 19, 20, 40), (3, 3, 40, 83)),
        Case("winograd", (2, 19, 20, 40), (3, 3, 40, 83)),
        Case("strassen", (137, 175), (175, 183)),
        Case("sparse", (2, 19, 20, 40), (3, 3, 40, 83)),
        Case("int4", (15, 576), (576, 530)),
    ],
    ids=str,
)
def test_tiles_and_splits_of_other_cpus(case, vector_width, cores, kernels_ran):
    x, resource, bias = case.make()
    device = opencl_ffi.current_device()
    if not device.is_gpu:
        device = dataclasses.replace(device, vector_width=vector_width, compute_units=cores)
    with opencl_ffi.use_device(device):
        algorithm = mj.explain(case.op, x, resource, backend="opencl").algorithm
        assert_within_bound(case.op(x, resource, backend="opencl"), *oracle(x, resource, bias), algorithm)


@pytest.mark.parametrize("compute_dtype", [None, jnp.int8])
@pytest.mark.parametrize("variant", ["int4", "int8"])
def test_quantized_kernels_without_x86_built_ins(variant, compute_dtype, kernels_ran):
    case = Case(variant, (5, 200), (200, 33), {"block_size": 64}, {"compute_dtype": compute_dtype})
    x, resource, bias = case.make()
    cpu = cpu_device()
    op, _, operands = call_of(case, x, resource)
    portable = candidate("batched_gemv", in_registers, rounds_input=True, block_rows=16, portable=True)

    got = run_candidate(portable, op, cpu, operands)

    assert_within_bound(got.reshape(5, 33), *oracle(x, resource, bias, compute_dtype=compute_dtype))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("rows", "block_size"), [(1, 32), (1, 64), (2, 64)])
def test_int8_sums_of_extreme_codes_do_not_saturate(backend, rows, block_size, bits, sign):
    weight = np.full((128, 2), [-1, 1], np.float32)
    weight[::block_size] *= -1
    resource = mj.pack_quant(weight, bits=bits, block_size=block_size)
    x = np.full((rows, 128), sign, np.float32)
    got = mj.linear(x, resource, backend=backend, compute_dtype=jnp.int8)
    assert_within_bound(got, *oracle(x, resource, 0, compute_dtype=jnp.int8))


def test_int8_ties_go_to_even(backend):
    x = np.zeros((1, 64), np.float32)
    x[0, :6] = 127, 0.5, 1.5, 2.5, -0.5, -3.5
    identity = mj.pack_quant(np.eye(64, dtype=np.float32), bits=2, symmetric=True, scale_dtype=jnp.float32)
    got = mj.linear(x, identity, backend=backend, compute_dtype=jnp.int8)
    np.testing.assert_array_equal(got[0, :6], [127, 0, 2, 2, 0, -4])


@pytest.mark.parametrize("magnitude", [1e-25, 1e25, 1e36])
def test_quantized_kernels_take_inputs_of_any_magnitude(every_backend, magnitude):
    x, resource, _ = Case("int4", (1, 256), (256, 20)).make()
    resource, x = dataclasses.replace(resource, bias=None), x * magnitude
    assert_within_bound(mj.linear(x, resource, backend=every_backend), *oracle(x, resource, 0))


@pytest.mark.parametrize("compute_dtype", [None, jnp.int8])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_huge_input_that_meets_zero_weights_leaves_no_trace(bits, symmetric, compute_dtype, kernels_ran):
    weight = np.abs(rng.standard_normal((300, 20), np.float32))
    weight[5::64] = 0  # the least of its block, and so exactly on an asymmetric grid too
    bias = rng.standard_normal(20, np.float32)
    resource = mj.pack_quant(weight, bias, bits=bits, symmetric=symmetric)
    options = {"compute_dtype": compute_dtype, "activation": "relu"}
    with opencl_ffi.use_device(cpu_device()):
        for size in (30, 100, 300, 1e3, 1e4, 1e6, 1e35):
            x = rng.standard_normal((5, 300), np.float32)  # a pass of four rows, and one of one
            x[2::2, 5::64] *= size
            got = mj.linear(x, resource, backend="opencl", **options)
            assert_within_bound(got, *oracle(x, resource, bias, **options))


@pytest.mark.parametrize(
    ("rows", "dtype"), [(1, "float32"), (5, "float16"), (5, "bfloat16"), (40, "float16"), (40, "bfloat16")]
)
@pytest.mark.parametrize(("bits", "scale_dtype"), [(3, jnp.float16), (4, jnp.float32), (8, jnp.float16)])
@pytest.mark.parametrize("every_backend", ["gpu"], indirect=True)
def test_nor_does_it_on_a_gpu(every_backend, bits, scale_dtype, rows, dtype):
    """On NVIDIA, several rows of these types take the tensor cores."""
    resource, meets_zeros = weight_with_zeros(bits, scale_dtype)
    linear = jax.jit(functools.partial(mj.linear, backend=every_backend))
    for size in (3, 1e4) if dtype == "float16" else (3, 1e4, 1e29):
        x = jnp.asarray(rng.standard_normal((rows, 512)) * np.where(meets_zeros, size, 0.01), dtype)
        assert_within_bound(linear(x, resource), *oracle(x, resource, 0))


@pytest.mark.parametrize("scale_dtype", [jnp.float16, jnp.float32])
@pytest.mark.parametrize("bits", [3, 4, 8])
def test_nor_does_it_with_one_row_on_a_gpu_without_the_denormal_path(bits, scale_dtype, kernels_ran):
    resource, meets_zeros = weight_with_zeros(bits, scale_dtype)
    traits = {"is_gpu": True, "shares_memory": False, "platform": "Another vendor"}
    with opencl_ffi.use_device(dataclasses.replace(opencl_ffi.current_device(), **traits)):
        for size in (300, 1e4, 1e6, 1e29):
            x = np.float32(rng.standard_normal((1, 512)) * np.where(meets_zeros, size, 1))
            assert "gemv" in str(mj.explain(mj.linear, x, resource, backend="opencl"))
            assert_within_bound(mj.linear(x, resource, backend="opencl"), *oracle(x, resource, 0))


def fuses_multiply_adds():
    """Whether the device rounds a * b + c once. OpenCL allows either, and Mesa's rusticl rounds twice."""
    source = "kernel void probe(global const float* x, global float* y) { *y = x[0] * x[1] + x[2]; }"
    arguments = (opencl_ffi.Operand(0), opencl_ffi.Result())
    launch = opencl_ffi.Launch(opencl_ffi.Program(source), "probe", (1,), (1,), arguments)
    x = np.float32([-5, 0.7, np.float32(5) * np.float32(0.7)])
    return bool(opencl_ffi.call(opencl_ffi.Plan((launch,), jax.ShapeDtypeStruct((), jnp.float32)), x))


@pytest.mark.parametrize("algorithm", ["batched_gemv", "gemm", "dequant_gemm"])
@pytest.mark.parametrize("every_backend", ["opencl", "gpu"], indirect=True)
def test_a_weight_is_rounded_once(every_backend, algorithm):
    """An imported zero point leaves weights that are only its rounding error.

    Code -1 has an exact product, so every device must give its weight exactly. Code -5 takes fusing.
    """
    codes = rng.integers(-8, 8, (64, 16))
    codes[0], codes[1], codes[5] = -8, 7, [-5, -1] * 8
    resource = mj.pack_quant(np.float32(codes), bits=4, block_size=64, scale_dtype=jnp.float32)
    scale = np.float32(rng.uniform(0.5, 1, (1, 1, 16)))
    offset = np.where(codes[5] == -5, 5 * scale, np.nextafter(scale, np.float32(2)))
    resource = dataclasses.replace(resource, scale=jnp.asarray(scale), offset=jnp.asarray(offset))
    x = rng.standard_normal((4, 64), np.float32)
    x[:, 5] *= 1e6
    products = (codes * scale[0]).astype(np.float64 if fuses_multiply_adds() else np.float32)
    exact = x @ (products + offset[0].astype(np.float64))
    got = mj.linear(x, resource, backend=every_backend, algorithm=algorithm)
    assert_within_bound(got, exact, np.abs(exact).max())


@pytest.mark.parametrize("bits", [4, 8])
def test_a_long_sum_of_positive_inputs_stays_accurate(backend, bits):
    resource = mj.pack_quant(rng.standard_normal((16384, 24), np.float32), bits=bits, block_size=None)
    x = 5 + rng.random((1, 16384), np.float32)
    assert_within_bound(mj.linear(x, resource, backend=backend), *oracle(x, resource, 0))


@pytest.mark.parametrize("bits", [2, 4, 5, 8])
@pytest.mark.parametrize("rows", [1, 4])
def test_the_bias_of_stored_codes_does_not_swamp_a_constant_input(every_backend, bits, rows):
    weight = np.random.default_rng(0).standard_normal((4096, 32), np.float32)
    resource, x = mj.pack_quant(weight, bits=bits, symmetric=True), np.full((rows, 4096), 0.1, np.float32)
    assert_within_bound(mj.linear(x, resource, backend=every_backend), *oracle(x, resource, 0))


def test_nor_does_it_in_the_plan_for_nvidia(kernels_ran):
    traits = {"is_gpu": True, "shares_memory": False, "platform": "NVIDIA CUDA", "compute_units": 132}
    with opencl_ffi.use_device(dataclasses.replace(opencl_ffi.current_device(), **traits)):
        test_the_bias_of_stored_codes_does_not_swamp_a_constant_input("opencl", bits=2, rows=1)


@pytest.mark.parametrize(("bits", "inputs"), [(4, 1024), (4, 32768), (8, 32768)])
@pytest.mark.parametrize(
    "traits", [{}, {"is_gpu": True, "shares_memory": False, "platform": "NVIDIA CUDA"}], ids=["own", "nvidia"]
)
def test_nor_does_it_where_repeated_inputs_all_round_the_same_way(traits, bits, inputs, kernels_ran):
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((inputs, 32), np.float32)
    weight[0] = 0
    resource = mj.pack_quant(weight, bits=bits, symmetric=True, block_size=None)
    weight = np.asarray(mj.unpack(resource), np.float64)
    linear = jax.jit(functools.partial(mj.linear, backend="opencl"))
    with opencl_ffi.use_device(dataclasses.replace(opencl_ffi.current_device(), **traits)):
        for share, outlier in itertools.product((1, 0.5, 0.2), 2.0 ** np.arange(0, 10, 0.5)):
            x = np.float32(rng.random() * (rng.random(inputs) < share))
            x[0] *= outlier
            assert_within_bound(linear(x, resource), x @ weight, np.abs(x @ weight).max())


@pytest.mark.parametrize("variant", ["dense", "sparse", "int4"])
def test_half_precision_inputs_are_summed_in_float32(every_backend, variant):
    pack = mj.pack_sparse if variant == "sparse" else PACKERS[variant]
    x = jnp.repeat(jnp.array([[32, -32]], jnp.float16), 2048, axis=1)
    got = mj.linear(x, pack(np.ones((4096, 4), np.float32)), backend=every_backend)
    np.testing.assert_array_equal(got, np.zeros((1, 4), np.float16), strict=True)


def test_ids_do_not_pass_through_a_float(every_backend):
    table = (np.arange(50257, dtype=np.float32)[:, None] % 1000).repeat(8, axis=1)
    resource = mj.pack_quant(table, layout="OI")
    got = mj.shared_gather(np.array([2049, 50255]), resource, dtype=jnp.float16, backend=every_backend)
    np.testing.assert_array_equal(got, table[[2049, 50255]])


@pytest.mark.parametrize("ids", [np.array([2**32 + 1, -(2**32), 1]), np.array([2**32 - 1, 7, 1], np.uint32)])
def test_wide_ids_do_not_wrap_into_the_table(backend, ids):
    got = mj.shared_gather(ids, mj.pack_quant(np.ones((7, 8), np.float32), layout="OI"), backend=backend)
    np.testing.assert_array_equal(got[:, 0], [np.nan, np.nan, 1])


@pytest.mark.parametrize("bits", range(2, 9))
def test_every_code_decodes_by_the_formula(every_backend, bits):
    codes = np.resize(np.arange(2**bits) - 2 ** (bits - 1), 256)
    table = (np.stack([codes, codes[::-1]]) * 0.25 + 3).astype(np.float32)
    resource = mj.pack_quant(table, layout="OI", bits=bits, block_size=None)
    np.testing.assert_array_equal(mj.canonical(resource)["codes"][0, 0], codes)
    np.testing.assert_array_equal(mj.shared_gather(np.arange(2), resource, backend=every_backend), table)
    for algorithm in ("batched_gemv", "dequant_gemm"):
        got = mj.linear(np.eye(256, dtype=np.float32), resource, backend=every_backend, algorithm=algorithm)
        np.testing.assert_array_equal(got, table.T)


def test_last_row_of_a_table_of_over_2_to_the_31_weights(kernels_ran):
    rows, features = 2**19 + 16, 4096
    last = mj.pack_quant(rng.standard_normal((16, features), np.float32), layout="OI", block_size=None)

    def ending_in(leaf):  # untouched pages of zeros take no memory
        whole = opencl_ffi.pinned.allocate((len(leaf) * rows // 16, *leaf.shape[1:]), leaf.dtype)
        whole[-len(leaf) :] = leaf
        return opencl_ffi.pinned.freeze(whole)

    table = dataclasses.replace(
        jax.tree.map(ending_in, last), spec=dataclasses.replace(last.spec, shape=(rows, features))
    )
    expected, x = np.asarray(mj.unpack(last), np.float64), rng.standard_normal(features, np.float32)
    assert_within_bound(
        mj.shared_gather(rows - 1, table, backend="opencl"), expected[-1], np.abs(expected).max()
    )
    assert_within_bound(mj.linear(x, table, backend="opencl")[-16:], expected @ x, np.abs(expected @ x).max())


def test_a_weight_beyond_the_device_is_refused_by_its_limit():
    x, resource = np.ones((4, 256), np.float32), mj.pack_dense(np.ones((256, 256), np.float32))
    with opencl_ffi.use_device(dataclasses.replace(opencl_ffi.current_device(), max_allocation=100_000)):
        with pytest.raises(opencl_ffi.DeviceError, match="100,000"):
            mj.linear(x, resource, backend="opencl")
        np.testing.assert_array_equal(mj.linear(x, resource), np.full((4, 256), 256))
        many_rows, small = np.ones((2000, 16), np.float32), mj.pack_dense(np.ones((16, 16), np.float32))
        np.testing.assert_array_equal(mj.linear(many_rows, small), np.full((2000, 16), 16))


def test_a_batch_beyond_32_bits_is_refused_while_tracing():
    x, resource = jax.ShapeDtypeStruct((2**31, 1), jnp.float32), mj.pack_dense(np.ones((1, 1), np.float32))
    with pytest.raises(opencl_ffi.DeviceError, match=r"2\^30"):
        jax.eval_shape(functools.partial(mj.linear, backend="opencl"), x, resource)


@pytest.mark.parametrize("backend", ["reference", "opencl"])
@pytest.mark.parametrize("variant", PACKERS)
def test_empty_results_have_the_shapes_that_lax_gives(backend, variant):
    resource = PACKERS[variant](np.ones((1, 1, 8, 4), np.float32))
    assert mj.linear(np.ones((0, 8), np.float32), resource, backend=backend).shape == (0, 4)
    assert mj.conv(np.ones((0, 3, 3, 8), np.float32), resource, backend=backend).shape == (0, 3, 3, 4)
    if variant != "strassen":
        large = PACKERS[variant](np.ones((5, 5, 8, 4), np.float32))
        assert mj.conv(np.ones((1, 3, 7, 8), np.float32), large, padding="VALID", backend=backend).shape == (
            1,
            0,
            3,
            4,
        )
    if variant == "int4":
        assert mj.shared_gather(np.zeros((2, 0), int), resource, backend=backend).shape == (2, 0, 8)


@pytest.mark.parametrize("block_oc", [1, 4, None])
def test_sparse_weights_with_nothing_in_them(every_backend, block_oc):
    x, bias = rng.standard_normal((2, 5, 5, 6), np.float32), np.arange(10, dtype=np.float32)
    one_channel = np.zeros((3, 3, 3, 10), np.float32)
    one_channel[..., 9] = 1
    for weight in (np.zeros_like(one_channel), one_channel):
        resource = mj.pack_sparse(weight, bias, groups=2, block_oc=block_oc)
        np.testing.assert_array_equal(mj.unpack(resource), weight)
        assert_within_bound(mj.conv(x, resource, backend=every_backend), *oracle(x, resource, bias))


def test_mangled_sparse_maps_read_nothing_outside_their_buffers(kernels_ran):
    x, resource, _ = FAMILIES[4].make()
    mangled = jax.tree.map(lambda leaf: leaf * -(2**20) if leaf.dtype == jnp.int32 else leaf, resource)
    with guard_pages():  # A stray read ends the process, or shows as a NaN or a changed bit.
        result = jax.jit(lambda x, weight: mj.conv(x, weight, backend="opencl"))(x, mangled)
        assert np.isfinite(result).all()


def test_repr_shows_that_scattered_zeros_leave_blocks_full():
    scattered = mj.prune(rng.standard_normal((512, 512), np.float32), 0.9, block_oc=1)
    assert "66% of blocks empty" in repr(mj.pack_sparse(scattered, block_oc=4))
    assert mj.pack_sparse(scattered).block_oc == 1
    assert mj.pack_sparse(mj.prune(rng.standard_normal((512, 512), np.float32), 0.9)).block_oc == 4


@pytest.mark.parametrize("case", [case for case in FAMILIES if case.variant != "strassen"], ids=str)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_nan_survives_relu_and_stays_in_its_batch_item(every_backend, case, poison):
    x, resource, _ = case.make()
    op = functools.partial(case.op, backend=every_backend, activation="relu", **case.call)
    last_pixel = (0, *(-1,) * (x.ndim - 2))
    got = np.asarray(op(x.at[last_pixel].set(poison), resource))
    np.testing.assert_array_equal(got[1:], op(x, resource)[1:])
    if np.isnan(poison):
        reached = slice(None)
        if case.variant == "sparse":  # which may skip a NaN that meets only pruned weights
            reached = np.asarray(mj.unpack(resource))[1, 1].any(axis=0)
        assert np.isnan(got[last_pixel][reached]).all()
