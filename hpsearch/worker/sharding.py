"""Applies expert and tensor parallelism, checkpointing and data parallelism to a chunk that has no memory yet."""

import math
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import nn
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

from hpsearch.worker.chunk import Chunk, local
from hpsearch.worker.devices import DTYPES
from hpsearch.worker.experts import Mixture, summand


def shard(chunk: Chunk, mesh: DeviceMesh, experts_mesh: DeviceMesh) -> None:
    """Both meshes have the dimensions "dp" and "tp". Under EP, the experts' mesh also has "ep", and a shorter "dp"."""
    spec, layout = chunk.spec, chunk.spec.layout
    shared_out = mixtures_of(chunk) if layout.ep > 1 else []
    for mixture in shared_out:
        mixture.share_out(experts_mesh["ep"])
    if layout.tp > 1:
        _split_tensors(chunk, mesh["tp"], experts_mesh["tp"])
    if spec.model.tied_embeddings and len(chunk.tables) == 2:
        embedding, head = chunk.tables
        head.weight = embedding.weight  # tied only now, since sharding replaces parameters and so unties them
    for path in list(chunk.layer_paths.values())[: layout.act_ckpt_layers]:
        chunk.set_submodule(path, checkpoint_wrapper(chunk.get_submodule(path), preserve_rng_state=False))
    if spec.compile:
        for layer in chunk.layers:  # one compilation serves all that are alike
            layer.compile()
    for mixture in shared_out:
        _split_data(mixture.experts, experts_mesh["dp"], chunk)
    # Tied tables must share a unit, so they stay with the chunk itself.
    for unit in (*chunk.layers, *([] if spec.model.tied_embeddings else chunk.tables), chunk):
        _split_data(unit, mesh["dp"], chunk)


def mixtures_of(chunk: Chunk) -> list[Mixture]:
    return [module for module in chunk.modules() if isinstance(module, Mixture)]


def _split_tensors(chunk: Chunk, mesh: DeviceMesh, experts_mesh: DeviceMesh) -> None:
    layout, paths = chunk.spec.layout, chunk.paths
    between_blocks: Placement = Shard(0) if layout.sequence_parallel else Replicate()

    def apply(modules: list[nn.Module], style: Callable[[], ParallelStyle]) -> None:
        for module in modules:
            parallelize_module(module, mesh, style(), src_data_rank=None)

    def in_layers(patterns: tuple[str, ...]) -> list[nn.Module]:
        named = (pair for layer in chunk.layers for pair in layer.named_modules())
        return [module for name, module in named if any(fnmatchcase(name, pattern) for pattern in patterns)]

    for path in filter(None, [paths.embedding, paths.positions] * chunk.span.first):
        chunk.set_submodule(path, _ShardedTable(chunk.get_submodule(path), mesh, between_blocks))
    apply([chunk.get_submodule(path) for path in chunk.by_head_paths()], ColwiseParallel)
    for block in in_layers(paths.blocks):
        block.register_forward_pre_hook(partial(_gather_inputs, mesh, between_blocks, layout.mbs), with_kwargs=True)
    for row in in_layers(paths.rows):
        row.register_forward_pre_hook(lambda module, args: args[0].flatten(0, 1))
    apply(in_layers(paths.columns), ColwiseParallel)
    if paths.to_latents:
        _split_latent_attention(in_layers(("self_attn",)), in_layers(paths.latent_columns), mesh)
    apply(in_layers(paths.rows), partial(RowwiseParallel, output_layouts=between_blocks))
    for mixture in mixtures_of(chunk):
        mixture.split_tensors(mesh, experts_mesh, between_blocks)
    # Every rank has these modules' weights and applies them to its own rows, so their gradients must be summed.
    on_own_rows = in_layers((*paths.head_norms, *paths.to_latents))
    if layout.sequence_parallel:
        on_own_rows += [*in_layers(paths.norms), *map(chunk.get_submodule, chunk.tokenwise_paths)]
    apply(on_own_rows, partial(SequenceParallel, sequence_dim=0, use_local_output=True))
    if chunk.span.last:  # the logits stay sharded by vocabulary, for loss_parallel
        apply(chunk.tables[-1:], partial(ColwiseParallel, input_layouts=between_blocks, use_local_output=False))


def _split_latent_attention(blocks: list[nn.Module], columns: list[Any], mesh: DeviceMesh) -> None:
    """Each rank works out the latents for its own heads, so all gradients up to the block's input are partial sums."""
    for block in blocks:
        block.register_forward_pre_hook(lambda module, args: (summand(args[0]), *args[1:]))
    for column in columns:
        column.weight = nn.Parameter(distribute_tensor(column.weight, mesh, [Shard(0)], src_data_rank=None))
        column.forward = partial(_own_columns, column)


def _own_columns(column: nn.Linear, latents: torch.Tensor) -> torch.Tensor:
    return nn.functional.linear(latents, local(column.weight))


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


def _gather_inputs(
    mesh: DeviceMesh, placement: Placement, mbs: int, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Replicates a block's inputs once, so that its projections share one collective in each direction."""

    def gathered(rows: torch.Tensor) -> torch.Tensor:
        whole = DTensor.from_local(rows, mesh, [placement], run_check=False).redistribute(placements=[Replicate()])
        return whole.view(mbs, -1, rows.shape[-1])

    if kwargs.get("key_value_states") is not None:  # the encoder's output, in cross-attention
        kwargs["key_value_states"] = gathered(kwargs["key_value_states"])
    return (gathered(args[0] if args else kwargs.pop("hidden_states")), *args[1:]), kwargs


def _split_data(unit: nn.Module, mesh: DeviceMesh, chunk: Chunk) -> None:
    """Wraps a unit in FSDP. Even a single replica is wrapped, since the wrapper casts the fp32 master weights."""
    dtype, zero_stage = DTYPES[chunk.spec.precision], chunk.spec.layout.zero_stage
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    if zero_stage == 0:
        from torch.distributed._composable.replicate_with_fsdp import replicate  # private, so only where it is needed

        replicate(unit, mesh=mesh, mp_policy=policy)
    else:
        # The backward pass needs these first, so they stay gathered.
        needed_first = [chunk, *chunk.tables[-1:] * chunk.span.last]
        reshard = zero_stage == 3 and unit not in needed_first
        placement = partial(_without_padding, mesh.size())
        fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard, shard_placement_fn=placement)


def _without_padding(ranks: int, weight: nn.Parameter) -> Shard:
    """Picks the dimension to shard.

    transformers stacks a layer's experts in one weight, and an uneven split would pad it.
    """
    return Shard(1 if weight.ndim == 3 and len(weight) % ranks and weight.shape[1] % ranks == 0 else 0)
