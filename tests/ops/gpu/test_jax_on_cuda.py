"""What "auto" takes with JAX on an accelerator, and the way through the host on one that is not NVIDIA's."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
import opencl_ffi
from mnnjax._ops.planning import run_kernels
from mnnjax._ops.target import Crossovers, Target, current_target, use_target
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


@pytest.mark.parametrize(
    ("rows", "dtype", "options", "ops"),
    [
        (32, "float32", {}, 1),
        (256, "float32", {}, 0),
        (256, "bfloat16", {}, 1),
        (512, "bfloat16", {}, 0),
        (512, "float32", {"compute_dtype": "float16"}, 1),
        (512, "bfloat16", {"backend": "opencl"}, 1),
    ],
)
def test_accelerate_leaves_many_rows_to_the_models_own_product(on_cuda, rows, dtype, options, ops):
    def apply(weight, x):
        return x @ weight.astype(dtype)

    small, x = mj.pack_quant(np.ones((1024, 1024), np.float32)), jnp.zeros((rows, 1024), dtype)
    assert str(jax.make_jaxpr(mj.accelerate(apply, **options))(small, x)).count("mnnjax_op") == ops
    if not options:
        assert ("tensor cores" in str(mj.summary(apply, small, x))) == (ops == 0)


@pytest.mark.parametrize(
    ("rows", "inputs", "sparsity", "op"),
    [
        (1024, 1024, 0.9, "Unpacking"),
        (512, 1024, 0.9, "Convolution"),
        (8192, 1024, 0.98, "Convolution"),
        (1 << 17, 8, 0.9, "Convolution"),
    ],
)
def test_accelerate_unpacks_a_sparse_weight_where_tensor_cores_win(on_cuda, rows, inputs, sparsity, op):
    weight = np.random.default_rng(0).standard_normal((inputs, 1024), np.float32)
    small, x = mj.pack_sparse(mj.prune(weight, sparsity)), jnp.zeros((rows, inputs))
    for backend_name, ops in (("auto", 1), ("reference", 0)):
        run = mj.accelerate(lambda weight, x: x @ weight, backend=backend_name)
        assert str(jax.make_jaxpr(run)(small, x)).count(f"op={op}") == ops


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

    eager_to_unpack = dataclasses.replace(current_target(), crossovers=Crossovers(unpacking_work=0))
    rng = np.random.default_rng(0)
    layers = [
        mj.pack_sparse(mj.prune(rng.normal(size=(24, 24)) / 3, each), block_oc=4) for each in (0.5, 0.8)
    ]
    small, x = mj.stack(layers), jnp.asarray(rng.standard_normal((128, 24), np.float32))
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
    ("batch", "queries", "key_heads", "ops"), [(32, 1, 2, 1), (2, 1, 2, 0), (32, 1, 1, 0), (32, 64, 2, 0)]
)
def test_only_the_attention_of_decoding_a_batch_takes_the_kernels(on_cuda, batch, queries, key_heads, ops):
    query, cache = jnp.zeros((batch, queries, 8, 64)), jnp.zeros((batch, 100, key_heads, 64))
    run = mj.accelerate(lambda params, query, cache: jax.nn.dot_product_attention(query, cache, cache))
    assert str(jax.make_jaxpr(run)({}, query, cache)).count("mnnjax_op") == ops
    assert mj.explain(mj.attention, query, cache, cache).backend == ("opencl" if ops else "reference")
