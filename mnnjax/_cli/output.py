"""Tables and progress bars that the commands share."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text

Item = TypeVar("Item")


def plain_text(value: str) -> Text:
    """Keeps a name from being taken as markup or as terminal codes."""
    return Text(value if value.isprintable() else repr(value))


def print_table(titles: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[str] = ()) -> None:
    table = Table(box=None, pad_edge=False)
    for title in titles:
        table.add_column(title, justify="right" if title in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(plain_text, row))
    console = Console(highlight=False)
    if not console.is_terminal:  # one line a row, for grep
        console.width = 10_000
    console.print(table)


def progress(items: Sequence[Item], description: str) -> Iterable[Item]:
    """A bar on stderr. It is drawn rarely, so that it does not disturb timings."""
    console = Console(stderr=True)
    quiet = not console.is_terminal
    return track(items, description, console=console, transient=True, auto_refresh=False, disable=quiet)
