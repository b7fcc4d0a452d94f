"""Sparse weights with `bits=8`: their codes, their saved form, and their scheme."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import safe_open

import mnnjax as mj
from support.cases import Case, assert_within_bound, oracle


def pruned(*shape, sparsity=0.7, seed=0, **options):
    rng = np.random.default_rng(seed)
    weight = np.float32(rng.standard_normal(shape) * rng.lognormal(0, 2, shape[-1]))
    return np.array(mj.prune(weight, sparsity, **options))


def weight_of(resource):
    return np.asarray(mj.unpack(resource))


def test_kept_values_move_by_half_a_step_at_most_and_zeros_stay():
    weight = pruned(3, 3, 5, 22, groups=2)
    weight[..., 7] = 0
    resource = mj.pack_sparse(weight, groups=2, block_oc=4, bits=8)
    arrays, floats = mj.canonical(resource), mj.canonical(mj.pack_sparse(weight, groups=2, block_oc=4))
    assert isinstance(resource, mj.SparseResource) and resource.bits == 8 and "8 bits" in repr(resource)
    assert (arrays["values"].dtype, arrays["values"].shape) == (np.int8, floats["values"].shape)
    np.testing.assert_array_equal(arrays["scale"], np.abs(weight).max(axis=(0, 1, 2)) / np.float32(127))
    assert (np.abs(weight_of(resource) - weight) <= arrays["scale"] * 0.50001).all()
    assert not weight_of(resource)[weight == 0].any()


def test_a_float_weight_has_no_entry_for_scales():
    resource = mj.pack_sparse(pruned(8, 8))
    entries = jax.tree.leaves_with_path(resource, is_leaf=lambda leaf: leaf is None)
    assert [path[0].name for path, _ in entries] == [
        "values_v1",
        "nnz_map_v1",
        "data_offset_map_v1",
        "bias_v1",
    ]
    assert resource.bits is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 4}, "bits=4 must be 8"),
        ({"bits": 8.0}, "bits=8.0 must be 8"),
        ({"input_range": (0, 1)}, "Pass bits=8"),
        ({"bits": 8, "input_range": (1, 0)}, "low < high"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        mj.pack_sparse(pruned(8, 8), **options)
    if "input_range" not in options:
        with pytest.raises(ValueError, match=message):
            mj.Sparse(0.5, **options)


def test_shards_keep_the_codes_even_where_they_cut_a_band():
    resource = mj.pack_sparse(pruned(9, 18), np.arange(18), block_oc=4, bits=8, input_range=(-1, 2))
    shards = mj.split(resource, 3)
    np.testing.assert_array_equal(np.hstack(weight_of(shards)), weight_of(resource))
    last = mj.canonical(mj.unstack(shards)[2])
    np.testing.assert_array_equal(last["bias"], np.arange(12, 18))
    np.testing.assert_array_equal(last["byte_grids"], resource.byte_grids)


def test_only_codes_need_version_five_and_they_load_as_they_were(tmp_path):
    layers = [pruned(3, 3, 4, 10, sparsity=share) for share in (0.5, 0.8)]
    tree = {
        "stack": mj.stack([mj.pack_sparse(weight, block_oc=4, bits=8) for weight in layers]),
        "on a grid": mj.pack_sparse(layers[0], np.ones(10), bits=8, input_range=(0, 6)),
    }
    for saved, version in ((tree, 5), (tree["stack"], 5), (mj.pack_sparse(layers[0]), 1)):
        mj.save(path := tmp_path / "model.safetensors", saved)
        with safe_open(path, "numpy") as file:
            assert int(file.metadata()["mnnjax.version"]) == version
        jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), mj.load(path), saved)


def test_codes_that_became_floats_are_refused():
    resource = mj.pack_sparse(pruned(8, 8), bits=8)
    with pytest.raises(ValueError, match="must be int8"):
        mj.linear(np.ones(8, np.float32), dataclasses.replace(resource, values=resource.values * 1.0))


@pytest.mark.slow
def test_a_layer_of_a_stack_reads_its_own_scales_and_grid(every_backend):
    ranges, x = [(-1, 1), (-4, 9)], np.random.default_rng(0).standard_normal((21, 40), np.float32)
    layers = [
        mj.pack_sparse(pruned(40, 70, sparsity=share), block_oc=4, bits=8, input_range=bounds)
        for share, bounds in zip((0.5, 0.8), ranges, strict=True)
    ]
    linear = jax.jit(functools.partial(mj.linear, backend=every_backend))
    for at, layer in enumerate(layers):
        want = np.asarray(mj.linear(x, layer, backend="reference"), np.float64)
        assert_within_bound(linear(x, mj.stack(layers), layer=at), want, np.abs(want).max())


@pytest.mark.slow
@pytest.mark.parametrize("pack", [{}, {"input_range": (-4, 4)}])
def test_the_tuner_keeps_the_result(kernels_ran, pack):
    x, resource, _ = Case("sparse int8", (1, 9, 9, 24), (3, 3, 24, 40), pack).make()
    want = np.asarray(mj.conv(x, resource, backend="reference"), np.float64)
    mj.tune(mj.conv, x, resource)
    assert "tuned" in mj.explain(mj.conv, x, resource, backend="opencl").reason
    assert_within_bound(mj.conv(x, resource, backend="opencl"), want, np.abs(want).max())


@pytest.mark.slow
def test_rows_may_be_rounded_to_int8(every_backend):
    x, resource, bias = Case("sparse int8", (5, 70), (70, 21)).make()
    step = np.abs(x).max(axis=1, keepdims=True) / np.float32(127)
    got = mj.linear(x, resource, backend=every_backend, compute_dtype=jnp.int8)
    assert_within_bound(got, *oracle(np.rint(x / step) * step, resource, bias))


def cnn(params, x):
    def conv(x, name, groups=1):
        numbers = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, params[name], (1, 1), "SAME", None, None, numbers, groups)

    x = jax.nn.relu(conv(x, "tiny"))
    y = jax.nn.relu(conv(jax.nn.relu(conv(x, "expand")), "depthwise", 48))
    return jax.nn.relu(conv(y, "project") + x).mean((1, 2)) @ params["head"]


@pytest.mark.slow
def test_the_scheme_passes_bytes_only_with_calibration():
    rng = np.random.default_rng(0)
    shapes = {"tiny": (3, 3, 3, 32), "expand": (1, 1, 32, 48), "depthwise": (3, 3, 1, 48)}
    shapes |= {"project": (1, 1, 48, 32), "head": (32, 40)}
    params = {
        name: np.float32(rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape)) for name, shape in shapes.items()
    }
    params |= {name: np.array(mj.prune(params[name], 0.5)) for name in ("expand", "project", "head")}
    *batches, x = rng.standard_normal((5, 4, 8, 8, 3), np.float32)
    scheme, want = mj.Sparse(0.5, bits=8, method="magnitude"), cnn(params, x)

    weights_only = mj.compress(cnn, params, x, scheme=scheme)
    calibrated = mj.compress(cnn, params, calibration=batches, scheme=scheme)

    assert weights_only["expand"].bits == 8 and weights_only["expand"].input_rounding is None
    for name in ("tiny", "depthwise"):
        np.testing.assert_array_equal(weights_only[name], params[name])
    assert str(mj.summary(cnn, calibrated, x)).count("bytes to bytes") == 3
    for small in (weights_only, calibrated):
        got = jax.jit(mj.accelerate(cnn))(small, x)
        assert np.linalg.norm(got - want) < 0.03 * np.linalg.norm(want)
