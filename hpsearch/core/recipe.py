"""The user's part of a launch: their command and config, where their trainer is installed, and its log format."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from hpsearch.core.extra_knobs import ExtraKnob

if TYPE_CHECKING:  # the doctor's probe imports this file in containers that have none of our dependencies
    from hpsearch.core.layout import Layout


class Version(NamedTuple):
    """The version of a trainer or library. The patch number is dropped, since it does not affect launch files."""

    major: int
    minor: int

    @staticmethod
    def of(text: str) -> "Version | None":
        """A vendor's build, such as 2.10.0a0+b4e4ee8.nv25.12, counts as its release."""
        match = re.match(r"(\d+)\.(\d+)", text)
        return Version(int(match[1]), int(match[2])) if match else None

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


@dataclass(frozen=True)
class Installation:
    """A trainer's package, in the Python environment that will run it."""

    version: str  # the full version string
    packages: Path  # the folder that it is imported from
    torch: Version | None = None  # torch's version in the same environment


@dataclass(frozen=True)
class LogFormat:
    """Regular expressions for what a trainer prints. docs/trainers.md lists the names that their groups can have."""

    step_time: str
    peak_memory: str
    layout: str
    loss: str = ""
    has_own_loss: bool = False  # the user set the loss pattern

    @property
    def identity(self) -> dict[str, str]:
        """The patterns that identify a trial. Default loss patterns are left out, as the first release had none."""
        released = {"step_time": self.step_time, "peak_memory": self.peak_memory, "layout": self.layout}
        return released | ({"loss": self.loss} if self.has_own_loss else {})


@dataclass(frozen=True, kw_only=True)
class Recipe:
    trainer: str  # its name in trainers/registry.py
    command: tuple[str, ...] = ()
    setup: tuple[str, ...] = ()  # the shell lines that come before the command in the user's script
    baseline: "Layout | None" = None  # the layout that the command has before any change
    config: str | None = None  # the text of the user's config file
    filed_options: tuple[tuple[str, str], ...] = ()  # the options in the YAML file that a TRL script gets with --config
    path: Path | None = None  # the trainer's checkout
    home: Path | None = None  # the folder of the launch files, for files that refer to each other
    version: Version | None = None  # as set or detected; None means the trainer's default version
    installation: Installation | None = None  # only looked up when there is no checkout
    knobs: frozenset[str] = frozenset()  # the knobs that a custom command accepts
    extra_knobs: tuple[ExtraKnob, ...] = ()
    python: str = "python"
    has_pipeline_script: bool = False  # the user will provide a script, for trainers whose pipeline needs one
    load_generator: tuple[str, ...] = ()  # the command of `vllm bench serve`, for a server under traffic
    log_format: LogFormat = LogFormat("", "", "")
