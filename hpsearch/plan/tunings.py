"""The knobs that are set last, for each layout: overlaps, CUDA graphs, and the modules that are recomputed."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import islice
from operator import attrgetter, or_

from hpsearch.core.job import Job
from hpsearch.core.knobs import KNOBS, TUNING, Knob
from hpsearch.core.layout import Layout
from hpsearch.core.space import Space
from hpsearch.cost.model import CostModel
from hpsearch.plan.rules import tuning_refusal
from hpsearch.plan.space import Listed

_WORTH_HAVING = 0.01  # as a fraction of the layers' time; a smaller gain is not worth the risk of failing to start
_UNTUNED = {knob.name: knob.off for knob in TUNING}
_RECOMPUTE = KNOBS["recompute"]
_grid_of = attrgetter(*(name for name, knob in KNOBS.items() if knob.is_parallelism and not knob.bounded))


class Tunings:
    def __init__(self, job: Job, space: Space, cost: CostModel) -> None:
        self._job, self._space, self._cost = job, space, cost
        # Listed knobs are set first. Knobs with `always_wins` are set last, so that they never block another knob.
        had = (knob for knob in TUNING if space[knob.name] or knob.name not in space.absent)
        self._knobs = sorted(had, key=lambda knob: (not space[knob.name], knob.always_wins))
        self._module_sets = self._values(_RECOMPUTE, Layout(stage_layers=()))  # the same for every layout
        self._all_modules = reduce(or_, self._module_sets)
        self._best: dict[object, dict[str, int]] = {}

    def of(self, plain: Layout, refused: str | None = None) -> list[Listed]:
        """The variants of a layout. An invalid variant appears only if the user listed its value."""
        found: list[Listed] = [(plain, refused)]
        for knob in self._knobs:
            found = [variant for layout, reason in found for variant in self._set(knob, layout, reason)]
        return found

    def valid(self, plain: Layout) -> list[Layout]:
        return [layout for layout, reason in self.of(plain) if not reason]

    def taken_over(self, layout: Layout) -> Layout:
        """Adapts another trainer's layout: drops settings that this trainer rejects, and adds those that always win."""
        if self.refusal(layout):
            layout = layout.but(**{name: off for name, off in _UNTUNED.items() if not self._space[name]})
        for knob in self._knobs:
            if knob.always_wins and not self._space[knob.name] and not knob.is_used_by(layout):
                layout = self._set(knob, layout, None)[0][0]
        return layout

    def at_best(self, layout: Layout, with_checkpoints: bool = False) -> Layout:
        """A variant that is at least as fast as any in the layout's branch, for use in bounds. It may be invalid."""
        if (best := self._best.get(grid := _grid_of(layout))) is None:
            best = self._best[grid] = {knob.name: max(self._values(knob, layout)) for knob in TUNING}
        return layout.but(**best | {"ep_overlap": 0} if with_checkpoints else best)  # EP overlap forbids checkpoints

    def allows(self, layout: Layout) -> bool:
        """Whether these knobs are valid and as listed. A stored trial counts even if auto would not choose them."""
        for knob in (*TUNING, _RECOMPUTE):
            if (value := knob.value_in(layout)) not in (self._space[knob.name] or [value]):
                return False
        return not self.refusal(layout)

    def selective(self, base: Layout) -> Iterator[Layout]:
        """The layout with each valid set of recomputed modules, smallest first.

        If the user listed checkpoint counts, sets of modules are tried only if those are listed too.
        """
        if self._space["act_ckpt_layers"] and not self._space["recompute"]:
            return iter(())
        return (layout for layout in self.with_modules(base) if not self.refusal(layout))

    def with_modules(self, base: Layout) -> Iterator[Layout]:
        """The layout with each set of recomputed modules, whether or not it is valid."""
        return (base.but(recompute=modules) for modules in self._module_sets if modules)

    def quickest(self, selective: Iterator[Layout]) -> Iterator[Layout]:
        """The variants that may be fastest. Under auto that is the first, since each set includes the one before."""
        is_auto = not self._space["recompute"] and "recompute" not in self._space.theirs
        return islice(selective, 1) if is_auto else selective

    def leanest(self, plain: Layout) -> list[Layout]:
        """A variant that recomputes every module that any variant may, if there are any. It may be invalid."""
        return [plain.but(recompute=self._all_modules)] if self._all_modules else []

    def refusal(self, layout: Layout) -> str | None:
        return tuning_refusal(self._job, self._cost.profile, layout) or self._space.refusal(self._job, layout)

    def _values(self, knob: Knob, layout: Layout) -> Sequence[int]:
        return self._space.values(knob, self._job, self._cost.profile, layout)

    def _set(self, knob: Knob, layout: Layout, reason: str | None) -> list[Listed]:
        if listed := self._space[knob.name]:
            others = (layout.but(**{knob.name: value}) for value in listed)
            return [(other, reason or (None if other == layout else self.refusal(other))) for other in others]
        if reason or len(values := self._values(knob, layout)) == 1:
            return [(layout, reason)]
        others = (layout.but(**{knob.name: value}) for value in sorted(values) if value != knob.off)
        kept: list[Listed] = [(one, None) for one in others if self._is_kept(knob, layout, one)]
        return (kept[-1:] or [(layout, None)]) if knob.always_wins else [(layout, None), *kept]

    def _is_kept(self, knob: Knob, without: Layout, tuned: Layout) -> bool:
        if tuning_refusal(self._job, self._cost.profile, tuned):
            return False
        return self._pays(knob, without, tuned) and not self._space.refusal(self._job, tuned)

    def _pays(self, knob: Knob, without: Layout, tuned: Layout) -> bool:
        if knob.always_wins or knob.value_in(tuned) == self._space.theirs.get(knob.name):
            return True
        before, after = (self._cost.pieces(one).seconds(self._job.model.layer_kinds) for one in (without, tuned))
        return after < before * (1 - _WORTH_HAVING)


def untuned(layout: Layout) -> Layout:
    return layout.but(**_UNTUNED, recompute=0, act_ckpt_layers=0)
