"""Runs a graph. Control flow is rebuilt around the weights, which stay whole outside it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.sharding import PartitionSpec

from mnnjax._graph.graph import Body, Node, Operand, Value, View, reads
from mnnjax._jaxpr.jaxprs import bind, scan_counts
from mnnjax._ops.resource import is_resource
from mnnjax._ops.sharding import on_automatic_axes
from mnnjax._params.weights import restore

Env = dict[Value, Any]


def clamped(index: Any, count: int) -> jax.Array:
    index = jnp.asarray(index)  # narrowed last, since a large index would wrap around
    return jnp.clip(index, 0, min(count - 1, jnp.iinfo(index.dtype).max)).astype(jnp.int32)


def layer_indices(view: View, env: Env) -> list[Any]:
    """The view's index into each leading axis, clamped as `dynamic_slice` does."""
    return [
        index if isinstance(index, int) else clamped(read(index, env), count)
        for index, count in zip(view.layer, view.weight.aval.shape, strict=False)
    ]


def read(operand: Operand, env: Env, backend: str = "reference") -> Any:
    """An operand as an array. A view is unpacked."""
    if isinstance(operand, Value):
        return env[operand] if operand.constant is None else env.get(operand, operand.constant)
    weight = read(operand.weight, env)
    for index in layer_indices(operand, env):
        if is_resource(weight) and not weight.stack_shape:
            weight = restore(weight, backend)
        weight = jax.tree.map(lambda leaf, index=index: jnp.asarray(leaf)[index], weight)
    array = operand.axes.apply(restore(weight, backend) if is_resource(weight) else jnp.asarray(weight))
    for cast in operand.casts:
        (array,) = bind(cast, [array])
    return array


def read_arguments(node: Node, env: Env, backend: str = "reference") -> list[Any]:
    """A node's inputs as arrays, with None for the views that enter its bodies."""
    return [None if at in node.entering else read(each, env, backend) for at, each in enumerate(node.inputs)]


def _variables(operands: list[Operand], env: Env) -> Env:
    """What reading these operands takes, for a function that may not close over tracers."""
    return {
        value: read(value, env)
        for value in reads(operands)
        if value.constant is None or isinstance(value.constant, jax.core.Tracer)
    }


def with_free_sharding(
    function: Callable[[Env], list[Any]], operands: list[Operand], env: Env, results: list[Value | None]
) -> list[Any]:
    """`function(env)`, which reads `operands`. Each result is sharded like its value, or else replicated."""
    values = _variables(operands, env)
    shardings = [value.aval.sharding for value in [*values, *filter(None, results)]]
    specs = [result.aval.sharding.spec if result else PartitionSpec() for result in results]
    run = on_automatic_axes(
        lambda contents: function(dict(zip(values, contents, strict=True))), shardings, specs
    )
    return run(list(values.values()))


def with_derivative_of(
    original: Callable[[Env], list[Any]],
    function: Callable[[Env], list[Any]],
    operands: list[Operand],
    env: Env,
) -> list[Any]:
    """`function(env)`, or under differentiation the equal `original(env)`. Both read `operands`."""
    values = _variables(operands, env)
    leaves, structure = jax.tree.flatten(list(values.values()))

    def rebuild(leaves: Sequence[Any]) -> Env:
        return dict(zip(keys, jax.tree.unflatten(structure, leaves), strict=True))

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        moving = {at: each for at, each in enumerate(tangents) if not isinstance(each, SymbolicZero)}

        def of_moving(changed: dict[int, Any]) -> list[Any]:
            return original(rebuild([changed.get(at, primal) for at, primal in enumerate(primals)]))

        return jax.jvp(of_moving, ({at: primals[at] for at in moving},), (moving,))

    keys, call = list(values), jax.custom_jvp(lambda *leaves: function(rebuild(leaves)))
    call.defjvp(rule, symbolic_zeros=True)
    return call(*leaves)


