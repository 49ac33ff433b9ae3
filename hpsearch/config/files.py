"""Finding and reading the files of conf/."""

import codecs
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from hpsearch.config.validation import unknown_choice
from hpsearch.core.errors import InputError

_PACKAGE = Path(__file__).parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # a wheel, or a checkout
LARGEST_CONFIG = 10 * 2**20
_MOST_VALUES = 100_000  # with aliases written out
_NULL = "tag:yaml.org,2002:null"
_folders = [CONF]  # a later one's file wins


def use_config_dir(folder: Path | None) -> None:
    """Its files then win over the shipped ones of the same name."""
    if folder and not folder.is_dir():
        raise InputError(f"--config-dir {folder} is not a folder.")
    known = sorted(path.name for path in CONF.iterdir() if path.is_dir() or path.name == "config.yaml")
    if folder and not any((folder / name).exists() for name in known):
        guess = f" Did you mean {folder / 'conf'}?" if (folder / "conf").is_dir() else ""
        raise InputError(f"--config-dir {folder} has none of {', '.join(known)}.{guess}")
    _folders[1:] = [folder.absolute()] if folder else []


def config_folders() -> tuple[Path, ...]:
    return tuple(_folders)


def options(group: str) -> dict[str, Path]:
    """A group's files, by their name in lower case. Shipped names are, so another spelling is a user's."""
    found = {}
    for folder in (root / group for root in _folders):
        paths = sorted([*folder.rglob("*.yaml"), *folder.rglob("*.yml")])
        names = {path: path.relative_to(folder).with_suffix("").as_posix() for path in paths}
        for path in sorted(paths, key=lambda path: names[path] != names[path].lower()):
            found[names[path].lower()] = path
    return dict(sorted(found.items()))


def read_option(group: str, name: str, key: str, also_allowed: Iterable[str] = ()) -> dict[str, Any]:
    """The keys of one file, over those of the file that its `like` names. `key` is what the user chose it with."""
    available, content, seen = options(group), dict[str, Any](), list[Path]()
    while name or not seen:
        if name.lower() not in available:
            raise unknown_choice(key, name, [*also_allowed, *available])
        path = available[name.lower()]
        if path in seen:  # a user's file may build on the shipped one that it hides
            path = CONF / group / f"{name.lower()}.yaml"
        if path in seen or not path.exists():
            raise InputError(f"{seen[-1]}: like={name} goes round in a circle.")
        seen.append(path)
        content = read_yaml(path) | content
        name, key = str(content.pop("like", None) or ""), f"{path}: like"
    return content


def read_yaml(path: Path) -> dict[str, Any]:
    """Every value stays the text that was typed, until its key says what it is: YAML would make 1800 of 0:30:00."""
    text = decoded(path, LARGEST_CONFIG)
    text = re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(2), text)
    try:
        content = parse_yaml(text)
    except (yaml.YAMLError, RecursionError) as error:
        problem = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise InputError(f"{path} is not valid YAML: {problem}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold `key: value` lines.")
    return content


def decoded(path: Path, largest: int) -> str:
    """The text of a user's file, in whichever encoding their editor chose."""
    try:
        if path.stat().st_size > largest:
            raise InputError(f"{path} is larger than the limit of {largest >> 20} MiB.")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def parse_yaml(text: str) -> Any:
    if sum(map(text.count, ",\n")) > _MOST_VALUES or re.search(r"[\[{]{100}|(- ){100}", text):
        raise yaml.YAMLError(f"it is beyond the limits of {_MOST_VALUES:,} values and 100 levels")
    return _Reader().value(yaml.compose(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))


class _Reader:
    def __init__(self) -> None:
        self._values = 0

    def value(self, node: yaml.Node | None) -> Any:
        self._values += 1
        if self._values > _MOST_VALUES:
            raise yaml.YAMLError(f"it has more than {_MOST_VALUES:,} values")
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node)
        return None if node is None or node.tag == _NULL else node.value

    def _mapping(self, node: yaml.MappingNode) -> dict[str, Any]:
        content: dict[str, Any] = {}
        for key, value in node.value:
            if (name := str(self.value(key))) in content:
                raise yaml.YAMLError(
                    f"the key {name} is given twice, the second time on line {key.start_mark.line + 1}"
                )
            content[name] = self.value(value)
        merged = content.pop("<<") if isinstance(content.get("<<"), dict) else {}
        return merged | content
