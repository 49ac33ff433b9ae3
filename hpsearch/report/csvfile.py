"""Writing a CSV that a spreadsheet shows as it is, and reading it back."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd

from hpsearch.core.files import write_atomically


def read_rows(path: Path) -> list[dict[str, str]]:
    """Reads every cell as text."""
    table = pd.read_csv(path, dtype=str, keep_default_na=False, encoding="utf-8-sig", encoding_errors="surrogateescape")
    return [dict(zip(table.columns, row, strict=True)) for row in table.to_numpy()]


def write_table(path: Path, table: pd.DataFrame) -> None:
    write_rows(path, list(table.columns), table.to_numpy())


def write_rows(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    cells = pd.DataFrame([[_cell(value) for value in row] for row in (header, *rows)], dtype=object)
    write_atomically(path, cells.to_csv(header=False, index=False, lineterminator="\n"))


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
