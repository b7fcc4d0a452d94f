"""A small model of stock Flax linen modules."""

import flax.linen as nn


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.Dense(16)(nn.gelu(nn.Dense(16)(x))), None


class Linen(nn.Module):
    @nn.compact
    def __call__(self, ids):
        embed = nn.Embed(20, 16)
        x = nn.relu(nn.Conv(16, (3,))(embed(ids)))
        x = nn.MultiHeadDotProductAttention(2, name="attention")(nn.LayerNorm()(x))
        blocks = nn.scan(
            nn.remat(LinenBlock), variable_axes={"params": 0}, split_rngs={"params": True}, length=2
        )
        return embed.attend(blocks(name="blocks")(x, None)[0])
