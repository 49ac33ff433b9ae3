"""Chooses the small part of the user's hardware on which the doctor's checks run, and limits their time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from hpsearch.backends.base import Backend
from hpsearch.backends.launch import Ending, Launch, Launcher, Watcher
from hpsearch.config.hardware import own_cpu, own_gpu
from hpsearch.core.hardware import Hardware, is_slice
from hpsearch.core.trial import Source
from hpsearch.search.testbed import Testbed
from hpsearch.workloads.pretrain import Pretrain

_RUN_SECONDS = 90  # for each launch
_WAIT_SECONDS = 45  # for a launch to start; twice as long if an image must be pulled
_MOST_NODES = 2  # enough to use the network
_CPU_RANKS = 2  # enough for an all-reduce


@dataclass
class BriefLauncher:
    """Gives up on a launch that does not start soon."""

    launcher: Launcher
    wait_seconds: float
    latest: Launch | None = None

    def run(self, launch: Launch, watcher: Watcher | None = None) -> Ending:
        startup = min(launch.startup_seconds, self.wait_seconds)
        self.latest = replace(launch, wait_seconds=self.wait_seconds, startup_seconds=startup)
        return self.launcher.run(self.latest, watcher)

    def admit(self, launch: Launch) -> str:
        return self.launcher.admit(launch)

    def can_rejoin(self, folder: Path) -> bool:
        return False


@dataclass(frozen=True)
class Site:
    workload: Pretrain
    testbed: Testbed
    folder: Path
    local: Launcher
    ranks_fail: bool = False  # if so, later checks use as few ranks as possible, so that they show their own faults

    @property
    def is_here(self) -> bool:
        return not self.testbed.is_remote

    @property
    def run_seconds(self) -> float:
        return max(_RUN_SECONDS, self.testbed.settings.stall_seconds or 0)

    @cached_property
    def backend(self) -> Backend:
        return self.testbed.backend_for(Source.MEASURED).for_short_checks()

    @cached_property
    def hardware(self) -> Hardware:
        """The hardware for the checks. If they run here and the job's GPUs are absent, local devices are used."""
        machine, wanted = self.testbed.machine, self.workload.job.hardware
        device, gpus = wanted.device, wanted.gpus_per_node
        nodes = 1 if self.is_here else min(wanted.num_nodes, _MOST_NODES, self.backend.most_nodes or _MOST_NODES)
        if device.kind == "cpu":
            gpus = min(gpus, max(machine.cores, _CPU_RANKS))
        elif self.is_here and not machine.gpu_names:
            device, gpus = own_cpu(machine, _CPU_RANKS, []), _CPU_RANKS
        elif self.is_here:
            device = device if device.is_called(machine.gpu_names[0]) else own_gpu(machine, [])
            gpus = min(gpus, len(list(takewhile(device.is_called, machine.gpu_names))))
        if is_slice(device.name) or (self.ranks_fail and not self.testbed.trainer.is_users_command):
            return Hardware(device, 1, 1)
        return Hardware(device, 1 if self.ranks_fail else nodes, gpus)

    @property
    def place(self) -> str:
        hardware = self.hardware
        nodes = f" over {hardware.num_nodes} nodes" if hardware.device.kind == "cpu" and hardware.num_nodes > 1 else ""
        return f"{hardware}{nodes}{' of this machine' * self.is_here}"

    @contextmanager
    def launcher(self) -> Iterator[BriefLauncher]:
        wait = max(
            _WAIT_SECONDS * (2 if self.backend.cluster.container else 1), self.testbed.settings.stall_seconds or 0
        )
        with self.backend.launcher(self.local, lambda message: None) as launcher:
            yield BriefLauncher(launcher, wait)
