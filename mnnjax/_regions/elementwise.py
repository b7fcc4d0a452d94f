"""Element-wise primitives as C expressions, with XLA's results at NaN, overflow and division by zero."""

from typing import Any

import numpy as np

from mnnjax._jaxpr.primitives import Equation
from mnnjax._regions.arrays import Array, formula
from mnnjax._regions.code import TYPES, Code, is_float, number
from mnnjax._regions.moves import broadcast_to

_BUILT_IN = "acos asin atan atanh cbrt ceil cos floor log log1p rsqrt sin sqrt tan"
# Beyond these arguments each function is constant. Some drivers overflow inside it there, and give NaN.
_SATURATING = {
    "tanh": 10,
    "erf": 10,
    "erfc": 11,
    **dict.fromkeys(("exp", "exp2", "expm1", "sinh", "cosh"), 200),
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ANY = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _COMPARISONS.items()},
    "max": "{0} > {1} ? {0} : {1}",
    "min": "{0} < {1} ? {0} : {1}",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
}
_FLOAT = {
    **{name: f"{name}({{0}})" for name in _BUILT_IN.split()},
    **{name: f"{name}(within({{0}}, {limit}))" for name, limit in _SATURATING.items()},
    **{name: f"large_{name}({{0}})" for name in ("asinh", "acosh")},
    **{"max": "maximum({0}, {1})", "min": "minimum({0}, {1})"},
    **{name: f"{{0}} {sign} {{1}}" for name, sign in zip(("add", "sub", "mul", "div"), "+-*/", strict=True)},
    **{"neg": "-{0}", "abs": "fabs({0})", "square": "{0} * {0}", "rem": "fmod({0}, {1})"},
    **{
        "pow": "pow({0}, (float){1})",
        "atan2": "atan2({0}, {1})",
        "logistic": "1 / (1 + exp(within(-{0}, 200)))",
    },
    "is_finite": "fabs({0}) < INFINITY",
}
# In the unsigned type U, since C leaves a signed overflow undefined. S and N are the operand's own width.
_INTEGER = {
    **{
        name: f"({{U}}){{0}} {sign} ({{U}}){{1}}" for name, sign in (("add", "+"), ("sub", "-"), ("mul", "*"))
    },
    **{name: f"{{0}} {sign} {{1}}" for name, sign in (("and", "&"), ("or", "|"), ("xor", "^"))},
    **{"neg": "-({U}){0}", "abs": "abs({0})", "square": "({U}){0} * ({U}){0}", "not": "~{0}"},
    "div": "!{1} ? -1 : {1} < 0 && {1} == -1 ? -({U}){0} : {0} / {1}",
    "rem": "!{1} ? {0} : {1} < 0 && {1} == -1 ? 0 : {0} % {1}",
    "shift_left": "({N}){1} < {BITS} ? ({U}){0} << {1} : 0",
    "shift_right_logical": "({N}){1} < {BITS} ? ({N}){0} >> {1} : 0",
    "shift_right_arithmetic": "({S}){0} >> (({N}){1} < {BITS} ? {1} : {BITS} - 1)",
}
_BOOL = {name: _INTEGER[name] for name in ("and", "or", "xor")} | {"not": "!{0}"}


def template(name: str, dtype: str) -> str | None:
    """For `str.format`, with the operands."""
    table = _FLOAT if is_float(dtype) else _BOOL if dtype == "bool" else _INTEGER
    found = table.get(name) or _ANY.get(name)
    signed, bits = TYPES[dtype].value.removeprefix("u"), 8 * np.dtype(dtype).itemsize
    words = {"U": "ulong" if bits == 64 else "uint", "S": signed, "N": f"u{signed}", "BITS": bits}
    return found and found.format("{0}", "{1}", **words)


def _conversion(source: str, target: str) -> str:
    if target == "bool":
        return "{0} != 0"
    kind = TYPES[target].value
    saturated = f"{{0}} != {{0}} ? 0 : convert_{kind}_sat({{0}})"  # PoCL does not make a NaN zero
    return saturated if is_float(source) and not is_float(target) else f"({kind}){{0}}"


def _integer_power(exponent: int, dtype: str) -> str | None:
    factor = "{0}" if is_float(dtype) else "(ulong){0}"
    product = " * ".join([factor] * abs(exponent)) or number(1, dtype)
    return None if abs(exponent) > 8 else f"1 / ({product})" if exponent < 0 else product


def expression(eqn: Equation) -> str | None:
    """Of an element-wise equation, or None."""
    name, params = eqn.primitive.name, eqn.params
    if not eqn.invars or len(eqn.outvars) != 1:
        return None
    dtype, result = eqn.invars[0].aval.dtype.name, eqn.outvars[0].aval.dtype.name
    if name == "convert_element_type":
        return _conversion(dtype, result)
    if name == "select_n":
        cases = "".join(f"{{0}} <= {at - 1} ? {{{at}}} : " for at in range(1, len(eqn.invars) - 1))
        return f"{cases}{{{len(eqn.invars) - 1}}}" if len(eqn.invars) <= 5 else None
    if name == "clamp":
        raised = str(template("max", dtype)).format("{1}", "{0}")
        return str(template("min", dtype)).format(f"({raised})", "{2}")
    if name == "integer_pow":
        return _integer_power(params["y"], dtype)
    if name == "round":
        return "rint({0})" if params["rounding_method"].name == "TO_NEAREST_EVEN" else "round({0})"
    return None if params.get("out_dtype") else template("add" if name == "add_any" else name, dtype)


def mapped(text: str, shape: tuple[int, ...], dtype: Any, *operands: Array) -> Array:
    arrays = [broadcast_to(each, shape) for each in operands]

    def element(code: Code, at: str) -> str:
        return code.rounded(text.format(*(each.element(code, at) for each in arrays)), np.dtype(dtype).name)

    return formula(shape, dtype, element, *arrays)
