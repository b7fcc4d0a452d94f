"""Layers with fixed grids in a model: where values are rounded, and that bytes change none of them."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
import opencl_ffi
from mnnjax._ops.byte_grid import round_to_grid
from mnnjax._ops.target import Target, use_target

slow = pytest.mark.slow
SHAPES = {
    "stem": (3, 3, 3, 16),
    "first": (3, 3, 16, 16),
    "second": (1, 1, 16, 16),
    "shortcut": (1, 1, 16, 24),
    "down": (3, 3, 16, 24),
    "depthwise": (3, 3, 1, 24),
    "head": (24, 10),
}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def on_grid(weight, low, high, *, is_shared=True, **options):
    """With a shared grid, as calibration gives, the result's is from -4 to 4."""
    options |= {"bits": 8, "block_size": None, "symmetric": True}
    resource = mj.pack_quant(weight, input_range=(low, high), **options)
    grids = np.float32([*np.asarray(resource.byte_grids)[:2], 1 / 32, 128])
    return resource._with_rounding("shared grid", grids) if is_shared else resource


def conv(x, weight, stride=1, layout="NHWC"):
    groups = x.shape[layout.index("C")] // weight.shape[2]
    options = {"dimension_numbers": (layout, "HWIO", layout), "feature_group_count": groups}
    return jax.lax.conv_general_dilated(x, weight.astype(x.dtype), (stride, stride), "SAME", **options)


def network(layout="NHWC"):
    def along(values):
        return tuple(values.get(axis, 1) for axis in layout)

    def apply(params, x):
        x = jnp.transpose(x, ["NHWC".index(axis) for axis in layout])
        scale, bias = (params[name].astype(x.dtype).reshape(along({"C": 16})) for name in ("scale", "bias"))
        x = jax.nn.relu(conv(x, params["stem"], layout=layout) * scale + bias)
        window, strides = along({"H": 3, "W": 3}), along({"H": 2, "W": 2})
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, strides, "SAME")
        inner = jax.nn.hard_swish(conv(x, params["first"], layout=layout))
        x = jax.nn.relu(conv(inner, params["second"], layout=layout) + x)
        x = conv(x, params["shortcut"], 2, layout) + conv(x, params["down"], 2, layout)
        x = jax.nn.relu6(conv(x, params["depthwise"], layout=layout))
        return x.mean([layout.index(axis) for axis in "HW"]) @ params["head"].astype(x.dtype)

    return apply


@pytest.fixture(scope="module")
def small():
    lows = {"stem": -4, "second": -0.4, "depthwise": -8}
    resources = {
        name: on_grid(
            normal(*shape) / np.sqrt(np.prod(shape[:-1]), dtype="f"),
            lows.get(name, 0),
            8,
            groups=24 if name == "depthwise" else 1,
        )
        for name, shape in SHAPES.items()
    }
    resources["shortcut"] = resources["shortcut"]._with_rounding("shortcut", resources["shortcut"].byte_grids)
    return resources | {"scale": 1 + normal(16) / 8, "bias": normal(16, seed=1) / 8}


@pytest.fixture(scope="module")
def x():
    return normal(3, 14, 14, 3)


def run(apply, small, *args, **options):
    return np.float32(jax.jit(mj.accelerate(apply, **options))(small, *args))


@pytest.fixture(scope="module")
def want(small, x):
    return run(network(), small, x, backend="reference")


def assert_rounded_alike(got, want):
    """A float's last digit may tip a rare value over a tie, whereas a missing rounding moves them all."""
    assert np.median(np.abs(got - want)) < 1e-6 * np.abs(want).max()
    np.testing.assert_allclose(got, want, atol=0.02 * np.abs(want).max())


def test_inputs_residuals_and_shortcuts_are_rounded(small, x, want):
    def rounded(x, name, at=0):
        step, zero = small[name].byte_grids[at : at + 2]
        return jnp.clip(jnp.round(x / step), -zero, 255 - zero) * step

    @jax.jit
    def by_hand(params, x):
        x = jax.nn.relu(conv(rounded(x, "stem"), params["stem"]) * params["scale"] + params["bias"])
        x = rounded(
            jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME"), "first"
        )
        inner = rounded(jax.nn.hard_swish(conv(x, params["first"])), "second")
        x = rounded(jax.nn.relu(conv(inner, params["second"]) + x), "down")
        x = rounded(conv(x, params["shortcut"], 2), "shortcut", at=2) + conv(x, params["down"], 2)
        x = jax.nn.relu6(conv(rounded(x, "depthwise"), params["depthwise"]))
        return rounded(x.mean((1, 2)), "head") @ params["head"]

    assert_rounded_alike(want, by_hand(mj.decompress(small), x))


@pytest.mark.parametrize("layout", ["NHWC", pytest.param("NCHW", marks=slow)])
def test_floats_are_only_at_the_ends(kernels_ran, small, x, want, layout):
    summary = mj.summary(network(layout), small, x)
    ends = {name for name in SHAPES if not summary[name].reason.endswith("bytes to bytes")}
    assert ends == {"depthwise", "head"} and all(summary[name].reason.endswith("from bytes") for name in ends)
    assert summary.others == ("max pooling of bytes",)
    assert_rounded_alike(run(network(layout), small, x), want)


