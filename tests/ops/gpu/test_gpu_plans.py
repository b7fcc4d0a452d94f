"""The plans that the table of cases does not reach: storage, limits, other GPUs, tuning, tensor cores."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
import opencl_ffi
from mnnjax._ops import planning, primitive
from mnnjax._ops.convolution.call import RunOptions, fused_linear
from mnnjax._ops.convolution.geometry import Geometry, make_geometry
from mnnjax._ops.epilogue import Add
from mnnjax._ops.planning import run_candidate, select
from mnnjax._ops.quant import gpu_tensor
from mnnjax._ops.sparse.taps import axis_layout
from mnnjax._ops.unpacking import unpacked
from support.cases import Case, assert_within_bound, op_of, oracle, weight_with_zeros

pytestmark = pytest.mark.gpu_cases

H100 = {"platform": "NVIDIA CUDA", "compute_units": 132, "local_memory": 49152, "max_group_size": 1024}
SMALL = [
    Case("dense", (2, 9, 10, 12), (3, 3, 12, 21)),
    Case("sparse", (2, 9, 10, 12), (3, 3, 12, 21)),
    Case("int4", (1, 256), (256, 40)),
]


def check(case):
    """Runs a case against float64, and returns the candidate that ran."""
    x, resource, bias = case.make()
    seen = []
    with primitive.observe(lambda *call: seen.append(call)):
        got = case.op(x, resource, backend="opencl", **case.call)
    chosen, _ = select(*seen[0][:2])
    assert_within_bound(got, *oracle(x, resource, bias, **case.call), chosen.algorithm)
    return chosen


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("storage", ["image", "too wide", "too tall", "no images"])
def test_linear_and_gather_read_one_copy_as_an_image_or_a_buffer(use_gpu, uploaded, bits, storage):
    width, height = 8 * bits, 3  # of 64 inputs by 40 outputs
    limits = {"image": (width, height), "too wide": (width - 1, 99), "too tall": (99, height - 1)}
    use_gpu(platform="QUALCOMM Snapdragon(TM)", max_image=limits.get(storage, (0, 0)))
    for rows in (1, 30):
        case = Case(f"int{bits}", (rows, 64), (64, 40))
        assert dict(check(case).settings)["image"] == (storage == "image")
    x, table, _ = case.make()
    ids = jnp.array([39, 0, 17, -1])
    mj.linear(x, table, backend="opencl").block_until_ready()
    gather = functools.partial(mj.shared_gather, ids, table, backend="opencl")
    assert uploaded(gather) == ids.nbytes
    np.testing.assert_allclose(gather(), mj.unpack(table).T[ids], atol=1e-6)


@pytest.mark.parametrize("case", SMALL, ids=str)
def test_a_device_with_small_limits(use_gpu, case):
    use_gpu(max_group_size=16, local_memory=4096)
    check(case)


@pytest.mark.parametrize("case", SMALL, ids=str)
def test_no_candidate_exceeds_the_size_of_a_group(use_gpu, case):
    x, resource, _ = case.make()
    geometry = make_geometry("conv", 2, (9, 10), (3, 3), 1, "SAME", 1) if x.ndim == 4 else Geometry(1)
    (op, _), real = op_of(x, resource, geometry), use_gpu()
    for platform, limit in itertools.product(("ARM", "AMD"), (1, 16, 64, 256)):
        device = dataclasses.replace(real, platform=platform, max_group_size=limit)
        plans = [planning.plan(each, op, device) for each in op.candidates(device)]
        assert plans
        assert max(launch.local_size[0] for plan in plans for launch in plan.launches) <= limit
    check(case)


@pytest.mark.parametrize(
    ("rows", "channels", "dtype"),
    [(1, (128, 64, 37), "float32"), (3, (64, 90), "float32"), (9, (64, 64, 30), "float16")],
)
def test_products_of_one_input_are_one_launch(use_gpu, rows, channels, dtype):
    use_gpu()
    rng = np.random.default_rng(0)
    x, residual = (rng.standard_normal((rows, n)).astype(dtype) for n in (192, sum(channels)))
    biases = [rng.standard_normal(n, np.float32) * (n != 64) for n in channels]
    options = {"symmetric": rows == 3, "scale_dtype": jnp.float16 if rows == 1 else jnp.float32}
    parts = [
        mj.pack_quant(len(b) * rng.standard_normal((192, len(b))), b if b.any() else None, **options)
        for b in biases
    ]
    stacks = [mj.stack([jax.tree.map(jnp.zeros_like, part), part]) for part in parts]
    before = opencl_ffi.stats().launches
    got = fused_linear(x, stacks, [Add(residual)], RunOptions("opencl", layer=1)).block_until_ready()
    assert opencl_ffi.stats().launches == before + 1
    expected = np.concatenate([oracle(x, *each)[0] for each in zip(parts, biases, strict=True)], 1) + residual
    assert_within_bound(got, expected, np.abs(expected).max())


@pytest.mark.parametrize(
    ("rows", "pack"),
    [
        (40, mj.pack_dense),
        (2, functools.partial(mj.pack_dense, storage_dtype=jnp.bfloat16)),
        (40, mj.pack_quant),
    ],
    ids=["float32", "bfloat16", "int4"],
)
@pytest.mark.parametrize(("compute_units", "launches"), [(1, 1), (500, 2)], ids=["whole", "split sums"])
def test_tiled_products_of_one_input_share_their_launches(use_gpu, rows, pack, compute_units, launches):
    use_gpu(compute_units=compute_units)
    rng = np.random.default_rng(0)
    x, biases = (
        rng.standard_normal((rows, 768), np.float32),
        [rng.standard_normal(n) for n in (192, *[64] * 6, 37)],
    )
    parts = [pack(rng.standard_normal((768, len(bias)), np.float32), bias) for bias in biases]
    before = opencl_ffi.stats().launches
    got = fused_linear(x, parts, [], RunOptions("opencl")).block_until_ready()
    assert 1 <= opencl_ffi.stats().launches - before <= launches
    expected = np.concatenate([oracle(x, *each)[0] for each in zip(parts, biases, strict=True)], 1)
    assert_within_bound(got, expected, np.abs(expected).max())


def test_sparse_blocks_are_sorted_in_several_rounds_and_from_any_order(use_gpu):
    use_gpu(max_group_size=16, local_memory=4096)  # far fewer items than chunks, or than a band has blocks
    x, resource, bias = Case("sparse", (1, 4, 5, 70), (3, 3, 70, 21)).make()
    band = np.repeat(np.arange(len(resource.nnz_map) + 1), [*resource.nnz_map, len(resource.values)])
    order = np.lexsort((np.random.default_rng(0).random(len(resource.values)), band[: len(resource.values)]))
    shuffled = {name: getattr(resource, name)[order] for name in ("values", "data_offset_map")}
    got = mj.conv(x, dataclasses.replace(resource, **shuffled), backend="opencl")
    assert_within_bound(got, *oracle(x, resource, bias))


@pytest.mark.parametrize(("block_oc", "groups", "items"), [(1, 1, 512), (2, 3, 64), (4, 1, 1), (8, 3, 512)])
def test_a_sparse_weight_is_unpacked_exactly_from_any_order(use_gpu, block_oc, groups, items):
    use_gpu(max_group_size=items)
    packing = {"block_oc": block_oc, "groups": groups}
    resource = Case("sparse", (1, 4, 4, 70 * groups), (3, 3, 70, 75), packing).make()[1]
    steps = np.random.default_rng(0).integers(-700, 700, resource.data_offset_map.shape, np.int32)
    whole_numbers = jnp.round(resource.values * 100)  # whose sums are exact where steps repeat
    mangled = dataclasses.replace(resource, values=whole_numbers, data_offset_map=jnp.asarray(steps))
    padded = dataclasses.replace(resource, nnz_map=resource.nnz_map.at[-1].set(0))
    for each in (resource, mangled, padded):
        np.testing.assert_array_equal(unpacked(each, "opencl", "float32"), each._matrix())


def test_limits_that_nothing_fits_are_named(use_gpu):
    x, resource, _ = SMALL[0].make()
    use_gpu(local_memory=16)
    with pytest.raises(opencl_ffi.DeviceError, match="fits the limits"):
        mj.conv(x, resource, backend="opencl")
    use_gpu(max_allocation=10_000)
    with pytest.raises(opencl_ffi.DeviceError, match="at most 10,000"):
        mj.conv(x, resource, backend="opencl")
    use_gpu()
    check(SMALL[0])


@pytest.mark.parametrize(
    "case",
    [
        Case("dense", (3, 9, 10, 72), (3, 3, 72, 70)),
        Case("sparse", (3, 9, 10, 72), (3, 3, 72, 70), {"sparsity": 0.9}),
        Case("sparse", (150, 200), (200, 132), {"sparsity": 0.1}),
        Case("int4", (1, 16384), (16384, 20), {"block_size": 128}),
        Case("int8", (3, 3, 3, 64), (1, 1, 64, 20), {}, {"stride": 2, "algorithm": "batched_gemv"}),
    ],
    ids=str,
)
def test_the_plans_of_a_large_gpu(use_gpu, case):
    use_gpu(**H100)
    settings = dict(check(case).settings)
    if case.x == (1, 16384):
        assert settings["splits"] > 1


@pytest.mark.parametrize("bits", [4, 8])
def test_denormal_codes_take_inputs_of_any_magnitude(use_gpu, bits):
    use_gpu(**H100)
    case = Case(f"int{bits}", (1, 512), (512, 24))
    assert dict(check(case).settings)["denormals"]
    x, resource, _ = case.make()
    resource = dataclasses.replace(resource, bias=None)
    tiny = (1e-30, 2.0**-72, 2.0**-68, 2.0**-54, 2.0**-50)
    for factor in (0, *tiny, 1e4, 1e5, 1e30, np.where(np.arange(512) == 77, 1e6, 1e-25)):
        scaled = np.float32(factor) * np.asarray(x)
        assert_within_bound(mj.linear(scaled, resource, backend="opencl"), *oracle(scaled, resource, 0))
    for poison in (np.nan, np.inf):
        assert not np.isfinite(mj.linear(x.at[0, 5].set(poison), resource, backend="opencl")).any()


@pytest.mark.parametrize("bits", [4, 8])
def test_denormal_codes_give_way_to_the_exact_sum_only_where_digits_cancel(use_gpu, bits):
    device, (resource, meets_zeros) = use_gpu(**H100), weight_with_zeros(bits, jnp.float16)
    op, _ = op_of(np.ones((1, 512), np.float32), resource)
    checked = next(op.candidates(device))
    exact = dataclasses.replace(checked, settings=(*checked.settings[:-1], ("denormals", False)))
    runs = [jax.jit(functools.partial(run_candidate, each, op, device)) for each in (checked, exact)]
    gave_way = []
    for size in 2.0 ** np.arange(24):
        x = np.float32(np.random.default_rng(0).standard_normal((1, 512)) * np.where(meets_zeros, size, 1))
        got, other = (run(op_of(x, resource)[1])[:, 0, 0] for run in runs)
        assert_within_bound(got, *oracle(x, resource, 0))
        gave_way.append(np.array_equal(got, other))
    assert not any(gave_way[:4])
    assert all(gave_way[10:])


@pytest.mark.parametrize(
    "case",
    [
        Case("int4", (13, 1152), (1152, 70), {"block_size": 128}, dtype="float16"),
        Case("int4", (3, 192), (192, 37), {"symmetric": True, "scale_dtype": jnp.float32}, dtype="bfloat16"),
        Case("int8", (20, 512), (512, 48), {"block_size": None}, {"compute_dtype": jnp.float16}),
        Case("int4", (130, 2048), (2048, 150), {"block_size": 256}, {"activation": "relu"}, "float16"),
        Case("int4", (70, 192), (192, 260), {"block_size": 64}, dtype="bfloat16"),
        Case("int8", (70, 96), (96, 33), {"symmetric": True}, {"compute_dtype": jnp.float16}, "bfloat16"),
    ],
    ids=str,
)
def test_tensor_cores_run_only_where_there_are_some(use_gpu, case):
    """On any other device, which here claims to be NVIDIA's, the portable kernels take over."""
    real = opencl_ffi.current_device()
    has_tensor_cores = "tensor_cores" in real.features
    device = use_gpu(platform="NVIDIA CUDA")
    assert ("tensor" in check(case).name) == has_tensor_cores
    x, resource, bias = case.make()
    compute_dtype = "float16" if "compute_dtype" in case.call else None
    op, operands = op_of(x, resource, compute_dtype=compute_dtype)
    expected = oracle(x, resource, bias, compute_dtype=case.call.get("compute_dtype"))
    for each in gpu_tensor.candidates(op, device):
        got = run_candidate(each, op, device, operands)
        assert_within_bound(got[:, 0, 0], *expected)


