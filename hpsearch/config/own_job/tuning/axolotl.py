"""Reads an Axolotl YAML file, or a script that starts Axolotl."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from hpsearch.config.own_job.documents import Document
from hpsearch.config.own_job.sources import Sources
from hpsearch.config.own_job.tuning.reading import ACCUMULATION, USUAL
from hpsearch.config.own_job.tuning.sharding import Fsdp, Sharding, sharding_of
from hpsearch.config.own_job.tuning.tools import tool_at, with_first_config, with_module
from hpsearch.config.own_job.tuning.trainer import TrainerJob
from hpsearch.trainers.base import Run


class AxolotlJob(TrainerJob):
    name, micro_batch = "Axolotl", "micro_batch_size"
    model_keys, length_keys = ("base_model",), ("sequence_len",)
    usual: ClassVar = {**USUAL, "micro_batch_size": "1", "sequence_len": "512", "bf16": "auto"}
    is_the_trainer = True
    has_master_weights = has_own_program = leaves_sharding_open = False
    needs_checkpointing = r"activation_offloading|selective_checkpointing.*|gradient_checkpointing offload.*"
    against_checkpointing = "torch_compile_regional"

    @classmethod
    def starts(cls, command: Sequence[str]) -> bool:
        at = tool_at(command, "axolotl")
        return "axolotl.cli.train" in command or (at is not None and command[at + 1] == "train")

    @classmethod
    def knows(cls, keys: Collection[str]) -> bool:
        return "base_model" in keys

    @classmethod
    def with_config(cls, sources: Sources) -> Sources:
        return with_first_config(sources, r"^(axolotl\.cli\.)?train$")

    @classmethod
    def command_for(cls, document: Document) -> list[str]:
        return ["axolotl", "train", str(document.path)]

    @cached_property
    def sharding(self) -> Sharding:
        """In Axolotl, an fsdp_config is enough to turn FSDP on."""
        is_sharded = any(key.startswith("fsdp_config.") for key in self.sources.values)
        return Fsdp(self.sources) if is_sharded else sharding_of(self.sources)

    @property
    def stages(self) -> tuple[int, ...]:
        """FSDP's stage is not searched, since Axolotl's releases pass its settings on in different ways."""
        return (self.sharding.stage,) if isinstance(self.sharding, Fsdp) else super().stages

    @property
    def objective(self) -> str:
        return {"": "sft", "ipo": "dpo"}.get(
            name := self.sources.text("rl"), "reward" if self.sources.is_on("reward_model") else name
        )

    @property
    def method(self) -> str:
        return super().method if self.sources.is_on("adapter") else "full"

    @property
    def lora_targets(self) -> list[str]:
        return ["all"] if self.sources.is_on("lora_target_linear") else super().lora_targets

    @property
    def accumulation(self) -> int:
        of_a_rank = self.sources.number("batch_size")
        return max(of_a_rank // (self.sources.number(self.micro_batch) or 1), 1) if of_a_rank else super().accumulation

    def settings_for(self, run: Run) -> Mapping[str, object]:
        """Axolotl takes either batch_size or gradient_accumulation_steps, and not both."""
        settings = dict(super().settings_for(run))
        if self.sources.first("batch_size"):
            settings.pop(ACCUMULATION, None)
            settings["batch_size"] = run.layout.mbs * run.micro_batches
        return settings

    @property
    def command_words(self) -> list[str]:
        return with_module(words := self.known_words, tool_at(words, "axolotl"), "axolotl.cli.train")

    def trial_settings(self, folder: Path) -> dict[str, object]:
        return super().trial_settings(folder) | {"report_to": None, "eval_strategy": "no"}
