"""Reads the options of sbatch and srun, and the nodes and GPUs that they ask for."""

import math
import re
from collections.abc import Mapping, Sequence

Options = Mapping[str, str]  # by their long names

_SHORT = {"N": "nodes", "p": "partition", "A": "account", "q": "qos", "C": "constraint", "t": "time", "n": "ntasks"}
_SHORT |= {"G": "gpus", "w": "nodelist"}
_ALIASES = {"tasks-per-node": "ntasks-per-node"}
_SWITCHES_OF_SRUN = re.compile(
    r"-[luvkKQ]+|--(label|unbuffered|exclusive|overlap|exact|pty|kill-on-bad-exit|no-.*|verbose"
    r"|container-(writable|mount-home|remap-root|entrypoint|readonly))"
)
_PROGRAMS = re.compile(r"(^|/)(python[\d.]*|torchrun|accelerate|deepspeed|(ba)?sh)$")


def leading_options(words: Sequence[str]) -> tuple[dict[str, str], int]:
    """Returns the leading Slurm options, and how many words they take up."""
    options, at = {}, 0
    while at < len(words) and (word := words[at]).startswith(("-", "$")):
        if word.startswith("$"):  # the word expands to further options at run time, unless it is the program
            if not any(_PROGRAMS.search(later) for later in words[at + 1 :]):
                break
            at += 1
            continue
        name, _, value = (
            word[2:].partition("=") if word.startswith("--") else (_SHORT.get(word[1:2], word), "", word[2:])
        )
        at += 1
        if not (value or _SWITCHES_OF_SRUN.fullmatch(word)) and at < len(words) and not words[at].startswith("-"):
            value, at = words[at], at + 1
        options[_ALIASES.get(name, name)] = value
    return options, at


def asked_for(header: Options, srun: Options, given_nodes: int | None) -> tuple[int | None, int | None]:
    """The nodes, and the GPUs on each. `given_nodes` is the count that sbatch is given, if the script has none."""
    options = {**header, **srun}
    # srun may start fewer tasks than the job has, so the job's own totals come first.
    nodes = count(options, "nodes") or _nodes_for_totals(header) or _nodes_for_totals(options)
    of_a_task, in_all, all_tasks = (count(options, name) for name in ("gpus-per-task", "gpus", "ntasks"))
    tasks, known = count(options, "ntasks-per-node"), nodes or given_nodes
    by_tasks = of_a_task and of_a_task * (tasks or (all_tasks and known and all_tasks // known) or 1)
    each = gpus_per_node(options) or by_tasks or (in_all and in_all // (known or 1))
    return nodes, each or (tasks if tasks and tasks > 1 else None)


def gpus_per_node(options: Options) -> int | None:
    gres = next((one for one in options.get("gres", "").split(",") if one.startswith("gpu")), "")
    return count({"gpus-per-node": gres, **options}, "gpus-per-node")


def count(options: Options, name: str) -> int | None:
    """The whole number that an option has. It may follow a type, as in h100:8."""
    return whole(options.get(name, "").rpartition(":")[2])


def whole(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() else None


def _nodes_for_totals(options: Options) -> int | None:
    """Without --nodes, Slurm takes as many as the tasks or the GPUs need."""
    tasks = count(options, "ntasks"), count(options, "ntasks-per-node")
    gpus = count(options, "gpus"), gpus_per_node(options)
    return next((math.ceil(total / each) for total, each in (tasks, gpus) if total and each), None)
