"""The messages between the doctor and its probe ranks. Like those ranks, this needs only the standard library."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from hpsearch.core.libraries import installed_version

PROBE_FILE = "probe.json"


@dataclass(frozen=True, kw_only=True)
class ProbeSpec:
    on_gpus: bool
    ranks_per_node: int
    packages: list[str]  # the packages whose versions to report
    rendezvous_variable: str


@dataclass(kw_only=True)
class ProbeReport:
    """A rank rewrites its report after every check, so that a later hang loses nothing."""

    versions: dict[str, str | None]  # None for a package that is missing
    lack: str = ""  # why this rank's Python cannot run the check
    gpu_name: str = ""
    gpu_memory_bytes: int = 0
    node_gb_per_s: float | None = None  # the bus bandwidth of an all-reduce within each node
    network_gb_per_s: float | None = None  # the bus bandwidth of an all-reduce over all nodes
    error: str = ""
    finished_at: float | None = None


def probe_report_file(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.json"


def installed_versions(packages: Iterable[str]) -> dict[str, str | None]:
    return {name: installed_version(name) for name in packages}
