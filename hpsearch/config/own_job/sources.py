"""Finds and edits a job's settings wherever they are: in its command, its config file, or a file that those name."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from hpsearch.config.own_job.documents import NULL, Document, Verbatim, Yaml, as_text, read_document
from hpsearch.config.own_job.reader import cannot_be_known
from hpsearch.core.errors import InputError
from hpsearch.shell.edit import Syntax, options_in
from hpsearch.shell.launch import LaunchScript
from hpsearch.shell.words import Word, is_known, text_of
from hpsearch.trainers.merging import in_hydra

_OFF = ("false", "no", "none", "null", "off", "0", "f", "n")


class File(NamedTuple):
    document: Document
    prefix: str  # added to the file's keys among the job's, such as "deepspeed."
    named_as: str


class Edits(NamedTuple):
    options: dict[str, list[str] | None]  # the command's options, by their dashed names; None removes one
    renamed: dict[str, str]  # maps a file's name in the command to the path of its edited copy
    files: dict[Path, str]


@dataclass(frozen=True)
class Sources:
    path: Path
    script: LaunchScript | None
    words: Sequence[Word]  # the job's command
    syntax: Syntax
    files: tuple[File, ...] = ()  # each comes after the file that names it
    overlay: Mapping[str, str] = field(default_factory=dict)  # overrides every written value
    usual: Mapping[str, str] = field(default_factory=dict)  # the trainer's defaults

    @cached_property
    def options(self) -> dict[str, list[Word]]:
        found = options_in(self.words, self.syntax)
        return {name.replace("-", "_"): words[1:] for name, words in found if name}

    @cached_property
    def values(self) -> dict[str, str]:
        """Every setting that is written, by key. A switch has the value "true"."""
        filed = {file.prefix + key: text for file in self.files for key, text in file.document.values.items()}
        given = {name: " ".join(map(text_of, words)) if words else "true" for name, words in self.options.items()}
        inline = {
            f"{name}.{key}": value
            for name, text in given.items()
            if text.startswith('{"')
            for key, value in Yaml(self.path, text).values.items()
        }
        return filed | inline | given | dict(self.overlay)

    def unknown(self, key: str) -> Word | None:
        return (
            None if key in self.overlay else next((one for one in self.options.get(key, ()) if not is_known(one)), None)
        )

    def first(self, *keys: str) -> str | None:
        """Returns the first of these keys that is written."""
        return next((key for key in keys if key in self.values), None)

    def matching(self, pattern: str) -> list[str]:
        """Returns the matching keys that are on.

        A key's pattern may be followed by a space and a pattern for its value.
        """
        whole = re.compile(pattern.replace(" ", "\n"), re.IGNORECASE)
        found = (key for key, text in self.values.items() if whole.fullmatch(key) or whole.fullmatch(f"{key}\n{text}"))
        return [key for key in found if self.values[key].lower() not in (*_OFF, "")]

    def text(self, *keys: str, instead: str = "") -> str:
        """Returns the value of the first key that is written, or else has a default.

        `instead` is the hpsearch key to suggest if the value is unknown.
        """
        if not (key := self.first(*keys)):
            return next((self.usual[key] for key in keys if key in self.usual), "")
        if (word := self.unknown(key)) and self.script:
            raise cannot_be_known(self.script, word, key, [f"set {instead}"] * bool(instead))
        return self.values[key]

    def number(self, *keys: str, instead: str = "", least: int = 1) -> int | None:
        if (text := self.text(*keys, instead=instead)).lower() in ("", "none", "null"):
            return None
        if not re.fullmatch(r"-?\d{1,9}", text) or int(text) < least:
            key = self.first(*keys) or keys[0]
            raise InputError(f"{self.place_of(key)}: {key} must be a whole number from {least} up, and is {text!r}.")
        return int(text)

    def is_on(self, *keys: str) -> bool:
        return self.text(*keys).lower() not in (*_OFF, "")

    def place_of(self, key: str) -> str:
        if key in self.options and self.script:
            char = next((word[0] for word in self.options[key] if word[0].trail), None)
            return f"{self.path}, line {self.script.line_of(char.trail[0][0] if char else self.script.call.at)}"
        document = next((file.document for file in self._holding(key)), None)
        line = re.search(rf"(?m)^[ \t\"]*{re.escape(key.rpartition('.')[2])}\b", document.text) if document else None
        number = f", line {line.string.count(chr(10), 0, line.start()) + 1}" if line else ""
        return f"{document.path if document else self.path}{number}"

    def find(self, name: str) -> Path | None:
        """Looks for a file from the job's working directory, which may also be any folder above the job's file."""
        here = self.script.call.directory if self.script else None
        folders = [Path(here)] if here and here != str(Path.cwd()) else []
        paths = (folder / Path(name).expanduser() for folder in (*folders, Path(), *self.path.absolute().parents))
        return next((path for path in paths if len(name) < 1000 and path.is_file()), None)

    def with_file(self, name: str, prefix: str = "", path: Path | None = None) -> "Sources":
        if not (path := path or self.find(name)):
            raise InputError(
                f"{self.path} names {name}, which is not here. Run hpsearch in the folder where the job starts."
            )
        return replace(self, files=(*self.files, File(read_document(path), prefix, name)))

    def with_texts(self, script: LaunchScript, texts: Mapping[Path, str]) -> "Sources":
        """Returns the sources as they are after an edit."""
        documents = (replace(one.document, text=texts.get(one.document.path, one.document.text)) for one in self.files)
        files = tuple(file._replace(document=document) for file, document in zip(self.files, documents, strict=True))
        return replace(self, script=script, words=script.command, files=files)

    def in_full(self, key: str) -> str:
        """Adds a file's prefix to a key, since the user may write the key as it appears in that file."""
        section = key.partition(".")[0]
        holders = (file for file in self.files if key not in self.values and "." in key and file.document.has(section))
        return next((file.prefix + key for file in holders), key)

    def differing(self, settings: Mapping[str, object]) -> dict[str, object]:
        """Returns the settings that differ from the job's. None means that the key must not be written."""

        def differs(key: str, value: object) -> bool:
            if value is None or value is NULL:
                is_set = any(f"{name}.".startswith(f"{key}.") and text != NULL for name, text in self.values.items())
                return is_set or (
                    value is NULL and key not in self.options and not any(file.document.has(key) for file in self.files)
                )
            return self.values.get(key, self.usual.get(key, "\n")).lower() != as_text(value).lower()

        return {key: value for key, value in settings.items() if differs(key, value)}

    def edits(
        self, changes: Mapping[str, object], copy_of: Callable[[Path], Path] | None, in_files: bool = True
    ) -> Edits:
        """Each change goes where its key is written. A new key goes into the file with the longest matching prefix."""
        options: dict[str, object] = {}
        of_file: dict[Path, dict[str, object]] = {file.document.path: {} for file in self.files}
        for key, value in changes.items():
            homes = [file for file in self.files if key.startswith(file.prefix) and in_files]
            home = max(homes, key=lambda file: len(file.prefix), default=None)
            # A switch takes no value, so it is removed from the command and turned off in the file.
            to_file = home and (key not in self.options or value is None or (value is False and not self.options[key]))
            if key in self.options or not home:
                options[key] = None if to_file else value
            if home and to_file:
                of_file[home.document.path][key.removeprefix(home.prefix)] = value
        edits = Edits({key.replace("_", "-"): self._as_words(key, value) for key, value in options.items()}, {}, {})
        for file in reversed(self.files):
            own = of_file[(path := file.document.path)]
            own |= {key: edits.renamed[text] for key, text in file.document.values.items() if text in edits.renamed}
            if (text := file.document.with_values(own).text) != file.document.text:
                edits.files[path] = text
                edits.renamed.update({file.named_as: str(copy_of(path))} if copy_of else {})
        named = {text_of(word) for _, words in options_in(self.words, self.syntax) for word in words}
        return edits._replace(renamed={old: new for old, new in edits.renamed.items() if old in named})

    def _as_words(self, key: str, value: object) -> list[str] | None:
        if self.syntax.has_overrides and value is not None:
            return [value if isinstance(value, Verbatim) else in_hydra(value)]
        if value is None or (value is True and not self.options.get(key)):
            return None if value is None else []
        is_capital = isinstance(value, bool) and self.values.get(key, "")[:1].isupper()
        return [str(value)] if is_capital else as_text(value).split() if isinstance(value, list) else [as_text(value)]

    def _holding(self, key: str) -> list[File]:
        return [
            file
            for file in self.files
            if key.startswith(file.prefix) and key[len(file.prefix) :] in file.document.values
        ]
