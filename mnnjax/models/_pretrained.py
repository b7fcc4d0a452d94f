"""The configuration and tensors of a pretrained model, with errors that name what is missing."""

import functools
import os
from pathlib import Path
from typing import Any

import numpy as np

from mnnjax._formats.checked_file import Tensor
from mnnjax._formats.contents import UnsupportedLayer, is_float
from mnnjax._formats.json_settings import Settings
from mnnjax._formats.locating import locate
from mnnjax._formats.safetensors.checkpoint import checkpoint_tensors
from mnnjax._formats.safetensors.matrices import codes_name, read_matrix


class Pretrained:
    """A folder with `config.json` and safetensors files, given by its path or its hub name."""

    def __init__(self, op: str, name: str | os.PathLike[str], location: Path | None = None) -> None:
        self.label = f"{op}: {os.fspath(name)}"
        self._location = location or locate(name)
        self.folder = self._location if self._location.is_dir() else self._location.parent
        if not (self.folder / "config.json").is_file():
            raise self.refusal("has no config.json beside its weights. Put the model's own there.")
        self.config = self.settings("config.json")

    def refusal(self, problem: str) -> ValueError:
        return ValueError(f"{self.label} {problem}")

    def settings(self, file: str) -> Settings:
        return Settings.if_present(self.folder / file)

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        return checkpoint_tensors(self._location)

    def _check_shape(self, key: str, found: tuple[int, ...], shape: tuple[int, ...] | None) -> None:
        if shape not in (None, found):
            raise self.refusal(f"has {key!r} of shape {found}, but its config.json calls for {shape}.")

    def tensor(self, key: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
        """A float tensor as float32."""
        if key not in self.tensors:
            raise self.refusal(f"has no tensor {key!r}, which its config.json calls for.")
        tensor = self.tensors[key]
        if not is_float(tensor.dtype):
            raise self.refusal(f"has {key!r} as {tensor.dtype}, but it must be a float of 16 bits or more.")
        self._check_shape(key, tensor.shape, shape)
        return np.asarray(tensor.read(), np.float32)

    def has_weight(self, module: str) -> bool:
        return f"{module}.weight" in self.tensors or codes_name(self.tensors, module) is not None

    def matrix(self, module: str, shape: tuple[int, ...], layout: str) -> tuple[Any, np.ndarray | None]:
        """Reads a module's weight of shape `[outputs, inputs]`, in float32 or as it was quantized.

        Returns:
            The weight in `layout`, and the order in which it takes its inputs if that is not their own.
        """
        if not codes_name(self.tensors, module):
            weight = self.tensor(f"{module}.weight", shape)
            return weight if layout == "OI" else weight.T, None
        try:
            matrix, order = read_matrix(self.tensors, module, layout)
        except UnsupportedLayer as reason:
            raise self.refusal(f"has a quantized {module!r} that cannot be read: {reason}.") from None
        self._check_shape(f"{module}.weight", matrix.spec.with_layout("OI").shape, shape)
        return matrix, order
