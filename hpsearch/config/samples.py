"""Tokenises the first samples of the user's data file, as their trainer would."""

import json
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import webencodings

from hpsearch.config.files import LARGEST_CONFIG, decoded
from hpsearch.config.hub import locate, read_json
from hpsearch.core.errors import InputError

_KEY = "search_config.workload."
_MOST_SAMPLES, _MOST_CHARACTERS = 256, 2**24
_USUAL_FIELDS = ("text", "messages", "conversations")
_PARTS_OF_A_SAMPLE = ("instruction", "input", "output", "prompt", "completion")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}

Chat = list[dict[str, Any]]


def read_samples(path: Path, field: str | None, tokenizer: str | None, longest: int) -> tuple[tuple[int, ...], ...]:
    """A sample is a line of text, or one field of a JSON line or of an item in a JSON array."""
    is_json = path.suffix.lower() in (".jsonl", ".json", ".ndjson")
    records = [_field(path, number, line, field) if is_json else line for number, line in _first_lines(path, is_json)]
    if tokenizer is None:
        raise InputError(f"{_KEY}data_file needs {_KEY}tokenizer: a hub name, a folder or a tokenizer.json.")
    encoder, has_chats = _encoder(tokenizer), any(isinstance(record, list) for record in records)
    as_text = _chat_template(tokenizer) if has_chats else str
    texts = [(record if isinstance(record, str) else as_text(record))[: 64 * longest] for record in records]
    texts = [text.encode(errors="replace").decode() for text in texts]
    encodings = encoder.encode_batch(texts, add_special_tokens=not has_chats)  # a chat template adds its own
    samples = tuple(tuple(encoding.ids[:longest]) for encoding in encodings if len(encoding.ids) > 1)
    if not samples:
        raise InputError(f"{_KEY}data_file={path} holds no text of two tokens or more.")
    return samples


def _first_lines(path: Path, is_json: bool) -> list[tuple[int, str]]:
    try:
        with path.expanduser().open("rb") as file:
            text, _ = webencodings.decode(file.read(4 * _MOST_CHARACTERS), "utf-8")
    except OSError as error:
        raise InputError(f"Cannot read {_KEY}data_file={path}: {error.strerror}.") from None
    head = re.sub(r"\r\n?", "\n", text)[:_MOST_CHARACTERS]
    if is_json and head.lstrip().startswith("["):
        return list(islice(_items(head), _MOST_SAMPLES))
    whole_lines = head.rpartition("\n")[0] if len(head) == _MOST_CHARACTERS and "\n" in head else head
    numbered = ((number, line) for number, line in enumerate(whole_lines.split("\n"), 1) if line.strip())
    return list(islice(numbered, _MOST_SAMPLES))


def _items(array: str) -> Iterator[tuple[int, str]]:
    """Yields each item of a JSON array with its line number. The array may be cut short."""
    decoder, end, line, counted = json.JSONDecoder(), array.index("[") + 1, 1, 0
    with suppress(ValueError, RecursionError):
        while gap := _BETWEEN_ITEMS.match(array, end):
            _, end = decoder.raw_decode(array, start := gap.end())
            line, counted = line + array.count("\n", counted, start), start
            yield line, array[start:end]


def _field(path: Path, number: int, line: str, name: str | None) -> str | Chat:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"Line {number} of {path} is not JSON: {error}.") from None
    record = record if isinstance(record, dict) else {}
    parts = [record[part] for part in _PARTS_OF_A_SAMPLE if isinstance(record.get(part), str)]
    if parts[1:] and not name and record.keys().isdisjoint(_USUAL_FIELDS):
        return "\n".join(parts)
    name = name or next((usual for usual in _USUAL_FIELDS if usual in record), _USUAL_FIELDS[0])
    value = record.get(name)
    if isinstance(value, list) and all(isinstance(turn, dict) for turn in value):
        return [_turn(turn) for turn in value]
    if not isinstance(value, str):
        others = ", ".join(key for key in record if key != name)
        fix = f"Set {_KEY}text_field to one of: {others}" if others else "Fix or remove that line"
        raise InputError(f"Line {number} of {path} has no text in {name!r}. {fix}.")
    return value


def _turn(turn: dict[str, Any]) -> dict[str, Any]:
    if "value" not in turn:
        return turn
    return {"role": _SHAREGPT_ROLES.get(speaker := str(turn.get("from")), speaker), "content": turn["value"]}


def _encoder(name: str) -> Any:
    if find_spec("tokenizers") is None:
        raise InputError(f"{_KEY}data_file needs the tokenizers library. Run: pip install tokenizers")
    from tokenizers import Tokenizer  # this and jinja2 are slow to import, and seldom needed

    file = locate(f"{_KEY}tokenizer", name, ["tokenizer.json"])
    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # tokenizers raises plain Exception
        raise InputError(f"Cannot load the tokenizer {name}: {' '.join(str(error).split())[:200]}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _chat_template(name: str) -> Callable[[Chat], str]:
    """Renders chats as transformers does. Roles and a system prompt can be half of a short chat's tokens."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    folder = str(Path(name).parent) if name.lower().endswith(".json") else name
    config, own_file = (_optional(folder, file) for file in ("tokenizer_config.json", "chat_template.jinja"))
    settings = read_json(config, 50) if config else {}
    source = decoded(own_file, LARGEST_CONFIG) if own_file else settings.get("chat_template")
    if not isinstance(source, str):
        raise InputError(f"{_KEY}data_file holds chats, but {name} has no chat template. Set {_KEY}tokenizer.")
    source = re.sub(r"(\{%-?\s*)(end)?generation\b", lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source)
    tokens = {key: one.get("content") if isinstance(one, dict) else one for key, one in settings.items()}
    names = {key: token for key, token in tokens.items() if key.endswith("_token")} | {"strftime_now": time.strftime}
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])

    compiled = cache(jinja.from_string)

    def as_text(chat: Chat) -> str:
        try:
            return compiled(source).render(names, messages=chat, add_generation_prompt=False)
        except Exception as error:  # a template can raise anything
            raise InputError(f"The chat template of {name} fails on a chat in data_file: {error}") from None

    return as_text


def _optional(folder: str, file: str) -> Path | None:
    try:
        return locate(f"{_KEY}tokenizer", folder, [file])
    except InputError:
        return None
