"""The cost model against published runs: python benchmarks/accuracy.py DIR [--record]

Prints the tables of docs/accuracy.md. It exits with 1 if a figure is worse than the one in accuracy.json, or if a
target for the recent runs is missed. --record rewrites that file.
"""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import fit
import inference_accuracy
import serving_accuracy
from published import FILES, Run, median_errors, observations, read_recent, read_runs

from hpsearch.config.catalog import load_profile
from hpsearch.core.space import Space

RECORDED = Path(__file__).with_suffix(".json")
NEAR_THE_LIMIT = 0.1  # the predicted need lies within this share of the device's memory
# Calculon's and llm-analysis's errors on the same rows, and our target.
TIME = {
    "vtrain multi-node": ("10%", "12%", "5%"),
    "megatron_papers": ("8%", "20%", "5%"),
    "bloom": ("30%", "8%", "7%"),
    "internlm": ("37%", "11%", "8%"),
    "zero_bubble": ("15%", "34%", "10%"),
    "dgxc, bf16": ("77%", "145%", "10%"),
    "simumax": ("no B200", "no B200", "10%"),
    "mosaic, bf16": ("27%", "15%", "10%"),
    "vtrain single-node": ("40%", "63%", "12%"),
    "nanotron": ("46%", "refuses most rows", "20%"),
}
MEMORY = {"simumax, allocated": "3%", "simumax, reserved": "3%", "nanotron, reserved": "10%"}
# In percent, on recent/: in-sample, and with each source left out of the fit.
RECENT_TARGETS = {
    "recent, dense": (8, 12),
    "recent, experts": (12, 20),
    "recent, fine-tuning": (20, None),
    "simumax_b200_moe, allocated": (5, None),
    "recent: published layouts refused": (3, None),
}

Line = tuple[str, float, Sequence[str]]  # a label, the figure that must not get worse, and other cells


def error_tables(runs: Sequence[Run]) -> tuple[list[Line], list[Line]]:
    observed, generic = observations(runs), load_profile("generic")
    own = median_errors((o, o.predict(o.run.case)) for o in observed)
    unprofiled = median_errors((o, o.predict(replace(o.run.case, profile=generic))) for o in observed)
    timed = [*TIME, *(label for label in own if label not in TIME and label not in MEMORY)]
    return (
        [(label, own[label], [f"{unprofiled[label]:.1f}%", *TIME.get(label, ("", "", ""))]) for label in timed],
        [(label, own[label], [f"{unprofiled[label]:.1f}%", target]) for label, target in MEMORY.items()],
    )


def verdict_table(runs: Sequence[Run]) -> Iterator[Line]:
    fullness = [(run, run.fullness) for run in runs]
    for file in FILES.values():
        rows = [(run, share) for run, share in fullness if run.file == file]
        near = [(run, share) for run, share in rows if abs(share - 1) <= NEAR_THE_LIMIT]
        for name, part in [(file, rows), *([(f"{file} near the limit", near)] if file == "nanotron" else [])]:
            for fitted, wrong, target in ((True, "fitting runs refused", "2%"), (False, "OOMs missed", "5%")):
                if mistakes := [(share > 1) == fitted for run, share in part if run.fitted == fitted]:
                    has_target = name == file and (fitted or file == "nanotron")
                    cells = [f"{sum(mistakes)} of {len(mistakes)}", target if has_target else ""]
                    yield f"{name}: {wrong}", 100 * sum(mistakes) / len(mistakes), cells


def recent_errors(runs: Sequence[Run]) -> dict[str, tuple[float, float]]:
    """For each label: in-sample, and with its source left out."""
    constants, observed, errors = fit.find_constants(recent=True), fit.observations_to_fit(runs), {}
    for memory in (False, True):
        errors |= fit.problem_of(constants, observed, memory).medians(rounds=0)[1]
    return dict(sorted(errors.items(), key=lambda item: (item[0] not in RECENT_TARGETS, item[0])))


def recent_verdicts(runs: Sequence[Run]) -> Iterator[Line]:
    fullness, room = [(run.fitted, run.fullness) for run in runs], 1 - Space().memory_headroom
    mistakes = {
        "published layouts refused": [share > 1 for fitted, share in fullness if fitted],
        "published layouts refused, with the usual headroom": [share > room for fitted, share in fullness if fitted],
        "OOMs missed": [share <= 1 for fitted, share in fullness if not fitted],
    }
    for name, wrong in mistakes.items():
        label = f"recent: {name}"
        yield label, 100 * sum(wrong) / len(wrong), [f"{sum(wrong)} of {len(wrong)}", _targets_of(label)]


def _targets_of(label: str) -> str:
    return " and ".join(f"{target}%" for target in RECENT_TARGETS.get(label, ()) if target)


def missed_targets(figures: dict[str, Sequence[float]]) -> list[str]:
    return [
        f"{label}: {figure:.1f}%, and the target is {target}%"
        for label, targets in RECENT_TARGETS.items()
        for figure, target in zip(figures[label], targets, strict=False)
        if target and figure > target
    ]


def regressions(lines: Sequence[Line], recorded: dict[str, float]) -> list[str]:
    return [
        f"{label}: {figure:.1f}%, and {RECORDED.name} has {f'{recorded[label]}%' if label in recorded else 'nothing'}"
        for label, figure, _ in lines
        if round(figure, 1) > recorded.get(label, -1)
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--record", action="store_true")
    folder = (arguments := parser.parse_args()).folder
    runs, recent = read_runs(folder), read_recent(folder)
    latencies, serving_verdicts = inference_accuracy.tables(inference_accuracy.read_batches(folder))
    (times, memory), errors = error_tables(runs), recent_errors(recent)
    tables = {
        ("Step time", "hpsearch", "Generic profile", "Calculon", "llm-analysis", "Target"): times,
        ("Peak memory", "hpsearch", "Generic profile", "Target"): memory,
        ("Recent runs", "In-sample", "Source left out", "Target"): [
            (label, own, [f"{left_out:.1f}%", _targets_of(label)]) for label, (own, left_out) in errors.items()
        ],
        ("Verdict", "Wrong", "Rows", "Target"): [*verdict_table(runs), *recent_verdicts(recent), *serving_verdicts],
        ("Latency", "hpsearch", "Rows", "Target"): [*latencies, *serving_accuracy.table(folder)],
    }
    for header, lines in tables.items():
        print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
        print(*(f"| {label} | {figure:.1f}% | {' | '.join(cells)} |" for label, figure, cells in lines), "", sep="\n")
    lines = [line for lines in tables.values() for line in lines]
    if arguments.record:
        RECORDED.write_text(json.dumps({label: round(figure, 1) for label, figure, _ in lines}, indent=2) + "\n")
    faults = [f"WORSE {line}" for line in regressions(lines, json.loads(RECORDED.read_text()))]
    faults += [f"MISSED {line}" for line in missed_targets({label: [own] for label, own, _ in lines} | errors)]
    print(*faults or ["No figure is worse than the recorded one, and the recent runs meet their targets."], sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
