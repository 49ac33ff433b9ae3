"""What Slurm can tell of the place where trials will run."""

import os
import re
import threading
from collections.abc import Iterable
from functools import partial

from hpsearch.launchers.slurm.client import RefusalError, call, patiently


def allocated_nodes() -> int:
    """Of the allocation that this process runs in; 0 outside one."""
    count = os.environ.get("SLURM_JOB_NUM_NODES", "") if "SLURM_JOB_ID" in os.environ else ""
    return int(count) if count.isdigit() else 0


def gpu_descriptions(partition: str | None, constraint: str | None, in_allocation: bool) -> dict[str, int]:
    """For each kind of GPU node that a trial could get: the names of its GPUs and features, and its GPU count."""
    where = [f"--partition={partition}"] if partition else []
    if in_allocation:
        where = [f"--nodes={os.environ.get('SLURM_JOB_NODELIST', '')}"]
    ask = partial(call, "sinfo", "--noheader", "--Node", "--format=%P %G %f", *where)
    try:
        table = patiently(ask, threading.Event())
    except RefusalError:
        return {}  # a plan can do without, and a submission will bring Slurm's message
    rows = [line.split() for line in table.splitlines()]
    return {
        " ".join([*re.findall(r"gpu:([A-Za-z][^:,(]*)", resources), *features.split(",")]): _gpus_in(resources)
        for name, resources, features in (row for row in rows if len(row) == 3)
        if (where or name.endswith("*")) and "gpu" in resources and _satisfies(features.split(","), constraint)
    }


def _gpus_in(resources: str) -> int:
    """Such as gpu:a100:8(S:0-1). It is 0 where that is not said."""
    return sum(map(int, re.findall(r"\bgpu(?::[^:,(]+)*?:(\d+)(?=[(,]|$)", resources)))


def _satisfies(features: Iterable[str], constraint: str | None) -> bool:
    """It understands & and |. Anything more intricate counts as met."""
    if not constraint or re.search(r"[\[(*!]", constraint):
        return True
    return any(set(re.split("[&,]", option)) <= set(features) for option in constraint.split("|"))
