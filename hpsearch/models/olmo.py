"""OLMo-2: Llama with its norms after attention and the MLP, and query and key norms that span all heads."""

from dataclasses import dataclass, replace
from typing import Self

from hpsearch.core.model import Layer
from hpsearch.models.blocks import Attention, Block, Mlp, Norm
from hpsearch.models.config_json import ConfigJson
from hpsearch.models.llama import LlamaLike


@dataclass(frozen=True, kw_only=True)
class Olmo2(LlamaLike):
    family: str = "olmo2"
    model_type = "olmo2"
    modules = replace(LlamaLike.modules, trains_whole=True)

    @classmethod
    def read(cls, config: ConfigJson) -> Self:
        shape = cls.read_common(config, longest=2048, norm_eps=1e-5)
        return replace(shape, attention_bias=config.flag("attention_bias", False))

    @classmethod
    def usual_shapes(cls) -> list[Self]:
        rows = [
            (16, 2048, 8192, 16, 16),
            (32, 4096, 11008, 32, 32),
            (40, 5120, 13824, 40, 40),
            (64, 5120, 27648, 40, 8),
        ]
        return [cls.sized(*row, 100352, 4096, rope_theta=5e5, norm_eps=1e-6) for row in rows]

    def norm(self) -> Norm:
        return replace(super().norm(), saves_wide=True)

    def layer(self, attention: Block, mlp: Mlp) -> Layer:
        return attention, self.norm(), mlp, self.norm()

    def attention(self) -> Attention:
        return replace(super().attention(), head_norm=self.head_norm(), norms_all_heads=True)
