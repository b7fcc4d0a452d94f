"""Imports a whole model."""

import os
from pathlib import Path
from typing import Any

from mnnjax._formats.checked_file import Source
from mnnjax._formats.contents import Storage
from mnnjax._formats.graph.model import Model
from mnnjax._formats.importing import check_file_bits, require_onnx
from mnnjax._formats.mnn.model import MnnModel
from mnnjax._ops.resource import is_resource
from mnnjax._params.weights import check_not_pytorch


def graph_path(op: str, path: str | os.PathLike[str]) -> Path:
    """Returns the path, if it is named as a .mnn or ONNX file is."""
    check_not_pytorch(op, path)
    path = Path(path).expanduser()
    if path.suffix.lower() not in (".mnn", ".onnx") or path.is_dir():
        raise ValueError(
            f"{op}: {path} is no .mnn or .onnx file. Export a PyTorch model to ONNX first, with "
            "torch.onnx.export. For safetensors and GGUF, see import_weights and load_llama."
        )
    return path


def import_model(
    path: str | os.PathLike[str], *, random_weights: bool = False, storage_bits: str | None = "file"
) -> tuple[Model, dict[str, Any]]:
    """Reads a .mnn or ONNX file as a JAX function and its parameters.

    Args:
        path: The file. It stays open for as long as the model lives, since `export_model` copies its graph.
        random_weights: Makes up the weights that a .mnn file lacks, as MNN's benchmark models do.
        storage_bits: "file" holds each code in the bits that the file gives it. None widens codes to 4 or
            8 bits.

    Returns:
        The model and a dict of parameters by name, for `model.apply(params, *inputs)`. Float weights are
        arrays, for `compress`. Quantized and sparse ones are resources, for `accelerate`.

    Raises:
        ValueError: The file is damaged, past a limit, or has operators that are not covered. All of those
            are named.
        FileNotFoundError: There is no such file.
    """
    check_file_bits("import_model", storage_bits)
    path = graph_path("import_model", path)
    source = Source(path)
    if not source.size:
        raise source.error("the file is empty. Copy or export it again.")
    model: Model
    if path.suffix.lower() == ".mnn":
        model = MnnModel(source, random_weights, Storage(widens_codes=not storage_bits))
    else:
        require_onnx(path)
        from mnnjax._formats.onnx.model import OnnxModel

        model = OnnxModel(source)
    params = model._read_params()
    return model, params if storage_bits else {name: _widened(value) for name, value in params.items()}


def _widened(value: Any) -> Any:
    """Repacks a resource whose codes are held in their own bits, since packing otherwise widens them."""
    options = value._options() if is_resource(value) and not value.stack_shape else {}
    if options.pop("storage_bits", None) is None:
        return value
    widened = value._from_canonical(value.spec, value._all_arrays(), **options)
    return widened._with_rounding(value.input_rounding, value.byte_grids)
