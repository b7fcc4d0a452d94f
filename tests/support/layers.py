"""The ways of writing a layer that the ops take."""

import jax
import jax.numpy as jnp
from jax import lax


def einsum(equation):
    return lambda w, x: jnp.einsum(equation, x, w)


def conv(numbers, stride=1, padding="SAME", **options):
    return lambda w, x: lax.conv_general_dilated(
        x, w, (stride,) * (x.ndim - 2), padding, dimension_numbers=numbers, **options
    )


NHWC = ("NHWC", "HWIO", "NHWC")


# The function, the shapes of the weight and the input, and the layout to be found.
LAYERS = {
    "right": (lambda w, x: x @ w, (12, 5), (3, 12), "IO"),
    "left": (lambda w, x: w @ x, (5, 12), (12, 3), "OI"),
    "vector": (lambda w, x: w @ x, (5, 12), (12,), "OI"),
    "transposed": (lambda w, x: x @ w.T, (5, 12), (2, 3, 12), "OI"),
    "one output": (lambda w, x: x @ w, (12, 1), (3, 12), "IO"),
    "no rows": (lambda w, x: x @ w, (12, 5), (0, 12), "IO"),
    "heads": (einsum("btf,fhd->bhtd"), (12, 3, 4), (2, 5, 12), "IOO"),
    "from heads": (einsum("bdth,hdf->btf"), (3, 4, 6), (2, 4, 5, 3), "IIO"),
    "interleaved": (einsum("bic,aicd->dba"), (2, 3, 4, 5), (6, 3, 4), "OIIO"),
    "merged axes": (lambda w, x: x @ w.reshape(12, 5), (3, 4, 5), (2, 12), "IIO"),
    "shuffled parts": (
        lambda w, x: x @ w.reshape(3, 4, 2, 3).transpose(1, 0, 3, 2).reshape(12, 6),
        (12, 6),
        (2, 12),
        "IO",
    ),
    "transposing reshape": (lambda w, x: x @ lax.reshape(w, (12, 5), (1, 0)), (5, 12), (3, 12), "OI"),
    "transposing broadcast": (lambda w, x: x @ lax.broadcast_in_dim(w, (6, 5), (1, 0)), (5, 6), (3, 6), "OI"),
    "jit": (jax.jit(lambda w, x: jax.jit(jnp.dot)(x, jax.jit(jnp.transpose)(w))), (5, 12), (3, 12), "OI"),
    "vmap inside": (jax.vmap(lambda w, x: w @ x, (None, 1)), (5, 12), (12, 3), "OI"),
    "NHWC": (conv(NHWC, 2), (3, 2, 4, 6), (2, 7, 6, 4), "HWIO"),
    "NCHW": (conv(None, padding=((1, 0), (2, -1))), (6, 4, 3, 2), (2, 4, 7, 6), "OIHW"),
    "any order": (conv(("CWNH", "IWOH", "HCWN")), (4, 3, 6, 2), (4, 7, 2, 6), "IHOW"),
    "groups": (conv(NHWC, feature_group_count=2, rhs_dilation=(2, 1)), (3, 3, 2, 6), (1, 7, 6, 4), "HWIO"),
    "depthwise": (conv(NHWC, feature_group_count=4), (3, 3, 1, 8), (1, 5, 6, 4), "HWIO"),
    "1-D": (conv(("NCW", "OIW", "NWC"), 2), (6, 4, 3), (2, 4, 9), "OIW"),
    "1x1 as matrix": (lambda w, x: x @ w[0, 0], (1, 1, 12, 5), (3, 12), "IIIO"),
    "matrix as 1x1": (lambda w, x: conv(NHWC, 2)(w[None, None], x), (4, 6), (1, 5, 5, 4), "IO"),
    "transposed kernel": (
        lambda w, x: conv(NHWC)(w.transpose(2, 3, 1, 0), x),
        (6, 4, 3, 2),
        (1, 5, 5, 4),
        "OIHW",
    ),
    "upsampling": (lambda w, x: lax.conv_transpose(x, w, (2, 3), "SAME"), (3, 3, 4, 6), (1, 4, 4, 4), "HWIO"),
}
