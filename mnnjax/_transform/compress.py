"""Replaces the weights in a parameter tree with resources, and back."""

import collections
import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from mnnjax._compress.prune import global_sparsities
from mnnjax._ops.rearrange import pin, stack
from mnnjax._ops.resource import Resource, is_resource
from mnnjax._progress import track
from mnnjax._transform.program import Program, Usage, check_function
from mnnjax._transform.schemes import Layer, Quant, Scheme, Sparse
from mnnjax._transform.weights import Weights, is_matrix, restore
from mnnjax._weight_spec import WeightSpec

Index = tuple[int, ...]


@dataclasses.dataclass(eq=False)
class _Job:
    """One weight to pack: a single layer, or a stack of them."""

    path: str
    weight: Any
    spec: WeightSpec
    scheme: Scheme
    moment: Any
    sparsities: dict[Index, float] = dataclasses.field(default_factory=dict)  # shares of a global one

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return self.weight.shape[: -len(self.spec.shape)]

    def layer(self, index: Index) -> np.ndarray:
        return np.asarray(self.weight)[index]

    def layer_moment(self, index: Index) -> Any:
        return None if self.moment is None else np.asarray(self.moment)[index]

    def pack(self) -> Resource:
        layers: list[Any] = []
        for index in np.ndindex(self.stack_shape):
            pack = self.scheme._pack
            if isinstance(self.scheme, Sparse):
                sparsity = self.sparsities.get(index, self.scheme.sparsity)
                own = dataclasses.replace(self.scheme, sparsity=sparsity)
                height = layers[0].block_oc if layers else None  # a stack has one
                pack = functools.partial(own._pack, height=height)
            try:
                layers.append(pack(self.layer(index), self.spec, self.layer_moment(index)))
            except ValueError as error:
                raise ValueError(f"compress: {self.path!r}{list(index) or ''}: {error}") from None
        if not self.stack_shape:
            return layers[0]
        stacked = stack(layers)
        if len(self.stack_shape) == 1:
            return stacked
        return pin(jax.tree.map(lambda leaf: leaf.reshape(*self.stack_shape, *leaf.shape[1:]), stacked))


def describe_layer(path: str, usage: Usage) -> Layer:
    main, kinds = usage.main, tuple(sorted({use.kind for use in usage.uses}))
    return Layer(path, tuple(main.view.weight.aval.shape), kinds, main.spec.layout, main.spec.groups)


def _choose(scheme: Any, layer: Layer) -> Scheme | None:
    chosen = scheme.for_layer(layer) if isinstance(scheme, Scheme) else scheme(layer)
    if chosen is not None and not isinstance(chosen, Scheme):
        raise TypeError(
            f"compress: the scheme function gave {chosen!r} for {layer.path!r}. Return None or a scheme, "
            "such as Quant(bits=4)."
        )
    return chosen


def check_moments(op: str, moments: Any) -> None:
    if not isinstance(moments, Mapping | None):
        raise TypeError(f"{op}: moments is a {type(moments).__name__}. Pass the result of calibrate.")


def _moment(moments: Mapping[str, Any] | None, layer: Layer, spec: WeightSpec) -> Any:
    if moments is None or (layer.uses == ("lookup",) and layer.path not in moments):
        return None
    if layer.path not in moments:
        raise ValueError(
            f"compress: moments has no entry for {layer.path!r}. Calibrate with the same parameters, or set "
            "that entry to None to pack the layer without data."
        )
    moment, stack_shape = moments[layer.path], layer.shape[: -len(spec.shape)]
    if moment is not None and np.shape(moment)[: len(stack_shape)] != stack_shape:
        raise ValueError(
            f"compress: moments[{layer.path!r}] has shape {np.shape(moment)}, but a stack of layers needs "
            f"one for each, on leading axes {stack_shape}. Pass the result of calibrate."
        )
    return moment


def _share_sparsity(jobs: list[_Job]) -> None:
    """Finds each layer's part of every global sparsity."""
    pools: dict[Sparse, list[tuple[_Job, Index]]] = collections.defaultdict(list)
    for job in jobs:
        if isinstance(job.scheme, Sparse) and job.scheme.scope == "global":
            pools[job.scheme] += [(job, index) for index in np.ndindex(job.stack_shape)]
    for scheme, pool in pools.items():
        shares = global_sparsities(
            {(job, index): (job.layer(index), job.spec.layout, job.spec.groups) for job, index in pool},
            scheme.sparsity,
            block_oc=scheme.block_oc or 4,
            moments={(job, index): job.layer_moment(index) for job, index in pool},
        )
        for (job, index), share in shares.items():
            job.sparsities[index] = share


