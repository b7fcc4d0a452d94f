"""Runs planned calls as one op: a group side by side, or a convolution and the depthwise one after it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._graph.arrays import pack_array
from mnnjax._graph.chains import Arithmetic, Call
from mnnjax._graph.fusion import Group
from mnnjax._graph.graph import Operand
from mnnjax._graph.interpreter import Env, layer_indices, read, with_derivative_of, with_free_sharding
from mnnjax._graph.uses import Use
from mnnjax._jaxpr.jaxprs import bind
from mnnjax._ops import epilogue
from mnnjax._ops.convolution.call import RunOptions, fused_conv, fused_linear
from mnnjax._ops.convolution.conv_depthwise import JoinedLayer, joined_conv
from mnnjax._ops.convolution.transposed import conv_transpose
from mnnjax._ops.gather import shared_gather
from mnnjax._ops.resource import Resource, is_resource
from mnnjax._ops.weight_format import format_of


def _resource(use: Use, env: Env) -> Resource:
    """The use's resource, with at most one stack axis."""
    view = use.view
    resource, depth = read(view.weight, env), len(view.layer)
    if not is_resource(resource):
        return pack_array(resource, use)
    if any(cast.primitive.name == "stop_gradient" for cast in view.casts):
        resource = jax.lax.stop_gradient(resource)
    if depth > 1:
        resource = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[depth:]), resource)
    return resource


def _flat_layer(use: Use, env: Env) -> Any:
    indices, shape = layer_indices(use.view, env), use.view.weight.aval.shape
    if len(indices) < 2:
        return indices[0] if indices else None
    return sum(index * math.prod(shape[axis + 1 : len(indices)]) for axis, index in enumerate(indices))


def _look_up(use: Use, ids: jax.Array, table: Any, kernels: RunOptions) -> jax.Array:
    """By now JAX has wrapped negative ids, so all that lie outside the table are clamped or filled."""
    ids = ids[..., use.options["column"]] if "column" in use.options else ids
    inside = jnp.clip(ids, 0, min(use.spec.out_channels - 1, jnp.iinfo(ids.dtype).max))
    options: dict[str, Any] = {"backend": kernels.backend, "layer": kernels.layer}
    rows = shared_gather(inside, table, dtype=use.dtype, **options)
    fill = use.options.get("fill")
    return (
        rows if fill is None else jnp.where((inside == ids)[..., None], rows, jnp.asarray(fill, rows.dtype))
    )


def _epilogue(group: Group, env: Env) -> list[epilogue.Step]:
    """The steps of calls whose results lie side by side."""

    def steps(call: Call) -> list[epilogue.Step]:
        return [
            step.kind(step.array(read(step.operand, env), call.use.y_shape))
            if isinstance(step, Arithmetic)
            else step
            for step in call.steps
        ]

    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=-1), *map(steps, group))


def _stage(call: Call, env: Env) -> JoinedLayer:
    return JoinedLayer(_resource(call.use, env), _epilogue((call,), env), call.use.window)


def _run_op(groups: Sequence[Group], env: Env, kernels: RunOptions) -> list[jax.Array]:
    group = groups[0]
    use, resources = group[0].use, [_resource(call.use, env) for call in group]
    x, kernels = read(use.x, env), kernels._replace(layer=_flat_layer(use, env))
    if use.kind == "lookup":
        return [_look_up(use, jnp.asarray(x), resources[0], kernels)]
    if format_of(resources[0]).int8_block_size(resources[0]) is None:  # only quantized layers round inputs
        kernels = kernels._replace(compute_dtype=None)
    if use.is_transposed:
        options = {name: getattr(kernels, name) for name in ("backend", "compute_dtype", "layer")}
        options |= {name: use.options[name] for name in ("padding", "dilation")}
        return [
            conv_transpose(
                use.channels_last(x), resources[0], stride=use.options["input_dilation"], **options
            )
        ]
    x = use.op_input(x)
    if len(groups) > 1:
        return [joined_conv(x, _stage(group[0], env), _stage(groups[1][0], env), kernels)]
    if use.is_conv:
        return [fused_conv(x, *_stage(group[0], env), kernels)]
    # In the op's own shape, so that XLA cancels these slices against any concatenation inside it.
    rows = x.reshape(*use.y_shape[:-1], use.spec.in_channels)
    y = fused_linear(rows, resources, _epilogue(group, env), kernels)
    ends = np.cumsum([resource.spec.out_channels for resource in resources]).tolist()
    return [y[..., start:end] for start, end in zip([0, *ends], ends, strict=False)]


def _operands(groups: Sequence[Group]) -> list[Operand]:
    inner = [call.output for group in groups[:-1] for call in group]
    return [each for group in groups for call in group for each in call.operands if each not in inner]


def _run(groups: Sequence[Group], env: Env, kernels: RunOptions) -> list[jax.Array]:
    def run(env: Env) -> list[jax.Array]:
        results = zip(groups[-1], _run_op(groups, env, kernels), strict=True)
        return [call.axes.apply(y).astype(call.output.aval.dtype) for call, y in results]

    return with_free_sharding(run, _operands(groups), env, [call.output for call in groups[-1]])


def _run_steps(group: Group, env: Env) -> Env:
    """The calls' outputs by the function's own equations, from the bare products in `env`."""
    nodes = [node for call in group for node in call.absorbed]

    def run(values: list[Any]) -> list[Any]:
        own = env | dict(zip(products, values, strict=True))
        for node in nodes:
            (own[node.outputs[0]],) = bind(node.eqn, [read(each, own) for each in node.inputs])
        return [own[call.output] for call in group]

    products = [call.node.outputs[0] for call in group]
    if any(isinstance(step, epilogue.Activation) for call in group for step in call.steps):
        run = jax.checkpoint(run)  # a gradient would keep several arrays for one such function
    return dict(zip((call.output for call in group), run([env[each] for each in products]), strict=True))


def run_groups(groups: Sequence[Group], prepared: Mapping[Call, Call], env: Env, kernels: RunOptions) -> Env:
    """Runs one group, or two that are joined, as the equal calls that are `prepared`.

    Derivatives come from the bare products and the function's own equations.
    """
    ready = [tuple(prepared.get(call, call) for call in group) for group in groups]
    outputs = [call.output for call in groups[-1]]

    def unfused(env: Env) -> list[jax.Array]:
        for group in groups:
            bare = tuple(Call(call.node, call.use, call.use.y_axes) for call in group)
            env = env | dict(zip((call.output for call in bare), _run([bare], env, kernels), strict=True))
            env |= _run_steps(group, env)
        return [env[output] for output in outputs]

    first = groups[0][0]
    if len(groups) > 1 or first.steps or ready[0][0].use.view != first.use.view:
        operands = _operands(groups) + _operands(ready)
        results = with_derivative_of(unfused, lambda env: _run(ready, env, kernels), operands, env)
    else:
        results = _run(groups, env, kernels)
    return dict(zip(outputs, results, strict=True))
