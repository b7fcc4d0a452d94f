"""What "auto" takes with JAX on an accelerator, and the way through the host on one that is not NVIDIA's."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
import opencl_ffi
from benchmarks.gpu import decoder
from mnnjax._ops.convolution.geometry import Geometry
from mnnjax._ops.planning import run_kernels
from mnnjax._ops.primitive import op_p
from mnnjax._ops.target import Crossovers, Target, current_target, use_target
from support import emulated_cuda
from support.cases import Case, assert_within_bound, op_of, oracle

CASES = [Case("int4", (1, 256), (256, 40)), Case("dense", (3, 64), (64, 40), dtype="bfloat16")]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_copying_callback_is_right(use_gpu, case):
    """On the CPU, this is the lowering that an accelerator gets."""
    device, (x, resource, bias) = use_gpu(), case.make()
    op, operands = op_of(x, resource)
    got = jax.jit(functools.partial(run_kernels, op, device, jax_platform="accelerator"))(operands)
    assert_within_bound(got[:, 0, 0], *oracle(x, resource, bias))


def test_auto_takes_the_reference():
    x, resource, bias = Case("int4", (64, 1024), (1024, 512)).make()
    before = opencl_ffi.stats().launches
    with use_target(Target("tpu", opencl_ffi.current_device())):
        assert_within_bound(jax.jit(mj.linear)(x, resource), *oracle(x, resource, bias))
        assert "only through the host" in mj.explain(mj.linear, x, resource).reason
    assert opencl_ffi.stats().launches == before


@pytest.fixture
def on_cuda():
    """Enough of it to trace."""
    gpu = dataclasses.replace(opencl_ffi.current_device(), is_gpu=True, shares_memory=False, runs_in_xla=True)
    with use_target(Target("gpu", gpu)):
        yield


@pytest.mark.parametrize(
    ("rows", "dtype", "chosen", "why"),
    [
        (1, "float32", "opencl", "inside JAX"),
        (9000, "float16", "opencl", "inside JAX"),
        (9000, "float32", "reference", "libraries"),
    ],
)
def test_auto_takes_the_faster_on_cuda(on_cuda, rows, dtype, chosen, why):
    explanation = mj.explain(mj.linear, np.zeros((rows, 64), dtype), mj.pack_quant(np.ones((64, 2048))))
    assert explanation.backend == chosen and why in explanation.reason


def hopper(features=("tensor_cores", "warpgroups")):
    return Target("gpu", emulated_cuda.hopper(features=frozenset(features)))


@functools.cache
def matrix(form):
    weight = np.random.default_rng(0).standard_normal((2048, 2048), np.float32)
    if form == "nf4":
        return mj.pack_quant(weight, levels=form, method="minmax")
    return (
        mj.pack_sparse(mj.prune(weight, 0.9), block_oc=4)
        if form == "sparse"
        else mj.pack_quant(weight, bits=form)
    )


def ops_of(target, apply, *arguments, **options):
    def ops(eqns):
        for eqn in eqns:
            if eqn.primitive is op_p:
                yield eqn.params["op"]
            for inner in jax.extend.core.jaxprs_in_params(eqn.params):
                yield from ops(inner.eqns)

    with use_target(target):
        return list(ops(jax.make_jaxpr(mj.accelerate(apply, **options))(*arguments).eqns))


def planners(target, form, rows, dtype, precision=None, **options):
    """The planner of each op that `accelerate` makes of one product."""

    def apply(weight, x):
        return jnp.matmul(x, weight.astype(dtype), precision=precision)

    ops = ops_of(target, apply, matrix(form), jnp.zeros((rows, 2048), dtype), **options)
    return [next(op.candidates(target.device)).planner.__name__ for op in ops]


@pytest.mark.parametrize(
    ("form", "rows", "dtype", "planner"),
    [
        (4, 1, "bfloat16", "staged_gemv"),
        (4, 6, "bfloat16", "staged_gemv"),
        (8, 6, "bfloat16", "staged_gemv"),
        (3, 6, "float32", "staged_gemv"),
        (8, 160, "bfloat16", "rounded_gemm"),
        (3, 160, "float16", "rounded_gemm"),
        (4, 320, "float32", "rounded_gemm"),
        (5, 8192, "bfloat16", "unpack"),
        (8, 1500, "bfloat16", "unpack"),
        ("nf4", 1, "float32", "staged_gemv"),
        ("nf4", 100, "bfloat16", "rounded_gemm"),
        ("sparse", 1, "bfloat16", "few_rows"),
        ("sparse", 24, "float32", "few_rows"),
        ("sparse", 160, "bfloat16", "unpack"),
    ],
)
def test_accelerate_chooses_by_cost(form, rows, dtype, planner):
    assert planners(hopper(), form, rows, dtype) == [planner]


def test_few_rows_of_a_deep_product_of_bytes_stay_with_the_kernel_that_streams():
    small = jax.eval_shape(lambda: decoder.random_resource(0, (18944, 3584), "IO", bits=8))
    op, _ = op_of(jax.ShapeDtypeStruct((8, 18944), jnp.bfloat16), small, Geometry(8), may_round=True)
    assert next(op.candidates(hopper().device)).planner.__name__ == "staged_gemv"


def test_a_gpu_without_warpgroups_unpacks_sooner():
    assert planners(hopper(["tensor_cores"]), 8, 6, "bfloat16") == ["staged_gemv"]
    assert planners(hopper(["tensor_cores"]), 8, 600, "bfloat16") == ["unpack"]


def test_float32_is_rounded_only_as_the_models_precision_allows():
    assert planners(hopper(), 8, 16, "float32", precision="tensorfloat32")[0] in (
        "staged_gemv",
        "rounded_gemm",
    )
    assert planners(hopper(), 8, 16, "float32", precision="highest") in (["gemv"], ["unpack"])
    with jax.default_matmul_precision("float32"):
        assert planners(hopper(), 8, 4, "float32") == ["gemv"]


def test_a_named_backend_or_compute_dtype_keeps_the_exact_kernels():
    assert planners(hopper(), 8, 8192, "bfloat16", backend="opencl") == ["tensor_gemm"]
    assert planners(hopper(), 8, 8192, "float32", compute_dtype="float16") == ["tensor_gemm"]
    assert planners(hopper(), "sparse", 160, "float32", backend="reference") == []


@pytest.mark.parametrize("variant", ["dense", "sparse", "int4"])
def test_a_symbolic_batch_is_exported_on_cuda(on_cuda, variant):
    x, resource, _ = Case(variant, (3, 64), (64, 48)).make()
    resource, rows = dataclasses.replace(resource, bias=None), jax.export.symbolic_shape("rows, 64")
    run = jax.jit(mj.accelerate(lambda weight, x: x @ weight))
    exported = jax.export.export(run, platforms=["cpu", "cuda"])(
        resource, jax.ShapeDtypeStruct(rows, x.dtype)
    )
    assert_within_bound(exported.call(resource, x), *oracle(x, resource, np.zeros(48)))


@pytest.mark.gpu_cases
def test_the_unpacking_kernel_is_tuned(use_gpu, tuned_folder):
    target = Target("gpu", use_gpu())
    resource, run = (
        mj.pack_sparse(np.eye(16, dtype=np.float32)),
        mj.accelerate(jnp.negative, backend="opencl"),
    )
    with use_target(target):
        assert [each.layer for each in mj.tune(run, resource)] == [str(resource)]


@pytest.mark.gpu_cases
def test_the_unpacking_kernel_under_scan_grad_vmap_and_a_mesh(on_cuda, kernels_ran):
    def apply(weights, x):
        y = jax.lax.scan(lambda x, weight: (jnp.matmul(x, weight, precision="highest"), None), x, weights)[0]
        return jnp.sin(y).sum()

    eager_to_unpack = dataclasses.replace(
        current_target(), crossovers=Crossovers(unit_exact_multiply_adds=1e20)
    )
    rng = np.random.default_rng(0)
    layers = [
        mj.pack_sparse(mj.prune(rng.normal(size=(24, 24)) / 3, each), block_oc=4) for each in (0.5, 0.8)
    ]
    small, x = mj.stack(layers), jnp.asarray(rng.standard_normal((8192, 24), np.float32))
    both = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf[::-1]]), small)

    def results(run):
        by_weight, by_x = jax.jit(jax.grad(run, (0, 1), allow_int=True))(small, x)
        found = [by_weight.values, by_x, jax.jit(jax.vmap(run, (0, None)))(both, x)]
        with jax.set_mesh(jax.make_mesh((len(jax.devices()),), ("x",), (jax.sharding.AxisType.Explicit,))):
            return [*found, jax.jit(run)(jax.device_put(small, jax.P()), jax.device_put(x, jax.P("x")))]

    with use_target(eager_to_unpack):
        assert "op=Unpacking" in str(jax.make_jaxpr(mj.accelerate(apply))(small, x))
        pairs = results(mj.accelerate(apply)), results(lambda weights, x: apply(mj.unpack(weights), x))
    for got, expected in zip(*pairs, strict=True):
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("queries", "key_heads", "features", "ops"), [(1, 2, 64, 1), (1, 1, 64, 1), (2, 1, 64, 0), (1, 2, 36, 0)]
)
def test_only_the_attention_of_decoding_takes_the_kernels(queries, key_heads, features, ops):
    def apply(params, query, cache):
        return jax.nn.dot_product_attention(query, cache, cache)

    query, cache = jnp.zeros((2, queries, 8, features)), jnp.zeros((2, 100, key_heads, features))
    assert len(ops_of(hopper(), apply, {}, query, cache)) == ops
    assert ops_of(hopper(features=()), apply, {}, query, cache) == []
    with use_target(hopper()):
        assert mj.explain(mj.attention, query, cache, cache).backend == ("opencl" if ops else "reference")
