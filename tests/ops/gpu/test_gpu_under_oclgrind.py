"""Every GPU kernel in Oclgrind, which reports data races, divergent barriers and stray accesses.

Each test runs this file as a script, in a process that Oclgrind has started.
"""

import dataclasses
import functools
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
import opencl_ffi
from mnnjax._ops.convolution.call import RunOptions, fused_linear
from mnnjax._ops.convolution.op import Convolution, convolution_operands
from mnnjax._ops.op import candidate
from mnnjax._ops.planning import run_candidate
from mnnjax._ops.quant import gpu_rounded, gpu_staged, gpu_tensor
from mnnjax._ops.target import Target, use_target
from mnnjax._ops.unpacking import unpacked
from mnnjax._regions import primitive as staging
from opencl_ffi import Launch, Plan, Program, Result, queue
from support import decoding_steps
from support.attention_cases import DECODING, assert_close, run_small_cases
from support.attention_cases import oracle as attention_oracle
from support.cases import Case, assert_within_bound, op_of, oracle, weight_with_zeros
from support.emulated_cuda import emulate_launches, emulate_tensor_cores, hopper, launch_by_opencl
from support.paths import ROOT, TESTS
from support.region_checks import check
from support.region_programs import IDS, LOOPS, MOVES, X
from support.rounded_products import (
    DTYPES,
    QUANTIZATIONS,
    STAGED_QUANTIZATIONS,
    assert_product_of_rounded,
    assert_staged_product,
    extreme_rows,
    layer,
)

pytestmark = pytest.mark.oclgrind

LARGE = {"platform": "NVIDIA CUDA", "compute_units": 132, "local_memory": 49152}


def run_cases(*cases):
    """With the plans of a small GPU, which reads images, and of a large one."""
    for traits in ({"compute_units": 1}, LARGE):
        with opencl_ffi.use_device(dataclasses.replace(opencl_ffi.current_device(), **traits)):
            for case in cases:
                x, resource, bias = case.make()
                got = case.op(x, resource, backend="opencl", **case.call)
                algorithm = case.call.get("algorithm", case.variant)
                assert_within_bound(got, *oracle(x, resource, bias, **case.call), algorithm)


def dense():
    run_cases(
        Case("dense", (1, 5, 6, 3), (3, 3, 3, 9), {}, {"stride": 2}, "float16"),
        Case("dense", (1, 4, 5, 8), (2, 2, 4, 10), {"groups": 2}),
        Case("dense", (5, 260), (260, 7), dtype="bfloat16"),
        Case("dense", (9, 1100), (1100, 7)),  # deep enough for split-K
        Case("dense", (5, 70), (70, 19), {"storage_dtype": jnp.bfloat16}),
        Case("dense", (1, 5, 7, 5), (3, 3, 1, 10), {"groups": 5}),
        Case("dense", (1, 5, 7, 8), (3, 3, 1, 8), {"groups": 8}, dtype="float16"),
    )


def fast_algorithms():
    with opencl_ffi.use_device(dataclasses.replace(opencl_ffi.current_device(), max_group_size=16)):
        run_cases(
            Case("winograd", (1, 5, 6, 3), (3, 3, 3, 5), {}, {"algorithm": "winograd"}),
            Case("strassen", (9, 13), (13, 11), {"min_depth": 2}),
            Case("int4", (1, 3, 4, 13), (1, 1, 13, 11), {}, {"algorithm": "strassen", "padding": 1}),
        )