def _warn_of_arrays(weights: Weights, packed: set[str]) -> None:
    pairs = zip(weights.paths, weights.values, strict=True)
    sizes = {path: value.size * value.dtype.itemsize for path, value in pairs if is_matrix(value)}
    left = {path: size for path, size in sizes.items() if path not in packed}
    if not packed:
        warnings.warn("compress: no weight was packed. mnnjax.summary says why.", stacklevel=3)
    elif (share := sum(left.values()) / sum(sizes.values())) > 0.5:
        warnings.warn(
            f"compress: {share:.0%} of the weights' bytes stay arrays, of which the largest is "
            f"{max(left, key=left.__getitem__)!r}. mnnjax.summary says why.",
            stacklevel=3,
        )


def compress(
    apply: Callable[..., Any],
    params: Any,
    *example_args: Any,
    scheme: Scheme | Callable[[Layer], Scheme | None] = Quant(),  # noqa: B008
    moments: Mapping[str, Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Returns `params` with resources in place of its weights, for `accelerate(apply)`.

    It traces `apply(params, *example_args, **kwargs)` to learn how each weight is used, and runs nothing.
    An array found at several paths is packed once, with a leafless alias at the other paths.

    Args:
        apply: Any JAX function. Leaves and arguments that are not arrays are static.
        params: Any pytree, such as a dict, a Flax state or an Equinox module. It is not changed.
        example_args: Arrays or `jax.ShapeDtypeStruct`s. The result also serves other batch and image sizes.
        scheme: `Dense()`, `Strassen()`, `Sparse(sparsity)` or `Quant()`, each of which leaves some layers
            alone. Or a function from a `Layer` to a scheme or None, which is followed exactly.
        moments: From `calibrate`. With them, `Quant` and `Sparse` lose much less accuracy.
        kwargs: Keyword arguments for `apply`.

    Example:
        >>> params, x = {"w": np.ones((64, 32), np.float32)}, np.ones((1, 32), np.float32)
        >>> compress(lambda params, x: x @ params["w"].T, params, x, scheme=Quant(bits=8))["w"].layout
        'OI'
    """
    check_function("compress", apply)
    for argument in example_args:
        if isinstance(argument, Scheme):  # the model could take it for a flag, and the default would apply
            raise TypeError(f"compress: {argument} is among the example arguments. Pass it as scheme=.")
    if isinstance(scheme, type) or not (isinstance(scheme, Scheme) or callable(scheme)):
        raise TypeError(
            f"compress: scheme={scheme!r} must be a scheme, such as Quant(bits=4), or a function from a "
            "Layer to one."
        )
    check_moments("compress", moments)
    weights = Weights.of("compress", params)
    weights.check_uncompressed("compress")
    usages = Program(apply, weights, example_args, kwargs, is_matrix).usage()
    jobs = []
    for path, weight in zip(weights.paths, weights.values, strict=True):
        if path not in usages or not usages[path].uses:
            continue
        if isinstance(weight, jax.core.Tracer | jax.ShapeDtypeStruct):
            raise ValueError(f"compress: {path!r} has no values. Call compress outside jit, on real weights.")
        layer, spec = describe_layer(path, usages[path]), usages[path].main.spec
        if (chosen := _choose(scheme, layer)) is not None:
            moment = _moment(moments, layer, spec) if chosen._takes_moments else None
            jobs.append(_Job(path, weight, spec, chosen, moment))
    if isinstance(scheme, Scheme):  # a function is told of every layer, and has chosen
        _warn_of_arrays(weights, {job.path for job in jobs})
    _share_sparsity(jobs)
    resources = {}
    for job in track(jobs, "Packing"):  # a comprehension would keep the bar up after an error
        resources[job.path] = job.pack()
    return weights.replace(resources)


def decompress(small: Any) -> Any:
    """Returns the parameters that the result of `compress` stands for, in their shapes and dtypes."""
    weights = Weights.of("decompress", small)
    return weights.fill([restore(value) if is_resource(value) else value for value in weights.values])
