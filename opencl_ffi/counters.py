"""Running counts of what the devices have done."""

import collections
import dataclasses
import threading
from collections.abc import Callable


@dataclasses.dataclass(frozen=True)
class Stats:
    """Totals since the process began.

    Kernels inside XLA's own program run unseen, so each counts as one launch when it is compiled.
    """

    launches: int
    builds: int
    uploaded_bytes: int


_counts: collections.Counter[str] = collections.Counter()
_lock = threading.Lock()
launch_counters: list[Callable[[], int]] = []  # These count the launches made without Python.


def count(name: str, amount: int = 1) -> None:
    with _lock:
        _counts[name] += amount


def stats() -> Stats:
    """The counts so far. JAX runs ahead, so wait for a result before counting its launches."""
    launches = _counts["launches"] + sum(counter() for counter in launch_counters)
    return Stats(launches, _counts["builds"], _counts["uploaded_bytes"])
