"""Measures the second moment of each layer's inputs, for the quantizers and pruners that use data."""

import collections
import functools
import itertools
import threading
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._compress.batches import StaticJit, as_arguments, batch_name, fitting
from mnnjax._compress.calibration.panels import panel_rows, sum_panels
from mnnjax._compress.solvers.damping import damp
from mnnjax._graph.passes.merge import input_key
from mnnjax._graph.program import Program, check_function, float_program
from mnnjax._graph.sharding import with_free_sharding
from mnnjax._graph.usage import usage_of
from mnnjax._graph.uses import Use, UseNode
from mnnjax._jaxpr.evaluation import Evaluator
from mnnjax._jaxpr.function import Env, Function
from mnnjax._ops.convolution.geometry import make_geometry
from mnnjax._params.weights import Weights
from mnnjax._progress import track

Readers = tuple[str, ...]  # the paths of the weights that read one input


def unfold(use: Use, x: jax.Array) -> jax.Array:
    """Returns the inputs of each output pixel, as `[pixels, groups, K]` with K in H, W, I order."""
    spec, x = use.spec, use.op_input(x).astype(jnp.float32)
    if not use.is_conv:
        return x.reshape(-1, 1, spec.depth)
    image = x.shape[1:-1]
    geometry = make_geometry("calibrate", len(x), image, spec.kernel or (1,) * len(image), *use.window)
    x = x.reshape(len(x), *geometry.image, spec.groups, spec.group_inputs)
    padding = [(0, 0), *geometry.padding, (0, 0), (0, 0)]
    x = jax.lax.pad(x, jnp.zeros((), x.dtype), [(low, high, 0) for low, high in padding])

    def window(axis: int, tap: int) -> slice:
        start, stride = tap * geometry.dilation[axis], geometry.stride[axis]
        return slice(start, start + geometry.output[axis] * stride, stride)

    taps = [x[:, window(0, row), window(1, column)] for row, column in np.ndindex(geometry.kernel)]
    return jnp.concatenate(taps, axis=-1).reshape(-1, spec.groups, spec.depth)


def _measure(use: Use, env: Env) -> list[jax.Array]:
    """Returns the number of a use's unfolded inputs, and the panels of their sum of `x xᵀ`."""
    x = unfold(use, use.x.read(env))
    return [jnp.asarray(len(x)), *sum_panels(x)]


class _MomentRecorder(Evaluator):
    """Runs a function, and adds up `x xᵀ` on the host, which reaches into every loop and branch."""

    def __init__(self, paths: Container[str]) -> None:
        self._paths = paths
        self.totals: dict[
            Readers, np.ndarray
        ] = {}  # float32[*stack, groups, K, K], of which the panels are filled
        self.rows: dict[Readers, np.ndarray] = {}  # int64[*stack]
        self.not_finite: list[str] = []
        self.batches = 0
        self._main: dict[str, Use] = {}
        self._lock = threading.Lock()

    def observe(self, program: Program) -> None:
        self._main = {path: usage.main for path, usage in usage_of(program.graph).items() if usage.uses}
        program.run(self)

    def run_nodes(self, body: Function, env: Env) -> None:
        super().run_nodes(body, env)
        by_input: dict[Hashable, list[Use]] = collections.defaultdict(list)
        for use in (node.use for node in body.nodes if isinstance(node, UseNode)):
            if use.kind == "lookup" or use.view.path not in self._paths:
                continue
            if use.fits(self._main[use.view.path].spec):
                by_input[input_key(use)].append(use)
        for uses in by_input.values():
            use, readers = uses[0], tuple(sorted({use.view.path for use in uses}))
            if readers not in self.totals:
                shape = (*use.view.stack_shape, use.spec.groups, use.spec.depth, use.spec.depth)
                self.totals[readers] = np.zeros(shape, np.float32)
                self.rows[readers] = np.zeros(use.view.stack_shape, int)
            like = [None] * (1 + len(panel_rows(use.spec.depth)))
            rows, *panels = with_free_sharding(functools.partial(_measure, use), [use.x], env, like)
            jax.debug.callback(functools.partial(self._add, readers), rows, panels, use.view.indices(env))

    def _add(self, readers: Readers, rows: Any, panels: list[Any], layer: list[Any]) -> None:
        index, total = tuple(int(np.asarray(at)) for at in layer), self.totals[readers]
        pairs = list(zip(panel_rows(total.shape[-1]), map(np.asarray, panels), strict=True))
        with self._lock:
            if all(np.isfinite(panel.diagonal(start, 1, 2)).all() for (start, _), panel in pairs):
                for (start, end), panel in pairs:
                    total[index][:, start:end, :end] += panel
                self.rows[readers][index] += int(np.asarray(rows))
            else:
                self.not_finite.append(readers[0])

    def means(self) -> dict[str, np.ndarray]:
        """Returns the moments by path. Weights that read the same inputs share one array."""
        sources = collections.defaultdict(list)
        for readers in self.totals:
            for path in readers:
                sources[path].append(readers)
        users = collections.Counter(itertools.chain(*set(map(tuple, sources.values()))))

        @functools.cache
        def mean(first: Readers, *rest: Readers) -> np.ndarray:
            total = self.totals[first] if users[first] == 1 else self.totals[first].copy()
            for readers in rest:
                total += self.totals[readers]
            rows = sum(self.rows[readers] for readers in (first, *rest))
            total /= np.maximum(rows, 1).astype(np.float32)[..., None, None, None]
            for start, end in panel_rows(total.shape[-1]):
                total[..., :start, start:end] = total[..., start:end, :start].swapaxes(-1, -2)
            return total[..., 0, :, :] if total.shape[-3] == 1 else total

        return {path: mean(*readers) for path, readers in sources.items()}


