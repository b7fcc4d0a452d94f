"""Traces a model's function on its parameters, and builds its graph."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax

from mnnjax._graph.axes import Axes
from mnnjax._graph.build import GraphBuilder
from mnnjax._graph.rewriting import rewrite
from mnnjax._graph.uses import find_uses
from mnnjax._graph.views import View
from mnnjax._jaxpr.building import without_idle_bodies
from mnnjax._jaxpr.evaluation import Evaluator
from mnnjax._jaxpr.function import Env, Function, Value
from mnnjax._jaxpr.primitives import Jaxpr
from mnnjax._ops.resource import is_resource
from mnnjax._params.skeleton import Skeleton
from mnnjax._params.weights import Weights, check_not_pytorch, is_matrix, restore

_restore = jax.jit(restore)  # Its cache lets layers of one shape share a trace.


def check_function(op: str, apply: Any) -> None:
    check_not_pytorch(op, apply)
    if not callable(apply):
        raise TypeError(
            f"{op}: expected a function apply(params, ...) first, but got {type(apply).__name__}."
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """`apply(params, *args, **kwargs)` as a jaxpr, in which each resource stands as its dense weight."""

    jaxpr: Jaxpr  # It takes the weights, and then the data.
    weights: Weights
    data: list[Any]  # These are the arrays among the other arguments.
    result: Skeleton

    @classmethod
    def of(
        cls,
        apply: Callable[..., Any],
        weights: Weights,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
    ) -> Self:
        arguments, data = Skeleton.split((tuple(args), dict(kwargs or {})))
        results = []

        def flat(values: list[Any], data: list[Any]) -> list[Any]:
            args, kwargs = arguments.fill(data)
            result, arrays = Skeleton.split(apply(weights.fill(values), *args, **kwargs))
            results.append(result)
            return arrays

        dense = [_restore.eval_shape(value) if is_resource(value) else value for value in weights.values]
        return cls(jax.make_jaxpr(flat)(dense, data), weights, data, *results)

    def dense_arguments(self) -> list[Any]:
        """Gives what the jaxpr takes, with the resources unpacked."""
        return [restore(value) if is_resource(value) else value for value in self.weights.values] + self.data

    def program(self, follows: Callable[[Any], bool]) -> "Program":
        """Builds the graph, in which the weights that `follows` picks are views."""
        weights = zip(self.weights.paths, self.weights.values, self.jaxpr.in_avals, strict=False)
        views = {
            position: View(path, Value(aval), Axes.of(aval.shape))
            for position, (path, value, aval) in enumerate(weights)
            if follows(value)
        }
        return Program(self, views, GraphBuilder.build(self.jaxpr, views))


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A trace with its graph."""

    trace: Trace
    views: Mapping[int, View]  # The keys are positions among the weights.
    graph: Function

    def rewritten(self, *steps: Callable[[Function], Function]) -> Self:
        """Finds the uses, and takes the graph through these steps."""
        return dataclasses.replace(self, graph=rewrite(self.graph, [find_uses, *steps, without_idle_bodies]))

    def env(self, weights: Sequence[Any]) -> Env:
        """Gives what the views read."""
        return {view.weight: weights[position] for position, view in self.views.items()}

    def arrays(self, evaluator: Evaluator, weights: list[Any], data: list[Any]) -> list[Any]:
        """Computes the arrays of the result, for these values in place of those that were traced."""
        return evaluator.run(self.graph, self.env(weights), weights + data)

    def run(self, evaluator: Evaluator) -> Any:
        return self.trace.result.fill(self.arrays(evaluator, self.trace.weights.values, self.trace.data))


def float_program(
    apply: Callable[..., Any], weights: Weights, args: Sequence[Any], kwargs: Mapping[str, Any] | None
) -> Program:
    """Builds the program of a model before it is compressed, with the uses of every matrix."""
    return Trace.of(apply, weights, args, kwargs).program(is_matrix).rewritten()
