"""Runs scans step by step, with their indices as numbers."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._jaxpr.evaluation import Evaluator, loop_arguments, scan_step
from mnnjax._jaxpr.function import Env, Node

LONGEST_STACK = 512  # No array of indices that is longer is computed while tracing.
_INDEX_TYPES = (np.bool_, np.int32, np.uint32, np.int64)


def is_known(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer) and np.size(value) <= LONGEST_STACK


class Unroller(Evaluator):
    """Does arithmetic on known indices while tracing. A subclass says which scans to `unroll`."""

    def run_node(self, node: Node, env: Env) -> Sequence[Any]:
        is_index = not (node.has_effects or node.bodies) and all(
            x.aval.dtype in _INDEX_TYPES and x.aval.size <= LONGEST_STACK for x in node.outputs
        )
        if not is_index or not all(map(is_known, self.arguments(node, env))):
            return super().run_node(node, env)
        with jax.ensure_compile_time_eval():
            return [np.asarray(result) for result in super().run_node(node, env)]

    def unroll(self, node: Node, env: Env, pick: Callable[[Any, Any], Any]) -> list[Any]:
        """Runs a scan's steps one after another. `pick(stack, index)` slices a traced array."""
        fixed, carry, stacks = loop_arguments(self, node, env)
        indices = np.arange(node.eqn.params["length"], dtype=np.int32)
        rows: list[Any] = [None] * len(indices)

        def entry(stack: Any, index: np.int32) -> Any:
            if stack is None:  # The body reads it in place.
                return None
            return np.asarray(stack)[index] if is_known(stack) else pick(stack, index)

        for index in indices[::-1] if node.eqn.params["reverse"] else indices:
            entries = [entry(stack, index) for stack in stacks]
            carry, rows[index] = scan_step(self, node, env, index, fixed, carry, entries)
        return carry + [jnp.stack(column) for column in zip(*rows, strict=True)]
