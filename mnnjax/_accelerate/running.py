"""Runs the graph that the passes give: each `FusedNode` as one op, and the rest as JAX would."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._graph.calls import Arithmetic, Call, EpilogueStep, FusedNode, Rounding
from mnnjax._graph.passes.plain_convolutions import pack_array
from mnnjax._graph.rounding import read_grid
from mnnjax._graph.sharding import with_free_sharding
from mnnjax._graph.uses import Use
from mnnjax._graph.views import View
from mnnjax._jaxpr.evaluation import Evaluator, as_traced, evaluate, with_derivative_of
from mnnjax._jaxpr.function import Env, Function, Node, Operand, Substitute
from mnnjax._jaxpr.primitives import Kind, kind_of
from mnnjax._jaxpr.witnesses import witness_indices, witness_result
from mnnjax._ops import epilogue, policy
from mnnjax._ops.convolution.call import RunOptions, convolution_sizes, fused_conv, fused_linear, shaped_steps
from mnnjax._ops.convolution.conv_depthwise import JoinedLayer, joined_conv
from mnnjax._ops.convolution.geometry import Geometry
from mnnjax._ops.convolution.in_bytes import Bytes, byte_product
from mnnjax._ops.convolution.transposed import conv_transpose
from mnnjax._ops.gather import shared_gather
from mnnjax._ops.resource import Resource, is_resource
from mnnjax._ops.target import current_target
from mnnjax._ops.weight_format import format_of


def _resource(use: Use, env: Env) -> Resource:
    """Gives the use's resource, with at most one stack axis, and without a rounding that the graph does."""
    view = use.view
    resource, depth = view.weight.read(env), len(view.layer)
    if not is_resource(resource):
        return pack_array(resource, use)
    if resource._has_grid or not policy.rounds_rows_in_op(current_target("reference")):
        resource = resource._with_rounding(None)
    if any(kind_of(cast.primitive.name) is Kind.STOP_GRADIENT for cast in view.casts):
        resource = jax.lax.stop_gradient(resource)
    if depth > 1:
        resource = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[depth:]), resource)
    return resource


def _flat_layer(view: View, env: Env) -> Any:
    indices = view.indices(env)
    if len(indices) < 2:
        return indices[0] if indices else None
    return sum(index * math.prod(view.stack_shape[axis + 1 :]) for axis, index in enumerate(indices))


def _look_up(use: Use, ids: jax.Array, table: Any, options: RunOptions) -> jax.Array:
    """Gathers rows. JAX has already wrapped negative ids, so any outside the table is clamped or filled."""
    ids = ids[..., use.options["column"]] if "column" in use.options else ids
    witness_indices(ids, use.spec.out_channels)
    inside = jnp.clip(ids, 0, min(use.spec.out_channels - 1, jnp.iinfo(ids.dtype).max))
    keywords: dict[str, Any] = {"backend": options.backend, "layer": options.layer}
    rows, fill = shared_gather(inside, table, dtype=use.dtype, **keywords), use.options.get("fill")
    if fill is None:
        return rows
    return jnp.where((inside == ids)[..., None], rows, jnp.asarray(fill, rows.dtype))


def _step(step: EpilogueStep, use: Use, env: Env) -> epilogue.Step:
    if isinstance(step, Rounding):
        return epilogue.Round(read_grid(step.grid, env))
    if not isinstance(step, Arithmetic):
        return step
    if isinstance(operand := step.operand.read(env), Bytes):
        return epilogue.AddBytes(step.axes.undo(operand.codes, use.y_shape), operand.grid)
    return step.kind(step.array(operand, use.y_shape))


def _epilogue(calls: Sequence[Call], env: Env) -> list[epilogue.Step]:
    """Gives the steps of calls whose results lie side by side."""
    steps = ([_step(step, call.use, env) for step in call.steps] for call in calls)
    return epilogue.map_operands(lambda *parts: jnp.concatenate(parts, axis=-1), *steps)


def _run_on_bytes(call: Call, env: Env, options: RunOptions) -> Any:
    """Gives the call's output, which is `Bytes` if it writes those."""
    use, x, resource = call.use, call.use.x.read(env), _resource(call.use, env)
    assert use.x_axes is not None and call.input_grid is not None
    geometry = Geometry(use.y_shape[0])
    if use.is_conv:
        geometry, _ = convolution_sizes(use.x_shape, resource, use.window)
    if isinstance(x, Bytes):
        x = x.moved(use.x_axes.undo(x.codes, use.x_shape), use.x_axes.unmixed_items)
    else:
        images = use.channels_last(x).reshape(geometry.batch, *geometry.image, -1)
        grid = read_grid(call.input_grid, env)
        x = Bytes.of(images, grid, options.backend)
    operands = [(step.operand.read(env), step.axes) for step in call.arithmetic]
    residuals = [
        held.moved(held.codes, axes.unmixed_items) for held, axes in operands if isinstance(held, Bytes)
    ]
    steps = shaped_steps(_epilogue([call], env), geometry, use.y_shape, use.dtype)
    layer = _flat_layer(use.view, env)
    y = byte_product(
        geometry, x, resource, steps, residuals, use.dtype, call.writes_bytes, options.backend, layer
    )
    if call.writes_bytes:
        return y.moved(call.axes.apply(y.codes), call.axes.unmixed_items)
    return call.axes.apply(y).astype(call.output.aval.dtype)


