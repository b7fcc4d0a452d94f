"""Codes of 2 to 8 bits in just that many, in memory and in files. kernels/planes.h reads the same scheme.

A *word* is four bytes with consecutive codes of one channel, each plus 2^(bits-1). A byte has as many whole
codes as fit, the first in its lowest bits. So one mask gives a kernel a code, or one code in each byte.

*Plane* p is bit p of all four bytes. At 3, 5, 6 and 7 bits, codes leave the top planes spare. Words then form
*groups*, whose last words are not stored: their planes fill the spare ones of the others, in order.

    bits               2   3   4   5   6   7   8
    codes per word    16   8   8   4   4   4   4
    words per group    1   4   1   8   4   8   1
    stored of those    1   3   1   5   3   7   1

Such a word is *joined* by shifting its planes into place and taking the xor, with no masks: at 3 or 6 bits
it is `w0 >> 6 ^ w1 >> 4 ^ w2 >> 2`. The shifts bring other codes along, so spare planes are stored xored
with those.
"""

import dataclasses
import functools
import math
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np

from mnnjax._ops.resource import ceil_div
from mnnjax._weight_spec import ArrayT

_BYTE_SHIFTS = np.arange(0, 32, 8, dtype=np.uint32)


@dataclasses.dataclass(frozen=True)
class Planes:
    bits: int

    @property
    def per_byte(self) -> int:
        return 8 // self.bits

    @property
    def per_word(self) -> int:
        return 4 * self.per_byte

    @property
    def used(self) -> int:
        """The planes that a word's own codes take."""
        return self.per_byte * self.bits

    @property
    def group_words(self) -> int:
        return 8 // math.gcd(self.used, 8)

    @property
    def group_stored(self) -> int:
        return self.group_words * self.used // 8

    def stored_words(self, steps: int) -> int:
        """Counts the words that hold `steps` codes. A last group that is short ends with its last word."""
        groups, rest = divmod(ceil_div(steps, self.per_word), self.group_words)
        return groups * self.group_stored + min(rest, self.group_stored)

    def _shifts(self, place: int) -> dict[int, int]:
        """Gives the stored words that hold planes of a group's word at `place`, each with its right shift."""
        highest = (place - self.group_stored + 1) * self.used
        shifts = {stored: highest - stored * (8 - self.used) for stored in range(self.group_stored)}
        return {stored: shift for stored, shift in shifts.items() if 0 < shift < 8}

    def _join(self, groups: ArrayT, place: int) -> ArrayT:
        """Joins one word of each uint32[..., words] group. The result's spare planes mean nothing."""
        shifted = (groups[..., stored] >> shift for stored, shift in self._shifts(place).items())
        return functools.reduce(operator.xor, shifted)

    def pack(self, codes: np.ndarray) -> np.ndarray:
        """Packs int8[n, steps] as little-endian uint32[n, stored words]. Fields past the last code are 0."""
        rows, steps = codes.shape
        groups = ceil_div(steps, self.group_words * self.per_word)
        fields = np.zeros((rows, groups * self.group_words * self.per_word), np.uint8)
        np.add(codes.view(np.uint8), np.uint8(2 ** (self.bits - 1)), out=fields[:, :steps])
        merged = neighbours = fields.view(f"<u{self.per_byte}")
        for place in range(1, self.per_byte):
            merged = merged | neighbours >> place * (8 - self.bits)
        words = merged.astype(np.uint8, copy=False).view("<u4").reshape(rows, groups, self.group_words)
        own = (2**self.used - 1) * 0x01010101
        for place in range(self.group_stored, self.group_words):
            wanted = (words[..., place] ^ self._join(words, place)) & own
            for stored, shift in self._shifts(place).items():
                words[..., stored] |= wanted << shift & (0xFFFFFFFF ^ own)
        return words[..., : self.group_stored].reshape(rows, -1)[:, : self.stored_words(steps)]

    def _all_words(self, stored: ArrayT) -> ArrayT:
        """Adds the joined words to the stored ones. It takes and gives uint8[n, words, 4]."""
        xp: Any = np if isinstance(stored, np.ndarray) else jnp
        rows, count = stored.shape[0], ceil_div(stored.shape[1], self.group_stored)
        padded = xp.pad(stored, ((0, 0), (0, -stored.shape[1] % self.group_stored), (0, 0)))
        # A view of another type cannot be exported with a symbolic shape.
        whole = padded.view("<u4") if xp is np else (padded << _BYTE_SHIFTS).sum(axis=-1, dtype=np.uint32)
        groups = whole.reshape(rows, count, self.group_stored)
        joined: list[Any] = [
            self._join(groups, place)[..., None] for place in range(self.group_stored, self.group_words)
        ]
        words = xp.concatenate([groups, *joined], axis=2).reshape(rows, count * self.group_words, 1)
        return words.view(np.uint8) if xp is np else (words >> _BYTE_SHIFTS).astype(np.uint8)

    def fields(self, stored: ArrayT, steps: int) -> ArrayT:
        """The codes plus their bias, as uint8[n, steps], from the stored words as uint8[n, words, 4]."""
        words = self._all_words(stored) if self.group_words > 1 else stored
        count, shifts = words.shape[1] * self.per_word, np.arange(0, self.used, self.bits, dtype=np.uint8)
        if self.bits == 8:
            fields = words
        elif isinstance(words, np.ndarray):  # NumPy is slow along a short last axis.
            fields = np.stack([words >> shift & 2**self.bits - 1 for shift in shifts], axis=-1)
        else:  # On a GPU, stacking is slower.
            fields = words[..., None] >> shifts & 2**self.bits - 1
        return fields.reshape(words.shape[0], count)[:, :steps]

    def unpack(self, stored: np.ndarray, steps: int) -> np.ndarray:
        """The inverse of `pack`. It takes the words or their bytes."""
        words = np.ascontiguousarray(stored).view(np.uint8).reshape(len(stored), -1, 4)
        return (self.fields(words, steps) - np.uint8(2 ** (self.bits - 1))).view(np.int8)
