"""A function traced on its parameters, and what it does with each weight."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from mnnjax._graph.axes import Axes
from mnnjax._graph.build import build
from mnnjax._graph.graph import Body, Operand, Value, View
from mnnjax._graph.interpreter import Interpreter
from mnnjax._graph.patterns import Neighbours, Pattern
from mnnjax._graph.uses import Use
from mnnjax._jaxpr.jaxprs import Skeleton, computed_outputs, open_jaxpr
from mnnjax._ops.resource import is_resource
from mnnjax._params.paths import Entry, flatten
from mnnjax._params.weights import Weights, restore


@dataclasses.dataclass
class Usage:
    """Everything that a function does with one weight."""

    uses: list[Use] = dataclasses.field(default_factory=list)
    refusals: list[str] = dataclasses.field(default_factory=list)  # one for each use that no op can take

    @property
    def main(self) -> Use:
        """The use that the weight is packed for: its first product, or else its first lookup."""
        return min(self.uses, key=lambda use: use.kind == "lookup")


def check_function(op: str, apply: Any) -> None:
    if not callable(apply):
        raise TypeError(
            f"{op}: expected a function apply(params, ...) first, but got {type(apply).__name__}."
        )


def _reassigned(arguments: Sequence[Any], known: Sequence[Any]) -> list[Entry]:
    """The NNX variables among a function's arguments that now hold none of the known values."""
    ids = set(map(id, known))
    return [
        entry
        for argument in arguments
        for entry in flatten(argument)[0]
        if entry.is_variable and isinstance(entry.leaf, jax.core.Tracer) and id(entry.leaf) not in ids
    ]


class Program:
    """The graph of `apply(params, *args, **kwargs)`, in which the weights that `follows` picks are views.

    Attributes:
        lost_updates: The paths of the NNX variables that `apply` changes in place and does not return.
        result: What `apply` returns, without the body's outputs.
    """

    def __init__(
        self,
        apply: Callable[..., Any],
        weights: Weights,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
        follows: Callable[[Any], bool],
        patterns: Sequence[Pattern] = (),
    ) -> None:
        skeleton, arrays = Skeleton.split((tuple(args), dict(kwargs or {})))
        count = len(weights.values)
        reassigned: dict[int, str] = {}  # by position among the outputs, after the function's own

        def flat(*inputs: Any) -> list[Any]:
            params, (args, kwargs) = weights.fill(inputs[:count]), skeleton.fill(inputs[count:])
            self.result, outputs = Skeleton.split(apply(params, *args, **kwargs))
            for entry in _reassigned([params, *args, kwargs], [*inputs, *outputs]):
                reassigned[len(outputs)] = entry.path
                outputs.append(entry.leaf)
            return outputs

        dense = [jax.eval_shape(restore, each) if is_resource(each) else each for each in weights.values]
        jaxpr = jax.make_jaxpr(flat)(*dense, *arrays)
        self.lost_updates = [reassigned[at] for at in computed_outputs(jaxpr, reassigned)]
        views: list[View | None] = [
            View(path, Value(var.aval), Axes.of(var.aval.shape)) if follows(value) else None
            for path, value, var in zip(
                weights.paths, weights.values, open_jaxpr(jaxpr)[0].invars, strict=False
            )
        ]
        self._paths, self._views = weights.paths, views
        self.weights, self.data = weights.values, arrays
        self.env = {view.weight: value for view, value in zip(views, weights.values, strict=True) if view}
        self.body: Body = build(jaxpr, views + [None] * len(arrays), patterns, min(reassigned, default=None))

    def arrays(self, interpreter: Interpreter, weights: list[Any], data: list[Any]) -> list[Any]:
        """Those of the result, for these values in place of `self.weights` and `self.data`."""
        env = {view.weight: value for view, value in zip(self._views, weights, strict=True) if view}
        return interpreter.run(self.body, env, weights + data)

    def run(self, interpreter: Interpreter) -> Any:
        return self.result.fill(self.arrays(interpreter, self.weights, self.data))

    def path_of(self, view: View) -> str | None:
        """Also for a plain array, if the function only moves or casts a parameter to get it."""
        if not view.is_array:
            return view.path
        value: Operand = view.weight
        while maker := self._graph.made_by(value, "convert_element_type", "reshape", "transpose"):
            value = maker.inputs[0]
        return dict(zip(self.body.inputs, self._paths, strict=False)).get(value)  # type: ignore[arg-type]

    @functools.cached_property
    def _graph(self) -> Neighbours:
        return Neighbours(self.body)

    def usage(self) -> dict[str, Usage]:
        """By path, for the weights that the result depends on."""
        found: dict[str, Usage] = {}
        for body in self.body.walk():
            for node in body.nodes:
                for position, view in enumerate(node.inputs):
                    if not isinstance(view, View) or position in node.entering:
                        continue
                    usage = found.setdefault(view.path, Usage())
                    if node.use and node.use.view is view:
                        usage.uses.append(node.use)
                    else:
                        usage.refusals.append(node.refusal or "it is the input of another weight's layer")
            for view in body.outputs:
                if isinstance(view, View):
                    found.setdefault(view.path, Usage()).refusals.append("it is returned")
        return found
