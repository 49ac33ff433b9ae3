"""The simulation of traffic against published runs: python benchmarks/serving_accuracy.py DIR [--fit [--write]]

Rows are read and predicted as action=predict does it. --fit fits the constants of conf/server/ anew, and then once more
without each model, which takes about 20 minutes on two cores. --write stores the first of these fits.
"""

import argparse
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from hpsearch.config.catalog import load_server
from hpsearch.config.files import CONF
from hpsearch.config.serving_rows import SERVING_COLUMNS, read_benchmark
from hpsearch.config.spreadsheet import Row, read_sheet
from hpsearch.core.serving import Batching
from hpsearch.workloads.traffic.published import Benchmark, forecasts

ENGINES = ("vllm", "trtllm", "sglang")
FIGURES = {"TPOT": 12, "TTFT": 25, "offline": 15}  # each with its target, in percent
PRIORS = {name: value for name, value in asdict(Batching()).items() if not name.startswith("max_")}
_CEILINGS = {"routing_spread": 1, "cache_speed": 1, "latent_speed": 1, "read_speed": 1.15, "expert_read_speed": 1.15}
_CEILINGS |= {
    "stored_read_speed": 1.15,
    "attention_speed": 1.1,
    "matmul_speed": 1.5,
    "widening_speed": 1,
    "expert_speed": 1,
}
_HIGHEST = np.log([_CEILINGS.get(name, 100 * prior) / prior for name, prior in PRIORS.items()])
_LOWEST = np.log([1 / prior if name == "imbalance" else 0.01 for name, prior in PRIORS.items()])
_SUSPECTED = re.compile("DeepSeek|Qwen3.5|GLM")  # of speculative decoding, in the closed loops
# It has the shape of V3, and the same set-ups ran it up to 40% faster.
_SURELY_SPECULATIVE = "DeepSeek-R1"
# The rows of these have no config.json.
_SHAPE_COLUMNS = ("family", "num_layers", "hidden_size", "ffn_hidden_size", "num_heads", "num_kv_heads", "vocab_size")
_SHAPES = {
    "meta-llama/Llama-2-7b-hf": "llama 32 4096 11008 32 32 32000",
    "meta-llama/Llama-2-70b-hf": "llama 80 8192 28672 64 8 32000",
    "codellama/CodeLlama-34b-Instruct-hf": "llama 48 8192 22016 64 8 32000",
}
_WEIGHTS = (1, 0.35, 2)  # of the three figures in the fit
# Of all engines' constants to the priors, and of each engine's to those. SGLang has no say in the shared ones.
_PULLS = (0.01, 0.02, 0.02, 0.002)
_NUDGE, _LONGEST_STEP, _DAMPING, _SMALL_ERROR = 0.15, 0.5, 0.004, 0.05
_UNCACHED = 32  # tokens of a prompt, assumed
_MOST_FITTED = 12  # rows of one model, engine, card and precision


@dataclass(frozen=True)
class Run:
    model: str
    engine: str
    kind: tuple[str, ...]
    benchmark: Benchmark
    measured: tuple[float, ...]  # the three figures, or NaN
    is_suspected: bool
    is_fitted: bool
    is_scored: bool = True


@cache
def read_runs(folder: Path) -> tuple[list[Run], int]:
    """With the number of flagged rows, which are left out."""
    runs, flagged = [], 0
    for path in sorted((folder / "serving").glob("*.csv")):
        for row in read_sheet(path, SERVING_COLUMNS).rows:
            if "flag=" in (row.text("notes") or ""):
                flagged += 1
            else:
                runs.append(_run(row, path))
    return [*runs, *(_without_prompts(run) for run in runs if not run.is_fitted and "7b" not in run.model)], flagged


def _without_prompts(run: Run) -> Run:
    """These are the only runs in 16 bits. With few KV heads, a cached prompt costs a token about as much as none."""
    job = run.benchmark.job
    benchmark = replace(run.benchmark, job=replace(job, generation=replace(job.generation, input_len=_UNCACHED)))
    return replace(
        run, benchmark=benchmark, measured=(run.measured[0], math.nan, math.nan), is_fitted=True, is_scored=False
    )


