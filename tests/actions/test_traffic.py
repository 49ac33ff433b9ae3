"""The search under traffic, from arguments to files."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from hpsearch.cli import main
from tests import toy_server
from tests.builders import read_rows
from tests.models.configs import TOYS, written

FINAL = Path("out/final_result")
SUMMARY, FAILED, SCRIPT = FINAL / "serving_summary.csv", FINAL / "serving_failed_jobs.csv", FINAL / "launch/vllm.sh"
CONTRACT = (
    "Rank,TP,PP,EP,Replicas,GPUs,Max Num Seqs,Max Num Batched Tokens,TTFT [ms],TPOT [ms],Requests per Second,"
    "Output Tokens per Second per GPU,Meets Limit,Source,Config Name,"
)
LLAMA = "search_config=llama/70b hardware=h100 logs=out input_len=1024 output_len=256 run.pp=1"
TOY = shlex.join([sys.executable, toy_server.__file__])


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(arguments):
    return main(shlex.split(arguments))


def column(name, rows):
    return [float(row[name]) for row in rows]


def on_toy(command=f"{TOY} serve {{port}}"):
    job = "search_config=llama/tiny hardware=cpu logs=out input_len=20 output_len=11 num_requests=30 run.engine=command"
    return f"{job} {shlex.quote(f'run.command={command}')} {shlex.quote(f'load_generator={TOY} drive')}"


def test_with_a_rate_row_1_is_the_cheapest_within_the_limits(capsys):
    assert run(f"{LLAMA} request_rate=20 max_ttft_ms=500 max_tpot_ms=40") == 0
    rows = read_rows(SUMMARY)
    within = [row for row in rows if row["Meets Limit"] == "True"]
    assert SUMMARY.read_text().startswith(CONTRACT) and rows[: len(within)] == within and rows[len(within) :]
    assert column("GPUs", within) == sorted(column("GPUs", within)) and int(rows[0]["Replicas"]) > 1
    assert max(column("TTFT [ms]", within)) <= 500 and max(column("TPOT [ms]", within)) <= 40
    for row in within:
        assert int(row["GPUs"]) == int(row["TP"]) * int(row["Replicas"]) and row["Source"] == "predicted"
        assert float(row["Output Tokens per Second per GPU"]) == pytest.approx(20 * 256 / int(row["GPUs"]), rel=1e-5)
    assert all(row["Held Back By"] and not row["Rank"] for row in rows[len(within) :])
    assert f"--max-num-batched-tokens {rows[0]['Max Num Batched Tokens']} " in SCRIPT.read_text()
    page = (FINAL / "report.html").read_text()
    assert all(words in page for words in ("Tokens a second for each user", "max_tpot_ms=40", "max_ttft_ms=500"))
    assert "Nothing was run" in capsys.readouterr().out
    assert sorted(path.name for path in FINAL.glob("*summary*")) == [SUMMARY.name]  # nor was training searched


@pytest.mark.parametrize("asked", ["max_tpot_ms=30", "concurrency=100 max_tpot_ms=30", "percentile=p99"])
def test_without_a_rate_row_1_has_the_most_tokens_on_each_gpu(asked):
    assert run(f"{LLAMA} {asked} max_num_batched_tokens=2048") == 0
    speeds = column("Output Tokens per Second per GPU", [row for row in read_rows(SUMMARY) if row["Rank"]])
    assert speeds[1:] and speeds == sorted(speeds, reverse=True)


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ("request_rate=5 max_tpot_ms=2", ["TP 8", "max_tpot_ms=2 holds it back"]),
        ("request_rate=5 max_ttft_ms=10", ["TP 8", "max_ttft_ms=10 holds it back"]),
        ("request_rate=200 num_nodes=1", ["throughput holds it back", "set num_nodes="]),
        ("request_rate=200 replicas=1", ["throughput holds it back", "would do"]),
    ],
)
def test_if_nothing_meets_the_limits_the_closest_is_named_with_what_holds_it_back(asked, words, capsys):
    assert run(f"{LLAMA} {asked} max_num_batched_tokens=2048") == 1
    error = " ".join(capsys.readouterr().err.split())
    assert "The closest is" in error and all(word in error for word in words), error
    assert not SCRIPT.exists() and {row["Meets Limit"] for row in read_rows(SUMMARY)} == {"False"}
    assert int(read_rows(SUMMARY)[0]["GPUs"]) < 200


def test_an_ep_that_is_no_multiple_of_tp_is_refused_with_its_reason(capsys):
    assert run("search_config=mixtral/8x7b hardware=h100 logs=out request_rate=1 run.ep=4 run.tp=8") == 1
    assert "EP 4 is not a multiple of TP 8" in capsys.readouterr().err


def test_a_long_queue_is_named_where_no_limit_forbids_it(capsys):
    assert run(f"{LLAMA} concurrency=500 max_tpot_ms=25 run.tp=4 max_num_batched_tokens=2048") == 0
    assert "To limit that, set max_ttft_ms" in capsys.readouterr().out


def test_a_burst_in_a_trace_takes_more_gpus_than_the_same_requests_spread_out():
    def gpus(gap):
        lines = (f"{number * gap},{500 + number % 7 * 200},{20 + number % 5 * 50}" for number in range(200))
        Path("trace.csv").write_text("\n".join(["arrival_s,input_len,output_len", *lines]))
        assert run(f"{LLAMA} trace=trace.csv max_ttft_ms=1000 run.tp=4 max_num_batched_tokens=8192") == 0
        return int(read_rows(SUMMARY)[0]["GPUs"])

    assert gpus(1) == 4 < gpus(0.01)


def traced(requests, gap, input_len, output_len):
    lines = (f"{number * gap},{input_len},{output_len}" for number in range(requests))
    Path("trace.csv").write_text("\n".join(["arrival_s,input_len,output_len", *lines]))
    return f"{LLAMA} trace=trace.csv run.tp=4 max_num_batched_tokens=8192"


@pytest.mark.parametrize(("gap", "is_short"), [(0.02, True), (2, False)])
def test_a_trace_that_is_over_before_the_load_settles_gets_a_warning(gap, is_short, capsys):
    assert run(f"{traced(100, gap, 100, 400)} max_tpot_ms=50") == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert ("too short to show a steady load" in printed) == is_short
    assert ("request_rate=50 input_len=100 output_len=400" in printed) == is_short


@pytest.mark.parametrize("requests", [300, 20_000])
@pytest.mark.parametrize("gap", [0, 0.0001])
def test_the_throughput_under_a_trace_is_within_the_peak_of_the_cards(requests, gap):
    assert run(f"{traced(requests, gap, 2000, 2)} max_ttft_ms=1000000") == 0
    best = read_rows(SUMMARY)[0]
    flops = float(best["Requests per Second"]) * 2000 * 2 * 68e9
    assert 0.3 < flops / int(best["GPUs"]) / 989e12 < 1


@pytest.mark.parametrize("requests", [900, 4000])
@pytest.mark.parametrize("long_ones", [[800], range(400, 800, 40)], ids=["one near the end", "several in the middle"])
def test_a_few_long_answers_do_not_lower_the_throughput_of_a_steady_trace(requests, long_ones, capsys):
    lines = (f"{number / 10},90,{4000 if number in long_ones else 20}" for number in range(requests))
    Path("trace.csv").write_text("\n".join(["arrival_s,input_len,output_len", *lines]))
    assert run(f"{LLAMA} trace=trace.csv run.tp=4 max_num_batched_tokens=8192") == 0
    assert float(read_rows(SUMMARY)[0]["Requests per Second"]) == pytest.approx(10, rel=0.03)
    assert "too short" not in " ".join(capsys.readouterr().out.split())


def test_the_static_search_and_that_of_training_keep_their_results_beside_it():
    assert run(f"{LLAMA} run_training_hp_search=false run_inference_hp_search=true") == 0
    static = (FINAL / "inference_summary.csv").read_text()
    assert run(f"{LLAMA} concurrency=4 run.tp=8 run_training_hp_search=true action=plan") == 0
    assert run(f"{LLAMA} concurrency=4 run.tp=8") == 0
    assert (FINAL / "inference_summary.csv").read_text() == static and Path("out/candidates.csv").exists()
    assert "serving_summary.csv" in SCRIPT.read_text() and list(Path("out/earlier").rglob("vllm.sh"))


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ("request_rate=1 concurrency=2", "both request_rate and concurrency"),
        ("request_rate=0", "request_rate"),
        ("request_rate=inf", "request_rate"),
        ("percentile=0.99", "in percent"),
        ("percentile=101", "percentile"),
        ("trace=absent.csv", "absent.csv"),
        ("request_rate=1 input_len=4096 output_len=256", "4,096 positions"),
        ("request_rate=1 max_model_len=8192", "4,096 positions"),
        ("request_rate=1 max_model_len=50", "a request has 80 tokens"),
        ("request_rate=1 'vllm_args=--kv-cache-dtype fp8'", "set kv_cache_dtype"),
        ("request_rate=1 run.profile=torch", "sglang, trtllm, vllm"),
        ("request_rate=1 run.engine=command 'run.command=bash serve.sh'", "{port}"),
        ("max_num_seqs=8", "needs traffic"),
        ("num_requests=8", "needs traffic"),
        ("request_rate=1 hardware=v100 kv_cache_dtype=fp8", "from Ampere on"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(asked, words, capsys):
    config = written(TOYS["llama"] | {"max_position_embeddings": 4096}, Path("toy"))
    assert run(f"model={config} hardware=h100 logs=out {asked}") == 2
    assert words in " ".join(capsys.readouterr().err.split()) and not Path("out").exists()


def test_a_measured_row_has_the_servers_times_and_a_new_limit_reuses_its_trials():
    assert run(f"{on_toy()} request_rate=3 max_tpot_ms=11") == 0
    row = read_rows(SUMMARY)[0]
    assert [row[key] for key in ("TTFT [ms]", "TPOT [ms]", "Source", "Confirmed")] == [
        "100.0",
        "10.0",
        "measured",
        "True",
    ]
    logs = sorted(Path("out").rglob("times.json"))
    assert run(f"{on_toy()} request_rate=3 max_tpot_ms=9 action=report") == 1
    assert sorted(Path("out").rglob("times.json")) == logs and read_rows(SUMMARY)[0]["Meets Limit"] == "False"
    assert run(f"{on_toy()} request_rate=4 action=report") == 2  # other traffic is another search


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ({"errors": "Too Many Requests", "output_lens": 0, "ttfts": 0, "latencies": 0}, "Too Many Requests"),
        ({"output_lens": 2}, "got 2 of its 11 tokens"),
    ],
)
def test_a_few_failed_requests_keep_a_deployment_out_of_the_ranking(answer, words, monkeypatch):
    monkeypatch.setenv("ANSWER", json.dumps(answer))
    assert run(f"{on_toy()} request_rate=3 replicas=1 max_ttft_ms=500 percentile=50") == 1
    assert words in read_rows(FAILED)[0]["Error Message"] and not SUMMARY.exists()


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("echo torch.OutOfMemoryError: CUDA out of memory.; exit 1", "oom"),
        ("exit 0", "error"),
        ("exec sleep 600", "timeout"),
    ],
)
def test_a_server_that_never_becomes_healthy_fails_its_trial(body, status):
    Path("serve.sh").write_text(body)
    stall = f"trials.stall_seconds={3 if status == 'timeout' else 300}"
    assert run(f"{on_toy('bash serve.sh {port}')} concurrency=1 limit_search_runs=1 {stall}") == 1
    assert read_rows(FAILED)[0]["Status"] == status


@pytest.mark.slurm
def test_on_slurm_a_replica_of_two_nodes_is_driven_from_the_first():
    Path("serve.sh").write_text(f'touch "up$NODE_RANK"; [ "$NODE_RANK" = 0 ] && exec {TOY} serve "$1"; exec sleep 600')
    cluster = "cluster=slurm poll_seconds=0.3 num_nodes=2 gpus_per_node=2 run.tp=2 run.pp=2 limit_search_runs=1"
    assert run(f"{on_toy('bash serve.sh {port}')} concurrency=2 {cluster}") == 0
    row = read_rows(SUMMARY)[0]
    assert (row["GPUs"], row["TPOT [ms]"], row["Source"]) == ("4", "10.0", "measured") and Path("up1").exists()


def test_without_a_load_generator_nothing_is_passed_off_as_measured(capsys):
    assert run(f"{on_toy()} concurrency=1 load_generator=absent-vllm") == 0
    assert (
        read_rows(SUMMARY)[0]["Source"] == "predicted" and "absent-vllm is not on the PATH" in capsys.readouterr().out
    )


def predicted(*rows):
    config = {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    written(config | {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}, Path("llama"))
    header = "hf_config,input_len,output_len,engine,gpu,precision,tp,concurrency,request_rate,tpot_ms"
    Path("in.csv").write_text("\n".join([header, *(f"llama/config.json,1024,128,{row}" for row in rows)]))
    assert run("action=predict layouts=in.csv output=out.csv") == 0
    return read_rows(Path("out.csv"))


def test_serving_rows_are_predicted_without_their_measured_columns():
    few, measured, many, narrow, offline, overloaded = predicted(
        *("vllm,H100,bf16,4,4,,", "vllm,H100,bf16,4,4,,999", "vllm,H100,bf16,4,64,,", "vllm,H100,fp8,4,4,,"),
        *("TensorRT-LLM,H100,fp8,4,,inf,", "sglang,H100,bf16,4,,100,"),
    )
    assert few == measured | {"tpot_ms": ""} and few["predicted_status"] == "ok"
    for key, rows in (("tpot_ms", (narrow, few, many)), ("output_tokens_per_s_per_gpu", (few, many, offline))):
        assert column(f"predicted_{key}", rows) == sorted(set(column(f"predicted_{key}", rows)))
    assert "overloaded" in overloaded["predicted_reason"] and not overloaded["predicted_ttft_ms"]


def test_a_serving_row_that_cannot_run_gets_its_reason():
    rows = predicted(
        "vllm,H100,bf16,1,4,,",
        "vllm,H100,bf16,3,4,,",
        "tgi,H100,bf16,4,4,,",
        "vllm,H100,fp6,4,4,,",
        "vllm,H100,bf16,4,,,",
    )
    assert [row["predicted_status"] for row in rows] == ["oom", *["invalid"] * 4]
    for row, words in zip(rows, ("needs", "TP 3", "engine=tgi", "precision=fp6", "concurrency"), strict=True):
        assert words in row["predicted_reason"] and not row["predicted_tpot_ms"]


def test_a_serving_row_of_an_unknown_family_says_which_one_stood_in():
    header = "gpu,family,num_layers,hidden_size,num_heads,vocab_size,input_len,output_len,concurrency"
    Path("in.csv").write_text(f"{header}\nh100,lama,2,512,8,1000,64,8,2\nh100,llama,2,512,8,1000,64,8,2\n")
    assert main(["action=predict", "layouts=in.csv", "output=out.csv"]) == 0
    unknown, known = (row["predicted_reason"] for row in read_rows(Path("out.csv")))
    assert "lama" in unknown and not known


@pytest.mark.parametrize("search", ["concurrency=4", "run_training_hp_search=false run_inference_hp_search=true"])
@pytest.mark.parametrize(("card", "is_assumed"), [("l40s", True), ("h100", False)])
def test_a_prediction_for_a_card_without_published_runs_says_so(capsys, search, card, is_assumed):
    assert main(["search_config=llama/8b", f"hardware={card}", "run.tp=1", "run.pp=1", *search.split()]) == 0
    assert ("are assumed." in capsys.readouterr().out.partition("Confidence")[2]) == is_assumed


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_launch_of_a_replica_on_several_nodes_says_so(replicas, capsys):
    assert run(f"{LLAMA.replace('run.pp=1', 'run.pp=2')} run.tp=8 request_rate=1 run.replicas={replicas}") == 0
    output = " ".join(capsys.readouterr().out.split())
    assert "A replica takes 2 nodes" in output and "CUDA_VISIBLE_DEVICES" not in output


@pytest.mark.parametrize(("changed", "is_another"), [({}, False), ({"num_hidden_layers": 40}, True)])
def test_serving_another_model_than_was_searched_gets_a_warning(changed, is_another, tmp_path, capsys):
    for name in ("searched", "served"):
        Path(name).mkdir()
    searched = written(TOYS["llama"], tmp_path / "searched")
    served = written(TOYS["llama"] | changed, tmp_path / "served")
    assert run(f"model={searched} vllm_model={served.parent} hardware=h100 concurrency=1 input_len=8 output_len=4") == 0
    assert ("do not hold for the launch file" in " ".join(capsys.readouterr().out.split())) == is_another
