"""Turns a region's equations into launches. A value stays a formula until something needs it in memory."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mnnjax._jaxpr.function import Function, Node, Value, reads, variables
from mnnjax._jaxpr.primitives import Kind, carried
from mnnjax._regions.codegen import kernels, moves, reductions
from mnnjax._regions.codegen.arrays import Array, Memory, Update, allocated, constant, stored
from mnnjax._regions.codegen.elementwise import expression, mapped
from mnnjax._regions.codegen.op_launches import op_launches, part_of
from mnnjax._regions.codegen.rows import keeps_rows
from mnnjax._regions.codegen.slots import with_slots
from mnnjax._regions.flatten import is_op, picks_layer
from opencl_ffi import Device, Loop, Plan, pick_layer

_CHEAP = 12  # A formula of this many steps may be computed several times.
_LONGEST = 120  # No formula has more, so that its arguments fit the 1,024 bytes that every device allows.


class Planner:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.steps: list[Any] = []  # each a `Launch`, a `Loop` or an `Update`
        self._alive: list[dict[Any, Array]] = []  # the values that will be read again, by function

    def _write(self, array: Array, target: Array) -> Array:
        self.steps.append(Update(target, array, reductions=array.pending))
        for reduction in array.pending:
            reduction.has_run = True
        return target

    def copy(self, array: Array) -> Array:
        return self._write(array, allocated(array.shape, array.dtype))

    def store(self, array: Array) -> Array:
        return array if array.place is not None else self.copy(array)

    def _is_free(self, array: Array) -> bool:
        """Whether it lies in memory that nothing will read again."""
        alive = (x for env in self._alive for x in env.values())
        return isinstance(array.place, Memory) and not any(array.place in x.reads for x in alive)

    def _update(self, update: Update) -> Array:
        if not self._is_free(update.target) or update.target.place in update.reads:
            update = dataclasses.replace(update, target=self.copy(update.target))
        self.steps.append(update)
        return update.target

    def _join(self, arrays: Sequence[Array], axis: int) -> Array:
        if len(arrays) == 1:
            return arrays[0]
        halves = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
        first, second = (self._bounded(self._join(half, axis), _LONGEST // 2 - 1) for half in halves)
        return moves.joined(first, second, axis)

    def _bounded(self, array: Array, cost: int) -> Array:
        """Stores a longer formula, unless it is computed only once for each row of a pending reduction."""
        is_per_row = any(reduction.size == array.size for reduction in array.pending)
        return self.store(array) if array.cost > cost and not is_per_row else array

    def _layer(self, stack: Array, layer: int) -> Array:
        """Returns the layer where it lies, if a buffer can start there, and otherwise a copy."""
        shape, index = stack.shape[1:], pick_layer(np.asarray(layer), stack.shape[0])
        nbytes = math.prod(shape) * np.dtype(stack.dtype).itemsize
        if part := part_of(stack.place, index * nbytes, nbytes, self.device):
            return stored(shape, stack.dtype, part)
        return self.copy(moves.picked(stack, constant(index, np.int32)))

    def _op(self, node: Node, operands: list[Array]) -> Array:
        op = node.eqn.params["op"]
        if picks_layer(node):
            (layer,) = reads(node.inputs[-1:])
            operands = operands[:-1]
            for at in sorted(op.positions(op.STACKED)):
                operands[at] = self._layer(operands[at], layer.constant)
        result = allocated(op.result.shape, op.result.dtype)
        self.steps += op_launches(op, [x.place for x in operands], result.place, self.device)
        return result

    def _carry_on(self, carries: Sequence[Array], results: Sequence[Array]) -> None:
        """Writes the next step's carries. One that reads a carry is computed first, before that changes."""
        places = {x.place for x in carries}
        pairs = [(old, new) for old, new in zip(carries, results, strict=True) if new.place is not old.place]
        for old, new in [(old, self.copy(new) if new.reads & places else new) for old, new in pairs]:
            self._write(new, old)

    def _scan_step(
        self, node: Node, inputs: list[Array], carries: list[Array], stacks: list[Array], outputs: list[Array]
    ) -> None:
        """`inputs` are the body's, but for its slices. The last of the carries counts the steps."""
        done, last = carries[-1], node.eqn.params["length"] - 1
        index = mapped(f"{last} - {{0}}", (), np.int32, done) if node.eqn.params["reverse"] else done
        results = self.run(node.bodies[0], [*inputs, *(moves.picked(stack, index) for stack in stacks)])
        carried_on, rows = results[: len(carries) - 1], results[len(carries) - 1 :]
        self.steps += [moves.put(output, index, row) for output, row in zip(outputs, rows, strict=True)]
        self._carry_on(carries, [*carried_on, mapped("{0} + 1", (), np.int32, done)])

    def _loop(self, node: Node, operands: list[Array]) -> list[Array]:
        """A carry has memory of its own, which a step may update in place."""
        first, stop = carried(node.eqn).start, carried(node.eqn).stop
        kept = {at: self._bounded(x, _CHEAP) for at, x in enumerate(operands) if not first <= at < stop}
        self._alive.append(kept)
        carries = [self.copy(x) for x in operands[first:stop]]
        fixed, stacks = list(kept.values())[:first], list(kept.values())[first:]
        outputs = [allocated(x.aval.shape, x.aval.dtype) for x in node.outputs[len(carries) :]]
        if node.name == "scan":
            done = self.copy(constant(0, np.int32))
            start, ending = len(self.steps), {"count": node.eqn.params["length"]}
            self._scan_step(node, fixed + carries, [*carries, done], stacks, outputs)
        else:
            (test, body), count = node.bodies, node.eqn.params["cond_nconsts"]
            going = self.copy(self._test(test, fixed[:count], carries))
            start, ending = len(self.steps), {"condition": going.place}
            self._carry_on(carries, self.run(body, [*fixed[count:], *carries]))
            self._write(self._test(test, fixed[:count], carries), going)
        self.steps[start:] = [Loop(kernels.launches(self.steps[start:], self.device), **ending)]
        self._alive.pop()
        return [*carries, *outputs]

    def _test(self, test: Function, fixed: list[Array], carries: list[Array]) -> Array:
        self._alive.append(dict(enumerate(carries)))
        (going,) = self.run(test, [*fixed, *carries])
        self._alive.pop()
        return going

    def _results(self, node: Node, operands: list[Array]) -> list[Array]:
        name, eqn, aval = node.name, node.eqn, node.outputs[0].aval
        if is_op(node):
            return [self._op(node, operands)]
        if node.kind is Kind.LOOP:
            return self._loop(node, operands)
        if name in reductions.RULES:
            return [reductions.result_of(eqn, operands, self.store)]
        if name == "concatenate":
            return [self._join(operands, eqn.params["dimension"])]
        if name == "stack":
            axis = eqn.params["axis"]
            return [self._join([x.reshape((*x.shape[:axis], 1, *x.shape[axis:])) for x in operands], axis)]
        if name not in ("dynamic_update_slice", "scatter", "pad"):  # which read a small operand only once
            operands = [self._bounded(x, _CHEAP) if x.size < aval.size else x for x in operands]
        while sum(x.whole_cost for x in operands) >= _LONGEST and any(x.place is None for x in operands):
            longest = max((x for x in operands if x.place is None), key=lambda x: x.whole_cost)
            short = self.store(longest)
            operands = [short if x is longest else x for x in operands]
        if name not in moves.RULES:
            return [mapped(str(expression(eqn)), aval.shape, aval.dtype, *operands)]
        result = moves.RULES[name](eqn, aval.shape, *operands)
        if isinstance(result, Update):
            return [self._update(result)]
        return result if isinstance(result, list) else [result]

    def run(
        self, function: Function, arguments: Sequence[Array], leaves_pending: bool = False
    ) -> list[Array]:
        """Plans a function. A value leaves `env` at its last read, which frees its memory for an update.

        With `leaves_pending`, the results' reductions are left for the kernel that takes those formulas.
        """
        operands_read = (*(node.inputs for node in function.nodes), function.outputs)
        left = collections.Counter(value for operands in operands_read for value in variables(operands))
        env = {x: array for x, array in zip(function.inputs, arguments, strict=True) if x and left[x]}
        self._alive.append(env)

        def take(value: Value, *, in_memory: bool, by_rows: bool) -> Array:
            if value.constant is not None:
                return constant(value.constant, value.aval.dtype)
            left[value] -= 1
            if in_memory or (env[value].pending and not by_rows):
                env[value] = self.store(env[value])
            return env[value] if left[value] else env.pop(value)

        for node in function.nodes:
            by_rows = keeps_rows(node.eqn, [env[value] for value in variables(node.inputs)])
            operands = [take(value, in_memory=is_op(node), by_rows=by_rows) for value in reads(node.inputs)]
            for variable, result in zip(node.outputs, self._results(node, operands), strict=True):
                if left[variable]:
                    env[variable] = self._bounded(result, _CHEAP) if left[variable] > 1 else result
        results = [take(value, in_memory=False, by_rows=leaves_pending) for value in reads(function.outputs)]
        self._alive.pop()
        return results


def plan(region: Function, places: Sequence[Any], device: Device) -> Plan:
    """`places` has the argument of a launch that holds each input."""
    planner = Planner(device)
    results: list[Array] = []
    avals = [value.aval for value in region.inputs if value]
    inputs = [stored(aval.shape, aval.dtype, place) for aval, place in zip(avals, places, strict=True)]
    for output in planner.run(region, inputs):
        is_own = isinstance(output.place, Memory) and all(output.place is not x.place for x in results)
        results.append(output if is_own else planner.copy(output))
    return with_slots(kernels.launches(planner.steps, device), results)
