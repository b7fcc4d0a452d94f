"""The inputs on which `mnnjax compress` calibrates and checks a .mnn or ONNX model."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mnnjax._formats.graph.model import Model

Batch = tuple[np.ndarray, ...]

_SUFFIXES = (".npy", ".npz")
_LARGEST_BATCH, _BATCHES_WANTED = 8, 16  # where the model leaves the batch size open
_RANDOM_BATCHES, _RANDOM_SIZE = 4, 64


def _read_arrays(path: Path, names: list[str]) -> list[np.ndarray]:
    try:
        with path.open("rb") as stream:
            loaded = np.load(stream, allow_pickle=False)
            arrays = {path.stem: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error):
        raise ValueError(
            f"--calibration {path}: this is no whole .npy or .npz file of numbers. Write it with "
            "numpy.savez; pickled objects are never read."
        ) from None
    if len(names) == len(arrays) == 1:
        return list(map(np.asarray, arrays.values()))
    if not arrays.keys() >= set(names):
        raise ValueError(
            f"--calibration {path}: it has the arrays {list(arrays)}, but the model's inputs are {names}. "
            "Save one array for each, under that name."
        )
    return [np.asarray(arrays[name]) for name in names]


def _cut(path: Path, model: Model, name: str, array: np.ndarray) -> list[np.ndarray]:
    """One input for each batch. The first axis counts items, or with one axis more, whole batches."""
    declared = model.inputs[name]
    fault = f"--calibration {path}: {name!r} is {array.dtype}{list(array.shape)}"
    if array.dtype.kind not in ("f" if declared.dtype.kind not in "iub" else "iub"):
        raise ValueError(f"{fault}, but the model takes {declared.dtype}. Prepare it as the model expects.")
    if not array.size or not np.isfinite(array).all():
        raise ValueError(f"{fault}, and is empty or not finite. Repair it.")
    open_rank = declared.shape == (...,)
    if array.ndim == len(declared.shape) + 1 and not open_rank:
        pieces = list(array)
    else:
        array, fixed = np.atleast_1d(array), None if open_rank else next(iter(declared.shape), None)
        size = fixed or min(_LARGEST_BATCH, math.ceil(len(array) / _BATCHES_WANTED))
        pieces = [array[start : start + size] for start in range(0, len(array), size)]
        pieces = pieces[: len(array) // size] if fixed and len(array) > size else pieces
    if not model._takes_shape(name, pieces[0].shape):
        raise ValueError(
            f"{fault}, but the model takes {list(declared.shape)}. Stack its items on the first axis."
        )
    return pieces


def read_batches(path: Path, model: Model) -> Iterator[Batch]:
    """From a file, or from those in a folder, whose sizes may differ."""
    files = [path]
    if path.is_dir():
        files = sorted(
            each for each in path.iterdir() if each.suffix.lower() in _SUFFIXES and each.name[0] != "."
        )
    for file in files:
        arrays = _read_arrays(file, list(model.inputs))
        pieces = [_cut(file, model, name, array) for name, array in zip(model.inputs, arrays, strict=True)]
        if len(set(map(len, pieces))) > 1:
            raise ValueError(
                f"--calibration {file}: its arrays have the shapes {[each.shape for each in arrays]}. Give "
                "each the same number of items on its first axis."
            )
        yield from zip(*pieces, strict=True)


def random_batches(model: Model, rng: np.random.Generator) -> list[Batch]:
    """Normal floats, and integers of 0 or 1, which any table and any mask takes."""

    def draw(name: str) -> np.ndarray:
        declared = model.inputs[name]
        if declared.shape == (...,):
            raise ValueError(f"The model does not say what shape {name!r} has. Pass --calibration.")
        shape = [size or (_RANDOM_SIZE if axis else 1) for axis, size in enumerate(declared.shape)]
        is_float = declared.dtype.kind not in "iub"
        return np.asarray(
            rng.standard_normal(shape) if is_float else rng.integers(0, 2, shape), declared.dtype
        )

    return [tuple(map(draw, model.inputs)) for _ in range(_RANDOM_BATCHES)]
