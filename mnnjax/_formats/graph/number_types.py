"""Keeps the type that a file gives a value apart from the type that it is held in.

Floats of 16 bits are computed in float32, and are rounded once: where the graph casts them, or gives them
out. Integers of 64 bits are held in 32, as JAX has them, for as long as they surely fit. Arithmetic that
could outgrow that runs in 64 bits, whatever `jax_enable_x64` says, and its result stays so wide.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._formats.graph.values import as_held, is_known, plain


class Typed(NamedTuple):
    """A value as it is held, and the type that it has in the file."""

    held: Any
    dtype: np.dtype

    @classmethod
    def of(cls, held: Any) -> "Typed":
        return cls(held, held.dtype)


def _is_half(dtype: np.dtype) -> bool:
    return dtype in (np.float16, jnp.bfloat16)


def _is_long(dtype: np.dtype) -> bool:
    return dtype in (np.int64, np.uint64)


def _working_type(dtype: np.dtype) -> np.dtype:
    return np.dtype("f4") if _is_half(dtype) else jax.dtypes.canonicalize_dtype(dtype)


def _may_be_large(held: Any) -> bool:
    """Whether JAX's own conversion to 32 bits could change an integer."""
    if not _is_long(held.dtype):
        return False
    return not is_known(held) or bool((held.astype(_working_type(held.dtype)) != held).any())


def allowing_64_bits(is_needed: bool) -> AbstractContextManager[Any]:
    return jax.enable_x64(is_needed or jax.enable_x64.value)


def as_type(held: Any, dtype: np.dtype) -> Any:
    if held.dtype == dtype:
        return held
    array, _, rebuild = as_held(held)
    with allowing_64_bits(8 in (held.dtype.itemsize, dtype.itemsize)), np.errstate(all="ignore"):
        return rebuild(array.astype(dtype))


def needs_64_bits(operands: Sequence[Typed], can_grow: bool) -> bool:
    """Whether an operator must run in 64 bits. `can_grow` says that its result may exceed its operands."""
    if all(is_known(operand.held) for operand in operands):  # as in working out a shape, also from doubles
        return not operands or any(operand.dtype.itemsize == 8 for operand in operands)
    return any(can_grow or _may_be_large(operand.held) for operand in operands if _is_long(operand.dtype))


def for_computing(value: Typed, in_64_bits: bool) -> Any:
    """The value in the type that an operator computes in."""
    keeps_width = in_64_bits and value.dtype.itemsize == 8
    return as_type(value.held, value.dtype if keeps_width else _working_type(value.dtype))


def typed_like(result: Any, operands: Sequence[Typed]) -> Typed:
    """Gives a result the file's type of the first operand that is computed in the same type."""
    alike = (operand.dtype for operand in operands if _working_type(operand.dtype) == result.dtype)
    return Typed(result, next(alike, result.dtype))


def cast(value: Typed, dtype: np.dtype) -> Typed:
    held = as_type(value.held, value.dtype) if _is_half(value.dtype) else value.held
    narrow = jax.dtypes.canonicalize_dtype(dtype)
    keeps_width = is_known(held) or (_is_long(dtype) and not np.can_cast(held.dtype, narrow))
    return Typed(as_type(held, dtype if keeps_width else narrow), dtype)


def as_array(value: Typed) -> jax.Array:
    """The value as a caller gets it: of its type as JAX has that, unless it may need all 64 bits."""
    held = cast(value, value.dtype).held
    with allowing_64_bits(_may_be_large(held)):
        return jnp.asarray(plain(held))
