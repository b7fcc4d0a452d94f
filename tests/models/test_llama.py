import dataclasses
import itertools
import json
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import mnnjax as mj
from mnnjax.models import load_llama, load_resnet
from mnnjax.models._pretrained import Pretrained
from mnnjax.models.decoder.config import describe
from support.writers import quantization_config, quantized_module

TOKENS = np.random.default_rng(0).integers(0, 32, (2, 9), np.int32)


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=0, atol=2e-5 * np.abs(want).max())


@pytest.mark.parametrize("scan", [False, True])
def test_cached_steps_equal_the_whole_sequence(tiny_llama, scan):
    plain, plain_params = load_llama(tiny_llama())
    want = jax.jit(plain.apply)(plain_params, TOKENS)
    model, params = load_llama(tiny_llama(), scan=scan)
    decode, cache = jax.jit(model.decode, donate_argnums=2), model.new_cache(2, 9)
    for start, stop in [(0, 3), (3, 6), (6, 7), (7, 8), (8, 9)]:
        logits, cache = decode(params, TOKENS[:, start:stop], cache, start)
        assert_close(logits, want[:, stop - 1])
    assert np.isnan(decode(params, TOKENS[:, :1], cache, 9)[0]).all()


@pytest.mark.parametrize("accelerated", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_prompts_of_different_lengths_decode_as_they_do_alone(tiny_llama, accelerated, request):
    if accelerated:
        request.getfixturevalue("kernels_ran")  # only attention can be one
    model, params = load_llama(tiny_llama(), scan=True)
    decode = jax.jit(mj.accelerate(model.decode, backend="opencl") if accelerated else model.decode)
    want, padding = jax.jit(model.apply)(params, TOKENS), np.array([0, 4])
    padded, cache = np.stack([TOKENS[0], np.roll(TOKENS[1], 4)]), model.new_cache(2, 9)
    for start in (0, 3, 6):
        logits, cache = decode(params, padded[:, start : start + 3], cache, start, padding)
        assert_close(logits[0], want[0, start + 2])
        if start:
            assert_close(logits[1], want[1, start - 2])
        else:
            assert np.isnan(logits[1]).all()
    with pytest.raises(ValueError, match="must be 2 integers"):
        model.decode(params, padded, cache, 0, padding=[4])
    with pytest.raises(ValueError, match="pass padding="):
        model.decode(params, padded, cache, padding)


@pytest.mark.slow
@pytest.mark.parametrize("scan", [False, True])
def test_compressed_on_apply_serves_decode(tiny_llama, scan, kernels_ran):
    model, params = load_llama(tiny_llama(tie_word_embeddings=True), scan=scan)
    small = mj.compress(
        model.apply, params, TOKENS, moments=mj.calibrate(model.apply, params, [TOKENS]), scheme=mj.Quant(4)
    )
    arguments = (TOKENS, model.new_cache(2, 16), 0)
    got, _ = jax.jit(mj.accelerate(model.decode, backend="opencl"))(small, *arguments)
    assert_close(got, jax.jit(model.apply)(mj.decompress(small), TOKENS)[:, -1])
    summary = mj.summary(model.decode, small, *arguments)
    assert not any(row.is_unpacked for row in summary)
    assert (summary["embed_tokens"].form, summary["embed_tokens"].reason) == (
        "Quant, 8 bits",
        "lookup; linear",
    )
    layer = "layers" if scan else "layers/1"
    assert "merged" in summary[f"{layer}/q_proj"].reason
    assert summary[f"{layer}/up_proj"].reason == "linear + gate"


@pytest.mark.parametrize(
    ("scan", "accelerated", "batch", "width"),
    [
        (True, False, 1, 1),
        (True, True, 4, 1),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in itertools.product([False, True], [False, True], [1, 4], [1, 5])
            if case not in [(True, False, 1, 1), (True, True, 4, 1)]
        ),
    ],
)
def test_a_long_cache_is_updated_in_place(tiny_llama, scan, accelerated, batch, width):
    model, params = load_llama(tiny_llama(max_position_embeddings=4096), scan=scan)
    tokens, cache = np.zeros((batch, width), np.int32), model.new_cache(batch, 4096)
    decode = mj.accelerate(model.decode) if accelerated else model.decode
    params = (
        mj.compress(model.apply, params, tokens, scheme=mj.Quant(4, method="minmax"))
        if accelerated
        else params
    )
    text = jax.jit(decode, donate_argnums=2).lower(params, tokens, cache, 5).compile().as_text()
    copies = re.findall(r"= f32\[([\d,]+)\]\S* (?:copy|transpose)\(", text)
    sizes = [math.prod(map(int, shape.split(","))) for shape in copies]
    assert max(sizes, default=0) < batch * model.kv_heads * 4096 * model.head_size
    # None is written twice. XLA may repeat one inside the slice of a layer, which computes only that layer.
    in_slices = re.findall(r" dynamic-update-slice\(.*\n *ROOT \S+ = \S+ dynamic-slice\(", text)
    assert text.count(" dynamic-update-slice(") - len(in_slices) == len(jax.tree.leaves(cache))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "architecture 'gpt2'"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "rope_type='yarn'"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"vocab_size": None}, "no 'vocab_size'"),
        ({"num_attention_heads": 0}, "num_attention_heads=0"),
        ({"num_hidden_layers": 3}, "no tensor 'model.layers.2"),
        ({"intermediate_size": 128}, r"gate_proj.weight' of shape \(96, 64\)"),
    ],
)
def test_unsupported_or_damaged_model_is_refused(tiny_llama, changes, message):
    with pytest.raises(ValueError, match=message):
        load_llama(tiny_llama(**changes))


