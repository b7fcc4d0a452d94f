"""What the ops and packers accept, and the errors for what they do not."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
import opencl_ffi
from mnnjax._ops.strassen.reference import worthwhile_depth
from support.cases import PACKERS

IMAGE, KERNEL = np.ones((1, 6, 6, 3), np.float32), np.ones((3, 3, 3, 4), np.float32)
ROWS, MATRIX = np.ones((2, 8), np.float32), np.arange(32, dtype=np.float32).reshape(8, 4)
dense, quant = mj.pack_dense(KERNEL), mj.pack_quant(MATRIX)
sparse, with_nan = mj.pack_sparse(MATRIX), MATRIX.copy()
with_nan[5, 2] = np.nan

REFUSALS = [
    (lambda: mj.conv(np.ones((1, 3, 9, 9), np.float32), dense), 'has 9 channels.*pass data_format="NCHW"'),
    (lambda: mj.conv(IMAGE, dense, data_format="NCHW"), 'pass data_format="NHWC"'),
    (lambda: mj.conv(IMAGE[0], dense), "batch axis"),
    (lambda: mj.conv(IMAGE, dense, data_format="NWC"), "data_format='NWC'"),
    (lambda: mj.conv(IMAGE.astype(np.int32), dense), "x is int32"),
    (lambda: mj.conv(IMAGE, dense, stride=0), "stride=0"),
    (lambda: mj.conv(IMAGE, dense, stride=1.5), "stride=1.5"),
    (lambda: mj.conv(IMAGE, dense, dilation=(1, 1, 1)), "3 entries"),
    (lambda: mj.conv(IMAGE, dense, padding="FULL"), "padding='FULL'"),
    (lambda: mj.conv(IMAGE, dense, padding=((1, 2, 3), 1)), "padding="),
    (lambda: mj.conv(IMAGE, dense, padding=-4), "removes more"),
    (lambda: mj.conv(IMAGE, dense, activation="mish"), "activation='mish'"),
    (lambda: mj.conv(IMAGE, dense, activation=(1, 0)), "low <= high"),
    (lambda: mj.conv(IMAGE, dense, backend="cuda"), "backend='cuda'"),
    (lambda: mj.conv(IMAGE, dense, algorithm="fft"), "'fft' is unknown"),
    (lambda: mj.conv(IMAGE, dense, algorithm="winograd"), "winograd=True"),
    (lambda: mj.conv(IMAGE, dense, algorithm="strassen", backend="reference"), "1x1"),
    (lambda: mj.conv(IMAGE, dense, compute_dtype=jnp.int8), "needs a QuantResource"),
    (lambda: mj.linear(ROWS, quant, compute_dtype=jnp.int4), "compute_dtype=int4"),
    (lambda: mj.linear(ROWS, quant, algorithm="gemv"), "one row"),
    (lambda: mj.linear(ROWS[:, :4], quant), 'takes 8 features.*layout="OI"'),
    (lambda: mj.linear(ROWS[:, :3], dense), "Use conv"),
    (lambda: mj.linear(ROWS, mj.stack([quant, quant])), "is a stack"),
    (lambda: mj.linear(ROWS, mj.stack([quant, quant]), layer=2), "layer=2 is outside"),
    (lambda: mj.linear(ROWS, quant, layer=0), "picks from a stack"),
    (lambda: mj.shared_gather(ROWS, quant), "must be integers"),
    (lambda: mj.shared_gather([0], quant, dtype=jnp.int8), "dtype=int8"),
    (lambda: mj.shared_gather([0], mj.pack_quant(KERNEL)), "not a table"),
    (lambda: mj.pack_dense(np.ones(4, np.float32)), "no default layout"),
    (lambda: mj.pack_dense(MATRIX, layout="OIHW"), "names 4 axes"),
    (lambda: mj.pack_dense(MATRIX, layout="XY"), "layout 'XY'"),
    (lambda: mj.pack_dense(MATRIX.astype(np.int8)), "weight is int8"),
    (lambda: mj.pack_dense(MATRIX[:0]), "empty"),
    (lambda: mj.pack_dense(MATRIX, groups=3), "groups=3 must divide"),
    (lambda: mj.pack_dense(MATRIX, np.ones(8)), r"needs \(4,\)"),
    (lambda: mj.pack_dense(MATRIX, [0, np.inf, 0, 0]), r"bias\[1\] is inf"),
    (lambda: mj.pack_sparse(with_nan), r"weight\[5, 2\] is nan"),
    (lambda: mj.pack_sparse(MATRIX, block_oc=3), "block_oc=3"),
    (lambda: jax.jit(mj.pack_quant)(MATRIX), "outside jit"),
    (lambda: mj.pack_strassen(KERNEL), "needs a 1x1 kernel"),
    (lambda: mj.pack_strassen(MATRIX, max_depth=6), "max_depth=6"),
    (lambda: mj.unpack(dense, layout="OI"), "does not fit"),
    (lambda: mj.stack([quant, mj.pack_quant(MATRIX, bits=8)]), "resource 1 is"),
    (lambda: mj.stack([]), "no resources"),
    (lambda: mj.unstack(quant), "not a stack"),
    (lambda: mj.split(quant, 3), "n=3 must divide"),
    (lambda: mj.conv(IMAGE, jax.tree.map(lambda leaf: leaf[:, :8], dense)), "`weight` has shape.*split"),
    (lambda: mj.conv(IMAGE, dataclasses.replace(dense, bias=jnp.ones(1))), "`bias` has shape"),
    (
        lambda: mj.linear(ROWS, dataclasses.replace(mj.stack([quant] * 2), bias=jnp.ones(16)), layer=1),
        r"needs \(2, 16\)",
    ),
    (
        lambda: mj.linear(ROWS, dataclasses.replace(sparse, values=sparse.values[:2])),
        "`data_offset_map` has shape",
    ),
    (lambda: mj.linear(ROWS, jax.tree.map(jnp.bfloat16, quant)), "`codes` is bfloat16"),
    (lambda: mj.unpack(jax.tree.map(jnp.bfloat16, sparse)), "`nnz_map` is bfloat16"),
    (lambda: jax.jit(mj.conv)(IMAGE, dense, stride=2), "static_argnames"),
    (lambda: mj.explain(jnp.sin, ROWS), "calls no mnnjax op"),
]


@pytest.mark.parametrize(("call", "message"), REFUSALS, ids=[message for _, message in REFUSALS])
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_wrong_kind_of_weight_is_a_type_error():
    with pytest.raises(TypeError, match="Pack the weight first"):
        mj.linear(ROWS, MATRIX)
    with pytest.raises(TypeError, match="expected a SparseResource"):
        mj.sparse_conv(IMAGE, dense)
    with pytest.raises(TypeError, match="expected a resource"):
        mj.linear(quant, ROWS)
    with pytest.raises(TypeError, match="pass unpack"):
        mj.pack_quant(dense)
    for x in (ROWS, jnp.asarray(ROWS)):
        with pytest.raises(TypeError, match="accelerate"):
            x @ quant


def test_each_variant_has_its_own_conv(backend):
    weight = np.ones((1, 1, 3, 4), np.float32)
    ops = {
        mj.dense_conv: mj.pack_dense,
        mj.strassen_conv: mj.pack_strassen,
        mj.sparse_conv: mj.pack_sparse,
        mj.quant_conv: mj.pack_quant,
    }
    for op, pack in ops.items():
        np.testing.assert_array_equal(op(IMAGE, pack(weight), backend=backend), np.full((1, 6, 6, 4), 3))
    signal = np.ones((1, 3, 5), np.float32)
    got = mj.conv(
        signal,
        mj.pack_dense(np.ones((4, 3, 2), np.float32), layout="OIW"),
        data_format="NCW",
        backend=backend,
    )
    np.testing.assert_array_equal(got, np.tile([6, 6, 6, 6, 3], (1, 4, 1)))


def test_strassen_borrows_a_dense_weight():
    lender = mj.pack_dense(MATRIX, np.ones(4))
    borrower = mj.pack_strassen(lender)
    assert borrower.weight is lender.weight
    assert borrower.bias is lender.bias


@pytest.mark.parametrize("backend", ["reference", "opencl"])
def test_strassen_recurses_by_cost_and_only_when_asked(backend):
    resource = mj.pack_dense(np.ones((2048, 2048), np.float32))

    def reason(rows, weights):
        return mj.explain(mj.linear, np.ones((rows, 2048), np.float32), weights, backend=backend).reason

    assert "depth 2" in reason(4096, mj.pack_strassen(resource))
    assert "depth 1" in reason(4096, mj.pack_strassen(resource, max_depth=1))
    assert "Strassen" not in reason(16, mj.pack_strassen(resource)) + reason(4096, resource)


@pytest.mark.parametrize(("size", "depth"), [(256, 0), (2048, 2), (3072, 1), (8192, 1), (14336, 0)])
def test_the_cost_rule_stops_where_the_sums_would_leave_the_cache(size, depth):
    assert worthwhile_depth(size, size, size, deepest=5) == depth


@pytest.mark.parametrize(
    ("vector_width", "rows", "algorithm"), [(8, 784, "strassen"), (16, 784, "direct"), (16, 4096, "strassen")]
)
def test_wide_vectors_need_more_rows_to_repay_the_summed_weights(vector_width, rows, algorithm):
    x, resource = np.ones((rows, 2048), np.float32), mj.pack_strassen(np.ones((2048, 2048), np.float32))
    cpu = dataclasses.replace(opencl_ffi.current_device(), is_gpu=False, vector_width=vector_width)
    with opencl_ffi.use_device(cpu):
        assert mj.explain(mj.linear, x, resource, backend="opencl").algorithm == algorithm


@pytest.mark.parametrize("depth", [1, 2])
def test_strassen_really_mixes_rows(every_backend, depth):
    outputs = 4 * 32  # so that AVX-512's tiles leave no quadrant empty
    x = np.ones((64, 64), np.float32)
    resource = mj.pack_strassen(np.ones((64, outputs), np.float32), min_depth=depth)
    x[0] = np.nan
    assert np.isnan(mj.linear(x, resource, backend=every_backend)).any(axis=1).sum() == 2**depth


def test_auto_explains_its_choice():
    large = mj.explain(
        mj.linear, np.ones((1, 4096), np.float32), mj.pack_quant(np.ones((4096, 1024), np.float32))
    )
    assert (large.backend, large.algorithm) == ("opencl", "gemv")
    assert str(opencl_ffi.current_device()) in large.reason
    tiny = mj.explain(jax.jit(mj.linear), ROWS, mj.pack_dense(MATRIX))
    assert tiny.backend == "reference"
    assert "sooner" in tiny.reason


@pytest.mark.parametrize("variant", ["dense", "sparse", "int4", "planes"])
@pytest.mark.parametrize("groups", [1, 6])
def test_split_stack_and_unstack_keep_the_weight(variant, groups):
    rng = np.random.default_rng(0)
    resource = PACKERS[variant](rng.standard_normal((2, 2, 5, 18), np.float32), np.arange(18), groups=groups)
    shards = mj.unstack(mj.split(resource, 3))
    np.testing.assert_array_equal(
        np.concatenate([mj.unpack(shard) for shard in shards], -1), mj.unpack(resource)
    )
    np.testing.assert_array_equal(
        np.concatenate([mj.canonical(shard)["bias"] for shard in shards]), np.arange(18)
    )
    assert shards[0].groups == max(1, groups // 3)


def test_a_resource_describes_itself_even_around_placeholders():
    resource = mj.pack_quant(jnp.ones((4, 3, 3, 3), jnp.bfloat16), layout="OIHW")
    assert (resource.shape, resource.dtype, resource.layout) == ((4, 3, 3, 3), jnp.bfloat16, "OIHW")
    assert resource.nbytes == sum(leaf.nbytes for leaf in jax.tree.leaves(resource))
    assert repr(jax.tree.map(lambda _: object(), resource)) == "QuantResource(4x3x3x3 OIHW)"


def test_assert_backends_close_catches_a_difference_and_a_missing_kernel():
    mj.testing.assert_backends_close(mj.linear, -ROWS, quant, activation="relu")
    with pytest.raises(AssertionError, match="differ in 8 of 8"):
        mj.testing.assert_backends_close(
            lambda backend: mj.linear(ROWS, quant, backend=backend) + 0.01 * (backend == "opencl")
        )
    with pytest.raises(AssertionError, match="No OpenCL kernel ran"):
        mj.testing.assert_backends_close(lambda backend: mj.linear(ROWS, quant, backend="reference"))
