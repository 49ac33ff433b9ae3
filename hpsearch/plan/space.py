"""Lists layouts: each knob takes the values that the user listed, or else those of its entry in core/knobs.py."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import islice

from hpsearch.core.job import Job
from hpsearch.core.knobs import KNOBS, TUNING, Knob
from hpsearch.core.layout import Layout
from hpsearch.core.profile import Profile
from hpsearch.core.space import Space
from hpsearch.cost.stages import CHUNKS_WITHOUT_LAYERS, cut_stages, plainer_cuts
from hpsearch.plan.rules import grid_refusal, refusal_on_grid, splits_sequences


def _after_those_given(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(one for name in names for one in (*_after_those_given(KNOBS[name].given), name)))


_SET_LAST = [*TUNING, KNOBS["recompute"], KNOBS["act_ckpt_layers"]]  # the plan sets these with the cost model
IN_THE_TREE = [KNOBS[name] for name in _after_those_given(KNOBS) if KNOBS[name].auto and KNOBS[name] not in _SET_LAST]
_ARRANGING = _after_those_given(knob.name for knob in IN_THE_TREE if knob.is_parallelism and not knob.bounded)
_OF_THE_GRID = [KNOBS[name] for name in _ARRANGING]  # these knobs arrange the GPUs
_FOLDED = _OF_THE_GRID[_ARRANGING.index("etp") :]  # these map the experts onto the ranks that the others arranged
_SPLITTING = [knob for knob in _OF_THE_GRID if knob not in _FOLDED]
_BELOW_THE_GRID = [knob for knob in IN_THE_TREE if knob not in _OF_THE_GRID]
_OF_A_BRANCH = [knob for knob in _BELOW_THE_GRID if not knob.bounded]
_IN_ORDER_OF_LISTING = [*_OF_THE_GRID, *_BELOW_THE_GRID, *_SET_LAST]
_WITHIN_A_BRANCH = {knob.name: knob.off for knob in KNOBS.values() if knob.bounded or knob in _SET_LAST}

Listed = tuple[Layout, str | None]  # a layout without recomputation, and why it is invalid, if it is


class LayoutTree:
    """A tree of grids, their branches and their layouts. The layouts of a branch differ only in `bounded` knobs.

    Values that the user listed always appear. Knobs on `auto` are not enumerated below a grid that is invalid.
    """

    def __init__(self, job: Job, profile: Profile, space: Space) -> None:
        self._job, self._profile, self._space = job, profile, space
        self._cut = cache(partial(cut_stages, job.model, profile))
        self._plainer_cuts = cache(partial(plainer_cuts, job.model))

    def narrowed(self, **values: int) -> "LayoutTree":
        """A tree in which each of these knobs has a single value. It shares this tree's cache of stage splits."""
        other = copy.copy(self)
        other._space = self._space.listing(**{knob: (value,) for knob, value in values.items()})
        return other

    def layouts(self) -> Iterator[Listed]:
        for grid, reason in self._grids():
            yield from self._completed(self._choices(grid, _BELOW_THE_GRID, self._is_open(grid, reason)), reason)

    def has_more_than(self, most: int) -> bool:
        """Whether there are more than `most` layouts. It stops counting early, and applies no rules below a grid."""
        grids = self._grids()
        chosen = (one for grid, why in grids for one in self._choices(grid, _BELOW_THE_GRID, self._is_open(grid, why)))
        return next(islice(chosen, most, None), None) is not None

    def refused_grids(self) -> Iterator[Listed]:
        """Yields one example layout for each grid that can have no valid layout."""
        for grid, reason in self._grids():
            if not self._is_open(grid, reason):
                yield next(self._completed(self._choices(grid, _BELOW_THE_GRID, spell_out=False), reason))

    def grids(self) -> list[Layout]:
        """The grids that can have a valid layout."""
        return [grid for grid, reason in self._grids(keeps=self._may_be_open) if self._is_open(grid, reason)]

    def branches(self, grid: Layout, may_fit: Callable[[Layout], bool] = lambda branch: True) -> list[Layout]:
        """The grid's branches. Each is a layout whose `bounded` knobs are off, and which has no stages yet."""

        def below(start: Layout, knobs: Sequence[Knob]) -> list[Layout]:
            if not knobs:
                return [start] if may_fit(start) else []
            found = []
            for value in sorted(self._values(knobs[0], start)):
                found += (more := below(self._with(start, knobs[0], value), knobs[1:]))
                if knobs[0].grows_memory and not more:
                    break
            return found

        return below(grid, _OF_A_BRANCH)

    def layouts_of(self, branch: Layout) -> Iterator[Listed]:
        return self._completed(self._choices(grid_of(branch), _BELOW_THE_GRID, within=branch), None)

    def has(self, base: Layout) -> bool:
        """Whether `base` is one of the tree's valid layouts."""
        grids = self._grids(within=base)
        is_open = any(grid == grid_of(base) and self._is_open(grid, reason) for grid, reason in grids)
        return is_open and (base, None) in self.layouts_of(base)

    def place(self, layout: Layout) -> list[int]:
        """A sort key that puts layouts in the order in which the tree lists them."""
        values = ((self._space[knob.name], knob.stated_in(layout)) for knob in _IN_ORDER_OF_LISTING)
        return [listed.index(value) if listed else value for listed, value in values]

    def _grids(self, within: Layout | None = None, keeps: Callable[[Layout], bool] | None = None) -> Iterator[Listed]:
        job, space = self._job, self._space
        splits = self._choices(Layout(dp=job.hardware.world_size, stage_layers=()), _SPLITTING, within=within)
        for grid in (one for split in filter(keeps, splits) for one in self._choices(split, _FOLDED, within=within)):
            if grid.dp and grid.dp not in (space["dp"] or [grid.dp]):  # DP has no key, but a layout's name can set it
                continue
            is_split = space.sequence_parallel and grid.tp > 1 and splits_sequences(job.model, grid.tp * grid.cp)
            grid = grid.but(sequence_parallel=is_split)
            yield grid, grid_refusal(job, self._profile, grid) or _size_refusal(space, grid)

    def _is_open(self, grid: Layout, reason: str | None) -> bool:
        return not reason and self._job.global_batch_size % grid.dp == 0

    def _may_be_open(self, split: Layout) -> bool:
        """Whether this split can have a valid layout, for any ETP and EP."""
        has_layers = split.pp <= self._job.model.total_layers + CHUNKS_WITHOUT_LAYERS
        return has_layers and split.dp > 0 and self._job.global_batch_size % split.dp == 0

    def _values(self, knob: Knob, chosen: Layout, spell_out: bool = True) -> Sequence[int]:
        values = self._space.values(knob, self._job, self._profile, chosen)
        return values if spell_out or knob.name in self._space.listed else values[:1]

    def _choices(
        self, start: Layout, knobs: Sequence[Knob], spell_out: bool = True, within: Layout | None = None
    ) -> Iterator[Layout]:
        """Yields every combination of values for `knobs`, or only those in the same branch as `within`."""
        if not knobs:
            yield start
            return
        knob, values = knobs[0], self._values(knobs[0], start, spell_out)
        if within and not knob.bounded:
            values = [knob.value_in(within)] if knob.value_in(within) in values else []
        for value in values:
            yield from self._choices(self._with(start, knob, value), knobs[1:], spell_out, within)

    def _with(self, layout: Layout, knob: Knob, value: int) -> Layout:
        if knob.value_in(layout) == value:
            return layout
        layout = layout.but(**{knob.name: value})
        if not knob.is_parallelism:
            return layout
        dp, left_over = divmod(self._job.hardware.world_size, layout.but(dp=1).world_size)
        return layout.but(dp=0 if left_over else dp)

    def _completed(self, choices: Iterable[Layout], reason: str | None) -> Iterator[Listed]:
        """Splits each layout into stages and applies the rules. `reason` says why their grid is invalid, if it is."""
        job, accepted = self._job, set[Layout]()
        for chosen in choices:
            if _as_with_zero_1(job, chosen) in accepted and not self._space["zero_stage"]:
                continue
            layout = chosen.but(stage_layers=self._cut(chosen.pp, chosen.vp))
            refused = reason or refusal_on_grid(job, self._profile, layout)
            if not refused and self._space.rules:
                layout, refused = self._as_the_trainer_takes_it(layout)
            if not refused:
                accepted.add(chosen)
            yield layout, refused

    def _as_the_trainer_takes_it(self, layout: Layout) -> Listed:
        """Falls back to a simpler split of the stages, if that is the only one that the trainer accepts."""
        job, space = self._job, self._space
        if not (refused := space.refusal(job, layout)):
            return layout, None
        others = (layout.but(stage_layers=cut) for cut in self._plainer_cuts(layout.pp * layout.vp))
        return next(((other, None) for other in others if not space.refusal(job, other)), (layout, refused))


def grid_of(layout: Layout) -> Layout:
    return layout.but(**_WITHIN_A_BRANCH, **{knob.name: knob.off for knob in _OF_A_BRANCH}, stage_layers=())


def _as_with_zero_1(job: Job, layout: Layout) -> Layout | None:
    """The same layout under ZeRO 1, if it has only one micro-batch. ZeRO 2 differs only between micro-batches."""
    is_alike = layout.zero_stage == 2 and layout.mbs * layout.dp == job.global_batch_size
    return layout.but(zero_stage=1) if is_alike else None


def _size_refusal(space: Space, grid: Layout) -> str | None:
    size = grid.tp * grid.pp
    if space.min_model_parallel_size and size < space.min_model_parallel_size:
        return f"TP x PP = {size} is below min_model_parallel_size {space.min_model_parallel_size}"
    if space.max_model_parallel_size and size > space.max_model_parallel_size:
        return f"TP x PP = {size} is above max_model_parallel_size {space.max_model_parallel_size}"
    return None
