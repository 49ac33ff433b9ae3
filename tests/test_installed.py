"""hpsearch from a wheel and from a git URL, outside the checkout, and beside the libraries that users have."""

import importlib.metadata
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.builders import read_rows, train

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def install(folder, *what):
    """Its dependencies take minutes to install, so they are borrowed. That does not bring the editable hpsearch."""
    packages = new_environment(folder)
    pip(folder, "install", "--no-deps", *what)
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return command_in(folder)


def new_environment(folder):
    """Returns its site-packages."""
    venv.create(folder / "env", symlinks=True)
    (packages,) = (folder / "env").glob("lib/*/site-packages")
    return packages


def pip(folder, *arguments):
    subprocess.run([sys.executable, "-m", "pip", "--python", folder / "env", "-q", *arguments], check=True)


def versions_in(packages):
    return {found.name.lower(): found.version for found in importlib.metadata.distributions(path=[str(packages)])}


def link(name, packages):
    """One of our libraries with all that it requires, and nothing else."""
    found = importlib.metadata.distribution(name)
    for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
        if not (packages / top).exists():
            (packages / top).symlink_to(found.locate_file(top))
    for requirement in map(Requirement, found.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            link(requirement.name, packages)


def wheelhouse(folder, *settings):
    subprocess.run(["make", "-C", ROOT, "wheelhouse", f"WHEELHOUSE={folder}", *settings], check=True)
    assert sum(wheel.stat().st_size for wheel in folder.iterdir()) < 40e6
    return [wheel.name for wheel in folder.iterdir()]


def source_of(folder, preset, nodes=1):
    return read_rows(folder / f"results/{preset}/final_result/final_summary_{nodes}nodes.csv")[0]["Source"]


def command_in(folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
    }

    def hpsearch(*arguments, code=0):
        command = [folder / "env/bin/hpsearch", *arguments]
        ended = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert ended.returncode == code and "Traceback" not in ended.stderr, ended.stdout + ended.stderr
        return " ".join((ended.stdout + ended.stderr).split())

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
    manual = Path(hpsearch("--help").rpartition("The manual is in ")[2])
    assert manual.is_relative_to(tmp_path / "env")
    assert (manual / "reference.md").read_text() == (ROOT / "docs/reference.md").read_text()


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is no git checkout")
def test_a_git_url_installs(tmp_path):
    install(tmp_path, f"git+{ROOT.as_uri()}")("search_config=gpt3/7b", "engine=megatron")
    final = tmp_path / "results/gpt3/7b/final_result"
    assert source_of(tmp_path, "gpt3/7b", nodes=16) == "predicted" and (final / "launch/train.sbatch").exists()
    assert read_rows(final / "final_summary_16nodes.csv")[0]["Config Name"] in (final / "report.html").read_text()


def test_old_libraries_stay_and_with_them_or_none_it_plans_and_times_a_trainer(tmp_path):
    """transformers 4.46 holds huggingface-hub below 1 and tokenizers at 0.20. Of torch, pip needs only the metadata."""
    packages = new_environment(tmp_path)
    numerics = ["numpy==1.26.0"] if sys.version_info >= (3, 12) else ["numpy==1.24.4", "pandas==1.5.3"]
    pip(tmp_path, "install", "transformers==4.46.3", *numerics)
    (torch := packages / "torch-2.4.1.dist-info").mkdir()
    (torch / "METADATA").write_text("Metadata-Version: 2.1\nName: torch\nVersion: 2.4.1\n")
    (torch / "RECORD").write_text(f"{torch.name}/METADATA,,\n{torch.name}/RECORD,,\n")
    before = versions_in(packages)
    pip(tmp_path, "install", ROOT)
    assert before.items() < versions_in(packages).items()

    hpsearch = command_in(tmp_path)
    (tmp_path / "train.sh").write_text('for step in $(seq 20); do echo "took 0.$1 s"; done')
    trainer = ["engine=command", "engine.command=bash train.sh {mbs}", "engine.knobs=mbs", "hardware=cpu"]
    trainer += [r"engine.step_time_pattern=took (?P<seconds>\S+) s", *train(micro_batch_sizes=[1, 2])]

    def works(why):
        assert why in hpsearch("search_config=gpt3/7b")
        assert source_of(tmp_path, "gpt3/7b", nodes=16) == "predicted"
        hpsearch("search_config=gpt3/tiny", *trainer)
        assert source_of(tmp_path, "gpt3/tiny") == "measured"

    works("trials need torch 2.10 or newer, but 2.4.1 is installed")
    unknown = ["search_config=hf/auto", "action=plan", *train(hf_config="a--b/c")]  # a name that no hub is asked for
    assert "no repository on the hub" in hpsearch(*unknown, code=2)
    pip(tmp_path, "uninstall", "--yes", "torch", "transformers", "huggingface-hub", "tokenizers")
    works("trials need torch, which is not installed")
    assert "install huggingface-hub" in hpsearch(*unknown, code=2)


def test_the_wheelhouse_installs_without_an_index_and_measures(tmp_path):
    wheelhouse(tmp_path / "wheels", f"PYTHON={sys.executable}")
    packages = new_environment(tmp_path)
    for name in ("torch", "transformers", "numpy"):
        link(name, packages)
    before = versions_in(packages)
    assert not {"hydra-core", "antlr4-python3-runtime", "optuna"} & set(before)
    pip(tmp_path, "--isolated", "install", "--no-index", "--find-links", tmp_path / "wheels", "hpsearch")
    assert before.items() < versions_in(packages).items()
    command_in(tmp_path)("search_config=gpt3/tiny", "run_inference_hp_search=false", *train(limit_search_runs=2))
    assert source_of(tmp_path, "gpt3/tiny") == "measured"


def test_the_wheelhouse_is_for_the_python_and_the_machine_that_are_named(tmp_path):
    compiled = [name for name in wheelhouse(tmp_path, "PYTHON_VERSION=3.13", "MACHINE=aarch64") if "-any." not in name]
    assert compiled and all("aarch64" in name and ("-cp313-" in name or "-abi3-" in name) for name in compiled)
