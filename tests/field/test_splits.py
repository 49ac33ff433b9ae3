"""Models that a degree of parallelism does not divide evenly."""

import tomllib
from pathlib import Path

import pytest

from hpsearch.config.catalog import load_profile
from hpsearch.config.compose import load_settings, parse_arguments
from hpsearch.config.serving import build_serving_request
from hpsearch.core.recipe import Recipe, Version
from hpsearch.core.trial import Status
from hpsearch.models import FAMILIES
from hpsearch.plan.rules import refusal
from hpsearch.trainers.merging import option_values
from hpsearch.trainers.registry import PRODUCTION_TRAINERS, trainer_of
from tests.actions.test_serving import ONLY, infer
from tests.builders import LLAMA_8B, job, layout, request
from tests.models.configs import written

MIXTRAL = FAMILIES["mixtral"].of_size(47e9).build()


def trainer(name, **recipe):
    own_flavor = '[model]\nname = "llama3"\nflavor = "ours"' if name == "torchtitan" else None
    return trainer_of(Recipe(trainer=name, config=own_flavor, **recipe))


def why_not(own, whole, shape):
    return own.job_refusal(whole) or refusal(whole, load_profile(own.profile), shape) or own.refusal(whole, shape)


def on_vllm(tp, heads, kv_heads, vocabulary=32256):
    config = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64 * heads, "vocab_size": vocabulary}
    config |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "intermediate_size": 192 * heads}
    sizes = infer(engine="vllm", tensor_parallel_sizes=tp, pipeline_parallel_sizes=1, batch_sizes=1)
    arguments = [*ONLY, f"model={written(config, Path('model'))}", "hardware=h100", *sizes]
    asked = build_serving_request(load_settings(parse_arguments(arguments)), request(*arguments))
    (candidate,) = asked.workload.plan.candidates
    return candidate


def launched_on_4_stages(name):
    whole, shape = job(LLAMA_8B.reshaped(num_layers=30)), layout(30, pp=4, dp=2, zero_stage=1)
    assert why_not(trainer(name), whole, shape) is None
    return trainer(name).script(whole, shape)


@pytest.mark.parametrize("name", ["megatron", "bridge"])
def test_megatrons_core_is_told_which_of_4_stages_have_the_30_layers(name):
    assert "Et*7|t*8|t*8|t*7L" in launched_on_4_stages(name).text()


def test_torchtitan_is_told_which_of_4_stages_have_the_30_layers():
    config = tomllib.loads(launched_on_4_stages("torchtitan").files["torchtitan.toml"])
    stages = config["parallelism"]["module_fqns_per_model_part"]
    layers = [name for stage in stages for name in stage if name.startswith("layers.")]
    assert len(stages) == 4 and layers == [f"layers.{number}" for number in range(30)]


def test_30_layers_on_4_stages_are_refused_for_a_trainer_whose_stages_are_equal():
    shapes = {layers: (job(LLAMA_8B.reshaped(num_layers=layers), gpus=4), layout(layers, pp=4)) for layers in (30, 32)}
    assert why_not(trainer("nemo"), *shapes[30]) and why_not(trainer("nemo"), *shapes[32]) is None


def test_2_kv_heads_are_copied_onto_4_ranks_by_megatron_0_16_and_vllm():
    whole = job(LLAMA_8B.reshaped(num_kv_heads=2), gpus=4)
    assert why_not(trainer("megatron", version=Version(0, 16)), whole, layout(32, tp=4)) is None
    assert on_vllm(tp=4, heads=32, kv_heads=2).status is Status.OK


@pytest.mark.parametrize("name", PRODUCTION_TRAINERS)
def test_no_trainer_puts_6_kv_heads_on_4_ranks(name):
    whole = job(LLAMA_8B.reshaped(hidden_size=3072, num_heads=24, num_kv_heads=6), gpus=4)
    assert "KV heads" in why_not(trainer(name), whole, layout(32, tp=4))


def test_vllm_does_not_put_6_kv_heads_on_4_ranks():
    refused = on_vllm(tp=4, heads=24, kv_heads=6)
    assert refused.status is Status.INVALID and "KV heads" in refused.reason


def test_vllm_is_refused_a_tp_of_6_that_divides_96_heads_but_not_the_vocabulary():
    refused = on_vllm(tp=6, heads=96, kv_heads=96, vocabulary=151552)
    assert refused.status is Status.INVALID and "vocabulary" in refused.reason
    assert on_vllm(tp=6, heads=96, kv_heads=96, vocabulary=151680).status is Status.OK


@pytest.mark.parametrize(
    ("knobs", "expert_tp"),
    [({"dp": 8, "ep": 8}, 1), ({"tp": 2, "pp": 2, "dp": 2, "ep": 2}, 2), ({"tp": 2, "pp": 2, "ep": 2, "etp": 1}, 1)],
)
def test_the_experts_tp_is_exported_even_where_it_is_megatrons_default(knobs, expert_tp):
    shape = layout(32, zero_stage=int("dp" in knobs), **knobs)
    whole = job(MIXTRAL, gpus=shape.world_size)
    assert why_not(trainer("megatron"), whole, shape) is None
    assert option_values(trainer("megatron").script(whole, shape).words)["expert-tensor-parallel-size"] == str(
        expert_tp
    )
    assert f"model.expert_tensor_parallel_size={expert_tp}" in trainer("bridge").script(whole, shape).words
