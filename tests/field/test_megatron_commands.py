"""The user's own Megatron options beside the layouts that a search offers."""

from pathlib import Path

import pytest

from hpsearch.cli import main
from hpsearch.core.knobs import KNOBS
from hpsearch.models import FAMILIES
from hpsearch.trainers.merging import option_texts, option_values
from tests.builders import job, read_rows, request
from tests.models.configs import written
from tests.trainers.launches import passed_on, render, runs

MIXTRAL = job(FAMILIES["mixtral"].of_size(47e9).with_length(8192).build(), nodes=2, card="h100")
DENSE = """torchrun --nnodes 1 --nproc_per_node 8 pretrain_gpt.py --bf16 --num-layers 8 --hidden-size 2048 \\
    --ffn-hidden-size 4096 --num-attention-heads 16 --seq-length 2048 --max-position-embeddings 2048 --swiglu \\
    --disable-bias-linear --normalization RMSNorm --position-embedding-type rope --vocab-size 32000 \\
    --untie-embeddings-and-output-weights --micro-batch-size 2 --global-batch-size 32 --use-distributed-optimizer"""
EXPERTS = f"{DENSE} --num-experts 8 --moe-grouped-gemm --expert-model-parallel-size 4"
FEW = ["hardware=h100", "tp=[1,2]", "pp=1", "cp=1", "mbs=2", "run_inference_hp_search=false"]
LAUNCH = Path("out/final_result/launch")
LLAMA_3_1 = {"model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336}
LLAMA_3_1 |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "rope_theta": 500000}
LLAMA_3_1 |= {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5}
LLAMA_3_1["rope_scaling"] = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
LLAMA_3_1["rope_scaling"] |= {"original_max_position_embeddings": 8192}


def launched_with(options):
    """For each of a sample of layouts: its options, and the notes on them."""
    command = ("python", "pretrain_gpt.py", "--disable-bias-linear", *options.split())
    scripts = map(render, runs("megatron", MIXTRAL, count=80, command=command))
    return [(option_values(script.words[:-1]), " ".join(script.notes)) for script in scripts]


def test_ep_overlap_stays_only_in_layouts_that_can_take_it_and_elsewhere_goes_with_its_dependents_and_a_note():
    names = ("overlap-moe-expert-parallel-comm", "delay-wgrad-compute", "ep-overlap-early-attn-memory-release")
    sample = launched_with(" ".join(f"--{name}" for name in names))
    assert {names[0] in given for given, _ in sample} == {False, True}
    for given, notes in sample:
        if names[0] in given:
            assert int(given["expert-model-parallel-size"]) > 1 and given.get("recompute-granularity") != "full"
            pp, stages = int(given["pipeline-model-parallel-size"]), given.get("pipeline-model-parallel-layout", "")
            assert pp == 1 or int(given.get("num-virtual-stages-per-pipeline-rank", 1)) > 1 or stages.count("|") >= pp
        else:
            assert all(name not in given and f"--{name}" in notes for name in names)


def test_transformer_engines_cuda_graphs_are_never_launched_beside_full_recomputation():
    sample = launched_with("--cuda-graph-impl transformer_engine")
    kinds = {("cuda-graph-impl" in given, given.get("recompute-granularity") == "full") for given, _ in sample}
    assert kinds == {(True, False), (False, True), (False, False)}
    assert all("cuda-graph-impl" in given or "--cuda-graph-impl" in notes for given, notes in sample)


def of_script(text):
    Path("job.sh").write_text(text + "\n")
    return request("from_job=job.sh", *FEW)


CHOICES = [
    (DENSE, "--recompute-granularity selective --recompute-modules mlp", "recompute", "mlp"),
    (DENSE, "--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads_params", "zero_stage", 3),
    (f"{EXPERTS} --tensor-model-parallel-size 2 --sequence-parallel", "--expert-tensor-parallel-size 1", "etp", 1),
]


