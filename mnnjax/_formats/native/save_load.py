"""Saves a tree of resources and arrays in one safetensors file, as docs/reference/files.md describes."""

import contextlib
import dataclasses
import functools
import json
import os
import warnings
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._formats.checked_file import Source, Tensor
from mnnjax._formats.contents import Contents, StoredArray, StoredLayer
from mnnjax._formats.native import tree_manifest
from mnnjax._formats.native.resource_record import ResourceRecord
from mnnjax._formats.native.tree_manifest import Node
from mnnjax._formats.safetensors import file_layout
from mnnjax._ops.resource import INPUT_ROUNDINGS, Resource, is_resource
from mnnjax._params.alias import Alias

VERSION = 5  # This is the newest. A file has the oldest version that holds its resources.
_VERSION_KEY, _MANIFEST_KEY, _CRC_KEY = "mnnjax.version", "mnnjax.manifest", "mnnjax.manifest_crc32"


def _is_numeric(dtype: np.dtype) -> bool:
    return dtype.kind == "b" or (dtype.kind != "m" and jnp.issubdtype(dtype, jnp.number))


class _Writer:
    """Collects a tree's tensors. Sharing is by identity, so every object seen is kept alive."""

    def __init__(self) -> None:
        self.tensors: dict[str, np.ndarray] = {}
        self.resources: list[dict[str, Any]] = []
        self.version = 1
        self._nodes: dict[int, tuple[Any, Node]] = {}
        self._leaf_tensors: dict[int, list[str]] = {}

    def store(self, value: Any, name: str) -> Node:
        if id(value) not in self._nodes:
            node = self._resource(value, name) if is_resource(value) else self._array(value, name)
            self._nodes[id(value)] = value, node
        return self._nodes[id(value)][1]

    def _add(self, name: str, array: np.ndarray) -> str:
        unique = name = name.encode(errors="replace").decode() or "array"
        while unique in self.tensors or unique == "__metadata__":
            unique = f"{name}#{len(self.tensors)}" if unique == name else unique + "#"
        self.tensors[unique] = array
        return unique

    def _array(self, value: Any, name: str) -> Node:
        if isinstance(value, jax.core.Tracer):
            raise ValueError(f"save: {name!r} is traced, but its values are needed. Call save outside jit.")
        if not isinstance(value, jax.Array):
            fields = {"kind": "numpy" if isinstance(value, np.ndarray) else "scalar"}
        elif jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            fields = {"kind": "key", "impl": str(jax.random.key_impl(value))}
            value = jax.random.key_data(value)
        else:
            fields = {"kind": "jax"}
        if not _is_numeric(value.dtype) or isinstance(value, np.ma.MaskedArray):
            raise TypeError(
                f"save: {name!r} is a {type(value).__name__} of {value.dtype}, but must be a plain array of "
                "numbers or booleans. Convert it or take it out."
            )
        array = np.asarray(value, value.dtype if value.dtype.isnative else value.dtype.name)
        if array.dtype not in file_layout.DTYPES.values():
            fields["dtype"] = array.dtype.name
            array = file_layout.as_bytes(array).reshape(*array.shape, array.itemsize)
        return {"array": {"tensor": self._add(name, array), **fields}}

    def _resource(self, resource: Resource, name: str) -> Node:
        record = ResourceRecord.of(f"save: the resource {name!r}", resource)
        tensors, arrays = {}, record.to_arrays(resource)
        self.version = max(self.version, record.version(arrays))
        for leaf, array in arrays.items():
            # One leaf can stand for different arrays in resources of different shapes.
            earlier = self._leaf_tensors.setdefault(id(getattr(resource, leaf)), [])
            same = [
                each
                for each in earlier
                if self.tensors[each].dtype == array.dtype and np.array_equal(self.tensors[each], array)
            ]
            if not same:
                earlier.append(self._add(f"{name}/{leaf}" if name else leaf, array))
            tensors[leaf] = same[0] if same else earlier[-1]
        self.resources.append(record.to_json() | {"tensors": tensors})
        return {"resource": len(self.resources) - 1}


