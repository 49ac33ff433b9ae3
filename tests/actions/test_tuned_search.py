"""What a search says and ranks where the trainer has many settings, or is not the one that was ranked."""

import re
import shlex
from pathlib import Path

import pytest

from hpsearch import api
from hpsearch.cli import main
from hpsearch.core.trial import Status
from hpsearch.plan.training import TrainingPlan
from tests.builders import read_rows, request
from tests.search.simulated import search, timed

EXPERTS = ["search_config=qwen3/30b_a3b", "hardware=h100", "num_nodes=2", "global_batch_size=64", "tp=[1,2]"]
FOLDER = Path("results/qwen3/30b_a3b")


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def test_the_top_ten_are_ten_choices_and_routing_is_said_to_be_natural(capsys):
    assert main([*EXPERTS, "engine=megatron"]) == 0
    rows, printed = read_rows(FOLDER / "final_result/final_summary_2nodes.csv"), capsys.readouterr().out
    assert len({tuple(row[column] for column in ("TP", "PP", "CP", "EP", "MBS")) for row in rows}) == len(rows) == 10
    assert "Routing is natural" in printed and "This ranking is for" not in printed


def test_a_listed_setting_has_its_column_its_name_and_its_explanation(capsys):
    pinned = [*EXPERTS, "engine.profile=megatron", "pp=1", "ep=16", "dispatcher=DeepEP", "recompute=moe_act+layernorm"]
    best = api.plan("qwen3/30b_a3b", dict(argument.split("=") for argument in pinned[1:]))[0]
    assert best.settings["dispatcher"] == "deepep" and best.settings["recompute"] == "layernorm+moe_act"
    assert main([*pinned[:-2], "action=explain", "layout=tp1_mbs1_dispatcher-deepep_recompute-layernorm+moe-act"]) == 0
    assert "the deepep dispatcher, layernorm+moe_act recomputed" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["engine=megatron", "fp8_recipe=blockwise"], "only precision=fp8 has recipes"),
        (["engine=megatron", "precision=mxfp8"], "on H100"),
        (["gradient_precision=bf16"], "has no such setting"),
        (["engine=megatron", "routing=balanced", "routing_imbalance=1.5"], "which has none"),
        (["engine=megatron", "libraries=deepp"], "deepep"),
        (["engine=megatron", "graphs=all"], "none, router, layers, full"),
    ],
)
def test_a_setting_that_cannot_apply_is_an_error(keys, cause, capsys):
    assert main([*EXPERTS, *keys]) == 2
    assert cause in " ".join(capsys.readouterr().err.split())


def test_numerics_are_never_chosen():
    job = request(*EXPERTS, "engine=megatron").job
    assert job.precision == "bf16" and not any(vars(job.numerics).values())


@pytest.mark.slow
def test_a_ranking_for_another_engine_says_so_and_gives_the_command_for_the_launched_trainer(capsys):
    assert main(["search_config=llama/8b", "hardware=h100", "output_top_n=1", "run_inference_hp_search=false"]) == 0
    printed = capsys.readouterr().out
    assert "This ranking is for the built-in engine, but the launch file is for Megatron-LM" in printed
    assert "--overlap-grad-reduce" in Path("results/llama/8b/final_result/launch/megatron.sh").read_text()
    assert main(shlex.split(re.search(r"To search with .* itself:\s+hpsearch (.*)", printed)[1])) == 0
    best = read_rows(next(Path("results/llama/8b/final_result").glob("final_summary_*")))[0]["Config Name"]
    assert best.endswith(re.search(r"There, (\S+) is predicted", printed)[1])


@pytest.mark.parametrize(("routing", "status"), [("balanced", Status.OK), ("natural", Status.OOM)])
def test_a_trial_that_barely_fits_with_a_forced_balance_is_not_safe_under_natural_routing(routing, status, tmp_path):
    one = ["tp=1", "pp=1", "cp=1", "ep=16", "mbs=1", "ckpt=0", "zero=1", "graphs=none", "ep_overlap=false"]
    asked = request(*EXPERTS[:-1], *one, "engine=megatron", f"routing={routing}", "memory_headroom=0").training
    plan = TrainingPlan(asked.job, asked.profile, asked.space)
    results, _ = search(plan, tmp_path, lambda order: timed(1, size=plan.capacity - 2**20))
    assert [result.status for result in results] == [status]


