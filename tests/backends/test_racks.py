"""Slurm's scripts ask for nodes that fast links join."""

import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from hpsearch.backends.launch import Launch
from hpsearch.backends.patience import RefusalError
from hpsearch.backends.slurm.scripts import write_trial_scripts
from hpsearch.cli import main
from hpsearch.core.errors import InputError
from tests.builders import LAPTOP, request

LOGIN_NODE = replace(LAPTOP, backends=frozenset({"Slurm"}))
RACKS = ["search_config=llama/8b", "hardware=gb200", "num_nodes=32"]
LAUNCH = Path("found/final_result/launch")


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def placement(script):
    return re.findall(r"^#SBATCH (--(?:segment|switches)\S*)", script.read_text(), re.MULTILINE)


def trial_script(asked, nodes):
    launch = Launch(
        module="any", folder=Path("trial").absolute(), ranks=nodes, nodes=nodes, max_seconds=9, stall_seconds=9
    )
    return write_trial_scripts(asked.testbed.backend.for_short_checks().cluster, launch, "job")


@pytest.mark.parametrize(
    ("key", "nodes", "options"),
    [
        *(("cluster.segment=auto", 32, ["--segment=16"]), ("cluster.segment=auto", 2, ["--segment=2"])),
        *(("cluster.segment=8", 32, ["--segment=8"]), ("cluster.segment=8", 2, ["--segment=2"])),
        *(("cluster.segment=auto", 1, []), ("cluster.segment=null", 32, [])),
        ("cluster.sbatch_args=[--switches=2@60]", 32, ["--switches=2@60"]),
        ("hardware.domain_size=4", 32, []),
    ],
)
def test_a_trial_asks_for_the_nodes_of_each_rack_that_the_plan_takes(key, nodes, options):
    assert placement(trial_script(request(*RACKS, "cluster=slurm", key), nodes)) == options


def test_the_production_script_asks_too_and_names_the_way_out():
    narrow = ["tp=1", "pp=1", "cp=1", "mbs=1", "global_batch_size=128", "logs=found"]
    assert main([*RACKS, "engine=torchtitan", *narrow]) == 0
    assert placement(LAUNCH / "train.sbatch") == ["--segment=16"]
    assert all("cluster.segment=null" in (LAUNCH / name).read_text() for name in ("train.sbatch", "README.txt"))


def test_a_segment_must_divide_the_nodes_and_should_hold_the_plans_domain():
    with pytest.raises(InputError, match=r"cluster\.segment=18 is not allowed: it must divide num_nodes=32"):
        request(*RACKS, "cluster=slurm", "cluster.segment=18")
    assert "hardware.domain_size=32" in " ".join(request(*RACKS, "cluster=slurm", "cluster.segment=8").deployment.notes)


@pytest.mark.parametrize(
    ("answer", "option"),
    [("sbatch: unrecognized option '--segment=16'", "--switches=2"), ("Invalid account", "--segment=16")],
)
def test_a_slurm_that_refuses_segments_is_asked_for_switches(answer, option, monkeypatch):
    def refuse(*command):
        assert "--test-only" in command
        raise RefusalError(answer)

    monkeypatch.setattr("hpsearch.backends.slurm.racks.call", refuse)
    asked = request(*RACKS, "cluster=slurm", machine=LOGIN_NODE)
    assert placement(trial_script(asked, 32)) == [option]
    assert ("refuses --segment" in " ".join(asked.deployment.notes)) == ("switches" in option)


@pytest.mark.slurm
def test_the_real_slurm_takes_a_job_for_a_rack():
    asked = request(*RACKS[:2], "num_nodes=2", "cluster=slurm", machine=LOGIN_NODE)
    script = trial_script(asked, 2)
    assert placement(script)
    subprocess.run(["sbatch", "--test-only", script], check=True)
