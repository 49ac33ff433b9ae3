"""The knobs that vendors' engineers tune: which values are searched, and what each does to time and memory."""

from dataclasses import replace
from itertools import pairwise

import pytest

from hpsearch.config.catalog import load_profile
from hpsearch.core import options
from hpsearch.core.auto import recomputed_modules
from hpsearch.core.numerics import Numerics, Routing
from hpsearch.core.units import GIB
from hpsearch.cost.model import CostModel
from hpsearch.models import FAMILIES
from hpsearch.plan.gains import absent_library
from hpsearch.plan.rules import refusal
from tests.builders import LLAMA_8B, job, layout, plan, request

MEGATRON = load_profile("megatron")
QWEN = request("search_config=qwen3/30b_a3b", "seq_length=4096").job.model
ON_H100S = job(QWEN, nodes=2, batch=256, card="h100")
SPREAD = layout(48, dp=16, ep=16, zero_stage=1)


def estimate(shape, cluster=ON_H100S, **changes):
    cluster = replace(cluster, **changes)
    assert refusal(cluster, MEGATRON, shape) is None
    return CostModel(cluster, MEGATRON).estimate(shape)


@pytest.mark.parametrize(
    ("size", "nodes", "batch", "knobs"),
    [
        (8e9, 1, 128, {"dp": 8, "zero_stage": 3}),
        (70e9, 8, 128, {"tp": 4, "pp": 8, "vp": 5, "dp": 2, "zero_stage": 1}),
        (405e9, 128, 512, {"tp": 8, "pp": 8, "vp": 8, "cp": 2, "dp": 8, "zero_stage": 1}),
    ],
)
def test_the_layouts_that_nvidia_publishes_for_llama_3_on_h100s_are_offered_and_fit(size, nodes, batch, knobs):
    model = FAMILIES["llama"].of_size(size).with_length(8192).build()
    cluster = job(model, nodes=nodes, batch=batch, card="h100", precision="fp8")
    cluster = replace(cluster, numerics=Numerics(gradient_precision="bf16"))  # as its recipes have it
    pinned = plan(cluster, "megatron", mbs=(1,), **{"tp": (1,), "pp": (1,)} | {k: (v,) for k, v in knobs.items()})
    best = pinned.best()
    assert best and not best.act_ckpt_layers and best.dp_overlap


def test_each_further_set_of_modules_saves_memory_and_costs_time():
    model = request("search_config=deepseek/v2_lite").job.model
    cluster, plain = job(model, card="h100"), layout(model.num_layers, dp=8, ep=8, zero_stage=1)
    sets = [plain.but(recompute=modules) for modules in recomputed_modules(cluster, MEGATRON, plain)]
    costs = [estimate(one, cluster) for one in (*sets, plain.but(act_ckpt_layers=model.num_layers))]
    assert len(sets) == 5
    for fewer, more in pairwise(costs):
        assert more.memory.activations < fewer.memory.activations and more.step_time > fewer.step_time


def test_modules_are_recomputed_only_where_that_is_what_makes_a_layout_fit():
    rows = plan(ON_H100S, "megatron", tp=(1,), pp=(1,), ep=(8,), zero_stage=(1,))
    selective = [row.layout for row in rows.fitting if row.layout.recompute]
    assert selective and all(rows.estimate(one.but(recompute=0)).memory.total > rows.memory_limit for one in selective)


def test_an_expert_tp_of_1_holds_the_same_weights_as_splitting_each_expert():
    split, whole = (layout(48, tp=2, dp=8, zero_stage=1, **knobs) for knobs in ({"ep": 4}, {"ep": 8, "etp": 1}))
    assert estimate(whole).memory.weights == pytest.approx(estimate(split).memory.weights)
    assert estimate(whole).time.ep_traffic < estimate(split).time.ep_traffic


def test_deepep_sends_a_token_once_to_each_node():
    """Of eight copies, all-to-all sends four to the other node. DeepEP sends at most one."""
    plain, deep = (estimate(SPREAD.but(dispatcher=one)).time.ep_traffic for one in (options.ALLTOALL, options.DEEPEP))
    assert 3 < plain / deep < 5


def test_a_library_is_searched_only_if_it_is_there_and_its_gain_is_told_if_not():
    narrow = {"tp": (1,), "pp": (1,), "ep": (16,), "mbs": (1,)}
    without = plan(ON_H100S, "megatron", **narrow)
    having = plan(ON_H100S, "megatron", libraries=frozenset({"deepep", "hybridep"}), **narrow)
    assert not any(row.layout.dispatcher for row in without.candidates) and having.best().dispatcher
    gain = without.estimate(without.best()).step_time / having.estimate(having.best()).step_time - 1
    assert f"{gain:.0%} faster" in absent_library(without) and absent_library(having) is None
    assert "libraries=deepep or libraries=hybridep" in absent_library(without)
    assert absent_library(plan(ON_H100S, "torch", **narrow)) is None


def test_a_zero_group_keeps_a_copy_in_each_group_and_gathers_within_it():
    cluster = job(LLAMA_8B, nodes=4, batch=256, network_gbps_per_node=200)
    whole, grouped = (estimate(layout(32, dp=32, zero_stage=3, zero_group=size), cluster) for size in (0, 8))
    assert grouped.memory.optimizer == pytest.approx(4 * whole.memory.optimizer)
    assert grouped.time.dp_traffic < whole.time.dp_traffic / 2


