"""A pruned plan against the one that costs every layout, and the bounds against the cost."""

import json
from dataclasses import replace
from functools import cache, partial
from itertools import islice, product
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpsearch.core.finetuning import Finetuning
from hpsearch.core.numerics import Routing
from hpsearch.core.trial import Outcome, PieceTimes, Status, Trial
from hpsearch.cost.model import timing_key
from hpsearch.plan.advice import cause_of_no_fit
from hpsearch.plan.shortlist import shortlist
from hpsearch.plan.space import LayoutTree, grid_of
from hpsearch.plan.training import TrainingPlan, base_of, with_checkpoints
from hpsearch.search.methods import Slicing
from hpsearch.search.ranking import best_first
from hpsearch.search.strategies import grid
from tests.builders import LLAMA_8B, job, plan, request, train
from tests.models.configs import ALL_TOYS, model_of, widened
from tests.search.simulated import search, timed

TRAINERS = ["megatron", "torch", "generic", "nanotron", "fsdp", "nemo", "megatron_deepspeed", "internlm", "deepspeed"]
TRAINERS += ["megatron", "bridge", "torchtitan"]  # which have the most knobs
PRESETS = ["gpt3/0.126b", "llama/8b", "mixtral/8x7b", "t5/0.22b", "bert/0.11b"]
LISTS = {"tp": (2, 1, 5), "pp": (4, 1), "vp": (1, 3), "mbs": (4, 1, 5), "zero_stage": (2, 1), "act_ckpt_layers": (0, 2)}
LISTS |= {"recompute": (0, 2, 16), "cuda_graphs": (2, 0), "dp_overlap": (0, 1), "ep_overlap": (1, 0)}
# Their layers differ, or their ends hold more than a table.
UNEVEN = [widened(model_of(ALL_TOYS[name]), 64) for name in ("deepseek_v3", "nemotron_h with experts", "qwen3_next")]
UNEVEN.append(widened(model_of(ALL_TOYS["qwen3_vl"]), 16).reshaped(image_tokens=512))


def even_stages(job, layout):
    return "uneven" if len(set(layout.stage_layers)) > 1 else None


