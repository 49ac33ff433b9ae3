"""The interface that every trainer implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from hpsearch.core.cluster import Cluster
from hpsearch.core.errors import InputError
from hpsearch.core.extra_knobs import values_in, variables_of
from hpsearch.core.job import Job
from hpsearch.core.knobs import SEARCHED
from hpsearch.core.layout import Layout
from hpsearch.core.model import Model
from hpsearch.core.numerics import Balance, Numerics
from hpsearch.core.recipe import Recipe, Version
from hpsearch.core.request import TrialSettings
from hpsearch.core.serving import job_of_trial
from hpsearch.core.space import Rule, Space
from hpsearch.core.trial import Source
from hpsearch.core.units import Precision
from hpsearch.trainers.attempts import Attempts, Engine
from hpsearch.trainers.merging import Values, merge_options, option_values, override_values
from hpsearch.trainers.placeholders import with_placeholders_filled
from hpsearch.trainers.script import FURTHER_ARGUMENTS, Script


@dataclass(frozen=True)
class TrialRun:
    """The settings of a run that is a trial. A trial takes few steps, on mock data, and touches no user files."""

    steps: int
    folder: Path
    min_steps: int = 0  # for a program that cannot be stopped early, and so is asked for fewer than `steps`


@dataclass(frozen=True)
class Run:
    job: Job
    layout: Layout
    recipe: Recipe
    trial: TrialRun | None = None
    extras: Mapping[str, str] = field(default_factory=dict)  # the values of the user's own knobs

    @property
    def micro_batches(self) -> int:
        return self.layout.micro_batches(self.job.global_batch_size)

    @property
    def is_baseline(self) -> bool:
        """Whether this is the user's own layout, which is run unchanged, without our speed-ups."""
        return self.layout == self.recipe.baseline

    @property
    def extra_options(self) -> dict[str, str]:
        """The user's extra knobs that are passed to the trainer as named options."""
        names = (knob.name for knob in self.recipe.extra_knobs if knob.is_option)
        return {name: self.extras[name] for name in names if name in self.extras}


@dataclass(frozen=True, kw_only=True)
class Releases:
    """The releases of a trainer whose launch files depend on its version."""

    package: str  # as pip names it
    known: tuple[Version, ...]  # oldest first
    of_checkout: Callable[[Path], Version | None]


@dataclass(frozen=True, kw_only=True)
class OwnSettings:
    """The settings in the user's command, config and installation that affect speed or memory."""

    precision: Precision | None = None  # set only for a quantised precision
    numerics: Numerics = field(default_factory=Numerics)
    balance: Balance | None = None
    knobs: Mapping[str, int] = field(default_factory=dict)  # values to search in addition to the automatic ones
    libraries: frozenset[str] = frozenset()
    spare_bytes: float = 0  # bytes per parameter on a rank, for copies that no knob accounts for


