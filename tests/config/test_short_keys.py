from pathlib import Path

import pytest

from hpsearch import api
from hpsearch.config.compose import load_settings, parse_arguments
from hpsearch.config.short_keys import shortened
from hpsearch.core.errors import InputError
from hpsearch.core.knobs import SEARCHED
from tests.builders import request, train

TRAIN, SERVE = "search_config.train_settings", "search_config.inference_settings"


@pytest.mark.parametrize(
    ("short", "full"),
    [
        ("num_nodes", f"{TRAIN}.num_nodes"),
        ("gpus_per_node", f"{TRAIN}.gpus_per_node"),
        ("tensor_parallel_sizes", f"{TRAIN}.tensor_parallel_sizes"),
        ("+seq_length", f"{TRAIN}.seq_length"),
        ("ckpt", f"{TRAIN}.act_ckpt_layers"),
        ("zero", f"{TRAIN}.zero_stages"),
        ("engine", "engine"),
        ("objective", "search_config.workload.objective"),
        ("bs", f"{SERVE}.benchmark.batch_sizes"),
        ("run.tp", f"{SERVE}.run.tensor_parallel_sizes"),
        ("run.engine", f"{SERVE}.run.engine"),
        ("train_settings.num_nodes", f"{TRAIN}.num_nodes"),
        ("network_gbps_per_node", "hardware.network_gbps_per_node"),
        ("partition", "cluster.partition"),
        ("trainer", "production.trainer"),
        ("environment.NCCL_DEBUG", "cluster.environment.NCCL_DEBUG"),
    ],
)
def test_a_short_key_stands_for_its_full_one(short, full):
    assert parse_arguments([f"{short}=1"]).values == {full: "1"}


@pytest.mark.parametrize("knob", SEARCHED, ids=lambda knob: knob.short)
def test_every_knobs_short_name_lists_its_values(knob):
    values = (knob.least, knob.least + 1)
    typed = ",".join(str(knob.spelled(value)) for value in values)
    assert request(f"{knob.short}=[{typed}]").workload.space[knob.name] == values


def test_model_chooses_the_preset_for_any_model():
    expected = {"search_config": "hf/auto", f"{TRAIN}.hf_config": "Qwen/Qwen3-8B"}
    assert parse_arguments(["model=Qwen/Qwen3-8B"]).values == expected
    assert parse_arguments(["model=Qwen/Qwen3-8B", "search_config=hf/auto"]).values == expected


@pytest.mark.parametrize(
    "typed",
    [
        ["model=folder/hf_config=1", "num_nodes=2"],
        ["search_config=hf/own", "hf_config=config.json"],
        ["search_config=hf/auto", "from_job=job.sh"],
    ],
)
def test_a_suggested_command_is_spelled_as_it_was_typed(typed):
    assert shortened(parse_arguments(typed).repeatable) == typed


def test_a_short_key_counts_as_typed():
    assert request("hardware=local", "num_nodes=2", "gpus_per_node=3").job.hardware.world_size == 6
    assert request("num_nodes=2", *train(num_nodes=2)) == request(*train(num_nodes=2))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["time_limit=5"], ["ambiguous", "cluster.time_limit", "production.time_limit", f"{SERVE}.run.time_limit"]),
        (["version=0.16"], ["engine.version", "production.version"]),
        (["tp=2", *train(tensor_parallel_sizes=4)], ["tp=2", "tensor_parallel_sizes=4", "only one"]),
        (["tensor_parallel_sizes=4", "tp=2"], ["tp=2", "tensor_parallel_sizes=4"]),
        ([f"{TRAIN}={{num_nodes:2}}", "num_nodes=4"], ["num_nodes=4", "only one"]),
        (["card=h100", "hardware=a100"], ["card=h100", "hardware=a100"]),
        (["model=a/b", "hf_config=c/d"], ["a/b", "c/d"]),
        (["search_config=gpt3/7b", "model=a/b"], ["model=a/b", "search_config=gpt3/7b"]),
        (["nodes=2"], [f"Did you mean {TRAIN}.num_nodes"]),
        (["TP=2"], ["Did you mean tp?"]),
        (["batch_size=2"], ["global_batch_size", "micro_batch_sizes"]),
    ],
)
def test_an_unclear_key_is_refused_with_its_meanings(arguments, words):
    with pytest.raises(InputError) as refusal:
        load_settings(parse_arguments(arguments))
    assert all(word in str(refusal.value) for word in words), refusal.value


def test_a_knob_that_only_training_would_use_is_pointed_out():
    assert any("run.tp" in note for note in request("run_training_hp_search=false", "tp=2").deployment.notes)
    assert not any("run.tp" in note for note in request("tp=2").deployment.notes)


def test_the_api_takes_short_keys(tmp_path):
    overrides = {"hardware": "a100", "num_nodes": 2, "tp": [2, 4], "mbs": 1, "base_results_dir": tmp_path}
    choices = api.plan("gpt3/tiny", overrides)
    assert {(one.tp, one.mbs, one.tp * one.pp * one.dp) for one in choices} == {(2, 1, 16), (4, 1, 16)}
    assert choices[0].folder == Path(tmp_path, "gpt3/tiny")


def test_a_knob_that_follows_from_the_others_says_so():
    with pytest.raises(InputError, match="dp cannot be set: it follows from"):
        request("dp=4")
