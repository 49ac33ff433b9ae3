"""Reads a TRL YAML file, or a script that starts one of TRL's trainers."""

import re
from collections.abc import Collection, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar

from hpsearch.config.own_job.documents import Document
from hpsearch.config.own_job.tuning import workload
from hpsearch.config.own_job.tuning.reading import USUAL
from hpsearch.config.own_job.tuning.tools import OF_A_LAUNCHER, tool_at, with_module
from hpsearch.config.own_job.tuning.trainer import TrainerJob
from hpsearch.shell.words import text_of
from hpsearch.trainers.base import Run

_TRL_SCRIPT = re.compile(r"trl[./]scripts[./](\w+)")


class TrlJob(TrainerJob):
    name = "TRL"
    usual: ClassVar = {
        **USUAL,
        "max_length": "1024",
        "lora_r": "16",
        "gradient_checkpointing": "true",
        "bf16": "true",
    }
    usual |= {"num_generations": "8", "max_completion_length": "512"}
    is_the_trainer, has_own_program = True, False

    @classmethod
    def starts(cls, command: Sequence[str]) -> bool:
        at, flags = tool_at(command, "trl"), {word.partition("=")[0].replace("-", "_") for word in command}
        is_tool = (
            at is not None
            and command[at + 1] in ("sft", "dpo", "grpo", "kto", "rloo", "reward")
            and "install" not in command
        )
        has_own_options = bool(flags & {"__config", "__use_peft"}) and any(word.endswith(".py") for word in command)
        return is_tool or has_own_options or any(_TRL_SCRIPT.search(word) for word in command)

    @classmethod
    def knows(cls, keys: Collection[str]) -> bool:
        return "model_name_or_path" in keys

    @classmethod
    def command_for(cls, document: Document) -> list[str]:
        keys = document.values.keys()
        generates = keys & {"num_generations", "reward_funcs", "max_completion_length"}
        return ["trl", "grpo" if generates else "dpo" if "beta" in keys else "sft", "--config", str(document.path)]

    @property
    def objective(self) -> str:
        words = [text_of(word) for word in self.sources.words]
        if (at := tool_at(words, "trl")) is not None:
            return words[at + 1]
        return next((match[1] for match in map(_TRL_SCRIPT.search, words) if match), super().objective)

    @property
    def method(self) -> str:
        return super().method if self.sources.matching("use_(peft.*|lora)") else "full"

    @property
    def length(self) -> int | None:
        if self.objective != "grpo":
            return super().length
        return (self.sources.number("max_prompt_length") or 512) + (self.sources.number("max_completion_length") or 0)

    def read(self) -> None:
        super().read()
        is_known = "loss" in workload.fused_kernels(self.sources) or "engine.traits.fused" in self.asked.typed
        if self.objective == "sft" and not is_known:
            self.notes.append(
                "Predicted memory assumes that all logits are kept. If your TRL computes its loss in chunks, as 1.21 "
                "does, add engine.traits.fused=loss to allow larger micro-batches."
            )

    @property
    def _has_shipped_config(self) -> bool:
        """Whether the job uses an Accelerate config from TRL's package, which is never edited."""
        return self.shipped(self.sources.values.get("accelerate_config", "")) is not None

    @property
    def stages(self) -> tuple[int, ...]:
        return (self.sharding.stage,) if self._has_shipped_config else super().stages

    def settings_for(self, run: Run) -> Mapping[str, object]:
        settings = super().settings_for(run)
        if not self._has_shipped_config:
            return settings
        moved = {re.sub(r"^accelerate\.(?=num_)", "", key): value for key, value in settings.items()}
        return {key: value for key, value in moved.items() if not key.startswith("accelerate.")}

    def shipped(self, name: str) -> Path | None:
        spec = find_spec("trl") if re.fullmatch(r"\w+", name) else None
        path = Path(spec.origin).parent / "accelerate_configs" / f"{name}.yaml" if spec and spec.origin else None
        return path if path and path.is_file() else None

    @property
    def command_words(self) -> list[str]:
        words, config = super().command_words, self.accelerates(self.sources)
        launcher = ["accelerate", "launch", "--config_file", config] if config else ["torchrun"]
        return with_module(words, tool_at(words, "trl"), f"trl.scripts.{self.objective}", launcher)

    def trial_settings(self, folder: Path) -> dict[str, object]:
        of_launcher = (key for key in self.sources.values if re.fullmatch(OF_A_LAUNCHER, key.replace("_", "-")))
        return super().trial_settings(folder) | dict.fromkeys(
            key for key in of_launcher if key not in self.sources.options
        )
