"""What a decoder's files give, whatever their format, and the parameters that it has."""

import abc
import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from mnnjax._formats.safetensors.matrices import stack_layers
from mnnjax.models._llama import Llama, Params
from mnnjax.models._tokenizer import Tokenizer

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Shapes:
    """The shapes of a model's parameters, by name."""

    model: Llama
    width: int
    inner: int

    @property
    def table(self) -> tuple[int, int]:
        return self.model.vocabulary, self.width

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        """As `[inputs, outputs]`."""
        width, inner, head = self.width, self.inner, self.model.head_size
        queries, keys = self.model.heads * head, self.model.kv_heads * head
        return {
            "q_proj": (width, queries),
            "k_proj": (width, keys),
            "v_proj": (width, keys),
            "o_proj": (queries, width),
            "gate_proj": (width, inner),
            "up_proj": (width, inner),
            "down_proj": (inner, width),
        }

    def norms(self, of_heads: bool) -> dict[str, Shape]:
        heads = dict.fromkeys(("q_norm", "k_norm") if of_heads else (), (self.model.head_size,))
        return {"input_layernorm": (self.width,), "post_attention_layernorm": (self.width,), **heads}

    def fault(self, outer: Params, layers: Sequence[Params]) -> str | None:
        """How some parameters differ from the model's, if they do."""
        if len(layers) != self.model.layers:
            return f"there are {len(layers)} layers, not {self.model.layers}"
        extras = {f"{name}_bias": shape[1:] for name, shape in self.projections.items()}
        extras |= {f"{name}_order": shape[:1] for name, shape in self.projections.items()}
        parts: list[tuple[str, Params, Params, Params]] = [
            ("", outer, {"embed_tokens": self.table, "norm": (self.width,)}, {"lm_head": self.table}),
            *(
                (f"layers/{index}/", layer, self.projections | self.norms("q_norm" in layers[0]), extras)
                for index, layer in enumerate(layers)
            ),
        ]
        for prefix, part, needed, allowed in parts:
            for name in needed | part:
                shape = (needed | allowed).get(name)
                if name not in part or shape is None:
                    return f"'{prefix}{name}' is {'unknown' if name in part else 'missing'}"
                if (found := getattr(part[name], "shape", None)) != shape:
                    return f"'{prefix}{name}' has shape {found}, not {shape}"
        return None


class Checkpoint(abc.ABC):
    """An opened model. Its weights are read only when they are asked for."""

    shapes: Shapes

    def __init__(self, op: str, name: str | os.PathLike[str]) -> None:
        self.op, self.name = op, os.fspath(name)

    @property
    def model(self) -> Llama:
        return self.shapes.model

    def refusal(self, problem: str) -> ValueError:
        return ValueError(f"{self.op}: {self.name} {problem}")

    @property
    @abc.abstractmethod
    def is_compressed(self) -> bool:
        """Whether any weight arrives as a resource."""

    @property
    @abc.abstractmethod
    def nbytes(self) -> int:
        """The size of the weights' files."""

    @abc.abstractmethod
    def read(self) -> tuple[Params, Iterator[Params]]:
        """The parameters outside the layers, and those of one layer after another."""

    @abc.abstractmethod
    def tokenizer(self) -> Tokenizer:
        """Reads the tokenizer and the chat template."""

    def check_ids(self, largest: int) -> None:
        if largest >= self.model.vocabulary:
            raise ValueError(
                f"the tokenizer gave id {largest}, but the model has {self.model.vocabulary} tokens. Use the "
                "tokenizer.json that came with the model."
            )


def _on_device(params: Params) -> Params:
    """Moves the NumPy arrays. Anything else is there already, in memory that a copy would not keep."""
    return {
        name: jax.device_put(each) if isinstance(each, np.ndarray) else each for name, each in params.items()
    }


def _stacked(layers: list[Params]) -> Params:
    """Empties the layers as it goes, so that only one of their parameters is held twice."""
    names = dict.fromkeys(name for layer in layers for name in layer)
    for layer in layers:
        for name in names.keys() - layer:  # an order or a bias: it gets one that changes nothing
            inputs, outputs = layer[name.rpartition("_")[0]].shape
            is_order = name.endswith("_order")
            layer[name] = np.arange(inputs, dtype=np.int32) if is_order else np.zeros(outputs, np.float32)
    return {name: stack_layers([layer.pop(name) for layer in layers]) for name in names}


def assemble(outer: Params, layers: Iterable[Params], scan: bool) -> Params:
    """The parameters as `Llama` takes them."""
    joined: Any = _stacked(list(layers)) if scan else [_on_device(layer) for layer in layers]
    return _on_device(outer) | {"layers": joined}
