"""The small calls that `mnnjax devices --check` runs, which between them reach every family of kernels.

Sizes are odd, so that the edges of tiles are reached.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mnnjax import pack_dense, pack_quant, pack_sparse, pack_strassen, prune
from mnnjax._ops.resource import Resource
from mnnjax._ops.sparse.blocks import BLOCK_HEIGHTS

IMAGE = (2, 13, 11, 37)  # the input of the samples that convolve


class Sample(NamedTuple):
    """A small call that reaches one family of kernels."""

    name: str
    resource: Resource
    input_shape: tuple[int, ...]  # Four axes call `conv`, two `linear`, and none `shared_gather`.
    options: Mapping[str, Any] = {}
    dtype: str = "float32"


def _dense(random: Callable[..., np.ndarray]) -> Iterator[Sample]:
    dense = pack_dense(random(3, 3, 37, 45), random(45), winograd=True)
    yield Sample("dense direct", dense, IMAGE, {"algorithm": "direct", "stride": 2, "activation": "relu"})
    yield Sample("dense winograd", dense, IMAGE, {"algorithm": "winograd"})
    yield Sample(
        "dense depthwise", pack_dense(random(3, 3, 1, 37), groups=37), IMAGE, {"algorithm": "depthwise"}
    )
    for dtype in (jnp.bfloat16, jnp.float16):
        narrow = pack_dense(random(259, 45), random(45), storage_dtype=dtype)
        yield Sample(f"dense {narrow.storage_dtype} gemv", narrow, (1, 259), {"algorithm": "gemv"})
        yield Sample(f"dense {narrow.storage_dtype} direct", narrow, (39, 259), {"algorithm": "direct"})


def _strassen(random: Callable[..., np.ndarray]) -> Iterator[Sample]:
    yield Sample("strassen", pack_strassen(random(256, 45), random(45), min_depth=2), (39, 256))


def _sparse(random: Callable[..., np.ndarray]) -> Iterator[Sample]:
    for height in BLOCK_HEIGHTS:
        pruned = prune(random(3, 3, 37, 45), 0.7, block_oc=height)
        yield Sample(f"sparse, blocks of {height}", pack_sparse(pruned, random(45), block_oc=height), IMAGE)
    kernel, matrix = prune(random(3, 3, 37, 45), 0.7), prune(random(256, 45), 0.7)
    yield Sample("sparse int8", pack_sparse(kernel, random(45), bits=8), IMAGE)
    yield Sample("sparse int8, few rows", pack_sparse(matrix, random(45), bits=8), (3, 256))
    yield Sample("sparse int8, input in bytes", pack_sparse(kernel, bits=8, input_range=(-3, 5)), IMAGE)


def _quant(random: Callable[..., np.ndarray]) -> Iterator[Sample]:
    rows = {"gemv": 1, "batched_gemv": 7, "gemm": 39, "dequant_gemm": 39, "strassen": 39}
    for bits in (4, 8):
        name, matrix = f"int{bits}", pack_quant(random(256, 45), random(45), bits=bits)
        for algorithm, count in rows.items():
            yield Sample(f"{name} {algorithm}", matrix, (count, 256), {"algorithm": algorithm})
        yield Sample(f"{name} direct", pack_quant(random(3, 3, 37, 45), random(45), bits=bits), IMAGE)
        yield Sample(f"{name} gather", matrix, ())
        yield Sample(f"{name}, int8 input", matrix, (7, 256), {"compute_dtype": jnp.int8})
        for layer, inputs in (("3x3", 40), ("RGB", 3)):
            kernel, options = pack_quant(random(3, 3, inputs, 21), bits=bits), {"compute_dtype": jnp.int8}
            yield Sample(f"{name} {layer}, int8 input", kernel, (1, 5, 6, inputs), options)
        for dtype in ("float16", "bfloat16"):
            yield Sample(f"{name}, {dtype} input", matrix, (16, 256), dtype=dtype)
    for bits in (3, 5):  # The spare bits of the stored words hold one more word at 3 bits, and three at 5.
        matrix = pack_quant(random(256, 45), random(45), bits=bits, storage_bits=bits)
        yield Sample(f"int{bits} planes gemv", matrix, (1, 256), {"algorithm": "gemv"})
        yield Sample(f"int{bits} planes gemm", matrix, (39, 256), {"algorithm": "dequant_gemm"})
        yield Sample(f"int{bits} planes, int8 input", matrix, (1, 256), {"compute_dtype": jnp.int8})
    for levels in ("nf4", "iq4"):  # NF4's levels are looked up as floats, and IQ4's as bytes.
        matrix = pack_quant(random(256, 45), random(45), levels=levels)
        yield Sample(f"{levels} gemv", matrix, (1, 256), {"algorithm": "gemv"})
        yield Sample(f"{levels} gemm", matrix, (39, 256), {"algorithm": "dequant_gemm"})
    yield Sample("iq4, int8 input", matrix, (7, 256), {"compute_dtype": jnp.int8})


def _integers(random: Callable[..., np.ndarray]) -> Iterator[Sample]:
    options: dict[str, Any] = {"bits": 7, "storage_bits": 8, "block_size": None, "symmetric": True}
    matrix = pack_quant(random(259, 45), random(45), **options)
    yield Sample("integer sums, int8 input", matrix, (39, 259), {"compute_dtype": jnp.int8})
    options |= {"bits": 8, "input_range": (-2, 3)}
    yield Sample(
        "integer sums, 3x3 on a grid", pack_quant(random(3, 3, 37, 45), random(45), **options), IMAGE
    )
    yield Sample(
        "integer sums, depthwise", pack_quant(random(3, 3, 1, 37), groups=37, **options), (1, 9, 10, 37)
    )


def samples(random: Callable[..., np.ndarray]) -> list[Sample]:
    """Returns the calls of every weight format, with weights from `random(*shape)`."""
    return [*_dense(random), *_strassen(random), *_sparse(random), *_quant(random), *_integers(random)]
