"""Estimates how fast each option is likely to be.

This is a Gaussian process on the logarithm of measured over predicted time. Two options have similar errors if they
spend their time on the same parts, have similar degrees of parallelism, and agree on each knob. So a slow network, once
seen, counts against every layout in proportion to its communication, and a fast pipeline favours deeper ones. The
trials also weigh several hypotheses about where the cost model is wrong: everywhere, or in one kind of parallelism.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpsearch.core.estimate import Time
from hpsearch.core.knobs import KNOBS, SEARCHED, Knob, shown_knobs
from hpsearch.search.guide.options import Observation, Option, numbered

Array = NDArray[np.float64]

# Standard deviations of the logarithm of a factor: on each part, and for each value of each knob.
_PART_PRIOR_STDS = Time(
    matmul=0.1,
    attention=0.3,
    pointwise=0.3,
    recompute=0.15,
    host=0.8,
    tp_traffic=0.5,
    cp_traffic=0.5,
    ep_traffic=0.7,
    pp_traffic=0.7,
    dp_traffic=0.7,
    bubble=0.2,
    optimizer=0.5,
)
_OVERHEAD_PRIOR_STD = 2e-3  # seconds per layer pass, since some trainers launch kernels far more slowly
_KIND_PRIOR_STD = 0.02  # for using a kind of parallelism at all
_DOUBLING_PRIOR_STD = 0.025  # for each doubling of its degree, or of the micro-batch
_KNOB_PRIOR_STD = 0.025
_LAYOUT_PRIOR_STD = 0.02  # shared only by the checkpoint counts of one layout
_RUN_TO_RUN = 0.01
_ROUGHNESS = {0.5: 0.3, 1.0: 0.4, 2.0: 0.2, 4.0: 0.1}  # factors on the deviations above, with their priors
# The prior probability that the model is right except for one kind of parallelism. Then follow the roughness in that
# case, and the standard deviations for using that kind at all and for each doubling.
_BLIND_SPOT, _BLIND_ROUGHNESS, _BLIND_STDS = 0.02, 0.7, np.array([0.2, 0.1])
# Equally likely: the trainer is CPU-bound, so that no layer pass takes less than one of these times.
_HOST_BOUND_SECONDS = (2e-3, 3.5e-3, 6e-3)
# The probability that one kind of communication is slower by one of these factors, as on a misconfigured network.
_SLOW_LINK, _SLOW_LINK_FACTORS = 0.002, (5, 25)


class TimePrior(NamedTuple):
    """How wrong the cost model is assumed to be before any run. The defaults are wide, since trials correct them."""

    overall: float = 0.5  # the standard deviation of the logarithm of a factor on every step
    scale: float = 1  # multiplies all the other standard deviations
    usual_overhead: float = 0.7  # the expected overhead, in standard deviations; trainers are rarely faster
    of_kin: tuple[float, ...] = ()  # standard deviations of the errors that options of one GPU, model or job share


_OF_A_SEARCH = TimePrior()


class _Hypothesis(NamedTuple):
    chance: float
    roughness: float
    mean: Array  # the expected logarithm of each option's step time
    blind_spot: Array  # extra features


class Forecast(NamedTuple):
    """The distribution of each option's log step time: a mixture with one row of normals for each hypothesis."""

    weights: Array
    means: Array
    stds: Array

    @property
    def mean(self) -> Array:
        return self.weights @ self.means

    def quantiles(self, shares: Sequence[float]) -> Array:
        """The quantiles at `shares`, one row for each, found by bisection."""
        wanted, reach = np.array(shares)[:, None], 4 * self.stds.max(axis=0) + np.ptp(self.means, axis=0)
        middle = np.tile(self.mean, (len(shares), 1))
        for halvings in range(1, 20):
            below = self.weights @ ((1 + np.tanh(0.85 * (middle[:, None, :] - self.means) / self.stds)) / 2)
            middle += np.sign(wanted - below) * reach / 2**halvings
        return middle

    def expected_gain(self, to_beat: float) -> Array:
        # A logistic distribution approximates the normal one, with heavier tails that allow for surprises.
        scales = 0.58 * self.stds
        gain: Array = self.weights @ (scales * np.logaddexp(0, (to_beat - self.means) / scales))
        return gain

    def density(self, run: Observation, logs: Array) -> Array:
        """The unnormalised probability density that a run like this one shows each of these log times."""
        means, stds = self.means[:, [run.option]], np.hypot(self.stds[:, [run.option]], run.seconds_error)
        density: Array = self.weights @ (np.exp(-(((logs - means) / stds) ** 2) / 2) / stds) + 1e-300
        return density


