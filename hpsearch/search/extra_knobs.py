"""Searches the user's own knobs on the winning layout, one knob at a time, keeping the best values so far."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hpsearch.core.layout import Layout
from hpsearch.core.result import Result, Untried
from hpsearch.core.trial import Order, Status, Trial
from hpsearch.search import reruns
from hpsearch.search.methods import Measuring, Method, with_enough_steps
from hpsearch.search.ranking import best_first

_WORTH_KEEPING = 0.99  # a value is kept if its time is below this fraction of the best so far


@dataclass
class WithExtraKnobs(Method):
    """Takes one run for each value, plus one. The first values have run already, so their runs confirm the winner."""

    layouts: Measuring

    def __post_init__(self) -> None:
        self._knobs, self.when_done = self.layouts.plan.space.extra_knobs, self.layouts.when_done

    def usable(self, stored: Sequence[Trial]) -> list[Trial]:
        listed = {(knob.name, value) for knob in self._knobs for value in knob.values}
        return [
            trial
            for trial in stored
            if listed.issuperset(trial.layout.extras)
            and self.layouts.usable([replace(trial, layout=trial.layout.but(extras=()))])
        ]

    def orders(self, trials: Sequence[Trial], trials_left: int) -> list[Order]:
        plain, objective = [trial for trial in trials if not trial.layout.extras], self.layouts.plan.objective
        if wanted := self.layouts.orders(plain, trials_left):
            return wanted
        if not (leader := next(iter(best_first(self.results(plain), objective)), None)):
            return []
        variants = [trial for trial in trials if trial.layout.extras and trial.layout.but(extras=()) == leader.layout]
        results = self.results([*plain, *variants])
        wanted = [Order(layout) for layout in self._next_values(leader, variants, results)]
        if not wanted and len(variants) <= sum(len(knob.values) for knob in self._knobs):
            due = reruns.after_a_crash(results, objective) or reruns.to_confirm(results, objective)
            wanted = [order for order in due if order.layout.extras]
        return with_enough_steps(wanted, trials, results)

    def results(self, trials: Sequence[Trial]) -> list[Result]:
        return self.layouts.results(trials)

    def untried(self, results: Sequence[Result]) -> list[Untried]:
        return self.layouts.untried([result for result in results if not result.layout.extras])

    def _next_values(self, leader: Result, variants: Sequence[Trial], results: Sequence[Result]) -> list[Layout]:
        """The next layouts to try. A value is judged by its first run, so that a rerun does not restart the sweep."""
        first_times = {trial.layout: trial.outcome.step_time for trial in reversed(variants)}
        sound = {result.layout for result in results if result.status is Status.OK}
        seconds, best = leader.seconds, leader.layout
        for knob in self._knobs:
            values = (value for value in knob.values if value != knob.first)
            others = [best.but(extras=(*best.extras, (knob.name, value))) for value in values]
            if untried := [layout for layout in others if layout not in first_times]:
                return untried
            timed = ((time, layout) for layout in others if layout in sound and (time := first_times[layout]))
            if (fastest := min(timed, default=None)) and fastest[0] < seconds * _WORTH_KEEPING:
                seconds, best = fastest
        return []
