"""Replaces a file in one step, through a draft beside it.

Each draft has a lock file, which the system releases however the writer ends. So a draft whose lock
is free was abandoned, and the next write in that folder removes it.
"""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import lock_descriptor

_PREFIX, _ID_DIGITS = ".mnnjax-", 16


def _remove(lock: Path) -> None:
    with contextlib.suppress(OSError):  # a read-only disk, or another user's files
        lock.with_suffix(".tmp").unlink(missing_ok=True)
        lock.unlink(missing_ok=True)


def _remove_dead_drafts(folder: Path) -> None:
    found = folder.glob(_PREFIX + "[0-9a-f]" * _ID_DIGITS + ".*")
    for lock in {path.with_suffix(".lock") for path in found}:
        with contextlib.suppress(OSError):
            if not lock.is_symlink():
                with lock.open("a+b") as stream:
                    if lock_descriptor(stream.fileno(), blocking=False):
                        _remove(lock)


@contextlib.contextmanager
def _claimed_draft(folder: Path) -> Iterator[Path]:
    while True:
        lock = folder / f"{_PREFIX}{secrets.token_hex(_ID_DIGITS // 2)}.lock"
        try:
            with lock.open("xb") as stream:
                with contextlib.suppress(OSError):  # where nothing can be locked, nothing is removed
                    lock_descriptor(stream.fileno())
                if lock.exists():  # Otherwise another writer removed it before it was locked.
                    yield lock.with_suffix(".tmp")
                    return
        finally:
            _remove(lock)


@contextlib.contextmanager
def _draft_of(op: str, path: Path) -> Iterator[tuple[Path, Path]]:
    """Yields the file that `path` leads to, and a free name beside it."""
    target = path.resolve()  # a link stays a link
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{op}: the folder {path.parent} does not exist. Create it first.")
    if target.exists() and not target.is_file():
        raise ValueError(f"{op}: {path} is not a regular file. Pass the name of the file to write.")
    try:
        _remove_dead_drafts(target.parent)
        with _claimed_draft(target.parent) as draft:
            yield target, draft
    except OSError as error:
        if error.errno is None:
            raise
        # The draft's name would mean nothing to the caller.
        raise OSError(error.errno, f"{op}: {error.strerror} in {target.parent}", str(path)) from None


def check_writable(op: str, path: Path) -> None:
    """Fails as `replacing` would at its start, so that long work need not come first."""
    with _draft_of(op, path):
        pass


@contextlib.contextmanager
def replacing(op: str, path: Path) -> Iterator[Path]:
    """Yields an empty draft, which takes the place of `path` if the block ends without an error."""
    with _draft_of(op, path) as (target, draft):
        with draft.open("xb") as stream:
            if target.exists():  # no more readable than the old file, while it is written
                draft.chmod(target.stat().st_mode | 0o600)
            yield draft
            os.fsync(stream.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
