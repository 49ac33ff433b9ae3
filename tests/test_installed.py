"""hpsearch from a wheel and from a git URL, outside the checkout."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.builders import read_rows, train

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def install(folder, *what):
    """Its dependencies take minutes to install, so they are borrowed. That does not bring the editable hpsearch."""
    venv.create(folder / "env", symlinks=True)
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", folder / "env", "install", "-q", "--no-deps", *what], check=True
    )
    (packages,) = (folder / "env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
        "CUDA_VISIBLE_DEVICES": ""
    }

    def hpsearch(*arguments):
        subprocess.run([folder / "env/bin/hpsearch", *arguments], cwd=folder, env=environment, check=True)

    return hpsearch


def test_a_wheel_measures_traces_and_takes_the_users_folder(tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT], check=True)
    hpsearch = install(tmp_path, *tmp_path.glob("*.whl"))
    (mine := tmp_path / "mine/search_config/gpt3/7b.yaml").parent.mkdir(parents=True)
    mine.write_text("train_settings: {model_size_in_b: 7, num_nodes: 4, output_top_n: 1}")
    hpsearch(
        "search_config=gpt3/tiny", "run_inference_hp_search=false", *train(limit_search_runs=2, max_steps_per_run=30)
    )
    hpsearch("--config-dir", "mine", "search_config=gpt3/7b")
    results = tmp_path / "results/gpt3"
    assert read_rows(results / "tiny/final_result/final_summary_1nodes.csv")[0]["Source"] == "measured"
    assert read_rows(results / "7b/final_result/final_summary_4nodes.csv")[0]["Source"] == "traced"
    assert (results / "7b/final_result/report.html").exists()


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is no git checkout")
def test_a_git_url_installs(tmp_path):
    install(tmp_path, f"git+{ROOT.as_uri()}")("search_config=gpt3/7b", "action=plan")
    assert (tmp_path / "results/gpt3/7b/candidates.csv").exists()
