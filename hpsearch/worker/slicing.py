"""Times one rank's share of each piece of a model, on one device. It has no peers to wait for."""

import gc
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.parallel import loss_parallel

from hpsearch.core.protocol import RankReport, TrialSpec
from hpsearch.core.timing import Step, settled_median, time_steps
from hpsearch.core.trial import PieceTimes, Status
from hpsearch.worker.building import build_chunks
from hpsearch.worker.chunk import Span, local
from hpsearch.worker.devices import DTYPES, Cpu, Cuda, open_device
from hpsearch.worker.group import stand_in_for
from hpsearch.worker.optimizer import Optimizer
from hpsearch.worker.sharding import shard
from hpsearch.worker.weights import materialize

_PASSES = 2  # passes between two synchronisations, so that the host can run ahead as in a real step


class _Timing(NamedTuple):
    parameters: int
    micro_batch: float
    handling: float  # once a step: casting the weights, and copying the gradients out
    update: float


def measure_slice(spec: TrialSpec, on_progress: Callable[[], None]) -> RankReport:
    """Builds the pieces one at a time, so that they fit on one device for any model that can be trained."""
    host = open_device(spec.device)
    host.limit_memory(spec.memory_bytes)
    stand_in_for(0, spec.layout)
    mesh = init_device_mesh(host.device.type, (1, spec.layout.ep, spec.layout.tp), mesh_dim_names=("dp", "ep", "tp"))
    (most_layers,) = spec.layout.stage_layers
    kinds = spec.model.layer_kinds
    runs = [_first_run(kinds, kind, most_layers) for kind in range(max(kinds) + 1)]
    # The pieces share the time, and each round of a piece runs more passes than the one that it reports.
    budget = replace(spec.budget, max_seconds=spec.budget.max_seconds / (2 + 2 * len(runs)) / (_PASSES + 3))

    def timed(span: Span, checkpointed: bool = False) -> _Timing:
        layout = replace(spec.layout, act_ckpt_layers=checkpointed * len(span.layers))
        gc.collect()  # FSDP's reference cycles would keep the previous piece alive
        with loss_parallel() if layout.tp > 1 else nullcontext():
            return _time_chunk(replace(spec, layout=layout, budget=budget), span, mesh, host, on_progress)

    def timed_layers(run: range) -> tuple[_Timing, tuple[float, float]]:
        plain, checkpointed = (timed(Span(1, run, first=False, last=False), marked) for marked in (False, True))
        return plain, (plain.micro_batch / len(run), max(checkpointed.micro_batch, plain.micro_batch) / len(run))

    with host.watching_sensors():
        embedding = timed(Span(0, range(0), first=True, last=False))
        (plain, seconds), *others = map(timed_layers, runs)
        head = timed(Span(2, range(0), first=False, last=True))
    pieces = PieceTimes(
        embedding=embedding.micro_batch,
        layer=seconds[0],
        checkpointed_layer=seconds[1],
        other_layers=tuple(pair for _, pair in others),
        head=head.micro_batch,
        handling_per_parameter=plain.handling / plain.parameters,
        update_per_parameter=plain.update / plain.parameters,
    )
    _, ep, tp = mesh.shape
    return RankReport(status=Status.OK, layout=replace(spec.layout, tp=tp, ep=ep), pieces=pieces, gpu=host.readings())


def _first_run(kinds: tuple[int, ...], kind: int, most: int) -> range:
    """Returns the first run of consecutive layers of one kind, at most `most` long."""
    start = kinds.index(kind)
    return range(start, start + len(list(takewhile(kind.__eq__, kinds[start : start + most]))))


def _time_chunk(
    spec: TrialSpec, span: Span, mesh: DeviceMesh, host: Cpu | Cuda, on_progress: Callable[[], None]
) -> _Timing:
    model, layout, device, dtype = spec.model, spec.layout, host.device, DTYPES[spec.precision]
    (chunk,) = build_chunks(spec, [span], device)
    shard(chunk, mesh, mesh)
    materialize(chunk, device)
    hidden = torch.randn(chunk.boundary_shape, dtype=dtype, device=device)
    assert isinstance(chunk, FSDPModule)
    parameters = list(chunk.parameters())
    optimizer = Optimizer(parameters, tied=[], stage_ranks=layout.tp, scale_loss=False)
    tokens, labels = (torch.randint(model.vocab_size, (layout.mbs, model.lengths[at]), device=device) for at in (0, -1))

    def run(passes: int, ends_step: bool) -> None:
        chunk.set_requires_gradient_sync(ends_step)
        chunk.set_reshard_after_backward(ends_step)
        for _ in range(passes):
            output = chunk(tokens if span.first else hidden.detach().requires_grad_(), labels=labels)
            output.backward(hidden if output.ndim else None)

    def seconds(work: Callable[[], object]) -> float:
        host.synchronize()
        start = time.perf_counter()
        work()
        host.synchronize()
        return time.perf_counter() - start

    handling: list[Step] = []
    updates: list[Step] = []

    def step() -> Step:
        on_progress()
        first = seconds(lambda: run(1, ends_step=False))
        steady = seconds(lambda: run(_PASSES, ends_step=False)) / _PASSES
        handling.append(Step(first + seconds(lambda: run(1, ends_step=True)) - 2 * steady))
        for parameter in parameters:  # torch 2.11's stand-in reduce-scatter leaves garbage, on which AdamW skips
            if parameter.grad is not None:
                local(parameter.grad).detach().fill_(1e-3)
        updates.append(Step(seconds(lambda: optimizer.step(_PASSES + 2))))
        return Step(steady)

    steady = settled_median(time_steps(step, spec.budget))
    held = sum(local(parameter).numel() for parameter in parameters)
    return _Timing(held, steady, max(settled_median(handling), 0), settled_median(updates))
