"""Qwen3-Next and Qwen3.5: linear attention in most layers, and gated full attention in the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from hpsearch.core.limits import MOST_LAYERS, MOST_PREDICTION_LAYERS
from hpsearch.models.blocks import Attention, Block, Experts, GatedDeltaNet, Mlp, Norm
from hpsearch.models.config_json import WIDEST, ConfigJson
from hpsearch.models.pattern import Pattern
from hpsearch.models.qwen_moe import ROUTER, QwenExperts
from hpsearch.models.qwen_vl import qwen3_vision
from hpsearch.models.sparse import every
from hpsearch.models.vision import Vision
from hpsearch.models.windows import FULL

LINEAR = "linear_attention"
_EVERY_FOURTH = every(4, FULL, LINEAR)
_SIZES = {  # each field with its config key
    "linear_key_heads": "linear_num_key_heads",
    "linear_value_heads": "linear_num_value_heads",
    "linear_key_dim": "linear_key_head_dim",
    "linear_value_dim": "linear_value_head_dim",
    "conv_kernel": "linear_conv_kernel_dim",
}


@dataclass(frozen=True, kw_only=True)
class _Hybrid(QwenExperts):
    modules = replace(
        QwenExperts.modules,
        trains_whole=True,
        lora_targets={
            **QwenExperts.modules.lora_targets,
            **dict.fromkeys(("in_proj_qkvz", "in_proj_qkv"), ("scan_in",)),
            **dict.fromkeys(("in_proj_ba", "in_proj_z", "in_proj_b", "in_proj_a"), ()),  # counted with the above
            "out_proj": ("scan_out",),
        },
    )

    head_size: int | None = 256
    rotary_share: float = 0.25
    attention_pattern: Pattern = _EVERY_FOURTH
    linear_key_heads: int = 16
    linear_value_heads: int = 32
    linear_key_dim: int = 128
    linear_value_dim: int = 128
    conv_kernel: int = 4

    @classmethod
    def _read_attention(cls, config: ConfigJson, kv_heads: int) -> Self:
        shape = cls.read_common(config, kv_heads=kv_heads, head_dim=256, norm_eps=1e-6)
        usual = every(config.whole("full_attention_interval", 4, MOST_LAYERS), FULL, LINEAR)
        sizes: dict[str, Any] = {name: config.whole(key, getattr(cls, name), WIDEST) for name, key in _SIZES.items()}
        return replace(
            shape,
            **sizes,
            attention_pattern=config.pattern("layer_types", (FULL, LINEAR), shape.num_layers, usual),
            attention_bias=config.flag("attention_bias", False),
            rotary_share=config.rotary_share(0.25),
            mtp_layers=config.whole("mtp_num_hidden_layers", 0, MOST_PREDICTION_LAYERS, least=0),
        )

    @classmethod
    def _read_sparse(cls, config: ConfigJson, count: int, per_token: int) -> Self:
        shape = cls._read_attention(config.with_defaults(intermediate_size=5632), kv_heads=2)
        shape = shape.with_experts_of(config, count=count, per_token=per_token, width=512, normalized=True)
        return replace(shape, shared_ffn_size=config.whole("shared_expert_intermediate_size", 512))

    @classmethod
    def _sized_sparse(cls, layers: int, vocab: int, count: int, per_token: int) -> Self:
        shape = cls.sized(layers, 2048, 512, 16, 2, vocab, 4096, rope_theta=1e7, norm_eps=1e-6, router=ROUTER)
        return replace(shape, num_experts=count, experts_per_token=per_token, shared_ffn_size=512, dense_ffn_size=5632)

    def problem(self) -> str | None:
        if self.linear_value_heads % self.linear_key_heads:
            allowed = f"it must divide linear_num_value_heads={self.linear_value_heads}"
            return f"linear_num_key_heads={self.linear_key_heads} is not allowed: {allowed}."
        return super().problem()

    def norm(self) -> Norm:
        return replace(super().norm(), saves_wide=True, zero_centered=True)

    def attention(self) -> Attention:
        return replace(super().attention(), rotary=self.rotary_share, output_gate=True)

    def attentions(self) -> Sequence[Block]:
        linear = GatedDeltaNet(
            length=self.seq_length,
            hidden=self.hidden_size,
            heads=self.linear_value_heads,
            head_dim=self.linear_value_dim,
            groups=self.linear_key_heads,
            state_dim=self.linear_key_dim,
            conv_kernel=self.conv_kernel,
            bias=False,
            dropout=False,
        )
        by_type = {FULL: self.attention(), LINEAR: linear}
        return [by_type[name] for name in self.attention_pattern.spelled_out(self.num_layers)]

    def mlp(self) -> Mlp:
        mlp = super().mlp()
        return replace(mlp, shared_gate=True) if isinstance(mlp, Experts) else mlp

    def transformers_keys(self) -> dict[str, Any]:
        keys = super().transformers_keys() | {key: getattr(self, name) for name, key in _SIZES.items()}
        keys |= {"shared_expert_intermediate_size": self.shared_ffn_size} if self.num_experts else {}
        types = list(self.attention_pattern.spelled_out(self.num_layers))
        return keys | {"layer_types": types, "partial_rotary_factor": self.rotary_share}


@dataclass(frozen=True, kw_only=True)
class Qwen3Next(_Hybrid):
    family: str = "qwen3_next"
    model_type = "qwen3_next"

    @classmethod
    def read(cls, config: ConfigJson) -> Self:
        return cls._read_sparse(config, count=512, per_token=10)

    @classmethod
    def usual_shapes(cls) -> list[Self]:
        return [cls._sized_sparse(48, 151936, count=512, per_token=10)]


@dataclass(frozen=True, kw_only=True)
class Qwen35(_Hybrid):
    family: str = "qwen3_5"
    model_type = "qwen3_5_text"
    vision_type = "qwen3_5"

    @classmethod
    def read(cls, config: ConfigJson) -> Self:
        return cls._read_attention(config, kv_heads=4)

    @classmethod
    def read_vision(cls, config: ConfigJson) -> Vision:
        return qwen3_vision(config, feeds_several_layers=False)

    @classmethod
    def usual_shapes(cls) -> list[Self]:
        return [cls.sized(32, 4096, 12288, 16, 4, 248320, 4096, rope_theta=1e7, norm_eps=1e-6)]


@dataclass(frozen=True, kw_only=True)
class Qwen35Moe(Qwen35):
    family: str = "qwen3_5_moe"
    model_type = "qwen3_5_moe_text"
    vision_type = "qwen3_5_moe"

    @classmethod
    def read(cls, config: ConfigJson) -> Self:
        unused = ("decoder_sparse_step", "mlp_only_layers", "norm_topk_prob")
        return cls._read_sparse(config.without(*unused), count=256, per_token=8)

    @classmethod
    def usual_shapes(cls) -> list[Self]:
        return [cls._sized_sparse(40, 248320, count=256, per_token=8)]
