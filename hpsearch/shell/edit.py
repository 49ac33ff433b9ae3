"""Changes the options of one command in a script, each in the place where it was written.

A word may come from a variable that other words use too. So an edit is accepted only if the script, when it is read
again, runs the command with that one change and no other.
"""

import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import NamedTuple

from hpsearch.core.errors import InputError
from hpsearch.shell.trace import Call
from hpsearch.shell.words import Span, Word, meaning, text_of

Options = list[tuple[str, list[Word]]]  # each option's dashed name, with its flag and then its values
Read = Callable[[str], Call]
_Meaning = list[tuple[str, list[str]]]

_OVERRIDE = re.compile(r"[+~]*[a-z][\w.]*=")  # a variable in front of a command is in capitals
_OWN_DEFAULT = re.compile(r'\b(\w+)="?\$\{\1\b')  # as in TP=${TP:-8}


class Syntax(NamedTuple):
    """How a program takes its options."""

    start: str = "--"  # the prefix of a new option
    has_underscores: bool = False
    has_overrides: bool = False  # as in model.num_layers=8
    last_wins: bool = True  # false if the launcher may take an option of the same name

    def written(self, name: str, values: Sequence[str]) -> list[str]:
        name = self.start + (name.replace("-", "_") if self.has_underscores else name)
        return [name, *values] if self.start == "--" else [f"{name}={' '.join(values)}"]


FLAGS = Syntax()


def options_in(words: Sequence[Word], syntax: Syntax = FLAGS) -> Options:
    """Groups words into options.

    Words that belong to no flag go in groups without a name, of which the first is one.
    """
    options: Options = [("", [])]
    for word in words:
        if (text := text_of(word)).startswith("--") or (syntax.has_overrides and _OVERRIDE.match(text)):
            cut = next((at for at, char in enumerate(word) if char.text == "="), len(word))
            options.append((text.lstrip("-+~").partition("=")[0].replace("_", "-"), [word[:cut], word[cut + 1 :]]))
            options[-1][1][1:] = filter(None, options[-1][1][1:])
        elif (word[0].is_known or len(options[-1][1]) == 1) and not (text == "-m" or text.endswith(".py")):
            options[-1][1].append(word)
        else:  # the word is the program, or may expand to further options
            options.append(("", [word]))
    return options


def with_options(
    text: str, read: Read, changes: Mapping[str, Sequence[str] | None], beside: Sequence[str], syntax: Syntax = FLAGS
) -> str:
    """Applies the changes. None removes an option. A new option goes after the first of `beside` that is present."""
    for name, values in sorted(changes.items(), key=lambda change: change[1] is None):
        while (edited := _changed(text, read, name, values, beside, syntax)) != text:
            text = edited
    return text


def with_word(text: str, read: Read, old: str, new: str, syntax: Syntax) -> str:
    """Replaces the word `old`, where the command has it as an option's value or by itself."""
    options = options_in(read(text).words, syntax)
    wanted = [(name, [new if word == old else word for word in words]) for name, words in _meaning(options)]
    places = (
        span for _, words in options for word in words if meaning(word) == old for span in _spans(word, word, text)
    )
    edits = (text[:start] + spelled + text[end:] for start, end in places for spelled in _spellings([new]))
    return _first_that_means(wanted, edits, read, syntax, old)


def with_export(text: str, calls: Sequence[Call], before: Call, name: str, value: str) -> str:
    line = f"export {name}={shlex.quote(value)}"
    earlier = [
        call for call in calls[: calls.index(before)] if call.texts[1:2] and call.texts[1].startswith(f"{name}=")
    ]
    if (
        earlier
        and earlier[-1].is_sure
        and (own := re.compile(rf"export {name}=[\w\"']+(?=\s)").match(text, earlier[-1].at))
    ):
        return text[: own.start()] + line + text[own.end() :]
    start = text.rfind("\n", 0, before.at) + 1
    while text[:start].endswith("\\\n"):
        start = text.rfind("\n", 0, start - 1) + 1
    return f"{text[:start]}{_indent(text, start)}{line}\n{text[start:]}"


def bypassed(text: str, edited: str) -> list[str]:
    """The variables that the edited script no longer uses for an option, and still uses for something else."""
    before, after = (Counter(re.findall(r"\$\{?(\w+)", _OWN_DEFAULT.sub("", one))) for one in (text, edited))
    return [name for name in before - after if after[name]]


