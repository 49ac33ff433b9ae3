"""The commands of the tools that are built on the Trainer, such as `axolotl train`."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from hpsearch.config.own_job.documents import SUFFIXES
from hpsearch.config.own_job.sources import Sources
from hpsearch.shell.words import text_of
from hpsearch.trainers.merging import merge_options

OF_A_LAUNCHER = "num-(processes|machines)|nproc-per-node|nnodes|main-process-port|launcher|accelerate-config"


def tool_at(command: Sequence[str], *names: str) -> int | None:
    """Returns the index of one of these tools in the command, if a word follows it."""
    return next((at for at, word in enumerate(command[:-1]) if PurePath(word).name in names), None)


def with_module(
    command: Sequence[str], at: int | None, module: str, launcher: Sequence[str] = ("torchrun",)
) -> list[str]:
    """Replaces the tool and its subcommand with a launcher and a module.

    The tool would start a node's ranks its own way.
    """
    if at is None:
        return list(command)
    arguments = list(command[at + 2 :])
    arguments = merge_options(arguments[: arguments.index("--")] if "--" in arguments else arguments, {}, OF_A_LAUNCHER)
    return [*command[:at], str(PurePath(command[at]).with_name(launcher[0])), *launcher[1:], "-m", module, *arguments]


def with_first_config(sources: Sources, after: str) -> Sources:
    words = [text_of(word) for word in sources.words]
    start = next(at for at, word in enumerate(words) if re.search(after, word))
    names = (
        word for word, before in zip(words[start + 1 :], words[start:], strict=False) if not before.startswith("--")
    )
    name = next((word for word in names if word.lower().endswith(SUFFIXES) and "=" not in word), None)
    return sources.with_file(name) if name else sources
