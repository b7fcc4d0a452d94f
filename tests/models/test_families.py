"""Gemma 3 and Qwen3 with experts, from their files to compressed models that generate."""

import json

import jax
import numpy as np
import pytest

import mnnjax as mj
from mnnjax.models import compress_llama, load_generator, load_llama
from mnnjax.models.decoder.loading import open_checkpoint
from support.tiny_decoders import GEMMA3, QWEN3_MOE
from support.tiny_tokenizers import TEXT, tiny_tokenizer


def log_probabilities(model, params, tokens):
    return np.asarray(jax.nn.log_softmax(jax.jit(model.apply)(mj.decompress(params), tokens)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kind", "output"),
    [(GEMMA3, "sentencepiece", "out.gguf"), (QWEN3_MOE, "qwen2", "out")],
    ids=["gemma3", "qwen3_moe"],
)
def test_a_calibrated_model_generates_on_the_kernels(tiny_llama, tmp_path, family, kind, output, kernels_ran):
    folder = tiny_llama(tiny_tokenizer(kind), max_position_embeddings=48, **family | {"eos_token_id": None})
    (tmp_path / "text").write_text(TEXT * 8, "utf-8")
    result = compress_llama(folder, tmp_path / output, calibration=tmp_path / "text")
    generator = load_generator(tmp_path / output, backend="opencl")
    model, small = generator.model, generator.params
    tokens = np.int32([generator.encode(TEXT)[:48]])

    want, got = log_probabilities(*load_llama(folder), tokens), log_probabilities(model, small, tokens)
    kl = (np.exp(want) * (want - got)).sum(-1).mean()
    assert kl / 3 < result.kl < 3 * kl  # It was scored on another window of the same text.
    summary = mj.summary(model.decode, small, tokens[:, :1], model.new_cache(1, 48), 0)
    assert not any(row.is_unpacked for row in summary)
    packed = {name for name, value in small["layers"].items() if isinstance(value, mj.QuantResource)}
    assert len(packed) == 7 and "router" not in packed

    prompt = generator.encode(TEXT[:20])
    text, sequence = generator.generate(TEXT[:20], max_tokens=4), list(prompt)
    for _ in range(4):
        padded = np.int32([sequence + [0] * (48 - len(sequence))])
        sequence.append(int(log_probabilities(model, small, padded)[0, len(sequence) - 1].argmax()))
    assert text == "".join(generator.tokenizer.pieces(sequence[len(prompt) :], prompt))


@pytest.mark.parametrize(
    "changes",
    [
        {"final_logit_softcapping": 30} | GEMMA3,
        {"use_bidirectional_attention": True} | GEMMA3,
        {"mlp_only_layers": [0]} | QWEN3_MOE,
        {
            "num_experts_per_tok": 17,
            "num_experts": 16,
            "model_type": "qwen3_moe",
            "moe_intermediate_size": 96,
        },
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_an_unsupported_setting_is_refused_by_name(tiny_llama, changes):
    with pytest.raises(ValueError, match=rf"config\.json has {next(iter(changes))}"):
        load_llama(tiny_llama(**changes))


@pytest.mark.slow
def test_pruned_experts_generate(tiny_llama):
    generator = load_generator(tiny_llama(tiny_tokenizer("qwen2"), **QWEN3_MOE), mj.Sparse(0.5))
    assert generator.params["layers"]["up_experts"].stack_shape == (2, 16)
    prompt = generator.encode("the way")
    token = log_probabilities(generator.model, generator.params, np.int32([prompt]))[0, -1].argmax()
    assert generator.generate("the way", max_tokens=1) == "".join(generator.tokenizer.pieces([token], prompt))


def test_gemmas_token_for_images_needs_no_row(tiny_llama, tmp_path):
    folder = tiny_llama(tiny_tokenizer("sentencepiece"), **GEMMA3)
    # The model's four spare rows go to the tokens that Gemma's tokenizer always has.
    (folder / "tokenizer_config.json").write_text(json.dumps({"image_token": "<image>"}))
    model, params = load_llama(folder)
    assert open_checkpoint("test", folder).tokenizer().encode("<image>")[-1] == model.vocabulary
    mj.export_model(tmp_path / "a.gguf", model, params)
    tokenizers = [open_checkpoint("test", path).tokenizer() for path in (folder, tmp_path / "a.gguf")]
    assert tokenizers[0].encode(TEXT) == tokenizers[1].encode(TEXT)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kind"), [(GEMMA3, "sentencepiece"), (QWEN3_MOE, "qwen2")], ids=["gemma3", "qwen3_moe"]
)
def test_a_damaged_header_opens_or_is_refused(tiny_llama, tmp_path, family, kind):
    path, random, refused = tmp_path / "a.gguf", np.random.default_rng(0), 0
    mj.export_model(path, *load_llama(tiny_llama(tiny_tokenizer(kind), **family)))
    whole = path.read_bytes()
    settings, end = whole.index(b"tokenizer.ggml.tokens"), whole.rindex(b"blk.")
    for trial in range(300):
        damaged = bytearray(whole)
        damaged[random.integers(settings if trial % 2 else end)] = random.integers(256)
        path.write_bytes(damaged)
        try:
            checkpoint = open_checkpoint("test", path)
            checkpoint.tokenizer().encode(TEXT)
            next(checkpoint.read()[1])
        except ValueError as error:
            assert "a.gguf" in str(error)
            refused += 1
    assert refused > 100
