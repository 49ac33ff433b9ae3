"""What the ranks of a trial on Accelerate or DeepSpeed are told."""

from dataclasses import dataclass
from typing import Literal

from hpsearch.core.protocol import TrialSpec
from hpsearch.core.workload import Workload


@dataclass(frozen=True, kw_only=True)
class TuningSpec:
    version: Literal[1] = 1
    trial: TrialSpec
    workload: Workload
    arguments: tuple[str, ...]  # for the Trainer, as the launch file has them
    deepspeed_config: str | None = None  # a path
