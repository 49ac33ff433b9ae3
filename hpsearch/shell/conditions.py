"""Evaluates the tests `[ ... ]` and `[[ ... ]]`."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import groupby

from tree_sitter import Node

from hpsearch.shell import arithmetic
from hpsearch.shell.expansion import Expander

Truth = bool | None  # None if it is known only at run time

_COMPARISONS = {"-eq": "==", "-ne": "!=", "-lt": "<", "-le": "<=", "-gt": ">", "-ge": ">="}
# By rising precedence, each with the value that short-circuits it.
_JOINS = ((("||", "-o"), True), (("&&", "-a"), False))


def truth_of(test: Node, text: Expander) -> Truth:
    """Evaluates a test from its words alone, since tree-sitter gives its operators a different precedence from bash."""

    def word(node: Node) -> str | None:
        unset = [char for char in text.value(node) if not char.is_known]
        if any(not char.text[1:].isidentifier() or char.text[1:] in text.state.environment for char in unset):
            return None
        return "".join(char.text for char in text.value(node) if char.is_known)

    return _truth([word(node) for node in _leaves(test)][1:-1])


def _leaves(node: Node) -> Iterator[Node]:
    for child in node.children:
        is_compound = child.type in ("binary_expression", "unary_expression", "parenthesized_expression")
        yield from _leaves(child) if is_compound else [child]


def _truth(words: Sequence[str | None]) -> Truth:
    if "(" in words:
        return None
    for signs, decides in _JOINS:
        parts = [list(part) for is_sign, part in groupby(words, signs.__contains__) if not is_sign]
        if len(parts) > 1:
            truths = set(map(_truth, parts))
            return decides if decides in truths else None if None in truths else not decides
    match words:
        case ["!", *rest] if rest:
            return None if (truth := _truth(rest)) is None else not truth
        case [str(text)] | ["-n", str(text)]:
            return bool(text)
        case ["-z", str(text)]:
            return not text
        case [str(text), "=" | "==" | "!=" as sign, str(pattern)]:
            return fnmatchcase(text, pattern) != (sign == "!=")
        case [str(left), str(sign), str(right)] if sign in _COMPARISONS:
            number = arithmetic.value_of(f"{left} {_COMPARISONS[sign]} {right}", lambda name: "")
            return None if number is None else bool(number)
    return None
