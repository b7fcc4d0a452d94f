"""Runs an unchanged function on compressed parameters."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax

from mnnjax._graph.arrays import array_convolution
from mnnjax._graph.attention import find_attention
from mnnjax._graph.axes import is_symbolic
from mnnjax._graph.calls import run_groups
from mnnjax._graph.fusion import Group, plan_calls, schedule
from mnnjax._graph.graph import Body, Node
from mnnjax._graph.interpreter import Env, Interpreter, read, with_free_sharding
from mnnjax._graph.joining import joined_layers
from mnnjax._graph.patterns import Pattern
from mnnjax._graph.pooling import max_pooling
from mnnjax._graph.preparation import prepare
from mnnjax._graph.program import Program, check_function
from mnnjax._graph.uses import Use
from mnnjax._ops import policy
from mnnjax._ops.backend import check_backend
from mnnjax._ops.convolution.call import RunOptions, check_compute_dtype
from mnnjax._ops.resource import Resource, is_resource
from mnnjax._ops.target import current_target
from mnnjax._ops.weight_format import format_of
from mnnjax._params.weights import Weights
from mnnjax._regions.primitive import in_regions

# Each sees what those before it have left.
PATTERNS: tuple[Pattern, ...] = (find_attention, array_convolution, max_pooling)


def misfit(use: Use, resource: Resource, kernels: RunOptions) -> str | None:
    """Why the resource's op does not take this use, or None if it does."""
    if not use.fits(resource.spec):
        return f"a {use.kind} reads it as {use.spec.layout}, but it is packed as {resource.layout}"
    if use.kind == "lookup" and not format_of(resource).has_lookup:
        return "only a quantized table has a lookup op"
    if kernels.backend != "auto" or use.kind not in ("linear", "conv") or is_symbolic(*use.y_axes.shape):
        return None
    rows = math.prod(use.y_axes.shape) // use.spec.out_channels
    return policy.why_unpack(current_target(), resource, rows, use.dtype, kernels.compute_dtype)


def plan(body: Body, env: Env, kernels: RunOptions) -> list[Group]:
    """The ops that run a body's uses of plain arrays, and of the resources in `env`."""

    def takes(use: Use) -> bool:
        return use.view.is_array or misfit(use, env[use.view.weight], kernels) is None

    def family(use: Use) -> Any:
        if use.view.is_array:
            return None
        resource = env[use.view.weight]
        return format_of(resource).name, tuple(format_of(resource).options(resource).items())

    return plan_calls(body, takes, family)


@dataclasses.dataclass
class Accelerator(Interpreter):
    kernels: RunOptions

    @property
    def backend(self) -> str:
        return self.kernels.backend

    def run_nodes(self, body: Body, env: Env) -> None:
        groups = plan(body, env, self.kernels)
        prepared, sources = prepare(body, groups, env), joined_layers(body, groups, env, self.kernels)
        waiting = set(sources.values())
        for item in schedule(body, groups):
            if isinstance(item, Node):
                self.run_node(item, env)
            elif item not in waiting:
                joined = [sources[item], item] if item in sources else [item]
                env.update(run_groups(joined, prepared, env, self.kernels))

    def run_node(self, node: Node, env: Env) -> None:
        if node.substitute is None:
            return super().run_node(node, env)
        function = functools.partial(node.substitute.function, backend=self.backend)

        def run(env: Env) -> list[jax.Array]:
            return jax.tree.leaves(function(*(read(each, env) for each in node.inputs)))

        env.update(zip(node.outputs, with_free_sharding(run, node.inputs, env, [*node.outputs]), strict=True))


def accelerate(
    apply: Callable[..., Any], *, backend: str = "auto", compute_dtype: Any = None
) -> Callable[..., Any]:
    """Makes `apply(params, *args, **kwargs)` take parameters whose weights are resources.

    The result equals `apply(decompress(params), *args, **kwargs)`, within the ops' error bounds. Layers
    run on the ops, with the bias, batch norm, residual, gate and activation after them fused, and
    projections of one input merged. So do convolutions with plain arrays, where that is faster. Any other
    use of a resource runs on its unpacked weight; `summary` lists those.

    Every call traces `apply`, so wrap the result in `jax.jit`. As there, `apply` gets a copy of its
    arguments, and must return the state that it changes.

    Args:
        apply: Any JAX function whose first argument is a pytree of parameters.
        backend: "reference", "opencl", or "auto" to choose for each layer.
        compute_dtype: `jnp.int8` or `jnp.float16` lets quantized layers round their inputs to that type.

    Example:
        >>> import jax.numpy as jnp
        >>> from mnnjax import Quant, compress
        >>> def apply(params, x):
        ...     return jax.nn.relu(x @ params["w"] + params["b"])
        >>> params, x = {"w": jnp.ones((64, 32)), "b": jnp.ones(32)}, jnp.ones((2, 64))
        >>> small = compress(apply, params, x, scheme=Quant(bits=4))
        >>> float(jax.jit(accelerate(apply))(small, x)[0, 0])
        65.0
    """
    check_function("accelerate", apply)
    check_backend("accelerate", backend)
    check_compute_dtype("accelerate", compute_dtype)

    # Not `updated`: the attributes of a jitted function, such as `lower`, would bypass this one.
    @functools.wraps(apply, updated=())
    def accelerated(params: Any, /, *args: Any, **kwargs: Any) -> Any:
        # For a plain array, the reference is XLA's convolution as it stands.
        for_kernels = (find_attention, array_convolution)
        patterns = [each for each in PATTERNS if backend != "reference" or each not in for_kernels]
        program = Program(apply, Weights.of("accelerate", params), args, kwargs, is_resource, patterns)
        if program.lost_updates:
            warnings.warn(
                f"accelerate: the function changes {', '.join(map(repr, program.lost_updates))} in place, "
                "but it runs on a copy of its arguments, so the change is lost. Split off the state that "
                "changes, pass it as another argument, and return it.",
                stacklevel=2,
            )
        interpreter = Accelerator(RunOptions(backend, compute_dtype=compute_dtype))
        if device := policy.region_device(current_target(backend)):
            run = functools.partial(program.arrays, interpreter)
            return program.result.fill(in_regions(run, program.weights, program.data, device))
        return program.run(interpreter)

    return accelerated
