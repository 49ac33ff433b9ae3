"""Exported layouts, judged by Megatron's own parser and checks in the oldest and the newest wheel that has them."""

import math
from dataclasses import replace
from pathlib import Path

import pytest

from hpsearch.config.catalog import load_profile
from hpsearch.core import options
from hpsearch.core.numerics import Numerics
from hpsearch.core.recipe import Recipe
from hpsearch.core.space import Space
from hpsearch.cost.stages import cut_stages
from hpsearch.models import FAMILIES
from hpsearch.plan.rules import refusal
from hpsearch.trainers.base import Run, TrialRun
from hpsearch.trainers.registry import trainer_of
from tests.builders import GPT_7B, LLAMA_8B, job, layout
from tests.models.configs import model_of
from tests.real_trainers.megatron import NEWEST, OLDEST, as_case, verdicts, version_of
from tests.trainers.launches import render, runs

pytestmark = [pytest.mark.trainers, pytest.mark.parametrize("release", [OLDEST, NEWEST])]

MIXTRAL = FAMILIES["mixtral"].of_size(47e9).build().reshaped(seq_length=8192)
LONG_LLAMA = LLAMA_8B.reshaped(num_layers=30, num_kv_heads=2, seq_length=32768)
NEMOTRON_3 = model_of(
    {"model_type": "nemotron_h", "hybrid_override_pattern": "MEMEM*E" * 7, "num_nextn_predict_layers": 1}
    | {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 2, "vocab_size": 131072}
    | {"n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 2688, "moe_latent_size": 1024}
)
TODAYS_MODELS = (  # the family, billions of parameters and nodes
    *(("deepseek_v3", 671, 32), ("deepseek_v2", 236, 16), ("kimi_k2", 1026, 32), ("glm4_moe", 353, 16)),
    *(("qwen3_moe", 235, 16), ("qwen3_next", 80, 8), ("qwen3_5", 9, 2), ("qwen3_5_moe", 35, 4), ("gpt_oss", 117, 8)),
    *(("nemotron_h", 8, 2), ("nemotron_h", None, 8), ("phi3", 14.7, 2), ("qwen3_vl", 8.8, 2)),
)
WHAT_THE_HEADER_ASKS_FOR = (
    *("--data-path", "corpus", "--tokenizer-type", "NullTokenizer", "--vocab-size", "999"),
    *("--lr", "1e-4", "--train-iters", "9", "--eval-interval", "9"),
)
DATA = (
    "--data-path 0.5 a 0.5 b --split 98,2,0 --tokenizer-type HuggingFaceTokenizer --tokenizer-model org/name "
    "--save ckpt --load ckpt --save-interval 500 --eval-interval 100 --lr 3e-4 --min-lr 3e-5 --wandb-project p "
)
BY_STEPS = "--train-iters 9000 --lr-decay-style cosine --lr-warmup-iters 200 --lr-decay-iters 8000 "
BY_SAMPLES = "--train-samples 900000 --lr-decay-style WSD --lr-wsd-decay-samples 1000 --lr-warmup-samples 100 "
A_LLAMA = (
    "--bf16 --num-layers 32 --hidden-size 4096 --num-attention-heads 32 --group-query-attention --num-query-groups 8 "
    "--seq-length 4096 --max-position-embeddings 4096 --swiglu --disable-bias-linear --normalization RMSNorm "
    "--position-embedding-type rope --untie-embeddings-and-output-weights --micro-batch-size 1 "
)
SHARDED = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather "
EXPERTS = "--num-experts 8 --moe-grouped-gemm --expert-model-parallel-size 8 "
# Each is a command that Megatron takes as it stands, on 16 GPUs.
DENSE_OPTIONS = (
    SHARDED + "--tensor-model-parallel-size 2 --sequence-parallel --tp-comm-overlap --recompute-activations",
    "--context-parallel-size 4 --cp-comm-type a2a+p2p --hierarchical-context-parallel-sizes 2 2",
    SHARDED + "--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16 --grad-reduce-in-bf16",
    SHARDED + "--use-precision-aware-optimizer --optimizer-cpu-offload",
    "--use-megatron-fsdp --ckpt-format fsdp_dtensor --data-parallel-sharding-strategy optim_grads_params "
    "--init-model-with-meta-device --use-distributed-optimizer --megatron-fsdp-main-grads-dtype fp32",
    "--use-torch-fsdp2 --ckpt-format torch_dcp --no-gradient-accumulation-fusion",
    "--cuda-graph-impl transformer_engine --cuda-graph-scope attn",
    SHARDED + "--pipeline-model-parallel-size 4 --num-layers-per-virtual-pipeline-stage 2 --ckpt-format torch "
    "--overlap-param-gather-with-optimizer-step --overlap-p2p-communication-warmup-flush",
    "--pipeline-model-parallel-size 2 --decoder-first-pipeline-num-layers 15 --defer-embedding-wgrad-compute "
    "--no-overlap-p2p-communication --mtp-num-layers 1",
    SHARDED + "--fp8-format hybrid --fp8-recipe tensorwise --fp8-param-gather --first-last-layers-bf16 "
    "--num-layers-at-start-in-bf16 3",
    "--cpu-offloading-num-layers 4 --reset-attention-mask --reset-position-ids",
    "--optimizer muon",
)
EXPERT_OPTIONS = (
    EXPERTS + "--moe-token-dispatcher-type alltoall --overlap-moe-expert-parallel-comm --delay-wgrad-compute",
    EXPERTS + "--moe-token-dispatcher-type alltoall --overlap-moe-expert-parallel-comm --mtp-num-layers 1 "
    "--pipeline-model-parallel-size 2 --num-virtual-stages-per-pipeline-rank 2",
    EXPERTS + "--moe-token-dispatcher-type flex --moe-flex-dispatcher-backend deepep --moe-layer-recompute",
    EXPERTS + SHARDED + "--expert-tensor-parallel-size 1 --recompute-granularity selective --recompute-modules moe_act",
)
OPTIONS_OF = {
    OLDEST: "--hybrid-context-parallel --calculate-per-token-loss",
    NEWEST: "--eval-global-batch-size 48 --eval-micro-batch-size 1",
}


def their_jobs(release):
    dense, experts = (job(model, nodes=2, card="h100") for model in (LONG_LLAMA, MIXTRAL))
    pairs = [(dense, flags) for flags in (*DENSE_OPTIONS, OPTIONS_OF[release])]
    return pairs + [(experts, flags) for flags in EXPERT_OPTIONS]


def command(flags, number=0):
    start = "CUDA_DEVICE_MAX_CONNECTIONS=8 torchrun --nproc_per_node 8 pretrain_gpt.py "
    return tuple((start + A_LLAMA + DATA + (BY_STEPS, BY_SAMPLES)[number % 2] + flags).split())


def case_of(run, folder):
    more = () if run.recipe.command or run.trial else WHAT_THE_HEADER_ASKS_FOR
    script = render(run)
    assert not more or ("--train-iters" in script.usage and "--eval-interval" in script.usage)
    return as_case(script, run.job.hardware, folder, *more)


def describe(run):
    return f"{run.job.model.family} {run.layout.name} {'trial ' * bool(run.trial)}{' '.join(run.recipe.command[-9:])}"


def offered(release):
    """Of every family with and without a command, and of every command above."""
    version, found = version_of(release), []
    cards = [("a100", "bf16"), ("h100", "fp8"), ("b200", "bf16"), ("v100", "fp16"), ("a100", "fp32")]
    models = [family.of_size(3e9).build() for family in FAMILIES.values()] + [GPT_7B.reshaped(num_layers=30)]
    for number, model in enumerate([*models, LONG_LLAMA, MIXTRAL, MIXTRAL]):
        card, precision = cards[number % len(cards)]
        whole = job(model, nodes=2 + number % 2, batch=96, card=card, precision=precision)
        for words in ((), ("python", "train.py", *(DATA + BY_STEPS).split())):
            if not trainer_of(Recipe(trainer="megatron", command=words, version=version)).job_refusal(whole):
                found += runs("megatron", whole, count=5, command=words, version=version)
    for number, (whole, flags) in enumerate(their_jobs(release)):
        sample = runs("megatron", whole, count=8, command=command(flags, number), version=version)
        found += [replace(run, layout=replace(run.layout, act_ckpt_layers=0)) for run in sample[:4]] + sample[4:]
    return found + [replace(run, trial=TrialRun(9, Path("trial"))) for run in found[::2]]


def of_todays_models(release):
    """At their published sizes, on as many GPUs as they are trained on."""
    found = []
    for number, (family, size, nodes) in enumerate(TODAYS_MODELS):
        model = FAMILIES[family].of_size(size * 1e9).build() if size else NEMOTRON_3
        whole = job(model, nodes=nodes, batch=64 * nodes, card="h100", precision=("bf16", "fp8")[number % 2])
        recipe = Recipe(trainer="megatron", version=version_of(release))
        if not trainer_of(recipe).job_refusal(whole):
            found += runs("megatron", whole, count=8, version=recipe.version)
    return found


def check_speedups(run, verdict):
    """What Megatron arrived at is what was ranked."""
    found, args, asked, model = verdict.pop("speedups"), verdict["arguments"], run.layout, run.job.model
    said = describe(run)
    assert found["fsdp"] == {2: "optim_grads", 3: "optim_grads_params"}.get(asked.zero_stage), said
    assert found["sharded_over"] == (asked.zero_group or asked.dp * asked.cp), said
    recomputed = [name for at, name in enumerate(options.RECOMPUTE_MODULES) if asked.recompute >> at & 1]
    assert found["recomputed"] == sorted(recomputed), said
    overlaps = (args["tp_comm_overlap"], args["overlap_grad_reduce"], args["overlap_moe_expert_parallel_comm"])
    assert overlaps == (asked.tp_overlap, asked.dp_overlap, asked.ep_overlap), said
    assert args["overlap_param_gather"] == bool(asked.dp_overlap and asked.zero_stage), said
    assert (found["graphs"] != ["none"]) == bool(asked.cuda_graphs), said
    assert ("full_iteration" in found["graphs"]) == (asked.cuda_graphs == options.FULL_GRAPH), said
    assert ("attn" in found["graphs"]) == (asked.cuda_graphs == options.LAYER_GRAPHS), said
    if model.num_experts:
        assert (found["etp"], found["dispatcher"]) == (asked.expert_tp, options.DISPATCHERS[asked.dispatcher]), said
        assert (args["moe_grouped_gemm"] and args["moe_permute_fusion"]) or "V100" in run.job.hardware.device.name, said
    return found


def test_every_speed_up_and_number_format_passes_its_checks_and_arrives(release, tmp_path):
    deepseek, version, sample = FAMILIES["deepseek_v3"].of_size(671e9).with_layers(8).build(), version_of(release), []
    lean = Numerics(gradient_precision="bf16", optimizer_precision="bf16")
    jobs = [
        (LLAMA_8B, "h100", "fp8", Numerics(fp8_recipe="tensorwise", precision_aware_optimizer=True)),
        (LLAMA_8B, "b200", "mxfp8", lean),
        (LLAMA_8B, "b200", "nvfp4", Numerics()),
        (MIXTRAL, "b200", "bf16", Numerics(expert_capacity=1.25)),
        (MIXTRAL, "h100", "fp8", Numerics(fp8_recipe="blockwise")),
        (deepseek, "h100", "bf16", lean),
    ]
    listings = [{}, {"cuda_graphs": (1, 2, 3)}, {"zero_stage": (1, 3), "zero_group": (4, 8)}, {"ep_overlap": (1,)}]
    for model, card, precision, numerics in jobs:
        whole = replace(job(model, nodes=4, batch=256, card=card, precision=precision), numerics=numerics)
        for listed in listings[: 4 if model.num_experts else 3]:
            space = Space(listed=listed, libraries=frozenset({"deepep", "hybridep"}))
            sample += runs("megatron", whole, count=8, space=space, version=version)
    for knob in ("etp", "zero_group", "dispatcher", "recompute", "tp_overlap", "dp_overlap", "ep_overlap"):
        assert sum(getattr(run.layout, knob) > 0 for run in sample) >= 10, knob
    for knob, count in {"zero_stage": 4, "dispatcher": 3, "cuda_graphs": 4}.items():
        assert len({getattr(run.layout, knob) for run in sample}) == count, knob
    judged = list(zip(sample, verdicts(release, [case_of(run, tmp_path) for run in sample], tmp_path), strict=True))
    assert not {verdict["refusal"]: describe(run) for run, verdict in judged if "refusal" in verdict}
    for run, verdict in judged:
        found, args, numerics = check_speedups(run, verdict), verdict["arguments"], run.job.numerics
        in_use = (args["fp4"] and args["fp4_recipe"]) or (args["fp8"] and args["fp8_recipe"]) or "bf16"
        assert args["bf16"] and in_use == (numerics.fp8_recipe or run.job.precision)
        assert args["accumulate_allreduce_grads_in_fp32"] == (numerics.gradient_precision != "bf16")
        assert args["use_precision_aware_optimizer"] == numerics.is_precision_aware
        assert found["moments"].endswith(("bf16", "bfloat16")) == (numerics.optimizer_precision == "bf16")
        assert args["moe_expert_capacity_factor"] == numerics.expert_capacity


def test_todays_models_pass_its_checks_in_the_layouts_that_are_offered(release, tmp_path):
    whole = job(FAMILIES["deepseek_v3"].of_size(671e9).build(), nodes=128, batch=8192, card="h100")
    cuts = [cut_stages(whole.model, load_profile("megatron"), 16, vp) for vp in (1, 2)]
    layouts = [layout(pp=16, vp=len(cut) // 16, dp=64, ep=64, zero_stage=1, stage_layers=cut) for cut in cuts]
    sample = [Run(whole, one, Recipe(trainer="megatron", version=version_of(release))) for one in layouts]
    sample += of_todays_models(release)
    sample += [replace(run, trial=TrialRun(9, Path("trial"))) for run in sample[::8]]
    assert {run.job.model.family for run in sample} == {family for family, *_ in TODAYS_MODELS}
    judged = list(zip(sample, verdicts(release, [case_of(run, tmp_path) for run in sample], tmp_path), strict=True))
    assert not {verdict["refusal"]: describe(run) for run, verdict in judged if "refusal" in verdict}
    for run, verdict in judged:
        check_speedups(run, verdict)
        args, model = verdict.pop("arguments"), run.job.model
        assert verdict | {"stage_layers": tuple(verdict["stage_layers"])} == {
            knob: getattr(run.layout, knob) for knob in verdict
        }, describe(run)
        assert (args["num_layers"], args["mtp_num_layers"] or 0) == (model.num_layers, len(model.prediction))
    assert judged[0][1]["stage_layers"][-1] < 61 // 16  # the last stage has the head twice, and one more layer


def test_what_we_call_valid_it_accepts_and_reads_as_that_layout(release, tmp_path):
    sample = offered(release)
    exported = [run for run in sample if not run.trial]
    assert len(exported) >= 200 and {run.job.model.family for run in exported} == set(FAMILIES)
    for knob in ("tp", "pp", "vp", "cp", "ep", "mbs", "act_ckpt_layers"):
        assert sum(getattr(run.layout, knob) > 1 for run in exported) >= 10, knob
    assert sum(len(set(run.layout.stage_layers)) > 1 for run in exported) >= 10
    judged = list(zip(sample, verdicts(release, [case_of(run, tmp_path) for run in sample], tmp_path), strict=True))
    assert not {verdict["refusal"]: describe(run) for run, verdict in judged if "refusal" in verdict}
    for run, verdict in judged:
        check_speedups(run, verdict)
        args, asked, model = verdict.pop("arguments"), run.layout, run.job.model
        built = tuple(verdict.pop("stage_layers"))
        assert built == ((model.num_layers,) if model.num_decoder_layers else asked.stage_layers), describe(run)
        assert verdict == {knob: getattr(asked, knob) for knob in verdict}, describe(run)
        is_sharded = args["use_distributed_optimizer"] or args.get("use_layer_wise_distributed_optimizer", False)
        assert asked.dp * asked.cp == 1 or is_sharded == (asked.zero_stage > 0), describe(run)
        shape = (model.hidden_size, model.num_heads, model.seq_length, model.num_experts or None)
        assert (args["hidden_size"], args["num_attention_heads"], args["seq_length"], args["num_experts"]) == shape
        assert args["global_batch_size"] == run.job.global_batch_size
        assert args["moe_router_force_load_balancing"] == bool(run.trial and model.num_experts)
        if model.family not in ("bert", "t5", "mt5"):
            assert args["create_attention_mask_in_dataloader"] == ("--reset-attention-mask" in run.recipe.command)
        for option, value in (
            ("--exp-avg-dtype", "exp_avg_dtype"),
            ("--optimizer-cpu-offload", "optimizer_cpu_offload"),
        ):
            assert option not in run.recipe.command or args.get(value, "bf16") in ("bf16", True)


def test_the_users_commands_above_are_ones_that_it_takes(release, tmp_path):
    """Otherwise they would show nothing about what merging does to a command that works."""
    cases = [
        {
            "arguments": list(command(flags, number)[4:]),
            "environment": {"WORLD_SIZE": "16", "CUDA_DEVICE_MAX_CONNECTIONS": "8" if "fsdp" in flags else "1"},
            "capability": 9,
        }
        for number, (_, flags) in enumerate(their_jobs(release))
    ]
    assert [verdict.get("refusal") for verdict in verdicts(release, cases, tmp_path)] == [None] * len(cases)


def test_what_we_refuse_on_its_behalf_it_refuses_for_the_same_reason(release, tmp_path):
    odd_heads = LLAMA_8B.reshaped(num_heads=24, num_kv_heads=6, hidden_size=3072)
    with_biases = tuple(word for word in command("") if word != "--disable-bias-linear")
    gpt_oss = FAMILIES["gpt_oss"].of_size(21e9).with_layers(32).build()
    refused = [  # the model, GPUs, layouts, the user's command, our words and Megatron's
        (LLAMA_8B, 6, [{"tp": 4}, {"pp": 4}, {"cp": 4}], (), "fractional", "not divisible by total_model_size"),
        (odd_heads, 16, [{"tp": 16}], (), "attention heads", "num_attention_heads"),
        (odd_heads, 16, [{"tp": 4}, {"tp": 8}], (), "KV heads", "num_query_groups"),
        (LLAMA_8B, 16, [{"mbs": 4}, {"pp": 2, "mbs": 8}, {"tp": 2, "mbs": 5}], (), "global batch", "divisible by"),
        (LLAMA_8B.reshaped(seq_length=8196), 16, [{"cp": 4}, {"cp": 8}], (), "2 x CP", "multiple of 2"),
        (LLAMA_8B, 16, [{"vp": 2}, {"vp": 4}], (), "needs a pipeline", "interleaved schedule"),
        (LLAMA_8B, 16, [{"ep": 2}], (), "needs experts", "num_experts must be non None"),
        (MIXTRAL, 48, [{"ep": 3}, {"ep": 16}], (), "the 8 experts", "experts should be a multiple"),
        (MIXTRAL, 4, [{"tp": 2, "pp": 2, "ep": 2}, {"pp": 2, "ep": 4}], (), "TP x EP x PP", "expert_tensor_model"),
        (MIXTRAL, 16, [{"tp": 2}, {"tp": 4, "ep": 2}], with_biases, "have biases", "Bias in Moe"),
        (gpt_oss, 16, [{"tp": 2}], (), "have biases", "Bias in Moe"),
        (LLAMA_8B, 16, [{}, {"tp": 2}], command(DENSE_OPTIONS[2]), "sharded optimizer", "exp_avg_dtype"),
        (LLAMA_8B, 16, [{"pp": 2}], command(DENSE_OPTIONS[3]), "sharded optimizer", "optimizer"),
        (LLAMA_8B, 16, [{"pp": 16}], command(DENSE_OPTIONS[9]), "end stages", "num_layers_at_start_in_bf16"),
    ]
    if release == OLDEST:
        linear = FAMILIES["qwen3_5"].of_size(9e9).build()
        refused.append((linear, 16, [{"cp": 2}], (), "no CP for Gated DeltaNet", "context parallel"))
    cases, expected = [], []
    for model, gpus, layouts, words, ours, theirs in refused:
        whole = job(model, gpus=min(gpus, 8), nodes=max(gpus // 8, 1), batch=96, card="h100")
        recipe = Recipe(trainer="megatron", command=words, version=version_of(release))
        for sizes in layouts:
            shape = layout(32, dp=gpus // math.prod(sizes.get(axis, 1) for axis in ("tp", "pp", "cp")), **sizes)
            reason = refusal(whole, load_profile("megatron"), shape) or trainer_of(recipe).refusal(whole, shape)
            assert ours in reason
            cases.append(case_of(Run(whole, shape, recipe), tmp_path))
            expected.append(theirs)
    for theirs, verdict in zip(expected, verdicts(release, cases, tmp_path), strict=True):
        assert theirs in verdict.get("refusal", "it was accepted")
