"""Imports, calibrates, compresses, exports and checks a .mnn or ONNX model."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mnnjax._compress.compress import compress
from mnnjax._compress.schemes import Quant, Scheme
from mnnjax._compress_file.batches import Batch, random_batches, split_batches
from mnnjax._compress_file.changes import describe_changes
from mnnjax._formats.atomic_write import check_writable
from mnnjax._formats.graph.importing import graph_path, import_model
from mnnjax._formats.graph.model import write_model
from mnnjax._ops.resource import is_resource


class FileReport(NamedTuple):
    """What `compress_file` did.

    Attributes:
        size: The bytes of the new file.
        original_size: The bytes of the old one, with its external data.
        changes: For each output, a phrase that says how much it changed.
        checked_batches: The number of batches that the changes were measured on.
        fitted_batches: The number of other batches, which the weights were fitted to. If it is 0, the
            checked batches were random.
    """

    size: int
    original_size: int
    changes: dict[str, str]
    checked_batches: int
    fitted_batches: int


def compress_file(
    path: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    scheme: Scheme = Quant(8),  # noqa: B008
    calibration: str | os.PathLike[str] | None = None,
    seed: int = 0,
) -> FileReport:
    """Writes a compressed copy of a .mnn or ONNX model, as `mnnjax compress` does.

    Args:
        path: The float model.
        output: The file to write, of the same format.
        scheme: How to compress. `model.exportable` adapts it to what the format holds.
        calibration: A .npy or .npz file of typical inputs, or a folder of them. A fifth of them is held back,
            to measure the change in the outputs.
        seed: Chooses that fifth or, without `calibration`, the random inputs that take its place.

    Raises:
        ValueError: The model or the inputs do not suit, or `output` would overwrite the model.
    """
    path, output = graph_path("compress_file", path), Path(output).expanduser()
    if output.suffix.lower() != path.suffix.lower():
        raise ValueError(f"The output {output} must end in {path.suffix.lower()}, as the model does.")
    if output.exists() and output.samefile(path):
        raise ValueError(f"The output {output} is the model itself, which would be lost. Choose another.")
    check_writable("output", output)
    model, params = import_model(path)
    if packed := [name for name, value in params.items() if is_resource(value)]:
        raise ValueError(
            f"{path} is compressed already, as its layer {packed[0]!r} is. Pass the float model."
        )
    rng = np.random.default_rng(seed)
    if calibration is None:
        fitted, checked = list[Batch](), random_batches(model, params, rng)
    else:
        fitted, checked = split_batches(Path(calibration).expanduser(), model, rng)
    small = compress(
        model.apply, params, *checked[0], scheme=model.exportable(scheme), calibration=fitted or None
    )
    if not any(map(is_resource, small.values())):
        raise ValueError(f"{path} has no layer of 1,024 weights or more that its format can hold compressed.")
    write_model(output, model, small)
    changes = describe_changes(model, params, small, checked)
    return FileReport(output.stat().st_size, model._source.total_size(), changes, len(checked), len(fitted))
