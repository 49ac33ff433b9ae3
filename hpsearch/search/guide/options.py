"""The options that the guided search chooses among, and the observations that it learns from."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from hpsearch.core.estimate import Memory, Time
from hpsearch.core.layout import Layout
from hpsearch.cost.model import CostModel
from hpsearch.plan.shortlist import MEMORY_ERROR_FACTOR
from hpsearch.plan.training import TrainingPlan, with_checkpoints


@dataclass(frozen=True)
class Option:
    layout: Layout
    time: Time
    memories: tuple[Memory, ...]  # for each stage that could turn out to need the most
    layer_passes: float = 0  # the sequential passes of one micro-batch through one layer in a step
    kin: tuple[Hashable, ...] = ()  # identifies its GPU, model and job, when options come from several jobs


@dataclass(frozen=True)
class Observation:
    """What one trial of an option showed. A field is None if the trial did not show it."""

    option: int
    ran_out_of_memory: bool | None = None
    peak_bytes: float | None = None
    seconds: float | None = None
    seconds_error: float = 0.0  # relative
    runs: int = 1
    is_unsound: bool = False  # it ran, but diverged or leaked memory
    may_run_again: bool = False


def numbered(labels: Iterable[Hashable]) -> list[int]:
    """Gives equal labels the same number, so that arrays can compare them."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(label, len(numbers)) for label in labels]


def option_of(cost: CostModel, layout: Layout) -> Option:
    turns = layout.micro_batches(cost.job.global_batch_size) + (layout.pp - 1) / layout.vp
    passes = turns * sum(layout.stage_layers) / layout.pp
    return Option(layout, cost.as_in_trials.step_time(layout), tuple(cost.contenders(layout).values()), passes)


def options_of(plan: TrainingPlan, base: Layout, every_count: bool = True) -> list[Option]:
    """The options for a layout: each amount of recomputation that could be the least to fit, or that was listed."""
    options = _with_whole_layers(plan, base, every_count)
    is_enough = bool(options) and options[0].layout == base and _surely_fits(plan, options[0])
    for layout in plan.selective(base):
        if is_enough and not plan.space["recompute"]:
            break
        if plan.cost.fits(layout, plan.memory_limit * MEMORY_ERROR_FACTOR):
            options.append(option_of(plan.cost, layout))
            is_enough = _surely_fits(plan, options[-1])
    return options


def _surely_fits(plan: TrainingPlan, option: Option) -> bool:
    return max(map(sum, option.memories)) * MEMORY_ERROR_FACTOR <= plan.memory_limit


def _with_whole_layers(plan: TrainingPlan, base: Layout, every_count: bool) -> list[Option]:
    def fewest_within(share: float) -> int | None:
        layout = plan.fewest_that_fit(base, plan.fits_within(base, plan.memory_limit * share))
        return layout.act_ckpt_layers if layout else None

    if (fewest := fewest_within(MEMORY_ERROR_FACTOR)) is None:
        return []
    counts = [count for count in plan.counts(base) if count >= fewest]
    if not every_count:  # only the two extremes, and the count that is predicted to fit
        others = (fewest_within(share) for share in (1, 1 / MEMORY_ERROR_FACTOR))
        counts = sorted({fewest, *(counts[-1] if count is None else count for count in others)})
    options = []
    for count in counts:
        options.append(option_of(plan.cost, with_checkpoints(base, count)))
        if _surely_fits(plan, options[-1]) and plan.space["act_ckpt_layers"] is None:
            break
    return options