@pytest.mark.parametrize("is_shared", [False, True])
def test_sparse_phases_give_every_tap_its_pixel(is_shared):
    sizes = itertools.product((1, 4, 7), (1, 2, 3, 5), (1, 2, 3), (1, 2), (-1, 0, 1, 4), (-1, 0, 2, 5))
    for image, kernel, stride, dilation, low, high in sizes:
        geometry = Geometry(1, (image, 1), (kernel, 1), (stride, 1), (dilation, 1), ((low, high), (0, 0)))
        axis = axis_layout(geometry, 0, is_shared)
        for output, (tap, (phase, shift)) in itertools.product(
            range(geometry.output[0]), enumerate(axis.taps)
        ):
            line, position = divmod(output + shift, axis.length)
            wanted, read = output * stride + tap * dilation - low, axis.origins[phase] + position * stride
            assert (line, read) == (0, wanted) or not (0 <= wanted < image or 0 <= read < image), geometry


def test_the_tuner_times_the_kernels_and_its_winner_is_used(use_gpu, tuned_folder):
    use_gpu()
    table, ids = SMALL[2].make()[1], jnp.arange(40)
    gather = functools.partial(mj.shared_gather, backend="opencl")
    (outcome,) = mj.tune(gather, ids, table)
    assert outcome.winner in ("gather: gather(image=True)", "gather: gather(image=False)")
    assert 0 < outcome.seconds <= outcome.default_seconds
    assert "tuned plan" in mj.explain(gather, ids, table).reason


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("variant", ["int4", "int8", "planes", "sparse", "sparse int8"])
def test_a_kernel_unpacks_the_weight_that_xla_does(use_gpu, variant, dtype):
    use_gpu()
    resource = Case(variant, (1, 3, 3, 72), (3, 3, 72, 21)).make()[1]
    np.testing.assert_array_equal(unpacked(resource, "opencl", dtype), resource._matrix().astype(dtype))


