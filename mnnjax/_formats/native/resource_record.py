"""A resource as a JSON record and arrays in the canonical order, and the checks on the way back."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._ops.byte_grid import are_grids
from mnnjax._ops.rearrange import stack
from mnnjax._ops.resource import GRID_ROUNDINGS, INPUT_ROUNDINGS, Resource, as_kernels_read
from mnnjax._ops.weight_format import FORMATS, NOT_A_WEIGHT, SavedForm, format_of
from mnnjax._weight_spec import check_finite, make_spec, whole_number


@dataclasses.dataclass(frozen=True)
class ResourceRecord:
    """The checked description of a saved resource, or of a stack of them."""

    type: str
    form: SavedForm[Any]
    stack_shape: tuple[int, ...]
    input_rounding: str | None

    @classmethod
    def of(cls, where: str, resource: Resource) -> "ResourceRecord":
        for name in resource._leaves:
            leaf = getattr(resource, name)
            if leaf is None and name == "bias":
                continue
            if isinstance(leaf, jax.core.Tracer) or not isinstance(leaf, jax.Array | np.ndarray):
                raise ValueError(f"{where}: its {name} has no values. Save a real resource, outside jit.")
        try:
            resource._check_leaves(where)
        except ValueError as error:
            raise ValueError(f"{error} {NOT_A_WEIGHT}") from None
        kind = format_of(resource)
        form = kind.saved_form(where, resource.spec, kind.options(resource))
        unchecked = cls(kind.name, form, resource.stack_shape, resource.input_rounding)
        return cls.from_json(where, unchecked.to_json())

    def to_json(self) -> dict[str, Any]:
        weight = {name: getattr(self.form.spec, name) for name in ("shape", "layout", "dtype", "groups")}
        fields = {"type": self.type, **weight, "stack": self.stack_shape, "options": self.form.options}
        return fields | ({"input_rounding": self.input_rounding} if self.input_rounding else {})

    def version(self, arrays: Mapping[str, Any]) -> int:
        """Gives the first version of the file format that holds the resource."""
        return max(self.form.version(arrays), 5 if self.input_rounding else 1)

    @classmethod
    def from_json(cls, where: str, fields: Mapping[str, Any]) -> "ResourceRecord":
        shape, stack_shape = (
            tuple(whole_number(where, name, size) for size in fields[name]) for name in ("shape", "stack")
        )
        spec = make_spec(where, shape, jnp.dtype(fields["dtype"]), fields["layout"], fields["groups"])
        kind, options = fields["type"], fields["options"]
        form = FORMATS[kind].saved_form(where, spec, options)
        later = {name: form.LATER_OPTIONS[name] for name in form.LATER_OPTIONS.keys() & options.keys()}
        if {name: type(value) for name, value in options.items()} != form.OPTIONS | later:
            raise ValueError(f"{where}: {options} are not the options of a {kind} resource.")
        form.check_options()
        rounding = fields.get("input_rounding")
        if rounding is not None and not (rounding in tuple(INPUT_ROUNDINGS) and form.has_codes):
            raise ValueError(f"{where}: input_rounding={rounding!r} does not suit this {kind} resource.")
        return cls(kind, form, stack_shape, rounding)

    def check_shapes(self, arrays: Mapping[str, Any]) -> None:
        """Checks the shapes and dtypes of arrays, which need not have been read."""
        wanted = self.form.shapes(arrays)
        if "bias" in arrays:
            wanted["bias"] = ((self.form.spec.out_channels,), "float32")
        if self.input_rounding in GRID_ROUNDINGS:
            wanted["byte_grids"] = ((4,), "float32")
        wanted = {name: (self.stack_shape + shape, dtype) for name, (shape, dtype) in wanted.items()}
        found = {name: (array.shape, array.dtype.name) for name, array in arrays.items()}
        if found != wanted:
            raise ValueError(f"{self.form.where}: its arrays are {found}, but must be {wanted}.")

    def check_values(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            if jnp.issubdtype(array.dtype, jnp.floating):
                check_finite(self.form.where, name, array)
        if "byte_grids" in arrays and not are_grids(arrays["byte_grids"]):
            raise ValueError(
                f"{self.form.where}: its byte_grids need steps above 0, and whole zero points from 0 to 255. "
                f"{NOT_A_WEIGHT}"
            )
        for index in np.ndindex(self.stack_shape):
            self.form.check_values({name: array[index] for name, array in arrays.items()})

    def _single_arrays(self, resource: Resource) -> dict[str, np.ndarray]:
        grids = {"byte_grids": resource.byte_grids} if resource._has_grid else {}
        return self.form.to_arrays(resource) | resource._canonical_bias() | grids

    def to_arrays(self, resource: Resource) -> dict[str, np.ndarray]:
        """The arrays to save, checked as `load` will check them."""
        host = as_kernels_read(jax.tree.map(np.asarray, resource))
        members = [
            self._single_arrays(jax.tree.map(lambda leaf, i=index: leaf[i], host))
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
        return self.form.to_resource(arrays)._with_rounding(self.input_rounding, arrays.get("byte_grids"))
