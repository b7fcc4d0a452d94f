import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import mnnjax as mj
import opencl_ffi
from mnnjax.testing import assert_backends_close
from support.attention_cases import QUICK, THOROUGH, AttentionCase, assert_close, oracle

CASES = [*QUICK, *(pytest.param(case, marks=pytest.mark.slow) for case in THOROUGH)]
TILED, STREAMED = AttentionCase(18, 140, (2, 1)), AttentionCase(1, 300, (3, 1))
on_kernels = functools.partial(mj.attention, backend="opencl")


@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_float64(case, every_backend):
    arrays, options = case.make()
    got = jax.jit(functools.partial(mj.attention, **options, backend=every_backend))(*arrays)
    assert got.dtype == case.dtype
    assert_close(got, oracle(*arrays, **options))


@pytest.mark.slow
@pytest.mark.parametrize(
    "traits",
    [
        {"vector_width": 4, "compute_units": 1},
        {"vector_width": 16, "compute_units": 5},
        {"is_gpu": True, "shares_memory": False, "max_group_size": 32, "compute_units": 64},
        *({"is_gpu": True, "shares_memory": False, "compute_units": count} for count in (1, 4, 132)),
    ],
    ids=str,
)
def test_the_plans_of_other_devices(traits, kernels_ran):
    with opencl_ffi.use_device(dataclasses.replace(opencl_ffi.current_device(), **traits)):
        for case in QUICK[1:3] + QUICK[4:5]:
            arrays, options = case.make()
            assert_close(on_kernels(*arrays, **options), oracle(*arrays, **options))


def test_is_what_jax_computes_also_where_a_row_sees_nothing(kernels_ran):
    case = AttentionCase(18, 40, (4, 2), bias="nts", mask="bts", lengths=(0, 30), is_causal=True)
    arrays, options = case.make()
    with jax.default_matmul_precision("highest"):  # on a GPU, the default is TF32
        want = jax.jit(functools.partial(jax.nn.dot_product_attention, **options))(*arrays)
    assert_close(on_kernels(*arrays, **options), want)
    assert_close(on_kernels(*(each[1] for each in arrays[:3])), oracle(*arrays[:3])[1])  # without a batch


@pytest.mark.parametrize("case", [TILED, STREAMED], ids=str)
def test_extreme_scores(case, every_backend):
    (query, key, value, *_), _ = case.make()
    run = jax.jit(functools.partial(mj.attention, backend=every_backend))
    mask, bias = np.arange(case.keys) < 20, np.zeros((2, 1, 1, case.keys), np.float32)
    bias[0] = np.finfo(np.float32).min  # which is below what hides a key, so the hidden ones win
    bias[1, ..., :15], bias[1, ..., 15:] = -np.inf, 30 * np.arange(case.keys - 15)
    assert_close(run(query, key, value, bias, mask), oracle(query, key, value, bias, mask))
    bias[0] = -np.inf
    got = run(query, key, value, bias, mask | True)
    assert np.isnan(got[0]).all()
    assert np.isfinite(got[1]).all()


@pytest.mark.parametrize("case", [TILED, STREAMED], ids=str)
def test_a_nan_stays_in_its_batch_item(case, every_backend):
    arrays, run = case.make()[0][:3], jax.jit(functools.partial(mj.attention, backend=every_backend))
    for which in range(3):
        spoiled = [each.copy() for each in arrays]
        spoiled[which][0, -1, 0, 3] = np.nan
        want = oracle(*spoiled)
        assert np.isnan(want[0]).any()
        assert np.isfinite(want[1]).all()
        assert_close(run(*spoiled), want)


@pytest.mark.parametrize("case", [TILED, STREAMED], ids=str)
@pytest.mark.parametrize("every_backend", ["opencl", "gpu"], indirect=True)
def test_the_unfilled_part_of_a_cache_is_never_read(case, every_backend):
    (query, key, value, *_), _ = case.make()
    want = oracle(query, key[:, :37], value[:, :37])
    key[:, 37:] = value[:, 37:] = np.nan
    assert_close(on_kernels(query, key, value, mask=np.arange(case.keys) < 37), want)
    assert_close(on_kernels(query, key, value, key_value_seq_lengths=[37, 37]), want)


@pytest.mark.slow
@pytest.mark.parametrize("queries", [1, 12])
def test_a_long_flat_sum_keeps_the_bound(queries, every_backend):
    query, key = np.zeros((1, queries, 3, 16), np.float32), np.zeros((1, 65536, 1, 16), np.float32)
    got = mj.attention(query, key, key + np.float32(0.7), backend=every_backend)
    assert_close(got, np.full(query.shape, np.float32(0.7), np.float64))


def test_the_same_call_gives_the_same_bits(kernels_ran):
    arrays, _ = AttentionCase(1, 4000, (3, 1)).make()
    first = on_kernels(*arrays)
    assert all((on_kernels(*arrays) == first).all() for _ in range(20))


@pytest.mark.parametrize("mapped", [(0, 1, 2, 3, 4), (0,), (2,), (4,)], ids=str)
def test_vmap_is_one_launch(mapped):
    items = [AttentionCase(18, 20, bias="ts", mask="bs").make(seed)[0] for seed in range(3)]
    items = [[item[at] if at in mapped else items[0][at] for at in range(5)] for item in items]
    arrays = [np.stack([item[at] for item in items], 1) if at in mapped else items[0][at] for at in range(5)]
    before = opencl_ffi.stats().launches
    got = jax.jit(jax.vmap(on_kernels, [1 if at in mapped else None for at in range(5)]))(*arrays)
    assert_close(got, np.stack([oracle(*item) for item in items]))
    assert opencl_ffi.stats().launches == before + 1


