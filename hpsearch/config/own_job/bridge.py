"""Reads a Megatron-Bridge YAML file: the run_config.yaml of a checkpoint, or overrides for a recipe."""

import re
from collections.abc import Collection, Mapping, Sequence

from hpsearch.config.own_job.documents import NULL
from hpsearch.config.own_job.mcore import SHARED_FLAGS, McoreJob
from hpsearch.config.own_job.sources import Sources
from hpsearch.core.layout import Layout
from hpsearch.core.recipe import Recipe
from hpsearch.shell.edit import Syntax
from hpsearch.trainers import bridge
from hpsearch.trainers.base import Run
from hpsearch.trainers.megatron import reading

_ALIKE = (
    "seq_length vocab_size add_qkv_bias recompute_granularity recompute_method recompute_num_layers recompute_modules "
    "expert_tensor_parallel_size pipeline_model_parallel_layout account_for_embedding_in_pipeline_split "
    "account_for_loss_in_pipeline_split moe_shared_expert_intermediate_size multi_latent_attention q_lora_rank "
    "kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim mtp_num_layers moe_token_dispatcher_type cuda_graph_impl "
    "moe_flex_dispatcher_backend hybrid_layer_pattern hybrid_override_pattern experimental_attention_variant"
)
_SPEED_UPS = ("tp_comm_overlap", "overlap_grad_reduce", "overlap_moe_expert_parallel_comm", "use_megatron_fsdp")


class BridgeJob(McoreJob):
    name, syntax = "Megatron-Bridge", Syntax("", has_underscores=True, has_overrides=True)
    has_command = False
    flag_names = SHARED_FLAGS | {
        **{f"model.{name}": name.replace("_", "-") for name in _ALIKE.split()},
        **{
            f"model.num_layers_in_{end}_pipeline_stage": f"decoder-{end}-pipeline-num-layers"
            for end in ("first", "last")
        },
        **{f"train.{name}_batch_size": f"{name}-batch-size" for name in ("micro", "global")},
        **{
            "dataset.seq_length": "seq-length",
            "dataset.sequence_length": "seq-length",
            "train.train_iters": "train-iters",
        },
        **{
            f"checkpoint.{name}": name.replace("_", "-")
            for name in ("save", "load", "dist_ckpt_optim_fully_reshardable")
        },
        "ddp.data_parallel_sharding_strategy": "data-parallel-sharding-strategy",
    }
    not_modelled = (
        r"model\.(cpu_offloading|fine_grained_activation_offloading|cross_entropy_loss_fusion|moe_shared_expert_overlap)"
        r"|optimizer\.optimizer_cpu_offload|train\.rampup_batch_size|dist\.use_torch_fsdp2|mixed_precision\.fp8_param.*"
    )

    @classmethod
    def starts(cls, command: Sequence[str]) -> bool:
        has_override = any(re.match(r"train\.(micro|global)_batch_size=", word) for word in command)
        return has_override and any(word.endswith(".py") for word in command)

    @classmethod
    def knows(cls, keys: Collection[str]) -> bool:
        return not {"train.micro_batch_size", "train.global_batch_size", "train.train_iters"}.isdisjoint(keys)

    @classmethod
    def with_config(cls, sources: Sources) -> Sources:
        return sources.with_file(name) if (name := sources.text("config_file")) else sources

    def read(self) -> None:
        self.resolve()
        if lora := self.sources.matching(r"peft\..*"):
            raise self.refuse(lora[0], "Megatron-Bridge is searched only for training all weights")
        self.read_cluster(*(self.script.nodes_and_gpus if self.script else (None, None)))
        self.read_flags()
        # The Bridge trainer reads the user's settings from overrides. It runs no trials, so Megatron-LM times the
        # layouts.
        stated = [
            f"{key}={text}" for key, text in self.sources.values.items() if "." in key or key == "mixed_precision"
        ]
        self.recipe = Recipe(trainer="bridge", command=("python", "run_recipe.py", *stated))
        self.keys |= {"engine": "megatron", "production.trainer": "bridge"}

    def other_flags(self) -> Mapping[str, str | bool]:
        sources = self.sources
        preset = sources.text("mixed_precision")
        is_half = sources.is_on("mixed_precision.fp16", "model.fp16") or preset.startswith("fp16")
        is_quantised = sources.is_on("mixed_precision.fp8", "mixed_precision.fp4") or bool(re.search("fp[48]", preset))
        marks = sources.text("model.moe_layer_freq").split()
        return {
            **{
                name.replace("_", "-"): sources.is_on(*(f"{part}.{name}" for part in ("comm_overlap", "ddp", "model")))
                for name in _SPEED_UPS
            },
            "swiglu": sources.is_on("model.gated_linear_unit"),
            "disable-bias-linear": self.is_off("model.add_bias_linear"),
            "use-distributed-optimizer": not self.is_off("optimizer.use_distributed_optimizer"),
            "moe-layer-freq": f"[0]*{marks.count('0')}+" if marks[1:] and marks[0] == "0" else "",
            **{"fp16": is_half, "bf16": not is_half, "fp8-format": is_quantised},
        }

    def settings_for(self, run: Run) -> Mapping[str, object]:
        """Nulls are written too, since a key that the file leaves out has the recipe's value, which is not known."""
        if run.is_baseline:
            return self.of_the_job(run.job)
        layers = self.sources.number("model.mtp_num_layers", least=0) or 0
        ours = bridge.layout_settings(run, self.sources.values, layers)
        return {key: NULL if value is None else value for key, value in ours.items()} | self.of_the_job(run.job)

    def checkpoint_warnings(self, before: Layout, after: Layout) -> list[str]:
        said = reading.checkpoint_warnings({"save": "", **self.flags}, before, after)
        as_keys = {"--dist-ckpt-optim-fully-reshardable": "checkpoint.dist_ckpt_optim_fully_reshardable=true"}
        as_keys["--no-load-optim"] = "checkpoint.load_optim=false"
        return [re.sub("|".join(as_keys), lambda flag: as_keys[flag[0]], warning) for warning in said]
