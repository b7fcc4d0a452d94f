"""Imports the layers of other libraries' files."""

import collections
import dataclasses
import functools
import importlib.util
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._formats.checked_file import Source
from mnnjax._formats.contents import OUTPUT_LAST, Contents, Storage, UnsupportedLayer, is_matrix_shape
from mnnjax._formats.gguf.reader import read_gguf
from mnnjax._formats.locating import all_shards, locate
from mnnjax._formats.mnn.reader import read_mnn
from mnnjax._formats.native.save_load import SavedFile, is_saved
from mnnjax._formats.safetensors.checkpoint import checkpoint_tensors, pick_checkpoint
from mnnjax._formats.safetensors.file_layout import read_header
from mnnjax._formats.safetensors.reader import read_safetensors
from mnnjax._ops.op import FLOAT_TYPES, dtype_name
from mnnjax._ops.rearrange import unpack
from mnnjax._ops.resource import Resource
from mnnjax._params.weights import check_not_pytorch
from mnnjax._weight_spec import WeightSpec

_PACK_BY_HAND = (
    "The float ones are in the result's `arrays`. If you know one's layout, pack it yourself. For an "
    'ordinary PyTorch Conv2d, that is mnnjax.pack_dense(layers.arrays[name], bias, layout="OIHW").'
)


@dataclasses.dataclass(frozen=True)
class ImportedLayer:
    """A layer of a file, which `conv(x, layer.resource, **layer.options)` runs."""

    resource: Resource
    options: dict[str, Any]


class ImportedWeights(dict[str, ImportedLayer]):
    """Layers by name, in the file's order."""

    def __init__(self) -> None:
        self.skipped: dict[str, str] = {}
        self.arrays: dict[str, np.ndarray] = {}


def require_onnx(path: os.PathLike[str]) -> None:
    if importlib.util.find_spec("onnx") is None:
        raise ImportError(f"{path}: reading ONNX needs `pip install 'mnnjax[formats]'`.")


def read_contents(name_or_path: str | os.PathLike[str]) -> Contents:
    """Describes a file, folder or hub model from its headers alone."""
    path = locate(name_or_path)
    source = Source(pick_checkpoint(path) if path.is_dir() else path)
    head, suffix = source.head(), source.path.suffix.lower()
    if suffix == ".json" or (path.is_dir() and len(all_shards(source)) > 1):
        return read_safetensors(checkpoint_tensors(path))
    if not head:
        raise source.error("the file is empty. Copy or export it again.")
    if head[4:10] == b'\0\0\0\0{"':
        suffix = ".safetensors"
    if head.startswith(b"GGUF") or suffix == ".gguf":
        return read_gguf(source)
    if suffix == ".mnn":
        return read_mnn(source)
    if suffix == ".onnx":
        require_onnx(path)
        from mnnjax._formats.onnx.reader import read_onnx

        return read_onnx(source)
    if suffix == ".safetensors":
        tensors, metadata = read_header(source)
        return SavedFile(source).contents() if is_saved(metadata) else read_safetensors(tensors)
    raise source.error(
        "this is no .mnn, .gguf, .onnx or .safetensors file. Convert it to one of these; pickled "
        "checkpoints (.bin, .pt) can run code, and are never read. torch.onnx.export writes ONNX."
    )


def summarize(skipped: dict[str, str], most_lines: int) -> str:
    """Gives a line for each layer that is left out or, if those are too many, for each common reason."""
    lines = [f"{name!r}: {reason}" for name, reason in skipped.items()]
    if len(lines) > most_lines:
        first = {reason: name for name, reason in reversed(skipped.items())}
        counts = collections.Counter(skipped.values()).most_common(most_lines - 1)
        lines = [
            f"{first[reason]!r}{f' and {count - 1} more' if count > 1 else ''}: {reason}"
            for reason, count in counts
        ]
        if rest := len(skipped) - sum(count for _, count in counts):
            lines.append(f"and {rest} for other reasons, which `mnnjax inspect` lists")
    return "".join(f"\n  {line}" for line in lines)


def check_file_bits(op: str, storage_bits: Any) -> None:
    if not (storage_bits is None or (isinstance(storage_bits, str) and storage_bits == "file")):
        raise ValueError(f'{op}: storage_bits={storage_bits!r} must be None or "file".')


