"""Decoders out to GGUF and back in. Those with llama.cpp's own programs need them on the PATH."""

import dataclasses
import itertools
import json
import shutil
import subprocess

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
from mnnjax._formats.checked_file import Source, Tensor
from mnnjax._formats.gguf.header import read_header
from mnnjax._formats.gguf.writer import Encoded, write_gguf
from mnnjax.models import load_llama
from mnnjax.models.decoder.loading import open_checkpoint
from support.tiny_decoders import GEMMA3, QWEN3_MOE
from support.tiny_tokenizers import KINDS, TEXT, tiny_tokenizer

TOKENS = np.zeros((1, 1), np.int32)
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
FAMILIES = {
    "llama": {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": {"model_type": "qwen3", "head_dim": 16},
    "gemma3": GEMMA3,
    "qwen3moe": QWEN3_MOE,
}


def scheme(bits=4, **changes):
    return mj.Quant(
        bits, **{"block_size": 32, "symmetric": True, "coefficient": False, "method": "minmax"} | changes
    )


def values(params):
    """The weights, unpacked without compiling."""

    def plain(weight):
        if not isinstance(weight, mj.QuantResource):
            return np.asarray(weight, np.float32)
        if weight.stack_shape:
            return np.stack([plain(each) for each in mj.unstack(weight)])
        parts = mj.canonical(weight)
        scale, offset = (np.float32(parts[key]).repeat(weight.block_size, 1) for key in ("scale", "offset"))
        rows = (parts["codes"][:, 0] * scale + offset) * parts["coefficient"][:, None]
        return rows.T if weight.layout == "IO" else rows

    return jax.tree.map(plain, params, is_leaf=lambda node: isinstance(node, mj.QuantResource))


@pytest.fixture
def exported(tiny_llama, tmp_path):
    def export(kind="smollm", scheme=None, scan=False, **changes):
        kind = "sentencepiece" if changes.get("model_type") == "gemma3_text" else kind
        folder = tiny_llama(tiny_tokenizer(kind), **changes)
        settings = {"chat_template": "{{ bos_token }}é", "bos_token": "<s>", "eos_token": "</s>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        model, params = load_llama(folder, scan=scan)
        small = mj.compress(model.apply, params, TOKENS, scheme=scheme) if scheme else params
        mj.export_model(tmp_path / "model.gguf", model, small)
        return tmp_path / "model.gguf", model, small

    return export


def rewrite(path, changes=(), tensors=()):
    """Changes the metadata, and adds tensors."""
    metadata, _ = read_header(Source(path))
    metadata = {key: each.read() if isinstance(each, Tensor) else each for key, each in metadata.items()}
    old = {
        each.name: Encoded(tuple(each.shape.tolist()[::-1]), each.tensor_type, np.array(each.data))
        for each in gguf.GGUFReader(path).tensors
    }
    write_gguf("test", path, metadata | dict(changes), old | dict(tensors))


@pytest.mark.parametrize(
    ("family", "chosen", "scan", "kind"),
    [
        ("llama", scheme(4), True, "Q4_0"),
        ("qwen2", scheme(5, block_size=None, method="search"), False, "Q5_0"),
        ("qwen3", scheme(7, block_size=32), False, "Q8_0"),
        ("qwen2", mj.Dense(storage_dtype=jnp.bfloat16), False, "BF16"),
        pytest.param("gemma3", scheme(4), True, "Q4_0", marks=pytest.mark.slow),
        pytest.param("qwen3moe", scheme(4), True, "Q4_0", marks=pytest.mark.slow),
        pytest.param("qwen3moe", mj.Dense(storage_dtype=jnp.bfloat16), False, "BF16", marks=pytest.mark.slow),
    ],
)
def test_a_file_holds_the_very_weights(exported, family, chosen, scan, kind):
    path, model, small = exported(scheme=chosen, scan=scan, **FAMILIES[family])
    again, params = load_llama(path, scan=scan)
    want = mj.decompress(small) if kind == "BF16" else small
    np.testing.assert_equal(values(params), values(want))
    np.testing.assert_allclose(again.rope_divisors, model.rope_divisors, rtol=1e-7)
    assert again.norm_epsilon == np.float32(model.norm_epsilon)
    rounded = {name: getattr(again, name) for name in ("rope_divisors", "norm_epsilon", "stop_tokens")}
    assert again == dataclasses.replace(model, **rounded)

    theirs = gguf.GGUFReader(path)
    name, stored = ("down_experts", "ffn_down_exps") if model.experts else ("down_proj", "ffn_down")
    tensor = next(each for each in theirs.tensors if each.name == f"blk.1.{stored}.weight")
    layers = values(want)["layers"]
    ours = layers[name][1] if scan else layers[1][name]
    assert (theirs.fields["general.architecture"].contents(), tensor.tensor_type.name) == (family, kind)
    np.testing.assert_array_equal(gguf.dequantize(tensor.data, tensor.tensor_type), ours.mT)


def test_types_that_differ_by_layer_stay_codes_in_a_stack_and_go_out_again(exported, tmp_path):
    path, *_ = exported()
    random, types = np.random.default_rng(0), gguf.GGMLQuantizationType
    kinds = {
        "blk.0.attn_q.weight": types.Q4_1,
        "blk.1.attn_q.weight": types.Q8_0,
        "blk.1.attn_output.weight": types.Q5_1,
    }
    data = {name: gguf.quantize(random.standard_normal((64, 64), "f"), kind) for name, kind in kinds.items()}
    rewrite(path, tensors={name: Encoded((64, 64), kinds[name], data[name]) for name in kinds})
    model, params = load_llama(path)
    stacked = load_llama(path, scan=True)[1]["layers"]["q_proj"]
    assert stacked.bits == 8
    np.testing.assert_array_equal(values(stacked), [values(layer["q_proj"]) for layer in params["layers"]])
    mj.export_model(tmp_path / "again.gguf", model, params)
    again = {each.name: each.data for each in gguf.GGUFReader(tmp_path / "again.gguf").tensors}
    np.testing.assert_equal({name: again[name] for name in data}, data)


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        (mj.Quant(), "the block minimum"),
        (scheme(block_size=16), "blocks of 16"),
        (scheme(8, symmetric=False), "8 bits and offsets"),
        (scheme(scale_dtype=jnp.float32), "no float16"),
    ],
)
def test_what_gguf_cannot_hold_is_refused_by_layer(tiny_llama, tmp_path, chosen, message):
    model, params = load_llama(tiny_llama(tiny_tokenizer()))
    layer = params["layers"][1]
    layer["up_proj"] = mj.pack_quant(layer["up_proj"], **vars(chosen) | {"method": "minmax"})
    with pytest.raises(ValueError, match=rf"'layers/1/up_proj': .*{message}.*\n.*Quant\(bits, block_size=32"):
        mj.export_model(tmp_path / "a.gguf", model, params)
    assert not list(tmp_path.glob("*.*"))


