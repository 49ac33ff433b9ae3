"""Reads a CSV of requests: when each arrives, and its lengths."""

from datetime import UTC, datetime
from pathlib import Path

from hpsearch.config.spreadsheet import Row, read_sheet
from hpsearch.core.errors import InputError
from hpsearch.core.traffic import Request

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
    start, end = (pick(request.arrival for request in requests) for pick in (min, max))
    has_unit = any(name.endswith(("_s", "_ms")) for name in set(sheet.names) & {*_SECONDS, *_MILLISECONDS})
    if not has_unit and start < end < _EARLIEST and all(float(one.arrival).is_integer() for one in requests):
        notes.append(
            f"Warning: the arrivals in {path} are whole numbers without a unit, and were read as seconds. Name their "
            "column arrival_ms if they are milliseconds, and otherwise arrival_s."
        )
    return tuple(sorted((one._replace(arrival=one.arrival - start) for one in requests), key=lambda one: one.arrival))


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
