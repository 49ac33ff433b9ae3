"""Writes docs/reference.md: python scripts/reference.py

The names, types, defaults and column lists come from the code. What each one means is written in scripts/glossary/.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from hpsearch.actions.predict import Prediction
from hpsearch.actions.predict_serving import ServingPrediction
from hpsearch.actions.scale import COMPARISON_COLUMNS, PRICED_COLUMNS
from hpsearch.config import legacy, trace
from hpsearch.config.files import options, read_yaml
from hpsearch.config.layouts import REQUIRED_COLUMNS, read_case
from hpsearch.config.numerics import LIBRARIES
from hpsearch.config.observations import observed_in
from hpsearch.config.serving_rows import SERVING_COLUMNS, read_benchmark
from hpsearch.config.settings import Settings
from hpsearch.config.short_keys import all_spellings, full_key
from hpsearch.config.source import option_names, shipped_defaults, usual_choices
from hpsearch.config.spreadsheet import Row
from hpsearch.config.trainers import COMMAND_KNOBS
from hpsearch.core import fields
from hpsearch.core.errors import InputError
from hpsearch.core.hardware import Device
from hpsearch.core.knobs import WITH_KEYS, Knob
from hpsearch.core.profile import Profile
from hpsearch.core.trial import Source, Status
from hpsearch.workloads.pretrain.view import OWN_COLUMNS, SCALING_COLUMNS, TrainingView
from hpsearch.workloads.serve.view import ServingView
from hpsearch.workloads.traffic.view import TrafficView

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
GLOSSARY = Path(__file__).with_name("glossary")
_HEAD = """# Reference

This page is generated, so do not edit it. Change the code or the descriptions in `scripts/glossary/`, and then run
`python scripts/reference.py`."""

_LONGEST_DEFAULT = 60  # characters. Only the regular expressions are longer
_HIDDEN_LIMIT = 10**6  # an upper limit this high only guards against absurd input
_NOT_KEYS = ("has_inference_settings",)
_PLAIN_TYPES = {bool: "`true`, `false`", str: "text", Path: "path", dict: "mapping", Any: "any"}
_NAMED_TYPES = {
    "time such as `0:30:00` or `2-00:00:00`": fields.Duration,
    "regular expression": fields.Pattern,
    "version such as `0.19`": fields.Release,
    "layout name": fields.LayoutName,
    "command line, list of arguments": fields.Words,
    "list of text": fields.Texts,
}

# The readers of a layouts file ask for some columns only for some models, so these rows cover each kind of model.
_RUN = {"gpu": "h100", "num_nodes": 1, "gpus_per_node": 8, "global_batch_size": 8, "mbs": 1, "seq_length": 512}
_RUN |= {"input_len": 8, "output_len": 8, "concurrency": 1, "step_time_s": 1}
_SHAPE = {"num_layers": 8, "hidden_size": 1024, "num_heads": 8}
_DECODERS = [_RUN | _SHAPE | {"family": family} for family in ("gpt", "deepseek_v3", "unknown")]
_ENCODER_DECODER = _RUN | _SHAPE | {"family": "t5"}


class GlossaryError(Exception):
    """The glossary and the code do not list the same names."""


@dataclass(frozen=True)
class Table:
    """What the code says about one kind of name. The glossary adds a last column with each name's meaning."""

    headings: Sequence[str]
    rows: Mapping[str, Sequence[str]]  # the cells of each name
    has_meanings: bool = False  # the code has the meanings too, so the glossary lists none


def page(glossary: Sequence[Mapping[str, Any]], tables: Mapping[str, Table]) -> str:
    _check([section for part in glossary for section in part["sections"]], tables)
    blocks = [_HEAD, "\n".join(map(_contents, glossary))]
    for part in glossary:
        blocks += [f"## {part['title']}", part["intro"]]
        for section in part["sections"]:
            blocks += [f"### {section['title']}", section.get("intro"), _markdown(section, tables[section["table"]])]
    return "\n\n".join(filter(None, blocks)) + "\n"


def read_glossary() -> list[dict[str, Any]]:
    return [read_yaml(GLOSSARY / name) for name in ("keys.yaml", "columns.yaml")]


def read_tables() -> dict[str, Table]:
    files, keys = output_files(), _keys()
    predictions = {"training": Prediction._fields, "serving": ServingPrediction._fields}
    unused = {key: [_code(key), f"It has no effect: {why}."] for key, why in legacy.UNUSED.items()}
    aliases = {name: [alias for alias, to in trace.ALIASES.items() if to == name != alias] for name in trace.COLUMNS}
    return {
        "groups": Table(["Group", "Values", "Default"], _groups()),
        "keys": Table(["Key", "Values", "Default"], {key: row for key, row in keys.items() if key not in unused}),
        "unused keys": Table(["Key", "Meaning"], unused, has_meanings=True),
        "files": _names("File", files),
        "columns": _by_column("Files", files),
        "sources": _names("Source", Source),
        "statuses": _names("Status", Status),
        "layouts": _layouts_columns(),
        "predictions": _by_column("Rows", predictions),
        "trace": Table(["Column", "Other names"], {name: [_code(name), _codes(one)] for name, one in aliases.items()}),
    }


