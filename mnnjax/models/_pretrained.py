"""The configuration and tensors of a pretrained model, with errors that name what is missing."""

import functools
import json
import os
from collections.abc import Mapping

import numpy as np

from mnnjax._formats.safetensors.checkpoint import locate, read_checkpoint
from mnnjax._ops.weight_spec import whole_number


class Pretrained:
    """A folder with `config.json` and safetensors files, given by its path or its hub name."""

    def __init__(self, op: str, name: str | os.PathLike[str]) -> None:
        self.op, self.name = op, os.fspath(name)
        self._location = locate(name)
        self.folder = self._location if self._location.is_dir() else self._location.parent
        try:
            self.config = json.loads((self.folder / "config.json").read_bytes())
        except (OSError, ValueError) as error:
            raise self.refusal(f"has no readable config.json beside its weights ({error}).") from None
        if not isinstance(self.config, dict):
            raise self.refusal("has a config.json that is not a JSON object.")

    def refusal(self, problem: str) -> ValueError:
        return ValueError(f"{self.op}: {self.name} {problem}")

    def size(self, key: str, default: int | None = None) -> int:
        """A setting that counts something."""
        value = default if self.config.get(key) is None else self.config[key]
        if value is None:
            raise self.refusal(f"has no {key!r} in its config.json. Use the file that came with the model.")
        return whole_number(f"{self.op}: {self.name}", key, value)

    @functools.cached_property
    def tensors(self) -> Mapping[str, np.ndarray]:
        return read_checkpoint(self._location)

    def tensor(self, key: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
        """A tensor as float32."""
        if key not in self.tensors:
            raise self.refusal(f"has no tensor {key!r}, which its config.json calls for.")
        tensor = self.tensors[key]
        if shape not in (None, tensor.shape):
            raise self.refusal(f"has {key!r} of shape {tensor.shape}, but its config.json calls for {shape}.")
        return np.asarray(tensor, np.float32)
