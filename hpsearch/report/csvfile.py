"""Writing a CSV that a spreadsheet shows as it is, and reading it back."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path

from hpsearch.core.files import write_atomically

Row = Mapping[str, object]


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    write_rows(path, columns, ([row.get(column) for column in columns] for row in rows))


def write_rows(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_cell, row) for row in chain([header], rows))
    write_atomically(path, text.getvalue())


def _cell(value: object) -> object:
    if isinstance(value, float):
        return float(f"{value:.6g}")
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) and not _is_number(value):
        return f"'{value}"  # or a spreadsheet would run it as a formula
    return value


def _is_number(text: str) -> bool:
    try:
        float(text.replace(",", "."))
    except ValueError:
        return False
    return True
