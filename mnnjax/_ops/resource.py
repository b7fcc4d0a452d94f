"""What all resources share: pytree registration, the bias, and the tile of output channels."""

import abc
import dataclasses
import functools
import json
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._weight_spec import ArrayT, WeightSpec, check_finite
from opencl_ffi.pinned import pinned_copy

TILE = 16  # output channels that lie side by side in dense and quantized leaves


class Leaf(NamedTuple):
    """One array of a resource.

    Integer leaves are small enough to survive `leaf + 0.0` in float32, which is what an optimizer does with a
    leaf that has no gradient.
    """

    rank: int  # in a single resource
    dtypes: tuple[str, ...] = ()  # the only ones that leave it whole; by default, any floating point


# The values of `Resource.input_rounding`, and how a table names them.
SHARED_ROUNDINGS = ("shared grid", "shortcut")
GRID_ROUNDINGS = ("grid", *SHARED_ROUNDINGS)
INPUT_ROUNDINGS = {"rows": "int8 rows", **dict.fromkeys(GRID_ROUNDINGS, "int8 grid")}
_GRID_LEAF = {"byte_grids": Leaf(1, ("float32",))}


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def to_tiles(rows: ArrayT) -> ArrayT:
    """Reorders `[O, n]` as `[tiles, n, TILE]`, with zeros in the lanes past O."""
    xp = np if isinstance(rows, np.ndarray) else jnp
    if len(rows) % TILE:
        rows = xp.pad(rows, ((0, -len(rows) % TILE), (0, 0)))
    return rows.reshape(len(rows) // TILE, TILE, rows.shape[1]).swapaxes(1, 2)


def from_tiles(tiles: ArrayT, channels: int) -> ArrayT:
    """The inverse of `to_tiles`."""
    return tiles.swapaxes(1, 2).reshape(len(tiles) * TILE, tiles.shape[1])[:channels]


def pack_bias(op: str, bias: Any, spec: WeightSpec) -> jax.Array | None:
    """Checks a bias and returns it as float32, padded with zeros to whole tiles."""
    if bias is None:
        return None
    traced = isinstance(bias, jax.core.Tracer)
    bias = bias.astype(np.float32) if traced else np.asarray(bias, np.float32)
    if bias.shape != (spec.out_channels,):
        raise ValueError(
            f"{op}: the bias has shape {bias.shape}, but a weight of shape {spec.shape} as {spec.layout!r} "
            f"needs ({spec.out_channels},). If the weight's axes are in another order, pass layout=."
        )
    padding = (0, -spec.out_channels % TILE)
    if traced:
        return jnp.pad(bias, padding)
    check_finite(op, "bias", bias)
    return pinned_copy(np.pad(bias, padding))


def format_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Resource(abc.ABC):
    """A prepacked weight: a pytree whose leaves are the arrays named in `LEAVES`.

    Every other field is static. A *stack* has extra leading axes on all of its leaves; the
    methods below take a single resource.

    A weight of integer codes may ask that its layer's input be rounded to 8 bits, by `input_rounding`:

    - "rows" gives each row or pixel a step of its own, as `compute_dtype=jnp.int8` does.
    - "grid" rounds it to the first of `byte_grids`, which is then one more leaf.
    - "shared grid" does too, and that grid was measured on the whole tensor. So the other such layers that
      read the tensor, and the residuals, may read the same bytes. The second grid spans the layer's own
      result after its scale, bias and activation, but before any residual.
    - "shortcut" is the same, for a layer whose result only a residual sum read when it was measured. Where
      that is still so, the result is rounded to the second grid.
    """

    LEAVES: ClassVar[dict[str, Leaf]]
    # The version of the element order inside leaves. It ends every leaf's key, so that a checkpoint
    # library that stores leaves raw cannot restore one order into another.
    LEAF_ORDER: ClassVar[str] = "_v1"
    _STATIC_FIELDS: ClassVar[list[str]]

    spec: WeightSpec
    bias: jax.Array | None  # float32[O rounded up to TILE]
    input_rounding: str | None = None
    byte_grids: Any = None  # float32[4]: two steps, each followed by its zero point

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weight that was packed."""
        return self.spec.shape

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the weight that was packed."""
        return jnp.dtype(self.spec.dtype)

    @property
    def layout(self) -> str:
        """The roles of the axes of `shape`."""
        return self.spec.layout

    @property
    def groups(self) -> int:
        return self.spec.groups

    @property
    def stack_shape(self) -> tuple[int, ...]:
        """The leading axes that `stack` added; `()` for a single resource."""
        name, leaf = next(iter(self.LEAVES.items()))
        return np.shape(getattr(self, name))[: -leaf.rank]

    @property
    def nbytes(self) -> int:
        """The size of all leaves."""
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    @property
    def _has_grid(self) -> bool:
        return self.input_rounding in GRID_ROUNDINGS

    @property
    def _shares_grid(self) -> bool:
        return self.input_rounding in SHARED_ROUNDINGS

    @property
    def _leaves(self) -> dict[str, Leaf]:
        """Without a grid there is no such leaf at all, since a raw checkpoint would need an entry for it."""
        return self.LEAVES | _GRID_LEAF if self._has_grid else self.LEAVES

    @functools.cached_property
    def _flattened(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The leaves and the static fields, which every call of a jitted model asks for.

        A resource is frozen, so it can keep them, and JAX then fetches them without running any Python.
        """
        leaves = tuple(getattr(self, name) for name in self._leaves)
        return leaves, tuple(getattr(self, name) for name in self._STATIC_FIELDS)

    def _with_rounding(self, input_rounding: str | None, byte_grids: Any = None) -> Self:
        """Gives the same weight with another rounding of its inputs."""
        grids = pinned_copy(byte_grids) if isinstance(byte_grids, np.ndarray) else byte_grids
        return dataclasses.replace(self, input_rounding=input_rounding, byte_grids=grids)

    @abc.abstractmethod
    def _leaf_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape that each leaf but the bias must have."""

    def _kernel_dtypes(self) -> dict[str, Any]:
        """The float leaves that kernels read in another type than float32."""
        return {}

    def _as_kernels_read(self) -> Self:
        """Casts back the float leaves that `tree_map` has cast to a type that the kernels do not read."""
        wanted = dict.fromkeys(self._leaves, jnp.float32) | self._kernel_dtypes()
        cast = {
            name: leaf.astype(dtype)
            for name, dtype in wanted.items()
            if (leaf := getattr(self, name)) is not None
            and jnp.issubdtype(leaf.dtype, jnp.floating)
            and leaf.dtype != dtype
        }
        return dataclasses.replace(self, **cast) if cast else self

    def _check_leaves(self, op: str) -> None:
        """Kernels take their sizes from `spec`, so a leaf that was cut would be read past its end."""
        shapes = self._leaf_shapes() | {"bias": (round_up(self.spec.out_channels, TILE),)}
        shapes |= {"byte_grids": (4,)} if self._has_grid else {}
        owner, stack_shape = f"a {type(self).__name__} of shape {self.shape}", self.stack_shape
        for name, shape in shapes.items():
            leaf = getattr(self, name)
            if leaf is None and name == "bias":
                continue
            if np.shape(leaf) != stack_shape + shape:
                raise ValueError(
                    f"{op}: `{name}` has shape {np.shape(leaf)}, but {owner} needs {stack_shape + shape}. "
                    "Leaves cannot be sliced or replaced: pack again, or shard with split."
                )
            wanted = self._leaves[name].dtypes
            if leaf.dtype.name not in wanted if wanted else not jnp.issubdtype(leaf.dtype, jnp.floating):
                raise ValueError(
                    f"{op}: `{name}` is {leaf.dtype}, but in {owner} it must be "
                    f"{wanted[0] if wanted else 'floating point'}. Keep that leaf out of casts and "
                    "optimizer updates."
                )

    def __rmatmul__(self, *arguments: Any, **keywords: Any) -> Any:
        raise TypeError(
            f"{self} is not an array. Run a compressed model as accelerate(apply)(small, ...), multiply by "
            "a resource with linear, or get arrays again with decompress."
        )

    # These are how a model that was not wrapped in `accelerate` first touches a weight.
    __matmul__ = __getitem__ = astype = reshape = transpose = __rmatmul__
    __iter__ = None  # Otherwise `__getitem__` would make it pass for a sequence.
    __array_ufunc__ = None  # makes NumPy defer to the above

    def _options(self) -> dict[str, Any]:
        """The static fields that are the format's own."""
        shared = {*self.LEAVES, *(field.name for field in dataclasses.fields(Resource))}
        names = [field.name for field in dataclasses.fields(self)]
        return {name: getattr(self, name) for name in names if name not in shared}

    @abc.abstractmethod
    def _matrix(self) -> jax.Array:
        """The float32 `[O, taps, I]` weight that the leaves stand for, differentiably."""

    @abc.abstractmethod
    def _canonical(self) -> dict[str, np.ndarray]:
        """The weight's arrays, without the bias, in the order that `mnnjax.canonical` documents."""

    @classmethod
    @abc.abstractmethod
    def _from_canonical(cls, spec: WeightSpec, arrays: Mapping[str, np.ndarray], **options: Any) -> Self:
        """Packs what `mnnjax.canonical` and `_options` gave. The arrays are trusted."""

    def _shard(self, spec: WeightSpec, start: int) -> Self:
        """The output channels from `start` on, as many as `spec` has."""
        arrays = {name: array[start:][: spec.out_channels] for name, array in self._all_arrays().items()}
        return self._from_canonical(spec, arrays, **self._options())

    def _canonical_bias(self) -> dict[str, np.ndarray]:
        return {} if self.bias is None else {"bias": np.asarray(self.bias)[: self.spec.out_channels]}

    def _all_arrays(self) -> dict[str, np.ndarray]:
        return self._canonical() | self._canonical_bias()

    @classmethod
    def _align(cls, resources: Sequence[Self]) -> Sequence[Self]:
        """Makes the leaves of like resources equal in shape, so that they stack."""
        return resources

    def _details(self) -> list[str]:
        return [f"{name}={value}" for name, value in self._options().items()]

    def __repr__(self) -> str:
        parts = [f"{'x'.join(map(str, self.shape))} {self.layout}"]
        if self.groups > 1:
            parts.append(f"groups={self.groups}")
        # JAX rebuilds pytrees around placeholders, which have no sizes to report.
        leaves = [getattr(self, name) for name in self.LEAVES if name != "bias"]
        if all(hasattr(leaf, "shape") for leaf in [*leaves, *jax.tree.leaves(self)]):
            parts += self._details()
            parts += [INPUT_ROUNDINGS[self.input_rounding]] if self.input_rounding else []
            parts += [f"stack of {'x'.join(map(str, self.stack_shape))}"] if self.stack_shape else []
            parts.append(format_bytes(self.nbytes))
        return f"{type(self).__name__}({', '.join(parts)})"


ResourceT = TypeVar("ResourceT", bound=Resource)


def _static_to_json(values: tuple[Any, ...]) -> bytes:
    spec, *options = values
    return json.dumps([dataclasses.astuple(spec), *options]).encode()


def _static_from_json(count: int, text: bytes) -> tuple[Any, ...]:
    """A program that an earlier release exported lacks the last fields, which are None by default."""
    (shape, *fields), *options = json.loads(text)
    return (WeightSpec(tuple(shape), *fields), *options, *[None] * (count - 1 - len(options)))


@dataclass_transform(frozen_default=True, kw_only_default=True)
def resource_class(cls: type[ResourceT]) -> type[ResourceT]:
    """Makes a subclass of `Resource` a frozen dataclass and a pytree with versioned keys."""
    cls = dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)(cls)
    names = [*cls.LEAVES, *_GRID_LEAF]
    static = [field.name for field in dataclasses.fields(cls) if field.name not in (*names, "input_rounding")]
    static.append("input_rounding")
    keys = [jax.tree_util.GetAttrKey(name + cls.LEAF_ORDER) for name in names]

    cls._STATIC_FIELDS, flatten = static, operator.attrgetter("_flattened")

    def flatten_with_keys(resource: Resource) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        leaves, values = flatten(resource)
        return list(zip(keys, leaves, strict=False)), values

    def unflatten(values: tuple[Any, ...], leaves: Any) -> ResourceT:
        return cls(**dict(zip([*static, *names], [*values, *leaves], strict=False)))

    for name in names:  # so that a key path can be followed with getattr
        setattr(cls, name + cls.LEAF_ORDER, property(lambda self, name=name: getattr(self, name)))  # type: ignore[misc]
    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"mnnjax.{cls.__name__}{cls.LEAF_ORDER}",
        serialize_auxdata=_static_to_json,
        deserialize_auxdata=functools.partial(_static_from_json, len(static)),
    )
    return cls


def is_resource(value: Any) -> bool:
    return isinstance(value, Resource)


def as_kernels_read(tree: Any) -> Any:
    return jax.tree.map(
        lambda node: node._as_kernels_read() if is_resource(node) else node, tree, is_leaf=is_resource
    )


def check_resource(op: str, value: Any, kind: type[Resource] = Resource) -> None:
    if not is_resource(value):
        raise TypeError(
            f"{op}: expected a resource, but got {type(value).__name__}. Pack the weight first, with "
            "pack_dense, pack_strassen, pack_sparse or pack_quant."
        )
    value._check_leaves(op)
    if not isinstance(value, kind):
        raise TypeError(f"{op}: expected a {kind.__name__}, but got {value}. conv takes any resource.")
