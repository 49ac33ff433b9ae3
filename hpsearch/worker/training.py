"""One rank's share of a training run: its chunks, its data and its optimizer step."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.parallel import loss_parallel

from hpsearch.core.layout import Layout
from hpsearch.core.protocol import TrialSpec
from hpsearch.worker.building import build_chunks
from hpsearch.worker.chunk import Span, local
from hpsearch.worker.devices import DTYPES
from hpsearch.worker.optimizer import Optimizer
from hpsearch.worker.sharding import mixtures_of, shard
from hpsearch.worker.weights import materialize

if TYPE_CHECKING:
    from hpsearch.worker.pipeline import Pipeline

# FSDP2 warns against changing such a view in place, which nothing here does.
warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")


class Training:
    def __init__(self, spec: TrialSpec, device: torch.device, on_progress: Callable[[], None]) -> None:
        """Builds and shards the model without giving it memory; `materialize` does that."""
        self._spec, self._device, self._on_progress = spec, device, on_progress
        layout, model = spec.layout, spec.model
        sizes = (layout.pp, dist.get_world_size() // (layout.pp * layout.tp), layout.tp)
        self.mesh = init_device_mesh(device.type, sizes, mesh_dim_names=("pp", "dp", "tp"))
        self._stage = self.mesh.get_local_rank("pp")
        self._pipelines: dict[int, Pipeline] = {}
        self._seen_mbs = 0
        self._tie_group = _first_and_last_stage(self.mesh) if model.tied_embeddings and layout.pp > 1 else None

        experts_mesh, groups = self.mesh, self.mesh.get_all_groups()
        if layout.ep > 1:
            split = (layout.pp, sizes[1] // layout.ep, layout.ep, layout.tp)
            experts_mesh = init_device_mesh(device.type, split, mesh_dim_names=("pp", "dp", "ep", "tp"))
            groups += [experts_mesh.get_group("dp"), experts_mesh.get_group("ep")]

        # NCCL allocates its buffers on a group's first use. In mid-step, torch's cache might have left it no room.
        for group in filter(None, [*groups, self._tie_group]):
            dist.all_reduce(torch.zeros(1, device=device), group=group)

        indices = range(self._stage, len(layout.stage_layers), layout.pp)
        self.chunks = build_chunks(spec, [Span.of(layout.stage_layers, index) for index in indices], device)
        for chunk in self.chunks:
            shard(chunk, self.mesh, experts_mesh)
            chunk.register_forward_pre_hook(self._observe, with_kwargs=True)

    def materialize(self) -> None:
        """Gives memory and values to this rank's shards, and to nothing else."""
        layout = self._spec.layout
        for chunk in self.chunks:
            materialize(chunk, self._device)
        tables = [table for chunk in self.chunks for table in chunk.tables]
        self._tied = [table.get_parameter("weight") for table in tables] if self._tie_group else []
        parameters = [parameter for chunk in self.chunks for parameter in chunk.parameters()]
        experts = [weight for chunk in self.chunks for one in mixtures_of(chunk) for weight in one.experts.parameters()]
        scale_loss = self._spec.precision == "fp16"
        self._optimizer = Optimizer(parameters, self._tied, layout.dp * layout.tp, scale_loss, experts, layout.ep)

    @property
    def loss_scale(self) -> float:
        """The loss scale of the next step."""
        return self._optimizer.loss_scale.item()

    def prepare(self, micro_batches: int) -> None:
        """Builds the pipeline schedule for steps of this length, so that building it is not timed."""
        if self._spec.layout.pp > 1 and micro_batches not in self._pipelines:
            self._pipelines[micro_batches] = self._build_pipeline(micro_batches)

    def step(self, number: int, micro_batches: int) -> tuple[list[torch.Tensor], torch.Tensor]:
        """Runs one optimizer step. Returns the scaled micro-batch losses (on the last stage) and the gradient norm."""
        self.prepare(micro_batches)
        tokens, labels = self.batch(number, micro_batches)
        pipeline = self._pipelines.get(micro_batches)
        with loss_parallel() if self._spec.layout.tp > 1 else nullcontext():
            losses = pipeline.run(tokens, labels) if pipeline else self._accumulate(tokens, labels)
        for weight in self._tied:
            assert weight.grad is not None
            dist.all_reduce(local(weight.grad), group=self._tie_group)
        return losses, self._optimizer.step(micro_batches)

    def batch(self, number: int, micro_batches: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns this replica's random tokens for one step, and their labels: the next tokens, or a decoder's text."""
        model, layout = self._spec.model, self._spec.layout
        generator = torch.Generator(self._device).manual_seed(number * layout.dp + self.mesh.get_local_rank("dp"))
        shape = (micro_batches * layout.mbs, model.seq_length + (model.decoder_seq_length or 1))
        text = torch.randint(model.vocab_size, shape, generator=generator, device=self._device)
        return text[:, : model.seq_length].contiguous(), text[:, -model.lengths[-1] :].contiguous()

    def observed_layout(self) -> Layout:
        """Returns the layout as read back from the mesh, the modules and the batches that they were given."""
        pp, dp, tp = self.mesh.shape
        stage_layers = list(self._spec.layout.stage_layers)
        for chunk in self.chunks:
            stage_layers[chunk.span.index] = len(chunk.layers)
        ran = replace(self._spec.layout, tp=tp, pp=pp, dp=dp, vp=len(self.chunks), mbs=self._seen_mbs)
        for chunk in self.chunks:
            for mixture in mixtures_of(chunk):
                ran = replace(ran, ep=mixture.ranks)
            wrapped = sum(isinstance(layer, CheckpointWrapper) for layer in chunk.layers)
            if wrapped != min(ran.act_ckpt_layers, len(chunk.layers)):
                ran = replace(ran, act_ckpt_layers=wrapped)
        return replace(ran, stage_layers=tuple(stage_layers))

    def _accumulate(self, tokens: torch.Tensor, labels: torch.Tensor) -> list[torch.Tensor]:
        (model,) = self.chunks
        assert isinstance(model, FSDPModule)
        layout, losses = self._spec.layout, []
        for number, (inputs, targets) in enumerate(
            zip(tokens.split(layout.mbs), labels.split(layout.mbs), strict=True)
        ):
            last = (number + 1) * layout.mbs == len(tokens)
            # What sets the ZeRO stages apart: 2 shards each micro-batch's gradients, and 3 its weights as well.
            reduces = last or layout.zero_stage >= 2
            model.set_requires_gradient_sync(reduces)
            model.set_is_last_backward(reduces)
            model.set_reshard_after_backward(last or layout.zero_stage == 3)
            loss = self._scale(model(inputs, labels=targets))
            loss.backward()
            losses.append(loss.detach())
        return losses

    def _scale(self, loss: torch.Tensor) -> torch.Tensor:
        return loss * self._optimizer.loss_scale

    def _build_pipeline(self, micro_batches: int) -> "Pipeline":
        # Imported here, so that a torch that breaks it can still run other layouts.
        from hpsearch.worker.pipeline import Pipeline

        layout, dtype = self._spec.layout, DTYPES[self._spec.precision]
        boundary = torch.empty(self.chunks[0].boundary_shape, dtype=dtype, device="meta", requires_grad=True)
        group = self.mesh.get_group("pp")
        return Pipeline(self.chunks, layout, micro_batches, boundary, self._device, group, self._scale)

    def _observe(self, chunk: nn.Module, args: tuple[torch.Tensor, ...], kwargs: dict[str, Any]) -> None:
        self._seen_mbs = len(kwargs["labels"])
        self._on_progress()


def _first_and_last_stage(mesh: DeviceMesh) -> dist.ProcessGroup | None:
    """Returns the group of this rank and its peer at the other end of the pipeline, or None on a middle stage."""
    pairs = torch.stack([mesh.mesh[0].flatten(), mesh.mesh[-1].flatten()], dim=1).tolist()
    group: dist.ProcessGroup | None = dist.new_subgroups_by_enumeration(pairs)[0]
    return group
