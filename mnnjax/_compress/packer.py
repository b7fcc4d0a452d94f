"""Packs one weight by its scheme, one layer of its stack at a time."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from mnnjax._compress.schemes import Layer, LayerData, Scheme
from mnnjax._compress.solvers.damping import SplitMoment
from mnnjax._graph.usage import Usage
from mnnjax._ops.rearrange import pin, stack
from mnnjax._ops.resource import Resource
from mnnjax._params.weights import Weights
from mnnjax._progress import track
from mnnjax._weight_spec import WeightSpec

Index = tuple[int, ...]  # into the leading axes of a stack of layers, and empty for a single layer


@dataclasses.dataclass(eq=False)
class Packer:
    """A weight, its scheme, and those of its layers that are packed so far.

    Attributes:
        takes_moment: Whether the weight has inputs, and its scheme can use them.
        moment: The moment of each layer's inputs, for the layers that are not given one of their own.
        layer_schemes: What a pooled scheme gave each layer.
    """

    path: str
    weight: Any
    spec: WeightSpec
    scheme: Scheme
    takes_moment: bool
    moment: Any = None
    layer_schemes: dict[Index, Scheme] = dataclasses.field(default_factory=dict)
    packed: dict[Index, Any] = dataclasses.field(default_factory=dict)

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return self.weight.shape[: -len(self.spec.shape)]

    @property
    def wants_data(self) -> bool:
        return self.takes_moment and self.moment is None and self.scheme._wants_data(self.spec)

    @property
    def is_packed(self) -> bool:
        return len(self.packed) == math.prod(self.stack_shape)

    def layer(self, index: Index) -> LayerData:
        moment = None if self.moment is None else np.asarray(self.moment)[index]
        return LayerData(np.asarray(self.weight)[index], self.spec, moment)

    def pack_layer(
        self, index: Index, weight: np.ndarray, moment: Any, split: SplitMoment | None = None
    ) -> None:
        layer = LayerData(weight, self.spec, moment, split, next(iter(self.packed.values()), None))
        try:
            self.packed[index] = self.layer_schemes.get(index, self.scheme)._pack(layer)
        except ValueError as error:
            raise ValueError(f"compress: {self.path!r}{list(index) or ''}: {error}") from None

    def emptied(self, scheme: Scheme) -> "Packer":
        """Returns a packer of the same weight by this scheme, with nothing packed."""
        return Packer(self.path, self.weight, self.spec, scheme, self.takes_moment and scheme._takes_moments)

    def pack_rest(self) -> None:
        for index in np.ndindex(self.stack_shape):
            if index not in self.packed:
                layer = self.layer(index)
                self.pack_layer(index, layer.weight, layer.moment)

    def resource(self) -> Resource:
        """Returns the packed layers as one resource."""
        if not self.stack_shape:
            return self.packed[()]
        stacked = stack([self.packed[index] for index in np.ndindex(self.stack_shape)])
        if len(self.stack_shape) == 1:
            return stacked
        return pin(jax.tree.map(lambda leaf: leaf.reshape(*self.stack_shape, *leaf.shape[1:]), stacked))


def share_pools(packers: Iterable[Packer]) -> None:
    """Lets each pooled scheme, such as a global sparsity, give each of its layers a scheme of its own."""
    pools: dict[Scheme, list[tuple[Packer, Index]]] = collections.defaultdict(list)
    for packer in packers:
        if packer.scheme._is_pooled:
            pools[packer.scheme] += [(packer, index) for index in np.ndindex(packer.stack_shape)]
    for scheme, pool in pools.items():
        shares = scheme._share([packer.layer(index) for packer, index in pool])
        for (packer, index), share in zip(pool, shares, strict=True):
            packer.layer_schemes[index] = share


def pack_all(packers: list[Packer], progress: bool = False) -> list[Packer]:
    """Packs every layer by its own moment, or without one, and returns the packers."""
    share_pools(packers)
    for packer in track(packers, "Packing") if progress else packers:
        packer.pack_rest()
    return packers


def describe_layer(path: str, usage: Usage) -> Layer:
    main, kinds = usage.main, tuple(sorted({use.kind for use in usage.uses}))
    return Layer(path, tuple(main.view.weight.aval.shape), kinds, main.spec.layout, main.spec.groups)


def choose_scheme(scheme: Any, layer: Layer, has_grids: bool = False) -> Scheme | None:
    """Returns the layer's scheme. `has_grids` says whether grids for inputs will be calibrated."""
    chosen = scheme.for_layer(layer) if isinstance(scheme, Scheme) else scheme(layer)
    if chosen is not None and not isinstance(chosen, Scheme):
        raise TypeError(
            f"compress: the scheme function gave {chosen!r} for {layer.path!r}. Return None or a scheme, "
            "such as Quant(bits=4)."
        )
    if chosen is None or has_grids:
        return chosen
    if chosen._insists_on_grid:
        raise ValueError(
            f'Int8: inputs="grid" needs the range of the inputs of {layer.path!r}. Pass calibration= to '
            'compress, or use inputs="auto".'
        )
    return None if chosen._needs_grid else chosen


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


def make_packers(
    weights: Weights,
    usages: Mapping[str, Usage],
    scheme: Any,
    moments: Mapping[str, Any] | None = None,
    *,
    has_grids: bool = False,
) -> list[Packer]:
    """Returns a packer for each weight that the function uses and the scheme takes."""
    packers = []
    for path, weight in zip(weights.paths, weights.values, strict=True):
        if path not in usages or not usages[path].uses:
            continue
        if isinstance(weight, jax.core.Tracer | jax.ShapeDtypeStruct):
            raise ValueError(f"compress: {path!r} has no values. Call compress outside jit, on real weights.")
        layer, spec = describe_layer(path, usages[path]), usages[path].main.spec
        if (chosen := choose_scheme(scheme, layer, has_grids)) is not None:
            moment = _moment(moments, layer, spec) if chosen._takes_moments else None
            takes_moment = chosen._takes_moments and layer.uses != ("lookup",)
            packers.append(Packer(path, weight, spec, chosen, takes_moment, moment))
    return packers
