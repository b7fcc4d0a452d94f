"""The tensor-core kernels and the choices among them, with JAX on a real NVIDIA GPU."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
from mnnjax._ops.planning import run_candidate
from mnnjax._ops.quant import gpu_rounded, gpu_staged, gpu_tensor
from mnnjax._ops.target import Route, current_target
from support import attention_cases, decoding_steps
from support.cases import assert_within_bound, op_of, oracle
from support.rounded_products import (
    DTYPES,
    QUANTIZATIONS,
    STAGED_QUANTIZATIONS,
    assert_product_of_rounded,
    assert_staged_product,
    extreme_rows,
    layer,
)

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def device(kernels_ran):
    target = current_target()
    assert target.route is Route.CUDA, f"these tests need JAX on CUDA, but {target.why_no_device}"
    return target.device


def run(plan, op, device, operands):
    return jax.jit(functools.partial(run_candidate, plan, op, device))(operands)


def quickest_of_each_kind(plans):
    """With and without split-K."""
    ranked = sorted(plans, key=plans.get, reverse=True)
    return list({dict(plan.settings)["splits"] > 1: plan for plan in ranked}.values())


@pytest.mark.parametrize("rows", [13, 150])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", QUANTIZATIONS, ids=str)
def test_many_rows_multiply_the_rounded_weight(device, options, dtype, rows):
    """The sum is long enough for the ring to go round, and the channels end inside a warp's."""
    x, resource = layer(rows, 1152, 300, dtype, options)
    op, operands = op_of(x, resource, may_round=True)
    plans = quickest_of_each_kind(gpu_rounded.plans(op, device))
    assert plans
    for plan in plans:
        assert_product_of_rounded(run(plan, op, device, operands), x, resource)


@pytest.mark.parametrize(
    ("rows", "dtype", "bits"), [(50, "bfloat16", 8), (150, "float16", 4), (40, "float32", 3)]
)
def test_many_rows_in_every_team_of_warps_and_with_a_split_tail(device, rows, dtype, bits):
    """On two compute units, the last blocks of channels are left over. The slices have unequal turns.

    Among this many offsets, the kernel's rounding of a tiny one would tip some weight to its neighbour.
    """
    x, resource = layer(rows, 64 * 31, 1100, dtype, {"bits": bits, "symmetric": True})
    op, operands = op_of(x, resource, may_round=True)
    kinds = {}
    for plan in gpu_rounded.plans(op, dataclasses.replace(device, compute_units=2)):
        shape, splits, whole_blocks = dict(plan.settings).values()
        if shape.rows >= rows and (splits == 1 or whole_blocks):
            kinds[shape.warps, shape.slices, splits] = plan
    assert {(4, 1, 2), (8, 1, 1), (8, 2, 1), (8, 2, 2)} <= kinds.keys()
    assert rows > 64 or {(12, 1, 1), (12, 3, 1), (12, 3, 2)} <= kinds.keys()
    for plan in kinds.values():
        assert_product_of_rounded(run(plan, op, device, operands), x, resource)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("at", range(len(STAGED_QUANTIZATIONS)))
@pytest.mark.parametrize("rows", [(1, 2), (3, 13)], ids=["bytes", "halves"])
def test_few_rows_multiply_the_exact_codes(device, rows, at, dtype):
    """The warps take unequal turns at a long sum, and the channels end inside a quad."""
    x, resource = layer(rows[at % 2], 192 * 47, 301, dtype, STAGED_QUANTIZATIONS[at])
    op, operands = op_of(x, resource, may_round=True)
    plans = quickest_of_each_kind(gpu_staged.plans(op, device))
    assert plans
    for plan in plans:
        assert_staged_product(run(plan, op, device, operands), x, resource)


@pytest.mark.parametrize("copies", [1, 3])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_few_rows_keep_extreme_inputs_and_a_nan_in_its_row(dtype, copies):
    product = jax.jit(mj.accelerate(lambda weight, x: x @ weight))
    for x, resource in extreme_rows(dtype, 1e-29):
        x = jnp.tile(x, (copies, 1))
        assert_staged_product(product(resource, x), x, resource)
    for value in (np.nan, np.inf):
        is_finite = np.isfinite(np.float32(product(resource, x.at[1, 5].set(value))))
        assert not is_finite[1].any() and np.delete(is_finite, 1, axis=0).all()


LONG_CACHE = attention_cases.AttentionCase(1, 9000, (14, 2), (128, 128), lengths=(8191, 3000))


@pytest.mark.parametrize(
    "case",
    [*attention_cases.DECODING, *(dataclasses.replace(LONG_CACHE, dtype=dtype) for dtype in DTYPES)],
    ids=str,
)
def test_decoding_attention_keeps_the_bound_on_tensor_cores(case):
    arrays, options = case.make()
    assert mj.explain(mj.attention, *arrays, **options).backend == "opencl"
    attention_cases.assert_close(mj.attention(*arrays, **options), attention_cases.oracle(*arrays, **options))


@pytest.mark.parametrize("sizes", [{}, {"keys": 2000, "position": 1234}], ids=["short", "split"])
@pytest.mark.parametrize("name", decoding_steps.STEPS)
def test_prologues_give_the_models_own_step(name, sizes):
    decoding_steps.check(name, **sizes)


@pytest.mark.parametrize(
    ("rows", "dtype"), [(1, "float32"), (2, "float16"), (7, "bfloat16"), (19, "bfloat16")]
)
def test_merged_products_apply_their_gate(rows, dtype):
    decoding_steps.check_gate(rows, dtype, hidden=64 * 173)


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
