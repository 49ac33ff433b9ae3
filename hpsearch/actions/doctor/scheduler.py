"""Checks that the scheduler accepts a trial's job at its full size. Nothing is submitted."""

from dataclasses import dataclass, replace
from pathlib import Path

from hpsearch.actions.doctor.site import Site
from hpsearch.backends.launch import Ending, Launch, Launcher, SilenceError, Watcher
from hpsearch.backends.registry import BACKENDS, USUAL_BACKEND
from hpsearch.core.errors import HpsearchError
from hpsearch.core.layout import Layout
from hpsearch.core.trial import Order, Outcome, Source, Status
from hpsearch.report.doctor import Finding, Verdict
from hpsearch.trainers.attempts import Attempts, time_limit
from hpsearch.trainers.builtin.engine import TRAINING_MODULE

_CHECK = "Scheduler"


@dataclass
class _DryRun:
    """Acts as both launcher and observer, so that the scheduler is asked about exactly the job that a trial submits."""

    launcher: Launcher
    answer: str = ""

    def run(self, launch: Launch, watcher: Watcher | None = None) -> Ending:
        self.answer = self.admit(launch)
        return Ending("finished")

    def admit(self, launch: Launch) -> str:
        return self.launcher.admit(launch)

    def can_rejoin(self, folder: Path) -> bool:
        return False

    def has_seen_enough(self) -> bool:
        return True

    def outcome(self, ending: Ending) -> Outcome:
        return Outcome(Status.OK)


def check_scheduler(site: Site) -> Finding:
    """Raises SilenceError if the scheduler does not answer."""
    testbed, hardware, folder = site.testbed, site.workload.job.hardware, site.folder / "job"
    if site.is_here and (chosen := testbed.backend).is_remote:
        return Finding(Verdict.FAULT, _CHECK, f"{chosen.client} is not on the PATH", chosen.advice.no_client)
    backend, seconds = testbed.backend_for(Source.MEASURED), time_limit(None, testbed.settings)
    launch = Launch(
        module=TRAINING_MODULE,
        folder=folder,
        ranks=hardware.world_size,
        nodes=hardware.num_nodes,
        on_gpus=hardware.device.kind == "cuda",
        max_seconds=seconds,
        stall_seconds=seconds,
    )
    if not testbed.trainer.runs_our_code:
        launch = replace(launch, module="", script=folder / "run.sh")
    try:
        backend.check(hardware)
        with backend.launcher(site.local, lambda message: None) as launcher:
            dry_run = _DryRun(launcher)
            Attempts(dry_run, backend.cluster).run(Order(Layout(stage_layers=())), launch, {}, lambda: dry_run)
    except SilenceError:
        raise
    except (HpsearchError, OSError) as error:
        return Finding(Verdict.FAULT, _CHECK, str(error), backend.advice.refused)
    if site.is_here and (usual := BACKENDS[USUAL_BACKEND].name) in testbed.machine.backends:
        hint = f"{usual} is installed: to check it, add cluster={USUAL_BACKEND}"
        return Finding(Verdict.NOTE, _CHECK, f"{dry_run.answer}. {hint}")
    return Finding(Verdict.OK, _CHECK, dry_run.answer)
