"""What to try after a layout that was predicted to fit with ease turns out too large.

The guide has no options that recompute more than such a layout, and the cost model cannot tell how much is needed.
So the most checkpointing is tried first. If that fits, the least that fits is found by bisection.
"""

from collections.abc import Iterator, Sequence

from hpsearch.core.layout import Layout
from hpsearch.core.result import Result
from hpsearch.plan.shortlist import MEMORY_ERROR_FACTOR
from hpsearch.plan.training import TrainingPlan, base_of, with_checkpoints


def after_unforeseen_ooms(plan: TrainingPlan, results: Sequence[Result]) -> Iterator[Layout]:
    """Yields each such layout at the checkpoint counts that were tried, and at the count to try next."""
    too_large = [result for result in results if result.status.is_too_large]
    unforeseen = (one for one in too_large if one.estimate.memory.total * MEMORY_ERROR_FACTOR <= plan.memory_limit)
    for base in dict.fromkeys(base_of(result.layout) for result in unforeseen):
        tried = [result.layout for result in results if base_of(result.layout) == base]
        too_few = max(result.layout.act_ckpt_layers for result in too_large if result.layout in tried)
        enough = min((one.act_ckpt_layers for one in tried if one.act_ckpt_layers > too_few), default=None)
        yield from tried
        if between := [count for count in plan.counts(base) if count > too_few and (not enough or count < enough)]:
            yield with_checkpoints(base, between[len(between) // 2 if enough else -1])