class Interpreter:
    """Computes what the traced function does. Subclasses take over the nodes that use weights."""

    @property
    def backend(self) -> str:
        """What unpacks the weights of the other nodes."""
        return "reference"

    def run(self, body: Body, env: Env, arguments: Sequence[Any]) -> list[Any]:
        """`env` holds what the body's views need, and `arguments` has an entry for each input."""
        env = env | {value: each for value, each in zip(body.inputs, arguments, strict=True) if value}
        self.run_nodes(body, env)
        return [read(output, env) for output in body.outputs]

    def run_nodes(self, body: Body, env: Env) -> None:
        for node in body.nodes:
            self.run_node(node, env)

    def run_node(self, node: Node, env: Env) -> None:
        arguments = read_arguments(node, env, self.backend)
        if node.bodies:
            results = _CONTROL[node.name](self, node, env, arguments)
        else:
            results = bind(node.eqn, arguments)
        env.update(zip(node.outputs, results, strict=True))


def _scan(interpreter: Interpreter, node: Node, env: Env, arguments: list[Any]) -> list[Any]:
    (body,), params = node.bodies, node.eqn.params
    constants, carries = scan_counts(node.eqn)

    def step(carry: list[Any], inputs: tuple[Any, list[Any]]) -> tuple[list[Any], list[Any]]:
        index, slices = inputs
        assert body.step is not None
        results = interpreter.run(body, env | {body.step: index}, arguments[:constants] + carry + slices)
        return results[:carries], results[carries:]

    carry, stacked = jax.lax.scan(
        step,
        arguments[constants : constants + carries],
        (jnp.arange(params["length"], dtype=jnp.int32), arguments[constants + carries :]),
        reverse=params["reverse"],
        unroll=params["unroll"],
    )
    return carry + stacked


def _while(interpreter: Interpreter, node: Node, env: Env, arguments: list[Any]) -> list[Any]:
    (test, body), first = node.bodies, node.eqn.params["cond_nconsts"]
    second = first + node.eqn.params["body_nconsts"]

    def going(carry: list[Any]) -> Any:
        return interpreter.run(test, env, arguments[:first] + carry)[0]

    def step(carry: list[Any]) -> list[Any]:
        results = interpreter.run(body, env, arguments[first:second] + carry)
        mask = going(carry) if test.outputs[0].aval.ndim else None  # type: ignore[union-attr]
        if mask is None:
            return results
        # A vmap inside the function left one test an item: those that are done keep their values.
        masks = (jnp.expand_dims(mask, range(mask.ndim, new.ndim)) for new in results)
        return list(map(jnp.where, masks, results, carry))

    return jax.lax.while_loop(lambda carry: jnp.any(going(carry)), step, arguments[second:])


def _cond(interpreter: Interpreter, node: Node, env: Env, arguments: list[Any]) -> list[Any]:
    branches = [lambda body=body: interpreter.run(body, env, arguments[1:]) for body in node.bodies]
    return jax.lax.switch(arguments[0], branches)


def _remat(interpreter: Interpreter, node: Node, env: Env, arguments: list[Any]) -> list[Any]:
    params = node.eqn.params
    return jax.checkpoint(
        lambda arguments: interpreter.run(node.bodies[0], env, arguments),
        policy=params["policy"],
        prevent_cse=any(jax.tree.leaves(params["prevent_cse"])),
    )(arguments)


def _shard_map(interpreter: Interpreter, node: Node, env: Env, arguments: list[Any]) -> list[Any]:
    params, values = node.eqn.params, _variables([node.inputs[at] for at in sorted(node.entering)], env)

    def shard(contents: list[Any], *arguments: Any) -> tuple[Any, ...]:
        return tuple(interpreter.run(node.bodies[0], dict(zip(values, contents, strict=True)), arguments))

    results = jax.shard_map(
        shard,
        mesh=params["mesh"],
        in_specs=(PartitionSpec(), *params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(list(values.values()), *arguments)
    return list(results)


def _custom_derivative(interpreter: Interpreter, node: Node, env: Env, arguments: list[Any]) -> list[Any]:
    """Runs the body for values, and the user's own rule, on unpacked weights, for derivatives."""

    def call(env: Env) -> list[Any]:
        return interpreter.run(node.bodies[0], env, read_arguments(node, env))

    def original(env: Env) -> list[Any]:
        return bind(node.eqn, [read(each, env) for each in node.inputs])

    return with_derivative_of(original, call, node.inputs, env)


_CONTROL: dict[str, Callable[[Interpreter, Node, Env, list[Any]], list[Any]]] = {
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "remat2": _remat,
    "shard_map": _shard_map,
    "custom_jvp_call": _custom_derivative,
    "custom_vjp_call": _custom_derivative,
}
