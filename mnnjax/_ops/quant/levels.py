"""The tables of 16 uneven levels that a 4-bit code may stand for. Each rises, and code -8 is its first."""

from typing import Any

import numpy as np

_NORMAL_QUANTILES = [
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941),
    *(0.7229568362236023, 1.0),
]
LEVELS = {
    "nf4": np.array(_NORMAL_QUANTILES, np.float32),  # QLoRA's NormalFloat, as bitsandbytes has it
    "iq4": np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32),
    # The floats E2M1 of MXFP4, doubled so that they are whole numbers, which the integer kernels take.
    "fp4": np.array([-12, -8, -6, -4, -3, -2, -1, 0, 0, 1, 2, 3, 4, 6, 8, 12], np.float32),
}


def check_levels(op: str, levels: Any, bits: int) -> str | None:
    if levels is not None and not (isinstance(levels, str) and levels in LEVELS):
        raise ValueError(f'{op}: levels={levels!r:.80} must be None, "nf4", "iq4" or "fp4".')
    if levels is not None and bits != 4:
        raise ValueError(f"{op}: levels={levels!r} has 16 levels, so it needs bits=4, not {bits}.")
    return levels


def are_integers(levels: str | None) -> bool:
    """Whether each code stands for an int8, as evenly spaced ones do."""
    return levels is None or bool((LEVELS[levels] % 1 == 0).all())


def as_byte_codes(codes: np.ndarray, levels: str) -> np.ndarray:
    """Turns signed 4-bit codes into the 8-bit codes that equal their levels, which must be integers."""
    return LEVELS[levels][codes + 8].astype(np.int8)
