"""Opens a decoder in any of the forms that it comes in."""

import dataclasses
import os

from mnnjax._formats.checked_file import Source
from mnnjax._formats.locating import locate, only_gguf
from mnnjax.models._pretrained import Pretrained
from mnnjax.models.decoder.checkpoint import Checkpoint, assemble
from mnnjax.models.decoder.config import describe
from mnnjax.models.decoder.folder import COMPRESSED_WEIGHTS, CompressedCheckpoint, FolderCheckpoint
from mnnjax.models.decoder.gguf_reading import GgufCheckpoint
from mnnjax.models.decoder.model import Llama, Params


def open_checkpoint(op: str, name: str | os.PathLike[str]) -> Checkpoint:
    """Finds or downloads a model, and reads its settings. `op` names the caller in errors."""
    path = locate(name, lambda folder: describe(Pretrained(op, name, folder)))
    if path.is_dir() and not any(path.glob("*.safetensors")):
        visible = (file.name for file in path.glob("[!.]*"))
        if gguf_file := only_gguf(os.fspath(name), visible):
            path /= gguf_file
    if path.is_file() and (path.suffix.lower() == ".gguf" or Source(path).head().startswith(b"GGUF")):
        return GgufCheckpoint(f"{op}: {os.fspath(name)}", Source(path))
    source = Pretrained(op, name, path)
    weights = path if path.is_file() else source.folder / COMPRESSED_WEIGHTS
    if weights.name == COMPRESSED_WEIGHTS and weights.is_file():
        return CompressedCheckpoint(source)
    return FolderCheckpoint(source)


def load_llama(name: str | os.PathLike[str], *, scan: bool = False) -> tuple[Llama, Params]:
    """Loads a Llama, Mistral, Qwen2 or Qwen3 decoder, with or without experts, or Gemma 3's text model.

    Args:
        name: A hub name, such as "HuggingFaceTB/SmolLM2-135M", a folder with the same files, a folder from
            `mnnjax compress`, or a GGUF file. One on the hub is named as "owner/model/file.gguf".
        scan: Stacks the layers' weights and runs them with `jax.lax.scan`, which compiles faster.

    Returns:
        The model and its float32 parameters. Projections are `[inputs, outputs]`, at paths such as
        "layers/0/q_proj", or "layers/q_proj" when stacked. "embed_tokens" is `[vocabulary, features]`,
        and is the output head as well unless there is an "lm_head". Weights that are compressed already
        arrive as resources, for `mnnjax.accelerate`.
    """
    checkpoint = open_checkpoint("load_llama", name)
    return dataclasses.replace(checkpoint.model, scan=scan), assemble(*checkpoint.read(), scan)
