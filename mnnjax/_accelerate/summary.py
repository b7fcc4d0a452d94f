"""Says what `compress` made of each weight, and how `accelerate` runs it."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import rich.cells

from mnnjax._accelerate.accelerate import Accelerated, run_options
from mnnjax._graph.calls import FusedNode
from mnnjax._graph.neighbours import Neighbours
from mnnjax._graph.program import Program
from mnnjax._graph.usage import Usage, usage_of
from mnnjax._graph.views import View
from mnnjax._jaxpr.function import Operand, Substitute, all_nodes
from mnnjax._jaxpr.primitives import Kind, names_of
from mnnjax._ops.resource import INPUT_ROUNDINGS, Resource, format_bytes, is_resource
from mnnjax._ops.weight_format import format_of
from mnnjax._params.weights import is_matrix
from mnnjax._weight_spec import TINY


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
    rounding = [INPUT_ROUNDINGS[resource.input_rounding]] if resource.input_rounding else []
    return ", ".join(
        [format_of(resource).name.capitalize(), *format_of(resource).summary(resource), *rounding]
    )


def _describe_calls(program: Program) -> dict[str | None, list[str]]:
    """Says what each weight's ops do, by path. The key is None for a weight that the function computes."""
    neighbours = Neighbours(program.graph)
    paths: dict[Operand | None, str] = dict(
        zip(program.graph.inputs, program.trace.weights.paths, strict=False)
    )

    def path_of(view: View) -> str | None:
        if not view.is_array:
            return view.path
        value: Operand = view.weight
        while maker := neighbours.made_by(value, *names_of(Kind.REARRANGE | Kind.CAST)):
            value = maker.inputs[0]
        return paths.get(value)

    found = collections.defaultdict(list)
    for node in (node for body in program.graph.walk() for node in body.nodes if isinstance(node, FusedNode)):
        for call in node.calls:
            words = [call.describe()]
            if others := [
                path_of(other.use.view) or other.use.kind for other in node.calls if other is not call
            ]:
                words.append(f"{'joined' if node.is_joined else 'merged'} with {' and '.join(others)}")
            found[path_of(call.use.view)].append(", ".join(words))
    return found


def _why_array(usage: Usage | None) -> str:
    if usage is None:
        return "the result does not depend on it"
    if not usage.uses:
        return f"no op applies: {usage.refusals[0]}"
    kinds = sorted({use.kind for use in usage.uses})
    if math.prod(usage.main.spec.shape) < TINY:
        return f"tiny: under {TINY} weights"
    if "depthwise" in kinds:
        return "depthwise: Quant and Sparse leave it"
    if "lookup" in kinds:
        return "lookup table: only Quant packs it"
    return f"{' and '.join(kinds)}: the scheme left it"


def summary(
    apply: Callable[..., Any],
    small: Any,
    *example_args: Any,
    kwargs: Mapping[str, Any] | None = None,
    backend: str = "auto",
    compute_dtype: Any = None,
) -> Summary:
    """Lists each weight of rank 2 or more, what became of it, and why.

    The arguments are those of `compress`, with its result as the parameters. `backend` and
    `compute_dtype` are those of `accelerate`, and the table is read off the very graph that it runs.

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
    options = run_options("summary", apply, backend, compute_dtype)
    accelerated = Accelerated.of("summary", apply, small, example_args, kwargs or {}, options)
    program, weights = accelerated.program, accelerated.program.trace.weights
    usages, ops = usage_of(program.graph), _describe_calls(program)
    # Why an array was not packed shows in the graph that `compress` saw, where every matrix is a view.
    all_matrices = program.trace.program(lambda value: is_resource(value) or is_matrix(value))
    array_usages = usage_of(all_matrices.rewritten().graph)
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
            refusals = usages.get(path, Usage()).refusals
            reasons = dict.fromkeys([*ops[path], *(f"unpacked: {refusal}" for refusal in refusals)])
            reason = "; ".join(reasons) or _why_array(None)
            rows.append(Row(path, _shape(value), describe_form(value), value.nbytes, reason, bool(refusals)))
        else:
            reason = _why_array(array_usages.get(path))
            reason += "".join(f"; runs as {call}" for call in dict.fromkeys(ops[path]))
            rows.append(Row(path, _shape(value), "array", _nbytes(value), reason, False))
    others = [
        node.label for node in all_nodes(program.graph.nodes) if isinstance(node, Substitute) and node.label
    ]
    sizes = sum(map(_nbytes, weights.values)), sum(map(_dense_nbytes, weights.values))
    staged = accelerated.staged()
    return Summary(tuple(rows), *sizes, (*ops[None], *others), tuple(staged.describe()) if staged else ())
