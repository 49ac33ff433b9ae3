"""engine=command on this machine, with the faults of real trainers."""

import json
import shlex
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from hpsearch import api
from hpsearch.cli import main
from tests.builders import read_rows, train
from tests.processes import assert_all_end
from tests.stand_in import FOLDER, LAUNCH, STEADY, all_text, failed, on_script, ranked

EXAMPLE = Path(__file__).parents[2] / "examples/train.py"
AWKWARD = [
    "two words",
    "it's",
    '"q"',
    "$(touch pwned)",
    "`touch pwned`",
    "a\n#SBATCH --nodes=9",
    "007",
    "*",
    "",
    "${HOME}",
]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.mark.slow
def test_the_example_is_searched_end_to_end_and_its_launch_file_trains():
    command = shlex.join(["{python}", str(EXAMPLE), "--mbs", "{mbs}", "--checkpointed", "{act_ckpt_layers}"])
    job = train(
        gpus_per_node=2, num_layers=2, hidden_size=32, seq_length=16, global_batch_size=16, max_steps_per_run=30
    )
    space = train(micro_batch_sizes=[1, 8], act_ckpt_layers=1)
    engine = ["engine=command", f"engine.command={command}", "engine.knobs=[mbs,act_ckpt_layers]"]
    assert main(["hardware=cpu", "strategy=grid", *engine, *job, *space]) == 0
    assert {(row["MBS"], row["DP"], row["Source"]) for row in ranked()} == {
        ("1", "2", "measured"),
        ("8", "2", "measured"),
    }
    output = subprocess.run([LAUNCH / "command.sh", "--steps", "2"], capture_output=True, text=True, check=True).stdout
    assert f"layout: dp=2 mbs={ranked()[0]['MBS']}" in output and output.count("step_time") == 2


def test_the_fastest_wins_in_any_order_and_one_that_leaves_no_headroom_does_not():
    body = """
    case $HPSEARCH_MBS in 1) t=4 m=1;; 2) t=1020ms m=70;; 3) t=3s m=1;; 4) t=2 m=1;; 6) t=1.00 m=79;; esac
    echo "step_time: 30"
    for _ in 1 2 3 4 5 6; do echo "an error that is harmless; step_time: $t"; echo "peak_memory_gib: $m"; done
    """
    assert main(on_script(body, "hardware.memory_gb=80", mbs=(1, 2, 3, 4, 6))) == 0
    assert [(row["MBS"], row["Time per Step"]) for row in ranked()][:2] == [("2", "1.02"), ("4", "2.0")]
    assert ranked()[0]["Peak Memory GiB"] == "70.0"
    assert [(row["MBS"], row["Status"], row["Time per Step"]) for row in failed()] == [("6", "no_headroom", "1.0")]
    best = api.load_best(FOLDER)
    assert (best.mbs, best.step_time, best.source, best.stage_layers) == (2, 1.02, "measured", (4,))


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("echo 'torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB'; exit 1", "oom", "2 GiB"),
        ("echo 'RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED'; exit 1", "oom", "CUBLAS"),
        ("echo 'XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory'; exit 1", "oom", "Xla"),
        ("echo '[rank1]: torch.OutOfMemoryError: CUDA out of memory.'; sleep 600", "oom", "rank1"),
        ("echo 'slurmstepd: error: Detected 1 oom_kill event in StepId=1.0'; exit 1", "host_oom", "oom_kill"),
        ("echo 'RuntimeError: CUDA error: an illegal memory access'; echo bye; exit 1", "error", "illegal memory"),
        ("echo 'ValueError: broken'; sleep 600", "timeout", "broken"),
        ("echo step_time: 9; echo step_time: 1", "error", "warming up"),
        ("for _ in 1 2 3 4 5 6 7; do echo 'step_time: 0.001 skipped'; done", "error", "skipped"),
        ("yes 'step_time: 950 us' | head", "error", "step_time_pattern"),
        ("echo nothing", "error", "step_time_pattern"),
        ("for _ in 1 2 3 4 5 6 7; do echo 'step_time: 0'; done", "error", "no positive number"),
        (f"echo 'layout: world_size=4 mbs=1'; {STEADY}", "error", "world_size=6, but it ran world_size=4"),
        (f"{STEADY}; exit 3", "error", "code 3"),
    ],
)
@pytest.mark.slow
def test_each_fault_is_named_and_costs_only_its_trial(fault, status, words):
    body = f"if [ $HPSEARCH_MBS = 1 ]; then {fault}\nelse {STEADY}; fi"
    stall = "trials.stall_seconds=" + ("2" if status == "timeout" else "60")
    assert main(on_script(body, stall, ranks=6)) == 0
    assert [row["MBS"] for row in ranked()] == ["2"]
    ((row),) = failed()
    assert (row["MBS"], row["Status"]) == ("1", status) and words in row["Error Message"]


