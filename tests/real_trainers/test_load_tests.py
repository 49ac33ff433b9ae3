"""Searches under traffic that time llama.cpp's real server with vLLM's real load generator."""

import json
import shlex
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from hpsearch.cli import main
from tests.builders import read_rows
from tests.models.configs import written
from tests.real_trainers import llama_cpp
from tests.real_trainers.vllms import environment_of_vllm

pytestmark = pytest.mark.trainers

SUMMARY, FAILED = Path("out/final_result/serving_summary.csv"), Path("out/final_result/serving_failed_jobs.csv")
# $1 is the port and $2 the sequences. Once it has answered 20 requests, what stands for MISHAP befalls it.
SERVER = """
{server} --model {model} --threads 1 --host 127.0.0.1 --port "$1" --parallel "$2" --ctx-size $(($2 * 256)) 2>>seen.log &
echo $! >>pids
until [ "$(grep -c 'stop processing' seen.log)" -ge 20 ]; do sleep 0.02; done
{mishap}
wait $!
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return llama_cpp.toy(tmp_path_factory.mktemp("toy") / "toy.gguf")


@pytest.fixture
def search(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = [f"{name}={value}" for name, value in environment_of_vllm(tmp_path).items()]
    generator = shlex.join(["env", *variables, sys.executable, "-m", "vllm.entrypoints.cli.main", "bench", "serve"])

    def search(*arguments, mishap=""):
        Path("serve.sh").write_text(SERVER.format(server=llama_cpp.server(), model=model, mishap=mishap))
        job = [
            f"model={written(llama_cpp.CONFIG, tmp_path)}",
            "hardware=cpu",
            "logs=out",
            "input_len=32",
            "output_len=16",
        ]
        server = [
            "run.engine=command",
            "run.command=bash serve.sh {port} {max_num_seqs}",
            f"load_generator={generator}",
        ]
        return main([*job, *server, *arguments])

    yield search
    pids = Path("pids").read_text().split()
    assert pids and not any(psutil.pid_exists(int(pid)) for pid in pids)


def test_a_rate_is_measured_confirmed_and_reported_as_the_generator_timed_it(search, capsys):
    assert search("request_rate=10", "num_requests=40", "max_num_seqs=4", "max_ttft_ms=5000", "percentile=50") == 0
    (row,) = read_rows(SUMMARY)
    assert [row[key] for key in ("Source", "Replicas", "Meets Limit")] == ["measured", "1", "True"]
    runs = [json.loads(path.read_text()) for path in Path("out/serving_logs").rglob("times.json")]
    assert len(runs) == int(row["Runs"]) > 1
    assert all(set(run["input_lens"]) == {32} and not run["failed"] for run in runs)
    medians = [1000 * np.median(run["ttfts"][5:45]) for run in runs]  # after the generator's warm-up and ours
    assert float(row["TTFT [ms]"]) == pytest.approx(max(medians), rel=1e-4)
    assert "CPUs, which say nothing about a GPU" in capsys.readouterr().out
    assert "serve.sh" in Path("out/final_result/launch/server.sh").read_text()

    started = Path("pids").read_text()
    assert search("request_rate=10", "num_requests=40", "max_num_seqs=4", "max_tpot_ms=0.0001", "action=report") == 1
    assert read_rows(SUMMARY)[0]["Held Back By"] == "max_tpot_ms" and Path("pids").read_text() == started


def test_a_healthy_server_that_closes_its_connections_fails_no_request(search):
    """llama.cpp closes one after each streamed answer, and a user's next request follows at once."""
    load = ["concurrency=4", "num_requests=400", "max_num_seqs=4", "replicas=1", "limit_search_runs=1"]
    assert search(*load) == 0 and read_rows(SUMMARY)[0]["Source"] == "measured" and not read_rows(FAILED)


def test_a_server_that_rejects_the_long_requests_of_a_trace_is_not_ranked(search):
    lines = [f"{number / 10},{500 if number % 10 == 9 else 20},8" for number in range(30)]
    Path("trace.csv").write_text("\n".join(["arrival_s,input_len,output_len", *lines]))
    config = written(llama_cpp.CONFIG | {"max_position_embeddings": 1024}, Path("longer").absolute())
    assert search("trace=trace.csv", "max_num_seqs=4", "replicas=1", f"vllm_model={config.parent}") == 1
    (row,) = read_rows(FAILED)
    assert "3 of 30 requests failed" in row["Error Message"] and not SUMMARY.exists()


@pytest.mark.parametrize(
    ("mishap", "status", "words"),
    [("kill -KILL $!", "error", "code 137"), ("kill -STOP $!", "timeout", "the server hung")],
    ids=["dies", "hangs"],
)
def test_a_server_that_fails_under_load_is_not_ranked_and_is_ended(search, mishap, status, words):
    load = ["concurrency=4", "num_requests=2000", "max_num_seqs=4", "replicas=1", "limit_search_runs=1"]
    assert search(*load, f"trials.stall_seconds={60 if status == 'timeout' else 300}", mishap=mishap) == 1
    (row,) = read_rows(FAILED)
    assert row["Status"] == status and words in row["Error Message"]
    assert Path("seen.log").read_text().count("stop processing") >= 20 and not SUMMARY.exists()
