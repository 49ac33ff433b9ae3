"""Asks Slurm about the nodes on which trials will run."""

import os
import re
import threading
from collections import Counter
from collections.abc import Iterable
from functools import partial

from hpsearch.backends.base import OfferedGpus
from hpsearch.backends.patience import RefusalError, patiently
from hpsearch.backends.slurm.client import call
from hpsearch.backends.slurm.cluster import SlurmCluster
from hpsearch.core.errors import SchedulerError

_GPU_OPTIONS = ("--gpus", "--gpus-per-node", "--gpus-per-socket")
_WRONG_NAME = re.compile(r"invalid (partition|account|qos|feature)|reservation is invalid", re.IGNORECASE)


def allocated_nodes() -> int:
    """Returns the node count of the allocation that this process runs in, or 0 outside an allocation."""
    count = os.environ.get("SLURM_JOB_NUM_NODES", "") if "SLURM_JOB_ID" in os.environ else ""
    return int(count) if count.isdigit() else 0


def offered_gpus(cluster: SlurmCluster) -> list[OfferedGpus]:
    """Returns each kind of GPU that a trial could get."""
    options = dict(option.partition("=")[::2] for option in cluster.sbatch_options)
    where = [f"--partition={options['--partition']}"] if "--partition" in options else []
    if cluster.in_allocation:
        where = [f"--nodes={os.environ.get('SLURM_JOB_NODELIST', '')}"]
    ask = partial(call, "sinfo", "--noheader", "--Node", "--format=%P %G %f", *where)
    try:
        table = patiently(ask, threading.Event(), cluster.patience_seconds, "Slurm")
    except RefusalError:
        return []  # planning works without this, and a submission will show Slurm's error
    rows = [row for line in table.splitlines() if len(row := line.split()) == 3]
    offered = [
        OfferedGpus(kind, count, features.replace(",", " "))
        for partition, resources, features in rows
        if (where or partition.endswith("*")) and _satisfies(features.split(","), options.get("--constraint"))
        for kind, count in _gpus_in(resources).items()
    ]
    typed = [options.get("--gres", ""), *(f"gpu:{options[name]}" for name in _GPU_OPTIONS if name in options)]
    wanted = set(_gpus_in(",".join(typed))) - {""}
    return [gres for gres in dict.fromkeys(offered) if not wanted or gres.type in wanted]


def _gpus_in(resources: str) -> Counter[str]:
    """Counts GPUs by type in a GRES list such as gpu:a100:2(S:0,1),gpu:3g.40gb:4,shard:16. A missing count is 0."""
    counts = Counter[str]()
    for name, *parts in (item.split(":") for item in re.sub(r"\(.*?\)", "", resources).split(",")):
        if name == "gpu":
            count = int(parts.pop()) if parts and parts[-1].isdecimal() else 0
            counts[parts[0] if parts else ""] += count
    return counts


def _satisfies(features: Iterable[str], constraint: str | None) -> bool:
    """Evaluates a --constraint that uses & and |. A constraint with any other operator counts as satisfied."""
    if not constraint or re.search(r"[\[(*!]", constraint):
        return True
    return any(set(re.split("[&,]", option)) <= set(features) for option in constraint.split("|"))


def wrong_name(cluster: SlurmCluster) -> str | None:
    """Returns Slurm's error if the partition, account, QOS, reservation or feature is unknown. Nothing is queued."""
    try:
        call("sbatch", "--test-only", *cluster.sbatch_options, "--wrap=true")
    except RefusalError as error:
        return str(error) if _WRONG_NAME.search(str(error)) else None
    except SchedulerError:  # a real submission will wait for Slurm to answer
        pass
    return None
