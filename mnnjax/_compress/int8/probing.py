"""Runs a model on the calibration, for the ranges of its tensors and for what rounding each would cost.

A small error d in a tensor moves the output by J d. For random signs v, one backward pass gives g = Jᵀ v for
every tensor at once, and the mean of (g · d)² is |J d|². So one pass prices every grid of every tensor, and
every layer's weights, in the same unit: the output's squared error over its squared size.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mnnjax._compress.calibration.segments import LayerKey
from mnnjax._compress.int8.balance import InputMeans
from mnnjax._compress.int8.sites import Site, find_sites
from mnnjax._compress.measuring.output_error import SHORTEST_ROW
from mnnjax._compress.packer import Packer
from mnnjax._divergence import without_masked
from mnnjax._graph.axes import Axes
from mnnjax._graph.program import Program
from mnnjax._graph.rewriting import rewrite
from mnnjax._graph.uses import find_uses
from mnnjax._jaxpr.evaluation import evaluate
from mnnjax._jaxpr.function import Env
from mnnjax._jaxpr.primitives import bind
from mnnjax._ops.byte_grid import round_to_grid
from mnnjax._ops.convolution.rounding import rounded


class Extent(NamedTuple):
    """What one batch shows of a layer's input and result."""

    input_range: Any  # (low, high)
    result_range: Any
    means: InputMeans


class Trial(NamedTuple):
    """The roundings to price at one layer."""

    input_grids: Any  # [n, 2], or None
    result_grids: Any
    weight_error: Any  # in the weight's shape, or None


class Costs(NamedTuple):
    """What each rounding of a `Trial` adds to the output's relative squared error, or 0 if it had none."""

    input_grids: Any = 0.0
    result_grids: Any = 0.0
    rows: Any = 0.0  # This is the cost of rounding each row of the input by itself.
    weights: Any = 0.0


def _by_item(array: jax.Array) -> jax.Array:
    """Views a tensor whose channels are last as float32 `[items, pixels, channels]`."""
    array = jnp.atleast_2d(array.astype(jnp.float32))
    return array.reshape(len(array), -1, array.shape[-1])


def _cost(gradient: jax.Array, error: jax.Array) -> jax.Array:
    """Returns (g · d)² without the products of different items or channels, which are mostly noise."""
    return jnp.square((gradient * error).sum(axis=1)).sum()


def _grid_costs(gradient: jax.Array, x: jax.Array, grids: jax.Array) -> jax.Array:
    return jax.lax.map(lambda grid: _cost(gradient, round_to_grid(x, grid) - x), grids)


def _probe(output: jax.Array, key: jax.Array) -> jax.Array:
    """Returns random signs, divided by the output's norm. Rows are centred, as in `OutputError`."""
    signs = jax.random.rademacher(key, output.shape, jnp.float32)
    values = jnp.where(jnp.isfinite(output), without_masked(output), 0)
    if output.ndim and output.shape[-1] >= SHORTEST_ROW:
        signs, values = (array - array.mean(axis=-1, keepdims=True) for array in (signs, values))
    size = jnp.linalg.norm(values.ravel())
    return (signs / jnp.where(size > 0, size, jnp.inf)).astype(output.dtype)


