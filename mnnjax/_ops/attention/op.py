"""Attention over named axes, so that kernels read each operand in whatever order it has.

A layout names an array's axes with letters, as `einsum` does. "s" counts keys, "h" is the features of queries
and keys, and "d" those of values. Any other letter is an axis of the result, such as the batch, the heads or
the queries, over which the operands that lack it are broadcast.
"""

import dataclasses
import functools
import math
import string
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from mnnjax._ops import primitive
from mnnjax._ops.attention import cpu, gpu
from mnnjax._ops.long_sums import CHAIN, LONGEST_PLAIN_SUM
from mnnjax._ops.op import LAYER, Candidate, Op, Operands, Run
from mnnjax._ops.resource import ceil_div
from mnnjax._ops.target import Target
from opencl_ffi import Device, DeviceError

FREE_LETTERS = "".join(letter for letter in string.ascii_letters if letter not in "shd")
BIASES = ("bias", "second_bias")
_SWAMPING = -1e30  # adding a score of any size up to 1e22 to this, or to less, leaves it as it is


class Masking(NamedTuple):
    """What a mask does to the score of a key that it hides.

    Attributes:
        fill: The number that takes the score's place.
        adds_fill: The fill is added to the score instead, which so keeps its derivative.
        biases_before: How many of the biases are added before the mask acts. The others follow it.
    """

    fill: float = -math.inf
    adds_fill: bool = False
    biases_before: int = len(BIASES)


def arrange(array: jax.Array, layout: str, wanted: str) -> jax.Array:
    """The array with its axes in the wanted order, and of size 1 where it lacks one."""
    array = array.transpose([layout.index(axis) for axis in wanted if axis in layout])
    return jnp.expand_dims(array, [at for at, axis in enumerate(wanted) if axis not in layout])


