"""Strassen's recursion in plain JAX, and the rule for its depth."""

import jax
import jax.numpy as jnp
import numpy as np

# One level. Quadrants are numbered 11, 12, 21, 22. Product p multiplies the quadrants of the input
# summed with the signs INPUT_SIGNS[p] by those of the weight summed with WEIGHT_SIGNS[p], and is added
# to the quadrants of the result with OUTPUT_SIGNS[p].
INPUT_SIGNS = np.array(
    [[1, 0, 0, 1], [0, 0, 1, 1], [1, 0, 0, 0], [0, 0, 0, 1], [1, 1, 0, 0], [-1, 0, 1, 0], [0, 1, 0, -1]]
)
WEIGHT_SIGNS = np.array(
    [[1, 0, 0, 1], [1, 0, 0, 0], [0, 1, 0, -1], [-1, 0, 1, 0], [0, 0, 0, 1], [1, 1, 0, 0], [0, 0, 1, 1]]
)
OUTPUT_SIGNS = np.array(
    [[1, 0, 0, 1], [0, 0, 1, -1], [0, 1, 0, 1], [1, 0, 1, 0], [-1, 1, 0, 0], [0, 0, 0, 1], [1, 0, 0, 0]]
)

# Fitted to the CPU kernel: summing one element of an operand or of the result costs this many
# multiply-adds, times a growth for each level, which makes 7/4 as much data in smaller pieces.
_SUM_COST, _SUM_GROWTH = 15, 2.25
_WIDE_WEIGHT_COST = 2.5  # summed weights pass through memory, which AVX-512 does not make faster
_LEAST_SAVING = 0.06  # a smaller one is within the error of the fit
# A block of rows is read again for every few outputs, and each level gives it 7/2 times the summed inputs.
# Beyond this many per row it leaves the cache, which costs more than the level saves.
_CACHED_INPUTS = 32768


def worthwhile_depth(rows: int, inputs: int, outputs: int, deepest: int, wide_vectors: bool = False) -> int:
    """The cost rule: each level saves an eighth of the products, and pays for more sums."""
    sums = _SUM_COST * ((_WIDE_WEIGHT_COST if wide_vectors else 1) / max(rows, 1) + 1 / inputs + 1 / outputs)
    depths = [depth for depth in range(1, deepest + 1) if inputs * 3.5**depth <= _CACHED_INPUTS]
    times = [(7 / 8) ** depth + sums * _SUM_GROWTH**depth for depth in depths]
    return int(np.argmin([1 - _LEAST_SAVING, *times]))


def _signed_sums(signs: np.ndarray, terms: list[jax.Array]) -> list[jax.Array]:
    return [sum(int(sign) * term for sign, term in zip(row, terms, strict=True) if sign) for row in signs]  # type: ignore[misc]


def _quadrants(matrix: jax.Array) -> list[jax.Array]:
    """Halves the last two axes, padding odd sizes with a zero row or column."""
    padding = [(0, 0)] * (matrix.ndim - 2) + [(0, size % 2) for size in matrix.shape[-2:]]
    return [part for half in jnp.split(jnp.pad(matrix, padding), 2, -2) for part in jnp.split(half, 2, -1)]


def strassen_product(a: jax.Array, b: jax.Array, depth: int) -> jax.Array:
    """`a @ b` with `depth` levels of seven products. Each level's products form one batch."""
    if depth == 0:
        return jnp.matmul(a, b, precision="highest")
    left = jnp.stack(_signed_sums(INPUT_SIGNS, _quadrants(a)))
    right = jnp.stack(_signed_sums(WEIGHT_SIGNS, _quadrants(b)))
    c11, c12, c21, c22 = _signed_sums(OUTPUT_SIGNS.T, list(strassen_product(left, right, depth - 1)))
    return jnp.block([[c11, c12], [c21, c22]])[..., : a.shape[-2], : b.shape[-1]]
