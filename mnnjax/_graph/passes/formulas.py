"""A normal form for element-wise functions of one variable, so that two spellings of one compare equal.

A formula is a polynomial in atoms: the variable, a clamp of it, and the tanh or erf of another formula.
Whatever floating point could compute otherwise than algebra does raises `NoFormula`: terms that cancel,
a factor of zero, and constants so large or small that a step could overflow.

For example, `x * sigmoid(x)` and `x / 2 * (1 + tanh(x / 2))` both become 0.5 x + 0.5 x tanh(0.5 x), since the
logistic function is restated as a tanh. That is the formula of "silu".
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from mnnjax._graph.neighbours import known_number
from mnnjax._jaxpr.function import Function, Node, Operand, Value
from mnnjax._jaxpr.primitives import Kind

Atom = tuple[Any, ...]  # ("clamp", low, high), ("tanh", terms) or ("erf", terms)
Term = tuple[tuple[Atom, ...], float]  # sorted factors, and their coefficient

_MOST_TERMS = 6
_COEFFICIENTS = (1e-3, 1e3)


class NoFormula(Exception):
    """An equation's result is not a formula that can be trusted."""


@dataclasses.dataclass(frozen=True)
class Formula:
    terms: tuple[Term, ...]

    @classmethod
    def sum_of(cls, terms: Iterable[Term]) -> "Formula":
        sums: dict[tuple[Atom, ...], float] = {}
        for factors, coefficient in terms:
            is_moderate = _COEFFICIENTS[0] <= abs(coefficient) <= _COEFFICIENTS[1]
            if not is_moderate or sums.get(factors, 0) * coefficient < 0:
                raise NoFormula
            sums[factors] = sums.get(factors, 0) + coefficient
        if len(sums) > _MOST_TERMS:
            raise NoFormula
        return cls(tuple(sorted(sums.items())))

    @classmethod
    def clamp(cls, low: float, high: float) -> "Formula":
        if not low <= high:
            raise NoFormula
        return cls((((("clamp", low, high),), 1.0),))

    def __add__(self, other: "Formula | float") -> "Formula":
        return Formula.sum_of(self.terms + _terms(other))

    def __mul__(self, other: "Formula | float") -> "Formula":
        pairs = itertools.product(self.terms, _terms(other))
        return Formula.sum_of((tuple(sorted(a + b)), p * q) for (a, p), (b, q) in pairs)

    __radd__, __rmul__ = __add__, __mul__

    @property
    def bounds(self) -> tuple[float, float] | None:
        """The bounds, if it is a clamp of the variable and nothing else."""
        match self.terms:
            case (((("clamp", low, high),), 1.0),):
                return low, high
        return None

    def clamped(self, low: float, high: float) -> "Formula":
        """Moves the clamp inwards: clamp(a x + b, low, high) = a clamp(x, ...) + b."""
        offset = dict(self.terms).get((), 0.0)
        match [term for term in self.terms if term[0]]:
            case [((("clamp", old_low, old_high),), slope)] if low <= high:
                low, high = sorted((bound - offset) / slope for bound in (low, high))
                inner = Formula.clamp(max(low, old_low), min(high, old_high)) * slope
                return inner + offset if offset else inner
        raise NoFormula

    def odd(self, name: str) -> "Formula":
        """The odd function `name` of this formula, with the sign taken out."""
        sign = math.copysign(1, self.terms[0][1])
        return Formula(((((name, (self * sign).terms),), sign),))

    def is_close(self, other: "Formula", tolerance: float) -> bool:
        """Whether the two differ only by the rounding of their constants."""
        return _is_close(self.terms, other.terms, tolerance)


def _terms(operand: Formula | float) -> tuple[Term, ...]:
    return operand.terms if isinstance(operand, Formula) else (((), operand),)


def _is_close(first: Any, second: Any, tolerance: float) -> bool:
    if isinstance(first, tuple) and isinstance(second, tuple):
        pairs = zip(first, second, strict=False)
        return len(first) == len(second) and all(_is_close(*pair, tolerance) for pair in pairs)
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=tolerance)
    return bool(first == second)


X = Formula.clamp(-math.inf, math.inf)


class Beyond(NamedTuple):
    """The predicate that the variable, perhaps clamped, is above or below a bound. It is false for NaN."""

    bounds: tuple[float, float]  # The variable has been clamped to these.
    bound: float
    is_above: bool