def _run(row: Row, path: Path) -> Run:
    model, engine = row.text("model") or "", row.text("engine") or ""
    if shape := _SHAPES.get(model):
        added = {name: len(row.cells) + at for at, name in enumerate(_SHAPE_COLUMNS)}
        row = replace(row, cells=[*row.cells, *shape.split()], columns=row.columns | added)
    offline = row.positive("output_tokens_per_s_per_gpu") if row.text("request_rate") == "inf" else None
    return Run(
        model=model.rpartition("/")[2].replace("gpt-oss-20b", "gpt-oss").replace("gpt-oss-120b", "gpt-oss"),
        engine=engine,
        kind=(path.stem, model, engine, row.text("gpu") or "", row.text("precision") or ""),
        benchmark=read_benchmark(row, path.parent),
        measured=tuple(value or math.nan for value in (row.positive("tpot_ms"), row.positive("ttft_ms"), offline)),
        is_suspected=bool(row.text("concurrency") and _SUSPECTED.search(model)),
        is_fitted=not path.stem.startswith("blis"),  # whose prompts were mostly cached
    )


Constants = np.ndarray  # logarithms of factors on the priors: a row that all engines share, and then one for each


def speeds_of(constants: Constants, engine: str) -> dict[str, float]:
    factors = np.exp(constants[0] + constants[1 + ENGINES.index(engine)])
    pairs = zip(PRIORS.items(), factors, strict=True)
    return {name: float(prior * factor) for (name, prior), factor in pairs}


def log_errors(folder: Path, rows: Sequence[int], constants: Constants | None = None) -> np.ndarray:
    """Of the three figures of each of these rows. A run that is refused counts as wrong by a factor of two."""
    runs = [read_runs(folder)[0][at] for at in rows]
    servers = {engine: load_server(engine) for engine in ENGINES}
    if constants is not None:
        servers = {
            engine: replace(server, batching=replace(server.batching, **speeds_of(constants, engine)))
            for engine, server in servers.items()
        }
    found = forecasts(replace(run.benchmark, server=servers[run.engine]) for run in runs)
    predicted = [[1000 * (one.per_token or 0), 1000 * (one.first_token or 0), one.tokens_per_gpu or 0] for one in found]
    ratios = np.array(predicted) / np.array([run.measured for run in runs])
    return np.log(np.where(ratios == 0, 2, ratios))


@dataclass
class Fit:
    """Gauss-Newton steps on the absolute logarithmic errors of a sample of the rows."""

    folder: Path
    pool: ProcessPoolExecutor

    def __post_init__(self) -> None:
        runs, kinds = read_runs(self.folder)[0], defaultdict(list)
        for at in np.random.default_rng(0).permutation(len(runs)).tolist():
            is_wanted = runs[at].engine == "sglang" and runs[at].model != _SURELY_SPECULATIVE
            if runs[at].is_fitted and (is_wanted or not runs[at].is_suspected):
                kinds[runs[at].kind].append(at)
        self.rows = sorted(
            at for rows in kinds.values() for at in rows[: _MOST_FITTED * (2 - runs[rows[0]].is_suspected)]
        )
        self.runs = [runs[at] for at in self.rows]
        self.slopes = np.zeros(0)

    def errors(self, constants: Constants) -> np.ndarray:
        middle = len(self.rows) // 2
        halves = self.pool.map(
            partial(log_errors, self.folder, constants=constants), (self.rows[:middle], self.rows[middle:])
        )
        return np.concatenate(list(halves))

    def whole(self, rounds: int = 2) -> Constants:
        constants = np.zeros((1 + len(ENGINES), len(PRIORS)))
        for _ in range(rounds):
            errors, nudged = self.errors(constants), [constants.copy() for _ in PRIORS]
            for at, one in enumerate(nudged):
                one[0, at] -= _NUDGE
            lowered = self.pool.map(partial(log_errors, self.folder, self.rows), nudged)
            self.slopes = np.stack([(errors - other) / _NUDGE for other in lowered], axis=-1)
            constants = self.without("", constants, errors)
        return constants

    def without(self, model: str, constants: Constants, errors: np.ndarray) -> Constants:
        """A few steps, all with the same slopes."""
        for number in range(4):
            errors = self.errors(constants) if number else errors
            constants = self.step(constants, errors, lambda run: run.model != model)
        return constants

    def step(self, constants: Constants, errors: np.ndarray, is_used: Callable[[Run], bool]) -> Constants:
        """SGLang has only suspected rows. They set its own constants, and none of those that the engines share."""
        weights = np.outer([is_used(run) for run in self.runs], _WEIGHTS) * np.isfinite(errors) / len(self.runs)
        owners = np.array([[1, *(run.engine == engine for engine in ENGINES)] for run in self.runs])
        design = np.nan_to_num(owners[:, None, :, None] * self.slopes[:, :, None, :]).reshape(errors.size, -1)
        suspected = np.repeat([run.is_suspected for run in self.runs], len(FIGURES))
        misses, weights, flat = np.nan_to_num(errors).ravel(), weights.ravel(), constants.ravel()
        pulls = np.repeat(_PULLS, len(PRIORS))
        change, of_sglang = np.zeros(flat.size), np.arange(flat.size) >= flat.size - len(PRIORS)
        for rows, free in ((~suspected, ~of_sglang), (suspected, of_sglang)):
            known, part = misses[rows] + design[rows] @ change, design[rows][:, free]
            for _ in range(20):
                trust = weights[rows] / np.hypot(known + part @ change[free], _SMALL_ERROR)
                normal = part.T @ (trust[:, None] * part) + np.diag(pulls[free] + _DAMPING)
                change[free] = np.linalg.solve(normal, -part.T @ (trust * known) - pulls[free] * flat[free])
            change[free] /= max(abs(change[free]).max() / _LONGEST_STEP, 1)
        constants = constants + change.reshape(constants.shape)
        constants[0] = np.clip(constants[0], _LOWEST, _HIGHEST)
        constants[1:] = np.clip(constants[1:], _LOWEST - constants[0], _HIGHEST - constants[0])
        return constants