def _run_op(calls: Sequence[Call], is_joined: bool, env: Env, options: RunOptions) -> list[jax.Array]:
    use, resources = calls[0].use, [_resource(call.use, env) for call in calls]
    x, options = use.x.read(env), options._replace(layer=_flat_layer(use.view, env))
    if use.kind == "lookup":
        return [_look_up(use, jnp.asarray(x), resources[0], options)]
    stored = use.view.weight.read(env)
    if not format_of(resources[0]).is_quantized or getattr(stored, "input_rounding", None):
        # Only quantized layers round their inputs, and one that has a rounding of its own gets just that.
        options = options._replace(compute_dtype=None)
    if use.is_transposed:
        keywords = {name: getattr(options, name) for name in ("backend", "compute_dtype", "layer")}
        keywords |= {name: use.options[name] for name in ("padding", "dilation")}
        stride = use.options["input_dilation"]
        return [conv_transpose(use.channels_last(x), resources[0], stride=stride, **keywords)]
    x = use.op_input(x)
    if is_joined:
        first, last = (
            JoinedLayer(resource, _epilogue([call], env), call.use.window)
            for call, resource in zip(calls, resources, strict=True)
        )
        return [joined_conv(x, first, last, options)]
    if use.is_conv:
        return [fused_conv(x, resources[0], _epilogue(calls, env), use.window, options)]
    # In the op's own shape, XLA cancels these slices against any concatenation inside it.
    rows = x.reshape(*use.y_shape[:-1], use.spec.in_channels)
    may_round = options.backend == "auto" and policy.may_round(current_target(), use.dtype, use.precision)
    options = options._replace(may_round=may_round)
    y = fused_linear(rows, resources, _epilogue(calls, env), options)
    ends = np.cumsum([resource.spec.out_channels for resource in resources]).tolist()
    return [y[..., start:end] for start, end in zip([0, *ends], ends, strict=False)]


def _run_fused(node: FusedNode, env: Env, options: RunOptions) -> list[jax.Array]:
    calls = node.prepared or node.calls

    def run(env: Env) -> list[jax.Array]:
        results = _run_op(calls, node.is_joined, env, options)
        ends = zip(calls[-len(results) :], results, strict=True)
        return [call.axes.apply(y).astype(call.output.aval.dtype) for call, y in ends]

    return with_free_sharding(run, node.inputs, env, node.outputs)


def _run_unfused(node: FusedNode, env: Env, options: RunOptions) -> list[jax.Array]:
    """Runs the bare products on the ops, and then the function's own equations, for their derivative."""
    for calls in [[call] for call in node.calls] if node.is_joined else [node.calls]:
        bare = FusedNode.of([Call(call.node, call.use, call.use.y_axes) for call in calls])
        outputs = [call.output for call in calls]
        steps = Function(bare.outputs, [step for call in calls for step in call.absorbed], outputs)
        run: Callable[..., list[Any]] = functools.partial(as_traced.run, steps, env)
        if any(isinstance(step, epilogue.Activation) for call in calls for step in call.steps):
            run = jax.checkpoint(run)  # A gradient would keep several arrays for one such function.
        env = env | dict(zip(outputs, run(_run_fused(bare, env, options)), strict=True))
    return [env[output] for output in node.outputs]


@dataclasses.dataclass(frozen=True)
class Accelerator(Evaluator):
    options: RunOptions

    def read(self, operand: Operand, env: Env) -> Any:
        return operand.read(env, self.options.backend) if isinstance(operand, View) else operand.read(env)

    def run_node(self, node: Node, env: Env) -> Sequence[Any]:
        if isinstance(node, FusedNode) and node.calls[0].input_grid:
            return [_run_on_bytes((node.prepared or node.calls)[0], env, self.options)]
        if isinstance(node, FusedNode):
            results = self._run_with_derivative(node, env)
        elif isinstance(node, Substitute):
            run = functools.partial(evaluate.run_node, node)
            results = with_free_sharding(run, node.inputs, env, node.outputs)
        else:
            return super().run_node(node, env)
        for result in jax.tree.leaves(results):
            if not isinstance(result, Bytes):
                witness_result(result)
        return results

    def _run_with_derivative(self, node: FusedNode, env: Env) -> list[jax.Array]:
        fused, first = functools.partial(_run_fused, node, options=self.options), node.calls[0]
        is_packed_early = node.prepared and node.prepared[0].use.view != first.use.view
        if not (node.is_joined or first.steps or is_packed_early):
            return fused(env)
        unfused = functools.partial(_run_unfused, node, options=self.options)
        return with_derivative_of(unfused, fused, node.inputs, env)
