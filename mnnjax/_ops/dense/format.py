"""The dense format, and what the Strassen format shares with it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np

from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.dense import cpu, gpu
from mnnjax._ops.dense.resource import DenseResource, TiledResource, pack_dense
from mnnjax._ops.gpu.launch import float_weight
from mnnjax._ops.kernel_source import Buffer, Group
from mnnjax._ops.op import Candidate
from mnnjax._ops.resource import TILE
from mnnjax._ops.strassen.plans import strassen_candidates
from mnnjax._ops.strassen.resource import DEEPEST
from mnnjax._ops.weight_format import IMAGE, Arrays, Sample, SavedForm, Shapes, WeightFormat
from opencl_ffi import Device

TiledT = TypeVar("TiledT", bound=TiledResource)


class SavedTiles(SavedForm[TiledT]):
    def shapes(self, arrays: Mapping[str, Any]) -> Shapes:
        return {"weight": (self.spec.matrix_shape, "float32")}

    def to_arrays(self, resource: TiledT) -> dict[str, np.ndarray]:
        return resource._canonical()


class TiledFormat(WeightFormat[TiledT]):
    unpacks = False

    def candidates(self, op: Convolution[TiledT], device: Device) -> Iterator[Candidate]:
        if len(op.resources) > 1:
            return iter(())
        return strassen_candidates(op, device) or (gpu if device.is_gpu else cpu).candidates(op, device)

    def reader(self, resource: TiledT, buffers: Any, family: str, image: bool = False) -> Group:
        if family == "gpu":
            return float_weight(buffers.weight, resource.spec.depth * TILE, TILE)
        return Group({"weight": Buffer("float", buffers.weight)}, ("cpu/dense_weights.h",))


class SavedDense(SavedTiles[DenseResource]):
    OPTIONS: ClassVar[dict[str, type]] = {"winograd": bool}

    def to_resource(self, arrays: Arrays) -> DenseResource:
        return DenseResource._from_canonical(self.spec, arrays, **self.options)

    def encoding(self, arrays: Mapping[str, Any]) -> str:
        return "dense"


class DenseFormat(TiledFormat[DenseResource]):
    name = "dense"
    resource_type = DenseResource
    saved_form = SavedDense
    ALGORITHMS: ClassVar[dict[str, str]] = {
        "depthwise": "a DenseResource with one input channel a group",
        "winograd": "a 3x3 DenseResource packed with winograd=True, with stride 1 and no dilation or groups",
    }

    def algorithms(self, op: Convolution[DenseResource]) -> list[str]:
        spec, is_plain_3x3 = (
            op.resource.spec,
            op.geometry.kernel == (3, 3) and op.stride == op.dilation == (1, 1),
        )
        fits = {
            "depthwise": spec.group_inputs == 1,
            "winograd": op.resource.winograd and is_plain_3x3 and spec.groups == 1,
        }
        return [name for name, fit in fits.items() if fit]

    def strassen_depths(self, resource: DenseResource) -> tuple[int, int]:
        return 0, DEEPEST

    def samples(self, random: Callable[..., np.ndarray]) -> Iterator[Sample]:
        dense = pack_dense(random(3, 3, 37, 45), random(45), winograd=True)
        yield Sample("dense direct", dense, IMAGE, {"algorithm": "direct", "stride": 2, "activation": "relu"})
        yield Sample("dense winograd", dense, IMAGE, {"algorithm": "winograd"})
        yield Sample(
            "dense depthwise", pack_dense(random(3, 3, 1, 37), groups=37), IMAGE, {"algorithm": "depthwise"}
        )