def test_it_is_stopped_once_enough_steps_are_timed_and_leaves_no_process():
    body = "setsid sleep 600 & echo $$ $! >>pids; while true; do echo step_time: 0.05; sleep 0.05; done"
    body = f"if [ $HPSEARCH_MBS = 2 ]; then yes step_time: 0.01 | head -1000; exit; fi; {body}"  # the first is long
    assert main(on_script(body, max_steps_per_run=1000, limit_search_runs=2)) == 0
    assert ranked()[1]["MBS"] == "1" and int(ranked()[1]["Timed Steps"]) < 100
    assert_all_end([int(pid) for pid in Path("pids").read_text().split()])


@pytest.mark.slow
def test_a_first_step_that_every_rank_prints_is_not_a_steady_run():
    body = """
    step() { sleep $1; for _ in 1 2 3 4 5 6 7 8; do echo step_time: $1; done; }
    step 0.9; sleep 1.5; while true; do step 0.2; done
    """
    assert main(on_script(body, ranks=8, mbs=[1])) == 0
    assert ranked()[0]["Time per Step"] == "0.2"


def test_the_plainest_layout_is_tried_before_the_search_gives_up():
    body = f"[ $HPSEARCH_TP$HPSEARCH_PP$HPSEARCH_MBS = 111 ] || exit 1; {STEADY}"
    knobs = "engine.knobs=[tp,pp,mbs]"
    assert main(on_script(body, knobs, "strategy=guided", ranks=2, mbs=(1, 2, 3, 4, 6, 12))) == 0


def test_a_port_clash_is_retried_on_another_port_a_bounded_number_of_times():
    body = f"""
    echo $MASTER_PORT >>ports$HPSEARCH_MBS
    if [ $HPSEARCH_MBS = 2 ] || [ $(wc -l <ports1) = 1 ]; then echo 'Address already in use'; exit 1; fi
    {STEADY}
    """
    assert main(on_script(body)) == 0
    assert [row["MBS"] for row in ranked()] == ["1"] and "port was in use" in failed()[0]["Error Message"]
    assert [len(Path(name).read_text().split()) for name in ("ports1", "ports2")] == [3, 3]
    assert len(set(Path("ports2").read_text().split())) > 1


def test_a_network_fault_is_retried_and_any_other_crash_casts_doubt_on_row_1(capsys):
    body = f"""
    echo >>runs$HPSEARCH_MBS
    if [ $HPSEARCH_MBS = 1 ]; then echo 'ValueError: no'; exit 1; fi
    [ $(wc -l <runs2) -ge 2 ] || {{ echo 'DistBackendError: NCCL error: there was a network error'; exit 1; }}
    {STEADY}
    """
    assert main(on_script(body)) == 0
    assert [row["MBS"] for row in ranked()] == ["2"] and Path("runs1").read_text() == "\n"
    files = [(LAUNCH / "command.sh").read_text(), (LAUNCH.parent / "report.html").read_text()]
    assert all("trials.retry_failed=true" in text for text in (capsys.readouterr().out, *files))


def test_a_timeout_runs_again_once_it_has_more_time():
    body = f"echo >>runs; [ $(wc -l <runs) -gt 1 ] || sleep 600; {STEADY}"
    for minutes, code, runs in ((0.05, 1, 1), (0.05, 1, 1), (1, 0, 3)):
        assert main(on_script(body, mbs=[1], max_minutes_per_run=minutes)) == code
        assert Path("runs").read_text() == "\n" * runs


def test_a_knob_that_the_command_seems_not_to_take_gets_a_warning(capsys):
    arguments = on_script("", "engine.command=train --mbs {mbs}", "engine.knobs=[tp,mbs]", "action=plan")
    assert main(arguments) == 0 and "no placeholder for tp." in capsys.readouterr().out


