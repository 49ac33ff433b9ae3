"""An attention for every family that takes the same memory on a CPU, and so in a trace, as on a GPU."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

_NAMES = {False: "hpsearch", True: "hpsearch_with_repeated_kv"}


def implementation(repeats_kv_heads: bool) -> str:
    """Returns the name under which a transformers config selects this attention."""
    return _NAMES[repeats_kv_heads]


def causal_mask(length: int, window: int | None, like: Tensor) -> Tensor:
    """Returns an additive mask. Given a boolean mask, each layer would build and keep its own additive copy."""
    mask = torch.ones(length, length, dtype=like.dtype, device=like.device).tril_()
    return (mask.triu_(1 - window) if window else mask).log_()


def _attend(
    repeats_kv_heads: bool,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    scaling: float,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """Computes attention. An empty position bias means that there is none."""
    bias = position_bias if position_bias is not None and position_bias.numel() else None
    causal = bool(module.is_causal) and mask is None and query.shape[2] > 1
    keeps_scores, groups = bias is not None or softcap is not None, query.shape[1] // key.shape[1]
    # Only the flash kernel takes grouped KV heads.
    if groups > 1 and (repeats_kv_heads or keeps_scores or mask is not None):
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    if keeps_scores:
        scores = query @ key.mT if scaling == 1 else (query @ key.mT).mul_(scaling)
        if softcap is not None:
            scores = (scores / softcap).tanh() * softcap
        for term in (bias, causal_mask(query.shape[2], None, query) if causal else mask):
            scores = scores if term is None else scores + term
        output = scores.softmax(dim=-1, dtype=torch.float32).to(query.dtype) @ value
    else:
        grouped = query.shape[1] != key.shape[1]
        width = value.shape[-1]
        if width < key.shape[-1]:  # the flash kernel needs keys and values of equal width
            value = functional.pad(value, (0, key.shape[-1] - width))
        output = functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=causal, scale=scaling, enable_gqa=grouped
        )
        output = output[..., :width] if width < output.shape[-1] else output
    return output.transpose(1, 2).contiguous(), None


for _repeats, _name in _NAMES.items():
    AttentionInterface.register(_name, partial(_attend, _repeats))
