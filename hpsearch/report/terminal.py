"""Prints sentences, tables and numbers, and shows that long work is going on."""

import re
import shutil
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn, track
from rich.table import Table

WARNING = "Warning: "
_IN_A_LOG = 120  # columns
_is_muted = ContextVar("is_muted", default=False)
_Item = TypeVar("_Item")


def console() -> Console:
    """Users' text stays text: nothing in it is read as markup."""
    return Console(markup=False, highlight=False, emoji=False, width=columns())


def columns() -> int:
    """The value of COLUMNS, or else the terminal's width, or else a width that suits a log."""
    return shutil.get_terminal_size((_IN_A_LOG, 0)).columns


@contextmanager
def muted(is_muted: bool = True) -> Iterator[None]:
    """Nothing is printed meanwhile, except for spinners, which leave no trace."""
    token = _is_muted.set(is_muted)
    try:
        yield
    finally:
        _is_muted.reset(token)


def say(text: str = "", style: str | None = None) -> None:
    show(wrapped(text, columns()), style)


def show(text: object, style: str | None = None) -> None:
    """Prints it as it is, with no line broken."""
    if not _is_muted.get():
        console().print(text, style=style, soft_wrap=not isinstance(text, Table))


def wrapped(text: str, width: int) -> str:
    """Indented lines, paths and commands stay whole, so that they can be copied."""

    def fill(line: str) -> str:
        prose, command = re.split(r"(?=\bhpsearch (?:--|\S+=))|$", line, maxsplit=1)
        lines = textwrap.wrap(prose, width, break_long_words=False, break_on_hyphens=False)
        return "\n".join([*lines, *[f"  {command}"] * bool(command)])

    return "\n".join(line if line.startswith(" ") else fill(line) for line in text.split("\n"))


def show_table(headers: Sequence[str], rows: Iterable[Sequence[str]], left: int = 0) -> None:
    """The first `left` columns hold text, and the rest hold numbers."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index < left else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    show(table)


def show_files(paths: Iterable[Path]) -> None:
    say("Files written:")
    for path in paths:
        say(f"  {path}")


@contextmanager
def working(task: str) -> Iterator[None]:
    """A terminal shows a spinner and the time spent, for work whose length is not known beforehand."""
    columns, out = (SpinnerColumn(), TextColumn(task, markup=False), TimeElapsedColumn()), console()
    with Progress(*columns, console=out, transient=True, disable=not out.is_terminal) as progress:
        progress.add_task(task)
        yield


def with_progress(items: Sequence[_Item], task: str) -> Iterable[_Item]:
    """A terminal shows a bar and the time left."""
    out = console()
    return track(items, task, console=out, transient=True, disable=not out.is_terminal)


def figure(value: float) -> str:
    """A number with three or four digits, and never an exponent."""
    return f"{value:z,.{sum(abs(value) < limit for limit in (10, 100, 1000))}f}"
