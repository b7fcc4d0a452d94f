"""`Int8`, and the grids that calibration gives it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
from mnnjax._ops.target import current_target, use_target

slow = pytest.mark.slow


def conv(x, w):
    groups = x.shape[-1] // w.shape[2]
    return jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), groups)


def weights(**shapes):
    rng = np.random.default_rng(0)
    return {
        name: rng.standard_normal(shape, np.float32) / np.float32(np.sqrt(np.prod(shape[-4:-1])))
        for name, shape in shapes.items()
    }


def normal(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def int8(apply, params, batches, **options):
    return mj.compress(apply, params, calibration=list(batches), scheme=mj.Int8(**options))


def roundings(small):
    return {name: getattr(leaf, "input_rounding", "array") for name, leaf in small.items()}


def error(apply, params, small, x, backend="reference"):
    want, got = jax.jit(apply)(params, x), jax.jit(mj.accelerate(apply, backend=backend))(small, x)
    return float(np.linalg.norm(np.float32(got - want)) / np.linalg.norm(np.float32(want)))


def span(pair):
    step, zero = np.asarray(pair)
    return np.array([-zero * step, (255 - zero) * step])


def cnn(p, x):
    x = jax.nn.relu(conv(x, p["stem"]) + p["bias"])
    y = jax.nn.relu6(conv(jax.nn.relu(conv(x, p["expand"])), p["depthwise"]))
    x = jax.nn.relu(conv(y, p["project"]) * 4 + conv(x, p["shortcut"]))
    return x.mean((1, 2)) @ p["head"]


CNN = weights(
    stem=(3, 3, 3, 32),
    bias=(32,),
    expand=(1, 1, 32, 48),
    depthwise=(3, 3, 1, 48),
    project=(1, 1, 48, 32),
    shortcut=(1, 1, 32, 32),
    head=(32, 40),
)
IMAGES = normal(4, 4, 8, 8, 3)


def pair(p, x):
    return conv(jax.nn.relu(conv(x, p["a"])), p["b"])


PAIR, FEATURES = weights(a=(1, 1, 32, 32), b=(1, 1, 32, 32)), normal(4, 4, 6, 6, 32)


@functools.cache
def calibrated_cnn():
    return int8(cnn, CNN, IMAGES)


def test_a_cnn_has_floats_only_at_its_ends():
    small, x = calibrated_cnn(), normal(4, 8, 8, 3, seed=2)
    on_grid = dict.fromkeys(["stem", "expand", "depthwise", "shortcut"], "shared grid") | {
        "project": "shortcut"
    }
    assert roundings(small) == on_grid | {"head": "rows", "bias": "array"}
    assert str(mj.summary(cnn, small, x)).count("bytes to bytes") == 4
    assert error(cnn, CNN, small, x) < 0.02


def test_a_tensor_has_one_grid_and_a_result_grid_ends_before_the_residual():
    grids = {name: np.asarray(getattr(leaf, "byte_grids", None)) for name, leaf in calibrated_cnn().items()}
    np.testing.assert_array_equal(grids["expand"][:2], grids["shortcut"][:2])
    np.testing.assert_array_equal(grids["stem"][2:], grids["expand"][:2])
    result = conv(jax.nn.relu(conv(np.concatenate(IMAGES), CNN["stem"]) + CNN["bias"]), CNN["shortcut"])
    step = grids["shortcut"][2]
    np.testing.assert_allclose(span(grids["shortcut"][2:]), [result.min(), result.max()], atol=step)


@slow
def test_the_kernels_run_it_and_it_survives_saving(tmp_path):
    mj.save(tmp_path / "small.safetensors", calibrated_cnn())
    loaded = mj.load(tmp_path / "small.safetensors")
    assert roundings(loaded) == roundings(calibrated_cnn())
    assert error(cnn, CNN, loaded, normal(1, 11, 9, 3), backend="opencl") < 0.02
    for name, weight in mj.decompress(loaded).items():
        np.testing.assert_allclose(weight, CNN[name], atol=np.abs(CNN[name]).max() / 63)


@slow
def test_without_calibration_layers_round_rows_and_depthwise_ones_stay():
    params = CNN | weights(table=(64, 32))

    def apply(p, x, ids):
        return cnn(p, x), p["table"][ids]

    small = mj.compress(apply, params, np.zeros_like(IMAGES[0]), np.zeros(1, int), scheme=mj.Int8())
    arrays = dict.fromkeys(["stem", "bias", "depthwise"], "array")
    assert roundings(small) == dict.fromkeys(params, "rows") | arrays | {"table": None}
    head = small["head"]
    assert (head.symmetric, head.storage_bits, head.block_size) == (True, 8, 32)


@slow
def test_a_transformers_matrices_and_a_lone_convolution_round_rows():
    def apply(p, x):
        x = jax.nn.standardize(conv(x, p["patches"]).reshape(len(x), -1, 32))
        return x + jax.nn.gelu(x @ p["up"]) @ p["down"]

    params = weights(patches=(1, 1, 32, 32), up=(32, 64), down=(64, 32))
    assert set(roundings(int8(apply, params, FEATURES)).values()) == {"rows"}
    assert set(roundings(int8(apply, params, FEATURES, inputs="grid")).values()) == {"shared grid"}


@slow
def test_an_equinox_block_whose_biases_have_three_axes():
    import equinox as eqx

    def block(layers, x):
        first, second, shortcut = layers
        skipped = shortcut(x)
        return jax.nn.relu(second(jax.nn.relu(first(x))) + skipped)

    def apply(layers, x):
        return jax.vmap(functools.partial(block, layers))(x)

    layers = [eqx.nn.Conv2d(32, 32, 1, key=key) for key in jax.random.split(jax.random.key(0), 3)]
    layers[2] = eqx.tree_at(lambda layer: layer.bias, layers[2], layers[2].bias + 5)
    x = FEATURES.transpose(0, 1, 4, 2, 3)
    small = int8(apply, layers, x)
    assert [layer.weight.input_rounding for layer in small] == ["shared grid", "shared grid", "shortcut"]
    np.testing.assert_array_equal(small[0].weight.byte_grids[:2], small[2].weight.byte_grids[:2])
    np.testing.assert_array_equal(small[0].weight.byte_grids[2:], small[1].weight.byte_grids[:2])
    assert span(small[2].weight.byte_grids[2:])[1] > 5
    assert error(apply, layers, small, x[0]) < 0.01


@slow
def test_a_tiny_last_layer_stays_an_array():
    params = PAIR | weights(last=(1, 1, 32, 3))
    small = int8(lambda p, x: conv(pair(p, x), p["last"]), params, FEATURES)
    assert roundings(small) == {"a": "shared grid", "b": "shared grid", "last": "array"}


@slow
def test_each_layer_of_a_stack_has_its_own_grid():
    def apply(p, x):
        return jax.lax.scan(lambda x, layer: (4 * pair(layer, x), None), x, p)[0]

    params = jax.tree.map(lambda w: np.stack([w, w[..., ::-1], -w]), PAIR)
    small = int8(apply, params, FEATURES)
    steps = np.asarray(small["a"].byte_grids)[:, 0]
    assert (steps[1:] > 1.5 * steps[:-1]).all()
    assert error(apply, params, small, FEATURES[0]) < 0.06


@slow
def test_a_tail_that_nothing_needs_is_clipped():
    x = FEATURES.copy()
    x[:, :, 0, 0, 0] = 20
    small = int8(lambda p, x: pair(p, x)[:, 1:], PAIR, x)
    assert span(small["a"].byte_grids[:2])[1] < 7


@slow
@pytest.mark.parametrize("has_gradient", [True, False])
@pytest.mark.parametrize("fault", ["pixels of all sizes", "larger inputs held back"])
def test_a_grid_that_does_harm_is_given_up(fault, has_gradient):
    def apply(p, x):
        y = jax.nn.standardize(pair(p, x), epsilon=1e-20)
        return y if has_gradient else jax.lax.while_loop(lambda y: y.max() > 99, lambda y: y / 2, y)

    x = FEATURES.copy()
    if fault == "pixels of all sizes":
        x *= np.exp(3 * normal(*x.shape[:-1], 1))
    else:
        x[-1] *= 10
    small = int8(apply, PAIR, x)
    assert roundings(small) == {"a": "rows", "b": "rows"}
    assert error(apply, PAIR, small, x[-1]) < 0.04


@slow
def test_a_harmless_grid_needs_no_gradient():
    small = int8(lambda p, x: jax.pure_callback(np.copy, FEATURES[0], pair(p, x)), PAIR, FEATURES)
    assert set(roundings(small).values()) == {"shared grid"}


def with_a_loud_channel():
    """Nothing reads the channel, but any rounding of the input gives it all the steps."""
    params, x = PAIR | {"a": PAIR["a"].copy()}, FEATURES.copy()
    params["a"][:, :, 0], x[..., 0] = 0, 1000
    return params, x


@slow
def test_an_input_that_no_rounding_suits_stays_in_floats():
    params, x = with_a_loud_channel()
    small = int8(pair, params, x)
    assert roundings(small) == {"a": None, "b": "rows"}
    assert error(pair, params, small, x[0]) < 0.03


@slow
def test_a_named_rounding_that_wrecks_the_model_is_followed_with_a_warning():
    params, x = with_a_loud_channel()
    with pytest.warns(UserWarning, match="wrecks the model: on the example.*as calibration"):
        mj.compress(pair, params, x[0], scheme=mj.Int8())
    with pytest.warns(UserWarning, match="wrecks the model: on the last quarter"):
        assert int8(pair, params, x, inputs="rows")["a"].input_rounding == "rows"


@slow
def test_an_input_that_was_always_zero_gets_no_grid():
    small = int8(pair, PAIR, np.zeros_like(FEATURES))
    assert error(pair, PAIR, small, FEATURES[0]) < 0.03


@slow
def test_a_weight_that_a_loop_reuses_rounds_rows():
    def apply(p, x):
        return jax.lax.fori_loop(0, 3, lambda _, x: pair(p, x), x)

    assert set(roundings(int8(apply, PAIR, FEATURES)).values()) == {"rows"}


@slow
@pytest.mark.parametrize("kernel", [(1, 1), (3, 3)])
def test_rounding_the_weights_shifts_no_channel_and_keeps_zeros(kernel):
    params = weights(w=(*kernel, 128, 16))
    params["w"][..., ::3, :] = 0
    means = 3 * normal(128, seed=3)
    small = int8(lambda p, x: conv(x, p["w"]), params, normal(4, 4, 8, 8, 128) + means, weight_bits=7)
    plain = mj.pack_quant(params["w"], bits=7, block_size=None, symmetric=True)
    ours, nearest = (np.asarray(mj.unpack(resource)) - params["w"] for resource in (small["w"], plain))
    shifts = [np.linalg.norm(means @ change.sum((0, 1))) for change in (ours, nearest)]
    assert shifts[0] < shifts[1] / 5 and np.linalg.norm(ours) < 1.2 * np.linalg.norm(nearest)
    assert not ours[..., ::3, :].any()


@slow
def test_a_layer_that_needs_8_bits_keeps_them():
    params, x = PAIR | {"b": PAIR["b"].copy()}, FEATURES
    params["a"] = params["a"] * (np.arange(32) > 0)  # So b's large weights meet zeros, and only waste codes.
    params["b"][:, :, 0] = 5
    small = int8(pair, params, x, weight_bits="mixed")
    assert (small["a"].bits, small["b"].bits, small["b"].storage_bits) == (7, 8, 8)


@pytest.mark.parametrize(
    ("features", "weight_bits", "expected"),
    [({"x86", "avx2"}, None, [8, 7]), ({"arm"}, None, [8, 8]), ({"arm"}, 7, [7, 7]), ({"x86"}, 8, [8, 8])],
)
def test_the_machine_and_the_size_choose_the_bits_without_data(features, weight_bits, expected):
    params, here = weights(a=(8, 256), b=(256, 256)), current_target()
    device = dataclasses.replace(here.device, features=frozenset(features))
    with use_target(dataclasses.replace(here, device=device)):
        scheme = mj.Int8(weight_bits=weight_bits)
        small = mj.compress(lambda p, x: x @ p["a"] @ p["b"], params, np.zeros(8, "f"), scheme=scheme)
    assert [small["a"].bits, small["b"].bits] == expected


@slow
def test_the_grids_span_what_other_schemes_give():
    def apply(p, x):
        return pair(p, jax.nn.relu(conv(x, p["first"])))

    def scheme(layer):
        return mj.Sparse(0.25, method="magnitude") if layer.path == "first" else mj.Int8()

    params = PAIR | weights(first=(1, 1, 32, 32))
    small = mj.compress(apply, params, calibration=list(FEATURES), scheme=scheme)
    assert roundings(small) == {"first": None, "a": "shared grid", "b": "shared grid"}
    largest = conv(np.concatenate(FEATURES[:3]), mj.unpack(small["first"])).max()
    np.testing.assert_allclose(span(small["a"].byte_grids[:2]), [0, largest], rtol=1e-4)


@slow
def test_moments_fit_the_weights_and_fix_no_grid():
    x = FEATURES @ normal(32, 4) @ normal(4, 32)
    fitted, plain = (
        mj.compress(pair, PAIR, x[0], scheme=mj.Int8(weight_bits=7), moments=moments)
        for moments in (mj.calibrate(pair, PAIR, list(x)), None)
    )
    assert set(roundings(fitted).values()) == {"rows"}
    errors = [error(pair, PAIR, mj.decompress(small), x[0]) for small in (fitted, plain)]
    assert errors[0] < 0.7 * errors[1]


@slow
def test_bfloat16_channels_first_batches_of_two_shapes_and_several_outputs():
    def apply(p, x):
        y = jax.nn.relu(jax.lax.conv(x, p["a"].T, (1, 1), "SAME"))
        y = jax.lax.conv(y, p["b"].T, (1, 1), "SAME")
        return {"y": y, "best": y.argmax(1)}

    params = jax.tree.map(jnp.bfloat16, PAIR)
    batches = [jnp.bfloat16(normal(8, 32, size, 8, seed=size)) for size in (5, 7, 7, 5)]
    small = int8(apply, params, batches)
    assert set(roundings(small).values()) == {"shared grid"}
    assert error(lambda p, x: apply(p, x)["y"], params, small, batches[0]) < 0.04


@slow
@pytest.mark.parametrize(("number", "value"), [(1, np.nan), (3, np.inf)])
def test_a_batch_that_is_not_finite_is_named(number, value):
    x = FEATURES.copy()
    x[number, 0, 0, 0, 0] = value
    with pytest.raises(ValueError, match=f"batch {number} .* gives 'a' an input that is not finite"):
        int8(pair, PAIR, x)


def test_what_cannot_be_done_is_refused():
    with pytest.raises(ValueError, match="weight_bits=4 must be 7, 8"):
        mj.Int8(weight_bits=4)
    with pytest.raises(ValueError, match="inputs='static' must be"):
        mj.Int8(inputs="static")
    with pytest.raises(ValueError, match="Pass calibration="):
        mj.compress(pair, PAIR, FEATURES[0], scheme=mj.Int8(inputs="grid"))
    with pytest.raises(ValueError, match="also rounds each layer's inputs"):
        mj.fake_compress(pair, PAIR, FEATURES[0], scheme=mj.Int8())
