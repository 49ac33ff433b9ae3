"""The cost model: the time and memory of any layout of one job, on one trainer."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from operator import attrgetter
from typing import Any

from hpsearch.core.estimate import Estimate, Memory, Time
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.operations import Slice
from hpsearch.core.profile import Profile
from hpsearch.core.trial import PieceTimes
from hpsearch.core.units import ELEMENT_BYTES, QUANTIZED_BYTES
from hpsearch.cost.bounds import Bounds
from hpsearch.cost.kernels import Kernels
from hpsearch.cost.memory import gradient_bytes, stage_memory
from hpsearch.cost.pieces import OF_A_SLICE, Pieces, as_timed, as_tuned, pieces_of
from hpsearch.cost.stages import Stages
from hpsearch.cost.time import StepClock

Timings = Mapping[tuple[int, int, int], PieceTimes]  # by timing_key

_slice_key = attrgetter(*OF_A_SLICE)
_tuning_key = attrgetter("cuda_graphs", "tp_overlap", "ep_overlap")


def timing_key(layout: Layout) -> tuple[int, int, int]:
    """The knobs that determine a rank's work in one micro-batch."""
    return layout.tp, layout.mbs, layout.ep


def _seen_by_a_slice(job: Job) -> tuple[Job, int, bool]:
    """A slice's cost does not depend on the batch, and on the node count only through the scale-up domain."""
    hardware = job.hardware
    return replace(job.on_nodes(1), global_batch_size=1), hardware.domain, hardware.world_size > hardware.domain


class CostModel:
    """Estimates layouts, which must already have passed the planner's rules."""

    _trained_share = 1.0  # the fraction of a layer's parameters that is trained

    def __init__(self, job: Job, profile: Profile, timings: Timings | None = None) -> None:
        self.job, self.profile, self._timings = job, profile, timings or {}
        self._kernels = Kernels(job, profile)
        self._clock = StepClock(job, profile, self._kernels)
        self._pieces_by_slice: dict[object, Pieces] = {}
        self._untuned = cache(self._pieces_of)
        self._stages_by_cut: dict[object, Stages] = {}
        # A layout that was found to fit is usually estimated next, so the last few are cached.
        self._recent_memories: Callable[[Layout], dict[int, Memory]] = lru_cache(maxsize=32)(lambda layout: {})

    def with_timings(self, timings: Timings) -> "CostModel":
        return CostModel(self.job, self.profile, timings)

    def reuse(self, other: "CostModel") -> None:
        """Shares the other model's cached pieces and stages, if they are the same for this job."""
        ours, theirs = ((type(one), one.profile, one._timings, _seen_by_a_slice(one.job)) for one in (self, other))
        if ours == theirs:
            self._pieces_by_slice, self._untuned = other._pieces_by_slice, other._untuned
            self._stages_by_cut = other._stages_by_cut

    @cached_property
    def as_in_trials(self) -> "CostModel":
        return type(self)(self.job.as_in_trials(), self.profile) if self.job.is_unevenly_routed else self

    def bounds(self) -> Bounds:
        return Bounds(self.job, self.profile, self._clock, self.pieces, self.stages, is_modelled=not self._timings)

    def estimate(self, layout: Layout) -> Estimate:
        fullest_stage, memory = self.fullest(layout)
        return Estimate(self.step_time(layout), memory, fullest_stage)

    def step_time(self, layout: Layout) -> Time:
        return self._clock.step(layout, self.pieces(layout), self.stages(layout))

    def fullest(self, layout: Layout) -> tuple[int, Memory]:
        return max(self.contenders(layout).items(), key=lambda stage: sum(stage[1]))

    def fits(self, layout: Layout, limit: float) -> bool:
        return all(memory.total <= limit for _, memory in self._memories(layout))

    def contenders(self, layout: Layout) -> dict[int, Memory]:
        """The memory of each stage that could need the most."""
        return dict(self._memories(layout))

    def _memories(self, layout: Layout) -> Iterator[tuple[int, Memory]]:
        known = self._recent_memories(layout)
        for stage in self.stages(layout).distinct:
            if stage.number not in known:
                known[stage.number] = self.stage_memory(layout, stage.number)
            yield stage.number, known[stage.number]

    def stage_memory(self, layout: Layout, stage: int) -> Memory:
        return stage_memory(self.job, self.profile, layout, self.pieces(layout), self.stages(layout).each[stage])

    def stage_time(self, layout: Layout, stage: int) -> Time:
        stages = self.stages(layout)
        return self._clock.step(layout, self.pieces(layout), stages, stages.each[stage])

    def stages(self, layout: Layout) -> Stages:
        key = (layout.pp, layout.stage_layers, layout.is_v_shaped)
        if not (stages := self._stages_by_cut.get(key)):
            stages = self._stages_by_cut[key] = Stages(self.job.model.layer_kinds, layout)
        return stages

    def pieces(self, layout: Layout) -> Pieces:
        """The costs of the model's pieces. They are cached, since thousands of layouts share a few dozen slices."""
        key = _slice_key(layout), _tuning_key(layout)
        if (pieces := self._pieces_by_slice.get(key)) is None:
            pieces = self._untuned(key[0])
            pieces = as_tuned(pieces, self._kernels, layout) if any(key[1]) else pieces
            times = self._timings.get(timing_key(layout))
            pieces = self._pieces_by_slice[key] = as_timed(pieces, times) if times else pieces
        return pieces

    def _pieces_of(self, key: tuple[int, ...]) -> Pieces:
        job, profile, capacity = self.job, self.profile, self.job.numerics.expert_capacity
        knobs: dict[str, Any] = dict(zip(OF_A_SLICE, key, strict=True))
        part = Slice(
            profile=profile,
            element_bytes=ELEMENT_BYTES[job.precision],
            flash_attention=job.flash_attention,
            repeats_kv_heads=profile.attention_on_any_card and not job.has_flash_kernel,
            quantized_bytes=QUANTIZED_BYTES.get(job.precision) if "quantize" in profile.fused else None,
            busiest=capacity or job.routing.busiest(knobs["ep"]),
            fullest=capacity or job.routing.fullest(knobs["ep"]),
            drops_tokens=bool(capacity),
            stock=job.model.shape.trains_whole,
            **knobs,
        )
        return pieces_of(job.model, part, self._kernels, gradient_bytes(job, profile), self._trained_share)
