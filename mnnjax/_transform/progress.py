"""A progress bar on standard error."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

T = TypeVar("T")


def track(items: Iterable[T], description: str) -> Iterator[T]:
    """Yields the items under a bar that goes when they end. Logs and saved notebooks get none."""
    console = Console(stderr=True, force_jupyter=False)
    with Progress(
        console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as bar:
        yield from bar.track(items, description=description)
