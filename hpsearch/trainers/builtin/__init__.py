"""The built-in engine: transformers' models under PyTorch's own parallelism, run by hpsearch.worker."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from hpsearch.core.errors import InputError
from hpsearch.core.job import Job
from hpsearch.core.libraries import OLDEST
from hpsearch.core.request import TrialSettings
from hpsearch.core.space import Rule, Space
from hpsearch.core.trial import Source
from hpsearch.trainers.attempts import Attempts, Engine
from hpsearch.trainers.base import Run, Trainer
from hpsearch.trainers.builtin import whole
from hpsearch.trainers.builtin.abilities import rules_of_torch
from hpsearch.trainers.builtin.engine import TorchEngine, versions
from hpsearch.trainers.script import Script


class Builtin(Trainer):
    name = "the built-in engine"
    profile = "torch"
    # It cannot run CP, but plans include CP when nothing is run. See search/evidence.py.
    knobs = frozenset({"tp", "pp", "vp", "cp", "ep", "mbs", "act_ckpt_layers", "zero_stage"})
    is_builtin = runs_our_code = serves = True
    is_exported = False

    def narrowed(self, job: Job, space: Space, notes: list[str]) -> Space:
        space = self._with_own_rules(job, space)
        return replace(space, rules=(*space.rules, whole.refusal)) if whole.runs_whole(job) else space

    def render(self, run: Run) -> Script:
        raise NotImplementedError("the built-in engine is for trials only, and has no launch file")

    def engine(self, job: Job, source: Source, settings: TrialSettings, attempts: Attempts, cache: Path) -> Engine:
        return TorchEngine(job, source, settings, attempts.launcher, cache, attempts.cluster)

    def identity(self, job: Job, settings: TrialSettings) -> dict[str, Any]:
        return {"name": self.recipe.trainer, "compile": settings.compile, "versions": versions()}

    @property
    def timed_with(self) -> str:
        return self.name

    def profile_for(self, production: Trainer | None, asked: str | None, runs_trials: bool) -> str:
        """This is the default engine, so a search without trials may predict for another trainer."""
        if not runs_trials:
            return asked or (production or self).profile
        if asked not in (None, self.profile):
            raise InputError(f"engine.profile={asked} is allowed only with action=plan or explain.")
        return self.profile

    def libraries(self, job: Job) -> list[str]:
        return list(OLDEST)

    def rules_of_this_python(self, notes: list[str]) -> tuple[Rule, ...]:
        return rules_of_torch(notes)
