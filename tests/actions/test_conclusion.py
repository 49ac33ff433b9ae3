"""The lines that end every run, and the inference search that a preset brings along."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from hpsearch.cli import main
from hpsearch.report.terminal import wrapped
from tests.builders import read_rows
from tests.stand_in import STEADY, on_script, ranked

LABELS = ["Winner", "Gain", "Confidence", "Launch", "Next"]
SMALL = "search_config=gpt3/5b hardware=a100 num_nodes=1 engine=megatron tp=[2,4] pp=1 mbs=2 cp=1 logs=out"
WITH_INFERENCE = "search_config=gpt3/7b hardware=a100 action=plan tp=2 pp=1 mbs=2 logs=out"
TRAFFIC = "search_config=llama/8b hardware=h100 request_rate=5 run.tp=1 run.pp=1 logs=out"
CARDS = "search_config=llama/8b engine.profile=megatron action=plan mbs=1 cp=1 vp=1 pp=1 hardware=[h100,b200] logs=out"


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def ending(capsys):
    """Runs a command, and returns its last block as pairs of a label and its lines."""

    def ending(arguments):
        assert main(shlex.split(arguments) if isinstance(arguments, str) else arguments) == 0
        ending.whole = capsys.readouterr().out
        block = ending.whole.rpartition("\n\n")[2]
        entries = re.findall(r"(?m)^(\w+) +(.*\n(?: {12}.*\n)*)", block)
        assert "".join(f"{label:<12}{text}" for label, text in entries) == block
        return [(label, [line.strip() for line in text.splitlines()]) for label, text in entries]

    return ending


@pytest.mark.parametrize(
    ("arguments", "summary"),
    [
        (SMALL, "final_summary_1nodes.csv"),
        (TRAFFIC, "serving_summary.csv"),
        ("search_config=gpt3/7b hardware=a100 run_training_hp_search=false logs=out", "inference_summary.csv"),
        (WITH_INFERENCE, None),
        (f"{CARDS} num_nodes=[1,2]", None),
    ],
)
def test_every_kind_of_run_ends_with_the_same_lines(ending, arguments, summary):
    entries = ending(arguments)
    assert [label for label, _ in entries if label not in ("Warning", "Report")] == LABELS
    lines = dict(entries)
    if summary:
        assert lines["Winner"][0] == read_rows(Path("out/final_result") / summary)[0]["Config Name"]
        assert Path(shlex.split(lines["Launch"][-1])[-1]).exists() and Path(lines["Report"][0]).exists()
    program, *command = shlex.split(lines["Next"][-1])
    assert program == "hpsearch" and "search_config." not in lines["Next"][-1]
    assert main([*command, "--cfg", "job"]) == 0


def test_the_gain_is_over_the_runner_up_and_the_next_command_runs(ending):
    lines = dict(ending(on_script(STEADY)))
    assert "100.0% faster than the runner-up" in lines["Gain"][0] and "_mbs2_" in lines["Gain"][0]
    assert "were measured" in lines["Confidence"][0] and lines["Winner"][0] == ranked()[0]["Config Name"]
    assert main(shlex.split(lines["Next"][-1])[1:]) == 0


def test_the_next_command_of_a_comparison_searches_the_recommended_option(ending):
    lines = dict(ending(f"{CARDS} num_nodes=[1,2] prices.h100=2 prices.b200=9 num_tokens_in_b=1"))
    command = shlex.split(lines["Next"][-1])[1:]
    assert dict(ending([*command, "action=plan"]))["Winner"][0] == lines["Winner"][0] and "hardware=h100" in command


def test_a_warning_comes_once_and_in_the_conclusion_when_no_trial_runs(ending):
    entries = ending(f"{SMALL} engine.path=.")
    assert ending.whole.count("does not look like a checkout") == 1
    assert any(label == "Warning" and "does not look like a checkout" in lines[0] for label, lines in entries)


def test_a_warning_about_the_input_comes_once_and_before_the_trials(ending):
    told = ["engine.knobs=[tp,pp,mbs]", "engine.command=bash trainer.sh {tp}"]
    entries = ending(on_script(STEADY, *told, ranks=2, mbs=[1], limit_search_runs=1))
    assert ending.whole.count("has no placeholder") == 1
    assert ending.whole.index("has no placeholder") < ending.whole.index("Stopped after")
    assert any("before the trials" in lines[0] for label, lines in entries if label == "Warning")


def test_a_warning_is_not_lost_when_there_is_no_winner(capsys):
    assert main(shlex.split(f"{SMALL} engine.path=. gpu_memory_gb=1")) == 1
    assert capsys.readouterr().out.count("does not look like a checkout") == 1


@pytest.mark.parametrize(
    "settings",
    ["{run: {max_latency_ms: 0.001}}", "{benchmark: {input_len: 100000}}", "{run: {tensor_parallel_sizes: [7]}}"],
)
def test_an_inference_search_that_was_not_asked_for_cannot_fail_the_run(ending, settings):
    Path("conf").mkdir()
    Path("conf/config.yaml").write_text(f"search_config: {{inference_settings: {settings}}}\n")
    job = f"--config-dir conf {WITH_INFERENCE}"
    assert ending(job)[0][1][0].startswith("gpt3_7b_16nodes_tp2") and "has no result" in ending.whole
    assert main([*shlex.split(job), "run_inference_hp_search=true"]) in (1, 2)


def test_a_typed_key_of_the_inference_search_asks_for_it():
    assert main(shlex.split(f"{WITH_INFERENCE} max_latency_ms=0.001")) == 1


def test_with_both_searches_training_has_the_last_word(ending):
    assert "_16nodes_" in ending(f"{WITH_INFERENCE} run_inference_hp_search=true")[0][1][0]
    assert ending.whole.count("\nWinner ") == 2
    assert "_16nodes_" in ending(WITH_INFERENCE)[0][1][0]
    assert ending.whole.count("\nWinner ") == 1 and ending.whole.count("Rank") == 1


def test_prose_wraps_and_a_command_stays_whole():
    command = "hpsearch search_config=llama/8b " + "tp=[1,2] " * 9 + "pp=1"
    *prose, last = wrapped(f"{'Some words. ' * 9}To go on: {command}", 40).splitlines()
    assert last == f"  {command}" and len(prose) == 3 and max(map(len, prose)) <= 40


def test_a_log_is_wrapped_too(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "COLUMNS"}
    command = [sys.executable, Path(__file__).parents[2] / "main.py", "search_config=llama/8b", "action=plan"]
    log = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True).stdout
    assert 100 < max(map(len, log.splitlines())) <= 120
