"""Megatron-LM, NeMo and Megatron-Bridge, held to megatron-core's own TransformerConfig and Hydra's own parser."""

import warnings
from dataclasses import fields, replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hydra.core.override_parser.overrides_parser import OverridesParser

from hpsearch.core.knobs import KNOBS
from hpsearch.core.numerics import Numerics, Routing
from hpsearch.core.recipe import Recipe, Version
from hpsearch.core.space import Space
from hpsearch.models import FAMILIES
from hpsearch.trainers import mcore
from hpsearch.trainers.base import OwnSettings, Run, TrialRun
from hpsearch.trainers.merging import option_texts, option_values
from hpsearch.trainers.registry import trainer_of
from tests.builders import GPT_7B, LLAMA_8B, job, layout
from tests.trainers.launches import render, runs

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.transformer_block import get_num_layers_to_build

MIXTRAL = FAMILIES["mixtral"].of_size(47e9).build()
JOBS = {
    "gpt": job(GPT_7B.reshaped(num_layers=30), nodes=2),
    "llama": job(LLAMA_8B.reshaped(num_kv_heads=2, seq_length=16384), nodes=2),
    "mixtral": job(MIXTRAL, nodes=4),
}
FIELDS = {field.name for field in fields(TransformerConfig)}
NEED_TRANSFORMER_ENGINE = ("moe_permute_fusion",)  # tests/real_trainers pretends that it is there
THEIRS = (
    "NCCL_DEBUG=INFO /opt/env/bin/torchrun --nnodes 99 --nproc_per_node=2 pretrain_gpt.py --lr 3e-4 --data-path 0.5 a "
    "0.5 b --save /ckpt --load /ckpt --tensor-model-parallel-size=8 --sequence-parallel --tp-comm-overlap "
    "--recompute-activations --num-layers-per-virtual-pipeline-stage 2 --global-batch-size 1024 --train-samples 9 "
    "--tokenizer-type GPT2BPETokenizer --use-distributed-optimizer --overlap-param-gather --wandb-project p"
)


