"""Writing a CSV that a spreadsheet shows as it is."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from hpsearch.core.files import write_atomically

Row = Mapping[str, object]


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows({column: _cell(value) for column, value in row.items()} for row in rows)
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
