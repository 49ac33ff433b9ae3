"""BERT: GPT-3's blocks, with attention in both directions."""

from dataclasses import replace

from hpsearch.core.job import ModelSpec
from hpsearch.models.architecture import Architecture
from hpsearch.models.blocks import Attention
from hpsearch.models.decoder import stack
from hpsearch.models.family import Family


def _architecture(model: ModelSpec) -> Architecture:
    causal = stack(model, rms_norm=False, rotary=False, bias=True, dropout=True)
    layer = (replace(block, causal=False) if isinstance(block, Attention) else block for block in causal.layer)
    return replace(causal, layer=tuple(layer))


FAMILY = Family(
    architecture=_architecture,
    shapes=(ModelSpec("bert", 12, 768, 3072, 12, 12, 30522, 512, tied_embeddings=True, gated_mlp=False),),
)