def test_the_scheme_that_is_named_holds_tiny_weights_too(tiny_llama, tmp_path):
    model, params = load_llama(tiny_llama())
    model, table = dataclasses.replace(model, origin=None), np.asarray(params["lm_head"]) / 1000
    options = {"layout": "OI", "bits": 8, "block_size": 32, "symmetric": True}
    with pytest.raises(ValueError, match="'lm_head': it has the scale"):
        mj.export_model(tmp_path / "a.gguf", model, params | {"lm_head": mj.pack_quant(table, **options)})
    head = mj.pack_quant(table, coefficient=False, **options)
    mj.export_model(tmp_path / "a.gguf", model, params | {"lm_head": head})
    np.testing.assert_array_equal(values(load_llama(tmp_path / "a.gguf")[1]["lm_head"]), values(head))
    np.testing.assert_allclose(values(head), table, atol=np.abs(table).max() / 200)
    with pytest.raises(ValueError, match="without a coefficient"):
        mj.pack_quant(table * 1e9, coefficient=False)


def test_other_models_parameters_and_tokenizers_are_refused(tiny_llama, tmp_path):
    model, params = load_llama(tiny_llama())
    with pytest.raises(ValueError, match="tokenizer that GGUF cannot hold: its model is 'WordLevel'"):
        mj.export_model(tmp_path / "a.gguf", model, params)
    with pytest.raises(TypeError, match="must come from import_model or load_llama"):
        mj.export_model(tmp_path / "a.gguf", model.apply, params)
    with pytest.raises(ValueError, match="'adapter' is unknown"):
        mj.export_model(tmp_path / "a.gguf", model, params | {"adapter": np.ones(3)})
    with pytest.raises(ValueError, match="1 layers, not 2"):
        mj.export_model(tmp_path / "a.gguf", model, params | {"layers": params["layers"][:1]})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (QWEN3_MOE | {"norm_topk_prob": False}, "normalizes_experts=False"),
        (GEMMA3 | {"query_pre_attn_scalar": 4}, "attention_scale=0.5"),
        (GEMMA3 | {"sliding_window_pattern": 2}, r"local_layers=\(0, 2, 4\)"),
    ],
)
def test_a_setting_that_llama_cpp_would_replace_is_refused(exported, changes, message):
    with pytest.raises(ValueError, match=f"has no place for .*{message}"):
        exported(**changes)


