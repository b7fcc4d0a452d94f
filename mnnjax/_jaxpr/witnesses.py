"""Shows `checkify` what happens inside our own primitives, which it cannot look into.

A witness is an equation whose result nobody reads. `checkify` checks it like any other, and without
`checkify`, JAX drops it before it compiles.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mnnjax._jaxpr.evaluation import Evaluator
from mnnjax._jaxpr.function import Env, Function, Node


def witness_result(result: jax.Array) -> None:
    """Lets `float_checks` find a NaN in an op's result."""
    jax.lax.add(result, result)


def witness_indices(indices: jax.Array, count: int) -> None:
    """Lets `index_checks` find an index that is about to be clamped to `range(count)`."""
    jnp.zeros(count, bool).at[indices].get(mode="clip", wrap_negative_indices=False)


class _WithoutEffects(Evaluator):
    def run_node(self, node: Node, env: Env) -> Sequence[Any]:
        if not node.has_effects:
            return super().run_node(Node(node.eqn, node.inputs, node.outputs), env)
        return super().run_node(node, env) if node.bodies else []


def witness_function(function: Function, arguments: Callable[[], Sequence[Any]]) -> None:
    """Lets all checks see an equal function. Its prints and callbacks, which return nothing, are left out."""

    @jax.jit
    def witness() -> None:
        _WithoutEffects()(function, *jax.lax.stop_gradient(arguments()))

    witness()
