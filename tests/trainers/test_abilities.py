"""A torch or transformers that is missing, too old, or newer than any that is tested."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest

from hpsearch.backends.local import LocalLauncher
from hpsearch.cli import main
from hpsearch.core import libraries
from hpsearch.core.errors import InputError, SchedulerError
from hpsearch.core.generation import Generation
from hpsearch.core.libraries import why_too_old
from hpsearch.core.request import TrialSettings
from hpsearch.core.trial import Order, Source
from hpsearch.search.evidence import choose_serving_evidence
from hpsearch.trainers.builtin import engine as pytorch
from tests.builders import GPT, LAPTOP, evidence, job, layout, read_rows, request, train

LOGIN_NODE = replace(LAPTOP, backends=frozenset({"Slurm"}))


@pytest.fixture
def pretend(monkeypatch, tmp_path):
    """The controller reads these versions, and the Pythons that it starts run this code first."""

    def pretend(code="", **versions):
        real = libraries.installed_version
        monkeypatch.setattr(libraries, "installed_version", lambda library: versions.get(library, real(library)))
        (tmp_path / "site").mkdir()
        (tmp_path / "site/sitecustomize.py").write_text(f"import sys, types\n{code}")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return pretend


@pytest.mark.parametrize(
    ("version", "is_too_old"),
    [("2.9.1+cu128", True), ("1.13.1", True), ("2.10.0a0+b4e4ee8.nv25.12", False), ("3.0.0.dev20270101", False)],
)
def test_versions_are_compared_as_numbers(version, is_too_old):
    assert bool(why_too_old("torch", version)) == is_too_old


@pytest.mark.parametrize("preset", ["gpt3/tiny", "gpt3/7b", "llama/tiny_lora"])
@pytest.mark.parametrize(("library", "version"), [("torch", "2.8.0"), ("transformers", "4.57.6")])
def test_a_library_that_is_too_old_leaves_a_prediction_and_says_why(pretend, preset, library, version):
    pretend(**{library: version})
    asked = request(f"search_config={preset}")
    source, why = evidence(asked)
    assert source is Source.PREDICTED and library in why and version in why
    assert evidence(asked, new_trials=False)[0] is not Source.PREDICTED


def test_trials_that_were_asked_for_are_refused_and_not_replaced_by_a_prediction(pretend):
    pretend(torch="2.8.0")
    asked = request("search_config=gpt3/tiny")
    assert choose_serving_evidence(asked.job, asked.testbed)[0] is Source.PREDICTED
    for mode in ("full", "slice", "trace"):
        with pytest.raises(InputError, match=r"torch 2\.10 or newer, but 2\.8\.0"):
            evidence(asked, mode=mode)


@pytest.mark.parametrize(
    ("key", "source"),
    [
        (f"cluster.python={sys.executable}", Source.PREDICTED),
        ("cluster.python=/opt/conda/bin/python", Source.MEASURED),
        ("training_container=nemo.sqsh", Source.MEASURED),
        ("cluster.setup=[module load pytorch]", Source.MEASURED),
    ],
)
def test_the_controllers_torch_counts_only_if_the_ranks_have_it_too(pretend, key, source):
    pretend(torch="2.8.0")
    asked = request("search_config=gpt3/7b", "cluster=slurm", "hardware=a100", key, machine=LOGIN_NODE)
    assert evidence(asked)[0] is source


@pytest.mark.parametrize(
    ("code", "generation", "words"),
    [
        ("sys.modules['torch'] = types.SimpleNamespace(__version__='2.8.0')", None, "2.10 or newer, but 2.8.0"),
        (
            "sys.modules['torch'] = types.SimpleNamespace(__version__='2.8.0')",
            Generation(input_len=4, output_len=4),
            "2.10 or newer",
        ),
        ("sys.modules['torch'] = None", None, "import of torch halted"),
    ],
)
def test_ranks_whose_own_torch_will_not_do_stop_the_search_and_blame_no_layout(pretend, code, generation, words):
    pretend(code)
    with LocalLauncher() as launcher, pytest.raises(SchedulerError, match=words):
        toy = job(GPT, gpus=2, batch=2, card="cpu", precision="fp32")
        engine = pytorch.TorchEngine(replace(toy, generation=generation), Source.MEASURED, TrialSettings(), launcher)
        engine.run(Order(layout(dp=2)), None, Path("trial"))


@pytest.mark.slow
def test_what_a_future_torch_breaks_is_left_out_with_the_reason(pretend, capsys):
    pretend("sys.modules['torch.distributed.pipelining'] = None", torch="2.98.0")
    sizes = train(gpus_per_node=2, limit_search_runs=1)
    assert main(["search_config=gpt3/tiny", "hardware=cpu", "trials.mode=trace", *sizes]) == 0
    rows = read_rows(Path("results/gpt3/tiny/candidates.csv"))
    left_out = [row for row in rows if "torch 2.98.0" in row["Reason"]]
    assert left_out and all(row["PP"] == "2" and "torch.distributed.pipelining" in row["Reason"] for row in left_out)
    assert {(row["TP"], row["PP"]) for row in rows if row["Status"] == "ok"} == {("1", "1"), ("2", "1")}
    assert "cannot run pipelines" in " ".join(capsys.readouterr().out.split())


@pytest.mark.slow
def test_a_future_torch_that_cannot_trace_leaves_a_prediction(pretend):
    pretend("sys.modules['torch.testing._internal.distributed.fake_pg'] = None", torch="2.99.0")
    source, why = evidence(request("search_config=gpt3/7b"))
    assert source is Source.PREDICTED and "fake_pg" in why
    assert evidence(request("search_config=gpt3/tiny"))[0] is Source.MEASURED


@pytest.mark.slow
def test_stored_trials_are_reported_beside_a_torch_that_could_not_run_them(pretend):
    arguments = ["search_config=gpt3/7b", "run_inference_hp_search=false", *train(output_top_n=1)]
    assert main(arguments) == 0
    (summary := Path("results/gpt3/7b/final_result/final_summary_16nodes.csv")).unlink()
    pretend(torch="2.8.0")
    assert main([*arguments, "action=report"]) == 0
    assert read_rows(summary)[0]["Source"] == "traced"
