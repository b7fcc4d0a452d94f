"""Element-wise primitives as C expressions, with XLA's results at NaN, overflow and division by zero."""

from typing import Any

import numpy as np

from mnnjax._jaxpr.primitives import Equation
from mnnjax._regions.codegen.arrays import Array, formula
from mnnjax._regions.codegen.code import TYPES, Code, is_float, number
from mnnjax._regions.codegen.moves import broadcast_to

_BUILT_IN = "acos asin atan atanh cbrt ceil cos floor log log1p rsqrt sin sqrt tan"
# Beyond these arguments each function is constant. Some drivers overflow inside it there, and give NaN.
_LIMITS = {"tanh": 10, "erf": 10, "erfc": 11, **dict.fromkeys(("exp", "exp2", "expm1", "sinh", "cosh"), 200)}


def _infix(operand: str = "", **signs: str) -> dict[str, str]:
    return {name: f"{operand}{{0}} {sign} {operand}{{1}}" for name, sign in signs.items()}


_ANY = {
    **_infix(eq="==", ne="!=", lt="<", le="<=", gt=">", ge=">="),
    "max": "{0} > {1} ? {0} : {1}",
    "min": "{0} < {1} ? {0} : {1}",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
}
_FLOAT = {  # kernels/gpu/formulas.h has the functions that are not OpenCL's.
    **{name: f"{name}({{0}})" for name in _BUILT_IN.split()},
    **{name: f"{name}(within({{0}}, {limit}))" for name, limit in _LIMITS.items()},
    **_infix(add="+", sub="-", mul="*", div="/"),
    **{"asinh": "large_asinh({0})", "acosh": "large_acosh({0})", "atan2": "atan2({0}, {1})"},
    **{"max": "maximum({0}, {1})", "min": "minimum({0}, {1})", "pow": "pow({0}, (float){1})"},
    **{"neg": "-{0}", "abs": "fabs({0})", "square": "{0} * {0}", "rem": "fmod({0}, {1})"},
    **{"logistic": "1 / (1 + exp(within(-{0}, 200)))", "is_finite": "fabs({0}) < INFINITY"},
}
_BITWISE = {"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}"}
# Integers are computed in the unsigned type WIDE, since C leaves a signed overflow undefined. SIGNED and
# UNSIGNED have the operand's own width.
_INTEGER = {
    **_BITWISE,
    **_infix("({WIDE})", add="+", sub="-", mul="*"),
    **{"neg": "-({WIDE}){0}", "abs": "abs({0})", "square": "({WIDE}){0} * ({WIDE}){0}", "not": "~{0}"},
    "div": "!{1} ? -1 : {1} < 0 && {1} == -1 ? -({WIDE}){0} : {0} / {1}",
    "rem": "!{1} ? {0} : {1} < 0 && {1} == -1 ? 0 : {0} % {1}",
    "shift_left": "({UNSIGNED}){1} < {BITS} ? ({WIDE}){0} << {1} : 0",
    "shift_right_logical": "({UNSIGNED}){1} < {BITS} ? ({UNSIGNED}){0} >> {1} : 0",
    "shift_right_arithmetic": "({SIGNED}){0} >> (({UNSIGNED}){1} < {BITS} ? {1} : {BITS} - 1)",
}
_BOOL = {**_BITWISE, "not": "!{0}"}


def template(name: str, dtype: str) -> str:
    """Returns a primitive's expression, with {0} and {1} for its operands. It is empty if there is none."""
    table = _FLOAT if is_float(dtype) else _BOOL if dtype == "bool" else _INTEGER
    signed, bits = TYPES[dtype].removeprefix("u"), 8 * np.dtype(dtype).itemsize
    types = {"WIDE": "ulong" if bits == 64 else "uint", "SIGNED": signed, "UNSIGNED": f"u{signed}"}
    return (_ANY | table).get(name, "").format("{0}", "{1}", BITS=bits, **types)


def neutral(name: str, dtype: str) -> str:
    """Returns the number that a reduction by this primitive starts from."""
    low, high = (0.0, 1.0) if dtype == "bool" else (-np.inf, np.inf)
    if "int" in dtype:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    start = {"add": 0, "mul": 1, "max": low, "min": high, "and": 1 if dtype == "bool" else -1, "or": 0}[name]
    return number(start, dtype)


def _conversion(source: str, target: str) -> str:
    if target == "bool":
        return "{0} != 0"
    c_type = TYPES[target]
    saturated = f"{{0}} != {{0}} ? 0 : convert_{c_type}_sat({{0}})"  # PoCL does not make a NaN zero
    return saturated if is_float(source) and not is_float(target) else f"({c_type}){{0}}"


def _integer_power(exponent: int, dtype: str) -> str | None:
    factor = "{0}" if is_float(dtype) else "(ulong){0}"
    product = " * ".join([factor] * abs(exponent)) or number(1, dtype)
    return None if abs(exponent) > 8 else f"1 / ({product})" if exponent < 0 else product


def expression(eqn: Equation) -> str | None:
    """Returns the template of an equation, if it is element-wise and has one."""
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
        raised = template("max", dtype).format("{1}", "{0}")
        return template("min", dtype).format(f"({raised})", "{2}")
    if name == "integer_pow":
        return _integer_power(params["y"], dtype)
    if name == "round":
        return "rint({0})" if params["rounding_method"].name == "TO_NEAREST_EVEN" else "round({0})"
    return None if params.get("out_dtype") else template("add" if name == "add_any" else name, dtype)


def mapped(text: str, shape: tuple[int, ...], dtype: Any, *operands: Array) -> Array:
    """Makes the array whose elements are the template `text` of those of the operands."""
    arrays = [broadcast_to(x, shape) for x in operands]

    def element(code: Code, at: str) -> str:
        return code.rounded(text.format(*(x.element(code, at) for x in arrays)), np.dtype(dtype).name)

    return formula(shape, dtype, element, *arrays)
