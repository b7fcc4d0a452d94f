"""Reads a decoder from a folder: as Transformers saves it, or as `mnnjax compress` does."""

import dataclasses
import os
from collections.abc import Iterator

import numpy as np

from mnnjax._formats.native.save_load import load
from mnnjax._formats.safetensors.matrices import codes_name
from mnnjax.models._checkpoint import Checkpoint, Shapes
from mnnjax.models._llama import Params
from mnnjax.models._llama_config import describe
from mnnjax.models._pretrained import Pretrained
from mnnjax.models._tokenizer import Tokenizer

# Not "model.safetensors", in which Transformers would find no weight and so start from random ones.
COMPRESSED_WEIGHTS = "mnnjax.safetensors"

_TABLES = ("model.embed_tokens", "lm_head")


def _module(layer: int, name: str) -> str:
    part = "mlp." if name in ("gate_proj", "up_proj", "down_proj") else "self_attn."
    return f"model.layers.{layer}.{'' if name.endswith('layernorm') else part}{name}"


class FolderCheckpoint(Checkpoint):
    def __init__(self, source: Pretrained) -> None:
        super().__init__(source.op, source.name)
        self.folder, self._source = source.folder, source
        model = dataclasses.replace(describe(source), origin=os.path.abspath(source.folder))
        self.shapes = Shapes(
            model, source.config.size("hidden_size"), source.config.size("intermediate_size")
        )

    @property
    def is_compressed(self) -> bool:
        modules = {name.rpartition(".")[0] for name in self._source.tensors}
        return any(codes_name(self._source.tensors, module) for module in modules)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._source.tensors.values())

    def _bias(self, module: str, outputs: int) -> np.ndarray | None:
        source = self._source
        name, architecture = f"{module}.bias", source.config.text("model_type", "llama")
        if name not in source.tensors:
            return None
        switch, bias = "mlp_bias" if ".mlp." in module else "attention_bias", source.tensor(name, (outputs,))
        if architecture == "llama" or (architecture, switch) == ("qwen3", "attention_bias"):
            if source.config.flag(switch, bool(bias.any())):
                return bias
            if bias.any():
                raise source.config.refusal(switch, f"the checkpoint has {name!r}")
        elif architecture == "qwen2" and module.endswith(("q_proj", "k_proj", "v_proj")):
            return bias
        elif bias.any():
            raise source.refusal(f"has {name!r}, for which a {architecture} model has no place.")
        return None  # AutoGPTQ saves a bias of zeros for every projection

    def _layer(self, index: int) -> Params:
        layer: Params = {}
        for name, (inputs, outputs) in self.shapes.projections.items():
            module = _module(index, name)
            layer[name], layer[f"{name}_order"] = self._source.projection(module, (outputs, inputs))
            layer[f"{name}_bias"] = self._bias(module, outputs)
        for name, shape in self.shapes.norms(self._source.config.values.get("model_type") == "qwen3").items():
            layer[name] = self._source.tensor(f"{_module(index, name)}.weight", shape)
        return {name: value for name, value in layer.items() if value is not None}

    def _tables(self) -> Params:
        """As in Transformers, either of two tied tables may be left out, and two that differ are not tied."""
        is_tied = self._source.config.flag("tie_word_embeddings", False)
        modules = [module for module in _TABLES if is_tied and self._source.has_weight(module)] or _TABLES
        table, *head = (self._source.table(module, self.shapes.table) for module in modules)
        if not head or (is_tied and isinstance(table, np.ndarray) and np.array_equal(table, head[0])):
            return {"embed_tokens": table}
        return {"embed_tokens": table, "lm_head": head[0]}

    def read(self) -> tuple[Params, Iterator[Params]]:
        outer = self._tables() | {"norm": self._source.tensor("model.norm.weight", (self.shapes.width,))}
        return outer, map(self._layer, range(self.model.layers))

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_folder(f"{self.op}: {self.name}", self.folder)


class CompressedCheckpoint(FolderCheckpoint):
    """The same folder, but with unstacked parameters from `mnnjax.save`."""

    @property
    def is_compressed(self) -> bool:
        return True

    def read(self) -> tuple[Params, Iterator[Params]]:
        outer = load(self.folder / COMPRESSED_WEIGHTS)
        layers = outer.pop("layers", None) if isinstance(outer, dict) else None
        if not isinstance(layers, list) or not all(isinstance(layer, dict) for layer in layers):
            raise self.refusal(
                f"has a {COMPRESSED_WEIGHTS} without a list of layers. Compress the model again."
            )
        if fault := self.shapes.fault(outer, layers):
            raise self.refusal(f"has a {COMPRESSED_WEIGHTS} that does not fit its config.json: {fault}.")
        return outer, iter(layers)
