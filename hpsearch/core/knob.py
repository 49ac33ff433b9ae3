"""Defines what a knob is, and how its values are parsed and printed. The knobs themselves are in core/knobs.py."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hpsearch.core.job import Job
from hpsearch.core.limits import MOST_GPUS
from hpsearch.core.options import SWITCH
from hpsearch.core.profile import Profile

_SPELLINGS = {"on": "true", "yes": "true", "1": "true", "off": "false", "no": "false", "0": "false"}


@dataclass(frozen=True, kw_only=True, eq=False)
class Knob:
    name: str = ""  # its field in Layout, its placeholder and, in upper case, its HPSEARCH_ variable
    short: str  # its short config key, also used in a layout's name
    column: str  # its column in every CSV
    heading: str = ""  # a shorter column name for the terminal and the report
    key: str | None  # the key under search_config that lists its values; None if it is derived from other knobs
    off: int  # its value when it is not used
    least: int = 1  # the smallest value that a user may list
    most: int = MOST_GPUS
    words: tuple[str, ...] = ()  # the names of its values 0, 1, 2 and so on, if users give it by name
    is_set: bool = False  # its value is a bit mask over `words`
    follows: str = ""  # the knob whose value it takes while it is off
    # Returns the values that `auto` tries, simplest first. It can read the earlier knobs, and the knobs in `given`.
    auto: Callable[[Job, Profile, Any], Sequence[int]] | None = None
    given: tuple[str, ...] = ()
    libraries: Mapping[int, str] = field(default_factory=dict)  # the optional library that each of these values needs
    is_parallelism: bool = False
    # If `tunes` is set, the planner chooses this knob last for each layout, and keeps the values that the cost model
    # finds worthwhile. With `always_wins`, it takes the highest valid value. A higher value must never be slower, and
    # never need less memory.
    tunes: bool = False
    always_wins: bool = False
    # If `is_a_kind` is set, a guided search times one layout with this knob and one without, when either could win. The
    # cost model is trusted least about a knob with `splits_model`.
    is_a_kind: bool = False
    splits_model: bool = False
    # These two guarantees let a large plan skip more layouts. Leaving them unset is slower, but never wrong.
    bounded: bool = False  # cost/bounds.py holds for all its values, and none adds values to another knob's `auto`
    grows_memory: bool = False  # the memory bound at one value also holds for all larger values
    always_named: bool = False  # it appears in a layout's name even when it is off
    always_shown: bool = False  # it appears in sentences and terminal tables even when it is off
    in_words: Callable[[int], str] | None = None

    @property
    def label(self) -> str:
        return self.heading or self.column

    def value_in(self, layout: object) -> int:
        value: int = getattr(layout, self.name)
        return value

    def stated_in(self, layout: object) -> int:
        """The value as a user would list it."""
        return self.value_in(layout) or (getattr(layout, self.follows) if self.follows else 0)

    def is_used_by(self, layout: object) -> bool:
        return self.value_in(layout) != self.off

    def phrase(self, value: int) -> str:
        if self.words == SWITCH:
            return self.label if value else f"no {self.label}"
        return self.in_words(value) if self.in_words else f"{self.label} {self.spelled(value)}"

    def spelled(self, value: int) -> int | str:
        """The value as it is written in a config key, a CSV cell or a placeholder."""
        if self.is_set:
            return "+".join(word for at, word in enumerate(self.words) if value >> at & 1) or "none"
        if self.words == SWITCH:
            return bool(value)
        return self.words[value] if self.words else value

    def named(self, value: int) -> str:
        """This knob's part of a layout's name. Underscores separate knobs there, so they become hyphens."""
        if self.words == SWITCH:
            return self.short.replace("_", "-")
        return f"{self.short}{'-' * bool(self.words)}{self.spelled(value)}".replace("_", "-")

    def read(self, text: str) -> int:
        """Parses a value of a knob that has `words`. This is the inverse of `spelled`."""
        words = text.lower().replace("-", "_").replace(" ", "").split("+")
        if words in (["none"], ["false"], ["off"]):
            return self.off
        words = [_SPELLINGS.get(word, word) for word in words] if self.words == SWITCH else words
        if not set(words) <= set(self.words) or (words[1:] and not self.is_set):
            several = "none, or some of these joined by +: " if self.is_set else "one of "
            raise ValueError(f"it must be {several}{', '.join(self.words)}")
        return sum({1 << self.words.index(word) for word in words}) if self.is_set else self.words.index(words[0])
