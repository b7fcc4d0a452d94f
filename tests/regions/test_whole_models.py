"""Models as people write them are one region each."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
from mnnjax.models import Llama
from support.model_checks import normal
from support.region_checks import check

pytestmark = pytest.mark.slow


class Convolutional(nn.Module):
    """A block of ResNet's and one of MobileNetV2's, with the other usual layers."""

    @nn.compact
    def __call__(self, x):
        def normed(x, *arguments, **options):
            return nn.BatchNorm(use_running_average=True)(nn.Conv(*arguments, use_bias=False, **options)(x))

        x = nn.max_pool(nn.relu(normed(x, 16, (7, 7), 2)), (3, 3), (2, 2), "SAME")
        x = nn.relu(x + normed(x, 16, (3, 3)))
        y = nn.relu6(normed(nn.relu6(normed(x, 64, (1, 1))), 64, (3, 3), feature_group_count=64))
        x = nn.GroupNorm(4)(nn.avg_pool(x + normed(y, 16, (1, 1)), (2, 2), (2, 2)))
        return nn.log_softmax(nn.Dense(64)(nn.elu(x).mean((1, 2))))


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.LayerNorm()(nn.Embed(40, 32)(tokens) + nn.Embed(12, 32)(jnp.arange(12)))
        x = nn.LayerNorm()(x + nn.MultiHeadDotProductAttention(2)(x, mask=(tokens > 0)[:, None, None]))
        return nn.RMSNorm()(x + nn.Dense(32)(nn.gelu(nn.Dense(64)(x), approximate=False)))


IMAGES, TOKENS = normal(1, 24, 24, 3), np.arange(24, dtype=np.int32).reshape(2, 12)[:, ::-1].copy()


@pytest.mark.parametrize(
    ("model", "x", "scheme"),
    [
        (Convolutional(), IMAGES, mj.Dense()),
        (Convolutional(), IMAGES, mj.Sparse(0.5)),
        (Encoder(), TOKENS, mj.Quant(4, method="minmax")),
    ],
    ids=["dense", "sparse", "encoder"],
)
def test_a_flax_model_is_one_region(model, x, scheme):
    variables = jax.tree.map(
        lambda leaf: normal(*leaf.shape), jax.eval_shape(model.init, jax.random.key(0), x)
    )
    if "batch_stats" in variables:
        variables["batch_stats"] = jax.tree.map(lambda leaf: leaf + 2, variables["batch_stats"])
    (line,), uploaded = check(model.apply, mj.compress(model.apply, variables, x, scheme=scheme), x)
    assert "ended by" not in line
    assert uploaded == x.nbytes


def test_int8_inputs_are_rounded_on_the_device():
    small, x = mj.pack_quant(normal(64, 64)), normal(3, 64)
    assert check(lambda w, x: jnp.sin(x) @ w, small, x, compute_dtype=jnp.int8)[1] == x.nbytes


@pytest.mark.parametrize(("scan", "capacity"), [(True, 16), (True, 9), (False, 16)])
def test_a_decoding_loop_is_one_region(scan, capacity):
    sizes = {
        "heads": 4,
        "kv_heads": 1,
        "head_size": 6 if capacity == 9 else 16,
    }  # 9 x 6 floats start no buffer
    model = Llama(layers=2, vocabulary=64, context=16, scan=scan, **sizes)
    heads, width = 4 * model.head_size, model.head_size
    shapes = {"q_proj": (64, heads), "k_proj": (64, width), "v_proj": (64, width), "o_proj": (heads, 64)}
    shapes |= dict.fromkeys(("gate_proj", "up_proj", "down_proj"), (64, 64))
    shapes |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (64,))
    layers = [
        {name: normal(*shape, seed=at + 9 * n) for at, (name, shape) in enumerate(shapes.items())}
        for n in (0, 1)
    ]
    layers = jax.tree.map(lambda *each: np.stack(each), *layers) if scan else layers
    params, token = {"embed_tokens": normal(64, 64), "norm": normal(64), "layers": layers}, np.int32([[3]])

    def generate(params, token):
        def step(state, position):
            logits, cache = model.decode(params, *state, position)
            return (logits.argmax(-1)[:, None], cache), logits

        return jax.lax.scan(step, (token, model.new_cache(1, capacity)), jnp.arange(5))[1]

    (line,), uploaded = check(
        generate, mj.compress(model.apply, params, token, scheme=mj.Quant(4, method="minmax")), token
    )
    assert "ended by" not in line
    assert uploaded == token.nbytes
