"""Comparing cards, and what a price adds to each search."""

import re
import shlex
from pathlib import Path

import pytest

from hpsearch import api
from hpsearch.cli import main
from hpsearch.core.money import amount
from tests.builders import read_rows, request
from tests.models.configs import TOYS, written
from tests.stand_in import STEADY, on_script, ranked

JOB = "search_config=llama/8b engine.profile=megatron num_tokens_in_b=100 logs=out action=plan mbs=1 cp=1 vp=1"
CARDS = f"{JOB} hardware=[h100,b200] num_nodes=[1,4,16]"


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def said(capsys):
    def said(arguments, code=0):
        assert main(shlex.split(arguments)) == code
        return " ".join("".join(capsys.readouterr()).split())

    return said


def test_every_card_and_count_has_its_cost_and_the_cheapest_in_time_is_named(said):
    output = said(f"{CARDS} prices.h100=2.5 prices.B200=20 max_training_days=3")
    rows = read_rows(Path("out/scaling.csv"))
    assert [(row["Hardware"], row["Nodes"]) for row in rows] == [
        (card, n) for card in ("h100", "b200") for n in ("1", "4", "16")
    ]
    for row in rows:
        steps = 100e9 / (int(row["GBS"]) * int(row["Seq Length"]))
        hours = steps * float(row["Predicted Time per Step"]) / 3600 * int(row["GPUs"])
        assert float(row["Cost"]) == pytest.approx(hours * {"h100": 2.5, "b200": 20}[row["Hardware"]], rel=1e-4)
        assert float(row["Cost Low"]) < float(row["Cost"]) < float(row["Cost High"])
    cheapest = min((row for row in rows if float(row["Days to Train"]) <= 3), key=lambda row: float(row["Cost"]))
    assert cheapest != min(rows, key=lambda row: float(row["Cost"]))
    assert (
        f"max_training_days=3 is {cheapest['Nodes']} nodes of h100" in output
        and "fastest is 16 nodes of b200" in output
    )
    assert "On cost" not in output and "Trials to measure" in output


def test_it_says_when_the_intervals_cannot_tell_two_cards_apart(said):
    output = said(f"{JOB} hardware=[h100,h200] num_nodes=4 prices.h100=2.5 prices.h200=2.6")
    assert "On cost, the 80% intervals cannot tell" in output and "On time, the 80% intervals cannot tell" in output


def test_the_second_option_is_named_for_the_order_that_it_is_second_in(said):
    job = f"{JOB} hardware=h100 num_nodes=[1,2,4,16]"
    assert "next fastest is 4 nodes" in said(f"{job} max_training_days=0.1")
    assert "next smallest that meets the deadline is 4 nodes" in said(f"{job} max_training_days=10")
    assert "next cheapest that meets the deadline is" in said(f"{job} max_training_days=100 prices.h100=2")


def test_a_comparison_tells_of_a_library_that_would_change_its_figures(said):
    job = "search_config=qwen3/30b_a3b hardware=h100 num_nodes=[2,4] engine=megatron action=plan logs=out"
    job += " tp=1 pp=1 cp=1 ep=16 mbs=1 max_training_days=0.1"

    def days():
        return float(read_rows(Path("out/scaling.csv"))[1]["Days to Train"])

    (told,) = re.findall(r"On 4 nodes of h100 .*? at least (\d+)% faster with the library deepep", said(job))
    without = days()
    assert "with the library deepep" not in said(f"{job} libraries=deepep")
    assert without / days() - 1 == pytest.approx(int(told) / 100, abs=0.01)


def test_a_comparison_tells_of_a_batch_that_holds_one_of_its_counts_back(said):
    job = f"{JOB} hardware=h100 global_batch_size=128 max_training_days=100"
    assert "On 7 nodes of h100 (56 GPUs): 56 GPUs do not divide the global batch" in said(f"{job} num_nodes=[4,7]")
    assert "do not divide" not in said(f"{job} num_nodes=[4,8]")


def next_command(output):
    return re.search(r" Next .*? hpsearch (.*?)(?: Report |$)", output)[1]


def test_a_comparison_that_misses_its_deadline_leads_to_one_that_meets_it(said):
    output = said(f"{JOB} hardware=[a100,h100] num_nodes=[1,2] max_training_days=2")
    assert "The nearest is 2 nodes of h100" in output
    assert "The winner is the fastest of these. The next fastest is" in output
    output = said(next_command(output))
    assert "the smallest that trains on 100B tokens within max_training_days=2" in output
    assert {row["Hardware"] for row in read_rows(Path("out/scaling.csv"))} == {"a100", "h100"}


