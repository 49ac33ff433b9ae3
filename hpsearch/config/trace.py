"""Reads a CSV of requests: when each arrives, and its lengths."""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path

from hpsearch.config.spreadsheet import Row, read_sheet
from hpsearch.core.errors import InputError
from hpsearch.core.traffic import Request
from hpsearch.core.units import counted

COLUMNS = ("arrival_s", "input_len", "output_len")
_SECONDS = ("arrival_s", "arrival_time_s", "arrival_time", "arrival", "arrived_at", "time_s", "time", "timestamp")
_MILLISECONDS = ("arrival_ms", "arrival_time_ms", "time_ms", "timestamp_ms")
_INPUTS = (
    "input_length",
    "input_tokens",
    "prompt_len",
    "prompt_tokens",
    "num_prefill_tokens",
    "contexttokens",
    "request_tokens",
)
_OUTPUTS = (
    "output_length",
    "output_tokens",
    "completion_tokens",
    "num_decode_tokens",
    "generatedtokens",
    "response_tokens",
)
ALIASES = dict.fromkeys((*_SECONDS, *_MILLISECONDS), "arrival_s")
ALIASES |= dict.fromkeys(_INPUTS, "input_len") | dict.fromkeys(_OUTPUTS, "output_len")
_EARLIEST, _LATEST = 1e9, 1e11  # the range of dates in seconds since 1970; a larger number must be in a smaller unit
_FIRST_DAY, _LAST_DAY, _MOST_DAYS = 36526, 73051, 100  # a spreadsheet's numbers for the years 2000 to 2100
_MANY_TIES = 0.25  # the fraction of requests that arrive together with an earlier one
_FINE = 0.05  # seconds; times that are rounded to less make no burst that matters


def read_trace(path: Path, notes: list[str]) -> tuple[Request, ...]:
    """Returns the requests in order of arrival, with the first at time 0."""
    sheet = read_sheet(path, COLUMNS, ALIASES)
    unit = 0.001 if set(sheet.names) & set(_MILLISECONDS) else 1
    requests, empty = [], 0
    for number, row in enumerate(sheet.rows, 1):
        try:
            arrival, lengths = (
                _arrival(row, unit),
                [row.whole(column, least=0) for column in ("input_len", "output_len")],
            )
            if None in lengths:
                raise InputError("a length is empty")
        except InputError as error:
            raise InputError(f"{path}, request {number}: {error}.") from None
        if lengths[0] and lengths[1]:
            requests.append(Request(arrival, lengths[0], lengths[1]))
        else:
            empty += 1
    if not requests:
        raise InputError(f"{path} has no request with tokens both in and out.")
    if len({":" in (row.text("arrival_s") or "") for row in sheet.rows}) > 1:
        raise InputError(f"{path} has both seconds and dates for its arrivals. Use one of them.")
    if empty:
        notes.append(f"Left out: {empty:,} of the trace's requests, which have no tokens in or none out.")
    requests.sort(key=lambda one: one.arrival)
    arrivals = [one.arrival for one in requests]
    if not any(name.endswith(("_s", "_ms")) for name in set(sheet.names) & {*_SECONDS, *_MILLISECONDS}):
        notes += _doubts_about_the_unit(arrivals, path)
    notes += _doubts_about_rounding(arrivals, path)
    return tuple(one._replace(arrival=one.arrival - arrivals[0]) for one in requests)


def _doubts_about_the_unit(arrivals: list[float], path: Path) -> Iterator[str]:
    start, end = arrivals[0], arrivals[-1]
    if _FIRST_DAY <= start < end <= min(start + _MOST_DAYS, _LAST_DAY):
        raise InputError(
            f"The arrivals in {path}, such as {start}, could be seconds or a spreadsheet's numbers for dates. Save "
            "dates as in 2025-01-31 23:59:59.5, or name the column arrival_s if these are seconds."
        )
    if start < end < _EARLIEST and all(float(one).is_integer() for one in arrivals):
        yield (
            f"Warning: the arrivals in {path} are whole numbers without a unit, and were read as seconds. Name their "
            "column arrival_ms if they are milliseconds, and otherwise arrival_s."
        )


def _doubts_about_rounding(arrivals: list[float], path: Path) -> Iterator[str]:
    """A column of zeros is not doubted, since it asks for all requests at once."""
    counts = Counter(arrivals)
    is_coarse = any(arrivals) and all(later - earlier > _FINE for earlier, later in pairwise(counts))
    if is_coarse and len(counts) < (1 - _MANY_TIES) * len(arrivals):
        yield (
            f"Warning: the {len(arrivals):,} requests in {path} have only {counted(len(counts), 'arrival time')}, and "
            f"up to {max(counts.values()):,} arrive at once. If the times were rounded, these bursts are not real and "
            "may cost many GPUs. Export the times to the millisecond."
        )


def _arrival(row: Row, unit: float) -> float:
    text = row.text("arrival_s")
    if text is None:
        raise InputError("its arrival is empty")
    if ":" in text:
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            raise InputError(f"{text} is neither seconds nor a date as in 2025-01-31 23:59:59.5") from None
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    seconds = (row.number("arrival_s") or 0) * unit
    if seconds > _LATEST:
        raise InputError(f"{text} is too large for a time in seconds. For milliseconds, name the column arrival_ms")
    return seconds
