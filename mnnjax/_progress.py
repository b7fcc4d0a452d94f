"""The progress bar of long calls and commands."""

import html
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

import rich.markup
from rich.console import Console
from rich.progress import Progress

T = TypeVar("T")


def _track_in_notebook(items: Iterable[T], description: str) -> Iterator[T]:
    from IPython.display import display

    handle = display({}, raw=True, display_id=True)
    for done, item in enumerate(items):
        amount = f'value="{done}" max="{len(items)}"' if isinstance(items, Sized) else ""
        bar = f"<pre>{html.escape(description)} <progress {amount}></progress></pre>"
        handle.update({"text/html": bar}, raw=True)
        yield item
    handle.update({"text/html": ""}, raw=True)


def track(items: Iterable[T], description: str) -> Iterator[T]:
    """Yields the items under a bar, on a terminal's stderr or in a notebook, that goes when they end.

    It is redrawn only between items, so that it disturbs no timing.
    """
    console = Console(stderr=True)
    if console.is_jupyter:
        yield from _track_in_notebook(items, description)
        return
    quiet = not console.is_terminal
    with Progress(
        console=console, transient=True, redirect_stdout=False, auto_refresh=False, disable=quiet
    ) as bar:
        yield from bar.track(items, description=rich.markup.escape(description))