@pytest.mark.parametrize("axis", ["tp", "dp", "ep"])
def test_an_overlap_hides_its_own_traffic_and_no_work(axis):
    shape = layout(48, tp=2, dp=8, ep=8, etp=1, zero_stage=1)
    plain, hidden = estimate(shape).time, estimate(shape.but(**{f"{axis}_overlap": 1})).time
    assert getattr(hidden, f"{axis}_traffic") < getattr(plain, f"{axis}_traffic") and hidden.matmul == plain.matmul


def test_overlaps_that_always_win_are_on_unless_they_are_listed():
    cluster, grid = job(LLAMA_8B, card="h100"), {"tp": (2,), "pp": (1,), "cp": (1,)}
    assert {(r.layout.tp_overlap, r.layout.dp_overlap) for r in plan(cluster, "megatron", **grid).fitting} == {(1, 1)}
    assert not any(row.layout.tp_overlap for row in plan(cluster, "megatron", tp_overlap=(0,), **grid).fitting)


def test_cuda_graphs_help_small_layers_of_experts_and_are_not_searched_for_large_dense_ones():
    on_b200s = job(QWEN, batch=256, card="b200", precision="mxfp8")
    plain, graphs = (estimate(layout(48, dp=8, ep=8, zero_stage=1, cuda_graphs=one), on_b200s) for one in (0, 2))
    assert graphs.time.host < plain.time.host > 0.2 * plain.step_time and graphs.memory.total > plain.memory.total
    assert not any(row.layout.cuda_graphs for row in plan(job(LLAMA_8B), "megatron", tp=(1, 2), cp=(1,)).fitting)


@pytest.mark.parametrize(
    ("knobs", "reason"),
    [
        ({"ep": 1, "ep_overlap": 1}, "EP overlap needs EP"),
        ({"pp": 2, "dp": 8, "ep": 8, "ep_overlap": 1}, "a VP above 1"),
        ({"ep_overlap": 1, "act_ckpt_layers": 48}, "EP overlap cannot be combined with checkpointed layers"),
        ({"ep_overlap": 1, "recompute": options.MOE}, "the module moe"),
        (
            {"cuda_graphs": options.LAYER_GRAPHS, "act_ckpt_layers": 48},
            "graphs of layers cannot be combined with checkpointed layers",
        ),
        ({"cuda_graphs": options.FULL_GRAPH}, "needs HybridEP"),
        ({"recompute": options.MLA_UP_PROJ}, "has no mla_up_proj"),
        ({"recompute": options.MOE_ACT, "act_ckpt_layers": 1}, "either whole layers or modules"),
        ({"tp_overlap": 1}, "needs sequence parallelism"),
        ({"ep": 1, "dispatcher": options.DEEPEP}, "experts on several ranks"),
        ({"zero_group": 3}, "does not divide"),
        ({"zero_group": 8}, "replicas of each expert"),
        ({"pp": 2, "dp": 8, "ep": 8, "vp": 2, "schedule": options.ZBV}, "has no zbv schedule"),
        ({"pp": 2, "dp": 8, "ep": 8, "zero_stage": 3}, "with a pipeline"),
    ],
)
def test_a_setting_is_refused_beside_one_that_excludes_it(knobs, reason):
    assert reason in refusal(ON_H100S, MEGATRON, layout(48, **{"dp": 16, "ep": 16, "zero_stage": 1} | knobs))


def test_natural_routing_costs_time_and_memory_under_ep_alone():
    natural, stated = Routing("natural"), Routing("natural", imbalance=2)
    even, usual, skewed = (estimate(SPREAD, routing=routing) for routing in (Routing(), natural, stated))
    assert even.step_time < usual.step_time < skewed.step_time
    assert even.memory.total < usual.memory.total < skewed.memory.total
    assert estimate(SPREAD.but(ep=1), routing=stated) == estimate(SPREAD.but(ep=1))


@pytest.mark.parametrize(
    ("numerics", "part", "saved_per_parameter"),
    [
        (Numerics(gradient_precision="bf16"), "gradients", 2),
        (Numerics(precision_aware_optimizer=True), "optimizer", 2 / 8),
        (Numerics(optimizer_precision="bf16"), "optimizer", 6 / 8),
    ],
)
def test_narrower_state_saves_its_bytes(numerics, part, saved_per_parameter):
    cluster, shape = job(LLAMA_8B), layout(32, dp=8, zero_stage=1)
    wide, narrow = (getattr(estimate(shape, cluster, numerics=one).memory, part) for one in (Numerics(), numerics))
    assert (wide - narrow) / GIB == pytest.approx(8_030_261_248 * saved_per_parameter / GIB, rel=1e-3)


def test_a_narrower_format_is_faster_but_less_than_its_peak_says():
    on_b200s, shape = job(LLAMA_8B, card="b200"), layout(32, dp=8, zero_stage=1)
    bf16, mxfp8, nvfp4 = (estimate(shape, on_b200s, precision=one).step_time for one in ("bf16", "mxfp8", "nvfp4"))
    assert nvfp4 < mxfp8 and 1.15 < bf16 / mxfp8 < 1.6
