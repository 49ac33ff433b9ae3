"""A training job's layouts with their estimates, and the fewest checkpointed layers with which each one fits."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice, product
from operator import attrgetter

from hpsearch.core.estimate import Estimate
from hpsearch.core.job import Job
from hpsearch.core.knobs import SEARCHED, TUNING
from hpsearch.core.layout import Layout
from hpsearch.core.objective import Objective
from hpsearch.core.profile import Profile
from hpsearch.core.result import Candidate
from hpsearch.core.space import Space
from hpsearch.core.trial import Status
from hpsearch.cost.model import CostModel, Timings, timing_key
from hpsearch.plan.base import Plan
from hpsearch.plan.branch_and_bound import BranchAndBound
from hpsearch.plan.rules import checkpoint_refusal
from hpsearch.plan.space import IN_THE_TREE, LayoutTree, Listed
from hpsearch.plan.tunings import Tunings, untuned

# A plan estimates every layout if it has at most this many. Each estimate takes longer for a very large job.
_MOST_LAYOUTS, _MOST_LAYOUTS_OF_A_LARGE_JOB = 16_000, 1000
_MOST_UNEVEN_LAYOUTS = 4000  # estimates also take longer when the stages all differ
_LARGE_GPUS, _LARGE_LAYERS = 16_384, 256
_MOST_LISTED_COUNTS = 10  # listing up to this many checkpoint counts does not make a plan count as larger
_FEWEST_KEPT = 100  # a pruned plan keeps at least this many of the fastest layouts
_MOST_REFUSALS_KEPT = 1000

Fits = Callable[[Layout], bool]
_tuning_of = attrgetter(*(knob.name for knob in TUNING))


class TrainingPlan(Plan):
    def __init__(
        self, job: Job, profile: Profile, space: Space, cost_model: Callable[[Job, Profile], CostModel] = CostModel
    ) -> None:
        super().__init__(job, profile, space, Objective())
        self.cost, self._cost_model = cost_model(job, profile), cost_model
        self._tree, self._bounds = LayoutTree(job, profile, space), self.cost.bounds()
        self._tunings = Tunings(job, space, self.cost)
        self._search = BranchAndBound(self._tree, self._tunings, self._bounds)
        self._counts: dict[object, Sequence[int]] = {}
        self._best: dict[float, Layout | None] = {}

    def varied(self, job: Job | None = None, space: Space | None = None) -> "TrainingPlan":
        plan = TrainingPlan(job or self.job, self.profile, space or self.space, self._cost_model)
        plan.cost.reuse(self.cost)
        return plan

    @cached_property
    def is_pruned(self) -> bool:
        is_large = self.job.hardware.world_size > _LARGE_GPUS or self.job.model.total_layers > _LARGE_LAYERS
        counts = len(self.space["act_ckpt_layers"] or [0])
        most = _MOST_UNEVEN_LAYOUTS if self.job.model.balances_stages else _MOST_LAYOUTS
        rows = (_MOST_LAYOUTS_OF_A_LARGE_JOB if is_large else most) * min(counts, _MOST_LISTED_COUNTS)
        asked_for = math.prod(map(len, self.space.listed.values()))  # listed values are never pruned
        return self._tree.has_more_than(max(rows, 2 * asked_for) // counts)

    @property
    def ranks_kept(self) -> int:
        """How many of the fastest layouts a pruned plan is sure to contain."""
        return max(self.space.top_n, _FEWEST_KEPT)

    @cached_property
    def bases(self) -> list[Layout]:
        """The valid layouts among the candidates, before their recomputation is chosen."""
        if self.is_pruned:
            return list(dict.fromkeys(base_of(row.layout) for row in self.candidates if row.estimate))
        tuned = (base for layout, reason in self._everything if not reason for base in self._tunings.valid(layout))
        return [base for base in tuned if self.counts(base) or self.selective(base)]

    def best(self, within: float = math.inf) -> Layout | None:
        """The first layout of `fitting`, if its step takes at most `within` seconds. The others are not estimated."""
        if within not in self._best:
            self._best[within] = next(self._fastest_of(None, self.memory_limit, within=within), None)
        return self._best[within]

    def fastest(
        self, fits: Fits | None = None, limit: float | None = None, among: Iterable[Layout] | None = None
    ) -> Iterator[Layout]:
        """Yields all layouts that fit, fastest first. Each is estimated only when it could be the next.

        `fits` replaces the plan's own memory check, and must reject every layout that is predicted to need more than
        `limit`. `among` restricts the search to some of the `branches`.
        """
        limit = limit or self.memory_limit
        return self._fastest_of(among, limit, fits)

    def every_layout(self) -> Iterator[Layout]:
        """Yields every layout, including invalid and pruned ones, with the fewest listed checkpointed layers."""
        fewest = min(self.space["act_ckpt_layers"] or [0])
        return (with_checkpoints(base, fewest) for base, _ in self._tree.layouts())

    def branches(self, key: Callable[[Layout], Hashable], limit: float | None = None) -> dict[Hashable, list[Layout]]:
        """The branches that may have a layout that fits, grouped by `key`, the most promising first."""
        groups = defaultdict(list)
        for branch in self._search.branches(limit or self.memory_limit):
            groups[key(branch)].append(branch)
        return groups

    def best_of_each_slice(self) -> list[Layout]:
        """The fastest layout that fits for each `timing_key`, sorted by step time."""
        best = (next(self.fastest(among=own), None) for own in self.branches(timing_key).values())
        return sorted(filter(None, best), key=lambda one: (self.estimate(one).step_time, self._tree.place(one)))

    def fitting_when_timed(self, timings: Timings) -> list[Layout]:
        """The layouts that fit and have timings. A pruned plan returns only those that the timings rank best."""
        if not self.is_pruned:
            return [row.layout for row in self.fitting if timing_key(row.layout) in timings]
        timed = TrainingPlan(self.job, self.profile, self.space, lambda job, profile: self.cost.with_timings(timings))
        slices = self.branches(timing_key)
        return timed._ranks_with_ties(timed.fastest(among=[one for key in timings for one in slices.get(key, [])]))

    def choices(self, base: Layout, fits: Fits) -> list[Layout]:
        """The variants of `base` with the fewest checkpointed layers and with the fewest recomputed modules that fit.

        If the user listed values for either knob, every listed value that fits is returned instead.
        """
        if self.space["act_ckpt_layers"]:
            whole = list(filter(fits, (with_checkpoints(base, count) for count in self.counts(base))))
        else:
            whole = [layout] if (layout := self.fewest_that_fit(base, fits)) else []
        if self.space["recompute"]:
            return whole + list(filter(fits, self.selective(base)))
        if base in whole:
            return whole
        fitting = (layout for layout in self.selective(base) if fits(layout))
        theirs = self.space.theirs.get("recompute")
        return [*whole, *islice(fitting, 1), *(one for one in (fitting if theirs else ()) if one.recompute == theirs)]

    def counts(self, base: Layout) -> Sequence[int]:
        """The numbers of checkpointed layers that a layout may have, in increasing order."""
        if (key := (base.stage_layers, *_tuning_of(base))) not in self._counts:
            most, listed = max(base.stage_layers), self.space["act_ckpt_layers"]
            counts: Sequence[int] = (
                range(most + 1) if listed is None else sorted(count for count in listed if count <= most)
            )
            if 0 not in (self.space["recompute"] or [0]):
                counts = []
            if self.space.rules or any(_tuning_of(base)):
                counts = [count for count in counts if not self._tunings.refusal(with_checkpoints(base, count))]
            self._counts[key] = counts
        return self._counts[key]

    def selective(self, base: Layout) -> list[Layout]:
        """The layout with each set of modules that it may recompute."""
        return list(self._tunings.selective(base)) if 0 in (self.space["act_ckpt_layers"] or [0]) else []

    def offers(self, layout: Layout) -> bool:
        if layout == self.space.baseline:
            return True
        if layout.extras or not (self._tree.has(untuned(layout)) and self._tunings.allows(layout)):
            return False
        return bool(layout.recompute) or layout.act_ckpt_layers in self.counts(layout)

    def taken_over(self, layout: Layout) -> Layout:
        return self._tunings.taken_over(layout)

    def variant_of(self, layout: Layout) -> Layout:
        """Extra recomputation does not make a distinct layout, unless the user listed it."""
        return layout if self.space["act_ckpt_layers"] or self.space["recompute"] else base_of(layout)

    def choice_of(self, layout: Layout) -> Layout:
        """Keeps only the degrees of parallelism, the micro-batch, and the knobs that the user listed to compare."""
        return layout.but(**self._details, stage_layers=())

    @cached_property
    def _details(self) -> dict[str, int]:
        details = (knob for knob in SEARCHED if not (knob.splits_model or knob.grows_memory))
        return {knob.name: knob.off for knob in details if len(self.space[knob.name] or ()) < 2}

    def imbalance_bytes(self, layout: Layout) -> float:
        if not self.job.is_unevenly_routed:
            return 0
        return self.estimate(layout).memory.total - self.cost.as_in_trials.fullest(layout)[1].total

    def fits_within(self, base: Layout, limit: float) -> Fits:
        """A memory check for the checkpoint counts of one layout. It uses a cheap bound first, where one decides."""
        fewest = self._bounds.checkpoints(base, limit)

        def fits(layout: Layout) -> bool:
            needed = self._bounds.checkpoints(layout, limit) if layout.recompute else fewest
            return layout.act_ckpt_layers >= needed and self.cost.fits(layout, limit)

        return fits

    def fewest_that_fit(self, base: Layout, fits: Fits) -> Layout | None:
        if not (counts := self.counts(base)):
            return None
        if fits(lightest := with_checkpoints(base, counts[0])):
            return lightest
        if not fits(with_checkpoints(base, counts[-1])):
            return None
        index = bisect_left(counts, True, 1, len(counts) - 1, key=lambda count: fits(with_checkpoints(base, count)))
        return with_checkpoints(base, counts[index])

    def _estimate(self, layout: Layout) -> Estimate:
        return self.cost.estimate(layout)

    def _fastest_of(
        self,
        branches: Iterable[Layout] | None,
        limit: float,
        fits: Fits | None = None,
        admits: Fits = lambda base: True,
        within: float = math.inf,
    ) -> Iterator[Layout]:
        def timed(base: Layout) -> list[tuple[float, Layout]]:
            choices = self.choices(base, fits or self.fits_within(base, limit)) if admits(base) else []
            return [(self.estimate(layout).step_time, layout) for layout in choices]

        return self._search.by_time(branches, limit, timed, admits, within)

    @cached_property
    def _everything(self) -> list[Listed]:
        return list(dict(self._tree.layouts()).items())

    def _rows(self) -> Iterable[Candidate]:
        if not self.is_pruned:
            return self._candidates_of_all(self._everything)
        fastest = self._ranks_with_ties(self.fastest())
        if len(fastest) >= self.ranks_kept:
            fastest += self._further_choices(fastest)
        refused = dict(islice(chain(self._tree.refused_grids(), self._refusals_met()), _MOST_REFUSALS_KEPT))
        listed = self._best_of_each_listed() if self.space.listed else ()
        others = {**dict.fromkeys([] if fastest else self._leanest()), **refused, **dict(listed)}
        rows = {row.layout: row for row in chain(map(self._judge, fastest), self._candidates_of_all(others.items()))}
        return sorted(rows.values(), key=lambda row: self._tree.place(row.layout))

    def _ranks_with_ties(self, fastest: Iterable[Layout]) -> list[Layout]:
        kept: list[Layout] = []
        for layout in fastest:
            if len(kept) >= self.ranks_kept and self.estimate(layout).step_time > self.estimate(kept[-1]).step_time:
                break
            kept.append(layout)
        return kept

    def _further_choices(self, fastest: Sequence[Layout]) -> list[Layout]:
        """The best layouts of the next distinct choices, since the fastest layouts may all be variants of a few."""
        seen, found = set(map(self.choice_of, fastest)), []

        def is_new(base: Layout) -> bool:
            return self.choice_of(base) not in seen or bool(self.space["act_ckpt_layers"])

        later = self._fastest_of(None, self.memory_limit, admits=is_new)
        while len(seen) < self.space.top_n and (layout := next(later, None)):
            if (choice := self.choice_of(layout)) not in seen:
                seen.add(choice)
                found.append(layout)
        return found

    def _refusals_met(self) -> Iterator[Listed]:
        """Yields examples of invalid layouts on valid grids."""
        return ((base, reason) for base, reason in islice(self._tree.layouts(), _MOST_REFUSALS_KEPT) if reason)

    def _leanest(self) -> list[Layout]:
        def sized(base: Layout) -> list[tuple[float, Layout]]:
            leanest = (layout for tuned in self._tunings.valid(base) for layout in self._leanest_of(tuned))
            return [(self.cost.fullest(layout)[1].total, base) for layout in leanest]

        return [base] if (base := self._search.leanest(sized, self.memory_limit)) else []

    def _leanest_of(self, base: Layout) -> list[Layout]:
        counts = self.counts(base) if self.space["act_ckpt_layers"] else self.counts(base)[-1:]
        whole = [with_checkpoints(base, count) for count in counts]
        return whole if any(counts) else whole + self.selective(base)[-1:]

    def _best_of_each_listed(self) -> Iterator[Listed]:
        """For each combination of listed values, the fastest layout that has it, or an example of why none works."""
        knobs = [knob for knob in IN_THE_TREE if knob.name in self.space.listed]
        of_a_branch = [knob for knob in knobs if not knob.bounded]
        branches = self.branches(lambda branch: tuple(knob.stated_in(branch) for knob in of_a_branch))
        combinations = math.prod(len(self.space.listed[knob.name]) for knob in knobs)
        for values in product(*(self.space.listed[knob.name] for knob in knobs)):
            chosen = {knob.name: value for knob, value in zip(knobs, values, strict=True)}

            def has_them(base: Layout, chosen: dict[str, int] = chosen) -> bool:
                return all(knob.stated_in(base) == chosen[knob.name] for knob in knobs)

            own = branches.get(tuple(chosen[knob.name] for knob in of_a_branch), [])
            if best := next(self._fastest_of(own, self.memory_limit, admits=has_them), None):
                yield untuned(best), None
                continue
            examples = islice(self._tree.narrowed(**chosen).layouts(), 1 + _MOST_LAYOUTS // combinations)
            if first := next(examples, None):
                yield next((example for example in chain([first], examples) if not example[1]), first)

    def _candidates_of_all(self, listed: Iterable[Listed]) -> Iterator[Candidate]:
        for plain, refused in listed:
            for base, reason in self._tunings.of(plain, refused):
                yield from self._candidates_of(base, reason)

    def _candidates_of(self, base: Layout, reason: str | None) -> Iterator[Candidate]:
        counts, modules = self.space["act_ckpt_layers"], self.space["recompute"]
        asked = (base.but(act_ckpt_layers=count, recompute=some) for count in counts or [0] for some in modules or [0])
        for layout in asked:
            refused = reason
            if counts or layout.recompute:
                refused = reason or checkpoint_refusal(layout) or self._tunings.refusal(layout)
            if refused:
                yield Candidate(layout, Status.INVALID, refused)
            elif counts or layout.recompute:
                yield self._judge(layout, base.pp > 1)
            else:
                fitting = self.choices(base, self.fits_within(base, self.memory_limit))
                chosen = [one for one in fitting or self._leanest_of(base)[-1:] if not (modules and one.recompute)]
                yield from (self._judge(one, base.pp > 1) for one in chosen or self._leanest_of(base)[:1])


def with_checkpoints(layout: Layout, count: int) -> Layout:
    return layout if layout.act_ckpt_layers == count else layout.but(act_ckpt_layers=count)


def base_of(layout: Layout) -> Layout:
    """The layout without any recomputation."""
    return layout.but(recompute=0) if layout.recompute else with_checkpoints(layout, 0)
