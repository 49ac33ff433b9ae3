"""The actions that run no trial."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from hpsearch import api
from hpsearch.actions.calibrate import with_own_rates
from hpsearch.cli import main
from tests.builders import read_rows, request, train

pytestmark = pytest.mark.usefixtures("empty_folder_without_gpus")


def test_a_plan_imports_no_torch_and_starts_no_process():
    code = "import subprocess, sys, hpsearch.cli; subprocess.Popen.__init__ = None; "
    code += "sys.exit(hpsearch.cli.main(['action=plan']) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_each_node_count_gets_the_winner_of_its_own_plan(capsys):
    job = ["search_config=gpt3/39b", "action=plan", *train(micro_batch_sizes=1)]
    assert main([*job, *train(num_nodes="[64,1,2]")]) == 0
    one, two, many = read_rows(Path("results/gpt3/39b/scaling.csv"))
    assert one["TP"] == "" and one["Reason"] in capsys.readouterr().out
    assert float(two["Days to Train"]) > float(many["Days to Train"])
    assert float(many["GPU Hours"]) == pytest.approx(float(many["Days to Train"]) * 24 * 512, rel=1e-4)

    assert main([*job, *train(num_nodes=64)]) == 0
    winner = read_rows(Path("results/gpt3/39b/candidates.csv"))[0]
    assert all(many[column] == winner[column] for column in ("TP", "PP", "VP", "Predicted Time per Step"))


@pytest.mark.parametrize(
    ("layout", "words"),
    [
        ("null", ["No layout is predicted to be faster"]),
        ("tp2_pp8_mbs2", ["Stage 7", "pipeline bubble", "activations", "behind", "Difference"]),
        ("gpt3_7b_16nodes_tp1_pp1_dp128_vp1_mbs8_ckpt0_zero3", ["Refused: needs", "It would fit with"]),
        ("tp3", ["Refused", "fractional"]),
        ("tp=1,pp=2,zero=3", ["Refused", "ZeRO stage 3 with a pipeline"]),
    ],
)
def test_explain_says_why_a_layout_wins_loses_or_is_refused(capsys, layout, words):
    assert main(["search_config=gpt3/7b", "action=explain", f"layout={layout}"]) == 0
    output = capsys.readouterr().out
    assert all(word in output for word in words), output
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("layout", ["tp0", "tp2_tp4", "fast", "tp2_pp2_dp3"])
def test_a_layout_that_names_nothing_is_bad_input(layout):
    assert main(["search_config=gpt3/7b", "action=explain", f"layout={layout}"]) == 2


@pytest.mark.parametrize(("nodes", "advised"), [(16, False), (17, True)])
def test_a_batch_that_rules_out_the_good_layouts_is_pointed_out(capsys, nodes, advised):
    assert main(["search_config=gpt3/7b", "action=plan", *train(num_nodes=nodes)]) == 0
    assert bool(re.search(r"(?m)^Warning .* With global_batch_size=2040", capsys.readouterr().out)) == advised


def test_this_machine_is_measured_once_and_the_users_own_figure_stays(launcher):
    asked = request("hardware.link_latency_us=7")
    assert with_own_rates(asked.job, asked.calibration, None) == asked.job

    device = with_own_rates(asked.job, asked.calibration, launcher).hardware.device
    typical = asked.job.hardware.device
    assert device.peak_tflops != typical.peak_tflops and not device.peak_is_known
    assert (device.memory_gb_per_s, device.link_gb_per_s) != (typical.memory_gb_per_s, typical.link_gb_per_s)
    assert device.link_latency_us == 7
    assert with_own_rates(asked.job, asked.calibration, None).hardware.device == device


def test_a_comparison_names_the_fewest_nodes_that_meet_the_deadline_and_is_never_overwritten(capsys):
    job = ["search_config=llama/8b", "action=plan", *train(num_nodes="[1,2,4]", num_tokens_in_b=10)]
    assert main([*job, "engine.profile=megatron"]) == 0
    days = float(read_rows(Path("results/llama/8b/scaling.csv"))[1]["Days to Train"])
    capsys.readouterr()
    assert main([*job, "engine.profile=megatron", *train(max_training_days=1.01 * days)]) == 0
    assert "is 2 nodes of A100 80GB (16 GPUs)" in capsys.readouterr().out
    assert main([*job, "engine.profile=torchtitan"]) == 0
    assert "No real run with that trainer" in capsys.readouterr().out
    (earlier,) = Path("results/llama/8b").glob("earlier/*/scaling.csv")
    assert read_rows(earlier)[0]["Predicted For"] == "Megatron-LM"


def test_the_api_compares_node_counts_however_they_are_given():
    api.plan("llama/8b")
    choices = api.plan("llama/8b", {"search_config.train_settings.num_nodes": "[1,4]"})
    assert [one.tp * one.pp * one.dp for one in choices] == [8, 32]


def test_a_config_dir_one_level_too_high_is_refused(capsys):
    Path("tool/conf").mkdir(parents=True)
    assert main(["--config-dir", "tool", "action=plan"]) == 2
    assert "Did you mean tool/conf?" in capsys.readouterr().err
