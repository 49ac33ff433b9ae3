"""A mixture of experts that can be spread over ranks. It drops no tokens."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor
from torch.nn import functional
from transformers.activations import ACT2FN

from hpsearch.models.blocks import Experts, Mlp
from hpsearch.worker.chunk import local


class Mixture(nn.Module):
    """With `even`, tokens go to the experts in turn, so that timings are those of a well-trained router."""

    def __init__(self, block: Experts, activation: str, even: bool) -> None:
        super().__init__()
        self.gate = nn.Linear(block.hidden, block.count, bias=False)
        self.experts = Bank([_Expert(block, activation) for _ in range(block.count)])
        self.shared_experts = _Expert(shared, activation) if (shared := block.shared) else None
        self._router = block.router
        self._count, self._per_token, self._even = block.count, block.per_token, even
        self._group: dist.ProcessGroup | None = None
        self._output: Placement = Replicate()

    @property
    def ranks(self) -> int:
        """The number of ranks that the experts are spread over."""
        return self._count // len(self.experts)

    def share_out(self, mesh: DeviceMesh) -> None:
        held = self._count // mesh.size()
        for number in range(self._count):
            if number // held != mesh.get_local_rank():
                delattr(self.experts, str(number))
        self._group = mesh.get_group()

    def split_tensors(self, mesh: DeviceMesh, experts_mesh: DeviceMesh, output: Placement) -> None:
        """Each TP rank sends all tokens through its part of each expert: outputs and gradients are partial sums."""
        self._output = output
        _distribute(self.gate, mesh, Replicate())
        for name, projection in self.named_modules():
            if name.endswith("_proj") and isinstance(projection, nn.Linear):
                own = experts_mesh if name.startswith("experts") else mesh
                _distribute(projection, own, Shard(1 if name.endswith("down_proj") else 0))

    def forward(self, hidden: Tensor) -> Tensor:
        tokens = summand(hidden).flatten(0, -2)
        weights, chosen = self._route(tokens)
        order = chosen.argsort(stable=True)
        sent, arriving = self._counts(chosen)
        received = [sum(counts) for counts in arriving]
        rows = self._exchange(tokens.index_select(0, order // self._per_token), sent, received)
        rows = self._exchange(self.experts(rows, arriving), received, sent)
        rows = rows.index_select(0, order.argsort()).view(len(tokens), self._per_token, -1)
        mixed = (rows * weights.to(rows.dtype).unsqueeze(-1)).sum(dim=1)
        if self.shared_experts:
            mixed = mixed + self.shared_experts(tokens)
        if not isinstance(hidden, DTensor):
            return mixed.view_as(hidden)
        parts = DTensor.from_local(mixed, hidden.device_mesh, [Partial()], run_check=False)
        return parts.redistribute(placements=[self._output]).to_local()

    def _route(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each token's weights for its experts, and all tokens' experts in one flat tensor."""
        router, gate = self._router, summand(self.gate.weight)
        logits = functional.linear(*(part.float() if router.in_fp32 else part for part in (tokens, gate))).float()
        scores = logits.sigmoid() if router.score == "sigmoid" else logits.softmax(dim=-1)
        chosen = self._within_best_groups(scores.detach()).topk(self._per_token).indices
        weights = scores.gather(1, chosen)
        if router.normalized:
            weights = weights / weights.sum(dim=-1, keepdim=True)
        if self._even:
            chosen = torch.arange(chosen.numel(), device=chosen.device) % self._count
        return weights if router.scale == 1 else weights * router.scale, chosen.flatten()

    def _within_best_groups(self, scores: Tensor) -> Tensor:
        """Zeroes the scores outside the best groups.

        A group is ranked by its two best experts under a sigmoid, and otherwise by its best. No balancing bias is kept.
        """
        router = self._router
        if router.groups == 1:
            return scores
        grouped = scores.view(len(scores), router.groups, -1)
        merit = grouped.topk(2 if router.score == "sigmoid" else 1).values.sum(dim=-1)
        reached = torch.zeros_like(merit).scatter_(1, merit.topk(router.groups_per_token).indices, 1)
        return (grouped * reached.unsqueeze(-1)).flatten(1)

    def _counts(self, chosen: Tensor) -> tuple[list[int], list[list[int]]]:
        """Returns the row counts to send to each rank, and to receive from each rank for each expert.

        The host waits for them.
        """
        if dist.get_backend() == "fake":  # a trace has no values to count, and a slice no peers
            each, spare = divmod(len(chosen), self._count)
            own = [each + (number < spare) for number in range(len(self.experts))]
            return [sum(own)] * self.ranks, [own] * self.ranks
        counts = chosen.new_zeros(self._count).index_add_(0, chosen, torch.ones_like(chosen))
        arriving = self._exchange(counts, None, None)
        leaving, coming = torch.stack([counts, arriving]).view(2, self.ranks, -1).tolist()
        return [sum(row) for row in leaving], coming

    def _exchange(self, rows: Tensor, sent: list[int] | None, received: list[int] | None) -> Tensor:
        if self._group is None:
            return rows
        # In torch 2.10, the plain all_to_all_single silently passes no gradient back.
        arriving = collectives.all_to_all_single_autograd(rows, received, sent, self._group)
        arrived: Tensor = collectives.wait_tensor(arriving)
        return arrived


class Bank(nn.Module):
    """The experts that one rank holds. Rows are ordered by sending rank, and then by expert."""

    def __init__(self, experts: list[nn.Module]) -> None:
        super().__init__()  # not a ModuleDict, which torch 2.10 refuses to replicate
        for number, expert in enumerate(experts):
            self.add_module(str(number), expert)

    def __len__(self) -> int:
        return len(self._modules)

    def forward(self, rows: Tensor, counts: list[list[int]]) -> Tensor:
        pieces, outputs = rows.split([count for sender in counts for count in sender]), []
        for number, expert in enumerate(self.children()):
            own = pieces[number :: len(self)]
            outputs.append(expert(torch.cat(own) if len(own) > 1 else own[0]).split([len(piece) for piece in own]))
        return torch.cat([piece for for_sender in zip(*outputs, strict=True) for piece in for_sender])


class _Expert(nn.Module):
    def __init__(self, block: Mlp, activation: str) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(block.hidden, block.width, bias=False)
        self.up_proj = nn.Linear(block.hidden, block.width, bias=False)
        self.down_proj = nn.Linear(block.width, block.hidden, bias=False)
        self.activation = ACT2FN[activation]

    def forward(self, rows: Tensor) -> Tensor:
        gate, up, down = (local(part.weight) for part in (self.gate_proj, self.up_proj, self.down_proj))
        return functional.linear(self.activation(functional.linear(rows, gate)) * functional.linear(rows, up), down)


def _distribute(projection: nn.Linear, mesh: DeviceMesh, placement: Placement) -> None:
    projection.weight = nn.Parameter(distribute_tensor(projection.weight, mesh, [placement], src_data_rank=None))


def summand(tensor: Tensor) -> Tensor:
    """Returns a replicated tensor as a plain one, whose gradient is summed over the TP ranks."""
    return tensor.to_local(grad_placements=[Partial()]) if isinstance(tensor, DTensor) else tensor
