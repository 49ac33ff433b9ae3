"""Carries a layout that was ranked for one engine over to the launch file of another trainer."""

import shlex
from dataclasses import replace

from hpsearch.core.job import Job
from hpsearch.core.knobs import TUNING
from hpsearch.core.layout import Layout
from hpsearch.core.units import readable
from hpsearch.cost.model import CostModel
from hpsearch.plan.gains import faster_than
from hpsearch.plan.rules import refusal
from hpsearch.plan.training import TrainingPlan
from hpsearch.report.conclusion import Step
from hpsearch.trainers.base import Trainer
from hpsearch.trainers.registry import ENGINES, TRAINERS
from hpsearch.workloads.base import Deployment


class Handover:
    def __init__(self, ranked: TrainingPlan, deployment: Deployment, trainer: Trainer) -> None:
        self._deployment, self._trainer = deployment, trainer
        profile, job = deployment.profile_of(trainer), ranked.job
        job = replace(job, flash_attention=job.has_flash_kernel or profile.attention_on_any_card)
        job, cost = (job, type(ranked.cost)) if trainer.fine_tunes else (replace(job, finetuning=None), CostModel)
        space = trainer.narrowed(job, replace(ranked.space, rules=(), absent=frozenset()), [])
        self._plan = TrainingPlan(job, profile, space, cost)

    def launched(self, ranked: Layout) -> tuple[Layout, str | None]:
        """A ranked layout as the trainer would run it, and why it cannot if so."""
        plan, layout = self._plan, self._plan.taken_over(ranked)
        if reason := self._trainer.refusal(plan.job, layout) or refusal(plan.job, plan.profile, layout):
            return layout, reason
        if (peak := plan.cost.fullest(layout)[1].total) > plan.memory_limit:
            return layout, f"{self._trainer.name} is predicted to need {readable(peak)} of {readable(plan.capacity)}"
        return layout, None

    def changes(self, ranked: Layout, launched: Layout) -> list[str]:
        changed = (knob for knob in TUNING if knob.value_in(launched) != knob.value_in(ranked))
        phrases = " and ".join(knob.phrase(knob.value_in(launched)) for knob in changed)
        return [f"Unlike that row, it has {phrases}, to suit {self._trainer.name}."] * bool(phrases)

    def caution(self, launched: Layout) -> tuple[str, Step | None]:
        """A warning, and the search that would time the launch file's trainer."""
        name, engine = self._trainer.name, self._deployment.engine
        lines = [f"This ranking is for {engine.name}, but the launch file is for {name}, whose best layout may differ."]
        if better := faster_than(self._plan, self._plan.estimate(launched).step_time):
            lines.append(f"There, {better[0].name} is predicted to be {better[1]:.0%} faster than the file's layout.")
        alike = (key for key in ENGINES if TRAINERS[key].profile == self._trainer.profile)
        timed_by = self._trainer.key if self._trainer.runs_trials else next(alike, None)
        is_on_cpus = self._plan.job.hardware.device.kind == "cpu"
        if timed_by and timed_by != engine.key and not (is_on_cpus and TRAINERS[timed_by].needs_gpu):
            keys = [
                f"engine={timed_by}",
                *[f"production.trainer={self._trainer.key}"] * (timed_by != self._trainer.key),
            ]
            kept = (
                one for one in self._deployment.arguments if not one.startswith(("engine", "trials.mode", "action="))
            )
            return " ".join(lines), Step.running(f"To search with {name} itself:", dict.fromkeys([*kept, *keys]))
        return " ".join(lines), None

    def how_to_search(self) -> str:
        """Advice for a trainer that can run none of the ranked layouts."""
        deployment, key = self._deployment, self._trainer.key
        if deployment.production and deployment.production.key == key:
            return "Raise memory_headroom, or time it on that trainer."
        return f"To search for it: {shlex.join(['hpsearch', *_arguments_for(key, deployment)])}"


def another_trainer(job: Job, deployment: Deployment) -> Step | None:
    own = deployment.own_trainers
    if deployment.own_job or not (own and own[0].lacks_model(job.model)):
        return None
    for other in deployment.others:
        if other.key != own[0].key and not other.job_refusal(job):
            purpose = f"{own[0].name} cannot build this model as it is, but {other.name} can. To use that instead:"
            return Step.running(purpose, _arguments_for(other.key, deployment))
    return None


def _arguments_for(trainer: str, deployment: Deployment) -> list[str]:
    """The user's arguments, with this production trainer in place of their own."""
    narrows = deployment.engine.is_exported  # by its own rules
    stale = ("production.", "engine") if narrows else ("production.",)
    kept = [argument for argument in deployment.arguments if not argument.startswith(stale)]
    if any(argument.startswith("--config-") for argument in kept):  # whose files may say more
        kept += ["production.command=[]", "production.config=null", "production.version=auto"]
        kept += ["engine=auto", "engine.path=null", "engine.version=auto"] * narrows
    return [*kept, f"production.trainer={trainer}"]
