import signal
import threading
import time
from itertools import permutations

import pytest

from hpsearch.core.trial import Outcome, Source, Status, Trial
from hpsearch.core.units import GIB
from hpsearch.plan.training import base_of
from hpsearch.search.ranking import judge_all, rank
from hpsearch.search.store import STORE_FILE
from tests.builders import GPT, job, layout, plan
from tests.search.simulated import QUIET, search, timed

TOY = plan(job(GPT, gpus=2, batch=8, usable_memory=1))


def ranking(outcomes):
    trials = [Trial(layout(dp=2, act_ckpt_layers=count), outcome) for count, outcome in enumerate(outcomes)]
    return rank(TOY, Source.MEASURED, judge_all(TOY, Source.MEASURED, trials), top_n=2)


def test_the_fastest_trial_wins_in_any_order():
    for order in permutations([4, 1, 3, 2]):
        assert [result.step_time for result in ranking(map(timed, order)).ranked] == [1, 2, 3, 4]


def test_a_layout_without_headroom_keeps_its_timing_but_is_not_ranked():
    ranked = ranking([timed(1.00, 79 * GIB), timed(1.02, 70 * GIB)])
    assert [result.step_time for result in ranked.ranked] == [1.02]
    assert [(result.status, result.step_time) for result in ranked.failed] == [(Status.NO_HEADROOM, 1.00)]


def test_the_grid_tries_every_layout_at_every_checkpoint_count(tmp_path):
    results, _ = search(TOY, tmp_path, lambda order: timed(1), max_trials=1000)
    assert len({result.layout for result in results}) == len(results)
    assert len(results) == sum(max(base.stage_layers) + 1 for base in TOY.bases)


@pytest.mark.parametrize("strategy", ["grid", "tpe"])
def test_a_search_killed_in_mid_write_keeps_its_trials_and_runs_only_the_rest(tmp_path, strategy):
    ran = []

    def run(order):
        ran.append(order.layout)
        return timed(1 + len(ran) % 3)

    search(TOY, tmp_path, run, strategy, max_trials=3)
    with (tmp_path / STORE_FILE).open("a") as journal:
        journal.write('{"op_code": 4, "worker_id": "half a rec')
    search(TOY, tmp_path, run, strategy, max_trials=10)
    results, reason = search(TOY, tmp_path, run, strategy, max_trials=10)
    assert [result.layout for result in results] == ran
    assert len(set(ran)) == 10
    assert "limit_search_runs" in reason


def test_ctrl_c_stops_a_search_in_mid_trial_even_if_the_trials_thread_receives_it(tmp_path):
    """The kernel may hand a signal to any thread, and often does to one that is starting kubectl or squeue."""
    stopped, ended = threading.Event(), threading.Event()

    def run(order):
        time.sleep(0.2)  # until the loop waits
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        stopped.wait(30)
        ended.set()
        return timed(1)

    with pytest.raises(KeyboardInterrupt):
        search(TOY, tmp_path, run, max_trials=1)
    assert not ended.is_set()
    stopped.set()


def test_a_long_trial_gives_news_while_it_runs(tmp_path, monkeypatch):
    news = threading.Event()
    monkeypatch.setattr("hpsearch.search.loop._NEWS_SECONDS", 1)
    monkeypatch.setattr(QUIET, "waiting", news.set)
    (result,), _ = search(TOY, tmp_path, lambda order: timed(1 if news.wait(30) else 2), max_trials=1)
    assert result.step_time == 1


def test_a_failed_trial_is_run_again_only_on_request(tmp_path):
    search(TOY, tmp_path, lambda order: Outcome(Status.ERROR, "no driver"), max_trials=1)
    assert search(TOY, tmp_path, lambda order: timed(1), max_trials=1)[0][0].status is Status.ERROR
    assert search(TOY, tmp_path, lambda order: timed(1), max_trials=1, retry_failed=True)[0][0].status is Status.OK
    assert search(TOY, tmp_path, None, max_trials=1)[0][0].status is Status.OK


def test_stored_trials_outside_a_narrower_space_are_not_ranked(tmp_path):
    search(TOY, tmp_path, lambda order: timed(1), max_trials=1000)
    results, _ = search(plan(TOY.job, tp=(2,)), tmp_path, lambda order: timed(1), max_trials=1000)
    assert sum(result.trials - 1 for result in results) == 2  # only its own finalists ran again
    assert {result.layout.tp for result in results} == {2}


def test_gpu_hours_end_a_search(tmp_path):
    results, reason = search(TOY, tmp_path, lambda order: timed(1, wall_seconds=1800, devices=2), max_gpu_hours=3)
    assert len(results) == 3 and "max_gpu_hours" in reason


@pytest.mark.parametrize("error", [0.9, 1.1])
def test_the_search_asks_anew_for_the_fewest_checkpoints_that_really_fit(tmp_path, error):
    tight = plan(job(batch=512), tp=(1,), pp=(1,), mbs=(8,), zero_stage=(3,))
    predicted = tight.fitting[0].layout

    def real_peak(layout):
        return tight.estimate(layout).memory.total * error

    def run(order):
        layout = order.layout
        fits = real_peak(layout) <= tight.capacity
        return timed(tight.estimate(layout).step_time, round(real_peak(layout))) if fits else Outcome(Status.OOM)

    results, _ = search(tight, tmp_path, run, "guided")
    truth = tight.fewest_that_fit(base_of(predicted), lambda layout: real_peak(layout) <= tight.memory_limit)
    assert rank(tight, Source.MEASURED, results, 1).ranked[0].layout == truth != predicted


@pytest.mark.parametrize("error", [0.8, 1, 1.3])
def test_observed_memory_decides_which_ten_different_layouts_are_ranked(tmp_path, error):
    large = plan(job(nodes=2, batch=512))

    def trace(order):
        layout = order.layout
        return Outcome(Status.OK, allocated_bytes=round(large.estimate(layout).memory.allocated * error))

    results, _ = search(large, tmp_path, trace, source=Source.TRACED)
    ranked = rank(large, Source.TRACED, results, 10).ranked
    assert len({base_of(result.layout) for result in ranked}) == 10
    assert all(result.outcome.allocated_bytes < result.peak_bytes <= large.memory_limit for result in ranked)
    assert len(results) < 30
