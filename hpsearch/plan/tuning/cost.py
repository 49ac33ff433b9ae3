"""The cost model for a job that has a workload."""

from dataclasses import replace

from hpsearch.core.estimate import Memory, Time
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.trainer import Trainer
from hpsearch.core.workload import Workload
from hpsearch.plan.cost import CostModel
from hpsearch.plan.pieces import Pieces
from hpsearch.plan.tuning.memory import TuningMemory
from hpsearch.plan.tuning.parameters import count_parameters
from hpsearch.plan.tuning.time import TuningClock


def cost_model(job: Job, trainer: Trainer) -> CostModel:
    return TuningCost(job, trainer, job.workload) if job.workload else CostModel(job, trainer)


class TuningCost(CostModel):
    """A pipeline runs only plain pretraining, so it is left to the plain model."""

    def __init__(self, job: Job, trainer: Trainer, workload: Workload) -> None:
        super().__init__(job, trainer)
        self._workload, self._counts = workload, count_parameters(job.model, workload)
        self._tuning_clock = TuningClock(job, workload, trainer, self._counts)
        if workload.method != "full":
            self._trained_share = self._counts.trained / self._counts.of_model

    def step_time(self, layout: Layout) -> Time:
        return super().step_time(layout) if layout.pp > 1 else self._tuning_clock.step(layout, self.pieces(layout))

    def stage_time(self, layout: Layout, stage: int) -> Time:
        return super().stage_time(layout, stage) if layout.pp > 1 else self.step_time(layout)

    def stage_memory(self, layout: Layout, stage: int) -> Memory:
        if layout.pp > 1:
            return super().stage_memory(layout, stage)
        return TuningMemory(self.job, self._workload, self.trainer, self._counts, layout, self.pieces(layout)).fullest()

    def pieces(self, layout: Layout) -> Pieces:
        return super().pieces(replace(layout, mbs=layout.mbs * self._workload.sequences_per_sample))
