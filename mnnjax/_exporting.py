"""Hands a compressed model to another runtime."""

import os
from pathlib import Path
from typing import Any

from mnnjax._formats.graph.model import Model, write_model
from mnnjax.models.decoder.gguf_writing import write_llama
from mnnjax.models.decoder.model import Llama


def export_model(path: str | os.PathLike[str], model: Any, small: Any) -> None:
    """Writes a model for another runtime, which then holds the very weights that `unpack` gives.

    The file is replaced in one step, so a failure leaves the old one whole.

    Args:
        path: The file to write.
        model: From `import_model`, for a file of the format that it came from, or from `load_llama`, for a
            GGUF file with its tokenizer and chat template.
        small: Its parameters, compressed or not.

    Raises:
        ValueError: The format cannot hold a layer exactly. The message names a scheme that it can hold.
    """
    if isinstance(model, Llama):
        return write_llama(Path(path).expanduser(), model, small)
    if isinstance(model, Model):
        return write_model(Path(path).expanduser(), model, small)
    raise TypeError(
        f"export_model: model is a {type(model).__name__}, but must come from import_model or load_llama. "
        "Keep any other model's parameters with save."
    )