@slow
def test_a_batch_that_is_not_the_first_axis_goes_through_floats(kernels_ran, small, x, want):
    assert "bytes to bytes" not in str(mj.summary(network("HWNC"), small, x))
    assert_rounded_alike(run(network("HWNC"), small, x), want)


@pytest.mark.gpu_cases
@pytest.mark.parametrize("backend", ["auto", "opencl"])
def test_a_gpu_rounds_at_the_same_places(kernels_ran, small, x, want, backend):
    gpu = dataclasses.replace(opencl_ffi.current_device(), is_gpu=True, shares_memory=False)
    with opencl_ffi.use_device(gpu):
        assert len(mj.summary(network(), small, x, backend=backend).regions) == 1
        assert_rounded_alike(run(network(), small, x, backend=backend), want)


@pytest.mark.parametrize("rounding", ["grid", "rows"])
def test_a_weight_that_cuda_unpacks_still_meets_rounded_inputs(rounding):
    weight, x = on_grid(normal(512, 512), -1, 1, is_shared=False), normal(4096, 512)
    weight = weight if rounding == "grid" else weight._with_rounding("rows")
    cuda = dataclasses.replace(
        opencl_ffi.current_device(), is_gpu=True, shares_memory=False, runs_in_xla=True
    )
    with use_target(Target("gpu", cuda)):
        assert mj.summary(lambda weight, x: x @ weight, weight, x)[""].is_unpacked
    with use_target(Target("gpu")):
        got = run(lambda weight, x: x @ weight, weight, x)
    assert_rounded_alike(got, mj.linear(x, weight, backend="reference"))


@pytest.mark.parametrize("backend", ["auto", pytest.param("reference", marks=slow)])
def test_a_nan_shows_in_its_own_item_and_an_infinity_saturates(small, x, want, backend):
    model, x = jax.jit(mj.accelerate(network(), backend=backend)), jnp.asarray(x)
    got = np.asarray(model(small, x.at[1, 13, 0, 2].set(jnp.nan)))
    assert np.isnan(got[1]).all()
    np.testing.assert_array_equal(got[::2], model(small, x)[::2])
    beyond, at_end = (
        model(small, x.at[0, 5, 5].set(jnp.array([-1, 1, 1]) * size)) for size in (jnp.inf, 8.0)
    )
    np.testing.assert_array_equal(beyond, at_end)
    assert np.isnan(
        model(small | {"bias": small["bias"] * np.where(np.arange(16) == 3, np.nan, 1).astype("f")}, x)
    ).all()


def test_a_nan_in_a_float_residual_or_in_one_row_shows_there():
    def apply(weights, x, residual):
        return jax.nn.relu(x @ weights[0] + residual) @ weights[1]

    weights = [on_grid(normal(32, 32) / 6, -4, 4), on_grid(normal(32, 8), 0, 8)]
    x, residual = normal(2, 9, 32), normal(2, 9, 32, seed=1)
    x[0, 3, 5] = residual[1, 7, 0] = np.nan
    assert "bytes to bytes" in str(mj.summary(apply, weights, x, residual))
    assert np.argwhere(np.isnan(run(apply, weights, x, residual)).any(axis=-1)).tolist() == [[0, 3], [1, 7]]


@slow
def test_gradients_mapping_and_export_work_as_on_floats(small, x, want):
    def gradient(backend):
        model = mj.accelerate(network(), backend=backend)
        return jax.jit(jax.grad(lambda x, bias: model(small | {"bias": bias}, x).sum(), (0, 1)))(
            x, small["bias"]
        )

    for got, expected in zip(gradient("auto"), gradient("reference"), strict=True):
        assert_rounded_alike(got, expected)
    model = jax.jit(mj.accelerate(network()))
    assert_rounded_alike(jax.vmap(model, (None, 0))(small, x[:, None])[:, 0], want)
    twice = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), small)
    assert_rounded_alike(jax.vmap(model, (0, None))(twice, x)[1], want)
    assert_rounded_alike(jax.export.export(model)(small, x).call(small, x), want)
    any_batch = jax.export.symbolic_args_specs(x, "b, 14, 14, 3")
    assert_rounded_alike(jax.export.export(model)(small, any_batch).call(small, x), want)
    assert_rounded_alike(jax.jit(lambda x: mj.accelerate(lambda small: network()(small, x))(small))(x), want)
    assert_rounded_alike(mj.accelerate(network())(small, x), want)


@slow
def test_16_bit_models_hold_bytes_too(kernels_ran, small, x, want):
    x = jnp.asarray(x, jnp.bfloat16)
    assert str(mj.summary(network(), small, x)).count("bytes to bytes") == 5
    np.testing.assert_allclose(run(network(), small, x), want, atol=0.05 * np.abs(want).max())


