"""Decides which layouts run again: after a crash that was not their fault, to confirm a winner, or to break a tie."""

import math
import statistics
from collections.abc import Sequence

from hpsearch.core.objective import Objective
from hpsearch.core.result import Result
from hpsearch.core.trial import Fault, Order, Status
from hpsearch.search.ranking import best_first

_PROMISING = 1.4  # a crashed layout is retried if its predicted cost is within this factor of the leader's
_MOST_RUNS = 6  # of one layout
_WORTH_A_RERUN = 0.003  # the expected loss from picking the leader over a rival, as a fraction of the cost
# Close layouts are rerun until the search has had this many runs, and at least this many reruns.
_USUAL_RUNS, _FEWEST_RERUNS = 15, 3


def after_a_crash(results: Sequence[Result], objective: Objective) -> list[Order]:
    """Retries promising layouts that crashed once. Until one succeeds, only the first layout is retried."""
    ranked = best_first(results, objective)
    ratios = [result.seconds / result.estimate.step_time for result in results if result.step_time]

    def is_promising(result: Result) -> bool:
        if not ratios:
            return result is results[0]
        seconds = result.step_time or result.estimate.step_time * statistics.median(ratios)
        to_beat = ranked[0].cost(objective) if ranked else math.inf
        hoped = seconds / _PROMISING
        return hoped <= objective.max_seconds and objective.cost(result.layout, hoped) <= to_beat

    unlucky = (one for one in results if one.crashes == 1 and one.outcome.fault in (Fault.CLUSTER, Fault.UNKNOWN))
    return [Order(result.layout) for result in unlucky if is_promising(result)]


def to_confirm(results: Sequence[Result], objective: Objective) -> list[Order]:
    """Reruns the leader and the runner-up in turn, so that drift in the machine's speed affects both equally."""
    pruned = sorted((one for one in results if one.status is Status.PRUNED), key=lambda one: one.cost(objective))
    finalists = [*best_first(results, objective), *pruned][:2]
    due = [result for result in finalists if not result.is_confirmed and result.trials < _MOST_RUNS]
    return [Order(result.layout, is_long=True) for result in sorted(due, key=lambda result: result.trials)]


def to_settle(results: Sequence[Result], objective: Objective) -> list[Order]:
    """Reruns a layout if noise could change the winner, through a close rival or a time that is near the limit."""
    ranked, runs = best_first(results, objective), sum(result.trials for result in results)
    to_confirm_yet = sum(not result.is_confirmed for result in ranked[:4])  # reserve runs in case a finalist drops back
    if runs >= max(_USUAL_RUNS - to_confirm_yet, len(results) + _FEWEST_RERUNS):
        return []
    to_beat = ranked[0].cost(objective) if ranked else math.inf
    timed = [result for result in results if result.status in (Status.OK, Status.PRUNED)]
    due = [one for one in timed if one.cost(objective) <= to_beat and one.is_near(objective.max_seconds)]
    rivals = [one for one in timed if ranked and one is not ranked[0] and one.seconds <= objective.max_seconds]
    losses = {one.layout: _expected_loss(ranked[0], one, objective) for one in rivals}
    for rival in sorted(rivals, key=lambda one: -losses[one.layout]):
        if losses[rival.layout] > _WORTH_A_RERUN:
            due += sorted((ranked[0], rival), key=lambda one: -one.time_error / one.seconds)
    return [Order(result.layout, is_long=True) for result in due if result.trials < _MOST_RUNS][:1]


def _expected_loss(leader: Result, rival: Result, objective: Objective) -> float:
    std = math.hypot(*(max(one.time_error, (one.error_bar or 0) / 2) / one.seconds for one in (leader, rival)))
    lead, normal = math.log(rival.cost(objective) / leader.cost(objective)) / std, statistics.NormalDist()
    return std * (normal.pdf(lead) - lead * normal.cdf(-lead))
