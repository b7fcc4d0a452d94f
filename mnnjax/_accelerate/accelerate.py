"""Runs an unchanged function on compressed parameters."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax

from mnnjax._accelerate.in_place import InPlaceChanges
from mnnjax._accelerate.running import Accelerator
from mnnjax._graph.attention import find_attention
from mnnjax._graph.passes.fuse import fuse
from mnnjax._graph.passes.hold_bytes import hold_bytes, holds_bytes
from mnnjax._graph.passes.join import conv_and_depthwise
from mnnjax._graph.passes.merge import merge
from mnnjax._graph.passes.plain_convolutions import plain_convolution
from mnnjax._graph.passes.pooling import max_pooling
from mnnjax._graph.passes.prepare import prepare
from mnnjax._graph.passes.round_inputs import round_inputs
from mnnjax._graph.program import Program, Trace, check_function
from mnnjax._graph.rewriting import Context, Pass, matching
from mnnjax._jaxpr.building import Builder
from mnnjax._jaxpr.evaluation import with_derivative_of
from mnnjax._jaxpr.function import Env, all_nodes, reads
from mnnjax._jaxpr.witnesses import witness_function
from mnnjax._ops import policy
from mnnjax._ops.backend import check_backend
from mnnjax._ops.convolution.call import RunOptions, check_compute_dtype
from mnnjax._ops.resource import is_resource
from mnnjax._ops.target import current_target
from mnnjax._params.weights import Weights
from mnnjax._regions.primitive import Staged

# Each sees what those before it have left.
PASSES: list[Pass] = [
    round_inputs,
    matching(find_attention),
    matching(plain_convolution),
    fuse,
    hold_bytes,
    matching(max_pooling),
    merge,
    matching(conv_and_depthwise),
    prepare,
]


def _after_passes(program: Program, context: Context, may_hold_bytes: bool) -> Program:
    passes = (step for step in PASSES if may_hold_bytes or step is not hold_bytes)
    return program.rewritten(*(functools.partial(step, context=context) for step in passes))  # type: ignore[call-arg]


class Accelerated(NamedTuple):
    """One call of a model, after all the passes. `accelerate` runs it, and `summary` prints it."""

    source: Program  # before the passes
    program: Program
    context: Context
    changes: InPlaceChanges

    @classmethod
    def of(
        cls,
        caller: str,
        apply: Callable[..., Any],
        params: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        options: RunOptions,
    ) -> Self:
        weights, changes = (
            Weights.of(caller, params),
            InPlaceChanges(apply, params, tuple(args), dict(kwargs)),
        )
        program = Trace.of(changes, weights, args, kwargs).program(is_resource)
        program = dataclasses.replace(program, graph=changes.without_idle_edits(program.graph))
        context = Context(program.env(weights.values), options, current_target(options.backend))
        # Bytes have no derivative, and the wrapper that gives a graph another's allows no effects.
        may_hold_bytes = not any(node.has_effects for node in program.graph.nodes)
        return cls(program, _after_passes(program, context, may_hold_bytes), context, changes)

    def _arrays(self) -> list[Any]:
        trace, evaluator = self.program.trace, Accelerator(self.context.options)
        if not holds_bytes(self.program.graph):
            return self.program.arrays(evaluator, trace.weights.values, trace.data)
        graph = self.source.graph
        arguments = zip(graph.inputs, trace.weights.values + trace.data, strict=True)
        env = self.source.env(trace.weights.values) | {value: array for value, array in arguments if value}

        def run(program: Program, env: Env) -> list[Any]:
            return evaluator.run(program.graph, env, [value and env[value] for value in graph.inputs])

        operands = [*graph.outputs, *(operand for node in all_nodes(graph.nodes) for operand in node.inputs)]
        return with_derivative_of(
            lambda env: run(_after_passes(self.source, self.context, may_hold_bytes=False), env),
            functools.partial(run, self.program),
            [*env, *(value for value in reads(operands) if value.constant is not None)],
            env,
        )

    def staged(self) -> Staged | None:
        """Stages the graph as one primitive, where ops gain from running together with their neighbours."""
        if not policy.stages_whole_model(self.context.target):
            return None
        trace, evaluator = self.program.trace, Accelerator(self.context.options)
        run = functools.partial(self.program.arrays, evaluator)
        return Staged.of(run, trace.weights.values, trace.data, self.context.target)

    def run(self) -> Any:
        trace, staged = self.program.trace, self.staged()
        if staged is None:
            return self.changes.result(self._arrays())
        arrays = staged.run()
        if staged.traced.is_one_primitive and any(isinstance(array, jax.core.Tracer) for array in arrays):
            witness_function(Builder.build(trace.jaxpr), trace.dense_arguments)
        return self.changes.result(arrays)


def run_options(caller: str, apply: Any, backend: str, compute_dtype: Any) -> RunOptions:
    check_function(caller, apply)
    check_backend(caller, backend)
    check_compute_dtype(caller, compute_dtype)
    return RunOptions(backend, compute_dtype=compute_dtype)


def accelerate(
    apply: Callable[..., Any], *, backend: str = "auto", compute_dtype: Any = None
) -> Callable[..., Any]:
    """Makes `apply(params, *args, **kwargs)` take parameters whose weights are resources.

    The result equals `apply(decompress(params), *args, **kwargs)`, within the ops' error bounds. Layers
    run on the ops, with the bias, batch norm, residual, gate and activation after them fused, and
    projections of one input merged. So do convolutions with plain arrays, where that is faster. Any other
    use of a resource runs on its unpacked weight; `summary` lists those.

    Every call traces `apply`, so wrap the result in `jax.jit`. What `apply` changes in its arguments in
    place, such as a cache or NNX's random streams, changes in yours too.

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
    options = run_options("accelerate", apply, backend, compute_dtype)

    # Not `updated`: the attributes of a jitted function, such as `lower`, would bypass this one.
    @functools.wraps(apply, updated=())
    def accelerated(params: Any, /, *args: Any, **kwargs: Any) -> Any:
        return Accelerated.of("accelerate", apply, params, args, kwargs, options).run()

    return accelerated
