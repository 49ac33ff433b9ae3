"""Reads a trainer's config file as values by dotted key, and edits it without touching any other character."""

import json
import re
import tomllib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, Self

import tomlkit
import yaml

from hpsearch.config.files import LARGEST_CONFIG, decoded
from hpsearch.core.errors import InputError

SUFFIXES = (".yaml", ".yml", ".json", ".toml")
_MOST_VALUES = 100_000  # counted with aliases expanded
_NULL = "tag:yaml.org,2002:null"


class Verbatim(str):
    """A value as the user typed it. The file's own format decides its type."""


NULL = Verbatim("null")  # an explicit null, for where leaving the key out would mean something else


def read_document(path: Path) -> "Document":
    text = re.sub(r"\r\n?", "\n", decoded(path, LARGEST_CONFIG))
    return (Toml if path.suffix.lower() == ".toml" else Yaml)(path, text)


def as_text(value: object) -> str:
    """Returns a value in the form that `Document.values` holds it."""
    if isinstance(value, list):
        return " ".join(map(as_text, value))
    return value if isinstance(value, str) else json.dumps(value)


@dataclass(frozen=True)
class Document(ABC):
    path: Path
    text: str

    @cached_property
    def values(self) -> dict[str, str]:
        """The file's values by dotted key, without nulls. A list's items are separated by spaces."""
        return dict(_flattened(self._tree(), ""))

    def with_values(self, changes: Mapping[str, object]) -> Self:
        """Applies the changes.

        None removes a key. An edit that changes another value, as through an alias, is refused.
        """
        document = self
        for key, value in changes.items():
            edited = replace(document, text=document._with(key.split("."), value))
            kept = {name: text for name, text in document.values.items() if not f"{name}.".startswith(f"{key}.")}
            if edited.values != kept | dict(_flattened(value, key)):
                raise InputError(
                    f"no place was found in {self.path} where {key} can be changed without changing anything else"
                )
            document = edited
        return document

    def has(self, key: str) -> bool:
        """Returns whether the key is present, even if it is null."""
        node: Any = self._tree()
        for name in key.split("."):
            if not isinstance(node, dict) or name not in node:
                return False
            node = node[name]
        return True

    @abstractmethod
    def _tree(self) -> object: ...

    @abstractmethod
    def _with(self, path: list[str], value: object) -> str: ...


class Toml(Document):
    def _tree(self) -> object:
        try:
            return tomllib.loads(self.text, parse_float=str)
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{self.path} is not valid TOML: {error}.") from None

    def _with(self, path: list[str], value: object) -> str:
        config: Any = tomlkit.parse(self.text)
        table = reduce(lambda outer, section: outer.setdefault(section, {}), path[:-1], config)
        if value is None:
            table.pop(path[-1], None)
        else:
            table[path[-1]] = tomlkit.value(str(value)) if _is_literal(value) else value
        return tomlkit.dumps(config)


