"""A quantized resource in a saved file, where a channel's codes are a row of the bytes that hold them."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from mnnjax._ops.quant.grid import Grid, QuantRows
from mnnjax._ops.quant.levels import check_levels
from mnnjax._ops.quant.planes import Planes
from mnnjax._ops.quant.resource import QuantResource, widened_bits
from mnnjax._ops.resource import ceil_div
from mnnjax._ops.weight_format import NOT_A_WEIGHT, Arrays, SavedForm, Shapes
from mnnjax._weight_spec import whole_number

_CODES_AT_A_TIME = 1 << 20


class SavedQuant(SavedForm[QuantResource]):
    OPTIONS: ClassVar[dict[str, type]] = {"bits": int, "block_size": int, "symmetric": bool}
    LATER_OPTIONS: ClassVar[dict[str, type]] = {"storage_bits": int, "levels": str}
    has_codes = True

    @property
    def _planes(self) -> Planes:
        return Planes(self.options.get("storage_bits", widened_bits(self.options["bits"])))

    @property
    def _row_bytes(self) -> int:
        """The size of a row of codes under 8 bits. It ends with a whole word only if words form groups."""
        planes, depth = self._planes, self.spec.depth
        return ceil_div(depth, planes.per_byte) if planes.group_words == 1 else 4 * planes.stored_words(depth)

    def _grid(self, arrays: Mapping[str, Any]) -> Grid:
        scale_dtype = np.dtype("f2" if arrays["scale"].dtype == np.float16 else "f4")
        options = {name: self.options[name] for name in self.OPTIONS}
        return Grid(scale_dtype=scale_dtype, levels=self.options.get("levels"), **options)

    def _codes(self, stored: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """The signed codes of a few output channels at a time."""
        step = max(1, _CODES_AT_A_TIME // self.spec.depth)
        for start in range(0, self.spec.out_channels, step):
            codes = stored[start : start + step]
            if self._planes.bits < 8:
                words = np.pad(codes, ((0, 0), (0, -self._row_bytes % 4)))
                codes = self._planes.unpack(words, self.spec.depth).reshape(-1, *self.spec.matrix_shape[1:])
            yield slice(start, start + step), codes

    def check_options(self) -> None:
        bits = whole_number(self.where, "bits", self.options["bits"], 2, 8)
        whole_number(self.where, "block_size", self.options["block_size"], 1, self.spec.group_inputs)
        if check_levels(self.where, self.options.get("levels"), bits) and not self.options["symmetric"]:
            raise ValueError(f"{self.where}: it has both levels and offsets, which no weight has together.")
        if "storage_bits" in self.options and (self._planes.bits != bits or bits in (4, 8)):
            raise ValueError(
                f"{self.where}: it has storage_bits={self._planes.bits} and bits={bits}, but a file names "
                "storage_bits only where they equal bits of 2, 3, 5, 6 or 7."
            )

    def version(self, arrays: Mapping[str, Any]) -> int:
        if "levels" in self.options:
            return 4
        return 3 if "storage_bits" in self.options else 1

    def shapes(self, arrays: Mapping[str, Any]) -> Shapes:
        spec, outputs, grid = self.spec, self.spec.out_channels, self._grid(arrays)
        scale = ((outputs, ceil_div(spec.group_inputs, grid.block_size)), grid.scale_dtype.name)
        codes = (
            ((outputs, self._row_bytes), "uint8") if self._planes.bits < 8 else (spec.matrix_shape, "int8")
        )
        shapes: Shapes = {"codes": codes, "scale": scale, "coefficient": ((outputs,), "float32")}
        return shapes if grid.symmetric else shapes | {"offset": scale}

    def check_values(self, arrays: Arrays) -> None:
        bits = self.options["bits"]
        if bits == self._planes.bits:  # Every stored field is then a valid code.
            return
        for _, codes in self._codes(arrays["codes"]):
            if codes.min() < -(1 << (bits - 1)) or codes.max() >= 1 << (bits - 1):
                raise ValueError(f"{self.where}: its codes do not fit in {bits} bits. {NOT_A_WEIGHT}")

    def to_arrays(self, resource: QuantResource) -> dict[str, np.ndarray]:
        arrays = resource._canonical()
        if self._planes.bits < 8:
            words = self._planes.pack(arrays["codes"].reshape(self.spec.out_channels, -1))
            arrays["codes"] = np.ascontiguousarray(words).view(np.uint8)[:, : self._row_bytes]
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
        return QuantResource._from_rows(
            self.spec, self._grid(arrays), chunks, arrays.get("bias"), self._planes.bits
        )

    def encoding(self, arrays: Mapping[str, Any]) -> str:
        description = self._grid(arrays).description
        return f"{description}, in planes" if "storage_bits" in self.options else description
