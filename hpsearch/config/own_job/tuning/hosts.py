"""Finds the nodes and GPUs that DeepSpeed's launcher starts, from its hostfile and its filters."""

from hpsearch.backends.ssh.hosts import in_hostfile
from hpsearch.config.own_job.sources import Sources
from hpsearch.core.errors import InputError
from hpsearch.shell.slurm import whole


def size_under_deepspeed(sources: Sources, nodes: int | None, gpus: int | None) -> tuple[int | None, int | None]:
    """Returns the nodes and the GPUs on each. `nodes` and `gpus` are what the script says, apart from its hosts."""
    if any(map(sources.unknown, ("include", "exclude", "num_nodes"))) or not (hosts := _gpus_of_each_host(sources)):
        return nodes, gpus
    nodes, each = (whole(sources.values.get(key)) for key in ("num_nodes", "num_gpus"))
    if len(sizes := {each or slots or gpus for slots in hosts[:nodes]}) > 1:
        raise InputError(f"{sources.path} uses hosts with different numbers of GPUs. Give them all the same number.")
    return nodes or len(hosts), sizes.pop()


def _gpus_of_each_host(sources: Sources) -> list[int | None]:
    """The list is empty if the hosts are not known, and has None for a host whose GPUs are not."""
    path = sources.find(sources.values.get("hostfile", ""))
    hosts = {host.name: host.slots for host in in_hostfile(path)} if path else {}
    if included := _filter(sources, "include"):
        return [len(gpus) or hosts.get(name) for name, gpus in included.items()]
    excluded = _filter(sources, "exclude")
    left = [slots and slots - len(excluded.get(name, ())) for name, slots in hosts.items() if excluded.get(name, True)]
    return [slots for slots in left if slots != 0]


def _filter(sources: Sources, key: str) -> dict[str, set[str]]:
    """Reads a filter such as n1@n2:0,1. A host that is named without GPUs stands for all of them."""
    parts = (part.partition(":") for part in sources.values.get(key, "").split("@") if part)
    return {name: set(filter(None, gpus.split(","))) for name, _, gpus in parts}
