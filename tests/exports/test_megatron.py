"""Megatron-LM, NeMo and Megatron-Bridge, held to megatron-core's own TransformerConfig and Hydra's own parser."""

import warnings
from dataclasses import fields, replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hydra.core.override_parser.overrides_parser import OverridesParser

from hpsearch.core.recipe import Recipe
from hpsearch.exports import TARGETS, mcore
from hpsearch.exports.merging import option_values
from hpsearch.exports.target import Rehearsal, Run
from hpsearch.models import FAMILIES
from tests.builders import GPT_7B, LLAMA_8B, job, layout
from tests.exports.launches import render, runs

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.transformer_block import get_num_layers_to_build

MIXTRAL = FAMILIES["mixtral"].shape_of_size(47e9)
JOBS = {
    "gpt": job(replace(GPT_7B, num_layers=30), nodes=2),
    "llama": job(replace(LLAMA_8B, num_kv_heads=2, seq_length=16384), nodes=2),
    "mixtral": job(MIXTRAL, nodes=4),
}
FIELDS = {field.name for field in fields(TransformerConfig)}
THEIRS = (
    "NCCL_DEBUG=INFO /opt/env/bin/torchrun --nnodes 99 --nproc_per_node=2 pretrain_gpt.py --lr 3e-4 --data-path 0.5 a "
    "0.5 b --save /ckpt --load /ckpt --tensor-model-parallel-size=8 --sequence-parallel --tp-comm-overlap "
    "--recompute-activations --num-layers-per-virtual-pipeline-stage 2 --global-batch-size 1024 --train-samples 9 "
    "--tokenizer-type GPT2BPETokenizer --use-distributed-optimizer --overlap-param-gather --wandb-project p"
)


def check(values, run):
    """The library accepts it, and builds on each rank the layers that the layout has there."""
    asked = run.layout
    config = TransformerConfig(**values, pipeline_dtype=torch.bfloat16, add_bias_linear=False)
    built = []
    for chunk in range(asked.pp * asked.vp):
        place = {"_MPU_PIPELINE_MODEL_PARALLEL_RANK": chunk % asked.pp}
        place["_VIRTUAL_PIPELINE_MODEL_PARALLEL_WORLD_SIZE"] = config.virtual_pipeline_model_parallel_size
        with patch.multiple("megatron.core.parallel_state", **place):
            built.append(get_num_layers_to_build(config, chunk // asked.pp if asked.vp > 1 else None))
    assert tuple(built) == asked.stage_layers
    sizes = (config.tensor_model_parallel_size, config.context_parallel_size, config.expert_model_parallel_size)
    assert sizes == (asked.tp, asked.cp, asked.ep) and config.sequence_parallel == asked.sequence_parallel
    assert (config.recompute_num_layers or 0) == asked.act_ckpt_layers
    assert asked.world_size % (config.expert_tensor_parallel_size * asked.ep * asked.pp) == 0


def overrides_of(run, prefix=""):
    words = [word for word in render(run).words if "=" in word and "$" not in word]
    parsed = OverridesParser.create().parse_overrides(words)
    return {one.key_or_group.removeprefix(prefix): one.value() for one in parsed}


def of_model(overrides):
    return {key.removeprefix("model."): value for key, value in overrides.items() if key.startswith("model.")}


@pytest.mark.parametrize("name", JOBS)
def test_megatron_accepts_every_layout_that_is_offered_for_it(name):
    renamed = {
        "num_virtual_stages_per_pipeline_rank": "virtual_pipeline_model_parallel_size",
        "num_experts": "num_moe_experts",
    }
    for run in runs("megatron", JOBS[name]):
        words = option_values(render(run).words[:-1])
        values = {renamed.get(key := name.replace("-", "_"), key): text for name, text in words.items()}
        values = {key: int(text) if text.isdigit() else text for key, text in values.items() if key in FIELDS}
        values = {
            key: True if str(text).startswith("--") else text for key, text in values.items() if "drop" not in key
        }
        check(values | {"moe_grouped_gemm": False}, run)
        assert words["micro-batch-size"] == str(run.layout.mbs) and words["global-batch-size"] == "64"
        assert ("use-distributed-optimizer" in words) == (
            run.layout.zero_stage == 1 or run.layout.dp * run.layout.cp == 1
        )


@pytest.mark.parametrize("name", JOBS)
def test_bridge_overrides_are_fields_of_the_core_and_valid_there(name):
    for run in runs("bridge", JOBS[name]):
        overrides = overrides_of(run)
        values = of_model(overrides)
        assert values.pop("seq_length") == overrides["dataset.seq_length"] and set(values) <= FIELDS
        check(values | {"num_moe_experts": run.job.model.num_experts or None}, run)
        assert (overrides["train.micro_batch_size"], overrides["train.global_batch_size"]) == (run.layout.mbs, 64)


@pytest.mark.parametrize("name", JOBS)
def test_nemo_overrides_parse_and_are_valid_in_the_core(name):
    for run in runs("nemo", JOBS[name]):
        values = of_model(overrides_of(run, "training."))
        assert values["micro_batch_size"] == run.layout.mbs and len(set(run.layout.stage_layers)) == 1
        values = {key.replace("activations_checkpoint", "recompute"): value for key, value in values.items()}
        own = ("normalization", "fp8", "bias_activation_fusion")
        check({key: value for key, value in values.items() if key in FIELDS and key not in own}, run)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "accepted_by"),
    [(32, 2, {"megatron", "bridge"}), (24, 6, set()), (32, 8, {"megatron", "bridge", "nemo", "torchtitan"})],
)
def test_kv_heads_under_tp_4(heads, kv_heads, accepted_by):
    shaped = job(replace(LLAMA_8B, hidden_size=128 * heads, num_heads=heads, num_kv_heads=kv_heads))
    for trainer in ("megatron", "bridge", "nemo", "torchtitan"):
        offered = runs(
            trainer, shaped, count=10**6, config="[model]\nflavor = 'ours'" if trainer == "torchtitan" else None
        )
        assert any(run.layout.tp == 4 for run in offered) == (trainer in accepted_by)
    values = {"num_layers": 2, "hidden_size": 128 * heads, "num_attention_heads": heads, "num_query_groups": kv_heads}
    if not accepted_by:
        with pytest.raises(ValueError, match="num_query_groups"):
            TransformerConfig(**values, tensor_model_parallel_size=4)


