"""hpsearch from Python. This module is the whole public API; every other one may change.

best = api.search("llama/8b", {"cluster": "slurm", "num_nodes": 4})
print(best.tp, best.pp, best.mbs, best.step_time)
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hpsearch.actions import dispatch, scale
from hpsearch.config.compose import Given
from hpsearch.config.request import Request
from hpsearch.core.errors import HpsearchError, InputError, NoWinnerError
from hpsearch.core.knobs import KNOBS, Knob
from hpsearch.report.csvfile import read_rows

__all__ = ["Choice", "HpsearchError", "InputError", "NoWinnerError", "load_best", "plan", "search"]


@dataclass(frozen=True, kw_only=True)
class Choice:
    """A layout, with its step time and memory. Later versions may add fields."""

    tp: int
    pp: int
    dp: int
    vp: int
    cp: int
    ep: int
    mbs: int
    act_ckpt_layers: int
    zero_stage: int
    sequence_parallel: bool
    stage_layers: tuple[int, ...]
    offload: int
    rollout_chunk: int | None
    step_time: float  # seconds
    peak_memory_gib: float | None  # None if the trainer reported none
    source: str  # measured, profiled, traced or predicted
    folder: Path  # that holds its search's files
    # Any other knob that it uses, by the name of its placeholder and as its column has it: {"dispatcher": "deepep"}.
    settings: Mapping[str, str] = field(default_factory=dict, hash=False)


def search(
    search_config: str, overrides: Mapping[str, object] | None = None, *, config_dir: str | Path | None = None
) -> Choice:
    """Runs or resumes a search as the command line does, and returns row 1. `overrides` has the same keys."""
    request = _run("search", search_config, overrides, config_dir)
    folder = request.workload.folder(request.folder)
    return _choice(read_rows(folder.summary)[0], folder.root)


def plan(
    search_config: str, overrides: Mapping[str, object] | None = None, *, config_dir: str | Path | None = None
) -> list[Choice]:
    """Every layout that is predicted to fit, fastest first. For lists of node counts or cards, the best of each.

    Of a very large plan it returns the fastest 100, or `output_top_n`, and the fastest for each listed value.
    """
    request = _run("plan", search_config, overrides, config_dir)
    folder = request.workload.folder(request.folder)
    if request.is_a_comparison:
        return [_choice(row, folder.root, "Predicted ") for row in read_rows(folder.root / scale.FILE) if row["TP"]]
    return [_choice(row, folder.root, "Predicted ") for row in read_rows(folder.candidates) if row["Status"] == "ok"]


def load_best(folder: str | Path, num_nodes: int | None = None) -> Choice:
    """Row 1 of a folder such as results/gpt3/7b. `num_nodes` is needed if it has rankings for several."""
    root = Path(folder)
    root = root.parent if root.name == "final_result" else root
    summaries = sorted((root / "final_result").glob(f"final_summary_{num_nodes or '*'}nodes.csv"))
    if not summaries:
        raise NoWinnerError(f"{root} has no ranking{f' for {num_nodes} nodes' if num_nodes else ''}.")
    if summaries[1:]:
        raise InputError(f"{root} has {', '.join(path.name for path in summaries)}: choose one with num_nodes.")
    try:
        return _choice(read_rows(summaries[0])[0], root)
    except (KeyError, ValueError, IndexError, TypeError) as error:
        raise InputError(f"{summaries[0]} is not as hpsearch wrote it ({error!r}). Run action=report.") from None


def _run(
    action: str, search_config: str, overrides: Mapping[str, object] | None, config_dir: str | Path | None
) -> Request:
    if "run_training_hp_search" in (overrides or {}):
        raise InputError(
            "run_training_hp_search is not allowed here: what is returned is the training search's result."
        )
    values = {"search_config": search_config, "run_inference_hp_search": False, **(overrides or {}), "action": action}
    request = dispatch.run(Given(values, Path(config_dir) if config_dir else None))
    assert request
    return request


def _choice(row: dict[str, str], folder: Path, kind: str = "") -> Choice:
    memory = row[f"{kind}Peak Memory GiB"]
    cells = {name: row[knob.column] for name, knob in KNOBS.items() if name in Choice.__dataclass_fields__}
    knobs: dict[str, Any] = {
        name: int(cell) if cell or KNOBS[name].always_shown else None for name, cell in cells.items()
    }
    return Choice(
        **knobs,
        sequence_parallel=row["Sequence Parallel"].lower() == "true",
        stage_layers=tuple(map(int, row["Stage Layers"].split("/"))),
        step_time=float(row[f"{kind}Time per Step"]),
        peak_memory_gib=float(memory) if memory else None,
        source=row["Source"],
        folder=folder,
        settings={
            name: cell
            for name, knob in KNOBS.items()
            if name not in knobs and (cell := row.get(knob.column)) and cell != _when_off(knob, row)
        },
    )


def _when_off(knob: Knob, row: dict[str, str]) -> str:
    return row[KNOBS[knob.follows].column] if knob.follows else str(knob.spelled(knob.off))
