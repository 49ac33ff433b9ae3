"""Traced memory against real runs and torch's profiler. These fail if torch changes a private part that we use."""

from dataclasses import replace

import pytest

from tests.builders import GPT, LLAMA, layout, spec
from tests.worker.ranks import run_probe, run_trial

SIZE = {"hidden_size": 128, "ffn_hidden_size": 512, "vocab_size": 1000, "seq_length": 64}
WIDE_GPT, WIDE_LLAMA = GPT.reshaped(**SIZE), LLAMA.reshaped(**SIZE)
CASES = {
    "checkpointing": (WIDE_LLAMA, layout(mbs=2, act_ckpt_layers=3)),
    "dp": (WIDE_GPT, layout(dp=2, mbs=2)),
    "zero 1": (WIDE_LLAMA, layout(dp=2, mbs=2, zero_stage=1)),
    "zero 3": (WIDE_GPT, layout(dp=2, mbs=2, zero_stage=3, act_ckpt_layers=4)),
    "tp": (WIDE_LLAMA, layout(tp=2, mbs=4)),
    "pp": (WIDE_GPT, layout(pp=2, mbs=2)),
    "interleaved": (WIDE_LLAMA, layout(pp=2, vp=2, mbs=1)),
}


@pytest.mark.parametrize(("model", "shape"), CASES.values(), ids=CASES)
@pytest.mark.slow
def test_traced_peak_is_within_3_percent_of_a_real_run(launcher, tmp_path, model, shape):
    trial = spec(model, shape, batch=16)
    real = run_trial(launcher, trial, tmp_path / "real")
    for stage in range(shape.pp):
        on_stage = replace(trial, trace_stage=stage)
        (traced,) = run_trial(launcher, on_stage, tmp_path / f"trace{stage}")
        (profiled,) = run_probe(launcher, on_stage, tmp_path / f"profile{stage}")
        assert traced.layout == shape
        assert traced.allocated_bytes == pytest.approx(real[stage * len(real) // shape.pp].allocated_bytes, rel=0.03)
        assert traced.allocated_bytes == pytest.approx(profiled, rel=0.03)


@pytest.mark.parametrize("vp", [1, 2])
def test_a_pipeline_does_not_grow_with_its_micro_batches(launcher, tmp_path, vp):
    few, many = (
        run_trial(launcher, spec(WIDE_GPT, layout(pp=2, vp=vp), batch), tmp_path / str(batch)) for batch in (8, 48)
    )
    for short, long in zip(few, many, strict=True):
        assert long.allocated_bytes == pytest.approx(short.allocated_bytes, rel=0.01)


def test_a_model_far_larger_than_this_machine_is_traced(launcher, tmp_path):
    model = GPT.reshaped(num_layers=2, hidden_size=32768, ffn_hidden_size=131072)
    (report,) = run_trial(launcher, spec(model, layout(layers=2), batch=1, trace_stage=0), tmp_path)
    assert report.allocated_bytes > 16 * 2 * 12 * 32768**2
