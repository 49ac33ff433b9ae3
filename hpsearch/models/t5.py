"""T5 and mT5 as NeMo trains them. An encoder layer and a decoder layer count as one, which is exact without PP."""

from dataclasses import replace

from hpsearch.core.job import ModelSpec
from hpsearch.models import bert
from hpsearch.models.architecture import Architecture
from hpsearch.models.blocks import Attention
from hpsearch.models.decoder import stack
from hpsearch.models.family import Family

_INPUTS_PER_TARGET = 4  # span corruption: 512 tokens in, 128 out


def _architecture(model: ModelSpec) -> Architecture:
    encoder = bert.FAMILY.architecture(model)
    targets = replace(model, seq_length=max(model.seq_length // _INPUTS_PER_TARGET, 1))
    decoder = stack(targets, rms_norm=False, rotary=False, bias=True, dropout=True)
    norm, attention, _, mlp = decoder.layer
    assert isinstance(attention, Attention)
    cross = replace(attention, causal=False, memory_length=model.seq_length)
    return replace(
        decoder, embedding=encoder.embedding, layer=(*encoder.layer, norm, attention, norm, cross, norm, mlp)
    )


_BASE = ModelSpec("t5", 12, 768, 2048, 12, 12, 29000, 512, tied_embeddings=True, gated_mlp=True)
FAMILY = Family(_architecture, shapes=(_BASE,))
MULTILINGUAL = Family(_architecture, shapes=(replace(_BASE, family="mt5", vocab_size=250000),))