def test_the_reference_promotes_no_rank():
    arrays, options = AttentionCase(5, 7, bias="ns", mask="bs", lengths=(3, 7), is_causal=True).make()
    with jax.numpy_rank_promotion("raise"):
        got = mj.attention(*arrays, **options, backend="reference")
    assert_close(got, oracle(*arrays, **options))


def test_gradient(kernels_ran):
    arrays = AttentionCase(18, 20).make()[0][:3]

    def gradients(attend):
        return jax.jit(jax.grad(lambda *each: jnp.sin(attend(*each)).sum(), (0, 1, 2)))(*arrays)

    with jax.default_matmul_precision("highest"):
        want = gradients(jax.nn.dot_product_attention)
    jax.tree.map(assert_close, gradients(on_kernels), want)


@pytest.mark.slow
def test_derivatives_under_scan_remat_and_vmap(kernels_ran):
    (query, key, value, bias, mask), _ = AttentionCase(18, 20, (4, 2), bias="ns", mask="bts").make()

    def derivatives(attend):
        def loss(query, key, value, bias, scale):
            step = jax.checkpoint(lambda x, _: (attend(x, key, value, bias, mask, scale=scale), None))
            return jnp.sin(jax.lax.scan(step, query, length=2)[0]).sum()

        arguments = (query, key, value, bias)
        gradients = jax.vmap(lambda scale: jax.grad(loss, range(5))(*arguments, scale))(jnp.array([0.2, 0.4]))
        return gradients, jax.jvp(loss, (*arguments, 0.3), (*arguments, 1.0))

    got, want = (
        jax.jit(functools.partial(derivatives, each))() for each in (on_kernels, jax.nn.dot_product_attention)
    )
    for ours, theirs in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max())


def test_sharded_by_batch_or_by_head(kernels_ran):
    arrays = AttentionCase(18, 20).make()[0][:3]
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))
    for spec in (P("x"), P(None, None, "x")):
        sharded = jax.device_put(arrays, NamedSharding(mesh, spec))
        with jax.set_mesh(mesh):
            for run in (on_kernels, jax.shard_map(on_kernels, in_specs=spec, out_specs=spec)):
                got = jax.jit(run)(*sharded)
                assert got.sharding.is_equivalent_to(sharded[0].sharding, 4)
                assert_close(np.asarray(got), oracle(*arrays))


def test_explain_and_assert_backends_close():
    tiled, streamed, tiny = (case.make()[0] for case in (TILED, STREAMED, AttentionCase(2, 2)))
    chosen = [mj.explain(mj.attention, *arrays) for arrays in (tiled, streamed, tiny)]
    assert [each.backend for each in chosen] == ["opencl", "opencl", "reference"]
    assert [each.algorithm for each in chosen[:2]] == ["tiled", "streamed"]
    assert_backends_close(mj.attention, *tiled, is_causal=True)


@pytest.mark.slow
def test_tuning(tuned_folder):
    arrays, options = QUICK[4].make()
    (tuned,) = mj.tune(on_kernels, *arrays, **options)
    assert tuned.winner.startswith(("streamed", "tiled"))
    assert_close(on_kernels(*arrays, **options), oracle(*arrays, **options))


def test_empty_axes():
    full, empty = np.ones((2, 3, 2, 8), np.float32), np.ones((2, 0, 2, 8), np.float32)
    assert on_kernels(empty, full, full).shape == empty.shape
    assert on_kernels(full[:0], full[:0], full[:0]).shape == (0, 3, 2, 8)
    np.testing.assert_array_equal(mj.attention(full, empty, empty), np.zeros_like(full))
    with pytest.raises(opencl_ffi.DeviceError, match="no keys"):
        on_kernels(full, empty, empty)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": np.ones((5, 8), np.float32)}, r"query \(5, 8\).* must be \[batch, length"),
        ({"query": np.ones((2, 5, 4, 8), np.int32)}, "query is int32"),
        ({"key": np.ones((2, 7, 2, 8), np.float16)}, "float32, float16 and float32"),
        ({"key": np.ones((2, 6, 2, 8), np.float32)}, r"key \(2, 6, 2, 8\) and value \(2, 7, 2, 8\)"),
        ({"query": np.ones((2, 5, 4, 9), np.float32)}, "but they must be"),
        ({"query": np.ones((2, 5, 3, 8), np.float32)}, "3 heads must be a multiple of the key's 2"),
        ({"mask": np.ones((5, 7))}, "mask is float32.* bias="),
        ({"bias": np.ones((5, 7), bool)}, "bias is bool.* mask="),
        ({"mask": np.ones((2, 7), bool)}, r"mask has the shape \(2, 7\).* \(2, 4, 5, 7\)"),
        ({"bias": np.ones((1, 1, 1, 1, 7))}, "bias has the shape"),
        ({"scale": np.ones(4)}, r"scale is float32\[4\]"),
        ({"is_causal": "yes"}, "is_causal='yes'"),
        ({"key_value_seq_lengths": np.int32([1])}, r"int32\[1\], but must be integers of the shape \[2\]"),
        ({"key_value_seq_lengths": [1.0, 2.0]}, "must be integers"),
        ({"backend": "cuda"}, "backend='cuda'"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    shapes = {"query": (2, 5, 4, 8), "key": (2, 7, 2, 8), "value": (2, 7, 2, 8)}
    with pytest.raises(ValueError, match=f"attention: .*{message}"):
        mj.attention(**{name: np.ones(shape, np.float32) for name, shape in shapes.items()} | changes)
