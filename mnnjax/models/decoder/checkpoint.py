"""What a decoder's files give, whatever their format, and the parameters that it has."""

import abc
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from mnnjax._formats.json_settings import Settings
from mnnjax._formats.safetensors.matrices import stack_layers
from mnnjax._ops.rearrange import pin, unstack
from mnnjax._ops.resource import is_resource
from mnnjax.models.decoder.architectures import ARCHITECTURES, OUTER, Parameter
from mnnjax.models.decoder.model import Llama, Params
from mnnjax.models.decoder.tokenizer import Tokenizer

Shape = tuple[int, ...]

_LARGEST = 1 << 16  # of the sizes that take memory before any tensor bears them out


def full_shape(value: Any) -> Shape:
    """Returns the shape of an array, or of the weights that a resource or a stack of them stands for."""
    return (*value.stack_shape, *value.shape) if is_resource(value) else np.shape(value)


@dataclasses.dataclass(frozen=True)
class Shapes:
    """A model, with the two sizes that only its parameters show."""

    model: Llama
    width: int
    inner: int

    @classmethod
    def read(cls, settings: Settings, keys: Mapping[str, str], **fields: Any) -> Self:
        """Reads and checks the sizes that all families state. `fields` are the others of the `Llama`."""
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
        model, head = self.model, self.model.head_size
        sizes = {"queries": model.heads * head, "keys": model.kv_heads * head, "pairs": head // 2}
        return vars(model) | sizes | {"width": self.width, "inner": self.inner}

    def of(self, parameter: Parameter) -> Shape:
        return tuple(self.sizes[axis] for axis in parameter.axes)

    def in_file(self, parameter: Parameter) -> Shape:
        shape = self.of(parameter)
        return (*shape[:-2], shape[-1], shape[-2]) if parameter.layout == "IO" else shape

    def fault(self, outer: Params, layers: Sequence[Params]) -> str | None:
        """Says how some parameters differ from the model's, if they do."""
        if len(layers) != self.model.layers:
            return f"there are {len(layers)} layers, not {self.model.layers}"
        in_layers = {f"layers/{index}/": layer for index, layer in enumerate(layers)}
        for prefix, part in {"": outer, **in_layers}.items():
            table = ARCHITECTURES[self.model.architecture].layer if prefix else OUTER
            shapes = {name: self.of(parameter) for name, parameter in table.items()}
            shapes |= {f"{name}_order": shapes[name][:1] for name in table if table[name].layout == "IO"}
            for name in table:
                if name not in part and name != "lm_head" and not table[name].is_bias:
                    return f"'{prefix}{name}' is missing"
            for name, value in part.items():
                if name not in shapes:
                    return f"'{prefix}{name}' is unknown"
                if (found := full_shape(value)) != shapes[name]:
                    return f"'{prefix}{name}' has shape {found}, not {shapes[name]}"
        return None


class Checkpoint(abc.ABC):
    """An opened model. Its weights are read only when they are asked for.

    Attributes:
        label: The call and the model's name, with which errors begin.
        origin: The folder, or the GGUF file.
        is_compressed: Whether any weight arrives as a resource.
        nbytes: The size of the weights' files.
    """

    label: str
    origin: Path
    shapes: Shapes
    is_compressed: bool
    nbytes: int

    @property
    def model(self) -> Llama:
        return self.shapes.model

    def refusal(self, problem: str) -> ValueError:
        return ValueError(f"{self.label} {problem}")

    @abc.abstractmethod
    def read(self) -> tuple[Params, Iterator[Params]]:
        """Returns the parameters outside the layers, and those of one layer after another."""

    @abc.abstractmethod
    def tokenizer(self) -> Tokenizer:
        """Reads the tokenizer and the chat template."""

    @abc.abstractmethod
    def generation_config(self) -> Settings:
        """Reads how the model's makers would have it sample, under the keys of generation_config.json."""

    def check_ids(self, largest: int) -> None:
        if largest >= self.model.vocabulary:
            raise ValueError(
                f"the tokenizer gave id {largest}, but the model has {self.model.vocabulary} tokens. Use the "
                "tokenizer.json that came with the model."
            )


def _on_device(params: Params) -> Params:
    """Moves the NumPy arrays. Anything else is there already, in memory that a copy would not keep."""
    return {
        name: jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf for name, leaf in params.items()
    }


def _stack(values: list[Any]) -> Any:
    """Stacks one parameter of all layers. Experts whose types differ by layer are put on one grid."""
    shape = full_shape(values[0])
    forms = {
        (jax.tree.structure(value), *(leaf.dtype for leaf in jax.tree.leaves(value))) for value in values
    }
    if len(shape) < 3 or len(forms) == 1:
        return stack_layers(values)
    experts = stack_layers(
        [one for value in values for one in (unstack(value) if is_resource(value) else value)]
    )
    return pin(jax.tree.map(lambda leaf: leaf.reshape(len(values), shape[0], *leaf.shape[1:]), experts))


def _stacked(layers: list[Params]) -> Params:
    """Empties the layers as it goes, so that only one of their parameters is held twice."""
    names = dict.fromkeys(name for layer in layers for name in layer)
    for layer in layers:
        for name in names.keys() - layer:  # It lacks an order or a bias, and gets one that changes nothing.
            inputs, outputs = layer[name.rpartition("_")[0]].shape
            is_order = name.endswith("_order")
            layer[name] = np.arange(inputs, dtype=np.int32) if is_order else np.zeros(outputs, np.float32)
    return {name: _stack([layer.pop(name) for layer in layers]) for name in names}


def assemble(outer: Params, layers: Iterable[Params], scan: bool) -> Params:
    """Returns the parameters as `Llama` takes them."""
    joined: Any = _stacked(list(layers)) if scan else [_on_device(layer) for layer in layers]
    return _on_device(outer) | {"layers": joined}
