"""Corrects predictions with observed runs of any model or size, using the guided search's statistical models."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hpsearch.core.estimate import Memory, Time
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.observed import Observed, Posterior
from hpsearch.core.profile import Profile
from hpsearch.cost.memory import reserved_bytes
from hpsearch.cost.model import CostModel
from hpsearch.search.guide.memory import MemoryBelief, MemoryPrior
from hpsearch.search.guide.options import Observation, Option, option_of
from hpsearch.search.guide.time import TimeBelief, TimePrior

Priors = tuple[TimePrior, MemoryPrior]
# The priors for a trainer and GPU that were fitted to published runs, and for others. See docs/accuracy.md.
FITTED = TimePrior(0.03, 0.35, 0, (0.02, 0.03, 0.02)), MemoryPrior(0.03, 0.25, 0.03)
UNKNOWN = TimePrior(0.25, 0.9, 0, (0.04, 0.04, 0.05)), MemoryPrior(0.18, 0.6, 0.05)
_INTERVAL = (0.1, 0.5, 0.9)
_NOISE, _USUAL_SPREAD = 0.03, 0.3  # in the logarithm of a time
_MOST_OBSERVED = 200  # only the latest runs are used; more would take time and add little


def posteriors(cases: Sequence[tuple[CostModel, Layout]], observed: Sequence[Observed]) -> list[Posterior]:
    """Predicts each case. All cases and observed runs are assumed to use the same trainer."""
    first, observed = cases[0][0], observed[-_MOST_OBSERVED:]
    runs = [(cost_of(run, first), run.layout) for run in observed]
    seen = [observation_of(at, run, runs[at][0]) for at, run in enumerate(observed)]
    shares = forecast([share_of_device(*case) for case in (*runs, *cases)], seen, priors_for(first.job, first.profile))
    capacities = (cost.job.hardware.device.memory_bytes for cost, _ in cases)
    return [
        replace(one, peak_bytes=one.peak_bytes * size)
        for one, size in zip(shares[len(runs) :], capacities, strict=True)
    ]


def corrected(options: list[Option], cost: CostModel, observed: Sequence[Observed]) -> list[Option]:
    """Scales the options by what the observed runs show, before the search's first trial."""
    if not (options and observed):
        return options

    def scaled(option: Option, posterior: Posterior) -> Option:
        slower = posterior.seconds / sum(cost.step_time(option.layout))
        context = option.memories[0].context
        larger = (posterior.peak_bytes - context) / (max(map(sum, option.memories)) - context)
        memories = (Memory(*(part * larger for part in one))._replace(context=context) for one in option.memories)
        return replace(option, time=Time(*(part * slower for part in option.time)), memories=tuple(memories))

    return list(map(scaled, options, posteriors([(cost, option.layout) for option in options], observed)))


def chance_to_fit(cost: CostModel, layout: Layout) -> float:
    """The probability that a layout fits, when no run has been observed."""
    belief = MemoryBelief([share_of_device(cost, layout)], 1, 1, priors_for(cost.job, cost.profile)[1])
    return float(belief.chances([])[0])


def cost_of(run: Observed, like: CostModel) -> CostModel:
    return like if run.job == like.job else type(like)(run.job, like.profile)


def priors_for(job: Job, profile: Profile) -> Priors:
    """Chooses the priors. The memory prior ignores the GPU, since what a trainer allocates does not depend on it."""
    time = FITTED[0] if profile.fitted and job.hardware.device.fitted else UNKNOWN[0]
    return time, FITTED[1] if (profile.fitted or profile.traced) and not job.finetuning else UNKNOWN[1]


def forecast(options: Sequence[Option], seen: Sequence[Observation], priors: Priors) -> list[Posterior]:
    """Predicts each option, with memory as a fraction of a GPU. Without observations, the cost model's value stays."""
    is_timed = any(one.seconds for one in seen)
    shows_memory = any(one.peak_bytes for one in seen)
    # Widen the overall prior, so that a run far from its prediction moves every layout and not only its own.
    time_prior = priors[0]._replace(overall=UNKNOWN[0].overall) if is_timed else priors[0]
    memory_prior = priors[1]._replace(overall=UNKNOWN[1].overall) if shows_memory else priors[1]
    time, memory = TimeBelief(options, time_prior), MemoryBelief(options, 1, 1, memory_prior)
    lows, middles, highs = np.exp(time.forecast(_discounting_outliers(options, seen)).quantiles(_INTERVAL))
    if not is_timed:
        middles = np.array([sum(option.time) for option in options])
    peaks, chances = memory.peaks(seen), memory.chances(seen)
    if not any(one.peak_bytes or one.ran_out_of_memory is not None for one in seen):
        peaks = np.array([max(map(sum, option.memories)) for option in options])
    return [
        Posterior(seconds=middle, low=min(low, middle), high=max(high, middle), peak_bytes=peak, fit_chance=chance)
        for low, middle, high, peak, chance in np.column_stack([lows, middles, highs, peaks, chances]).tolist()
    ]


def _discounting_outliers(options: Sequence[Option], seen: Sequence[Observation]) -> list[Observation]:
    """Trusts outliers less.

    A run far slower than the others may have hit a fault, and must not move all predictions.
    """
    errors = {one: math.log(one.seconds / sum(options[one.option].time)) for one in seen if one.seconds}
    usual = min((middle(errors.values() or [0]) for middle in (statistics.median_low, statistics.median_high)), key=abs)
    beyond = {one: max(abs(error - usual) - _USUAL_SPREAD, 0) for one, error in errors.items()}
    return [replace(one, seconds_error=math.hypot(_NOISE, excess)) for one, excess in beyond.items()]


def share_of_device(cost: CostModel, layout: Layout) -> Option:
    """An option whose memory is a fraction of a GPU, so that GPUs of any size can be compared.

    It uses the job's own routing, not the balanced routing of trials.
    """
    job, option = cost.job, option_of(cost, layout)
    capacity = job.hardware.device.memory_bytes
    model = job.model.num_parameters, job.model.seq_length, job.precision
    return replace(
        option,
        time=cost.step_time(layout),
        memories=tuple(Memory(*(part / capacity for part in memory)) for memory in option.memories),
        kin=(job.hardware.device.name, model, (model, job.hardware.world_size, job.global_batch_size, capacity)),
    )


def observation_of(option: int, run: Observed, cost: CostModel) -> Observation:
    """Converts a run's allocated or reserved memory into total GPU memory, as a fraction of the GPU."""
    memory, peak = cost.fullest(run.layout)[1], None
    if run.allocated_bytes:
        peak = run.allocated_bytes + memory.slack + memory.context
    elif run.reserved_bytes:
        peak = (memory.total - memory.context) * run.reserved_bytes / reserved_bytes(run.job, cost.profile, memory)
        peak = min(peak, run.reserved_bytes) + memory.context
    capacity = run.job.hardware.device.memory_bytes
    return Observation(option, run.ran_out_of_memory, peak and peak / capacity, run.seconds)
