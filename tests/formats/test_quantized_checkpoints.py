import itertools
import json

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import mnnjax as mj
from support.file_checks import assert_close, assert_reasons, normal, only_layer, quietly, skipped
from support.writers import quantization_config, quantized_module

WIDTHS = {"gptq": (2, 3, 4, 8), "gptq_v2": (3, 4), "awq": (4,), "compressed-tensors": (3, 4, 8)}


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr("mnnjax._formats.checked_file.CHUNK", 1000)

    def write(tensors, config=None, file="config.json"):
        save_file({f"fc.{name}": tensor for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
        if config:
            (tmp_path / file).write_text(
                json.dumps({"quantization_config": config} if file == "config.json" else config)
            )
        return tmp_path

    return write


def random_layer(method, bits, *, symmetric=False, order=None):
    """A layer of 96 inputs in groups of 64, so that the last is short, and the weight that it stands for."""
    rng = np.random.default_rng(0)
    codes, zeros = (rng.integers(0, 2**bits, shape) for shape in [(32, 96), (32, 2)])
    zeros = np.full_like(zeros, 2 ** (bits - 1)) if symmetric else zeros
    zeros[0, 0] *= symmetric  # the zero point that GPTQ's first format wraps around
    scales, groups = normal(32, 2).astype(np.float16), np.arange(96) // 64 if order is None else order
    return quantized_module(method, codes, scales, zeros, bits, order), (codes - zeros[:, groups]) * scales[
        :, groups
    ]


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(("method", "bits"), [(method, bits) for method in WIDTHS for bits in WIDTHS[method]])
def test_packed_weights_arrive_exactly(write, method, bits, symmetric):
    tensors, weight = random_layer(method, bits, symmetric=symmetric)
    layers = mj.import_weights(write(tensors | {"bias": normal(32)}, quantization_config(method, bits, 64)))
    assert (list(layers), layers.arrays) == (["fc.weight"], {})
    resource = layers["fc.weight"].resource
    assert (resource.bits, resource.block_size, resource.symmetric) == (bits, 64, symmetric)
    np.testing.assert_array_equal(mj.unpack(resource), weight)
    np.testing.assert_array_equal(mj.canonical(resource)["bias"], normal(32))


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("method", ["gptq", "compressed-tensors"])
def test_groups_in_activation_order_become_floats(write, method, is_shuffled):
    order = np.int32((np.random.default_rng(1).permutation(96) if is_shuffled else np.arange(96)) // 64)
    tensors, weight = random_layer(method, 4, order=order)
    resource = only_layer(write(tensors, quantization_config(method, 4, 64))).resource
    assert isinstance(resource, mj.DenseResource) == is_shuffled
    np.testing.assert_array_equal(mj.unpack(resource), weight)


@pytest.mark.parametrize("release", ["1.0.9", "6.0.3", "6.1.0-dev", "7.0.0", "10.2.0"])
def test_3_bit_zero_points_follow_gptqmodels_release(write, release):
    is_old = release in ("1.0.9", "6.0.3")
    tensors, weight = random_layer("gptq_v2" if is_old else "gptq", 3)
    if is_old:
        tensors["qzeros"] -= np.uint32([0x24924924, 0x92492492, 0x49249249]).view(np.int32)
    meta = {"meta": {"quantizer": ["optimum:1.24.0", f"gptqmodel:{release}"]}}
    path = write(tensors, quantization_config("gptq", 3, 64) | meta)
    if release.endswith("dev"):  # the form changed during it
        assert_reasons(skipped(path), {"fc.qweight": "either of two forms"})
    else:
        np.testing.assert_array_equal(mj.unpack(only_layer(path).resource), weight)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        (
            "gptq",
            {"damp_percent": 0.1, "desc_act": False, "static_groups": False, "model_name_or_path": None},
        ),
        ("gptq", {"exllama_config": {"version": 1}, "use_exllama": True, "dataset": "c4", "batch_size": 1}),
        ("gptq", {"rotation": None, "pack_dtype": "int32", "lm_head": False, "dynamic": {"-:.*attn.*": {}}}),
        ("gptq", {"provider": "auto-round", "autoround_version": "0.17.0", "data_type": "int", "iters": 200}),
        (
            "awq",
            {"zero_point": True, "backend": "autoawq", "do_fuse": False, "modules_to_not_convert": ["a"]},
        ),
        ("compressed-tensors", {"format": "pack-quantized", "transform_config": {}, "ignore": ["lm_head"]}),
    ],
)
def test_the_settings_of_published_checkpoints_are_harmless(write, method, settings):
    tensors, weight = random_layer(method, 4)
    path = write(tensors, quantization_config(method, 4, 64) | settings)
    np.testing.assert_array_equal(mj.unpack(only_layer(path).resource), weight)


def test_a_zero_point_of_0_borrows_in_gptqmodels_files(write):
    tensors, weight = random_layer("gptq_v2", 4)
    tensors["qzeros"] = tensors["qzeros"] - np.int32(0x11111111)
    config = {"bits": 4, "group_size": 64, "meta": {"quantizer": ["gptqmodel:2.0"]}}
    np.testing.assert_array_equal(
        mj.unpack(only_layer(write(tensors, config, "quantize_config.json")).resource), weight
    )


@pytest.mark.parametrize(
    ("method", "changes", "reason"),
    [
        ("gptq", None, "config.json"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"checkpoint_format": 2}, "quantization_config.checkpoint_format=2"),
        ("gptq", {"quant_method": "awq"}, "shape"),
        ("awq", {"version": "gemv"}, "gemv"),
        ("compressed-tensors", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("compressed-tensors", {"config_groups": {"a": {"weights": {"strategy": "block"}}}}, "strategy"),
        (
            "compressed-tensors",
            {"config_groups": {"a": {"weights": {"codebook": "e8"}}}},
            "a.weights.codebook",
        ),
        ("compressed-tensors", {"config_groups": {"a": {"transform": "hadamard"}}}, "a.transform"),
        ("compressed-tensors", {"quant_method": "modelopt"}, "modelopt"),
        ("gptq", {"rotation": "hadamard"}, "rotation='hadamard'"),
        ("gptq", {"adapter": {"name": "lora", "rank": 8}}, "adapter"),
        ("gptq", {"dynamic": {"+:fc": {"rotation": "random"}}}, "rotation"),
        ("gptq", {"is_marlin_format": True}, "marlin"),
        ("awq", {"krot": 8}, "krot"),
    ],
)
def test_packing_that_is_in_doubt_is_left_out(write, method, changes, reason):
    path = write(random_layer(method, 4)[0], changes and quantization_config(method, 4, 64) | changes)
    (found,) = skipped(path).values()
    assert reason in found


@pytest.mark.parametrize("form", ["bitsandbytes", "quanto", "channel", "tensor"])
def test_int8_weights(write, form):
    codes, scale = np.random.default_rng(0).integers(-128, 128, (5, 8), np.int8), normal(5, 1)
    tensors, weight = {
        "bitsandbytes": (
            {"weight": codes, "SCB": scale[:, 0], "weight_format": np.zeros((), "u1")},
            codes * scale / 127,
        ),
        "quanto": ({"weight._data": codes, "weight._scale": scale}, codes * scale),
        "channel": (
            {"weight": codes, "weight_scale": scale, "weight_zero_point": codes[:, :1].copy()},
            (np.int16(codes) - codes[:, :1]) * scale,
        ),
        "tensor": ({"weight": codes, "weight_scale": np.float32([0.5])}, codes * 0.5),
    }[form]
    resource = only_layer(write(tensors | {"bias": normal(5)})).resource
    assert_close(mj.unpack(resource), weight, 2**-22)
    np.testing.assert_array_equal(mj.canonical(resource)["codes"][:, 0], codes)
    np.testing.assert_array_equal(mj.canonical(resource)["bias"], normal(5))


def test_an_unread_format_is_reported_once_and_its_side_tensors_are_no_layers(tmp_path):
    floats, words, octets = normal(4, 4), np.ones((4, 4), np.int32), np.ones((4, 4), np.uint8)
    fp8 = floats.astype(jnp.float8_e4m3fn)
    modules = {  # the first tensor is the one that is reported
        "quanto": {"weight._data._data": octets, "weight._scale": floats, "weight._shift": floats},
        "NF4": {"weight": floats, "weight.quant_state.bitsandbytes__nf4": octets[0], "weight.absmax": floats},
        "HQQ": {"W_q": octets, "scale": floats, "zero": floats},
        "MLX": {"weight": words.view(np.uint32), "scales": floats, "biases": floats},
        "EXL2": {"q_weight": words, "q_scale": words},
        "AQLM": {"codebooks": normal(2, 4, 1, 4), "codes": np.int16(words), "scales": floats},
        "FP8": {"weight": fp8, "weight_scale_inv": floats, "input_scale": floats},
        "4 or 6 bits": {"weight_packed": octets, "weight_scale": fp8},
        "uint8": {"weight": octets, "weight_scale": floats, "weight_scale_2": floats},
        "no scale": {"weight": np.int8(words), "weight_scales": floats},
        "int32": {"B": words},
    }
    tensors = {f"{module}.{name}": each for module, parts in modules.items() for name, each in parts.items()}
    save_file(tensors, tmp_path / "a.safetensors")
    layers = quietly(tmp_path)
    assert not layers
    assert_reasons(
        layers.skipped, {f"{module}.{next(iter(parts))}": module for module, parts in modules.items()}
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gptq", "awq", "compressed-tensors"])
def test_an_odd_part_costs_no_other_layer(write, method):
    tensors = random_layer(method, 4, order=np.int32(np.arange(96) // 64))[0] | {"bias": normal(32)}
    changes = [np.ravel, np.transpose, np.float32, np.int32, np.int8, np.negative, np.zeros_like, np.sum]
    changes += [
        lambda part: part[:0],
        lambda part: part[:1],
        lambda part: part[..., :1],
        lambda part: part[None],
    ]
    for name, change in itertools.product(tensors, changes):
        odd = tensors | {name: np.array(change(tensors[name]), order="C"), "other.weight": normal(2, 2)}
        layers = quietly(write(odd, quantization_config(method, 4, 64)))
        assert "fc.other.weight" in layers and len(layers) + len(layers.skipped) == 2, (name, change)
