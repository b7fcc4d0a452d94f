"""What the products that round as a model's own does should give, and the weights to try them on."""

import jax.numpy as jnp
import numpy as np

import mnnjax as mj
from support.cases import assert_within_bound

# Between them, these have every width, and blocks that are shorter and longer than a k-tile.
QUANTIZATIONS = [
    {"bits": 2, "block_size": 64},
    {"bits": 3, "block_size": 128, "scale_dtype": jnp.float32},
    {"bits": 4, "block_size": 16},
    {"bits": 5, "block_size": 32, "symmetric": True},
    {"bits": 6, "block_size": 96},
    {"bits": 7, "block_size": None, "symmetric": True, "scale_dtype": jnp.float32},
    {"bits": 8, "block_size": 64},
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


def assert_product_of_rounded(got, x, resource):
    """The kernels round `code * scale + offset` to float32 once, as float64 does here, and XLA may not."""
    arrays = {name: np.float64(array) for name, array in mj.canonical(resource).items()}
    blocks = np.arange(x.shape[1]) // resource.block_size
    weight = arrays["codes"][:, 0] * arrays["scale"][:, blocks] + arrays["offset"][:, blocks]
    expected = as_operand(x, x.dtype) @ as_operand(weight.T * arrays["coefficient"], x.dtype)
    assert_within_bound(got.reshape(expected.shape), expected, np.abs(expected).max())
