"""Whole searches on trainers that are fast but wrong, or unlucky. The larger micro-batch is the faster throughout."""

from pathlib import Path

import pytest
import yaml

from hpsearch.cli import main
from tests.builders import read_rows, train
from tests.stand_in import FOLDER, failed, on_script, ranked

TRAINER = """
run=$(echo >> runs$HPSEARCH_MBS; wc -l < runs$HPSEARCH_MBS)
for step in $(seq 50); do
    ms=$((1000 + 400 / HPSEARCH_MBS)) loss=9.$((99 - step)) mib=$((100 * HPSEARCH_MBS))
    if [ $HPSEARCH_MBS = 4 ]; then {fault}; fi
    echo "step_time: ${{ms}}ms"; echo "loss: $loss"; echo "peak_memory_gib: ${{mib}}e-3"
done
"""


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def search(fault, **settings):
    more = ("strategy=guided", "run_inference_hp_search=false")
    assert main(on_script(TRAINER.format(fault=fault), *more, mbs=(1, 2, 4), max_steps_per_run=50, **settings)) == 0
    return ranked()[0]


def said(capsys):
    return " ".join(capsys.readouterr().out.split())


def test_a_clean_winner_and_its_rival_run_twice_and_the_last_line_says_what_was_not_tried(capsys):
    winner = search(":")
    assert [(row["MBS"], row["Runs"], row["Confirmed"]) for row in ranked()[:2]] == [
        ("4", "2", "True"),
        ("2", "2", "True"),
    ]
    assert float(winner["Time per Step"]) == 1.1 and 0 < float(winner["Time per Step Error"]) < 0.011
    text = said(capsys)
    assert "Every kind of parallelism that is likely to fit was tried." in text
    assert "Warning" not in text and "unconfirmed" not in text


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ("loss=nan", "diverged"),
        ("[ $step -lt 40 ] || loss=inf", "diverged"),
        ("mib=$((400 + step))", "memory_growth"),
        ("[ $step -lt 30 ] || exit 3", "error"),
    ],
)
def test_an_unsound_layout_is_not_crowned(fault, status):
    assert search(fault)["MBS"] == "2"
    assert [(row["MBS"], row["Status"]) for row in failed()] == [("4", status)]


@pytest.mark.parametrize(
    "fault",
    [
        "[ $run != 1 ] || ms=$((ms * 13 / 10))",
        "[ $run != 1 ] || kill -SEGV $$",
        "[ $step -gt 25 ] || ms=$((ms * 14 / 10))",
        "mib=$((400 + (step < 20 ? step : 20)))",
    ],
    ids=["disturbed once", "crashes once", "slow warm-up", "settling allocator"],
)
def test_bad_luck_does_not_cost_the_best_layout_its_place(fault):
    winner = search(fault)
    assert (winner["MBS"], float(winner["Time per Step"]), winner["Confirmed"]) == ("4", 1.1, "True")


def test_stalls_count():
    assert search("[ $((step % 10)) != 0 ] || ms=$((4 * ms))")["MBS"] == "2"
    assert {row["MBS"]: float(row["Time per Step"]) for row in ranked()}["4"] == pytest.approx(1.43)


def test_a_crash_whose_cause_is_the_layout_is_not_run_again():
    search("echo 'AssertionError: 4 is not divisible by 3'; exit 1")
    assert Path("runs4").read_text() == "\n"


def test_a_loss_that_differs_is_named_in_the_launch_file_too(capsys):
    search("loss=7.5")
    assert (
        "losses differ" in said(capsys) and "losses differ" in (FOLDER / "final_result/launch/command.sh").read_text()
    )


def test_an_ignored_micro_batch_is_named_and_the_leanest_is_crowned(capsys):
    body = "yes $'step_time: 1.00'$((4 - HPSEARCH_MBS))$'\\npeak_memory_gib: 0.1' | head -100"
    assert main(on_script(body, "strategy=guided", mbs=(1, 2, 4))) == 0
    assert ranked()[0]["MBS"] == "1" and "MBS changed neither time nor memory" in said(capsys)


def test_a_limit_holds_and_leaves_row_1_unconfirmed_until_the_search_resumes(capsys):
    winner = search(":", limit_search_runs=2)
    (config,) = (FOLDER / "final_result").glob("optimal_config*")
    assert (winner["Confirmed"], winner["Time per Step Error"]) == ("False", "")
    assert sum(len(path.read_text()) for path in Path().glob("runs*")) == 2
    assert (
        "The winner is unconfirmed" in said(capsys) and not yaml.safe_load(config.read_text())["evidence"]["confirmed"]
    )
    assert search(":")["Confirmed"] == "True" and "unconfirmed" not in said(capsys)


def test_serving_doubts_a_disturbed_run_and_confirms_its_winner():
    Path("serve.sh").write_text(
        "run=$(echo >> runs$HPSEARCH_BS; wc -l < runs$HPSEARCH_BS); ms=$((100 + 20 * HPSEARCH_BS))\n"
        '[ "$HPSEARCH_BS $run" != "4 1" ] || ms=$((ms * 3 / 2)); yes latency_ms: $ms | head -50'
    )
    serving = ["engine=command", "command=bash serve.sh", "tensor_parallel_sizes=1", "max_latency_ms=200"]
    arguments = [f"search_config.inference_settings.run.{setting}" for setting in serving]
    arguments += ["search_config.inference_settings.benchmark.batch_sizes=[1,2,4]", "run_training_hp_search=false"]
    assert main([*arguments, "hardware=cpu", "run_inference_hp_search=true", *train(gpus_per_node=1)]) == 0
    winner = read_rows(FOLDER / "final_result/inference_summary.csv")[0]
    assert (winner["BS"], float(winner["Latency [ms]"]), winner["Confirmed"]) == ("4", 180, "True")


def test_memory_that_rises_in_too_few_readings_to_judge_gets_a_warning(capsys):
    assert search("mib=$((400 + step / 20 * 300))")["MBS"] == "4"
    assert "'s memory rose from" in said(capsys)
