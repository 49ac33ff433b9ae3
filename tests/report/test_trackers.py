"""The real clients: Weights & Biases offline, and MLflow on SQLite."""

import json
import socket
from pathlib import Path

import pytest

from hpsearch.cli import main
from hpsearch.report import trackers
from tests.stand_in import FOLDER, STEADY, all_text, on_script, ranked

BODY = f"echo peak_memory_gib: 2; {STEADY}"


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


@pytest.mark.slow
def test_both_get_every_trial_and_the_ranking_and_neither_writes_the_key_down(monkeypatch, capsys):
    from mlflow import MlflowClient

    monkeypatch.setattr(trackers, "PARTING_SECONDS", 300)
    Path("key").write_text("k" * 40 + "\n")
    assert (
        main(on_script(BODY, "wandb.enable=true", "wandb.api_key_file=key", "wandb.project=p", "mlflow.enable=true"))
        == 0
    )
    assert "may lack trials" not in capsys.readouterr().out and "k" * 40 not in all_text(FOLDER)
    assert {path.name for path in Path().iterdir()} == {"key", "trainer.sh", "results"}

    tables = {path.name.split("_")[0]: json.loads(path.read_text()) for path in FOLDER.rglob("media/table/*.json")}
    assert [row[tables["ranking"]["columns"].index("MBS")] for row in tables["ranking"]["data"]] == ["1", "2"]
    assert sorted(row[3] for row in tables["step"]["data"]) == [0.01] * 12 + [0.02] * 12
    assert b"peak_memory_gib" in next(FOLDER.rglob("*.wandb")).read_bytes()

    client = MlflowClient(f"sqlite:///{FOLDER.absolute()}/trackers/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("hpsearch").experiment_id])
    trials = {run.data.params["mbs"]: run.data.metrics for run in runs if "mbs" in run.data.params}
    assert trials["2"] == {"step_time_s": 0.02, "step_seconds": 0.02, "peak_memory_gib": 2} and len(trials) == 2
    assert list((FOLDER / "trackers/artifacts").rglob("final_summary_1nodes.csv"))


def test_a_tracker_that_never_answers_neither_fails_nor_holds_up_a_search(monkeypatch, capsys):
    monkeypatch.setattr(trackers, "PARTING_SECONDS", 3)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"mlflow.tracking_uri=http://127.0.0.1:{silent.getsockname()[1]}"
        assert main(on_script(BODY, "mlflow.enable=true", uri)) == 0
    assert len(ranked()) == 2 and "mlflow did not answer in time" in capsys.readouterr().out


def test_a_missing_library_gets_the_command_that_installs_it(monkeypatch, capsys):
    monkeypatch.setattr("hpsearch.config.extras.find_spec", lambda name: None)
    assert main(["wandb.enable=true"]) == 2
    assert "pip install -e '.[wandb]'" in capsys.readouterr().err
