"""The validated settings that control how a search runs."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from hpsearch.core.hardware import Machine

Mode = Literal["auto", "full", "slice", "trace"]
StrategyName = Literal["guided", "grid", "tpe"]


@dataclass(frozen=True, kw_only=True)
class TrialSettings:
    mode: Mode = "auto"
    max_steps: int = 50
    max_minutes: float | None = None  # None derives it from the predicted step time
    stall_seconds: float | None = None  # None derives it from the predicted step time
    tolerance: float = 0.02
    compile: bool = False
    retry_failed: bool = False


@dataclass(frozen=True, kw_only=True)
class SearchLimits:
    strategy: StrategyName = "guided"
    top_n: int = 10
    max_trials: int = 100
    max_gpu_hours: float | None = None


@dataclass(frozen=True)
class Tracker:
    name: Literal["wandb", "mlflow"]
    project: str
    environment: dict[str, str] = field(repr=False)  # for the tracker's client; it may contain an API key


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """Settings for measuring the hardware's rates, when the target hardware is this machine."""

    folder: Path  # where the measured rates are stored
    machine: Machine
    fixed_keys: frozenset[str]  # keys that the user set, which no measurement replaces
