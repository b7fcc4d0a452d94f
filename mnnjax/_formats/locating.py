"""Finds a model's files, of any format: by path, by hub name, or from one of its shards."""

import fnmatch
import functools
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from mnnjax._formats.checked_file import Source

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/((?:\w[\w.-]*/)*\w[\w.+-]*\.gguf))?", re.ASCII)
_SHARD_NUMBER = re.compile(r"-\d{5}(?=-of-\d{5}\.)")
_SECOND_COPY = "consolidated*"  # Mistral's repositories hold the weights again, under Mistral's own names
_FILE_SUFFIXES = (".safetensors", ".json", ".mnn", ".gguf", ".onnx", ".bin", ".pt", ".pth", ".ckpt", ".npz")
_HUB_FILES = [
    *("*.safetensors", "*.safetensors.index.json", "config.json", "generation_config.json"),
    *("quantize_config.json", "quant_config.json", "chat_template.jinja"),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
]

ConfigCheck = Callable[[Path], object]


def locate(name_or_path: str | os.PathLike[str], check_config: ConfigCheck | None = None) -> Path:
    """Returns a local file or folder as it is, and downloads a hub name such as "timm/resnet18.a1_in1k".

    One GGUF file of a repository is named as "owner/model/file.gguf".

    Args:
        check_config: Is given a folder with a hub checkpoint's `config.json`, before any weights are
            downloaded. It raises if the model is of no use.
    """
    path = Path(name_or_path).expanduser()
    if name_or_path and path.exists():
        return path
    match = _HUB_NAME.fullmatch(name_or_path) if isinstance(name_or_path, str) else None
    if match and Path(match[1]).suffix.lower() not in _FILE_SUFFIXES and not Path(match[1]).parent.exists():
        return _download_gguf(match[1], match[2]) if match[2] else _download(match[1], check_config)
    raise FileNotFoundError(
        f"{os.fspath(name_or_path)!r}: no such file or folder. Check the path. A hub name has the form "
        "owner/model, where no local folder is called owner."
    )


def _ask_hub(function: str, name: str, **options: Any) -> Any:
    try:
        import huggingface_hub
    except ImportError as error:
        raise ImportError(
            f"{name!r} is no local path, and downloading it needs `pip install 'mnnjax[hub]'`."
        ) from error
    try:
        return getattr(huggingface_hub, function)(name, **options)
    except Exception as error:  # the client passes on the errors of whichever HTTP library it uses
        reason = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{name!r} is no local path, and the Hugging Face hub did not provide it ({reason}). Check the "
            "name and the connection; a gated model needs `hf auth login`."
        ) from error


def _download_gguf(name: str, file: str) -> Path:
    path = Path(_ask_hub("snapshot_download", name, allow_patterns=_SHARD_NUMBER.sub("-*", file)), file)
    if not path.is_file():
        raise FileNotFoundError(f"{name!r} on the Hugging Face hub has no file {file!r}. Check the name.")
    return path


def only_gguf(name: str, files: Iterable[str]) -> str | None:
    """The GGUF model among the files of a folder or a repository, if there is one. Several are refused."""
    models = sorted({_SHARD_NUMBER.sub("-00001", file) for file in files if file.endswith(".gguf")})
    if len(models) > 1:
        raise ValueError(f"{name} holds several GGUF files: {models}. Name one, as in {name}/{models[0]}.")
    return models[0] if models else None


def _check_before_download(name: str, check_config: ConfigCheck) -> None:
    folder = Path(_ask_hub("snapshot_download", name, allow_patterns="config.json"))
    if any(folder.glob("*.safetensors")) or not (folder / "config.json").is_file():
        return  # Cached weights must open offline, where the files cannot be listed.
    # A GGUF file has settings of its own, which may differ from a config.json beside it.
    if fnmatch.filter(_ask_hub("list_repo_files", name), "*.safetensors"):
        check_config(folder)


def _download(name: str, check_config: ConfigCheck | None) -> Path:
    if check_config:
        _check_before_download(name, check_config)
    download = functools.partial(_ask_hub, "snapshot_download", name, allow_patterns=_HUB_FILES)
    folder = Path(download(ignore_patterns=["*/*", _SECOND_COPY]))
    if any(folder.glob("*.safetensors")):
        return folder
    files = _ask_hub("list_repo_files", name)
    weights = fnmatch.filter(files, "*.safetensors")
    if weights and weights == fnmatch.filter(weights, _SECOND_COPY):  # it is the only copy
        return Path(download(ignore_patterns="*/*"))
    file = only_gguf(name, files)
    return _download_gguf(name, file) if file else folder


def all_shards(source: Source) -> list[Source]:
    """Every file of a set named like "model-00001-of-00003.gguf", given any one of them."""
    match = re.fullmatch(r"(.*-)\d{5}(-of-(\d{5})\.\w+)", source.path.name)
    if not match or int(match[3]) < 2:
        return [source]
    return [source.beside(f"{match[1]}{index + 1:05}{match[2]}") for index in range(int(match[3]))]
