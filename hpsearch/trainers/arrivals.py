"""Counts the steps that have run when log lines carry no step number and every rank of a node may print them."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from hpsearch.core.timing import Budget, Step

STEPS_OF_SILENCE = 3
_FEWEST_BURSTS = 4
_MAX_TIME_RATIO = 1.5  # consecutive steps cannot add up to more than the elapsed time
_SAME_STEP_RATIO = 1.25  # two ranks' times for the same step differ by less than this factor


@dataclass
class Arrivals:
    """Records when step lines appeared in the log."""

    ranks: int  # per node
    budget: Budget
    # The time and line count of each poll that found new lines.
    _polls: list[tuple[float, int]] = field(default_factory=list)
    # When each burst began; the lines of different bursts belong to different steps.
    _bursts: list[float] = field(default_factory=list)

    def see(self, lines: Sequence[Step], now: float) -> None:
        if self._polls and len(lines) < self._polls[-1][1]:  # the scheduler has restarted the job
            self._polls, self._bursts = [], []
        if len(lines) > (self._polls[-1][1] if self._polls else 0):
            self._polls.append((now, len(lines)))
            if not self._bursts or now - self._bursts[-1] > lines[-1].seconds / 2:
                self._bursts.append(now)

    def lines_per_step(self, lines: Sequence[Step]) -> int:
        """Returns the number of ranks if the line count or the bursts show that every rank prints, and otherwise 1."""
        ranks, asked = self.ranks, self.budget.max_steps
        if len(lines) == asked * ranks:
            times = [[line.seconds for line in lines[at : at + ranks]] for at in range(ranks, len(lines), ranks)]
            if all(max(of_step) < _SAME_STEP_RATIO * min(of_step) for of_step in times):
                return ranks
        if len(self._polls) < _FEWEST_BURSTS - 1:
            return 1
        (start, first), (end, last) = self._polls[0], self._polls[-1]
        outruns_clock = sum(line.seconds for line in lines[first:last]) > _MAX_TIME_RATIO * (end - start)
        are_whole = statistics.fmean(count % ranks == 0 for _, count in self._polls) > 3 / 4
        return ranks if outruns_clock and are_whole else 1

    def are_successive(self, lines: Sequence[Step], now: float) -> bool:
        """Returns whether the lines are from consecutive steps.

        Several ranks' lines for the first step agree closely, and must not be mistaken for a steady run.
        """
        if self.ranks == 1 or len(lines) >= self.budget.max_steps * self.ranks:
            return True
        silence = STEPS_OF_SILENCE * statistics.median(line.seconds for line in lines)
        return len(self._bursts) >= _FEWEST_BURSTS or now - self._bursts[-1] > silence

    def are_surely_enough(self, lines: Sequence[Step], now: float) -> bool:
        """Returns whether the minimum number of steps has run, however many ranks print, or no more steps will come."""
        budget, slowest = self.budget, max(line.seconds for line in lines)
        if max(len(self._bursts), len(lines) // self.ranks) >= budget.min_steps:
            return True
        has_ended = len(lines) == budget.max_steps and now - self._polls[-1][0] > STEPS_OF_SILENCE * slowest
        return has_ended or now - self._bursts[0] + 2 * slowest > budget.max_seconds
