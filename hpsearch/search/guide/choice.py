"""Decides which option is worth the next trial, if any is."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from hpsearch.core.knobs import KNOBS
from hpsearch.core.result import Untried
from hpsearch.search.guide.kinds import LIKELY_ENOUGH, Untested, untested
from hpsearch.search.guide.memory import MemoryBelief
from hpsearch.search.guide.options import Observation, Option
from hpsearch.search.guide.time import Array, Forecast, TimeBelief

# The least fraction of the step time that a trial must be expected to save: at first, and after _USUAL_RUNS runs.
_WORTH_A_TRIAL, _WORTH_A_LATE_TRIAL = 0.0003, 0.003
_USUAL_RUNS, _THRESHOLD_GROWTH = 6, 1.06
_SMALL_ERROR_SPREAD = 0.22  # if the model's errors span less than this, the threshold rises a run sooner, and doubles
_WORTH_A_PROBE = 3  # a factor on the threshold, since a probe is judged by its best case
_RUNS_BEFORE_A_PROBE, _TRIES_OF_A_KIND = 2, 2
_SAFE_FOR_A_PROBE = 0.9  # the probability of fitting that a probe needs, once another of its kind has failed
_FAR_BEHIND_ITS_GRID = 0.25  # an option this far behind the best of its grid is skipped, however uncertain it is
_DISTURBED, _DISTURBANCES = 0.1, np.linspace(0.1, 0.5, 21)  # how often a run is disturbed, and by how much in log time
_FIRST_SUCCESS_VALUE = 0.3  # until something has run, any success is worth as much as this much speed-up
_HOPELESS = 0.02  # until then, an option is tried unless it is less likely to fit than this
_AFTER_A_CRASH_ON_ITS_GRID, _AFTER_AN_UNSOUND_RUN_ON_ITS_GRID = 0.3, 0.7
_AFTER_A_FAILURE_OF_A_SETTING = 0.2  # for a setting that no successful run has used, such as CUDA graphs
_AFTER_A_FAILURE_WITH_NO_SUCCESS = 0.55  # so a broken set-up stops after eight layouts, not a hundred


class Guide:
    def __init__(self, options: Sequence[Option], capacity: float, limit: float) -> None:
        """`capacity` is a GPU's memory in bytes. An option can win only if it stays within `limit` bytes."""
        self._time, self._memory = TimeBelief(options), MemoryBelief(options, capacity, limit)
        self._layouts = layouts = [option.layout for option in options]
        peaks = np.array([max(map(sum, option.memories)) for option in options])
        self._should_fit = peaks <= limit
        splits = [[knob.value_in(one) for knob in KNOBS.values() if knob.splits_model] for one in layouts]
        self._settings = np.array([[knob.is_used_by(one) for knob in KNOBS.values() if knob.words] for one in layouts])
        self._ways_split = (np.array(splits) > 1).sum(axis=1)
        grids = [f"{degrees} {one.vp > 1}" for degrees, one in zip(splits, layouts, strict=True)]
        self._grids = np.unique(grids, return_inverse=True)[1]

        def complexity(index: int) -> tuple[float, ...]:
            layout = layouts[index]
            return (
                peaks[index] > limit,
                self._settings[index].sum(),
                math.prod(splits[index]) * layout.vp,
                layout.mbs,
                peaks[index],
            )

        self._simplest = min(range(len(options)), key=complexity)

    def choose(
        self, observations: Sequence[Observation], best: Observation | None, trusts_memory: bool = True
    ) -> int | None:
        """The untried option with the largest expected saving: its probability of fitting, times its gain."""
        chances, forecast = self._chances(observations, best), self._time.forecast(observations)
        if not trusts_memory:
            chances *= self._should_fit
        if not (best and best.seconds):
            return self._first(observations, forecast.mean, chances)
        savings = chances * forecast.expected_gain(np.log(best.seconds))
        savings *= self._keeps_up_with_its_grid(observations, forecast.mean, chances)
        is_worth_it = savings.max() > self._threshold(observations)
        if _timed_runs(observations) >= _RUNS_BEFORE_A_PROBE or not is_worth_it:
            probes = self._probes(observations, chances, self._untested(observations, best, forecast, chances))
            if probes.any():
                return int(np.where(probes, savings, -1).argmax())
        return int(savings.argmax()) if is_worth_it else self._leader_with_less_checkpointing(best.option, chances)

    def worth_rerunning(self, observations: Sequence[Observation], best: Observation) -> int | None:
        """An option to rerun: one that, judging by all other runs, may have lost because its run was disturbed."""

        timed = [one for one in observations if one.seconds]

        def saving(one: Observation) -> float:
            assert one.seconds and best.seconds
            forecast = self._time.forecast([other for other in observations if other is not one])
            truths = np.log(one.seconds) - _DISTURBANCES
            if_disturbed = _DISTURBED * forecast.density(one, truths)
            if_not = (1 - _DISTURBED) * forecast.density(one, np.log([one.seconds]))
            gains = (np.log(best.seconds) - truths).clip(min=0)
            expected = float((if_disturbed * gains).mean() / (if_disturbed.mean() + if_not[0]))
            # If a favourite is the only timed layout of its grid, the other runs cannot show that it was disturbed.
            is_alone = sum(self._grids[other.option] == self._grids[one.option] for other in timed) == 1
            was_favoured = self._time.predicted[one.option] < self._time.predicted[best.option]
            return max(expected, float(_DISTURBED * gains.mean())) if is_alone and was_favoured else expected

        savings = {one.option: saving(one) for one in observations if one.may_run_again and one is not best}
        worth_it = (option for option in savings if savings[option] > self._threshold(observations))
        return max(worth_it, key=savings.__getitem__, default=None)

    def untried(self, observations: Sequence[Observation], best: Observation) -> list[Untried]:
        found = self._untested(observations, best, self._time.forecast(observations), self._chances(observations, best))
        return [untried for _, _, untried in found]

    def _untested(
        self, observations: Sequence[Observation], best: Observation, forecast: Forecast, chances: Array
    ) -> Iterator[Untested]:
        assert best.seconds
        costs = np.where(chances >= LIKELY_ENOUGH, np.exp(forecast.mean) / best.seconds, np.inf)
        timed, predicted = [one.option for one in observations if one.seconds], self._time.predicted
        misjudged = np.exp(predicted[best.option] - predicted[timed].min())
        return untested(self._layouts, costs, [self._layouts[option] for option in timed], misjudged)

    def _threshold(self, observations: Sequence[Observation]) -> float:
        """The saving that a trial must promise. It rises quickly, so that even an erratic trainer takes ~15 runs."""
        errors = [np.log(one.seconds) - self._time.predicted[one.option] for one in observations if one.seconds]
        runs, is_accurate = sum(one.runs for one in observations), bool(max(errors) - min(errors) < _SMALL_ERROR_SPREAD)
        if runs < _USUAL_RUNS - is_accurate:
            return _WORTH_A_TRIAL
        return _WORTH_A_LATE_TRIAL * (1 + is_accurate) * _THRESHOLD_GROWTH ** min(max(runs - _USUAL_RUNS, 0), 12) ** 2

    def _first(self, observations: Sequence[Observation], mean: Array, chances: Array) -> int | None:
        if chances.max() >= _HOPELESS:
            fallback = mean[chances >= chances.max() / 2].min()
            return int((chances * (fallback + _FIRST_SUCCESS_VALUE - mean)).argmax())
        # A crash may be an unrecognised OOM, or a bug in one kind of parallelism. The simplest layout avoids both.
        crashed = any(observation.ran_out_of_memory is None for observation in observations)
        is_untried = all(observation.option != self._simplest for observation in observations)
        return self._simplest if crashed and is_untried else None

    def _probes(
        self, observations: Sequence[Observation], chances: Array, kinds: Iterable[Untested]
    ) -> NDArray[np.bool_]:
        """Marks the options that would test a kind of parallelism that so far only the cost model has judged."""
        wanted, threshold = np.zeros(len(self._layouts), dtype=bool), _WORTH_A_PROBE * self._threshold(observations)
        for kind, hopeful, untried in kinds:
            failed = [one for one in observations if kind.has(self._layouts[one.option])]
            tries = sum(0.5 if one.ran_out_of_memory else 1 for one in failed)  # an OOM says little about its kind
            if untried.possible_gain > threshold and tries < _TRIES_OF_A_KIND:
                hopeful &= chances >= min(_SAFE_FOR_A_PROBE, chances[hopeful].max()) * bool(failed)
                wanted |= hopeful & (self._ways_split == self._ways_split[hopeful].min())  # to test only that kind
        return wanted

    def _keeps_up_with_its_grid(
        self, observations: Sequence[Observation], mean: Array, chances: Array
    ) -> NDArray[np.bool_]:
        can_run = chances >= LIKELY_ENOUGH
        can_run[[one.option for one in observations if one.seconds]] = True
        least = np.full(self._grids.max() + 1, np.inf)
        np.minimum.at(least, self._grids[can_run], mean[can_run])
        return mean <= least[self._grids] + _FAR_BEHIND_ITS_GRID

    def _chances(self, observations: Sequence[Observation], best: Observation | None) -> Array:
        """Each option's probability of fitting and running. It is 0 once tried, and lower near a failed option."""
        chances, predicted = self._memory.chances(observations), self._time.predicted
        has_run = self._settings[[one.option for one in observations if one.seconds]].any(axis=0)
        for observation in observations:
            chances[observation.option] = 0
            twins, grid = self._memory.twins_of(observation.option), self._grids == self._grids[observation.option]
            if observation.ran_out_of_memory:
                chances[twins & (predicted < predicted[observation.option])] = 0
            elif observation.is_unsound or observation.ran_out_of_memory is None:  # None means a crash or a hang
                chances[twins] *= observation.is_unsound
                chances[grid] *= (
                    _AFTER_AN_UNSOUND_RUN_ON_ITS_GRID if observation.is_unsound else _AFTER_A_CRASH_ON_ITS_GRID
                )
                chances *= 1 if best else _AFTER_A_FAILURE_WITH_NO_SUCCESS
                unproven = self._settings[observation.option] & ~has_run
                chances[self._settings[:, unproven].any(axis=1)] *= _AFTER_A_FAILURE_OF_A_SETTING
        return chances

    def _leader_with_less_checkpointing(self, leader: int, chances: Array) -> int | None:
        """The leader with less checkpointing, if that may fit. The gain may be small, but it is certain."""
        predicted = self._time.predicted
        (leaner,) = np.nonzero(
            self._memory.twins_of(leader) & (chances >= LIKELY_ENOUGH) & (predicted < predicted[leader])
        )
        return int(leaner[predicted[leaner].argmin()]) if len(leaner) else None


def _timed_runs(observations: Sequence[Observation]) -> int:
    return sum(observation.runs for observation in observations if observation.seconds)
