"""Seeded random layers against float64, with guard pages around the buffers and NaN in scratch.

A test draws what selects a program once, and then many shapes and inputs for it.
Set RANDOM_TEST_SEED for other draws.
"""

import contextlib
import dataclasses
import math
import os
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
import opencl_ffi
from support.cases import convolve64, round_like
from support.guard_pages import guard_pages

SEED = int(os.environ.get("RANDOM_TEST_SEED", "0"))
DTYPES = ("float32", "float16", "bfloat16")
BYTE_RANGE = (-100 / 32, 155 / 32)
ACTIVATIONS = {
    None: lambda y: y,
    "relu": lambda y: np.maximum(y, 0),
    "relu6": lambda y: np.clip(y, 0, 6),
    (-1.0, 0.5): lambda y: np.clip(y, -1, 0.5),
    "gelu": lambda y: y * (1 + np.vectorize(math.erf)(y / 2**0.5)) / 2,
    "gelu_tanh": lambda y: y * (1 + np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y**3))) / 2,
    "silu": lambda y: y * (1 + np.tanh(y / 2)) / 2,
    "hard_swish": lambda y: y * np.clip(y + 3, 0, 6) / 6,
    "sigmoid": lambda y: (1 + np.tanh(y / 2)) / 2,
    "tanh": np.tanh,
}


@dataclasses.dataclass(frozen=True)
class Kind:
    variant: str
    algorithm: str
    shape: str  # "any", "3x3", "depthwise", "1x1", "few rows" or "one row"
    compute_dtype: str | None = None

    def __str__(self):
        return "-".join(str(each) for each in dataclasses.astuple(self) if each).replace(" ", "_")


KINDS = [
    Kind("dense", "direct", "any"),
    Kind("dense", "auto", "any", "float16"),
    Kind("dense", "depthwise", "depthwise"),
    Kind("dense", "winograd", "3x3"),
    Kind("strassen", "strassen", "1x1"),
    Kind("sparse", "direct", "any"),
    Kind("int4", "direct", "any"),
    Kind("int8", "auto", "depthwise", "int8"),
    Kind("int4", "strassen", "1x1"),
    Kind("int4", "gemv", "one row"),
    Kind("int8", "batched_gemv", "few rows"),
    Kind("int4", "gemm", "1x1"),
    Kind("int8", "dequant_gemm", "1x1"),
    Kind("int4", "auto", "few rows", "int8"),
    Kind("int8", "batched_gemv", "few rows", "int8"),
    Kind("int4", "gemm", "1x1", "int8"),
    Kind("int8", "auto", "any", "int8"),
]
KINDS_IN_PLANES = [
    Kind("planes", "direct", "any"),
    Kind("planes", "gemv", "one row"),
    Kind("planes", "auto", "few rows", "int8"),
    Kind("planes", "auto", "any", "int8"),
]
SPARSE_CODES = [Kind("sparse int8", "direct", "any"), Kind("sparse bytes", "auto", "any")]
SHORT = {("cpu", str(kind)) for kind in (KINDS[5], KINDS[-1])} | {("gpu", str(KINDS[2]))}
DRAWS = {"cpu": 8, "gpu": 2, "reference": 2}  # a new shape is a new program for the last two


