"""Runs an unchanged function on compressed parameters."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._ops.backend import check_backend
from mnnjax._ops.convolution.call import Kernels, Window, check_compute_dtype, fused_conv, fused_linear
from mnnjax._ops.epilogue import activation_steps
from mnnjax._ops.gather import shared_gather
from mnnjax._ops.resource import TILE, Resource, is_resource
from mnnjax._ops.weight_format import format_of
from mnnjax._transform.attention import find_attention
from mnnjax._transform.fusion import Call, plan_calls
from mnnjax._transform.graph import Body, Node
from mnnjax._transform.interpreter import Env, Interpreter, layer_indices, read, with_free_sharding
from mnnjax._transform.patterns import Pattern
from mnnjax._transform.program import Program, check_function
from mnnjax._transform.uses import Use
from mnnjax._transform.weights import Weights

PATTERNS: tuple[Pattern, ...] = (find_attention,)  # each sees what those before it have left


def misfit(use: Use, resource: Resource) -> str | None:
    """Why the resource's op cannot do this use, or None if it can."""
    if not use.fits(resource.spec):
        return f"a {use.kind} reads it as {use.spec.layout}, but it is packed as {resource.layout}"
    if use.kind == "lookup" and not format_of(resource).is_table:
        return "only a quantized table has a lookup op"
    return None


def plan(body: Body, env: Env) -> list[list[Call]]:
    """The ops that run a body's uses of the resources in `env`."""

    def family(use: Use) -> Any:
        resource = env[use.view.weight]
        return format_of(resource), tuple(format_of(resource).options(resource).items())

    return plan_calls(body, lambda use: misfit(use, env[use.view.weight]) is None, family)


def _resource(call: Call, env: Env) -> Resource:
    """The call's resource, with its bias, and with at most one stack axis."""
    view = call.use.view
    resource, depth = env[view.weight], len(view.layer)
    if any(cast.primitive.name == "stop_gradient" for cast in view.casts):
        resource = jax.lax.stop_gradient(resource)
    if depth > 1:
        resource = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[depth:]), resource)
    if call.bias is not None:
        bias = jnp.asarray(read(call.bias, env)).astype(call.use.dtype).astype(jnp.float32).reshape(-1)
        bias = jnp.pad(bias, (0, -len(bias) % TILE)) if len(bias) % TILE else bias
        resource = dataclasses.replace(resource, bias=bias)
    return resource


def _flat_layer(use: Use, env: Env) -> Any:
    indices, shape = layer_indices(use.view, env), use.view.weight.aval.shape
    if len(indices) < 2:
        return indices[0] if indices else None
    return sum(index * math.prod(shape[axis + 1 : len(indices)]) for axis, index in enumerate(indices))


@dataclasses.dataclass
class _Accelerator(Interpreter):
    backend: str
    compute_dtype: Any

    def run_nodes(self, body: Body, env: Env) -> None:
        groups = {group[0].node: group for group in plan(body, env)}
        calls = {call.node: call for group in groups.values() for call in group}
        absorbed = {node: value for call in calls.values() for node, value in call.absorbed.items()}
        for node in body.nodes:
            if node in groups:
                self._run_calls(groups[node], env)
            elif node in absorbed:
                env[node.outputs[0]] = env[absorbed[node]]
            elif node not in calls:
                self.run_node(node, env)

    def run_node(self, node: Node, env: Env) -> None:
        if node.substitute is None:
            return super().run_node(node, env)
        function = node.substitute.function

        def run(env: Env) -> list[jax.Array]:
            return jax.tree.leaves(function(*(read(each, env) for each in node.inputs), backend=self.backend))

        env.update(zip(node.outputs, with_free_sharding(run, node.inputs, env, [*node.outputs]), strict=True))

    def _run_calls(self, calls: list[Call], env: Env) -> None:
        outputs = [call.node.outputs[0] for call in calls]

        def run(env: Env) -> list[jax.Array]:
            results = zip(calls, self._run_group(calls, env), outputs, strict=True)
            return [call.use.y_axes.apply(y).astype(output.aval.dtype) for call, y, output in results]

        operands = [each for call in calls for each in (call.use.x, call.use.view, call.bias) if each]
        env.update(zip(outputs, with_free_sharding(run, operands, env, [*outputs]), strict=True))

    def _run_group(self, calls: list[Call], env: Env) -> list[jax.Array]:
        use, resources = calls[0].use, [_resource(call, env) for call in calls]
        x, options = read(use.x, env), {"backend": self.backend, "layer": _flat_layer(use, env)}
        if use.kind == "lookup":
            return [_look_up(use, jnp.asarray(x), resources[0], options)]
        steps, rounds = (
            activation_steps("accelerate", calls[0].clamp),
            format_of(resources[0]).int8_block_size(resources[0]),
        )
        kernels = Kernels(compute_dtype=self.compute_dtype if rounds else None, **options)
        if use.is_conv:
            window = Window(*(use.options[name] for name in Window._fields))
            return [fused_conv(use.op_input(x), resources[0], steps, window, kernels)]
        # In the op's own shape, so that XLA cancels these slices against any concatenation inside it.
        y = fused_linear(use.op_input(x).reshape(-1, 1, 1, use.spec.in_channels), resources, steps, kernels)
        ends = np.cumsum([resource.spec.out_channels for resource in resources]).tolist()
        return [y[..., start:end] for start, end in zip([0, *ends], ends, strict=False)]


def _look_up(use: Use, ids: jax.Array, table: Any, options: dict[str, Any]) -> jax.Array:
    """By now JAX has wrapped negative ids, so all that lie outside the table are clamped or filled."""
    ids = ids[..., use.options["column"]] if "column" in use.options else ids
    inside = jnp.clip(ids, 0, min(use.spec.out_channels - 1, jnp.iinfo(ids.dtype).max))
    rows = shared_gather(inside, table, dtype=use.dtype, **options)
    fill = use.options.get("fill")
    return (
        rows if fill is None else jnp.where((inside == ids)[..., None], rows, jnp.asarray(fill, rows.dtype))
    )


def accelerate(
    apply: Callable[..., Any], *, backend: str = "auto", compute_dtype: Any = None
) -> Callable[..., Any]:
    """Makes `apply(params, *args, **kwargs)` take parameters whose weights are resources.

    The result equals `apply(decompress(params), *args, **kwargs)`, within the ops' error bounds. Layers
    run on the ops, with a following bias and ReLU fused, and projections of one input merged. Any
    other use of a resource runs on its unpacked weight; `summary` lists those.

    Every call traces `apply`, so wrap the result in `jax.jit`. As there, `apply` gets a copy of its
    arguments, and must return the state that it changes.

    Args:
        apply: Any JAX function whose first argument is a pytree of parameters.
        backend: "reference", "opencl", or "auto" to choose for each layer.
        compute_dtype: `jnp.int8` or `jnp.float16` lets quantized layers round their inputs to that type.

    Example:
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
        program = Program(apply, Weights.of("accelerate", params), args, kwargs, is_resource, PATTERNS)
        if program.lost_updates:
            warnings.warn(
                f"accelerate: the function changes {', '.join(map(repr, program.lost_updates))} in place, "
                "but it runs on a copy of its arguments, so the change is lost. Split off the state that "
                "changes, pass it as another argument, and return it.",
                stacklevel=2,
            )
        return program.run(_Accelerator(backend, compute_dtype))

    return accelerated