def sparse():
    run_cases(
        Case("sparse", (2, 6, 7, 20), (3, 3, 20, 37), {}, {"stride": 2}),
        Case("sparse", (1, 4, 5, 6), (2, 3, 3, 10), {"groups": 2, "block_oc": 2}, dtype="float16"),
        Case("sparse", (9, 300), (300, 40), {"block_oc": 1, "sparsity": 0.1}),
        Case("sparse", (9, 37), (37, 9), {"block_oc": 8}),
        Case("sparse", (300, 12), (12, 9), {"block_oc": 8}),  # too many rows for sparse_rows
        Case("sparse int8", (1, 4, 5, 6), (2, 3, 3, 30), {"groups": 2, "block_oc": 8}),
        Case("sparse int8", (3, 37), (37, 15)),
    )
    x, resource, _ = Case("sparse", (1, 4, 5, 6), (3, 3, 6, 40)).make()
    rng = np.random.default_rng(0)
    for size in (60, 2**31):
        maps = {name: getattr(resource, name).shape for name in ("nnz_map", "data_offset_map")}
        garbage = {
            name: jnp.asarray(rng.integers(-size, size, shape, np.int32)) for name, shape in maps.items()
        }
        mangled = dataclasses.replace(resource, **garbage)
        assert np.isfinite(mj.conv(x, mangled, backend="opencl")).all()
        assert np.isfinite(unpacked(mangled, "opencl", "float32")).all()
    np.testing.assert_array_equal(unpacked(resource, "opencl", "float32"), resource._matrix())
    codes = Case("sparse int8", (1, 4, 5, 6), (3, 3, 3, 30), {"groups": 2, "block_oc": 8}).make()[1]
    np.testing.assert_array_equal(unpacked(codes, "opencl", "float32"), codes._matrix())


def quantized():
    run_cases(
        Case("int4", (1, 1152), (1152, 19), {"block_size": 128}),
        Case("int8", (1, 8192), (8192, 3), {"symmetric": True, "scale_dtype": jnp.float32}),
        Case("int4", (5, 320), (320, 19), {"block_size": 20}),
        Case("int8", (1, 3, 3, 64), (1, 1, 64, 19), {}, {"stride": 2}),
        Case("int4", (5, 45), (45, 19), {}, {"algorithm": "gemm"}),
        Case("int8", (5, 45), (45, 19), {}, {"algorithm": "dequant_gemm"}),
        Case("int4", (1, 4, 4, 5), (3, 3, 5, 7)),
        Case("planes", (1, 192), (192, 19)),
        Case("planes", (1, 80), (80, 19), {"bits": 5, "block_size": 16}),  # words joined as they are loaded
    )
    with_zeros, meets_zeros = weight_with_zeros(4, jnp.float16)
    x = np.float32(np.where(meets_zeros, 1e4, 0.1))  # so that a work-group sums a second time
    with opencl_ffi.use_device(dataclasses.replace(opencl_ffi.current_device(), **LARGE)):
        assert_within_bound(mj.linear(x, with_zeros, backend="opencl"), *oracle(x, with_zeros, 0))
    x, parts = jnp.linspace(-1, 1, 64)[None], [Case("int4", (1, 64), (64, n)).make()[1] for n in (64, 19)]
    expected = np.concatenate([mj.linear(x, part, backend="reference") for part in parts], axis=1)
    np.testing.assert_allclose(fused_linear(x, parts, (), RunOptions("opencl")), expected, atol=1e-4)
    table, ids = Case("int4", (1, 45), (45, 19)).make()[1], jnp.array([18, -19, 19, -20, 2**31 - 1, -(2**31)])
    for max_image in ((0, 0), (99, 99)):
        with opencl_ffi.use_device(dataclasses.replace(opencl_ffi.current_device(), max_image=max_image)):
            got = mj.shared_gather(ids, table, backend="opencl")
        np.testing.assert_allclose(got, jnp.take(mj.unpack(table).T, ids, axis=0), atol=1e-6)


def _with_emulated_tensor_cores():
    emulate_tensor_cores()
    return hopper()


