"""Runs a `Function` in JAX. Control flow is rebuilt around its bodies."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.sharding import PartitionSpec

from mnnjax._jaxpr.function import Env, Function, Node, Operand, Substitute, reads
from mnnjax._jaxpr.primitives import bind, carried, open_jaxpr


class Evaluator:
    """Computes what a function does. A subclass takes over some nodes in `run_node`."""

    def __call__(self, function: Function, *arguments: Any) -> list[Any]:
        return self.run(function, {}, arguments)

    def run(self, function: Function, env: Env, arguments: Sequence[Any]) -> list[Any]:
        """`env` holds what the function reads in place, and `arguments` has an entry for each input."""
        env = env | {value: array for value, array in zip(function.inputs, arguments, strict=True) if value}
        self.run_nodes(function, env)
        return [output.read(env) for output in function.outputs]

    def run_nodes(self, function: Function, env: Env) -> None:
        for node in function.nodes:
            env.update(zip(node.outputs, self.run_node(node, env), strict=True))

    def run_node(self, node: Node, env: Env) -> Sequence[Any]:
        if node.bodies:
            return _CONTROL_FLOW[node.name](self, node, env)
        arguments = self.arguments(node, env)
        return node.function(*arguments) if isinstance(node, Substitute) else bind(node.eqn, arguments)

    def read(self, operand: Operand, env: Env) -> Any:
        return operand.read(env)

    def arguments(self, node: Node, env: Env) -> list[Any]:
        """Gives a node's inputs as arrays, with None for those that its bodies read in place."""
        return [None if at in node.entering else self.read(x, env) for at, x in enumerate(node.inputs)]


class _AsTraced(Evaluator):
    """Runs each equation as JAX traced it, whatever bodies its node has."""

    def run_node(self, node: Node, env: Env) -> Sequence[Any]:
        return bind(node.eqn, self.arguments(node, env))


evaluate, as_traced = Evaluator(), _AsTraced()


def traced_values(operands: Iterable[Operand], env: Env) -> Env:
    """Gives the values that these operands read, to pass to a function that may not close over tracers."""
    return {
        value: value.read(env)
        for value in reads(operands)
        if value.constant is None or isinstance(value.constant, jax.core.Tracer)
    }


def at_some(function: Callable[..., Any], values: Sequence[Any], free: Sequence[int]) -> Callable[..., Any]:
    """Makes a function of only the arguments at the positions `free`. The others keep these values."""

    def of_free(*arguments: Any) -> Any:
        changed = dict(zip(free, arguments, strict=True))
        return function(*(changed.get(at, value) for at, value in enumerate(values)))

    return of_free


