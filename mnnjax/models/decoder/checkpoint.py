"""What a decoder's files give, whatever their format, and how that becomes a `Llama`'s parameters."""

import abc
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mnnjax._formats.json_settings import Settings
from mnnjax._formats.safetensors.matrices import stack_layers
from mnnjax._ops.rearrange import pin, unstack
from mnnjax._ops.resource import is_resource
from mnnjax.models.decoder.model import Llama, Params
from mnnjax.models.decoder.shapes import Shapes, full_shape
from mnnjax.models.decoder.tokenizer import Tokenizer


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
        """Refuses a text whose largest token id the model has no embedding for."""
        if largest >= self.model.vocabulary:
            raise ValueError(
                f"the tokenizer gave id {largest}, but the model has {self.model.vocabulary} tokens. Use the "
                "tokenizer.json that came with the model."
            )


def _on_device(params: Params) -> Params:
    """Moves the NumPy arrays to JAX. Resources stay as they are, since a copy of one would not be pinned."""
    return {
        name: jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf for name, leaf in params.items()
    }


def _stack_parameter(values: list[Any]) -> Any:
    """Stacks one parameter of all layers. Experts whose types differ by layer are put on one grid."""
    shape = full_shape(values[0])
    forms = {
        (jax.tree.structure(value), *(leaf.dtype for leaf in jax.tree.leaves(value))) for value in values
    }
    if len(shape) < 3 or len(forms) == 1:
        return stack_layers(values)
    # `stack_layers` finds a common grid only for single matrices, so all the experts go in one row first.
    experts = stack_layers(
        [expert for value in values for expert in (unstack(value) if is_resource(value) else value)]
    )
    return pin(jax.tree.map(lambda leaf: leaf.reshape(len(values), shape[0], *leaf.shape[1:]), experts))


def _neutral(layer: Params, name: str) -> np.ndarray:
    """Returns a value that changes nothing, for a projection's "NAME_order" or "NAME_bias"."""
    projection, _, kind = name.rpartition("_")
    inputs, outputs = layer[projection].shape
    return np.arange(inputs, dtype=np.int32) if kind == "order" else np.zeros(outputs, np.float32)


def _stack_for_scan(layers: list[Params]) -> Params:
    """Stacks each parameter. The layers are emptied meanwhile, so that only one parameter is held twice."""
    names = dict.fromkeys(name for layer in layers for name in layer)
    for layer in layers:
        for name in names.keys() - layer:
            layer[name] = _neutral(layer, name)
    return {name: _stack_parameter([layer.pop(name) for layer in layers]) for name in names}


def assemble(outer: Params, layers: Iterable[Params], scan: bool) -> Params:
    """Returns the parameters as `Llama` takes them, given those outside the layers and those of each."""
    joined: Any = _stack_for_scan(list(layers)) if scan else [_on_device(layer) for layer in layers]
    return _on_device(outer) | {"layers": joined}
