"""Follows a script's assignments, branches and functions, and lists the commands that it would run."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from hpsearch.core.errors import InputError
from hpsearch.shell.conditions import Truth, truth_of
from hpsearch.shell.expansion import Expander
from hpsearch.shell.state import State, agreed
from hpsearch.shell.words import Char, Word, is_known, joined, plain, text_of, unknown

_DEEPEST, _MOST_COMMANDS = 20, 20_000
_GROUPS = ("program", "do_group", "variable_assignments", "else_clause", "compound_statement")
_ONE_STATEMENT = ("list", "pipeline", "redirected_statement", "negated_command")
_SHELL_AND_ITS_FLAG = re.compile(r"(.*/)?(ba)?sh -\w*c")
# Marks a loop over the script's arguments, which are assumed to be empty.
OVER_ARGUMENTS = re.compile(r"\$#|\bgetopts\b")
_TAKEN_TO_SUCCEED = ("true", ":", "cd", "pushd", "source", ".", "module", "conda", "echo", "mkdir", "set", "ulimit")


@dataclass(frozen=True)
class Call:
    words: tuple[Word, ...]
    at: int  # the offset in the script of the statement that holds the command
    is_sure: bool  # false behind a condition that cannot be known
    outer: tuple[Word, ...] = ()  # the words that start its shell, as in `srun bash -c`
    shells: tuple[int, ...] = ()  # the subshells that it is in
    directory: str | None = None  # its working directory, if that is known
    sourced: tuple[int, ...] = ()  # the indices, among all calls, of the `source` commands that lead to it

    @property
    def texts(self) -> list[str]:
        return [text_of(word) for word in self.words]


class _LeaveError(Exception):
    """Raised at `exit` or `return`."""


def trace(
    text: str, path: Path, environment: Mapping[str, str | None], read: Callable[[Path], str | None]
) -> list[Call]:
    """Lists the script's commands, with each export as `export NAME=value`. `read` returns a sourced file's text."""
    itself = dict.fromkeys(("0", "BASH_SOURCE"), (plain(str(path)),))
    state = State(environment, str(Path.cwd()), itself | {"@": (), "*": (), "#": (unknown("$#"),)})
    source = tuple(Char(one, ((at, at + 1),)) for at, one in enumerate(text))
    if fault := _first_error(root := _parsed(source)):
        line, cause = text.count("\n", 0, fault.start_byte) + 1, "a quote, a bracket or a block may be left open"
        raise InputError(f"{path}, line {line}, cannot be read as bash: {cause}.")
    (walk := _Walk(state, Expander(source, state), read)).to_the_end(root)
    return walk.calls


def _parsed(source: Word) -> Node:
    """Parses the source with one byte for each character, so that the tree's offsets are the source's."""
    chars = (char.text if char.is_known and len(char.text) == 1 and char.text.isascii() else "_" for char in source)
    return Parser(Language(tree_sitter_bash.language())).parse("".join(chars).encode()).root_node


def _first_error(node: Node) -> Node | None:
    if node.is_error or any(child.is_missing for child in node.children):
        return node
    return next(filter(None, (_first_error(child) for child in node.children if child.has_error)), None)


@dataclass(frozen=True)
class _Walk:
    state: State
    text: Expander
    read: Callable[[Path], str | None]
    calls: list[Call] = field(default_factory=list)
    functions: dict[str, tuple["_Walk", Node]] = field(default_factory=dict)
    place: Call = Call((), -1, True)
    depth: int = 0

    def to_the_end(self, root: Node) -> None:
        with suppress(_LeaveError):
            self.run(root)

    def run(self, node: Node) -> Truth:
        """Traces a node, and returns whether it succeeds, or None if that is unknown."""
        if node.type in _ONE_STATEMENT and self.place.at < 0:
            return self._with(at=node.start_byte).run(node)
        parts = [child for child in node.named_children if child.type != "comment"]
        match node.type:
            case "compound_statement" if node.children[0].type == "((":
                self.state.calculate(self.text.written(node))
            case kind if kind in _GROUPS:
                return self._all(parts)
            case "subshell" | "pipeline":
                for group in [parts] if node.type == "subshell" else [[part] for part in parts]:
                    with self.state.in_a_subshell(), suppress(_LeaveError):
                        self._with(shells=(*self.place.shells, len(self.calls)))._all(group)
            case "command":
                return self._command(node, parts)
            case "variable_assignment":
                return is_known(self._assign(node)) or None
            case "declaration_command" | "unset_command":
                self._declare(node, parts)
                return True
            case "redirected_statement" if parts[0].type == "command":
                # tree-sitter takes the words after a redirection for further files to redirect to.
                later = [word for part in parts[1:] for word in part.children_by_field_name("destination")[1:]]
                return self._command(parts[0], [*parts[0].named_children, *later])
            case "redirected_statement":
                return self.run(parts[0])
            case "negated_command":
                return None if (truth := self.run(parts[0])) is None else not truth
            case "test_command":
                return truth_of(node, self.text)
            case "list":
                return self._chain(parts[0], parts[1], goes_on_if=any(one.type == "&&" for one in node.children))
            case "if_statement":
                self._if(node, [part for part in parts if part.type.endswith("_clause")])
            case "case_statement":
                self._case(self.text.value(parts[0]), parts[1:])
            case "for_statement" | "while_statement" | "c_style_for_statement":
                self._loop(node)
            case "function_definition":
                self.functions[self.text.written(parts[0])] = self, parts[1]
        return None

    def _with(self, **place: object) -> "_Walk":
        return replace(self, place=replace(self.place, **place))  # type: ignore[arg-type]

    def _all(self, nodes: Sequence[Node]) -> Truth:
        return [None, *map(self.run, nodes)][-1]

    def _chain(self, first: Node, second: Node, goes_on_if: bool) -> Truth:
        if (truth := self.run(first)) is None:
            self._either(lambda walk: walk.run(second), lambda walk: None)
            return None
        return self.run(second) if truth == goes_on_if else truth

    def _if(self, node: Node, others: Sequence[Node]) -> None:
        if node.type == "else_clause":
            self.run(node)
            return
        then = next(child.start_byte for child in node.children if child.type == "then")
        parts = [part for part in node.named_children if not part.type.endswith("_clause") and part.type != "comment"]
        truth = self._all([part for part in parts if part.start_byte < then])
        ways = (
            lambda walk: walk._all([part for part in parts if part.start_byte > then]),
            lambda walk: others and walk._if(others[0], others[1:]),
        )
        self._either(*ways) if truth is None else ways[not truth](self)

    def _case(self, value: Word, items: Sequence[Node]) -> None:
        ways: list[Callable[[_Walk], object]] = []
        for item in items:
            patterns = item.children_by_field_name("value")
            body = [child for child in item.named_children if child not in patterns]
            ways.append(lambda walk, body=body: walk._all(body))  # type: ignore[misc]
            if is_known(value) and any(fnmatchcase(text_of(value), text_of(self.text.value(p))) for p in patterns):
                self._all(body)
                return
        if not is_known(value):
            self._either(*ways, lambda walk: None)

    def _loop(self, node: Node) -> None:
        """Traces a loop's body once."""
        name, values = node.child_by_field_name("variable"), node.children_by_field_name("value")
        words = [word for value in values for word in self.text.words(value)]
        if name and len(words) == 1:
            self.state.values[self.text.written(name)] = (words[0],)
        elif name:
            self.state.forget(self.text.written(name), *words)
        if node.type == "while_statement":
            conditions = node.children_by_field_name("condition")
            if not self.state.get("@") and any(OVER_ARGUMENTS.search(self.text.written(one)) for one in conditions):
                return
            self._all(conditions)
        if body := node.child_by_field_name("body"):
            self.run(body) if len(words) == 1 else self._either(lambda walk: walk.run(body), lambda walk: None)

    def _either(self, *ways: Callable[["_Walk"], object]) -> None:
        """Traces every branch.

        Afterwards, a variable is known only as far as the branches that do not exit agree on it.
        """
        state, before, ends = self.state, self.state.values, []
        for way in ways:
            state.values = dict(before)
            with suppress(_LeaveError):
                way(self._with(is_sure=False))
                ends.append(state.values)
        changed = {name for end in ends for name, value in end.items() if value is not before.get(name)}
        state.values = before | {name: agreed(name, [end.get(name, ()) for end in ends]) for name in changed}

    def _assign(self, node: Node) -> Word:
        target, value, state = node.children[0], node.child_by_field_name("value"), self.state
        name = self.text.written(target).partition("[")[0]
        before = (state.get(name) or ()) if node.children[1].type == "+=" else ()
        if value and value.type == "array":
            parts = (part for part in value.named_children if part.type != "comment")
            state.values[name] = (*before, *(word for part in parts for word in self.text.words(part)))
        elif target.type == "subscript":
            state.forget(name, *(state.get(name) or ()), self.text.value(value))
        else:
            state.values[name] = ((*joined(before[:1]), *self.text.value(value)), *before[1:])
            if state.exports_all or name in state.exported:
                self._export(node, name)
        return joined(state.values[name][:1])

    def _declare(self, node: Node, parts: Sequence[Node]) -> None:
        keyword, state = node.children[0].type, self.state
        for part in parts:
            name = re.split(r"[\[+=]", self.text.written(part))[0]
            if keyword in ("local", "declare"):
                state.make_local(name)
            if keyword == "export":
                state.exported.add(name)
            if part.type == "variable_assignment":
                self._assign(part) if keyword != "export" else self._with(at=self._start_of(node))._assign(part)
            elif keyword == "export":
                self._export(node, name)
            elif keyword == "unset" and name.isidentifier():
                state.values[name] = ()
                self._record(node, [plain("unset"), plain(name)])

    def _export(self, node: Node, name: str) -> None:
        if value := self.state.values.get(name):
            self._record(node, [plain("export"), (*plain(f"{name}="), *value[0])])

    def _command(self, node: Node, parts: Sequence[Node]) -> Truth:
        words = [word for part in parts if "redirect" not in part.type for word in self._words_of(part)]
        while words and text_of(words[0]) in ("exec", "time", "nohup", "builtin"):
            del words[0]
        if not words or self.depth > _DEEPEST or len(self.calls) > _MOST_COMMANDS:
            return None
        state, texts = self.state, [text_of(word) for word in words]
        self._record(node, words)
        program, inner = texts[0], replace(self._with(at=self._start_of(node)), depth=self.depth + 1)
        pairs = (" ".join(texts[at : at + 2]) for at in range(len(words) - 2))
        shell = next((at for at, pair in enumerate(pairs) if _SHELL_AND_ITS_FLAG.fullmatch(pair)), None)
        if program in ("exit", "return"):
            raise _LeaveError
        if program == "eval":
            inner._run_text(joined(words[1:], Char(" ")))
        elif program in ("source", ".") and texts[1:] and state.directory:
            with state.called_with(words[2:]) if words[2:] else nullcontext():
                text = self.read(Path(state.directory, texts[1])) or ""
                inner._with(sourced=(*self.place.sourced, len(self.calls) - 1))._run_text(plain(text))
        elif program in self.functions:
            home, body = self.functions[program]
            with state.called_with(words[1:]):
                replace(inner if home.place.at >= 0 else inner._with(at=-1), text=home.text).to_the_end(body)
        elif shell is not None:
            with state.in_a_subshell():
                shells, outer = (*self.place.shells, len(self.calls)), (*self.place.outer, *words[:shell])
                inner._with(shells=shells, outer=outer)._run_text(words[shell + 2])
        else:
            state.run_builtin(program, words[1:])
        return True if program in _TAKEN_TO_SUCCEED else False if program == "false" else None

    def _words_of(self, part: Node) -> list[Word]:
        if part.type != "variable_assignment":
            return self.text.words(part)
        name = plain(f"{self.text.written(part.children[0])}=")
        return [(*name, *self.text.value(part.child_by_field_name("value")))]

    def _run_text(self, chars: Word) -> None:
        source = tuple(char for char in chars if char.text)
        if not (root := _parsed(source)).has_error:
            replace(self, text=replace(self.text, source=source)).to_the_end(root)

    def _record(self, node: Node, words: Sequence[Word]) -> None:
        call = replace(self.place, words=tuple(words), at=self._start_of(node), directory=self.state.directory)
        self.calls.append(call)

    def _start_of(self, node: Node) -> int:
        return node.start_byte if self.place.at < 0 else self.place.at
