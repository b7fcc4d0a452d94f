"""The shapes that a decoder's parameters must have, as its settings give them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from mnnjax._formats.json_settings import Settings
from mnnjax._ops.resource import is_resource
from mnnjax.models.decoder.architectures import ARCHITECTURES, OUTER, Parameter, Table
from mnnjax.models.decoder.model import Llama, Params

Shape = tuple[int, ...]

# The number of layers and the size of a head take memory before any tensor can confirm them, so a damaged
# file could otherwise ask for any amount.
_LARGEST = 1 << 16


def full_shape(value: Any) -> Shape:
    """Returns the shape of an array, or of the weights that a resource or a stack of them stands for."""
    return (*value.stack_shape, *value.shape) if is_resource(value) else np.shape(value)


@dataclasses.dataclass(frozen=True)
class Shapes:
    """A model, with the two sizes that a `Llama` does not record because its parameters show them.

    Attributes:
        width: The features of a token between layers.
        inner: The hidden features of an MLP.
    """

    model: Llama
    width: int
    inner: int

    @classmethod
    def read(cls, settings: Settings, keys: Mapping[str, str], **fields: Any) -> Self:
        """Reads and checks the sizes that all families state.

        Args:
            settings: A config.json, or the keys of a GGUF file.
            keys: The key in `settings` for each size.
            fields: The other fields of the `Llama`.
        """
        fields |= {name: settings.size(keys[name]) for name in ("heads", "layers", "context")}
        width, heads = settings.size(keys["width"]), fields["heads"]
        kv_heads = settings.size(keys["kv_heads"], heads)
        if heads % kv_heads:
            raise settings.refusal(keys["kv_heads"], f"it must divide the {heads} attention heads")
        head_size = settings.size(keys["head_size"], width // heads)
        if head_size % 2 or not 0 < head_size <= _LARGEST:
            key = keys["head_size" if keys["head_size"] in settings else "width"]
            raise settings.refusal(key, f"heads must have an even size of up to {_LARGEST}, not {head_size}")
        if fields["layers"] > _LARGEST:
            raise settings.refusal(keys["layers"], f"the limit is {_LARGEST}")
        model = Llama(kv_heads=kv_heads, head_size=head_size, **fields)
        return cls(model, width, settings.size(keys["inner"]))

    def with_model(self, **changes: Any) -> Self:
        return dataclasses.replace(self, model=dataclasses.replace(self.model, **changes))

    @property
    def sizes(self) -> dict[str, Any]:
        """The model's fields by name, with every size that the `axes` of a `Parameter` may name."""
        model, head = self.model, self.model.head_size
        sizes = {"queries": model.heads * head, "keys": model.kv_heads * head, "pairs": head // 2}
        return vars(model) | sizes | {"width": self.width, "inner": self.inner}

    def of(self, parameter: Parameter) -> Shape:
        """Returns a parameter's shape as `Llama` holds it."""
        return tuple(self.sizes[axis] for axis in parameter.axes)

    def in_file(self, parameter: Parameter) -> Shape:
        """Returns its shape in Transformers' files and in GGUF, where a matrix has its outputs first."""
        shape = self.of(parameter)
        return (*shape[:-2], shape[-1], shape[-2]) if parameter.layout == "IO" else shape

    def _fault_in(self, params: Params, table: Table, prefix: str) -> str | None:
        shapes = {name: self.of(parameter) for name, parameter in table.items()}
        shapes |= {f"{name}_order": shapes[name][:1] for name in table if table[name].layout == "IO"}
        for name, parameter in table.items():
            if name not in params and not parameter.is_optional:
                return f"'{prefix}{name}' is missing"
        for name, value in params.items():
            if name not in shapes:
                return f"'{prefix}{name}' is unknown"
            if (found := full_shape(value)) != shapes[name]:
                return f"'{prefix}{name}' has shape {found}, not {shapes[name]}"
        return None

    def fault(self, outer: Params, layers: Sequence[Params]) -> str | None:
        """Describes the first way in which these parameters do not fit the model, if there is one."""
        if len(layers) != self.model.layers:
            return f"there are {len(layers)} layers, not {self.model.layers}"
        table = ARCHITECTURES[self.model.architecture].layer
        faults = [self._fault_in(outer, OUTER, "")]
        faults += [self._fault_in(layer, table, f"layers/{index}/") for index, layer in enumerate(layers)]
        return next(filter(None, faults), None)
