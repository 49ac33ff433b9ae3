"""A Trainer job under torchrun, DeepSpeed or Accelerate: its layout, the edits for other layouts, and its trials."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from hpsearch.config.own_job.tuning import trial
from hpsearch.config.own_job.tuning.reading import ACCUMULATION, TrainerReader
from hpsearch.core.errors import InputError
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.recipe import Recipe
from hpsearch.trainers.base import Run, Trainer
from hpsearch.trainers.huggingface.own_command import LOG_FORMAT, OwnCommand, OwnDeepSpeedCommand
from hpsearch.trainers.merging import Command
from hpsearch.trainers.script import Script

_CHECKPOINTING = r"(gradient|activation)_checkpointing|((accelerate\.)?fsdp_config\.)?(fsdp_)?activation_checkpointing"


class TrainerJob(TrainerReader):
    # Patterns for the settings that the trainer refuses under ZeRO 3, without checkpointing, and with checkpointing.
    against_zero_3: ClassVar[str] = "predict_with_generate"
    needs_checkpointing: ClassVar[str] = "(?!)"
    against_checkpointing: ClassVar[str] = "(?!)"
    # These settings fix the micro-batch size, since they count a step's data in micro-batches.
    fixes_micro_batch: ClassVar[str] = "steps_per_generation|auto_find_batch_size"

    @property
    def checkpoints(self) -> bool:
        sources = self.sources
        is_on = sources.is_on("activation_checkpointing", "gradient_checkpointing") and not sources.first(
            "no_gradient_checkpointing"
        )
        return is_on or any("fsdp" in key for key in sources.matching(_CHECKPOINTING))

    @property
    def accumulation(self) -> int:
        of_deepspeed = self.sources.matching(rf"(accelerate\.deepspeed_config|deepspeed)\.{ACCUMULATION} \d+")
        return self.sources.number(ACCUMULATION, *of_deepspeed, instead="global_batch_size") or 1

    def global_batch(self, gpus: int) -> int:
        return (self.sources.number(self.micro_batch) or 1) * self.accumulation * gpus

    def layout(self, job: Job) -> Layout:
        layers = job.model.total_layers
        return Layout(
            dp=job.hardware.world_size,
            mbs=self.sources.number(self.micro_batch) or 1,
            act_ckpt_layers=layers * self.checkpoints,
            zero_stage=self.sharding.stage,
            offload=self.sharding.offload,
            stage_layers=(layers,),
        )

    @property
    def stages(self) -> tuple[int, ...]:
        """ZeRO 3 loads and saves weights differently, so QLoRA jobs and custom loops are not moved to or from it."""
        stages, stage = self.sharding.stages, self.sharding.stage
        is_bound = self.method.startswith("qlora") or not self.is_the_trainer
        return tuple(one for one in stages if not is_bound or (one == 3) == (stage == 3))

    @property
    def must_checkpoint(self) -> str | None:
        """The job's setting that requires activation checkpointing, if it has one."""
        return next(iter(self.sources.matching(self.needs_checkpointing)), None) if self.checkpoints else None

    def lacks(self, run: Run) -> str | None:
        layout, own, sources = run.layout, self.layout(run.job), self.sources
        if layout.tp * layout.pp * layout.cp * layout.ep > 1:
            return "is searched only with data parallelism"
        if layout.zero_stage not in self.stages:
            return f"has no setting that gives it ZeRO stage {layout.zero_stage}"
        if layout.offload not in self.sharding.offloads:
            return (
                "is not searched with more offload than it has"
                if layout.offload > own.offload
                else "has an offload setting that hpsearch cannot turn off"
            )
        if 0 < layout.act_ckpt_layers < max(layout.stage_layers):
            return "recomputes every layer or none"
        rules = {
            "rules out ZeRO 3": layout.zero_stage == 3 != own.zero_stage and self.against_zero_3,
            "rules out checkpointing": layout.act_ckpt_layers > own.act_ckpt_layers and self.against_checkpointing,
            "fixes its micro-batch": layout.mbs != own.mbs and self.fixes_micro_batch,
        }
        for consequence, pattern in rules.items():
            if pattern and (keys := sources.matching(pattern)):
                return f"has {keys[0]}, which {consequence}"
        needed = {
            "gradient_checkpointing": layout.act_ckpt_layers > own.act_ckpt_layers,
            ACCUMULATION: run.micro_batches != self.accumulation,
        }
        absent = [key for key, is_needed in needed.items() if is_needed and key not in sources.values]
        return f"may have no option {absent[0]}" if absent and not self.is_the_trainer else None

    def settings_for(self, run: Run) -> Mapping[str, object]:
        layout, hardware, sources = run.layout, run.job.hardware, self.sources
        settings = {self.micro_batch: layout.mbs, ACCUMULATION: run.micro_batches} | self.sharding.settings_for(run)
        if run.micro_batches == self.accumulation:
            del settings[ACCUMULATION]
        # The user's own program may have a different default from the Trainer's.
        is_open = self.leaves_checkpointing_open and not (run.is_baseline or layout.act_ckpt_layers)
        if bool(layout.act_ckpt_layers) != self.checkpoints or is_open:
            settings |= self.checkpointing(bool(layout.act_ckpt_layers))
        if (key := sources.first(*self.length_keys)) and self.length not in (None, run.job.model.seq_length):
            settings[key] = run.job.model.seq_length
        for name, count in {"num_processes": hardware.world_size, "num_machines": hardware.num_nodes}.items():
            key = sources.first(name, f"accelerate.{name}")
            settings |= {key: count} if key and key not in sources.options and self.gpus != hardware.world_size else {}
        return settings

    @property
    def leaves_checkpointing_open(self) -> bool:
        is_stated = self.sources.first(
            "activation_checkpointing", "gradient_checkpointing", "no_gradient_checkpointing"
        )
        return self.is_the_trainer and self.has_own_program and not is_stated

    def edited(self, run: Run, launch: Script, folder: Path | None) -> dict[Path, str]:
        """The global batch depends on the GPU count, so the edited script must start exactly the search's GPUs."""
        texts, hardware = super().edited(run, launch, folder), run.job.hardware
        if self.script and self.own_gpus(hardware) != hardware.world_size:
            other = copy(self)
            other.script = replace(self.script, text=texts[self.path], nodes=hardware.num_nodes)
            other.sources = self.sources.with_texts(other.script, texts)
            nodes, gpus = other._nodes_and_gpus()
            if (nodes or hardware.num_nodes) * (gpus or hardware.gpus_per_node) != hardware.world_size:
                raise InputError("it starts a different number of nodes or GPUs than this search is for")
        return texts

    def checkpointing(self, is_on: bool) -> dict[str, object]:
        sources = self.sources
        name = sources.first("activation_checkpointing") or "gradient_checkpointing"
        if is_on:  # reentrant checkpointing fails under DDP or with frozen embeddings
            stated = any(key.startswith(f"{name}_kwargs") for key in sources.values) or not self.is_the_trainer
            return {name: True, "no_gradient_checkpointing": None} | (
                {} if stated else {f"{name}_kwargs": {"use_reentrant": False}}
            )
        is_switch = sources.options.get(name) == [] and not self.is_the_trainer  # under TRL, the default may be on
        off: dict[str, object] = dict.fromkeys(sources.matching(_CHECKPOINTING), False)
        return off | {name: None if is_switch else False}

    def checkpoint_warnings(self, before: Layout, after: Layout) -> list[str]:
        conversion = self.sharding.conversion()
        return [conversion] if conversion and before.zero_stage != after.zero_stage else []

    # Its trials.

    @property
    def values(self) -> dict[str, str]:
        return self.sources.values

    def trainer(self, recipe: Recipe) -> Trainer:
        kind = OwnDeepSpeedCommand if self.sharding.engine == "deepspeed" else OwnCommand
        return kind(replace(recipe, log_format=LOG_FORMAT), self)

    def trial_settings(self, folder: Path) -> dict[str, object]:
        return trial.settings(self.sources, folder)

    def lacks_program(self, is_remote: bool) -> str | None:
        if not self.is_the_trainer:
            return f"{self.path} may not take the Trainer's arguments, so a trial might overwrite its checkpoints"
        return trial.lacks_program(self.sources, self.recipe.command, self.trial_settings(Path()), is_remote)

    def launch(self, run: Run) -> tuple[Command, dict[str, str]]:
        folder = (run.trial.folder if run.trial else run.recipe.home or Path()).absolute()
        edits = self.edits(run, self.trial_settings(folder) if run.trial else {}, folder)
        names = {path: self.name_in_a_folder(path) for path in edits.files}
        edits.renamed.update({str(path): str(folder / name) for path, name in names.items()})
        command = trial.edited_command(run.recipe.command, edits, self.sources.syntax)
        return command, {names[path]: text for path, text in edits.files.items()}
