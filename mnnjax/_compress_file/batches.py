"""The inputs on which `compress_file` calibrates and checks a .mnn or ONNX model."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mnnjax._formats.graph.model import Model

Batch = tuple[np.ndarray, ...]
Shape = tuple[Any, ...]  # In an input's declared shape, an open size is None and an open rank is (...,).

_SUFFIXES = (".npy", ".npz")
_LARGEST_BATCH, _BATCHES_WANTED = 8, 16  # These apply if the model leaves the batch size open.
_RANDOM_BATCHES = 4
# The sizes of open inner axes, and of an open last one. A recurrent state has its batch on an inner axis.
_IMAGE_SIZES, _STREAM_SIZES = (64, 64), (1, 256)
_HELD_BACK = 5  # One batch in so many is held back.
_FEWEST_BATCHES = 3  # One is to fit on, one to check the fit on, and one to report on.


def _load(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as stream:
            loaded = np.load(stream, allow_pickle=False)
            arrays = {path.stem: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error):
        raise ValueError(
            f"{path}: this is no whole .npy or .npz file of numbers. Write it with "
            "numpy.savez; pickled objects are never read."
        ) from None
    return {name: np.asarray(array) for name, array in arrays.items()}


def _are_examples(arrays: dict[str, np.ndarray]) -> bool:
    """Whether a file holds one array, or unnamed ones of one kind, as `numpy.savez(file, *examples)` writes.

    Arrays with names of their own may be different things, such as images and their masks.
    """
    is_unnamed = all(name.startswith("arr_") for name in arrays)
    kinds = {(array.ndim, array.dtype) for array in arrays.values()}
    return len(arrays) == 1 or (is_unnamed and len(kinds) == 1)


def _groups(path: Path, names: list[str]) -> Iterator[tuple[Path, list[np.ndarray]]]:
    """Yields an array for each input, with the file that they came from."""
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.rglob("[!.]*") if file.suffix.lower() in _SUFFIXES)
    if not files:
        raise ValueError(f"{path}: it has no .npy or .npz file. Save the prepared inputs so.")
    if len(names) > 1 and {file.name for file in files} == {f"{name}.npy" for name in names}:
        yield path, [_load(path / f"{name}.npy")[name] for name in names]
        return
    for file in files:
        arrays = _load(file)
        if arrays.keys() >= set(names):
            yield file, [arrays[name] for name in names]
        elif len(names) == 1 and _are_examples(arrays):
            yield from ((file, [array]) for array in arrays.values())
        else:
            raise ValueError(
                f"{file}: it has the arrays {list(arrays)}, but the model's inputs are "
                f"{names}. Save one array for each, under that name."
            )


def _converted(array: np.ndarray, dtype: np.dtype, subject: str) -> np.ndarray:
    """Returns the array in an input's type, if that changes no value but for the rounding of floats."""
    takes_floats = dtype.kind not in "iub"
    if array.dtype.kind not in ("fb" if takes_floats else "fbiu"):  # A float model takes no raw pixels.
        raise ValueError(f"{subject}, but the model takes {dtype}. Prepare it as the model expects.")
    if not array.size or not np.isfinite(array).all():
        raise ValueError(f"{subject}, and is empty or not finite. Repair it.")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, order="C")
    is_lost = ~np.isfinite(converted) if takes_floats else converted != array
    if is_lost.any():
        raise ValueError(
            f"{subject} and holds {array[is_lost][0]}, but the model takes {dtype}, which cannot hold that. "
            "Prepare it as the model expects."
        )
    return converted


def _fits(shape: Sequence[int], declared: Shape) -> bool:
    """Whether an array has a declared shape, with any number of items on its first axis."""
    sizes = zip(shape[1:], declared[1:], strict=False)
    return len(shape) == len(declared) and all(wanted in (None, size) for size, wanted in sizes)


def _as_items(array: np.ndarray, declared: Shape, subject: str) -> np.ndarray:
    """Adds the axis that a single item or a set of grey images lacks, and refuses misplaced channels."""
    shapes = [array.shape, (1, *array.shape)]
    if len(declared) > 2 and array.ndim == len(declared) - 1:
        shapes += [(len(array), 1, *array.shape[1:])] if declared[1] == 1 else []
        shapes += [(*array.shape, 1)] if declared[-1] == 1 else []
    if shape := next((shape for shape in shapes if _fits(shape, declared)), None):
        return array.reshape(shape)
    for shape in shapes[:2]:
        if len(shape) == len(declared) > 2:
            _check_channel_order(array.reshape(shape), declared, subject)
    return array


