import gguf
import jax.numpy as jnp
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import mnnjax as mj
from support.file_checks import assert_close, normal, only_layer, quietly, skipped
from support.writers import gguf_blocks, write_gguf


@pytest.mark.parametrize(
    "name",
    ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"],
)
def test_block_types_match_the_gguf_package(tmp_path, monkeypatch, name):
    monkeypatch.setattr("mnnjax._formats.checked_file.CHUNK", 3000)
    data = gguf_blocks(np.random.default_rng(0), Type[name], (19, 512))
    want = gguf.dequantize(data, Type[name])

    resource = only_layer(write_gguf(tmp_path / "a.gguf", {"w": (data, Type[name])})).resource

    assert resource.bits == (4 if name[0] == "I" else int(name[1]))
    # An offset is rounded once when it moves to the middle code; symmetric types have none.
    assert_close(mj.unpack(resource), want, 0 if resource.symmetric else 2**-23)
    x = normal(2, 512)
    assert_close(mj.linear(x, resource, backend="opencl"), x @ want.T.astype(np.float64))


@pytest.mark.parametrize("name", ["Q2_K", "Q3_K", "Q4_0", "Q5_0", "Q5_K", "Q6_K"])
def test_codes_keep_the_bits_of_the_file_on_request(tmp_path, name):
    data = gguf_blocks(np.random.default_rng(0), Type[name], (19, 512))
    path = write_gguf(tmp_path / "a.gguf", {"w": (data, Type[name])})
    wide, tight = (
        mj.import_weights(path, **options)["w"].resource for options in ({"storage_bits": None}, {})
    )
    assert wide.storage_bits in (4, 8)
    assert tight.storage_bits == int(name[1])
    np.testing.assert_equal(mj.canonical(tight), mj.canonical(wide))
    with pytest.raises(ValueError, match='storage_bits=3 must be None or "file"'):
        mj.import_weights(path, storage_bits=3)


def test_q8_k(tmp_path):
    """The gguf package has the size of this type, but no decoder."""
    codes, scale = np.arange(-128, 128, dtype=np.int8), np.float32(0.3)
    data = np.frombuffer(scale.tobytes() + codes.tobytes() + bytes(32), np.uint8)[None]
    resource = only_layer(write_gguf(tmp_path / "a.gguf", {"w": (data, Type.Q8_K)})).resource
    np.testing.assert_array_equal(mj.unpack(resource), [codes * scale])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16, np.float64])
def test_floats_with_biases_and_norms(tmp_path, dtype):
    weight = normal(5, 7).astype(dtype)
    stored = (weight.view(np.uint8), Type.BF16) if dtype == jnp.bfloat16 else weight
    tensors = {"q.weight": stored, "q.bias": normal(5), "norm.weight": normal(7)}

    layers = mj.import_weights(write_gguf(tmp_path / "A.GGUF", tensors, alignment=256))

    assert list(layers) == ["q.weight"]
    np.testing.assert_array_equal(mj.unpack(layers["q.weight"].resource), weight.astype(np.float32))
    np.testing.assert_array_equal(mj.canonical(layers["q.weight"].resource)["bias"], normal(5))
    np.testing.assert_equal(layers.arrays, {"norm.weight": normal(7)})


def test_experts_split_into_a_stack(tmp_path):
    data = gguf.quantize(normal(3, 4, 32), Type.Q8_0)
    resource = only_layer(write_gguf(tmp_path / "a.gguf", {"ffn_up_exps.weight": (data, Type.Q8_0)})).resource
    experts = mj.unpack(mj.split(resource, 3), layout="OI")
    np.testing.assert_array_equal(experts, gguf.dequantize(data, Type.Q8_0))


def test_the_biases_of_experts_are_no_layer(tmp_path):
    weights = mj.import_weights(write_gguf(tmp_path / "a.gguf", {"ffn_up_exps.bias": normal(3, 4)}))
    assert not weights
    np.testing.assert_array_equal(weights.arrays["ffn_up_exps.bias"], normal(3, 4))


def test_other_types_are_refused_by_name(tmp_path):
    kinds = [kind for kind in Type if kind.name.startswith(("IQ1", "IQ2", "IQ3", "TQ", "NV"))]
    tensors = {
        kind.name.lower(): (np.zeros((2, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind) for kind in kinds
    }
    reasons = skipped(write_gguf(tmp_path / "a.gguf", tensors | {"double": np.full((2, 2), 0.1)}))
    assert all(kind.name in reasons[kind.name.lower()] for kind in kinds)
    assert "no finite float32" in reasons["double"]


def test_split_files(tmp_path):
    write_gguf(tmp_path / "a.gguf", {name: normal(2, 3) for name in "abc"}, split_max_tensors=2)
    assert list(mj.import_weights(tmp_path / "a-00001-of-00002.gguf")) == ["a", "b", "c"]
    (tmp_path / "a-00002-of-00002.gguf").unlink()
    with pytest.raises(FileNotFoundError, match=r"a-00002-of-00002\.gguf' is missing"):
        mj.import_weights(tmp_path / "a-00001-of-00002.gguf")


def test_big_endian_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match="big-endian"):
        mj.import_weights(write_gguf(tmp_path / "a.gguf", {"w": normal(2, 2)}, endianess=gguf.GGUFEndian.BIG))


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q4_1, Type.F16])
@pytest.mark.parametrize("shape", [(32, 8, 3, 3), (8, 96), (8, 96, 1, 1), (16, 48)])
def test_a_tensor_takes_back_the_shape_that_it_had(tmp_path, kind, shape):
    data, bias = gguf.quantize(normal(*shape).reshape(-1, 256), kind), normal(shape[0])
    shapes = {"comfy.gguf.orig_shape.conv.weight": shape}
    path = write_gguf(tmp_path / "a.gguf", {"conv.weight": (data, kind), "conv.bias": bias}, lists=shapes)
    resource = only_layer(path).resource
    assert isinstance(resource, mj.QuantResource) == (kind != Type.F16 and shape[1] == 96)
    assert_close(mj.unpack(resource), gguf.dequantize(data, kind).reshape(shape), 2**-23)
    np.testing.assert_array_equal(mj.canonical(resource)["bias"], bias)


def test_rank_alone_makes_no_layer(tmp_path):
    norm = gguf.quantize(normal(32), Type.Q8_0)
    tensors = {"norm.weight": (norm, Type.Q8_0), "blk.0.ssm_a": normal(8, 4), "q_norm.weight": normal(2, 4)}
    tensors |= {"blk.0.attn_k_b.weight": normal(2, 3, 4), "blk.0.ssm_conv1d.weight": normal(8, 4)}
    tensors |= {"up_exps.weight": normal(2, 3, 4), "up_exps.bias": normal(2, 3)}
    layers = quietly(write_gguf(tmp_path / "a.gguf", tensors))
    assert [layer.resource.layout for layer in layers.values()] == ["OOI", "OOI"]
    assert list(layers.skipped) == ["blk.0.ssm_conv1d.weight"]
    np.testing.assert_array_equal(mj.canonical(layers["up_exps.weight"].resource)["bias"], normal(6))
    np.testing.assert_array_equal(layers.arrays["norm.weight"], gguf.dequantize(norm, Type.Q8_0))
