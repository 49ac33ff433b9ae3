"""Edits the node count and the environment that a launch script gives its trainer."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise

from hpsearch.core.errors import InputError
from hpsearch.shell import slurm
from hpsearch.shell.edit import options_in, with_export, with_options
from hpsearch.shell.launch import LaunchScript
from hpsearch.shell.words import text_of

_NODES = re.compile(r"^(#SBATCH.*?\s(?:--nodes[= ]|-N ?) *)\d+", re.MULTILINE)
_TOTALS, _RANKS_OF_MPI = ("ntasks", "gpus", "nodelist"), ("-n", "-np", "--np")


def on_nodes(script: LaunchScript, own_nodes: int | None, nodes: int, gpus_per_node: int) -> LaunchScript:
    """Returns the script edited for this many nodes, since a key on the command line may have changed the count.

    `own_nodes` is the count of the job as it is, which may come from another of its files.
    """

    def suits(text: str) -> bool:
        found, each = read(text).nodes_and_gpus
        return found in (None, nodes) and each in (None, gpus_per_node)

    def read(text: str) -> LaunchScript:
        return replace(script, text=text, nodes=nodes)

    if own_nodes == 1 < nodes and not script.finds_other_nodes:
        cause = script.keeps_nodes_apart or "it does not find the first node's address and its own node rank"
        raise InputError(f"it works on only one node as it is written: {cause}")
    if suits(text := script.text):
        return read(text)
    text, counts = _NODES.sub(rf"\g<1>{nodes}", text), {"nnodes": nodes, "num-machines": nodes}
    counts["num-processes"] = nodes * gpus_per_node
    if not suits(text):
        changes = {name: [str(counts[name])] for name, _ in options_in(script.call.words) if name in counts}
        text = with_options(text, lambda text: read(text).call, changes, ())
    limits = slurm.asked_for((resized := read(text)).header, resized.srun, nodes)[1], resized.launcher.visible_gpus
    has_gpus = all(limit >= gpus_per_node for limit in limits if limit)
    if not (suits(text) and has_gpus) or _other_counts(script) & _other_counts(resized):
        raise InputError("it asks for a different number of nodes or GPUs than this search is for")
    return resized


def _other_counts(script: LaunchScript) -> set[tuple[str, str]]:
    """Counts that are never edited. They suit another size only if the script works them out from its nodes."""
    counts = {(name, text) for name, text in (script.header | script.srun).items() if name in _TOTALS}
    counts |= {(name, text) for name, text in script.srun.items() if name == "nodes"}
    counts |= {(flag, text) for flag, text in pairwise(map(text_of, script.call.outer)) if flag in _RANKS_OF_MPI}
    return counts | {("WORLD_SIZE", ranks) for ranks in [script.exported("WORLD_SIZE") or ""] if ranks.isdecimal()}


def with_variables(script: LaunchScript, variables: Mapping[str, str]) -> LaunchScript:
    for name, value in variables.items():
        if script.exported(name) != value:
            script = replace(script, text=with_export(script.text, script.calls, script.call, name, value))
            if script.exported(name) != value:
                raise InputError(f"it sets {name} in a way that could not be changed to {value}")
    return script