def tensor_cores():
    """The emulation needs all warps of a group to take equally many turns, so the plans are named."""
    device = _with_emulated_tensor_cores()
    with_zeros, meets_zeros = weight_with_zeros(4, jnp.float16)
    huge = np.random.default_rng(0).standard_normal((2, 512)) * np.where(meets_zeros, 1e4, 1e-2)
    shape = gpu_tensor.Warps(warps=2, row_tiles=1, units=2)
    streaming = candidate("batched_gemv", gpu_tensor.tensor_gemv, shape=shape, splits=1)
    for x, resource in (
        *(layer(3, 192, 21, ("bfloat16", "float16")[bits % 2], {"bits": bits}) for bits in range(2, 9)),
        (jnp.asarray(huge, jnp.float16), with_zeros),
        (
            jnp.full((2, 192), 1e37, jnp.bfloat16),
            mj.pack_quant(np.linspace(0, 0.01, 768).reshape(192, 4), bits=8),
        ),
    ):
        op, operands = op_of(x, resource)
        assert_within_bound(run_candidate(streaming, op, device, operands)[:, 0, 0], *oracle(x, resource, 0))
    x, resource = layer(35, 64, 21, "bfloat16", {"bits": 8})
    op, operands = op_of(x, resource)
    found = list(gpu_tensor.candidates(op, device))
    assert len(found) == 3
    for plan in found:
        assert_within_bound(run_candidate(plan, op, device, operands)[:, 0, 0], *oracle(x, resource, 0))


def rounding_tensor_cores():
    device = _with_emulated_tensor_cores()
    shape = gpu_rounded.ManyRows(rows=16, warps=4, stages=6)
    for options in QUANTIZATIONS:
        x, resource = layer(3, 192, 36, DTYPES[options["bits"] % 3], options)
        op, operands = op_of(x, resource, may_round=True)
        plan = candidate("rounded", gpu_rounded.rounded_gemm, shape=shape, splits=1)
        assert_product_of_rounded(run_candidate(plan, op, device, operands), x, resource)
        np.testing.assert_allclose(unpacked(resource, "opencl", "float32"), resource._matrix(), atol=1e-6)
    # The whole block of channels spans two merged weights, and the split one ends inside a warp's.
    (x, first), (_, second) = (layer(3, 256, width, "bfloat16", {"bits": 4}) for width in (64, 100))
    operands = convolution_operands(x[:, None, None], [first, second])
    shape = dataclasses.replace(shape, rows=8, warps=8, slices=2)
    plan = candidate("rounded", gpu_rounded.rounded_gemm, shape=shape, splits=2, whole_blocks=1)
    got = run_candidate(plan, Convolution.of(operands, may_round=True), device, operands)
    assert_product_of_rounded(got[..., :64], x, first)
    assert_product_of_rounded(got[..., 64:], x, second)


def staged_rows():
    device = _with_emulated_tensor_cores()

    def check(x, resource, splits=1, **sizes):
        op, operands = op_of(x, resource, may_round=True)
        shape = gpu_staged.Warps(**sizes, stages=2, in_bytes=len(x) <= 2 and not resource.levels)
        plan = candidate("rounded", gpu_staged.staged_gemv, shape=shape, splits=splits)
        assert_staged_product(run_candidate(plan, op, device, operands), x, resource)

    for at, options in enumerate([*STAGED_QUANTIZATIONS, {"levels": "nf4"}, {"levels": "nf4"}]):
        few, more = (layer(rows, 384, 37, DTYPES[at % 3], options) for rows in (1 + at % 2, (3, 9)[at % 2]))
        check(*few, groups=1, slices=2, tiles=2, chunk=64)
        check(*more, groups=2, slices=1, tiles=1, chunk=128, splits=1 + at % 2)
    for dtype in ("bfloat16", "float32"):
        for x, resource in extreme_rows(dtype, 1e-20):  # XLA's threads flush the denormals that less needs.
            for rows in (x, jnp.tile(x, (2, 1))):
                check(rows, resource, groups=1, slices=1, tiles=2, chunk=128)


def attention_on_tensor_cores():
    with use_target(Target("gpu", _with_emulated_tensor_cores())):
        for case in DECODING:
            arrays, options = case.make()
            assert_close(
                mj.attention(*arrays, **options, backend="opencl"), attention_oracle(*arrays, **options)
            )


