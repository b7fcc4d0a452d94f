"""A convolution that reads its input as bytes on a grid, and may write its result so too."""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from mnnjax._ops import epilogue
from mnnjax._ops.byte_grid import HIGHEST_CODE
from mnnjax._ops.convolution.op import Convolution, convolution_operands
from mnnjax._ops.op import Candidate, Op, Operands, Run
from mnnjax._ops.resource import ResourceT
from opencl_ffi import Device

DEEPEST_SUM = 1 << 16  # So many products of 255 and 128 fit in 32 bits.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ByteConvolution(Convolution[ResourceT]):
    """A `Convolution` of one weight whose `x` is uint8. Its kernels sum integers, and scale each sum once.

    More operands:
        x_grid: The `ByteGrid` of `x`.
        y_grid: The one to round the result to, which is then uint8 too. With None it has `float_dtype`.
    """

    float_dtype: str  # of the epilogue's whole operands too

    @property
    def dtype(self) -> str:
        return self.float_dtype

    @property
    def writes_bytes(self) -> bool:
        return self.operands["y_grid"] is not None

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        return super().result.update(dtype=jnp.uint8) if self.writes_bytes else super().result

    def _in_floats(self, operands: Operands) -> tuple[Convolution[ResourceT], Operands]:
        x = operands["x_grid"].decode(operands["x"])
        bare = convolution_operands(x, operands["weights"], layer=operands.get("layer"))
        return Convolution.of(bare, stride=self.stride, dilation=self.dilation, padding=self.padding), bare

    def in_parts(self, run: Run, operands: Operands) -> jax.Array:
        y = epilogue.apply(operands["epilogue"], run(*self._in_floats(operands)))
        return operands["y_grid"].encode(y) if self.writes_bytes else y.astype(self.dtype)

    unfused = in_parts
    is_fused = True

    def reference(self, operands: Operands) -> jax.Array:
        return self.in_parts(lambda op, operands: op.reference(operands), operands)

    def largest_terms(self, operands: Operands) -> jax.Array:
        op, bare = self._in_floats(operands)
        return op.largest_terms(bare)

    def candidates(self, device: Device) -> Iterator[Candidate]:
        return iter(()) if device.is_gpu else self.format.byte_candidates(self, device)

    @property
    def tuning_key(self) -> str:
        return f"{super().tuning_key} from bytes"

    def adapted(self, chosen: Candidate, operands: Operands) -> tuple[Op, Operands]:
        return self, operands

    def tuning_operands(self, operands: Operands) -> Operands:
        x = jax.random.randint(jax.random.key(0), operands["x"].shape, 0, HIGHEST_CODE + 1).astype(jnp.uint8)
        return {**operands, "x": x, "epilogue": (), "y_grid": None}
