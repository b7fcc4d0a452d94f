"""The block-sparse format."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.op import Candidate
from mnnjax._ops.resource import ceil_div
from mnnjax._ops.sparse import cpu, cpu_bytes, gpu, gpu_bands, moved, transposed
from mnnjax._ops.sparse.blocks import check_block_oc
from mnnjax._ops.sparse.resource import SparseResource, check_bits
from mnnjax._ops.weight_format import NOT_A_WEIGHT, Arrays, SavedForm, Shapes, WeightFormat
from mnnjax._weight_spec import whole_number
from opencl_ffi import Device


class SavedSparse(SavedForm[SparseResource]):
    OPTIONS: ClassVar[dict[str, type]] = {"block_oc": int}
    LATER_OPTIONS: ClassVar[dict[str, type]] = {"bits": int}

    @property
    def has_codes(self) -> bool:
        return "bits" in self.options

    def check_options(self) -> None:
        check_block_oc(self.where, self.options["block_oc"])
        whole_number(self.where, "the depth", self.spec.depth, 1, 2**31 - 1)
        check_bits(self.where, self.options.get("bits"))

    def version(self, arrays: Mapping[str, Any]) -> int:
        return 5 if self.has_codes else 1

    def shapes(self, arrays: Mapping[str, Any]) -> Shapes:
        blocks, height = max(1, *arrays["data_offset_map"].shape[-1:]), self.options["block_oc"]
        shapes: Shapes = {
            "values": ((blocks, height), "int8" if self.has_codes else "float32"),
            "nnz_map": ((self.spec.groups * ceil_div(self.spec.group_outputs, height),), "int32"),
            "data_offset_map": ((blocks,), "int32"),
        }
        return shapes | {"scale": ((self.spec.out_channels,), "float32")} if self.has_codes else shapes

    def check_values(self, arrays: Arrays) -> None:
        counts, steps = arrays["nnz_map"], arrays["data_offset_map"]
        depth, kept = self.spec.depth, counts.sum(dtype=np.int64)
        if counts.min() < 0 or kept > len(steps) or steps.min() < 0 or steps.max() >= depth:
            raise ValueError(f"{self.where}: its sparse maps point outside the weight.")
        positions = np.repeat(np.arange(len(counts), dtype=np.int64) * depth, counts) + steps[:kept]
        if (np.diff(positions) <= 0).any():
            raise ValueError(f"{self.where}: its data_offset_map does not rise within each band.")

    def to_arrays(self, resource: SparseResource) -> dict[str, np.ndarray]:
        """Padding stays, so that a stack's members stay alike."""
        padded = {name: np.asarray(getattr(resource, name)) for name in ("values", "data_offset_map")}
        arrays = resource._canonical() | padded
        if arrays["values"][arrays["nnz_map"].sum() :].any():
            raise ValueError(f"{self.where}: it has values that its nnz_map does not list. {NOT_A_WEIGHT}")
        return arrays

    def to_resource(self, arrays: Arrays) -> SparseResource:
        return SparseResource._from_canonical(self.spec, arrays, **self.options)

    def encoding(self, arrays: Mapping[str, Any]) -> str:
        codes = f" int{self.options['bits']}" if self.has_codes else ""
        return f"sparse{codes}, block_oc {self.options['block_oc']}"


class SparseFormat(WeightFormat[SparseResource]):
    name = "sparse"
    resource_type = SparseResource
    saved_form = SavedSparse
    has_reader = False
    cuda_seconds = staticmethod(gpu_bands.cuda_seconds)
    unpacking_candidates = staticmethod(gpu_bands.unpacking_candidates)
    multiplies_bytes = staticmethod(cpu_bytes.multiplies_bytes)
    byte_candidates = staticmethod(cpu_bytes.candidates)
    with_taps = staticmethod(moved.with_taps)
    input_cotangent = staticmethod(transposed.input_cotangent)

    def candidates(self, op: Convolution[SparseResource], device: Device) -> Iterator[Candidate]:
        return (gpu if device.is_gpu else cpu).candidates(op, device) if len(op.resources) == 1 else iter(())

    def options(self, resource: SparseResource) -> dict[str, Any]:
        return resource._options()

    def int8_block_size(self, resource: SparseResource) -> int | None:
        return resource.spec.group_inputs if resource.bits else None

    def tuning_traits(self, resource: SparseResource) -> dict[str, Any]:
        """Weights of about one density are the same layer."""
        return self.options(resource) | {"density": round(resource._density, 1)}

    def density(self, resource: SparseResource) -> float:
        return resource._density

    def can_unpack(self, resource: SparseResource) -> bool:
        return True
