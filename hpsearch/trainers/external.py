"""Runs trials on the user's own trainer, by running its launch file as in production and reading the output."""

import hashlib
import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from hpsearch.backends.launch import Launch
from hpsearch.core.cluster import Cluster
from hpsearch.core.estimate import Estimate
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.recipe import Recipe
from hpsearch.core.request import TrialSettings
from hpsearch.core.serving import job_of_trial
from hpsearch.core.timing import Budget
from hpsearch.core.trial import Order, Outcome, Source
from hpsearch.trainers.arrivals import STEPS_OF_SILENCE
from hpsearch.trainers.attempts import USUAL_STALL_SECONDS, Attempts, Engine, budget_of, time_limit
from hpsearch.trainers.base import Trainer, TrialRun
from hpsearch.trainers.load_test import LoadTest
from hpsearch.trainers.output import Output
from hpsearch.trainers.placeholders import values_of

_SCRIPT = "run.sh"
_SLOWER_THAN_PREDICTED = 3
_SOURCE_SUFFIXES = (".py", ".sh", ".yaml", ".yml", ".json", ".toml", ".gin")


class ExternalTrainer(Trainer):
    has_checkout = needs_gpu = True
    # A trainer with releases raises this when a change to its trials makes stored timings or memory incomparable.
    revision: ClassVar[int] = 2

    def engine(self, job: Job, source: Source, settings: TrialSettings, attempts: Attempts, cache: Path) -> Engine:
        return (LoadTest if job.traffic else _ExternalEngine)(job, self, settings, attempts)

    def observer(self, job: Job, layout: Layout, launch: Launch, budget: Budget) -> Output:
        key = "run.latency_pattern" if job.generation else "engine.step_time_pattern"
        silence = f"it printed no line that {key} matches"
        asked = values_of(job, layout)
        if self.run_of(job, layout).is_baseline:  # the user's own flags may count recomputed layers in groups
            del asked["act_ckpt_layers"]
        return Output(asked, silence, job, self.recipe.log_format, launch, budget)

    def identity(self, job: Job, settings: TrialSettings) -> dict[str, Any]:
        """The trainer's code is identified by the files that its command names, and by its checkout's commit."""
        recipe = self.recipe
        named: dict[str, Any] = {
            "name": recipe.trainer,
            "command": list(recipe.command),
            "config": recipe.config and _digest(recipe.config.encode(errors="surrogateescape")),
            "versions": _versions_of_code(recipe),
        }
        if recipe.baseline:  # the baseline runs without our changes
            named["baseline"] = recipe.baseline.name
        if recipe.setup:
            named["setup"] = list(recipe.setup)
        if self.releases:
            found = recipe.installation.version if recipe.installation else recipe.version and str(recipe.version)
            named["release"] = {"launch_files": self.revision, "trainer": found}
        return named | recipe.log_format.identity

    @property
    def changed_by_upgrades(self) -> tuple[str, ...]:
        """An edit to the user's script is not an upgrade: it makes a different trainer."""
        return ("release", *self.recipe.log_format.identity) if self.releases else ()

    def lacks_program(self, job: Job, cluster: Cluster, is_remote: bool) -> str | None:
        if job.traffic and (lack := lacks_here(self.recipe.load_generator[0], cluster, is_remote)):
            return f"{lack}, and it is the load generator"
        if self.lacks_model(job.model):
            return f"{self.name} would train a different model"
        if (recipe := self.recipe).path or recipe.command:
            return None
        # A stated version counts as installed on remote nodes, which we cannot inspect, but not on this machine.
        return self.lacks_own_program(
            job, recipe if recipe.installation or is_remote else replace(recipe, version=None)
        )

    def lacks_own_program(self, job: Job, recipe: Recipe) -> str | None:
        """Returns why there is no program to start when the user names neither a checkout nor a command."""
        return f"engine.path does not say where {recipe.trainer} is"


@dataclass(frozen=True)
class _ExternalEngine:
    job: Job
    trainer: ExternalTrainer
    settings: TrialSettings
    attempts: Attempts

    def run(self, order: Order, estimate: Estimate | None, folder: Path) -> Outcome:
        job, settings, folder = job_of_trial(self.job, order.layout), self.settings, folder.absolute()
        budget = budget_of(order, estimate, settings)
        affordable = int(budget.max_seconds / (_SLOWER_THAN_PREDICTED * estimate.step_time)) if estimate else 0
        trial = TrialRun(settings.max_steps, folder, min(budget.min_steps, affordable))
        script = self.trainer.script(job, order.layout, trial)
        silence = STEPS_OF_SILENCE * estimate.step_time if estimate else 0  # a trainer prints nothing within a step
        checkout = self.trainer.recipe.path
        launch = Launch(
            script=folder / _SCRIPT,
            folder=folder,
            ranks=job.hardware.world_size,
            nodes=job.hardware.num_nodes,
            on_gpus=job.hardware.device.kind == "cuda",
            max_seconds=time_limit(estimate, settings),
            stall_seconds=settings.stall_seconds or max(USUAL_STALL_SECONDS, silence),
            needs=(checkout,) if checkout and checkout.exists() else (),
        )
        files = {_SCRIPT: script.text(), **script.files}
        return self.attempts.run(order, launch, files, lambda: self.trainer.observer(job, order.layout, launch, budget))


def lacks_here(program: str, cluster: Cluster, is_remote: bool) -> str | None:
    """Returns a reason if the program is not on the local PATH. On a cluster, only a trial can find that out."""
    is_found = is_remote or shutil.which(program, path=cluster.environment.get("PATH"))
    return None if is_found else f"{program} is not on the PATH"


def _versions_of_code(recipe: Recipe) -> dict[str, str]:
    versions = {}
    # Looks inside `bash -c '...'`.
    inner_words = (part for word in recipe.command for part in re.split(r"[\s;&|'\"]+", word))
    for word in (word.rpartition("=")[2] for word in (*recipe.command, *inner_words)):
        with suppress(OSError, ValueError):
            if _is_source(Path(word)):
                versions[word] = _digest(Path(word).read_bytes())
    if recipe.path:
        with suppress(OSError):
            commit = subprocess.run(["git", "-C", recipe.path, "rev-parse", "HEAD"], capture_output=True, text=True)
            versions[str(recipe.path)] = commit.stdout.strip()
    return versions


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _is_source(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix in _SOURCE_SUFFIXES or file.read(2) == b"#!"