@pytest.mark.parametrize("cards", ["hardware=[gb200,h100] num_nodes=[2,16]", "hardware=[a100,v100] num_nodes=[2,4]"])
def test_the_next_command_keeps_the_model_that_a_comparison_sized(cards, said):
    def model(output):
        return re.findall(r"[\d.]+[MB] parameters in \d+ layers of width \d+", output)

    output = said(f"action=plan search_config=gpt3/unknown_size engine=megatron max_training_days=5 mbs=4 cp=1 {cards}")
    assert output.count("Recommended size") == 1 and len(model(output)) == 1
    assert model(said(next_command(output))) == model(output)


@pytest.mark.parametrize("nodes", ["2", "[2,4]"])
def test_a_plan_with_another_profile_leads_to_a_command_that_runs(nodes, said):
    output = said(f"{JOB} hardware=h100 num_nodes={nodes}")
    assert "name your trainer with engine" in output
    said(next_command(output))


def test_a_second_option_that_may_be_late_is_not_offered_as_safe(said):
    said(job := f"{JOB} hardware=[h100,b200] num_nodes=4 prices.h100=2 prices.b200=1")
    (days,) = (float(row["Days to Train"]) for row in read_rows(Path("out/scaling.csv")) if row["Hardware"] == "h100")
    caution = "though its interval reaches past the deadline"
    assert caution in said(f"{job} max_training_days={1.02 * days}")
    assert caution not in said(f"{job} max_training_days={1.5 * days}")


def test_a_winner_that_may_be_late_comes_with_an_option_that_is_safe(said):
    said(job := f"{JOB} hardware=h100 num_nodes=[2,4]")
    days = float(read_rows(Path("out/scaling.csv"))[0]["Days to Train"])
    output = said(f"{job} max_training_days={1.02 * days}")
    assert "is 2 nodes of h100" in output and "whose whole interval meets it is 4 nodes of h100" in output


@pytest.mark.parametrize("asked", ["num_nodes=1", "num_nodes=1 action=plan", "num_nodes=[1,2] action=plan"])
def test_a_trainer_that_cannot_build_the_model_leads_to_one_that_can(said, tmp_path, asked):
    model = written(TOYS["gemma2"], tmp_path / "gemma")
    job = f"model={model} hardware=h100 seq_length=32 num_tokens_in_b=0.001 mbs=1 tp=1 pp=1 cp=1"
    output = said(f"{job} engine=megatron {asked}")
    assert "Megatron-LM cannot build this model" in output
    output = said(next_command(output))
    assert "refuses to start" not in output and "No launch file is ready" not in output
    assert ("Of these" in output) == ("[" in asked)


def test_a_card_without_a_price_is_compared_by_time_alone(said):
    output = said(f"{CARDS} prices.h100=2.5")
    assert "set prices.b200" in output and "Of those with a price" in output
    assert {row["Cost"] for row in read_rows(Path("out/scaling.csv")) if row["Hardware"] == "b200"} == {""}


@pytest.mark.parametrize("job", ["llama/8b num_nodes=2", "llama/70b num_nodes=4", "mixtral/8x7b num_nodes=2 mbs=1"])
def test_a_comparison_has_the_row_that_a_plan_of_that_card_alone_leads_with(job):
    training = request(
        *f"search_config={job} hardware=h100 action=plan engine.profile=megatron cp=1 vp=1".split()
    ).training
    quick, whole = training.planned_winner(), training.as_planned(1).ranked[0]
    assert (quick.layout, quick.seconds) == (whole.layout, pytest.approx(whole.seconds))


def test_the_api_returns_the_best_of_each_card():
    keys = {"hardware": ["h100", "b200"], "num_nodes": 1, "mbs": 1, "cp": 1, "vp": 1}
    slow, fast = api.plan("llama/8b", keys)
    assert slow.step_time > fast.step_time


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (f"{JOB} prices.h10=2", "Did you mean h100?"),
        (f"{JOB} prices.h100=-1", "prices.h100"),
        (f"{JOB} prices.h100=$2", "prices.h100"),
        (f"{JOB} hardware=[h100,h20000]", "h20000"),
        (f"{CARDS} action=search num_nodes=1", "only action=plan takes a list"),
        (f"{CARDS} request_rate=1", "--multirun"),
        (f"{CARDS} action=search num_nodes=1 request_rate=1", "--multirun"),
    ],
)
def test_bad_input_is_named(said, arguments, words):
    assert words in said(arguments, 2) and not Path("out").exists()


