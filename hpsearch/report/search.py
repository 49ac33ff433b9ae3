"""What any search prints before its conclusion: the job, each trial and the ranking. It also words the warnings."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from string import ascii_letters

from hpsearch.core.knobs import shown_knobs
from hpsearch.core.layout import Layout
from hpsearch.core.result import Candidate, Ranking, Result, Untried
from hpsearch.core.trial import Source, Status, Trial
from hpsearch.core.units import counted, readable
from hpsearch.report.tables import summary_table
from hpsearch.report.terminal import WARNING, figure, say, show_table
from hpsearch.report.view import View

_FEWEST_TO_SETTLE, _LATE = 12, 0.9
WHAT_RUNS = {
    Source.MEASURED: "Each trial runs its layout on every rank.",
    Source.PROFILED: "Each trial times one rank's share of a few layers.",
    Source.TRACED: "Each trial traces a layout's memory on fake tensors.",
    Source.PREDICTED: "No trial is run.",
}


def show_job(view: View, notes: Sequence[str]) -> None:
    """Warnings are left out, so that the caller can show them where they will be seen."""
    heading, *lines = view.job_lines()
    say(heading, "bold")
    for line in (*lines, *(note for note in notes if not note.startswith(WARNING))):
        say(line)


def warnings_in(notes: Sequence[str]) -> list[str]:
    return [note for note in notes if note.startswith(WARNING)]


def show_warnings(notes: Sequence[str]) -> None:
    for warning in warnings_in(notes):
        say(warning, "yellow")


def show_tally(view: View, candidates: Sequence[Candidate], is_pruned: bool) -> None:
    tally = Counter(candidate.status for candidate in candidates)
    say(
        f"Planned {counted(len(candidates), f'{view.qualifier}layout')}: {tally[Status.OK]:,} predicted to fit, "
        f"{tally[Status.OOM]:,} too large, {tally[Status.INVALID]:,} invalid."
    )
    if is_pruned:
        say("The space is large, so layouts that cannot be among the fastest were skipped, and are not counted here.")


def slice_name(layout: Layout) -> str:
    return f"slice_tp{layout.tp}_mbs{layout.mbs}" + f"_ep{layout.ep}" * (layout.ep > 1)


def trial_summary(view: View, trial: Trial, result: Result | None) -> str:
    outcome, timing = trial.outcome, view.timing
    time = f"{figure((outcome.step_time or 0) * timing.per_second)} {timing.unit} a {timing.noun}"
    if outcome.pieces:
        return f"{figure(outcome.pieces.layer * 1000)} ms a layer"
    if outcome.status is Status.PRUNED:
        return f"{time}, pruned (stopped early as too slow)"
    verdict = result if result and outcome.status is Status.OK else outcome  # one that ran may be judged too large
    if result is None or verdict.status is not Status.OK:
        return f"{verdict.status}: {verdict.message[:200]}"
    if outcome.step_time is None:
        return f"fits, {readable(result.peak_bytes or 0)}"
    how = ", extrapolated" if outcome.extrapolated else f", run {result.trials}" if result.trials > 1 else ""
    return time + view.trial_figures(result) + (f", {readable(result.peak_bytes)}" if result.peak_bytes else "") + how


def show_ranking(view: View, ranking: Ranking, top_n: int, figures: Mapping[str, str]) -> None:
    timing, measured = view.timing, ranking.source is Source.MEASURED
    pairs = zip(ranking.ranked, summary_table(view, ranking).to_dict("records"), strict=False)
    shown = [(result.layout, row) for result, row in pairs if result.layout not in ranking.variants][:top_n]
    knobs = shown_knobs([layout for layout, _ in shown], view.knobs)
    numbers, settings = [knob for knob in knobs if not knob.words], [knob for knob in knobs if knob.words]
    letters, rows = dict[str, str](), []  # a setting in words is too wide for a column, so it gets a letter
    for layout, row in shown:
        time, used = (
            row[timing.column],
            [
                *(one.phrase(one.value_in(layout)) for one in settings if one.is_used_by(layout)),
                *(f"{name}={value}" for name, value in layout.extras),
            ],
        )
        marks = sorted(letters.setdefault(phrase, ascii_letters[len(letters) % 52]) for phrase in used)
        rows.append(
            [
                rank_text(row["Rank"], row["Tied With Best"]),
                *(str(row[knob.column]) for knob in numbers),
                *["".join(marks)] * bool(settings),
                figure(time) + (f" ±{error / time:.1%}" if (error := row[timing.error_column]) else ""),
                *(_cell_text(row[column]) for column in figures.values()),
            ]
        )
    time_heading = f"{timing.unit}/{timing.noun}" if measured else timing.predicted_heading
    show_table(["Rank", *(knob.label for knob in numbers), *["With"] * bool(settings), time_heading, *figures], rows)
    if legend := view.legend():
        say(legend)
    if letters:
        say("In the column With, " + "; ".join(f"{letter} = {phrase}" for phrase, letter in letters.items()) + ".")


def rank_text(rank: int | None, is_tied: bool | None) -> str:
    return "" if rank is None else f"{'=' if is_tied and rank > 1 else ''}{rank}"


def _cell_text(value: float | None) -> str:
    if isinstance(value, int):
        return "*" * value if isinstance(value, bool) else f"{value:,}"
    return "?" if value is None else figure(value)


def doubts(view: View, ranking: Ranking, next_up: str | None) -> list[str]:
    """Reasons why the winner may not be the best, the gravest first. They are shown wherever it is named."""
    winner, found = ranking.ranked[0], list(ranking.warnings)
    if next_up:
        found.append(f"This ranking is unfinished, and its winner may change: the next trial would be {next_up}.")
    found += view.doubts(ranking)

    def predicted_cost(result: Result) -> float:
        return ranking.objective.cost(result.layout, result.estimate.step_time)

    broken = [result for result in ranking.failed if result.status.may_be_a_mishap]
    if rival := next((one for one in broken if predicted_cost(one) < predicted_cost(winner)), None):
        found.append(
            f"{view.name_of(rival.layout)} was predicted to be better, but ended in {rival.status}. "
            "To run it again, add trials.retry_failed=true."
        )
    elif broken:
        found.append(
            f"{view.name_of(broken[0].layout)} ended in {broken[0].status}, so the search may have skipped similar "
            "layouts. If that was bad luck, add trials.retry_failed=true."
        )
    if ranking.source is Source.MEASURED:
        found += _doubts_about_runs(view, ranking)
    return found


def _doubts_about_runs(view: View, ranking: Ranking) -> Iterator[str]:
    winner = ranking.ranked[0]
    if not all(result.is_confirmed for result in ranking.ranked[:2]):
        who = "its nearest rival" if winner.is_confirmed else "it"
        yield f"The winner is unconfirmed: {who} has not yet had two runs that agree, of which one is long."
    if winner.outcome.extrapolated:
        yield "The winner's time is extrapolated from shortened steps: raise the search's limit to time whole ones."
    if winner.crashes:
        yield f"The winner crashed or hung in {winner.crashes} of its {winner.trials} runs. Their logs say why."
    if (steps := winner.outcome.steps_run) >= _FEWEST_TO_SETTLE and winner.outcome.steps_needed > _LATE * steps:
        yield (
            f"The winner's time per {view.timing.noun} was still changing near the last of its {steps}. "
            "To be sure of it, raise max_steps_per_run and search in a new folder."
        )


def untried_sentence(untried: Sequence[Untried]) -> str:
    if not untried:
        return "Every kind of parallelism that is likely to fit was tried."

    hopeful = [one for one in untried if one.possible_gain >= 0.005]
    parts = [
        f"{one.kind}, which might gain up to {one.possible_gain:.0%} if the cost model is wrong" for one in hopeful
    ]
    if others := [f"{one.kind} ({one.expected_loss:.0%} worse)" for one in untried if one not in hopeful]:
        parts.append(f"{', '.join(others)}, which would gain nothing within the cost model's errors")
    return f"These kinds of parallelism were never timed: {'; '.join(parts)}."


def why_every_trial_failed(view: View, failed: Sequence[Result], failures: Path, logs: Path, cut_short: bool) -> str:
    status, count = Counter(result.status for result in failed).most_common(1)[0]
    example = next(result for result in failed if result.status is status)
    fix = view.if_too_large if status.is_too_large else "Once the cause is fixed, add trials.retry_failed=true."
    if status in (Status.DIVERGED, Status.MEMORY_GROWTH):
        fix = "That is likely to be a fault of the trainer or its settings. Once it is fixed, search in a new folder."
    prefix = view.qualifier.capitalize().replace(" ", ": ")
    if cut_short:
        fix = "A limit ended the search with layouts untried: raise limit_search_runs or max_gpu_hours."
    return (
        f"{prefix}Every trial failed; {count} of {len(failed)} with {status}, such as "
        f"{view.name_of(example.layout)}: {example.message.rstrip('. ')}. {fix} See {failures} and the logs in {logs}."
    )
