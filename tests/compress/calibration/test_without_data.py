"""`Quant(4)` without data makes the most of the weights, the graph and made-up inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj

RNG = np.random.default_rng(0)
GAIN = np.where(np.arange(64) % 16, 1, 30).astype("f")  # A few channels are large, as in a language model.
TEXT = {"table": RNG.standard_normal((50, 64), "f"), "w": RNG.standard_normal((64, 64), "f")}
KERNEL = {"w": RNG.standard_normal((3, 3, 8, 16), "f")}
SMOOTH = RNG.standard_normal((2, 32, 32, 8), "f").cumsum(axis=1).cumsum(axis=2)


def text(params, ids, mask):
    return (params["table"][ids] * GAIN * mask[..., None]) @ params["w"]


def image(params, x):
    numbers = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, params["w"], (1, 1), "VALID", dimension_numbers=numbers)


def gain_over_minmax(apply, params, examples, inputs, compressed_with=None):
    def error(scheme):
        small = mj.decompress(mj.compress(compressed_with or apply, params, *examples, scheme=scheme))
        return np.square(apply(params | {"w": small["w"]}, *inputs) - apply(params, *inputs)).sum()

    return error(mj.Quant(4, method="minmax")) / error(mj.Quant(4))


@pytest.mark.parametrize("example", [np.zeros((1, 1), np.int32), jax.ShapeDtypeStruct((1, 1), np.int32)])
def test_made_up_tokens_show_the_large_channels(example):
    inputs = np.arange(50)[None], np.ones((1, 50), np.int32)
    assert gain_over_minmax(text, TEXT, (example, example), inputs) > 2


@pytest.mark.slow
def test_errors_cancel_on_smooth_images_even_if_the_model_cannot_run_on_noise():
    assert gain_over_minmax(image, KERNEL, [0 * SMOOTH], [SMOOTH]) > 3
    assert gain_over_minmax(image, KERNEL, [0 * SMOOTH], [SMOOTH], lambda p, x: image(p, jnp.log(x))) > 3


@pytest.mark.slow
def test_a_fixed_batch_size_is_kept_and_the_result_repeats():
    def fixed(params, ids, mask):
        return text(params, ids.reshape(3, 7), mask)

    examples = [np.zeros((3, 7), np.int32)] * 2
    assert gain_over_minmax(fixed, TEXT, examples, (np.arange(21).reshape(3, 7), examples[0] + 1)) > 2
    first, second = (mj.compress(fixed, TEXT, *examples, scheme=mj.Quant(4)) for _ in range(2))
    jax.tree.map(np.testing.assert_array_equal, first, second)


@pytest.mark.slow
def test_small_layers_get_8_bits_for_under_a_tenth_more_unless_a_function_chose():
    shapes = [(32, 32), (32, 64), (64, 256), (256, 32)]
    params = [RNG.standard_normal(shape, "f") for shape in shapes]

    def packed(scheme):
        return mj.compress(lambda p, x: x @ p[0] @ p[1] @ p[2] @ p[3], params, jnp.zeros(32), scheme=scheme)

    small, plain = packed(mj.Quant(4)), packed(mj.Quant(4, method="minmax"))
    assert [layer.bits for layer in small] == [8, 4, 4, 4]
    assert sum(layer.nbytes for layer in small) < 1.1 * sum(layer.nbytes for layer in plain)
    assert {layer.bits for layer in plain + packed(mj.Quant(4).for_layer)} == {4}


def test_the_default_takes_care_of_a_small_convolution_and_training_repeats_it():
    kernel = KERNEL["w"] * (np.random.default_rng(1).random(KERNEL["w"].shape) < 0.2)
    params, x = {"w": kernel, "large": np.ones((1200, 256), "f")}, np.abs(SMOOTH)

    def apply(params, x):
        return image(params, x)[..., None].repeat(75, -1).reshape(-1, 1200) @ params["large"]

    def error(**options):
        small = mj.decompress(mj.compress(apply, params, x, **options))
        return np.square(image(small, x) - image(params, x)).sum()

    assert error() < error(scheme=mj.Quant(8, method="minmax")) / 10
    faked = jax.jit(lambda params: mj.fake_compress(apply, params, x))(params)
    np.testing.assert_equal(
        jax.device_get(faked), jax.device_get(mj.decompress(mj.compress(apply, params, x)))
    )


@pytest.mark.slow
@pytest.mark.parametrize(("pooled", "method"), [(False, "gptq"), (True, "search")])
def test_a_matrix_gets_error_feedback_only_from_many_rows(monkeypatch, pooled, method):
    def apply(params, ids):
        x = params["table"][ids]
        return (x.mean(axis=1) if pooled else x) @ params["w"]

    methods, pack = {}, mj.Quant._pack
    monkeypatch.setattr(
        mj.Quant,
        "_pack",
        lambda own, layer: methods.update({layer.spec.shape: own.method}) or pack(own, layer),
    )
    mj.compress(apply, TEXT, np.zeros((1, 1), np.int32), scheme=mj.Quant(4))
    assert methods[64, 64] == method
