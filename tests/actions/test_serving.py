"""The inference search, from arguments to files. Most trials run a stand-in benchmark: a few lines of bash."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from hpsearch import api
from hpsearch.cli import main
from tests.builders import read_rows, train
from tests.models.configs import TOYS, written
from tests.stand_in import FOLDER, LAUNCH, STEADY, on_script

SUMMARY, FAILED = (FOLDER / f"final_result/inference_{name}.csv" for name in ("summary", "failed_jobs"))
TRAINING = FOLDER / "final_result/final_summary_1nodes.csv"
ONLY = ["run_training_hp_search=false", "run_inference_hp_search=true"]
ORIGINAL_COLUMNS = "TP,PP,BS,Latency [ms],Throughput per GPU [samples/sec/gpu],"
# 20 ms and 1 for each prompt, of which TP saves a quarter.
BENCHMARK = """echo "tp$HPSEARCH_TP pp$HPSEARCH_PP bs$HPSEARCH_BS" >>ran
for step in 1 2 3 4 5 6 7 8; do
    echo "latency_ms: $(((20 + HPSEARCH_BS) * (5 - HPSEARCH_TP) / 4)) first_token_ms: 7 step: $step"
done"""


def infer(**settings):
    benchmark = ("input_len", "output_len", "batch_sizes", "beam_width", "topk")
    sections = {key: "benchmark" if key in benchmark else "run" for key in settings}
    return [f"search_config.inference_settings.{sections[key]}.{key}={value}" for key, value in settings.items()]


def on_benchmark(body=BENCHMARK, **settings):
    Path("bench.sh").write_text(body)
    sizes = {"tensor_parallel_sizes": 1, "pipeline_parallel_sizes": 1, "batch_sizes": [4, 16], "max_latency_ms": 500}
    usual = infer(engine="command", command="bash bench.sh", profile="torch", **sizes | settings)
    return ["hardware=cpu", "run_inference_hp_search=true", *usual]


def layouts(rows):
    return [tuple(int(row[knob]) for knob in ("TP", "PP", "BS")) for row in rows]


def arguments_of(script, *more, **environment):
    """Those that it gives to vllm."""
    stand_in('printf "%s\\n" "$@"')
    done = subprocess.run([script, *more], capture_output=True, text=True, check=True, env=os.environ | environment)
    return done.stdout.splitlines()


def stand_in(body):
    Path("bin/vllm").write_text(f"#!/usr/bin/env bash\n{body}")
    Path("bin/vllm").chmod(0o755)


@pytest.fixture(autouse=True)
def own_programs_first(empty_folder_without_gpus, tmp_path, monkeypatch):
    Path("bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")


def test_the_built_in_engine_measures_real_ranks_and_a_report_runs_nothing():
    sizes = infer(batch_sizes=2, input_len=64, output_len=3, max_latency_ms="null")
    arguments = [*ONLY, "hardware=cpu", "strategy=grid", *sizes, *train(gpus_per_node=2, max_steps_per_run=12)]
    arguments += [*train(limit_search_runs=3), *infer(top_n=3)]
    assert main(arguments) == 0
    rows = read_rows(SUMMARY)
    assert sorted(layouts(rows)) == [(1, 1, 2), (1, 2, 2), (2, 1, 2)]
    for row in rows:
        assert row["Source"] == "measured" and 0 < float(row["Time to First Token [ms]"]) < float(row["Latency [ms]"])
        assert float(row["Peak Memory GiB"]) == pytest.approx(float(row["Predicted Peak Memory GiB"]), rel=0.1)
    before = SUMMARY.read_bytes()
    SUMMARY.unlink()
    assert main([*arguments, "action=report"]) == 0
    assert SUMMARY.read_bytes() == before and not TRAINING.exists()


@pytest.mark.slurm
def test_on_slurm_a_replica_takes_only_the_nodes_that_it_needs():
    sizes = infer(tensor_parallel_sizes=2, pipeline_parallel_sizes=[1, 2], batch_sizes=2, max_latency_ms="null")
    cluster = ["hardware=cpu", "cluster=slurm", "cluster.poll_seconds=0.3", *train(num_nodes=2, gpus_per_node=2)]
    assert main([*ONLY, *cluster, *sizes, *infer(output_len=3), *train(max_steps_per_run=20, limit_search_runs=2)]) == 0
    rows = read_rows(SUMMARY)
    assert {(row["PP"], row["Nodes"], row["Source"]) for row in rows} == {
        ("1", "1", "measured"),
        ("2", "2", "measured"),
    }
    for row in rows:
        script = (FOLDER / "inference_logs" / row["Config Name"] / "job.sbatch").read_text()
        assert f"#SBATCH --nodes={row['Nodes']}\n" in script


def test_rows_that_meet_the_limit_are_ranked_by_throughput_per_gpu():
    space = on_benchmark(tensor_parallel_sizes=[1, 2], batch_sizes=[4, 28, 44], max_latency_ms=50)
    assert main([*ONLY, *space, "strategy=grid", *infer(input_len=1, output_len=2)]) == 0
    rows = read_rows(SUMMARY)
    assert SUMMARY.read_text().startswith(ORIGINAL_COLUMNS) and list(rows[0])[-3] == "Source"
    ranked = [row for row in rows if row["Rank"]]
    assert layouts(ranked) == [(1, 1, 28), (2, 1, 44), (2, 1, 28), (1, 1, 4), (2, 1, 4)]
    assert [row["Frontier"] for row in ranked] == ["True", "False", "True", "True", "True"]
    assert [float(value) for value in list(rows[0].values())[3:5]] == pytest.approx([48, 28 / 0.048], rel=1e-5)
    assert (rows[0]["Time to First Token [ms]"], rows[0]["Time per Token [ms]"]) == ("7.0", "41.0")
    assert all(row["Meets Limit"] == "False" and float(row["Latency [ms]"]) > 50 for row in rows[len(ranked) :])
    words = " ".join(arguments_of(LAUNCH / "vllm.sh", "my $(model)", "--port=1"))
    assert words.startswith("serve my $(model) --tensor-parallel-size 1 --pipeline-parallel-size 1 --dtype float32")
    assert "--max-num-seqs 28" in words and words.endswith("--port=1")


def test_a_search_resumes_and_another_length_reuses_nothing():
    for more, trials in ((train(limit_search_runs=1), 1), ([], 4), ([], 4), (infer(output_len=9), 8)):
        assert main([*ONLY, *on_benchmark(), *more]) == 0
        assert len(Path("ran").read_text().splitlines()) == trials
    assert list(FOLDER.glob("earlier/*/final_result/launch/vllm.sh"))


def test_if_none_meets_the_limit_the_closest_is_named_and_no_winner_is_left(capsys):
    assert main([*ONLY, *on_benchmark()]) == 0
    assert main([*ONLY, *on_benchmark(max_latency_ms=5)]) == 1
    assert "The closest is TP 1, PP 1 and batch 4, which takes 24.00 ms" in capsys.readouterr().err
    assert {row["Rank"] for row in read_rows(SUMMARY)} == {""} and not (LAUNCH / "vllm.sh").exists()


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ("echo 'CUDA out of memory'; exit 1", "oom"),
        ("echo 'layout: bs=8'", "error"),
        ("echo 'latency_ms: nan'", "error"),
    ],
)
def test_a_batch_that_fails_is_not_ranked(fault, status):
    assert main([*ONLY, *on_benchmark(f"if [ $HPSEARCH_BS = 16 ]; then {fault}; fi\n{BENCHMARK}")]) == 0
    assert layouts(read_rows(SUMMARY)) == [(1, 1, 4)]
    assert [(row["BS"], row["Status"]) for row in read_rows(FAILED)] == [("16", status)]


def test_a_failure_of_either_search_leaves_the_results_of_the_other(capsys):
    assert main([*on_script(STEADY, mbs=[1]), *on_benchmark("exit 3")]) == 1
    assert "Inference: Every trial failed" in capsys.readouterr().err
    assert TRAINING.exists() and (LAUNCH / "command.sh").exists() and not SUMMARY.exists()

    assert main([*on_script("exit 3", mbs=[1]), *on_benchmark()]) == 1
    assert SUMMARY.exists() and not TRAINING.exists() and [path.name for path in LAUNCH.iterdir()] == ["vllm.sh"]

    assert main(on_script(STEADY, mbs=[1])) == 0
    assert TRAINING.exists() and SUMMARY.exists() and (LAUNCH / "vllm.sh").exists()


def test_a_training_command_is_never_run_as_a_latency_benchmark(capsys):
    assert main(on_script(f"echo >>ran; {STEADY}", mbs=[1])) == 0
    assert capsys.readouterr().out.count("add run_inference_hp_search=true") == 1
    assert Path("ran").read_text() == "\n" * 2 and not SUMMARY.exists()


def test_unless_it_is_asked_for_it_submits_no_job_and_needs_settings(capsys, monkeypatch):
    monkeypatch.setattr("hpsearch.backends.slurm.Slurm.is_installed", lambda *_: True)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    assert main(["search_config=gpt3/7b", "hardware=a100", "cluster=slurm", "run_training_hp_search=false"]) == 2
    assert "would submit jobs" in capsys.readouterr().err
    assert main(["search_config=gpt3/5b", "run_training_hp_search=false"]) == 2
    assert "run_inference_hp_search=true" in capsys.readouterr().err
    assert not Path("results").exists()


def test_the_api_returns_the_training_winner():
    arguments = [*on_script(STEADY), *on_benchmark()]
    assert api.search("gpt3/tiny", dict(argument.split("=", 1) for argument in arguments)).mbs == 1
    assert layouts(read_rows(SUMMARY))[0] == (1, 1, 16)


@pytest.mark.parametrize(("preset", "has_script"), [("gpt3/7b", True), ("t5/11b", False), ("mixtral/8x7b", True)])
def test_without_the_hardware_every_row_says_that_it_is_predicted(capsys, preset, has_script):
    assert main([*ONLY, f"search_config={preset}", *infer(max_latency_ms=2000)]) == 0
    final = Path("results", preset, "final_result")
    rows = read_rows(final / "inference_summary.csv")
    assert {(row["Source"], row["Timed Batches"]) for row in rows} == {("predicted", "0")}
    assert float(rows[0]["Latency [ms]"]) <= 2000 and "Nothing was run" in capsys.readouterr().out
    assert (final / "launch/vllm.sh").exists() == has_script


def test_vllm_gets_the_best_row_whose_tp_divides_its_vocabulary(capsys):
    shape = train(num_layers=30, hidden_size=12288, num_heads=96, vocab_size=151552, num_nodes=3)
    sizes = infer(tensor_parallel_sizes=[6, 8], pipeline_parallel_sizes=4, batch_sizes=8, gpus_per_node=12)
    assert main([*ONLY, "search_config=gpt3/175b", *shape, *sizes, *infer(tensor_parallel_sizes=[3, 6, 4])]) == 0
    assert "Row 1 is passed over: TP 3 does not divide the vocabulary" in capsys.readouterr().out
    script = Path("results/gpt3/175b/final_result/launch/vllm.sh")
    assert "VLLM_PP_LAYER_PARTITION=7,8,8,7" in script.read_text()
    first, second = (" ".join(arguments_of(script, "model", NODE_RANK=rank)) for rank in "01")
    assert "--nnodes 2 --node-rank 0" in first and "--tensor-parallel-size 4" in first
    assert "--headless" in second and "--headless" not in first


def test_vllm_is_timed_by_the_file_that_its_benchmark_writes_and_served_as_it_was_timed():
    config = written(TOYS["llama"] | {"vocab_size": 32000, "max_position_embeddings": 80}, Path("model"))
    stand_in(
        f"""echo "$@" >given; echo 'Avg latency: 9.0 seconds'
        while [ "$1" != --output-json ]; do shift; done
        echo '{json.dumps({"latencies": [0.3, 0.11, 0.1, 0.12, 0.1, 0.11]})}' >"$2" """
    )
    sizes = infer(
        tensor_parallel_sizes=2, pipeline_parallel_sizes=1, batch_sizes=4, beam_width=16, vllm_args="--seed 1"
    )
    job = ["search_config=hf/auto", "hardware=cpu", *train(hf_config=config, logs=FOLDER)]
    assert main([*ONLY, *job, *sizes, *infer(engine="vllm")]) == 0
    (row,) = read_rows(SUMMARY)
    assert (row["Latency [ms]"], row["Time to First Token [ms]"], row["Peak Memory GiB"]) == ("108.0", "", "")
    timed, (_, model, *served) = Path("given").read_text(), arguments_of(LAUNCH / "vllm.sh")
    assert timed.startswith(f"bench latency --model {model} ") and model == str(Path("model").absolute())
    assert "--batch-size 4 --n 16" in timed and "--use-beam-search" in timed
    assert timed.rstrip().endswith(" ".join(served)) and "--max-num-seqs 64" in timed and served[-2:] == ["--seed", "1"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (infer(data_type="bf16"), ["run.data_type=bf16", "fp32"]),
        (infer(engine="command"), ["needs run.command"]),
        (infer(command="bench"), ["only with", "run.engine=command"]),
        (infer(engine="command", command="bench {mbs}"), ["run.command has {mbs}", "{bs}"]),
        (infer(engine="vllm"), ["run.vllm_model"]),
        (["search_config=t5/11b", *infer(engine="vllm")], ["vLLM has no t5"]),
        (infer(vllm_args="--tensor_parallel_size=2"), ["--tensor-parallel-size", "the search sets that"]),
        (infer(vllm_args="--tensor-parallel 2"), ["--tensor-parallel-size", "the search sets that"]),
        (infer(profile="nemo"), ["run.profile=nemo", "vllm"]),
        (infer(beam_width=1000) + train(vocab_size=100), ["beam_width=1000", "100 tokens"]),
        (["search_config=bert/4b", *ONLY], ["bert generates no text"]),
        (["action=report", *ONLY], ["no inference trials"]),
    ],
)
def test_bad_input_stops_both_searches_before_anything_is_written(capsys, arguments, words):
    assert main(["run_inference_hp_search=true", *arguments]) == 2
    message = capsys.readouterr().err
    assert all(word in message for word in words), message
    assert not Path("results").exists()


def test_where_nothing_is_run_the_speeds_are_those_of_the_server_that_gets_a_script(capsys):
    sizes = infer(max_latency_ms=4000, input_len=1024, output_len=128)
    assert main([*ONLY, "search_config=llama/70b", "hardware=h100", *sizes]) == 0
    assert "predicted, for vLLM" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "changes"), [("other.json", {}), ("config.json", {"num_layers": 9})])
def test_vllm_is_given_no_folder_that_holds_another_model(name, changes):
    config = written(TOYS["llama"] | {"max_position_embeddings": 80}, Path("model")).rename(Path("model", name))
    assert (
        main([*ONLY, "search_config=hf/auto", "hardware=a100", *train(hf_config=config, logs=FOLDER, **changes)]) == 0
    )
    assert arguments_of(LAUNCH / "vllm.sh", "mine")[:2] == ["serve", "mine"]


def test_the_page_and_the_script_say_that_a_ranking_is_unfinished_and_go_with_its_winner():
    page = LAUNCH.parent / "report.html"
    assert main([*ONLY, *on_benchmark(), *train(limit_search_runs=1)]) == 0
    assert "unfinished" in page.read_text() and "unfinished" in (LAUNCH / "vllm.sh").read_text()
    assert main([*ONLY, *on_benchmark("./missing")]) == 1
    assert not page.exists() and list(FOLDER.glob("earlier/*/final_result/report.html"))


LONG = [*ONLY, "hardware=a100", *train(logs=FOLDER), *infer(input_len=4096, output_len=256, batch_sizes=1)]
TOO_LONG = "the model has 4,096 positions and input_len + output_len is 4,352"
UNSURE = "cannot tell whether this model admits more than 4,096"


def with_positions(positions, folder="model", **more):
    return written(TOYS["llama"] | {"vocab_size": 32000, "max_position_embeddings": positions} | more, Path(folder))


def test_vllm_is_refused_a_request_that_is_longer_than_the_models_positions(capsys):
    arguments = [*LONG, "search_config=hf/auto", *train(hf_config=with_positions(4096))]
    assert main([*arguments, *infer(engine="vllm")]) == 2
    assert TOO_LONG in capsys.readouterr().err
    for action in ("plan", "search"):
        assert main([*arguments, f"action={action}"]) == 0
        assert TOO_LONG in capsys.readouterr().out and not (LAUNCH / "vllm.sh").exists()


def test_the_positions_are_those_of_the_model_that_vllm_is_given(capsys):
    arguments = [*LONG, "search_config=hf/auto", *train(hf_config=with_positions(4096))]
    stretched = with_positions(4096, "stretched", rope_scaling={"type": "linear", "factor": 2})
    assert main([*arguments, *infer(vllm_model=stretched.parent.absolute())]) == 0
    # With the space, this test's name in a printed path does not match.
    assert " positions" not in capsys.readouterr().out and "4352" in arguments_of(LAUNCH / "vllm.sh")


def test_a_presets_position_table_is_a_limit_and_its_rotary_length_only_a_warning(capsys):
    assert main([*LONG, "search_config=gpt3/5b", *train(seq_length=4096)]) == 0
    assert TOO_LONG in capsys.readouterr().out and not (LAUNCH / "vllm.sh").exists()
    assert main([*LONG, "search_config=llama/2_7b"]) == 0
    output = capsys.readouterr().out
    assert UNSURE in output and "model=PATH" in output and "4,096" in (LAUNCH / "vllm.sh").read_text()


@pytest.mark.parametrize("traffic", [[], ["concurrency=2", "run.tp=1", "run.pp=1"]])
@pytest.mark.parametrize(("positions", "warns"), [(32768, False), (4096, True)])
def test_a_checkpoint_that_cannot_be_read_is_named_and_the_given_config_says_when_to_warn(
    traffic, positions, warns, capsys
):
    arguments = [*LONG, *traffic, "search_config=hf/auto", *train(hf_config=with_positions(positions), seq_length=1024)]
    assert main([*arguments, *infer(vllm_model="/only/on/the/nodes")]) == 0
    output = capsys.readouterr().out
    assert "vllm_model=/only/on/the/nodes cannot be read here" in output
    assert (UNSURE in output) == ("cannot tell whether" in output) == warns and (LAUNCH / "vllm.sh").exists()
