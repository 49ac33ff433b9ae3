"""Decides which deployments are timed. Each trial corrects the simulation, which then resizes every layout."""

import math
import statistics
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from hpsearch.core.layout import Layout
from hpsearch.core.result import Result, Untried
from hpsearch.core.traffic import Answer, Service, growth
from hpsearch.core.trial import Order, Source, Status, Trial
from hpsearch.search import reruns
from hpsearch.search.methods import Method
from hpsearch.search.ranking import best_first, judge_all
from hpsearch.workloads.traffic.objective import gpus_of, grid_of, in_words, service_of, unsized
from hpsearch.workloads.traffic.plan import TrafficPlan

_SLOWNESSES = [1.01**power for power in range(-700, 701)]
_MARGIN_IF_TIMED, _MARGIN_IF_UNTIMED = 1.05, 1.25  # how much faster than its corrected prediction a layout may be
_MARGIN_UNTIL_TWO_ARE_TIMED = 1.6  # with one layout timed, nothing shows how well the simulation compares layouts
_WORTH_A_TRIAL = 0.98  # a trial must promise a cost below this fraction of the leader's
_FEWER = 0.97  # a trial that checks whether the leader needs all its GPUs has at most this fraction of them
_HELPS = 0.9  # half the load must bring a deployment's miss below this fraction
_MOST_RESIDUAL = 4
_MOST_TRIALS = 3  # for one parallel layout at one size, counting failures and other limits on sequences and tokens
_MISS = Service(math.inf, math.inf, math.inf, 1, 0, overload=math.inf)


class _Correction(NamedTuple):
    slowness: float = 1  # the factor on step times with which the simulation matches the trial's mean latency
    first_token: float = 1  # the remaining factors on TTFT and TPOT
    per_token: float = 1


