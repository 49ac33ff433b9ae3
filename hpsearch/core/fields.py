"""The types of config values, with parsers that accept the ways in which people write them."""

import json
import math
import re
import shlex
from pathlib import Path
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from hpsearch.core.hardware import regular_expression
from hpsearch.core.knobs import KNOBS, Knob
from hpsearch.core.limits import MOST_GPUS, MOST_LAYERS, MOST_TOKENS
from hpsearch.core.recipe import Version
from hpsearch.core.yaml_text import parse_yaml

SIZE = re.compile(r"(\d+(?:\.\d+)?) ?([mbt])")
_BILLIONS = {"m": 1e-3, "b": 1, "t": 1e3}


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _no_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def _auto_is_none(value: object) -> object:
    return None if _lower(value) in ("auto", "none") else value


def _as_list(value: object) -> object:
    if _auto_is_none(value) is None:
        return None
    if isinstance(value, str):
        if value.count("[") != value.count("]"):
            raise ValueError("its brackets must match")
        value = re.split(r"\s*[,\s]\s*", re.sub("[\"']", "", value).strip("[], \t"))
    items = value if isinstance(value, list | tuple) else [value]
    if not items or any(isinstance(item, str) and not re.fullmatch(r"-?[\d.e]+", item.strip()) for item in items):
        raise ValueError("it must be auto, a whole number or a list of them")
    return items


def _without_repeats(values: tuple[int, ...] | None) -> tuple[int, ...] | None:
    return values and tuple(dict.fromkeys(values))


def _not_auto(value: object) -> object:
    try:
        if items := _as_list(value):
            return items
    except ValueError:
        pass
    raise ValueError("it must be a whole number, or a list of whole numbers with action=plan")


def _knobs(name: object) -> dict[str, int]:
    """Parses all or part of a layout's name, as it appears in the Config Name column."""
    words = re.split(r"[_, ]+", re.sub(r"^.*\dnodes_", "", str(name).lower())) if name is not None else []
    knobs = dict(filter(None, map(_knob_in_a_name, words)))
    if len(knobs) < len(words) or any(value < KNOBS[knob].least for knob, value in knobs.items()):
        names = ", ".join(knob.short.replace("_", "-") for knob in KNOBS.values())
        raise ValueError(f"it must look like tp2_pp4_mbs1, with any of {names} once each")
    return knobs


def _knob_in_a_name(word: str) -> tuple[str, int] | None:
    for knob in KNOBS.values():
        value = r"(?:[-=]([\w+-]+))?" if knob.words else r"=?(\d{1,7})"
        if match := re.fullmatch(knob.short.replace("_", "-") + value, word):
            return knob.name, knob.read(match[1] or "true") if knob.words else int(match[1])
    return None


def words_of(knob: Knob) -> Any:
    """The config type of a knob whose values are words. For such a knob, `none` is a value and does not mean auto."""

    def read(value: object) -> object:
        if value is None or _lower(value) == "auto":
            return None
        items = value if isinstance(value, list | tuple) else re.sub("[\"']", "", str(value)).strip("[], ").split(",")
        if not items:
            raise ValueError("it must be auto, a value or a list of values")
        return [knob.read(str(item).strip()) for item in items]

    return Annotated[tuple[int, ...] | None, BeforeValidator(read), AfterValidator(_without_repeats)]


def _billions(value: object) -> object:
    match = SIZE.fullmatch(value.strip().lower()) if isinstance(value, str) else None
    return float(match[1]) * _BILLIONS[match[2]] if match else value


def _whole(value: object) -> object:
    """Also accepts whole numbers that are written like 3e2 or 8.0."""
    if isinstance(value, str) and re.fullmatch(r"[\d.]+e\+?\d{1,2}", value.strip().lower()):
        number = float(value)
        return int(number) if math.isfinite(number) and number.is_integer() else value
    return _no_flag(value)


def _texts(value: object) -> list[object]:
    """Accepts a list of strings or a single string."""
    if isinstance(value, str) and re.fullmatch(r"\[.*\]", value, re.DOTALL):
        try:
            value = parse_yaml(value)
        except yaml.YAMLError:
            if re.search("[\"']", value):
                raise ValueError("it must be a list with quotes around every item, or around none of them") from None
            value = [item.strip() for item in value[1:-1].split(",")]
    items = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return [_as_typed(item) for item in items]


def _as_typed(item: object) -> object:
    """Restores a bare placeholder such as {tp}, which YAML parses as a mapping."""
    if isinstance(item, dict) and list(item.values()) == [None]:
        return f"{{{next(iter(item))}}}"
    return item


