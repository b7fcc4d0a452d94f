"""A progress bar on standard error."""

from collections.abc import Iterable
from typing import TypeVar

import rich.console
import rich.progress

T = TypeVar("T")


def track(items: Iterable[T], description: str) -> Iterable[T]:
    """Yields the items under a bar that goes when they end. Logs and saved notebooks get none."""
    console = rich.console.Console(stderr=True, force_jupyter=False)
    return rich.progress.track(
        items, description, console=console, transient=True, disable=not console.is_terminal
    )
