"""Reads a LLaMA-Factory YAML file, or a script that starts LLaMA-Factory."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import ClassVar

from hpsearch.config.hub import read_json
from hpsearch.config.own_job.documents import Document
from hpsearch.config.own_job.sources import Sources
from hpsearch.config.own_job.tuning.reading import USUAL
from hpsearch.config.own_job.tuning.tools import tool_at, with_first_config, with_module
from hpsearch.config.own_job.tuning.trainer import TrainerJob
from hpsearch.core.errors import InputError
from hpsearch.shell.edit import Syntax


class LlamaFactoryJob(TrainerJob):
    name, length_keys = "LLaMA-Factory", ("cutoff_len",)
    syntax = Syntax("", has_underscores=True, has_overrides=True)
    usual: ClassVar = {
        **USUAL,
        "cutoff_len": "2048",
        "stage": "sft",
        "finetuning_type": "lora",
        "lora_target": "all",
    }
    usual |= {"dataset_dir": "data", "disable_gradient_checkpointing": "false"}
    is_the_trainer = True
    has_own_program = leaves_sharding_open = False
    against_zero_3 = "predict_with_generate|pissa_init|pure_bf16|use_unsloth|use_kt"
    needs_checkpointing = "use_unsloth(_gc)?"

    @classmethod
    def starts(cls, command: Sequence[str]) -> bool:
        at = tool_at(command, "llamafactory-cli", "lmf")
        has_own_options = "--finetuning_type" in command and any(word.endswith(".py") for word in command)
        return has_own_options or (at is not None and command[at + 1] == "train")

    @classmethod
    def knows(cls, keys: Collection[str]) -> bool:
        return "model_name_or_path" in keys and not {
            "finetuning_type",
            "stage",
            "cutoff_len",
            "template",
            "lora_target",
        }.isdisjoint(keys)

    @classmethod
    def with_config(cls, sources: Sources) -> Sources:
        """LLaMA-Factory takes key=value overrides after a config file, and --options without one."""
        found = with_first_config(sources, r"^train$|\.py$")
        return found if found.files else replace(sources, syntax=TrainerJob.syntax)

    @classmethod
    def command_for(cls, document: Document) -> list[str]:
        return ["llamafactory-cli", "train", str(document.path)]

    def _nodes_and_gpus(self) -> tuple[int | None, int | None]:
        stated = [(self.script.exported(name) if self.script else None) or "" for name in ("NNODES", "NPROC_PER_NODE")]
        nodes, gpus = (
            int(text) if text.isdecimal() else usual
            for text, usual in zip(stated, super()._nodes_and_gpus(), strict=True)
        )
        return nodes, gpus

    @property
    def precision(self) -> str:
        return "bf16" if self.sources.is_on("pure_bf16") else super().precision

    @property
    def has_master_weights(self) -> bool:
        return not self.sources.is_on("pure_bf16")

    @property
    def objective(self) -> str:
        stage, loss = self.sources.text("stage"), self.sources.text("pref_loss")
        return "sft" if stage == "pt" else loss if stage == "dpo" and loss in ("orpo", "simpo") else stage

    @property
    def method(self) -> str:
        kind, bits = self.sources.text("finetuning_type"), self.sources.number("quantization_bit")
        if kind not in ("full", "lora"):
            raise self.refuse("finetuning_type", f"finetuning_type {kind} is not modelled. Only full and lora are")
        return kind if kind == "full" or not bits else "qlora_8bit" if bits > 4 else "qlora_4bit"

    @property
    def lora_targets(self) -> list[str]:
        return [self.sources.text("lora_target")]

    @property
    def data_files(self) -> list[str]:
        folder, name = self.sources.text("dataset_dir"), self.sources.values.get("dataset", "").partition(",")[0]
        with suppress(InputError, KeyError, TypeError):
            if index := self.sources.find(f"{folder}/dataset_info.json"):
                return [f"{folder}/{read_json(index, 10)[name]['file_name']}"]
        return []

    @property
    def checkpoints(self) -> bool:
        return not self.sources.is_on("disable_gradient_checkpointing") or super().checkpoints

    def checkpointing(self, is_on: bool) -> dict[str, object]:
        others = {} if is_on else super().checkpointing(is_on)
        return {key: value for key, value in others.items() if key in self.sources.values} | {
            "disable_gradient_checkpointing": not is_on
        }

    @property
    def stages(self) -> tuple[int, ...]:
        return (self.sharding.stage,) if self.sources.is_on("use_badam") else super().stages

    @property
    def command_words(self) -> list[str]:
        return with_module(
            words := self.known_words, tool_at(words, "llamafactory-cli", "lmf"), "llamafactory.launcher"
        )
