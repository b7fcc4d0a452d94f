"""A resource as a JSON record and arrays in the canonical order, and the checks on the way back."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._compress.blocks import check_block_oc
from mnnjax._compress.grid import Grid, QuantRows
from mnnjax._formats.checked_file import row_ranges
from mnnjax._formats.contents import describe_grid, signed
from mnnjax._ops.dense.resource import DenseResource
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.rearrange import stack
from mnnjax._ops.resource import FIXED_DTYPES, Resource, ceil_div
from mnnjax._ops.sparse.resource import SparseResource
from mnnjax._ops.strassen.resource import DEEPEST, StrassenResource
from mnnjax._ops.weight_spec import WeightSpec, check_finite, make_spec, whole_number

# The names and options are part of the file format, whatever the classes' fields become.
_TYPES: dict[str, tuple[type[Resource], dict[str, type]]] = {
    "dense": (DenseResource, {"winograd": bool}),
    "strassen": (StrassenResource, {"min_depth": int, "max_depth": int}),
    "sparse": (SparseResource, {"block_oc": int}),
    "quant": (QuantResource, {"bits": int, "block_size": int, "symmetric": bool}),
}
_INTEGER_LEAVES = {name for name, dtype in FIXED_DTYPES.items() if "int" in dtype}
_NOT_A_WEIGHT = "Gradients and optimizer state are no weights; keep them with Orbax."


def _to_nibbles(codes: np.ndarray) -> np.ndarray:
    fields = codes.reshape(len(codes), -1).view(np.uint8) + np.uint8(8)
    pairs = fields[:, ::2].copy()
    pairs[:, : fields.shape[1] // 2] |= fields[:, 1::2] << 4
    return pairs


def _from_nibbles(pairs: np.ndarray, spec: WeightSpec) -> np.ndarray:
    fields = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(pairs), -1)[:, : spec.depth]
    return signed(fields, 4).reshape(len(pairs), *spec.matrix_shape[1:])


def _single_arrays(where: str, resource: Resource) -> dict[str, np.ndarray]:
    arrays = resource._all_arrays()
    if isinstance(resource, SparseResource):  # padding stays, so that a stack's members stay alike
        kept = len(arrays["values"])
        if np.asarray(resource.values)[kept:].any():
            raise ValueError(f"{where}: it has values that its nnz_map does not list. {_NOT_A_WEIGHT}")
        arrays |= {name: np.asarray(getattr(resource, name)) for name in ("values", "data_offset_map")}
    if isinstance(resource, QuantResource):
        if resource.bits <= 4:
            arrays["codes"] = _to_nibbles(arrays["codes"])
        if resource.symmetric:
            del arrays["offset"]
    halves = arrays.keys() & {"scale", "offset"}  # the file has one type for both
    if any(arrays[name].dtype != np.float16 for name in halves):
        halves = set()
    return {
        name: array if name in _INTEGER_LEAVES else array.astype("f2" if name in halves else "f4", copy=False)
        for name, array in arrays.items()
    }


@dataclasses.dataclass(frozen=True)
class Record:
    """The checked description of a saved resource. `where` starts its error messages."""

    where: str
    type: str
    spec: WeightSpec
    stack_shape: tuple[int, ...]
    options: dict[str, Any]

    @classmethod
    def of(cls, where: str, resource: Resource) -> "Record":
        for name in resource.LEAVES:
            leaf = getattr(resource, name)
            if leaf is None and name == "bias":
                continue
            if isinstance(leaf, jax.core.Tracer) or not isinstance(leaf, jax.Array | np.ndarray):
                raise ValueError(f"{where}: its {name} has no values. Save a real resource, outside jit.")
        try:
            resource._check_leaves(where)
        except ValueError as error:
            raise ValueError(f"{error} {_NOT_A_WEIGHT}") from None
        kind = next(name for name, (each, _) in _TYPES.items() if type(resource) is each)
        return cls.from_json(
            where, cls(where, kind, resource.spec, resource.stack_shape, resource._options()).to_json()
        )

    def to_json(self) -> dict[str, Any]:
        weight = {name: getattr(self.spec, name) for name in ("shape", "layout", "dtype", "groups")}
        return {"type": self.type, **weight, "stack": self.stack_shape, "options": self.options}

    @classmethod
    def from_json(cls, where: str, fields: Mapping[str, Any]) -> "Record":
        shape, stack_shape = (
            tuple(whole_number(where, name, size) for size in fields[name]) for name in ("shape", "stack")
        )
        spec = make_spec(where, shape, jnp.dtype(fields["dtype"]), fields["layout"], fields["groups"])
        kind, options = fields["type"], fields["options"]
        if {name: type(value) for name, value in options.items()} != _TYPES[kind][1]:
            raise ValueError(f"{where}: {options} are not the options of a {kind} resource.")
        if kind == "quant":
            whole_number(where, "bits", options["bits"], 2, 8)
            whole_number(where, "block_size", options["block_size"], 1, spec.group_inputs)
        elif kind == "sparse":
            check_block_oc(where, options["block_oc"])
            whole_number(where, "the depth", spec.depth, 1, 2**31 - 1)
        elif kind == "strassen":
            whole_number(where, "max_depth", options["max_depth"], 0, DEEPEST)
            whole_number(where, "min_depth", options["min_depth"], 0, options["max_depth"])
            if not spec.is_pointwise:
                raise ValueError(f"{where}: a Strassen resource is 1x1 without groups, but this is {spec}.")
        return cls(where, kind, spec, stack_shape, options)

    def _grid(self, scale_dtype: Any) -> Grid:
        return Grid(scale_dtype=np.dtype(scale_dtype), **self.options)

    @property
    def encoding(self) -> str:
        if self.type == "quant":
            return describe_grid(self._grid(np.float32))
        return f"sparse, block_oc {self.options['block_oc']}" if self.type == "sparse" else self.type

    def check_shapes(self, arrays: Mapping[str, Any]) -> None:
        """Checks the shapes and dtypes of arrays, which need not have been read."""
        spec, outputs = self.spec, self.spec.out_channels
        wanted: dict[str, tuple[tuple[int, ...], Any]] = {"weight": (spec.matrix_shape, "float32")}
        if self.type == "sparse":
            blocks, height = max(1, *arrays["data_offset_map"].shape[-1:]), self.options["block_oc"]
            wanted = {
                "values": ((blocks, height), "float32"),
                "nnz_map": ((spec.groups * ceil_div(spec.group_outputs, height),), "int32"),
                "data_offset_map": ((blocks,), "int32"),
            }
        elif self.type == "quant":
            grid = self._grid("float16" if arrays["scale"].dtype == np.float16 else "float32")
            scale = ((outputs, ceil_div(spec.group_inputs, grid.block_size)), grid.scale_dtype.name)
            nibbles = ((outputs, ceil_div(spec.depth, 2)), "uint8")
            wanted = {
                "codes": nibbles if grid.bits <= 4 else (spec.matrix_shape, "int8"),
                "scale": scale,
                "coefficient": ((outputs,), "float32"),
            } | ({} if grid.symmetric else {"offset": scale})
        if "bias" in arrays:
            wanted["bias"] = ((outputs,), "float32")
        wanted = {name: (self.stack_shape + shape, dtype) for name, (shape, dtype) in wanted.items()}
        found = {name: (array.shape, array.dtype.name) for name, array in arrays.items()}
        if found != wanted:
            raise ValueError(f"{self.where}: its arrays are {found}, but must be {wanted}.")

    def check_values(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Checks all that kernels trust: above all, that a sparse map stays inside its arrays."""
        for name, array in arrays.items():
            if name not in _INTEGER_LEAVES:
                check_finite(self.where, name, array)
        for index in np.ndindex(self.stack_shape):
            if self.type == "sparse":
                self._check_maps(arrays["nnz_map"][index], arrays["data_offset_map"][index])
            elif self.type == "quant" and (bits := self.options["bits"]) not in (4, 8):
                for codes in self._codes(arrays["codes"][index]):
                    if codes.min() < -(1 << (bits - 1)) or codes.max() >= 1 << (bits - 1):
                        raise ValueError(
                            f"{self.where}: its codes do not fit in {bits} bits. {_NOT_A_WEIGHT}"
                        )

    def _check_maps(self, counts: np.ndarray, steps: np.ndarray) -> None:
        depth, kept = self.spec.depth, counts.sum(dtype=np.int64)
        if counts.min() < 0 or kept > len(steps) or steps.min() < 0 or steps.max() >= depth:
            raise ValueError(f"{self.where}: its sparse maps point outside the weight.")
        positions = np.repeat(np.arange(len(counts), dtype=np.int64) * depth, counts) + steps[:kept]
        if (np.diff(positions) <= 0).any():
            raise ValueError(f"{self.where}: its data_offset_map does not rise within each band.")

    def _codes(self, stored: np.ndarray) -> Iterator[np.ndarray]:
        for start, stop in row_ranges(self.spec.out_channels, self.spec.depth):
            rows = stored[start:stop]
            yield _from_nibbles(rows, self.spec) if self.options["bits"] <= 4 else rows

    def to_arrays(self, resource: Resource) -> dict[str, np.ndarray]:
        """The arrays to save, checked as `load` will check them."""
        host = jax.tree.map(np.asarray, resource)
        members = [
            _single_arrays(self.where, jax.tree.map(lambda leaf, i=index: leaf[i], host))
            for index in np.ndindex(self.stack_shape)
        ]
        arrays = {
            name: np.array([member[name] for member in members]).reshape(self.stack_shape + first.shape)
            for name, first in members[0].items()
        }
        self.check_shapes(arrays)
        self.check_values(arrays)
        return arrays

    def to_resource(self, arrays: Mapping[str, np.ndarray], axis: int = 0) -> Resource:
        """Packs checked arrays."""
        if axis < len(self.stack_shape):
            members = (
                {name: array[i] for name, array in arrays.items()} for i in range(self.stack_shape[axis])
            )
            return stack([self.to_resource(member, axis + 1) for member in members])
        if self.type != "quant":
            return _TYPES[self.type][0]._from_canonical(self.spec, arrays, **self.options)
        scale = arrays["scale"]
        parameters = (
            scale,
            arrays.get("offset", np.broadcast_to(scale.dtype.type(0), scale.shape)),
            arrays["coefficient"],
        )
        ranges = row_ranges(self.spec.out_channels, self.spec.depth)
        chunks = (
            QuantRows(codes, *(array[start:stop] for array in parameters))
            for codes, (start, stop) in zip(self._codes(arrays["codes"]), ranges, strict=True)
        )
        return QuantResource._from_rows(self.spec, self._grid(scale.dtype), chunks, arrays.get("bias"))