@pytest.mark.parametrize("block_oc", [1, 2, 4, 8])
def test_few_rows_read_a_sparse_matrix_without_sorting_it(use_gpu, block_oc):
    device = use_gpu()
    x, resource, bias = Case("sparse", (5, 700), (700, 43), {"block_oc": block_oc}).make()
    op, operands = op_of(x, resource)
    chosen = next(op.candidates(device))
    assert [launch.kernel for launch in planning.plan(chosen, op, device).launches] == ["sparse_rows"]
    assert_within_bound(run_candidate(chosen, op, device, operands)[:, 0, 0], *oracle(x, resource, bias))


def test_one_full_band_of_a_sparse_weight_is_summed_within_the_bound(use_gpu):
    device, weight = use_gpu(compute_units=1), np.zeros((4608, 64), np.float32)
    weight[:, :4] = 1
    x, resource = np.full((260, 4608), 1.0001, np.float32), mj.pack_sparse(weight, block_oc=4)
    op, operands = op_of(x, resource)
    whole = next(plan for plan in op.candidates(device) if dict(plan.settings)["splits"] == 1)
    assert_within_bound(run_candidate(whole, op, device, operands)[:, 0, 0], *oracle(x, resource, 0))


def test_a_huge_input_does_not_overflow_before_the_result(use_gpu):
    use_gpu(platform="NVIDIA CUDA")
    weight = np.random.default_rng(0).random((256, 5), np.float32) / 100
    x, resource = np.full((1, 256), 1e37, np.float32), mj.pack_quant(weight, bits=8)
    assert_within_bound(mj.linear(x, resource, backend="opencl"), *oracle(x, resource, 0))


