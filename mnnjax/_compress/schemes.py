"""What to turn a weight into. A scheme holds the keywords of a packer, and of the pruner."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._compress.fake_quant import REPEATABLE_METHODS, fake_quant, fake_sparse_codes
from mnnjax._compress.solvers import prune as pruning
from mnnjax._compress.solvers import quantize
from mnnjax._compress.solvers.damping import SplitMoment
from mnnjax._compress.solvers.drift import from_rows, match_output_power, to_rows
from mnnjax._compress.solvers.moment import typical_moment
from mnnjax._compress.solvers.quantize import pack_quant
from mnnjax._ops.dense.resource import check_storage_dtype, pack_dense
from mnnjax._ops.quant.grid import make_grid
from mnnjax._ops.quant.resource import check_storage_bits, widened_bits
from mnnjax._ops.resource import Resource
from mnnjax._ops.sparse.blocks import check_block_oc
from mnnjax._ops.sparse.resource import check_bits, pack_sparse
from mnnjax._ops.strassen.resource import DEEPEST, pack_strassen
from mnnjax._weight_spec import TINY, WeightSpec, whole_number

_ROWS_PER_INPUT = 5  # With fewer made-up rows, error feedback takes chance correlations for real ones.


@dataclasses.dataclass(frozen=True)
class Layer:
    """A weight, as a scheme function sees it.

    Attributes:
        path: Its keys in the parameters, joined with "/".
        shape: As it is stored, with the leading axes of a stack of layers.
        uses: Those of "linear", "conv", "depthwise" and "lookup" that the function applies it in.
        layout: The roles of the last `len(layout)` axes, as the packers name them.
        groups: The channel groups of its convolution.
    """

    path: str
    shape: tuple[int, ...]
    uses: tuple[str, ...]
    layout: str = "IO"
    groups: int = 1

    @property
    def is_tiny(self) -> bool:
        """Whether one layer has fewer than 1024 weights."""
        return math.prod(self.shape[-len(self.layout) :]) < TINY


class LayerData(NamedTuple):
    """All that a scheme may pack one layer from."""

    weight: np.ndarray
    spec: WeightSpec
    moment: Any = None
    split: SplitMoment | None = None  # The parts of the moment, if it was measured in sequence.
    sibling: Any = None  # A layer of the same stack that is packed already, whose form this one must share.

    @property
    def axes(self) -> dict[str, Any]:
        return {"layout": self.spec.layout, "groups": self.spec.groups}


class Scheme:
    """The base of `Dense`, `Strassen`, `Sparse`, `Quant`, `Int8` and `Auto`."""

    _prunes: ClassVar[bool] = False
    _names_bound: ClassVar[bool] = False  # Such a scheme is searched for, and packs nothing itself.
    _needs_grid: ClassVar[bool] = False  # A layer that gets no grid then stays an array.
    _rounds_rows: ClassVar[bool] = False  # What it packs rounds its inputs even without calibration.

    @property
    def _takes_grid(self) -> bool:
        """Whether calibration may give what `_pack` returns a fixed grid for its inputs."""
        return False

    @property
    def _rounds_inputs(self) -> bool:
        """Whether, with calibration, its layers may round their inputs in any way."""
        return self._rounds_rows or self._takes_grid

    @property
    def _insists_on_grid(self) -> bool:
        """Whether it wants that grid even where it is slower or does harm."""
        return False

    @property
    def _code_bits(self) -> int:
        """The bits of a weight's code, or 0 if it has none."""
        return 0

    def _with_bits(self, bits: int) -> "Scheme":
        """Returns this scheme with codes of another width, if it has codes."""
        return self

    def _for_made_up_inputs(self, spec: WeightSpec, rows: int = 0) -> "Scheme":
        """Returns this scheme with the method that gains most from this many rows of made-up inputs."""
        return self

    def _for_small_layer(self, spec: WeightSpec) -> "Scheme":
        """Returns this scheme for a layer that has no data, and is so small that care takes little time."""
        return self

    def _for_table(self) -> "Scheme":
        """Returns this scheme for a weight whose inputs are unknown. A method that needs none stays."""
        return self

    @property
    def _takes_moments(self) -> bool:
        return False

    @property
    def _loses_little(self) -> bool:
        """Whether it keeps 8 bits or more of every weight, so that the result is not worth trying."""
        return True

    def _wants_data(self, spec: WeightSpec) -> bool:
        """Whether, given no data, it is worth making some up for such a layer."""
        return False

    def _without_data(self) -> "Scheme":
        """Returns the scheme that packs the same form quickly, from the weight alone."""
        return self

    @property
    def _is_pooled(self) -> bool:
        """Whether it must see all of its layers, in `_share`, before it packs any."""
        return False

    def for_layer(self, layer: Layer) -> "Scheme | None":
        """Returns what `compress` does with a layer under this scheme. A scheme function can defer to it."""
        return None if layer.is_tiny or "lookup" in layer.uses else self

    def _without_levels(self) -> "Scheme":
        """Returns the nearest scheme whose codes, if it has any, are evenly spaced."""
        return self

    def _pack(self, layer: LayerData) -> Resource:
        raise NotImplementedError

    def _fake(self, weight: jax.Array, spec: WeightSpec, sparsity: Any) -> jax.Array:
        """Returns, computed in JAX, the weight that packing it without data would stand for."""
        return weight

    def _share(self, layers: Sequence[LayerData]) -> Sequence["Scheme"]:
        raise NotImplementedError


