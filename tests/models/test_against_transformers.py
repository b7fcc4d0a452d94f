"""Small random decoders that Transformers builds, saves and runs."""

import copy

import jax
import numpy as np
import pytest

from mnnjax.models import load_llama

pytestmark = pytest.mark.real_model

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"num_hidden_layers": 3, "vocab_size": 40, "max_position_embeddings": 128}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA3 = {"head_dim": 16, "query_pre_attn_scalar": 10, "sliding_window": 5, "rope_local_base_freq": 30.0}
GEMMA3 |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
TOKENS = np.random.default_rng(0).integers(0, 40, (2, 20), np.int32)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 6}),
        ("mistral", {"sliding_window": 5}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"sliding_window": 5}),
        ("qwen2", {"sliding_window": 5, "use_sliding_window": True, "max_window_layers": 1}),
        ("qwen3", {"head_dim": 16, "attention_bias": True}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 4.0}}),
        (
            "gemma3_text",
            GEMMA3 | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
        ),
        (
            "gemma3_text",
            GEMMA3 | {"sliding_window": 500, "sliding_window_pattern": 2, "attention_bias": True},
        ),
        ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "head_dim": 16}),
        ("qwen3_moe", EXPERTS | {"num_experts": 48, "use_sliding_window": True, "sliding_window": 5}),
        ("gemma3", GEMMA3 | {"sliding_window_pattern": 3}),
    ],
)
def test_logits(tmp_path, architecture, settings):
    import torch
    import transformers

    torch.manual_seed(0)
    settings = copy.deepcopy(SIZES | settings)
    if architecture == "gemma3":
        settings = {"text_config": settings, "vision_config": VISION}
    config = transformers.AutoConfig.for_model(architecture, **settings)
    theirs = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, parameter in theirs.named_parameters():
            parameter.normal_(1 if "norm" in name else 0, 0.2)
        want = theirs(torch.tensor(TOKENS, dtype=torch.int64)).logits.numpy()
    theirs.save_pretrained(tmp_path)
    bound = 2e-5 * np.abs(want).max()

    model, params = load_llama(tmp_path)
    np.testing.assert_allclose(jax.jit(model.apply)(params, TOKENS), want, rtol=0, atol=bound)
    model, params = load_llama(tmp_path, scan=True)
    decode, cache = jax.jit(model.decode), model.new_cache(2, 24)
    for start in (0, 10):
        logits, cache = decode(params, TOKENS[:, start : start + 10], cache, start)
        np.testing.assert_allclose(logits, want[:, start + 9], rtol=0, atol=bound)
