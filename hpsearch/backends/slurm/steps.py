"""Inside an allocation, runs each launch as an srun step, which does not wait in the queue."""

import os
import time
from dataclasses import replace
from pathlib import Path

from hpsearch.backends.launch import Ending, Launch, Launcher, Watcher
from hpsearch.backends.slurm.cluster import SlurmCluster
from hpsearch.backends.slurm.endings import is_overdue, not_started, read_ending
from hpsearch.backends.slurm.scripts import write_trial_scripts
from hpsearch.backends.slurm.survey import allocated_nodes
from hpsearch.core.units import counted

_SHAPE_OF_TASKS = (
    "SLURM_CPU_BIND",
    "SLURM_DISTRIBUTION",
    "SLURM_CPUS_PER_TASK",
    "SRUN_CPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
)


class StepLauncher:
    """srun is a local process, so the local launcher watches it, and ends it if the controller is killed."""

    def __init__(self, cluster: SlurmCluster, local: Launcher) -> None:
        # The controller may be a step itself, whose resources and CPU binding a trial must not be held to.
        inherited = [name for name in os.environ if name.startswith(_SHAPE_OF_TASKS)]
        self._cluster = replace(
            cluster,
            setup=(*(f"unset {name}" for name in inherited), *cluster.setup),
            sbatch_options=(),
            cpus_per_gpu=None,  # a step divides all of the allocation's CPUs among its tasks
            srun_options=("--overlap", *cluster.srun_options),
        )
        self._local = local

    def admit(self, launch: Launch) -> str:
        job = os.environ.get("SLURM_JOB_ID")
        return f"job {job} has {counted(allocated_nodes(), 'node')}, so trials run as steps of this allocation"

    def can_rejoin(self, folder: Path) -> bool:
        return False

    def run(self, launch: Launch, watcher: Watcher | None = None) -> Ending:
        script = write_trial_scripts(self._cluster, launch, "step")
        srun = replace(launch, script=script, nodes=1, share_imports=False, environment=self._cluster.secrets)
        start = time.monotonic()

        def watch() -> bool:
            return is_overdue(launch, start) or bool(watcher and watcher())

        ending = self._local.run(srun, watch)
        if ending.reason == "stopped" and is_overdue(launch, start):
            raise not_started(launch, "its step")
        if ending.reason in ("failed", "host_oom"):
            return replace(read_ending(launch.folder), seconds=ending.seconds)
        return ending
