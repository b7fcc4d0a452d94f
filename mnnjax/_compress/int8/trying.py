"""Runs a model with its packed weights and the rounding of inputs that they ask for."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from mnnjax._compress.batches import Batch, StaticJit
from mnnjax._compress.packer import Packer
from mnnjax._graph.passes.round_inputs import round_inputs
from mnnjax._graph.program import Trace
from mnnjax._graph.rewriting import Context
from mnnjax._jaxpr.evaluation import evaluate
from mnnjax._ops.convolution.call import RunOptions
from mnnjax._ops.resource import is_resource
from mnnjax._ops.target import Target
from mnnjax._params.weights import Weights

_WITHOUT_OPS = Target("tpu")  # For a machine that the ops do not serve, the graph spells out all rounding.


def run_rounded(apply: Callable[..., Any], small: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Gives what `accelerate` would, in plain JAX, so that no kernel is built."""
    weights = Weights.of("compress", small)
    program = Trace.of(apply, weights, args, kwargs).program(is_resource)
    context = Context(program.env(weights.values), RunOptions("reference"), _WITHOUT_OPS)
    return program.rewritten(functools.partial(round_inputs, context=context)).run(evaluate)


def rounded_results(
    apply: Callable[..., Any], weights: Weights, packers: Iterable[Packer], batches: Iterable[Batch]
) -> Iterator[Any]:
    """Yields the result of each batch, as the only member of a tuple."""
    small = weights.replace({packer.path: packer.resource() for packer in packers})
    run = StaticJit(lambda *operands: (run_rounded(apply, *operands),))
    return (run(small, batch.args, batch.kwargs)[0] for batch in batches)