def test_resnet_loader_refuses_another_architecture(tiny_llama):
    with pytest.raises(ValueError, match="architecture 'llama'"):
        load_resnet(tiny_llama())


def test_lengths_are_checked(tiny_llama):
    model, params = load_llama(tiny_llama())
    with pytest.raises(ValueError, match="301 tokens, but the context"):
        model.apply(params, np.zeros((1, 301), np.int32))
    with pytest.raises(ValueError, match="9 tokens, but the cache"):
        model.decode(params, TOKENS, model.new_cache(2, 8), 0)
    with pytest.raises(ValueError, match="9 tokens at position=2 do not fit in a cache of 10"):
        model.decode(params, TOKENS, model.new_cache(2, 10), 2)
    with pytest.raises(ValueError, match="Add a batch axis"):
        model.apply(params, TOKENS[0])


@pytest.mark.slow
def test_a_cache_of_one_head_is_updated_in_place(tiny_llama):
    model, params = load_llama(tiny_llama(max_position_embeddings=4096))
    model = dataclasses.replace(model, kv_heads=1)
    for layer in params["layers"]:
        layer |= {name: layer[name][..., :16] for name in ("k_proj", "k_proj_bias", "v_proj")}
    tokens, cache = TOKENS[:1, :1], model.new_cache(1, 4096)
    decode = jax.jit(model.decode, donate_argnums=2).lower(params, tokens, cache, 0).compile()
    assert not re.search(r"4096,16\]\S* copy\(", decode.as_text())
    for position in range(3):
        logits, cache = decode(params, TOKENS[:1, position : position + 1], cache, position)
    assert_close(logits, jax.jit(model.apply)(params, TOKENS[:1, :3])[:, -1])


def test_cache_for_another_batch_is_refused(tiny_llama):
    model, params = load_llama(tiny_llama())
    with pytest.raises(ValueError, match="2 sequences, but the cache is for 4"):
        model.decode(params, TOKENS, model.new_cache(4, 9), 0)


