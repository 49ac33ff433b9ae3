"""Finds the table in a CSV file however a spreadsheet saved it, and reads its cells as numbers and flags."""

import io
import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import webencodings

from hpsearch.config.files import read_bytes
from hpsearch.core.errors import InputError

_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 20
_LARGEST_FILE, _MOST_CELLS, _MOST_COLUMNS = 2**28, 10**8, 2**14
_NO_BREAK_SPACE = "\udca0"  # in Windows' code pages; French spreadsheets put it between thousands
_UNKNOWN = {"", "nan", "na", "n/a", "#n/a", "null", "-"}
_FLAGS = dict.fromkeys(("true", "yes", "y", "1", "1.0"), True) | dict.fromkeys(("false", "no", "n", "0", "0.0"), False)


@dataclass(frozen=True)
class Row:
    """A row's cells by column name. An empty or absent cell reads as None, and a bad one raises InputError."""

    cells: list[str]
    columns: dict[str, int]
    decimal_commas: bool  # possible if the delimiter is not a comma
    decimal_marks: Callable[[int], set[str]]  # those that some cell of a column has beyond doubt

    def text(self, column: str) -> str | None:
        index = self.columns.get(column, len(self.cells))
        text = _trimmed(self.cells[index]) if index < len(self.cells) else ""
        return None if text.lower() in _UNKNOWN else text

    def flag(self, column: str) -> bool | None:
        if (text := self.text(column)) is None:
            return None
        if text.lower() not in _FLAGS:
            raise InputError(f"{column}={text} is not allowed: it must be true or false")
        return _FLAGS[text.lower()]

    def whole(self, column: str, least: int = 1, most: int = 2**24) -> int | None:
        value = self.number(column, whole=True)
        if value is not None and not least <= value <= most:
            raise InputError(f"{column}={self.text(column)} is not allowed: it must lie between {least} and {most}")
        return None if value is None else int(value)

    def required(self, column: str, most: int = 2**24) -> int:
        if (value := self.whole(column, most=most)) is None:
            raise InputError(f"{column} is empty")
        return value

    def positive(self, column: str) -> float | None:
        value = self.number(column)
        if value is not None and value <= 0:
            raise InputError(f"{column}={self.text(column)} is not allowed: it must be above 0")
        return value

    def number(self, column: str, whole: bool = False) -> float | None:
        if (text := self.text(column)) is None:
            return None
        by_mark = _readings(text, ".," if self.decimal_commas else ".")
        readings = {value for value in by_mark.values() if value.is_integer() or not whole}
        if len(readings) > 1:  # 1.234 is a fraction in a column that also has 0.567
            readings = {by_mark[mark] for mark in self.decimal_marks(self.columns[column])} or readings
        if len(readings) > 1:
            raise InputError(
                f"{column}={text} could be {min(readings):g} or {max(readings):g}: remove any thousands separator"
            )
        if not readings:
            raise InputError(f"{column}={text} is not allowed: it must be a {'whole ' if whole else ''}number")
        return readings.pop()


@dataclass(frozen=True)
class Sheet:
    header: list[str]
    rows: list[Row]

    @property
    def names(self) -> list[str]:
        return [column_name(cell) for cell in self.header]


Required = Collection[str] | Callable[[Collection[str]], Collection[str]]  # or a function of the header


