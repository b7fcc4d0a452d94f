"""Gemma 3 and Qwen3 with experts, from their files to compressed models that generate."""

import jax
import numpy as np
import pytest

import mnnjax as mj
from mnnjax.models import compress_llama, load_generator, load_llama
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
        {"num_experts_per_tok": 0} | QWEN3_MOE | {"num_experts_per_tok": 17},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_an_unsupported_setting_is_refused_by_name(tiny_llama, changes):
    with pytest.raises(ValueError, match=rf"config\.json has {next(iter(changes))}"):
        load_llama(tiny_llama(**changes))
