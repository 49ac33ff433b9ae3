"""A file per family: how to build its transformers model and take it apart."""

from collections.abc import Callable

from torch import Tensor, nn
from transformers import AttentionInterface

from hpsearch.core.job import ModelSpec
from hpsearch.core.protocol import TrialSpec
from hpsearch.worker.families import gpt3, llama
from hpsearch.worker.families.parts import Parts

_FAMILIES: dict[str, Callable[[ModelSpec, int, str], Parts]] = {"gpt3": gpt3.build, "llama": llama.build}
_REPEATING_SDPA = "sdpa_with_repeated_kv"


def build_parts(spec: TrialSpec) -> Parts:
    return _FAMILIES[spec.model.family](
        spec.model, spec.layout.tp, _REPEATING_SDPA if spec.repeats_kv_heads else "sdpa"
    )


def _repeating_sdpa(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, scaling: float | None = None, **_: object
) -> tuple[Tensor, None]:
    groups = query.shape[1] // key.shape[1]
    if groups > 1:
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    output = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(_REPEATING_SDPA, _repeating_sdpa)
