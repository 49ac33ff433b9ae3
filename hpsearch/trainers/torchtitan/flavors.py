"""torchtitan builds only the shapes that it has names for, which it calls flavors."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

from hpsearch.core.model import Model
from hpsearch.models.blocks import Experts, Mlp
from hpsearch.models.llama import Llama
from hpsearch.models.qwen import Qwen3
from hpsearch.models.qwen_moe import Qwen3Moe
from hpsearch.models.transformer import Transformer, shape_of

WITHOUT_PIPELINE = ("qwen3", "gpt_oss")  # 0.2 has no pipeline parallelism for these models
_LLAMA_3 = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}


@dataclass(frozen=True)
class Flavor:
    model: str  # torchtitan's name for the family
    name: str
    shape: Transformer  # its sequence length is the longest that 0.4 builds it for
    kernels: tuple[str, ...] = ()  # suffixes under which 0.2 has the same shape with another attention kernel
    is_in_toml: bool = True  # 0.2 has it too
    rope_factor: float | None = None  # the factor of its Llama 3 RoPE scaling

    def __str__(self) -> str:
        return f"{self.model} {self.name}"

    def differences(self, model: Model) -> list[str]:
        """Returns phrases that complete "it has ...". A value that the searched model leaves unset is not compared."""
        ours, theirs = _parts(self.shape.build()), _parts(model)
        if model.family == "mixtral" and self.shape.num_experts:
            del theirs["family"]  # its sizes may stand in for any model with experts in every layer
        stated = {part: value for part, value in theirs.items() if value is not None and ours[part] is not None}
        return [f"{part} {ours[part]}, not {value}" for part, value in stated.items() if value != ours[part]]

    def has_scaling_of(self, model: Model) -> bool:
        scaling = shape_of(model).rope_scaling
        return not scaling or (scaling.kind, scaling.settings) == ("llama3", _LLAMA_3 | {"factor": self.rope_factor})


def _parts(model: Model) -> dict[str, object]:
    shape = shape_of(model)
    parts: dict[str, object] = {
        "family": model.family,
        **{key: getattr(model, key) for key in ("num_layers", "hidden_size", "ffn_hidden_size", "vocab_size")},
        **{key: getattr(model, key) for key in ("num_heads", "num_kv_heads", "head_dim", "tied_embeddings")},
        **{key: getattr(shape, key) for key in ("num_experts", "experts_per_token", "gated_mlp", "activation")},
        **{key: getattr(shape, key, None) for key in ("attention_bias", "mlp_bias", "rope_theta", "norm_eps")},
        "sliding_window": max(model.window_of(layer) or 0 for layer in range(model.num_layers)),
    }
    routers = [block.router for block in model.layer_blocks if isinstance(block, Experts)]
    dense = sum(any(type(block) is Mlp for block in layer) for layer in model.layers)
    parts["norm_topk_prob"] = routers[0].normalized if routers else None
    parts["dense layers among the experts"] = dense if routers else None
    return parts


def _sized(kind: type[Transformer], *sizes: int, vocab: int, length: int, **options: Any) -> Transformer:
    layers, hidden, ffn, heads, kv_heads = sizes
    common = {"attention_bias": False, "mlp_bias": False, "activation": "silu"}
    return kind.sized(layers, hidden, ffn, heads, kv_heads, vocab, length, **common, **options)


_LLAMA = partial(_sized, Llama, vocab=128256, length=131072, rope_theta=5e5, norm_eps=1e-5)
_OF_QWEN: dict[str, Any] = {"vocab": 151936, "length": 40960, "head_size": 128, "rope_theta": 1e6, "norm_eps": 1e-6}
_QWEN = partial(_sized, Qwen3, **_OF_QWEN)
_QWEN_MOE = partial(_sized, Qwen3Moe, **_OF_QWEN, num_experts=128, experts_per_token=8)

FLAVORS = (
    Flavor(
        "llama3",
        "debugmodel",
        _LLAMA(6, 256, 768, 16, 16, vocab=2048),
        kernels=("flex_attn", "varlen_attn"),
        rope_factor=8,
    ),
    Flavor("llama3", "1B", _LLAMA(16, 2048, 8192, 32, 8, tied_embeddings=True), is_in_toml=False, rope_factor=32),
    Flavor("llama3", "3B", _LLAMA(28, 3072, 8192, 24, 8, tied_embeddings=True), is_in_toml=False, rope_factor=32),
    Flavor("llama3", "8B", _LLAMA(32, 4096, 14336, 32, 8), kernels=("flex", "varlen"), rope_factor=8),
    Flavor("llama3", "70B", _LLAMA(80, 8192, 28672, 64, 8), rope_factor=8),
    Flavor("llama3", "405B", _LLAMA(126, 16384, 53248, 128, 8), rope_factor=8),
    Flavor("qwen3", "debugmodel", _QWEN(8, 256, 3072, 16, 8, vocab=2048, length=4096, tied_embeddings=True)),
    Flavor("qwen3", "0.6B", _QWEN(28, 1024, 3072, 16, 8, tied_embeddings=True)),
    Flavor("qwen3", "1.7B", _QWEN(28, 2048, 6144, 16, 8, tied_embeddings=True)),
    Flavor("qwen3", "4B", _QWEN(36, 2560, 9728, 32, 8, tied_embeddings=True)),
    Flavor("qwen3", "8B", _QWEN(36, 4096, 12288, 32, 8)),
    Flavor("qwen3", "14B", _QWEN(40, 5120, 17408, 40, 8)),
    Flavor("qwen3", "32B", _QWEN(64, 5120, 25600, 64, 8)),
    Flavor("qwen3", "debugmodel_moe", _QWEN_MOE(8, 256, 768, 16, 8, vocab=2048, length=4096, num_experts=64)),
    Flavor("qwen3", "30B-A3B", _QWEN_MOE(48, 2048, 768, 32, 4)),
    Flavor("qwen3", "235B-A22B", _QWEN_MOE(94, 4096, 1536, 64, 4, rope_theta=5e6)),
)


def in_toml(model: str, name: str) -> Flavor | None:
    """Returns the flavor that model.name and model.flavor select.

    llama3_ft has llama3's shapes, with fault tolerance.
    """
    for flavor in FLAVORS:
        names = [flavor.name, *(f"{flavor.name}_{kernel}" for kernel in flavor.kernels)]
        if flavor.is_in_toml and flavor.model == model.removesuffix("_ft") and name in names:
            return flavor
    return None


def of_recipe(module: str, function: str) -> Flavor | None:
    """Returns the flavor of a recipe that ships with 0.4. Those are named after their flavor, as in llama3_8b."""
    if not module.startswith("torchtitan_recipes."):
        return None
    return next((flavor for flavor in FLAVORS if re.sub(r"\W", "_", str(flavor).lower()) == function), None)
