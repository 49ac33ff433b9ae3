"""When nothing fits, the advice names the real obstacle, and the fix that it offers works."""

import re
from dataclasses import replace

from hpsearch.config.catalog import load_profile
from hpsearch.core.space import Space
from hpsearch.models import FAMILIES
from hpsearch.plan.advice import why_nothing_fits
from hpsearch.plan.training import TrainingPlan
from tests.builders import job, plan
from tests.models.test_mapping import mapped

LLAMA_70B = FAMILIES["llama"].of_size(70e9).with_length(4096).build()
MIXTRAL = FAMILIES["mixtral"].of_size(47e9).with_length(4096).build()


def number(key, advice):
    return int(re.search(rf"{key}=(\d+)", advice)[1])


def unsharded(job, layout):
    return "it cannot shard weights" if layout.zero_stage > 1 else None


def whole_only(job, layout):
    return "it runs only whole" if layout.tp * layout.pp * layout.cp * layout.ep > 1 else None


def test_a_batch_that_allows_too_few_replicas_is_named():
    asked = job(LLAMA_70B, nodes=11, batch=64)
    advice = why_nothing_fits(plan(asked, rules=(whole_only,)))
    assert plan(replace(asked, global_batch_size=number("global_batch_size", advice)), rules=(whole_only,)).best()


def test_a_batch_that_is_valid_but_leaves_nothing_that_fits_is_not_offered():
    advice = why_nothing_fits(plan(job(LLAMA_70B, nodes=3, batch=64), "megatron", pp=(1,), zero_stage=(0, 1)))
    assert "global_batch_size that works" not in advice and "back to auto" in advice


def test_more_nodes_come_with_the_batch_that_they_need():
    asked = job(LLAMA_70B, batch=8)
    advice = why_nothing_fits(plan(asked, rules=(whole_only,)))
    fixed = replace(asked.on_nodes(number("num_nodes", advice)), global_batch_size=number("global_batch_size", advice))
    assert plan(fixed, rules=(whole_only,)).best()


def test_more_nodes_come_with_freeing_the_listed_sizes_where_those_never_fit():
    asked = job(LLAMA_70B, batch=256)
    advice = why_nothing_fits(plan(asked, tp=(1,), pp=(1,), zero_stage=(0,)))
    assert "back on auto" in advice and plan(asked.on_nodes(number("num_nodes", advice))).best()


def test_rules_that_exclude_all_that_fits_on_any_cluster_are_named():
    advice = why_nothing_fits(plan(job(LLAMA_70B, batch=256), "megatron", rules=(whole_only, unsharded)))
    assert "would fit, but" in advice and "num_nodes=" in advice and "smaller model" not in advice


def test_a_trainers_lack_of_context_parallelism_is_named():
    long = FAMILIES["llama"].of_size(8e9).with_length(2**21).build()
    advice = why_nothing_fits(plan(job(long, batch=8)))
    assert "has no context parallelism" in advice and "smaller model" not in advice
    assert advice.endswith("Choose a trainer that can run it, a shorter seq_length or hardware with more memory.")


def test_a_shorter_sequence_is_not_offered_where_the_weights_are_what_does_not_fit():
    advice = why_nothing_fits(plan(job(LLAMA_70B, batch=256), "megatron", rules=(whole_only, unsharded)))
    assert advice.endswith("Choose a trainer that can run it or hardware with more memory.")


def test_a_trainers_lack_of_expert_parallelism_is_named():
    profile = replace(load_profile("megatron"), expert_parallel=False)
    space = Space(max_model_parallel_size=1)
    advice = why_nothing_fits(TrainingPlan(job(MIXTRAL, nodes=4, batch=256), profile, space))
    assert f"would fit, but {profile.name} has no expert parallelism" in advice


def test_what_the_mapping_leaves_out_is_named():
    model = mapped({"model_type": "jamba", "hidden_size": 2**16, "num_hidden_layers": 2, "intermediate_size": 2**20})
    advice = why_nothing_fits(plan(job(model, batch=256), "megatron"))
    assert "does not know how to split mamba" in advice and "smaller model" not in advice


def test_a_trainer_that_refuses_every_layout_does_not_blame_the_size():
    advice = why_nothing_fits(plan(job(LLAMA_70B, batch=256), rules=(lambda job, layout: "it never runs",)))
    assert "it never runs" in advice and "Choose" not in advice
