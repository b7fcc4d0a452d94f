"""Calibrates and compresses a float decoder, and writes it to a folder or to a GGUF file."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from mnnjax._compress.auto.scheme import Auto
from mnnjax._compress.compress import compress
from mnnjax._compress.schemes import Layer, Quant, Scheme
from mnnjax._formats.atomic_write import check_writable, replacing
from mnnjax._formats.contents import UnsupportedLayer
from mnnjax._formats.gguf.encoding import BLOCK, WIDTHS, encode
from mnnjax._formats.native.save_load import save
from mnnjax._weight_spec import check_finite, whole_number
from mnnjax.models.decoder import choosing, layerwise, tokenizer
from mnnjax.models.decoder.calibration_text import FEWEST_WINDOWS, sampled_windows, text_windows
from mnnjax.models.decoder.checkpoint import Checkpoint
from mnnjax.models.decoder.folder import COMPRESSED_WEIGHTS
from mnnjax.models.decoder.gguf_writing import GGUF_HOLDS, check_holds, text_metadata, write_llama
from mnnjax.models.decoder.loading import open_checkpoint
from mnnjax.models.decoder.model import Params

TOKENS = 65536

_WINDOW = 512
_SCORED_SHARE = 16  # One window in so many is kept out of the calibration.
_COPIED = ("generation_config.json", *tokenizer.FILES)  # A folder is no model until it has the last.


def is_gguf(output: Path | None) -> bool:
    return output is not None and output.suffix.lower() == ".gguf"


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


def default_scheme(output: Path | None, bits: int = 4) -> Quant:
    return (
        Quant(bits, block_size=BLOCK, symmetric=True, coefficient=False) if is_gguf(output) else Quant(bits)
    )


def _check_scheme_fits_gguf(op: str, choose: layerwise.Chooser) -> None:
    """Tries the scheme on one small weight, whose scales are low enough to bring out a coefficient."""
    weight = np.random.default_rng(0).normal(0, 1e-4, (2 * BLOCK, 2 * BLOCK)).astype(np.float32)
    path, moment = "layers/0/q_proj", np.eye(len(weight))
    options: dict[str, Any] = {"scheme": choose, "moments": {path: moment}, "progress": False}
    small = compress(lambda params, x: x @ params[path], {path: weight}, weight, **options)
    try:
        encode(small[path], "IO")
    except UnsupportedLayer as reason:
        raise ValueError(
            f"{op}: GGUF cannot hold this scheme, by which a weight {reason}. {GGUF_HOLDS}"
        ) from None


class Compression:
    """Making one checks all that can be known beforehand, and `run` does the long work."""

    def __init__(
        self,
        op: str,
        name: str | os.PathLike[str],
        output: Path | None,
        scheme: Scheme | layerwise.Chooser,
        text: Path | None,
        tokens: int,
        seed: int,
    ) -> None:
        if output and is_gguf(output):
            check_writable("output", output)
        elif output:
            _check_folder(output)
        self.checkpoint = checkpoint = open_checkpoint(op, name)
        if output and output.exists() and output.samefile(checkpoint.origin):
            raise ValueError(f"output {output} is the model itself, which would be lost. Choose another.")
        if checkpoint.is_compressed:
            raise checkpoint.refusal(
                "is compressed already, and would lose accuracy twice. Start from the float model."
            )
        self._op, self._output, self._auto = op, output, scheme if isinstance(scheme, Auto) else None
        if self._auto:
            choosing.check_auto(op, self._auto)
        self._choose = self._chooser(default_scheme(output) if self._auto else scheme)
        self._random = np.random.default_rng(whole_number(op, "seed", seed, 0))
        self._tokenizer, length = checkpoint.tokenizer(), min(_WINDOW, checkpoint.model.context)
        self._shape = (whole_number(op, "tokens", tokens, FEWEST_WINDOWS * length) // length, length)
        self._windows = None
        if text:
            self._windows = text_windows(text, self._tokenizer.pipeline, self._shape, self._random)
            checkpoint.check_ids(int(self._windows.max()))
        names = _check_weights(checkpoint)
        if is_gguf(output):
            check_holds(op, checkpoint.shapes, names)
            text_metadata(checkpoint, checkpoint.model)
            _check_scheme_fits_gguf(op, self._choose)
        elif output and not checkpoint.origin.is_dir():
            raise checkpoint.refusal(
                "is a GGUF file, so the output must be one too. End its name with .gguf."
            )

    def _chooser(self, scheme: Scheme | layerwise.Chooser) -> layerwise.Chooser:
        chosen = layerwise.chooser(self._op, self.checkpoint.model, scheme)

        def choose(layer: Layer) -> Scheme | None:
            inputs = layer.shape[-len(layer.layout) :][layer.layout.index("I")]
            return None if is_gguf(self._output) and inputs % BLOCK else chosen(layer)

        return choose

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
        if self._auto:
            widths = WIDTHS if is_gguf(self._output) else range(3, 9)
            by_bits = {bits: self._chooser(default_scheme(self._output, bits)) for bits in widths}
            result = choosing.within_bounds(checkpoint, self._auto, by_bits, windows, scored)
        else:
            result = layerwise.calibrated(checkpoint, self._choose, windows, scored)
        if self._output and is_gguf(self._output):
            write_llama(self._output, result.model, result.params)
        elif self._output:
            _write_folder(self._output, checkpoint.origin, result.params)
        return result


def compress_llama(
    name_or_path: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    scheme: Scheme | layerwise.Chooser | None = None,
    calibration: str | os.PathLike[str] | None = None,
    tokens: int = TOKENS,
    seed: int = 0,
) -> layerwise.Compressed:
    """Calibrates and compresses a float decoder one layer at a time, as `mnnjax compress` does.

    Memory holds the compressed model, one layer and the tables in float32, and a few activations for each
    token. The arguments and all weights are checked before the long work, and a failure leaves no output.

    Args:
        name_or_path: A float model that `load_llama` opens.
        output: A new or empty folder, or a name that ends in ".gguf". With None, nothing is written.
        scheme: A scheme, or a function from a `Layer` to a scheme or None, as in `mnnjax.compress`. The
            default is `Quant(4)`, or llama.cpp's Q4_0 for a GGUF file. `Auto(max_kl=...)` and
            `Auto(min_snr_db=...)` choose the bits of each kind of weight, which takes several calibrations.
        calibration: A text file, or a folder of them. Without it, the model samples its own text.
        tokens: The most tokens to use. One window of 512 in 16 is kept out, to score the result on.
        seed: For the windows that are drawn or sampled.

    Returns:
        A record with the `model` and its compressed `params`; the `kl` divergence from the float model, the
        share `top1` of equal likeliest tokens and the logits' `snr_db`; and the counts `fitted_tokens` and
        `scored_tokens`.
    """
    target, text = (None if path is None else Path(path).expanduser() for path in (output, calibration))
    if text and not os.path.exists(text):
        raise FileNotFoundError(
            f"compress_llama: calibration={os.fspath(text)!r:.80} is no file or folder. Pass the path "
            "of some text."
        )
    scheme = default_scheme(target) if scheme is None else scheme
    return Compression("compress_llama", name_or_path, target, scheme, text, tokens, seed).run()
