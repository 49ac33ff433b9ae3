"""How a run ends, both in the terminal and at the top of report.html."""

import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from rich.text import Text

from hpsearch.core.units import counted
from hpsearch.report.terminal import WARNING, columns, show, wrapped

_MARGIN = 12  # columns, for the labels


@dataclass(frozen=True)
class Step:
    """Something for the user to do."""

    purpose: str  # a sentence
    command: str | None = None  # for a shell, whole

    @classmethod
    def running(cls, purpose: str, arguments: Iterable[str]) -> Self:
        return cls(purpose, shlex.join(["hpsearch", *arguments]))


@dataclass(frozen=True, kw_only=True)
class Conclusion:
    winner: str  # sentences, like the next two
    gain: str  # over the user's own layout, or else over the runner-up
    confidence: str  # what was measured, what was predicted, and the error
    config_name: str | None = None
    warnings: tuple[str, ...] = ()  # the one that matters most is first
    launch: Step
    next: Step
    report: Path | None = None
    token_cost: float | None = None  # of a million output tokens, if it serves and has a price

    def after_showing(self, warnings: Sequence[str]) -> Self:
        """Points to those that were shown before the trials, instead of repeating them."""
        if not (shown := as_warnings(warnings)):
            return self
        pointer = f"See also the {counted(len(shown), 'warning').removeprefix('1 ')} printed before the trials."
        return replace(self, warnings=(*(one for one in self.warnings if one not in shown), pointer))


def show_conclusions(conclusions: Sequence[Conclusion]) -> None:
    """A warning that applies to several is shown with the last of them, which is the one that stays on the screen."""
    for at, one in enumerate(conclusions):
        later = {warning for other in conclusions[at + 1 :] for warning in other.warnings}
        show("")
        _show_entry("Winner", "\n".join(filter(None, [one.config_name, one.winner])), "bold")
        _show_entry("Gain", one.gain)
        _show_entry("Confidence", one.confidence)
        for warning in one.warnings:
            if warning not in later:
                _show_entry("Warning", warning, "yellow")
        _show_entry("Launch", one.launch.purpose, command=one.launch.command)
        _show_entry("Next", one.next.purpose, command=one.next.command)
        if one.report:
            _show_entry("Report", "", command=str(one.report))


def as_warnings(texts: Iterable[str]) -> tuple[str, ...]:
    """Each once, and without the label that it may have as a note."""
    bare = (text.removeprefix(WARNING) for text in texts)
    # A warning may start with a key or a file's name, whose case must stay.
    return tuple(
        dict.fromkeys(re.sub(r"^(?:the|an?|this|that|there|you|your|row)(?= )", _capital, text) for text in bare)
    )


def _capital(word: re.Match[str]) -> str:
    return word[0].capitalize()


def _show_entry(label: str, text: str, style: str = "", command: str | None = None) -> None:
    lines = wrapped(text, max(columns() - _MARGIN, 20)).splitlines()
    styled = [*((line, style) for line in lines), *((line, "cyan") for line in (command or "").splitlines())]
    for at, line in enumerate(styled):
        show(Text.assemble((f"{'' if at else label:<{_MARGIN}}", "bold"), line))