def medians(runs: Sequence[Run], errors: np.ndarray) -> dict[str, list[tuple[float, int] | None]]:
    """For each label: each figure's median error in percent, and its rows."""
    parts = defaultdict[str, list[int]](list)
    for at, run in enumerate(runs):
        mark = " (suspected)" * run.is_suspected
        for label in ("all", run.engine, run.model) * run.is_scored:
            parts[label + mark].append(at)

    def median(logs: np.ndarray) -> tuple[float, int] | None:
        known = logs[np.isfinite(logs)]
        return (100 * statistics.median(abs(np.expm1(known))), len(known)) if len(known) else None

    order = sorted(
        parts,
        key=lambda label: ("suspected" in label, not label.startswith("all"), label.split()[0] not in ENGINES, label),
    )
    return {label: [median(column) for column in errors[parts[label]].T] for label in order}


def table(folder: Path) -> list[tuple[str, float, list[str]]]:
    """With the shipped constants, as lines for accuracy.py."""
    runs = read_runs(folder)[0]
    rows = [at for at, run in enumerate(runs) if not run.is_suspected]
    found = medians([runs[at] for at in rows], log_errors(folder, rows))["all"]
    return [
        (f"traffic, {name}", one[0], [str(one[1]), f"{FIGURES[name]}%"])
        for name, one in zip(FIGURES, found, strict=True)
        if one
    ]


def show(heading: str, found: Mapping[str, Sequence[tuple[float, int] | None]]) -> None:
    print(f"\n| {heading} | {' | '.join(FIGURES)} |\n|---|---|---|---|")
    for label, cells in found.items():
        print(
            f"| {label} | {' | '.join(f'{cell[0]:.1f}% ({cell[1]})' if cell else '' for cell in cells)} |", flush=True
        )


def write(constants: Constants) -> None:
    for engine in ENGINES:
        path = CONF / "server" / f"{engine}.yaml"
        kept = [
            line
            for line in path.read_text().splitlines()
            if line.strip().partition(":")[0] not in PRIORS or line[0] != " "
        ]
        fitted = [f"  {name}: {float(f'{value:.3g}'):g}" for name, value in speeds_of(constants, engine).items()]
        path.write_text("\n".join([*kept, *fitted, ""]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fit", action="store_true")
    parser.add_argument("--write", action="store_true")
    folder = (arguments := parser.parse_args()).folder
    runs, flagged = read_runs(folder)
    if not runs:
        parser.error(f"There are no runs in {folder / 'serving'}. Give the folder that holds serving/.")
    counts = Counter(run.is_suspected for run in runs if run.is_scored)
    print(
        f"{counts[False]:,} rows, beside {flagged} flagged ones and {counts[True]} suspected of speculative decoding."
    )
    if not arguments.fit:
        show("Shipped", medians(runs, log_errors(folder, range(len(runs)))))
        return
    with ProcessPoolExecutor(2) as pool:
        fit = Fit(folder, pool)
        constants = fit.whole()
        if arguments.write:
            write(constants)
        errors, left_out = fit.errors(constants), np.zeros((len(runs), len(FIGURES)))
        for model in dict.fromkeys(run.model for run in runs):
            rows = [at for at, run in enumerate(runs) if run.model == model]
            is_fitted = any(run.model == model for run in fit.runs)
            left_out[rows] = log_errors(folder, rows, fit.without(model, constants, errors) if is_fitted else constants)
    show("Model left out", medians(runs, left_out))


if __name__ == "__main__":
    main()
