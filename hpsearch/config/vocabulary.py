"""Reads the size of a vocabulary from a vocab.json or a tokenizer."""

import re
from pathlib import Path
from typing import Any

from hpsearch.config.files import decoded
from hpsearch.config.hub import locate, read_json
from hpsearch.core.errors import InputError
from hpsearch.models.config_json import LARGEST

_FILES = ("tokenizer.json", "vocab.json", "vocab.txt")
_MOST_MEGABYTES = 200


def vocabulary_size(key: str, name: str) -> int:
    """Returns the highest token id plus one, since the embedding needs a row for each id."""
    path = locate(key, name, _FILES)
    ids = _lines(path) if path.suffix.lower() == ".txt" else _ids(read_json(path, _MOST_MEGABYTES))
    added = path.with_name("added_tokens.json")
    if path.name == "vocab.json" and added.exists():
        ids += read_json(added, _MOST_MEGABYTES).values()
    if not ids or not all(type(number) is int and 0 <= number < LARGEST for number in ids):
        raise InputError(
            f"{key}={name} is not a vocabulary: it must be a tokenizer.json, a vocab.txt, "
            f"or a vocab.json that gives each token an id from 0 to {LARGEST - 1:,}."
        )
    return int(max(ids)) + 1


def _lines(path: Path) -> list[Any]:
    text = decoded(path, _MOST_MEGABYTES * 2**20).rstrip("\r\n") if path.is_file() else ""
    return list(range(len(re.split(r"\r\n?|\n", text)))) if text else []  # splitlines would also cut at U+2028


def _ids(content: dict[str, Any]) -> list[Any]:
    match content:
        case {"model": {"vocab": dict(vocab)}}:
            ids = list(vocab.values())
        case {"model": {"vocab": list(pieces)}}:  # Unigram lists them in the order of their ids
            ids = list(range(len(pieces)))
        case _:
            return list(content.values())
    added = content.get("added_tokens")
    return ids + [token.get("id") for token in added if isinstance(token, dict)] if isinstance(added, list) else ids
