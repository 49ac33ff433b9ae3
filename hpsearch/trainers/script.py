"""Writes a launch as a bash script, in which the user's text is always quoted."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hpsearch.core.recipe import Recipe


class Shell(str):
    """A word of ours that the shell is meant to expand. Every other word is quoted."""


_STARTS_A_LINE = re.compile(r"--|[+~]*[\w.]+=|.*\.py$")

FURTHER_ARGUMENTS = Shell('"$@"')
NODE_RANK = Shell('"${NODE_RANK:-${SLURM_PROCID:-0}}"')
MASTER_ADDR = Shell('"${MASTER_ADDR:-127.0.0.1}"')
MASTER_PORT = Shell('"${MASTER_PORT:-29500}"')
PORT = Shell('"${HPSEARCH_PORT:-8000}"')  # of a server


def quoted(word: str) -> str:
    return word if isinstance(word, Shell) else shlex.quote(word)


def beside_script(name: str) -> Shell:
    return Shell(f'"$here"/{shlex.quote(name)}')


@dataclass(frozen=True, kw_only=True)
class Script:
    words: Sequence[str]
    environment: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # written beside the script
    setup: Sequence[str] = ()  # lines of the user's own script
    directory: Path | None = None  # the directory to run in
    in_checkout: str = ""  # a file of the checkout that the script must run in, if the user has not said where that is
    usage: str = ""  # says which further arguments the script needs
    notes: Sequence[str] = ()  # say what this layout changes in the user's command
    warnings: Sequence[str] = ()
    refusal: str = ""  # if set, the script prints this and exits before it starts anything
    on_every_node: bool = True  # false if the script submits a job of its own

    def text(self, heading: Sequence[str] = ()) -> str:
        where = "Run this script once on each node, with NODE_RANK and MASTER_ADDR set." if self.on_every_node else ""
        how = [self.refusal] if self.refusal else [where, self.usage]
        remarks = [*heading, *how, *self.notes, *(f"Warning: {warning}" for warning in self.warnings)]
        lines = [
            "#!/usr/bin/env bash",
            *(f"# {line}" for remark in remarks for line in remark.splitlines()),
            "set -e",
            *([f"echo {quoted(self.refusal)} >&2", "exit 1"] if self.refusal else []),
            *(['here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)'] if self.files else []),
            *(["set +e", *self.setup, "set -e"] if self.setup else []),
            *([f"cd {quoted(str(self.directory))}"] if self.directory else []),
            # train.sbatch starts in the folder of the search, wherever it was submitted.
            *([f'[ -f {quoted(self.in_checkout)} ] || cd "${{SLURM_SUBMIT_DIR:-.}}"'] if self.in_checkout else []),
            *(f"export {name}={quoted(value)}" for name, value in self.environment.items()),
        ]
        command = "exec"
        for previous, word in zip(["--", *self.words], self.words, strict=False):
            starts_line = word is FURTHER_ARGUMENTS or _STARTS_A_LINE.match(word)
            command += (" \\\n    " if starts_line and previous != "--" else " ") + quoted(word)
        return "\n".join([*lines, command]) + "\n"


def usage_in_checkout(trainer: str, key: str) -> str:
    """Says where to run a script that has `in_checkout`. `key` is how a search can name the checkout instead."""
    return f"Run or submit it from your clone of {trainer}. For a container, SSH or Kubernetes, search with {key}."


def search_path(recipe: Recipe) -> dict[str, str]:
    """Appends the user's Python environment to PATH, so that torchrun is found even if that is not active."""
    programs = Path(recipe.python).parent
    return {"PATH": Shell(f'"$PATH":{quoted(str(programs))}')} if programs.is_absolute() else {}
