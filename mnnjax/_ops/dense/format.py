"""The dense format, and what the Strassen format shares with it."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np

from mnnjax._ops.convolution import views
from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.dense import cpu, gpu
from mnnjax._ops.dense.resource import DenseResource, TiledResource
from mnnjax._ops.gpu.launch import float_weight
from mnnjax._ops.kernel_source import Buffer, Group
from mnnjax._ops.op import FLOAT_TYPES, Candidate
from mnnjax._ops.resource import TILE
from mnnjax._ops.strassen.plans import strassen_candidates
from mnnjax._ops.strassen.resource import DEEPEST
from mnnjax._ops.weight_format import Arrays, SavedForm, Shapes, WeightFormat
from opencl_ffi import Device

TiledT = TypeVar("TiledT", bound=TiledResource)


class SavedTiles(SavedForm[TiledT]):
    RESOURCE: type[TiledT]

    def _storage_dtype(self, arrays: Mapping[str, Any]) -> str:
        return name if (name := arrays["weight"].dtype.name) in FLOAT_TYPES else "float32"

    def shapes(self, arrays: Mapping[str, Any]) -> Shapes:
        return {"weight": (self.spec.matrix_shape, self._storage_dtype(arrays))}

    def version(self, arrays: Mapping[str, Any]) -> int:
        return 1 if self._storage_dtype(arrays) == "float32" else 2

    def to_resource(self, arrays: Arrays) -> TiledT:
        options = self.options | {"storage_dtype": self._storage_dtype(arrays)}
        return self.RESOURCE._from_canonical(self.spec, arrays, **options)

    def encoding(self, arrays: Mapping[str, Any]) -> str:
        name = self.RESOURCE.__name__.removesuffix("Resource").lower()
        return name if self.version(arrays) == 1 else f"{name}, {self._storage_dtype(arrays)}"

    def to_arrays(self, resource: TiledT) -> dict[str, np.ndarray]:
        return resource._canonical()


class TiledFormat(WeightFormat[TiledT]):
    unpacks = False
    input_cotangent = staticmethod(views.input_cotangent)

    def candidates(self, op: Convolution[TiledT], device: Device) -> Iterator[Candidate]:
        if len(op.resources) > 1:
            return gpu.merged_candidates(op, device) if device.is_gpu else iter(())
        return strassen_candidates(op, device) or (gpu if device.is_gpu else cpu).candidates(op, device)

    def reader(self, resource: TiledT, buffers: Any, family: str, image: bool = False) -> Group:
        group = Group({}, ("cpu/dense_weights.h",))
        if family == "gpu":
            group = float_weight(buffers.weight, resource.spec.depth * TILE, TILE)
        code = FLOAT_TYPES.index(resource.storage_dtype.name)
        weight = {"weight": Buffer("ushort" if code else "float", buffers.weight)}
        return Group({**group.arguments, **weight}, group.headers, {"WEIGHT_TYPE": code})


class SavedDense(SavedTiles[DenseResource]):
    OPTIONS: ClassVar[dict[str, type]] = {"winograd": bool}
    RESOURCE = DenseResource


class DenseFormat(TiledFormat[DenseResource]):
    name = "dense"
    resource_type = DenseResource
    saved_form = SavedDense
    ALGORITHMS: ClassVar[dict[str, str]] = {
        "depthwise": "a DenseResource with one input channel per group",
        "winograd": "a 3x3 DenseResource packed with winograd=True, with stride 1 and no dilation or groups",
        "gemv": "a 16-bit 1x1 DenseResource without groups, stride or padding, and one row of input",
        "batched_gemv": "a 16-bit 1x1 DenseResource without groups, stride or padding",
    }

    def algorithms(self, op: Convolution[DenseResource]) -> list[str]:
        spec = op.resource.spec
        is_plain_3x3 = op.geometry.kernel == (3, 3) and op.stride == op.dilation == (1, 1)
        streams = (
            op.resource.storage_dtype != np.float32 and spec.is_pointwise and op.geometry.is_plain_product
        )
        fits = {
            "gemv": streams and op.geometry.rows <= 1,
            "batched_gemv": streams,
            "depthwise": spec.group_inputs == 1,
            "winograd": op.resource.winograd and is_plain_3x3 and spec.groups == 1,
        }
        return [name for name, fit in fits.items() if fit]

    def strassen_depths(self, resource: DenseResource) -> tuple[int, int]:
        return 0, DEEPEST