def _changed(
    text: str, read: Read, name: str, values: Sequence[str] | None, beside: Sequence[str], syntax: Syntax
) -> str:
    """Makes one edit towards the wanted value. Returns the text unchanged once nothing is left to change."""
    options, goal = options_in(read(text).words, syntax), None if values is None else list(values)
    own, now = [at for at, option in enumerate(options) if option[0] == name], _meaning(options)
    wrong = [at for at in (own[-1:] if syntax.last_wins else own) if now[at][1] != goal]
    edits: Iterator[str]
    if wrong and values and len(words := options[wrong[-1]][1]) > 1:
        wanted = [*now[: wrong[-1]], (name, list(values)), *now[wrong[-1] + 1 :]]
        edits = (text[:a] + new + text[b:] for a, b in _spans(words[1], words[-1], text) for new in _spellings(values))
    elif wrong:
        wanted, edits = now[: wrong[-1]] + now[wrong[-1] + 1 :], _removals(text, options[wrong[-1]][1])
    elif own or goal is None:
        return text
    else:
        wanted, edits = [*now, (name, goal)], _additions(text, options, syntax.written(name, goal), beside)
    return _first_that_means(wanted, edits, read, syntax, syntax.written(name, ())[0])


def _first_that_means(wanted: _Meaning, edits: Iterator[str], read: Read, syntax: Syntax, what: str) -> str:
    for edited in edits:
        with suppress(InputError):
            if sorted(_meaning(options_in(read(edited).words, syntax))) == sorted(wanted):
                return edited
    raise InputError(f"no place was found in it where {what} can be changed without changing anything else")


def _meaning(options: Options) -> _Meaning:
    return [(name, [meaning(word) for word in words[bool(name) :]]) for name, words in options]


def _spans(first: Word, last: Word, text: str) -> Iterator[Span]:
    """Yields the spans that may hold the words from `first` to `last`: where they were written, then where expanded."""
    starts, ends = ([span[end] for span in char.trail] for end, char in enumerate((first[0], last[-1])))
    for start, end in product(starts, ends):
        if start < end and "\n" not in text[start:end].replace("\\\n", ""):
            yield start, end
            yield from [(start - 1, end + 1)] * (text[start - 1] == text[end : end + 1] and text[end] in "\"'")
            yield from [(start, end + 1)] * (text[end : end + 1] in ('"', "'"))


def _spellings(words: Sequence[str]) -> list[str]:
    """Returns ways to quote the words. Inside a string that is split later, quotes would be taken literally."""
    return list(dict.fromkeys([shlex.join(words), " ".join(words), shlex.join(words).replace("'", '\\"')]))


def _removals(text: str, words: Sequence[Word]) -> Iterator[str]:
    for start, end in _spans(words[0], words[-1], text):
        before, after = text[:start], text[end:]
        is_alone = not before.rpartition("\n")[2].strip() and (rest := re.match(r"[ \t]*\\?(\n|\Z)", after))
        if is_alone and rest:
            if before.rstrip(" \t").endswith("\\\n") and "\\" not in rest[0]:  # it is the command's last line
                yield before.rstrip(" \t")[:-2].rstrip(" \t") + after.lstrip(" \t")
            yield before.rstrip(" \t") + after[rest.end() :]
        yield (
            before + after.lstrip(" \t")
            if before[-1:] in "\"'(" or not before.rpartition("\n")[2].strip()
            else before.rstrip(" \t") + after
        )


def _additions(text: str, options: Options, new: Sequence[str], beside: Sequence[str]) -> Iterator[str]:
    named = [option for option in reversed(options) if option[0]]
    for _, words in sorted(named, key=lambda option: beside.index(option[0]) if option[0] in beside else len(beside)):
        for (start, end), spelled in product(_spans(words[0], words[-1], text), _spellings(new)):
            line_start, rest = text.rfind("\n", 0, start) + 1, text[end:].partition("\n")[0]
            if not text[line_start:start].strip() and re.fullmatch(r"[ \t]*(\\|#.*)?", rest):  # one option to a line
                indent, is_continued = _indent(text, line_start), text[:line_start].endswith("\\\n")
                if is_continued and not rest.strip():
                    yield f"{text[:end]} \\\n{indent}{spelled}{text[end:]}"
                line_end, mark = end + len(rest), " \\" * (rest.strip() == "\\")
                yield f"{text[:line_end]}\n{indent}{spelled}{mark}{text[line_end:]}"
            yield f"{text[:end]} {spelled}{text[end:]}"


def _indent(text: str, line_start: int) -> str:
    line = text[line_start:].partition("\n")[0]
    return line[: len(line) - len(line.lstrip())]
