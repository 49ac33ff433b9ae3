"""Checks values against their types, and words what is wrong with them."""

import difflib
import re
from collections.abc import Iterable
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from hpsearch.core.errors import InputError
from hpsearch.core.secrets import find_secret, is_secret

Valid = TypeVar("Valid")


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
                problems.append(f"{key}={_shown(path, problem['input'])} is not allowed: {allowed}.")
        raise InputError("\n".join(dict.fromkeys(problems))) from None


def _shown(path: list[str], value: object) -> str:
    text = value if isinstance(value, str) and re.fullmatch(r"[\w.+-]+", value) else repr(value)
    return "..." if any(map(is_secret, path)) or find_secret(text, ()) else text[:200]


def _key_suggestion(path: list[str], kind: type) -> str:
    """Looks at every level, since a right name in the wrong place is the commonest slip."""
    keys = {key.rpartition(".")[2]: key for key in _keys(kind)}
    nearest = difflib.get_close_matches(path[-1].lower(), list(keys), n=1)
    return f" Did you mean {keys[nearest[0]]}?" if nearest else ""


def _keys(kind: object) -> Iterable[str]:
    for name, field in getattr(kind, "__pydantic_fields__", {}).items():
        yield name
        yield from (f"{name}.{inner}" for inner in _keys(field.annotation))
