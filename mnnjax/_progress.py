"""Shows how far a long job has come, and the time that it still needs."""

import contextlib
import datetime
import html
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from time import monotonic
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

T = TypeVar("T")
Show = Callable[[int, str], None]  # It takes the number of items done, and the text beside the bar.

_SECONDS_PER_LINE = 10


@contextlib.contextmanager
def _terminal_bar(description: str, total: int | None) -> Iterator[Show]:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[status]}")
    options = {"transient": True, "redirect_stdout": False, "auto_refresh": False}
    with Progress(*columns, console=Console(stderr=True), **options) as bar:  # type: ignore[arg-type]
        task = bar.add_task(description, total=total, status="")
        yield lambda done, status: bar.update(task, completed=done, status=status, refresh=True)


@contextlib.contextmanager
def _notebook_bar(description: str, total: int | None) -> Iterator[Show]:
    from IPython.display import display

    def show(done: int, status: str) -> None:
        amount = f'value="{done}" max="{total}"' if total else ""
        bar = f"<pre>{html.escape(description)} <progress {amount}></progress> {status}</pre>"
        handle.update({"text/html": bar}, raw=True)

    handle = display({}, raw=True, display_id=True)
    yield show
    handle.update({"text/html": ""}, raw=True)


@contextlib.contextmanager
def _log_lines(description: str, total: int | None) -> Iterator[Show]:
    last_line = monotonic()

    def show(done: int, status: str) -> None:
        nonlocal last_line
        if monotonic() - last_line >= _SECONDS_PER_LINE:
            print(f"{description}: {status}", file=sys.stderr, flush=True)
            last_line = monotonic()

    yield show


def _status(done: int, total: int | None, seconds: float) -> str:
    if not total:
        return f"{done} done"
    if not 0 < done < total:
        return f"{done} of {total}"
    left = datetime.timedelta(seconds=round(seconds / done * (total - done)))
    return f"{done} of {total}, {left} left"


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yields the items, and shows how many are done and the time left.

    A terminal or a notebook gets a bar, which goes when the items end. A pipe or a log gets a line on stderr
    every ten seconds, so a short job prints nothing. Both are drawn only between items, and so disturb no
    timing. `total` is the number of items, for those that have no length.
    """
    console, total = Console(stderr=True), total or operator.length_hint(items) or None
    if console.is_jupyter:
        display = _notebook_bar
    elif console.is_terminal:
        display = _terminal_bar
    else:
        display = _log_lines
    start = monotonic()
    with display(description, total) as show:
        for done, item in enumerate(items):
            show(done, _status(done, total, monotonic() - start))
            yield item
