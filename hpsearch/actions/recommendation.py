"""Chooses among cards and node counts, and says why."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from hpsearch.actions.conclusion import NO_LAUNCH_FILE, from_a_plan, with_short_keys
from hpsearch.config.request import Request
from hpsearch.config.short_keys import full_key
from hpsearch.core.knobs import in_words
from hpsearch.core.limits import MOST_GPUS
from hpsearch.core.money import amount, unit_of
from hpsearch.core.result import Result
from hpsearch.core.units import counted
from hpsearch.plan.gains import ADVISERS
from hpsearch.report.conclusion import Conclusion, Step, as_warnings
from hpsearch.report.search import warnings_in
from hpsearch.report.terminal import figure
from hpsearch.workloads.pretrain import Pretrain

Interval = tuple[float, float, float]  # a figure, and the ends of its 80% interval


@dataclass(frozen=True)
class Option:
    """A number of nodes of one card, with the best layout that fits on them."""

    card: str
    request: Request
    training: Pretrain
    best: Result | None
    recommended_size: float | None = None  # in billions, if hpsearch chose the size of the comparison's model

    @property
    def nodes(self) -> int:
        return self.training.job.hardware.num_nodes

    @property
    def days(self) -> Interval:
        assert self.best
        seconds, posterior = self.best.seconds, self.best.posterior
        per_second = self.training.view(self.request.deployment).speed(seconds).days / seconds
        low, high = (posterior.low, posterior.high) if posterior else (seconds, seconds)
        return seconds * per_second, low * per_second, high * per_second

    @property
    def is_in_time(self) -> bool:
        return self.days[0] <= self.training.max_days

    @property
    def may_be_late(self) -> bool:
        """It is predicted to finish in time, but its interval reaches past the deadline."""
        return self.is_in_time and self.days[2] > self.training.max_days

    @property
    def price(self) -> float | None:
        return self.request.deployment.price

    @property
    def cost(self) -> Interval:
        days, low, high = (one * 24 * self.training.job.hardware.world_size * (self.price or 0) for one in self.days)
        return days, low, high

    def __str__(self) -> str:
        hardware = self.training.job.hardware
        card = hardware.device.name if self.card in ("auto", "local") else self.card
        return f"{counted(self.nodes, 'node')} of {card} ({counted(hardware.world_size, unit_of(hardware.device))})"


def recommended(options: Sequence[Option]) -> Option:
    return _best_first(options)[0]


def conclude_comparison(options: Sequence[Option], notes: Sequence[str]) -> Conclusion:
    """Each of `options` has a layout that fits."""
    chosen, *others = _best_first(options)
    fastest, view = min(options, key=lambda one: one.days), chosen.training.view(chosen.request.deployment)
    assert chosen.best
    gains = [
        "The winner is the fastest of these."
        if fastest is chosen
        else f"The fastest is {fastest}, which {_takes(fastest)}."
    ]
    order = f"{'cheapest' if chosen.price else 'smallest'} that meets the deadline" if chosen.is_in_time else "fastest"
    if others and (second := others[0]) is not fastest:
        caution = ", though its interval reaches past the deadline" * second.may_be_late
        gains.append(f"The next {order} is {second}, which {_takes(second)}{caution}.")
    margins = dict.fromkeys(one.training.view(one.request.deployment).margin for one in (chosen, fastest))
    confidence = [
        f"{view.nothing_was_run} The ranges are 80% intervals.",
        *(
            _too_close(chosen, [one for one in others if one.price], "cost", lambda one: one.cost)
            if chosen.price
            else ()
        ),
        *_too_close(fastest, options, "time", lambda one: one.days),
        max(margins, key=len),
    ]
    warnings = [*_advice(sorted(options, key=lambda one: one is not chosen)), *warnings_in(notes)]
    if chosen.may_be_late:
        warnings.insert(0, _may_be_late(chosen, others))
    deployment = chosen.request.deployment
    instead = chosen.training.another_trainer(replace(deployment, arguments=("action=plan", *deployment.arguments)))
    return Conclusion(
        config_name=view.config_name(chosen.best.layout.name),
        winner=f"{_why(chosen, options)} It {_takes(chosen)}, with {in_words(chosen.best.layout, view.knobs)}.",
        gain=" ".join(gains),
        confidence=" ".join(confidence),
        warnings=as_warnings(warnings),
        launch=NO_LAUNCH_FILE,
        next=with_short_keys(instead or _with_more_nodes(chosen) or _search_on(chosen)),
    )


def _best_first(options: Sequence[Option]) -> list[Option]:
    """Of those that finish in time, the cheapest, or else the one with the fewest GPUs. If none does, the fastest."""
    if not (in_time := [one for one in options if one.is_in_time]):
        return sorted(options, key=lambda one: one.days)
    if priced := [one for one in in_time if one.price]:
        return sorted(priced, key=lambda one: one.cost)
    return sorted(in_time, key=lambda one: (one.training.job.hardware.world_size, one.days))


def _why(chosen: Option, options: Sequence[Option]) -> str:
    work = chosen.training.view(chosen.request.deployment).work
    goal = f"{work} within max_training_days={chosen.training.max_days:g}"
    if not chosen.is_in_time:
        return f"None of these trains on {goal}. The nearest is {chosen}."
    if not chosen.price:
        return f"Of these, the smallest that trains on {goal} is {chosen}."
    those = "these" if all(one.price for one in options if one.is_in_time) else "those with a price"
    return f"Of {those}, the cheapest that trains on {goal} is {chosen}."


def _takes(option: Option) -> str:
    days, cost = (
        "{} days ({} to {})".format(*map(figure, option.days)),
        "{} ({} to {})".format(*map(amount, option.cost)),
    )
    return f"takes {days}" + f" and costs {cost}" * bool(option.price)


def _may_be_late(chosen: Option, others: Sequence[Option]) -> str:
    risk = f"The winner's 80% interval reaches {figure(chosen.days[2])} days, so it may miss max_training_days."
    if safe := next((one for one in others if one.days[2] <= chosen.training.max_days), None):
        return f"{risk} The best option whose whole interval meets it is {safe}, which {_takes(safe)}."
    return risk


def _advice(options: Sequence[Option]) -> Iterator[str]:
    """Each kind of advice once, for the first option that it helps. Taking it may change which option wins."""
    for advise in ADVISERS:
        found = (f"On {one}: {text}" for one in options if (text := advise(one.training.plan)))
        yield from islice(found, 1)


def _too_close(
    best: Option, options: Sequence[Option], what: str, interval: Callable[[Option], Interval]
) -> Iterator[str]:
    overlapping = (one.card for one in options if one.card != best.card and interval(one)[1] <= interval(best)[2])
    if rivals := dict.fromkeys(overlapping):
        yield f"On {what}, the 80% intervals cannot tell {best.card} from {' or '.join(rivals)}."


def _search_on(option: Option) -> Step:
    arguments = _arguments(option, hardware=option.card, num_nodes=option.nodes)
    return from_a_plan(option.request, "To rank its layouts and get the launch files:", arguments)


def _with_more_nodes(nearest: Option) -> Step | None:
    """The comparison to make if no option is in time, unless more nodes have already been seen not to help."""
    if nearest.is_in_time or nearest.nodes < max(nearest.training.node_counts):
        return None
    needed = math.ceil(nearest.nodes * nearest.days[0] / nearest.training.max_days)
    count = 2 ** math.ceil(math.log2(needed))  # which is likely to divide the batch
    if 2 * count * nearest.training.job.hardware.gpus_per_node > MOST_GPUS:
        return None
    return Step.running(
        f"With perfect scaling, {needed:,} such nodes would finish in time. To compare larger counts:",
        ["action=plan", *_arguments(nearest, num_nodes=f"[{count},{2 * count}]")],
    )


def _arguments(option: Option, **changed: object) -> list[str]:
    """The user's arguments with these changes. The model and the global batch stay those of the comparison."""
    changed |= {"model_size_in_b": f"{option.recommended_size:g}"} if option.recommended_size else {}
    changed["global_batch_size"] = option.training.job.global_batch_size
    replaced = {*map(full_key, changed), *["hardware.card"] * ("hardware" in changed)}
    kept = [one for one in option.request.deployment.arguments if one.partition("=")[0] not in replaced]
    return [*kept, *(f"{key}={value}" for key, value in changed.items())]
