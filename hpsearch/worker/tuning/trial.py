"""One rank of one trial under Accelerate or DeepSpeed. It reads the spec in its folder, and leaves its report."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import hpsearch.worker.requirements  # noqa: F401

# isort: split
import torch

from hpsearch.core.layout import Layout
from hpsearch.core.protocol import RankReport
from hpsearch.core.tuning_spec import TuningSpec
from hpsearch.worker.devices import DTYPES
from hpsearch.worker.reporting import report_on, timed_report
from hpsearch.worker.tuning import pipeline, ppo, trainers
from hpsearch.worker.tuning.clock import WATCHED_STEPS, Clock, ShowingProgress, Stopwatch
from hpsearch.worker.tuning.data import token_rows
from hpsearch.worker.tuning.group import join
from hpsearch.worker.tuning.model import build_model


def main(arguments: list[str]) -> int:
    return report_on(measure, TuningSpec, Path(arguments[0]))


def measure(spec: TuningSpec, folder: Path, on_progress: Callable[[], None]) -> RankReport:
    trial, host = spec.trial, join(spec)
    run = _on_pipeline if trial.layout.pp > 1 else _on_ppo if spec.finetuning.objective == "ppo" else _on_trainer
    arguments = (
        None if trial.layout.pp > 1 else trainers.training_arguments(spec, trial.budget.max_steps + WATCHED_STEPS)
    )
    host.limit_memory(trial.memory_bytes)
    with Clock(host, trial.budget, on_progress) as clock:
        layout = run(spec, arguments, host.device, clock)
    return timed_report(host, layout, clock.steps)


def _on_trainer(spec: TuningSpec, arguments: Any, device: torch.device, clock: Clock) -> Layout:
    with ShowingProgress(clock.on_progress):
        trainer = trainers.build_trainer(spec, arguments, build_model(spec, device))
    trainer.add_callback(Stopwatch(clock, trainer))
    trainer.train()
    if trainer.args.device.type != device.type:
        raise RuntimeError(f"Accelerate trained on {trainer.args.device.type}, not on {device.type}")
    return trainers.observed_layout(trainer, spec.trial.layout)


def _on_ppo(spec: TuningSpec, arguments: Any, device: torch.device, clock: Clock) -> Layout:
    from accelerate import Accelerator
    from transformers import Trainer

    trial, finetuning, layout = spec.trial, spec.finetuning, spec.trial.layout
    accelerator = Accelerator(cpu=device.type == "cpu", mixed_precision=trial.precision.replace("fp32", "no"))
    kind, options = Trainer.get_optimizer_cls_and_kwargs(arguments)
    reward = ppo.reward_model(finetuning, DTYPES[trial.precision], device)
    with ShowingProgress(clock.on_progress):
        model = build_model(spec, device)
    learner = ppo.Ppo(model, reward, finetuning, accelerator, lambda weights: kind(weights, **options))
    length = trial.model.seq_length - finetuning.max_new_tokens
    rows = token_rows(spec, finetuning.num_rollouts // layout.dp, length)
    prompts = torch.tensor([(row * length)[:length] for row in rows], device=device)
    updates = finetuning.ppo_epochs * finetuning.num_rollouts // trial.global_batch_size
    while True:
        _, applied, loss = learner.iterate(prompts, layout, trial.global_batch_size // layout.dp, clock.on_progress)
        if clock.step_ended([loss], applied > 0, share=updates):
            is_joined = isinstance(learner.policy, torch.nn.parallel.DistributedDataParallel)
            return replace(layout, dp=accelerator.num_processes if is_joined else 1)


def _on_pipeline(spec: TuningSpec, arguments: None, device: torch.device, clock: Clock) -> Layout:
    with ShowingProgress(clock.on_progress):
        stages = pipeline.build_pipeline(spec, device)
    engine = pipeline.start_engine(spec, stages)
    engine.module.register_forward_pre_hook(lambda *_: clock.on_progress())
    batches = pipeline.micro_batches(spec, engine.grid.get_data_parallel_id())
    while True:
        skipped = engine.skipped_steps
        loss = engine.train_batch(batches)
        if clock.step_ended([loss], engine.skipped_steps == skipped):
            ran = {"pp": engine.num_stages, "dp": engine.dp_world_size, "mbs": engine.micro_batch_size}
            return replace(spec.trial.layout, **ran, zero_stage=int(engine.zero_optimization_stage()))
