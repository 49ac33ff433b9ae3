"""What the training search and the inference search say alike."""

from collections import Counter
from collections.abc import Callable, Sequence

from hpsearch.core.layout import Layout
from hpsearch.core.result import Result
from hpsearch.core.trial import Status, Trial
from hpsearch.core.units import counted
from hpsearch.report.folder import ResultsFolder
from hpsearch.report.terminal import say


def failure_of(trial: Trial, result: Result | None) -> str | None:
    """A trial that ran may still be judged too large."""
    verdict = result if result and trial.outcome.status is Status.OK else trial.outcome
    return None if result and verdict.status is Status.OK else f"{verdict.status}: {verdict.message[:200]}"


def show_ties(count: int) -> None:
    if count:
        say(f"It is tied with {counted(count, 'other layout')}, marked =: the timings cannot tell them apart.")


def failed_rival(name: str, status: Status) -> str:
    return f"{name} was predicted to be better, but ended in {status}. To run it again, add trials.retry_failed=true."


def unfinished(next_up: str) -> str:
    return f"This ranking is unfinished, and row 1 may change: {next_up} is next. Raise the limit to go on."


def why_every_trial_failed(
    failed: Sequence[Result], name: Callable[[Layout], str], folder: ResultsFolder, if_too_large: str, cut_short: bool
) -> str:
    status, count = Counter(result.status for result in failed).most_common(1)[0]
    example = next(result for result in failed if result.status is status)
    fix = if_too_large if status.is_too_large else "Once the cause is fixed, add trials.retry_failed=true."
    if cut_short:
        fix = "A limit ended the search with layouts untried: raise limit_search_runs or max_gpu_hours."
    return (
        f"Every trial failed; {count} of {len(failed)} with {status}, such as {name(example.layout)}: "
        f"{example.message.rstrip('. ')}. {fix} See {folder.failures} and the logs in {folder.logs}."
    )
