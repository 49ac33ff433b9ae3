"""Applies tensor parallelism, checkpointing and data parallelism to a chunk that has no memory yet."""

import math
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from hpsearch.core.job import ModelSpec
from hpsearch.core.layout import Layout
from hpsearch.core.protocol import TrialSpec
from hpsearch.worker.chunk import Chunk, local
from hpsearch.worker.devices import DTYPES
from hpsearch.worker.families.parts import LayerPlan


def shard(chunk: Chunk, plan: LayerPlan, spec: TrialSpec, mesh: DeviceMesh) -> None:
    layout, tied = spec.layout, spec.model.tied_embeddings
    if layout.tp > 1:
        _split_tensors(chunk, plan, mesh["tp"], layout)
    if tied and chunk.embedding is not None and chunk.head is not None:
        chunk.head.weight = chunk.embedding.weight  # only now: sharding replaces parameters, which unties them
    for number in list(chunk.layers)[: layout.act_ckpt_layers]:
        chunk.layers[number] = checkpoint_wrapper(chunk.layers[number], preserve_rng_state=False)
    if spec.compile:
        for layer in chunk.layers.values():  # they are all alike, so one compilation serves them all
            layer.compile()
    _split_data(chunk, mesh["dp"], layout.zero_stage, DTYPES[spec.precision], tied)


def boundary_shape(model: ModelSpec, layout: Layout) -> tuple[int, ...]:
    """Of what one rank passes from layer to layer."""
    if layout.tp == 1:
        return layout.mbs, model.seq_length, model.hidden_size
    return layout.mbs * model.seq_length // (layout.tp if layout.sequence_parallel else 1), model.hidden_size


def _split_tensors(chunk: Chunk, plan: LayerPlan, mesh: DeviceMesh, layout: Layout) -> None:
    """Between blocks, tokens are rows of one matrix. Collectives split that without the copies that a batch needs."""
    between_blocks: Placement = Shard(0) if layout.sequence_parallel else Replicate()

    def apply(module: nn.Module | None, style: ParallelStyle | dict[str, ParallelStyle]) -> None:
        if module is not None:
            parallelize_module(module, mesh, style, src_data_rank=None)

    if chunk.embedding is not None:
        chunk.embedding = _ShardedTable(chunk.embedding, mesh, between_blocks)
    if chunk.positions is not None:
        chunk.positions = _ShardedTable(chunk.positions, mesh, between_blocks)
    for layer in chunk.layers.values():
        for name in plan.blocks:
            gather = partial(_gather_input, mesh, between_blocks, layout.mbs)
            layer.get_submodule(name).register_forward_pre_hook(gather, with_kwargs=True)
        for name in plan.rows:
            layer.get_submodule(name).register_forward_pre_hook(lambda module, args: args[0].flatten(0, 1))
        apply(layer, {name: ColwiseParallel() for name in plan.columns})
        apply(layer, {name: RowwiseParallel(output_layouts=between_blocks) for name in plan.rows})
        if layout.sequence_parallel:
            apply(layer, {name: SequenceParallel(sequence_dim=0) for name in plan.norms})
    if layout.sequence_parallel:
        apply(chunk.norm, SequenceParallel(sequence_dim=0))
    # The logits stay sharded by vocabulary, for loss_parallel.
    apply(chunk.head, ColwiseParallel(input_layouts=between_blocks, use_local_output=False))


class _ShardedTable(nn.Module):
    """An embedding split by rows. torch's RowwiseParallel would form the whole table's gradient on every rank."""

    def __init__(self, table: nn.Module, mesh: DeviceMesh, output: Placement) -> None:
        super().__init__()
        whole = table.get_parameter("weight")
        self.weight = nn.Parameter(distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None))
        self._first_row = mesh.get_local_rank() * math.ceil(len(whole) / mesh.size())
        self._mesh, self._output = mesh, output

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        rows, ids = local(self.weight), ids.flatten() - self._first_row
        elsewhere = (ids < 0) | (ids >= len(rows))
        found = nn.functional.embedding(ids.masked_fill(elsewhere, 0), rows).masked_fill(elsewhere.unsqueeze(-1), 0)
        parts = DTensor.from_local(found, self._mesh, [Partial()], run_check=False)
        return parts.redistribute(placements=[self._output]).to_local()


def _gather_input(
    mesh: DeviceMesh, placement: Placement, mbs: int, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Replicates a block's input once, so that its projections share one collective in each direction."""
    hidden = args[0] if args else kwargs.pop("hidden_states")
    if not isinstance(hidden, DTensor):
        hidden = DTensor.from_local(hidden, mesh, [placement], run_check=False)
    return (hidden.redistribute(placements=[Replicate()]).view(mbs, -1, hidden.shape[-1]), *args[1:]), kwargs


def _split_data(chunk: Chunk, mesh: DeviceMesh, zero_stage: int, dtype: torch.dtype, tied: bool) -> None:
    """Even a lone replica is wrapped: the wrapper is what computes in `dtype` over fp32 master weights."""
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    # Tied tables must share a unit, so they stay with the chunk itself.
    tables = [] if tied else [table for table in (chunk.embedding, chunk.head) if table is not None]
    for unit in (*chunk.layers.values(), *tables, chunk):
        if zero_stage == 0:
            replicate(unit, mesh=mesh, mp_policy=policy)
        else:
            # What the backward pass needs first is not worth freeing.
            reshard = zero_stage == 3 and unit is not chunk and unit is not chunk.head
            fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
