"""What each framework's names and shapes are taken to mean."""

import argparse

import numpy as np
import pytest
from safetensors.numpy import save_file

import mnnjax as mj
from mnnjax._cli.layers import sample_layers, with_weights
from mnnjax._cli.main import main
from support.file_checks import assert_close, assert_reasons, normal, quietly


@pytest.fixture
def read(tmp_path):
    def read(tensors, framework=None):
        arrays = {name: normal(*each) if isinstance(each, tuple) else each for name, each in tensors.items()}
        save_file(arrays, tmp_path / "a.safetensors", framework and {"format": framework})
        return quietly(tmp_path)

    return read


@pytest.mark.parametrize(
    ("name", "shape", "bias", "layout", "framework"),
    [
        ("attn.in_proj_weight", (12, 4), {"attn.in_proj_bias": (12,)}, "OI", None),
        ("lstm.weight_hh_l0_reverse", (16, 4), {"lstm.bias_hh_l0_reverse": (16,)}, "OI", None),
        ("head.weight", (1, 4), {"head.bias": (1,)}, "OI", None),
        ("equinox.weight", (5, 4, 3, 3), {"equinox.bias": (5, 1, 1)}, "OIHW", None),
        ("pos_conv.weight", (6, 48, 128), {}, "OIW", None),
        ("experts.3.up.weight", (5, 4), {}, "OI", None),
        ("upsamplers.0.conv.weight", (4, 4, 3, 3), {}, "OIHW", None),
        ("hf_conv1d.weight", (4, 6), {"hf_conv1d.bias": (6,)}, "IO", None),
        ("paddle.weight", (4, 4), {}, "IO", "pd"),
        ("mlx.weight", (5, 3, 3, 4), {"mlx.bias": (5,)}, "OHWI", "mlx"),
        ("mlx.weight", (5, 3, 4), {}, "OWI", "mlx"),
        ("Conv_0.kernel", (3, 4, 5), {"Conv_0.bias": (5,)}, "WIO", None),
        ("attn/query/kernel", (8, 2, 4), {"attn/query/bias": (2, 4)}, "IOO", None),
        ("nnx/kernel/value", (4, 4), {"nnx/bias/value": (4,)}, "IO", None),
        ("dense/kernel:0", (4, 5), {"dense/bias:0": (5,)}, "IO", None),
        ("haiku/~/linear/w", (4, 4), {"haiku/~/linear/b": (4,)}, "IO", None),
        ("Embed_0/embedding", (9, 4), {}, "OI", None),
    ],
)
def test_conventions(read, name, shape, bias, layout, framework):
    layers = read({name: shape, **bias}, framework)
    assert (list(layers), layers.skipped, layers.arrays) == ([name], {}, {})
    resource = layers[name].resource
    assert resource.layout == layout
    np.testing.assert_array_equal(mj.unpack(resource), normal(*shape))
    want = normal(resource.spec.out_channels) if bias else None
    np.testing.assert_equal(mj.canonical(resource).get("bias"), want)


@pytest.mark.parametrize(
    ("name", "shape", "bias", "reason"),
    [
        ("mlp.experts.gate_up_proj", (2, 6, 4), {}, "expert"),
        ("block_sparse_moe.input_linear.weight", (2, 6, 4), {}, "expert"),
        ("stacked.weight", (2, 64, 64), {}, "kernel would be (64,)"),
        ("stacked.weight", (2, 6, 4), {"stacked.bias": (2, 6)}, "does not fit"),
        ("scanned/kernel", (2, 4, 6), {"scanned/bias": (2, 6)}, "does not fit"),
        ("scanned/kernel", (2, 4, 6), {}, "stack"),
        ("attn/out/kernel", (2, 4, 8), {"attn/out/bias": (8,)}, "heads"),
        ("up.weight", (8, 4, 2, 2), {"up.bias": (4,)}, "transposed"),
        ("main.0.weight", (8, 4, 4, 4), {}, "transposed"),
        ("main.0.weight", (8, 4, 3, 3), {"main.1.running_mean": (4,)}, "transposed"),
        ("main.0.weight", (4, 4, 3, 3), {"main.1.running_mean": (4,)}, "transposed"),
        ("layer.weight", (8, 4, 3), {}, "transposed"),
        ("layer.weight", (4, 4, 2, 2), {"layer.bias": (4,)}, "transposed"),
        ("decoder.2.weight", (4, 4, 3, 3), {"decoder.2.bias": (4,)}, "transposed"),
        ("up/kernel", (3, 3, 8, 4), {"up/bias": (4,)}, "transposed"),
        ("deconv1.weight", (4, 4, 2, 2), {}, "transposed"),
        ("ups.0.weight", (8, 4, 16), {}, "transposed"),
        ("ConvTranspose_0/kernel", (2, 2, 4, 4), {}, "transposed"),
        ("conv2d_transpose/kernel:0", (2, 2, 4, 4), {}, "transposed"),
        ("channels_last.weight", (8, 3, 3, 16), {}, "kernel would be (3, 16)"),
        ("channels_last.weight", (3, 3, 16, 32), {}, "kernel would be (16, 32)"),
        ("text_projection", (8, 4), {}, "'text_projection'"),
    ],
)
def test_doubt_is_reported_and_leaves_the_array(read, name, shape, bias, reason):
    layers = read({name: shape, **bias})
    assert not layers
    assert_reasons(layers.skipped, {name: reason})
    np.testing.assert_array_equal(layers.arrays[name], normal(*shape))


