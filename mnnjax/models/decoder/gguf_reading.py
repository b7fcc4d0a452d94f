"""Reads a decoder from a GGUF file, with the meaning that llama.cpp gives it."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from gguf import Keys

from mnnjax._formats.checked_file import Source
from mnnjax._formats.contents import UnsupportedLayer
from mnnjax._formats.gguf.header import PLAIN_TYPES, Entry, read_header
from mnnjax._formats.gguf.reader import matrices, read_parameter
from mnnjax._formats.json_settings import Settings
from mnnjax._formats.safetensors.matrices import stack_layers
from mnnjax.models.decoder import gguf_tokenizer
from mnnjax.models.decoder.architectures import ARCHITECTURES, OUTER, ROPE_DIVISORS, Parameter, Table
from mnnjax.models.decoder.checkpoint import Checkpoint
from mnnjax.models.decoder.model import Llama, Params
from mnnjax.models.decoder.shapes import Shapes
from mnnjax.models.decoder.tokenizer import Tokenizer

SAMPLING_KEYS = {  # by their names in generation_config.json
    "temperature": Keys.General.SAMPLING_TEMP,
    "top_p": Keys.General.SAMPLING_TOP_P,
    "top_k": Keys.General.SAMPLING_TOP_K,
    "min_p": Keys.General.SAMPLING_MIN_P,
    "repetition_penalty": Keys.General.SAMPLING_PENALTY_REPEAT,
}


def interleaving(outputs: int, head_size: int) -> np.ndarray:
    """Returns the output that each row of an interleaved parameter holds: 0, 2, 1, 3 for a head of four."""
    return np.arange(outputs).reshape(-1, 2, head_size // 2).swapaxes(1, 2).ravel()


def _linear_rope_factor(settings: Settings) -> float:
    """Returns what all rotary frequencies are divided by, from either of the keys that llama.cpp reads."""
    scaling = settings.text("rope.scaling.type", "linear")
    if scaling == "none":
        return 1
    factor = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 1))
    if factor != 1 and scaling != "linear":
        raise settings.refusal("rope.scaling.type", "only 'linear' is supported")
    return factor


class GgufCheckpoint(Checkpoint):
    """A GGUF file, or the parts of a split one."""

    def __init__(self, label: str, source: Source) -> None:
        self.label, self.origin = label, source.path
        values, self._entries = read_header(source)
        self.is_compressed = any(entry.type not in PLAIN_TYPES for entry in self._entries.values())
        self.nbytes = sum(part.size for part in {entry.source for entry in self._entries.values()})
        self._metadata = Settings(source.path, values)
        stated = self._metadata.text("general.architecture")
        families = [family for family, record in ARCHITECTURES.items() if record.gguf_name == stated]
        if not families:
            known = ", ".join(dict.fromkeys(record.gguf_name for record in ARCHITECTURES.values()))
            raise self.refusal(f"has the architecture {stated!r}, but only {known} are supported.")
        self._architecture, prefix = ARCHITECTURES[families[0]], f"{stated}."
        own = {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
        self.shapes = self._describe(families[0], Settings(source.path, own, prefix))
        if self._architecture.gguf_scales_rotation and ROPE_DIVISORS.gguf_name() in self._entries:
            divisors = self._read(ROPE_DIVISORS) * np.array(self.model.rope_divisors or 1)
            self.shapes = self.shapes.with_model(rope_divisors=tuple(divisors.tolist()))
        if unknown := sorted(self._entries.keys() - self._known_tensors()):
            raise self.refusal(f"has {unknown[0]!r}, for which a {stated} model has no place.")

    def _known_tensors(self) -> set[str | None]:
        names = {parameter.gguf_name() for parameter in OUTER.values()}
        for index in range(self.model.layers):
            names.update(parameter.gguf_name(index) for parameter in self._architecture.layer.values())
        if self._architecture.gguf_scales_rotation:
            names.add(ROPE_DIVISORS.gguf_name())
        return names

    def _describe(self, family: str, settings: Settings) -> Shapes:
        vocabulary, *_ = self._entry(OUTER["embed_tokens"]).shape or (0,)
        shapes = Shapes.read(
            settings, self._architecture.gguf_keys, architecture=family, vocabulary=vocabulary
        )
        if shapes.model.layers > len(self._entries):
            raise settings.refusal("block_count", f"the file has {len(self._entries)} tensors")
        plain = dict.fromkeys(("attention.value_length", "rope.dimension_count"), shapes.model.head_size)
        plain |= {"attention.causal": True, "attention.scale": 0, "rope.scaling.attn_factor": 1}
        own = self._architecture.from_gguf(settings, shapes.sizes)
        settings.require(expert_count=own.get("experts", 0), **plain)
        factor = _linear_rope_factor(settings)
        return shapes.with_model(
            stop_tokens=gguf_tokenizer.stop_tokens(self._metadata),
            norm_epsilon=settings.number("attention.layer_norm_rms_epsilon"),
            rope_theta=settings.number("rope.freq_base", Llama.rope_theta),
            rope_divisors=() if factor == 1 else (factor,) * shapes.sizes["pairs"],
            origin=os.path.abspath(settings.path),
            **own,
        )

    def _entry(self, parameter: Parameter, layer: int | None = None) -> Entry:
        if (name := parameter.gguf_name(layer)) not in self._entries:
            raise self.refusal(f"has no tensor {name!r}, which its metadata calls for.")
        return self._entries[name]

    def _read(self, parameter: Parameter, layer: int | None = None) -> Any:
        entry, shape = self._entry(parameter, layer), self.shapes.in_file(parameter)
        if entry.shape != shape:
            raise self.refusal(f"has {entry.name!r} of shape {entry.shape}, but its sizes call for {shape}.")

        def in_order(rows: np.ndarray) -> np.ndarray:
            if parameter.is_interleaved:
                return rows[np.argsort(interleaving(len(rows), self.model.head_size))]
            return rows

        try:
            if parameter.is_experts:
                return stack_layers(
                    [read_parameter(expert, parameter.layout, in_order) for expert in matrices(entry)]
                )
            return read_parameter(entry, parameter.layout, in_order)
        except UnsupportedLayer as reason:
            raise self.refusal(f"has {entry.name!r}, which cannot be read: {reason}.") from None

    def _part(self, table: Table, layer: int | None) -> Params:
        return {
            name: self._read(parameter, layer)
            for name, parameter in table.items()
            if parameter.gguf_name(layer) in self._entries or not parameter.is_optional
        }

    def read(self) -> tuple[Params, Iterator[Params]]:
        layers = (self._part(self._architecture.layer, index) for index in range(self.model.layers))
        return self._part(OUTER, None), layers

    def generation_config(self) -> Settings:
        values = {
            name: self._metadata.values[key] for name, key in SAMPLING_KEYS.items() if key in self._metadata
        }
        # GGUF has no key for "do_sample", so any setting that needs sampling turns it on. A top_k of 0 keeps
        # Transformers' default from applying.
        samples = bool(values.keys() - {"repetition_penalty"})
        return Settings(self.origin, {"do_sample": samples, "top_k": 0} | values)

    def tokenizer(self) -> Tokenizer:
        return gguf_tokenizer.from_metadata(self.label, self._metadata)
