"""GPU plans for codes with a table of levels: those that see the weight only through its reader."""

from collections.abc import Iterator

from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.dense.gpu import streaming_candidates
from mnnjax._ops.gpu import product
from mnnjax._ops.op import Candidate
from mnnjax._ops.quant import gpu
from mnnjax._ops.quant.resource import QuantResource
from opencl_ffi import Device

_FEW_ROWS = 8


def candidates(op: Convolution[QuantResource], device: Device) -> Iterator[Candidate]:
    if len(op.resources) > 1:
        return
    tiled = [plan for plan in gpu.candidates(op, device) if plan.planner in (product.tiled, gpu.dequant_gemm)]
    streaming = streaming_candidates(device)
    yield from streaming + tiled if op.geometry.rows <= _FEW_ROWS else tiled + streaming