Symbol = Formula | Beyond | float


def logistic(formula: Formula) -> Formula:
    return (formula * 0.5).odd("tanh") * 0.5 + 0.5


def _compare(operands: Sequence[Symbol], is_greater: bool) -> Beyond:
    match operands:
        case (float() as bound, Formula() as formula):
            return _compare((formula, bound), not is_greater)
        case (Formula() as formula, float() as bound) if formula.bounds:
            return Beyond(formula.bounds, bound, is_greater)
    raise NoFormula


def _select(operands: Sequence[Symbol]) -> Formula:
    """`where(x < low, low, x)` is a clamp. `where(x > low, x, low)` is not, since it drops NaN."""
    match operands:
        case (Beyond((low, high), bound, is_above), Formula() as kept, float() as replacement):
            is_reached = kept.bounds and kept.bounds[0] <= bound <= kept.bounds[1]
            if is_reached and replacement == bound and low < bound < high:
                return kept.clamped(-math.inf, bound) if is_above else kept.clamped(bound, math.inf)
    raise NoFormula


_OF_ONE: dict[str, Callable[[Formula], Formula]] = {
    "erf": lambda x: x.odd("erf"),
    "erfc": lambda x: x.odd("erf") * -1.0 + 1.0,
    "logistic": logistic,
    "neg": lambda x: x * -1.0,
    "square": lambda x: x * x,
    "tanh": lambda x: x.odd("tanh"),
}


def _formula_of_body(body: Function, operands: Sequence[Symbol], dtypes: Sequence[Any]) -> Symbol:
    known: dict[Operand | None, Symbol] = dict(zip(body.inputs, operands, strict=True))

    def read(operand: Operand) -> Symbol:
        symbol = known.get(operand, known_number(operand.constant) if isinstance(operand, Value) else None)
        if symbol is None:
            raise NoFormula
        return symbol

    for node in body.nodes:
        known[node.outputs[0]] = formula_of(node, [read(operand) for operand in node.inputs], dtypes)
    return read(body.outputs[0])


def formula_of(node: Node, operands: Sequence[Symbol], dtypes: Sequence[Any]) -> Symbol:
    """Gives the result of a node that computes in one of `dtypes`.

    Derivatives come from the original equations, so what changes only those changes nothing here.
    """
    name = node.name
    if len(node.outputs) != 1 or node.has_effects:
        raise NoFormula
    if name in ("gt", "ge", "lt", "le"):
        return _compare(operands, name.startswith("g"))
    dtype = node.outputs[0].aval.dtype
    if dtype not in dtypes:
        raise NoFormula
    if name in ("custom_jvp_call", "custom_vjp_call") and node.bodies:
        return _formula_of_body(node.bodies[0], operands, dtypes)
    if name == "select_n":
        return _select(operands)
    if name in ("add", "mul", "max", "min"):
        operands = sorted(operands, key=lambda operand: not isinstance(operand, Formula))
    if name == "integer_pow":
        name, operands = "pow", [*operands, float(node.eqn.params["y"])]
    keeps_values = name == "convert_element_type" or node.kind & (Kind.COPY | Kind.STOP_GRADIENT)
    match name, *operands:
        case ("convert_element_type" | "broadcast_in_dim", float() as number):
            return float(dtype.type(number))
        case (_, Formula() as x) if keeps_values:
            return x
        case (_, Formula() as x) if name in _OF_ONE:
            return _OF_ONE[name](x)
        case ("add", Formula() as x, Formula() | float() as y):
            return x + y
        case ("mul", Formula() as x, Formula() | float() as y):
            return x * y
        case ("sub", Formula() | float() as x, Formula() as y):
            return y * -1.0 + x
        case ("sub", Formula() as x, float() as number):
            return x + -number
        case ("div", Formula() as x, float() as number) if number:
            return x * (1 / number)
        case ("pow", Formula() as x, 2.0 | 3.0 as power):
            return x * x * x if power == 3 else x * x
        case ("max", Formula() as x, float() as low):
            return x.clamped(low, math.inf)
        case ("min", Formula() as x, float() as high):
            return x.clamped(-math.inf, high)
        case ("clamp", float() as low, Formula() as x, float() as high):
            return x.clamped(low, high)
    raise NoFormula
