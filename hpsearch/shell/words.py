"""Text that remembers where in a script each of its characters came from."""

import shlex
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

_LONGEST_BASIS = 10**4
Span = tuple[int, int]


class Char(NamedTuple):
    text: str  # one character, or for an unknown value the whole expression that stands for it
    trail: tuple[Span, ...] = ()  # where it was written, and then each expansion that brought it here
    is_known: bool = True
    basis: str = ""  # for an unknown value, the values that it depends on or may have


Word = tuple[Char, ...]
BREAK = Char(" ", ((-1, -1),))  # between two words of one expansion


def plain(text: str) -> Word:
    return tuple(map(Char, text))


def unknown(expression: str, basis: str = "") -> Word:
    return (Char(expression, (), is_known=False, basis=basis[:_LONGEST_BASIS]),)


def meaning(word: Iterable[Char]) -> str:
    """Returns a text that is equal for two words only if they are sure to have the same value."""
    return "".join(f"{char.text}<{char.basis} >" if char.basis else char.text for char in word)


def text_of(word: Iterable[Char]) -> str:
    return "".join(char.text for char in word)


def is_known(word: Iterable[Char]) -> bool:
    return all(char.is_known for char in word)


def split(chars: Iterable[Char]) -> list[Word]:
    return [tuple(word) for is_break, word in groupby(chars, lambda char: char == BREAK) if not is_break]


def joined(words: Iterable[Word], between: Char = BREAK) -> Word:
    return tuple(char for word in words for char in (between, *word))[1:]


def as_shell(word: Word) -> str | None:
    """Quotes a word so that only environment variables are left to expand. Returns None if anything else is unknown."""
    parts = []
    for known, chars in groupby(word, lambda char: char.is_known):
        run = list(chars)
        if not known and not all(char.text[1:].isidentifier() for char in run):
            return None
        parts.append(shlex.quote(text_of(run)) if known else "".join(f'"${{{char.text[1:]}}}"' for char in run))
    return "".join(parts)
