"""Finds a model's files, of any format: by path, by hub name, or from one of its shards."""

import os
import re
from pathlib import Path

from mnnjax._formats.checked_file import Source

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".safetensors", ".json", ".mnn", ".gguf", ".onnx", ".bin", ".pt", ".pth", ".ckpt", ".npz")
_HUB_FILES = [
    *("*.safetensors", "*.safetensors.index.json", "config.json", "generation_config.json"),
    *("quantize_config.json", "quant_config.json", "chat_template.jinja"),
    *("tokenizer*", "special_tokens_map.json", "vocab.*", "merges.txt"),
]


def locate(name_or_path: str | os.PathLike[str]) -> Path:
    """Returns a local file or folder as it is, and downloads a hub name such as "timm/resnet18.a1_in1k"."""
    path = Path(name_or_path).expanduser()
    if name_or_path and path.exists():
        return path
    if (
        isinstance(name_or_path, str)
        and _HUB_NAME.fullmatch(name_or_path)
        and path.suffix.lower() not in _FILE_SUFFIXES
        and not path.parent.exists()
    ):
        return _download(name_or_path)
    raise FileNotFoundError(
        f"{os.fspath(name_or_path)!r}: no such file or folder. Check the path. A hub name has the form "
        "owner/model, where no local folder is called owner."
    )


def _download(name: str) -> Path:
    try:
        import huggingface_hub
    except ImportError as error:
        raise ImportError(
            f"{name!r} is no local path, and downloading it needs `pip install 'mnnjax[hub]'`."
        ) from error
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=_HUB_FILES, ignore_patterns="*/*"))
    except Exception as error:  # the client passes on the errors of whichever HTTP library it uses
        reason = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{name!r} is no local path, and the Hugging Face hub did not provide it ({reason}). Check the "
            "name and the connection; a gated model needs `hf auth login`."
        ) from error


def all_shards(source: Source) -> list[Source]:
    """Every file of a set named like "model-00001-of-00003.gguf", given any one of them."""
    match = re.fullmatch(r"(.*-)\d{5}(-of-(\d{5})\.\w+)", source.path.name)
    if not match or int(match[3]) < 2:
        return [source]
    return [source.beside(f"{match[1]}{index + 1:05}{match[2]}") for index in range(int(match[3]))]
