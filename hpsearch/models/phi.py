"""Phi-3 and Phi-4: Llama with fused projections, and in some sizes a window or partly rotated heads."""

from dataclasses import dataclass, replace
from typing import Any, Self

from hpsearch.models.blocks import Attention
from hpsearch.models.config_json import ConfigJson
from hpsearch.models.windows import Windowed


@dataclass(frozen=True, kw_only=True)
class Phi3(Windowed):
    family: str = "phi3"
    model_type = "phi3"
    modules = replace(
        Windowed.modules,
        trains_whole=True,
        lora_targets={
            **dict.fromkeys(Windowed.modules.lora_targets, ()),  # PEFT ignores names that a model lacks
            **{"qkv_proj": ("qkv",), "o_proj": ("out",), "gate_up_proj": ("gate_up",), "down_proj": ("down",)},
        },
        usual_lora_targets=("qkv_proj",),
    )

    rotary_share: float = 1.0

    @classmethod
    def read(cls, config: ConfigJson) -> Self:
        shape = cls.read_common(config, longest=4096, norm_eps=1e-5)
        return replace(shape, sliding_window=config.optional("sliding_window"), rotary_share=config.rotary_share(1.0))

    @classmethod
    def usual_shapes(cls) -> list[Self]:
        return [
            cls.sized(32, 3072, 8192, 32, 32, 32064, 4096, rope_theta=1e4, norm_eps=1e-5),
            cls.sized(40, 5120, 17920, 40, 10, 100352, 4096, rope_theta=2.5e5, norm_eps=1e-5),
        ]

    def attention(self) -> Attention:
        return replace(super().attention(), rotary=self.rotary_share, rotates_views=True)

    def transformers_keys(self) -> dict[str, Any]:
        own = {"sliding_window": self.sliding_window, "partial_rotary_factor": self.rotary_share}
        return super().transformers_keys() | own
