"""What the quantized weights of checkpoints share. All have the form w = (code - zero point) * scale.

Packed codes are unsigned fields in little-endian 32-bit words, the first in the lowest bits.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from mnnjax._formats.bit_fields import unpack_fields
from mnnjax._formats.checked_file import Tensor
from mnnjax._formats.contents import (
    Blocks,
    StoredLayer,
    UnsupportedLayer,
    is_float,
    quant_layer,
    read_whole,
    stored_spec,
)
from mnnjax._formats.json_settings import Settings
from mnnjax._formats.named_weights import NamedWeight, computed_weight
from mnnjax._ops.quant.grid import Grid
from mnnjax._ops.resource import ceil_div


class Module:
    """The tensors whose names start with `prefix`. It remembers which were asked for.

    With `may_sort`, inputs whose groups are scattered are sorted by group, as `input_order` then says.
    """

    def __init__(
        self,
        prefix: str,
        tensors: Mapping[str, Tensor],
        settings: Callable[[], Settings],
        may_sort: bool = False,
    ) -> None:
        self.prefix, self._tensors, self.settings, self.may_sort = prefix, tensors, settings, may_sort
        self.parts: dict[str, Tensor] = {}
        self.input_order: np.ndarray | None = None

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    def get(self, name: str) -> Tensor | None:
        if tensor := self._tensors.get(self.prefix + name):
            self.parts[self.prefix + name] = tensor
        return tensor

    def need(self, name: str, dtype: str, rank: int | None = None) -> Tensor:
        tensor = self.get(name)
        if not tensor:
            raise UnsupportedLayer(f"the checkpoint lacks its {name!r}")
        if not (is_float(tensor.dtype) if dtype == "float" else tensor.dtype.name.startswith(dtype)):
            raise UnsupportedLayer(f"its {name!r} is {tensor.dtype}, and only {dtype} is read")
        if rank not in (None, len(tensor.shape)) or not tensor.size:
            raise UnsupportedLayer(f"its {name!r} has the shape {tensor.shape}, which is not read")
        return tensor


class StoredCodes(NamedTuple):
    """Readers of `[O, ...]` arrays. Codes and zero points are int8, counted from their middle value."""

    shape: tuple[int, ...]
    bits: int
    codes: Callable[[], np.ndarray]
    scales: Callable[[], np.ndarray]  # [O or 1, blocks]
    zeros: Callable[[], np.ndarray] | None = None
    block: int | None = None
    block_of_input: np.ndarray | None = None


def word_fields(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """Returns the first `count` fields in each row of words, as uint8."""
    return unpack_fields(np.ascontiguousarray(words).view(np.uint8), count, bits, high_first=False)


def check_shape(tensor: Tensor, *shapes: tuple[int, ...]) -> None:
    if tensor.shape not in shapes:
        raise UnsupportedLayer(f"its {tensor.name} has the shape {tensor.shape}, where {shapes[0]} belongs")


def coded_weight(module: Module, encoding: str, stored: StoredCodes) -> NamedWeight:
    """Describes a quantized weight. If its groups are scattered and may not be sorted, it becomes floats."""
    shape, bits, order = stored.shape, stored.bits, stored.block_of_input
    if len(shape) < 2:
        raise UnsupportedLayer(f"its codes of shape {shape} are not a matrix")
    outputs, inputs = shape[:2]
    blocks = stored.scales().shape[1]
    block = stored.block or ceil_div(inputs, blocks)
    if order is not None:
        if order.shape != (inputs,) or order.min() < 0 or order.max() >= blocks:
            raise UnsupportedLayer(f"its g_idx does not give each of {inputs} inputs one of {blocks} groups")
        block = int(np.bincount(order).max())
        in_blocks = np.arange(inputs) // block
        if in_blocks[-1] == blocks - 1 and (np.sort(order) == in_blocks).all():
            is_sorted = (order == in_blocks).all()
            if module.may_sort and not is_sorted:
                module.input_order = np.argsort(order, kind="stable").astype(np.int32)
            order = None if is_sorted or module.may_sort else order
    elif ceil_div(inputs, block) != blocks or (inputs % blocks and not stored.block):
        raise UnsupportedLayer(
            f"its settings give no group size that cuts {inputs} inputs into {blocks} groups"
        )
    symmetric = not (stored.zeros and stored.zeros().any())
    keeps_halves = symmetric and stored.scales().dtype == np.float16  # an offset needs float32 to be exact
    grid = Grid(bits, min(block, inputs), symmetric, np.dtype("f2" if keeps_halves else "f4"))
    source = next(iter(module.parts.values())).source
    parts, nbytes = tuple(module.parts), module.nbytes

    def load() -> Blocks:
        scale = np.broadcast_to(stored.scales().astype(np.float32), (outputs, blocks))
        codes = stored.codes() if module.input_order is None else stored.codes()[:, module.input_order]
        return Blocks(codes, scale, -scale * stored.zeros() if stored.zeros and not symmetric else None)

    def scattered() -> np.ndarray:
        codes, scale, _ = load()
        return (codes - (stored.zeros()[:, order] if stored.zeros else 0) * np.float32(1)) * scale[:, order]

    def describe(layout: str, bias: Tensor | None) -> StoredLayer:
        if not layout.startswith("OI"):
            raise UnsupportedLayer(f"its codes are laid out as {layout}, which is not read")
        spec, label = stored_spec(source, parts[0], shape, layout), f"{encoding} int{bits}"
        return quant_layer(spec, grid, nbytes, read_whole(load), bias, f"{label}, block {grid.block_size}")

    if order is not None:
        label = f"{encoding} int{bits}, reordered"
        return computed_weight(source, shape, parts, label, nbytes, scattered)._replace(layout="OI")
    # A quantizer that packs has its own order. Plain codes keep that of the float weight.
    return NamedWeight(shape, parts, describe, None if parts[0].endswith(("weight", "_data")) else "OI")


def group_size(settings: Settings, inputs: int, blocks: int) -> int | None:
    size = settings.values.get("group_size", settings.values.get("q_group_size"))
    return size if type(size) is int and size > 0 and ceil_div(inputs, size) == blocks else None
