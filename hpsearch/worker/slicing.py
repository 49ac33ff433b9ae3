"""Times one rank's share of each piece of a model, on one device. It has no peers to wait for."""

import gc
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.parallel import loss_parallel

from hpsearch.core.protocol import RankReport, TrialSpec
from hpsearch.core.timing import Step, settled_median, time_steps
from hpsearch.core.trial import PieceTimes, Status
from hpsearch.worker.chunk import Chunk, local
from hpsearch.worker.devices import DTYPES, Cpu, Cuda, open_device
from hpsearch.worker.families import build_parts
from hpsearch.worker.group import stand_in_for
from hpsearch.worker.optimizer import Optimizer
from hpsearch.worker.sharding import boundary_shape, shard
from hpsearch.worker.weights import materialize

_PASSES = 2  # between two synchronisations, so that the host can run ahead as it does in a real step


class _Timing(NamedTuple):
    parameters: int
    micro_batch: float
    handling: float  # once a step: casting the weights, and copying the gradients out
    update: float


def measure_slice(spec: TrialSpec, on_progress: Callable[[], None]) -> RankReport:
    """The pieces are built one at a time, so the slice of any model that can be trained fits."""
    host = open_device(spec.device)
    host.limit_memory(spec.memory_bytes)
    stand_in_for(0, spec.layout)
    mesh = init_device_mesh(host.device.type, (1, spec.layout.tp), mesh_dim_names=("dp", "tp"))
    (layers,) = spec.layout.stage_layers
    # Four pieces share the time, and each round of a piece runs more passes than the one that it reports.
    budget = replace(spec.budget, max_seconds=spec.budget.max_seconds / 4 / (_PASSES + 3))

    def timed(index: int, checkpointed: int = 0) -> _Timing:
        layout = replace(spec.layout, stage_layers=(0, layers, 0), act_ckpt_layers=checkpointed)
        piece = replace(spec, layout=layout, budget=budget, model=replace(spec.model, num_layers=layers))
        gc.collect()  # FSDP's cycles would keep the previous piece
        with loss_parallel() if layout.tp > 1 else nullcontext():
            return _time_chunk(piece, index, mesh, host, on_progress)

    with host.watching_sensors():
        embedding, plain, checkpointed, head = timed(0), timed(1), timed(1, checkpointed=layers), timed(2)
    pieces = PieceTimes(
        embedding=embedding.micro_batch,
        layer=plain.micro_batch / layers,
        checkpointed_layer=max(checkpointed.micro_batch, plain.micro_batch) / layers,
        head=head.micro_batch,
        handling_per_parameter=plain.handling / plain.parameters,
        update_per_parameter=plain.update / plain.parameters,
    )
    return RankReport(
        status=Status.OK, layout=replace(spec.layout, tp=mesh.size(1)), pieces=pieces, gpu=host.readings()
    )


def _time_chunk(
    spec: TrialSpec, index: int, mesh: DeviceMesh, host: Cpu | Cuda, on_progress: Callable[[], None]
) -> _Timing:
    model, layout, device, dtype = spec.model, spec.layout, host.device, DTYPES[spec.precision]
    with torch.device("meta"):
        parts = build_parts(spec)
    chunk = Chunk(parts, layout, index, device)
    shard(chunk, parts.plan, spec, mesh)
    materialize(chunk, device, model.tied_embeddings)
    assert isinstance(chunk, FSDPModule)
    parameters = list(chunk.parameters())
    optimizer = Optimizer(parameters, tied=[], stage_ranks=layout.tp, scale_loss=False)
    tokens = torch.randint(model.vocab_size, (layout.mbs, model.seq_length), device=device)
    hidden = torch.randn(boundary_shape(model, layout), dtype=dtype, device=device)

    def run(passes: int, ends_step: bool) -> None:
        chunk.set_requires_gradient_sync(ends_step)
        chunk.set_reshard_after_backward(ends_step)
        for _ in range(passes):
            output = chunk(hidden.detach().requires_grad_() if index else tokens, labels=tokens)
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
        updates.append(Step(seconds(lambda: optimizer.step(_PASSES + 2))))
        return Step(steady)

    steady = settled_median(time_steps(step, spec.budget))
    held = sum(local(parameter).numel() for parameter in parameters)
    return _Timing(held, steady, max(settled_median(handling), 0), settled_median(updates))
