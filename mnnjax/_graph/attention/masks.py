"""Takes a mask apart into conditions that must all hold, and turns those on a key's index into bounds.

Models spell one mask in many ways: `a & ~b`, `tril(ones) * a == 0`, `(1 - a) * -1e9`. All are element-wise
functions of a few boolean arrays and of constants, so each is run here on every combination of truth values.
If only one combination keeps a key, the mask is the conjunction of those values, whatever its spelling.

A condition that compares a key's index with integers of the row, as in `row - index < window`, is solved for
the index. It then takes one number for each row, rather than one for each score.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._graph.attention.walk import Labelled, Signed, Walk
from mnnjax._graph.axes import Axes
from mnnjax._jaxpr.function import Value

_DEEPEST, _MOST_CONDITIONS = 16, 12  # steps that are followed back, and the booleans of one truth table
_IN_NUMPY: dict[str, Callable[..., np.ndarray]] = {
    **dict.fromkeys(("convert_element_type", "stop_gradient"), np.asarray),
    **{"not": np.invert, "and": np.bitwise_and, "or": np.bitwise_or, "min": np.minimum, "max": np.maximum},
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "log": np.log},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "gt": np.greater},
    **{"le": np.less_equal, "ge": np.greater_equal},
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
}


class _TruthTable(NamedTuple):
    """An array as a function of some boolean ones. `results` has an axis of size 2 for each of them."""

    booleans: list[Labelled]
    results: np.ndarray

    def conditions(self, is_kept: np.ndarray) -> list[Signed] | None:
        """Returns what each boolean must be, if `is_kept` is true for just one of the results."""
        if np.count_nonzero(is_kept) != 1:
            return None
        truths = np.unravel_index(is_kept.argmax(), is_kept.shape)
        return [Signed(array, not truth) for array, truth in zip(self.booleans, truths, strict=True)]


def _known(array: Labelled) -> np.ndarray | None:
    constant = array.value.constant
    if constant is None or isinstance(constant, jax.core.Tracer):
        return None
    return np.asarray(constant, array.value.aval.dtype)


def _combined(name: str, tables: Sequence[_TruthTable], result: Labelled) -> _TruthTable | None:
    """Returns the table of a primitive's result, given those of its operands."""
    booleans, operands = [array for table in tables for array in table.booleans], list[np.ndarray]()
    for table in tables:
        operands = [operand.reshape(operand.shape + (1,) * table.results.ndim) for operand in operands]
        operands.append(table.results)
    if len(booleans) > _MOST_CONDITIONS:
        return None
    with np.errstate(all="ignore"):
        results = np.asarray(_IN_NUMPY[name](*operands)).astype(result.value.aval.dtype)
    # A boolean that is neither a conjunction nor the opposite of one is kept whole, as a single condition.
    is_tangled = result.dtype == "bool" and booleans and 1 not in (results.sum(), (~results).sum())
    return None if is_tangled else _TruthTable(booleans, results)


def _truth_table(walk: Walk, array: Labelled, depth: int = _DEEPEST) -> _TruthTable | None:
    if array.value.aval.size == 1 and (known := _known(array)) is not None:
        return _TruthTable([], known.reshape(()))
    if depth and (node := walk.maker(array.value, *_IN_NUMPY)):
        operands = walk.operands(array, node.name)
        found = (_truth_table(walk, operand, depth - 1) for operand in operands)
        tables = list(filter(None, itertools.takewhile(bool, found)))
        if len(tables) == len(operands) and (table := _combined(node.name, tables, array)):
            return table
    return _TruthTable([array], np.array([False, True])) if array.dtype == "bool" else None


def conditions_of(walk: Walk, mask: Signed) -> list[Signed]:
    """Returns booleans that all hold just where the mask does. They are usually far smaller than it."""
    table = _truth_table(walk, mask.array)
    return (table and table.conditions(table.results != mask.is_inverted)) or [mask]