def test_a_name_a_bias_or_the_next_norm_shows_an_ordinary_convolution(read):
    weights = {"block.conv2.weight": (4, 4, 3, 3), "features.0.weight": (8, 3, 3, 3)}
    weights |= {"head.weight": (4, 8, 1, 1)}
    layers = read(weights | {"features.1.weight": (8,)})
    assert (list(layers), layers.skipped) == (list(weights), {})


@pytest.mark.parametrize(
    ("others", "is_ordinary"),
    [
        ({}, True),
        ({"net.4.weight": (4, 3, 3, 3), "net.4.bias": (3,)}, False),
        ({"deconv.weight": (4, 4, 3, 3)}, False),
    ],
)
def test_a_square_kernel_is_ordinary_unless_the_file_has_a_transposed_one(read, others, is_ordinary):
    first = {"net.0.weight": (4, 3, 3, 3), "net.0.bias": (4,)}
    layers = read(first | {"body.0.body.2.weight": (4, 4, 3, 3), "body.0.body.2.bias": (4,)} | others)
    assert "net.0.weight" in layers
    assert "body.0.body.2.weight" in (layers if is_ordinary else layers.skipped)


def test_the_warning_says_how_to_pack_a_kernel_in_doubt(tmp_path):
    save_file({"up.weight": normal(4, 4, 2, 2)}, path := tmp_path / "a.safetensors")
    with pytest.warns(UserWarning, match=r'pack_dense\(layers.arrays\[name\], bias, layout="OIHW"\)'):
        layers = mj.import_weights(path)
    resource = mj.pack_dense(layers.arrays["up.weight"], None, layout="OIHW")
    np.testing.assert_array_equal(mj.unpack(resource), normal(4, 4, 2, 2))


def test_data_of_any_rank_is_no_layer(read):
    shapes = {"ln.weight": (3, 4), "ln.bias": (3, 4), "q_norm.weight": (2, 4), "pos_embed": (1, 5, 4)}
    shapes |= {"mixer.A_log": (8, 4), "attn.relative_position_bias_table": (9, 2), "layer_scale": (4, 1, 1)}
    layers = read(shapes)
    assert (layers, layers.skipped, layers.arrays.keys()) == ({}, {}, shapes.keys())


def test_a_square_matrix_follows_its_neighbours(read):
    shapes = {"gpt.attn.c_attn.weight": (4, 12), "gpt.attn.c_proj.weight": (4, 4), "gpt.score.weight": (4, 4)}
    shapes |= {"code.attn.c_attn.weight": (6, 4), "code.attn.c_proj.weight": (4, 4)}
    layers = read(shapes)
    assert [layers[name].resource.layout for name in shapes] == ["IO", "IO", "OI", "OI", "OI"]
    layers = read({"a.weight": (4, 6), "a.bias": (6,), "b.weight": (4, 4), "embed.weight": (9, 4)})
    assert (list(layers), list(layers.skipped)) == (["a.weight", "embed.weight"], ["b.weight"])


@pytest.mark.parametrize("outputs_first", [True, False])
def test_the_shapes_of_gated_experts_show_their_layout(read, outputs_first):
    matrices = {"experts.gate_up_proj": normal(3, 8, 4), "experts.down_proj": normal(3, 4, 4)}
    stored = {name: each if outputs_first else each.swapaxes(1, 2).copy() for name, each in matrices.items()}
    layers = read(stored | {"experts.down_proj_bias": (3, 4)})
    for name, each in matrices.items():
        np.testing.assert_array_equal(mj.unpack(mj.split(layers[name].resource, 3), layout="OI"), each)
    np.testing.assert_array_equal(mj.canonical(layers["experts.down_proj"].resource)["bias"], normal(12))