@pytest.mark.slow
def test_experts_whose_types_differ_by_layer_stay_codes(exported):
    path, *_ = exported(**QWEN3_MOE)
    weights, types = np.random.default_rng(0).standard_normal((16, 96, 64), "f"), gguf.GGMLQuantizationType
    kinds = {"blk.0.ffn_up_exps.weight": types.Q4_0, "blk.1.ffn_up_exps.weight": types.Q8_0}
    tensors = {
        name: Encoded(weights.shape, kind, gguf.quantize(weights, kind)) for name, kind in kinds.items()
    }
    rewrite(path, tensors=tensors)
    stacked = load_llama(path, scan=True)[1]["layers"]["up_experts"]
    assert (stacked.bits, stacked.stack_shape) == (8, (2, 16))
    np.testing.assert_array_equal(
        values(stacked).mT, [gguf.dequantize(t.data, t.type) for t in tensors.values()]
    )


def test_a_window_limits_the_context(exported):
    windowed = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
    assert load_llama(exported(model_type="qwen2", **windowed)[0])[0].context == 7


@pytest.mark.parametrize("kind", KINDS)
def test_the_tokenizer_and_template_come_back(exported, kind):
    original, checkpoint = tiny_tokenizer(kind), open_checkpoint("test", exported(kind, eos_token_id=5)[0])
    tokenizer, ids = checkpoint.tokenizer(), original.encode(TEXT).ids
    assert tokenizer.encode(TEXT) == ids
    assert tokenizer.pipeline.decode(ids) == original.decode(ids)
    assert checkpoint.model.stop_tokens == (original.token_to_id("</s>"), 5)
    assert (tokenizer.template, tokenizer.named_tokens["bos_token"]) == ("{{ bos_token }}é", "<s>")


