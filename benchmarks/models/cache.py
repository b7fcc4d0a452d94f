"""Files that are slow to make and do not change from run to run: the peers' models, and right results."""

import hashlib
import os
import pathlib
import tempfile

import numpy as np
import platformdirs

FOLDER = platformdirs.user_cache_path("mnnjax-benchmarks")


def digest(*parts):
    """A short name for bytes or arrays. A file's name holds that of everything it is made from."""
    summed = hashlib.sha256()
    for part in parts:
        summed.update(part if isinstance(part, bytes) else np.ascontiguousarray(part).view(np.uint8))
    return summed.hexdigest()[:10]


def source_digest(*modules):
    return digest(*(pathlib.Path(module.__file__).read_bytes() for module in modules))


def file(name, write):
    """The path of a file, which `write(path)` makes if it is missing."""
    path = FOLDER / name
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as drafts:
            write(pathlib.Path(drafts, name))
            os.replace(pathlib.Path(drafts, name), path)
    return path


def array(name, compute):
    return np.load(file(f"{name}.npy", lambda path: np.save(path, compute())))
