"""Merges a layout into the user's own command, replacing what conflicts with it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePath

from hpsearch.core.errors import InputError
from hpsearch.core.hardware import Hardware
from hpsearch.trainers.script import MASTER_ADDR, MASTER_PORT, NODE_RANK, Shell

Values = Mapping[str, object]

_STARTERS = re.compile(r"torchrun|deepspeed|accelerate|python[\d.]*")
_STARTER_MODULES = ("torch.distributed.run", "torch.distributed.launch")
_NODES_AND_RENDEZVOUS = "nnodes|nproc-per-node|node-rank|master-.*|rdzv-.*|standalone"
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=.*", re.DOTALL)


@dataclass(frozen=True)
class Command:
    """The user's command, split around the launcher. The launcher's part holds node counts, so it is rewritten."""

    wrapper: tuple[str, ...] = ()  # what comes before the launcher, such as `env A=1` or `nsys profile`
    starter: str = ""
    starter_options: tuple[str, ...] = ()
    program: tuple[str, ...] = ()  # a script, or -m and a module
    arguments: tuple[str, ...] = ()

    def start(self, tool: str, *options: str) -> list[str]:
        """Returns the words that start `tool`, from the same environment as the user's own launcher."""
        return [*self.wrapper, str(PurePath(self.starter).with_name(tool)) if self.starter else tool, *options]

    def torchrun(self, hardware: Hardware) -> list[str]:
        shape = ("--nnodes", str(hardware.num_nodes), "--nproc_per_node", str(hardware.gpus_per_node))
        rendezvous = ("--node_rank", NODE_RANK, "--master_addr", MASTER_ADDR, "--master_port", MASTER_PORT)
        theirs = self.starter_options if PurePath(self.starter).name == "torchrun" else ()
        return self.start("torchrun", *merge_options(theirs, {}, _NODES_AND_RENDEZVOUS), *shape, *rendezvous)


def split_command(words: Sequence[str]) -> Command:
    if not words:
        return Command()
    for at, word in enumerate(words):
        is_module = word in ("-m", "--module") and words[at + 1 : at + 2] and words[at + 1] not in _STARTER_MODULES
        if is_module or (word.endswith(".py") and not word.startswith("-") and not _ASSIGNMENT.fullmatch(word)):
            starters = [index for index in range(at) if _STARTERS.fullmatch(PurePath(words[index]).name)]
            wrapper = tuple(words[: starters[0] if starters else at])
            if any(PurePath(word).name in ("srun", "sbatch", "mpirun") for word in wrapper):
                raise InputError("production.command is not allowed: leave out srun or mpirun, as hpsearch adds that.")
            return Command(
                wrapper=("env", *wrapper) if wrapper and _ASSIGNMENT.fullmatch(wrapper[0]) else wrapper,
                starter=words[starters[0]] if starters else "",
                starter_options=tuple(words[starters[0] + 1 : at]) if starters else (),
                program=("-m", words[at + 1]) if is_module else (word,),
                arguments=tuple(words[at + 1 + bool(is_module) :]),
            )
    raise InputError("production.command is not allowed: it must name a Python script, or -m and a module.")


def options_of(arguments: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Splits an argparse command line into options, each with its dashed name and all of its words."""
    options: list[tuple[str, list[str]]] = [("", [])]
    for word in arguments:
        if word.startswith("--"):
            options.append((word[2:].partition("=")[0].replace("_", "-"), []))
        options[-1][1].append(word)
    return options


def option_values(arguments: Sequence[str]) -> dict[str, str]:
    """Returns the last word of each option's value. The value of a switch is the switch itself."""
    return {name: (_value_words(words) or words)[-1] for name, words in options_of(arguments) if name}


@lru_cache(maxsize=64)  # the rules call this for every layout
def option_texts(arguments: tuple[str, ...]) -> Mapping[str, str]:
    """Returns each option's whole value. The value of a switch is empty."""
    return {name: " ".join(_value_words(words)) for name, words in options_of(arguments) if name}


def _value_words(words: Sequence[str]) -> list[str]:
    return [*words[0].split("=", 1)[1:], *words[1:]]


def merge_options(arguments: Sequence[str], ours: Values, drop: str = "") -> list[str]:
    """Sets `ours` in an argparse command line.

    True adds a switch, and a list adds several words. False and None remove an option, and so does the pattern `drop`
    if it matches NAME or NAME VALUE.
    """
    replaced = {name.replace("_", "-") for name in ours}
    theirs = [
        words
        for name, words in options_of(arguments)
        if not (name in replaced or (name and matches(drop, name, " ".join(_value_words(words)))))
    ]
    merged = [word for words in theirs for word in words]
    for name, value in ours.items():
        if value is not None and value is not False:
            words = [] if value is True else value if isinstance(value, list) else [value]
            merged += [f"--{name}", *(word if isinstance(word, Shell) else str(word) for word in words)]
    return merged


@lru_cache(maxsize=2**15)  # a plan asks about the same few options for each of its layouts
def matches(pattern: str, name: str, value: str) -> bool:
    """Matches an option against a pattern for its name, optionally followed by a space and a pattern for its value."""
    # A dot does not match a newline, so a pattern for names cannot run on into the value.
    return any(re.fullmatch(pattern.replace(" ", "\n"), text) for text in (name, f"{name}\n{value}"))


def override_values(arguments: Sequence[str]) -> dict[str, str]:
    """Returns the value of each override in a Hydra command line."""
    return {word.partition("=")[0].lstrip("+~"): word.partition("=")[2] for word in arguments if word[:1] != "-"}


def merge_overrides(arguments: Sequence[str], ours: Values, drop: str = "") -> list[str]:
    """Sets `ours` in a Hydra command line. With ++, an override works whether or not the recipe has its key."""
    keys = [word.partition("=")[0].lstrip("+~") for word in arguments]
    theirs = [word for word, key in zip(arguments, keys, strict=True) if not (key in ours or re.fullmatch(drop, key))]
    theirs.sort(key=lambda word: "=" in word and word[0] != "-")  # Hydra wants its flags before all overrides
    return [*theirs, *(f"++{key}={in_hydra(value)}" for key, value in ours.items())]


def changed_job(theirs: Mapping[str, object], ours: Values) -> list[str]:
    """Warns of the user's values that are replaced. Unlike a layout, these decide what the model learns."""
    return [
        f"your {name} of {theirs[name]} is replaced by {value}, the value that the search is for. If yours is right, "
        "set it in search_config and search again."
        for name, value in ours.items()
        if name in theirs and value is not None and str(theirs[name]) not in (str(value), "auto", "-1")
    ]


def differing(theirs: Mapping[str, object], assumed: Values) -> list[str]:
    """Warns of the user's values that are kept, but differ from what the search assumes."""
    return [
        f"your {name} is {theirs[name]}, but the search is for {value}. If yours is right, set it and search again."
        for name, value in assumed.items()
        if name in theirs and str(theirs[name]).lower() != str(value).lower()
    ]


def in_hydra(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{in_hydra(one)}" for key, one in value.items()) + "}"
    if isinstance(value, str) and not re.fullmatch(r"[A-Za-z][\w-]*", value):
        return "'" + value.replace("'", "\\'") + "'"
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
