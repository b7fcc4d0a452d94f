"""Reads a decoder from a GGUF file, with the meaning that llama.cpp gives it."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mnnjax._formats.checked_file import Source
from mnnjax._formats.contents import UnsupportedLayer
from mnnjax._formats.gguf import tokenizer
from mnnjax._formats.gguf.header import PLAIN_TYPES, read_header
from mnnjax._formats.gguf.llama_names import OUTER_NAMES, ROPE_DIVISORS, file_order, layout_of, tensor_name
from mnnjax._formats.gguf.reader import read_parameter
from mnnjax._formats.json_settings import Settings
from mnnjax.models._checkpoint import Checkpoint, Shape, Shapes
from mnnjax.models._llama import Llama, Params
from mnnjax.models._tokenizer import Tokenizer

_ARCHITECTURES = ("llama", "qwen2", "qwen3")


class GgufCheckpoint(Checkpoint):
    def __init__(self, op: str, name: str | os.PathLike[str], path: Path) -> None:
        super().__init__(op, name)
        values, self._entries = read_header(Source(path))
        self._metadata = Settings(path, values)
        self._architecture = self._metadata.text("general.architecture")
        if self._architecture not in _ARCHITECTURES:
            raise self.refusal(
                f"has the architecture {self._architecture!r}, but only {', '.join(_ARCHITECTURES)} "
                "are supported."
            )
        prefix = f"{self._architecture}."
        own = {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
        self.shapes = self._describe(Settings(path, own, prefix))
        known = {*OUTER_NAMES.values(), *[ROPE_DIVISORS] * bool(self.model.rope_divisors)}
        known |= {
            tensor_name(index, name)
            for index in range(self.model.layers)
            for name in self._layer_shapes(index)
        }
        if unknown := sorted(self._entries.keys() - known):
            raise self.refusal(f"has {unknown[0]!r}, for which a {self._architecture} model has no place.")

    def _describe(self, settings: Settings) -> Shapes:
        width, heads = settings.size("embedding_length"), settings.size("attention.head_count")
        kv_heads = settings.size("attention.head_count_kv", heads)
        if heads % kv_heads:
            raise settings.refusal("attention.head_count_kv", f"it must divide the {heads} attention heads")
        head_size = settings.size("attention.key_length", width // heads)
        if head_size % 2 or not head_size:
            raise settings.refusal("attention.key_length", f"heads must have an even size, not {head_size}")
        if (layers := settings.size("block_count")) > len(self._entries):
            raise settings.refusal("block_count", f"the file has {len(self._entries)} tensors")
        plain = {"attention.value_length": head_size, "rope.dimension_count": head_size, "expert_count": 0}
        plain |= {"attention.causal": True, "attention.scale": 0, "rope.scaling.attn_factor": 1}
        if settings.text("rope.scaling.type", "linear") != "none":
            plain |= {"rope.scaling.factor": 1, "rope.scale_linear": 1}
        settings.require(**plain)
        if (table := self._entries.get(OUTER_NAMES["embed_tokens"])) is None or not table.shape:
            raise self.refusal(f"has no table {OUTER_NAMES['embed_tokens']!r}.")
        is_scaled = self._architecture == "llama" and ROPE_DIVISORS in self._entries
        model = Llama(
            layers=layers,
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            vocabulary=table.shape[0],
            context=settings.size("context_length"),
            stop_tokens=tokenizer.stop_tokens(self._metadata),
            norm_epsilon=settings.number("attention.layer_norm_rms_epsilon"),
            rope_theta=settings.number("rope.freq_base", Llama.rope_theta),
            rope_divisors=tuple(self._read(ROPE_DIVISORS, (head_size // 2,)).tolist()) if is_scaled else (),
            origin=os.path.abspath(settings.path),
        )
        return Shapes(model, width, settings.size("feed_forward_length"))

    @property
    def is_compressed(self) -> bool:
        return any(entry.type not in PLAIN_TYPES for entry in self._entries.values())

    @property
    def nbytes(self) -> int:
        return sum(source.size for source in {entry.source for entry in self._entries.values()})

    def _read(self, tensor: str, shape: Shape, name: str = "") -> Any:
        """`name` is that of a layer's parameter."""
        layout, entry = layout_of(name), self._entries.get(tensor)
        stored = shape[::-1] if layout == "IO" else shape
        if entry is None:
            raise self.refusal(f"has no tensor {tensor!r}, which its metadata calls for.")
        if entry.shape != stored:
            raise self.refusal(f"has {tensor!r} of shape {entry.shape}, but its metadata calls for {stored}.")
        try:
            # The order is worked out only once the file has borne out its size.
            return read_parameter(entry, layout, lambda: self._order(name, stored[0]))
        except UnsupportedLayer as reason:
            raise self.refusal(f"has {tensor!r}, which cannot be read: {reason}.") from None

    def _order(self, name: str, outputs: int) -> np.ndarray | None:
        order = file_order(self._architecture, name, outputs, self.model.head_size) if name else None
        return None if order is None else np.argsort(order)

    def _layer_shapes(self, index: int) -> dict[str, Shape]:
        projections = self.shapes.projections
        biases = {f"{name}_bias": shape[1:] for name, shape in projections.items()}
        biases = {name: shape for name, shape in biases.items() if tensor_name(index, name) in self._entries}
        return {**projections, **biases, **self.shapes.norms(self._architecture == "qwen3")}

    def _layer(self, index: int) -> Params:
        shapes = self._layer_shapes(index)
        return {name: self._read(tensor_name(index, name), shape, name) for name, shape in shapes.items()}

    def read(self) -> tuple[Params, Iterator[Params]]:
        shapes: dict[str, Shape] = {"embed_tokens": self.shapes.table, "norm": (self.shapes.width,)}
        if OUTER_NAMES["lm_head"] in self._entries:
            shapes["lm_head"] = self.shapes.table
        outer = {name: self._read(OUTER_NAMES[name], shape) for name, shape in shapes.items()}
        return outer, map(self._layer, range(self.model.layers))

    def tokenizer(self) -> Tokenizer:
        pipeline, named_tokens = tokenizer.from_metadata(self._metadata)
        template = self._metadata.text(tokenizer.TEMPLATE, "")
        return Tokenizer.from_json(f"{self.op}: {self.name}", json.dumps(pipeline), named_tokens, template)