def test_a_kernel_unpacks_codes_with_levels(use_gpu):
    use_gpu()
    resource = mj.pack_quant(np.random.default_rng(0).standard_normal((128, 21), np.float32), levels="nf4")
    np.testing.assert_allclose(unpacked(resource, "opencl", "float32"), resource._matrix(), rtol=2e-7)


@pytest.mark.parametrize(("heads", "compute_units"), [(8, 1), (6, 2)])
def test_the_heads_of_a_group_share_one_read_of_a_long_cache(use_gpu, heads, compute_units):
    """Each head has a mask of its own, and one of them sees no key."""
    use_gpu(compute_units=compute_units, local_memory=49152)
    rng = np.random.default_rng(0)
    query = rng.standard_normal((2, 1, heads, 8), np.float32)
    key, value = rng.standard_normal((2, 2, 700, 2, 8), np.float32)
    lengths = rng.integers(1, 600, (2, heads, 1, 1))
    lengths[1, 2] = 0
    attend = functools.partial(mj.attention, mask=np.arange(700) < lengths)
    planned = []
    with primitive.observe(lambda op, device, _: planned.append(select(op, device)[0])), jax.disable_jit():
        got = attend(query, key, value, backend="opencl")
    assert dict(planned[0].settings)["rows"] == heads // 2
    np.testing.assert_allclose(got, attend(query, key, value, backend="reference"), atol=2e-6)