def _as_text(item: object) -> object:
    """Turns a number, a boolean or None into text, as JSON writes it."""
    return json.dumps(item) if item is None or isinstance(item, int | float) else item


def _words(value: object) -> object:
    """Accepts a list, or a command line that is split as a shell would split it. Nothing is expanded."""
    if isinstance(value, str) and not value.startswith("["):
        words = shlex.split(re.sub(r"\\(\n| +(?=-))", " ", value))  # YAML's > folds each line break into a space
        if operators := {"&&", "||", "|", ";", ">", ">>", "<", "2>&1", "&"} & set(words):
            raise ValueError(f"it is run without a shell, so put {operators.pop()} in a script of your own")
        return words
    return ["null" if word is None else word for word in _texts(value)]


def _nothing_to_expand(value: object) -> object:
    line = value if isinstance(value, str) and not value.startswith("[") else ""
    if match := re.search(r"\$[({]?\w+|(?<![^\s=])~/", re.sub("'[^']*'", "", line)):
        raise ValueError(
            f"no shell expands {match[0]} in it. Write out the value, use ${{oc.env:NAME}} for an environment "
            "variable, or put it in single quotes to pass it unchanged"
        )
    return value


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("it must not contain a NUL character")
    return text


def _pattern(text: str) -> str:
    compiled = re.compile(regular_expression(text))
    groups, names = compiled.groups, compiled.groupindex
    if text and groups <= len({"step", "skipped"} & names.keys()):
        raise ValueError("it must have a group in parentheses, around the number")
    if 1 in (names.get("step"), names.get("skipped")) and len(names) < groups:
        raise ValueError(
            "the number is not in the pattern's first group, so the number's group needs a name, such as "
            "(?P<seconds>...)"
        )
    return text


def _header_word(text: str) -> str:
    if not re.fullmatch(r"[\w.,:+@/=|&*\[\]()!-]*", text, re.ASCII):
        raise ValueError("it goes into a job script's header, so it must be one word without quotes, $ or #")
    return text


def _duration(text: str) -> str:
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text) or not re.search("[1-9]", text):
        raise ValueError("it must be a time above zero in Slurm's format, such as 0:30:00 or 2-00:00:00")
    return text


def _release(value: object) -> Version:
    match = re.fullmatch(r"(?:core_)?[vr]?(\d{1,4})\.(\d{1,4})([.+a-z][\w.+]*)?", str(_lower(value)))
    if not match:
        raise ValueError("it must be auto or a version, such as 0.19 or 0.2.2")
    return Version(int(match[1]), int(match[2]))


T = TypeVar("T")
AnyCase = Annotated[T, BeforeValidator(_lower)]
OrAuto = Annotated[T | None, BeforeValidator(_auto_is_none)]
Many = Annotated[tuple[T, ...] | None, BeforeValidator(_as_list), AfterValidator(_without_repeats)]
Whole = Annotated[int, BeforeValidator(_whole)]
Size = Annotated[Whole, Field(ge=1, le=MOST_GPUS)]
Length = Annotated[Whole, Field(ge=1, le=MOST_TOKENS)]
Layers = Annotated[Whole, Field(ge=1, le=MOST_LAYERS)]
Amount = Annotated[float, BeforeValidator(_no_flag), Field(gt=0, le=1e6)]
Location = Annotated[Path, BeforeValidator(lambda value: str(value) if type(value) in (int, float) else value)]
Billions = Annotated[Amount, BeforeValidator(_billions)]
NodeCounts = Annotated[tuple[Size, ...], BeforeValidator(_not_auto), AfterValidator(_without_repeats)]
LayoutName = Annotated[dict[str, int], BeforeValidator(_knobs)]
Text = Annotated[str, AfterValidator(_without_nul)]
Texts = Annotated[
    tuple[Text | None, ...], BeforeValidator(_texts), AfterValidator(lambda all: tuple(filter(None, all)))
]
Choices = Annotated[
    tuple[Text, ...],
    BeforeValidator(lambda value: [_as_text(item) for item in _texts(value)]),
    AfterValidator(lambda all: tuple(dict.fromkeys(all))),
]
Words = Annotated[tuple[Text, ...], BeforeValidator(_words)]
ExactWords = Annotated[Words, BeforeValidator(_nothing_to_expand)]
Pattern = Annotated[str, AfterValidator(_pattern)]
HeaderWord = Annotated[str, AfterValidator(_header_word)]
Release = Annotated[Version, BeforeValidator(_release)]
Duration = Annotated[str, AfterValidator(_duration)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=(), coerce_numbers_to_str=True
    )
