"""Lower bounds on time and memory, which let a large plan skip layouts without estimating them.

The bounds hold for every value of the `bounded` knobs. A knob that arranges the GPUs, or that the blocks see, affects
the bounds through the same pieces as it affects the estimate. Any other knob may be a new schedule or a way to offload
tensors, so a layout that uses one is bounded only by the computation that it has to do.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from operator import attrgetter

from hpsearch.core.job import Job
from hpsearch.core.knobs import KNOBS, TUNING, Knobs
from hpsearch.core.layout import Layout
from hpsearch.core.profile import Profile
from hpsearch.core.units import GIB
from hpsearch.cost.memory import lasting_bytes
from hpsearch.cost.outline import ENDLESS, LeastWork, Outline, Work
from hpsearch.cost.pieces import OF_A_SLICE, Pieces
from hpsearch.cost.stages import CHUNKS_WITHOUT_LAYERS, Stage, Stages, fewest_on_first_stage
from hpsearch.cost.time import StepClock

_ROUNDING = 1 - 1e-9  # keeps an exact bound below an estimate that was summed in a different order
_KNOWN = {*OF_A_SLICE, *(name for name, knob in KNOBS.items() if knob.bounded or knob.is_parallelism or knob.tunes)}
_UNKNOWN = [name for name in KNOBS if name not in _KNOWN]
_unknown_values = attrgetter(*_UNKNOWN)
_memory_key = attrgetter(*(name for name, knob in KNOBS.items() if not knob.tunes), "sequence_parallel", "stage_layers")
_outline_key = attrgetter(*(name for name in OF_A_SLICE if name != "mbs"), *(knob.name for knob in TUNING))
_NO_WORK = Work()
_ALL_OFF = _unknown_values(Knobs())


class Bounds:
    def __init__(
        self,
        job: Job,
        profile: Profile,
        clock: StepClock,
        pieces: Callable[[Layout], Pieces],
        stages: Callable[[Layout], Stages],
        applies: Callable[[Layout], bool] = lambda layout: True,
        is_modelled: bool = True,
    ) -> None:
        """Where `applies` is false, another cost model gives the estimate, and the bounds are 0."""
        self._is_modelled = is_modelled
        self._job, self._profile, self._clock, self._pieces, self._applies = job, profile, clock, pieces, applies
        self._stages, self._context = stages, job.hardware.device.context_gib * GIB
        self._kinds = Counter(job.model.layer_kinds)
        self._layers = self._kinds.total()
        self._checkpoints: dict[object, float] = {}
        self._outlines: dict[object, Outline] = {}
        self._one_layer = {kind: Stage(0, ((kind,),), False, False, 1, 1) for kind in self._kinds}

    def least_work(
        self, branch: Layout, limit: float, recomputing: Callable[[], Iterable[Layout]]
    ) -> Callable[[int], Work | None]:
        """Returns a function from a micro-batch size to a lower bound on the branch's work.

        `recomputing` returns the branch tuned for checkpointed layers, and then with each set of recomputed modules.
        """
        if not self._applies(branch) or not self._is_modelled:
            return lambda mbs: _NO_WORK
        plain, room = self._outline(branch), math.inf
        layers = self._layers if branch.pp == 1 else fewest_on_first_stage(self._job.model, self._profile, branch.pp)
        if layers and not self._uses_unknown_knob(branch):
            room = (limit / _ROUNDING - self._context) / layers - self._state_of_a_layer(branch, plain.pieces)
        sequences = self._job.global_batch_size // branch.dp
        return LeastWork(plain, lambda: [*map(self._outline, recomputing())], branch.pp, sequences, room)

    def outlined_time(self, branch: Layout, least: Work) -> float:
        """A bound on the step time of this branch and of those with larger micro-batches. It estimates no slice."""
        count = self._job.global_batch_size / (branch.dp * branch.mbs)
        if self._uses_unknown_knob(branch):
            return count * least.total / branch.pp
        return count * least.busiest + (least.total - least.busiest) / self._most_chunks(branch)

    def branch_time(self, branch: Layout, least: Work = _NO_WORK) -> float:
        """A bound on the step time of a branch, at the interleaving that best trades the bubble against sends."""
        if not self._applies(branch):
            return 0.0
        pieces, pp, count = self._pieces(branch), branch.pp, branch.micro_batches(self._job.global_batch_size)
        exchange = self._exchange(branch, pieces)  # the longest chunks overlap the most of it
        work = Work(*map(max, self._work(branch, pieces), least))
        if pp == 1 or count % pp or not count:  # interleaving feeds micro-batches in groups of PP
            return self._pipeline(branch, work, 1, exchange)
        spared = max(work.total - work.busiest - exchange, 0)
        best = math.sqrt(spared / (2 * count * exchange)) if exchange else math.inf
        return self._pipeline(branch, work, max(min(best, self._most_chunks(branch)), 1), exchange)

    def rough_time(self, base: Layout, least: Work = _NO_WORK) -> float:
        """A bound on a layout's step time, for any number of checkpointed layers and any split of its stages."""
        if not self._applies(base):
            return 0.0
        pieces = self._pieces(base)
        work = Work(*map(max, self._work(base, pieces), least))
        return self._pipeline(base, work, base.vp, self._exchange(base, pieces))

    def time(self, base: Layout, limit: float) -> float:
        """A bound on the step time at any checkpoint count that stays within `limit`, or infinity if none does."""
        if not self._applies(base) or self._uses_unknown_knob(base):
            return self.rough_time(base)
        pieces, cut, checkpointed = self._pieces(base), self._stages(base), self.checkpoints(base, limit)
        if checkpointed == math.inf:
            return math.inf
        exchange = self._exchange(base, pieces)
        recomputing = sum(
            count * max(pieces.layers[kind][1].seconds - pieces.layers[kind][0].seconds, 0)
            for kind, marked, count in cut.whole.tally(int(checkpointed))
            if marked
        )
        slowest = cut.most_layers * max(layer.seconds for kind in pieces.layers for layer in kind)
        slowest += pieces.embedding.seconds + pieces.head.seconds + 2 * base.vp * exchange  # a slower pace hides more
        # DP overlap may reduce wider gradients, and so be slower than none.
        variants = (base, base.but(dp_overlap=0)) if base.dp_overlap else (base,)
        updating = min(sum(self._clock.updating(one, pieces, cut, slowest)) for one in variants)
        return self._pipeline(base, self._work(base, pieces, recomputing), base.vp, exchange) + _ROUNDING * updating

    def checkpoints(self, base: Layout, limit: float) -> float:
        """A lower bound on the checkpointed layers that keep the first stage within `limit`, or infinity."""
        if (count := self._checkpoints.get(key := (_memory_key(base), limit))) is None:
            count = self._checkpoints[key] = self._fewest_checkpoints(base, limit)
        return count

    def _fewest_checkpoints(self, base: Layout, limit: float) -> float:
        if not self._applies(base) or self._uses_unknown_knob(base):
            return 0
        pieces, first = self._pieces(base), self._stages(base).each[0]
        room = limit / _ROUNDING - self._context - lasting_bytes(self._job, self._profile, base, pieces, first)
        room /= min(base.pp, base.micro_batches(self._job.global_batch_size))  # the micro-batches in flight
        excess = sum(count * pieces.layers[kind][0].saved for kind, _, count in first.tally()) - room
        if excess <= 0:
            return 0
        freed = max(plain.saved - checkpointed.saved for plain, checkpointed in pieces.layers)
        return math.ceil(excess / freed / base.vp) if excess <= first.layers * freed else math.inf

    def memory(self, branch: Layout) -> float:
        """A bound on the fullest GPU's bytes, for every layout of a branch."""
        if not self._applies(branch) or self._uses_unknown_knob(branch):
            return 0.0
        job, profile, pieces, pp = self._job, self._profile, self._pieces(branch), branch.pp
        state = self._state_of_a_layer(branch, pieces)
        saved = min(layer.saved for kind in pieces.layers for layer in kind)
        if pp > 1 and profile.cuts_stages_by_cost:  # a stage whose last chunk is empty is estimated without activations
            return self._context + _ROUNDING * state * self._layers / pp
        # A layer on the k-th stage from the end holds `state + k * saved`, until k reaches the micro-batches. The best
        # cut gives all stages equal bytes: the layers over the sum of the reciprocals, which an integral bounds.
        deepest = max(min(pp, branch.micro_batches(job.global_batch_size)), 1)
        least, most = state + saved, state + deepest * saved
        layers = self._layers / (1 / least + math.log(most / least) / saved + (pp - deepest) / most)
        layers = max(layers, most * fewest_on_first_stage(job.model, profile, pp))
        loss = pieces.head.saved + pieces.loss_scratch
        return self._context + _ROUNDING * (layers + loss if pp == 1 else max(layers, loss))

    def _outline(self, branch: Layout) -> Outline:
        if (outline := self._outlines.get(key := _outline_key(branch))) is None:
            outline = self._outlines[key] = Outline(self._pieces(branch.but(mbs=ENDLESS)), self._kinds)
        return outline

    def _state_of_a_layer(self, branch: Layout, pieces: Pieces) -> float:
        """The persistent bytes of the smallest layer, under the highest ZeRO stage."""
        job, profile = self._job, self._profile
        stages = (stage for stage in profile.zero_stages if branch.pp == 1 or stage in profile.pipeline_zero_stages)
        sharded = branch.but(zero_stage=max(stages, default=0))
        return min(lasting_bytes(job, profile, sharded, pieces, layer) for layer in self._one_layer.values())

    def _most_chunks(self, layout: Layout) -> int:
        return max((self._layers + CHUNKS_WITHOUT_LAYERS) // layout.pp, 1)

    def _exchange(self, base: Layout, pieces: Pieces) -> float:
        seconds = sum(count * pieces.layers[kind][0].seconds for kind, count in self._kinds.items())
        return self._clock.exchange(base, pieces, seconds / (base.pp * base.vp))

    def _work(self, layout: Layout, pieces: Pieces, recomputing: float = 0.0) -> Work:
        seconds = [min(plain.seconds, checkpointed.seconds) for plain, checkpointed in pieces.layers]
        work = sum(layers * seconds[kind] for kind, layers in self._kinds.items())
        work += pieces.embedding.seconds + pieces.head.seconds + recomputing
        fullest = math.ceil(self._layers / layout.pp) * min(seconds)
        return Work(work, max(work / layout.pp, fullest, pieces.head.seconds))

    def _pipeline(self, layout: Layout, work: Work, vp: float, exchange: float) -> float:
        pp, count = layout.pp, layout.micro_batches(self._job.global_batch_size)
        if pp == 1 or self._uses_unknown_knob(layout):
            return _ROUNDING * count * work.total / pp
        # The slowest stage runs every micro-batch, and one chunk of every other stage fills and drains the pipeline.
        pace = work.busiest + (2 * vp - 1) * exchange
        return _ROUNDING * (count * pace + (work.total + 2 * (pp * vp - 1) * exchange - pace) / vp)

    def _uses_unknown_knob(self, layout: Layout) -> bool:
        return _unknown_values(layout) != _ALL_OFF
