"""Expands Hydra's sweep syntax into the jobs of a --multirun."""

import itertools
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, QuotedString
from hydra.errors import HydraException

from hpsearch.config.arguments import CommandLine, Given
from hpsearch.config.compose import compose
from hpsearch.config.files import use_config_dir
from hpsearch.config.short_keys import full_key
from hpsearch.config.source import option_names
from hpsearch.core.errors import InputError

MOST_JOBS = 1000
_FUNCTION = re.compile(r"(range|choice|glob|interval|sort|shuffle|tag|int|float|str|bool)\(")
_NOT_A_NUMBER = re.compile(r"(?<![^,(])(\d+\.\d+0|0\d+)(?![^,)])")  # Hydra would read the version 0.20 as 0.2


class SweepJob(NamedTuple):
    given: Given
    swept: dict[str, object]  # by the key as it was typed


def sweep_jobs(line: CommandLine) -> list[SweepJob]:
    """Returns a job for every combination, the last key changing fastest.

    A file may add keys in hydra.sweeper.params.
    """
    use_config_dir(line.flags.config_dir, line.flags.config_path, has_own_names=True)
    first = line.given({key: values[0] for key, values in _sweeps(line).items()})
    filed = compose(first, for_sweep=True).hydra["sweeper"]["params"]
    typed = {key.lstrip("~") for key in first.values}
    added = {
        name: _as_text(text) for key, text in filed.items() if not {name := key.lstrip("+"), full_key(name)} & typed
    }
    line = CommandLine(line.flags, added | line.texts)
    sweeps = _sweeps(line)
    if math.prod(map(len, sweeps.values())) > MOST_JOBS:
        raise InputError(f"The sweep over {', '.join(sweeps)} has more than the limit of {MOST_JOBS:,} jobs.")
    combinations = (dict(zip(sweeps, values, strict=True)) for values in itertools.product(*sweeps.values()))
    return [SweepJob(line.given(swept, number), swept) for number, swept in enumerate(combinations)]


def sweep_hint(line: CommandLine, error: InputError) -> str:
    """Suggests --multirun if a refused value looks like a sweep."""
    for key, text in line.texts.items():
        if text and text in str(error) and (_FUNCTION.match(text) or re.fullmatch(r"[\w./-]+(,[\w./-]+)+", text)):
            return f"\nTo run a search for each value of {key}={text}, add --multirun."
    return ""


def _sweeps(line: CommandLine) -> dict[str, list[object]]:
    found = {key: _values(key, text) for key, text in line.texts.items() if text and not key.startswith("~")}
    return {key: values for key, values in found.items() if values}


def _values(key: str, text: str) -> list[object]:
    """Returns a sweep's values. The list is empty for a single value, or for text that Hydra cannot parse."""
    is_function = _FUNCTION.match(text)
    if not (is_function or "," in text):
        return []
    quoted = text if re.search(r"range\(|interval\(|sort\(|['\"]", text) else _NOT_A_NUMBER.sub(r"'\1'", text)
    try:
        override = OverridesParser.create().parse_override(f"key={quoted}")
        if not override.is_sweep_override():
            return []
        if not override.is_discrete_sweep():
            raise InputError(f"{key}={text} is not allowed: a sweep must list its values. Use choice() or range().")
        pattern = override.value()
        found: Iterable[object] = (
            pattern.filter([name for name in option_names(key.partition("@")[0]) if name != "unknown_gpu"])
            if isinstance(pattern, Glob)
            else override.sweep_iterator()
        )
        values = list({repr(one): one for one in map(_plain, itertools.islice(found, MOST_JOBS + 1))}.values())
    except (HydraException, ValueError, ArithmeticError) as error:
        if is_function:
            raise InputError(f"Cannot read the sweep {key}={text}: {str(error).partition(chr(10))[0]}.") from None
        return []
    if not values:
        raise InputError(f"{key}={text} is not allowed: it matches nothing. glob() takes the names that --list shows.")
    return values


def _plain(value: object) -> object:
    """Turns a parsed value back into the text that it would be outside a sweep."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, QuotedString):
        return value.text
    return None if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _as_text(value: object) -> str:
    return f"[{','.join(map(_as_text, value))}]" if isinstance(value, list) else str(value)
