"""The cost model: the time and memory of any layout of one job, on one trainer."""

from hpsearch.core.estimate import Estimate, Memory, Time
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.trainer import Trainer
from hpsearch.core.units import ELEMENT_BYTES
from hpsearch.models import architecture_of
from hpsearch.models.operations import Slice
from hpsearch.plan.kernels import Kernels
from hpsearch.plan.memory import gradient_bytes, stage_memory
from hpsearch.plan.pieces import Pieces, pieces_of
from hpsearch.plan.stages import distinct_stages, stage_of
from hpsearch.plan.time import StepClock


class CostModel:
    """Takes only layouts that the rules accept."""

    def __init__(self, job: Job, trainer: Trainer) -> None:
        self.job, self.trainer = job, trainer
        self._architecture = architecture_of(job.model)
        self._kernels = Kernels(job, trainer)
        self._clock = StepClock(job, trainer, self._kernels)
        self._pieces_by_slice: dict[tuple[int, ...], Pieces] = {}

    def estimate(self, layout: Layout) -> Estimate:
        fullest_stage, memory = self.fullest(layout)
        return Estimate(self._clock.step(layout, self._pieces(layout)), memory, fullest_stage)

    def fullest(self, layout: Layout) -> tuple[int, Memory]:
        pieces = self._pieces(layout)
        stages = [(s.number, stage_memory(self.job, self.trainer, layout, pieces, s)) for s in distinct_stages(layout)]
        return max(stages, key=lambda stage: sum(stage[1]))

    def stage_memory(self, layout: Layout, stage: int) -> Memory:
        return stage_memory(self.job, self.trainer, layout, self._pieces(layout), stage_of(layout, stage))

    def stage_time(self, layout: Layout, stage: int) -> Time:
        return self._clock.step(layout, self._pieces(layout), stage_of(layout, stage))

    def _pieces(self, layout: Layout) -> Pieces:
        """Thousands of layouts share a few dozen slices."""
        key = (layout.mbs, layout.tp, layout.cp, layout.sequence_parallel, layout.selective_recompute)
        if key not in self._pieces_by_slice:
            part = Slice(
                trainer=self.trainer,
                mbs=layout.mbs,
                tp=layout.tp,
                cp=layout.cp,
                sequence_parallel=layout.sequence_parallel,
                element_bytes=ELEMENT_BYTES[self.job.precision],
                flash_attention=self.job.flash_attention,
                selective_recompute=layout.selective_recompute,
            )
            width = gradient_bytes(self.job, self.trainer)
            self._pieces_by_slice[key] = pieces_of(self._architecture, part, self._kernels, width)
        return self._pieces_by_slice[key]
