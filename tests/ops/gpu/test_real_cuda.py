"""The tensor-core kernels and the choices among them, with JAX on a real NVIDIA GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
from mnnjax._ops.planning import run_candidate
from mnnjax._ops.quant import gpu_rounded, gpu_tensor
from mnnjax._ops.target import Route, current_target
from support.cases import assert_within_bound, op_of, oracle
from support.rounded_products import QUANTIZATIONS, assert_product_of_rounded, layer

pytestmark = pytest.mark.cuda

DTYPES = ["bfloat16", "float16", "float32"]


@pytest.fixture(autouse=True)
def device(kernels_ran):
    target = current_target()
    assert target.route is Route.CUDA, f"these tests need JAX on CUDA, but {target.why_no_device}"
    return target.device


def run(plan, op, device, operands):
    return jax.jit(functools.partial(run_candidate, plan, op, device))(operands)


@pytest.mark.parametrize("rows", [3, 13, 150])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", QUANTIZATIONS, ids=lambda options: f"{options['bits']} bits")
def test_each_rounding_kernel_multiplies_the_rounded_weight(device, options, dtype, rows):
    """The sum is long enough for the ring to go round, and the channels end inside a warp's."""
    x, resource = layer(rows, 1152, 300, dtype, options)
    op, operands = op_of(x, resource, may_round=True)
    plans = sorted(gpu_rounded.plans(op, device).items(), key=lambda plan: plan[1])
    quickest = {(plan.planner, dict(plan.settings)["splits"] > 1): plan for plan, _ in reversed(plans)}
    assert quickest
    for plan in quickest.values():
        if rows < 100 or plan.planner is gpu_rounded.rounded_gemm:
            assert_product_of_rounded(run(plan, op, device, operands), x, resource)


@pytest.mark.parametrize("rows", [5, 70])
@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("bits", range(2, 9))
def test_an_op_is_exact_on_tensor_cores_at_every_width(device, bits, dtype, rows):
    x, resource = layer(rows, 2240, 70, dtype, {"bits": bits})
    op, operands = op_of(x, resource)
    plan = next(op.candidates(device))
    assert plan.planner in (gpu_tensor.tensor_gemv, gpu_tensor.tensor_gemm)
    assert_within_bound(run(plan, op, device, operands)[:, 0, 0], *oracle(x, resource, 0))


@pytest.mark.parametrize("rows", [1, 5, 70])
def test_huge_inputs_give_a_finite_result(rows):
    weight = np.random.default_rng(0).random((256, 40), np.float32) / 100
    x, resource = jnp.full((rows, 256), 1e37, jnp.bfloat16), mj.pack_quant(weight, bits=8)
    assert_within_bound(mj.linear(x, resource, backend="opencl"), *oracle(x, resource, 0))


def gated_layers(params, x):
    def one(x, layer):
        gate, up, down = (layer[name].astype(x.dtype) for name in ("gate", "up", "down"))
        return x + (jax.nn.silu(x @ gate + layer["bias"].astype(x.dtype)) * (x @ up)) @ down, None

    return jax.lax.scan(one, x, params)[0]


@functools.cache
def gated_params(form):
    rng = np.random.default_rng(0)

    def stacked(inputs, outputs):
        weights = rng.standard_normal((2, inputs, outputs), np.float32) / inputs**0.5
        if form == "sparse":
            return mj.stack([mj.pack_sparse(mj.prune(weight, 0.9), block_oc=4) for weight in weights])
        return mj.stack([mj.pack_quant(weight, bits=form) for weight in weights])

    params = {"gate": stacked(1024, 2752), "up": stacked(1024, 2752), "down": stacked(2752, 1024)}
    return params | {"bias": rng.standard_normal((2, 2752), np.float32)}


@pytest.mark.parametrize("rows", [1, 6, 30, 200, 9000])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("form", [4, 8, "sparse"])
def test_a_model_loses_no_more_than_its_own_products_do(form, dtype, rows, kernels_ran):
    small, x = gated_params(form), jax.random.normal(jax.random.key(0), (rows, 1024), dtype)
    with jax.default_matmul_precision("highest"):
        exact = np.float64(jax.jit(gated_layers)(mj.decompress(small), x.astype(jnp.float32)))
    got = np.float64(jax.jit(mj.accelerate(gated_layers))(small, x))
    last_place = 2**-7 if dtype == "bfloat16" else 2**-10
    assert np.linalg.norm(got - exact) < last_place * np.linalg.norm(exact)


def test_the_highest_precision_rounds_nothing():
    x, resource = layer(40, 2048, 2048, "float32", {"bits": 4})
    with jax.default_matmul_precision("highest"):
        got = jax.jit(mj.accelerate(lambda weight, x: x @ weight))(resource, x)
    assert_within_bound(got, *oracle(x, resource, 0))
