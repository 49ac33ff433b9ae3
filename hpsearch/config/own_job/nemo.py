"""Reads a YAML file of NeMo 1 or of its launcher, or a script that starts NeMo's training script."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePath
from typing import ClassVar

from hpsearch.config.own_job.documents import NULL
from hpsearch.config.own_job.mcore import SHARED_FLAGS, McoreJob
from hpsearch.config.own_job.reader import TRAIN
from hpsearch.config.own_job.sources import Sources
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.recipe import Recipe
from hpsearch.shell.edit import Syntax
from hpsearch.shell.words import text_of
from hpsearch.trainers import nemo
from hpsearch.trainers.base import Run

_PROGRAM, _USUAL_CONFIG = "megatron_gpt_pretraining.py", "megatron_gpt_config"
_OPTIMIZER = "model.optim.name"


class NemoJob(McoreJob):
    name, syntax = "NeMo", Syntax("++", has_underscores=True, has_overrides=True)
    flag_names = SHARED_FLAGS | {
        **{f"model.{name}_batch_size": f"{name}-batch-size" for name in ("micro", "global")},
        **{f"model.activations_checkpoint_{key}": f"recompute-{key}" for key in ("granularity", "method")},
        **{"model.activations_checkpoint_num_layers": "recompute-num-layers", "model.qkv_bias": "add-qkv-bias"},
        **{"model.encoder_seq_length": "seq-length", "model.data.seq_length": "seq-length"},
        **{"model.override_vocab_size": "vocab-size", "model.tokenizer.type": "tokenizer-type"},
        **{"model.tokenizer.vocab_file": "vocab-file", "trainer.max_steps": "train-iters"},
    }
    usual: ClassVar = {
        **{f"model.{axis}_parallel_size": "1" for axis in ("context", "expert_model")},
        **dict.fromkeys(("model.sequence_parallel", "model.overlap_p2p_comm", "model.fsdp"), "false"),
        **{"model.ub_tp_comm_overlap": "false", "model.batch_p2p_comm": "true"},
    }
    not_modelled = (
        r"model\.(ub_tp_comm_overlap|fsdp|cpu_offloading|rampup_batch_size|defer_embedding_wgrad_compute|window_size)"
        r"|model\.(num_micro_batches_with_partial_activation_checkpoints|activations_checkpoint_layers_per_pipeline)"
        r"|model\.optim\.grad_sync_dtype bf16|model\.activations_checkpoint_granularity selective"
    )

    @classmethod
    def starts(cls, command: Sequence[str]) -> bool:
        return any(PurePath(word).name == _PROGRAM for word in command)

    @classmethod
    def knows(cls, keys: Collection[str]) -> bool:
        return "model.micro_batch_size" in keys and "model.encoder_seq_length" in keys

    @classmethod
    def with_config(cls, sources: Sources) -> Sources:
        """Adds the config file, which Hydra looks for relative to the program's own folder."""
        program = next(text for text in map(text_of, sources.words) if text.endswith(_PROGRAM))
        folder, name = sources.text("config_path") or "conf", sources.text("config_name") or _USUAL_CONFIG
        return sources.with_file(str(Path(program).parent / folder / f"{name.removesuffix('.yaml')}.yaml"))

    def read(self) -> None:
        self.resolve()
        sources = self.sources
        stated = (sources.values.get(f"trainer.{key}", "") for key in ("num_nodes", "devices"))
        nodes, gpus = (int(text) if text.isdecimal() else None for text in stated)
        around = self.script.nodes_and_gpus if self.script else (None, None)
        setup = self.read_cluster(nodes or around[0], gpus or around[1])
        self.read_flags()
        self.imply(TRAIN, precision="fp8" if sources.is_on("model.fp8") else None)
        if self.script:
            command = [
                *self.known_words,
                *(f"++{key}={sources.text(key)}" for key in [sources.first(_OPTIMIZER)] if key),
            ]
        else:  # a launcher's file refers to keys that only the launcher has, so a trial gets just its plain values
            plain = {key: text for key, text in sources.values.items() if re.fullmatch(r"[\w./+-]+", text)}
            command = [
                "python3",
                "main.py",
                *(f"training.{key}={plain[key]}" for key in plain if re.match(r"(model|trainer)\.\D+$", key)),
            ]
        self.recipe, self.keys["engine"] = Recipe(trainer="nemo", command=tuple(command), setup=setup), "nemo"
        self.has_command = self.script is not None
        self.is_described = not sources.matching(self.not_modelled)

    def other_flags(self) -> Mapping[str, str | bool]:
        sources = self.sources
        precision = sources.text("trainer.precision")
        return {
            "swiglu": "swiglu" in sources.text("model.activation"),
            "squared-relu": sources.text("model.activation") == "squared-relu",
            "disable-bias-linear": self.is_off("model.bias"),
            "use-distributed-optimizer": sources.text(_OPTIMIZER) in nemo.SHARDED_OPTIMIZERS,
            "bf16": precision.startswith("bf16"),
            "fp16": precision.startswith("16"),
        }

    def layout(self, job: Job) -> Layout:
        """NeMo's profile has no knob for recomputing single modules."""
        return super().layout(job).but(recompute=0)

    @property
    def edits_files(self) -> bool:
        """A script's config may build on other files beside it, so a copy would not work and the command is edited."""
        return self.script is None

    def settings_for(self, run: Run) -> Mapping[str, object]:
        layout = nemo.node_settings(run.job) if run.is_baseline else nemo.layout_settings(run, self.sources.values)
        is_idle = not (run.layout.act_ckpt_layers or self.sources.is_on("model.activations_checkpoint_granularity"))
        kept = {key: value for key, value in layout.items() if not (is_idle and "activations_checkpoint" in key)}
        stated = {key: value for key, value in kept.items() if value is not None or key in self.sources.values}
        return {key: NULL if value is None else value for key, value in stated.items()} | self.of_the_job(run.job)

    def checkpoint_warnings(self, before: Layout, after: Layout) -> list[str]:
        if (before.tp, before.pp, before.vp) != (after.tp, after.pp, after.vp) and not self.sources.is_on(
            "model.mcore_gpt"
        ):
            return [
                "without mcore_gpt, a checkpoint loads only in the layout that saved it. Convert yours first, with "
                "NeMo's megatron_change_num_partitions.py."
            ]
        if self.sources.text(_OPTIMIZER) not in nemo.SHARDED_OPTIMIZERS and before != after:
            return [
                "row 1 has the sharded optimizer, which cannot load your optimizer's state. Start from the weights "
                "alone, with model.restore_from_path and a .nemo file."
            ]
        return []