class Draw:
    def __init__(self, *name):
        self.rng = np.random.default_rng([SEED, zlib.crc32(repr(name).encode())])

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def size(self, most):
        """Small, or around the edge of a vector, a tile or a block."""
        edge = self.pick(4, 8, 16, 64) * int(self.rng.integers(1, 5)) + self.pick(-1, 0, 0, 0, 1)
        return min(most, self.pick(edge, edge, int(self.rng.integers(1, most + 1)), self.pick(1, 2, 3, 5)))

    def device(self, family):
        real = opencl_ffi.current_device()
        if family == "gpu":
            platform = self.pick(real.platform, "AMD")
            return dataclasses.replace(real, is_gpu=True, shares_memory=False, platform=platform)
        return dataclasses.replace(real, vector_width=self.pick(real.vector_width, real.vector_width, 4, 16))

    def packing(self, kind):
        if kind.variant.startswith("sparse"):
            return {"block_oc": self.pick(1, 2, 4, 8)}
        if kind.variant == "planes":
            bits = self.pick(2, 3, 3, 5, 6, 7)
            return {"bits": bits, "storage_bits": bits, "scale_dtype": self.pick(jnp.float16, jnp.float32)}
        if kind.variant.startswith("int"):
            bits = self.pick(4, 4, 4, 3, 2) if kind.variant == "int4" else self.pick(8, 8, 8, 6, 5)
            storage_bits = 4 if bits <= 4 else 8
            return {
                "bits": bits,
                "storage_bits": storage_bits,
                "scale_dtype": self.pick(jnp.float16, jnp.float32),
            }
        if kind.variant == "strassen":
            return {"min_depth": self.pick(1, 2)}
        return {"winograd": kind.algorithm == "winograd", "storage_dtype": self.pick("float32", *DTYPES)}

    def geometry(self, shape):
        """The input's and the weight's shape, the groups, and the options of `conv` or None for `linear`."""
        pick = self.pick
        if shape in ("one row", "few rows") or (shape in ("1x1", "any") and pick(True, False, False)):
            rows = {"one row": 1, "few rows": int(self.rng.integers(1, 17))}.get(shape) or self.size(300)
            inputs = pick(self.size(300), self.size(300), 8 * self.size(700))
            return (rows, inputs), (inputs, self.size(100)), 1, None
        kernel = {"3x3": (3, 3), "1x1": (1, 1)}.get(shape) or pick(
            (3, 3), (3, 3), (1, 1), (1, 5), (4, 2), (7, 7)
        )
        groups, inputs, outputs = 1, self.size(150), self.size(70)
        if shape == "depthwise":
            groups, inputs, outputs = self.size(70), 1, pick(1, 1, 1, 2, 3)
        elif shape == "any" and pick(True, False, False):
            groups, inputs, outputs = pick(2, 3, 5), self.size(40), self.size(40)
        stride, dilation = (
            (1, 1) if shape == "3x3" else pick((1, 1), (1, 1), (2, 2), (1, 3)) for _ in range(2)
        )
        sides = tuple((int(low), int(high)) for low, high in self.rng.integers(-2, 4, (2, 2)))
        padding = pick("SAME", "VALID", sides, sides)
        cropped = [max(0, -low) + max(0, -high) for low, high in sides]
        image = [(k - 1) * d + c + self.size(14) for k, d, c in zip(kernel, dilation, cropped, strict=True)]
        options = {"stride": stride, "dilation": dilation, "padding": padding}
        return (
            (pick(1, 1, 2, 3), *image, groups * inputs),
            (*kernel, inputs, groups * outputs),
            groups,
            options,
        )

    def values(self, shape, flavour):
        normal = self.rng.standard_normal(shape, np.float32)
        return {
            "normal": normal,
            "positive": np.maximum(normal, 0),
            "flat": np.full(shape, self.rng.uniform(0.1, 2), np.float32),
            "outliers": normal * np.where(self.rng.random(shape) < 0.02, 50, 1).astype(np.float32),
        }[flavour]


def pack(draw, kind, weight, bias, groups, options):
    if kind.variant == "strassen":
        return mj.pack_strassen(weight, bias, **options)
    if kind.variant.startswith("sparse"):
        pruned = mj.prune(weight, draw.pick(0, 0.5, 0.9), groups=groups, **options)
        codes = {"sparse int8": {"bits": 8}, "sparse bytes": {"bits": 8, "input_range": BYTE_RANGE}}
        return mj.pack_sparse(pruned, bias, groups=groups, **options, **codes.get(kind.variant, {}))
    if kind.variant == "dense":
        return mj.pack_dense(weight, bias, groups=groups, **options)
    grid = {"block_size": draw.pick(64, 64, 32, 128, 21, 8, None), "symmetric": draw.pick(True, False, False)}
    return mj.pack_quant(weight, bias, groups=groups, **grid, **options)


def product64(x, weight, groups, options):
    if options is None:
        return np.asarray(x, np.float64) @ weight
    return convolve64(x, weight, groups=groups, **options)


def unread_pixels(shape, kernel, options):
    """Those that padding crops away, or that strides step over."""
    numbered = np.arange(1, shape[1] * shape[2] + 1).reshape(1, *shape[1:3], 1)
    each_tap = np.eye(math.prod(kernel)).reshape(*kernel, 1, -1)
    return ~np.isin(numbered, convolve64(numbered, each_tap, **options))


