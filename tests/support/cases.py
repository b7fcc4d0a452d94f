"""The table of cases that every back end must pass, and their float64 oracle."""

import dataclasses
import functools
import zlib

import jax
import jax.numpy as jnp
import numpy as np

import mnnjax as mj
from mnnjax._ops.convolution.geometry import Geometry
from mnnjax._ops.convolution.op import Convolution, convolution_operands


def pack_pruned(weight, bias=None, *, sparsity=0.7, block_oc=4, groups=1, **options):
    pruned = mj.prune(weight, sparsity, block_oc=block_oc, groups=groups)
    return mj.pack_sparse(pruned, bias, block_oc=block_oc, groups=groups, **options)


def pack_planes(weight, bias=None, *, bits=3, block_size=32, **options):
    return mj.pack_quant(weight, bias, bits=bits, storage_bits=bits, block_size=block_size, **options)


PACKERS = {
    "dense": mj.pack_dense,
    "winograd": functools.partial(mj.pack_dense, winograd=True),
    "strassen": functools.partial(mj.pack_strassen, min_depth=1),
    "sparse": pack_pruned,
    "sparse int8": functools.partial(pack_pruned, bits=8),
    "int4": functools.partial(mj.pack_quant, bits=4, block_size=32),
    "int8": functools.partial(mj.pack_quant, bits=8, block_size=32),
    "planes": pack_planes,
}


@dataclasses.dataclass
class Case:
    variant: str
    x: tuple  # NHWC, NWC, or [..., I] for a matrix
    weight: tuple
    pack: dict = dataclasses.field(default_factory=dict)
    call: dict = dataclasses.field(default_factory=dict)
    dtype: str = "float32"

    def __str__(self):
        options = [
            f"{key}={getattr(value, '__name__', value)}" for key, value in (self.pack | self.call).items()
        ]
        shapes = ["x".join(map(str, shape)) for shape in (self.x, self.weight)]
        return "-".join([self.variant, *shapes, *options, self.dtype]).replace(" ", "")

    def make(self):
        rng = np.random.default_rng(zlib.crc32(str(self).encode()))
        weight = rng.standard_normal(self.weight, np.float32)
        bias = rng.standard_normal(self.weight[-1], np.float32)
        x = jnp.asarray(rng.standard_normal(self.x, np.float32), self.dtype)
        return x, PACKERS[self.variant](weight, bias, **self.pack), bias

    @property
    def op(self):
        return mj.linear if len(self.weight) == 2 else mj.conv


