"""GPU plans for a quantized matrix and few rows."""

import dataclasses
import math
from typing import Any

from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.gpu import launch
from mnnjax._ops.gpu.merged import later_weights
from mnnjax._ops.kernel_source import Buffer, Config, Group
from mnnjax._ops.long_sums import LONGEST_PLAIN_SUM
from mnnjax._ops.op import Buffers, Candidate, candidate
from mnnjax._ops.quant.readers import scale_defines
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.resource import TILE, ceil_div, round_up
from opencl_ffi import Device, Launch, Scratch


@dataclasses.dataclass(frozen=True, kw_only=True)
class Slicing(Config):
    """The defines of gemv.cl. `run`, `prefetch` and `spread` shrink to fit a weight's blocks."""

    tiles: int
    slices: int
    run: int
    prefetch: int
    spread: int
    staged: int = 4096  # inputs in local memory, of all rows together

    @property
    def items(self) -> int:
        return self.tiles * TILE // 4 * self.slices


_FEW_CHANNELS = Slicing(tiles=1, slices=64, run=8, prefetch=4, spread=2)
_SHORT_SUM = Slicing(tiles=1, slices=32, run=2, prefetch=2, spread=4, staged=2048)
_MORE_CHANNELS = Slicing(tiles=1, slices=32, run=8, prefetch=8, spread=2)
_MANY_CHANNELS = Slicing(tiles=2, slices=16, run=8, prefetch=4, spread=2)
_MOST_CHANNELS = Slicing(tiles=4, slices=8, run=8, prefetch=4, spread=2)
_HUGE_WEIGHT = Slicing(tiles=2, slices=16, run=16, prefetch=8, spread=1)
_MANY_ROWS = Slicing(tiles=4, slices=16, run=4, prefetch=4, spread=1)
_DESKTOP_SLICINGS = (
    *(_FEW_CHANNELS, _SHORT_SUM, _MORE_CHANNELS, _MANY_CHANNELS, _MOST_CHANNELS, _HUGE_WEIGHT, _MANY_ROWS),
    Slicing(tiles=1, slices=64, run=8, prefetch=2, spread=2),
    Slicing(tiles=2, slices=64, run=4, prefetch=2, spread=4),
    Slicing(tiles=2, slices=32, run=8, prefetch=4, spread=2),
    Slicing(tiles=1, slices=32, run=8, prefetch=4, spread=2),
)
_MODEST_SLICINGS = (
    Slicing(tiles=1, slices=16, run=4, prefetch=4, spread=2, staged=1024),
    Slicing(tiles=2, slices=16, run=2, prefetch=2, spread=2, staged=1024),
    Slicing(tiles=1, slices=4, run=1, prefetch=1, spread=1, staged=32),
)


def _words(op: Convolution[QuantResource]) -> int:
    """Counts the words of one channel, with those that lie in the spare planes of others."""
    return ceil_div(op.resource.spec.depth, op.resource._planes.per_word)


