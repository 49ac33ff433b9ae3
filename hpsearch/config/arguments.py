"""Parses the arguments that come from the command line or from hpsearch.api."""

import argparse
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from hpsearch.config.files import CONF, options
from hpsearch.config.short_keys import TOP_LEVEL, with_full_keys
from hpsearch.config.validation import may_be_secret
from hpsearch.core.errors import InputError

# Folders of conf/ that are not Hydra groups: a key names one of their files, which is never merged into the config.
_CATALOGS = ("trainer", "server")
_KEY = r"\w[\w-]*([./]\w[\w-]*)*(@[\w.]*)?"
_NOT_OFFERED = ("--shell-completion", "-sc", "--experimental-rerun")


@dataclass(frozen=True)
class Given:
    """The caller's values, by full dotted key or config group. A `~key` entry resets that key to its default."""

    values: dict[str, Any]
    config_dir: Path | None = None
    notes: list[str] = field(default_factory=list)  # about keys that were accepted but have no effect
    config_path: Path | None = None
    config_name: str | None = None
    job_number: int = 0  # in a sweep

    def __post_init__(self) -> None:
        names = (key.lstrip("+~") for key in self.values)
        object.__setattr__(self, "values", with_full_keys(self.values, set(filter(self.is_own_group, names))))

    @property
    def folders(self) -> dict[str, Path]:
        """Returns the user's config folders by their flags. A file in a later folder wins."""
        folders = {"--config-dir": self.config_dir, "--config-path": self.config_path}
        return {flag: folder for flag, folder in folders.items() if folder}

    def is_own_group(self, key: str) -> bool:
        """Says whether the key names a config group that the user added, such as experiment."""
        group = key.partition("@")[0]
        if group in (*TOP_LEVEL, *_CATALOGS) or not re.fullmatch(r"(?!hydra/)\w[\w/-]*", group):
            return False
        return bool(options(group, (CONF, *self.folders.values())))

    @property
    def repeatable(self) -> tuple[str, ...]:
        """Returns the arguments that repeat this search, without the action and without any secret."""
        flags = self.folders | ({"--config-name": self.config_name} if self.config_name else {})
        left_out = ("action", "cluster.environment")
        safe = {key: one for key, one in self.values.items() if key not in left_out and not may_be_secret(key, one)}
        return (*(f"{flag}={value}" for flag, value in flags.items()), *map(_as_argument, safe, safe.values()))


@dataclass(frozen=True)
class CommandLine:
    flags: argparse.Namespace
    texts: dict[str, str | None]  # by the key as it was typed. None for a ~key that has no value

    def given(self, instead: Mapping[str, object] | None = None, job_number: int = 0) -> Given:
        """`instead` holds one sweep job's values for the keys that are swept."""
        instead = dict(instead or {})
        return Given(
            {key: _value(key, text) for key, text in self.texts.items() if key not in instead} | instead,
            config_dir=self.flags.config_dir,
            config_path=self.flags.config_path,
            config_name=self.flags.config_name,
            job_number=job_number,
        )


def parse_arguments(arguments: Sequence[str]) -> Given:
    return parse_command_line(arguments).given()


def parse_command_line(arguments: Sequence[str]) -> CommandLine:
    flags, others = _parser().parse_known_args(arguments)
    if (flags.resolve or flags.package) and not flags.cfg:
        raise InputError("--resolve and --package are allowed only with --cfg, as in --cfg job --resolve.")
    texts: dict[str, str | None] = {}
    for argument in others:
        key, equals, text = argument.partition("=")
        if key in _NOT_OFFERED:
            raise InputError(f"hpsearch does not offer Hydra's {key}. See --help.")
        if not (re.fullmatch(rf"(\+{{0,2}}|~){_KEY}", key) and (equals or key.startswith("~"))):
            raise InputError(f"{argument!r} is not allowed: arguments look like key=value. See --help.")
        texts[key.lstrip("+")] = text if equals else None
    return CommandLine(flags, texts)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message.removeprefix('argument ')}. See --help.")


def _parser() -> _Parser:
    """Builds a parser for Hydra's flags and for --list."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    task = parser.add_mutually_exclusive_group()
    task.add_argument("--list", action="store_true")
    task.add_argument("--run", "-r", action="store_true")
    task.add_argument("--multirun", "-m", action="store_true")
    task.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    task.add_argument("--info", "-i", nargs="?", const="all", choices=topics)
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("--package", "-p")
    parser.add_argument("--config-name", "-cn")
    parser.add_argument("--config-dir", "-cd", type=_folder)
    parser.add_argument("--config-path", "-cp", type=_folder)
    return parser


def _folder(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("expected a folder")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (unlike Path's, it accepts an unknown ~user)


def _value(key: str, text: str | None) -> object:
    """Leaves a value as text until its key's type is known. Only mappings and quoted text go to Hydra's parser."""
    if text is None or text.lower() == "null":
        return None
    if re.fullmatch(r"\{.*:.*\}|\{\}|'[^']*'|\"[^\"]*\"", text, re.DOTALL):
        try:
            return OverridesParser.create().parse_override(f"key={text}").value()
        except HydraException:
            raise InputError(f"Cannot read {key}. Write a mapping as {{name:value,other:value}}.") from None
    return text


def _as_argument(key: str, value: object) -> str:
    if isinstance(value, list | tuple):
        return f"{key}={[str(item) for item in value]!r}"
    if isinstance(value, dict):
        return f"{key}={{" + ",".join(f"{name}:{item!r}" for name, item in value.items()) + "}"
    if value is None:
        return key if key.startswith("~") else f"{key}=null"
    return f"{key}={value}"
