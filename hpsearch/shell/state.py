"""The state of a shell while a script is traced, and the built-in commands that change it."""

import os.path
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from hpsearch.shell.words import Char, Word, is_known, joined, meaning, plain, text_of, unknown

Values = dict[str, tuple[Word, ...]]  # every value is an array, as any bash variable can be treated as one
_CHANGED_BY_ARITHMETIC = re.compile(r"([A-Za-z_]\w*)\s*(?:\+\+|--|[-+*/%]?=(?!=))")


@dataclass
class State:
    environment: Mapping[str, str | None]  # None marks a variable that is set only when the script runs
    directory: str | None
    values: Values = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    exports_all: bool = False
    # The variables hidden by each active function's locals.
    _shadowed: list[dict[str, tuple[Word, ...] | None]] = field(default_factory=list)

    def get(self, name: str) -> tuple[Word, ...] | None:
        if name in self.values:
            return self.values[name]
        if name not in self.environment:
            return None
        return (unknown(f"${name}") if (text := self.environment[name]) is None else plain(text),)

    def text(self, name: str) -> str:
        return text_of(joined(self.get(name) or ()))

    def unknown(self, expression: str) -> Word:
        """Returns an unknown value that depends on every variable that the expression names."""
        names = dict.fromkeys(re.findall(r"\w+", expression))
        return unknown(
            expression, " ".join(meaning(joined(self.values[name])) for name in names if name in self.values)
        )

    def forget(self, name: str, *basis: Word) -> None:
        self.values[name] = (unknown(f"${{{name}}}", meaning(joined(basis))),)

    def calculate(self, arithmetic: str) -> None:
        for name in _CHANGED_BY_ARITHMETIC.findall(arithmetic):
            self.forget(name, self.unknown(arithmetic))

    def make_local(self, name: str) -> None:
        if self._shadowed:
            self._shadowed[-1].setdefault(name, self.values.get(name))

    def run_builtin(self, program: str, arguments: Sequence[Word]) -> None:
        texts = [text_of(word) for word in arguments]
        if program in ("cd", "pushd", "popd"):
            is_found = self.directory and arguments and is_known(arguments[-1])
            self.directory = os.path.normpath(Path(self.directory or "", texts[-1])) if is_found else None
        elif program in ("read", "mapfile", "readarray") or (program == "printf" and texts[:1] == ["-v"]):
            for name in filter(str.isidentifier, texts[1:2] if program == "printf" else texts):
                self.forget(name, *arguments)
        elif program == "let":
            self.calculate(" ".join(texts))
        elif program == "shift":
            self._set_arguments(self.values["@"][int(texts[0]) if texts and texts[0].isdecimal() else 1 :])
        elif program == "set" and "--" in texts:
            self._set_arguments(arguments[texts.index("--") + 1 :])
        elif program == "set" and (flag := next((text for text in texts if re.fullmatch(r"[-+]\w*a\w*", text)), None)):
            self.exports_all = flag[0] == "-"

    @contextmanager
    def called_with(self, arguments: Sequence[Word]) -> Iterator[None]:
        before = self.values["@"]
        self._set_arguments(arguments)
        self._shadowed.append({})
        try:
            yield
        finally:
            shadowed = self._shadowed.pop()
            self.values = {name: one for name, one in (self.values | shadowed).items() if one is not None}
            self._set_arguments(before)

    @contextmanager
    def in_a_subshell(self) -> Iterator[None]:
        before = dict(self.values), set(self.exported), self.directory
        try:
            yield
        finally:
            self.values, self.exported, self.directory = before

    def _set_arguments(self, arguments: Sequence[Word]) -> None:
        kept = {name: value for name, value in self.values.items() if not name.isdecimal() or name == "0"}
        numbered = {str(at): (word,) for at, word in enumerate(arguments, 1)}
        self.values = kept | numbered | dict.fromkeys("@*", tuple(arguments))


def agreed(name: str, ends: Sequence[tuple[Word, ...]]) -> tuple[Word, ...]:
    """Merges a variable's values after branches of which any may have run.

    If some only append to it, its start is known.
    """
    texts = [meaning(joined(end)) for end in ends]
    if len(set(texts)) == 1:
        return ends[0]
    shortest = min(ends, key=lambda end: len(joined(end)))
    start = meaning(joined(shortest))
    if not start or not all(text.startswith(start) and (text[len(start) :] or " ")[0].isspace() for text in texts):
        return (unknown(f"${{{name}}}", " ".join(texts)),)
    rest = unknown(f"${{{name}}}", " ".join(text[len(start) :] for text in texts))
    return (*shortest, rest) if any(len(end) > 1 for end in ends) else ((*shortest[0], Char(" "), *rest),)
