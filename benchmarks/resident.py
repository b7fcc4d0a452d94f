"""This process's resident memory, as Linux counts it: mapped files are included."""

import pathlib
import re


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[0])


def now() -> int:
    return _status_bytes("VmRSS")


def peak() -> int:
    return _status_bytes("VmHWM")


def reset_peak() -> None:
    pathlib.Path("/proc/self/clear_refs").write_text("5")