@pytest.mark.parametrize(("script", "options", "knob", "value"), CHOICES, ids=[case[2] for case in CHOICES])
def test_a_choice_in_their_script_is_modelled_and_row_1_is_no_slower_than_it(script, options, knob, value):
    plain, theirs = (of_script(text).workload for text in (script, f"{script} {options}"))
    assert KNOBS[knob].spelled(getattr(theirs.space.baseline, knob)) == value
    assert theirs.plan.estimate(theirs.space.baseline) != plain.plan.estimate(plain.space.baseline)
    assert main(["from_job=job.sh", *FEW, "logs=out"]) == 0
    rows = read_rows(LAUNCH.parent / "final_summary_1nodes.csv")
    (own,) = (row for row in rows if row["Baseline"] == "True")
    assert float(rows[0]["Time per Step"]) <= float(own["Time per Step"])


@pytest.mark.parametrize(("script", "options", "knob", "value"), CHOICES, ids=[case[2] for case in CHOICES])
def test_a_choice_in_their_command_is_searched_and_launched_as_they_wrote_it(script, options, knob, value):
    model = "mixtral/8x7b" if "--num-experts" in script else "llama/8b"
    theirs = f"production.command={script} {options}".replace("\\\n", "")
    asked = request(f"search_config={model}", *FEW, "num_nodes=8", "engine=megatron", "engine.version=0.17", theirs)
    planned = asked.workload.plan
    offered = (one for base in planned.bases for one in (base, *planned.selective(base)) if planned.offers(one))
    shape = next(one for one in offered if KNOBS[knob].spelled(getattr(one, knob)) == value)
    launched = option_texts(tuple(asked.deployment.production.script(asked.job, shape).words[:-1]))
    assert option_texts(tuple(options.split())).items() <= launched.items()


@pytest.mark.parametrize(
    ("script", "options"),
    [
        (EXPERTS, "--multi-latent-attention --q-lora-rank 768 --kv-lora-rank 256"),
        (DENSE, "--multi-latent-attention --q-lora-rank 768 --kv-lora-rank 256"),
        (EXPERTS, "--moe-shared-expert-intermediate-size 8192"),
        (EXPERTS, "--moe-shared-expert-intermediate-size 1024"),
        (f"{EXPERTS} --moe-shared-expert-intermediate-size 4096", "--mtp-num-layers 1"),
        (EXPERTS, "--mtp-num-layers 1"),
        (f"{EXPERTS} --qk-layernorm", "--mtp-num-layers 1"),
        (DENSE, "--mtp-num-layers 1"),
    ],
    ids=["mla", "dense mla", "shared", "narrow shared", "mtp beside shared", "mixtral mtp", "qwen3 mtp", "dense mtp"],
)
def test_a_part_of_the_model_in_their_script_is_modelled_and_kept(script, options):
    plain, theirs = of_script(script), of_script(f"{script} {options}")
    before, after = (one.workload.plan.estimate(one.workload.space.baseline) for one in (plain, theirs))
    assert before.memory.weights != after.memory.weights
    launch = theirs.deployment.production.script(theirs.job, theirs.workload.plan.best())
    assert options in " ".join(launch.words[:-1])
    assert not any(options.split()[0] in warning for warning in launch.warnings)


def test_llama_3_1_at_its_full_length_is_launched_with_its_rope_scaling(tmp_path):
    keys = [f"model={written(LLAMA_3_1, Path('model'))}", "seq_length=131072", "global_batch_size=8", "num_nodes=4"]
    keys += ["hardware=h100", "tp=8", "pp=1", "mbs=1", "zero=1", "run_inference_hp_search=false", "logs=out"]
    assert main([*keys, "engine=megatron"]) == 0
    given = option_values(passed_on(LAUNCH / "megatron.sh", "torchrun", tmp_path))
    assert "use-rope-scaling" in given and float(given.get("rope-scaling-factor", 8)) == 8
    assert given["seq-length"] == given["max-position-embeddings"] == "131072"
    assert "model.rope_scaling=true" in (LAUNCH / "bridge.sh").read_text()
    assert "RoPE" in (LAUNCH / "nemo.sh").read_text().partition("set -e")[0]
