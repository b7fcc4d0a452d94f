"""Says what `compress` made of each weight, and how `accelerate` runs it."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import rich.cells

from mnnjax._accelerate.accelerate import PATTERNS, Accelerator, misfit, plan
from mnnjax._compress.compress import describe_layer
from mnnjax._compress.schemes import TINY
from mnnjax._graph.graph import Body
from mnnjax._graph.joining import joined_layers
from mnnjax._graph.program import Program, Usage, check_function
from mnnjax._ops import policy
from mnnjax._ops.convolution.call import RunOptions
from mnnjax._ops.resource import Resource, format_bytes, is_resource
from mnnjax._ops.target import current_target
from mnnjax._ops.weight_format import format_of
from mnnjax._params.weights import Weights, is_matrix
from mnnjax._regions.primitive import describe


class Row(NamedTuple):
    """One weight of a `Summary`."""

    path: str
    shape: tuple[int, ...]
    form: str  # "array", "alias", or the resource's variant and options
    nbytes: int
    reason: str  # the ops that run it, or why none does
    is_unpacked: bool  # whether some use of a resource runs on its unpacked weight


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """Prints as a table, iterates over its rows, and gives the row of a path as `summary[path]`."""

    rows: tuple[Row, ...]
    nbytes: int  # of all parameters, vectors included
    dense_nbytes: int  # the same after `decompress`
    others: tuple[str, ...] = ()  # what else is replaced, such as attention: an entry for each place
    regions: tuple[str, ...] = ()  # on a GPU with its own memory, a line for each

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __getitem__(self, path: str) -> Row:
        return {row.path: row for row in self.rows}[path]

    def __repr__(self) -> str:
        table = [("weight", "shape", "form", "size", "use")]
        table += [
            (row.path, "x".join(map(str, row.shape)), row.form, format_bytes(row.nbytes), row.reason)
            for row in self.rows
        ]
        widths = [max(map(rich.cells.cell_len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(rich.cells.set_cell_size, cells, widths)).rstrip() for cells in table]
        lines += [f"{count} x {label}" for label, count in collections.Counter(self.others).items()]
        lines += self.regions
        return "\n".join(
            [*lines, f"{format_bytes(self.nbytes)} in all, from {format_bytes(self.dense_nbytes)}"]
        )


def _dense_nbytes(value: Any) -> int:
    return math.prod(_shape(value)) * value.dtype.itemsize


def _nbytes(value: Any) -> int:
    return value.nbytes if is_resource(value) else _dense_nbytes(value)


def _shape(value: Any) -> tuple[int, ...]:
    return (*getattr(value, "stack_shape", ()), *value.shape)


def describe_form(resource: Resource) -> str:
    return ", ".join([format_of(resource).name.capitalize(), *format_of(resource).summary(resource)])


def _describe_calls(program: Program, body: Body) -> Iterator[tuple[str | None, str]]:
    """Each call's path, and what its op does."""
    groups = plan(body, program.env, RunOptions())
    joined = joined_layers(body, groups, program.env, RunOptions())
    joined |= {first: last for last, first in joined.items()}
    for group in groups:
        for call in group:
            words = [call.describe()]
            if partners := [other.use.view.path for other in group if other is not call]:
                words.append(f"merged with {' and '.join(partners)}")
            if group in joined:
                other = joined[group][0].use
                words.append(f"joined with {program.path_of(other.view) or other.kind}")
            yield program.path_of(call.use.view), ", ".join(words)


def _why_array(path: str, usage: Usage | None) -> str:
    if usage is None:
        return "the result does not depend on it"
    if not usage.uses:
        return f"no op applies: {usage.refusals[0]}"
    layer = describe_layer(path, usage)
    if layer.is_tiny:
        return f"tiny: under {TINY} weights"
    if "depthwise" in layer.uses:
        return "depthwise: Quant and Sparse leave it"
    if "lookup" in layer.uses:
        return "lookup table: only Quant packs it"
    return f"{' and '.join(layer.uses)}: the scheme left it"


def summary(
    apply: Callable[..., Any], small: Any, *example_args: Any, kwargs: Mapping[str, Any] | None = None
) -> Summary:
    """Lists each weight of rank 2 or more, what became of it, and why.

    The arguments are those of `compress`, with its result as the parameters.

    Returns:
        A table to print. Iterating gives rows with `path`, `shape`, `form`, `nbytes`, `reason` and
        `is_unpacked`, and `[path]` gives one. Its own `nbytes` counts every parameter.

    Example:
        >>> import jax, numpy as np
        >>> from mnnjax import compress
        >>> def apply(params, x):
        ...     return jax.nn.relu(x @ params["hidden"]) @ params["head"]
        >>> params, x = {"hidden": np.ones((64, 64), "f"), "head": np.ones((64, 2), "f")}, np.ones(64, "f")
        >>> summary(apply, compress(apply, params, x), x)
        weight  shape  form           size    use
        head    64x2   array          512 B   tiny: under 1024 weights
        hidden  64x64  Quant, 8 bits  4.6 kB  linear + relu
        5.1 kB in all, from 16.9 kB
    """
    check_function("summary", apply)
    weights = Weights.of("summary", small)
    program = Program(apply, weights, example_args, kwargs, is_resource, PATTERNS)
    usages = program.usage()
    array_usages = Program(
        apply, weights, example_args, kwargs, lambda v: is_resource(v) or is_matrix(v)
    ).usage()
    ops = collections.defaultdict(list)
    for body in program.body.walk():
        for called, description in _describe_calls(program, body):
            ops[called].append(description)
    rows = []
    for name, slot in zip(weights.names, weights.slots, strict=True):
        if slot is None:
            continue
        path, value = weights.paths[slot], weights.values[slot]
        if not (is_resource(value) or is_matrix(value)):
            continue
        if name != path:
            rows.append(Row(name, _shape(value), "alias", 0, f"tied to {path}", False))
        elif is_resource(value):
            usage = usages.get(path, Usage())
            refusals = [
                *usage.refusals,
                *filter(None, (misfit(use, value, RunOptions()) for use in usage.uses)),
            ]
            reasons = dict.fromkeys([*ops[path], *(f"unpacked: {refusal}" for refusal in refusals)])
            reason = "; ".join(reasons) or _why_array(path, None)
            rows.append(Row(path, _shape(value), describe_form(value), value.nbytes, reason, bool(refusals)))
        else:
            reason = _why_array(path, array_usages.get(path))
            reason += "".join(f"; runs as {call}" for call in dict.fromkeys(ops[path]))
            rows.append(Row(path, _shape(value), "array", _nbytes(value), reason, False))
    others = [node.substitute.label for body in program.body.walk() for node in body.nodes if node.substitute]
    sizes = sum(map(_nbytes, weights.values)), sum(map(_dense_nbytes, weights.values))
    run, device = (
        functools.partial(program.arrays, Accelerator(RunOptions())),
        policy.region_device(current_target()),
    )
    regions = tuple(describe(run, program.weights, program.data, device)) if device else ()
    return Summary(tuple(rows), *sizes, (*ops[None], *others), regions)
