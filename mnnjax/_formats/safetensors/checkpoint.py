"""The tensors of a safetensors checkpoint: one file, a set of shards, or a folder that holds either."""

import json
import os
import re
from pathlib import Path

from mnnjax._formats.checked_file import Source, Tensor
from mnnjax._formats.locating import all_shards
from mnnjax._formats.safetensors.file_layout import read_header

_INDEX = ".safetensors.index.json"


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
