"""Models that others wrote, as their frameworks trace them."""

import collections
import os
import re
from unittest import mock

import jax
import numpy as np
import pytest

import mnnjax as mj
from support.model_checks import assert_close, normal

pytestmark = pytest.mark.real_model  # whose environment has torch


def ops_of(apply, params, *args):
    """Checks the model on the kernels, and counts its ops by what they fuse."""
    small = mj.compress(apply, params, *args, scheme=mj.Dense(winograd=False))
    fast = jax.jit(mj.accelerate(apply)).lower(small, *args).compile()
    assert_close(fast(small, *args), jax.jit(apply)(params, *args), 1e-4)  # the bounds of many layers add up
    reasons = (row.reason.split("runs as ")[-1].split(",")[0] for row in mj.summary(apply, small, *args))
    return collections.Counter(reasons), fast.as_text()


def test_keras_mobilenet_v2(kernels_ran):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    model = keras.applications.MobileNetV2((96, 96, 3), weights=None, classifier_activation=None)

    def drawn(seed, variable):
        value = normal(*variable.shape, seed=seed)
        if variable.name in ("gamma", "moving_variance"):
            return 1 + value * value
        return value * 4 / np.float32(np.sqrt(value.size / value.shape[-1]) if value.ndim > 1 else 4)

    groups = (model.trainable_variables, model.non_trainable_variables)
    params = [[drawn(*pair) for pair in enumerate(group)] for group in groups]
    ops, text = ops_of(lambda params, x: model.stateless_call(*params, x)[0], params, normal(2, 96, 96, 3))
    assert ops == {
        "conv + scale + bias + relu6": 18,
        "depthwise + scale + bias + relu6": 17,
        "conv + scale + bias": 7,
        "conv + scale + bias + residual": 10,
        "linear + bias": 1,
    }
    assert " convolution(" not in text


def through_torchax(model):
    import torch

    # torchax 0.0.13 lists the overloads for named tensors, which torch has dropped. No model calls them.
    find = torch._ops.OpOverloadPacket.__getattr__

    def find_or_invent(packet, key):
        return object() if re.search("[dD]imname|names", key) else find(packet, key)

    with mock.patch.object(torch._ops.OpOverloadPacket, "__getattr__", find_or_invent):
        import torchax
        import torchax.decompositions

    torch.manual_seed(0)
    states, call = torchax.extract_jax(model().eval())
    return lambda states, x: call(states, (x,)).last_hidden_state, dict(states)


def test_transformers_bert_through_torchax(kernels_ran):
    import transformers

    config = transformers.BertConfig(
        vocab_size=100, hidden_size=64, num_hidden_layers=2, num_attention_heads=2, intermediate_size=128
    )
    apply, params = through_torchax(lambda: transformers.BertModel(config, add_pooling_layer=False))
    ops, _ = ops_of(apply, params, np.arange(32, dtype=np.int32).reshape(2, 16))
    assert (ops["linear + bias + gelu"], ops["linear + bias + residual"]) == (2, 4)


def test_channels_first_resnet_through_torchax(kernels_ran):
    import transformers

    config = transformers.ResNetConfig(embedding_size=32, hidden_sizes=[128, 256], depths=[2, 1])
    apply, params = through_torchax(lambda: transformers.ResNetModel(config))
    ops, text = ops_of(apply, params, normal(2, 3, 64, 64))
    assert ops["conv + scale + bias + relu"] == 7 and ops["conv + scale + bias + residual + relu"] == 3
    # Images are transposed at the input, around the pooling and at the output, and not between layers.
    assert sum(" transpose(" in line and "f32[2," in line for line in text.splitlines()) <= 4