def _defines(op: Convolution[QuantResource], rows: int, slicing: Slicing) -> dict[str, Any]:
    resource = op.resource
    per_word, group = resource._planes.per_word, resource._planes.group_words
    even_words, spare = divmod(math.gcd(resource.block_size, resource.spec.depth), per_word)
    if group > 1 and not spare and even_words % group == 0:  # whole groups load each stored word once
        slicing = dataclasses.replace(
            slicing, run=max(slicing.run, group), prefetch=max(slicing.prefetch, group), spread=1
        )
    spread = 1 if spare else math.gcd(slicing.spread, even_words)
    run = 1 if spare else math.gcd(slicing.run, even_words // spread)
    return scale_defines(resource) | {
        "ROWS": rows,
        "TILES": slicing.tiles,
        "SLICES": slicing.slices,
        "RUN": run,
        "PREFETCH": math.gcd(slicing.prefetch, run),
        "SPREAD": spread,
        "PASSES": max(1, slicing.staged // (rows * per_word * slicing.slices * run)),
        "WHOLE_WORDS": not spare,
        # Common block sizes are constants, which spares a division. The others share one build.
        "BLOCK_WORDS": resource.block_size // per_word if resource.block_size in (32, 64, 128) else 0,
    }


def _fits(
    op: Convolution[QuantResource], device: Device, rows: int, slicing: Slicing, denormals: bool
) -> bool:
    defines = _defines(op, rows, slicing)
    if denormals and (slicing.slices < 8 or not defines["WHOLE_WORDS"]):
        return False
    padded_words = defines["PASSES"] * slicing.slices * (defines["RUN"] + 1)
    staged = padded_words * rows * op.resource._planes.per_word
    floats = staged + (1 + denormals) * (padded_words + 4 * slicing.items) + 32
    return launch.fits(device, slicing.items, 4 * floats)


def _plain_rows(op: Convolution[QuantResource], device: Device, buffers: Buffers) -> tuple[Any, list[Launch]]:
    """The input with a row for each output pixel, and the launch that applies any stride or padding."""
    if op.geometry.is_plain_product:
        return buffers["x"], []
    rows, inputs = op.geometry.rows, op.resource.spec.in_channels
    picked = Scratch(rows * inputs * op.result.dtype.itemsize)
    arguments = {
        "input": launch.layer_input(op, buffers),
        "picked": Buffer("io", picked, is_written=True),
        "rows": rows,
    }
    return picked, [
        launch.kernel(["pick_pixels.cl"], arguments, dtype=op.dtype).elementwise(rows * inputs, device)
    ]


def gemv(
    op: Convolution[QuantResource],
    device: Device,
    buffers: Buffers,
    rows: int,
    slicing: Slicing,
    splits: int,
    image: bool,
    denormals: bool,
) -> list[Launch]:
    words, defines = _words(op), _defines(op, rows, slicing)
    split_words = round_up(ceil_div(words, splits), defines["RUN"] * defines["SPREAD"])
    splits = ceil_div(words, split_words)
    defines["ONE_STAGE"] = split_words <= defines["PASSES"] * slicing.slices * defines["RUN"]
    defines |= {"SPLIT": splits > 1, "DENORMALS": denormals}
    groups = ceil_div(op.geometry.rows, rows) * ceil_div(op.out_channels, slicing.tiles * TILE) * splits
    (x, picking), weight = _plain_rows(op, device, buffers), op.weight_group(device, buffers, image=image)

    def summing(output: Group) -> Launch:
        arguments = {"x": Buffer("io", x), "weight": weight, "output": output, "split_words": split_words}
        arguments["later"] = later_weights(op, device, buffers)
        kernel = launch.kernel(["denormal_codes.h", "gemv.cl"], arguments, dtype=op.dtype, defines=defines)
        return kernel.launch(groups, slicing.items)

    return [*picking, *launch.reduced(op, device, buffers, splits, summing)]


def _has_long_thin_sum(op: Convolution[QuantResource], device: Device) -> bool:
    """Whether split-K, which lets every group stage its inputs just once, repays its second launch."""
    is_thin = (
        op.geometry.rows == len(op.resources) == 1 and op.out_channels <= 3 * TILE * device.compute_units
    )
    return launch.is_desktop(device) and is_thin and op.resource.spec.depth > 2 * _MANY_CHANNELS.staged


def _slicings(op: Convolution[QuantResource], device: Device) -> list[Slicing]:
    if not launch.is_desktop(device):
        return list(_MODEST_SLICINGS)
    tiles, words = ceil_div(op.out_channels, TILE), _words(op)
    rows, load = op.geometry.rows, tiles / device.compute_units
    if _has_long_thin_sum(op, device):
        guess = _MANY_CHANNELS
    elif rows == 1 and words >= 256 and (1.75 < load <= 3 or (load > 8 and op.resource.storage_bits == 4)):
        guess = _MORE_CHANNELS
    elif tiles <= 3 * device.compute_units:
        guess = _SHORT_SUM if rows > 1 or words < 4 * _FEW_CHANNELS.slices else _FEW_CHANNELS
    elif rows > 2:
        guess = _MANY_ROWS
    elif tiles * words > 2**14 * device.compute_units:
        guess = _HUGE_WEIGHT
    else:
        guess = _MOST_CHANNELS if rows == 1 and tiles > 12 * device.compute_units else _MANY_CHANNELS
    return list(dict.fromkeys([guess, *_DESKTOP_SLICINGS, *_MODEST_SLICINGS]))


def _may_use_denormals(op: Convolution[QuantResource], device: Device) -> bool:
    """They are known to be fast only on NVIDIA's devices. Codes that do not fill their field, such as those
    of 2 bits, would mostly fail the kernel's test of accuracy."""
    fills_fields = op.resource.bits == op.resource.storage_bits and not op.resource.levels
    return "NVIDIA" in device.platform and op.geometry.rows == 1 and fills_fields


def candidates(op: Convolution[QuantResource], device: Device, algorithm: str) -> list[Candidate]:
    rows, tiles = op.geometry.rows, ceil_div(op.out_channels, TILE)
    row_block = rows if rows <= 2 else 4
    # A weight with few channels and many inputs leaves compute units idle, unless groups share a sum.
    wanted = 2 * device.compute_units // (tiles * ceil_div(rows, row_block))
    splits = max(1, min(wanted, launch.most_splits(op, device) // 32))
    if _has_long_thin_sum(op, device):
        splits = max(splits, ceil_div(op.resource.spec.depth, _MANY_CHANNELS.staged))
    is_merged = len(op.resources) > 1  # which takes neither images nor split-K

    def split_counts(slicing: Slicing) -> list[int]:
        fewest = ceil_div(op.resource.spec.depth, slicing.slices * LONGEST_PLAIN_SUM)
        return [
            count for count in dict.fromkeys([max(splits, fewest), fewest]) if count == 1 or not is_merged
        ]

    return [
        candidate(
            algorithm,
            gemv,
            rows=row_block,
            slicing=slicing,
            splits=count,
            image=image,
            denormals=denormals,
        )
        for image in ([False] if is_merged else launch.storages(op.resource, device))
        for denormals in ([True, False] if _may_use_denormals(op, device) else [False])
        for slicing in _slicings(op, device)
        if _fits(op, device, row_block, slicing, denormals)
        for count in split_counts(slicing)
    ]