def call_with_derivative_of(
    original: Callable[..., Any], function: Callable[..., Any], *arguments: Any
) -> Any:
    """Gives `function(*arguments)`, or under differentiation the equal `original(*arguments)`."""
    leaves, structure = jax.tree.flatten(arguments)

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        free = [at for at, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        of_free = at_some(lambda *leaves: original(*jax.tree.unflatten(structure, leaves)), primals, free)
        return jax.jvp(of_free, [primals[at] for at in free], [tangents[at] for at in free])

    call = jax.custom_jvp(lambda *leaves: function(*jax.tree.unflatten(structure, leaves)))
    call.defjvp(rule, symbolic_zeros=True)
    return call(*leaves)


def with_derivative_of(
    original: Callable[[Env], list[Any]],
    function: Callable[[Env], list[Any]],
    operands: Iterable[Operand],
    env: Env,
) -> list[Any]:
    """Is `call_with_derivative_of` for two functions that read `operands` from an environment."""
    values = traced_values(operands, env)
    keys = list(values)

    def on_contents(run: Callable[[Env], list[Any]]) -> Callable[..., list[Any]]:
        return lambda *contents: run(dict(zip(keys, contents, strict=True)))

    return call_with_derivative_of(on_contents(original), on_contents(function), *values.values())


def loop_arguments(evaluator: Evaluator, node: Node, env: Env) -> tuple[list[Any], list[Any], list[Any]]:
    """Splits a loop's arguments into those that stay, those that it carries, and those that it slices."""
    arguments, carries = evaluator.arguments(node, env), carried(node.eqn)
    return arguments[: carries.start], arguments[carries.start : carries.stop], arguments[carries.stop :]


def scan_step(
    evaluator: Evaluator, node: Node, env: Env, index: Any, fixed: list[Any], carry: list[Any], slices: Any
) -> tuple[list[Any], list[Any]]:
    (body,) = node.bodies
    results = evaluator.run(body, env | {body.step: index} if body.step else env, fixed + carry + slices)
    return results[: len(carry)], results[len(carry) :]


def _scan(evaluator: Evaluator, node: Node, env: Env) -> list[Any]:
    fixed, carry, stacks = loop_arguments(evaluator, node, env)
    options = {name: node.eqn.params[name] for name in ("length", "reverse", "unroll")}
    indices = jnp.arange(options["length"], dtype=jnp.int32) if node.bodies[0].step else None

    def step(carry: list[Any], inputs: tuple[Any, list[Any]]) -> tuple[list[Any], list[Any]]:
        return scan_step(evaluator, node, env, inputs[0], fixed, carry, inputs[1])

    carry, stacked = jax.lax.scan(step, carry, (indices, stacks), **options)
    return carry + stacked


def _while(evaluator: Evaluator, node: Node, env: Env) -> list[Any]:
    (test, body), params = node.bodies, node.eqn.params
    fixed, carry, _ = loop_arguments(evaluator, node, env)

    def goes_on(carry: list[Any]) -> Any:
        return evaluator.run(test, env, fixed[: params["cond_nconsts"]] + carry)[0]

    def step(carry: list[Any]) -> list[Any]:
        return evaluator.run(body, env, fixed[params["cond_nconsts"] :] + carry)

    if not open_jaxpr(params["cond_jaxpr"])[0].outvars[0].aval.ndim:
        return jax.lax.while_loop(goes_on, step, carry)

    def masked_step(carry: list[Any]) -> list[Any]:
        """A `vmap` inside the function left one test per item. Items that are done keep their values."""
        results, mask = step(carry), goes_on(carry)
        masks = (jnp.expand_dims(mask, range(mask.ndim, result.ndim)) for result in results)
        return list(map(jnp.where, masks, results, carry))

    return jax.lax.while_loop(lambda carry: jnp.any(goes_on(carry)), masked_step, carry)


def _cond(evaluator: Evaluator, node: Node, env: Env) -> list[Any]:
    index, *arguments = evaluator.arguments(node, env)
    return jax.lax.switch(
        index, [lambda body=body: evaluator.run(body, env, arguments) for body in node.bodies]
    )


def _remat(evaluator: Evaluator, node: Node, env: Env) -> list[Any]:
    return jax.checkpoint(
        lambda arguments: evaluator.run(node.bodies[0], env, arguments),
        policy=node.eqn.params["policy"],
        prevent_cse=any(jax.tree.leaves(node.eqn.params["prevent_cse"])),
    )(evaluator.arguments(node, env))


def _shard_map(evaluator: Evaluator, node: Node, env: Env) -> list[Any]:
    params, values = node.eqn.params, traced_values([node.inputs[at] for at in sorted(node.entering)], env)

    def shard(contents: list[Any], *arguments: Any) -> tuple[Any, ...]:
        return tuple(evaluator.run(node.bodies[0], dict(zip(values, contents, strict=True)), arguments))

    results = jax.shard_map(
        shard,
        mesh=params["mesh"],
        in_specs=(PartitionSpec(), *params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(list(values.values()), *evaluator.arguments(node, env))
    return list(results)


def _custom_derivative(evaluator: Evaluator, node: Node, env: Env) -> list[Any]:
    """Runs the body for values, and the user's own rule, on plain arrays, for derivatives."""
    return with_derivative_of(
        lambda env: bind(node.eqn, [operand.read(env) for operand in node.inputs]),
        lambda env: evaluator.run(node.bodies[0], env, evaluator.arguments(node, env)),
        node.inputs,
        env,
    )


_CONTROL_FLOW: dict[str, Callable[[Evaluator, Node, Env], list[Any]]] = {
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "remat2": _remat,
    "shard_map": _shard_map,
    "custom_jvp_call": _custom_derivative,
    "custom_vjp_call": _custom_derivative,
}
