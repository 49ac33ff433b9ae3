"""However it is laid out, the engine must train the model that a single process trains."""

import shutil

import pytest

from tests.builders import GPT, LLAMA, layout, spec
from tests.worker.ranks import Probes, assert_trains_as, losses_and_norms, run_probe, single_process, transformers_model

TIED_LLAMA = LLAMA.reshaped(tied_embeddings=True)
LAYOUTS = {
    "alone": layout(mbs=2),
    "tp": layout(tp=2, mbs=2),
    "tp without sequence parallelism": layout(tp=2, mbs=4, sequence_parallel=False),
    "pp": layout(pp=2, mbs=2),
    "uneven pp": layout(pp=3, mbs=2),
    "pp that never fills": layout(pp=4, mbs=4),
    "interleaved": layout(pp=2, vp=2),
    "interleaved with bare ends": layout(pp=2, vp=3, mbs=2),
    "dp": layout(dp=2, mbs=2),
    "zero 1": layout(dp=2, zero_stage=1),
    "zero 2": layout(dp=2, zero_stage=2),
    "zero 3": layout(dp=2, zero_stage=3, act_ckpt_layers=1),
    "checkpointing": layout(mbs=4, act_ckpt_layers=3),
    "tp with zero 3": layout(tp=2, dp=2, mbs=2, zero_stage=3),
    "2x2x2": layout(tp=2, pp=2, dp=2, mbs=2, act_ckpt_layers=1),
    "2x2x2 interleaved with zero 1": layout(tp=2, pp=2, dp=2, vp=2, zero_stage=1, act_ckpt_layers=1),
}
CASES = [
    *(
        pytest.param(model, shape, id=f"{model.family} {name}")
        for model in (GPT, LLAMA)
        for name, shape in LAYOUTS.items()
    ),
    *(pytest.param(TIED_LLAMA, LAYOUTS[name], id=f"tied llama {name}") for name in ("tp", "pp", "zero 3", "2x2x2")),
]


@pytest.fixture(scope="module")
def probes(launcher, tmp_path_factory):
    return Probes(launcher, tmp_path_factory.mktemp("probes"), [spec(*case.values, batch=8) for case in CASES])


@pytest.mark.parametrize(("model", "shape"), CASES)
def test_losses_and_gradient_norms_equal_a_single_process(probes, model, shape):
    trial = spec(model, shape, batch=8)
    records = probes[trial]
    assert_trains_as(transformers_model(model), trial, records)

    shards = shape.tp * shape.pp * (shape.dp if shape.zero_stage else 1)
    if shards > 1:
        assert max(record["held"] for record in records) < 1.6 * model.num_parameters / shards


def test_repeating_kv_heads_changes_no_loss(launcher, tmp_path):
    trial = spec(LLAMA, layout(tp=2, mbs=2), batch=8, repeats_kv_heads=True)
    records = run_probe(launcher, trial, tmp_path)
    assert losses_and_norms(records)[0] == pytest.approx(single_process(trial, records)[0], abs=2e-5)


@pytest.mark.skipif(not shutil.which("c++"), reason="torch.compile needs a C++ compiler on CPUs")
@pytest.mark.slow
def test_compiling_changes_no_loss(launcher, tmp_path):
    trial = spec(LLAMA, layout(dp=2, mbs=2, act_ckpt_layers=0), batch=8, compile=True)
    records = run_probe(launcher, trial, tmp_path)
    assert records[0]["compiled_graphs"] > 0
    assert losses_and_norms(records)[0] == pytest.approx(single_process(trial, records)[0], abs=2e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32(launcher, tmp_path, precision):
    trial = spec(GPT, layout(tp=2, pp=2, mbs=2), batch=8, precision=precision)
    records = run_probe(launcher, trial, tmp_path)

    losses, norms = losses_and_norms(records)
    expected_losses, expected_norms = single_process(trial, records)
    assert losses == pytest.approx(expected_losses, abs=0.01)
    assert norms == pytest.approx(expected_norms, rel=0.03)
