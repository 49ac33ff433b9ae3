"""GPT-3: LayerNorm, learned positions, biases, a GELU MLP four times as wide as the model, and a tied head."""

from functools import partial

from hpsearch.core.job import ModelSpec
from hpsearch.models.decoder import stack
from hpsearch.models.family import Family

# Layers, hidden size and heads. Up to a trillion parameters these follow the GPT-3 and Megatron papers.
_SHAPES = (
    (2, 64, 2),
    (4, 256, 4),
    (6, 512, 8),
    (12, 768, 12),
    (24, 1024, 16),
    (24, 1536, 16),
    (24, 2048, 16),
    (32, 2560, 32),
    (24, 4096, 32),
    (32, 4096, 32),
    (40, 5120, 40),
    (44, 6144, 48),
    (48, 7168, 56),
    (48, 8192, 64),
    (60, 10240, 80),
    (96, 12288, 96),
    (96, 16384, 128),
    (105, 20480, 128),
    (128, 25600, 160),
)


def _shape_problem(model: ModelSpec) -> str | None:
    if model.num_kv_heads != model.num_heads:
        return f"num_kv_heads={model.num_kv_heads} is not allowed: in gpt3 it equals num_heads={model.num_heads}."
    return None


FAMILY = Family(
    shape_problem=_shape_problem,
    architecture=partial(stack, rms_norm=False, rotary=False, bias=True, dropout=True),
    shapes=tuple(
        ModelSpec("gpt3", layers, hidden, 4 * hidden, heads, heads, 51200, 2048, tied_embeddings=True, gated_mlp=False)
        for layers, hidden, heads in _SHAPES
    ),
)
