"""Unpacks the codes that files hold in fewer bits than a byte."""

import numpy as np

from mnnjax._formats.checked_file import Tensor


def signed(codes: np.ndarray, bits: int) -> np.ndarray:
    """Turns uint8 codes that count from 0 into int8 ones that count from -2^(bits-1)."""
    return (codes - np.uint8(1 << (bits - 1))).view(np.int8)


def unpack_fields(data: np.ndarray, count: int, width: int, *, high_first: bool) -> np.ndarray:
    """Returns the first `count` fields of `width` bits in each row of bytes."""
    if width == 8:
        return data[..., :count]
    if width in (1, 2, 4):
        shifts = range(8 - width, -1, -width) if high_first else range(0, 8, width)
        fields = np.stack([(data >> shift) & (2**width - 1) for shift in shifts], axis=-1)
        return fields.reshape(*data.shape[:-1], -1)[..., :count]
    bits = np.unpackbits(data, axis=-1, count=count * width, bitorder="big" if high_first else "little")
    fields = np.zeros((*data.shape[:-1], count), np.min_scalar_type(2**width - 1))
    for place in range(width) if high_first else reversed(range(width)):
        fields += fields + bits[..., place::width]
    return fields


def bit_fields(stream: Tensor, start: int, stop: int, width: int, *, high_first: bool) -> np.ndarray:
    """Reads fields `start` to `stop` of a byte stream that packs them `width` bits each."""
    first = start - start % 8  # every eighth field starts on a byte
    data = stream.rows(first * width // 8, -(-stop * width // 8)).read()
    return unpack_fields(data, stop - first, width, high_first=high_first)[start - first :]
