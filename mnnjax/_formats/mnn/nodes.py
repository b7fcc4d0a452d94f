"""The operators of a .mnn graph, each with the values that it reads and gives.

A value's key is its operator's number, with its place among the outputs: some operators overwrite a tensor.
"""

from collections.abc import Hashable
from typing import NamedTuple

from mnnjax._formats.mnn.schema import Record, operator_type


class Node(NamedTuple):
    at: int
    name: str
    kind: str
    op: Record
    inputs: list[Hashable]
    outputs: list[Hashable]

    @property
    def label(self) -> str:
        return f"operator {self.name!r} ({self.kind})"

    @property
    def parameter(self) -> Record:
        return Record("Unread") if self.op["main"] is None else self.op["main"]


class Scope:
    """The main graph or a subgraph. Each numbers its own tensors, but operators are numbered through all."""

    def __init__(self, graph: Record, first_op: int) -> None:
        self.record = graph
        self.ops_field, self.names_field = (
            ("oplists", "tensorName") if graph.kind == "Net" else ("nodes", "tensors")
        )
        self.names = graph.texts(self.names_field)
        self.nodes: list[Node] = []
        self.tensors: dict[Hashable, int] = {}  # the tensor that holds each value
        self.latest: dict[int, Hashable] = {}  # the key of each tensor's last value
        self.unread: dict[int, None] = {}  # the tensors that were computed, and that nothing has read since
        for at, op in enumerate(graph[self.ops_field] or (), first_op):
            self._add(at, op)

    def _add(self, at: int, op: Record) -> None:
        reads, writes = op.numbers("inputIndexes"), op.numbers("outputIndexes")
        inputs = list(map(self.key_of, reads))
        outputs: list[Hashable] = [(at, place) for place in range(len(writes))]
        self.nodes.append(Node(at, op.text("name") or f"op{at}", operator_type(op), op, inputs, outputs))
        self.tensors.update(zip(outputs, writes, strict=True))
        self.latest.update(zip(writes, outputs, strict=True))
        for index in reads:
            self.unread.pop(index, None)
        self.unread.update(dict.fromkeys(writes if reads else ()))

    def tensor_name(self, index: int) -> str:
        return self.names[index] if 0 <= index < len(self.names) else f"tensor{index}"

    def key_of(self, index: int) -> Hashable:
        if index not in self.latest:
            raise self.record.source.damaged(
                f"the tensor {self.tensor_name(index)!r} is read before any operator gives it, so it is "
                "missing or the graph has a cycle"
            )
        return self.latest[index]

    def outputs(self) -> dict[str, Hashable]:
        """Gives the values that leave it, by name."""
        if self.record.kind != "Net":
            return {self.tensor_name(index): self.key_of(index) for index in self.record.numbers("outputs")}
        keys = {self.tensor_name(index): key for index, key in self.latest.items()}
        names = self.record.texts("outputName") or list(map(self.tensor_name, self.unread))
        if missing := [name for name in names if name not in keys]:
            raise self.record.source.damaged(f"its output {missing[0]!r} is missing")
        return {name: keys[name] for name in names}