def test_bfloat16_weights(tiny_llama):
    model, params = load_llama(tiny_llama(), scan=True)
    narrow = jax.tree.map(lambda leaf: np.asarray(leaf).astype(jnp.bfloat16), params)
    wide = jax.tree.map(lambda leaf: leaf.astype(np.float32), narrow)
    got, _ = jax.jit(model.decode)(narrow, TOKENS, model.new_cache(2, 9), 0)
    assert_close(got, jax.jit(model.apply)(wide, TOKENS)[:, -1])


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_theta": float("nan")},
        {"rope_theta": "n/a"},
        {"rope_theta": 0},
        {"rope_scaling": "none"},
        {"rope_scaling": {"type": "dynamic"}, "rope_parameters": {"rope_type": "default"}},
        {"rope_parameters": {"full_attention": {"rope_theta": 5}}},
        {"rope_parameters": {"partial_rotary_factor": 0.5}},
        {"rms_norm_eps": "1e-5"},
        {"rms_norm_eps": -1},
        {"tie_word_embeddings": "false"},
        {"eos_token_id": "</s>"},
        {"eos_token_id": [[2]]},
        {"num_key_value_heads": 3},
        {"num_hidden_layers": True},
        {"head_dim": 15},
        {"attention_bias": False},
        {"is_causal": False},
        {"quantization_config": {"quant_method": "hqq"}},
        {"rope_scaling": {"type": "llama3", "factor": 8, "low_freq_factor": 4, "high_freq_factor": 4}},
        {"layer_types": ["sliding_attention"], "model_type": "qwen2", "use_sliding_window": True},
    ],
    ids=str,
)
def test_an_odd_setting_is_refused_with_its_file_and_key(tiny_llama, changes):
    with pytest.raises(ValueError, match=rf"config\.json has {next(iter(changes))}"):
        load_llama(tiny_llama(**changes))


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("text", ["", "[]", '{"a":' + "[" * 10**5], ids=["empty", "list", "deep"])
def test_unreadable_settings_are_named(tiny_llama, file, text):
    folder = tiny_llama()
    (folder / file).write_text(text)
    with pytest.raises(ValueError, match=f"{file}: it is not"):
        load_llama(folder)


def test_settings_take_precedence_as_in_transformers(tiny_llama):
    folder = tiny_llama(eos_token_id=2, rms_norm_eps=None, rope_parameters={"rope_theta": 7})
    model, _ = load_llama(folder)
    assert (model.stop_tokens, model.norm_epsilon, model.rope_theta) == ((2,), 1e-6, 7)
    (folder / "generation_config.json").write_text('{"eos_token_id": [3, 9]}', encoding="utf-8-sig")
    assert load_llama(folder)[0].stop_tokens == (3, 9)


@pytest.mark.parametrize("changes", [{"attention_bias": False}, {}, {"model_type": "mistral"}])
def test_biases_of_zeros_as_autogptq_saves_them_are_left_out(tiny_llama, changes):
    file = tiny_llama(**changes) / "model.safetensors"
    tensors = load_file(file)
    weights = {name: array for name, array in tensors.items() if name.endswith("proj.weight")}
    save_file(tensors | {name.replace("weight", "bias"): 0 * w[:, 0] for name, w in weights.items()}, file)
    assert not [name for name in load_llama(file)[1]["layers"][0] if name.endswith("bias")]


def test_tied_tables_are_one_unless_they_differ(tiny_llama):
    file = tiny_llama(tie_word_embeddings=True) / "model.safetensors"
    tensors = load_file(file)
    table = tensors.pop("model.embed_tokens.weight")
    for head, embedding, is_tied in [(table, table, True), (table, None, True), (-table, table, False)]:
        tables = {"lm_head.weight": head, "model.embed_tokens.weight": embedding}
        save_file(tensors | {name: each for name, each in tables.items() if each is not None}, file)
        params = load_llama(file)[1]
        assert ("lm_head" not in params) == is_tied
        np.testing.assert_array_equal(params["embed_tokens"], table)
        np.testing.assert_array_equal(params.get("lm_head", table), head)


