"""The cost model for fine-tuning."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from hpsearch.core.estimate import Memory, Time
from hpsearch.core.finetuning import Finetuning
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.profile import Profile
from hpsearch.cost.bounds import Bounds
from hpsearch.cost.model import CostModel
from hpsearch.cost.pieces import Pieces
from hpsearch.models.transformer import shape_of
from hpsearch.workloads.finetune.memory import TuningMemory
from hpsearch.workloads.finetune.parameters import count_parameters
from hpsearch.workloads.finetune.time import TuningClock


class TuningCost(CostModel):
    """Pipelines run only plain pretraining, so layouts with a pipeline are left to the base class."""

    def __init__(self, job: Job, profile: Profile) -> None:
        super().__init__(job, profile)
        finetuning = job.finetuning or Finetuning()
        self._workload, self._counts = finetuning, count_parameters(job.model, finetuning)
        self._tuning_clock = TuningClock(job, finetuning, profile, self._counts)
        self._lengths, self._shortened = sorted(map(len, finetuning.samples)), dict[int, TuningCost]()
        if finetuning.method != "full":
            self._trained_share = self._counts.trained / self._counts.of_model

    def bounds(self) -> Bounds:
        return Bounds(self.job, self.profile, self._clock, self.pieces, self.stages, lambda layout: layout.pp > 1)

    def step_time(self, layout: Layout) -> Time:
        if layout.pp > 1:
            return super().step_time(layout)
        if self._workload.samples and not self._workload.generates:
            return self._at_length(self._usual_length(layout)).step_time(layout)
        return self._tuning_clock.step(layout, self.pieces(layout))

    def _usual_length(self, layout: Layout) -> int:
        """A micro-batch is padded to its longest sample, and ranks that shard gradients wait for the slowest."""
        waiting = layout.dp if layout.zero_stage >= 2 else 1
        if self.profile.pads_samples:
            return round(expected_longest(self._lengths, layout.mbs * waiting))
        mean = statistics.fmean(self._lengths)
        return round(mean + (expected_longest(self._lengths, waiting) - mean) / math.sqrt(layout.mbs))

    def _at_length(self, length: int) -> "TuningCost":
        if length not in self._shortened:
            model = shape_of(self.job.model).with_length(length).build()
            job = replace(self.job, model=model, finetuning=replace(self._workload, samples=()))
            self._shortened[length] = TuningCost(job, self.profile)
        return self._shortened[length]

    def stage_time(self, layout: Layout, stage: int) -> Time:
        return super().stage_time(layout, stage) if layout.pp > 1 else self.step_time(layout)

    def stage_memory(self, layout: Layout, stage: int) -> Memory:
        if layout.pp > 1:
            return super().stage_memory(layout, stage)
        return TuningMemory(self.job, self._workload, self.profile, self._counts, layout, self.pieces(layout)).fullest()

    def pieces(self, layout: Layout) -> Pieces:
        return super().pieces(layout.but(mbs=layout.mbs * self._workload.sequences_per_sample))


def expected_longest(lengths: Sequence[int], draws: int) -> float:
    """The expected length of the longest of `draws` random samples. `lengths` must be sorted."""
    count = len(lengths)
    return sum(length * (((at + 1) / count) ** draws - (at / count) ** draws) for at, length in enumerate(lengths))