def test_the_winner_is_said_to_change_a_checkpoints_shape():
    model = replace(LLAMA_8B, vocab_size=32000)
    assert [mcore.padded_vocabulary(model, tp) for tp in (1, 2, 4, 8)] == [32000, 32000, 32256, 32768]
    for tp in (2, 4):
        text = render(Run(job(model), layout(32, tp=tp, dp=8 // tp), Recipe(trainer="megatron"))).text()
        assert ("32256" in text) == (tp == 4)


def test_the_layout_is_merged_into_the_users_command():
    run = Run(job(), layout(32, pp=2, dp=4), Recipe(trainer="megatron", command=tuple(THEIRS.split())))
    script = render(run)
    line = " ".join(script.words)
    assert line.startswith("env NCCL_DEBUG=INFO /opt/env/bin/torchrun --nnodes 1 --nproc_per_node 8 ")
    assert "pretrain_gpt.py --lr 3e-4 --data-path 0.5 a 0.5 b --save /ckpt --load /ckpt" in line
    assert line.count("--tensor-model-parallel-size") == 1 and "--tensor-model-parallel-size 1" in line
    assert not any(
        word in line for word in ("99", "sequence-par", "overlap", "recompute", "virtual", "distributed-opt")
    )
    assert "--global-batch-size 64" in line and "global-batch-size of 1024" in script.warnings[0]


def test_every_way_in_which_their_model_differs_is_said():
    line = (
        "torchrun --max-restarts 3 p.py --num-query-groups 2 --num-experts 8 --kv-channels 64 --vocab-size 32000 --fp16"
    )
    command = (*line.split(), "--max-position-embeddings", "4096")
    script = render(Run(job(LLAMA_8B), layout(32, dp=8), Recipe(trainer="megatron", command=command)))
    values, said = option_values(script.words[:-1]), " ".join(script.warnings)
    assert all(
        word in said for word in ("query-groups", "experts", "kv-channels", "vocab-size", "fp16", "max-position")
    )
    kept = ("num-query-groups", "kv-channels", "max-position-embeddings", "max-restarts")
    assert [values[name] for name in kept] == ["8", "128", "8192", "3"] and "num-experts" not in values


def test_hydras_flags_stay_before_its_overrides():
    recipe = Recipe(trainer="nemo", command=("python", "pre.py", "a=1", "--config-name", "mine"))
    words = render(Run(job(), layout(32, dp=8, zero_stage=1), recipe)).words
    assert words[words.index("pre.py") + 1 :][:3] == ["--config-name", "mine", "a=1"]


def test_a_trial_is_the_export_without_the_users_data_and_checkpoints():
    export = Run(job(), layout(32, tp=2, dp=4, zero_stage=1), Recipe(trainer="megatron", command=tuple(THEIRS.split())))
    exported, tried = (
        option_values(render(run).words[:-1]) for run in (export, replace(export, trial=Rehearsal(9, Path("x"))))
    )
    assert set(exported) - set(tried) == {"data-path", "save", "load", "train-samples", "wandb-project"}
    assert all(tried[name] == value for name, value in exported.items() if name in tried)
    assert tried["train-iters"] == "9" and "mock-data" in tried and tried["tokenizer-type"] == "GPT2BPETokenizer"


def test_a_nemo_trial_has_the_exports_overrides_and_never_resumes_the_users_run():
    command = (
        "python",
        "main.py",
        "training=gpt3/5b",
        "training.model.micro_batch_size=9",
        "training.model.optim.lr=1",
    )
    export = Run(job(), layout(32, tp=2, dp=4, zero_stage=1), Recipe(trainer="nemo", command=command))
    exported, tried = overrides_of(export, "training."), overrides_of(replace(export, trial=Rehearsal(9, Path("/a b"))))
    assert exported.pop("training") == "gpt3/5b" and exported["model.micro_batch_size"] == 1
    assert exported.items() <= tried.items()
    assert (tried["exp_manager.explicit_log_dir"], tried["exp_manager.resume_if_exists"]) == ("/a b/nemo", False)


def test_t5_is_cut_only_where_each_trainer_can_cut_it():
    t5 = job(FAMILIES["t5"].shape_of_size(0.22e9))
    assert {run.layout.pp for run in runs("megatron", t5, 10**6)} == {1}
    run = Run(t5, layout(pp=4, dp=2, zero_stage=1, stage_layers=(4, 4, 4, 12)), Recipe(trainer="nemo"))
    assert not TARGETS["nemo"].lacks(run)
    assert TARGETS["nemo"].lacks(replace(run, layout=replace(run.layout, stage_layers=(4, 4, 6, 10))))
    split = overrides_of(run, "training.")["model.pipeline_model_parallel_split_rank"]
    assert sum(run.layout.stage_layers[:split]) == 12
    assert {run.layout.pp for run in runs("nemo", t5, 10**6)} == {1, 2, 4, 8}
    assert TARGETS["bridge"].lacks_job(t5, Recipe(trainer="bridge"))
