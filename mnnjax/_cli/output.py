"""The tables and reports that the commands share."""

import importlib.metadata
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from mnnjax._ops.resource import format_bytes


def installed_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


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
    if not console.is_terminal:  # Each row stays on one line, for grep.
        console.width = 10_000
    console.print(table)


def print_compressed(output: Path, size: int, original_size: int, loss: str) -> None:
    """Prints the report of `mnnjax compress`. Sizes are in bytes, and `loss` says how the outputs moved."""
    print(f"Wrote {output}: {format_bytes(size)}, from {format_bytes(original_size)}.\n{loss}")
