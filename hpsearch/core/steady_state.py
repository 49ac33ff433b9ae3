"""Selects the step times that represent a long job: those after warm-up, with a fair share of periodic stalls."""

import math
import statistics
from collections.abc import Sequence
from itertools import pairwise

_STILL_WARMING = 1.1  # a leading step this much slower than those after it is warm-up
_FEWEST_FOR_A_TREND = 12
_WINDOW = 5  # a median over this many steps ignores one or two stalls
_SAME_LEVEL = 0.01
_STALL = 1.25
_CLOSE_ENOUGH = 0.02  # how closely the start of a run must match the mean of the whole run
_MOST_PREFIXES = 50


def steady(times: Sequence[float]) -> list[float]:
    return _whole_periods(after_warm_up(times))


def after_warm_up(times: Sequence[float]) -> list[float]:
    """The times from where the run reaches its final speed. A GPU that throttles starts out faster than that."""
    start = 0
    if _can_show_a_trend(times):
        level = statistics.median(times[-max(len(times) // 5, _WINDOW) :])
        noise = _noise(times)

        def is_level(at: int) -> bool:
            ahead = statistics.median(times[at : at + _WINDOW])
            is_clear_of_it = times[at] <= level * (1 + 2 * _SAME_LEVEL + 3 * noise)
            return is_clear_of_it and abs(ahead / level - 1) <= _SAME_LEVEL + 1.5 * noise

        start = next(filter(is_level, range(len(times) - _WINDOW)), len(times) - _WINDOW)
        start = min(start + start // 5, len(times) - _WINDOW)  # the tail of a slow warm-up hides in the noise
    while start < len(times) - 1 and times[start] > _STILL_WARMING * statistics.median(times[start + 1 :]):
        start += 1
    return list(times[start:])


def steps_needed(times: Sequence[float]) -> int:
    """The fewest steps after which stopping the run at any point would have given about the same mean."""
    mean, noise = statistics.fmean(steady(times)), _noise(times)
    stride = math.ceil(len(times) / _MOST_PREFIXES)
    for count in range(len(times) - stride, 1, -stride):
        start = steady(times[:count])
        if abs(statistics.fmean(start) / mean - 1) > _CLOSE_ENOUGH + 3 * noise / math.sqrt(len(start)):
            return count + stride
    return 0


def _whole_periods(times: list[float]) -> list[float]:
    """Trims the times to whole periods of a regular stall, since a partial period would bias the mean."""
    if not _can_show_a_trend(times):
        return times
    least = statistics.median(times) * (_STALL + 3 * _noise(times))
    stalls = [at for at, seconds in enumerate(times) if seconds > least]
    periods = {later - earlier for earlier, later in pairwise(stalls)}
    if len(periods) != 1 or max(stalls[0], len(times) - 1 - stalls[-1]) >= (period := periods.pop()):
        return times
    return times[len(times) % period :]


def _can_show_a_trend(times: Sequence[float]) -> bool:
    """Needs enough positive times. A single-GPU profile also times differences, which noise can make negative."""
    return len(times) >= _FEWEST_FOR_A_TREND and min(times) > 0


def _noise(times: Sequence[float]) -> float:
    """The relative standard deviation of a step. It compares neighbouring steps, so trends and stalls add little."""
    changes = [abs(math.log(later / earlier)) for earlier, later in pairwise(times)]
    return 1.05 * statistics.median(changes) if changes else 0.0
