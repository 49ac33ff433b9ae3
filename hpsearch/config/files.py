"""Finds and reads the files of conf/ and of the user's config folders."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from bs4.dammit import UnicodeDammit

from hpsearch.config.validation import unknown_choice
from hpsearch.core.errors import InputError
from hpsearch.core.shipped import shipped
from hpsearch.core.yaml_text import parse_yaml

CONF = shipped("conf")
LARGEST_CONFIG = 10 * 2**20
_folders = [CONF]  # a file in a later folder wins


def use_config_dir(folder: Path | None, main: Path | None = None, has_own_names: bool = False) -> None:
    """Makes files in the user's folders override shipped ones.

    `main` is --config-path, which overrides `folder` too.
    """
    known = sorted(path.name for path in CONF.iterdir() if path.is_dir() or path.name == "config.yaml")
    for flag, one in (("--config-dir", folder), ("--config-path", main)):
        if one and not one.is_dir():
            raise InputError(f"{flag} {one} is not a folder.")
        if one and not (has_own_names or "config" in _named(one, "") or any((one / name).exists() for name in known)):
            guess = f" Did you mean {one / 'conf'}?" if (one / "conf").is_dir() else ""
            raise InputError(f"{flag} {one} has none of {', '.join(known)}.{guess}")
    _folders[1:] = [one.absolute() for one in (folder, main) if one]


def config_folders() -> tuple[Path, ...]:
    return tuple(_folders)


def options(group: str, folders: Iterable[Path] | None = None) -> dict[str, Path]:
    """Returns a group's files by their names in lower case."""
    found = {name: path for root in folders or _folders for name, path in _named(root / group, "**/").items()}
    return dict(sorted(found.items()))


def primary_configs() -> dict[str, Path]:
    """Returns the files that --config-name can name, by their names in lower case, without the shipped defaults."""
    shipped = [_folders[0] / "config.yaml", _folders[0] / "inference.yaml"]
    return {name: path for root in _folders for name, path in _named(root, "").items() if path not in shipped}


def _named(folder: Path, depth: str) -> dict[str, Path]:
    """Shipped names are in lower case, so a file with another spelling is the user's, and wins."""
    paths = sorted(path for path in folder.glob(f"{depth}*.[yY]*") if path.suffix.lower() in (".yaml", ".yml"))
    names = {path: path.relative_to(folder).with_suffix("").as_posix() for path in paths}
    return {names[path].lower(): path for path in sorted(paths, key=lambda path: names[path] != names[path].lower())}


def read_option(group: str, name: str, key: str, also_allowed: Iterable[str] = ()) -> dict[str, Any]:
    """Reads one file on top of the file that its `like` names. `key` is the setting that chose it, for errors."""
    available, content, seen = options(group), dict[str, Any](), list[Path]()
    while name or not seen:
        if name.lower() not in available:
            raise unknown_choice(key, name, [*also_allowed, *available])
        path = available[name.lower()]
        if path in seen:  # a user's file may build on the shipped one that it hides
            path = CONF / group / f"{name.lower()}.yaml"
        if path in seen or not path.exists():
            raise InputError(f"{seen[-1]}: like={name} makes the files inherit from each other in a circle.")
        seen.append(path)
        content = read_yaml(path) | content
        name, key = str(content.pop("like", None) or ""), f"{path}: like"
    return content


def read_yaml(path: Path) -> dict[str, Any]:
    """Reads a YAML file. Every value stays text until its key's type is known."""
    text = re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(2), decoded(path, LARGEST_CONFIG))
    try:
        content = parse_yaml(text)
    except (yaml.YAMLError, RecursionError) as error:
        problem = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise InputError(f"{path} is not valid YAML: {problem}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold `key: value` lines.")
    return {str(key): value for key, value in content.items()}


def read_bytes(path: Path, largest: int) -> bytes:
    try:
        if path.stat().st_size > largest:
            raise InputError(f"{path} is larger than the limit of {largest >> 20} MiB.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def decoded(path: Path, largest: int) -> str:
    """Decodes a user's file as its BOM says, or else as UTF-8, or else as Windows-1252."""
    text = str(_decoding(path, largest).unicode_markup)
    if "\0" in text:
        raise InputError(f"{path} is not text, or is UTF-16 that is cut short or has no BOM. Save it as UTF-8.")
    return text


def notes_on_encoding(path: Path, what: str) -> list[str]:
    """Warns that a file's non-ASCII text may be misread, since nothing identifies a Windows code page."""
    if str(_decoding(path, LARGEST_CONFIG).original_encoding).startswith("utf"):
        return []
    return [f"Warning: {path} is not UTF-8, so {what} read as Windows-1252. If that is wrong, save it as UTF-8."]


def _decoding(path: Path, largest: int) -> UnicodeDammit:
    return UnicodeDammit(read_bytes(path, largest), user_encodings=["utf-8", "windows-1252", "latin-1"])