def _in_chains(array: jax.Array, axis: int) -> jax.Array:
    """Splits the keys' axis in two, with zeros after the last key."""
    before, (keys, *after) = array.shape[:axis], array.shape[axis:]
    padding = [(0, -keys % CHAIN if dim == axis else 0) for dim in range(array.ndim)]
    return jnp.pad(array, padding).reshape(*before, ceil_div(keys, CHAIN), CHAIN, *after)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention(Op):
    """softmax(where(visible, scale * query @ key + bias, fill)) @ value, computed in float32.

    `scale`, `bias` and `second_bias` are float32. The biases are added one after the other, and `masking`
    has the other ways to hide a key. A key is visible if the boolean `mask` says so, and its index is from
    the int32 `starts` up to `stops`. Those two have no axis of keys, so a causal mask is never stored.

    The key and the value may have any shape with their elements in order. Reshaping a cache that was just
    updated would make XLA update a copy of it.
    """

    OPTIONAL = (*BIASES, "mask", "starts", "stops")
    BATCHED = ("query", "key", "value", "scale", *OPTIONAL)
    STACKED = ("key", "value")
    ELEMENTWISE_PROLOGUES = ("query",)

    axes: tuple[tuple[str, int], ...]  # the size of each letter
    layouts: tuple[tuple[str, str], ...]  # of each operand that is given, and of "result"
    masking: Masking

    @functools.cached_property
    def layout(self) -> dict[str, str]:
        return dict(self.layouts)

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        return dict(self.axes)

    @property
    def unit_axes(self) -> str:
        """The axes along which the keys or values change."""
        in_cache = self.layout["key"] + self.layout["value"]
        return "".join(axis for axis in self.layout["result"][:-1] if axis in in_cache)

    @property
    def row_axes(self) -> str:
        """The axes of the queries that share them."""
        return "".join(axis for axis in self.layout["result"][:-1] if axis not in self.unit_axes)

    @property
    def skips_hidden(self) -> bool:
        """Whether no hidden score is above the fill, so that the kernels can tell when not to read them."""
        fill, adds_fill, biases_before = self.masking
        if adds_fill:
            return fill == -math.inf or (fill <= _SWAMPING and "bias" not in self.layout)
        return fill == -math.inf or not any(name in self.layout for name in BIASES[biases_before:])

    def count(self, axes: str) -> int:
        return math.prod(self.sizes[axis] for axis in axes)

    def stride(self, name: str, axis: str) -> int:
        layout = self.layout.get(name, "")
        return self.count(layout.partition(axis)[2]) if axis in layout else 0

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        shape = tuple(self.sizes[axis] for axis in self.layout["result"])
        return jax.ShapeDtypeStruct(shape, self.operands["value"].dtype)

    def reference(self, operands: Operands) -> jax.Array:
        layout, axes = self.layout, self.unit_axes + self.row_axes + "s"
        einsum = functools.partial(jnp.einsum, precision="highest")
        query, key, value = (
            operands[name].reshape([self.sizes[axis] for axis in layout[name]]).astype(jnp.float32)
            for name in ("query", "key", "value")
        )

        def get(name: str, default: int) -> jax.Array:
            return arrange(operands[name], layout[name], axes) if name in layout else jnp.asarray(default)

        own = "".join(axis for axis in axes if axis in layout["query"] + layout["key"])
        scores = arrange(einsum(f"{layout['query']},{layout['key']}->{own}", query, key), own, axes)
        keys = arrange(jnp.arange(self.sizes["s"]), "s", axes)
        visible = get("mask", True) & (keys >= get("starts", 0)) & (keys < get("stops", self.sizes["s"]))
        fill, adds_fill, biases_before = self.masking
        biases = [get(name, 0) for name in BIASES if name in layout]
        scores = sum(biases[:biases_before], scores * get("scale", 1))
        scores = jnp.where(visible, scores, scores + fill if adds_fill else fill)
        weights = jax.nn.softmax(sum(biases[biases_before:], scores))
        weights = jnp.broadcast_to(weights, [self.sizes[axis] for axis in axes])
        value_axes, result_axes = layout["value"], layout["result"]
        if jax.export.is_symbolic_dim(self.sizes["s"]) or self.sizes["s"] <= LONGEST_PLAIN_SUM:
            return einsum(f"{axes},{value_axes}->{result_axes}", weights, value).astype(self.result.dtype)
        chain = next(letter for letter in FREE_LETTERS if letter not in self.sizes)
        terms = f"{axes},{value_axes}".replace("s", chain + "s")
        chains = _in_chains(weights, axes.index("s")), _in_chains(value, value_axes.index("s"))
        return einsum(f"{terms}->{chain}{result_axes}", *chains).sum(0).astype(self.result.dtype)

    def largest_terms(self, operands: Operands) -> jax.Array:
        terms = primitive.evaluate(self, {**operands, "value": jnp.abs(operands["value"])})
        return jnp.max(terms, where=jnp.isfinite(terms), initial=0)

    @property
    def work(self) -> int:
        return self.count(self.unit_axes + self.row_axes + "s") * (self.sizes["h"] + self.sizes["d"])

    def suits_cuda_libraries(self, target: Target) -> bool:
        return not gpu.suits_tensor_cores(self.layout, self.sizes, target.device)

    def candidates(self, device: Device) -> Iterator[Candidate]:
        return (gpu if device.is_gpu else cpu).candidates(self, device)

    @property
    def tuning_key(self) -> str:
        sizes = "x".join(str(self.count(axes)) for axes in (self.unit_axes, self.row_axes, *"shd"))
        traits = [name for name in self.OPTIONAL if name in self.layout]
        steps = f"{self.stride('key', 'h')},{self.stride('value', 'd')}"
        return " ".join(["attention", sizes, steps, *traits, self.result.dtype.name])

    def cache_axis(self, name: str) -> tuple[int, int]:
        return self.sizes["s"], self.stride(name, "s")

    def check_kernel_limits(self) -> None:
        if self.result.size and not self.count("sh"):
            raise DeviceError('There are no keys or no features, which only backend="reference" can take.')
        arrays = (self.result, *(self.operands[name] for name in ("query", "key", "value")))
        if max(2 * self.sizes["s"], *(array.size for array in arrays)) >= 2**31:
            raise DeviceError("The kernels take operands of fewer than 2^31 elements. Split the batch.")

    def tuning_operands(self, operands: Operands) -> Operands:
        noisy, keys = dict(operands), jax.random.split(jax.random.key(0), 3)
        for name, key in zip(("query", "key", "value"), keys, strict=True):
            noisy[name] = jax.random.normal(key, operands[name].shape, self.result.dtype)
        return noisy

    def batch_positions(self) -> list[int]:
        return self.positions(name for name in self.BATCHED if name in self.layout)

    def mapped(self, run: Run, operands: Operands, names: Collection[str]) -> jax.Array | None:
        if LAYER in names:
            return None
        axis = next(letter for letter in FREE_LETTERS if letter not in self.sizes)
        if operands.get(LAYER) is not None and any(name in names for name in self.STACKED):
            layer = operands[LAYER]  # the new axis stands before the stack's
            picked = {n: operands[n][:, layer] if n in names else operands[n][layer] for n in self.STACKED}
            operands = {**operands, **picked, LAYER: None}
        mapped = (*names, "result")
        layouts = tuple((name, axis + own if name in mapped else own) for name, own in self.layouts)
        axes = (*self.axes, (axis, len(operands[next(iter(names))])))
        return run(dataclasses.replace(self, axes=axes, layouts=layouts), operands)


def attend(
    operands: Mapping[str, tuple[jax.Array, str]],
    result: str,
    sizes: Mapping[str, int],
    *,
    masking: Masking,
    layer: jax.Array | int | None = None,
    backend: str,
) -> jax.Array:
    """Runs attention on arrays with their layouts, and leaves to XLA the few orders that kernels cannot read.

    With `layer`, the key and the value have one more leading axis, which their layouts leave out.
    """
    arrays, layouts = {name: array for name, (array, _) in operands.items()}, {}
    for name, (array, layout) in operands.items():
        last = {"query": "h", "bias": "s", "second_bias": "s", "mask": "s"}.get(name)
        layouts[name] = layout.replace(last, "") + last if last else layout
        if layouts[name] != layout:
            array = arrange(array, layout, layouts[name])
            arrays[name] = jnp.broadcast_to(array, (*array.shape[:-1], sizes["s"])) if last == "s" else array
    layouts["result"] = result.replace("d", "") + "d"
    named = {**arrays, LAYER: layer}
    op = Attention.of(named, axes=tuple(sizes.items()), layouts=tuple(layouts.items()), masking=masking)
    return arrange(primitive.run("attention", op, named, backend), layouts["result"], result)
