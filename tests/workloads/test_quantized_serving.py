"""Serving a quantised checkpoint: what is read of its config, its size, and the layouts that its groups allow."""

from dataclasses import replace
from pathlib import Path

import pytest

from hpsearch.cli import main
from hpsearch.config.catalog import load_server
from hpsearch.config.compose import load_settings, parse_arguments
from hpsearch.config.quantization import quantization_of
from hpsearch.config.serving import build_serving_request
from hpsearch.core.quantization import PARTS
from hpsearch.core.trial import Status
from hpsearch.models.config_json import ConfigJson
from tests.actions.test_serving import ONLY, infer
from tests.builders import read_rows, request, train
from tests.models.configs import TOYS, written

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
GPTQ = {"quant_method": "gptq", "bits": 8, "group_size": 64, "desc_act": False, "sym": True}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
INT4 = {"num_bits": 4, "group_size": 32, "type": "int", "symmetric": True, "strategy": "group"}
QWEN_72B = {
    **{"model_type": "qwen2", "num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 29568},
    **{"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 152064, "max_position_embeddings": 32768},
}


def compressed(*ignore, targets=("Linear",)):
    scheme = {"targets": list(targets), "weights": INT4}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": scheme}, "ignore": list(ignore)}


def arguments_for(config, folder, **keys):
    return [*ONLY, "hardware=h100", "search_config=hf/auto", *train(hf_config=written(config, folder)), *infer(**keys)]


def serving(config, folder, **keys):
    arguments = arguments_for(config, folder, **keys)
    return build_serving_request(load_settings(parse_arguments(arguments)), request(*arguments))


def only_estimate(config, folder, **keys):
    sizes = {"tensor_parallel_sizes": 1, "pipeline_parallel_sizes": 1, "batch_sizes": 1, "profile": "vllm"}
    (row,) = serving(config, folder, **sizes | keys).workload.plan.candidates
    return row.estimate


@pytest.mark.parametrize(
    ("stated", "bits", "group", "parts"),
    [
        (AWQ, 4 + 20 / 128, (1, 128), PARTS),
        (
            AWQ | {"quant_method": "AWQ", "modules_to_not_convert": ["visual", "mlp.gate"]},
            4 + 20 / 128,
            (1, 128),
            PARTS,
        ),
        (GPTQ, 8 + 24 / 64, (1, 64), PARTS),
        (GPTQ | {"group_size": -1}, 8, (1, 1), PARTS),
        (GPTQ | {"dynamic": {"-:.*attn.*": {}}}, 8 + 24 / 64, (1, 64), ("mlp", "experts")),
        (FP8 | {"modules_to_not_convert": ["lm_head", "model.layers.0.self_attn.q_norm"]}, 8, (128, 128), PARTS),
        (FP8 | {"modules_to_not_convert": ["model.layers.0"]}, 8, (128, 128), ()),
        ({"quant_method": "fp8"}, 8, (1, 1), PARTS),
        ({"quant_method": "mxfp4"}, 4.25, (1, 1), ("experts",)),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}, 4.5, (1, 16), PARTS),
        (compressed("re:.*self_attn.*", r"re:.*mlp\.(gate|up|down)_proj.*"), 4.5, (1, 32), ("experts",)),
        (compressed("re:.*(lm_head|shared_experts).*"), 4.5, (1, 32), ("attention", "experts")),
        (compressed(targets=["re:.*down_proj"]), 0, (1, 1), ()),
        ({"quant_method": "hqq"}, 0, (1, 1), ()),
        (AWQ | {"bits": "four"}, 0, (1, 1), ()),
        (FP8 | {"weight_block_size": [128]}, 0, (1, 1), ()),
        ("awq", 0, (1, 1), ()),
    ],
)
def test_what_is_read(stated, bits, group, parts):
    for values in ({"quantization_config": stated}, {"text_config": {"quantization_config": stated}}):
        found = quantization_of(ConfigJson(values, "config.json"))
        assert (found.bits, found.group, found.parts) == (bits, group, parts)


