"""Searches on the real two-node Slurm of scripts/with_slurm.sh."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from hpsearch.cli import main
from hpsearch.config.machine import detect_machine
from tests.backends.pyxis import use_pyxis_stand_in
from tests.builders import request, train
from tests.processes import wait_until
from tests.stand_in import FOLDER, LAUNCH, STEADY, all_text, failed, on_script, ranked

pytestmark = pytest.mark.slurm

ROOT = Path(__file__).parents[2]
SLURM = ["cluster=slurm", "cluster.poll_seconds=0.3"]
TOY = train(num_nodes=2, num_layers=2, hidden_size=32, vocab_size=128, seq_length=16, max_steps_per_run=30)
STALL = "trials.stall_seconds=10"  # a healthy job must print within this, and srun is slow on a busy machine
# Its first attempt prints slow steps and waits to be disturbed.
DISTURBED = f"""
[ $NODE_RANK = 1 ] || exit 0
echo $SLURM_JOB_ID >>attempts
if [ $(wc -l <attempts) = 1 ]; then yes step_time: 9 | head -n 3; touch waiting; sleep 600; fi
{STEADY}
"""


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def live_jobs():
    return slurm("squeue", "--noheader", "--format=%i").split()


def slurms_file(name):
    return (Path(os.environ["SLURM_CONF"]).parent / name).read_text()


def daemon(name):
    return int(slurms_file(f"{name}.pid"))


def completed_jobs():
    """Each one's name and nodes, from Slurm's log. squeue forgets a job minutes after it ends."""
    return re.findall(r" Name=(\S+) .* NodeList=(\S+) ", slurms_file("completed.log"))


@contextmanager
def controller(arguments, before=()):
    command = [*before, sys.executable, ROOT / "main.py", *arguments, *SLURM]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process, code=0):
    output = process.communicate(timeout=240)[0]
    assert process.returncode == code and "Traceback" not in output, output
    return output


@pytest.fixture(autouse=True)
def empty_folder_and_queue(tmp_path, monkeypatch):
    folder = tmp_path / "a b $(c) 'd'"
    folder.mkdir()
    monkeypatch.chdir(folder)
    yield
    slurm("scancel", "--user=root")
    wait_until(lambda: not live_jobs())


def test_the_built_in_engine_searches_tp_and_pp_across_both_nodes():
    space = train(gpus_per_node=2, global_batch_size=4, micro_batch_sizes=2, act_ckpt_layers=0, zero_stages=0)
    grids = train(tensor_parallel_sizes=2, pipeline_parallel_sizes=[1, 2], virtual_pipeline_sizes=1)
    earlier = len(completed_jobs())
    assert main(["hardware=cpu", "strategy=grid", *SLURM, *TOY, *space, *grids, *train(limit_search_runs=4)]) == 0
    assert {(row["TP"], row["PP"], row["DP"], row["Source"]) for row in ranked(2)} == {
        ("2", "2", "1", "measured"),
        ("2", "1", "2", "measured"),
    }
    assert sorted((name.rpartition("-")[0], nodes) for name, nodes in completed_jobs()[earlier:]) == sorted(
        (f"hpsearch-{row['Config Name']}{rerun}", "n[1-2]") for row in ranked(2) for rerun in ("", "_run2")
    )


@pytest.mark.parametrize(("cap", "most"), [("null", "20.00"), (3, "5.000")])
def test_the_most_that_it_can_cost_is_said_before_any_job(capsys, cap, most):
    limits = {"limit_search_runs": 10, "max_minutes_per_run": 30, "max_gpu_hours": cap}
    assert main([*on_script(STEADY, nodes=2, ranks=2, mbs=[1], **limits), *SLURM]) == 0
    before_jobs = capsys.readouterr().out.partition("0.010 s a step")[0]
    assert f"At most {most} core-hours, retries aside: 10 trials, each on 4 cores for up to 30 minutes" in before_jobs


def test_a_mistyped_partition_leaves_earlier_results_untouched(capsys):
    search = [*on_script(STEADY, mbs=[1], limit_search_runs=1), *SLURM]
    assert main([*search, "partition=main"]) == 0
    before = {path: path.read_bytes() for path in FOLDER.rglob("*") if path.is_file()}
    assert main([*search, "partition=mian"]) == 1
    assert "--partition=mian" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in FOLDER.rglob("*") if path.is_file()} == before


def test_the_example_is_searched_and_its_winner_trains_from_the_sbatch_file_with_the_users_edits():
    command = f"engine.command={{python}} {ROOT / 'examples/train.py'} --mbs {{mbs}}"
    assert main([*on_script("", command, nodes=2, mbs=[6]), *SLURM, *TOY]) == 0
    script, launch_file = LAUNCH / "train.sbatch", LAUNCH / "command.sh"
    launch_file.write_text(launch_file.read_text().replace("set -e\n", "set -e\necho my own line\n"))
    slurm("sbatch", "--wait", "--output=production.log", script, "--steps", "3")
    output = Path("production.log").read_text()
    assert "layout: dp=2 mbs=6" in output and output.count("step_time") == 3 and "my own line" in output
    launch_file.write_text(launch_file.read_text().replace("mbs6", "mbs3"))  # as a later search would
    assert subprocess.run(["sbatch", "--wait", "--output=replaced.log", script], capture_output=True).returncode == 1
    assert "A later search has replaced command.sh" in Path("replaced.log").read_text()


@pytest.mark.parametrize(
    ("asked", "keys"),
    [
        ("--gres=gpu:2", ["num_nodes=2"]),
        ("--nodes=1-2 --gres=gpu:2", ["num_nodes=2"]),
        ("--ntasks=4 --ntasks-per-node=2", []),
        ("--ntasks=4 --gres=gpu:2", []),
        ("--nodes=2 --tasks-per-node=2", []),
        ("--gpus=4 --gpus-per-node=2", []),
    ],
)
def test_a_users_script_is_launched_on_the_nodes_that_it_was_searched_for(asked, keys, capsys):
    Path("pretrain_gpt.py").write_text("import os\nprint(os.environ['SLURM_JOB_NUM_NODES'], file=open('nodes', 'a'))")
    Path("job.sh").write_text(
        f"#!/bin/bash\n#SBATCH {asked} --wait\nsrun {sys.executable} pretrain_gpt.py --num-layers 2 --hidden-size 64 "
        "--num-attention-heads 2 --seq-length 32 --max-position-embeddings 32 --vocab-size 256 --bf16 "
        "--global-batch-size 64 --micro-batch-size 1\n"
    )
    assert main(["from_job=job.sh", "hardware=h100", "logs=out", "mbs=16", *keys]) == 0
    output = capsys.readouterr().out
    assert "on 2 nodes of 2 x H100" in output
    subprocess.run(re.search(r"(?m)^Launch .*\n +(.*)", output)[1], shell=True, check=True)
    assert set(Path("nodes").read_text().split()) == {"2"}


def test_megatron_is_found_in_the_clone_from_which_its_job_is_submitted():
    assert main(["search_config=llama/tiny", "hardware=cpu", "gpus_per_node=1", "engine=megatron", "logs=out"]) == 0
    script = Path("out/final_result/launch/train.sbatch").absolute()
    (clone := Path("my clone")).mkdir()
    (clone / "pretrain_gpt.py").write_text("import sys; print('started with', *sys.argv[-2:])")
    subprocess.run(["sbatch", "--wait", "--output=train.log", script, "--train-iters", "3"], cwd=clone, check=True)
    assert "started with --train-iters 3" in (clone / "train.log").read_text()


def test_every_setting_reaches_the_job_and_text_adds_nothing_to_its_header():
    body = f"""
    scontrol show job $SLURM_JOB_ID >job
    printf '%s|' "$@" "$FROM_SETUP" "$NOTE" "$MY_TOKEN" $CUDA_VISIBLE_DEVICES >seen
    env; {STEADY}
    """
    text = "a\n#SBATCH --nodes=2\n#PBS -l nodes=2\n$(touch pwned)"
    settings = ["cluster.partition=urgent", "cluster.account=lab", "cluster.mem=1G", "cluster.time_limit=0:30:00"]
    settings += ["cluster.gpus_per_node=null", "cluster.gpus_per_task=8", "cluster.srun_args=['--comment mine']"]
    settings += ["cluster.setup=['export FROM_SETUP=${USER:-x}set']", f"cluster.environment.NOTE={text}"]
    settings += ["cluster.environment.MY_TOKEN=very-secret", f"engine.command=bash trainer.sh '{text}'"]
    assert main([*on_script(body, *settings, ranks=2, mbs=[1]), *SLURM, "hardware=auto"]) == 0
    assert Path("seen").read_text() == f"{text}|{os.environ.get('USER', 'x')}set|{text}|very-secret|0,1|"
    job = Path("job").read_text()
    for setting in ("Partition=urgent", "Account=lab", "MinMemoryNode=1G", "TimeLimit=00:30:00", "NumNodes=1 ", "=NO "):
        assert setting in job, job
    assert ranked()[0]["Device"] == "H100 80GB"
    assert "very-secret" not in all_text(FOLDER) and not Path("pwned").exists()
    assert "on nodes n1 " in subprocess.getoutput(f"MY_TOKEN=1 sbatch --test-only {LAUNCH}/train.sbatch")


def test_srun_takes_the_cpus_that_the_job_asks_for():
    """The job has its whole node, and a step that asks for nothing would get all four CPUs."""
    body = f"scontrol show step $SLURM_JOB_ID.$SLURM_STEP_ID | grep -o ' CPUs=[0-9]*' >>cpus; {STEADY}"
    assert main([*on_script(body, "cluster.sbatch_args=[--cpus-per-task=3]", mbs=[1]), *SLURM]) == 0
    slurm("sbatch", "--wait", "--output=/dev/null", LAUNCH / "train.sbatch")
    assert Path("cpus").read_text().split() == ["CPUs=3"] * 3


def test_a_step_is_not_held_to_the_cpus_of_one_of_its_allocations_tasks():
    body = f"scontrol show step $SLURM_JOB_ID.$SLURM_STEP_ID | grep -o ' CPUs=[0-9]*' >cpus; {STEADY}"
    salloc = ["env", "SRUN_CPUS_PER_TASK=1", "salloc", "--ntasks-per-node=4", "--cpus-per-task=1"]
    with controller(on_script(body, "cluster.exclusive=false", mbs=[1]), before=salloc) as process:
        finish(process)
    assert Path("cpus").read_text().split() == ["CPUs=4"]


def test_our_variables_and_the_users_win_over_an_images(tmp_path, monkeypatch):
    names = ["NCCL_IB_HCA", "MY_TOKEN", "MASTER_PORT", "HPSEARCH_MBS", "THEIRS", "LEFT_ALONE"]
    use_pyxis_stand_in(tmp_path, monkeypatch, dict.fromkeys(names, "image"))
    for name, value in {"MY_TOKEN": "very-secret", "THEIRS": "host", "LEFT_ALONE": "host"}.items():
        monkeypatch.setenv(name, value)
    settings = ["training_container=some/image", "cluster.environment={NCCL_IB_HCA:mlx5,MY_TOKEN:very-secret}"]
    settings += ["cluster.srun_args=['--container-env THEIRS']"]
    body = f"echo ${' $'.join(names)} >>seen; {STEADY}"
    assert main([*on_script(body, *settings, mbs=[1]), *SLURM]) == 0
    slurm("sbatch", "--wait", "--output=/dev/null", LAUNCH / "train.sbatch")
    assert re.fullmatch(r"(mlx5 very-secret \d+ 1 host image\n){3}", Path("seen").read_text())
    assert "very-secret" not in all_text(FOLDER)


def test_inside_an_allocation_trials_are_steps_and_a_hang_ends_only_its_own():
    body = f"echo $SLURM_JOB_ID >>jobs; if [ $HPSEARCH_MBS = 1 ]; then sleep 600; fi; {STEADY}; {STEADY}; sleep 600"
    arguments = on_script(body, STALL, nodes=2, mbs=(1, 2, 3))
    with controller(arguments, before=["salloc", "--nodes=2", "--exclusive"]) as process:
        assert "steps of this allocation" in finish(process)
    assert len(jobs := Path("jobs").read_text().split()) == 2 * 5 and len(set(jobs)) == 1
    assert [row["MBS"] for row in ranked(2)] == ["2", "3"] and failed(2)[0]["Status"] == "timeout"


def test_faults_are_told_apart_and_only_those_of_unknown_cause_get_a_second_run():
    body = f"""
    [ $NODE_RANK = 1 ] && echo $HPSEARCH_MBS >>runs
    case $HPSEARCH_MBS.$NODE_RANK in
        1.1) echo 'torch.OutOfMemoryError: CUDA out of memory.'; exit 1;;
        2.1) echo 'RuntimeError: an illegal memory access'; exit 1;;
        3.*) sleep 600;;
        4.*) while true; do echo busy; sleep 0.2; done;;
        6.1) {STEADY};;
        6.0) ;;
        *) sleep 600;;
    esac
    """
    limits = [STALL, *train(max_minutes_per_run=0.25)]
    assert main([*on_script(body, *limits, nodes=2, mbs=(6, 4, 3, 2)), *SLURM]) == 0
    assert main([*on_script(body, *limits, nodes=2, mbs=(6, 4, 3, 2, 1)), *SLURM]) == 0
    faults = {row["MBS"]: (row["Status"], row["Error Message"]) for row in failed(2)}
    assert faults["1"][0] == "oom" and faults["2"][0] == "error" and "node 1" in faults["2"][1]
    assert "illegal memory access" in faults["2"][1]
    assert faults["3"][0] == faults["4"][0] == "timeout"
    assert "no progress" in faults["3"][1] and "max_minutes_per_run" in faults["4"][1]
    assert sorted(Path("runs").read_text().split()) == list("12233466") and not live_jobs()


def cancel():
    slurm("scancel", *live_jobs())


def preempt():
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wait", "--wrap=sleep 1")


def kill_a_node():
    os.kill(daemon("n2"), signal.SIGKILL)
    wait_until(lambda: "down" in slurm("sinfo", "--noheader", "--nodes=n2", "--format=%t"))
    slurm("slurmd", "-N", "n2")


@pytest.mark.parametrize("disturb", [cancel, preempt, kill_a_node])
def test_what_is_not_the_layouts_fault_is_retried_and_only_the_last_attempt_counts(disturb):
    with controller(on_script(DISTURBED, nodes=2, mbs=[1])) as process:
        wait_until(Path("waiting").exists)
        disturb()
        finish(process)
    assert [(row["Time per Step"], row["Timed Steps"]) for row in ranked(2)] == [("0.01", "12")]
    assert len(Path("attempts").read_text().split()) == 3


def test_retries_are_bounded():
    body = "echo >>attempts; scancel $SLURM_JOB_ID; sleep 600"
    assert main([*on_script(body, "cluster.retries=1", mbs=[1]), *SLURM]) == 1
    assert Path("attempts").read_text() == "\n\n" and "someone else cancelled" in failed()[0]["Error Message"]


def test_a_killed_controller_rejoins_its_jobs_and_repeats_no_trial():
    body = f"echo $HPSEARCH_MBS >>runs; [ $(wc -l <runs) -le 2 ] || until [ -e go ]; do sleep 0.1; done; {STEADY}"
    arguments = on_script(body, "cluster.max_jobs=2", mbs=(1, 2, 3, 4, 6))
    with controller(arguments) as first:
        wait_until(lambda: Path("runs").exists() and len(Path("runs").read_text().split()) == 4)
        assert main([*arguments, *SLURM]) == 2  # the first still lives
        first.kill()
    assert len(live_jobs()) == 2
    with controller(arguments) as second:
        while "Rejoined" not in (line := second.stdout.readline()):
            assert line
        Path("go").touch()
        finish(second)
    assert sorted(Path("runs").read_text().split()) == list("1122346")  # the best two run again
    assert [(row["MBS"], row["Runs"]) for row in ranked()] == list(zip("12346", "22111", strict=True))


def test_a_job_that_ended_while_no_controller_lived_is_not_run_again():
    arguments = on_script(f"echo >>runs; until [ -e go ]; do sleep 0.1; done; {STEADY}", mbs=[1])
    with controller(arguments):
        wait_until(Path("runs").exists)
    Path("go").touch()
    wait_until(lambda: not live_jobs())
    assert main([*arguments, *SLURM]) == 0
    assert Path("runs").read_text() == "\n" * 2 and [row["Runs"] for row in ranked()] == ["2"]


def test_a_different_search_cancels_the_jobs_that_a_killed_one_left():
    with controller(on_script("touch waiting; sleep 600", mbs=[1])):
        wait_until(Path("waiting").exists)
    assert main([*on_script(STEADY, mbs=[2]), *SLURM]) == 0
    wait_until(lambda: not live_jobs(), seconds=20)


def test_ctrl_c_cancels_our_jobs_and_no_others():
    theirs = slurm("sbatch", "--parsable", "--job-name=hpsearch-theirs", "--output=/dev/null", "--wrap=sleep 600")
    with controller(on_script("touch waiting; sleep 600", "cluster.max_jobs=3", mbs=(1, 2, 3, 4))) as process:
        wait_until(lambda: Path("waiting").exists() and len(live_jobs()) == 4)
        process.send_signal(signal.SIGINT)
        finish(process, 130)
    wait_until(lambda: live_jobs() == [theirs], seconds=20)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("cluster.partition=nowhere", "Invalid partition name specified"),
        ("cluster.constraint=nothing", "Invalid feature specification"),
        ("cluster.partition=short", "will never start a job: Partition"),
        ("cluster.setup=['module load nothing']", "module: command not found"),
        ("training_container=some/image", "unrecognized option '--container-image=some/image'"),
    ],
)
def test_a_refusal_stops_the_search_in_slurms_own_words_and_blames_no_layout(setting, words, capsys):
    assert main([*on_script(STEADY, setting), *SLURM]) == 1
    assert words in capsys.readouterr().err
    wait_until(lambda: not live_jobs(), seconds=20)
    if "Invalid" in words:  # these are found before anything is written
        assert not FOLDER.exists()
    else:
        assert "user_attrs" not in (FOLDER / "trials.journal").read_text().splitlines()[-1]


def test_a_scheduler_that_is_silent_for_a_minute_is_ridden_out():
    body = f"echo $HPSEARCH_MBS >>runs; until [ -e go ]; do sleep 0.1; done; {STEADY}"
    with controller(on_script(body)) as process:
        wait_until(Path("runs").exists)
        os.kill(daemon("slurmctld"), signal.SIGSTOP)
        try:
            Path("go").touch()
            time.sleep(60)
        finally:
            os.kill(daemon("slurmctld"), signal.SIGCONT)
        finish(process)
    assert sorted(Path("runs").read_text().split()) == list("1122") and [row["Runs"] for row in ranked()] == ["2", "2"]


def test_a_submission_whose_answer_is_lost_is_not_made_twice(monkeypatch, tmp_path):
    real = slurm("which", "sbatch")
    wrapper = tmp_path / "sbatch"
    wrapper.write_text(f'#!/bin/sh\n{real} "$@"; echo "Socket timed out on send/recv operation" >&2; exit 1')
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert main([*on_script(f"echo >>runs; {STEADY}", mbs=[1]), *SLURM]) == 0
    assert Path("runs").read_text() == "\n" * 2 and ranked()[0]["Runs"] == "2"


def test_a_login_node_learns_the_card_from_slurm():
    asked = request("search_config=gpt3/7b", "cluster=bcm", machine=detect_machine())
    assert asked.job.hardware.device.name == "H100 80GB"


def test_a_login_node_learns_of_mig_slices_from_slurm(capsys):
    on_slices = [*SLURM, "cluster.partition=mig", "cluster.sbatch_args=[--gres=gpu:nvidia_a100_3g.39gb:1]"]
    hardware = request(*on_slices, machine=detect_machine()).job.hardware
    assert (hardware.world_size, hardware.device.name, hardware.device.memory_gb) == (1, "A100 MIG 3g.39gb", 39)
    assert main(["search_config=gpt3/7b", *on_slices]) == 2 and "NCCL does not work" in capsys.readouterr().err
    assert main([*SLURM, "cluster.partition=mig"]) == 2 and "A100 80GB or A100 MIG" in capsys.readouterr().err


def test_the_toy_takes_the_gpus_that_a_node_has_and_stops_where_torch_sees_none(capsys):
    assert main(["cluster.environment={CUDA_VISIBLE_DEVICES:''}", *SLURM]) == 1
    said = capsys.readouterr()
    assert "1 node of 2 x" in said.out and "No trial can run" in said.err and "torch sees no GPU" in said.err