def test_grids_given_by_hand_round_only_their_own_layers_inputs(backend):
    def apply(weights, x):
        x = jax.nn.relu(x @ weights["first"])
        return x @ weights["narrow"] + x @ weights["wide"] + x

    ranges = {"first": (-3, 3), "narrow": (0, 0.5), "wide": (-1, 9)}
    weights = {name: on_grid(normal(32, 32) / 6, *ends, is_shared=False) for name, ends in ranges.items()}
    x = normal(20, 32)
    inner = mj.linear(x, weights["first"], activation="relu", backend="reference")
    want = inner + sum(mj.linear(inner, weights[name], backend="reference") for name in ("narrow", "wide"))
    assert_rounded_alike(run(apply, weights, x, backend=backend), want)


@slow
def test_each_layer_of_a_scan_has_its_own_grids(kernels_ran):
    def apply(stacks, x):
        return jax.lax.scan(lambda x, pair: (jax.nn.relu(x @ pair[0]) @ pair[1], None), x, stacks)[0]

    layers = [[on_grid(normal(32, 32, seed=at) / 5, low, 1 + at) for low in (-2, 0)] for at in range(3)]
    stacks, x = tuple(map(mj.stack, zip(*layers, strict=True))), normal(20, 32)
    want = x
    for first, second in layers:
        want = mj.linear(
            mj.linear(want, first, activation="relu", backend="reference"), second, backend="reference"
        )
    assert "bytes to bytes" in str(mj.summary(apply, stacks, x))
    assert_rounded_alike(run(apply, stacks, x), want)


@slow
@pytest.mark.parametrize("is_batch_of_one", [False, True])
def test_a_shortcut_is_rounded_only_where_its_grid_was_measured(is_batch_of_one):
    """Calibration sees the shift as data, or the result's second reader, so the grid ends before it."""

    def apply(weights, x, shift, returns_raw=False):
        x = jax.nn.relu(conv(x, weights[0]))
        raw = conv(x, weights[1])
        y = conv(jax.nn.relu((raw + shift) + conv(x, weights[2])), weights[3])
        return (y, raw) if returns_raw else y

    weights, count = [normal(3, 3, 16, 16, seed=at) / 12 for at in range(4)], 1 if is_batch_of_one else 4
    shift = np.full((4 if is_batch_of_one else 1, 1, 1, 16), 20, np.float32)
    batches = [(normal(4, 6, 6, 16, seed=at), shift) for at in range(4)]
    measured = functools.partial(apply, returns_raw=not is_batch_of_one)
    small = mj.compress(measured, weights, scheme=mj.Int8(inputs="grid"), calibration=batches)
    x = normal(count, 6, 6, 16)
    want = apply(weights, x, shift[:1])
    assert (
        np.abs(run(apply, small, x, shift[:1], backend="reference") - want).max() < 0.05 * np.abs(want).max()
    )


@slow
@pytest.mark.parametrize(
    ("reduce", "window", "label"),
    [(jax.lax.add, 3, "average pooling of bytes"), (jax.lax.max, 6, "max pooling of bytes")],
)
def test_averages_and_wide_maxima_are_pooled_from_bytes(kernels_ran, reduce, window, label):
    def apply(weights, x):
        x, start = conv(x, weights[0]), 0.0 if reduce is jax.lax.add else -jnp.inf
        pooled = jax.lax.reduce_window(
            round_to_grid(x, jnp.float32([1 / 32, 100])),
            start,
            reduce,
            (1, window, window, 1),
            (1, 2, 2, 1),
            "SAME",
        )
        return conv(pooled * 0.3, weights[1])

    weights, x = [on_grid(normal(1, 1, 16, 16, seed=at) / 4, -4, 4) for at in range(2)], normal(3, 9, 9, 16)
    x[2, 4, 4, 0] = np.nan
    got, want = run(apply, weights, x), run(apply, weights, x, backend="reference")
    assert mj.summary(apply, weights, x).others == (label,) and np.isnan(got[2]).all()
    assert_rounded_alike(got[:2], want[:2])


def test_a_residual_shares_the_grid_through_the_reshapes_of_vmap(small, x):
    def one(params, image):
        image = jax.nn.relu(conv(image[None], params["stem"])[0])
        return jax.nn.relu(conv(image[None], params["first"])[0] + image)

    assert mj.summary(jax.vmap(one, (None, 0)), small, x)["stem"].reason.endswith("bytes to bytes")


@slow
def test_leaves_that_training_has_decayed_or_ruined_act_alike(kernels_ran, small, x):
    decayed = jax.tree.map(
        lambda leaf: leaf * np.float32(0.9999) if leaf.dtype == np.float32 else leaf, small
    )
    assert_rounded_alike(run(network(), decayed, x), run(network(), decayed, x, backend="reference"))
    diverged = small | {"first": dataclasses.replace(small["first"], scale=small["first"].scale * np.nan)}
    assert np.isnan(run(network(), diverged, x)).all()
