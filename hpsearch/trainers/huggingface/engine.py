"""Runs trials under transformers' Trainer, by starting hpsearch.worker.tuning with the launch file's arguments."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from hpsearch.backends.launch import Launch
from hpsearch.core.estimate import Estimate
from hpsearch.core.job import Job
from hpsearch.core.protocol import SPEC_FILE, TrialSpec, as_json
from hpsearch.core.recipe import Recipe
from hpsearch.core.request import TrialSettings
from hpsearch.core.trial import Order, Outcome
from hpsearch.core.tuning_spec import TuningSpec
from hpsearch.trainers.attempts import USUAL_STALL_SECONDS, Attempts, budget_of, time_limit
from hpsearch.trainers.base import Run
from hpsearch.trainers.builtin import engine as pytorch
from hpsearch.trainers.huggingface import arguments as trainer_arguments
from hpsearch.trainers.merging import Values, merge_options


@dataclass(frozen=True)
class TrialOptions:
    """What a trial uses in place of the config file that a launch file names."""

    arguments: Values  # for the Trainer
    files: dict[str, str] = field(default_factory=dict)
    deepspeed_config: str | None = None


@dataclass(frozen=True)
class TuningEngine:
    job: Job
    recipe: Recipe
    options_of: Callable[[Run, Path], TrialOptions]
    libraries: Sequence[str]  # imported by the ranks, besides torch and transformers
    settings: TrialSettings
    attempts: Attempts
    cache: Path  # for the operators that DeepSpeed builds
    _busy: set[int] = field(default_factory=set)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def run(self, order: Order, estimate: Estimate | None, folder: Path) -> Outcome:
        hardware, folder = self.job.hardware, folder.absolute()
        spec, files = self.spec_of(order, estimate, folder)
        finetuning = spec.finetuning
        with self._build_folder() as builds:
            environment = {"TORCH_EXTENSIONS_DIR": str(builds), "TRITON_CACHE_DIR": str(builds / "triton")}
            if hardware.device.kind == "cpu":
                environment |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
            launch = Launch(
                module="hpsearch.worker.tuning.trial",
                folder=folder,
                ranks=hardware.world_size,
                nodes=hardware.num_nodes,
                on_gpus=hardware.device.kind == "cuda",
                max_seconds=time_limit(estimate, self.settings),
                stall_seconds=self.settings.stall_seconds or USUAL_STALL_SECONDS,
                share_imports=hardware.device.kind == "cpu",  # these libraries start CUDA when they are imported
                later_imports=tuple(
                    f"trl.trainer.{finetuning.objective}_trainer" if name == "trl" else name for name in self.libraries
                ),
                environment=environment | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": str(folder / "cache")},
            )
            files[SPEC_FILE] = as_json(spec)
            return self.attempts.run(order, launch, files, lambda: pytorch.Reports(spec.trial, launch))

    def spec_of(self, order: Order, estimate: Estimate | None, folder: Path) -> tuple[TuningSpec, dict[str, str]]:
        """Returns the trial's spec, and the other files that the spec names."""
        job, run = self.job, Run(self.job, order.layout, self.recipe)
        assert job.finetuning
        trial = TrialSpec(
            model=job.model,
            global_batch_size=job.global_batch_size,
            precision=job.precision,
            layout=order.layout,
            device=job.hardware.device.kind,
            memory_bytes=int(job.hardware.device.memory_bytes),
            budget=budget_of(order, estimate, self.settings),
        )
        options = self.options_of(run, folder)
        arguments = tuple(merge_options([], {**trainer_arguments.values(run), **options.arguments}))
        spec = TuningSpec(
            trial=trial, finetuning=job.finetuning, arguments=arguments, deepspeed_config=options.deepspeed_config
        )
        return spec, dict(options.files)

    @contextmanager
    def _build_folder(self) -> Iterator[Path]:
        """Lends a build folder that no running trial uses.

        Any lock in it is from a killed build, and would hang this one.
        """
        with self._lock:
            number = next(number for number in itertools.count() if number not in self._busy)
            self._busy.add(number)
        try:
            folder = self.cache.absolute() / f"builds{number}"
            for stale in folder.rglob("lock"):
                stale.unlink()
            yield folder
        finally:
            self._busy.discard(number)
