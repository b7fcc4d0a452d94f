"""The op that turns floats into the codes of a grid, and finds their NaNs in the same pass."""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from mnnjax._ops import primitive
from mnnjax._ops.byte_grid import ByteGrid
from mnnjax._ops.cpu.launch import task_launch
from mnnjax._ops.cpu.work import worker_count
from mnnjax._ops.kernel_source import Buffer
from mnnjax._ops.op import Buffers, Candidate, Op, Operands, Run, candidate
from opencl_ffi import Device, Launch

_LONGEST_ROW = 1 << 30


@dataclasses.dataclass(frozen=True, kw_only=True)
class Encoding(Op):
    """The codes of `x[rows, n]` on `grid`, as uint8[rows, n + 1]. The last of a row is 1 if it had a NaN."""

    BATCHED = ("x",)
    IS_EXPLAINED = False

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        rows, length = self.operands["x"].shape
        return jax.ShapeDtypeStruct((rows, length + 1), jnp.uint8)

    def reference(self, operands: Operands) -> jax.Array:
        has_nan = jnp.isnan(operands["x"]).any(axis=1, keepdims=True)
        return jnp.concatenate([operands["grid"].encode(operands["x"]), has_nan.astype(jnp.uint8)], axis=1)

    @property
    def work(self) -> int:
        return self.operands["x"].size

    def candidates(self, device: Device) -> Iterator[Candidate]:
        if not device.is_gpu and max(self.result.shape) < _LONGEST_ROW:
            yield candidate("direct", _by_rows)

    def in_parts(self, run: Run, operands: Operands) -> jax.Array:
        return self.reference(operands)

    @property
    def tuning_key(self) -> str:
        return f"encode {self.result.shape} {self.operands['x'].dtype}"


def _by_rows(op: Encoding, device: Device, buffers: Buffers) -> list[Launch]:
    x, workers = op.operands["x"], worker_count(device, op.work)
    arguments = {
        "x": Buffer("io", buffers["x"]),
        "y": Buffer("uchar", buffers.result, is_written=True),
        "grid": Buffer("float", buffers["grid"].pairs),
        **{"grid_index": op.operands["grid"].index, "rows": x.shape[0], "length": x.shape[1]},
    }
    tasks = min(2 * workers, x.shape[0])
    return [task_launch(["encode.cl"], arguments, dtype=x.dtype, tasks=tasks, workers=workers)]


def encode_rows(rows: jax.Array, grid: ByteGrid, backend: str) -> tuple[jax.Array, jax.Array]:
    """Gives the codes of a matrix, and whether each row had a NaN."""
    operands = {"x": rows, "grid": grid}
    both = primitive.run("conv", Encoding.of(operands), operands, backend)
    return both[:, :-1], both[:, -1] > 0
