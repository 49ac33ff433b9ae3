"""Finds what the locally installed torch and transformers can run, without importing either.

The worker uses private parts of torch, so a release that is newer than any tested is tried on a toy model first.
"""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

from hpsearch.backends.launch import Launch, Launcher
from hpsearch.backends.local import LocalLauncher
from hpsearch.core import libraries
from hpsearch.core.errors import SchedulerError
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.libraries import NEWEST_TESTED_TORCH, OLDEST, why_too_old
from hpsearch.core.protocol import SPEC_FILE, TrialSpec, write_message
from hpsearch.core.recipe import Version
from hpsearch.core.space import Rule
from hpsearch.core.timing import Budget
from hpsearch.core.units import GIB
from hpsearch.models.mistral import Mixtral
from hpsearch.trainers.builtin import engine

_MOST_SECONDS = 300
_TOY = Mixtral.sized(4, 32, 64, 4, 4, 64, 16, num_experts=2, experts_per_token=1).build()
_PLAINEST = Layout(dp=2, zero_stage=1, stage_layers=(4,))


@dataclass(frozen=True)
class _Feature:
    name: str
    is_used_by: Callable[[Layout], bool]
    example: Layout


_FEATURES = (
    _Feature("ZeRO stage 0", lambda layout: layout.zero_stage == 0, Layout(dp=2, stage_layers=(4,))),
    _Feature(
        "tensor parallelism",
        lambda layout: layout.tp > 1,
        Layout(tp=2, sequence_parallel=True, zero_stage=1, stage_layers=(4,)),
    ),
    _Feature("expert parallelism", lambda layout: layout.ep > 1, Layout(dp=2, ep=2, zero_stage=1, stage_layers=(4,))),
    _Feature("pipelines", lambda layout: layout.pp > 1, Layout(pp=2, zero_stage=1, stage_layers=(2, 2))),
    _Feature(
        "interleaved pipelines", lambda layout: layout.vp > 1, Layout(pp=2, vp=2, zero_stage=1, stage_layers=(1,) * 4)
    ),
)


def why_no_ranks() -> str | None:
    """Returns why the worker cannot run here. A checkout on PYTHONPATH has no version, so the ranks check that."""
    for library in OLDEST:
        version = libraries.installed_version(library)
        if version is None and find_spec(library) is None:
            return f"trials need {library}, which is not installed"
        if version and (lack := why_too_old(library, version)):
            return lack
    return None


def why_no_traces() -> str | None:
    if lack := why_no_ranks():
        return lack
    version = _untested_torch()
    failure = version and _failures(version).get(_PLAINEST)
    return f"the built-in engine cannot trace with torch {version} ({failure})" if failure else None


def rules_of_torch(notes: list[str]) -> tuple[Rule, ...]:
    """Returns rules that exclude the layouts which the built-in engine cannot run on the installed torch."""
    if not (version := _untested_torch()):
        return ()
    newest, failures = NEWEST_TESTED_TORCH, _failures(version)
    notes.append(f"torch {version} is newer than {newest}, the latest release that the built-in engine is tested with.")
    rules: list[Rule] = []
    for feature in _FEATURES:
        if failure := failures.get(feature.example):
            reason = f"the built-in engine cannot run {feature.name} on torch {version} ({failure})"
            notes.append(f"Warning: {reason}. Those layouts are left out.")
            rules.append(partial(_refusal, feature, reason))
    return tuple(rules)


def _refusal(feature: _Feature, reason: str, job: Job, layout: Layout) -> str | None:
    return reason if feature.is_used_by(layout) else None


def _untested_torch() -> str | None:
    version = libraries.installed_version("torch")
    return version if version and (Version.of(version) or (0, 0)) > NEWEST_TESTED_TORCH and not why_no_ranks() else None


@cache
def _failures(version: str) -> dict[Layout, str | None]:
    """Tries each feature on a toy model.

    If even the plainest layout fails, features are left for real trials to test.
    """
    with LocalLauncher() as launcher:
        if failure := _trace(launcher, _PLAINEST):
            return {_PLAINEST: failure}
        return {feature.example: _trace(launcher, feature.example) for feature in _FEATURES}


def _trace(launcher: Launcher, layout: Layout) -> str | None:
    """Traces a layout of the toy model, and returns why that failed, or None."""
    spec = TrialSpec(
        model=_TOY,
        global_batch_size=4,
        precision="fp32",
        layout=layout,
        device="cpu",
        memory_bytes=GIB,
        budget=Budget(1, _MOST_SECONDS),
        trace_stage=layout.pp - 1,
    )
    with tempfile.TemporaryDirectory() as folder:
        launch = Launch(
            module=engine.TRAINING_MODULE,
            folder=Path(folder),
            ranks=1,
            max_seconds=_MOST_SECONDS,
            stall_seconds=_MOST_SECONDS,
            share_imports=True,
            environment={"CUDA_VISIBLE_DEVICES": ""},
        )
        write_message(launch.folder / SPEC_FILE, spec)
        try:
            return engine.read_outcome(spec, launch, launcher.run(launch)).message.removeprefix("rank 0: ") or None
        except SchedulerError:
            return engine.failed_import(launch, rank=0)
