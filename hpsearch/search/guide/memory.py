"""Estimates how likely each option is to fit.

A guess is a correction factor for each part of the memory. Many guesses are drawn, and each is weighted by how well it
explains the trials. So one OOM counts against every layout that is large in the same way, and against no other.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpsearch.plan.training import base_of
from hpsearch.search.guide.options import Observation, Option, numbered

Array = NDArray[np.float64]

_GUESSES, _GUESSES_KEPT = 20_000, 200
# Standard deviations of the logarithm of a factor on each part.
_PART_PRIOR_STDS = np.array([0.15, 0.25, 0.6, 0.4])  # model state, activations, logits, buffers and slack
_UNEXPLAINED_OF_A_TWIN = 0.005
_FLUKE = 0.01  # the probability that a run's OOM, or its success, has nothing to do with the layout


class MemoryPrior(NamedTuple):
    overall: float = 0.2  # the standard deviation of the logarithm of a factor on everything
    scale: float = 1  # multiplies the standard deviations of the parts
    unexplained: float = 0.03  # the error for a single layout that no set of factors explains


_OF_A_SEARCH = MemoryPrior()


class MemoryBelief:
    def __init__(
        self, options: Sequence[Option], capacity: float, limit: float, prior: MemoryPrior = _OF_A_SEARCH
    ) -> None:
        self._capacity, self._limit, self._unexplained = capacity, limit, prior.unexplained
        self._parts = np.zeros((len(options), max(len(option.memories) for option in options), len(_PART_PRIOR_STDS)))
        for parts, option in zip(self._parts, options, strict=True):
            for stage, m in enumerate(option.memories):
                parts[stage] = m.weights + m.gradients + m.optimizer, m.activations, m.logits, m.buffers + m.slack
        self._contexts = np.array([[option.memories[0].context] for option in options])
        self._bases = np.array(numbered((one.kin, base_of(one.layout)) for one in options))
        self._factors = _drawn(prior)

    def chances(self, observations: Sequence[Observation]) -> Array:
        """For each option, the chance that it stays within the limit."""
        peaks, stds = self._guesses(observations)
        chances: Array = _chance_below(self._limit, peaks, stds).mean(axis=1)
        return chances

    def peaks(self, observations: Sequence[Observation]) -> Array:
        medians: Array = np.median(self._guesses(observations)[0], axis=1)
        return medians

    def _guesses(self, observations: Sequence[Observation]) -> tuple[Array, Array]:
        """Each option's peak under the guesses that explain the observations, and the remaining standard deviation."""
        evidence, unexplained = np.zeros(_GUESSES), self._unexplained
        for observation in observations:
            peaks = self._peaks([observation.option], self._factors)[0]
            if observation.ran_out_of_memory is not None:
                fits = _chance_below(self._capacity, peaks, unexplained)
                evidence += np.log(_FLUKE + (1 - fits if observation.ran_out_of_memory else fits))
            if observation.peak_bytes:  # Student's t, so that one odd reading does not overrule the others
                evidence -= 2 * np.log1p((np.log(peaks / observation.peak_bytes) / unexplained) ** 2 / 3)
        weights = np.cumsum(np.exp(evidence - evidence.max()))
        kept = np.searchsorted(weights, (np.arange(_GUESSES_KEPT) + 0.5) / _GUESSES_KEPT * weights[-1])
        peaks = self._peaks(slice(None), self._factors[:, kept])
        shifted, stds = peaks.copy(), np.full((len(peaks), 1), unexplained)
        for observation in observations:
            if observation.peak_bytes:  # the same layout at another checkpoint count differs only by those layers
                twins = self.twins_of(observation.option)
                shifted[twins] = (peaks[twins] - peaks[observation.option] + observation.peak_bytes).clip(min=1e-9)
                stds[twins] = _UNEXPLAINED_OF_A_TWIN
        return shifted, stds

    def twins_of(self, option: int) -> NDArray[np.bool_]:
        """Marks the options that differ from this one only in checkpointing."""
        twins: NDArray[np.bool_] = self._bases == self._bases[option]
        return twins

    def _peaks(self, options: list[int] | slice, factors: Array) -> Array:
        parts = self._parts[options]
        peaks: Array = parts[:, 0] @ factors
        for stage in range(1, parts.shape[1]):
            np.maximum(peaks, parts[:, stage] @ factors, out=peaks)
        peaks += self._contexts[options]
        return peaks


@cache
def _drawn(prior: MemoryPrior) -> Array:
    chance = np.random.default_rng(0)
    overall = chance.standard_t(3, _GUESSES).clip(-20, 20)  # heavy tails, for a trainer that is far off
    draws = chance.standard_normal((len(_PART_PRIOR_STDS), _GUESSES))
    factors: Array = np.exp(prior.overall * overall + prior.scale * _PART_PRIOR_STDS[:, None] * draws)
    return factors


def _chance_below(limit: float, peaks: Array, std: float | Array) -> Array:
    chance: Array = (1 + np.tanh(0.85 * np.log(limit / peaks) / std)) / 2  # close to the normal distribution
    return chance