def test_a_search_says_what_it_cost_and_time_on_cpus_is_no_gpu_hours(said):
    output = said(
        shlex.join([*on_script(f"sleep 1; {STEADY}", ranks=2, mbs=[1], limit_search_runs=1), "prices.cpu=3600"])
    )
    cost = float(re.search(r"This search took \S+ core-hours \(a cost of ([\d.]+)\)", output)[1])
    assert cost >= 2 and "GPU-hours" not in output  # a second on each of two
    assert float(ranked()[0]["Cost"]) == pytest.approx(float(ranked()[0]["Days to Train"]) * 24 * 2 * 3600, rel=1e-4)
    assert "GPU-hours" not in said("hardware=cpu action=plan num_nodes=[1,2]")


def test_the_saving_over_a_baseline_is_the_difference_of_their_costs(said):
    Path("job.sh").write_text(
        "torchrun --nproc_per_node 8 pretrain_gpt.py --num-layers 24 --hidden-size 2048 --num-attention-heads 16 "
        "--seq-length 2048 --max-position-embeddings 2048 --micro-batch-size 1 --global-batch-size 256 --bf16 "
        "--tensor-model-parallel-size 8 --vocab-size 50304 --tokenizer-type NullTokenizer --train-iters 1000\n"
    )
    output = said("from_job=job.sh num_nodes=1 hardware=h100 logs=out prices.h100=2 pp=1 cp=1")
    rows = read_rows(Path("out/final_result/final_summary_1nodes.csv"))
    best, own = (float(row["Cost"]) for row in (rows[0], next(row for row in rows if row["Baseline"] == "True")))
    assert own / best == pytest.approx(float(rows[0]["Speedup"]), rel=1e-3) and own > best
    assert f"is predicted to save {amount(own - best)} over your own layout" in output


def test_fine_tuning_is_priced_by_its_samples(said):
    job = "search_config=llama/8b hardware=h100 num_nodes=1 objective=sft method=lora global_batch_size=80"
    output = said(f"{job} action=plan prices.h100=3.6")
    seconds = float(re.search(r"predicted to take (\S+) s a step", output)[1])
    cost = float(re.search(r"a million samples cost ([\d.]+\d)", output)[1])
    assert cost == pytest.approx(12_500 * seconds * 8 / 1000, rel=0.01)


@pytest.mark.parametrize(
    ("asked", "file", "column"),
    [
        ("request_rate=5", "serving", "Output Tokens per Second per GPU"),
        ("run_training_hp_search=false run_inference_hp_search=true", "inference", "Tokens per Second per GPU"),
    ],
)
def test_serving_gives_the_cost_of_a_million_tokens(said, asked, file, column):
    output = said(f"search_config=llama/8b hardware=h100 logs=out run.tp=1 run.pp=1 prices.h100=3.6 {asked}")
    row = read_rows(Path(f"out/final_result/{file}_summary.csv"))[0]
    assert float(row["Cost per Million Tokens"]) == pytest.approx(1000 / float(row[column]), rel=1e-4)
    assert "a million output tokens cost" in output and "cost nothing" in output


SERVING = "--multirun search_config=llama/8b run.tp=1 run.pp=1 max_num_batched_tokens=2048 output_len=100"


def test_a_sweep_over_cards_ends_with_what_serving_costs_on_each_and_launches_the_cheapest(said):
    output = said(f"{SERVING} hardware=h200,h100 prices.h100=1.8 prices.h200=3.6 request_rate=1")
    ending = output.partition("The sweep has ended")[2]
    # One GPU of either card generates 360,000 tokens in an hour.
    assert re.search(r"hardware=h100 llama\S+ 5.00 hardware=h200 llama\S+ 10.00", ending)
    assert "hardware=h100 costs least" in ending and "hardware=h200, costs 100% more" in ending
    assert re.findall(r"\S+vllm.sh", ending) == ["results/llama/8b/hardware-h100/final_result/launch/vllm.sh"]


def test_a_sweep_over_traffic_names_no_cheapest_since_its_jobs_differ(said):
    ending = said(f"{SERVING} hardware=h100 prices.h100=2 request_rate=1,2").partition("The sweep has ended")[2]
    assert "costs least" not in ending and ending.count("a million output tokens cost") == 2
