"""Codes with a table of levels, in our files and in those of the libraries that they come from."""

import json

import gguf
import jax
import numpy as np
import pytest
import safetensors
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file, save_file

import mnnjax as mj
from mnnjax._formats.gguf.encoding import encode
from mnnjax._formats.safetensors.matrices import stack_layers
from mnnjax._ops.quant.levels import LEVELS
from mnnjax.models import load_llama
from support.file_checks import assert_close, normal, only_layer, quietly
from support.graphs import Builder
from support.writers import nf4_tensors, write_gguf


@pytest.mark.parametrize(("levels", "version"), [(None, "1"), ("nf4", "4"), ("iq4", "4"), ("fp4", "4")])
def test_only_trees_with_levels_have_version_4(tmp_path, levels, version):
    resource = mj.stack([mj.pack_quant(normal(70, 9, seed=seed), levels=levels) for seed in (0, 1)])
    mj.save(path := tmp_path / "a.safetensors", {"w": resource})
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["mnnjax.version"] == version
    loaded = mj.load(path)["w"]
    assert loaded.levels == levels and jax.tree.structure(loaded) == jax.tree.structure(resource)
    np.testing.assert_array_equal(mj.unpack(loaded), mj.unpack(resource))


@pytest.mark.parametrize(("octaves", "scale_dtype"), [(20, "float16"), (70, "float32")])
def test_mxfp4_matches_the_gguf_package(tmp_path, octaves, scale_dtype):
    weight = normal(19, 16, 32) * np.float32(2.0 ** np.linspace(-octaves, 0, 16))[:, None]
    weight[3, 5] = 0
    data = gguf.quantize(weight.reshape(19, -1), Type.MXFP4)
    resource = only_layer(write_gguf(tmp_path / "a.gguf", {"w": (data, Type.MXFP4)})).resource
    assert (resource.bits, resource.levels, resource.scale.dtype) == (4, "fp4", scale_dtype)
    np.testing.assert_array_equal(mj.unpack(resource), gguf.dequantize(data, Type.MXFP4))


def test_iq4_goes_out_as_iq4_nl():
    resource = mj.pack_quant(normal(64, 5), levels="iq4", block_size=32, coefficient=False, method="search")
    shape, kind, data = encode(resource, "IO")
    assert kind == Type.IQ4_NL
    np.testing.assert_array_equal(gguf.dequantize(data.reshape(shape[0], -1), kind), mj.unpack(resource).T)
    with pytest.raises(ValueError, match="levels='nf4'"):
        encode(mj.pack_quant(normal(64, 5), levels="nf4", block_size=32, coefficient=False), "IO")


@pytest.mark.parametrize(
    ("tables", "bits"), [(("nf4", "nf4"), 4), (("iq4", None), 8), (("iq4", "fp4"), 8), (("nf4", None), None)]
)
def test_layers_with_other_levels_stack_exactly(tables, bits):
    layers = [
        mj.pack_quant(normal(64, 5), levels=name, block_size=16 << at) for at, name in enumerate(tables)
    ]
    stacked = stack_layers(layers)
    assert getattr(stacked, "bits", None) == bits
    np.testing.assert_array_equal(mj.unpack(stacked) if bits else stacked, list(map(mj.unpack, layers)))


def test_a_graph_file_has_only_even_codes(tmp_path):
    g, scheme = Builder(), mj.Quant(levels="nf4")
    g.save(path := tmp_path / "a.onnx", {"y": g.MatMul(g.input("x", normal(1, 64)), g.normal(64, 32))})
    model, params = mj.import_model(path)
    with pytest.raises(ValueError, match="only evenly spaced codes"):
        mj.export_model(path, model, mj.compress(model.apply, params, g.inputs["x"], scheme=scheme))
    mj.export_model(
        path, model, mj.compress(model.apply, params, g.inputs["x"], scheme=model.exportable(scheme))
    )


def test_nf4(tmp_path):
    save_file(nf4_tensors() | {"fc.bias": normal(3)}, tmp_path / "a.safetensors")
    layers = mj.import_weights(tmp_path)
    assert (list(layers), layers.arrays) == (["fc.weight"], {})
    want = np.tile(LEVELS["nf4"], 2) * np.float32([[0.3], [0.3], [7]])
    np.testing.assert_array_equal(mj.unpack(layers["fc.weight"].resource), want)