@pytest.mark.parametrize(
    ("changes", "tensors", "message"),
    [
        ({"general.architecture": "gemma"}, {}, "architecture 'gemma'"),
        ({"llama.expert_count": 8}, {}, "llama.expert_count=8"),
        ({"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0}, {}, "scaling.type='yarn'"),
        ({"llama.rope.dimension_count": 8}, {}, "llama.rope.dimension_count=8"),
        ({"llama.block_count": 3}, {}, "no tensor 'blk.2.attn_q.weight'"),
        ({"llama.block_count": 1}, {}, "'blk.1.attn_k.bias', for which a llama model has no place"),
        ({"llama.feed_forward_length": 32}, {}, r"'blk.0.ffn_gate.weight' of shape \(96, 64\)"),
        (
            {},
            {"blk.0.attn_v.weight": Encoded((32, 64), 40, np.zeros((32, 36), "u1"))},
            "NVFP4 is not a uniform",
        ),
        ({"tokenizer.ggml.pre": "bloom"}, {}, "tokenizer.ggml.pre='bloom'"),
        ({"tokenizer.ggml.model": "bert"}, {}, "tokenizer.ggml.model='bert'"),
        ({"tokenizer.ggml.token_type": np.ones(3, "i4")}, {}, "token_type for each"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(exported, changes, tensors, message):
    path, *_ = exported()
    rewrite(path, changes, tensors)
    with pytest.raises(ValueError, match=message):
        load_llama(path)
        open_checkpoint("test", path).tokenizer()


def test_a_file_stops_at_all_of_its_stop_tokens_or_is_refused(exported):
    assert load_llama(exported(eos_token_id=[9, 8, 7, 6, 5])[0])[0].stop_tokens[1:] == (9, 8, 7, 6, 5)
    with pytest.raises(ValueError, match=r"stop tokens .* keys for 6"):
        exported(eos_token_id=[9, 8, 7, 6, 5, 4])


def test_a_file_stops_at_the_tokens_that_llama_cpp_knows_by_name(exported):
    path, model, _ = exported()
    tokens = read_header(Source(path))[0]["tokenizer.ggml.tokens"]
    rewrite(path, {"tokenizer.ggml.tokens": [*tokens[:-2], "<|im_start|>", "<|eot_id|>"]})
    assert load_llama(path)[0].stop_tokens == (tokens.index("</s>"), model.vocabulary - 1)


def llama_cpp(program, *arguments):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed; conda-forge's llama.cpp has it")
    return subprocess.run([program, *map(str, arguments)], check=True, capture_output=True).stdout


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_llama_cpp_gives_the_same_tokens(exported, tmp_path, kind):
    (tmp_path / "text").write_bytes(TEXT.encode())
    found = llama_cpp(
        "llama-tokenize", "-m", exported(kind)[0], "-f", tmp_path / "text", "--ids", "--no-escape"
    )
    assert json.loads(found) == tiny_tokenizer(kind).encode(TEXT).ids


@pytest.mark.slow
def test_llama_cpp_gives_gemmas_tokens(exported, tmp_path):
    (tmp_path / "text").write_bytes(TEXT.encode())
    path, model, _ = exported(**GEMMA3)
    found = llama_cpp("llama-tokenize", "-m", path, "-f", tmp_path / "text", "--ids", "--no-escape")
    assert json.loads(found) == open_checkpoint("test", model.origin).tokenizer().encode(TEXT)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *itertools.product(FAMILIES, ["float", "our Q4_0", "our IQ4_NL"]),
        ("llama", "IQ4_NL"),
        ("llama", "Q4_K_M"),
        ("llama", "Q2_K"),
        ("gemma3", "Q4_K_M"),
        ("qwen3moe", "Q4_K_M"),
    ],
)
def test_llama_cpp_gives_the_same_logits(exported, tmp_path, family, kind):
    chosen = {"our Q4_0": scheme(), "our IQ4_NL": scheme(levels="iq4")}.get(kind)
    path, model, params = exported(scheme=chosen, **FAMILIES[family])
    if not chosen and kind != "float":
        llama_cpp("llama-quantize", path, path := tmp_path / "theirs.gguf", kind, 1)
        model, params = load_llama(path, scan=True)
    if "IQ4_NL" in kind:
        assert "IQ4_NL" in {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    options = "--save-logits", "--logits-output-dir", tmp_path, "-t", 1, "-fa", "off"
    llama_cpp("llama-debug", "-m", path, "-p", TEXT[:80], *options)
    tokens = np.fromfile(tmp_path / f"llamacpp-{path.stem}-tokens.bin", np.int32)
    theirs = np.fromfile(tmp_path / f"llamacpp-{path.stem}.bin", np.float32)
    ours = jax.jit(mj.accelerate(model.apply))(params, tokens[None])[0, -1]
    # llama.cpp rounds each product's inputs to 8 bits, and its cache to 16.
    assert np.linalg.norm(theirs - ours) < (0.005 if kind == "float" else 0.05) * np.linalg.norm(ours)
