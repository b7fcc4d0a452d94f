"""GGUF's quantized block types. Each decoder takes uint8[blocks, bytes] and requantizes nothing."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mnnjax._formats.bit_fields import signed
from mnnjax._formats.contents import Blocks, mxfp4_blocks
from mnnjax._ops.quant.grid import Grid


def _half(data: np.ndarray, start: int) -> np.ndarray:
    return data[:, start : start + 2].view("<f2").astype(np.float32)


def _fields(data: np.ndarray, width: int, run: int) -> np.ndarray:
    """Unpacks runs of `run` bytes: first the lowest `width` bits of each byte, then the next, and so on."""
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    return ((data.reshape(len(data), -1, 1, run) >> shifts) & (2**width - 1)).reshape(len(data), -1)


def _from_minimum(codes: np.ndarray, bits: int, scale: np.ndarray, minimum: np.ndarray) -> Blocks:
    return Blocks(signed(codes, bits), scale, minimum + 2 ** (bits - 1) * scale)


def _five_bits(data: np.ndarray) -> np.ndarray:
    return _fields(data[:, 4:], 4, 16) | _fields(data[:, :4], 1, 1) << 4


def _q4_0(data: np.ndarray) -> Blocks:
    return Blocks(signed(_fields(data[:, 2:], 4, 16), 4), _half(data, 0))


def _q4_1(data: np.ndarray) -> Blocks:
    return _from_minimum(_fields(data[:, 4:], 4, 16), 4, _half(data, 0), _half(data, 2))


def _q5_0(data: np.ndarray) -> Blocks:
    return Blocks(signed(_five_bits(data[:, 2:]), 5), _half(data, 0))


def _q5_1(data: np.ndarray) -> Blocks:
    return _from_minimum(_five_bits(data[:, 4:]), 5, _half(data, 0), _half(data, 2))


def _q8_0(data: np.ndarray) -> Blocks:
    return Blocks(data[:, 2:].view(np.int8), _half(data, 0))


def _q2_k(data: np.ndarray) -> Blocks:
    scale, minimum = _half(data, 80) * (data[:, :16] & 15), -_half(data, 82) * (data[:, :16] >> 4)
    return _from_minimum(_fields(data[:, 16:80], 2, 32), 2, scale, minimum)


def _q3_k(data: np.ndarray) -> Blocks:
    codes = _fields(data[:, 32:96], 2, 32) | _fields(data[:, :32], 1, 32) << 2
    factors = _fields(data[:, 96:104], 4, 8) | _fields(data[:, 104:108], 2, 4) << 4
    return Blocks(signed(codes, 3), _half(data, 108) * signed(factors, 6))


def _six_bit_factors(data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The 8 scales and minima of Q4_K or Q5_K. The last 4 of each keep their top bits above the first 4."""
    scales, minima, rest = data[:, 4:8], data[:, 8:12], data[:, 12:16]
    return (
        _half(data, 0) * np.hstack([scales & 63, rest & 15 | scales >> 6 << 4]),
        -_half(data, 2) * np.hstack([minima & 63, rest >> 4 | minima >> 6 << 4]),
    )


def _q4_k(data: np.ndarray) -> Blocks:
    return _from_minimum(_fields(data[:, 16:], 4, 32), 4, *_six_bit_factors(data))


def _q5_k(data: np.ndarray) -> Blocks:
    codes = _fields(data[:, 48:], 4, 32) | _fields(data[:, 16:48], 1, 32) << 4
    return _from_minimum(codes, 5, *_six_bit_factors(data))


def _q6_k(data: np.ndarray) -> Blocks:
    codes = _fields(data[:, :128], 4, 64) | _fields(data[:, 128:192], 2, 32) << 4
    return Blocks(signed(codes, 6), _half(data, 208) * data[:, 192:208].view(np.int8))


def _q8_k(data: np.ndarray) -> Blocks:
    return Blocks(data[:, 4:260].view(np.int8), data[:, :4].view("<f4"))


def _iq4_xs(data: np.ndarray) -> Blocks:
    factors = _fields(data[:, 4:8], 4, 1) | _fields(data[:, 2:4], 2, 1) << 4
    return Blocks(signed(_fields(data[:, 8:], 4, 16), 4), _half(data, 0) * signed(factors, 6))


def _mxfp4(data: np.ndarray) -> Blocks:
    return mxfp4_blocks(_fields(data[:, 1:], 4, 16), data[:, :1])


class BlockType(NamedTuple):
    name: str
    weights: int
    nbytes: int
    grid: Grid
    decode: Callable[[np.ndarray], Blocks]


# Products of two stored scales, and offsets moved to the middle code, need float32 to stay exact.
_F16, _F32 = np.dtype(np.float16), np.dtype(np.float32)
BLOCK_TYPES = {
    2: BlockType("Q4_0", 32, 18, Grid(4, 32, True, _F16), _q4_0),
    3: BlockType("Q4_1", 32, 20, Grid(4, 32, False, _F32), _q4_1),
    6: BlockType("Q5_0", 32, 22, Grid(5, 32, True, _F16), _q5_0),
    7: BlockType("Q5_1", 32, 24, Grid(5, 32, False, _F32), _q5_1),
    8: BlockType("Q8_0", 32, 34, Grid(8, 32, True, _F16), _q8_0),
    10: BlockType("Q2_K", 256, 84, Grid(2, 16, False, _F32), _q2_k),
    11: BlockType("Q3_K", 256, 110, Grid(3, 16, True, _F32), _q3_k),
    12: BlockType("Q4_K", 256, 144, Grid(4, 32, False, _F32), _q4_k),
    13: BlockType("Q5_K", 256, 176, Grid(5, 32, False, _F32), _q5_k),
    14: BlockType("Q6_K", 256, 210, Grid(6, 16, True, _F32), _q6_k),
    15: BlockType("Q8_K", 256, 292, Grid(8, 256, True, _F32), _q8_k),
    20: BlockType("IQ4_NL", 32, 18, Grid(4, 32, True, _F16, levels="iq4"), _q4_0),
    23: BlockType("IQ4_XS", 256, 136, Grid(4, 32, True, _F32, levels="iq4"), _iq4_xs),
    39: BlockType("MXFP4", 32, 17, Grid(4, 32, True, _F32, levels="fp4"), _mxfp4),
}