@dataclass(frozen=True)
class Trainer(ABC):
    """A trainer, together with the user's command, config and version."""

    recipe: Recipe

    name: ClassVar[str]
    version: ClassVar[str] = ""  # the version that its files are written for, unless the recipe states one
    releases: ClassVar[Releases | None] = None
    profile: ClassVar[str]  # the name of its file in conf/trainer/, or in conf/server/ if it only serves
    knobs: ClassVar[frozenset[str]]  # the knobs that it supports; a layout that uses any other is refused
    config_option: ClassVar[str | None] = None  # the option that names its config file, if it has one
    takes_overrides: ClassVar[str | None] = None  # the prefix of an override, if it takes key=value in place of flags
    # Maps an option to the model size that it sets, or to "" if it names a model.
    model_options: ClassVar[Mapping[str, str]] = {}
    other_files: ClassVar[tuple[str, ...]] = ()  # files that it may write besides those named after it

    trains: ClassVar[bool] = True
    fine_tunes: ClassVar[bool] = False
    serves: ClassVar[bool] = False
    is_exported: ClassVar[bool] = True  # every training search writes its launch files
    runs_trials: ClassVar[bool] = True
    is_builtin: ClassVar[bool] = False  # it can also time slices, and trace
    is_users_command: ClassVar[bool] = False
    runs_our_code: ClassVar[bool] = False  # its trials run hpsearch's worker rather than its launch file
    has_checkout: ClassVar[bool] = False  # engine.path can name a checkout of it
    needs_gpu: ClassVar[bool] = False

    @property
    def key(self) -> str:
        """The trainer's name in the registry, which also names its launch files."""
        return self.recipe.trainer

    def with_recipe(self, **changes: Any) -> Self:
        return replace(self, recipe=replace(self.recipe, **changes))

    def own_settings(self, job: Job) -> OwnSettings:
        return OwnSettings()

    # The layouts that it accepts.

    def job_refusal(self, job: Job) -> str | None:
        """Returns why the trainer can run no layout of this job, as a phrase that completes "it ..."."""
        return self._lacks_search(job) or self.lacks_model(job.model)

    def refusal(self, job: Job, layout: Layout) -> str | None:
        if layout.sequence_parallel and not self.has_sequence_parallel(job):
            return f"{self.name} has no sequence parallelism"
        lack = self.lacks(Run(job, layout, self.recipe)) or self._lacks_knob(layout)
        return lack and f"{self.name} {lack}"

    def __call__(self, job: Job, layout: Layout) -> str | None:
        """Lets a trainer serve as a rule of the search spaces that it narrows."""
        return self.refusal(job, layout)

    def narrowed(self, job: Job, space: Space, notes: list[str]) -> Space:
        """Returns the search space, restricted to the layouts that this trainer can run."""
        if lack := self._lacks_search(job):
            only_plan = f"To get a prediction for it anyway, add action=plan engine.profile={self.profile}."
            raise InputError(f"{self.name} cannot train this job: it {lack}. {only_plan}")
        # Render a launch file now, so that a mistake in the user's command or config is found before any trial.
        plainest = Layout(dp=1 if job.generation else job.hardware.world_size, stage_layers=(job.model.total_layers,))
        script = self.script(job, plainest)
        notes += [f"Warning: {warning}" for warning in (script.refusal, *script.warnings) if warning]
        listed = [self.refusal(job, replace(plainest, zero_stage=zero)) for zero in space["zero_stage"] or ()]
        if listed and all(listed):
            notes.append(f"Warning: {listed[0]}, so the zero_stages that you listed may rule out the best layouts.")
        return self._with_own_rules(job, space)

    def lacks_job(self, job: Job) -> str | None:
        return None

    def lacks_model(self, model: Model) -> str | None:
        """Returns why the trainer would train a different model.

        Layouts are still ranked, but the script refuses to start.
        """
        return None

    def lacks(self, run: Run) -> str | None:
        """Returns why the trainer cannot run a layout whose knobs it has, as a phrase that completes "it ..."."""
        return None

    def has_sequence_parallel(self, job: Job) -> bool:
        return True

    def _lacks_search(self, job: Job) -> str | None:
        if job.finetuning and not job.finetuning.is_pretraining and not self.fine_tunes:
            return "can be launched by hpsearch only for plain pretraining"
        return self.lacks_job(job)

    def _lacks_knob(self, layout: Layout) -> str | None:
        unknown = (knob for knob in SEARCHED if knob.name not in self.knobs and knob.is_used_by(layout))
        return next(
            (f"cannot be configured to run with {knob.phrase(knob.value_in(layout))}" for knob in unknown), None
        )

    def _with_own_rules(self, job: Job, space: Space) -> Space:
        # An unsupported kind of parallelism is still listed, so that the user learns why it is not used.
        absent = {knob.name for knob in SEARCHED if knob.name not in self.knobs and not knob.is_parallelism}
        return replace(
            space,
            absent=space.absent | absent,
            sequence_parallel=space.sequence_parallel and self.has_sequence_parallel(job),
            rules=(*space.rules, self),
        )

    # Its launch files.

    def script(self, job: Job, layout: Layout, trial: TrialRun | None = None) -> Script:
        run = self.run_of(job, layout, trial)
        script = self.render(run)
        if run.extras:
            environment = script.environment | variables_of(run.extras)
            script = replace(script, words=self.with_extras(script.words, run), environment=environment)
        if lack := self.lacks_model(job.model):
            return replace(script, refusal=f"{self.key}.sh refuses to start: {self.name} {lack}.")
        return script

    def run_of(self, job: Job, layout: Layout, trial: TrialRun | None = None) -> Run:
        extras = values_in(self.recipe.extra_knobs, layout)
        return Run(job_of_trial(job, layout), layout.but(extras=()), self.recipe, trial, extras)

    @abstractmethod
    def render(self, run: Run) -> Script: ...

    def with_extras(self, words: Sequence[str], run: Run) -> Sequence[str]:
        words, options = with_placeholders_filled(words, run.extras), run.extra_options
        end = words.index(FURTHER_ARGUMENTS)
        if self.takes_overrides is not None:  # the last override of a key wins
            return [*words, *(f"{self.takes_overrides}{name}={value}" for name, value in options.items())]
        return [*merge_options(words[:end], self.as_flags(options)), *words[end:]]

    def as_flags(self, options: Mapping[str, str]) -> Values:
        return {name: {"true": True, "false": False}.get(value.lower(), value) for name, value in options.items()}

    def names_another_model(self, model: Model) -> str | None:
        """Returns the option of the user's command that selects a different model from `model`, a toy of ours."""
        words = self.recipe.command
        stated = override_values(words) if self.takes_overrides is not None else option_values(words)
        for name, text in stated.items():
            size = self.model_options.get(name.removeprefix("training."))
            if size is not None and not (size and text == str(getattr(model, size))):
                return f"{name} {text}"
        return None

    @property
    def written_for(self) -> Version | None:
        return self.recipe.version

    @property
    def title(self) -> str:
        """The trainer's name, with the version that its files are written for."""
        if self.releases and self.written_for:
            package = "" if self.releases.package == self.name else f" with {self.releases.package}"
            return f"{self.name}{package} {self.written_for}"
        return f"{self.name} {self.version}".strip()

    # Its trials.

    def engine(self, job: Job, source: Source, settings: TrialSettings, attempts: Attempts, cache: Path) -> Engine:
        raise NotImplementedError(f"{self.name} runs no trials")

    def identity(self, job: Job, settings: TrialSettings) -> dict[str, Any]:
        """Returns everything about this trainer that a trial's outcome depends on."""
        raise NotImplementedError(f"{self.name} runs no trials")

    @property
    def changed_by_upgrades(self) -> tuple[str, ...]:
        """The keys of `identity` that a new release of hpsearch or of the trainer can change."""
        return ("versions",)

    @property
    def timed_with(self) -> str:
        return f"engine={self.key}"

    def profile_for(self, production: "Trainer | None", asked: str | None, runs_trials: bool) -> str:
        """Returns the name of the profile that predictions use when this trainer is the engine."""
        return asked or self.profile

    def libraries(self, job: Job) -> list[str]:
        """Returns the libraries that hpsearch's worker imports in this trainer's trials."""
        return []

    def lacks_program(self, job: Job, cluster: Cluster, is_remote: bool) -> str | None:
        """Returns why there is no program to start for a trial."""
        return None

    def rules_of_this_python(self, notes: list[str]) -> tuple[Rule, ...]:
        """Returns rules that exclude the layouts which the locally installed libraries cannot run."""
        return ()

    def small_models(self, model: Model) -> list[Model] | None:
        """Returns small models for checking a trainer that cannot take a narrower copy of the user's model."""
        return None
