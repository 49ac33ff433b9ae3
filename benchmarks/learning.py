"""What a few observed runs teach, and how honest the intervals are: python benchmarks/learning.py DIR

Prints the tables of "Learning from runs" in docs/accuracy.md.
"""

import argparse
import math
import random
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fit import find_constants, observations_to_fit, problem_of
from published import Run, read_recent, read_runs

from hpsearch.config import spreadsheet
from hpsearch.config.layouts import read_case
from hpsearch.config.observations import observed_in
from hpsearch.core.errors import InputError
from hpsearch.core.estimate import Memory, Time
from hpsearch.core.observed import Posterior
from hpsearch.cost.model import CostModel
from hpsearch.plan.rules import refusal
from hpsearch.search import learning
from hpsearch.search.guide.options import Observation, Option

MOST_ROWS, DRAWS, FEWEST_ROWS = 300, 6, 10


@dataclass(frozen=True)
class Row:
    option: Option
    truth: Observation


Scored = list[tuple[Observation, Posterior]]


def blanked(run: Run) -> spreadsheet.Row:
    trainer = run.row.columns["framework"]
    return replace(run.row, cells=["" if at == trainer else cell for at, cell in enumerate(run.row.cells)])


def rows_of(runs: Sequence[Run], folder: Path | None = None) -> Iterator[Row]:
    """Given the folder of the sets, each row is read again as if it named no trainer."""
    for run in runs:
        try:
            case = read_case(blanked(run), folder / "recent") if folder else run.case
            observed = observed_in(run.row, case)
        except InputError:
            continue
        if not refusal(case.job, case.profile, case.layout):
            truth = learning.observation_of(0, observed, CostModel(case.job, case.profile))
            if run.file == "nanotron":  # which logs the memory of its first rank only
                truth = replace(truth, peak_bytes=truth.peak_bytes if case.layout.pp == 1 else None)
            yield Row(learning.share_of_device(CostModel(case.job, case.profile), case.layout), truth)


def left_out(runs: Sequence[Run], recent: bool) -> dict[tuple[int, bool], float]:
    """What leaving its source out of the fit does to a prediction, by the run's id and by whether it is of memory."""
    factors = {}
    for memory in (False, True):
        problem = problem_of(find_constants(recent), observations_to_fit(runs), memory)
        x, errors, slopes = problem.fit(rounds=0)
        fitted = {id(one): one.value * math.exp(error) for one, error in zip(problem.observed, errors, strict=True)}
        factors |= {
            (id(one.run), memory): other / fitted[id(one)] for one, other in problem.held_out(x, errors, slopes)
        }
    return factors


def moved(run: Run, factors: dict[tuple[int, bool], float]) -> Iterator[Row]:
    slower, larger = (factors.get((id(run), memory), 1) for memory in (False, True))
    for row in rows_of([run]):
        memories = tuple(Memory(*(part * larger for part in one)) for one in row.option.memories)
        time = Time(*(part * slower for part in row.option.time))
        yield replace(row, option=replace(row.option, time=time, memories=memories))


def scored(seen: Sequence[Row], others: Sequence[Row], priors: learning.Priors) -> Scored:
    observations = [replace(row.truth, option=at) for at, row in enumerate(seen)]
    posteriors = learning.forecast([row.option for row in (*seen, *others)], observations, priors)
    return [(row.truth, posterior) for row, posterior in zip(others, posteriors[len(seen) :], strict=True)]


def draws(rows: Sequence[Row], count: int) -> Iterator[tuple[list[Row], list[Row]]]:
    """Runs of one job, and those of the others. Where no job has so many, the runs are of any."""
    chance, jobs = random.Random(0), defaultdict(list)
    for row in rows:
        jobs[row.option.kin].append(row)
    large = [own for own in jobs.values() if sum(bool(row.truth.seconds) for row in own) >= count]
    for _ in range(DRAWS):
        seen = chance.sample(chance.choice(large) if large and jobs.keys() - {large[0][0].option.kin} else rows, count)
        others = [row for row in rows if all(row.option.kin != one.option.kin for one in seen)]
        others = others or [row for row in rows if row not in seen]
        yield seen, chance.sample(others, min(len(others), MOST_ROWS))


def figures(pairs: Scored) -> dict[str, float | None]:
    def share(values: Sequence[bool]) -> float | None:
        return statistics.fmean(values) if values else None

    timed = [(truth.seconds, posterior) for truth, posterior in pairs if truth.seconds]
    return {
        "error": statistics.median(abs(posterior.seconds / seconds - 1) for seconds, posterior in timed)
        if timed
        else None,
        "held": share([posterior.low <= seconds <= posterior.high for seconds, posterior in timed]),
        "caught": share([posterior.peak_bytes > 1 for truth, posterior in pairs if truth.ran_out_of_memory]),
        "refused": share([posterior.peak_bytes > 1 for truth, posterior in pairs if not truth.ran_out_of_memory]),
        "brier": statistics.fmean((one.fit_chance - (not truth.ran_out_of_memory)) ** 2 for truth, one in pairs),
    }


def sets_of(runs: Sequence[Run]) -> dict[str, list[Run]]:
    sets = defaultdict(list)
    for run in runs:
        sets[run.file + ", experts" * (run.kind == "experts")].append(run)
    return {name: runs for name, runs in sets.items() if len(runs) >= FEWEST_ROWS}


def cells(found: dict[str, float | None], *names: str) -> list[str]:
    formats = {"error": ".1%", "brier": ".3f"}
    return ["" if found[name] is None else format(found[name], formats.get(name, ".0%")) for name in names]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, learnt, sure = parser.parse_args().folder, [], []
    older, recent = read_runs(folder), read_recent(folder)
    factors = left_out(older, recent=False) | left_out(recent, recent=True)
    for name, runs in sets_of([*older, *recent]).items():
        own, blank = [row for run in runs for row in moved(run, factors)], list(rows_of(runs, folder))
        row = [
            name,
            *cells(
                figures(scored([], own, learning.priors_for(runs[0].case.job, runs[0].case.profile))), "held", "brier"
            ),
        ]
        if len(blank) < FEWEST_ROWS:  # the generic trainer cannot run its layouts
            sure.append([*row, "", "", "", ""])
            continue
        splits = list(draws(blank, 3 if name.endswith("experts") else 5))
        before = figures([pair for _, others in splits for pair in scored([], others, learning.UNKNOWN)])
        after = figures([pair for seen, others in splits for pair in scored(seen, others, learning.UNKNOWN)])
        learnt.append([name, *cells(before, "error"), *cells(after, "error", "caught", "refused")])
        sure.append([*row, *cells(before, "held", "brier"), *cells(after, "held", "brier")])
    tables = {
        ("Set", "Error before", "Error after", "OOMs caught", "Good runs refused"): learnt,
        ("Set", "Left out: held", "Brier", "Blanked: held", "Brier", "After learning: held", "Brier"): sure,
    }
    for header, rows in tables.items():
        print(
            f"| {' | '.join(header)} |\n|{'---|' * len(header)}",
            *(f"| {' | '.join(row)} |" for row in rows),
            "",
            sep="\n",
        )


if __name__ == "__main__":
    main()
