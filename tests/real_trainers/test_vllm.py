"""vllm.sh and the trials' benchmark, run by bash and handed to vLLM's own parser, config checks and model code."""

import itertools
import json
import os
import random
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hpsearch.cli import main
from hpsearch.config.compose import load_settings, parse_arguments
from hpsearch.config.request import Request
from hpsearch.config.serving import build_serving_request
from hpsearch.config.traffic import build_traffic_request
from hpsearch.core.layout import Layout
from hpsearch.core.serving import replica_of
from hpsearch.core.trial import Status
from hpsearch.trainers import vllm
from hpsearch.trainers.base import TrialRun
from tests.actions.test_serving import ONLY, infer
from tests.builders import read_rows, request, train
from tests.models.configs import TOYS, written
from tests.real_trainers.vllms import environment_of_vllm
from tests.workloads.test_quantized_serving import AWQ, FP8

pytestmark = pytest.mark.trainers

STAND_IN = """#!/usr/bin/env bash\nprintf '%s\\0' "$VLLM_PP_LAYER_PARTITION" "$@"\n"""
DTYPES = {"fp32": "torch.float32", "fp16": "torch.float16", "bf16": "torch.bfloat16"}
DECODERS = (
    *("gpt2", "gpt_neox", "opt", "llama", "mistral", "mixtral"),
    *("qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"),
)
ITS_REASONS = (
    *("greater than the derived max_model_len", "does not support float16"),
    *("must be divisible by tensor parallel size", "is not divisible by", "total_num_kv_heads", "tp_size == 0"),
    *("is not aligned with the quantized weight shape", "is not supported for quantization method"),
)
POSITIONS = 4096
ORIGINAL = {"original_max_position_embeddings": 1024}
# For each way to state a length: what it adds to a config with 4,096 positions, and the longest request then.
LENGTHS = {
    "plain": ({}, 4096),
    "linear": ({"rope_scaling": {"type": "linear", "factor": 2.0}}, 8192),
    "dynamic": ({"rope_parameters": {"rope_type": "dynamic", "factor": 1.5, "rope_theta": 1e4}}, 6144),
    "yarn": ({"rope_scaling": {"rope_type": "yarn", "factor": 4.0} | ORIGINAL}, 4096),
    "llama3": (
        {
            "rope_scaling": {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
            | ORIGINAL
        },
        4096,
    ),
    "gemma3": ({"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}}, 4096),
    "overall": ({"model_max_length": 5000}, 5000),
    "two keys": ({"seq_length": 3000}, 3000),
}


@dataclass
class Case:
    request: Request
    layout: Layout
    refusal: str | None  # ours

    @property
    def nodes(self):
        return replica_of(self.request.job, self.layout).hardware.num_nodes

    @property
    def script(self):
        return self.request.deployment.production.script(self.request.job, self.layout).text()

    def __str__(self):
        return f"{self.request.deployment.arguments}: {self.refusal}"


def config_of(kind, layers=4, heads=8, kv_heads=4, ffn=1536, vocab=32000):
    common = {"model_type": kind, "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]], "vocab_size": vocab}
    common |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if kind == "gpt2":
        sizes = {"n_layer": layers, "n_head": heads, "n_embd": 64 * heads, "n_inner": ffn, "n_positions": POSITIONS}
        return common | sizes
    sizes = {"num_hidden_layers": layers, "num_attention_heads": heads, "hidden_size": 64 * heads}
    grouped = {} if kind in ("opt", "gpt_neox") else {"num_key_value_heads": kv_heads, "head_dim": 64}
    widths = {"ffn_dim" if kind == "opt" else "intermediate_size": ffn}
    return common | sizes | grouped | widths | {"max_position_embeddings": POSITIONS}


def case_of(config, folder, tp=1, pp=1, **keys):
    keys = {"tensor_parallel_sizes": tp, "pipeline_parallel_sizes": pp, "batch_sizes": 2, "profile": "vllm"} | keys
    job = ["search_config=hf/auto", "hardware=h100", *train(hf_config=written(config, folder), num_nodes=8)]
    arguments = [*job, *infer(**keys)]
    serving = build_serving_request(load_settings(parse_arguments(arguments)), request(*arguments))
    (row,) = serving.workload.plan.candidates
    invalid = row.reason if row.status is Status.INVALID else None
    server = serving.deployment.production
    refusal = server.job_refusal(serving.job) or invalid or server.refusal(serving.job, row.layout)
    return Case(serving, row.layout, refusal)


def drawn(chance, kind, folder):
    heads, kv_heads = chance.choice([(8, 8), (8, 2), (12, 12), (12, 6), (24, 1), (24, 24)])
    ffn, vocab = chance.choice([1536, 1536, 1000]), chance.choice([32000, 50257, 49152, 49152])
    layers, (tp, pp) = chance.choice([4, 5, 7]), (chance.choice([1, 2, 2, 3, 4, 4, 8]), chance.choice([1, 1, 2, 3, 4]))
    input_len, output_len = chance.choice([(1, 1), (60, 20), (60, 20), (1024, 128), (3840, 256), (4096, 256)])
    return case_of(
        config_of(kind, layers, heads, kv_heads, ffn, vocab),
        folder,
        tp,
        pp,
        gpus_per_node=chance.choice([size for size in (4, 8, tp, tp * pp) if tp * pp <= size or tp * pp % size == 0]),
        data_type=chance.choice(["bf16", "bf16", "fp16", "fp32"]),
        batch_sizes=chance.choice([1, 3, 64, 1024]),
        beam_width=chance.choice([1, 1, 4, 16]),
        input_len=input_len,
        output_len=output_len,
    )


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Runs a script, and returns what vLLM makes of its command. One process answers all, since it is slow to start."""
    folder = tmp_path_factory.mktemp("vllm")
    (folder / "vllm").write_text(STAND_IN)
    (folder / "vllm").chmod(0o755)
    environment = os.environ | environment_of_vllm(folder)
    reading, writing = os.pipe()
    program = [sys.executable, Path(__file__).with_name("vllm_start.py"), str(writing)]

    def start(script, *arguments, node=0):
        variables = {"PATH": f"{folder}:{os.environ['PATH']}", "NODE_RANK": str(node)}
        output = subprocess.check_output(["bash", "-c", script, "vllm.sh", *arguments], env=variables, text=True)
        partition, *words = output.split("\0")[:-1]
        command = {"words": words, "environment": {"VLLM_PP_LAYER_PARTITION": partition} if partition else {}}
        print(json.dumps(command), file=process.stdin, flush=True)
        return json.loads(answers.readline())

    with (
        subprocess.Popen(program, stdin=subprocess.PIPE, text=True, env=environment, pass_fds=[writing]) as process,
        os.fdopen(reading) as answers,
    ):
        os.close(writing)
        yield start
        process.kill()  # it takes long to free its models


def assert_starts(case, answer, node=0, benchmark=None):
    generation, layout = case.request.job.generation, case.layout
    assert "refusal" not in answer, f"{case}\n{answer['refusal']}"
    assert answer.pop("max_logprobs") >= 2 * generation.beam_width
    assert not answer.pop("traffic")["ep"]
    assert answer == {
        "runner": "generate",
        "tp": layout.tp,
        "stage_layers": list(layout.stage_layers),
        "node": [node, case.nodes],
        "headless": node > 0,
        "dtype": DTYPES[case.request.job.precision],
        "max_model_len": generation.input_len + generation.output_len,
        "max_num_seqs": layout.mbs * generation.beam_width,
        "benchmark": benchmark,
    }, str(case)


def assert_refuses(case, answer):
    """For a reason of the kind that we refuse for, and not for want of a GPU."""
    assert any(words in answer.get("refusal", "") for words in ITS_REASONS), f"{case}\n{answer}"


@pytest.mark.parametrize("kind", DECODERS)
def test_vllm_starts_the_layouts_that_we_call_valid_and_refuses_the_others(start, tmp_path, kind):
    chance, valid = random.Random(kind), 0
    while valid < 8:
        case = drawn(chance, kind, tmp_path)
        if case.refusal:
            assert_refuses(case, start(case.script))
            continue
        valid, generation = valid + 1, case.request.job.generation
        for node in sorted({0, case.nodes - 1}):
            assert_starts(case, start(case.script, node=node), node)
        if case.nodes == 1:
            script = case.request.deployment.production.script(
                case.request.job, case.layout, TrialRun(50, tmp_path)
            ).text()
            sizes = [generation.input_len, generation.output_len, case.layout.mbs, generation.beam_width]
            assert_starts(case, start(script), benchmark=sizes)


def test_uneven_stages_arrive_on_every_node(start, tmp_path):
    """vLLM's own cut would be 1, 1, 2, 1."""
    case = case_of(config_of("llama", layers=5), tmp_path, tp=4, pp=4, gpus_per_node=4)
    assert (case.nodes, case.layout.stage_layers) == (4, (1, 2, 1, 1))
    for node in range(4):
        assert_starts(case, start(case.script, node=node), node)


@pytest.mark.parametrize(
    ("config", "keys", "ours"),
    [
        (config_of("llama", heads=8), {"tp": 3}, "8 attention heads"),
        (config_of("mistral", heads=24, kv_heads=6), {"tp": 4}, "6 KV heads"),
        (config_of("qwen3", ffn=1001), {"tp": 2}, "FFN size"),
        (config_of("llama", heads=96, kv_heads=96, vocab=151552), {"tp": 6}, "vocabulary"),
        (config_of("gemma2"), {"data_type": "fp16"}, "gemma2 in fp16"),
        (config_of("glm4"), {"data_type": "fp16"}, "glm4 in fp16"),
        (config_of("gpt2"), {"input_len": 4096, "output_len": 256}, "4,096 positions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_of_our_rules_is_one_of_vllms(start, tmp_path, config, keys, ours):
    case = case_of(config, tmp_path, **keys)
    assert ours in case.refusal
    assert_refuses(case, start(case.script))


def test_a_model_of_no_known_family_starts(start, tmp_path):
    case = case_of(config_of("granite"), tmp_path, data_type="fp16")
    assert case.request.job.model.inspected and not case.refusal
    assert_starts(case, start(case.script))


def test_vllm_has_no_t5(start, tmp_path):
    case = case_of(TOYS["t5"] | {"architectures": ["T5ForConditionalGeneration"]}, tmp_path)
    assert case.refusal == "has no t5 model"
    assert "T5" in start(case.script)["refusal"].splitlines()[-1]


@pytest.mark.parametrize(("stated", "longest"), LENGTHS.values(), ids=LENGTHS)
def test_the_longest_request_is_vllms_own(start, tmp_path, stated, longest):
    fits, too_long = (
        case_of(config_of(stated.get("model_type", "llama")) | stated, tmp_path, input_len=longest - 1, output_len=n)
        for n in (1, 2)
    )
    assert not fits.refusal and f"{longest:,} positions" in too_long.refusal
    assert_starts(fits, start(fits.script))
    assert_refuses(too_long, start(too_long.script))


def test_the_script_of_a_whole_search_starts_row_1_with_the_users_arguments(start, tmp_path):
    config = written(config_of("qwen3", layers=7), tmp_path / "a $(model)")
    stretched = "--hf-overrides.max_position_embeddings 8192"
    own = infer(vllm_args=stretched, input_len=6000, pipeline_parallel_sizes=2, max_latency_ms=500)
    assert main([*ONLY, "hardware=h100", "search_config=hf/auto", *train(hf_config=config, logs=tmp_path), *own]) == 0
    row = read_rows(tmp_path / "final_result/inference_summary.csv")[0]
    answer = start((tmp_path / "final_result/launch/vllm.sh").read_text())
    assert "refusal" not in answer, answer["refusal"]
    assert [answer["tp"], len(answer["stage_layers"]), answer["max_num_seqs"]] == [
        int(row[k]) for k in ("TP", "PP", "BS")
    ]


@pytest.mark.parametrize(
    "words", ["--tensor-parallel 2", "--tensor_parallel_size=2", "-tp=2", "--pipeline 2", "--max-num-seq=9"]
)
def test_the_arguments_that_we_keep_from_vllm_would_change_its_layout(start, tmp_path, words):
    case = case_of(config_of("llama"), tmp_path)
    answer = start(case.script, *words.split())
    assert vllm.searched_flag(words.split())
    assert (answer["tp"], len(answer["stage_layers"]), answer["max_num_seqs"]) != (1, 1, 2)


@pytest.mark.parametrize("stored", [AWQ, FP8], ids=lambda stored: stored["quant_method"])
def test_vllm_starts_a_quantised_checkpoint_only_where_no_group_is_cut(start, tmp_path, stored):
    verdicts = set()
    for ffn, heads, tp in itertools.product((1536, 1664, 2048), (8, 16), (1, 2, 4, 8)):
        config = config_of("llama", heads=heads, kv_heads=heads, ffn=ffn) | {"quantization_config": stored}
        case = case_of(config, tmp_path, tp=tp)
        if case.refusal:
            assert "groups of 128" in case.refusal
            assert_refuses(case, start(case.script))
        else:
            assert_starts(case, start(case.script))
        verdicts.add(bool(case.refusal))
    assert verdicts == {False, True}


@pytest.mark.parametrize("stored", [AWQ, FP8], ids=lambda stored: stored["quant_method"])
def test_vllm_refuses_quantised_weights_in_fp32(start, tmp_path, stored):
    case = case_of(config_of("llama") | {"quantization_config": stored}, tmp_path, data_type="fp32")
    assert "weights in fp32" in case.refusal
    assert_refuses(case, start(case.script))


def test_we_refuse_half_a_block_of_keys_although_vllm_skips_its_check_of_fused_matrices(start, tmp_path):
    case = case_of(config_of("llama", heads=16, kv_heads=4) | {"quantization_config": FP8}, tmp_path, tp=4)
    assert "64 of a matrix's 256 channels" in case.refusal
    assert_starts(case, start(case.script))


EXPERTS = config_of("mixtral", heads=8, kv_heads=8) | {"num_local_experts": 16, "num_experts_per_tok": 2}


def searched_under_traffic(config, folder, *arguments):
    job = ["hardware=h100", f"model={written(config, folder)}", f"logs={folder}", "request_rate=5"]
    assert main([*job, "input_len=100", "output_len=20", *arguments]) == 0
    return read_rows(folder / "final_result/serving_summary.csv")[0], (
        folder / "final_result/launch/vllm.sh"
    ).read_text()


@pytest.mark.parametrize(
    ("config", "arguments"),
    [
        (config_of("llama"), ""),
        (config_of("qwen3", layers=7), "run.tp=2 run.pp=2 max_num_batched_tokens=512 max_tpot_ms=20"),
        (config_of("gemma3_text"), "kv_cache_dtype=fp8"),
        (config_of("llama") | {"quantization_config": AWQ}, "run.tp=2"),
        (EXPERTS, "run.tp=4 run.ep=4 run.pp=1"),
        (EXPERTS, "run.tp=1 run.ep=8 run.pp=1"),
        (EXPERTS, "run.tp=2 run.ep=16 run.pp=1"),
    ],
    ids=lambda value: value if isinstance(value, str) else value["model_type"],
)
def test_the_script_of_a_search_under_traffic_starts_row_1_at_the_models_full_length(
    start, tmp_path, config, arguments
):
    row, script = searched_under_traffic(config, tmp_path, *arguments.split())
    nodes = -(-int(row["GPUs"]) // int(row["Replicas"]) // 8)
    for node in range(nodes):
        answer = start(script, node=node)
        assert "refusal" not in answer, answer["refusal"]
        traffic = answer["traffic"]
        found = (
            answer["tp"],
            len(answer["stage_layers"]),
            traffic["dp"],
            answer["max_num_seqs"],
            traffic["max_num_batched_tokens"],
        )
        assert found == tuple(
            int(row[key]) for key in ("TP", "PP", "Attention DP", "Max Num Seqs", "Max Num Batched Tokens")
        )
        assert (answer["max_model_len"], answer["node"], traffic["ep"]) == (POSITIONS, [node, nodes], row["EP"] != "1")
        assert traffic["cache"] == ("fp8" if "fp8" in arguments else "auto")


def test_vllm_takes_the_users_length_and_finds_that_of_a_presets_checkpoint(start, tmp_path):
    script = searched_under_traffic(config_of("llama"), tmp_path, "max_model_len=1000")[1]
    assert start(script)["max_model_len"] == 1000
    assert main(["search_config=llama/tiny", "hardware=h100", "concurrency=4", f"logs={tmp_path}"]) == 0
    script = (tmp_path / "final_result/launch/vllm.sh").read_text()
    assert start(script, str(written(config_of("llama"), tmp_path).parent))["max_model_len"] == POSITIONS


def test_a_trial_under_traffic_starts_vllm_on_loopback_with_dummy_weights(start, tmp_path):
    arguments = ["hardware=h100", f"model={written(config_of('llama'), tmp_path)}", "concurrency=4", "run.engine=vllm"]
    serving = build_traffic_request(load_settings(parse_arguments(arguments)), request(*arguments))
    layout = Layout(mbs=4, batched_tokens=512, stage_layers=(4,))
    answer = start(serving.testbed.trainer.script(serving.job, layout, TrialRun(0, tmp_path)).text())
    assert "refusal" not in answer, answer["refusal"]
    assert (answer["traffic"]["address"], answer["traffic"]["load_format"]) == (["127.0.0.1", 8000], "dummy")
