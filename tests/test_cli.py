"""The command, from arguments to files and exit codes."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
import yaml

from hpsearch.cli import main
from tests.builders import folder_of, read_rows, request, train
from tests.processes import assert_all_end, wait_until

MAIN = str(Path(__file__).parents[1] / "main.py")
TOY = [
    "run_inference_hp_search=false",
    *train(gpus_per_node=2, num_layers=2, hidden_size=32, vocab_size=128, seq_length=16, global_batch_size=4),
]
GRID = [
    *TOY,
    "strategy=grid",
    *train(micro_batch_sizes=[1, 2], act_ckpt_layers=[0, 1], zero_stages=0, max_steps_per_run=10),
]
FOLDER = Path("results/gpt3/tiny")
SUMMARY = FOLDER / "final_result/final_summary_1nodes.csv"
FAILED = FOLDER / "final_result/failed_jobs_1nodes.csv"
OPTIMAL = FOLDER / "final_result/optimal_config_tiny_1nodes.yaml"
CONTRACT = (
    "Rank,Model Name,Model Size,Seq Length,TP,PP,DP,VP,CP,EP,MBS,Act Ckpt Layers,ZeRO Stage,Num Layers,Hidden Size,"
    "FFN Hidden Size,GBS,Nodes,GPUs per Node,Time per Step,Samples per Second,Tokens per Second,Model TFLOPS / GPU,"
    "Model TFLOPS Aggregate,MFU,Peak Memory GiB,Days to Train,Source,Config Name"
)


pytestmark = pytest.mark.usefixtures("empty_folder_without_gpus")


@pytest.fixture(scope="module")
def finished_grid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grid")
    subprocess.run([sys.executable, MAIN, *GRID], cwd=folder, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
    return folder


@pytest.fixture
def searched(finished_grid, tmp_path):
    shutil.copytree(finished_grid, tmp_path, dirs_exist_ok=True)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_grid_measures_every_kind_of_layout_and_ranks_it(searched):
    rows = read_rows(SUMMARY)
    assert SUMMARY.read_text().startswith(CONTRACT)
    assert {(row["TP"], row["PP"], row["DP"]) for row in rows} == {("2", "1", "1"), ("1", "2", "1"), ("1", "1", "2")}
    assert {(row["MBS"], row["Act Ckpt Layers"]) for row in rows} == {("1", "0"), ("1", "1"), ("2", "0"), ("2", "1")}
    assert {(row["Source"], row["MFU"]) for row in rows} == {("measured", "")}
    times = [float(row["Time per Step"]) for row in rows]
    assert times == sorted(times) and len(rows) == 12
    assert all((FOLDER / "training_logs" / row["Config Name"] / "rank1.log").exists() for row in rows)
    assert yaml.safe_load(OPTIMAL.read_text())["evidence"]["config_name"] == rows[0]["Config Name"]
    assert yaml.safe_load((FOLDER / "base_cfg.yaml").read_text())["num_parameters"] == 30080
    assert [path.name for path in Path().iterdir()] == ["results"]


def test_timed_trials_never_run_at_the_same_time(searched):
    spans = [
        [(logs / name).stat().st_mtime for name in ("spec.json", "rank1.json")]
        for logs in FOLDER.glob("training_logs/*")
    ]
    assert len(spans) == 12
    assert all(ended <= begun for (_, ended), (begun, _) in pairwise(sorted(spans)))


@pytest.mark.parametrize("again", [[], ["action=report"]])
def test_stored_trials_give_the_same_files_without_running(searched, finished_grid, again):
    before = contents(FOLDER)
    for name in ("launch/train.sbatch", "report.html", ".training.html"):  # they say where the launch files are
        path = FOLDER / "final_result" / name
        before[path] = before[path].replace(bytes(finished_grid), bytes(Path.cwd()))
    SUMMARY.unlink()
    assert main([*GRID, *again]) == 0
    assert contents(FOLDER) == before


def test_weaker_evidence_moves_the_measurements_aside_and_says_what_it_is(searched, capsys):
    measured = SUMMARY.read_bytes()
    other_size = SUMMARY.with_name("final_summary_4nodes.csv")
    other_size.write_text("kept")
    assert main([*GRID, "trials.mode=trace", *train(output_top_n=3)]) == 0
    assert [row["Source"] for row in read_rows(SUMMARY)] == ["traced"] * 3
    (moved,) = FOLDER.glob("earlier/*/final_result/final_summary_1nodes.csv")
    assert moved.read_bytes() == measured and other_size.read_text() == "kept"
    output = capsys.readouterr().out
    assert "earlier" in output and "No time was measured" in output


@pytest.mark.slow
def test_one_device_ranks_layouts_for_any_node_count_from_the_same_slices(capsys):
    job = [*TOY, *train(global_batch_size=16, micro_batch_sizes=1, tensor_parallel_sizes=[1, 2], max_steps_per_run=10)]
    for nodes in (2, 4):
        assert main([*job, *train(num_nodes=nodes)]) == 0
        rows = read_rows(SUMMARY.with_name(f"final_summary_{nodes}nodes.csv"))
        assert {(row["Source"], row["Nodes"]) for row in rows} == {("profiled", str(nodes))}
        assert all(row["Time per Step"] != row["Predicted Time per Step"] for row in rows)
    output = capsys.readouterr().out
    assert output.count("ms a layer") == 2 and "No layout was run whole" in output


@pytest.mark.parametrize(("zero_stage", "reductions"), [(0, 1), (2, 2)])
@pytest.mark.slow
def test_a_profile_shows_that_only_zero_2_reduces_gradients_for_every_micro_batch(zero_stage, reductions):
    assert main([*TOY, "action=profile", f"layout=dp2_mbs1_zero{zero_stage}"]) == 0
    (trace,) = FOLDER.glob("profiles/*/rank1.trace.json")
    names = [event["name"] for event in json.loads(trace.read_text())["traceEvents"]]
    assert names.count("FSDP::post_backward_reduce (transformer.h.0)") == reductions
    assert not (FOLDER / "final_result").exists()


def test_a_ranking_that_a_limit_cut_short_says_so(capsys):
    assert main([*GRID, *train(limit_search_runs=1)]) == 0
    assert "unfinished" in capsys.readouterr().out


def test_a_plan_never_touches_the_final_result(searched):
    before = contents(FOLDER / "final_result")
    assert main(["action=plan", *train(seq_length=32)]) == 0
    assert contents(FOLDER / "final_result") == before
    assert list(FOLDER.glob("earlier/*/candidates.csv"))


@pytest.mark.parametrize(
    ("change", "cause", "statuses"),
    [
        (train(max_minutes_per_run=0.0001, seq_length=8, limit_search_runs=2), "Every trial failed", ["timeout"] * 2),
        (train(tensor_parallel_sizes=3), "does not divide the 2 GPUs", []),
        (train(gpu_memory_gb=0.00001), "No layout fits in memory", []),
    ],
)
def test_without_a_winner_no_earlier_one_looks_current(searched, capsys, change, cause, statuses):
    assert main([*GRID, *change]) == 1
    assert cause in capsys.readouterr().err
    assert not SUMMARY.exists() and not OPTIMAL.exists()
    assert list(FOLDER.glob("earlier/*/final_result/optimal_config*"))
    assert [row["Status"] for row in read_rows(FAILED)] == statuses
    assert read_rows(FOLDER / "candidates.csv")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["search_config=gpt4/7b"], ["gpt4/7b", "gpt3, ", "llama"]),
        (["search_config=gpt3/huge"], ["gpt3/huge", "gpt3/175b"]),
        (["search_config=gpt3/0b"], ["model_size_in_b", "greater than 0"]),
        (["hardware=a1000"], ["hardware=a1000", "Did you mean a100"]),
        (["hardware="], ["hardware=", "h100"]),
        (["layout=tp2"], ["layout", "action=explain"]),
        (["action=predict", "hardware=h100"], ["hardware is not allowed"]),
        (["hardware.memory=3"], ["hardware.memory", "memory_gb"]),
        (["strategy=best"], ["strategy=best", "'guided'"]),
        (["engine=other"], ["engine=other", "torch"]),
        (["trials.num_nodes=2"], ["search_config.train_settings.num_nodes"]),
        (["gpt3/7b"], ["key=value"]),
        (["action=report"], ["no stored trials"]),
        (["search_config=gpt3/7b", "trials.mode=full"], ["no GPU"]),
        (train(num_nodes=0), ["num_nodes=0", "greater than or equal to 1"]),
        (train(num_nodes="true"), ["num_nodes=true", "number"]),
        (train(num_node=2), ["num_node is not a known key", "num_nodes"]),
        (train(micro_batch_sizes="[1,"), ["micro_batch_sizes"]),
        (train(micro_batch_sizes="[1,-2]"), ["micro_batch_sizes=-2"]),
        (train(memory_headroom="nan"), ["memory_headroom=nan"]),
        (train(num_heads=5), ["num_heads=5", "hidden_size=128"]),
        (train(precision="bf16"), ["precision=bf16", "fp32"]),
        (train(logs="${nowhere}"), ["nowhere"]),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(capsys, arguments, words):
    assert main(arguments) == 2
    message = capsys.readouterr().err
    assert all(word in message for word in words), message
    assert list(Path().iterdir()) == []


def test_a_search_is_refused_where_the_lock_cannot_be_taken(capsys, monkeypatch):
    def unsupported(file, how):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", unsupported)
    assert main([]) == 2
    assert "gpt3/tiny/.lock: Function not implemented" in capsys.readouterr().err
    assert [path.name for path in Path().rglob("*") if path.is_file()] == [".lock"]


def test_a_second_search_on_the_same_folder_is_refused(capsys):
    with folder_of(request()).locked():
        assert main([]) == 2
    assert "Another hpsearch" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("blow", "exit_code"), [(signal.SIGINT, 130), pytest.param(signal.SIGKILL, -9, marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_an_interrupted_search_leaves_no_rank_and_resumes(blow, exit_code):
    arguments = [*GRID, *train(limit_search_runs=3)]
    with subprocess.Popen([sys.executable, MAIN, *arguments], stderr=subprocess.PIPE, text=True) as controller:
        wait_until(
            lambda: (
                len(list(FOLDER.glob("training_logs/*/heartbeat"))) and len(list(FOLDER.glob("training_logs/*"))) > 1
            )
        )
        family = psutil.Process(controller.pid).children(recursive=True)
        controller.send_signal(blow)
        assert "Traceback" not in controller.stderr.read()
    assert controller.returncode == exit_code
    assert_all_end([process.pid for process in family])
    first = min(FOLDER.glob("training_logs/*/rank0.json"), key=lambda path: path.stat().st_mtime)
    report = first.read_bytes()

    assert main(arguments) == 0
    assert len(read_rows(SUMMARY)) == 3 and first.read_bytes() == report


def test_without_its_packages_main_says_what_to_run():
    bare = subprocess.run([sys.executable, "-S", MAIN], capture_output=True, text=True)
    assert bare.returncode == 2
    assert "pip install -e ." in bare.stderr and "Traceback" not in bare.stderr
