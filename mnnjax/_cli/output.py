"""The tables and reports that the commands share."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from mnnjax._ops.resource import format_bytes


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


def print_compressed(output: Path, size: int, original_size: int, loss: str) -> None:
    """The report of `mnnjax compress`. Sizes are in bytes, and `loss` is a line on the change in outputs."""
    print(f"Wrote {output}: {format_bytes(size)}, from {format_bytes(original_size)}.\n{loss}")
