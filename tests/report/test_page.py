"""What report.html holds. test_page_in_browser.py has what it does."""

import re
from pathlib import Path

import pytest
from bs4 import BeautifulSoup

from hpsearch.actions.page import rewrite_page
from hpsearch.cli import main
from hpsearch.report.page.launch_files import listing
from hpsearch.report.page.stages import pipeline
from tests.builders import folder_of, job, layout, plan, read_rows, request, train
from tests.report.pages import CARDS, HOSTILE, OUT, PAGE, PREDICTED, SMALL, data_of, measured, rows_of
from tests.stand_in import STEADY, on_script, ranked

JOB = """\
export WANDB_API_KEY=0123456789abcdef
torchrun --nnodes 1 --nproc_per_node 8 pretrain_gpt.py --num-layers 24 --hidden-size 2048 --num-attention-heads 16 \\
    --seq-length 2048 --max-position-embeddings 2048 --vocab-size 50304 --bf16 --global-batch-size 64 \\
    --micro-batch-size 1 --tensor-model-parallel-size 8
"""


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parsed(path):
    return BeautifulSoup(path.read_text(), "html.parser")


def listings(path):
    return [pre.get_text() for pre in parsed(path).select(".recommendation details pre")]


def parts(path):
    return [part.get("id") for part in parsed(path).select("article.part")]


def test_it_is_rebuilt_from_stored_trials_and_never_outlives_its_winner():
    assert main(arguments := measured()) == 0
    page, name = PAGE.read_text(), ranked()[0]["Config Name"]
    assert name in parsed(PAGE).select_one(".recommendation").get_text()
    assert "command.sh" in page and "A full grid" in page and not parsed(PAGE).select("[src], link[href^=http]")
    assert "&lt;script&gt;" in page and HOSTILE not in page
    PAGE.unlink()
    assert main([*arguments, "action=report"]) == 0
    assert PAGE.read_text() == page
    assert main([*arguments, *train(micro_batch_sizes=1), "run_inference_hp_search=false"]) == 1
    assert name not in PAGE.read_text()


def test_it_has_both_searches_when_a_replica_takes_fewer_nodes_than_training():
    assert main(["search_config=gpt3/7b", "hardware=a100", "engine=megatron", "run_inference_hp_search=true"]) == 0
    page = parsed(Path("results/gpt3/7b/final_result/report.html"))
    training, inference = (heading.get_text() for heading in page.select("h1"))
    assert "on 16 nodes of 8" in training and "on at most 1 node of 8" in inference
    assert not page.select(".badge.measured")
    files = [[name.get_text() for name in part.select(".recommendation summary span")] for part in page.select(".part")]
    assert files == [["launch/megatron.sh"], ["launch/vllm.sh"]]


def test_five_thousand_candidates_take_under_3_mb_and_none_with_an_estimate_is_missing():
    assert main(PREDICTED) == 0
    candidates, rows = read_rows(Path("out/candidates.csv")), rows_of(data_of(OUT))
    assert len(candidates) > 4500 and OUT.stat().st_size / len(candidates) * 5000 < 3e6
    expected = sorted(float(row["Predicted Time per Step"]) for row in candidates if row["Predicted Time per Step"])
    assert sorted(row["model_time"] for row in rows) == pytest.approx(expected, rel=1e-4)
    assert listings(OUT) == [Path("out/final_result/launch/megatron.sh").read_text()]


def test_in_a_measured_search_only_what_was_observed_is_called_measured():
    assert main(on_script(STEADY, mbs=(1, 2, 3), limit_search_runs=2)) == 0
    first, second, untried = rows_of(data_of(PAGE))
    assert (untried["group"], untried["result"]) == ("fits", None)
    for row, summary in zip((first, second), ranked(), strict=True):
        assert row["result"]["time"] == pytest.approx(float(summary["Time per Step"]))
        assert (row["result"]["time_source"], row["result"]["memory_source"]) == ("measured", "predicted")