def output_files() -> dict[str, Sequence[str]]:
    """Returns every column that each file can have, by the file's name without its node count."""
    files: dict[str, Sequence[str]] = {
        "final_summary": (*OWN_COLUMNS, TrainingView.cost_column),
        "failed_jobs": TrainingView.columns.failures,
        "candidates": TrainingView.columns.candidates,
        "scaling": (*SCALING_COLUMNS, *COMPARISON_COLUMNS, *PRICED_COLUMNS),
    }
    for name, view in (("inference", ServingView), ("serving", TrafficView)):
        files[f"{name}_summary"] = (*view.columns.summary, view.cost_column)
        files[f"{name}_failed_jobs"] = view.columns.failures
        files[f"{name}_candidates"] = view.columns.candidates
    return files


def _meanings(section: Mapping[str, Any]) -> dict[str, str]:
    prefix = f"{section['under']}." if "under" in section else ""
    return {prefix + name: meaning for name, meaning in section.get("meanings", {}).items()}


def _check(sections: Sequence[Mapping[str, Any]], tables: Mapping[str, Table]) -> None:
    problems = []
    for kind, table in tables.items():
        described = Counter(name for section in sections if section["table"] == kind for name in _meanings(section))
        needed = () if table.has_meanings else table.rows
        problems += [f"{name} ({kind}) has no description." for name in needed if not described[name]]
        problems += [f"{name} ({kind}) is described, but is not in the code." for name in described.keys() - needed]
        problems += [f"{name} ({kind}) is described twice." for name, count in described.items() if count > 1]
    if problems:
        raise GlossaryError("\n".join([*problems, "Correct the files in scripts/glossary/."]))


def _contents(part: Mapping[str, Any]) -> str:
    def link(titled: Mapping[str, Any]) -> str:
        return f"[{titled['title']}](#{titled['title'].lower().replace(' ', '-')})"

    return f"- **{link(part)}:** {', '.join(map(link, part['sections']))}"


def _markdown(section: Mapping[str, Any], table: Table) -> str:
    if table.has_meanings:
        headings, rows = table.headings, list(table.rows.values())
    else:
        headings = [*table.headings, "Meaning"]
        rows = [[*table.rows[name], meaning] for name, meaning in _meanings(section).items()]
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def _code(text: object) -> str:
    return f"`{text}`"


def _codes(texts: Iterable[object]) -> str:
    return ", ".join(map(_code, texts))


def _names(heading: str, names: Iterable[str]) -> Table:
    return Table([heading], {name: [_code(name)] for name in names})


def _by_column(heading: str, columns_of: Mapping[str, Iterable[str]]) -> Table:
    places = defaultdict[str, list[str]](list)
    for place, columns in columns_of.items():
        for column in columns:
            places[column].append(place)
    rows = {
        column: [_code(column), "all" if len(found) == len(columns_of) else ", ".join(found)]
        for column, found in places.items()
    }
    return Table(["Column", heading], rows)


def _groups() -> dict[str, list[str]]:
    def values(group: str, default: str) -> str:
        return "`FAMILY/SIZE`" if group == "search_config" else _codes(dict.fromkeys([default, *option_names(group)]))

    return {group: [_code(group), values(group, default), _code(default)] for group, default in usual_choices().items()}


def _keys() -> dict[str, list[str]]:
    defaults, rows = shipped_defaults(), {}
    for key, declared in _fields(Settings):
        if key not in _NOT_KEYS:
            rows[key] = _key_row(key, declared, _default(reduce(dict.__getitem__, key.split("."), defaults)))
    for key, declared in (*_fields(Device, "hardware."), *_fields(Profile, "engine.traits.")):
        default = "required" if declared.is_required() else _default(declared.get_default(call_default_factory=True))
        rows[key] = _key_row(key, declared, default)
    return rows