class Yaml(Document):
    """A YAML or JSON file. Of two equal keys the last counts, as it does for the trainers."""

    @cached_property
    def _root(self) -> yaml.MappingNode:
        try:  # JSON may be indented with tabs
            root = yaml.compose(re.sub("[\t\x80-\x9f]", " ", self.text), yaml.SafeLoader)
        except (yaml.YAMLError, RecursionError) as error:
            mark, cause = getattr(error, "problem_mark", None), getattr(error, "problem", "it is not plain text")
            raise InputError(
                f"{self.path}{f', line {mark.line + 1},' if mark else ''} cannot be read: {cause}."
            ) from None
        if not isinstance(root, yaml.MappingNode):
            raise InputError(f"{self.path} must hold `key: value` lines.")
        return root

    def _tree(self) -> object:
        left = iter(range(_MOST_VALUES))

        def built(node: yaml.Node) -> Any:
            if next(left, None) is None:
                raise RecursionError
            if isinstance(node, yaml.MappingNode):
                own = {str(key.value): built(value) for key, value in node.value}
                merged = own.pop("<<", [])
                bases = merged if isinstance(merged, list) else [merged]
                return {
                    key: value
                    for base in (*reversed(bases), own)
                    if isinstance(base, dict)
                    for key, value in base.items()
                }
            if isinstance(node, yaml.SequenceNode):
                return list(map(built, node.value))
            return None if node.tag == _NULL else node.value

        try:
            return built(self._root)
        except RecursionError:
            raise InputError(
                f"{self.path} has more than {_MOST_VALUES:,} values, or an alias that contains itself."
            ) from None

    def _with(self, path: list[str], value: object) -> str:
        text, parent = self.text, self._root
        while (pair := next((one for one in reversed(parent.value) if one[0].value == path[0]), None)) and path[1:]:
            if not isinstance(pair[1], yaml.MappingNode):
                break
            parent, path = pair[1], path[1:]
        if value is None:
            return self._without(pair, parent) if pair and not path[1:] else text
        written = self._written(reduce(lambda inner, name: {name: inner}, reversed(path[1:]), value))
        if not pair:
            return self._with_new(parent, path[0], written)
        key, old = pair
        if isinstance(old, yaml.ScalarNode) and old.value and old.start_mark.index >= key.end_mark.index:
            return text[: old.start_mark.index] + written + text[old.end_mark.index :]
        return f"{text[: key.end_mark.index]}: {written}{text[self._end_of(pair) :]}"

    def _with_new(self, parent: yaml.MappingNode, name: str, written: str) -> str:
        text, pairs = self.text, parent.value
        indent = re.split(r"\S", text[text.rfind("\n", 0, pairs[0][0].start_mark.index) + 1 :])[0] if pairs else ""
        if not parent.flow_style:
            end = (text + "\n").index("\n", self._end_of(pairs[-1]))
            return f"{text[:end]}\n{indent}{name}: {written}{text[end:]}"
        end = self._end_of(pairs[-1]) if pairs else parent.start_mark.index + 1
        gap = "" if not pairs else f",\n{indent}" if parent.end_mark.line > parent.start_mark.line else ", "
        return f"{text[:end]}{gap}{json.dumps(name)}: {written}{text[end:]}"

    def _without(self, pair: tuple[yaml.Node, yaml.Node], parent: yaml.MappingNode) -> str:
        before, after = self.text[: pair[0].start_mark.index], self.text[self._end_of(pair) :]
        if not parent.flow_style:
            return before.rstrip(" \t") + after.partition("\n")[2]
        comma = re.match(r"\s*,\s*", after)
        return before + after[comma.end() :] if comma else before.rstrip().removesuffix(",") + after

    def _end_of(self, pair: tuple[yaml.Node, yaml.Node]) -> int:
        """Finds where a value's text ends.

        PyYAML ends a block after the comments below it, and puts an alias at its anchor.
        """
        key, node = pair
        while (
            isinstance(node, yaml.CollectionNode)
            and not node.flow_style
            and node.start_mark.index >= key.end_mark.index
        ):
            key, node = node.value[-1] if isinstance(node, yaml.MappingNode) else (key, node.value[-1])
        if node.start_mark.index >= key.end_mark.index:
            return len(self.text[: node.end_mark.index].rstrip())
        alias = re.compile(r"\*[\w-]+").search(self.text, key.end_mark.index)
        return alias.end() if alias else key.end_mark.index

    def _written(self, value: object) -> str:
        is_plain = (
            isinstance(value, str) and re.fullmatch(r"[A-Za-z_/][\w./-]*", value) and yaml.safe_load(value) == value
        )
        return (
            str(value)
            if _is_literal(value) or (is_plain and self.path.suffix.lower() != ".json")
            else json.dumps(value)
        )


def _is_literal(value: object) -> bool:
    return isinstance(value, Verbatim) and bool(
        re.fullmatch(r"null|true|false|-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?", value)
    )


def _flattened(value: object, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flattened(inner, f"{key}.{name}" if key else str(name))
    elif value is not None and value != NULL:
        yield key, as_text(value) if isinstance(value, str | bool | list) else str(value)
