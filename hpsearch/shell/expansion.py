"""Expands a word of a script as bash does."""

import os.path
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from tree_sitter import Node

from hpsearch.shell import arithmetic
from hpsearch.shell.state import State
from hpsearch.shell.words import BREAK, Char, Span, Word, is_known, joined, plain, split, text_of, unknown

_LONGEST = 10**5
_EXPANSIONS = ("simple_expansion", "expansion", "command_substitution", "arithmetic_expansion")
_PARTS = (*_EXPANSIONS, "string", "raw_string", "ansi_c_string")
_PARAMETER = re.compile(
    r"\$\{?(?P<count>#(?=\w))?(?P<name>\w+|[@*#])(?:\[(?P<index>[^]]*)\])?(?:(?P<operator>:?[-=+?])|\}?$)"
)
# Programs whose output follows from their arguments.
_PURE: Mapping[str, Callable[..., object]] = {
    "dirname": lambda path: os.path.dirname(path) or ".",  # noqa: PTH120
    "basename": os.path.basename,
    "realpath": os.path.abspath,
    "echo": lambda *words: " ".join(words),
    "expr": lambda *words: arithmetic.value_of(" ".join(words), lambda name: ""),
}


@dataclass(frozen=True)
class Expander:
    """Expands the words of one text, which is a file or a string that is given to `eval`."""

    source: Word
    state: State

    def written(self, node: Node) -> str:
        return text_of(self.source[node.start_byte : node.end_byte])

    def words(self, node: Node) -> list[Word]:
        return split(self._chars(node))

    def value(self, node: Node | None) -> Word:
        """Expands a word as on the right of an assignment, where nothing is split."""
        chars = self._chars(node, splits=False) if node else ()
        return tuple(Char(" ") if char == BREAK else char for char in chars)

    def number(self, node: Node) -> int | None:
        inner = text_of(self._between(node, node.start_byte, node.end_byte, quoted=True))
        return arithmetic.value_of(inner.removeprefix("$").strip("[]"), self.state.text)

    def _chars(self, node: Node, splits: bool = True) -> Word:
        start, end = node.start_byte, node.end_byte
        if node.type == "raw_string":
            return self.source[start + 1 : end - 1] or (Char(""),)
        if node.type == "string":
            chars = self._between(node, start + 1, end - 1, quoted=True)
            return chars if chars or "@" in self.written(node) else (Char(""),)
        if node.type == "ansi_c_string":
            return self.source[start + 2 : end - 1]
        if node.type not in _EXPANSIONS:
            chars = self._between(node, start, end, quoted=False, splits=splits)
            is_home = self.written(node).startswith("~/") and self.state.get("HOME")
            return (*plain(self.state.text("HOME")), *chars[1:]) if is_home else chars
        # tree-sitter includes a leading space in the node.
        start += len(self.written(node)) - len(self.written(node).lstrip())
        spans = self._span(start, end)
        chars = self._expanded(node, self.written(node).strip())
        if len(chars) > _LONGEST:
            chars = self.state.unknown(self.written(node))
        marked = (char if char == BREAK else char._replace(trail=(*char.trail, *spans)) for char in chars)
        return (
            *self.source[node.start_byte : start],
            *(BREAK if splits and char.text.isspace() else char for char in marked),
        )

    def _span(self, start: int, end: int) -> tuple[Span, ...]:
        first, last = self.source[start].trail, self.source[end - 1].trail
        return ((first[0][0], last[0][1]),) if first and last and first[0] <= last[0] else ()

    def _between(self, node: Node, start: int, end: int, quoted: bool, splits: bool = False) -> Word:
        chars, at = list[Char](), start
        for part in _parts_of(node):
            if start <= part.start_byte < end:
                chars += [*_unescaped(self.source[at : part.start_byte], quoted), *self._chars(part, splits)]
                at = part.end_byte
        return (*chars, *_unescaped(self.source[at:end], quoted))

    def _expanded(self, node: Node, written: str) -> Word:
        if node.type == "arithmetic_expansion" or written.startswith("$(("):
            return self.state.unknown(written) if (number := self.number(node)) is None else plain(str(number))
        if node.type == "command_substitution":
            return self._output(node) or self.state.unknown(written)
        if not (match := _PARAMETER.match(written)):
            return self.state.unknown(written)
        name, operator, index = match["name"], match["operator"] or "", match["index"]
        elements = self.state.get(name)
        if name in "@*" or index in ("@", "*"):
            elements = elements or ()
            between = Char(" ") if "*" in (name, index) else BREAK  # within quotes, * makes one word
            value = plain(str(len(elements))) if match["count"] else joined(elements, between)
        elif match["count"] or (at := arithmetic.value_of(index or "0", self.state.text)) is None:
            return self.state.unknown(written)
        else:
            value = joined((elements or ())[at : at + 1])
        is_set = elements is not None and (bool(text_of(value)) or not operator.startswith(":"))
        if operator[-1:] not in ("-", "=", "+"):
            return unknown(f"${name}") if elements is None else value
        if is_set != operator.endswith("+"):
            return value if is_set else ()
        other = self._between(node, node.end_byte - len(written) + match.end(), node.end_byte - 1, quoted=False)
        if operator.endswith("="):
            self.state.values[name] = (other,)
        return other

    def _output(self, node: Node) -> Word | None:
        if [child.type for child in node.named_children] != ["command"]:
            return None
        words = [word for child in node.named_children[0].named_children for word in self.words(child)]
        if not words or not all(map(is_known, words)):
            return None
        program, *arguments = map(text_of, words)
        try:
            output = self.state.directory if program == "pwd" else _PURE[program](*arguments)
        except (KeyError, TypeError):
            return None
        return None if output is None else plain(str(output))


def _parts_of(node: Node) -> Iterator[Node]:
    for child in node.named_children:
        yield from [child] if child.type in _PARTS else _parts_of(child)


def _unescaped(chars: Word, quoted: bool) -> Iterator[Char]:
    rest = iter(chars)
    for char in rest:
        if char.text != "\\" or (escaped := next(rest, None)) is None:
            yield char
        elif escaped.text != "\n":
            yield from [char, escaped] if quoted and escaped.text not in '$`"\\' else [escaped]
