"""The CUDA path. Run with `make test-gpu`; cases that need more GPUs than there are skip."""

from dataclasses import replace

import pytest
import torch

from hpsearch.cli import main
from hpsearch.core.request import TrialSettings
from hpsearch.core.trial import Order, Source, Status
from hpsearch.engines.pytorch import TorchEngine
from tests.builders import GPT_7B, LLAMA_8B, job, layout, plan, read_rows, spec, train
from tests.worker.ranks import losses_and_norms, run_probe, run_trial, single_process
from tests.worker.test_equal_losses import CASES

pytestmark = pytest.mark.gpu

SIZE = {
    "num_layers": 4,
    "hidden_size": 1024,
    "ffn_hidden_size": 4096,
    "num_heads": 8,
    "vocab_size": 32000,
    "seq_length": 2048,
}
SMALL_GPT, SMALL_LLAMA = replace(GPT_7B, **SIZE, num_kv_heads=8), replace(LLAMA_8B, **SIZE, num_kv_heads=4)


@pytest.fixture(autouse=True)
def a_gpu():
    assert torch.cuda.is_available(), "torch sees no GPU"


@pytest.mark.parametrize(("model", "shape"), CASES)
def test_losses_equal_a_single_cpu_process(launcher, tmp_path, model, shape):
    if shape.world_size > torch.cuda.device_count():
        pytest.skip(f"needs {shape.world_size} GPUs")
    trial = spec(model, shape, batch=8, device="cuda")
    records = run_probe(launcher, trial, tmp_path)
    assert losses_and_norms(records)[0] == pytest.approx(single_process(trial, records)[0], abs=1e-3)


@pytest.mark.parametrize("model", [SMALL_GPT, SMALL_LLAMA], ids=["gpt3", "llama"])
@pytest.mark.parametrize("checkpointed", [0, 4])
def test_traced_memory_is_within_3_percent_of_the_allocators(launcher, tmp_path, model, checkpointed):
    shape = layout(mbs=4, act_ckpt_layers=checkpointed)
    trial = spec(model, shape, batch=8, device="cuda", precision="bf16", memory_bytes=2**40)
    (real,) = run_trial(launcher, trial, tmp_path / "real")
    (traced,) = run_trial(launcher, replace(trial, trace_stage=0), tmp_path / "trace")
    assert traced.allocated_bytes == pytest.approx(real.allocated_bytes, rel=0.03)
    assert real.device_bytes > real.allocated_bytes


def test_a_real_oom_under_a_cap_is_an_oom(launcher, tmp_path):
    capped, shape = job(SMALL_GPT, gpus=1, batch=32, memory_gb=4), layout(mbs=32)
    engine = TorchEngine(capped, Source.MEASURED, TrialSettings(), launcher)
    assert engine.run(Order(shape), plan(capped).estimate(shape), tmp_path).status is Status.OOM


def test_a_slice_is_within_15_percent_of_the_whole_step(launcher, tmp_path):
    alone, shape = job(SMALL_LLAMA, gpus=1, batch=32), layout(mbs=4)
    whole, sliced = (
        TorchEngine(alone, source, TrialSettings(), launcher).run(Order(part), None, tmp_path)
        for source, part in ((Source.MEASURED, shape), (Source.PROFILED, layout(2, mbs=4)))
    )
    composed = plan(alone).cost.with_timings({(1, 4, 1): sliced.pieces}).step_time(shape)
    assert sum(composed) == pytest.approx(whole.step_time, rel=0.15)


def test_a_search_records_the_gpus_readings(tmp_path):
    assert main([f"base_results_dir={tmp_path}", "search_config.train_settings.limit_search_runs=2"]) == 0
    row = read_rows(tmp_path / "gpt3/tiny/final_result/final_summary_1nodes.csv")[0]
    assert (row["Source"], row["Device"]) == ("measured", torch.cuda.get_device_name())
    assert float(row["GPU Temperature C"]) > 0 and float(row["GPU Power W"]) > 0


@pytest.mark.parametrize(
    "arguments",
    [
        ["search_config=llama/tiny", *train(precision="fp16")],
        ["search_config=llama/tiny_lora"],
        ["search_config=llama/tiny_lora", "engine=deepspeed"],
        ["search_config=gpt_neox/tiny_qlora"],
    ],
    ids=["fp16", "lora", "deepspeed", "qlora"],
)
def test_a_search_has_no_error(tmp_path, arguments):
    assert main([*arguments, *train(logs=tmp_path, limit_search_runs=3, max_steps_per_run=30)]) == 0
    assert {row["Status"] for row in read_rows(tmp_path / "final_result/failed_jobs_1nodes.csv")} <= {"pruned"}


@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (2, 1), (1, 2), (2, 2)])
def test_generation_is_measured(tmp_path, tp, pp):
    if tp * pp > torch.cuda.device_count():
        pytest.skip(f"needs {tp * pp} GPUs")
    keys = (f"run.tensor_parallel_sizes={tp}", f"run.pipeline_parallel_sizes={pp}", "benchmark.batch_sizes=4")
    serving = [f"search_config.inference_settings.{key}" for key in (*keys, "run.max_latency_ms=null")]
    assert main(["run_training_hp_search=false", *serving, *train(logs=tmp_path, max_steps_per_run=30)]) == 0
    assert read_rows(tmp_path / "final_result/inference_summary.csv")[0]["Source"] == "measured"
