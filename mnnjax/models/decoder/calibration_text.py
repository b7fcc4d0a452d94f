"""Windows of tokens to calibrate a decoder on: from the user's text, or sampled from the model."""

import codecs
import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mnnjax._accelerate.accelerate import accelerate
from mnnjax._compress.schemes import Quant
from mnnjax._ops.resource import ceil_div
from mnnjax._progress import track
from mnnjax.models.decoder.checkpoint import Checkpoint, assemble
from mnnjax.models.decoder.layerwise import chooser, without_data

FEWEST_WINDOWS = 4  # some to fit, one to choose the fit's settings, and one to score

_CHARACTERS = 16  # read for each token wanted, which is several times what a token has
_RUN = 256
_CACHE_BYTES = 1 << 30  # of the sequences that are sampled together


def _text_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = (file for file in path.rglob("*") if file.is_file())
    visible = [
        file for file in found if not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    return sorted(visible, key=lambda file: (file.stat().st_size, file))


def _read_text(file: Path, characters: int) -> str:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            if stream.buffer.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):  # type: ignore[attr-defined]
                stream.reconfigure(encoding="utf-16")
            if "\0" not in (text := stream.read(characters)):
                return text
    except UnicodeError:
        pass
    raise ValueError(f"calibration: {file} is not text in UTF-8 or UTF-16. Convert it, or leave it out.")


def text_windows(
    path: Path, tokenizer: Any, shape: tuple[int, int], random: np.random.Generator
) -> np.ndarray:
    """Draws up to `shape[0]` windows from the start of a file, or of each file in a folder."""
    (count, length), files = shape, _text_files(path)
    remaining, texts = count * length * _CHARACTERS, []
    for done, file in enumerate(files):  # what the short ones leave of their share goes to the long ones
        if remaining > 0:
            texts.append(_read_text(file, max(remaining // (len(files) - done), length)))
            remaining -= len(texts[-1])
    tokens = np.array(tokenizer.encode("\n\n".join(texts), add_special_tokens=False).ids, np.int32)
    start = np.array(tokenizer.encode("").ids[:1], np.int32)  # such a model needs it at the start of a window
    step = length - len(start)
    if len(tokens) < FEWEST_WINDOWS * step:
        raise ValueError(
            f"calibration: {path} has {len(tokens)} tokens, but at least {FEWEST_WINDOWS * step} are "
            "needed. Add text, or leave it out for the model to write its own."
        )
    windows = random.permutation(tokens[: len(tokens) // step * step].reshape(-1, step))[:count]
    return np.hstack([np.tile(start, (len(windows), 1)), windows])


def _draw(logits: np.ndarray, random: np.random.Generator) -> int:
    """Draws a token for one row. Drawing a run of tokens first spares a running sum over them all."""

    def pick(mass: np.ndarray) -> int:
        reach = mass.cumsum(dtype=np.float64)
        return int(np.searchsorted(reach, random.random() * reach[-1]))

    mass = np.exp(logits - logits.max())
    start = _RUN * pick(np.add.reduceat(mass, np.arange(0, len(mass), _RUN)))
    return start + pick(mass[start : start + _RUN])


def sampled_windows(
    checkpoint: Checkpoint, first: int | None, shape: tuple[int, int], random: np.random.Generator
) -> np.ndarray:
    """Has the model write, at 8 bits and a temperature of 1, after the token `first` or a random one."""
    model, (count, length) = dataclasses.replace(checkpoint.model, scan=True), shape
    params = assemble(*without_data(checkpoint, chooser("sampling", model, Quant(8))), scan=True)
    sequence = sum(
        half.size * half.dtype.itemsize for half in jax.eval_shape(lambda: model.new_cache(1, length))
    )
    rounds = ceil_div(count, max(1, _CACHE_BYTES // sequence))
    windows = np.empty((rounds, ceil_div(count, rounds), length), np.int32)
    windows[..., 0] = random.integers(model.vocabulary, size=windows.shape[:2]) if first is None else first
    decode = jax.jit(accelerate(model.decode), donate_argnums=2)
    cache = model.new_cache(windows.shape[1], length)
    for batch, position in track(list(np.ndindex(rounds, length - 1)), "Sampling text"):
        logits, cache = decode(params, windows[batch, :, position, None], cache, position)
        if not np.isfinite(logits := np.asarray(logits)).all():
            raise checkpoint.refusal("gives logits that are not finite. Check its weights.")
        windows[batch, :, position + 1] = [_draw(row, random) for row in logits]
    return windows.reshape(-1, length)[:count]
