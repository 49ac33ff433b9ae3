"""The base of Accelerate and DeepSpeed, which both run under transformers' Trainer or TRL's trainers."""

from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from hpsearch.core.finetuning import Finetuning
from hpsearch.core.job import Job
from hpsearch.core.libraries import OLDEST, installed_version
from hpsearch.core.request import TrialSettings
from hpsearch.core.trial import Source
from hpsearch.trainers.attempts import Attempts
from hpsearch.trainers.base import Run, Trainer
from hpsearch.trainers.builtin.engine import versions
from hpsearch.trainers.huggingface import arguments
from hpsearch.trainers.huggingface.engine import TrialOptions, TuningEngine


class HuggingFaceTrainer(Trainer):
    releases = arguments.RELEASES
    fine_tunes = runs_our_code = True
    model_options: ClassVar = {"model-name-or-path": ""}
    own_libraries: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def trial_options(self, run: Run, folder: Path) -> TrialOptions: ...

    def lacks_job(self, job: Job) -> str | None:
        return arguments.lacks_job(job, self.recipe)

    def engine(
        self, job: Job, source: Source, settings: TrialSettings, attempts: Attempts, cache: Path
    ) -> TuningEngine:
        return TuningEngine(job, self.recipe, self.trial_options, self._extras(job), settings, attempts, cache)

    def identity(self, job: Job, settings: TrialSettings) -> dict[str, Any]:
        installed = versions() | {name: installed_version(name) for name in self._extras(job)}
        return {"name": self.recipe.trainer, "config": self.recipe.config, "versions": installed}

    def libraries(self, job: Job) -> list[str]:
        return [*OLDEST, *self._extras(job)]

    def _extras(self, job: Job) -> list[str]:
        finetuning = job.finetuning or Finetuning()
        needs = {
            "trl": finetuning.objective in ("sft", "dpo", "grpo"),
            "peft": finetuning.method != "full",
            "bitsandbytes": finetuning.is_quantised or finetuning.has_bitsandbytes_optimizer,
        }
        return ["accelerate", *self.own_libraries, *(name for name, is_needed in needs.items() if is_needed)]
