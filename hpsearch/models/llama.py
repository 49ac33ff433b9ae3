"""Llama 3: RMSNorm, rotary positions, grouped queries, a gated MLP, no biases and a head of its own."""

from functools import partial

from hpsearch.core.job import ModelSpec
from hpsearch.models.decoder import stack
from hpsearch.models.family import Family

# Layers, hidden size, FFN size, heads and KV heads. The 8b, 70b and 405b rows are Meta's; the rest fill the gaps.
_SHAPES = (
    (2, 64, 256, 2, 2),
    (4, 256, 1024, 4, 2),
    (8, 512, 2048, 8, 4),
    (12, 1024, 4096, 16, 8),
    (16, 2048, 8192, 32, 8),
    (28, 3072, 8192, 24, 8),
    (32, 4096, 14336, 32, 8),
    (40, 5120, 17920, 40, 8),
    (60, 6144, 21504, 48, 8),
    (80, 8192, 28672, 64, 8),
    (96, 12288, 43008, 96, 8),
    (126, 16384, 53248, 128, 8),
    (160, 24576, 86016, 192, 16),
)


def _shape_problem(model: ModelSpec) -> str | None:
    if model.head_dim % 2:
        return f"hidden_size / num_heads = {model.head_dim} is not allowed: rotary positions need an even number."
    return None


FAMILY = Family(
    shape_problem=_shape_problem,
    architecture=partial(stack, rms_norm=True, rotary=True, bias=False, dropout=False),
    shapes=tuple(ModelSpec("llama", *shape, 128256, 8192, tied_embeddings=False, gated_mlp=True) for shape in _SHAPES),
)
