"""Builds a validated Request from the Settings and the machine."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from hpsearch.config.baseline import baseline_of, runs_in_logs
from hpsearch.config.catalog import choose_precision, load_profile
from hpsearch.config.cluster import check_backend, resolve_backends
from hpsearch.config.compose import Given
from hpsearch.config.extra_knobs import for_another_trainer, read_extra_knobs, with_extra_knobs
from hpsearch.config.extras import resolve_trackers
from hpsearch.config.hardware import resolve_hardware
from hpsearch.config.huggingface import name_of
from hpsearch.config.knob_keys import listed_values
from hpsearch.config.legacy import with_custom_config
from hpsearch.config.model import recommended_size, resolve_model, size_name_of, usual_batch
from hpsearch.config.numerics import libraries_of, with_numerics
from hpsearch.config.observations import read_observations
from hpsearch.config.prices import price_of
from hpsearch.config.settings import SearchConfig, Settings, TrainSettings
from hpsearch.config.trainers import refuse_another_model, resolve_trainers
from hpsearch.config.traits import with_traits
from hpsearch.config.workload import resolve_workload
from hpsearch.core.errors import InputError
from hpsearch.core.finetuning import Finetuning
from hpsearch.core.hardware import Machine
from hpsearch.core.job import Job
from hpsearch.core.knobs import SEARCHED
from hpsearch.core.observed import Observed
from hpsearch.core.profile import Profile
from hpsearch.core.recipe import Recipe
from hpsearch.core.request import Calibration, SearchLimits, Tracker, TrialSettings
from hpsearch.core.space import Space
from hpsearch.core.trial import Source
from hpsearch.plan.rules import refusal
from hpsearch.search.evidence import with_context_parallelism
from hpsearch.search.testbed import Testbed
from hpsearch.trainers.base import Trainer
from hpsearch.trainers.registry import PRODUCTION_TRAINERS, trainer_of
from hpsearch.workloads.base import Deployment, Workload
from hpsearch.workloads.finetune import Finetune
from hpsearch.workloads.pretrain import Pretrain

_TRAIN = "search_config.train_settings."
_MOST_CANDIDATES = 10**6


@dataclass(frozen=True, kw_only=True)
class Request:
    """Everything that a search needs. Only the actions see all of it, and they pass on its parts."""

    workload: Workload
    testbed: Testbed
    deployment: Deployment
    limits: SearchLimits
    folder: Path
    calibration: Calibration | None
    trackers: tuple[Tracker, ...]
    is_a_comparison: bool = False  # true if a plan compares several node counts or cards
    recommended_size: float | None = None  # in billions, if the model was sized for these GPUs
    asked_profile: str | None = None  # the value of engine.profile

    @property
    def job(self) -> Job:
        return self.workload.job

    @property
    def training(self) -> Pretrain:
        assert isinstance(self.workload, Pretrain)
        return self.workload

    def with_job(self, job: Job) -> "Request":
        return self if job is self.job else replace(self, workload=replace(self.workload, job=job))


def build_request(settings: Settings, given: Given, machine: Machine) -> Request:
    train, notes = with_custom_config(settings.search_config.train_settings), list(given.notes)
    family, _, preset = settings.search_config_value.lower().partition("/")
    own_job = settings.own_job
    shape = own_job.shape if own_job else None
    size_name = name_of(own_job.path.stem) if own_job and shape else size_name_of(preset, train)
    typed = {key.removeprefix(_TRAIN) for key in (*given.values, *(own_job.keys if own_job else ()))}
    backend, usual_backend = resolve_backends(settings, notes)
    hardware, is_this_machine = resolve_hardware(settings, machine, backend, typed, notes)
    price = price_of(settings, hardware.device, notes)
    model = resolve_model(family, train, hardware.world_size, notes, shape)
    engine, production = resolve_trainers(settings, backend, notes)
    refuse_another_model(settings, given, production, model)
    testbed = Testbed(trainer=engine, backend=backend, machine=machine, settings=_trial_settings(settings, train))
    only_plans = settings.action in ("plan", "explain")
    profile = load_profile(engine.profile_for(production, settings.engine.profile, runs_trials=not only_plans))
    profile = with_traits(profile, settings.engine.traits)
    if len(train.num_nodes) > 1 and settings.action != "plan":
        raise InputError(f"{_TRAIN}num_nodes={list(train.num_nodes)} is not allowed: only action=plan takes a list.")
    if settings.layout and settings.action not in ("explain", "profile"):
        raise InputError("layout is allowed only with action=explain or profile. To narrow a search, list its sizes.")
    is_open = own_job and f"{_TRAIN}global_batch_size" not in given.values  # ignore a preset's batch
    batch = own_job.global_batch(own_job.own_gpus(hardware)) if own_job and is_open else train.global_batch_size
    job = Job(
        model=model,
        hardware=hardware,
        global_batch_size=batch or usual_batch(model, hardware.world_size),
        precision=choose_precision(train.precision, hardware.device, profile, f"{_TRAIN}precision"),
    )
    theirs = (production or engine).own_settings(job).precision
    if theirs in profile.precisions and theirs in hardware.device.peak_tflops and not train.precision:
        job = replace(job, precision=theirs)
    job = replace(job, finetuning=_finetuning(settings, job, engine, notes))
    job = replace(job, flash_attention=_has_flash_attention(job, profile))
    own = (production or engine).own_settings(job)
    job = with_numerics(job, train, own, profile)
    profile = replace(profile, spare_bytes=profile.spare_bytes + own.spare_bytes) if own.spare_bytes else profile
    results = Path(os.path.expanduser(train.logs or settings.base_results_dir))  # noqa: PTH111 (accepts an unknown ~user)
    folder = results if train.logs else results / family / size_name
    check_backend(backend, hardware, folder)
    extra_knobs = read_extra_knobs(settings.extra_knobs, job, engine, own_job)
    engine, production = with_extra_knobs(engine, production, extra_knobs)
    testbed = replace(testbed, trainer=engine)
    space = _supported_space(settings, job, testbed, production, notes)
    space = replace(space, theirs=own.knobs, libraries=libraries_of(train, own), extra_knobs=extra_knobs)
    if settings.action not in ("profile", "doctor"):
        profile = with_context_parallelism(job, profile, space["cp"], testbed, notes, runs_trials=not only_plans)
    observed = _observations(settings, job, profile, notes)
    if own_job:
        assert production
        space = replace(
            space, baseline=baseline_of(own_job, job, profile, notes), has_even_samples=own_job.has_even_samples
        )
        is_the_engine, production = production is engine, production.with_recipe(baseline=space.baseline)
        testbed = replace(testbed, trainer=(engine := production if is_the_engine else engine))
        observed += runs_in_logs(own_job, job, profile, space.baseline, notes)
        notes += [*own_job.notes, *own_job.notes_on(hardware)]
    fixed_keys = frozenset(settings.hardware.model_extra or ())
    calibration = Calibration(folder=results / ".calibration", machine=machine, fixed_keys=fixed_keys)
    workload = (Finetune if job.finetuning else Pretrain)(
        job=job,
        profile=profile,
        space=space,
        size_name=size_name.replace("/", "_"),
        tokens=train.num_tokens_in_b * 1e9,
        max_days=train.max_training_days,
        node_counts=tuple(sorted(train.num_nodes)),
        observed=tuple(observed),
    )
    return Request(
        workload=workload.given(Source.PREDICTED) if only_plans else workload,
        testbed=testbed,
        deployment=Deployment(
            engine=engine,
            production=production,
            others=[trainer_of(for_another_trainer(Recipe(trainer=name), extra_knobs)) for name in PRODUCTION_TRAINERS],
            profile_of=_profile_of,
            backends=[backend, usual_backend],
            time_limit=settings.production.time_limit,
            own_job=own_job,
            arguments=given.repeatable,
            price=price,
            notes=tuple(dict.fromkeys(notes)),
        ),
        limits=SearchLimits(
            strategy=settings.strategy,
            top_n=train.output_top_n,
            max_trials=train.limit_search_runs,
            max_gpu_hours=train.max_gpu_hours,
        ),
        folder=folder,
        calibration=calibration if is_this_machine else None,
        trackers=resolve_trackers(settings),
        is_a_comparison=bool(train.num_nodes[1:] or settings.hardware.cards[1:]),
        recommended_size=None if shape else recommended_size(train, hardware.world_size),
        asked_profile=settings.engine.profile,
    )


def _observations(settings: Settings, job: Job, profile: Profile, notes: list[str]) -> list[Observed]:
    if not settings.observations:
        return []
    runs = read_observations(settings.observations.expanduser(), notes, job)
    return [run for run in runs if not refusal(run.job, profile, run.layout)]


def _profile_of(trainer: Trainer) -> Profile:
    return load_profile(trainer.profile)


def _trial_settings(settings: Settings, train: TrainSettings) -> TrialSettings:
    return TrialSettings(
        mode=settings.trials.mode,
        max_steps=train.max_steps_per_run,
        max_minutes=train.max_minutes_per_run,
        stall_seconds=settings.trials.stall_seconds,
        tolerance=settings.trials.tolerance,
        compile=settings.engine.compile,
        retry_failed=settings.trials.retry_failed,
    )


def _supported_space(
    settings: Settings, job: Job, testbed: Testbed, production: Trainer | None, notes: list[str]
) -> Space:
    """Narrows the search space to what both the engine and the production trainer can run."""
    engine, space = testbed.trainer, _space(settings.search_config)
    is_for_another = settings.action in ("plan", "explain") and (production or settings.engine.profile)
    if not (engine.is_builtin and is_for_another):
        space = engine.narrowed(job, space, notes)
    if production and production is not engine:
        space = production.narrowed(job, space, notes)
    runs_here = settings.trials.mode == "trace" or testbed.runs_this_python
    if settings.action == "search" and settings.run_training_hp_search and runs_here:
        space = replace(space, rules=(*space.rules, *engine.rules_of_this_python(notes)))
    return space


def _has_flash_attention(job: Job, profile: Profile) -> bool:
    asked = job.finetuning.flash_attention if job.finetuning else None
    if asked and not job.has_flash_kernel:
        lack = f"{job.hardware.device.name} has no flash attention kernel in {job.precision}"
        raise InputError(f"search_config.workload.flash_attention=true is not allowed: {lack}.")
    return job.has_flash_kernel or profile.attention_on_any_card if asked is None else asked


def _finetuning(settings: Settings, job: Job, engine: Trainer, notes: list[str]) -> Finetuning | None:
    """Returns the fine-tuning workload, or None for plain pretraining on a pretraining engine."""
    asked = settings.search_config.workload
    if job.hardware.device.kind == "tpu" and not engine.is_users_command and settings.action == "search":
        raise InputError(f"engine={engine.key} is not allowed on a TPU. Use engine=flax, or engine=command.")
    runs_whole_models = engine.fine_tunes and not engine.is_users_command
    if not runs_whole_models and asked.is_pretraining and not asked.data_file:
        return None
    if not engine.fine_tunes:
        raise InputError(
            f"engine={engine.key} does plain pretraining only. This workload needs accelerate or deepspeed."
        )
    return resolve_workload(
        asked, job.model, job.global_batch_size, settings.search_config.train_settings.hf_config, notes
    )


def _space(search_config: SearchConfig) -> Space:
    train = search_config.train_settings
    fewest, most = train.min_model_parallel_size, train.max_model_parallel_size
    if fewest and most and fewest > most:
        raise InputError(f"{_TRAIN}min_model_parallel_size={fewest} is not allowed: max_model_parallel_size is {most}.")
    return Space(
        listed=listed_values(search_config, SEARCHED, _MOST_CANDIDATES),
        min_model_parallel_size=fewest,
        max_model_parallel_size=most,
        memory_headroom=train.memory_headroom,
        top_n=train.output_top_n,
    )
