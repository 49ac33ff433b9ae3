"""Branch and bound: a branch is expanded, or a layout estimated, only when its lower bound is the lowest one left."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property, partial
from itertools import count, groupby
from operator import attrgetter
from typing import Any

from hpsearch.core.layout import Layout
from hpsearch.cost.bounds import Bounds
from hpsearch.cost.outline import Work
from hpsearch.plan.space import LayoutTree
from hpsearch.plan.tunings import Tunings

Scored = tuple[float, Layout]
Step = Callable[[Layout], Iterable[Scored]]  # maps a tree node to its children, each with its bound or cost


class BranchAndBound:
    def __init__(self, tree: LayoutTree, tunings: Tunings, bounds: Bounds) -> None:
        self._tree, self._tunings, self._bounds = tree, tunings, bounds
        self._least_memory = cache(bounds.memory)
        self._least_time = cache(lambda branch: bounds.branch_time(tunings.at_best(branch)))
        self._bases = cache(self._bases_of)
        self._bounded_grids, self._by_micro_batch = cache(self._grids_within), cache(self._outline_of)
        self._within: dict[float, list[Layout]] = {}

    def branches(self, limit: float) -> list[Layout]:
        """The branches that may have a layout within `limit` bytes, the most promising first."""
        if limit not in self._within:
            found = (branch for grid in self._grids for branch in self._branches_of(grid, limit))
            self._within[limit] = sorted(found, key=self._least_time)
        return self._within[limit]

    def by_time(
        self,
        branches: Iterable[Layout] | None,
        limit: float,
        timed: Step,
        admits: Callable[[Layout], bool],
        within: float,
    ) -> Iterator[Layout]:
        """Yields the layouts that `timed` returns for `branches`, or for all branches, fastest first.

        No layout that `timed` returns may need more memory than `limit`.
        """

        def branches_of(grid: Layout) -> list[Scored]:
            branches = self._tree.branches(grid, lambda branch: outlined(branch) < math.inf)
            return [(outlined(branch), branch) for branch in branches]

        def sliced(branch: Layout) -> list[Scored]:
            least = self._least_work(branch, limit)
            if least is None or self._least_memory(branch) > limit:
                return []
            return [(bounds.branch_time(tunings.at_best(branch), least), branch)]

        def bases(branch: Layout) -> list[Scored]:
            least, found = self._least_work(branch, limit) or Work(), []
            for _, alike in groupby(filter(admits, self._bases(branch)), attrgetter("vp")):
                first, *others = alike
                bound = bounds.rough_time(tunings.at_best(first), least)  # this bound does not depend on ZeRO
                found += [(bound, base) for base in (first, *others)]
            return found

        def closer(plain: Layout) -> list[Scored]:
            """A tighter bound. A layout that fits by recomputing modules may need no checkpointed layers."""
            if bounds.checkpoints(plain, limit) and all(
                bounds.checkpoints(one, limit) for one in tunings.leanest(plain)
            ):
                bound = bounds.time(tunings.at_best(plain, with_checkpoints=True), limit)
            else:
                bound = bounds.time(tunings.at_best(plain), math.inf)
            return [(bound, plain)] if bound < math.inf else []

        def variants(plain: Layout) -> list[Scored]:
            return [(bound, base) for base in tunings.valid(plain) if (bound := closest(base)) < math.inf]

        def closest(base: Layout) -> float:
            may_fit = (one for one in tunings.selective(base) if not bounds.checkpoints(one, limit))
            modules = tunings.quickest(may_fit) if bounds.checkpoints(base, limit) else ()
            return min([bounds.time(base, limit), *(bounds.time(one, limit) for one in modules)])

        bounds, tunings, outlined = self._bounds, self._tunings, cache(partial(self._outlined_time, limit=limit))
        steps = sliced, bases, closer, variants, timed
        if branches is None:
            found = self._lowest_first(self._bounded_grids(limit), branches_of, *steps, most=within)
        else:
            found = self._lowest_first(((self._least_time(branch), branch) for branch in branches), *steps, most=within)
        return (layout for _, layout in found)

    def leanest(self, sized: Step, guess: float) -> Layout | None:
        """The layout that needs the least memory. It looks within twice `guess` first, which skips large branches."""

        def bases(branch: Layout) -> list[Scored]:
            return [(self._least_memory(branch), base) for base in self._bases(branch)]

        def within(limit: float) -> tuple[float, Layout | None]:
            roots = ((self._least_memory(branch), branch) for branch in self.branches(limit))
            return next(self._lowest_first(roots, bases, sized), (math.inf, None))

        sized = cache(sized)
        size, layout = within(2 * guess)
        return layout if size <= 2 * guess else within(size)[1]

    @cached_property
    def _grids(self) -> list[Layout]:
        return self._tree.grids()

    def _grids_within(self, limit: float) -> list[Scored]:
        tree = self._tree.narrowed(mbs=1)
        bounds = (min(self._outlined_time(one, limit) for one in tree.branches(grid)) for grid in self._grids)
        return [(bound, grid) for bound, grid in zip(bounds, self._grids, strict=True) if bound < math.inf]

    def _outlined_time(self, branch: Layout, limit: float) -> float:
        least = self._least_work(branch, limit)
        return math.inf if least is None else self._bounds.outlined_time(branch, least)

    def _least_work(self, branch: Layout, limit: float) -> Work | None:
        return self._by_micro_batch(branch.but(mbs=1), limit)(branch.mbs)

    def _outline_of(self, branch: Layout, limit: float) -> Callable[[int], Work | None]:
        tunings, best = self._tunings, self._tunings.at_best(branch)

        def recomputing() -> list[Layout]:
            return [tunings.at_best(branch, with_checkpoints=True), *tunings.with_modules(best)]

        return self._bounds.least_work(best, limit, recomputing)

    def _branches_of(self, grid: Layout, limit: float) -> list[Layout]:
        return self._tree.branches(grid, lambda branch: self._least_memory(branch) <= limit)

    def _bases_of(self, branch: Layout) -> list[Layout]:
        return [base for base, reason in self._tree.layouts_of(branch) if not reason]

    def _lowest_first(self, roots: Iterable[Scored], *steps: Step, most: float = math.inf) -> Iterator[Scored]:
        """Yields the last step's results in order of cost, up to `most`. Ties come in the tree's order."""
        serial = count()
        heap: list[tuple[float, int, Any, Layout]] = [(bound, 0, next(serial), root) for bound, root in roots]
        heapq.heapify(heap)
        while heap and heap[0][0] <= most:
            score, depth, _, node = heapq.heappop(heap)
            if depth == len(steps):
                yield score, node
                continue
            for score, below in steps[depth](node):
                order = self._tree.place(below) if depth + 1 == len(steps) else next(serial)
                heapq.heappush(heap, (score, depth + 1, order, below))