def _fields(section: Any, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, declared in section.__pydantic_fields__.items():
        if hasattr(declared.annotation, "__pydantic_fields__"):
            yield from _fields(declared.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, declared


def _key_row(key: str, declared: FieldInfo, default: str) -> list[str]:
    spellings = [spelling for spelling, full in all_spellings().items() if full == key] or [key]
    shorts = sorted(filter(None, (_shortest_ending(spelling, key) for spelling in spellings)), key=len)
    values = _listed_values().get(key) or _values(declared.annotation, declared.metadata)
    return [_code(key) + f"<br>Short: {_codes(shorts)}" * bool(shorts), values, default]


def _shortest_ending(spelling: str, key: str) -> str | None:
    """Asks the command line's own resolver, so that an ambiguous ending is never offered."""
    parts = spelling.split(".")
    for start in reversed(range(1, len(parts))):
        with suppress(InputError):
            if full_key(ending := ".".join(parts[start:])) == key:
                return ending
    return None


def _default(value: object) -> str:
    def as_yaml(value: object) -> str:
        if isinstance(value, list | tuple | frozenset):
            return f"[{', '.join(map(as_yaml, value))}]"
        return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value) or "''"

    return _code(text) if len(text := as_yaml(value)) <= _LONGEST_DEFAULT else "see `conf/`"


def _listed_values() -> dict[str, str]:
    """Returns the values of the keys whose choices are not part of their type."""

    def of_knob(knob: Knob) -> str:
        words = f"`none` or {_codes(knob.words)} joined by `+`" if knob.is_set else _codes(knob.words)
        return f"`auto`, list of {words}"

    return {f"search_config.{knob.key}": of_knob(knob) for knob in WITH_KEYS if knob.words} | {
        "hardware.card": _codes(["auto", "local", *options("hardware")]),
        "engine.profile": _codes(["auto", *options("trainer")]),
        "engine.knobs": f"list of {_codes(COMMAND_KNOBS)}",
        "search_config.train_settings.libraries": f"list of {_codes(LIBRARIES)}",
        "search_config.inference_settings.run.profile": _codes(["auto", *options("server")]),
    }


def _values(kind: Any, metadata: Sequence[object] = ()) -> str:
    """Describes a type in words. `metadata` has the validators and the bounds that it is annotated with."""
    origin, arguments = get_origin(kind), get_args(kind)

    def is_a(alias: Any) -> bool:
        return all(validator in metadata for validator in alias.__metadata__)

    if origin is Annotated:
        return _values(arguments[0], [*arguments[1:], *metadata])
    if named := [name for name, alias in _NAMED_TYPES.items() if is_a(alias)]:
        return named[0]
    if origin in (Union, UnionType):
        choices = [_values(one) for one in arguments if one is not NoneType]
        if is_a(fields.OrAuto) or is_a(fields.Many):
            return ", ".join(["`auto`", *choices])
        return ", ".join([*choices, *["`null`"] * ("`auto`" in choices)])
    if origin is Literal:
        return _codes(arguments)
    if origin in (tuple, frozenset):
        return f"list of {_values(arguments[0]).replace('integer', 'integers')}"
    if kind in (int, float):
        return _number("integer" if kind is int else "number", metadata)
    return _PLAIN_TYPES[origin or kind]


def _number(noun: str, metadata: Sequence[object]) -> str:
    flat = [one for item in metadata for one in (item.metadata if isinstance(item, FieldInfo) else [item])]
    signs = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
    # A later bound narrows an earlier one on the same side.
    sides = {name[0]: (sign, getattr(one, name)) for one in flat for name, sign in signs.items() if hasattr(one, name)}
    bounds = {sign: f"{limit:,g}" for sign, limit in sides.values() if limit < _HIDDEN_LIMIT}
    if bounds.keys() == {"≥", "≤"}:
        return _code(bounds["≥"]) if bounds["≥"] == bounds["≤"] else f"{noun} from {bounds['≥']} to {bounds['≤']}"
    return f"{noun} {' and '.join(map(' '.join, bounds.items()))}".strip()


@dataclass(frozen=True)
class _RecordingRow(Row):
    asked: set[str] = field(default_factory=set)

    def text(self, column: str) -> str | None:
        self.asked.add(column)
        return super().text(column)


def _columns_read(read: Callable[[Row], object], examples: Iterable[Mapping[str, object]]) -> set[str]:
    asked = set[str]()
    for cells in examples:
        places = {name: at for at, name in enumerate(cells)}
        read(_RecordingRow(list(map(str, cells.values())), places, False, lambda _: set(), asked=asked))
    return asked


def _layouts_columns() -> Table:
    """Finds the columns of a layouts file by recording which ones its readers ask for."""
    training = _columns_read(read_case, [*_DECODERS, _ENCODER_DECODER])
    serving = _columns_read(read_benchmark, _DECODERS)
    observed = _columns_read(lambda row: observed_in(row, read_case(row)), _DECODERS)
    read_in = {
        "training (required)": REQUIRED_COLUMNS,
        "training": training - set(REQUIRED_COLUMNS),
        "serving (required)": SERVING_COLUMNS,
        "serving": serving - set(SERVING_COLUMNS),
        "observations": observed - training,
    }
    return _by_column("Rows", read_in)


if __name__ == "__main__":
    try:
        PAGE.write_text(page(read_glossary(), read_tables()), encoding="utf-8")
    except GlossaryError as error:
        sys.exit(str(error))
