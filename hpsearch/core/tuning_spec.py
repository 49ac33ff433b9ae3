"""The specification that is sent to the ranks of a trial on Accelerate or DeepSpeed."""

from dataclasses import dataclass
from typing import Literal

from hpsearch.core.finetuning import Finetuning
from hpsearch.core.protocol import TrialSpec


@dataclass(frozen=True, kw_only=True)
class TuningSpec:
    version: Literal[1] = 1
    trial: TrialSpec
    finetuning: Finetuning
    arguments: tuple[str, ...]  # the Trainer's arguments, as in the launch file
    deepspeed_config: str | None = None  # a path
