"""Runs DeepSpeed's pipeline engine on the same chunks of a transformers model that the built-in engine uses."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from hpsearch.core.tuning_spec import TuningSpec
from hpsearch.worker.building import build_chunks
from hpsearch.worker.chunk import Span, loss_of
from hpsearch.worker.optimizer import LEARNING_RATE, MAX_GRADIENT_NORM
from hpsearch.worker.tuning.data import token_rows
from hpsearch.worker.weights import WEIGHT_STD


class Stage(nn.Module):
    """One pipeline stage. DeepSpeed builds it only on the ranks that run it."""

    def __init__(self, spec: TuningSpec, index: int, device: torch.device) -> None:
        super().__init__()
        trial = spec.trial
        self.chunk = chunk = build_chunks(trial, [Span.of(trial.layout.stage_layers, index)], device)[0]
        buffers = dict(chunk.named_buffers())
        chunk.to_empty(device=device)
        with torch.no_grad():
            for name, values in buffers.items():
                chunk.get_buffer(name).copy_(values)
            for name, weight in chunk.named_parameters():  # DeepSpeed makes the replicas and the tied tables equal
                weight.normal_(std=WEIGHT_STD) if weight.ndim > 1 else weight.fill_(not name.endswith("bias"))
        for path in list(chunk.layer_paths.values())[: trial.layout.act_ckpt_layers]:
            chunk.set_submodule(path, checkpoint_wrapper(chunk.get_submodule(path)))

    @property
    def weight(self) -> Any:
        """The table that the first and the last stage may share."""
        return self.chunk.tables[0].weight

    def forward(self, inputs: Tensor) -> Tensor:
        chunk = self.chunk
        streams = chunk.run_layers(chunk.embed(inputs, inputs) if chunk.span.first else (inputs,))
        return chunk.logits(streams) if chunk.span.last else streams[0]


def build_pipeline(spec: TuningSpec, device: torch.device) -> Any:
    from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec

    pp, tied = spec.trial.layout.pp, spec.trial.model.tied_embeddings
    stages = [
        TiedLayerSpec("table", Stage, spec, index, device)
        if tied and index in (0, pp - 1)
        else LayerSpec(Stage, spec, index, device)
        for index in range(pp)
    ]
    return PipelineModule(stages, num_stages=pp, loss_fn=loss_of, partition_method="uniform")


def start_engine(spec: TuningSpec, pipeline: Any) -> Any:
    import deepspeed

    config = json.loads(Path(str(spec.deepspeed_config)).read_text()) | {"gradient_clipping": MAX_GRADIENT_NORM}
    optimizer = None if "optimizer" in config else torch.optim.AdamW(pipeline.parameters(), LEARNING_RATE, fused=True)
    weights = list(pipeline.parameters())
    return deepspeed.initialize(model=pipeline, model_parameters=weights, optimizer=optimizer, config=config)[0]


def micro_batches(spec: TuningSpec, replica: int) -> Iterator[tuple[Tensor, Tensor]]:
    trial = spec.trial
    rows = torch.tensor(token_rows(spec, trial.global_batch_size, trial.model.seq_length + 1))
    while True:
        for text in rows.chunk(trial.layout.dp)[replica].split(trial.layout.mbs):
            yield text[:, :-1].contiguous(), text[:, 1:].contiguous()