def test_a_report_of_another_job_says_what_differs(capsys):
    assert main(arguments := on_script(STEADY, mbs=[1])) == 0
    assert main([*arguments, *train(seq_length=64), "action=report"]) == 2
    assert "differs in model.seq_length." in capsys.readouterr().err


def test_every_knob_arrives_and_only_those_that_it_has_are_searched():
    body = f'echo "$@ $HPSEARCH_TP $HPSEARCH_PP $HPSEARCH_DP $HPSEARCH_MBS $HPSEARCH_ACT_CKPT_LAYERS" >>seen; {STEADY}'
    words = "{tp} {pp} {dp} {mbs} {act_ckpt_layers} {gbs}"
    more = [f"engine.command=bash trainer.sh {words}", "engine.knobs=[tp,pp,mbs,act_ckpt_layers]"]
    assert main(on_script(body, *more, ranks=2, mbs=[3], act_ckpt_layers=[0, 1], num_layers=3)) == 0
    layouts = [" ".join(row[knob] for knob in ("TP", "PP", "DP", "MBS", "Act Ckpt Layers")) for row in ranked()]
    runs = [
        f"{layout} 24 {layout}" for layout, row in zip(layouts, ranked(), strict=True) for _ in range(int(row["Runs"]))
    ]
    assert sorted(Path("seen").read_text().splitlines()) == sorted(runs)
    assert {(row["TP"], row["PP"], row["ZeRO Stage"]) for row in ranked()} == {("1", "1", "0"), ("2", "1", "0")}
    assert any("cannot split 3 layers" in row["Reason"] for row in read_rows(FOLDER / "candidates.csv"))


def test_text_reaches_the_trial_and_the_launch_file_unchanged():
    Path("show.py").write_text(
        "import json, os, sys\njson.dump([sys.argv[1:], os.environ.get('NOTE')], open('seen', 'w'))\n"
        "print('step_time: 1\\n' * 7)"
    )
    overrides = dict(argument.split("=", 1) for argument in on_script("", mbs=[1]))
    overrides |= {"engine.command": [sys.executable, "show.py", *AWKWARD, "--a={mbs} {{tp}}"]}
    api.search("gpt3/tiny", overrides | {"cluster.environment": {"NOTE": AWKWARD[3]}, "base_results_dir": "a $(b) 'c'"})
    assert json.loads(Path("seen").read_text()) == [[*AWKWARD, "--a=1 {tp}"], AWKWARD[3]]
    subprocess.run([Path("a $(b) 'c'/gpt3/tiny/final_result/launch/command.sh"), "more"], check=True)
    assert json.loads(Path("seen").read_text())[0] == [*AWKWARD, "--a=1 {tp}", "more"]
    assert not Path("pwned").exists()


def test_a_changed_script_reuses_nothing_and_deletes_nothing():
    assert main(on_script(STEADY, mbs=[1])) == 0
    assert main(on_script("echo ran >>runs; echo 'ValueError: =1+1'; exit 1", mbs=[1])) == 1
    assert Path("runs").exists() and not LAUNCH.exists()
    assert list(FOLDER.glob("earlier/*/final_result/launch/command.sh"))
    assert main(on_script(STEADY, mbs=[1])) == 0
    assert ranked()[0]["Runs"] == "2"


def test_a_script_without_a_suffix_is_recognised_inside_a_shells_text():
    Path("train").write_text(f"#!/bin/bash\n{STEADY}")
    arguments = on_script("", "engine.command=bash -c 'true; bash train'", mbs=[1])
    assert main(arguments) == 0
    Path("train").write_text(f"#!/bin/bash\n{STEADY.replace('0.0', '0.')}")
    assert main(arguments) == 0 and ranked()[0]["Time per Step"] == "0.1"


def test_a_program_that_is_not_found_ends_the_search_and_blames_no_layout(capsys):
    assert main(arguments := on_script("echo >>runs; ./trainer")) == 1
    assert "./trainer: No such file" in capsys.readouterr().err and Path("runs").read_text() == "\n"
    Path("trainer").write_text(STEADY)
    Path("trainer").chmod(0o755)
    assert main(arguments) == 0 and len(ranked()) == 2


