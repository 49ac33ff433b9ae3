"""What every backend must do. A new one is tested here as soon as it is in the registry."""

import json
import subprocess
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from hpsearch.backends.base import ProductionRun
from hpsearch.backends.launch import PACKAGE_ROOT, Launch
from hpsearch.backends.local import LocalLauncher
from hpsearch.backends.registry import BACKENDS
from tests.builders import LAPTOP, job, request
from tests.processes import assert_all_end

NEEDS = {"slurm": pytest.mark.slurm, "ssh": pytest.mark.backends, "kubernetes": pytest.mark.backends}
EACH = [pytest.param(name, marks=NEEDS.get(name, ())) for name in BACKENDS]
AWKWARD = "a b $(touch ran) 'c' \"d\""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def configured(keys):
    return request("hardware=cpu", *keys, "cluster.poll_seconds=0.3", machine=LAPTOP).testbed.backend


def unreached(name):
    return configured([f"cluster.type={name}", "hosts=[a,b,c,d]", *["image=any"] * (name == "kubernetes")])


@contextmanager
def launcher_of(keys):
    with LocalLauncher() as local, configured(keys).launcher(local, print) as launcher:
        yield launcher


def of_script(text, **more):
    (folder := Path("trial").absolute()).mkdir()
    (folder / "run.sh").write_text(text)
    return Launch(script=folder / "run.sh", folder=folder, ranks=1, max_seconds=60, stall_seconds=60, **more)


@pytest.mark.parametrize("name", EACH)
@pytest.mark.parametrize(
    ("fault", "limits", "expected"),
    [
        ("none", {}, ("finished", 0, 0)),
        ("exit", {}, ("failed", 1, 3)),
        ("kill", {}, ("failed", 1, -9)),
        ("hang", {"stall_seconds": 2}, ("stalled", 0, 0)),
        ("slow", {"stall_seconds": 4, "max_seconds": 6}, ("timeout", 0, 0)),
    ],
)
def test_each_ending_is_told_apart_and_leaves_no_process(name, keys, tmp_path, fault, limits, expected):
    limits = {"max_seconds": 60, "stall_seconds": 60, "startup_seconds": 120} | limits
    launch = Launch(
        module="tests.backends.misbehave",
        folder=tmp_path,
        ranks=2,
        environment={"FAULT": fault, "PYTHONPATH": str(PACKAGE_ROOT)},
        **limits,
    )
    with launcher_of(keys) as launcher:
        ending = launcher.run(launch)
        ranks, children = zip(*(map(int, path.read_text().split()) for path in tmp_path.glob("pids*")), strict=True)
        # Orphans are the scheduler's to end. The tests' Slurm has no cgroups, and loses those of a rank that exits.
        has_orphans = name == "slurm" and fault in ("none", "exit", "kill")
        assert_all_end(ranks if has_orphans else ranks + children)
    assert (ending.reason, ending.rank, ending.exit_code) == expected
    assert "harmless" in (tmp_path / "rank1.log").read_text()
    assert BACKENDS[name].left_over(tmp_path.parent) == []


@pytest.mark.parametrize("name", EACH)
def test_a_script_learns_its_rendezvous_and_gets_its_environment_as_text(keys):
    launch = of_script('echo "$NODE_RANK|${MASTER_ADDR:?}|${MASTER_PORT:?}|$MINE"', environment={"MINE": AWKWARD})
    with launcher_of(keys) as launcher:
        assert launcher.run(launch).reason == "finished"
    node, _, port, mine = (launch.folder / "rank0.log").read_text().strip().split("|")
    assert (node, port.isdigit(), mine) == ("0", True, AWKWARD) and not list(Path().rglob("ran"))


@pytest.mark.parametrize("name", EACH)
def test_a_watcher_that_has_seen_enough_stops_the_launch(keys):
    launch = of_script("echo $$ >pid.new; mv pid.new pid; exec sleep 600")
    with launcher_of(keys) as launcher:
        assert launcher.run(launch, Path("pid").exists).reason == "stopped"
        assert_all_end([int(Path("pid").read_text())])


@pytest.mark.parametrize("name", EACH)
def test_asking_whether_a_launch_is_admitted_starts_nothing(keys):
    launch = of_script("touch ran")
    with launcher_of(keys) as launcher:
        assert launcher.admit(launch) and not launcher.can_rejoin(launch.folder)
    assert not Path("ran").exists() and not (launch.folder / "rank0.log").exists()


@pytest.mark.parametrize("name", BACKENDS)
def test_its_identity_can_be_stored_and_follows_what_a_trial_runs_in(name):
    backend = unreached(name)
    assert json.loads(json.dumps(backend.identity())) == backend.with_cluster(retries=9, max_jobs=7).identity()
    assert (backend.with_cluster(container="image").identity() != backend.identity()) == backend.is_remote


@pytest.mark.parametrize("name", BACKENDS)
def test_its_production_script_runs_the_launch_file_and_holds_no_secret(name, tmp_path):
    backend = unreached(name).with_cluster(secrets={"HF_TOKEN": "hf_s3cret"})
    launch_file = {"launch": tmp_path / AWKWARD, "script": "mine.sh", "config_name": AWKWARD}
    run = ProductionRun(hardware=job().hardware, folder=tmp_path, needs=(), time_limit=None, **launch_file)
    script = backend.production_script(run)
    assert bool(script) == bool(backend.production_file)
    if script:
        assert "mine.sh" in script.text and "hf_s3cret" not in script.text
        assert script != backend.production_script(replace(run, hardware=job(nodes=4).hardware))
        assert (
            not script.text.startswith("#!")
            or subprocess.run(["bash", "-n"], input=script.text, text=True).returncode == 0
        )