def import_weights(
    path: str | os.PathLike[str], *, storage_dtype: Any = "file", storage_bits: str | None = "file"
) -> ImportedWeights:
    """Reads the layers of a model as resources, with their codes and scales unchanged.

    Args:
        path: A .mnn, GGUF, ONNX or safetensors file, or the folder or hub name of a safetensors checkpoint.
        storage_dtype: The type in which dense weights are held. "file" keeps each in the type that the
            file has. `jnp.float32` widens all of them, while `jnp.bfloat16` and `jnp.float16` round all of
            them, as `pack_dense` does.
        storage_bits: "file" holds each code in the bits that the file gives it. None widens codes to 4 or
            8 bits.

    Returns:
        A dict of layers by name. `layer.resource` has the weight and bias, and `layer.options` the
        keywords for `conv` that the file gives. The dict's `skipped` attribute maps each layer that
        cannot be held exactly to the reason, which a warning repeats. Its `arrays` attribute has the
        tensors that are no layers, such as the scales of norms.

    Raises:
        ValueError: The file is damaged, incomplete or of another format.
        FileNotFoundError: There is no such model.
    """
    if isinstance(storage_dtype, str) and storage_dtype == "file":
        dtype = None
    elif storage_dtype is not None and dtype_name(storage_dtype) in FLOAT_TYPES:
        dtype = jnp.dtype(storage_dtype)
    else:
        raise ValueError(
            f'import_weights: storage_dtype={storage_dtype!r} must be "file", jnp.float32, jnp.bfloat16 or '
            "jnp.float16."
        )
    check_file_bits("import_weights", storage_bits)
    check_not_pytorch("import_weights", path)
    storage, contents = Storage(dtype, widens_codes=storage_bits is None), read_contents(path)
    weights = ImportedWeights()
    weights.skipped.update(contents.skipped)
    built: dict[Callable[[], Resource], Resource] = {}  # layers that share a weight share a builder
    for name, layer in contents.layers.items():
        try:
            if layer.build not in built:
                built[layer.build] = layer.build_in(storage)
            weights[name] = ImportedLayer(built[layer.build], dict(layer.options))
        except UnsupportedLayer as reason:
            weights.skipped[name] = str(reason)
    weights.arrays.update({name: array.read() for name, array in contents.arrays.items()})
    if weights.skipped:
        lines = summarize(weights.skipped, most_lines=20)
        if not weights.arrays.keys().isdisjoint(weights.skipped):
            lines += f"\n{_PACK_BY_HAND}"
        warnings.warn(f"{path}: left out, since no resource holds them exactly:{lines}", stacklevel=2)
    return weights


def _as_float32(read: Callable[[], Any]) -> np.ndarray:
    return np.asarray(read(), np.float32)


def _float_weight(name: str, build: Callable[[], Resource], index: tuple[int, ...]) -> np.ndarray:
    try:
        resource = build()
    except UnsupportedLayer as reason:
        raise UnsupportedLayer(f"layer {name!r}: {reason}.") from None
    return np.asarray(unpack(jax.tree.map(lambda leaf: leaf[index], resource) if index else resource))


def iter_float_layers(
    name_or_path: str | os.PathLike[str], skipped: dict[str, str] | None = None
) -> Iterator[tuple[str, WeightSpec, Callable[[], np.ndarray], dict[str, Any]]]:
    """Yields each layer's name, its spec, a function that reads its float32 weight, and its options.

    The reasons for the layers that are left out are added to `skipped`.
    """
    contents = read_contents(name_or_path)
    if skipped is not None:
        skipped.update(contents.skipped)
    for name, array in contents.arrays.items() if contents.format.startswith("mnnjax") else ():
        if len(array.shape) in OUTPUT_LAST and is_matrix_shape(array.shape) and "float" in array.dtype:
            spec = WeightSpec(array.shape, OUTPUT_LAST[len(array.shape)], array.dtype)
            yield name, spec, functools.partial(_as_float32, array.read), {}
    for name, layer in contents.layers.items():
        for index in np.ndindex(layer.stack_shape):
            label = f"{name}{list(index)}" if index else name
            read = functools.partial(_float_weight, label, layer.build, index)
            yield label, layer.spec, read, layer.options
