"""Builds transformers' modules from a model's shape and blocks, and the chunks that run them."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import nn
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hpsearch.core.model import Model
from hpsearch.core.protocol import TrialSpec
from hpsearch.models.blocks import Experts, LatentAttention
from hpsearch.models.transformer import shape_of
from hpsearch.worker.attention import implementation
from hpsearch.worker.chunk import Chunk, Span
from hpsearch.worker.encoder_decoder import EncoderDecoderChunk
from hpsearch.worker.experts import Mixture
from hpsearch.worker.rotary import RotaryChunk
from hpsearch.worker.stock import build_without_weights, read_config
from hpsearch.worker.whole import WholeChunk


def transformers_config(model: Model) -> PreTrainedConfig:
    if found := model.inspected:
        config: PreTrainedConfig = read_config(found.config, found.code_from)
        return config
    model_type, keys = shape_of(model).transformers_config()
    return CONFIG_MAPPING[model_type](**keys)


def build_stock(model: Model, config: PreTrainedConfig, dtype: torch.dtype) -> Any:
    """Builds the unmodified transformers model, as a user's own script would."""
    auto_class = getattr(transformers, shape_of(model).auto_class)
    return auto_class.from_config(config, trust_remote_code=_is_trusted(model), dtype=dtype)


def build_chunks(spec: TrialSpec, spans: Sequence[Span], device: torch.device) -> list[Chunk]:
    """Builds a chunk for each span, with its weights on the meta device."""
    model, config, shape = spec.model, transformers_config(spec.model), shape_of(spec.model)
    if shape.generates_whole if spec.generation else shape.trains_whole:
        # Its values are narrower than its keys.
        if not model.inspected and isinstance(shape.attention(), LatentAttention):
            config.get_text_config()._attn_implementation = implementation(spec.repeats_kv_heads)
        whole = build_without_weights(config, _is_trusted(model), shape.auto_class, dtype=torch.float32)
        return [WholeChunk(whole, spec, span, device) for span in spans]
    kind = EncoderDecoderChunk if model.num_decoder_layers else RotaryChunk if shape.modules.rotary else Chunk
    config._attn_implementation = implementation(spec.repeats_kv_heads)
    with torch.device("meta"):
        whole = build_stock(model, config, torch.float32)
        _use_plain_tables(whole, model)
        kind.prepare(whole)
        for number in (number for span in spans for number in span.layers):
            layer = whole.get_submodule(kind.layer_path(model, number))
            _make_shardable(layer, spec)
            for block in model.layers[number]:
                if isinstance(block, Experts):
                    mixture = Mixture(block, whole.config.hidden_act, even=spec.even_routing)
                    layer.set_submodule(shape.modules.experts, mixture)
    return [kind(whole, spec, span, device) for span in spans]


def _is_trusted(model: Model) -> bool:
    return bool(model.inspected and model.inspected.code_from)


def _use_plain_tables(whole: PreTrainedModel, model: Model) -> None:
    """Swaps in plain embeddings. The chunk scales tokens and offsets positions itself, as a sharded table would not."""
    modules, embedding = shape_of(model).modules, model.embedding
    for path, is_special in ((modules.embedding, embedding.scale != 1), (modules.positions, embedding.position_offset)):
        if path and is_special:
            rows, width = whole.get_parameter(f"{path}.weight").shape
            whole.set_submodule(path, nn.Embedding(rows, width))


def _make_shardable(layer: nn.Module, spec: TrialSpec) -> None:
    for name, module in list(layer.named_modules()):
        if isinstance(module, Conv1D):  # torch can shard only Linear
            layer.set_submodule(name, nn.Linear(module.nx, module.nf))
    for path in shape_of(spec.model).modules.divided_by_tp:
        owner, _, attribute = path.rpartition(".")
        module = layer.get_submodule(owner)
        setattr(module, attribute, getattr(module, attribute) // spec.layout.tp)