def _check_channel_order(items: np.ndarray, declared: Shape, subject: str) -> None:
    """Refuses items that would fit if their channels were moved to the other end."""
    for place, move in {"last, as in NHWC": (-1, 1), "first, as in NCHW": (1, -1)}.items():
        if _fits(np.moveaxis(items, *move).shape, declared):
            raise ValueError(
                f"{subject}, with its channels {place}, but the model takes {list(declared)}. Transpose "
                "it with numpy.moveaxis."
            )


def _cut(array: np.ndarray, declared: Shape) -> list[np.ndarray]:
    """Returns an input for each batch. The first axis counts items, or with one axis more, whole batches."""
    if declared != (...,) and array.ndim == len(declared) + 1:
        return list(array)
    if not array.ndim:
        return [array]
    fixed = declared[0] if declared and declared != (...,) else None
    size = fixed or min(_LARGEST_BATCH, math.ceil(len(array) / _BATCHES_WANTED))
    end = len(array) // size * size if fixed and len(array) > size else len(array)
    return [array[start : start + size] for start in range(0, end, size)]


def read_batches(path: Path, model: Model) -> Iterator[Batch]:
    """Reads a file, or all those under a folder. Single items of the same shapes are stacked."""
    by_shapes: dict[object, tuple[Path, list[list[np.ndarray]]]] = {}
    for index, (file, arrays) in enumerate(_groups(path, list(model.inputs))):
        for at, (name, declared) in enumerate(model.inputs.items()):
            subject = f"{file}: {name!r} is {arrays[at].dtype}{list(arrays[at].shape)}"
            arrays[at] = _converted(arrays[at], declared.dtype, subject)
            if declared.shape != (...,):
                arrays[at] = _as_items(arrays[at], declared.shape, subject)
        is_one_item = all(array.shape[:1] == (1,) for array in arrays)
        key = tuple(array.shape for array in arrays) if is_one_item else index
        by_shapes.setdefault(key, (file, []))[1].append(arrays)
    for file, group in by_shapes.values():
        arrays = [np.concatenate(parts) if len(parts) > 1 else parts[0] for parts in zip(*group, strict=True)]
        yield from _batches(file, model, arrays)


def _batches(file: Path, model: Model, arrays: list[np.ndarray]) -> Iterator[Batch]:
    columns = []
    for (name, declared), array in zip(model.inputs.items(), arrays, strict=True):
        columns.append(_cut(array, declared.shape))
        if not model._takes_shape(name, columns[-1][0].shape):
            raise ValueError(
                f"{file}: {name!r} is {array.dtype}{list(array.shape)}, but the model takes "
                f"{list(declared.shape)}. Stack its items on the first axis."
            )
    counts = {len(column) for column, array in zip(columns, arrays, strict=True) if array.ndim}
    if len(counts) > 1:
        raise ValueError(
            f"{file}: its arrays have the shapes {[array.shape for array in arrays]}. Give "
            "each the same number of items on its first axis."
        )
    for index in range(max(counts, default=1)):  # A lone number, such as a sample rate, serves all batches.
        yield tuple(column[index % len(column)] for column in columns)


def split_batches(path: Path, model: Model, rng: np.random.Generator) -> tuple[list[Batch], list[Batch]]:
    """Returns the batches to fit on and those held back. It shuffles, since a file may be sorted by class."""
    batches = list(read_batches(path, model))
    if len(batches) < _FEWEST_BATCHES:
        raise ValueError(
            f"{path}: it gives {len(batches)} batches, but at least {_FEWEST_BATCHES} are needed, and a "
            "hundred items or more are better. Stack them in a .npz file."
        )
    batches, count = [batches[at] for at in rng.permutation(len(batches))], max(1, len(batches) // _HELD_BACK)
    return batches[count:], batches[:count]


def _random_batch(model: Model, rng: np.random.Generator, inner: int, last: int) -> Batch:
    """Draws normal floats, and integers of 0 or 1, which any table and any mask takes."""

    def draw(name: str) -> np.ndarray:
        declared = model.inputs[name]
        if declared.shape == (...,):
            raise ValueError(f"The model does not say what shape {name!r} has. Pass inputs for calibration.")
        guesses = [1, *[inner] * (len(declared.shape) - 2), last]
        shape = [size or guess for size, guess in zip(declared.shape, guesses, strict=False)]
        values = rng.integers(0, 2, shape) if declared.dtype.kind in "iub" else rng.standard_normal(shape)
        return np.asarray(values, declared.dtype)

    return tuple(map(draw, model.inputs))


def random_batches(model: Model, params: Any, rng: np.random.Generator) -> list[Batch]:
    """Gives open axes the sizes of an image or a text or, if the model cannot run on those, of a stream."""
    sizes = _IMAGE_SIZES
    try:
        jax.eval_shape(model.apply, params, *_random_batch(model, np.random.default_rng(0), *sizes))
    except ValueError:
        sizes = _STREAM_SIZES
    return [_random_batch(model, rng, *sizes) for _ in range(_RANDOM_BATCHES)]
