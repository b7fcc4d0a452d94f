"""Reads a decoder from a folder: as Transformers saves it, or as `mnnjax compress` does."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mnnjax._formats.json_settings import Settings
from mnnjax._formats.native.save_load import load
from mnnjax._formats.safetensors.matrices import codes_name, stack_layers
from mnnjax.models._pretrained import Pretrained
from mnnjax.models.decoder.architectures import ARCHITECTURES, OUTER, Parameter
from mnnjax.models.decoder.checkpoint import Checkpoint, Shape
from mnnjax.models.decoder.config import decoder_config, describe
from mnnjax.models.decoder.model import Params
from mnnjax.models.decoder.tokenizer import Tokenizer

# Not "model.safetensors", in which Transformers would find no weight and so start from random ones.
COMPRESSED_WEIGHTS = "mnnjax.safetensors"


class FolderCheckpoint(Checkpoint):
    def __init__(self, source: Pretrained) -> None:
        self.label, self.origin = source.label, source.folder
        self._source, self.shapes = source, describe(source)
        family, self._config = decoder_config(source)
        self._architecture = ARCHITECTURES[family]

    # Exporting opens a folder only for its tokenizer, so these two look for weights only when asked.
    @property
    def is_compressed(self) -> bool:  # type: ignore[override]
        modules = {name.rpartition(".")[0] for name in self._source.tensors}
        return any(codes_name(self._source.tensors, module) for module in modules)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return sum(tensor.nbytes for tensor in self._source.tensors.values())

    def _module(self, parameter: Parameter, layer: int | None = None) -> str:
        in_layer = "" if layer is None else f"model.layers.{layer}."
        return f"{self._architecture.module_prefix}{in_layer}{parameter.module}"

    def _gain(self, norm: Parameter, layer: int | None = None) -> np.ndarray:
        weight = self._source.tensor(f"{self._module(norm, layer)}.weight", self.shapes.of(norm))
        return weight + self._architecture.norm_offset if self._architecture.norm_offset else weight

    def _bias(self, module: str, parameter: Parameter | None) -> np.ndarray | None:
        """Reads a projection's bias. AutoGPTQ saves one of zeros even where the model has none."""
        source, name = self._source, f"{module}.bias"
        if name not in source.tensors:
            return None
        bias = source.tensor(name, self.shapes.of(parameter) if parameter else None)
        if parameter and (not parameter.switch or self._config.flag(parameter.switch, bool(bias.any()))):
            return bias
        if not bias.any():
            return None
        if parameter and parameter.switch:
            raise self._config.refusal(parameter.switch, f"the checkpoint has {name!r}")
        raise self.refusal(f"has {name!r}, for which a {self.model.architecture} model has no place.")

    def _expert(self, module: str, shape: Shape) -> Any:
        weight, order = self._source.matrix(module, shape, "IO")
        if order is not None:
            raise self.refusal(
                f"has {module!r} with groups in activation order, which an expert cannot have."
            )
        self._bias(module, None)  # It refuses any but zeros.
        return weight

    def _layer(self, index: int) -> Params:
        table, layer = self._architecture.layer, dict[str, Any]()
        for name, parameter in table.items():
            module, shape = self._module(parameter, index), self.shapes.in_file(parameter)
            if parameter.is_experts:
                layer[name] = stack_layers(
                    [self._expert(module.format(at), shape[1:]) for at in range(shape[0])]
                )
            elif parameter.layout == "IO":
                layer[name], layer[f"{name}_order"] = self._source.matrix(module, shape, "IO")
                layer[f"{name}_bias"] = self._bias(module, table.get(f"{name}_bias"))
            elif not parameter.is_bias:
                layer[name] = self._gain(parameter, index)
        return {name: value for name, value in layer.items() if value is not None}

    def _tables(self) -> Params:
        """As in Transformers, either of two tied tables may be left out, and two that differ are not tied."""
        source, both = self._source, [OUTER["embed_tokens"], OUTER["lm_head"]]
        is_tied = self._config.flag("tie_word_embeddings", False)
        present = [table for table in both if is_tied and source.has_weight(self._module(table))] or both
        first, *head = (
            source.matrix(self._module(table), self.shapes.of(table), "OI")[0] for table in present
        )
        if not head or (is_tied and isinstance(first, np.ndarray) and np.array_equal(first, head[0])):
            return {"embed_tokens": first}
        return {"embed_tokens": first, "lm_head": head[0]}

    def read(self) -> tuple[Params, Iterator[Params]]:
        return self._tables() | {"norm": self._gain(OUTER["norm"])}, map(
            self._layer, range(self.model.layers)
        )

    def generation_config(self) -> Settings:
        return self._source.settings("generation_config.json")

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_folder(self.label, self.origin)


class CompressedCheckpoint(FolderCheckpoint):
    """The same folder, but with unstacked parameters from `mnnjax.save`."""

    is_compressed = True

    def read(self) -> tuple[Params, Iterator[Params]]:
        outer = load(self.origin / COMPRESSED_WEIGHTS)
        layers = outer.pop("layers", None) if isinstance(outer, dict) else None
        if not isinstance(layers, list) or not all(isinstance(layer, dict) for layer in layers):
            raise self.refusal(
                f"has a {COMPRESSED_WEIGHTS} without a list of layers. Compress the model again."
            )
        if fault := self.shapes.fault(outer, layers):
            raise self.refusal(f"has a {COMPRESSED_WEIGHTS} that does not fit its config.json: {fault}.")
        return outer, iter(layers)
