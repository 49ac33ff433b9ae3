"""Keeps keys and tokens out of everything that hpsearch writes."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from hpsearch.core.errors import InputError
from hpsearch.core.files import writing

_VARIABLE = re.compile(r"(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASSWORD|PASSWD)$", re.IGNORECASE)
# This is narrower than _VARIABLE, since trainers have harmless options such as --eos-token and --json-key.
_OPTION = r"(?:api|access|secret|wandb)[-_]?key|(?:hf|hub|auth|access|api|github|session)[-_]token|secret|password"
_VALUE = r"[\"']?[\w+][\w+/=-]{7,}"
_GIVEN_A_VALUE = re.compile(
    rf"(?<![\w.-])(?P<name>(?i:[\w.-]*(?:{_OPTION}))(?=[\"']?[ \t]*[=:])|--(?i:token|[\w-]*(?:{_OPTION}))"
    rf"|[A-Z0-9_]+_(?:KEY|TOKEN)(?==))[\"']?[ \t]*[=: \t][ \t]*{_VALUE}"
)
_KNOWN_SHAPE = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{30}|sk-[\w-]{20}|gh[pos]_[A-Za-z0-9]{30}|nvapi-[\w-]{20})|://[^\s/:@]+:[^\s/@$]+@"
)
_SHORTEST = 8
_CHUNK = 2**24


def is_secret(variable: str) -> bool:
    return _VARIABLE.search(variable) is not None


def secret_values(given: Mapping[str, str]) -> list[str]:
    """The values of the secret variables in `given` and in the environment. A path to a key file is not a secret."""
    values = [value for name, value in (*os.environ.items(), *given.items()) if is_secret(name)]
    return [value for value in values if len(value) >= _SHORTEST and not value.startswith("/")]


def find_secret(text: str, values: Iterable[str]) -> str | None:
    """Describes the first secret in a text without quoting it, or returns None if there is none."""
    if match := _GIVEN_A_VALUE.search(text):
        return f"a value for {match['name']}"
    return "a key or token" if _KNOWN_SHAPE.search(text) or any(value in text for value in values) else None


def mask_in_file(path: Path, values: Iterable[str]) -> None:
    """Overwrites secrets with asterisks, in place and in chunks, since a log can be larger than memory."""
    secrets = [value.encode() for value in values]
    if not secrets:
        return
    with writing(path), path.open("r+b") as file:
        for start in range(0, path.stat().st_size, _CHUNK):
            file.seek(start)
            piece = masked = file.read(_CHUNK + max(map(len, secrets)))
            for secret in secrets:
                masked = masked.replace(secret, b"*" * len(secret))
            if masked != piece:
                file.seek(start)
                file.write(masked)


def refuse_secrets(key: str, words: Iterable[object], secrets: Mapping[str, str]) -> None:
    if found := find_secret(" ".join(map(str, words)), secret_values(secrets)):
        raise InputError(
            f"{key} holds {found}, which would be written to scripts and results. "
            "Export it as an environment variable or put it in cluster.environment, and let the trainer read it "
            "from there."
        )