class Prober:
    """Measures the layers of one trace, on any batch that fits it."""

    def __init__(self, program: Program, packers: Mapping[str, Packer]) -> None:
        # The graph is built again as `accelerate` will see it, so that each layer takes the same steps. There
        # a bias of any rank is no view, and an activation still has the body that it is recognised by.
        weights = program.trace.weights
        packed = {
            id(value) for path, value in zip(weights.paths, weights.values, strict=True) if path in packers
        }
        program = program.trace.program(lambda value: id(value) in packed)
        self._program = dataclasses.replace(program, graph=rewrite(program.graph, [find_uses]))
        self.sites = find_sites(self._program.graph, packers)
        self.extents, self.costs = jax.jit(self._extents), jax.jit(self._costs)

    def _run(self, arguments: Sequence[Any], nudges: Mapping[Any, jax.Array]) -> Env:
        """Computes all values. A nudge is added to a value, or to what one node reads as its input."""
        graph, by_node = self._program.graph, {site.call.node: site for site in self.sites}
        env = self._program.env(arguments)

        def store(values: Sequence[Any], arrays: Sequence[Any]) -> None:
            for value, array in zip(values, arrays, strict=True):
                env[value] = array + nudges[value] if value in nudges else array

        store(graph.inputs, arguments)
        for node in graph.nodes:
            own: Env = env
            if node in nudges:
                x: Any = by_node[node].use.x
                own = env | {x: x.read(env) + nudges[node]}
            store(node.outputs, evaluate.run_node(node, own))
        return env

    def _extents(self, arguments: Sequence[Any]) -> tuple[dict[LayerKey, Extent], list[Any]]:
        """Returns each layer's extent, and the arrays of the model's result."""
        env, found = self._run(arguments, {}), {}
        for site in self.sites:
            x, y = _by_item(site.use.channels_last(site.use.x.read(env))), site.call.output.read(env)
            inputs, results = [jnp.array([array.min(), array.max()], jnp.float32) for array in (x, y)]
            found[site.key] = Extent(inputs, results, InputMeans(x.mean(axis=(0, 1)), x.var(axis=(0, 1))))
        return found, [output.read(env) for output in self._program.graph.outputs]

    def result(self, arrays: list[Any]) -> Any:
        return self._program.trace.result.fill(arrays)

    def _gradients(self, arguments: Sequence[Any], key: jax.Array) -> tuple[dict[Any, Any], dict[Any, Any]]:
        """Returns the sites' inputs and outputs, and the gradients at those and at the sites' nodes."""
        values: list[Any] = [
            value
            for site in self.sites
            for value in (site.tensor, site.use.x, site.call.node.outputs[0], site.call.output)
        ]
        avals = {value: value.aval for value in values}
        avals |= {site.call.node: avals[site.use.x] for site in self.sites}

        def run(nudges: list[jax.Array]) -> tuple[list[jax.Array], list[Any]]:
            env = self._run(arguments, dict(zip(avals, nudges, strict=True)))
            outputs = [jnp.asarray(output.read(env)) for output in self._program.graph.outputs]
            floats = [output for output in outputs if jnp.issubdtype(output.dtype, jnp.floating)]
            return floats, [value.read(env) for value in values]

        zeros = [jnp.zeros(aval.shape, aval.dtype) for aval in avals.values()]
        outputs, backward, arrays = jax.vjp(run, zeros, has_aux=True)
        (gradients,) = backward(list(map(_probe, outputs, jax.random.split(key, len(outputs)))))
        return dict(zip(values, arrays, strict=True)), dict(zip(avals, gradients, strict=True))

    def _costs(
        self, arguments: Sequence[Any], trials: Mapping[LayerKey, Trial], key: jax.Array
    ) -> dict[LayerKey, Costs]:
        """Prices each layer's trial. Without a gradient all is free, and only a run can judge the choice."""
        try:
            arrays, gradients = self._gradients(arguments, key)
        except (ValueError, NotImplementedError):  # A `while_loop` or a callback has no gradient.
            return {site.key: Costs() for site in self.sites}
        return {site.key: _site_costs(site, trials[site.key], arrays, gradients) for site in self.sites}


def _site_costs(site: Site, trial: Trial, arrays: Env, gradients: Mapping[Any, jax.Array]) -> Costs:
    use, call = site.use, site.call

    def of_input(array: jax.Array) -> jax.Array:
        return _by_item(use.channels_last(array))

    def of_result(array: jax.Array, axes: Axes) -> jax.Array:
        items = use.x_shape[0] if len(use.x_shape) > 1 else 1
        return _by_item(axes.undo(array, (items, -1, use.spec.out_channels)))

    x = of_input(use.x.read(arrays))
    by_rows = rounded(x, "int8", use.spec.groups, use.spec.group_inputs)
    costs = Costs(rows=_cost(of_input(gradients[call.node]), by_rows - x))
    if trial.input_grids is not None:
        gradient = gradients[site.tensor]  # It comes through all readers, since all take the grid.
        for move in site.moves:
            (gradient,) = bind(move.eqn, [gradient])
        costs = costs._replace(input_grids=_grid_costs(of_input(gradient), x, trial.input_grids))
    if trial.result_grids is not None:
        gradient, y = (of_result(found[call.output], call.axes) for found in (gradients, arrays))
        costs = costs._replace(result_grids=_grid_costs(gradient, y, trial.result_grids))
    if trial.weight_error is not None:
        view = dataclasses.replace(use.view, layer=())
        error = view.read({view.weight: trial.weight_error})
        operands = [error if operand is use.view else operand.read(arrays) for operand in call.node.inputs]
        (change,), gradient = bind(call.node.eqn, operands), gradients[call.node.outputs[0]]
        costs = costs._replace(weights=_cost(of_result(gradient, use.y_axes), of_result(change, use.y_axes)))
    return costs
