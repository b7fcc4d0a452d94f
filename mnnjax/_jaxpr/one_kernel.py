"""Has XLA on a CPU run many small steps as one kernel.

Each batch norm needs a reciprocal square root, and each plain weight a transpose. Left alone, these are a
hundred kernels that are all ready at once, so XLA wakes its threads for them, which then compete with ours.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

from mnnjax._jaxpr.function import Node
from mnnjax._jaxpr.primitives import Kind

FEWEST_STEPS = 8  # XLA keeps fewer ready kernels on one thread by itself.
LONGEST_VECTOR = 4095  # XLA may hand more arithmetic to a library, which one kernel cannot call.


def is_arithmetic(node: Node) -> bool:
    """Tells whether the node computes something, of the kinds that one kernel can hold."""
    return node.kind is Kind.ARITHMETIC or node.name == "convert_element_type"


def as_one_kernel(function: Callable[..., Any], *arguments: Any) -> Any:
    """Gives `function(*arguments)`, which XLA compiles whole and runs on the calling thread."""
    shapes: list[tuple[int, ...]] = []

    def flat(*arguments: Any) -> Any:  # XLA would leave a transpose to a copy after the call.
        results = function(*arguments)
        shapes.extend(leaf.shape for leaf in jax.tree.leaves(results))
        return jax.tree.map(jnp.ravel, results)

    with set_xla_metadata(xla_cpu_small_call="true", inlineable="false"):
        leaves, structure = jax.tree.flatten(jax.jit(flat)(*arguments))
    return jax.tree.unflatten(structure, map(jnp.reshape, leaves, shapes))