def not_finite(name: str, path: str) -> ValueError:
    return ValueError(
        f"{name} gives {path!r} an input that is not finite, or whose square is not. "
        "Remove NaN, infinity and ids outside the table from the batch."
    )


def sum_moments(
    op: str,
    apply: Callable[..., Any],
    weights: Weights,
    batches: Iterable[Any],
    kwargs: Mapping[str, Any] | None,
    paths: Container[str],
) -> _MomentRecorder:
    """Runs the float model on each batch, for the moments of the weights at `paths`."""
    sums = _MomentRecorder(paths)

    def observe(values: list[Any], /, *args: Any, **kwargs: Any) -> None:
        sums.observe(float_program(apply, Weights.of(op, weights.fill(values)), args, kwargs))

    values, step = jax.device_put(weights.values), StaticJit(observe, kwargs)
    for number, batch in enumerate(batches):
        with fitting(name := batch_name(op, number, batch)):
            step(values, *as_arguments(batch))
        jax.effects_barrier()
        if sums.not_finite:
            raise not_finite(name, sums.not_finite[0])
        sums.batches += 1
    return sums


def calibrate(
    apply: Callable[..., Any],
    params: Any,
    batches: Iterable[Any],
    *,
    held_back: Iterable[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> dict[str, np.ndarray]:
    """Runs `apply(params, *batch, **kwargs)` on each batch, and returns `moments` for `compress`.

    Memory holds one batch and one sum for each distinct input, however many batches there are.

    Args:
        apply: Any JAX function. Leaves and arguments that are not arrays are static.
        params: Its parameters, before compression.
        batches: Any iterable of tuples of arguments. What is not a tuple is the only argument.
        held_back: Batches from other sources, such as other photos. Each moment's diagonal is then raised
            by what does best on them, so that narrow data is overfitted less. It doubles the memory.
        kwargs: Keyword arguments for `apply`.
        progress: Shows the time left, as a bar on a terminal and as lines in a log.

    Returns:
        By path, each weight's `input_moment`: the float32 `[K, K]` mean of `x xᵀ` over its unfolded
        inputs, with leading axes for a stack of layers and for groups. Weights that read the same input
        share one array. A table that is only looked up has none, and a layer that never ran has zeros.

    Example:
        >>> params, x = {"w": jnp.ones((2, 8))}, jnp.array([[1.0, 2.0]])
        >>> calibrate(lambda params, x: x @ params["w"], params, [(x,)])["w"].tolist()
        [[1.0, 2.0], [2.0, 4.0]]
    """
    check_function("calibrate", apply)
    weights = Weights.of("calibrate", params)
    weights.check_uncompressed("calibrate")

    def measure(op: str, name: str, batches: Iterable[Any]) -> dict[str, np.ndarray]:
        shown = track(batches, "Calibrating") if progress else batches
        sums = sum_moments(op, apply, weights, shown, kwargs, set(weights.paths))
        if not sums.batches or (sums.rows and not any(rows.any() for rows in sums.rows.values())):
            raise ValueError(
                f"calibrate: {name} is empty, or holds only empty arrays. Pass at least one batch of typical "
                "inputs; a generator can be read only once."
            )
        return sums.means()

    others = {} if held_back is None else measure("calibrate: held_back", "held_back", held_back)
    moments = measure("calibrate", "batches", batches)
    for path in {id(moment): path for path, moment in moments.items() if path in others}.values():
        damp("calibrate", moments[path], moments[path], others[path])
    return moments
