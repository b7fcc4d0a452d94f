"""Logits against PyTorch's own layers, on the checkpoint's tensors as they are stored."""

import json

import jax
import numpy as np
import pytest

import mnnjax as mj
from mnnjax._formats.locating import locate
from mnnjax.models import load_llama, load_resnet

pytestmark = pytest.mark.real_model


def torch_weights(folder):
    from safetensors.torch import load_file

    return {name: tensor.double() for name, tensor in load_file(folder / "model.safetensors").items()}


def torch_resnet(folder, images):
    import torch
    from torch.nn import functional

    weights = torch_weights(folder)

    def conv_norm(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        names = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(weights[f"{norm}.{name}"] for name in names))

    x = conv_norm(torch.tensor(np.asarray(images, np.float64)).permute(0, 3, 1, 2), "conv1", "bn1", 2)
    x = functional.max_pool2d(x.relu(), 3, stride=2, padding=1)
    for block in sorted({name[:8] for name in weights if name.startswith("layer")}):
        stride, y = 2 if block in ("layer2.0", "layer3.0", "layer4.0") else 1, x
        convs = 3 if f"{block}.conv3.weight" in weights else 2
        for n in range(1, convs + 1):
            y = conv_norm(y, f"{block}.conv{n}", f"{block}.bn{n}", stride if n == convs - 1 else 1)
            y = y.relu() if n < convs else y
        if f"{block}.downsample.0.weight" in weights:
            x = conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + y).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"]).numpy()


def torch_llama(folder, tokens):
    import torch
    from torch.nn import functional

    weights, config = torch_weights(folder), json.loads((folder / "config.json").read_text())
    size = config["hidden_size"] // config["num_attention_heads"]
    frequencies = config["rope_theta"] ** -(torch.arange(0, size, 2).double() / size)
    turns = torch.exp(1j * torch.outer(torch.arange(tokens.shape[1]).double(), frequencies))

    def rotate(x):
        turned = torch.complex(*x.chunk(2, -1)) * turns
        return torch.cat([turned.real, turned.imag], -1)

    def linear(x, name):
        return functional.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def norm(x, name):
        return functional.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], config["rms_norm_eps"])

    x = functional.embedding(torch.tensor(tokens), weights["model.embed_tokens.weight"])
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (
            linear(h, f"{layer}.self_attn.{n}_proj").unflatten(-1, (-1, size)).transpose(1, 2) for n in "qkv"
        )
        h = functional.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
        x = x + linear(h.transpose(1, 2).flatten(2), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        h = functional.silu(linear(h, f"{layer}.mlp.gate_proj")) * linear(h, f"{layer}.mlp.up_proj")
        x = x + linear(h, f"{layer}.mlp.down_proj")
    head = "model.embed_tokens" if config["tie_word_embeddings"] else "lm_head"
    return linear(norm(x, "model.norm"), head).numpy()


def assert_close(got, want):
    """The oracle is float64. Dozens of float32 layers stay within the bound of one Winograd layer."""
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * np.abs(want).max())


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
def test_resnet(name, kernels_ran):
    model, params = load_resnet(name)
    images = model.normalize(np.random.default_rng(0).integers(0, 256, (2, 97, 128, 3), np.uint8))
    want = torch_resnet(locate(name), images)
    assert_close(jax.jit(model.apply)(params, images), want)
    small = mj.compress(model.apply, params, images, scheme=mj.Dense())
    assert_close(jax.jit(mj.accelerate(model.apply, backend="opencl"))(small, images), want)


def test_smollm2():
    name, tokens = "HuggingFaceTB/SmolLM2-135M", np.random.default_rng(0).integers(0, 49152, (1, 24))
    want = torch_llama(locate(name), tokens)
    model, params = load_llama(name, scan=True)
    assert_close(jax.jit(model.apply)(params, tokens), want)
    _, cache = jax.jit(model.decode)(params, tokens[:, :-1], model.new_cache(1, 32), 0)
    assert_close(jax.jit(model.decode)(params, tokens[:, -1:], cache, 23)[0], want[:, -1])


def test_untied_head_and_biases(tiny_llama):
    folder, tokens = tiny_llama(), np.arange(24).reshape(2, 12)
    model, params = load_llama(folder)
    assert_close(jax.jit(model.apply)(params, tokens), torch_llama(folder, tokens))