def test_no_secret_lands_in_a_script_a_log_or_a_result(monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "inherited-secret")
    body = f"""
    [ "$WANDB_API_KEY" = given-secret ] || [ ${{#WANDB_API_KEY}} = 0 ] && echo "key: $WANDB_API_KEY $HF_TOKEN"
    if [ $HPSEARCH_MBS = 1 ]; then echo "ValueError: $WANDB_API_KEY"; exit 1; fi; {STEADY}
    """
    assert main(on_script(body, "cluster.environment.WANDB_API_KEY=given-secret")) == 0
    written = all_text(FOLDER) + capsys.readouterr().out
    assert "key: ************ ****************" in written and "-secret" not in written


def test_a_trial_that_prints_a_flood_does_not_fill_the_controllers_memory():
    body = f"head -c 150M /dev/zero | tr '\\0' x; echo; yes 'a line of no interest' | head -c 50M; echo; {STEADY}"
    tracemalloc.start()
    try:
        assert main(on_script(body, mbs=[1])) == 0
        assert tracemalloc.get_traced_memory()[1] < 100 * 2**20
    finally:
        tracemalloc.stop()
    assert ranked()[0]["Time per Step"] == "0.01"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["engine=command"], ["needs engine.command"]),
        (["engine.command=python a.py"], ["only with engine=command"]),
        (["engine=command", "engine.command=a {mbz}"], ["{mbz}", "Did you mean {mbs}"]),
        (["engine=command", "engine.command=a && b"], ["without a shell"]),
        (["engine=command", "engine.command=a", "engine.knobs=[tp,mbz]"], ["mbz", "mbs"]),
        (["engine=command", "engine.command=a", *train(zero_stages=[0, 1])], ["zero_stage", "engine.knobs"]),
        (["engine=command", "engine.command=a", "engine.step_time_pattern=took ("], ["regular expression"]),
        (["engine=command", "engine.command=a", "engine.step_time_pattern=took"], ["group"]),
        (["engine=command", "engine.command=a", "trials.mode=trace"], ["engine=torch"]),
        (["engine=command", "engine.command=a --hf-token abcdefgh12345"], ["hf-token", "cluster.environment"]),
        (["cluster.setup=['export WANDB_API_KEY=abcdefgh12345']"], ["WANDB_API_KEY"]),
        (["cluster=slurm", "cluster.partition=a\n#SBATCH --nodes=9"], ["cluster.partition", "one word"]),
        (["cluster=slurm", "cluster.account=a --nodes=9"], ["cluster.account", "one word"]),
        (["cluster=slurm", "cluster.sbatch_args=['--comment=a -N9']"], ["sbatch_args", "one word"]),
        (["cluster=slurm", "cluster.srun_args=[--nodes=9]"], ["--nodes=9"]),
        (["cluster=slurm", "cluster.time_limit=soon"], ["0:30:00"]),
        (["cluster=slurm", "base_results_dir=100%"], ["%"]),
        (["engine=megatron", "engine.path=nowhere"], ["nowhere", "no such folder"]),
        (["engine=megatron", "trials.mode=full"], ["engine.path"]),
        (["engine=torchtitan"], ["no flavor"]),
        (["production.trainer=megatron", "production.command=python a.py --save $CKPT"], ["$CKPT", "oc.env"]),
        (["production.trainer=megatron", "production.command=MY_TOKEN=abcdefgh12345 python a.py"], ["MY_TOKEN"]),
        (["production.trainer=megatron", "production.command=a.py --uri ftp://me:abcdefgh12345@x/"], ["key or token"]),
        (["production.trainer=nemo", "production.command=python a.py model.optim.name=sgd"], ["sgd"]),
        (["engine=command", "engine.command=a", r"engine.step_time_pattern=at (?P<step>\d+)"], ["group"]),
        (["production.command=python a.py"], ["production.trainer"]),
        (["production.trainer=megatron", "production.command=bash run.sh"], ["Python script"]),
        (["production.trainer=deepspeed", "production.config=nowhere.json"], ["nowhere.json"]),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(capsys, arguments, words):
    assert main(arguments) == 2
    message = capsys.readouterr().err
    assert all(word in message for word in words) and "abcdefgh12345" not in message, message
    assert list(Path().iterdir()) == []
