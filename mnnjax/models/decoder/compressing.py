"""Calibrates and compresses a float decoder, and writes it to a folder or to a GGUF file."""

import contextlib
import os
import shutil
from pathlib import Path

import numpy as np

from mnnjax._compress.schemes import Layer, Scheme
from mnnjax._formats.atomic_write import check_writable, replacing
from mnnjax._formats.gguf.encoding import BLOCK
from mnnjax._formats.native.save_load import save
from mnnjax._weight_spec import check_finite, whole_number
from mnnjax.models.decoder import layerwise, tokenizer
from mnnjax.models.decoder.calibration_text import FEWEST_WINDOWS, sampled_windows, text_windows
from mnnjax.models.decoder.checkpoint import Checkpoint
from mnnjax.models.decoder.folder import COMPRESSED_WEIGHTS
from mnnjax.models.decoder.gguf_tokenizer import to_metadata
from mnnjax.models.decoder.gguf_writing import check_holds, write_llama
from mnnjax.models.decoder.loading import open_checkpoint
from mnnjax.models.decoder.model import Params

TOKENS = 65536

_WINDOW = 512
_SCORED_SHARE = 16  # One window in so many is kept out of the calibration.
_COPIED = ("generation_config.json", *tokenizer.FILES)  # A folder is no model until it has the last.


def is_gguf(output: Path) -> bool:
    return output.suffix.lower() == ".gguf"


def _check_folder(folder: Path) -> None:
    if folder.suffix.lower() in (".safetensors", ".onnx", ".mnn", ".bin"):
        raise ValueError(
            f"output {folder}: a language model is written as a folder or a .gguf file. Name one."
        )
    if folder.exists() and not (folder.is_dir() and not any(folder.glob("[!.]*"))):
        raise FileExistsError(
            f"output {folder} exists, and is no empty folder. Remove it, or choose another."
        )
    check_writable("output", folder / COMPRESSED_WEIGHTS if folder.exists() else folder)


def _write_folder(folder: Path, source: Path, small: Params) -> None:
    folder, names = folder.resolve(), [name for name in _COPIED if (source / name).is_file()]
    with contextlib.ExitStack() as undo:
        if not folder.exists():
            folder.mkdir()
            undo.callback(folder.rmdir)
        for name in (COMPRESSED_WEIGHTS, *names):
            if os.path.lexists(folder / name):  # Only what is written here may be removed.
                raise FileExistsError(f"output {folder} has gained a {name} since the start. Choose another.")
            undo.callback((folder / name).unlink, missing_ok=True)
        save(folder / COMPRESSED_WEIGHTS, small)
        for name in names:
            with replacing("output", folder / name) as draft:
                shutil.copyfile(source / name, draft)
        undo.pop_all()


def _check_weights(checkpoint: Checkpoint) -> set[str]:
    """Reads them all, so that a fault in the last layer does not wait for the others. Returns their names."""
    outer, layers = checkpoint.read()
    names: set[str] = set()
    while outer:
        check_finite(checkpoint.label, *outer.popitem())
    for index, layer in enumerate(layers):
        names.update(layer)
        for name, values in layer.items():
            check_finite(checkpoint.label, f"layers/{index}/{name}", values)
    return names


class Compression:
    """Making one checks all that can be known beforehand, and `run` does the long work."""

    def __init__(
        self, op: str, name: str, output: Path, scheme: Scheme, text: Path | None, tokens: int, seed: int
    ) -> None:
        if is_gguf(output):
            check_writable("output", output)
        else:
            _check_folder(output)
        self.checkpoint = checkpoint = open_checkpoint(op, name)
        if checkpoint.is_compressed:
            raise checkpoint.refusal(
                "is compressed already, and would lose accuracy twice. Start from the float model."
            )
        self._output, self._scheme, self._random = output, scheme, np.random.default_rng(seed)
        self._tokenizer, length = checkpoint.tokenizer(), min(_WINDOW, checkpoint.model.context)
        self._shape = (whole_number(op, "tokens", tokens, FEWEST_WINDOWS * length) // length, length)
        self._windows = None
        if text:
            self._windows = text_windows(text, self._tokenizer.pipeline, self._shape, self._random)
            checkpoint.check_ids(int(self._windows.max()))
        names = _check_weights(checkpoint)
        if is_gguf(output):
            check_holds(op, checkpoint.model, names)
            to_metadata(self._tokenizer, checkpoint.model)
        elif not checkpoint.origin.is_dir():
            raise checkpoint.refusal(
                "is a GGUF file, so the output must be one too. End its name with .gguf."
            )

    def _choose(self, layer: Layer) -> Scheme | None:
        if is_gguf(self._output) and layer.shape[layer.layout.index("I")] % BLOCK:
            return None
        return self._scheme.for_layer(layer)

    def _first_token(self) -> int | None:
        """Finds a token that comes before a text: its start, or else the end of the previous one."""
        model, named = self.checkpoint.model, map(self._tokenizer.named_id, ("bos_token", "eos_token"))
        tokens = (*self._tokenizer.encode(""), *named, *model.stop_tokens)
        return next((token for token in tokens if token in range(model.vocabulary)), None)

    def run(self) -> layerwise.Compressed:
        checkpoint, windows = self.checkpoint, self._windows
        if windows is None:
            windows = sampled_windows(checkpoint, self._first_token(), self._shape, self._random)
        scored = max(1, len(windows) // _SCORED_SHARE)
        result = layerwise.calibrated(checkpoint, self._choose, windows, scored)
        if is_gguf(self._output):
            write_llama(self._output, result.model, result.params)
        else:
            _write_folder(self._output, checkpoint.origin, result.params)
        return result
