"""torch's pipeline schedules, held to a memory use that does not grow with the number of micro-batches.

As shipped, a stage keeps a receive buffer for every micro-batch of a step, and the interleaved schedule keeps all
that it sent until the step ends. With hundreds of micro-batches that is tens of GiB which no production trainer
spends. The remedies override private methods; tests/worker/test_memory.py fails if torch changes what they do.
"""

from collections import deque
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe, ScheduleInterleaved1F1B
from torch.distributed.pipelining.schedules import RESHARD, UNSHARD

from hpsearch.core.layout import Layout
from hpsearch.worker.chunk import Chunk

_SENDS_IN_FLIGHT = 4
_NO_BUFFER = torch.empty(0, device="meta")  # before 2.12, torch expects every buffer to be a tensor

for _method in ("_prepare_forward_infra", "_prepare_backward_infra", "get_fwd_recv_ops", "get_bwd_recv_ops"):
    if not hasattr(PipelineStage, _method):  # our override would never be called, and memory would grow silently
        raise ImportError(f"torch's PipelineStage has no {_method}")


class Pipeline:
    def __init__(
        self,
        chunks: Sequence[Chunk],
        layout: Layout,
        micro_batches: int,
        boundary: torch.Tensor,
        device: torch.device,
        group: dist.ProcessGroup,
        scale: Callable[[torch.Tensor], torch.Tensor],
    ) -> None:
        """`boundary` has the shape and type of what passes between chunks, and `scale` is applied to each loss."""
        self._sends: deque[dist.Work] = deque()
        # 1F1B pairs each send with a receive, and frees it without our help.
        send = self._send if layout.vp > 1 else lambda operations: operations
        stages = [_Stage(chunk, len(layout.stage_layers), boundary, device, group, send) for chunk in chunks]
        self._takes_tokens = stages[0].is_first
        options: dict[str, Any] = {"loss_fn": lambda loss, _: scale(loss), "scale_grads": False}
        self._schedule: Schedule1F1B | ScheduleGPipe | ScheduleInterleaved1F1B
        if layout.vp > 1:
            self._schedule = schedule = ScheduleInterleaved1F1B(list(stages), micro_batches, **options)
            # By default the schedule frees all but three chunks' weights and gathers them again, which is not ZeRO 0 or
            # 1.
            schedule.register_custom_function(UNSHARD, lambda action, ctx: schedule.unsharded_stages.add(action[0]))
            schedule.register_custom_function(RESHARD, lambda action, ctx: None)
        elif micro_batches >= layout.pp:
            self._schedule = Schedule1F1B(stages[0], micro_batches, **options)
        else:  # torch's 1F1B needs a pipeline that fills: in a shorter one its sends and receives do not pair up
            self._schedule = _short_schedule(stages[0], micro_batches, options)

    def run(self, tokens: torch.Tensor, labels: torch.Tensor) -> list[torch.Tensor]:
        """Runs every micro-batch forward and backward. Only the last stage gets losses."""
        losses: list[torch.Tensor] = []
        inputs = (tokens,) if self._takes_tokens else ()
        self._schedule.step(*inputs, labels=labels, target=labels, losses=losses, return_outputs=False)
        while self._sends:
            self._sends.popleft().wait()
        return losses

    def _send(self, operations: list[dist.P2POp]) -> list[dist.P2POp]:
        """Starts the sends here, so that the schedule has none to keep in memory."""
        for operation in operations:
            if work := dist.isend(operation.tensor, group=operation.group, group_dst=operation.group_peer):
                self._sends.append(work)
        while len(self._sends) > _SENDS_IN_FLIGHT:
            self._sends.popleft().wait()
        return []


class _Stage(PipelineStage):
    """Allocates a receive buffer when it is about to be filled, and drops it once it has been used."""

    def __init__(
        self,
        chunk: Chunk,
        chunk_count: int,
        boundary: torch.Tensor,
        device: torch.device,
        group: dist.ProcessGroup,
        send: Callable[[list[dist.P2POp]], list[dist.P2POp]],
    ) -> None:
        # Token ids are not checked against their example, so the boundary can stand in for them.
        output = torch.empty((), device="meta", requires_grad=True) if chunk.span.last else boundary
        super().__init__(chunk, chunk.span.index, chunk_count, device, boundary, output, group=group)
        self._boundary = boundary
        self._send = send

    def _warmup_backward_result(self, received_result: torch.Tensor | None = None) -> torch.Tensor:
        """From torch 2.12, stages vote on inferring their shapes.

        All were given theirs, but a trace receives no votes.
        """
        super()._warmup_backward_result(received_result)
        return torch.tensor([1], dtype=torch.int32, device=self.device)

    def _prepare_forward_infra(self, num_microbatches: int, *args: Any, **kwargs: Any) -> Any:
        for_next_stage = super()._prepare_forward_infra(1, *args, **kwargs)
        self.args_recv_info = _without_buffers(self.args_recv_info[0], num_microbatches)
        return for_next_stage

    def _prepare_backward_infra(self, num_microbatches: int, *args: Any, **kwargs: Any) -> Any:
        for_previous_stage = super()._prepare_backward_infra(1, *args, **kwargs)
        self.chunks = num_microbatches
        self.grad_recv_info = _without_buffers(self.grad_recv_info[0], num_microbatches)
        return for_previous_stage

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        for info in () if self.is_first else self.args_recv_info[fwd_chunk_id]:
            info.buffer = self._new_buffer().requires_grad_()
        return super().get_fwd_recv_ops(fwd_chunk_id)

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        for info in self.grad_recv_info[bwd_chunk_id]:
            info.buffer = self._new_buffer()
        return super().get_bwd_recv_ops(bwd_chunk_id)

    def _new_buffer(self) -> torch.Tensor:
        return torch.empty(self._boundary.shape, dtype=self._boundary.dtype, device=self.device)

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        output = super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)
        _drop_buffers(self.args_recv_info[fwd_chunk_id])
        return output

    def backward_one_chunk(self, bwd_chunk_id: int, loss: Any = None, *args: Any, **kwargs: Any) -> None:
        super().backward_one_chunk(bwd_chunk_id, loss, *args, **kwargs)
        _drop_buffers(self.grad_recv_info[bwd_chunk_id])
        if loss is not None:
            loss.detach_()  # the schedule keeps every loss, and its graph would keep the stage's input

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return self._send(super().get_fwd_send_ops(fwd_chunk_id))

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        return self._send(super().get_bwd_send_ops(bwd_chunk_id))


def _short_schedule(stage: _Stage, micro_batches: int, options: dict[str, Any]) -> ScheduleGPipe:
    try:
        return ScheduleGPipe(stage, micro_batches, **options)
    except ValueError:  # torch 2.10's constructor holds GPipe to the minimum that only 1F1B needs
        schedule = ScheduleGPipe(stage, stage.num_stages, **options)
        schedule._n_microbatches = micro_batches
        return schedule


def _drop_buffers(infos: tuple[Any, ...]) -> None:
    for info in infos:
        info.buffer = _NO_BUFFER


def _without_buffers(infos: tuple[Any, ...], micro_batches: int) -> dict[int, tuple[Any, ...]]:
    _drop_buffers(infos)
    return {number: tuple(copy(info) for info in infos) for number in range(micro_batches)}
