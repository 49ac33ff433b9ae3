"""From Settings and the machine to a Request."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from hpsearch.config.catalog import load_trainer
from hpsearch.config.hardware import resolve_hardware
from hpsearch.config.model import resolve_model, size_name_of, usual_batch
from hpsearch.config.settings import Settings, TrainSettings
from hpsearch.core.errors import InputError
from hpsearch.core.hardware import Device, Machine
from hpsearch.core.job import Job
from hpsearch.core.request import Request, SearchLimits, Space, TrialSettings
from hpsearch.core.trainer import Trainer
from hpsearch.core.units import Precision

_TRAIN = "search_config.train_settings."
_PREFERRED_PRECISIONS: tuple[Precision, ...] = ("bf16", "fp16", "fp32")


def build_request(settings: Settings, typed_keys: Collection[str], machine: Machine) -> Request:
    train, notes = settings.search_config.train_settings, list[str]()
    family, _, preset = settings.search_config_value.partition("/")
    size_name = size_name_of(preset, train)
    hardware = resolve_hardware(settings, machine, {key.removeprefix(_TRAIN) for key in typed_keys}, notes)
    model = resolve_model(family, train, hardware.world_size, notes)
    trainer = load_trainer(settings.engine.profile)
    if settings.action in ("search", "report", "profile") and settings.engine.profile != settings.engine.name:
        raise InputError(f"engine.profile={settings.engine.profile} is allowed only with action=plan or explain.")
    if len(train.num_nodes) > 1 and settings.action != "plan":
        raise InputError(f"{_TRAIN}num_nodes={list(train.num_nodes)} is not allowed: only action=plan takes a list.")
    if settings.layout and settings.action not in ("explain", "profile"):
        raise InputError("layout is allowed only with action=explain or profile. To narrow a search, list its sizes.")
    if train.override_search_num_nodes is not None:
        notes.append("override_search_num_nodes has no effect: trials use num_nodes.")
    results = Path(os.path.expanduser(train.logs or settings.base_results_dir))  # noqa: PTH111 (it leaves an unknown ~user)
    job = Job(
        model=model,
        hardware=hardware,
        global_batch_size=train.global_batch_size or usual_batch(model, hardware.world_size),
        precision=choose_precision(train.precision, hardware.device, trainer, f"{_TRAIN}precision"),
    )
    job = replace(job, flash_attention=job.has_flash_kernel or trainer.attention_on_any_card)
    return Request(
        size_name=size_name.replace("/", "_"),
        folder=results if train.logs else results / family / size_name,
        job=job,
        training_tokens=train.num_tokens_in_b * 1e9,
        trainer=trainer,
        space=_space(train),
        machine=machine,
        calibration_folder=results / ".calibration" if settings.hardware.card == "local" else None,
        fixed_hardware_keys=frozenset(settings.hardware.model_extra or ()),
        mode=settings.trials.mode,
        strategy=settings.strategy,
        retry_failed=settings.trials.retry_failed,
        trial_settings=TrialSettings(
            max_steps=train.max_steps_per_run,
            max_minutes=train.max_minutes_per_run,
            stall_seconds=settings.trials.stall_seconds,
            tolerance=settings.trials.tolerance,
            compile=settings.engine.compile,
        ),
        search_limits=SearchLimits(
            top_n=train.output_top_n, max_trials=train.limit_search_runs, max_gpu_hours=train.max_gpu_hours
        ),
        notes=tuple(notes),
    )


def choose_precision(asked: Precision | None, device: Device, trainer: Trainer, key: str) -> Precision:
    possible = [precision for precision in trainer.precisions if precision in device.peak_tflops]
    precision = asked or next((option for option in _PREFERRED_PRECISIONS if option in possible), "bf16")
    if precision not in possible:
        raise InputError(
            f"{key}={precision} is not allowed: {trainer.name} on {device.name} has {', '.join(possible)}."
        )
    return precision


def _space(train: TrainSettings) -> Space:
    fewest, most = train.min_model_parallel_size, train.max_model_parallel_size
    if fewest and most and fewest > most:
        raise InputError(f"{_TRAIN}min_model_parallel_size={fewest} is not allowed: the maximum is {most}.")
    return Space(
        tp=train.tensor_parallel_sizes,
        pp=train.pipeline_parallel_sizes,
        vp=train.virtual_pipeline_sizes,
        cp=train.context_parallel_sizes,
        ep=train.expert_parallel_sizes,
        mbs=train.micro_batch_sizes,
        act_ckpt_layers=train.act_ckpt_layers,
        zero_stage=train.zero_stages,
        min_model_parallel_size=fewest,
        max_model_parallel_size=most,
        memory_headroom=train.memory_headroom,
    )