def prologues():
    def announcing(kernel_data, name, *others):
        print(name)
        return launch_by_opencl(kernel_data, name, *others)

    emulate_launches(launch=announcing)
    staging._is_for_cuda = lambda module: True
    with use_target(Target("gpu", _with_emulated_tensor_cores())):
        for name in decoding_steps.STEPS:
            decoding_steps.check(name)
        for position in (3, 150):  # The keys are split, and one split writes the new entry.
            decoding_steps.check("llama", dtype="float32", keys=200, position=position)
    with use_target(Target("gpu", hopper(compute_units=3))):  # The last work-group has tiles to spare.
        for rows, dtype in ((1, "float32"), (9, "bfloat16")):
            decoding_steps.check_gate(rows, dtype, hidden=128)


def attention():
    with opencl_ffi.use_device(dataclasses.replace(opencl_ffi.current_device(), **LARGE)):
        run_small_cases()


def regions():
    def after_an_op(function, weight, x, *others):
        return function(x + (x[0, 0, :4] @ weight)[0], *others)

    weight = mj.pack_dense(np.ones((4, 4), np.float32))
    for function, *others in [
        *((each, IDS) for each in MOVES.values()),
        *((each,) for each in LOOPS.values()),
    ]:
        check(functools.partial(after_an_op, function), weight, X, *others)


def planted_race():
    program = Program("kernel void race(global int* y) { *y = get_local_id(0); }")
    plan = Plan((Launch(program, "race", (2,), (2,), (Result(),)),), jax.ShapeDtypeStruct((1,), np.int32))
    opencl_ffi.call(plan, jnp.ones(1)).block_until_ready()


FAMILIES = {
    dense: {"product", "finish", "depthwise", "dense_rows"},
    fast_algorithms: {"winograd_weight", "winograd_input", "winograd_output"}
    | {"split_input", "split_weight", "split", "merge", "merge_output"},
    sparse: {"sparse", "sparse_order", "sparse_rows", "sparse_unpack"},
    quantized: {"gemv", "pick_pixels", "dequantize", "gather"},
    tensor_cores: {"tensor_gemv", "tensor_stages", "tensor_gemm"},
    rounding_tensor_cores: {"rounded_gemm", "round_to_tf32", "quant_unpack"},
    staged_rows: {"staged_gemv"},
    attention_on_tensor_cores: {"attention_warps"},
    prologues: {"staged_gemv", "attention_warps"},
    attention: {"attention", "attention_stream"},
    regions: {"generated"},
}


def under_oclgrind(family, log):
    """The kernels that were launched, and what Oclgrind reported."""
    paths = os.pathsep.join([str(TESTS), str(ROOT)])
    command = [
        "oclgrind",
        "--data-races",
        "--uniform-writes",
        "--check-api",
        "--local-mem-size",
        "262144",
        "--log",
        log,
    ]
    done = subprocess.run(
        [*command, sys.executable, __file__, family.__name__],
        env=os.environ | {"PYOPENCL_CTX": "oclgrind", "PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return set(done.stdout.split()), log.read_text()


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_oclgrind_finds_nothing(family, tmp_path):
    kernels, report = under_oclgrind(family, tmp_path / "log")
    assert report[:3000] == ""
    assert kernels >= FAMILIES[family]


def test_it_would_find_a_race(tmp_path):
    assert "data race" in under_oclgrind(planted_race, tmp_path / "log")[1]


def test_the_families_hold_every_kernel():
    sources = "".join(path.read_text() for path in (ROOT / "kernels" / "gpu").glob("*.cl"))
    assert set(re.findall(r"^kernel .*?void (\w+)", sources, re.MULTILINE)) == set().union(*FAMILIES.values())


if __name__ == "__main__":
    prepare = queue.ReadyLaunch.__init__

    def announcing(self, queue, launch, scratch):
        print(launch.kernel)
        prepare(self, queue, launch, scratch)

    queue.ReadyLaunch.__init__ = announcing
    opencl_ffi.use_device(dataclasses.replace(opencl_ffi.current_device(), is_gpu=True, shares_memory=False))
    globals()[sys.argv[1]]()