def check_layer(draw, kind, dtype, packing, activation, has_residual, backend):
    x_shape, weight_shape, groups, options = draw.geometry(kind.shape)
    flavours = [draw.pick("normal", "normal", "positive", "flat", "outliers") for _ in range(2)]
    print(x_shape, weight_shape, groups, options, flavours, flush=True)
    weight = draw.values(weight_shape, flavours[1]) / np.float32(math.prod(weight_shape[:-1]) ** 0.5)
    bias = draw.pick(None, draw.values(weight_shape[-1], "normal"))
    resource = pack(draw, kind, weight, bias, groups, packing)
    x = draw.values(x_shape, flavours[0]).astype(jnp.dtype(dtype))

    rounded = round_like(
        x, kind.compute_dtype and jnp.dtype(kind.compute_dtype), getattr(resource, "block_size", 0), groups
    )
    if resource.input_rounding:
        rounded = np.clip(np.rint(rounded * 32) / 32, *BYTE_RANGE)
    unpacked = np.asarray(jax.jit(mj.unpack)(resource), np.float64)
    before = product64(rounded, unpacked, groups, options) + (0 if bias is None else bias)
    residual = draw.values(before.shape, "normal").astype(x.dtype) if has_residual else None
    before += residual.astype(np.float64) if has_residual else 0
    expected = ACTIVATIONS[activation](before)
    if options is not None and not resource.input_rounding:  # On a grid, a NaN fills its whole image.
        x = np.where(unread_pixels(x_shape, weight_shape[:2], options), np.nan, x).astype(x.dtype)

    op, algorithm = (mj.linear if options is None else mj.conv), kind.algorithm
    call = {
        "activation": activation,
        "compute_dtype": kind.compute_dtype,
        "algorithm": algorithm,
        **(options or {}),
    }
    with contextlib.nullcontext() if backend == "reference" else guard_pages():
        layer = jax.jit(
            lambda x, resource, residual: op(x, resource, residual=residual, backend=backend, **call)
        )
        got = np.asarray(layer(x, resource, residual))

    assert (got.shape, got.dtype) == (expected.shape, x.dtype)
    precision, share = jnp.finfo(x.dtype), 1e-4 if algorithm in ("strassen", "winograd") else 2e-5
    bound = (
        share * np.abs(before).max()
        + 1e-7 * product64(np.abs(rounded), np.abs(unpacked), groups, options).max()
    )
    last_place = float(precision.eps) * 2 ** np.floor(
        np.log2(np.maximum(np.abs(expected), float(precision.tiny)))
    )
    np.testing.assert_array_less(np.abs(got.astype(np.float64) - expected), bound + last_place)


def _tests():
    for shift, family in enumerate(DRAWS):
        for index, kind in enumerate(KINDS + KINDS_IN_PLANES + SPARSE_CODES):
            marks = () if (family, str(kind)) in SHORT else pytest.mark.slow
            dtype = DTYPES[(index + shift + SEED) % 3]
            yield pytest.param(family, kind, dtype, marks=marks, id=f"{family}-{kind}-{dtype}")


@pytest.mark.parametrize(("family", "kind", "dtype"), list(_tests()))
def test_random_layers_match_float64(family, kind, dtype):
    draw = Draw(family, str(kind))
    device, packing = draw.device(family), draw.packing(kind)
    activation, has_residual = draw.pick(*ACTIVATIONS), draw.pick(True, False)
    print(device, packing, activation, has_residual)
    backend = "reference" if family == "reference" else "opencl"
    for _ in range(DRAWS[family]):
        with opencl_ffi.use_device(dataclasses.replace(device, compute_units=draw.pick(1, 1, 2, 3, 7))):
            check_layer(draw, kind, dtype, packing, activation, has_residual, backend)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["cpu", "gpu"])
@pytest.mark.parametrize("variant", ["int4", "int8", "planes"])
def test_random_gathers_match_the_table(family, variant):
    draw, kind = Draw(family, variant), Kind(variant, "gather", "1x1")
    device, packing, dtype = draw.device(family), draw.packing(kind), jnp.dtype(draw.pick(*DTYPES))
    for _ in range(6):
        count = draw.size(70)
        table = pack(draw, kind, draw.values((draw.size(300), count), "normal"), None, 1, packing)
        ids = draw.rng.integers(-count - 1, count + 1, draw.size(40), np.int32)
        with opencl_ffi.use_device(device), guard_pages():
            got = jax.jit(lambda *args: mj.shared_gather(*args, dtype=dtype, backend="opencl"))(ids, table)
            got = np.asarray(got, np.float64)
        rows = np.asarray(jax.jit(mj.unpack)(table), np.float64).T
        expected = np.where(((ids >= -count) & (ids < count))[:, None], rows[ids % count], np.nan)
        np.testing.assert_allclose(got, expected, rtol=float(jnp.finfo(dtype).eps), atol=1e-6)
