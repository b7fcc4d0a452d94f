"""Finds a model by path or hub name, and reads its safetensors checkpoint."""

import json
import os
import re
from pathlib import Path

from mnnjax._formats.checked_file import Source, Tensor
from mnnjax._formats.safetensors.file_layout import read_header

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".safetensors", ".json", ".mnn", ".gguf", ".onnx", ".bin", ".pt", ".pth", ".ckpt", ".npz")
_INDEX = ".safetensors.index.json"
_HUB_FILES = [
    *("*.safetensors", "*" + _INDEX, "config.json", "generation_config.json"),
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


def pick_checkpoint(folder: Path) -> Path:
    """A folder's safetensors file, the index of its shards, or one of those shards."""
    files = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    indexes = [path for path in files if path.name.lower().endswith(_INDEX)]
    models = {  # one file stands for all shards of a set
        re.sub(r"-\d{5}-of-\d{5}", "", path.name): path
        for path in files
        if path.suffix.lower() == ".safetensors"
    }
    usual = [path for path in files if path.name in ("model.safetensors", "model" + _INDEX)]
    found = usual[:1] or indexes or list(models.values())
    if len(found) == 1:
        return found[0]
    if found:
        raise ValueError(f"{folder} holds several checkpoints: {[path.name for path in found]}. Pass one.")
    raise FileNotFoundError(
        f"{folder} holds no .safetensors file. Pass a model file itself, or convert the checkpoint to "
        "safetensors: pickled ones (.bin, .pt) can run code, and are never read."
    )


def _read_index(source: Source) -> dict[str, str]:
    text = source.read(0, source.size, "the index")
    try:
        return {name: os.fspath(shard) for name, shard in json.loads(text)["weight_map"].items()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise source.error('this is not the index of a checkpoint: JSON with a "weight_map".') from None


def checkpoint_tensors(path: Path) -> dict[str, Tensor]:
    """The tensors of a safetensors file, of an index of shards, or of the checkpoint in a folder."""
    source = Source(pick_checkpoint(path) if path.is_dir() else path)
    if source.path.suffix.lower() == ".json":
        index = _read_index(source)
        shards = [source.beside(name) for name in sorted(set(index.values()))]
    else:
        index, shards = {}, all_shards(source) if path.is_dir() else [source]
    tensors = {name: tensor for shard in shards for name, tensor in read_header(shard)[0].items()}
    for name, shard in index.items():
        if name not in tensors:
            raise source.error(f"it lists {name!r} in {shard!r}, which lacks it. Download the model again.")
    return tensors