class TimeBelief:
    def __init__(self, options: Sequence[Option], prior: TimePrior = _OF_A_SEARCH) -> None:
        self._prior = prior
        self._kin = np.array([numbered(one.kin[at] for one in options) for at in range(len(prior.of_kin))])
        parts, layouts = np.array([option.time for option in options]), [option.layout for option in options]
        totals = parts.sum(axis=1)
        self.predicted: Array = np.log(totals)
        passes = np.array([option.layer_passes for option in options])
        overhead = np.log1p(passes * _OVERHEAD_PRIOR_STD / totals)
        usual = self.predicted + prior.usual_overhead * overhead

        def against_the_favourite(knob: Knob) -> Array:
            """Whether each option uses the knob, and its log2 value, both relative to the predicted best option."""
            doublings = np.log2([max(knob.value_in(layout), 1) for layout in layouts])
            both: Array = np.column_stack([doublings > 0, doublings])
            return both - both[[self.predicted.argmin()]]

        kinds = [against_the_favourite(knob) for knob in KNOBS.values() if knob.is_parallelism]
        sizes = [against_the_favourite(knob)[:, 1] for knob in KNOBS.values() if knob.grows_memory]
        self._features = np.column_stack(
            [
                parts / totals[:, None] * np.array(_PART_PRIOR_STDS),
                overhead,
                *(kind * [_KIND_PRIOR_STD, _DOUBLING_PRIOR_STD] for kind in kinds),
                *(size * _DOUBLING_PRIOR_STD for size in sizes),
            ]
        )
        none = self._features[:, :0]
        self._hypotheses = [
            *(_Hypothesis(chance, roughness, usual, none) for roughness, chance in _ROUGHNESS.items()),
            *(_Hypothesis(_BLIND_SPOT, _BLIND_ROUGHNESS, usual, kind * _BLIND_STDS) for kind in kinds if kind.any()),
            *(
                _Hypothesis(_BLIND_SPOT, _BLIND_ROUGHNESS, np.log(np.maximum(totals, passes * seconds)), none)
                for seconds in _HOST_BOUND_SECONDS
            ),
            *(
                _Hypothesis(_SLOW_LINK, _BLIND_ROUGHNESS, usual + np.log1p(factor * traffic / totals), none)
                for name, traffic in zip(Time._fields, parts.T, strict=True)
                for factor in _SLOW_LINK_FACTORS
                if name.endswith("_traffic") and traffic.any()
            ),
        ]
        in_play = {knob.name for knob in SEARCHED if knob.is_parallelism or knob in shown_knobs(layouts, [knob])}
        knobs = sorted(in_play - {"act_ckpt_layers", "recompute"} | {"sequence_parallel"})
        self._knobs = np.array([[getattr(layout, knob) for knob in knobs] for layout in layouts])
        self._variance = (self._features**2).sum(axis=1) + len(knobs) * _KNOB_PRIOR_STD**2 + _LAYOUT_PRIOR_STD**2

    def forecast(self, observations: Sequence[Observation]) -> Forecast:
        timed = [observation for observation in observations if observation.seconds]
        seen = [observation.option for observation in timed]
        logs = np.log([observation.seconds or 0 for observation in timed])
        noise = np.diag([_RUN_TO_RUN**2 + observation.seconds_error**2 for observation in timed])
        agreement = self._knobs[:, None, :] == self._knobs[None, seen, :]
        alike = self._features @ self._features[seen].T
        alike += _KNOB_PRIOR_STD**2 * agreement.sum(axis=2) + _LAYOUT_PRIOR_STD**2 * agreement.all(axis=2)
        # A factor on all options does not change their order, but it widens their intervals.
        overall = self._prior.overall**2 if timed or self._prior.of_kin else 0
        kindred = zip(self._prior.of_kin, self._kin, strict=True)
        shared = overall + sum(std**2 * (kin[:, None] == kin[None, seen]) for std, kin in kindred)
        overall += sum(std**2 for std in self._prior.of_kin)

        evidence, means, variances = [], [], []
        for chance, roughness, mean, blind_spot in self._hypotheses:
            errors = logs - mean[seen]
            with_seen = shared + (self._prior.scale * roughness) ** 2 * alike + blind_spot @ blind_spot[seen].T
            inverse = np.linalg.inv(with_seen[seen] + noise)
            pull = with_seen @ inverse
            prior = overall + (self._prior.scale * roughness) ** 2 * self._variance + (blind_spot**2).sum(axis=1)
            evidence.append(np.log(chance) + (np.linalg.slogdet(inverse)[1] - errors @ inverse @ errors) / 2)
            means.append(mean + pull @ errors)
            variances.append(prior - (pull * with_seen).sum(axis=1))
        weights = np.exp(np.array(evidence) - max(evidence))
        return Forecast(weights / weights.sum(), np.array(means), np.sqrt(np.array(variances).clip(min=1e-10)))
