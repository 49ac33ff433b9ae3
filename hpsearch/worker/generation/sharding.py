"""Tensor parallelism on plain tensors. For a single token, DTensor's dispatch would take longer than the work."""

import math
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hpsearch.worker.chunk import Chunk
from hpsearch.worker.experts import Mixture

_KEYS_AND_VALUES = "*.[kv]_proj"


class Share(NamedTuple):
    """Which piece of a module's weight a rank has."""

    dim: int
    number: int


def split_tensors(chunk: Chunk, group: dist.ProcessGroup) -> dict[str, Share]:
    """Shrinks the modules of a chunk on the meta device to this rank's share, and returns each share by module name."""
    tp, rank, model, paths = group.size(), group.rank(), chunk.spec.model, chunk.paths
    shares: dict[str, Share] = {}

    def narrow(path: str, dim: int, parts: int = tp) -> nn.Module:
        module = chunk.get_submodule(path)
        shape = list(module.get_parameter("weight").shape)
        shape[dim] = math.ceil(shape[dim] / parts)
        module.weight = nn.Parameter(torch.empty(shape, device="meta"))
        if getattr(module, "bias", None) is not None:  # where outputs are summed, only one rank adds the bias
            module.register_parameter(
                "bias", None if dim and rank else nn.Parameter(torch.empty(shape[0], device="meta"))
            )
        shares[path] = Share(dim, rank * parts // tp)
        return module

    def summed(module: nn.Module, args: Any, output: Tensor) -> None:
        dist.all_reduce(output, group=group)

    def gathered(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        parts = [torch.empty_like(output) for _ in range(tp)]
        dist.all_gather(parts, output, group=group)
        return torch.cat(parts, dim=-1)[..., : model.vocab_size]

    for layer in chunk.layer_paths.values():
        for name, module in list(chunk.get_submodule(layer).named_modules()):
            matches, path = partial(fnmatchcase, name), f"{layer}.{name}"
            if any(map(matches, paths.columns)):  # ranks beyond the KV heads hold copies
                narrow(path, 0, min(tp, model.num_kv_heads) if matches(_KEYS_AND_VALUES) else tp)
            elif any(map(matches, paths.rows)):
                narrow(path, 1).register_forward_hook(summed)
            elif isinstance(module, Mixture):
                module.register_forward_hook(summed)
            elif matches("*experts.*_proj"):  # includes the shared experts, whose output is in the same sum
                narrow(path, int(name.endswith("down_proj")))
    for path in chunk.by_head_paths():
        narrow(path, 1)
    if chunk.span.first:
        rows = narrow(paths.embedding, 0).get_parameter("weight")
        chunk.set_submodule(paths.embedding, _Rows(rows, group))
    if chunk.span.last:
        narrow(paths.head, 0).register_forward_hook(gathered)
    return shares


class _Rows(nn.Module):
    """A rank's rows of the embedding."""

    def __init__(self, weight: nn.Parameter, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.weight, self._group = weight, group

    def forward(self, tokens: Tensor) -> Tensor:
        rows = len(self.weight)
        found = nn.functional.embedding(tokens % rows, self.weight)
        found *= (tokens // rows == self._group.rank()).unsqueeze(-1)
        dist.all_reduce(found, group=self._group)
        return found