@pytest.mark.parametrize(
    "state",
    [{"shape": [3, 31]}, {"shape": [96]}, {"blocksize": 0}, {"blocksize": 8}, {"nested_blocksize": 2}],
)
def test_nf4_whose_parts_do_not_fit_is_left_out(tmp_path, state):
    save_file(nf4_tensors(**state), tmp_path / "a.safetensors")
    assert list(quietly(tmp_path).skipped) == ["fc.weight"]


@pytest.mark.real_model
@pytest.mark.parametrize(
    ("shape", "is_nested", "storage"), [((200, 192), True, "uint8"), ((7, 24), False, "bfloat16")]
)
def test_nf4_matches_bitsandbytes(tmp_path, shape, is_nested, storage):
    import safetensors.torch
    import torch
    from bitsandbytes import functional

    weight = torch.from_numpy(normal(*shape))
    options = {"compress_statistics": is_nested, "quant_storage": getattr(torch, storage)}
    codes, state = functional.quantize_4bit(weight, quant_type="nf4", blocksize=64, **options)
    tensors = {f"fc.weight.{name}": part for name, part in state.as_dict(packed=True).items()}
    safetensors.torch.save_file(tensors | {"fc.weight": codes}, tmp_path / "a.safetensors")
    resource = only_layer(tmp_path).resource
    assert (resource.bits, resource.levels) == (4, "nf4")
    np.testing.assert_array_equal(mj.unpack(resource), functional.dequantize_4bit(codes, state))
    if not is_nested:  # min/max is its quantizer
        ours = mj.pack_quant(normal(*shape).reshape(1, -1), layout="OI", levels="nf4", scale_dtype="float32")
        np.testing.assert_array_equal(mj.unpack(ours).reshape(shape), mj.unpack(resource))


@pytest.mark.real_model
@pytest.mark.parametrize("scan", [False, True])
def test_a_decoder_from_bitsandbytes_keeps_its_codes(tiny_llama, scan, kernels_ran):
    import torch
    from bitsandbytes import functional

    folder, tokens = tiny_llama(), np.array([[1, 5, 9, 2]])
    floats = load_file(file := folder / "model.safetensors")
    packed = dict(floats)
    for name in [name for name in floats if name.endswith("proj.weight")]:
        weight = torch.tensor(np.float32(floats[name]))
        codes, state = functional.quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
        packed |= {f"{name}.{key}": part.numpy() for key, part in state.as_dict(packed=True).items()}
        packed[name], floats[name] = codes.numpy(), functional.dequantize_4bit(codes, state).numpy()
    save_file(floats, file)
    model, params = load_llama(folder)
    want = model.apply(params, tokens)
    save_file(packed, file)
    settings = {"quantization_config": {"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "nf4"}}
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | settings)
    )
    model, params = load_llama(folder, scan=scan)
    assert (params["layers"] if scan else params["layers"][0])["up_proj"].levels == "nf4"
    assert_close(jax.jit(mj.accelerate(model.apply, backend="opencl"))(params, tokens), want, 1e-4)


@pytest.mark.real_model
def test_mxfp4_experts_match_transformers(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    rng = np.random.default_rng(0)
    blocks, scales = rng.integers(0, 256, (3, 10, 2, 16), "u1"), rng.integers(115, 130, (3, 10, 2), "u1")
    tensors = {"down_proj_blocks": blocks, "down_proj_scales": scales, "down_proj_bias": normal(3, 10)}
    save_file({f"experts.{name}": part for name, part in tensors.items()}, tmp_path / "a.safetensors")
    layers = mj.import_weights(tmp_path)
    assert (list(layers), layers.arrays) == (["experts.down_proj"], {})
    want = convert_moe_packed_tensors(torch.from_numpy(blocks), torch.from_numpy(scales), dtype=torch.float32)
    np.testing.assert_array_equal(mj.unpack(layers["experts.down_proj"].resource), want.transpose(1, 2))