class LoadTesting(Method):
    when_done = "no untried deployment is likely to win"

    def __init__(self, plan: TrafficPlan, exhaustive: bool) -> None:
        """With `exhaustive`, the best deployment of every layout is timed."""
        self._plan, self._objective, self._exhaustive = plan, plan.objective, exhaustive
        self._simulator = plan.simulator
        self._correction = cache(self._correction_by)

    def usable(self, stored: Sequence[Trial]) -> list[Trial]:
        return [trial for trial in stored if self._plan.offers(trial.layout)]

    def results(self, trials: Sequence[Trial]) -> list[Result]:
        """A deployment is as good as the worst of its runs."""
        objective, results = self._objective, []
        for result in judge_all(self._plan, Source.MEASURED, trials):
            runs = (
                trial.outcome.answers for trial in trials if trial.layout == result.layout and trial.outcome.answers
            )
            services = [self._timed(result.layout, answers) for answers in runs]
            if services and result.step_time:
                worst = max(services, key=lambda one: (objective.shortfall_of(one), one.latency))
                result = replace(result, service=replace(worst, latency=result.step_time), runs=len(services))
            results.append(result)
        return results

    def _timed(self, layout: Layout, answers: Sequence[Answer]) -> Service:
        """A growing queue proves overload. A growing batch may be chance, so the corrected simulation must agree."""
        traffic = self._objective.traffic
        service = self._objective.limits.service(answers, self._objective.users_of_replica(layout))
        sent, first_tokens, latencies, _ = zip(*answers, strict=True)
        overload = growth(sent, first_tokens) if traffic.rate else 0
        if not overload and (traffic.trace or (traffic.rate and growth(sent, latencies))):
            slowness = self._correction(layout, service).slowness
            overload = self._simulator.overload(layout, slowness)
            if traffic.trace:  # a trial has only the peaks, and the whole trace may leave more work behind
                service = replace(service, backlog=self._simulator.backlog(layout, slowness).left)
        return replace(service, overload=overload, requests_per_second=service.requests_per_second / (1 + overload))

    def orders(self, trials: Sequence[Trial], trials_left: int) -> list[Order]:
        results = self.results(trials)
        if not any(result.status is Status.OK for result in results) and len(results) > _MOST_TRIALS:
            return []  # the set-up is broken
        wanted = reruns.after_a_crash(results, self._objective) or [
            Order(layout) for layout in self._new(results) or self._one_further(results) or self._lighter(results)
        ]
        return wanted or reruns.to_confirm(results, self._objective)

    def untried(self, results: Sequence[Result]) -> list[Untried] | None:
        """The untimed parallel layouts, each with its predicted cost relative to that of the leader's layout."""
        objective, least = self._objective, dict[Layout, float]()
        for row in self._plan.fitting:
            service = self._simulator.service(row.layout)
            if objective.limits.are_met(service):
                least.setdefault(grid_of(row.layout), objective.cost(row.layout, service.latency))
        leaders, timed = best_first(results, objective), {grid_of(one.layout) for one in results if one.service}
        if not leaders or not (usual := least.get(grid_of(leaders[0].layout))):
            return None
        return [
            Untried(in_words(grid), max(cost / usual - 1, 0), 0) for grid, cost in least.items() if grid not in timed
        ]

    def _new(self, results: Sequence[Result]) -> list[Layout]:
        """The deployments that may beat the leader, cheapest first. Until one has run, the closest will do."""
        objective, tried, found = self._objective, {result.layout for result in results}, dict[Layout, Service]()
        for layout, sequences in self._plan.choices:
            siblings = [result for result in results if grid_of(result.layout) == grid_of(layout)]
            if not _is_ruled_out(layout, siblings, self._exhaustive):
                correction = self._correction_for(layout, siblings, results)
                service = partial(self._service, siblings=siblings, correction=correction)
                if (best := self._plan.sized(layout, sequences, service, correction.slowness)) not in tried:
                    found[best] = service(best)
        costs = {layout: objective.cost(layout, service.latency) for layout, service in found.items()}
        shortfalls = {layout: objective.shortfall_of(service) for layout, service in found.items() if service != _MISS}
        leaders = [] if self._exhaustive else best_first(results, objective)
        to_beat = _WORTH_A_TRIAL * leaders[0].cost(objective) if leaders else math.inf
        if leaders and objective.traffic.is_open:  # GPUs are counted without noise
            to_beat = leaders[0].cost(objective)
        promising = [layout for layout, shortfall in shortfalls.items() if shortfall <= 1 and costs[layout] < to_beat]
        if promising or any(result.status is Status.OK for result in results):
            return sorted(promising, key=lambda layout: (costs[layout], shortfalls[layout], found[layout].latency))
        return sorted(shortfalls, key=shortfalls.__getitem__)[:1]

    def _one_further(self, results: Sequence[Result]) -> list[Layout]:
        """Tries fewer replicas or more users than the leader has, since only a trial can show that they fail."""
        if not (ranked := best_first(results, self._objective)):
            return []
        leader, traffic, found = ranked[0].layout, self._objective.traffic, []
        timed = {grid_of(one.layout): one.layout for one in results if one.service} if traffic.is_open else {}
        for grid, layout in (timed | {grid_of(leader): leader}).items():
            siblings = [one for one in results if grid_of(one.layout) == grid]
            missed = [one.layout for one in siblings if one not in ranked]
            ladders = (counts for choice, counts in self._plan.choices if choice == unsized(layout))
            counts = sorted(count for ladder in ladders for count in ladder)
            if traffic.is_given:
                further = layout.but(mbs=counts[-1], replicas=int(_FEWER * gpus_of(leader)) // layout.world_size)
                is_known = any(one.replicas >= further.replicas for one in missed)
            else:
                further = layout.but(mbs=next((count for count in counts if count > layout.mbs), 0))
                is_known = any(one.mbs <= further.mbs for one in missed)
            if is_known or not self._plan.offers(further) or any(one.layout == further for one in siblings):
                continue
            slowness = self._correction_for(layout, siblings, results).slowness / _MARGIN_IF_UNTIMED
            if layout == leader or self._objective.limits.are_met(self._simulator.service(further, slowness)):
                found.append(further)
        return found

    def _lighter(self, results: Sequence[Result]) -> list[Layout]:
        """While nothing meets the limits, halves the load on the closest deployment for as long as that helps.

        A server near overload slows down without bound, so its trial makes the corrected simulation far too gloomy.
        """
        shortfalls = {one.layout: self._objective.shortfall_of(one.service) for one in results if one.service}
        if not shortfalls or best_first(results, self._objective):
            return []
        closest, *others = sorted(shortfalls, key=shortfalls.__getitem__)
        if any(grid_of(one) == grid_of(closest) and _HELPS * shortfalls[one] < shortfalls[closest] for one in others):
            return []
        if self._objective.traffic.is_given:
            lighter = closest.but(replicas=2 * closest.replicas)
        else:
            lighter = closest.but(mbs=closest.mbs // 2)
        return [lighter] if self._plan.offers(lighter) and all(one.layout != lighter for one in results) else []

    def _service(self, layout: Layout, siblings: Sequence[Result], correction: _Correction) -> Service:
        """A deployment's measured performance, or else the best that the corrected simulation allows."""
        if timed := next((one for one in siblings if one.layout == layout), None):
            return service_of(timed) if timed.status is Status.OK else _MISS
        if self._objective.traffic.is_given:
            alike = [one for one in siblings if one.layout.replicas == layout.replicas]
            is_spent = len(alike) >= _MOST_TRIALS and not self._exhaustive
            is_near_a_failure = any(layout.replicas < 2 * one.layout.replicas for one in _crashed(siblings))
        else:
            is_spent = (
                sum(one.layout.mbs <= layout.mbs for one in siblings) >= 2 * _MOST_TRIALS and not self._exhaustive
            )
            is_near_a_failure = any(2 * layout.mbs > one.layout.mbs for one in _crashed(siblings))
        if is_spent or is_near_a_failure:  # overload may have caused that failure
            return _MISS
        service = self._simulator.service(layout, correction.slowness)
        first_token, per_token = service.first_token * correction.first_token, service.per_token * correction.per_token
        return replace(service, first_token=first_token, per_token=per_token)

    def _correction_for(self, layout: Layout, siblings: Sequence[Result], results: Sequence[Result]) -> _Correction:
        """Corrects by this parallel layout's latest trial, preferring the same token budget, or else by all trials."""
        if own := [one for one in siblings if one.service]:
            nearest = [one for one in own if one.layout.batched_tokens == layout.batched_tokens] or own
            correction = self._correction(nearest[-1].layout, nearest[-1].service)
            return correction._replace(slowness=correction.slowness / _MARGIN_IF_TIMED)
        if not (others := [self._correction(one.layout, one.service) for one in results if one.service]):
            return _Correction()
        slowness, first_token, per_token = map(statistics.median, zip(*others, strict=True))
        has_rival = len({grid_of(one.layout) for one in results if one.service}) > 1
        return _Correction(
            slowness / (_MARGIN_IF_UNTIMED if has_rival else _MARGIN_UNTIL_TWO_ARE_TIMED), first_token, per_token
        )

    def _correction_by(self, layout: Layout, timed: Service) -> _Correction:
        simulated = partial(self._simulator.service, layout, of_trial=True)
        at = bisect_left(_SLOWNESSES, timed.latency, hi=len(_SLOWNESSES) - 1, key=lambda one: simulated(one).latency)
        like = simulated(_SLOWNESSES[at])
        pairs = (timed.first_token, like.first_token), (timed.per_token, like.per_token)
        left = (min(max(real / own, 1 / _MOST_RESIDUAL), _MOST_RESIDUAL) if own else 1 for real, own in pairs)
        return _Correction(_SLOWNESSES[at], *left)


def _crashed(results: Sequence[Result]) -> list[Result]:
    return [result for result in results if result.status.may_be_a_mishap]


def _is_ruled_out(layout: Layout, siblings: Sequence[Result], exhaustive: bool) -> bool:
    """The KV cache fills whatever a step leaves free, so only a smaller token budget can cure an OOM."""
    is_too_large = any(
        one.status.is_too_large and one.layout.batched_tokens <= layout.batched_tokens for one in siblings
    )
    return is_too_large or len(_crashed(siblings)) >= _MOST_TRIALS
