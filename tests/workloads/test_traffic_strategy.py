"""Which deployments are timed, against a server whose times come from a formula and not from our simulation."""

import pytest

from hpsearch.core.traffic import Answer
from hpsearch.core.trial import Fault, Outcome, Source, Status, Trial
from hpsearch.search.ranking import rank
from hpsearch.workloads.traffic.objective import gpus_of
from hpsearch.workloads.traffic.strategy import LoadTesting
from tests.workloads.test_traffic_plan import LLAMA, traced, workload_of

RATE, LIMIT = 20, 0.05
ASKED = f"{LLAMA} request_rate={RATE} max_tpot_ms=50 run.tp=[4,8] run.pp=1 max_num_batched_tokens=2048"


def per_token(layout, idle, capacity):
    """Processor sharing: a token slows down as the replica's share of the traffic nears its capacity."""
    return idle[layout.tp] / max(1 - RATE / layout.replicas / capacity[layout.tp], 0.01)


def searched(outcome_of):
    plan = workload_of(ASKED).plan
    method, trials = LoadTesting(plan, exhaustive=False), []
    while orders := method.orders(trials, 100):
        trials.append(Trial(orders[0].layout, outcome_of(orders[0].layout, plan.estimate(orders[0].layout).trial)))
        assert len(trials) < 30
    return rank(plan, Source.MEASURED, method.results(trials), None), trials


def timed(seconds, load):
    answers = tuple(Answer(one.arrival, 0.2, 0.2 + 255 * seconds, 256) for one in load.requests[load.counted])
    return Outcome(Status.OK, step_times=(answers[0].latency,), answers=answers, steps_run=len(answers), is_long=True)


@pytest.mark.parametrize(
    ("idle", "capacity"),
    [
        ({4: 0.018, 8: 0.012}, {4: 12, 8: 19}),
        ({4: 0.03, 8: 0.02}, {4: 6, 8: 9}),  # far slower than predicted
        ({4: 0.009, 8: 0.006}, {4: 26, 8: 40}),  # far faster
        ({4: 0.04, 8: 0.014}, {4: 8, 8: 16}),  # the prediction's favourite is the worse
    ],
)
def test_the_truly_cheapest_is_found_and_confirmed_in_few_trials(idle, capacity):
    ranking, trials = searched(lambda layout, load: timed(per_token(layout, idle, capacity), load))
    winner = ranking.ranked[0]
    options = (winner.layout.but(tp=tp, replicas=count) for tp in (4, 8) for count in range(1, 50))
    assert gpus_of(winner.layout) == min(gpus_of(one) for one in options if per_token(one, idle, capacity) <= LIMIT)
    assert winner.is_confirmed and len(trials) <= 14


def test_a_trial_of_a_traces_peak_does_not_stand_for_the_time_of_the_whole_trace(tmp_path):
    trace = traced([(at / 10_000, 1024, 256) for at in range(20_000)], tmp_path)
    plan = workload_of(f"{LLAMA} {trace} max_ttft_ms=1000000 run.tp=4 run.pp=1 max_num_batched_tokens=2048").plan
    layout = plan.fitting[0].layout.but(replicas=1)
    load = plan.estimate(layout).trial
    answers = tuple(Answer(one.arrival, at / 5, at / 5 + 10, 256) for at, one in enumerate(load.requests))
    outcome = Outcome(Status.OK, step_times=(len(answers) / 10 + 10,), answers=answers, steps_run=len(answers))
    (result,) = LoadTesting(plan, exhaustive=False).results([Trial(layout, outcome)])
    assert 2.5 < plan.objective.requests_per_second(layout, result.service) < 10  # the server answered 5 a second


def test_a_server_that_turns_requests_away_when_it_is_busy_gets_more_replicas():
    def outcome(layout, load):
        rejecting = Outcome(Status.ERROR, "9 of 400 requests failed", fault=Fault.LAYOUT)
        return rejecting if layout.replicas < 5 else timed(0.02, load)

    ranking, _ = searched(outcome)
    assert ranking.failed and ranking.ranked[0].layout.replicas >= 5


def test_a_deployment_that_misses_when_it_runs_again_does_not_win():
    seen = []

    def outcome(layout, load):
        seen.append(layout)
        is_slow = gpus_of(layout) < gpus_of(seen[0]) or (layout == seen[0] and len(seen) > 1)
        return timed(0.051 if is_slow else 0.049, load)

    ranking, _ = searched(outcome)
    assert seen[0] in [one.layout for one in ranking.late] and ranking.ranked[0].layout != seen[0]


def test_a_broken_set_up_ends_the_search_early():
    ranking, trials = searched(lambda layout, load: Outcome(Status.ERROR, "no such flag", fault=Fault.LAYOUT))
    assert not ranking.rows and len(trials) == 4


def test_a_limit_that_no_lighter_load_meets_is_given_up_after_a_few_trials():
    ranking, trials = searched(lambda layout, load: timed(2 * LIMIT, load))
    assert not ranking.ranked and 2 <= len(trials) <= 14