def test_a_trials_steps_are_numbered_from_the_end_of_its_warm_up():
    assert main(measured("run_inference_hp_search=false")) == 0
    trials = data_of(PAGE)["trials"]
    assert {re.search(r"mbs(\d+)", trial["name"])[1] for trial in trials} == {"2", "3", "4"}
    for trial in trials:
        counted = [(step, seconds) for step, seconds in trial["points"] if step > trial["warm_up"]]
        assert trial["warm_up"] == 3 and counted[0][0] == 4 and {seconds for _, seconds in counted} == {trial["time"]}


@pytest.mark.parametrize("knobs", [{"pp": 4}, {"pp": 2, "vp": 4, "act_ckpt_layers": 1}])
def test_a_pipelines_passes_and_waits_add_up_to_the_cost_models_step(knobs):
    cost, chosen = plan(job(), "megatron").cost, layout(32, dp=8 // knobs["pp"], **knobs)
    found, estimate = pipeline(cost, chosen), cost.estimate(chosen)
    for number, stage in enumerate(found["stages"]):
        busy = found["micro_batches"] * sum(stage["passes"]) * sum(stage["chunks"])
        step = busy + cost.stage_time(chosen, number).bubble + found["closing"]
        assert step == pytest.approx(estimate.step_time, rel=1e-3)
    fullest = max(sum(stage["memory"]) for stage in found["stages"])
    assert fullest * 2**30 == pytest.approx(estimate.memory.total, rel=1e-3)


def test_it_has_the_diff_of_the_users_job_and_none_of_their_secrets():
    Path("job.sh").write_text(JOB)
    assert main(["from_job=job.sh", "hardware=h100", "logs=out", "cp=1", "vp=1"]) == 0
    assert listings(OUT) == [Path("out/final_result/launch/changes.diff").read_text()] != [""]
    assert "0123456789abcdef" not in OUT.read_text()
    assert sum(bool(row["result"] and row["result"]["is_own"]) for row in rows_of(data_of(OUT))) == 1


def test_a_file_with_a_secret_from_the_environment_is_left_out(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "open-sesame-1")
    shown = listing("launch/command.sh", "train --login open-sesame-1")
    assert not shown.text and "key or token" in shown.left_out_since


def test_a_search_that_meets_no_limit_recommends_nothing():
    only = ["run_training_hp_search=false", "run_inference_hp_search=true", "max_latency_ms=1"]
    assert main(["search_config=llama/8b", "hardware=h100", "logs=out", *only]) == 1
    text = parsed(OUT).select_one(".recommendation").get_text()
    assert "No recommendation" in text and "max_latency_ms=1" in text and not listings(OUT)


def test_a_comparison_leads_the_page_until_a_search_follows_it():
    assert main([*SMALL, "engine=megatron"]) == 0 and main(CARDS) == 0
    assert parts(OUT) == ["comparison", "ranking"] and not parsed(OUT).select(".earlier")
    rows, shown = read_rows(Path("out/scaling.csv")), parsed(OUT).select(".options tbody tr")
    cheapest = min((row for row in rows if float(row["Days to Train"]) <= 5), key=lambda row: float(row["Cost"]))
    assert ["★" in row.get_text() for row in shown] == [row is cheapest for row in rows]
    assert ["too slow" in row.get_text() for row in shown] == [float(row["Days to Train"]) > 5 for row in rows]
    assert all(f"TP {row['TP']}, PP {row['PP']}" in one.get_text() for row, one in zip(rows, shown, strict=True))
    assert main([*SMALL, "engine=megatron"]) == 0
    assert parts(OUT) == ["ranking", "comparison"] and parsed(OUT).select(".earlier + #comparison")


def test_a_comparison_goes_once_its_table_has_been_replaced():
    assert main(CARDS) == 0 and parts(OUT) == ["comparison"]
    Path("out/scaling.csv").write_text("of another job")
    rewrite_page(folder_of(request(*SMALL)), "llama/8b")
    assert not OUT.exists()


def test_a_part_from_the_first_release_is_kept_and_marked():
    OUT.parent.mkdir(parents=True)
    (OUT.parent / ".serving.html").write_text('\n<h1>Serving</h1><div class="verdict"><p>Use 4 GPUs.</p></div>')
    assert main([*SMALL, "engine=megatron"]) == 0
    text = parsed(OUT).select_one("#ranking + .first-release").get_text()
    assert "Use 4 GPUs." in text and "action=report" in text
