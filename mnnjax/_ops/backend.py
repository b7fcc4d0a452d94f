"""Turns the `backend` argument of an op into its placement."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Literal, get_args

from mnnjax._ops.op import Op
from mnnjax._ops.policy import Placement, place, usable_device
from mnnjax._ops.target import current_target
from opencl_ffi import DeviceError

Backend = Literal["auto", "reference", "opencl"]

_is_left_open = contextvars.ContextVar("is_left_open", default=False)


def check_backend(op: str, backend: object) -> None:
    if backend not in get_args(Backend):
        raise ValueError(f'{op}: backend={backend!r} must be "auto", "reference" or "opencl".')


@contextlib.contextmanager
def left_open() -> Iterator[None]:
    """While tracing ops that a caller may run together, "auto" takes the current device for now."""
    token = _is_left_open.set(True)
    try:
        yield
    finally:
        _is_left_open.reset(token)


def choose(op: Op, backend: str) -> Placement:
    target = current_target(backend)
    if backend != "auto":
        device = usable_device(op, target) if backend == "opencl" else None
        return Placement(device, False, f'backend="{backend}" was asked for')
    if _is_left_open.get():
        with contextlib.suppress(DeviceError):
            reason = "it may run in one call with its neighbours"
            return Placement(usable_device(op, target), True, reason, is_open=True)
    return place(op, target)
