"""Slurm's jobs, with stand-ins for its commands. tests/backends/test_slurm.py has a real Slurm."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from hpsearch.actions.trials import engine_for
from hpsearch.backends.slurm.client import JobState
from hpsearch.backends.slurm.cluster import SlurmCluster
from hpsearch.backends.slurm.jobs import JobLauncher
from hpsearch.backends.slurm.scripts import JOB_SCRIPT
from hpsearch.cli import main
from hpsearch.core.trial import Order, Source, Status
from tests.builders import layout, request
from tests.stand_in import on_script

ONE_LAYOUT = ["tp=2", "pp=1", "cp=1", "mbs=1", "zero=1", "run_inference_hp_search=false"]
STAND_INS = {
    "scontrol": "#!/bin/bash\necho n1",
    "srun": '#!/bin/bash\nwhile [[ $1 = -* ]]; do shift; done\nSLURM_PROCID=0 exec "$@"',
    "torchrun": f"#!{sys.executable} -S\nimport json, sys\nprint(json.dumps(sys.argv[1:]))",
}


@pytest.fixture
def run_job(tmp_path):
    """Runs a job's script as its first node would."""
    (tools := tmp_path / "bin").mkdir()
    for name, text in STAND_INS.items():
        (tools / name).write_text(text)
        (tools / name).chmod(0o755)
    environment = {"PATH": f"{tools}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n1"}

    def run(script, submitted_in=tmp_path):
        given = environment | {"SLURM_SUBMIT_DIR": str(submitted_in)}
        return subprocess.run(["bash", script], cwd=submitted_in, env=given, capture_output=True, text=True)

    return run


def test_a_preempted_job_is_waited_for_and_only_its_last_attempt_is_timed(run_job, monkeypatch):
    body = (
        "if [ -e once ]; then yes step_time: 1 | head -n 7; else touch once; yes step_time: 9 | head -n 4; exit 1; fi"
    )
    folder, commands = Path("trial").absolute(), []
    states = [("RUNNING", 0), ("PREEMPTED", 0), ("PENDING", 1), ("PENDING", 1), ("RUNNING", 1), ("COMPLETED", 1)]

    def find_job(name):
        state, restarts = states.pop(0)
        if state == "RUNNING":
            run_job(folder / JOB_SCRIPT)
        return JobState("7", state, "None", restarts, 1)

    monkeypatch.setattr("hpsearch.backends.slurm.client.find_job", find_job)
    monkeypatch.setattr("hpsearch.backends.slurm.client.call", lambda command, *_, **__: commands.append(command) or "")
    asked = request(*on_script(body))
    with JobLauncher(SlurmCluster(poll_seconds=0.01), print) as launcher:
        outcome = engine_for(asked.job, asked.testbed, Source.MEASURED, launcher, Path("cache")).run(
            Order(layout()), None, folder
        )
    assert (states, commands) == ([], ["sbatch"])
    assert (outcome.status, set(outcome.step_times), outcome.steps_run) == (Status.OK, {1}, 7)


def test_data_arguments_that_are_added_to_megatron_sh_reach_the_job_of_train_sbatch(run_job):
    assert main(["search_config=llama/8b", "hardware=h100", "num_nodes=1", *ONE_LAYOUT, "engine=megatron"]) == 0
    script = Path("results/llama/8b/final_result/launch/megatron.sh")
    script.write_text(script.read_text().replace('    "$@"', '    --data-path corpus \\\n    "$@"'))
    assert json.loads(run_job(script.with_name("train.sbatch")).stdout)[-2:] == ["--data-path", "corpus"]


@pytest.mark.parametrize("way", ["submitted in the clone", "searched in the clone", "named in the search"])
@pytest.mark.parametrize(
    ("trainer", "program"), [("megatron", "pretrain_gpt.py"), ("bridge", "scripts/training/run_recipe.py")]
)
def test_the_printed_launch_command_finds_the_trainers_clone(run_job, tmp_path, capsys, trainer, program, way):
    clone = tmp_path if way == "searched in the clone" else tmp_path / "clone"
    (clone / program).parent.mkdir(parents=True, exist_ok=True)
    (clone / program).touch()
    (tmp_path / "bin/torchrun").write_text('#!/bin/bash\nfor word; do [[ $word != *.py ]] || realpath -e "$word"; done')
    search = ["search_config=llama/8b", "hardware=h100", "num_nodes=2", *ONE_LAYOUT, "engine=megatron"]
    search += [f"production.trainer={trainer}"]
    assert main(search) == 0
    printed = capsys.readouterr().out
    if way == "named in the search":
        advice = re.search(r"Kubernetes, search with (.*?)\. ", printed)[1]
        assert main([*search, *shlex.split(advice.replace("DIR", str(clone)))]) == 0
        printed = capsys.readouterr().out
    (elsewhere := tmp_path / "elsewhere").mkdir()
    script = re.search(r"(?m)^ +sbatch (\S+)$", printed)[1]
    done = run_job(script, {"submitted in the clone": clone, "searched in the clone": elsewhere}.get(way, tmp_path))
    assert done.stdout.strip() == str(clone / program), done.stderr


def test_gpus_per_task_gets_a_note_on_its_translation():
    def notes(*keys):
        return " ".join(request("search_config=llama/8b", "hardware=h100", "cluster=slurm", *keys).deployment.notes)

    assert "gpus_per_task" in notes("cluster.gpus_per_task=1") and "gpus_per_task" not in notes()
