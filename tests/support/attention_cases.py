"""The table of attention's cases, and an oracle in float64 that shares no code with the product."""

import dataclasses

import jax.numpy as jnp
import numpy as np

import mnnjax as mj
from mnnjax._ops.tolerance import error_bound, mismatches

HIDDEN = np.float32(-0.7 * float(np.finfo(np.float32).max))


@dataclasses.dataclass(frozen=True)
class AttentionCase:
    queries: int
    keys: int
    heads: tuple[int, int] = (2, 2)
    features: tuple[int, int] = (16, 16)
    batch: int = 2
    bias: str | None = None  # the letters of "bnts" that it is not broadcast over
    mask: str | None = None  # likewise
    pattern: str = "random"
    lengths: tuple[int, ...] | None = None
    is_causal: bool = False
    scale: float | None = None
    dtype: str = "float32"

    def __str__(self):
        fields = dataclasses.fields(self)
        changed = [each.name for each in fields if getattr(self, each.name) != each.default]
        return " ".join(f"{name}={getattr(self, name)}" for name in changed)

    def make(self, seed=0):
        """The positional arguments and the keywords."""
        rng, sizes = np.random.default_rng(seed), (self.batch, self.heads[0], self.queries, self.keys)

        def normal(length, heads, features):
            return rng.standard_normal((self.batch, length, heads, features)).astype(jnp.dtype(self.dtype))

        def shape(letters):
            return [size if letter in letters else 1 for letter, size in zip("bnts", sizes, strict=True)]

        query = normal(self.queries, self.heads[0], self.features[0])
        key, value = (normal(self.keys, self.heads[1], features) for features in self.features)
        bias = None if self.bias is None else 3 * rng.standard_normal(shape(self.bias), np.float32)
        mask = None if self.mask is None else self._mask(rng, shape(self.mask))
        lengths = None if self.lengths is None else np.int32(self.lengths)
        options = {"scale": self.scale, "is_causal": self.is_causal, "key_value_seq_lengths": lengths}
        return (query, key, value, bias, mask), options

    def _mask(self, rng, shape):
        """Some rows see nothing."""
        keys, rows = np.arange(shape[-1]), (*shape[:-1], 1)
        first = rng.integers(self.keys // 4, self.keys // 2 + 1, rows)
        window = (keys >= first) & (keys < first + rng.integers(1, self.keys // 3 + 2, rows))
        scattered = rng.random(shape) < 0.6
        mask = {"random": scattered, "window": window, "holes": window & scattered}[self.pattern]
        mask.reshape(-1, shape[-1])[2::7] = False
        return mask


def oracle(
    query, key, value, bias=None, mask=None, *, scale=None, is_causal=False, key_value_seq_lengths=None
):
    query, key, value = (np.asarray(each, np.float64) for each in (query, key, value))
    key, value = (np.repeat(each, query.shape[2] // key.shape[2], axis=2) for each in (key, value))
    scores = np.einsum("btnh,bsnh->bnts", query, key) * (query.shape[-1] ** -0.5 if scale is None else scale)
    visible = np.ones(scores.shape, bool) & (True if mask is None else mask)
    if is_causal:
        visible &= np.tri(*scores.shape[2:], dtype=bool)
    if key_value_seq_lengths is not None:
        visible &= np.arange(key.shape[1]) < np.reshape(key_value_seq_lengths, (-1, 1, 1, 1))
    scores = np.where(visible, scores + (0 if bias is None else bias), HIDDEN)
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return np.einsum("bnts,bsnh->btnh", weights / weights.sum(-1, keepdims=True), value)


def assert_close(got, want):
    assert got.shape == want.shape
    wrong = mismatches(got, want, error_bound(np.asarray(want).astype(got.dtype), "direct"))
    assert not wrong.any(), f"{wrong.sum()} of {wrong.size} differ, first at {np.argwhere(wrong)[0]}"


# These share a few programs: float32, at most 32 features, and few rows only in threes.
QUICK = [
    AttentionCase(17, 9, (1, 1), (5, 3)),
    AttentionCase(40, 150, (4, 2), (24, 19), bias="nts", is_causal=True),
    AttentionCase(35, 290, mask="bnts", pattern="holes", scale=0.3),
    AttentionCase(20, 141, mask="ts", pattern="window", lengths=(141, 60)),
    AttentionCase(1, 300, (6, 2), (32, 24), lengths=(0, 77)),
    AttentionCase(3, 133, (3, 1), bias="bs", mask="bnts", pattern="holes"),
]

THOROUGH = [
    *(
        AttentionCase(queries, keys, (1, 1), batch=1)
        for queries in (10, 16, 33)
        for keys in (1, 7, 8, 132, 133)
    ),
    *(AttentionCase(rows, 70, (1, 1), (40, 40), mask="bts", pattern="window") for rows in (1, 2, 4, 5, 8)),
    AttentionCase(1, 4500, (3, 1), (64, 64), batch=1, mask="s", pattern="window"),
    AttentionCase(2, 1100, (4, 1), (36, 12), mask="bnts", bias="ns", pattern="holes", lengths=(700, 1100)),
    AttentionCase(1, 300, (3, 1), (6, 10), mask="bs", pattern="window"),
    AttentionCase(1, 64, (3, 1), (12, 12), is_causal=True),
    AttentionCase(300, 300, (3, 1), (64, 64), batch=1, is_causal=True),
    AttentionCase(50, 20, is_causal=True, lengths=(-3, 99)),
    AttentionCase(19, 70, features=(80, 136), mask="bs", bias=""),
    AttentionCase(19, 70, (4, 2), mask="nt", bias="t", scale=-2.0),
    *(
        AttentionCase(queries, 141, (3, 1), (16, 24), mask="bts", bias="n", dtype=dtype)
        for queries in (1, 21)
        for dtype in ("float16", "bfloat16")
    ),
]

# Few rows, with features in eights. The last two split their keys, and in those some rows see nothing.
DECODING = [
    AttentionCase(1, 70, (4, 1), (32, 24), lengths=(0, 50), dtype="bfloat16"),
    AttentionCase(2, 45, (3, 1), (24, 40), batch=1, bias="s", mask="ns", pattern="holes"),
    AttentionCase(1, 60, (2, 1), (40, 72), batch=1, mask="s", pattern="window", dtype="float16"),
    AttentionCase(4, 9, (2, 1), (8, 8), batch=1, is_causal=True, scale=-2.0),
    AttentionCase(1, 210, (1, 1), (8, 8), lengths=(0, 133)),
    AttentionCase(1, 400, (3, 1), (8, 8), batch=1, mask="ns", pattern="holes", dtype="bfloat16"),
]


def run_small_cases():
    """Every path through the kernels, at sizes that Oclgrind can bear."""
    for case in (
        AttentionCase(17, 21, (1, 1), (5, 3), batch=1, bias="ts", mask="ts", pattern="holes"),
        AttentionCase(1, 261, (3, 1), (8, 40), batch=1, bias="s", mask="ns", pattern="holes"),
        AttentionCase(1, 530, (2, 1), (36, 12), lengths=(0, 400), mask="ns", pattern="holes"),
        AttentionCase(9, 11, (2, 1), (9, 9), is_causal=True, lengths=(0, 99), dtype="bfloat16"),
    ):
        arrays, options = case.make()
        assert_close(mj.attention(*arrays, **options, backend="opencl"), oracle(*arrays, **options))
