"""What action=predict and action=plan learn from runs of a trainer whose truth is no output of the cost model."""

import statistics
from pathlib import Path

import pytest

from hpsearch.cli import main
from hpsearch.core.trial import Source
from hpsearch.search.learning import posteriors
from tests.builders import layout, read_rows, request
from tests.stand_in import FOLDER, on_script

HEADER = "framework,gpu,gpus_per_node,num_nodes,arch,num_layers,hidden_size,num_heads,vocab_size,seq_length,"
HEADER += "global_batch_size,tp,pp,mbs,status,step_time_s,peak_memory_gib,peak_memory_kind\n"


def run(layers, nodes, tp, pp, mbs, framework="", ending="ok,{seconds},,"):
    """Its GPUs each do 60 TFLOP/s of 6 operations for each parameter and token, and a pipeline adds its bubble."""
    parameters, turns = 12 * layers * 4096**2, 512 // (8 * nodes // (tp * pp) * mbs)
    seconds = 6 * parameters * 512 * 2048 / (8 * nodes * 60e12) * (1 + (pp - 1) / turns)
    job = f"{framework},A100,8,{nodes},gpt,{layers},4096,32,51200,2048,512"
    return f"{job},{tp},{pp},{mbs},{ending.format(seconds=seconds)}\n"


def predicted(rows, observed=()):
    Path("in.csv").write_text(HEADER + "".join(rows))
    Path("seen.csv").write_text(HEADER + "".join(observed))
    assert (
        main(["action=predict", "layouts=in.csv", "output=out.csv", *["observations=seen.csv"] * bool(observed)]) == 0
    )
    return [
        {key.removeprefix("predicted_") + "'" * (key == "step_time_s"): cell for key, cell in row.items()}
        for row in read_rows(Path("out.csv"))
    ]


def error(rows):
    return statistics.median(abs(float(row["step_time_s"]) / float(row["step_time_s'"]) - 1) for row in rows)


def width(row):
    return float(row["step_time_high_s"]) / float(row["step_time_low_s"])


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


SEEN = [run(16, 2, *layout) for layout in ((2, 1, 1), (2, 2, 1), (4, 1, 2), (2, 4, 1), (4, 2, 1))]
OTHERS = [run(32, nodes, *layout) for nodes in (4, 8) for layout in ((4, 2, 1), (2, 4, 1), (4, 4, 2))]


def test_five_runs_of_one_job_correct_a_larger_model_on_more_nodes_and_narrow_its_intervals():
    before, after = predicted(OTHERS), predicted(OTHERS, SEEN)
    assert error(after) < error(before) / 4
    for unsure, row in zip(before, after, strict=True):
        assert float(row["step_time_low_s"]) < float(row["step_time_s'"]) < float(row["step_time_high_s"])
        assert width(row) < width(unsure)


def test_a_known_trainer_has_narrower_intervals_than_an_unknown_one():
    known, unknown = predicted([run(32, 4, 4, 2, 1, framework) for framework in ("megatron-lm", "")])
    assert 1 < width(known) < width(unknown)


@pytest.mark.parametrize("ending", ["oom,,,", "ok,,78,reserved", "ok,,74,allocated"])
def test_a_run_that_was_fuller_than_predicted_counts_against_a_larger_one(ending):
    larger = [run(20, 2, 2, 1, 2)]
    (before,), (after,) = predicted(larger), predicted(larger, [run(16, 2, 2, 1, 2, ending=ending)])
    assert (before["status"], after["status"]) == ("ok", "oom")
    assert float(before["fit_probability"]) > 0.5 > float(after["fit_probability"])


def test_a_plan_learns_too_and_a_file_without_a_run_is_refused(capsys):
    def best(*more):
        assert (
            main(["search_config=gpt3/5b", "hardware=a100", "engine.profile=generic", "action=plan", "mbs=1", *more])
            == 0
        )
        return float(capsys.readouterr().out.split("predicted to take ")[1].split()[0])

    Path("seen.csv").write_text(HEADER + "".join(SEEN))
    assert best("observations=seen.csv") > 1.5 * best()
    Path("seen.csv").write_text(HEADER + run(16, 2, 3, 1, 1))
    assert main(["action=plan", "observations=seen.csv"]) == 2
    assert "has no run to learn from: row 1, since" in capsys.readouterr().err


def test_the_results_of_one_search_correct_a_plan_and_the_next_search_of_another_job():
    body = 'for _ in 1 2 3 4 5 6 7; do echo "step_time: $((60 / HPSEARCH_MBS))"; done'  # far slower than predicted
    assert main(on_script(body)) == 0
    journal = (FOLDER / "trials.journal").read_bytes()
    larger = on_script(body, "observations=results", global_batch_size=48, num_layers=8, logs="larger")
    (best, *_) = request(*larger, "action=plan").workload.as_planned(1).ranked
    assert best.seconds > 20 * best.estimate.step_time and best.posterior.low < best.seconds < best.posterior.high
    assert main([*larger, "strategy=guided"]) == 0 and (FOLDER / "trials.journal").read_bytes() == journal
    assert main([*larger, "action=plan", "hardware=h100"]) == 2  # CPUs say nothing about it


def test_a_search_starts_with_a_layout_that_fits_once_it_has_seen_its_trainer_need_more_memory():
    Path("seen.csv").write_text(HEADER + run(16, 2, 2, 1, 1, "megatron", "ok,,75,allocated"))
    search = ["search_config=gpt3/7b", "engine=megatron", "hardware=a100", "cp=1", "vp=1"]
    blind, informed = request(*search), request(*search, "observations=seen.csv")
    firsts = [
        one.workload.method(Source.MEASURED, one.testbed, "guided", 10).orders([], 9)[0] for one in (blind, informed)
    ]
    before, after = posteriors([(blind.workload.plan.cost, one.layout) for one in firsts], informed.workload.observed)
    assert before.fit_chance < 0.5 < after.fit_chance


@pytest.mark.parametrize("trainer", ["megatron", "generic"])
def test_without_trials_row_1_is_likely_to_fit_and_a_faster_one_is_worth_a_trial(trainer, capsys):
    search = ["search_config=llama/70b", "num_nodes=4", "hardware=h100", f"engine.profile={trainer}", "cp=1", "vp=1"]
    asked = request(*search, "action=plan", "memory_headroom=0")
    best, fastest = asked.workload.as_planned(3).ranked[0], asked.workload.plan.fitting[0]
    assert best.posterior.fit_chance >= 0.9 and best.peak_bytes < fastest.estimate.memory.total
    assert main([*search, "action=plan", "memory_headroom=0"]) == 0
    assert "is worth a trial, but its chance to fit is" in " ".join(capsys.readouterr().out.split())


def test_stated_traits_change_what_is_predicted():
    def estimate(*traits):
        asked = request("search_config=llama/8b", "action=plan", "engine.profile=generic", *traits)
        return asked.workload.plan.estimate(layout(32, dp=8, zero_stage=1))

    plain, narrow = estimate(), estimate("engine.traits.fp32_gradients=false")
    fused = estimate("engine.traits.fused=[rms_norm,swiglu,loss]")
    assert narrow.memory.gradients == plain.memory.gradients / 2
    assert fused.step_time < plain.step_time and fused.memory.total < plain.memory.total - 8192 * 128256 * 8
    assert (
        main(["action=plan", "engine.traits.fused=[everything]"]) == main(["action=plan", "engine.traits.fuse=1"]) == 2
    )