def check(values, run):
    """The library accepts it, and builds on each rank the layers that the layout has there."""
    asked = run.layout
    values = {"bf16": True} | {key: value for key, value in values.items() if key not in NEED_TRANSFORMER_ENGINE}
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
    """For the core that is installed, which has the older name of the graphs' modules."""
    values = {key.removeprefix("model."): value for key, value in overrides.items() if key.startswith("model.")}
    if "cuda_graph_modules" in values:
        values["cuda_graph_scope"] = values.pop("cuda_graph_modules")
    return values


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
        texts = {name.replace("-", "_"): text for name, text in option_texts(tuple(render(run).words[:-1])).items()}
        check(
            values | {key: texts[key].split() for key in ("recompute_modules", "cuda_graph_scope") if key in texts}, run
        )
        assert words["micro-batch-size"] == str(run.layout.mbs) and words["global-batch-size"] == "64"
        assert ("use-distributed-optimizer" in words) == (
            run.layout.zero_stage > 0 or run.layout.dp * run.layout.cp == 1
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
    shaped = job(LLAMA_8B.reshaped(hidden_size=128 * heads, num_heads=heads, num_kv_heads=kv_heads))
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
    model = LLAMA_8B.reshaped(vocab_size=32000)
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
        option_values(render(run).words[:-1]) for run in (export, replace(export, trial=TrialRun(9, Path("x"))))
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
    exported, tried = overrides_of(export, "training."), overrides_of(replace(export, trial=TrialRun(9, Path("/a b"))))
    assert exported.pop("training") == "gpt3/5b" and exported["model.micro_batch_size"] == 1
    assert exported.items() <= tried.items()
    assert (tried["exp_manager.explicit_log_dir"], tried["exp_manager.resume_if_exists"]) == ("/a b/nemo", False)


def test_t5_is_cut_only_where_each_trainer_can_cut_it():
    t5 = job(FAMILIES["t5"].of_size(0.22e9).build())
    assert {run.layout.pp for run in runs("megatron", t5, 10**6)} == {1}
    run = Run(t5, layout(pp=4, dp=2, zero_stage=1, stage_layers=(4, 4, 4, 12)), Recipe(trainer="nemo"))
    assert not trainer_of(run.recipe).lacks(run)
    assert trainer_of(run.recipe).lacks(replace(run, layout=replace(run.layout, stage_layers=(4, 4, 6, 10))))
    split = overrides_of(run, "training.")["model.pipeline_model_parallel_split_rank"]
    assert sum(run.layout.stage_layers[:split]) == 12
    assert {run.layout.pp for run in runs("nemo", t5, 10**6)} == {1, 2, 4, 8}
    assert trainer_of(Recipe(trainer="bridge")).lacks_job(t5)


def theirs(line, shape, whole=None, trainer="megatron", trial=False, **recipe):
    whole = whole or job(MIXTRAL, nodes=2, card="h100")
    recipe = Recipe(trainer=trainer, command=tuple(line.split()), **recipe)
    return render(Run(whole, shape, recipe, TrialRun(9, Path("x")) if trial else None))


@pytest.mark.parametrize(
    ("line", "kept_by", "broken_by"),
    [
        ("--ep-overlap-early-attn-memory-release", {"ep": 8, "ep_overlap": 1}, {"ep": 8}),
        ("--moe-deepep-num-sms 24", {"ep": 8, "dispatcher": 1}, {"ep": 8}),
        ("--fp8-param-gather --reuse-grad-buf-for-mxfp8-param-ag", {"zero_stage": 1}, {}),
        ("--fsdp-double-buffer", {"zero_stage": 3}, {"zero_stage": 1}),
        ("--hierarchical-context-parallel-sizes 2 2 --cp-comm-type a2a+p2p", {"cp": 4}, {"cp": 2}),
    ],
)
def test_an_option_that_a_layout_cannot_take_goes_with_its_dependents_and_a_note(line, kept_by, broken_by):
    kept, broken = (theirs(f"python p.py {line} --lr 1", layout(32, dp=2, **sizes)) for sizes in (kept_by, broken_by))
    names = set(option_values(line.split()))
    assert f"{line} --lr 1" in " ".join(kept.words) and not kept.notes
    assert not names & set(option_values(broken.words))
    assert all(f"--{name}" in broken.text().partition("set -e")[0] for name in names)


TUNED_LINE = (
    "python p.py --tensor-model-parallel-size 2 --sequence-parallel --tp-comm-overlap --expert-tensor-parallel-size=1 "
    "--moe-token-dispatcher-type flex --moe-flex-dispatcher-backend hybridep --overlap-moe-expert-parallel-comm "
    "--recompute-granularity selective --recompute-modules moe_act layernorm --num-distributed-optimizer-instances 2 "
    "--cuda-graph-impl local --cuda-graph-scope moe_router --fp8-format hybrid --grad-reduce-in-bf16 "
    "--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16 --moe-expert-capacity-factor 1.5"
)
TUNED_OVERRIDES = (
    "python run.py model.tensor_model_parallel_size=2 comm_overlap.tp_comm_overlap=True "
    "model.expert_tensor_parallel_size=1 model.moe_token_dispatcher_type=flex "
    "model.moe_flex_dispatcher_backend=hybridep mixed_precision.grad_reduce_in_fp32=false "
    "+comm_overlap.overlap_moe_expert_parallel_comm=true model.recompute_granularity=selective "
    "model.recompute_modules=[moe_act,layernorm] ddp.num_distributed_optimizer_instances=2 model.cuda_graph_impl=local "
    "model.cuda_graph_modules=[moe_router] mixed_precision.fp8_recipe=delayed "
    "optimizer.use_precision_aware_optimizer=true optimizer.exp_avg_dtype=torch.bfloat16 "
    "optimizer.exp_avg_sq_dtype=bfloat16 model.moe_expert_capacity_factor=1.5"
)


@pytest.mark.parametrize(("trainer", "line"), [("megatron", TUNED_LINE), ("bridge", TUNED_OVERRIDES)])
def test_the_speed_ups_and_numerics_of_their_command_are_read(trainer, line):
    own = trainer_of(Recipe(trainer=trainer, command=tuple(line.split()))).own_settings(job(MIXTRAL, nodes=4))
    assert {name: KNOBS[name].spelled(value) for name, value in own.knobs.items()} == {
        **{"etp": 1, "zero_group": 8, "dispatcher": "hybridep", "recompute": "layernorm+moe_act"},
        **{"cuda_graphs": "router", "tp_overlap": True, "ep_overlap": True},
    }
    assert own.libraries == {"hybridep"} and tuple(vars(own.numerics).values()) == (
        "delayed",
        "bf16",
        "bf16",
        True,
        1.5,
    )
    plain = trainer_of(Recipe(trainer=trainer, command=("python", "p.py"))).own_settings(job(MIXTRAL))
    assert plain == OwnSettings()


def test_a_speed_up_of_theirs_that_the_ranked_layout_lacks_is_not_launched_and_that_is_said():
    script = theirs(TUNED_LINE, layout(32, dp=16, ep=8, zero_stage=1))
    found, said = option_values(script.words), " ".join(script.notes)
    for name in ("tp-comm-overlap", "overlap-moe-expert-parallel-comm", "cuda-graph-impl", "recompute-modules"):
        assert name not in found and f"--{name}" in said
    assert found["moe-token-dispatcher-type"] == "alltoall" and "grad-reduce-in-bf16" in found


@pytest.mark.parametrize(
    ("option", "knobs"),
    [
        ("--ckpt-format torch_dist", {"zero_stage": 3}),
        ("--pretrained-checkpoint /base", {"zero_stage": 2}),
        ("--fp8-format hybrid", {"recompute": 2}),
        ("--sft", {"cuda_graphs": 2}),
        ("--transformer-impl local", {"recompute": 2}),
    ],
)
def test_an_option_of_theirs_rules_out_a_speed_up_that_would_not_start_with_it(option, knobs):
    whole, shape = job(LLAMA_8B, card="h100"), layout(32, dp=8, **knobs)
    plain, own = (Recipe(trainer="megatron", command=tuple(f"python p.py {more}".split())) for more in ("", option))
    assert not trainer_of(plain).refusal(whole, shape) and option.split()[0] in trainer_of(own).refusal(whole, shape)


@pytest.mark.parametrize("trainer", ["megatron", "bridge"])
@pytest.mark.parametrize(
    ("card", "knobs", "variables"),
    [
        ("h100", {"tp_overlap": 1}, {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}),
        ("a100", {"tp_overlap": 1}, {"CUDA_DEVICE_MAX_CONNECTIONS": "1", "UB_SKIPMC": "1"}),
        ("h100", {"zero_stage": 3}, {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}),
        ("b200", {"tp_overlap": 1, "cuda_graphs": 2}, {"NCCL_GRAPH_REGISTER": "0"}),
    ],
)
def test_a_speed_up_gets_the_variables_without_which_it_would_not_start(trainer, card, knobs, variables):
    shape = layout(32, tp=2, dp=4, **{"zero_stage": 1} | knobs)
    assert theirs("", shape, job(LLAMA_8B, card=card), trainer).environment == variables


def test_their_modules_in_another_order_are_not_said_to_be_replaced():
    line = "python p.py --recompute-granularity selective --recompute-modules moe_act layernorm"
    assert not theirs(line, layout(32, dp=16, recompute=6)).notes


@pytest.mark.parametrize(("dispatcher", "is_padded"), [(0, True), (1, False)])
def test_dropped_tokens_are_padded_aloud_but_not_with_deepep(dispatcher, is_padded):
    whole = replace(job(MIXTRAL, card="h100"), numerics=Numerics(expert_capacity=1.0))
    shape = layout(32, dp=8, ep=8, dispatcher=dispatcher)
    script = theirs("python p.py --moe-expert-capacity-factor 1.0", shape, whole)
    assert not trainer_of(Recipe(trainer="megatron")).refusal(whole, shape)
    assert ("--moe-pad-expert-input-to-capacity" in script.words) == bool(script.notes) == is_padded


def test_fsdp_without_ep_is_searched_for_experts_only_on_request():
    def has_it(**given):
        offered = runs("megatron", job(MIXTRAL, card="h100"), count=10**6, **given)
        return any(run.layout.zero_stage > 1 and run.layout.ep == 1 for run in offered)

    assert not has_it() and has_it(space=Space(listed={"zero_stage": (1, 3)}))
    assert has_it(command=("python", "p.py", "--use-megatron-fsdp", "--disable-bias-linear"))


def test_a_graph_of_the_whole_step_needs_experts_of_fixed_shapes():
    whole, shape = job(MIXTRAL, card="b200"), layout(32, dp=8, ep=8, zero_stage=1, dispatcher=2, cuda_graphs=3)
    lines = {"megatron": "--moe-expert-rank-capacity-factor 1.5", "bridge": "model.moe_expert_rank_capacity_factor=1.5"}
    for name, line in lines.items():
        recipe = Recipe(trainer=name, version=Version(0, 21))
        assert "expert_capacity" in trainer_of(recipe).refusal(whole, shape)
        assert not trainer_of(replace(recipe, command=("python", "p.py", *line.split()))).refusal(whole, shape)


@pytest.mark.parametrize("trainer", ["megatron", "bridge"])
def test_only_forced_routing_reaches_a_launch_file(trainer):
    for balance in ("natural", "balanced", "forced"):
        whole = replace(job(MIXTRAL), routing=Routing(balance))
        text = theirs("", layout(32, dp=8, ep=8, zero_stage=1), whole, trainer).text().replace("-", "_")
        assert (
            ("force_load_balancing" in text)
            == ("not for training" in text.replace("\n# ", " "))
            == (balance == "forced")
        )


def test_no_mask_is_made_for_each_sample_unless_their_documents_need_one():
    switch, shape = "--no-create-attention-mask-in-dataloader", layout(32, dp=16)
    for line in ("", "python p.py --lr 1", f"python p.py {switch}"):
        assert [theirs(line, shape, trial=trial).words.count(switch) for trial in (False, True)] == [1, 1]
    assert switch not in theirs("python p.py --reset-attention-mask", shape).words


@pytest.mark.parametrize(("version", "size"), [(None, "31999"), (Version(0, 17), "31999"), (Version(0, 18), "32000")])
def test_a_trials_tokenizer_has_the_models_vocabulary(version, size):
    assert option_values(theirs("", layout(32, dp=16), trial=True, version=version).words)["vocab-size"] == size


@pytest.mark.parametrize(
    ("trainer", "card", "is_set"),
    [("megatron", "h100", True), ("megatron", "b200", False), ("bridge", "h100", False), ("bridge", "b200", False)],
)
def test_one_cuda_connection_is_forced_only_where_megatron_demands_it(trainer, card, is_set):
    script = theirs("", layout(32, tp=2, dp=4, zero_stage=1), job(LLAMA_8B, card=card), trainer)
    assert ("CUDA_DEVICE_MAX_CONNECTIONS" in script.text()) == is_set


@pytest.mark.parametrize(
    ("precision", "line", "override", "warning"),
    [
        ("bf16", "", "bf16_mixed", ""),
        ("fp16", "", "fp16_mixed", ""),
        ("fp8", "python run.py --recipe llama3_8b_pretrain_config", "bf16_with_fp8_current_scaling_mixed", ""),
        ("fp8", "python run.py mixed_precision=bf16_with_mxfp8_mixed", "bf16_with_mxfp8_mixed", "precision is mxfp8"),
        ("mxfp8", "python run.py mixed_precision.fp8=e4m3 mixed_precision.fp8_recipe=mxfp8", None, ""),
        ("mxfp8", "", "bf16_with_mxfp8_mixed", ""),
        ("nvfp4", "", "bf16_with_nvfp4_mixed", ""),
        ("bf16", "python run.py --recipe llama3_8b_pretrain_8gpu_h100_fp8cs_config", None, "your precision is fp8"),
        ("fp8", "python run.py mixed_precision.grad_reduce_in_fp32=false", None, "does not set a precision"),
        ("bf16", "python run.py --recipe a_bf16_config mixed_precision.fp8_param_gather=false", None, ""),
        ("fp8", "python run.py --recipe a_bf16_config mixed_precision.fp8=hybrid", None, ""),
        ("fp32", "", None, "does not set a precision"),
    ],
)
def test_bridge_trains_in_the_precision_that_was_searched(precision, line, override, warning):
    script = theirs(line, layout(32, dp=8, zero_stage=1), job(LLAMA_8B, card="h100", precision=precision), "bridge")
    given = [word.partition("=")[2] for word in script.words if word.startswith("mixed_precision=")]
    assert given == [override] * bool(override)
    assert len(script.warnings) == bool(warning) and warning in "".join(script.warnings)


def test_bridge_always_shards_the_optimizer_as_its_recipes_need():
    offered = runs("bridge", job(LLAMA_8B), count=10**6)
    assert {run.layout.zero_stage for run in offered if run.layout.dp > 1} == {1, 2, 3}
    assert all(overrides_of(run)["optimizer.use_distributed_optimizer"] for run in offered[:20])


def test_nemo_keeps_the_fused_swiglu_that_its_prediction_assumes():
    def overrides(model):
        return overrides_of(Run(job(model), layout(32, dp=8, zero_stage=1), Recipe(trainer="nemo")), "training.model.")

    assert overrides(LLAMA_8B)["bias_activation_fusion"] is True
    assert overrides(LLAMA_8B.reshaped(gated_mlp=False))["bias_activation_fusion"] is False
    shape = {"num_layers": 2, "hidden_size": 8, "num_attention_heads": 2, "add_bias_linear": False}
    TransformerConfig(
        **shape, bias_activation_fusion=True, gated_linear_unit=True, activation_func=torch.nn.functional.silu
    )
    with pytest.raises(ValueError, match="add_bias_linear"):
        TransformerConfig(**shape, bias_activation_fusion=True)


def test_a_t5_whose_stacks_differ_is_refused_since_megatron_would_build_another():
    t5 = job(FAMILIES["t5"].of_size(0.22e9).build().reshaped(num_decoder_layers=6))
    assert "as many layers as its encoder" in trainer_of(Recipe(trainer="megatron")).job_refusal(t5)


def test_an_equals_sign_stays_in_a_value():
    words = ["--deepspeed", "runs/lr=1e-4/ds.json", "--config=a=b", "--bf16"]
    assert option_values(words) == {"deepspeed": "runs/lr=1e-4/ds.json", "config": "a=b", "bf16": "--bf16"}


def test_cp_exchanges_keys_in_a_way_that_transformer_engine_can():
    """Its ring has no sliding window, and its all-to-all shares out the KV heads that TP leaves."""
    long = LLAMA_8B.reshaped(seq_length=32768)
    windowed = job(FAMILIES["mistral"].of_size(7e9).with_length(32768).build())
    shape = layout(32, tp=4, cp=4, zero_stage=1)

    def exchange(line, whole, shape=shape):
        return option_values(theirs(line, shape, whole).words).get("cp-comm-type")

    assert (exchange("", job(long)), exchange("", windowed)) == (None, "all_gather")
    assert exchange("python p.py --cp-comm-type a2a", job(long)) == "p2p"
    assert exchange("python p.py --cp-comm-type a2a", windowed, replace(shape, tp=2)) == "a2a"
    assert "model.cp_comm_type=all_gather" in theirs("", shape, windowed, "bridge").words
    assert "sliding window" in trainer_of(Recipe(trainer="nemo")).refusal(windowed, shape)
