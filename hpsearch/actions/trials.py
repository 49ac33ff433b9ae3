"""Sets up what runs a search's trials: the launcher for its cluster, and its engine on that."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from hpsearch.actions.engines import engine_for, identity_of
from hpsearch.core.protocol import read_message
from hpsearch.core.request import Request
from hpsearch.core.trial import Order, Source
from hpsearch.core.units import counted
from hpsearch.engines.attempts import ORDER_FILE, Engine
from hpsearch.launchers.launch import Launcher
from hpsearch.launchers.slurm.jobs import JobLauncher, cancel_left_over, left_over
from hpsearch.launchers.slurm.steps import StepLauncher
from hpsearch.report.folder import ResultsFolder
from hpsearch.report.terminal import say

_NO_BEARING_ON_SPEED = ("--account", "--qos", "--reservation", "--mail", "--comment", "--nice")


def uses_slurm(request: Request, source: Source) -> bool:
    really_runs = source in (Source.MEASURED, Source.PROFILED)
    return really_runs and request.cluster.type == "slurm" and request.machine.has_slurm


def engine_identity(request: Request, source: Source) -> dict[str, Any]:
    """With the surroundings that can change its speed."""
    engine = identity_of(request)
    cluster = request.cluster
    surroundings: dict[str, Any] = {"environment": cluster.environment if source is not Source.TRACED else {}}
    if uses_slurm(request, source):
        options = (*cluster.sbatch_options, *cluster.srun_options)
        surroundings |= {
            "slurm": ["slurm", *(option for option in options if not option.startswith(_NO_BEARING_ON_SPEED))],
            "setup": list(cluster.setup),
            "container": cluster.container,
        }
    return engine | {name: value for name, value in surroundings.items() if value}


@contextmanager
def open_engine(request: Request, source: Source, folder: ResultsFolder, local: Launcher) -> Iterator[Engine]:
    cluster, launcher = request.cluster, local
    with JobLauncher(cluster, say) as jobs:
        if uses_slurm(request, source):
            launcher = StepLauncher(cluster, local) if cluster.in_allocation else jobs
        else:
            cluster = replace(cluster, container=None)
        yield engine_for(request, source, launcher, cluster, folder.compiled)


def jobs_to_rejoin(request: Request, source: Source, folder: ResultsFolder, fingerprint: str) -> dict[Order, Path]:
    """Those that a killed controller of this search left, with their folders. Another search's are cancelled."""
    submits_jobs = uses_slurm(request, source) and not request.cluster.in_allocation
    ours, cancelled = {}, 0
    for logs in left_over(folder.logs) if request.machine.has_slurm else ():
        order = _order_in(logs)
        if (
            order
            and submits_jobs
            and folder.owner_of(folder.logs / logs.relative_to(folder.logs).parts[0]) == fingerprint
        ):
            ours[order] = logs
        else:
            cancelled += cancel_left_over(logs)
    if cancelled:
        say(f"Cancelled {counted(cancelled, 'job')} that a different search left in this folder.")
    return ours


def _order_in(logs: Path) -> Order | None:
    try:
        return read_message(logs / ORDER_FILE, Order)
    except (OSError, ValidationError):
        return None