def test_a_trainer_that_cannot_be_given_the_numerics_gets_no_launch_file():
    keys = ["search_config=llama/8b", "hardware=b200", "num_nodes=1", "global_batch_size=16", "pp=1", "zero=1"]
    assert main([*keys, "engine=megatron", "precision=mxfp8", "optimizer_precision=bf16"]) == 0
    launch = Path("results/llama/8b/final_result/launch")
    assert {path.stem for path in launch.glob("*.sh")} == {"megatron", "bridge"}
    assert "cannot set precision=mxfp8 or optimizer_precision" in (launch / "README.txt").read_text()
    assert "--fp8-recipe mxfp8" in (launch / "megatron.sh").read_text()


def test_the_numerics_of_their_command_change_the_prediction_and_stay_in_the_launch_file():
    flags = "--tp-comm-overlap --grad-reduce-in-bf16 --use-precision-aware-optimizer"
    keys = [
        "search_config=llama/8b",
        "hardware=h100",
        "num_nodes=2",
        "engine=megatron",
        "tp=2",
        "pp=1",
        "mbs=1",
        "zero=1",
    ]
    folder, rows = Path("results/llama/8b/final_result"), []
    for more in ("", flags):
        assert main([*keys, f"production.command=python train.py --lr 1e-4 {more}"]) == 0
        rows.append(read_rows(folder / "final_summary_2nodes.csv")[0])
    for column in ("Time per Step", "Peak Memory GiB"):
        assert float(rows[1][column]) < float(rows[0][column])
    assert set(flags.split()) <= set((folder / "launch/megatron.sh").read_text().split())


@pytest.mark.parametrize(
    ("trainer", "line", "keys", "precision", "recipe"),
    [
        ("megatron", "--bf16 --fp8-format hybrid", [], "fp8", "delayed"),
        ("megatron", "--bf16 --fp8-format hybrid", ["precision=bf16"], "bf16", None),
        ("megatron", "--bf16 --fp8-format e4m3 --fp8-recipe mxfp8", [], "mxfp8", None),
        ("megatron", "--bf16 --fp4-format e2m1", [], "nvfp4", None),
        ("bridge", "mixed_precision=bf16_with_fp8_subchannel_scaling_mixed", [], "fp8", "blockwise"),
        ("bridge", "mixed_precision=bf16_with_mxfp8_mixed", [], "mxfp8", None),
        ("bridge", "", ["precision=fp8"], "fp8", "tensorwise"),
    ],
)
def test_the_job_is_planned_in_the_format_that_is_launched(trainer, line, keys, precision, recipe):
    theirs = [f"production.trainer={trainer}", f"production.command='python train.py {line}'"]
    job = request("search_config=llama/8b", "hardware=b200", "action=plan", *theirs, *keys).job
    assert (job.precision, job.numerics.fp8_recipe) == (precision, recipe)


def test_a_layout_with_a_library_is_compared_with_the_others_that_have_it(capsys):
    assert main([*EXPERTS, "pp=1", "engine=megatron", "action=explain", "layout=tp2_ep16_mbs2_dispatcher-deepep"]) == 0
    assert re.search(r"It ranks \d+, and is \S+ behind \S*dispatcher-deepep", " ".join(capsys.readouterr().out.split()))


def test_the_trainers_own_reason_leads_and_the_key_is_named(capsys):
    keys = ["search_config=llama/8b", "hardware=h100", "num_nodes=1", "engine=megatron", "engine.version=0.16"]
    assert main([*keys, "zero=[3]"]) != 0
    said = " ".join("".join(capsys.readouterr()).split())
    assert "No layout is valid: Megatron-LM needs megatron-core 0.17 or later for ZeRO stage 3" in said
    assert "Set zero back to auto" in said


@pytest.mark.parametrize(("card", "is_said"), [("mi355x", True), ("h20", True), ("h200", False)])
def test_a_card_whose_efficiencies_are_assumed_is_named(card, is_said, capsys):
    assert main(["search_config=llama/8b", f"hardware={card}", "num_nodes=1", "action=plan", "mbs=1"]) == 0
    assert ("are assumed" in " ".join(capsys.readouterr().out.split())) == is_said
