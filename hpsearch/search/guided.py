"""strategy=guided: runs the options that the guide picks, and reruns those with surprising results."""

import math
import statistics
from collections.abc import Sequence
from functools import cache, lru_cache, partial

from hpsearch.core.knobs import SEARCHED
from hpsearch.core.layout import Layout
from hpsearch.core.observed import Observed
from hpsearch.core.result import Result, Untried
from hpsearch.core.trial import Order, Status
from hpsearch.plan.shortlist import shortlist
from hpsearch.plan.training import TrainingPlan, base_of
from hpsearch.search.guide.choice import Guide
from hpsearch.search.guide.options import Observation, Option, option_of, options_of
from hpsearch.search.guide.unforeseen import after_unforeseen_ooms
from hpsearch.search.learning import corrected
from hpsearch.search.ranking import best_first
from hpsearch.search.soundness import ignored_knobs, pairs_in

_CLEARLY_BEHIND = 1.2
_SUSPICIOUSLY_LEAN = 0.7  # as a fraction of the predicted memory


class Guided:
    def __init__(self, plan: TrainingPlan, observed: Sequence[Observed] = ()) -> None:
        self._plan, self._observed, self._options_of = plan, observed, cache(partial(options_of, plan))
        self._guide_for = lru_cache(maxsize=1)(self._new_guide)

    def __call__(self, results: Sequence[Result]) -> list[Order]:
        ranked = best_first(results, self._plan.objective)
        if wanted := _reopened(results, ranked) or self._testing_a_knob(results, ranked):
            return wanted
        options, guide, observations, best = self._state(results)
        if not guide:
            return []
        trusts_memory = self._plan.space.has_even_samples and not ignored_knobs(results)
        if (index := guide.choose(observations, best, trusts_memory)) is not None:
            too_slow = best.seconds * _CLEARLY_BEHIND if best and best.seconds else None
            return [Order(options[index].layout, may_shorten=True, prune_above=too_slow)]
        index = guide.worth_rerunning(observations, best) if best else None
        return [] if index is None else [Order(options[index].layout, is_long=True)]

    def untried(self, results: Sequence[Result]) -> list[Untried]:
        _, guide, observations, best = self._state(results)
        return guide.untried(observations, best) if guide and best else []

    def _state(
        self, results: Sequence[Result]
    ) -> tuple[list[Option], Guide | None, list[Observation], Observation | None]:
        ranked = best_first(results, self._plan.objective)
        further = tuple(after_unforeseen_ooms(self._plan, results))
        options, guide = self._guide_for(*self._in_play(results, ranked), further)
        index_of = {option.layout: index for index, option in enumerate(options)}
        stalls = _stalls(ranked[0]) if ranked else 0
        observations = {r.layout: _observation(index_of[r.layout], r, stalls) for r in results if r.layout in index_of}
        best = next((observations[result.layout] for result in ranked if result.layout in observations), None)
        return options, guide, list(observations.values()), best

    def _testing_a_knob(self, results: Sequence[Result], ranked: Sequence[Result]) -> list[Order]:
        """If the leader used suspiciously little memory, tries a smaller MBS to see whether the trainer ignores it."""
        if not ranked:
            return []
        leader, plan, ignored = ranked[0], self._plan, ignored_knobs(results)
        predicted, tried = leader.estimate.memory.total, {result.layout for result in results}
        is_odd = leader.peak_bytes < _SUSPICIOUSLY_LEAN * predicted if leader.peak_bytes else predicted > plan.capacity
        twins = []
        for knob in SEARCHED:
            if knob.grows_memory and (knob in ignored or (is_odd and not pairs_in(knob, results))):
                leaner = (leader.layout.but(**{knob.name: value}) for value in range(1, knob.value_in(leader.layout)))
                twins += [next(filter(plan.offers, leaner), leader.layout)]
        return [Order(twin, may_shorten=True) for twin in twins if twin not in tried]

    def _in_play(self, results: Sequence[Result], ranked: Sequence[Result]) -> tuple[tuple[Layout, ...], ...]:
        """The layouts to choose among, and the subset that is considered at every checkpoint count."""
        tried = [result.layout for result in results if result.layout != self._plan.space.baseline]
        bases = tuple(shortlist(self._plan, [result.layout for result in ranked], tried))
        return bases, tuple(map(base_of, tried)) if self._plan.is_pruned else bases

    def _new_guide(
        self, bases: Sequence[Layout], in_full: Sequence[Layout], further: Sequence[Layout]
    ) -> tuple[list[Option], Guide | None]:
        every_count = set(in_full)
        options = [option for base in bases for option in self._options_of(base, base in every_count)]
        known = {option.layout for option in options}
        options += [option_of(self._plan.cost, one) for one in further if one not in known and base_of(one) in bases]
        if (own := self._plan.space.baseline) and all(option.layout != own for option in options):
            options.append(option_of(self._plan.cost, own))
        options = corrected(options, self._plan.cost, self._observed)
        return options, Guide(options, self._plan.capacity, self._plan.memory_limit) if options else None


def _observation(option: int, result: Result, usual_stalls: float) -> Observation:
    """Stalls that the leader does not have count as noise, since they say little about similar layouts."""
    error = math.hypot(result.time_error / (result.step_time or 1), max(_stalls(result) - usual_stalls, 0))
    ran = result.outcome.status in (Status.OK, Status.PRUNED)
    return Observation(
        option,
        ran_out_of_memory=False if ran else result.outcome.status is Status.OOM or None,
        peak_bytes=None if result.status in (Status.INVALID, Status.MEMORY_GROWTH) else result.peak_bytes,
        seconds=result.step_time,
        seconds_error=error,
        runs=result.trials,
        is_unsound=result.status in (Status.DIVERGED, Status.MEMORY_GROWTH),
        # Trials that the first release stored have no step count, and are rerun only to confirm a winner.
        may_run_again=result.status in (Status.OK, Status.PRUNED)
        and result.trials == 1
        and result.outcome.steps_run > 0,
    )


def _stalls(result: Result) -> float:
    """The fraction that stalls add to a result's median step time."""
    times = result.outcome.step_times
    return statistics.fmean(times) / statistics.median(times) - 1 if times else 0


def _reopened(results: Sequence[Result], ranked: Sequence[Result]) -> list[Order]:
    """Reruns layouts that were stopped early but now beat the leader, whose time can get worse with more runs."""
    to_beat = ranked[0].step_time or 0 if ranked else float("inf")
    pruned = (result for result in results if result.status is Status.PRUNED)
    return [Order(result.layout, may_shorten=True) for result in pruned if result.seconds < to_beat]
