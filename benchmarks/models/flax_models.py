"""Five networks as users write them in Flax, with random weights. Nothing here knows of mnnjax."""

import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

RESNET_STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))  # width, blocks
ODD_RESNET_STAGES = (
    (40, 2),
    (72, 3),
    (152, 3),
    (296, 2),
)  # No width is a whole number of any engine's tiles.
# Expansion, channels, blocks, and the first block's stride.
MOBILENET_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)
HEAD_SIZE, EPSILON, PADDING_TOKEN = 64, 1e-5, 0

gelu = functools.partial(nn.gelu, approximate=False)
LayerNorm = functools.partial(nn.LayerNorm, epsilon=EPSILON)


class ConvNorm(nn.Module):
    features: int
    size: int = 1
    stride: int = 1
    groups: int = 1

    @nn.compact
    def __call__(self, x):
        geometry = (self.size, self.size), self.stride, self.size // 2
        x = nn.Conv(self.features, *geometry, feature_group_count=self.groups, use_bias=False, name="conv")(x)
        return nn.BatchNorm(use_running_average=True, epsilon=EPSILON, name="norm")(x)


class ResNet(nn.Module):
    stages: tuple[tuple[int, int], ...]

    @nn.compact
    def __call__(self, images):
        x = nn.relu(ConvNorm(self.stages[0][0], 7, 2, name="stem")(images))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, (width, blocks) in enumerate(self.stages):
            for block in range(blocks):
                name, stride = f"block{stage}_{block}", 2 if stage and not block else 1
                y = nn.relu(ConvNorm(width, name=f"{name}_reduce")(x))
                y = nn.relu(ConvNorm(width, 3, stride, name=f"{name}_spatial")(y))
                y = ConvNorm(4 * width, name=f"{name}_project")(y)
                if block == 0:
                    x = ConvNorm(4 * width, 1, stride, name=f"{name}_shortcut")(x)
                x = nn.relu(x + y)
        return nn.Dense(1000, name="head")(x.mean(axis=(1, 2)))


class MobileNetV2(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.relu6(ConvNorm(32, 3, 2, name="stem")(images))
        for stage, (expansion, channels, blocks, stride) in enumerate(MOBILENET_STAGES):
            for block in range(blocks):
                name, width = f"block{stage}_{block}", expansion * x.shape[-1]
                y = nn.relu6(ConvNorm(width, name=f"{name}_expand")(x)) if expansion > 1 else x
                y = nn.relu6(ConvNorm(width, 3, 1 if block else stride, width, name=f"{name}_spatial")(y))
                y = ConvNorm(channels, name=f"{name}_project")(y)
                x = x + y if block else y
        x = nn.relu6(ConvNorm(1280, name="top")(x))
        return nn.Dense(1000, name="head")(x.mean(axis=(1, 2)))


class BertLayer(nn.Module):
    @nn.compact
    def __call__(self, x, mask):
        attention = nn.MultiHeadDotProductAttention(x.shape[-1] // HEAD_SIZE, name="attention")
        x = LayerNorm(name="attention_norm")(x + attention(x, mask=mask))
        y = nn.Dense(x.shape[-1], name="down")(gelu(nn.Dense(4 * x.shape[-1], name="up")(x)))
        return LayerNorm(name="mlp_norm")(x + y)


class BertBase(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        positions = self.param("positions", nn.initializers.normal(), (512, 768))
        x = nn.Embed(30522, 768, name="words")(tokens) + positions[: tokens.shape[1]]
        x, mask = LayerNorm(name="norm")(x), (tokens != PADDING_TOKEN)[:, None, None, :]
        for layer in range(12):
            x = BertLayer(name=f"layer{layer}")(x, mask)
        return x


class WrittenOutAttention(nn.Module):
    @nn.compact
    def __call__(self, x):
        query, key, value = (
            nn.Dense(x.shape[-1], use_bias=name != "key", name=name)(x).reshape(*x.shape[:2], -1, HEAD_SIZE)
            for name in ("query", "key", "value")
        )
        weights = nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", query, key) / math.sqrt(HEAD_SIZE))
        mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, value)
        return nn.Dense(x.shape[-1], name="out")(mixed.reshape(x.shape))


class WhisperLayer(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = x + WrittenOutAttention(name="attention")(LayerNorm(name="attention_norm")(x))
        y = gelu(nn.Dense(4 * x.shape[-1], name="up")(LayerNorm(name="mlp_norm")(x)))
        return x + nn.Dense(x.shape[-1], name="down")(y)


class WhisperTinyEncoder(nn.Module):
    @nn.compact
    def __call__(self, spectrogram):
        x = gelu(nn.Conv(384, (3,), padding=1, name="conv1")(spectrogram))
        x = gelu(nn.Conv(384, (3,), 2, padding=1, name="conv2")(x))
        x = x + self.param("positions", nn.initializers.normal(), (1500, 384))
        for layer in range(4):
            x = WhisperLayer(name=f"layer{layer}")(x)
        return LayerNorm(name="norm")(x)


# Each network, and the shape of one input.
NETWORKS = {
    "resnet50": (ResNet(RESNET_STAGES), (224, 224, 3)),
    "odd_resnet": (ResNet(ODD_RESNET_STAGES), (184, 184, 3)),
    "mobilenet_v2": (MobileNetV2(), (224, 224, 3)),
    "bert_base": (BertBase(), (128,)),
    "whisper_tiny": (WhisperTinyEncoder(), (3000, 80)),
}


def example(name, batch, seed=0):
    rng, shape = np.random.default_rng(seed), (batch, *NETWORKS[name][1])
    if name != "bert_base":
        return rng.standard_normal(shape, np.float32)
    tokens = rng.integers(1, 30522, shape, np.int32)
    tokens[:, -2:] = PADDING_TOKEN  # so that an engine which ignores the mask is wrong
    return tokens


def random_variables(name):
    """Weights that keep activations near unit size. No gain is 1 and no bias 0, so none can be left out."""
    rng = np.random.default_rng(0)

    def draw(path, leaf):
        *_, owner, kind = (key.key for key in path)
        if kind in ("scale", "var"):
            # A trained branch adds little to its residual, and without that, rounding errors grow with depth.
            is_branch = kind == "scale" and "_project" in jax.tree_util.keystr(path) and "resnet" in name
            return (rng.random(leaf.shape, np.float32) / 2 + 0.75) * (0.3 if is_branch else 1)
        spread = 0.1 if kind in ("bias", "mean") else 1
        if kind == "kernel":
            inputs = leaf.shape[0] if owner in ("query", "key", "value") else math.prod(leaf.shape[:-1])
            spread = math.sqrt((1.5 if owner == "conv" else 1) / inputs)
        return spread * rng.standard_normal(leaf.shape, np.float32)

    shapes = jax.eval_shape(NETWORKS[name][0].init, jax.random.key(0), example(name, 1))
    return jax.tree.map_with_path(draw, shapes)
