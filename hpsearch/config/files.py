"""Finding and reading the files of conf/."""

import difflib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import TypeAdapter, ValidationError

from hpsearch.core.errors import InputError

_PACKAGE = Path(__file__).parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # a wheel, or a checkout

Valid = TypeVar("Valid")


def options(group: str) -> dict[str, Path]:
    """A group's files, by their name in lower case."""
    folder = CONF / group
    return {
        path.relative_to(folder).with_suffix("").as_posix().lower(): path for path in sorted(folder.rglob("*.yaml"))
    }


def read_option(group: str, name: str, key: str, also_allowed: Iterable[str] = ()) -> dict[str, Any]:
    """The keys of one file, over those of the file that its `like` names. `key` is what the user chose it with."""
    available, content, seen = options(group), dict[str, Any](), list[Path]()
    while name or not seen:
        if name.lower() not in available:
            raise unknown_choice(key, name, [*also_allowed, *available])
        path = available[name.lower()]
        if path in seen:
            raise InputError(f"{seen[-1]}: like={name} goes round in a circle.")
        seen.append(path)
        content = read_yaml(path) | content
        name, key = str(content.pop("like", None) or ""), f"{path}: like"
    return content


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = yaml.load(path.read_bytes(), _UniqueKeyLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold `key: value` lines.")
    return content


def unknown_choice(key: str, value: str, allowed: Iterable[str]) -> InputError:
    allowed = list(allowed)
    return InputError(f"{key}={value} is not known.{suggestion(value, allowed)} Allowed: {', '.join(allowed)}.")


def suggestion(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def validated(kind: type[Valid], content: dict[str, Any], where: str = "") -> Valid:
    """Raises an InputError that names each bad key, its value and what is allowed."""
    try:
        return TypeAdapter(kind).validate_python(content)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            path = [str(part) for part in problem["loc"] if not isinstance(part, int)]
            key = where + ".".join(path)
            if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
                problems.append(f"{key} is not a known key.{_key_suggestion(path, kind)}")
            elif problem["type"] == "missing":
                problems.append(f"{key} is required.")
            else:
                allowed = problem["msg"].removeprefix("Value error, ").replace("Input should", "it must")
                problems.append(f"{key}={problem['input']!r} is not allowed: {allowed}.")
        raise InputError("\n".join(dict.fromkeys(problems))) from None


def _key_suggestion(path: list[str], kind: type) -> str:
    """Looks at every level, since a right name in the wrong place is the commonest slip."""
    keys = {key.rpartition(".")[2]: key for key in _keys(kind)}
    nearest = difflib.get_close_matches(path[-1].lower(), list(keys), n=1)
    return f" Did you mean {keys[nearest[0]]}?" if nearest else ""


def _keys(kind: object) -> Iterable[str]:
    for name, field in getattr(kind, "__pydantic_fields__", {}).items():
        yield name
        yield from (f"{name}.{inner}" for inner in _keys(field.annotation))


class _UniqueKeyLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"the key {repeated[0]} is given twice")
        return super().construct_mapping(node, deep)