def quantize_checkpoint(folder, method, is_shuffled, skip=()):
    """Replaces the projections by random codes, and returns a twin folder with their values as floats."""
    rng, floats = np.random.default_rng(0), load_file(folder / "model.safetensors")
    tensors, config = dict(floats), json.loads((folder / "config.json").read_text())
    for name in [
        name for name in floats if name.endswith(("proj.weight", "head.weight")) and name not in skip
    ]:
        outputs, inputs = tensors.pop(name).shape
        codes, zeros = rng.integers(0, 16, (outputs, inputs)), rng.integers(6, 10, (outputs, inputs // 32))
        scales = rng.uniform(0.01, 0.03, zeros.shape).astype(np.float16)
        groups = np.int32(rng.permutation(inputs) if is_shuffled else np.arange(inputs)) // 32
        floats[name] = np.ascontiguousarray((codes - zeros[:, groups]) * scales[:, groups], np.float32)
        parts = quantized_module(method, codes, scales, zeros, 4, groups)
        tensors |= {name.replace("weight", part): each for part, each in parts.items()}
    twin = folder.with_name("floats")
    twin.mkdir()
    settings = {"quantization_config": quantization_config(method, 4, 32)}
    for place, arrays, more in [(twin, floats, {}), (folder, tensors, settings)]:
        save_file(arrays, place / "model.safetensors")
        (place / "config.json").write_text(json.dumps(config | more))
    return twin


@pytest.mark.parametrize(
    ("method", "is_shuffled", "scan"),
    [
        ("gptq", True, True),
        pytest.param("gptq_v2", False, False, marks=pytest.mark.slow),
        pytest.param("awq", False, True, marks=pytest.mark.slow),
        pytest.param("compressed-tensors", True, False, marks=pytest.mark.slow),
    ],
)
def test_a_quantized_checkpoint_keeps_its_codes(tiny_llama, method, is_shuffled, scan, kernels_ran):
    folder = tiny_llama()
    plain, floats = load_llama(
        quantize_checkpoint(folder, method, is_shuffled, ["model.layers.1.mlp.up_proj.weight"])
    )
    model, params = load_llama(folder, scan=scan)
    layer = params["layers"] if scan else params["layers"][0]
    assert layer["k_proj"].bits == 4 and ("k_proj_order" in layer) == is_shuffled
    got = jax.jit(mj.accelerate(model.apply, backend="opencl"))(params, TOKENS)
    assert_close(got, jax.jit(plain.apply)(floats, TOKENS))


@pytest.mark.parametrize(
    ("changes", "windows"),
    [
        ({"model_type": "llama", "sliding_window": 4}, ()),
        ({"model_type": "mistral", "sliding_window": 4}, (4, 4)),
        ({"model_type": "mistral", "max_position_embeddings": 5000}, (4096, 4096)),
        ({"model_type": "mistral", "max_position_embeddings": 5000, "sliding_window": None}, ()),
        ({"model_type": "qwen2", "sliding_window": 4}, ()),
        (
            {"model_type": "qwen3", "sliding_window": 4, "use_sliding_window": True, "max_window_layers": 1},
            (300, 4),
        ),
    ],
)
def test_sliding_windows(tiny_llama, changes, windows):
    assert describe(Pretrained("test", tiny_llama(**changes))).model.windows == windows


def test_llama3_slows_the_long_wavelengths(tiny_llama):
    rope = {
        "rope_type": "llama3",
        "factor": 8,
        "low_freq_factor": 1,
        "high_freq_factor": 4,
        "rope_theta": 256,
    }
    model, _ = load_llama(tiny_llama(rope_scaling=rope | {"original_max_position_embeddings": 64}))
    # In 64 tokens, the pairs turn 10.2, 5.1, 2.55, 1.27, 0.64, ... times.
    np.testing.assert_allclose(model.rope_divisors, [1, 1, 1.7359, 4.8853, 8, 8, 8, 8], rtol=1e-4)


@pytest.mark.slow
def test_a_window_hides_earlier_tokens_also_when_accelerated(tiny_llama, kernels_ran):
    folder = tiny_llama(model_type="qwen2", use_sliding_window=True, sliding_window=3, max_window_layers=0)
    model, params = load_llama(folder, scan=True)
    small = mj.compress(model.apply, params, TOKENS, scheme=mj.Quant(4, method="minmax"))
    got, _ = jax.jit(mj.accelerate(model.decode, backend="opencl"))(small, TOKENS, model.new_cache(2, 16), 0)
    # Two layers reach back four tokens, and rotary embeddings depend only on distances.
    assert_close(got, jax.jit(model.apply)(mj.decompress(small), TOKENS[:, -5:])[:, -1])
