"""What the products that round as a model's own does should give, and the weights to try them on."""

import jax.numpy as jnp
import numpy as np

import mnnjax as mj
from mnnjax._ops.quant.levels import LEVELS
from support.cases import assert_within_bound

DTYPES = ("bfloat16", "float16", "float32")
# Between them, these have every width, and blocks that are shorter and longer than a k-tile.
QUANTIZATIONS = [
    {"bits": 2, "block_size": 64},
    {"bits": 3, "block_size": 128, "scale_dtype": jnp.float32},
    {"bits": 4, "block_size": 16},
    {"bits": 5, "block_size": 32, "symmetric": True},
    {"bits": 6, "block_size": 96},
    {"bits": 7, "block_size": None, "symmetric": True, "scale_dtype": jnp.float32},
    {"bits": 8, "block_size": 64},
    {"bits": 4, "levels": "nf4"},
]
# The staged kernel's: every width, both spans, both kinds of scale, and levels.
STAGED_QUANTIZATIONS = [
    *({"bits": bits} for bits in range(2, 9)),
    {"bits": 3, "block_size": 32, "symmetric": True},
    {"bits": 4, "block_size": 32, "scale_dtype": jnp.float32},
    {"bits": 5, "block_size": 96},
    {"bits": 8, "block_size": None, "symmetric": True},
    {"levels": "nf4"},
    {"levels": "iq4", "block_size": 32},
]


def layer(rows, inputs, outputs, dtype, options):
    rng = np.random.default_rng(0)
    x = jnp.asarray(rng.standard_normal((rows, inputs), np.float32), dtype)
    return x, mj.pack_quant(rng.standard_normal((inputs, outputs), np.float32), **options)


def as_operand(array, dtype):
    """Rounds to 16 bits, or to TF32 as kernels/gpu/tf32.h does."""
    array = np.ascontiguousarray(array, np.float32)
    if dtype != jnp.float32:
        return np.float64(array.astype(dtype))
    raised = array * np.float32(1 + np.log(2) / 2048)
    return np.float64((raised.view(np.uint32) & 0xFFFFE000).view(np.float32))


def _weight(resource, level_type=np.float32):
    """The kernels round `code * scale + offset` to float32 once, as float64 does here, and XLA may not."""
    arrays = {name: np.float64(array) for name, array in mj.canonical(resource).items()}
    codes = arrays["codes"][:, 0]
    if resource.levels:
        codes = np.float64(LEVELS[resource.levels].astype(level_type))[codes.astype(int) + 8]
    blocks = np.arange(codes.shape[1]) // resource.block_size
    return (codes * arrays["scale"][:, blocks] + arrays["offset"][:, blocks]).T * arrays["coefficient"]


def assert_product_of_rounded(got, x, resource):
    expected = as_operand(x, x.dtype) @ as_operand(_weight(resource), x.dtype)
    assert_within_bound(got.reshape(expected.shape), expected, np.abs(expected).max())


def assert_staged_product(got, x, resource):
    """The staged kernel keeps the bound of any op, except that it rounds levels to 16 bits.

    Codes in float16 are raised by 1024 in place of 128, so their sums lose 8 times as much. That is still a
    third of what rounding the weight to float16 may lose.
    """
    expected = np.float64(x) @ _weight(resource, jnp.bfloat16 if x.dtype == jnp.bfloat16 else np.float16)
    largest = np.abs(expected).max() * (8 if x.dtype == jnp.float16 else 1)
    # The bound has a floor, which tiny results would hide under.
    power = 2.0 ** -np.frexp(largest)[1] if largest < 1e-10 else 1.0
    assert_within_bound(
        np.asarray(got).reshape(expected.shape) * got.dtype.type(power), expected * power, largest * power
    )


def extreme_rows(dtype, tiny):
    """Yields rows, and a weight, that a sum could overflow or underflow on. The last has an outlier."""
    x, resource = layer(2, 256, 20, "float32", {"bits": 8})
    resource = mj.pack_quant(np.abs(mj.unpack(resource)) / 400, bits=8)
    for size in (1e37, tiny, np.where(np.arange(256) == 77, 1e4, 1)):
        yield jnp.asarray(np.abs(x) * np.float32(size), dtype), resource
