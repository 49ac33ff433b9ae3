"""Splits a model into pipeline stages, and tracks what each stage holds while the schedule runs."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise

from hpsearch.core.layout import Layout
from hpsearch.core.model import Model
from hpsearch.core.profile import Profile

CHUNKS_WITHOUT_LAYERS = 2  # the embedding and the head can each fill one

Kinds = tuple[int, ...]  # consecutive layers, each given by the index of its kind
Tally = tuple[tuple[int, bool, int], ...]  # entries of (kind of layer, whether it is checkpointed, count)
Waiting = tuple[int, ...]  # for each distinct chunk of a stage, the forward passes that await their backward pass


@dataclass(frozen=True, eq=False)
class Stage:
    number: int
    chunks: tuple[Kinds, ...]
    first: bool
    last: bool
    layers: int
    pp: int
    _tallies: dict[int, Tally] = field(default_factory=dict)
    _moments: dict[int, tuple[Waiting, ...]] = field(default_factory=dict)

    @cached_property
    def chunk_counts(self) -> Counter[Kinds]:
        """Counts the distinct chunks. A deep model has thousands of chunks, but few that differ."""
        return Counter(self.chunks)

    def tally(self, per_chunk: int = 0) -> Tally:
        """Counts the stage's layers when `per_chunk` layers of each chunk are checkpointed."""
        if per_chunk not in self._tallies:
            layers = Counter[tuple[int, bool]]()
            for chunk, copies in self.chunk_counts.items():
                for marked, run in ((True, chunk[:per_chunk]), (False, chunk[per_chunk:])):
                    for kind in dict.fromkeys(run):
                        layers[kind, marked] += copies * run.count(kind)
            self._tallies[per_chunk] = tuple((kind, marked, count) for (kind, marked), count in layers.items())
        return self._tallies[per_chunk]

    def in_flight(self, micro_batches: int) -> tuple[Waiting, ...]:
        if micro_batches not in self._moments:
            self._moments[micro_batches] = in_flight(self, micro_batches)
        return self._moments[micro_batches]


@lru_cache(maxsize=4096)
def cut_stages(model: Model, profile: Profile, pp: int, vp: int = 1) -> tuple[int, ...]:
    """The number of layers in each chunk, as this trainer splits them. It is empty if there are too many chunks."""
    layers, chunks = model.total_layers, pp * vp
    if chunks > layers + CHUNKS_WITHOUT_LAYERS:
        return ()
    if _is_cut_by_work(model, profile):
        costs = [round(flops) for flops in model.flops_in_order(profile.multi_token_prediction)]
        sizes = balanced_runs(costs, chunks)
        if vp > 1 and not model.num_decoder_layers:  # stored encoder-decoder trials use the unadjusted split
            sizes = _evened_over_stages(costs, sizes, pp)
        return tuple(size - (index == 0) - (index == chunks - 1) for index, size in enumerate(sizes))
    if not profile.cuts_stages_by_cost:
        return split_layers(layers, chunks)
    # Each chunk gets an equal share of the work, and a layer goes to the chunk where it starts. The head's work is
    # measured in layers.
    work = layers + model.head_in_layers
    homes = Counter(int(layer * chunks / work) for layer in range(layers))
    return tuple(homes[chunk] for chunk in range(chunks))


def fewest_on_first_stage(model: Model, profile: Profile, pp: int) -> int:
    """The fewest layers that the first stage has at any VP. Only an even split guarantees any."""
    return 0 if _is_cut_by_work(model, profile) or profile.cuts_stages_by_cost else model.total_layers // pp


def plainer_cuts(model: Model, chunks: int) -> list[tuple[int, ...]]:
    """Fallback splits for trainers that need even stages.

    The first gives the encoder and the decoder their own equal chunks. The last splits all layers evenly.
    """
    if chunks > model.total_layers:
        return []
    if not model.num_decoder_layers:
        return [split_layers(model.total_layers, chunks)] * model.balances_stages
    encoder, decoder, flops = model.num_layers, model.num_decoder_layers, model.flops_in_order()
    shares = [share for share in range(1, chunks) if encoder % share == 0 and decoder % (chunks - share) == 0]
    work = sum(flops[: encoder + 1]), sum(flops[encoder + 1 :])
    shares.sort(key=lambda share: max(work[0] / share, work[1] / (chunks - share)))
    apart = [split_layers(encoder, share) + split_layers(decoder, chunks - share) for share in shares]
    return [*apart[:1], split_layers(model.total_layers, chunks)]


@lru_cache(maxsize=4096)
def split_layers(layers: int, chunks: int) -> tuple[int, ...]:
    """Splits layers evenly. The end chunks also hold the embedding and the head, so they get spare layers last."""
    each, spare = divmod(layers, chunks)
    takers = {*range(1, chunks - 1)[:spare], *([0] if spare == chunks - 1 > 0 else [])}
    return tuple(each + (index in takers) for index in range(chunks))


