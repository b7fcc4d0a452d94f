"""Reads a decoder from a folder: as Transformers saves it, or as `mnnjax compress` does."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mnnjax._formats.json_settings import Settings
from mnnjax._formats.native.save_load import load
from mnnjax._formats.safetensors.matrices import codes_name, stack_layers
from mnnjax.models._pretrained import Pretrained
from mnnjax.models.decoder.architectures import ARCHITECTURES, OUTER, Parameter
from mnnjax.models.decoder.checkpoint import Checkpoint
from mnnjax.models.decoder.config import decoder_config, describe
from mnnjax.models.decoder.model import Params
from mnnjax.models.decoder.shapes import Shape
from mnnjax.models.decoder.tokenizer import Tokenizer

# Under the name "model.safetensors", Transformers would open the file, find none of its weights there, and
# silently start from random ones.
COMPRESSED_WEIGHTS = "mnnjax.safetensors"


class FolderCheckpoint(Checkpoint):
    """A folder as Transformers saves it, with float or quantized weights."""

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
        """Reads a projection's bias, if the model uses one. `parameter` is None if its family never does.

        AutoGPTQ saves a bias of zeros even where the model has none, so such a one is dropped. Any other
        bias that the model would not use is refused.
        """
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
        self._bias(module, None)  # An expert has no bias, so this only checks that none is lost.
        return weight

    def _layer(self, index: int) -> Params:
        table, layer = self._architecture.layer, dict[str, Any]()
        for name, parameter in table.items():
            module, shape = self._module(parameter, index), self.shapes.in_file(parameter)
            if parameter.is_experts:
                layer[name] = stack_layers(
                    [self._expert(module.format(expert), shape[1:]) for expert in range(shape[0])]
                )
            elif parameter.layout == "IO":
                layer[name], layer[f"{name}_order"] = self._source.matrix(module, shape, "IO")
                layer[f"{name}_bias"] = self._bias(module, table.get(f"{name}_bias"))
            elif not parameter.is_bias:
                layer[name] = self._gain(parameter, index)
        return {name: value for name, value in layer.items() if value is not None}

    def _tables(self) -> Params:
        """Reads the embedding table, and the output head unless it is tied to that.

        As in Transformers, a file may leave out either of two tied tables, and two that differ are not tied.
        """
        is_tied = self._config.flag("tie_word_embeddings", False)
        wanted = [OUTER["embed_tokens"], OUTER["lm_head"]]
        if is_tied:  # With neither, reading the first reports it as missing.
            wanted = [table for table in wanted if self._source.has_weight(self._module(table))] or wanted
        tables = [
            self._source.matrix(self._module(table), self.shapes.of(table), "OI")[0] for table in wanted
        ]
        if len(tables) == 1:
            return {"embed_tokens": tables[0]}
        embedding, head = tables
        if is_tied and isinstance(embedding, np.ndarray) and np.array_equal(embedding, head):
            return {"embed_tokens": embedding}
        return {"embed_tokens": embedding, "lm_head": head}

    def read(self) -> tuple[Params, Iterator[Params]]:
        outer = self._tables() | {"norm": self._gain(OUTER["norm"])}
        return outer, map(self._layer, range(self.model.layers))

    def generation_config(self) -> Settings:
        return self._source.settings("generation_config.json")

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_folder(self.label, self.origin)


class CompressedCheckpoint(FolderCheckpoint):
    """A folder from `mnnjax compress`, whose weights are unstacked parameters that `mnnjax.save` wrote."""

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
