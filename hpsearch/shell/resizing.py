"""Edits the node count and the environment that a launch script gives its trainer."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import dropwhile, pairwise

from hpsearch.core.errors import InputError
from hpsearch.shell.edit import options_in, with_export, with_options
from hpsearch.shell.launch import LaunchScript
from hpsearch.shell.words import text_of

_NODES = re.compile(r"^(#SBATCH.*?\s(?:--nodes[= ]|-N ?) *)\d+", re.MULTILINE)
_MPI = re.compile(r"(^|/)mpi(run|exec)$")


def on_nodes(script: LaunchScript, nodes: int, gpus_per_node: int) -> LaunchScript:
    """Returns the script edited for this many nodes, since a key on the command line may have changed the count."""

    def suits(text: str) -> bool:
        found, each = read(text).nodes_and_gpus
        return found in (None, nodes) and each in (None, gpus_per_node)

    def read(text: str) -> LaunchScript:
        return replace(script, text=text, nodes=nodes)

    if suits(text := script.text):
        return read(text)
    text, counts = _NODES.sub(rf"\g<1>{nodes}", text), {"nnodes": nodes, "num-machines": nodes}
    counts["num-processes"] = nodes * gpus_per_node
    if not suits(text):
        changes = {name: [str(counts[name])] for name, _ in options_in(script.call.words) if name in counts}
        text = with_options(text, lambda text: read(text).call, changes, ())
    if not suits(text) or _other_counts(script) & _other_counts(read(text)):
        raise InputError("it asks for a different number of nodes or GPUs than this search is for")
    return read(text)


def _other_counts(script: LaunchScript) -> set[tuple[str, str]]:
    """Counts that are never edited. They suit another size only if the script works them out from its nodes."""
    call, asked = script.call, script.header | script.srun
    counts = {(name, asked[name]) for name in ("ntasks", "gpus") if name in asked}
    counts |= {(name, count) for name, count in script.srun.items() if name == "nodes"}
    words = dropwhile(lambda word: not _MPI.search(word), map(text_of, (*call.outer, *call.words)))
    counts |= {(flag, count) for flag, count in pairwise(words) if flag in ("-n", "-np", "--np")}
    return counts | {("WORLD_SIZE", ranks) for ranks in [script.exported("WORLD_SIZE") or ""] if ranks.isdecimal()}


def with_variables(script: LaunchScript, variables: Mapping[str, str]) -> LaunchScript:
    for name, value in variables.items():
        if script.exported(name) != value:
            script = replace(script, text=with_export(script.text, script.calls, script.call, name, value))
            if script.exported(name) != value:
                raise InputError(f"it sets {name} in a way that could not be changed to {value}")
    return script
