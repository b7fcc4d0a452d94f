"""A 1x1 float weight that may be multiplied by Strassen's recursion."""

from typing import Any

from mnnjax._ops.dense.resource import DenseResource, TiledResource, tile_weight
from mnnjax._ops.resource import pack_bias, resource_class
from mnnjax._weight_spec import WeightSpec, whole_number

DEEPEST = 5


@resource_class
class StrassenResource(TiledResource):
    """A 1x1 float weight from `pack_strassen`. Its leaves are those of a `DenseResource`."""

    min_depth: int = 0
    max_depth: int = DEEPEST


def checked_depths(op: str, spec: WeightSpec, min_depth: int, max_depth: int) -> tuple[int, int]:
    """Checks that a weight can recurse to these depths, and gives them as ints."""
    if not spec.is_pointwise:
        raise ValueError(
            f"{op}: Strassen needs a 1x1 kernel without groups, but the weight has kernel {spec.kernel} "
            f"as {spec.layout!r} and groups={spec.groups}. Check layout, or use pack_dense."
        )
    max_depth = whole_number(op, "max_depth", max_depth, 0, DEEPEST)
    return whole_number(op, "min_depth", min_depth, 0, max_depth), max_depth


def pack_strassen(
    weight: Any, bias: Any = None, *, layout: str | None = None, max_depth: int = DEEPEST, min_depth: int = 0
) -> StrassenResource:
    """Packs a 1x1 weight for Strassen's recursion, whose depth a cost rule picks for each input.

    The recursion mixes rows, so a NaN or infinity in one pixel or batch item can reach others.

    Args:
        weight: A matrix, a 1x1 kernel, or a `DenseResource`, whose arrays are shared and not copied.
        bias: `[O]`, or None. With a `DenseResource`, None keeps its bias.
        layout: The weight's axes. The default follows the rank: "IO", "WIO" or "HWIO".
        max_depth: The most levels of recursion, 0 to 5. The cost rule itself takes at most 2.
        min_depth: The fewest levels, whatever the cost rule says.

    Example:
        >>> import numpy as np
        >>> pack_strassen(np.ones((64, 32), np.float32), max_depth=2)
        StrassenResource(64x32 IO, min_depth=0, max_depth=2, 8.2 kB)
    """
    op = "pack_strassen"
    if not isinstance(weight, DenseResource):
        spec, tiles = tile_weight(op, weight, layout, 1)
        weight = DenseResource(spec=spec, weight=tiles, bias=None)
    elif layout not in (None, weight.layout):
        raise ValueError(f"{op}: layout={layout!r} differs from that of {weight}. Leave layout out.")
    spec = weight.spec
    min_depth, max_depth = checked_depths(op, spec, min_depth, max_depth)
    bias = weight.bias if bias is None else pack_bias(op, bias, spec)
    return StrassenResource(
        spec=spec, weight=weight.weight, bias=bias, min_depth=min_depth, max_depth=max_depth
    )
