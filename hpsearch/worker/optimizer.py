"""Gradient clipping, loss scaling and AdamW over one rank's shards."""

import math
from collections.abc import Collection, Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from hpsearch.worker.chunk import local

LEARNING_RATE = 1e-4
MAX_GRADIENT_NORM = 1.0
_FIRST_LOSS_SCALE = 2.0**12


class Optimizer:
    """Works on local tensors, so one fused kernel serves parameters that live on different meshes."""

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        tied: Collection[nn.Parameter],
        stage_ranks: int,
        scale_loss: bool,
        experts: Collection[nn.Parameter] = (),
        ep: int = 1,
    ) -> None:
        """`experts` are the parameters that only every `ep`-th replica holds."""
        self._parameters, self._experts, self._ep = parameters, experts, ep
        self._shards = [local(parameter.detach()) for parameter in parameters]
        self._adamw = torch.optim.AdamW(self._shards, lr=LEARNING_RATE, fused=True)
        device = self._shards[0].device
        self._scale_loss = scale_loss
        self.loss_scale = torch.full((), _FIRST_LOSS_SCALE if scale_loss else 1.0, device=device)
        # An element that several ranks hold must count once in the global norm.
        holders = dict.fromkeys(map(id, tied), 2 * stage_ranks) | dict.fromkeys(map(id, experts), stage_ranks // ep)
        shares = [_shard_count(parameter) / holders.get(id(parameter), stage_ranks) for parameter in parameters]
        self._norm_shares = torch.tensor(shares, device=device)
        # Made now rather than in the first update, so that the first step already has the peak memory of every step.
        for shard in self._shards:
            self._adamw.state[shard] = {
                "step": torch.zeros((), device=device),
                "exp_avg": torch.zeros_like(shard),
                "exp_avg_sq": torch.zeros_like(shard),
            }

    @torch.no_grad()
    def step(self, micro_batches: int) -> torch.Tensor:
        """Applies the summed gradients unless they overflowed. Returns the norm of their mean, before clipping."""
        if self._experts and self._ep > 1:  # each expert served `ep` replicas, but was averaged only with its copies
            torch._foreach_div_([local(weight.grad) for weight in self._experts if weight.grad is not None], self._ep)
        gradients = []
        for parameter, shard in zip(self._parameters, self._shards, strict=True):
            # A model of no known family may have parameters that it does not use.
            shard.grad = torch.zeros_like(shard) if parameter.grad is None else local(parameter.grad)
            parameter.grad = None
            gradients.append(shard.grad)
        squares = (torch.stack(torch._foreach_norm(gradients)).square() * self._norm_shares).sum()
        dist.all_reduce(squares)
        scale = self.loss_scale * micro_batches
        norm = squares.sqrt() / scale
        overflowed = ~norm.isfinite()
        # As with GradScaler, the fused kernel divides by grad_scale and skips on found_inf, so the host never waits.
        self._adamw.grad_scale = scale * ((norm + 1e-6) / MAX_GRADIENT_NORM).clamp(min=1)  # type: ignore[attr-defined]
        self._adamw.found_inf = overflowed.float()  # type: ignore[attr-defined]
        self._adamw.step()
        self._adamw.zero_grad()
        if self._scale_loss:
            self.loss_scale.copy_(torch.where(overflowed, self.loss_scale / 4, self.loss_scale))
        return norm


def _shard_count(parameter: torch.Tensor) -> int:
    return math.prod(size for size, _ in shard_coordinates(parameter))


def shard_coordinates(parameter: torch.Tensor) -> list[tuple[int, int]]:
    """For each mesh dimension that splits a parameter, returns the number of pieces and the index of this rank's."""
    assert isinstance(parameter, DTensor)
    mesh = parameter.device_mesh
    splits = [dim for dim, placement in enumerate(parameter.placements) if not placement.is_replicate()]
    return [(mesh.size(dim), mesh.get_local_rank(dim)) for dim in splits]
