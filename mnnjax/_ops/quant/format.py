"""The quantized format."""

from collections.abc import Iterator
from typing import Any, ClassVar

import jax

from mnnjax._ops.convolution import views
from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.gather import Gather
from mnnjax._ops.op import Candidate, candidate
from mnnjax._ops.quant import cpu, cpu_bytes, cpu_integer, gpu, readers
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.quant.saved import SavedQuant
from mnnjax._ops.strassen.plans import strassen_candidates
from mnnjax._ops.strassen.resource import DEEPEST
from mnnjax._ops.unpacking import Unpacking
from mnnjax._ops.weight_format import WeightFormat
from opencl_ffi import Device


class QuantFormat(WeightFormat[QuantResource]):
    name = "quant"
    resource_type = QuantResource
    saved_form = SavedQuant
    is_quantized = True
    has_lookup = True
    ALGORITHMS: ClassVar[dict[str, str]] = {
        "gemv": "a 1x1 QuantResource without groups, and one row of input",
        **dict.fromkeys(("batched_gemv", "gemm", "dequant_gemm"), "a 1x1 QuantResource without groups"),
    }
    cuda_seconds = staticmethod(gpu.cuda_seconds)
    reader = staticmethod(readers.reader)
    in_floats = staticmethod(cpu_integer.with_rounding)
    multiplies_bytes = staticmethod(cpu_bytes.multiplies_bytes)
    byte_candidates = staticmethod(cpu_bytes.candidates)
    input_cotangent = staticmethod(views.input_cotangent)

    def algorithms(self, op: Convolution[QuantResource]) -> list[str]:
        if not op.resource.spec.is_pointwise:
            return []
        exact = [name for name in self.ALGORITHMS if name != "gemv" or op.geometry.rows <= 1]
        return [*exact, "rounded"] if op.may_round else exact

    def candidates(self, op: Convolution[QuantResource], device: Device) -> Iterator[Candidate]:
        return strassen_candidates(op, device) or (gpu if device.is_gpu else cpu).candidates(op, device)

    def gather_candidates(self, op: Gather[QuantResource], device: Device) -> Iterator[Candidate]:
        return (gpu if device.is_gpu else cpu).gather_candidates(op, device)

    def can_unpack(self, resource: QuantResource) -> bool:
        return resource.block_size % 8 == resource.spec.group_inputs % 8 == 0

    def unpacking_candidates(self, op: Unpacking[QuantResource], device: Device) -> Iterator[Candidate]:
        yield candidate("direct", gpu.unpack)

    def rows(self, resource: QuantResource, channels: jax.Array) -> jax.Array:
        return resource._dequantize(channels)[:, 0]

    def options(self, resource: QuantResource) -> dict[str, Any]:
        return resource._options()

    def summary(self, resource: QuantResource) -> list[str]:
        return [f"{resource.bits} bits", *filter(None, [resource.levels])]

    def int8_block_size(self, resource: QuantResource) -> int:
        return resource.block_size

    def strassen_depths(self, resource: QuantResource) -> tuple[int, int]:
        return 0, DEEPEST

    def image_size(self, resource: QuantResource) -> tuple[int, int] | None:
        return readers.image_size(resource) if resource.spec.is_pointwise else None
