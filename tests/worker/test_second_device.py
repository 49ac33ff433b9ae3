"""The workers on a device that is not the CPU, where a tensor that was left behind is an error, as it is on a GPU."""

from dataclasses import replace

import pytest

from hpsearch.actions.explain import named_layout
from hpsearch.actions.trials import engine_for
from hpsearch.backends.launch import Launch
from hpsearch.core.generation import Generation
from hpsearch.core.protocol import SPEC_FILE, RankReport, read_message, report_file, write_message
from hpsearch.core.timing import Budget
from hpsearch.core.trial import Order, Source, Status
from tests.builders import LLAMA, layout, request, spec, train
from tests.models.configs import TOYS, as_unknown, model_of, stock
from tests.models.test_contract import trial_of
from tests.worker.mutant import MUTATIONS
from tests.worker.ranks import Probes, _run, assert_trains_as, run_trial
from tests.worker.second_device import OnSecondDevice

FEW_STEPS = Budget(3, 60)


def of_no_known_family():
    config, trial = trial_of("llama", mbs=8)
    return config, replace(trial, model=as_unknown(trial.model, config))


def evenly_sharded(name, **knobs):
    """FSDP2 pads an uneven shard once if it is a plain tensor, but a second time if it is of a subclass, as here."""
    config, trial = trial_of(name, **knobs)
    return config | {"vocab_size": 100}, replace(trial, model=trial.model.reshaped(vocab_size=100))


TRIALS = {name: trial_of(name, mbs=8, act_ckpt_layers=1) for name in TOYS} | {
    "of no known family": of_no_known_family(),
    "tp": trial_of("t5", tp=2, mbs=8),
    "tied tables under pp": trial_of("gpt2", pp=2, mbs=4),
    "interleaved": trial_of("mistral", pp=2, vp=2, mbs=4),
    "zero 3": evenly_sharded("bert", dp=2, mbs=4, zero_stage=3),
    "ep": evenly_sharded("mixtral", dp=2, ep=2, mbs=4, zero_stage=1),
}


@pytest.fixture(scope="module")
def second(launcher):
    return OnSecondDevice(launcher)


@pytest.fixture(scope="module")
def probes(second, tmp_path_factory):
    return Probes(second, tmp_path_factory.mktemp("probes"), [trial for _, trial in TRIALS.values()])


@pytest.mark.parametrize("case", TRIALS)
@pytest.mark.slow
def test_training_has_the_losses_of_a_single_process_on_the_cpu(probes, case):
    config, trial = TRIALS[case]
    assert_trains_as(stock(config), trial, probes[trial])


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_what_is_left_on_the_cpu_fails_here_and_only_here(launcher, second, tmp_path, mutation):
    write_message(tmp_path / SPEC_FILE, spec(LLAMA.reshaped(num_layers=1), layout(1), batch=1))
    limits = {"max_seconds": 300, "stall_seconds": 300, "environment": {"MUTATION": mutation}}
    launch = Launch(module="tests.worker.mutant", folder=tmp_path, ranks=1, share_imports=True, **limits)
    assert launcher.run(launch).reason == "finished"
    assert second.run(launch).reason == "failed"
    message = read_message(report_file(tmp_path, 0), RankReport).message
    assert "has one on the CPU" in message or "device type cpu" in message


def test_a_trial_is_timed_with_a_scaled_loss(second, tmp_path):
    trial = spec(LLAMA.reshaped(num_layers=1), layout(1, dp=2), batch=2, precision="fp16", budget=FEW_STEPS)
    reports = run_trial(second, trial, tmp_path)
    assert all(report.layout == trial.layout and report.steps[-1].applied for report in reports)


@pytest.mark.parametrize(("name", "knobs"), [("t5", {"tp": 2}), ("mixtral", {"dp": 2, "ep": 2}), ("gpt2", {})])
def test_a_slice_is_timed(second, tmp_path, name, knobs):
    trial = spec(model_of(TOYS[name], 16), layout(1, **knobs), 2, task="slice", budget=Budget(2, 60))
    (report,) = run_trial(second, trial, tmp_path)
    assert report.layout == trial.layout and report.pieces.layer > 0


def test_sampled_generation_is_timed(second, tmp_path):
    generation = Generation(input_len=4, output_len=3, top_k=5, top_p=0.9)
    trial = spec(LLAMA, layout(mbs=2), batch=2, generation=generation, budget=FEW_STEPS)
    write_message(tmp_path / SPEC_FILE, trial)
    _run(second, "hpsearch.worker.generation.trial", trial, tmp_path)
    assert read_message(report_file(tmp_path, 0), RankReport).steps[-1].first_token > 0


@pytest.mark.parametrize(
    ("preset", "workload"),
    [
        ("t5/tiny_adafactor", []),
        ("llama/tiny_lora", []),
        ("llama/tiny_dpo", ["method=full"]),
        ("llama/tiny_grpo", ["max_new_tokens=2"]),
        ("gpt_neox/tiny_ppo", ["max_new_tokens=2", "ppo_epochs=1", "num_rollouts=8", "reward_layers=1"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_fine_tuning_takes_its_steps(second, tmp_path, preset, workload):
    sizes = {"num_layers": 1, "hidden_size": 64, "seq_length": 16, "vocab_size": 256, "global_batch_size": 8}
    keys = [*train(gpus_per_node=1, max_steps_per_run=3, **sizes), *(f"search_config.workload.{w}" for w in workload)]
    asked = request(f"search_config={preset}", *keys)
    chosen = named_layout(asked.workload.plan, {"mbs": 8})
    testbed = replace(asked.testbed, backend=asked.testbed.backend.with_cluster(retries=0))
    engine = engine_for(asked.job, testbed, Source.MEASURED, second, tmp_path / "cache")
    engine.run(Order(chosen.layout), chosen.estimate, tmp_path / "trial")
    report = read_message(report_file(tmp_path / "trial", 0), RankReport)
    assert report.status is Status.OK, (tmp_path / "trial/rank0.log").read_text()
    assert report.layout == chosen.layout and report.steps[-1].applied
