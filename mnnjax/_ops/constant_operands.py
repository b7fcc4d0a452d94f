"""Tells which operands of an op are constants of its executable, even through loops and nested jits.

While an op is lowered, the loops around it have no end yet and its function has no callers. So an operand
is only marked then, and followed to its origin when the op first runs, in the finished module. Marks
survive the copying of inlined code, which references to the operations would not.
"""

import collections
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

_MARK = "mnnjax.operand"


def _literal(value: Any) -> Any:
    """The contents of `value` if an operation states them, else None."""
    owner: Any = getattr(value.owner, "operation", None)
    return owner.attributes["value"] if getattr(owner, "name", None) == "stablehlo.constant" else None


class _Module:
    """The marks and calls of a module."""

    def __init__(self, module: Any) -> None:
        self.module = module

    @functools.cached_property
    def _index(self) -> dict[int | str, list[Any]]:
        """Lists the marking operations by their number, and the calls by the name of their function."""
        found: dict[int | str, list[Any]] = collections.defaultdict(list)

        def visit(operation: Any) -> Any:
            if _MARK in operation.attributes:
                found[ir.IntegerAttr(operation.attributes[_MARK]).value].append(operation)
            elif operation.name == "func.call":
                found[ir.FlatSymbolRefAttr(operation.attributes["callee"]).value].append(operation)
            return ir.WalkResult.ADVANCE

        self.module.operation.walk(visit)
        return found

    def _common_origin(self, values: list[Any]) -> Any:
        """Gives the one constant that all of `values` are, or None.

        Two constants that pass through the same code reach one call site, which could not tell them apart.
        """
        origins = [self._origin(value) for value in values]
        is_one = origins and all(origin is not None and origin == origins[0] for origin in origins)
        return origins[0] if is_one else None

    def _origin(self, value: Any) -> Any:
        """What identifies the constant that `value` is, or None."""
        if not isinstance(value.owner, ir.Block):
            return _literal(value)
        parent: Any = value.owner.owner.operation
        position = ir.BlockArgument(value).arg_number
        if parent.name == "func.func":
            if "arg_attrs" in parent.attributes and "jax.const" in parent.attributes["arg_attrs"][position]:
                return parent, position  # newer versions of JAX pass constants in as arguments
            calls = self._index.get(ir.StringAttr(parent.attributes["sym_name"]).value, [])
            return self._common_origin([call.operands[position] for call in calls])
        if parent.name == "stablehlo.while":
            body = parent.regions[1].blocks[0]
            if body.operations[len(body.operations) - 1].operands[position] == body.arguments[position]:
                return self._origin(parent.operands[position])
        return None

    def is_constant(self, mark: int) -> bool:
        return self._common_origin([user.operands[0] for user in self._index.get(mark, [])]) is not None


_marks = itertools.count()
_modules: weakref.WeakValueDictionary[int, _Module] = weakref.WeakValueDictionary()


def constancy(module: Any, value: Any) -> Callable[[], bool]:
    """Call this while lowering. Its result says whether `value` is constant, once `module` is complete."""
    if not isinstance(value.owner, ir.Block):
        is_literal = _literal(value) is not None
        return lambda: is_literal
    mark, unused = next(_marks), stablehlo.reshape(value.type, value)  # which XLA drops
    unused.owner.attributes[_MARK] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), mark)
    return functools.partial(_modules.setdefault(id(module), _Module(module)).is_constant, mark)
