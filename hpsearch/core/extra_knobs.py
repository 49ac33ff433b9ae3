"""The user's own knobs: flags and environment variables whose values hpsearch passes to the trainer as text."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the doctor's probe imports this file in containers that have none of our dependencies
    from hpsearch.core.layout import Layout


@dataclass(frozen=True, kw_only=True)
class ExtraKnob:
    name: str
    values: tuple[str, ...]
    first: str | None  # the value while layouts are searched; None keeps the one in the user's job
    is_option: bool = False  # passed to the trainer by name, since the command has no placeholder for it


def values_in(knobs: Iterable[ExtraKnob], layout: "Layout") -> dict[str, str]:
    values = {knob.name: dict(layout.extras).get(knob.name, knob.first) for knob in knobs}
    return {name: value for name, value in values.items() if value is not None}


def variables_of(values: Mapping[str, str]) -> dict[str, str]:
    """The environment variables for these values. An upper-case name is also exported without the prefix."""
    ours = {f"HPSEARCH_{re.sub(r'[.-]', '_', name.upper())}": value for name, value in values.items()}
    return ours | {name: value for name, value in values.items() if is_variable(name)}


def is_variable(name: str) -> bool:
    return name.isupper() and name.isidentifier()


def in_a_name(name: str, value: str) -> str:
    """Formats a value for a layout's name. That name is also a folder name, so an unsafe value is hashed."""
    is_plain = re.fullmatch(r"[\w.+-]{1,24}", value, re.ASCII)
    return f"{name}-{value if is_plain else hashlib.sha256(value.encode(errors='replace')).hexdigest()[:8]}"
