"""Runs part of a graph on arrays that are sharded over explicit mesh axes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax.sharding import PartitionSpec

from mnnjax._jaxpr.evaluation import traced_values
from mnnjax._jaxpr.function import Env, Operand, Value
from mnnjax._ops.sharding import on_automatic_axes


def with_free_sharding(
    function: Callable[[Env], Sequence[Any]],
    operands: Iterable[Operand],
    env: Env,
    results: Sequence[Value | None],
) -> list[Any]:
    """Gives `function(env)`, which reads `operands`. A result is sharded like its value, or replicated."""
    values = traced_values(operands, env)
    shardings = [value.aval.sharding for value in [*values, *filter(None, results)]]
    specs = [result.aval.sharding.spec if result else PartitionSpec() for result in results]
    run = on_automatic_axes(
        lambda contents: list(function(dict(zip(values, contents, strict=True)))), shardings, specs
    )
    return run(list(values.values()))