def _describe(array: np.ndarray | Tensor) -> dict[str, Any]:
    return {"dtype": array.dtype.name, "shape": list(array.shape)}


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Writes a tree of resources and arrays to one safetensors file, which every later release opens.

    The file is replaced in one step, so a failure leaves the old one whole. A resource or an array
    that occurs twice is stored once.

    Args:
        path: The file to write.
        tree: Any pytree. Numbers, strings and None are kept too. Functions, and the other settings in
            a model's classes, are left out; `load` takes them from `like`.

    Example:
        >>> import tempfile
        >>> from mnnjax import pack_dense
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(f"{folder}/model.safetensors", {"head": pack_dense(np.eye(16)), "step": 7})
        ...     load(f"{folder}/model.safetensors")
        {'head': DenseResource(16x16 IO, 1.0 kB), 'step': 7}
    """
    target, writer = Path(path).expanduser(), _Writer()
    root = tree_manifest.encode(tree, writer.store)
    tensors = {
        name: _describe(array) | {"crc32": zlib.crc32(file_layout.as_bytes(array).data)}
        for name, array in writer.tensors.items()
    }
    manifest = json.dumps(
        {"tree": root, "resources": writer.resources, "tensors": tensors}, separators=(",", ":")
    )
    metadata = {
        _VERSION_KEY: str(writer.version),
        _MANIFEST_KEY: manifest,
        _CRC_KEY: str(zlib.crc32(manifest.encode())),
    }
    file_layout.write(target, writer.tensors, metadata)


def is_saved(metadata: Mapping[str, str]) -> bool:
    return bool({_VERSION_KEY, _MANIFEST_KEY, _CRC_KEY} & metadata.keys())


class SavedFile:
    """A file from `save`, with its header checked. Tensors are read and checked when they are fetched."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._tensors, metadata = file_layout.read_header(source)
        self._fetched: dict[str, Any] = {}
        self._leaves: dict[Any, jax.Array] = {}
        with self._well_formed():
            manifest = json.loads(self._manifest_text(metadata))
            self._version = int(metadata[_VERSION_KEY])
            self._checksums = {name: entry.pop("crc32") for name, entry in manifest["tensors"].items()}
            if manifest["tensors"] != {name: _describe(tensor) for name, tensor in self._tensors.items()}:
                raise source.damaged("its tensors are not those that its manifest lists")
            self.tree, self._resources = manifest["tree"], manifest["resources"]
            self.leaves = [
                (tree_manifest.name_of(keys), node) for keys, node in tree_manifest.leaves(self.tree)
            ]

    def _manifest_text(self, metadata: Mapping[str, str]) -> str:
        if not is_saved(metadata):
            raise self._source.error("this file was not written by mnnjax.save. Try mnnjax.import_weights.")
        version, text = metadata[_VERSION_KEY], metadata.get(_MANIFEST_KEY, "")
        if int(version) > VERSION:
            raise self._source.error(
                f"this file has format version {version}, but this mnnjax reads up to version {VERSION}. "
                "Upgrade mnnjax."
            )
        checksum = str(zlib.crc32(text.encode()))
        if version not in map(str, range(1, VERSION + 1)) or metadata[_CRC_KEY] != checksum:
            raise self._source.damaged("its manifest fails its checksum")
        return text

    @contextlib.contextmanager
    def _well_formed(self) -> Iterator[None]:
        """Reports JSON of the wrong form as damage, and lets through errors that name the file already."""
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError, SyntaxError) as error:
            if str(error).startswith(str(self._source.path)):
                raise
            raise self._source.damaged(f"its manifest is malformed ({error!r})") from error

    def _read(self, name: str) -> np.ndarray:
        array = self._tensors[name].read()
        if zlib.crc32(file_layout.as_bytes(array).data) != self._checksums[name]:
            raise self._source.damaged(f"tensor {name!r} fails its checksum")
        return array

    def _record(self, index: int) -> tuple[ResourceRecord, dict[str, str]]:
        fields = self._resources[index]
        record = ResourceRecord.from_json(f"{self._source.path}: resource {index} is damaged", fields)
        tensors = {leaf: self._tensors[name] for leaf, name in fields["tensors"].items()}
        record.check_shapes(tensors)
        if record.version(tensors) > self._version:
            raise self._source.damaged(f"resource {index} needs a newer format version than the file's")
        return record, fields["tensors"]

    def _resource(self, index: int) -> Resource:
        record, names = self._record(index)
        arrays = {leaf: self._read(name) for leaf, name in names.items()}
        record.check_values(arrays)
        return record.to_resource(arrays)

    def _share_leaves(self, index: int, resource: Resource) -> Resource:
        shared: dict[str, Any] = {}
        for leaf, name in self._resources[index]["tensors"].items():
            own = getattr(resource, leaf)
            # The depth says which of the last codes of a row are padding.
            depth = resource.spec.depth if leaf == "codes" else None
            shared[leaf] = self._leaves.setdefault((name, leaf, own.shape, depth), own)
        return dataclasses.replace(resource, **shared)

    def _array(self, tensor: str, kind: str, dtype: str | None = None, impl: str | None = None) -> Any:
        array = self._read(tensor)
        if dtype is not None:
            if not _is_numeric(jnp.dtype(dtype)):
                raise TypeError(dtype)
            array = array.view(jnp.dtype(dtype)).reshape(array.shape[:-1])
        if kind == "key":
            return jax.random.wrap_key_data(jnp.array(array), impl=impl)
        if kind == "jax" and jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
            return jnp.array(array)
        # Without jax_enable_x64, JAX would narrow a 64-bit array, so that stays with NumPy.
        return array[()] if kind == "scalar" else array.copy()

    def fetch(self, node: Node) -> Any:
        """The leaf that a node stands for. Equal nodes give the same object."""
        with self._well_formed():
            ((kind, content),) = node.items()
            if kind in ("value", "omitted"):
                return content if kind == "value" else None
            if kind == "alias" and isinstance(content, str):
                return Alias(content)
            if (key := repr(node)) not in self._fetched:
                if kind == "array":
                    self._fetched[key] = self._array(**content)
                elif kind == "resource":
                    self._fetched[key] = self._share_leaves(content, self._resource(content))
                else:
                    raise KeyError(kind)
            return self._fetched[key]

    def contents(self) -> Contents:
        contents = Contents(f"mnnjax, version {self._version}")
        layers: dict[int, StoredLayer] = {}
        with self._well_formed():
            for name, node in self.leaves:
                if "resource" in node:
                    layer = layers.setdefault(node["resource"], self._layer(node["resource"]))
                    contents.add(name or "resource", lambda layer=layer: layer)
                elif "array" in node:
                    fields = node["array"]
                    tensor = self._tensors[fields["tensor"]]
                    shape, dtype = tensor.shape, tensor.dtype.name
                    shape, dtype = (shape[:-1], str(fields["dtype"])) if "dtype" in fields else (shape, dtype)
                    read = functools.partial(self.fetch, node)
                    contents.arrays[fields["tensor"]] = StoredArray(shape, dtype, tensor.nbytes, read)
        return contents

    def _layer(self, index: int) -> StoredLayer:
        record, names = self._record(index)
        nbytes = sum(self._tensors[name].nbytes for leaf, name in names.items() if leaf != "bias")
        build = functools.partial(self._resource, index)
        encoding = record.form.encoding({leaf: self._tensors[name] for leaf, name in names.items()})
        if record.input_rounding:
            encoding += f", {INPUT_ROUNDINGS[record.input_rounding]}"
        return StoredLayer(record.form.spec, encoding, nbytes, build, stack_shape=record.stack_shape)


def load(path: str | os.PathLike[str], *, like: Any = None) -> Any:
    """Reads a file from `save`, checking every byte that it uses.

    Args:
        path: The file.
        like: A tree that gives the result its classes, such as an Equinox model or an NNX state. It
            may be the uncompressed model, or come from `jax.eval_shape`. Without it, dicts, lists and
            tuples come back as they were, and every other container as a dict.

    Raises:
        ValueError: The file is damaged, is of a newer version, or does not match `like`.
    """
    saved = SavedFile(Source(Path(path).expanduser()))
    if like is not None:
        return tree_manifest.decode_like(like, saved.tree, saved.fetch)
    if omitted := [name for name, node in saved.leaves if "omitted" in node]:
        warnings.warn(
            f"load: {omitted} are no data and were not saved, so they are None. Pass like=.", stacklevel=2
        )
    return tree_manifest.decode(saved.tree, saved.fetch)
