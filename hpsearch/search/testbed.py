"""Where and how a search's trials run: on which trainer, through which backend, from which machine."""

import sys
from dataclasses import dataclass, replace
from typing import Any

from hpsearch.backends.base import Backend
from hpsearch.backends.local import Local
from hpsearch.core.hardware import Machine
from hpsearch.core.identity import fingerprint, identity_of
from hpsearch.core.job import Job
from hpsearch.core.request import TrialSettings
from hpsearch.core.trial import Source
from hpsearch.core.units import GIB
from hpsearch.trainers.base import Trainer

_MOST_TRACES_AT_ONCE = 4
_BYTES_PER_TRACE = GIB


@dataclass(frozen=True, kw_only=True)
class Testbed:
    __test__ = False  # for pytest

    trainer: Trainer
    backend: Backend  # the chosen backend, which this machine may be unable to reach
    machine: Machine
    settings: TrialSettings

    @property
    def is_remote(self) -> bool:
        """Whether trials that use GPUs run somewhere other than this machine."""
        return self.backend.name in self.machine.backends

    @property
    def runs_this_python(self) -> bool:
        """Whether trials use this Python's libraries. A container or a `module load` can provide other ones."""
        cluster = self.backend.cluster
        has_own_libraries = cluster.container or cluster.setup or "PYTHONPATH" in cluster.environment
        return not self.is_remote or (cluster.python == sys.executable and not has_own_libraries)

    def backend_for(self, source: Source) -> Backend:
        if self.is_remote and source in (Source.MEASURED, Source.PROFILED):
            return self.backend
        return Local(replace(self.backend.cluster, container=None))

    def why_no_program(self, job: Job) -> str | None:
        return self.trainer.lacks_program(job, self.backend.cluster, self.is_remote)

    def at_once(self, source: Source) -> int:
        """How many trials may run at once. This is above 1 only if trials cannot disturb each other."""
        machine, backend = self.machine, self.backend_for(source)
        if source is Source.TRACED:
            return max(1, min(machine.cores, machine.host_memory_bytes // 2 // _BYTES_PER_TRACE, _MOST_TRACES_AT_ONCE))
        return backend.cluster.max_jobs if backend.submits_jobs else 1

    def identity(self, job: Job, source: Source) -> dict[str, Any]:
        """The trainer's identity, with the workload and the parts of the environment that can change its speed."""
        engine = self.trainer.identity(job, self.settings)
        if finetuning := job.finetuning:
            engine["workload"] = identity_of(finetuning) | {"samples": fingerprint({"samples": finetuning.samples})}
        environment = self.backend.cluster.environment if source is not Source.TRACED else {}
        firsts = {knob.name: knob.first for knob in self.trainer.recipe.extra_knobs if knob.first is not None}
        surroundings = {"environment": environment, "extra_knobs": firsts, **self.backend_for(source).identity()}
        return engine | {name: value for name, value in surroundings.items() if value}