def read_sheet(path: Path, columns: Required, aliases: Mapping[str, str] | None = None) -> Sheet:
    """Reads a CSV whose header is the first row that names two of the required columns. Blank rows are dropped."""
    required_by = columns if callable(columns) else lambda names: columns
    try:  # cells are only copied, so bytes that are not UTF-8 are kept as they are
        text = str(webencodings.decode(read_bytes(path, _LARGEST_FILE), "utf-8", errors="surrogateescape")[0])
    except UnicodeDecodeError as error:
        raise InputError(f"{path} starts as UTF-16, but is damaged at byte {error.start:,}: {error.reason}.") from None
    for delimiter in filter(text.__contains__, _DELIMITERS):
        try:
            lines = [cells for cells in _records(text, delimiter) if any(map(_trimmed, cells))]
        except ValueError as error:
            raise InputError(f"{path} cannot be read as CSV: {str(error).strip()}.") from None
        for at, header in enumerate(lines[:_MOST_TITLE_ROWS]):
            names = [(aliases or {}).get(name, name) for name in map(column_name, header)]
            if len(set(names) & set(required := required_by(names))) > 1:
                if missing := [column for column in required if column not in names]:
                    raise InputError(f"{path} lacks these columns: {', '.join(missing)}.")
                if repeated := [name for name in names if name and names.count(name) > 1]:
                    raise InputError(f"{path} has the column {repeated[0]} twice.")
                places, body = {name: index for index, name in enumerate(names)}, lines[at + 1 :]
                marks = cache(partial(_decimal_marks, body))
                return Sheet(header, [Row(cells, places, delimiter != ",", marks) for cells in body])
    raise InputError(f"{path} has no header row. It needs the columns {', '.join(required_by(()))}.")


def column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", _trimmed(cell).lower())


def _trimmed(cell: str) -> str:
    # After a non-ASCII byte, this byte may be half of a character.
    return re.sub(f"(?<![^ -~]){_NO_BREAK_SPACE}", " ", cell).strip()


def _records(text: str, delimiter: str) -> list[list[str]]:
    """Returns every row as text. Rows may differ in length, because of titles and stray cells."""
    import pandas as pd  # slow to import, and only this needs it here

    lines = re.split(r"[\r\n]+", text)
    unbroken = re.split(r"[\r\n]+", re.sub(r'"[^"]*"', "", text))  # a quoted cell may span lines
    width = 1 + max(line.count(delimiter) for line in lines + unbroken)
    if width > _MOST_COLUMNS or width * len(lines) > _MOST_CELLS:
        raise ValueError(f"it is beyond the limits of {_MOST_COLUMNS:,} columns and {_MOST_CELLS:,} cells")
    read = partial(pd.read_csv, sep=delimiter, names=range(width), dtype=object, na_filter=False, skipinitialspace=True)
    try:
        rows = read(io.StringIO(text, newline=""), engine="python").to_numpy()
        return [[cell for cell in row if isinstance(cell, str)] for row in rows]
    except pd.errors.ParserError:  # an unclosed quote must affect only its own line, and not swallow the next
        opened, mark = r' *+"(?:[^"]|"")*+', re.escape(delimiter)
        is_open = re.compile(rf'(?:(?:{opened}"|(?! *"))[^{mark}]*+{mark})*+{opened}').fullmatch
        closed = "\n".join(f'{line}"' if is_open(line) else line for line in lines)
        rows = read(io.StringIO(closed), engine="c", encoding_errors="surrogateescape").to_numpy()
        return [row[: max((at + 1 for at, cell in enumerate(row) if cell), default=0)] for row in rows.tolist()]


def _decimal_marks(rows: list[list[str]], column: int) -> set[str]:
    readings = (_readings(_trimmed(cells[column]), ".,") for cells in rows if column < len(cells))
    return {mark for by_mark in readings if len(by_mark) == 1 for mark in by_mark}


def _readings(text: str, marks: str) -> dict[str, float]:
    """The number that the text is under each of these decimal marks, if it is one."""
    return {mark: value for mark in marks if (value := _read(text, mark)) is not None}


def _read(text: str, decimal: str) -> float | None:
    group = "," if decimal == "." else "."
    if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}([{group}\s']\d{{3}})+([{decimal}]\d*)?", text):
        text = re.sub(rf"[{group}\s']", "", text)
    try:
        value = float(text.replace(decimal, ".")) if group not in text else math.nan
    except ValueError:
        return None
    return value if math.isfinite(value) else None
