"""The launch of a CPU kernel, whose workers share a queue of tasks, as in kernels/cpu/common.h."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mnnjax._ops import epilogue
from mnnjax._ops.convolution.byte_op import ByteConvolution
from mnnjax._ops.convolution.geometry import Geometry
from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.kernel_source import Buffer, Signature
from mnnjax._ops.op import Buffers
from mnnjax._ops.resource import TILE, round_up
from opencl_ffi import Constant, Device, Launch, Scratch

_QUEUE_PITCH = 32  # So many ints fill a pair of cache lines, which prefetchers move together.
_SPREAD_FLOATS = 4 << 20  # The workers' scratch is spread over up to this many floats, unless it needs more.


def task_launch(
    files: Sequence[str],
    arguments: Mapping[str, Any],
    *,
    dtype: Any,
    tasks: int,
    workers: int,
    defines: Mapping[str, Any] = {},
    scratch: Mapping[str, int] = {},
) -> Launch:
    """Launches the kernel that is named after the last of `files`.

    Args:
        arguments: As for `Signature`. The ints become the fields of the struct `Sizes`.
        scratch: The floats of each of a worker's own arrays, which the kernel finds with SCRATCH(name).
    """
    workers = min(workers, tasks)
    *offsets, total = itertools.accumulate(scratch.values(), initial=0)
    # Each gets whole pages, so that one core's prefetcher does not pull in lines that another is writing.
    needed = round_up(total + TILE, 1024)
    # Where they can, all layers space their workers alike, so that each worker's scratch stays in its cache.
    worker_floats = max(needed, _SPREAD_FLOATS >> max(2, (workers - 1).bit_length()))
    shared = {
        "queue": Buffer("int", Constant(bytes(4 * _QUEUE_PITCH * (workers + 1))), is_written=True),
        "scratch": Buffer("float", Scratch(4 * (worker_floats * (workers - 1) + needed)), is_written=True),
        **{"tasks": tasks, "workers": workers, "worker_floats": worker_floats},
        **{f"{name}_offset": offset for name, offset in zip(scratch, offsets, strict=True)},
    }
    signature = Signature({**shared, **arguments}, restrict=False, ints_apart=True)
    macros = {
        **defines,
        "QUEUE_PITCH": _QUEUE_PITCH,
        "SIZES_FIELDS": " ".join(f"int {name};" for name in signature.ints),
        "PARAMETERS": f"global const Sizes* sizes, {signature.macros['PARAMETERS']}",
    }
    sizes = Constant(np.array(list(signature.ints.values()), np.int32).tobytes())
    program, kernel = signature.program("cpu", files, dtype, macros), files[-1].removesuffix(".cl")
    return Launch(
        program, kernel, (workers,), (1,), (sizes, *signature.values), anonymous=True, can_idle=True
    )


def walked_geometry(op: Convolution[Any]) -> Geometry:
    """A plain product is quickest to walk as one long row of pixels."""
    geometry = op.geometry
    if not geometry.is_plain_product:
        return geometry
    return dataclasses.replace(geometry, batch=1, image=(1, geometry.rows))


def layer_sizes(op: Convolution[Any]) -> dict[str, int]:
    geometry, spec = walked_geometry(op), op.resource.spec
    pairs = {
        "in": geometry.image,
        "out": geometry.output,
        "kernel": geometry.kernel,
        "stride": geometry.stride,
        "dilation": geometry.dilation,
    }
    return {
        **{f"{name}_{axis}": pair[i] for name, pair in pairs.items() for i, axis in enumerate("hw")},
        **{"pad_top": geometry.padding[0][0], "pad_left": geometry.padding[1][0]},
        **{"batch": geometry.batch, "rows": geometry.rows, "out_channels": op.out_channels},
        **{
            name: getattr(spec, name)
            for name in ("depth", "groups", "in_channels", "group_inputs", "group_outputs")
        },
    }


def layer_arguments(op: Convolution[Any], device: Device, buffers: Buffers) -> dict[str, Any]:
    """What every convolution kernel takes, whatever its weight."""
    return layer_sizes(op) | {
        "x": Buffer("io", buffers["x"]),
        "y": Buffer("io", buffers.result, is_written=True),
        "bias": op.bias_buffer(buffers),
        "epilogue": op.epilogue_group(device, buffers),
    }


def byte_output(op: Convolution[Any], buffers: Buffers) -> dict[str, Any]:
    """What kernels/cpu/byte_output.h takes: the result, its grid if it has one, and the epilogue."""
    grid, steps, bounds = op.operands.get("y_grid"), op.epilogue, epilogue.Clamp(-np.inf, np.inf)
    if grid and steps and isinstance(last := steps[-1], epilogue.Clamp):
        steps, bounds = steps[:-1], last
    arguments = {
        "y": Buffer("result", buffers.result, is_written=True),
        "epilogue": epilogue.folding_group(steps, buffers["epilogue"][: len(steps)], writes_bytes=bool(grid)),
    }
    if not grid:
        return arguments
    limits = {"low": np.float32(bounds.low), "high": np.float32(bounds.high)}
    y_grid = {"y_grid": Buffer("float", buffers["y_grid"].pairs), "y_grid_index": grid.index}
    return arguments | limits | y_grid


def byte_arguments(op: ByteConvolution[Any], buffers: Buffers) -> dict[str, Any]:
    """What every kernel that reads bytes takes, whatever its weight."""
    inputs = {
        "x": Buffer("uchar", buffers["x"]),
        "x_grid": Buffer("float", buffers["x_grid"].pairs),
        "x_grid_index": op.operands["x_grid"].index,
        "bias": op.bias_buffer(buffers),
    }
    return layer_sizes(op) | inputs | byte_output(op, buffers)