def balanced_runs(costs: Sequence[int], runs: int) -> list[int]:
    """Splits `costs` into `runs` non-empty runs and returns their lengths. The slowest run is as fast as possible."""
    sums = [0, *accumulate(costs)]

    def earliest_starts(limit: int) -> list[int]:
        """The earliest starts of the last 0, 1, 2, ... runs, if no run may cost more than `limit`."""
        return list(accumulate(range(runs), lambda end, _: bisect_left(sums, sums[end] - limit), initial=len(costs)))

    # The best limit equals the cost of some run, so each end of the bisection jumps to the nearest such cost.
    low = max(*costs, -(-sums[-1] // runs))
    limit = low + max(costs)
    while low < limit:
        spans = list(pairwise(earliest_starts((low + limit) // 2)))
        if spans[-1][1] == 0:
            limit = max(sums[end] - sums[start] for end, start in spans)
        else:
            low = min(sums[end] - sums[start - 1] for end, start in spans)
    cuts, earliest = [0], earliest_starts(limit)
    for left in reversed(range(runs)):
        done = sums[cuts[-1]]
        even = done + (sums[-1] - done) / (left + 1)
        latest = min(bisect_right(sums, done + limit) - 1, len(costs) - left)
        cuts.append(min(range(max(cuts[-1] + 1, earliest[left]), latest + 1), key=lambda cut: abs(sums[cut] - even)))
    return [end - start for start, end in pairwise(cuts)]


def _is_cut_by_work(model: Model, profile: Profile) -> bool:
    """Whether stages are balanced by FLOPs. An encoder-decoder's always are, since its two stacks differ so much."""
    return bool(model.num_decoder_layers) or (model.balances_stages and not profile.cuts_stages_by_cost)


def _evened_over_stages(costs: Sequence[int], sizes: list[int], pp: int) -> list[int]:
    """With interleaving, a stage has every pp-th run. This moves layers from the busiest stage to the idlest."""
    sums = [0, *accumulate(costs)]

    def weighed(sizes: list[int]) -> tuple[list[int], list[int]]:
        runs = [sums[end] - sums[start] for start, end in pairwise(accumulate(sizes, initial=0))]
        return runs, [sum(runs[stage::pp]) for stage in range(pp)]

    runs, loads = weighed(sizes)
    while givers := [run for run, size in enumerate(sizes) if size > 1]:
        moved, idlest = sizes.copy(), loads.index(min(loads))
        moved[max(givers, key=lambda run: (loads[run % pp], runs[run]))] -= 1
        moved[min(range(idlest, len(sizes), pp), key=runs.__getitem__)] += 1
        other_runs, other_loads = weighed(moved)
        if sorted(other_loads, reverse=True) >= sorted(loads, reverse=True):
            break
        sizes, runs, loads = moved, other_runs, other_loads
    return sizes


class Stages:
    """The stages of one split of a model."""

    def __init__(self, kinds: Kinds, layout: Layout) -> None:
        pp, starts = layout.pp, accumulate(layout.stage_layers, initial=0)
        shared: dict[Kinds, Kinds] = {}  # equal chunks are one object, which saves memory and comparisons
        chunks = tuple(shared.setdefault(run := kinds[start:end], run) for start, end in pairwise(starts))
        last, self.each = 0 if layout.is_v_shaped else pp - 1, list[Stage]()
        for number in range(pp):
            own = (chunks[number], chunks[-1 - number]) if layout.is_v_shaped else chunks[number::pp]
            self.each.append(Stage(number, own, number == 0, number == last, sum(map(len, own)), pp))
        self.whole = Stage(0, chunks, True, True, len(kinds), 1)
        self.distinct_chunks = tuple(shared)
        self.most_layers = max(stage.layers for stage in self.each)
        # Only these stages can be the slowest or need the most memory. A later stage with the same chunks cannot.
        distinct: dict[object, Stage] = {}
        for stage in self.each:
            distinct.setdefault((stage.chunks, stage.last), stage)
        self.distinct = tuple(distinct.values())


def in_flight(stage: Stage, micro_batches: int) -> tuple[Waiting, ...]:
    """The forward passes that await their backward pass, at each moment when memory can peak."""
    chunks, pp, vp = stage.chunks, stage.pp, len(stage.chunks)
    if vp == 1:
        return ((min(pp - stage.number, micro_batches),),)
    # Interleaved, a stage runs pp micro-batches through each chunk in turn: forwards in order, backwards in reverse.
    total = micro_batches * vp
    ahead = min((vp - 1) * pp + 2 * (pp - 1 - stage.number) + 1, total)
    if len(stage.chunk_counts) == 1:
        return ((ahead,),)
    waiting = dict.fromkeys(chunks, 0)
    for step in range(0, ahead, pp):
        waiting[chunks[step // pp % vp]] += min(pp, ahead - step)
    moments, swap = set[Waiting](), None
    end = min(total - ahead, vp * pp)  # the pattern repeats after one round of all chunks
    for done, turn in pairwise(sorted({*range(0, end, pp), *range(-ahead % pp, end, pp), end})):
        leaves, enters = chunks[vp - 1 - done // pp % vp], chunks[(done + ahead) // pp % vp]
        if (leaves, enters) != swap:  # memory changes linearly between such points
            moments.add(tuple(waiting.values()))
            swap = leaves, enters
        waiting[leaves] -= turn - done
        waiting[enters] += turn - done
    return tuple({*moments, tuple(waiting.values())})
