"""Checks values against their types, and writes the error messages for bad ones."""

import difflib
import re
from collections.abc import Iterable
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from hpsearch.core.errors import InputError
from hpsearch.core.knobs import WITH_KEYS
from hpsearch.core.secrets import find_secret, is_secret

Valid = TypeVar("Valid")
# The similarity that counts as a typo. difflib's default of 0.6 would match warmup_ratio with num_generations.
_CLOSE = 0.8


def unknown_choice(key: str, value: str, allowed: Iterable[str]) -> InputError:
    allowed = list(allowed)
    return InputError(f"{key}={value} is not known.{suggestion(value, allowed)} Allowed: {', '.join(allowed)}.")


def suggestion(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=_CLOSE)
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
                problems.append(f"{key}={shown(key, problem['input'])} is not allowed: {allowed}.")
        raise InputError("\n".join(dict.fromkeys(problems))) from None


def shown(key: str, value: object) -> str:
    """Formats a value for a message, and hides it if it may be a secret."""
    text = value if isinstance(value, str) and re.fullmatch(r"[\w.+-]+", value) else repr(value)
    return "..." if may_be_secret(key, value) else text[:200]


def may_be_secret(key: str, value: object, known: Iterable[str] = ()) -> bool:
    """Judges by the key's name and by the value, which may be a line of text or a list of words."""
    if any(is_secret(name) and not name.endswith("_per_token") for name in key.split(".")):
        return True
    text = f"{key.rpartition('.')[2]}={value}"
    return bool(find_secret(text, known) or find_secret(re.sub(r"[\[\],'\"]", " ", text), ()))


def _key_suggestion(path: list[str], kind: type) -> str:
    """Suggests keys from every section, since the most common mistake is a right name in the wrong section."""
    word, keys = path[-1].lower().replace("-", "_"), list(keys_of(kind))
    names = {key: key.rpartition(".")[2] for key in keys}
    names |= {knob.short: knob.short for knob in WITH_KEYS if f"search_config.{knob.key}" in keys}
    close = difflib.get_close_matches(word, list(names.values()), n=1, cutoff=_CLOSE)
    meant = [key for key, name in names.items() if name in close]
    if word not in close and len(word) > 3:  # it may be a part of a name, as batch_size is of global_batch_size
        meant += [key for key, name in names.items() if re.search(f"(^|_){re.escape(word)}s?($|_)", name)]
    meant = list(dict.fromkeys(meant))
    beside = [key for key in meant if key.split(".")[:-1] == path[:-1]]
    return f" Did you mean {' or '.join((beside or meant)[:3])}?" if meant else ""


def keys_of(kind: object) -> Iterable[str]:
    """Yields every dotted key of a settings class, with each section before its keys."""
    for name, field in getattr(kind, "__pydantic_fields__", {}).items():
        yield name
        yield from (f"{name}.{inner}" for inner in keys_of(field.annotation))
