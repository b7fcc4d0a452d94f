"""The safetensors container: where its tensors lie, and an atomic writer."""

import json
from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors

from mnnjax._formats.atomic_write import replacing
from mnnjax._formats.checked_file import Source, Tensor

DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "BF16": np.dtype(jnp.bfloat16),
}
_CODES = {dtype: code for code, dtype in DTYPES.items()}
_READ_ONLY_DTYPES = {  # older releases of safetensors do not know these
    "C64": np.dtype(np.complex64),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
}


def read_header(source: Source) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Returns the tensors and the metadata. A type that NumPy lacks is given as raw bytes."""
    if source.head()[8:9] != b"{":
        raise source.error("this is not a safetensors file, or it is truncated or damaged at its start.")
    start = 8 + source.number("Q", 0, "the header's size")
    source.check(8, start - 8, "the header")
    try:
        with safetensors.safe_open(source.path, "numpy"):  # checks types, shapes and offsets
            header = json.loads(source.read(8, start - 8, "the header"))
    except safetensors.SafetensorError as error:
        raise source.error(f"it is truncated or damaged ({error}). Copy or save it again.") from None
    metadata = header.pop("__metadata__", None) or {}
    tensors, dtypes = {}, DTYPES | _READ_ONLY_DTYPES
    for name, entry in header.items():
        first, last = entry["data_offsets"]
        dtype = dtypes.get(entry["dtype"], np.dtype("V1"))
        shape = tuple(entry["shape"]) if entry["dtype"] in dtypes else (last - first,)
        tensors[name] = source.tensor(start + first, shape, dtype, f"tensor {name!r}")
    return tensors, metadata


def as_bytes(array: np.ndarray) -> np.ndarray:
    """The row-major bytes of an array."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def write(path: Path, tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> None:
    """Replaces `path` in one step. Equal arguments give equal bytes, unlike safetensors' own writer."""
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)  # keeps every tensor aligned
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name in names:
        array = tensors[name]
        start, end = end, end + array.nbytes
        header[name] = {"dtype": _CODES[array.dtype], "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)

    with replacing("save", path) as draft:
        with draft.open("wb") as stream:
            stream.write(len(text).to_bytes(8, "little") + text)
            for name in names:
                stream.write(as_bytes(tensors[name]).data)
        safetensors.safe_open(draft, "numpy")  # never replace a good file by one that will not open
