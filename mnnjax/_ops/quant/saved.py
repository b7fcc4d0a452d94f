"""A quantized resource in a saved file, where codes of up to 4 bits are two to a byte."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from mnnjax._compress.grid import Grid, QuantRows
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.resource import ceil_div
from mnnjax._ops.weight_format import NOT_A_WEIGHT, Arrays, SavedForm, Shapes
from mnnjax._weight_spec import whole_number

_CODES_AT_A_TIME = 1 << 20


def _to_nibbles(codes: np.ndarray) -> np.ndarray:
    fields = codes.reshape(len(codes), -1).view(np.uint8) + np.uint8(8)
    pairs = fields[:, ::2].copy()
    pairs[:, : fields.shape[1] // 2] |= fields[:, 1::2] << 4
    return pairs


class SavedQuant(SavedForm[QuantResource]):
    OPTIONS: ClassVar[dict[str, type]] = {"bits": int, "block_size": int, "symmetric": bool}

    def _grid(self, arrays: Mapping[str, Any]) -> Grid:
        return Grid(
            scale_dtype=np.dtype("f2" if arrays["scale"].dtype == np.float16 else "f4"), **self.options
        )

    def _codes(self, stored: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """The signed codes of a few output channels at a time."""
        spec, step = self.spec, max(1, _CODES_AT_A_TIME // self.spec.depth)
        for start in range(0, spec.out_channels, step):
            rows = stored[start : start + step]
            if self.options["bits"] <= 4:
                fields = np.stack([rows & 15, rows >> 4], axis=-1).reshape(len(rows), -1)[:, : spec.depth]
                rows = (fields - np.uint8(8)).view(np.int8).reshape(len(rows), *spec.matrix_shape[1:])
            yield slice(start, start + step), rows

    def check_options(self) -> None:
        whole_number(self.where, "bits", self.options["bits"], 2, 8)
        whole_number(self.where, "block_size", self.options["block_size"], 1, self.spec.group_inputs)

    def shapes(self, arrays: Mapping[str, Any]) -> Shapes:
        spec, outputs, grid = self.spec, self.spec.out_channels, self._grid(arrays)
        scale = ((outputs, ceil_div(spec.group_inputs, grid.block_size)), grid.scale_dtype.name)
        codes = (
            ((outputs, ceil_div(spec.depth, 2)), "uint8") if grid.bits <= 4 else (spec.matrix_shape, "int8")
        )
        shapes: Shapes = {"codes": codes, "scale": scale, "coefficient": ((outputs,), "float32")}
        return shapes if grid.symmetric else shapes | {"offset": scale}

    def check_values(self, arrays: Arrays) -> None:
        bits = self.options["bits"]
        for _, codes in () if bits in (4, 8) else self._codes(arrays["codes"]):
            if codes.min() < -(1 << (bits - 1)) or codes.max() >= 1 << (bits - 1):
                raise ValueError(f"{self.where}: its codes do not fit in {bits} bits. {NOT_A_WEIGHT}")

    def to_arrays(self, resource: QuantResource) -> dict[str, np.ndarray]:
        arrays = resource._canonical()
        if resource.bits <= 4:
            arrays["codes"] = _to_nibbles(arrays["codes"])
        if resource.symmetric:
            del arrays["offset"]
        return arrays

    def to_resource(self, arrays: Arrays) -> QuantResource:
        scale = arrays["scale"]
        offset = arrays.get("offset", np.broadcast_to(scale.dtype.type(0), scale.shape))
        chunks = (
            QuantRows(codes, scale[rows], offset[rows], arrays["coefficient"][rows])
            for rows, codes in self._codes(arrays["codes"])
        )
        return QuantResource._from_rows(self.spec, self._grid(arrays), chunks, arrays.get("bias"))

    def encoding(self, arrays: Mapping[str, Any]) -> str:
        return self._grid(arrays).description