def op_of(x, resource, geometry=None, **fields):
    """The op and operands behind a call on rows, or with `geometry` on images. `x` may be only a shape."""
    geometry = geometry or Geometry(len(x))
    shape = (geometry.batch, *geometry.image, resource.spec.in_channels)
    x = jax.ShapeDtypeStruct(shape, x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else x.reshape(shape)
    operands = convolution_operands(x, [resource])
    window = {name: getattr(geometry, name) for name in ("stride", "dilation", "padding")}
    return Convolution.of(operands, **window, **fields), operands


def round_like(x, compute_dtype, block_size, groups=1):
    x = np.asarray(x, np.float32)
    if compute_dtype != jnp.int8:
        return x if compute_dtype is None else x.astype(compute_dtype)
    rows = x.reshape(-1, x.shape[-1] // groups)
    rounded = np.empty(rows.shape)
    for start in range(0, rows.shape[1], block_size):
        block = rows[:, start : start + block_size]
        step = np.abs(block).max(axis=1, keepdims=True) / np.float32(127)
        rounded[:, start : start + block_size] = np.rint(block / np.where(step > 0, step, 1)) * step.astype(
            float
        )
    return rounded.reshape(x.shape)


def convolve64(x, weight, *, groups=1, stride=1, padding="SAME", dilation=1):
    """NHWC by HWIO, or NWC by WIO, as a plain sum over taps."""
    x, weight = np.asarray(x, np.float64), np.asarray(weight, np.float64)
    rank = x.ndim - 2
    stride, dilation = np.broadcast_to(stride, rank), np.broadcast_to(dilation, rank)
    spans = (np.array(weight.shape[:rank]) - 1) * dilation + 1
    if padding == "SAME":
        total = np.maximum((-(-np.array(x.shape[1:-1]) // stride) - 1) * stride + spans - x.shape[1:-1], 0)
        padding = [(each // 2, each - each // 2) for each in total]
    padding = [0 if padding == "VALID" else padding] * rank if isinstance(padding, int | str) else padding
    for axis, sides in enumerate(padding, start=1):
        low, high = np.broadcast_to(sides, 2)
        x = np.pad(x, [(max(low, 0), max(high, 0)) if each == axis else (0, 0) for each in range(x.ndim)])
        x = x.take(np.arange(max(-low, 0), x.shape[axis] - max(-high, 0)), axis)
    out = np.maximum((np.array(x.shape[1:-1]) - spans) // stride + 1, 0)
    y = np.zeros((len(x), *out, groups, weight.shape[-1] // groups))
    for tap in np.ndindex(weight.shape[:rank]):
        window = [
            slice(t * d, t * d + n * s, s) for t, d, n, s in zip(tap, dilation, out, stride, strict=True)
        ]
        pixels = x[(slice(None), *window)].reshape(*y.shape[:-1], weight.shape[-2])
        y += np.einsum("...gi,igo->...go", pixels, weight[tap].reshape(weight.shape[-2], groups, -1))
    return y.reshape(*y.shape[:-2], weight.shape[-1])


def oracle(x, resource, bias, *, activation=None, compute_dtype=None, algorithm=None, **geometry):
    """The float64 result, and the largest output before the activation."""
    x = round_like(x, compute_dtype, getattr(resource, "block_size", None), resource.groups).astype(float)
    weight = np.asarray(mj.unpack(resource), np.float64)
    if weight.ndim == 2:
        y = convolve64(x.reshape(1, -1, x.shape[-1]), weight[None], groups=resource.groups)
        y = y.reshape(*x.shape[:-1], weight.shape[1]) + bias
    else:
        y = convolve64(x, weight, groups=resource.groups, **geometry) + bias
    bounds = {None: (-np.inf, np.inf), "relu": (0, np.inf), "relu6": (0, 6)}.get(activation, activation)
    return np.clip(y, *bounds), np.abs(y).max(initial=0)


def assert_within_bound(got, expected, largest, algorithm="direct"):
    """The design's bound: a share of the largest output, plus a unit in the last place of the result."""
    share = 1e-4 if algorithm in ("strassen", "winograd") else 2e-5
    assert got.shape == expected.shape
    bound = share * largest + float(jnp.finfo(got.dtype).eps) * np.abs(expected)
    np.testing.assert_array_less(np.abs(np.asarray(got, np.float64) - expected), bound + 1e-30)


# input, weight, groups, options
_GEOMETRIES = [
    ((1, 5, 7, 1), (1, 1, 1, 1), 1, {}),
    ((2, 9, 11, 3), (7, 7, 3, 33), 1, {"stride": 2, "activation": "relu"}),
    ((1, 13, 7, 64), (3, 3, 64, 35), 1, {"activation": "relu6"}),
    ((3, 6, 5, 5), (3, 3, 5, 3), 1, {"padding": "VALID"}),
    ((1, 10, 12, 33), (3, 2, 33, 5), 1, {"dilation": (2, 3), "stride": (1, 2), "padding": ((2, 0), 3)}),
    ((2, 7, 6, 40), (1, 1, 40, 48), 1, {"stride": 2, "padding": 1, "activation": (-1.0, 0.5)}),
    ((1, 8, 8, 6), (3, 3, 6, 16), 1, {"padding": ((-1, 2), (1, -2))}),
    ((1, 6, 7, 12), (3, 3, 4, 27), 3, {}),
    ((2, 4, 5, 64), (1, 1, 32, 64), 2, {}),
    ((2, 9, 14, 37), (3, 3, 1, 37), 37, {"activation": "relu6"}),
    ((1, 11, 17, 32), (3, 3, 1, 32), 32, {"stride": 2}),
    ((1, 6, 9, 5), (2, 4, 1, 15), 5, {"dilation": 2}),
    ((2, 31, 10), (5, 10, 17), 1, {"stride": 3}),
    ((1, 30, 29, 24), (3, 3, 24, 40), 1, {}),
]
_MATRICES = [((1, 1), 3), ((147,), 33), ((3, 576), 5), ((2, 4, 130), 100), ((17, 96), 16), ((203, 300), 531)]


def _cases():
    for variant in ("dense", "sparse", "int4", "int8"):
        for x, weight, groups, options in _GEOMETRIES:
            yield Case(variant, x, weight, {"groups": groups}, options)
    for variant in ("dense", "strassen", "sparse", "int4", "int8"):
        for x, outputs in _MATRICES:
            yield Case(variant, x, (x[-1], outputs))
    for x, weight, groups, options in _GEOMETRIES:
        if weight[:2] == (3, 3) and groups == 1:
            yield Case("winograd", x, weight, {}, options | {"algorithm": "winograd"})
        if weight[-2] == 1 and groups > 1:
            yield Case("dense", x, weight, {"groups": groups}, options | {"algorithm": "direct"})
    yield Case("winograd", (2, 9, 10, 150), (3, 3, 150, 20), {}, {"algorithm": "winograd"})
    for depth in (1, 2, 3, 5):
        yield Case("strassen", (37, 75), (75, 83), {"min_depth": depth}, {"activation": "relu"})
    yield Case("strassen", (30, 1100), (1100, 40), {"min_depth": 2})
    for variant in ("dense", "strassen", "int4"):
        yield Case(
            variant, (2, 7, 6, 41), (1, 1, 41, 35), {}, {"stride": 2, "padding": 1, "algorithm": "strassen"}
        )
    for block_oc in (1, 2, 8):
        yield Case("sparse", (2, 9, 10, 19), (3, 3, 19, 43), {"block_oc": block_oc})
    for algorithm, rows in (
        ("gemv", 1),
        ("batched_gemv", 7),
        ("gemm", 38),
        ("dequant_gemm", 38),
        ("direct", 6),
    ):
        call = {"algorithm": algorithm}
        for variant in ("int4", "int8"):
            yield Case(variant, (rows, 576), (576, 50), {"block_size": 128}, call)
            yield Case(variant, (rows, 147), (147, 19), {"block_size": 21, "symmetric": True}, call)
            yield Case(
                variant, (rows, 200), (200, 33), {"block_size": 64}, call | {"compute_dtype": jnp.int8}
            )
        yield Case(
            "int4", (rows, 300), (300, 17), {"block_size": None, "bits": 3, "scale_dtype": jnp.float32}, call
        )
    for variant in ("int4", "int8"):
        yield Case(variant, (5, 147), (147, 19), {"block_size": 21}, {"compute_dtype": jnp.int8})
        yield Case(variant, (2, 300), (300, 19), {"block_size": None}, {"compute_dtype": jnp.int8})
    yield Case(
        "int4", (1, 3, 3, 40), (1, 1, 40, 20), {}, {"stride": 2, "padding": 1, "compute_dtype": jnp.int8}
    )
    yield Case("int4", (1, 5, 5, 80), (3, 3, 40, 8), {"groups": 2}, {"compute_dtype": jnp.int8})
    for variant in ("dense", "int4"):
        yield Case(variant, (16, 256), (256, 48), {}, {"compute_dtype": jnp.float16})
    for dtype in ("float16", "bfloat16"):
        for variant in ("dense", "sparse"):
            yield Case(variant, (1, 6, 7, 19), (3, 3, 19, 21), dtype=dtype)
        yield Case("int4", (3, 130), (130, 37), dtype=dtype)
    yield Case("int4", (40, 256), (256, 70), dtype="float16")
    yield Case("dense", (1, 6, 9, 21), (3, 3, 1, 21), {"groups": 21}, dtype="bfloat16")
    yield Case("winograd", (1, 6, 7, 19), (3, 3, 19, 21), {}, {"algorithm": "winograd"}, "float16")


def _narrow_cases():
    for dtype in (jnp.bfloat16, jnp.float16):
        pack = {"storage_dtype": dtype}
        yield Case("dense", (1, 1031), (1031, 37), pack, {"algorithm": "gemv"})
        yield Case("dense", (2, 5, 6, 33), (3, 3, 33, 19), pack, {"stride": 2})
    yield Case("dense", (7, 300), (300, 50), pack, {"algorithm": "batched_gemv"}, "bfloat16")
    pack = {"storage_dtype": jnp.bfloat16}
    yield Case("dense", (1, 6, 9, 37), (3, 3, 1, 37), pack | {"groups": 37})
    yield Case("winograd", (1, 6, 7, 70), (3, 3, 70, 21), pack, {"algorithm": "winograd"})
    yield Case("dense", (37, 75), (75, 83), pack, {"algorithm": "strassen"})


def _planes_cases():
    """test_planes.py has every width."""
    yield Case("planes", (1, 576), (576, 50), {"block_size": 64}, {"algorithm": "gemv"})
    yield Case("planes", (2, 5, 6, 37), (3, 3, 37, 19), {"bits": 5}, {"stride": 2})


def _sparse_code_cases():
    """test_sparse_bytes.py has the integer kernel."""
    yield Case("sparse", (1, 6, 7, 12), (3, 3, 4, 27), {"groups": 3, "bits": 8})
    yield Case("sparse", (3, 576), (576, 131), {"bits": 8})
    yield Case("sparse", (2, 5, 6, 70), (3, 3, 70, 93), {"bits": 8, "block_oc": 8}, {"stride": 2}, "bfloat16")


CASES = [*_cases(), *_narrow_cases(), *_planes_cases(), *_sparse_code_cases()]


def weight_with_zeros(bits, scale_dtype, **options):
    """A quantized weight of 512 inputs, and which of those meet only zeros.

    Zero lies on another code in each channel: the first, the last and some between. The steps' mantissas
    differ too.
    """
    rng = np.random.default_rng(0)
    zeros = np.linspace(0, 2**bits - 1, 20).round()
    codes = rng.integers(0, 2**bits, (512, 20))
    codes[0::64], codes[1::64], codes[5::64] = 0, 2**bits - 1, zeros
    weight = np.float32((codes - zeros) * rng.integers(8, 16, (8, 20)).repeat(64, axis=0)) / 2 ** (bits + 3)
    weight[64:128] = 0.25  # a block whose scale is zero
    resource = mj.pack_quant(weight, bits=bits, block_size=64, scale_dtype=scale_dtype, **options)
    meets_zeros = (np.asarray(mj.unpack(resource)) == 0).all(axis=1)
    assert meets_zeros.sum() == 7
    return resource, meets_zeros
