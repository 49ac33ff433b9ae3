"""The layouts that a measured search chooses among. The cost model may be wrong, so they go beyond its favourites."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import islice

from hpsearch.core.layout import Layout
from hpsearch.plan.space import grid_of
from hpsearch.plan.training import TrainingPlan, base_of

MEMORY_ERROR_FACTOR = 2  # a real trainer may need anything from half to twice what is predicted
_FASTEST = 100  # layouts kept at each of those memory limits, and on each leader's grid
_MOST_GRIDS = 1000
_LEADERS = 3


def shortlist(plan: TrainingPlan, ranked: Sequence[Layout], tried: Sequence[Layout]) -> list[Layout]:
    """The candidate layouts, without checkpointing.

    This is every layout unless the plan is pruned. Then the list grows around the layouts that prove to be fast.
    """
    if not plan.is_pruned:
        return plan.bases
    near = (layout for leader in ranked[:_LEADERS] for layout in _fastest_on(plan, grid_of(leader)))
    return list(dict.fromkeys(map(base_of, (*_to_start_with(plan), *near, *tried))))


@lru_cache(maxsize=1)
def _to_start_with(plan: TrainingPlan) -> list[Layout]:
    """The fastest layouts at several memory limits, and the fastest layout on each grid."""
    limits = (plan.memory_limit * factor for factor in (1, MEMORY_ERROR_FACTOR, 1 / MEMORY_ERROR_FACTOR))
    fastest = [layout for limit in limits for layout in islice(plan.fastest(limit=limit), _FASTEST)]
    grids = islice(plan.branches(grid_of).values(), _MOST_GRIDS)
    return fastest + [layout for own in grids for layout in islice(plan.fastest(among=own), 1)]


@lru_cache(maxsize=4 * _LEADERS)
def _fastest_on(plan: TrainingPlan, grid: Layout) -> list[Layout]:
    limit = plan.memory_limit * MEMORY_ERROR_FACTOR
    own = plan.branches(grid_of, limit).get(grid, [])
    return [layout for most in (plan.memory_limit, limit) for layout in islice(plan.fastest(None, most, own), _FASTEST)]
