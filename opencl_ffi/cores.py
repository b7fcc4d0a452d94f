"""How many threads this process may keep busy."""

import contextlib
import math
import os
import pathlib

from opencl_ffi.errors import DeviceError


def _quota(groups: pathlib.Path, membership: pathlib.Path) -> float:
    """The cores' worth of time that Linux's control groups allow, as `docker run --cpus` sets it."""
    quota = math.inf
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, own = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        path = pathlib.Path(own.lstrip("/"))
        for group in (path, *path.parents):  # a container may see its own group as the root
            with contextlib.suppress(OSError, ValueError):  # no limit is "max", or -1
                text = " ".join((groups / controllers / group / name).read_text() for name in files)
                allowed, period = map(int, text.split())
                quota = min(quota, allowed / period) if allowed > 0 else quota
    return quota


def usable_cores() -> int:
    """The least of the process's affinity, its CPU quota and OPENCL_FFI_THREADS."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    wanted = os.environ.get("OPENCL_FFI_THREADS") or str(cores)
    if not wanted.isdecimal() or int(wanted) == 0:
        raise DeviceError(f"OPENCL_FFI_THREADS={wanted!r} must be a whole number from 1 up, or unset.")
    quota = _quota(pathlib.Path("/sys/fs/cgroup"), pathlib.Path("/proc/self/cgroup"))
    return math.ceil(min(cores, int(wanted), quota))