def test_qwen_72b_in_awq_is_served_without_cutting_a_group(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(arguments_for(QWEN_72B | {"quantization_config": AWQ}, tmp_path)) == 0
    assert "its attention, mlp blocks are sized at 4.16 bits" in " ".join(capsys.readouterr().out.split())
    rows = read_rows(next(Path("results").rglob("inference_summary.csv")))
    assert {row["TP"] for row in rows} == {"1"} and "1" in {row["PP"] for row in rows}
    assert "--tensor-parallel-size 1 " in next(Path("results").rglob("vllm.sh")).read_text()
    assert "splits one of awq's groups of 128" in next(Path("results").rglob("inference_candidates.csv")).read_text()


@pytest.mark.parametrize(
    ("stated", "is_fp8"),
    [
        ({"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}, True),
        (compressed() | {"kv_cache_scheme": {"num_bits": 8, "type": "float", "dynamic": False}}, True),
        (compressed() | {"kv_cache_scheme": None}, False),
    ],
)
def test_a_checkpoint_that_asks_for_an_fp8_cache_is_planned_with_one(tmp_path, monkeypatch, stated, is_fp8):
    monkeypatch.chdir(tmp_path)
    model = written(QWEN_72B | {"quantization_config": stated}, tmp_path / "model")
    keys = [f"model={model}", "hardware=h200", "concurrency=4", "run.tp=1", "run.pp=1", "max_num_batched_tokens=2048"]

    def admitted(cache):
        assert main([*keys, f"kv_cache_dtype={cache}", f"logs={cache}"]) == 0
        return read_rows(Path(cache, "final_result/serving_summary.csv"))[0]["Cache Admits"]

    assert (admitted("auto") == admitted("fp8")) == is_fp8
    assert ("--kv-cache-dtype fp8" in Path("auto/final_result/launch/vllm.sh").read_text()) == is_fp8


@pytest.mark.parametrize("has_weights", [False, True])
def test_a_folder_without_weights_is_pointed_out(tmp_path, monkeypatch, capsys, has_weights):
    monkeypatch.chdir(tmp_path)
    arguments = arguments_for(QWEN_72B, tmp_path / "model", batch_sizes=1)
    if has_weights:
        Path("model/model.safetensors").touch()
    assert main(arguments) == 0
    for text in (" ".join(capsys.readouterr().out.split()), next(Path("results").rglob("vllm.sh")).read_text()):
        assert ("holds no weights" in text) != has_weights


def test_its_weights_are_those_of_its_matrices_and_a_token_reads_them_sooner(tmp_path):
    plain, small = (only_estimate(QWEN_72B | {"quantization_config": one}, tmp_path) for one in (None, AWQ))
    matrices = 80 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 29568)
    assert plain.memory.weights - small.memory.weights == pytest.approx(matrices * (2 - 0.5 - 2.5 / 128))
    assert small.cache_bytes == plain.cache_bytes
    assert 0.26 < (small.step_time - small.first_token) / (plain.step_time - plain.first_token) < 0.5


def test_of_mxfp4_only_the_experts_shrink_and_all_of_them_do(tmp_path):
    config = TOYS["mixtral"] | {"max_position_embeddings": 4096}
    stated = (None, {"quant_method": "mxfp4"})
    plain, small = (only_estimate(config | {"quantization_config": one}, tmp_path) for one in stated)
    experts = config["num_hidden_layers"] * config["num_local_experts"] * 3
    experts *= config["hidden_size"] * config["intermediate_size"]
    assert plain.memory.weights - small.memory.weights == pytest.approx(experts * (2 - 4.25 / 8))


def test_the_checkpoint_that_is_served_counts_and_not_the_one_that_gave_the_shape(tmp_path):
    plain, awq = QWEN_72B, QWEN_72B | {"quantization_config": AWQ}
    assert serving(plain, tmp_path / "a", vllm_model=written(awq, tmp_path / "b")).workload.checkpoint.method == "awq"
    assert serving(awq, tmp_path / "c", vllm_model=written(plain, tmp_path / "d")).workload.checkpoint is None


def test_an_engine_that_does_not_quantise_is_planned_in_full_and_vllm_still_refuses_a_cut(tmp_path):
    found = serving(QWEN_72B | {"quantization_config": AWQ}, tmp_path, batch_sizes=1, pipeline_parallel_sizes=1)
    assert not found.workload.profile.loads_quantized
    statuses = {row.layout.tp: row for row in found.workload.plan.candidates}
    assert statuses[1].status is not Status.OK and statuses[4].status is Status.OK
    assert "groups of 128" in found.deployment.production.refusal(found.job, statuses[4].layout)
    assert {layout.tp for layout in replace(found.workload, profile=load_server("vllm")).plan.valid} == {1}