@cache
def windowed(num_layers, seq_length):
    """Two kinds of layer, mixed."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 8, "num_key_value_heads": 4}
    config = {"model_type": "gemma3_text", "num_hidden_layers": num_layers, "sliding_window": 256, **sizes}
    with TemporaryDirectory() as folder:
        (path := Path(folder, "config.json")).write_text(
            json.dumps(config | {"sliding_window_pattern": 3, "vocab_size": 32000})
        )
        return request("search_config=hf/auto", *train(hf_config=path, seq_length=seq_length)).job.model


@cache
def preset(name, **shape):
    return request(f"search_config={name}", *train(**shape)).job.model


@st.composite
def plans(draw):
    shape = {"num_layers": draw(st.integers(1, 9)), "seq_length": draw(st.sampled_from([512, 8192]))}
    model = preset(draw(st.sampled_from(PRESETS)), **shape)
    if draw(st.integers(0, 4)) == 4:
        model = windowed(**shape)
    if draw(st.booleans()):
        model = draw(st.sampled_from(UNEVEN)).reshaped(**shape)
    cluster = job(
        model,
        gpus=draw(st.sampled_from([2, 4, 6])),
        nodes=draw(st.integers(1, 2)),
        batch=draw(st.sampled_from([4, 12, 16, 96])),
        card=draw(st.sampled_from(["a100", "h100_nvl"])),
        memory_gb=draw(st.sampled_from([2, 4, 8, 16, 40, 80])),
        network_gbps_per_node=draw(st.sampled_from([1, 100, 1600])),
    )
    if draw(st.integers(0, 5)) == 5:
        cluster = replace(cluster, finetuning=Finetuning())
    listed = {knob: LISTS[knob] for knob in draw(st.lists(st.sampled_from(list(LISTS)), max_size=2))}
    rules = draw(st.sampled_from([(), (), (even_stages,)]))
    cluster = replace(cluster, routing=Routing(draw(st.sampled_from(["natural", "balanced"]))))
    space = {"top_n": draw(st.integers(1, 20)), "libraries": frozenset(draw(st.sampled_from([[], ["hybridep"]])))}
    return plan(cluster, draw(st.sampled_from(TRAINERS)), rules=rules, **space, **listed)


def pruned(whole):
    class Pruned(TrainingPlan):
        is_pruned, ranks_kept = True, whole.space.top_n

    return Pruned(whole.job, whole.profile, whole.space, lambda job, profile: whole.cost)


@given(plans())
def test_the_pruned_ranking_is_the_exhaustive_one(whole):
    part, top_n = pruned(whole), whole.space.top_n
    assert not whole.is_pruned
    assert part.fitting[:top_n] == whole.fitting[:top_n]
    assert list(part.fastest()) == [row.layout for row in whole.fitting]
    assert set(part.candidates) <= set(whole.candidates)
    assert bool(part.bases) == bool(whole.bases)
    if whole.bases and not whole.fitting:
        least = [min(row.estimate.memory.total for row in one.candidates if row.estimate) for one in (part, whole)]
        assert least[0] == least[1] and "closest to fitting" in cause_of_no_fit(part)
    listed = whole.space.listed
    shown = {tuple(getattr(row.layout, knob) for knob in listed) for row in part.candidates}
    assert shown == set(product(*listed.values()))
    for row in whole.candidates[:: len(whole.candidates) // 20 + 1]:
        assert part.offers(row.layout) == (row.status is not Status.INVALID)
        assert not part.offers(row.layout.but(mbs=7))


@given(plans())
def test_every_bound_is_below_the_cost(whole):
    bounds = whole.cost.bounds()
    for base in whole.bases[:: len(whole.bases) // 60 + 1]:
        branch = base.but(vp=1, zero_stage=0, zero_group=0, stage_layers=())
        least = max(bounds.memory(branch.but(mbs=mbs)) for mbs in (1, base.mbs // 2 or 1, base.mbs))  # grows_memory
        for count in whole.counts(base):
            cost = whole.estimate(with_checkpoints(base, count))
            assert least <= cost.memory.total
            assert bounds.checkpoints(base, cost.memory.total) <= count
            work = bounds.least_work(branch, cost.memory.total, partial(list, [branch]))
            times = bounds.branch_time(branch, work(base.mbs)), bounds.rough_time(base, work(base.mbs))
            outlined = (bounds.outlined_time(branch.but(mbs=mbs), work(mbs)) for mbs in (1, base.mbs))
            assert max(*times, *outlined, bounds.time(base, cost.memory.total)) <= cost.step_time


@settings(max_examples=20)
@given(plans())
def test_the_branches_hold_every_valid_layout_once(whole):
    tree = LayoutTree(whole.job, whole.profile, whole.space)
    below = [row for grid in tree.grids() for branch in tree.branches(grid) for row in tree.layouts_of(branch)]
    assert sorted(one for one, why in below if not why) == sorted(one for one, why in tree.layouts() if not why)


def test_a_knob_that_the_bounds_do_not_know_leaves_only_the_work():
    whole = plan(job(LLAMA_8B), "megatron", pp=(4,), vp=(1,), tp=(1,), mbs=(1,))
    bounds, base = whole.cost.bounds(), whole.bases[0]
    other = base.but(offload=1)
    assert bounds.memory(other) == bounds.checkpoints(other, 1) == 0 < bounds.memory(base)
    assert 0 < bounds.time(other, 1) == bounds.branch_time(other) < bounds.branch_time(base)


def test_a_deep_model_is_planned_from_few_of_its_layouts():
    asked = request("search_config=gpt3/175b", "hardware=h100", *train(num_layers=1000))
    usual = asked.workload.plan
    deep, costed = usual.varied(space=replace(usual.space, top_n=150)), []
    estimate = deep.cost.estimate
    deep.cost.estimate = lambda layout: costed.append(layout) or estimate(layout)
    assert deep.is_pruned and len(deep.fitting) >= 150
    assert len(costed) < sum(1 for _ in deep.every_layout()) / 10
    skipped = next(islice(deep.fastest(), 200, None))
    assert skipped not in {row.layout for row in deep.candidates} and deep.offers(skipped)


@pytest.mark.parametrize("name", ["llama/405b", "mixtral/8x22b", "t5/203b"])
def test_the_largest_presets_keep_every_row(name):
    asked = request(f"search_config={name}", "hardware=h100", "engine.profile=generic", "action=plan")
    assert not asked.workload.plan.is_pruned


WHOLE = plan(job(LLAMA_8B, nodes=2, batch=32), vp=(1, 2), top_n=3)


def test_timed_slices_rank_a_pruned_plan_as_they_do_the_whole():
    part, firsts = pruned(WHOLE), {}
    for row in WHOLE.fitting:
        firsts.setdefault(timing_key(row.layout), row.layout)
    assert part.best_of_each_slice() == list(firsts.values())
    timings = {  # the more TP, the faster: far from what is predicted
        (tp, mbs, ep): PieceTimes(
            embedding=1e-3,
            layer=mbs / tp**2,
            checkpointed_layer=2 * mbs / tp**2,
            head=1e-3,
            update_per_parameter=1e-12,
            handling_per_parameter=0,
        )
        for tp, mbs, ep in list(firsts)[1:]
    }
    cost = WHOLE.cost.with_timings(timings)
    expected = sorted(WHOLE.fitting_when_timed(timings), key=lambda layout: sum(cost.step_time(layout)))
    assert part.fitting_when_timed(timings)[:3] == expected[:3]
    assert expected[0] not in {row.layout for row in part.fitting}
    search = Slicing(part)
    slices = [order.layout for order in search.orders([], 100)]
    trials = [Trial(one, Outcome(Status.OK, pieces=timings.get(timing_key(one)))) for one in slices[1:]]
    assert best_first(search.results(trials), part.objective)[0].layout == expected[0]


def test_a_pruned_plan_can_be_narrowed_to_one_dp():
    narrowed = pruned(WHOLE.varied(space=WHOLE.space.listing(dp=(1,))))
    assert narrowed.fitting[0] == next(row for row in WHOLE.fitting if row.layout.dp == 1)


def test_a_grid_search_goes_down_the_same_list():
    assert grid(pruned(WHOLE), [])[:50] == grid(WHOLE, [])[:50]


def test_a_measured_search_reaches_what_the_cost_model_underrates(tmp_path_factory, monkeypatch):
    monkeypatch.setattr("hpsearch.plan.shortlist._FASTEST", 5)
    part = pruned(WHOLE)

    def seconds(layout):
        time = WHOLE.estimate(layout).time
        return sum(time) + 30 * time.dp_traffic

    def run(order):
        peak = WHOLE.estimate(order.layout).memory.total
        return timed(seconds(order.layout), round(peak)) if peak <= WHOLE.capacity else Outcome(Status.OOM)

    best = min((row.layout for row in WHOLE.fitting), key=seconds)
    assert base_of(best) not in part.bases and len(start := shortlist(part, [], [])) < len(WHOLE.bases) / 3
    assert set(map(grid_of, start)) >= {grid_of(row.layout) for row in WHOLE.fitting}
    results, _ = search(part, tmp_path_factory.mktemp("part"), run, "guided")
    assert best_first(results, part.objective)[0].step_time <= 1.015 * seconds(best)
    assert len(results) <= len(search(WHOLE, tmp_path_factory.mktemp("whole"), run, "guided")[0])


def test_the_pruned_ranking_holds_where_dp_overlap_is_slower_than_none():
    """The overlap is listed, reduces wider gradients, and hides nothing for this trainer."""
    model = UNEVEN[1].reshaped(num_layers=3, seq_length=512)
    cluster = job(model, gpus=6, nodes=2, batch=96, memory_gb=40, network_gbps_per_node=1)
    whole = plan(replace(cluster, finetuning=Finetuning()), "deepspeed", dp_overlap=(0, 1))
    layouts, seconds = [row.layout for row in whole.fitting], lambda layout: whole.estimate(layout).step_time
    assert any(seconds(one.but(dp_overlap=1)) > seconds(one) for one in layouts)
    assert list(pruned(whole).fastest()) == layouts