def test_keras_separable_convolution(read):
    layers = read({"s/depthwise_kernel": (3, 3, 4, 2), "s/pointwise_kernel": (1, 1, 8, 5), "s/bias": (5,)})
    depthwise, pointwise = (layer.resource for layer in layers.values())
    x = normal(1, 3, 3, 4, seed=1)
    want = np.einsum("nhwc,hwcm->ncm", x, normal(3, 3, 4, 2)).reshape(1, 1, 1, 8)
    assert_close(mj.conv(x, depthwise, padding="VALID", backend="reference"), want)
    np.testing.assert_array_equal(mj.canonical(pointwise)["bias"], normal(5))


@pytest.mark.parametrize("gain_shape", [(5, 1, 1), (1, 1, 3), ()])
@pytest.mark.parametrize(
    "names",
    [("weight_g", "weight_v"), ("parametrizations.weight.original0", "parametrizations.weight.original1")],
)
def test_weight_norm(read, names, gain_shape):
    direction, gain = normal(5, 4, 3), normal(*gain_shape, seed=1)
    layers = read({f"c.{names[0]}": gain, f"c.{names[1]}": direction, "c.bias": (5,)})
    kept = {(5, 1, 1): "o", (1, 1, 3): "w", (): ""}[gain_shape]
    length = np.sqrt(np.einsum(f"oiw,oiw->{kept}", direction, direction)).reshape(gain_shape)
    assert (list(layers), layers.skipped, layers.arrays) == (["c.weight"], {}, {})
    assert_close(mj.unpack(layers["c.weight"].resource), gain * direction / length, 3e-7)
    np.testing.assert_array_equal(mj.canonical(layers["c.weight"].resource)["bias"], normal(5))


def test_spectral_norm_pruning_and_unknown_parametrizations(read):
    weight, mask = normal(5, 4), normal(5, 4, seed=1) > 0
    left, values, right = np.linalg.svd(weight)
    left, right = left[:, 0].copy(), right[0]
    new = {"original": weight, "0._u": left, "0._v": right}
    layers = read(
        {"old.weight_orig": weight, "old.weight_u": left, "old.weight_v": right}
        | {f"new.parametrizations.weight.{name}": each for name, each in new.items()}
        | {"cut.weight_orig": weight, "cut.weight_mask": mask}
        | {"cut.bias_orig": normal(5), "cut.bias_mask": np.float32([1, 0, 1, 0, 1])}
        | {"other.parametrizations.weight.original": weight}
    )
    for name in ("old.weight", "new.weight"):
        assert_close(mj.unpack(layers[name].resource), weight / values[0], 1e-6)
    want = {"weight": (weight * mask)[:, None], "bias": normal(5) * [1, 0, 1, 0, 1]}
    np.testing.assert_equal(mj.canonical(layers["cut.weight"].resource), want)
    assert_reasons(layers.skipped, {"other.parametrizations.weight.original": "unknown formula"})


def test_many_layers_that_are_left_out_take_a_few_lines(tmp_path, capsys):
    save_file({f"{index}.deconv.weight": normal(2, 2, 2) for index in range(50)}, tmp_path / "a.safetensors")
    with pytest.warns(UserWarning, match=r":\n  '0.deconv.weight' and 49 more: .*\nThe float ones.*$"):
        assert len(mj.import_weights(tmp_path).skipped) == 50
    assert main(["compare", str(tmp_path)]) == 2
    error = capsys.readouterr().err
    assert "and 49 more: its name is that of a transposed" in error and error.count("\n") == 3


def test_a_bad_value_costs_compare_no_other_layer(tmp_path, capsys):
    save_file({"a.weight": normal(2, 2) * np.nan, "b.weight": normal(2, 3)}, tmp_path / "a.safetensors")
    layers = sample_layers(argparse.Namespace(checkpoint=tmp_path, batch=1, image=1, sparsity=0.5))
    assert [layer.name for layer, _ in with_weights(layers, "Reading")] == ["b.weight"]
    assert "Left out layer 'a.weight': a weight of output channel 0 is nan" in capsys.readouterr().err
