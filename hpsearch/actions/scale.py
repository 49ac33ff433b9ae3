"""action=plan over several cards and node counts: the best layout, days, GPU-hours and cost of each."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from hpsearch.actions.budget import likely_hours, what_trials_would_cost
from hpsearch.actions.calibrate import with_own_rates
from hpsearch.actions.page import write_comparison_page
from hpsearch.actions.recommendation import Option, conclude_comparison, recommended
from hpsearch.config.request import Request
from hpsearch.core.errors import NoWinnerError
from hpsearch.core.identity import fingerprint
from hpsearch.core.knobs import shown_knobs
from hpsearch.core.money import amount, unit_of
from hpsearch.core.trial import Source
from hpsearch.core.units import in_gib
from hpsearch.plan.advice import cause_of_no_fit, why_nothing_fits
from hpsearch.plan.base import without_collection
from hpsearch.report.conclusion import Conclusion
from hpsearch.report.csvfile import write_table
from hpsearch.report.search import show_job, show_warnings
from hpsearch.report.tables import layout_cells, table_of
from hpsearch.report.terminal import figure, say, show_files, show_table, with_progress
from hpsearch.report.view import Cells
from hpsearch.search.identity import job_identity
from hpsearch.workloads.pretrain.view import SCALING_COLUMNS

FILE = "scaling.csv"
_NO_GAIN = 1.005
COMPARISON_COLUMNS = ("Hardware", "Days Low", "Days High", "Search GPU Hours")
PRICED_COLUMNS = ("Cost", "Cost Low", "Cost High", "Search Cost")


def run(requests: dict[str, Request]) -> Conclusion:
    """There is a request for each card. All use the model and the global batch of the first, so that they compare."""
    with without_collection():
        options = list(_options(requests))
        rows = [_cells(option) for option in options]
    first = next(iter(requests.values()))
    view = replace(first.training.view(first.deployment), cards=tuple(requests))
    notes = list(dict.fromkeys(note for request in requests.values() for note in request.deployment.notes))
    show_job(view, notes)
    columns = (*SCALING_COLUMNS, *COMPARISON_COLUMNS, *PRICED_COLUMNS * any(option.price for option in options))
    folder = first.training.folder(first.folder)
    with folder.locked():
        if earlier := folder.claim([folder.root / FILE], _fingerprint(options)):
            say(f"Moved an earlier comparison to {earlier}.")
        write_table(folder.root / FILE, table_of(columns, rows))
    if not (fitting := [option for option in options if option.best]):
        show_warnings(notes)
        raise NoWinnerError(f"On {options[-1].nodes} nodes: {why_nothing_fits(options[-1].training.plan)}")
    _show(fitting, has_cards=len(requests) > 1)
    for option, row in zip(options, rows, strict=True):
        if not option.best:
            say(f"With {f'hardware={option.card} ' * (len(requests) > 1)}num_nodes={option.nodes}: {row['Reason']}")
    for line in _gains_nothing(fitting, has_cards=len(requests) > 1):
        say(line)
    chosen = recommended(fitting)
    assert chosen.best
    say(what_trials_would_cost(chosen.best, chosen.request, str(chosen)))
    conclusion = replace(conclude_comparison(fitting, notes), report=folder.page)
    with folder.locked():
        write_comparison_page(folder, view, rows, options.index(chosen), first.training.max_days, conclusion)
    show_files([folder.root / FILE])
    return conclusion


def _options(requests: dict[str, Request]) -> Iterator[Option]:
    first = next(iter(requests.values()))
    jobs = {card: with_own_rates(one.job, one.calibration, launcher=None) for card, one in requests.items()}
    pairs = [(card, nodes) for card, request in requests.items() for nodes in request.training.node_counts]
    previous = None
    for card, nodes in with_progress(pairs, "Planning each card and node count"):
        job = replace(jobs[card], model=first.job.model, global_batch_size=first.job.global_batch_size)
        job = job.on_nodes(nodes)
        training = requests[card].training
        training = replace(training, job=job, space=replace(training.space, baseline=None))
        if previous:
            training.plan.cost.reuse(previous.plan.cost)
        previous = training
        yield Option(card, requests[card], training, training.planned_winner(), first.recommended_size)


def _cells(option: Option) -> Cells:
    view, best = option.training.view(option.request.deployment), option.best
    cells = view.job_cells() | {"Source": Source.PREDICTED, "Hardware": option.card}
    if not best:
        return cells | {"Reason": cause_of_no_fit(option.training.plan)}
    search = likely_hours(best, option.request.limits, option.request.testbed.settings)
    cells |= layout_cells(view, best.layout, best.estimate) | view.speed_cells(best.seconds)
    cells |= {"Predicted Time per Step": best.seconds, "Predicted Peak Memory GiB": in_gib(best.peak_bytes)}
    cells |= dict(zip(COMPARISON_COLUMNS[1:], (*option.days[1:], search), strict=True))
    return cells | (
        dict(zip(PRICED_COLUMNS, (*option.cost, search * option.price), strict=True)) if option.price else {}
    )


def _fingerprint(options: Sequence[Option]) -> str:
    training, cards = options[0].training, list(dict.fromkeys(option.card for option in options))
    network = training.job.hardware.device.network_gbps_per_node
    asked = {
        "nodes": training.node_counts,
        "trainer": training.profile.name,
        "network": network,
        "tokens": training.tokens,
    }
    return fingerprint(job_identity(training.job.on_nodes(1)) | asked | ({"cards": cards} if cards[1:] else {}))


def _show(options: Sequence[Option], has_cards: bool) -> None:
    view = options[0].training.view(options[0].request.deployment)
    knobs = shown_knobs([option.best.layout for option in options if option.best], view.knobs)
    knobs = [knob for knob in knobs if knob.is_parallelism or not has_cards]  # the file has them all
    has_prices, rows = any(option.price for option in options), []
    for option in options:
        cells, (days, low, high) = _cells(option), option.days
        sizes = [
            *[option.card] * has_cards,
            *(str(cells[column]) for column in ("Nodes", *(knob.column for knob in knobs))),
        ]
        assert option.best
        hours = days * 24 * option.training.job.hardware.world_size
        cost = [amount(option.cost[0]) if option.price else ""] * has_prices
        rows.append(
            [*sizes, figure(option.best.seconds), figure(days), f"±{(high - low) / 2 / days:.0%}", figure(hours), *cost]
        )
    hours_heading = f"{unit_of(view.job.hardware.device)}-hours"
    figures = ["Est. s/step", "Days", "Error", hours_heading, *["Cost"] * has_prices]
    show_table([*["Card"] * has_cards, "Nodes", *(knob.label for knob in knobs), *figures], rows)


def _gains_nothing(options: Sequence[Option], has_cards: bool) -> Iterator[str]:
    for one in options:
        fewer = (
            other.nodes
            for other in options
            if other.card == one.card and other.nodes < one.nodes and other.days[0] < _NO_GAIN * one.days[0]
        )
        if count := next(fewer, None):
            nodes = f"{one.nodes} nodes{f' of {one.card}' * has_cards}"
            yield f"{nodes} gain nothing over {count}: the batch and the model cannot be split any further to use them."
