"""Orbax and its like store leaves raw, so the order inside leaves is a file format too."""

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import mnnjax as mj
from mnnjax._weight_spec import WeightSpec
from support.file_checks import assert_same
from support.paths import DATA, MNN_CASES
from support.samples import (
    documented_words,
    every_kind,
    kinds_with_rounded_inputs,
    quant,
    quant_arrays,
    ramp,
    write_iq4_gguf,
)


def raw(resource):
    """The leaves under the keys that a checkpoint has. Another order needs other keys."""
    return {path[0].name: np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(resource)}


def assert_leaves(resource, **leaves):
    assert raw(resource).keys() == leaves.keys()
    for name, leaf in raw(resource).items():
        np.testing.assert_array_equal(leaf, leaves[name], name, strict=True)


def lanes(rows):
    """rows[o, n] at [o // 16, n, o % 16], written out so that it shares nothing with the library."""
    tiles = np.zeros((-(-len(rows) // 16), rows.shape[1], 16), rows.dtype)
    for o, n in np.ndindex(rows.shape):
        tiles[o // 16, n, o % 16] = rows[o, n]
    return tiles


def padded(vector):
    return lanes(vector[:, None]).ravel()


def test_only_a_resource_with_a_grid_has_a_leaf_for_it(tmp_path):
    tree = kinds_with_rounded_inputs()
    assert raw(tree["grid"]).keys() - raw(tree["rows"]).keys() == {"byte_grids_v1"}
    assert raw(tree["grid"])["byte_grids_v1"].tolist() == [0.125, 7, 0.5, 255]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "tree", tree)
        checkpointer.wait_until_finished()
        assert_same(checkpointer.restore(tmp_path / "tree", jax.tree.map(jax.numpy.zeros_like, tree)), tree)


def test_order_v1_of_dense_and_strassen():
    weight, bias = ramp(2, 3, 4, 18), ramp(18)
    assert_leaves(
        mj.pack_dense(weight, bias, groups=2), weight_v1=lanes(weight.reshape(24, 18).T), bias_v1=padded(bias)
    )
    assert_leaves(mj.pack_strassen(weight[0, 0]), weight_v1=lanes(weight[0, 0].T))


@pytest.mark.parametrize(
    ("bits", "width", "symmetric", "dtype"), [(3, 4, False, "float16"), (6, 8, True, "float32")]
)
def test_order_v1_of_quant(bits, width, symmetric, dtype):
    arrays = quant_arrays(18, 2, 5, bits, 2, symmetric, dtype)
    words = np.zeros((18, -(-10 * width // 32)), np.uint32)
    for (o, k), code in np.ndenumerate(arrays["codes"].reshape(18, 10)):
        words[o, k * width // 32] |= (int(code) + 2 ** (width - 1)) << (k * width % 32)
    assert_leaves(
        quant(WeightSpec((2, 5, 18), "WIO"), bits, 2, symmetric, dtype),
        codes_v1=lanes(words).view(np.uint8),
        scale_v1=lanes(arrays["scale"]),
        offset_v1=np.zeros((1, 1, 1), dtype) if symmetric else lanes(arrays["offset"]),
        coefficient_v1=padded(arrays["coefficient"]),
        bias_v1=padded(arrays["bias"]),
    )


@pytest.mark.parametrize("bits", range(2, 9))
def test_order_v1_of_codes_in_planes(bits):
    codes = quant_arrays(18, 2, 35, bits, 8, False, "float16")["codes"].reshape(18, 70)
    words = np.stack([documented_words(row, bits) for row in codes])
    leaves = raw(quant(WeightSpec((2, 35, 18), "WIO"), bits, 8, False, "float16", storage_bits=bits))
    np.testing.assert_array_equal(leaves["codes_v1"], lanes(words).view(np.uint8), strict=True)


def test_order_v1_of_sparse():
    weight = np.zeros((5, 2, 2), np.float32)
    weight[0, 1, 0], weight[2, 0, 1], weight[3, 1, 0], weight[4, 0, 0], weight[4, 1, 1] = 1, 2, 3, 4, 5
    assert_leaves(
        mj.pack_sparse(weight, layout="OIW", block_oc=4),
        values_v1=np.float32([[1, 0, 0, 3], [0, 0, 2, 0], [4, 0, 0, 0], [5, 0, 0, 0]]),
        nnz_map_v1=np.int32([2, 2]),
        data_offset_map_v1=np.int32([1, 2, 0, 3]),
    )


def test_orbax_round_trip(tmp_path):
    tree = {
        name: value for name, value in every_kind().items() if name not in ("arrays", "values", "tuple keys")
    }
    tree["planes"] = quant(WeightSpec((17, 70), "OI"), 3, 32, False, "float16", storage_bits=3)
    tree["empty"] = mj.pack_sparse(np.zeros((2, 2), np.float32))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", tree)
        checkpointer.wait_until_finished()
        assert_same(checkpointer.restore(tmp_path / "step", tree), tree)


def test_a_checkpoint_of_codes_in_nibbles_and_bytes_restores_into_a_target_that_asks_for_them():
    """The checkpoint was written when 3 and 6 bits were held in 4 and 8 by default."""

    def packed(weight):
        scheme = mj.Quant(3, storage_bits=4, method="minmax")
        small = mj.compress(lambda p, x: x @ p["three"], {"three": weight}, ramp(64), scheme=scheme)
        return small | {"six": mj.pack_quant(weight, bits=6, storage_bits=8)}

    checkpoint = DATA / "orbax_widened_codes"
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(checkpoint, packed(np.zeros((64, 16), np.float32)))
    assert_same(restored, packed(ramp(64, 16)))


def test_a_checkpoint_of_imported_weights_restores_into_a_target_that_asks_for_their_old_leaves(tmp_path):
    """The checkpoint was written when imports widened 5-bit codes, and IQ4's levels, to 8 bits."""
    layers = mj.import_weights(write_iq4_gguf(tmp_path / "iq4.gguf"))
    today = {
        "graph": mj.import_model(MNN_CASES / "q5_sym.mnn", storage_bits=None)[1],
        "gguf": mj.without_levels([layer.resource for layer in layers.values()]),
    }
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(DATA / "orbax_widened_imports", jax.tree.map(np.zeros_like, today))
    assert_same(restored, today)


def test_orbax_refuses_another_leaf_order(tmp_path):
    resource = mj.pack_dense(ramp(16, 16))
    with ocp.StandardCheckpointer() as checkpointer:
        for order in ("v1", "v2"):
            checkpointer.save(
                tmp_path / order, {"layer": {f"weight_{order}": resource.weight, f"bias_{order}": None}}
            )
        checkpointer.wait_until_finished()
        assert_same(checkpointer.restore(tmp_path / "v1", {"layer": resource}), {"layer": resource})
        with pytest.raises(ValueError, match="weight_v"):
            checkpointer.restore(tmp_path / "v2", {"layer": resource})