def as_added_mask(walk: Walk, bias: Signed) -> tuple[list[Signed], float] | None:
    """Returns the conditions and the fill, if the bias is where(all(conditions), 0, fill)."""
    table = _truth_table(walk, bias.array)
    if table is None or not (conditions := table.conditions(table.results == 0)):
        return None
    fills = np.unique(-table.results if bias.is_inverted else table.results)
    fill = float(fills.sum())
    return (conditions, fill) if len(fills) == 2 and np.isfinite(max(fill, 0)) else None


class Sum(NamedTuple):
    """This is slope * (a key's index) + offset + the arrays, none of which depends on the key."""

    slope: int = 0
    offset: int = 0
    arrays: tuple[Signed, ...] = ()

    def plus(self, other: "Sum") -> "Sum":
        return Sum(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))  # type: ignore[operator]


def _all_sums(first: list[Sum], second: list[Sum]) -> list[Sum]:
    return [left.plus(right) for left, right in itertools.product(first, second)]


def _sums(walk: Walk, array: Labelled, is_negated: bool, depth: int = _DEEPEST) -> list[Sum]:
    """Writes the array, or its negative, as the largest of some sums. `abs` takes two. The list is empty if
    that is impossible, as it is for narrow and unsigned integers, which wrap around."""
    sign = -1 if is_negated else 1
    if array.dtype not in ("int32", "int64") or not depth:
        return []
    if not array.has(walk.keys):
        return [Sum(arrays=(Signed(array, is_negated),))]
    if iota := walk.maker(array.value, "iota"):
        axes = Axes((array.axes.dims[iota.eqn.params["dimension"]],))  # It is a broadcast of one `arange`.
        indices = np.arange(axes.shape[0], dtype=np.int32)
        return _sums(walk, Labelled(Value(jax.typeof(indices), indices), axes), is_negated)
    if tuple(array.axes.factors()) == walk.key_dim and (known := _known(array)) is not None:
        return [Sum(sign, sign * int(known.flat[0]))] if (np.diff(known.ravel()) == 1).all() else []
    node = walk.maker(array.value, "add", "sub", "neg", "abs", "convert_element_type")
    if node is None or (node.name == "abs" and is_negated):
        return []
    first, *others = walk.operands(array, node.name)
    sums = _sums(walk, first, is_negated != (node.name == "neg"), depth - 1)
    if node.name == "abs":
        return sums and (negated := _sums(walk, first, True, depth - 1)) and sums + negated
    for second in others:
        sums = sums and _all_sums(sums, _sums(walk, second, is_negated != (node.name == "sub"), depth - 1))
    return sums


def as_bounds(walk: Walk, condition: Signed) -> list[Sum]:
    """Returns sums of slope 1 or -1 that are all negative just where the condition holds, or else none."""
    node = walk.maker(condition.array.value, "lt", "le", "gt", "ge")
    if node is None:
        return []
    smaller, larger = walk.operands(condition.array, node.name)
    if (node.name in ("gt", "ge")) != condition.is_inverted:
        smaller, larger = larger, smaller
    sums = _all_sums(_sums(walk, smaller, False), _sums(walk, larger, True))
    if (node.name in ("le", "ge")) != condition.is_inverted:
        sums = _all_sums(sums, [Sum(offset=-1)])
    return sums if all(abs(bound.slope) == 1 and abs(bound.offset) < 2**30 for bound in sums) else []


def solved(bound: Sum, read: Callable[[Labelled], jax.Array]) -> jax.Array:
    """Returns the first index that a bound of slope -1 allows, or the first that one of slope 1 does not.

    With `rest` for all but the index, `rest - index < 0` starts at `rest + 1`, and `index + rest < 0` stops
    at `-rest`. A model may give the largest integer for a window that is open, so the sum saturates.
    """
    terms = [(read(array), is_negated) for array, is_negated in bound.arrays]
    is_stop = bound.slope == 1

    def total(dtype: type) -> jax.Array:
        signed = (-x.astype(dtype) if is_negated != is_stop else x.astype(dtype) for x, is_negated in terms)
        return sum(signed, jnp.asarray(-bound.offset if is_stop else bound.offset + 1, dtype))

    estimate = total(np.float32)
    return jnp.where(jnp.abs(estimate) < 2**30, total(np.int32), estimate.astype(np.int32))
