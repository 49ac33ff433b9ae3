"""Cutting a model into pipeline stages, and what each stage holds while the schedule runs."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

from hpsearch.core.job import ModelSpec
from hpsearch.core.layout import Layout
from hpsearch.core.trainer import Trainer
from hpsearch.models import architecture_of

CHUNKS_WITHOUT_LAYERS = 2  # the embedding and the head can each fill one


@dataclass(frozen=True)
class Stage:
    number: int
    chunks: tuple[int, ...]
    first: bool
    last: bool
    layers: int
    sizes: tuple[tuple[int, int], ...]  # layers in a chunk, and how many of its chunks have that many

    def checkpointed(self, per_chunk: int) -> int:
        return sum(count * min(size, per_chunk) for size, count in self.sizes)


def cut_stages(model: ModelSpec, trainer: Trainer, chunks: int) -> tuple[int, ...]:
    """The layers in each chunk, as this trainer cuts them. Empty if there are too many chunks to cut at all."""
    if chunks > model.num_layers + CHUNKS_WITHOUT_LAYERS:
        return ()
    if not trainer.cuts_stages_by_cost:
        return split_layers(model.num_layers, chunks)
    # A layer goes to the chunk in whose equal share of the work it begins. The head counts as its size in layers.
    work = model.num_layers + architecture_of(model).head_in_layers
    homes = Counter(int(layer * chunks / work) for layer in range(model.num_layers))
    return tuple(homes[chunk] for chunk in range(chunks))


@lru_cache(maxsize=4096)
def split_layers(layers: int, chunks: int) -> tuple[int, ...]:
    """As evenly as can be. The ends, which also hold the embedding and the head, are the last to get a spare layer."""
    each, spare = divmod(layers, chunks)
    takers = {*range(1, chunks - 1)[:spare], *([0] if spare == chunks - 1 > 0 else [])}
    return tuple(each + (index in takers) for index in range(chunks))


def stage_of(layout: Layout, number: int) -> Stage:
    return _stage(layout.chunks_of(number), number, layout.pp)


def distinct_stages(layout: Layout) -> tuple[Stage, ...]:
    """The stages that can be the slowest or the fullest: a later one with the same chunks is neither."""
    return _distinct_stages(layout.stage_layers, layout.pp)


@lru_cache(maxsize=4096)
def _distinct_stages(stage_layers: tuple[int, ...], pp: int) -> tuple[Stage, ...]:
    stages: dict[object, Stage] = {}
    for number in range(pp):
        stage = _stage(stage_layers[number::pp], number, pp)
        stages.setdefault((stage.chunks, stage.last), stage)
    return tuple(stages.values())


def _stage(chunks: tuple[int, ...], number: int, pp: int) -> Stage:
    return Stage(number, chunks, number == 0, number == pp - 1, sum(chunks), tuple(Counter(chunks).items()))


@lru_cache(maxsize=65536)
def in_flight(chunks: tuple[int, ...], stage: int, pp: int, micro_batches: int) -> tuple[tuple[int, int], ...]:
    """The most forward passes that await their backward pass on a stage: each chunk size, and how many of it."""
    vp = len(chunks)
    if vp == 1:
        return ((chunks[0], min(pp - stage, micro_batches)),)
    # Interleaved, a stage runs pp micro-batches through each chunk in turn: forwards in order, backwards in reverse.
    total = micro_batches * vp
    ahead = min((vp - 1) * pp + 2 * (pp - 1 - stage) + 1, total)
    if len(set(chunks)) == 1:
        return ((chunks[0], ahead),)
    waiting = Counter(chunks[step // pp % vp] for step in range(ahead))
    layers = most = sum(size * count for size, count in waiting.items())
    fullest = tuple(waiting.items())
    for done in range(min(total - ahead, vp * pp)):  # the pattern repeats after one round of all chunks
        leaves, enters = chunks[vp - 1 - done // pp % vp], chunks[(done + ahead) // pp % vp]
        waiting[leaves] -= 1
        waiting[enters] += 1
        layers += enters - leaves
        if layers > most:
            most, fullest = layers, tuple(waiting.items())
    return fullest
