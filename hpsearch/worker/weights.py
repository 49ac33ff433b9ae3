"""Allocates a chunk's weights and gives them their initial values."""

import zlib
from collections.abc import Callable

import torch

from hpsearch.models.blocks import Norm
from hpsearch.worker.chunk import Chunk, local
from hpsearch.worker.optimizer import shard_coordinates

WEIGHT_STD = 0.02


@torch.no_grad()
def materialize(
    chunk: Chunk,
    device: torch.device,
    position: Callable[[str, torch.Tensor], object] = lambda name, parameter: shard_coordinates(parameter),
) -> None:
    """Seeds by name and position, so that every copy of a shard starts equal without any being sent."""
    buffers = dict(chunk.named_buffers())
    chunk.to_empty(device=device)
    for name, values in buffers.items():
        chunk.get_buffer(name).copy_(values)
    tied = [table.weight for table in chunk.tables] if chunk.spec.model.tied_embeddings else []
    centered = any(isinstance(block, Norm) and block.zero_centered for block in chunk.spec.model.layer_blocks)
    for name, parameter in chunk.named_parameters():
        shard = local(parameter)
        if parameter.ndim > 1:
            twin = "tied" if any(parameter is table for table in tied) else name
            seed = zlib.crc32(f"{twin}{position(name, parameter)}".encode())
            shard.normal_(std=WEIGHT_STD, generator=torch.Generator(device).manual_seed(seed))
        else:
            is_offset = centered and type(chunk.get_submodule(name.rpartition(".")[0])).__name__.endswith("RMSNorm")
            shard.fill_(0.0 if is_offset or name.endswith("bias") else 1.0)  # such a norm scales by 1 + its weight