def _not_repeatable(scheme: Scheme, options: str) -> ValueError:
    return ValueError(
        f"fake_compress: a training step cannot repeat what {scheme} does. Give it {options}, here and "
        "in compress."
    )


def _check_method(scheme: str, method: Any, methods: tuple[str, ...]) -> None:
    if method is not None and method not in methods:
        raise ValueError(f"{scheme}: method={method!r} must be None or one of {methods}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dense(Scheme):
    """Packs weights, by default without loss. Tiny layers and lookup tables stay arrays.

    Attributes:
        winograd: Lets 3x3 convolutions use Winograd's algorithm where it is faster, as in `pack_dense`.
        storage_dtype: `jnp.bfloat16` or `jnp.float16` rounds the weights to that type, as in `pack_dense`.
    """

    winograd: bool = True
    storage_dtype: Any = jnp.float32

    def __post_init__(self) -> None:
        check_storage_dtype("Dense", self.storage_dtype)

    def _pack(self, layer: LayerData) -> Resource:
        winograd = self.winograd and layer.spec.kernel == (3, 3) and layer.spec.groups == 1
        return pack_dense(layer.weight, **layer.axes, winograd=winograd, storage_dtype=self.storage_dtype)

    def _fake(self, weight: jax.Array, spec: WeightSpec, sparsity: Any) -> jax.Array:
        # XLA would drop a cast that is undone at once.
        return jax.lax.optimization_barrier(weight.astype(self.storage_dtype)).astype(weight.dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Strassen(Scheme):
    """Packs matrices and 1x1 kernels with `pack_strassen`, and treats other layers as `Dense` does."""

    max_depth: int = DEEPEST
    min_depth: int = 0

    def __post_init__(self) -> None:
        whole_number("Strassen", "max_depth", self.max_depth, 0, DEEPEST)
        whole_number("Strassen", "min_depth", self.min_depth, 0, self.max_depth)

    def _pack(self, layer: LayerData) -> Resource:
        if not layer.spec.is_pointwise:
            return Dense()._pack(layer)
        return pack_strassen(layer.weight, layout=layer.spec.layout, **vars(self))


@dataclasses.dataclass(frozen=True)
class Sparse(Scheme):
    """Prunes weights and packs what is left. Tiny and depthwise layers and lookup tables stay arrays.

    Attributes:
        sparsity: The share of blocks to remove, from 0 to 1. At 0, only existing zeros are skipped.
        block_oc: Output channels in a block: 1, 2, 4 or 8. None prunes in blocks of 4, and packs in
            whichever height runs fastest.
        method: As in `prune`. None is "reconstruct" when `compress` has `moments`, else "magnitude".
        scope: "layer" removes that share of each layer. "global" removes it from all layers with this
            scheme together, and more from those that can spare it.
        bits: 8 quantizes the kept values, as in `pack_sparse`. With `calibration=`, layers that feed each
            other then get fixed grids and pass bytes, as under `Int8`. Tiny and depthwise convolutions
            among them are quantized too, but not pruned.
    """

    sparsity: float
    _: dataclasses.KW_ONLY
    block_oc: int | None = 4
    method: str | None = None
    scope: str = "layer"
    bits: int | None = None
    _prunes: ClassVar[bool] = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "sparsity", pruning.check_sparsity("Sparse", self.sparsity))
        if self.block_oc is not None:
            check_block_oc("Sparse", self.block_oc)
        check_bits("Sparse", self.bits)
        _check_method("Sparse", self.method, pruning.METHODS)
        if self.scope not in ("layer", "global"):
            raise ValueError(f'Sparse: scope={self.scope!r} must be "layer" or "global".')

    @property
    def _takes_moments(self) -> bool:
        return self.method != "magnitude"

    @property
    def _loses_little(self) -> bool:
        return not self.sparsity

    def _without_data(self) -> Scheme:
        return dataclasses.replace(self, method="magnitude")

    @property
    def _takes_grid(self) -> bool:
        return self.bits is not None

    def for_layer(self, layer: Layer) -> Scheme | None:
        if "depthwise" in layer.uses or (layer.is_tiny and "conv" in layer.uses):
            return _BETWEEN_SPARSE_LAYERS if self.bits else None
        return super().for_layer(layer)

    @property
    def _is_pooled(self) -> bool:
        return self.scope == "global"

    def _share(self, layers: Sequence[LayerData]) -> Sequence[Scheme]:
        shares = pruning.global_sparsities(
            {at: (layer.weight, layer.spec.layout, layer.spec.groups) for at, layer in enumerate(layers)},
            self.sparsity,
            block_oc=self.block_oc or 4,
            moments={at: layer.moment for at, layer in enumerate(layers)},
        )
        return [dataclasses.replace(self, sparsity=share, scope="layer") for share in shares.values()]

    def _pack(self, layer: LayerData) -> Resource:
        weight, spec, moment = layer.weight, layer.spec, layer.split.damped if layer.split else layer.moment
        method = self.method or ("magnitude" if moment is None else "reconstruct")
        options: dict[str, Any] = {"block_oc": self.block_oc or 4, "method": method, "input_moment": moment}
        pruned: Any = pruning.prune(weight, self.sparsity, **layer.axes, **options)
        if layer.split:
            rows = match_output_power(to_rows(spec, weight), to_rows(spec, pruned), moment)
            pruned = from_rows(spec, rows, weight.dtype)
        height = self.block_oc if layer.sibling is None else layer.sibling.block_oc
        return pack_sparse(pruned, **layer.axes, block_oc=height, bits=self.bits)

    def _fake(self, weight: jax.Array, spec: WeightSpec, sparsity: Any) -> jax.Array:
        if self.method not in (None, "magnitude") or self._is_pooled:
            raise _not_repeatable(self, 'method="magnitude" and scope="layer"')
        share = self.sparsity if sparsity is None else sparsity
        mask = pruning.prune_mask(
            weight, share, layout=spec.layout, groups=spec.groups, block_oc=self.block_oc or 4
        )
        pruned = jnp.where(mask, weight, 0)
        return fake_sparse_codes(pruned, spec) if self.bits else pruned


@dataclasses.dataclass(frozen=True)
class Quant(Scheme):
    """Quantizes weights with `pack_quant`, whose keywords these are.

    Tiny and depthwise layers stay arrays. A table that is both looked up and used as the output head
    gets 8 bits, because fewer can ruin a language model.

    Attributes:
        method: None is the best for the data at hand: "gptq" with calibration, and without it "minmax"
            at 8 bits, except that a model's smallest convolutions get "squant". With fewer bits and no data,
            `compress` runs the model on inputs that it makes up, the same each time, and fits the weights to
            those. It also gives the smallest layers 8 bits, for under a tenth more bytes, unless a scheme
            function chose the bits. "minmax" is the quick way, and MNN's.
    """

    bits: int = 4
    _: dataclasses.KW_ONLY
    storage_bits: int | None = None
    block_size: int | None = 64
    symmetric: bool = False
    levels: str | None = None
    scale_dtype: Any = jnp.float16
    coefficient: bool = True
    method: str | None = None

    def __post_init__(self) -> None:
        options = self.bits, self.block_size, self.symmetric, self.scale_dtype
        make_grid("Quant", 1, *options, coefficient=self.coefficient, levels=self.levels)
        check_storage_bits("Quant", self.bits, self.storage_bits)
        _check_method("Quant", self.method, quantize.METHODS)

    @property
    def _takes_moments(self) -> bool:
        return self.method not in ("minmax", "squant", "hqq")

    @property
    def _loses_little(self) -> bool:
        return self.bits == 8

    @property
    def _code_bits(self) -> int:
        return self.bits

    def _for_table(self) -> "Quant":
        return dataclasses.replace(self, method="search") if self.method in (None, "gptq") else self

    def _wants_data(self, spec: WeightSpec) -> bool:
        return self.method is None and self.bits < 8

    def _for_made_up_inputs(self, spec: WeightSpec, rows: int = 0) -> "Quant":
        """Neighbouring pixels are correlated in any image. Other correlations show only in many rows."""
        is_correlated = spec.kernel or rows >= _ROWS_PER_INPUT * spec.depth
        return dataclasses.replace(self, method="gptq" if is_correlated else "search")

    def _for_small_layer(self, spec: WeightSpec) -> "Quant":
        """Makes the errors of a convolution cancel, where it would otherwise be rounded by min/max.

        Many of a small convolution's weights may be nearly zero. Min/max gives all of those in a block the
        same error, and on inputs with a common mean these add up, so that even 8 bits can change the answer.
        """
        is_minmax = self.method is None and not self._wants_data(spec)
        return dataclasses.replace(self, method="squant") if is_minmax and spec.kernel else self

    def _without_data(self) -> Scheme:
        return dataclasses.replace(self, method="minmax") if self._takes_moments else self

    def for_layer(self, layer: Layer) -> "Quant | None":
        if layer.is_tiny or "depthwise" in layer.uses:
            return None
        if layer.uses == ("lookup",):  # it has no inputs to feed errors back through
            return self._for_table() if self.method == "gptq" else self
        return self._with_bits(8) if "lookup" in layer.uses else self

    def _with_bits(self, bits: int) -> "Quant":
        """Returns this scheme at another width. Codes that were held in wider fields still are."""
        is_widened = self.storage_bits not in (None, self.bits)
        even = self if bits == 4 else self._without_levels()
        return dataclasses.replace(even, bits=bits, storage_bits=widened_bits(bits) if is_widened else None)

    def _without_levels(self) -> "Quant":
        return dataclasses.replace(self, levels=None, symmetric=self.symmetric or self.levels is not None)

    def _pack(self, layer: LayerData) -> Resource:
        method, moment = (
            self.method or ("minmax" if layer.moment is None else "gptq"),
            layer.split or layer.moment,
        )
        if self._wants_data(layer.spec) and moment is None:
            method = self._for_made_up_inputs(layer.spec).method or method
            moment = typical_moment(layer.spec) if method == "gptq" else None
        options: dict[str, Any] = vars(self) | {"method": method}
        return pack_quant(layer.weight, **layer.axes, input_moment=moment, **options)

    def _fake(self, weight: jax.Array, spec: WeightSpec, sparsity: Any) -> jax.Array:
        if self.method not in (None, *REPEATABLE_METHODS) or self._wants_data(spec):
            raise _not_repeatable(self, 'method="minmax"')
        options: dict[str, Any] = vars(self) | {"method": self.method or "minmax"}
        del options["storage_bits"]
        return fake_quant(weight, layout=spec.layout, groups=spec.groups, **options)


class _QuantOnGrid(Quant):
    """Takes a layer that is not worth pruning, so that its sparse neighbours can stay in bytes."""

    _needs_grid = True

    @property
    def _takes_grid(self) -> bool:
        return True

    def _fake(self, weight: jax.Array, spec: WeightSpec, sparsity: Any) -> jax.Array:
        """Without data there is no grid, so the layer stays as it is."""
        return weight


_BETWEEN_SPARSE_LAYERS = _QuantOnGrid(
    8, block_size=None, symmetric=True, scale_dtype=jnp.float32, method="minmax"
)


@dataclasses.dataclass(frozen=True)
class Adapted:
    """A scheme function that bends what a scheme gives each layer, as to what a file format holds.

    `widths` are the bits that are worth choosing between.
    """

    scheme: Scheme
    adapt: Callable[[Layer, Scheme], Scheme | None] = lambda layer, scheme: scheme
    widths: Sequence[int] = range(3, 9)

    def __call__(self, layer: Layer) -> Scheme | None:
        chosen = self.scheme.for_layer(layer)
        return chosen and self.adapt(layer, chosen)


def check_scheme(op: str, scheme: Any, example_args: Sequence[Any]) -> None:
    for argument in example_args:
        if isinstance(argument, Scheme):  # the model could take it for a flag, and the default would apply
            raise TypeError(f"{op}: {argument} is among the example arguments. Pass it as scheme=.")
    if isinstance(scheme, type) or not (isinstance(scheme, Scheme) or callable(scheme)):
        raise TypeError(
            f"{op}: scheme={scheme!r} must be a scheme, such as Quant(bits=4), or a function from a "
            "Layer to one."
        )
