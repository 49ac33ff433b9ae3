"""The choice of inference trials, against simulated clusters that differ from the forecast."""

import math
import random
from collections import namedtuple
from copy import copy
from dataclasses import replace

import pytest

from hpsearch.config.catalog import load_server
from hpsearch.core.generation import Generation
from hpsearch.core.serving import per_gpu
from hpsearch.core.space import Space
from hpsearch.core.trial import Outcome, Source, Status, Trial
from hpsearch.search.methods import Measuring
from hpsearch.search.ranking import rank
from hpsearch.workloads.serve.plan import ServingPlan, Throughput
from hpsearch.workloads.serve.strategy import Batches
from tests.builders import GPT_7B, job

SERVED = replace(job(GPT_7B.reshaped(seq_length=576)), generation=Generation(input_len=512, output_len=64))
PLAN = ServingPlan(SERVED, load_server("vllm"), Space())
Row = namedtuple("Row", "rank result")


def search(truth, limit, **options):
    plan, trials = copy(PLAN), []
    plan.objective = Throughput(limit)
    batches = Batches(plan, top_n=3, **options)
    method = Measuring(plan, batches, batches.untried, "done")
    while orders := method.orders(trials, 100):
        trials.append(Trial(orders[0].layout, replace(truth(orders[0].layout), is_long=orders[0].is_long)))
    return [Row(*row) for row in rank(plan, Source.MEASURED, method.results(trials), None).rows], trials


def timed(seconds):
    return Outcome(Status.OK, step_times=(seconds, seconds))


@pytest.mark.parametrize("seed", range(12))
def test_it_finds_the_best_batch_with_few_trials_where_the_forecast_is_wrong(seed):
    draw = random.Random(seed)
    overall, slope, limit = draw.uniform(0.6, 2), draw.uniform(-0.1, 0.1), draw.choice([1.5, 3, 6])
    biases = {(layout.tp, layout.pp): overall * draw.uniform(0.8, 1.25) for layout in PLAN.valid}

    def latency(layout):
        return PLAN.estimate(layout).step_time * biases[layout.tp, layout.pp] * (layout.mbs / 16) ** slope

    rows, trials = search(lambda layout: timed(latency(layout)), limit)
    within = [row.layout for row in PLAN.fitting if latency(row.layout) <= limit]
    assert rows[0].result.layout == max(within, key=lambda layout: per_gpu(layout, latency(layout)))
    assert len(trials) < len(PLAN.fitting) / 5


def test_even_a_grid_runs_no_batch_that_cannot_fit_or_cannot_meet_the_limit():
    def truth(layout):
        return Outcome(Status.OOM) if layout.mbs > 8 * layout.tp else timed(PLAN.estimate(layout).step_time)

    _, trials = search(truth, limit=1, exhaustive=True)
    tried, fitting = {trial.layout for trial in trials}, {row.layout for row in PLAN.fitting}
    assert {one for one in fitting if (truth(one).step_time or math.inf) <= 1} <= tried <= fitting
    assert max(PLAN.estimate(layout).step_time for layout in tried) < 1.6
    for number, trial in enumerate(trials):
        too_large = [one.layout for one in trials[:number] if one.outcome.status is Status.OOM]
        assert not any(
            replace(one, mbs=trial.layout.mbs) == trial.layout and one.mbs < trial.layout.mbs for one in too_large
        )


def test_under_a_limit_that_nothing_meets_it_times_only_the_closest():
    rows, trials = search(lambda layout: timed(PLAN.estimate(layout).step_time), limit=0.001)
    assert [trial.layout for trial in trials] == [min(PLAN.valid, key=lambda one: PLAN.estimate(one).step_time)]
    assert rows[0].rank is None


def test_a_leader_that_met_the_limit_by_luck_is_timed_again():
    best = search(lambda layout: timed(PLAN.estimate(layout).step_time), limit=3)[0][0].result.layout
    limit = PLAN.estimate(best).step_time
    luck = iter([0.998 * limit, 1.05 * limit, 1.05 * limit])
    rows, _ = search(lambda layout: timed(next(luck) if layout == best else PLAN.estimate(layout).step_time), limit)
    assert next(row.rank for row in rows if row.result.layout == best) is None


def test_a_broken_engine_costs_two_trials_for_each_tp_and_pp():
    rows, trials = search(lambda layout: Outcome(Status.ERROR), limit=3)
    assert not rows and len(trials) <= 2 * len({(layout.tp, layout.pp) for layout in PLAN.valid})


@pytest.mark.parametrize("limit", [1, 1.5, 2, 3, 6])
def test_one_error_costs_only_its_own_batch(limit):
    def latency(layout):
        return PLAN.estimate(layout).step_time

    luck = iter([Outcome(Status.ERROR)])
    rows, trials = search(lambda layout: next(luck, None) or timed(latency(layout)), limit)
    others = [row.layout for row in PLAN.fitting if latency(row.layout) <= limit and row.layout != trials[0].layout]
    assert rows[0].result.layout == max(others, key=lambda layout: per_gpu(layout, latency(layout)))


def test_a_server_that_always_fills_the_card_still_gets_larger_batches():
    def truth(layout):
        nearly_full = int(0.92 * PLAN.job.hardware.device.memory_bytes)
        return replace(timed(PLAN.estimate(layout).step_time / 2), device_bytes=nearly_full)

    within = [row.layout for row in PLAN.fitting if truth(row.layout).step_time <= 1.5]
    best = max(within, key=lambda layout: per_gpu(layout, truth(layout).step_time))
    assert search(truth, limit=1.5, fills_memory=True)[0][0].result.layout == best
