"""DeepSeek-V2 and V3, and Kimi-K2: latent attention, dense first layers, and many small experts beside shared ones."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from hpsearch.core.limits import MOST_EXPERTS, MOST_LAYERS, MOST_PREDICTION_LAYERS
from hpsearch.models.blocks import Attention, LatentAttention, RopeScaling, Router
from hpsearch.models.config_json import WIDEST, ConfigJson
from hpsearch.models.pattern import Pattern
from hpsearch.models.sparse import DENSE, SPARSE, Sparse, grouped_router, grouped_router_keys
from hpsearch.models.vision import Vision

_LATENT_NORM_EPS = 1e-6  # whatever the config says for the other norms
_V3_ROUTER = Router(score="sigmoid", scale=2.5, groups=8, groups_per_token=4, balancing_bias=True, in_fp32=True)
_V3_YARN = RopeScaling(
    kind="yarn",
    text='{"beta_fast": 32.0, "beta_slow": 1.0, "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0, '
    '"original_max_position_embeddings": 4096}',
)


def dense_first(layers: int) -> Pattern:
    return Pattern(first=(DENSE,) * layers, repeated=(SPARSE,))


@dataclass(frozen=True, kw_only=True)
class DeepseekExperts(Sparse):
    """Reads DeepSeek's config keys for experts, which GLM also uses."""

    experts_keys = ("n_routed_experts", "num_local_experts", "num_experts")
    scaled_with_width = ("ffn_hidden_size", "dense_ffn_size")

    shared_experts: int = 0

    def with_experts_of(
        self, config: ConfigJson, *, count: int, per_token: int, width: int, shared: int, dense_layers: int, mtp: int
    ) -> Self:
        if config.whole("moe_layer_freq", 1) != 1:
            raise config.refusal("moe_layer_freq", "only 1 is supported")
        mtp = config.whole("num_mtp_layers", mtp, MOST_PREDICTION_LAYERS, least=0)
        return replace(
            self,
            **self.experts_of(config, count, per_token),
            dense_ffn_size=self.ffn_hidden_size,
            ffn_hidden_size=config.whole("moe_intermediate_size", width),
            shared_experts=config.optional("n_shared_experts", shared, MOST_EXPERTS, least=0) or 0,
            mlp_pattern=dense_first(config.whole("first_k_dense_replace", dense_layers, MOST_LAYERS, least=0)),
            mtp_layers=config.whole("num_nextn_predict_layers", mtp, MOST_PREDICTION_LAYERS, least=0),
        )

    @property
    def shared_width(self) -> int:
        return self.shared_ffn_size or self.shared_experts * self.ffn_hidden_size

    def transformers_keys(self) -> dict[str, Any]:
        return (super().transformers_keys() | grouped_router_keys(self.routing())) | {
            "intermediate_size": self.dense_ffn_size,
            "moe_intermediate_size": self.ffn_hidden_size,
            "n_shared_experts": self.shared_experts,
            "first_k_dense_replace": len(self.mlp_pattern.first),
            "num_nextn_predict_layers": self.mtp_layers,
        }


@dataclass(frozen=True, kw_only=True)
class _Deepseek(DeepseekExperts):
    """`head_size` is the part of a query or key that RoPE does not rotate."""

    modules = replace(
        Sparse.modules,
        generates_whole=True,
        columns=("mlp.gate_proj", "mlp.up_proj"),
        latent_columns=("self_attn.q_proj", "self_attn.q_b_proj", "self_attn.kv_b_proj"),
        to_latents=("self_attn.q_a_*", "self_attn.kv_a_*"),
        norms=("input_layernorm", "post_attention_layernorm"),
        lora_targets={
            **Sparse.modules.lora_targets,
            **{"q_a_proj": ("q_down",), "q_b_proj": ("q_up",), "kv_b_proj": ("kv_up",)},
            "kv_a_proj_with_mqa": ("kv_down",),
        },
        usual_lora_targets=("q_proj", "q_b_proj", "kv_b_proj"),
    )

    head_size: int | None = 128
    rotary_dim: int = 64
    value_dim: int = 128
    query_rank: int | None = 1536
    kv_rank: int = 512
    interleaves_rotary: bool = True

    @classmethod
    def _read_attention(cls, config: ConfigJson, longest: int) -> Self:
        shape = cls.read_common(config.without("head_dim"), longest=longest)
        return replace(
            shape,
            num_kv_heads=shape.num_heads,
            head_size=config.whole("qk_nope_head_dim", 128, WIDEST),
            rotary_dim=config.whole("qk_rope_head_dim", 64, WIDEST),
            value_dim=config.whole("v_head_dim", 128, WIDEST),
            query_rank=config.optional("q_lora_rank", 1536, WIDEST),
            kv_rank=config.whole("kv_lora_rank", 512, WIDEST),
            attention_bias=config.flag("attention_bias", False),
        )

    def head_size_for(self, hidden_size: int, heads: int) -> int | None:
        """The heads are projected from the latents, so their size does not depend on the hidden size."""
        return self.head_size

    def problem(self) -> str | None:
        if self.num_kv_heads != self.num_heads:
            return f"num_kv_heads={self.num_kv_heads} is not allowed: in latent attention it must equal num_heads."
        if self.rotary_dim % 2:
            return f"qk_rope_head_dim={self.rotary_dim} is not allowed: rotary positions need an even number."
        return None

    def attention(self) -> Attention:
        whole = self.head_dim + self.rotary_dim
        return LatentAttention(
            **vars(replace(super().attention(), head_dim=whole, rotary=self.rotary_dim / whole)),
            query_rank=self.query_rank,
            kv_rank=self.kv_rank,
            value_dim=self.value_dim,
            latent_norm=replace(self.norm(), eps=_LATENT_NORM_EPS),
        )

    def transformers_keys(self) -> dict[str, Any]:
        keys = super().transformers_keys()
        return keys | {
            "qk_nope_head_dim": keys.pop("head_dim"),
            "qk_rope_head_dim": self.rotary_dim,
            "v_head_dim": self.value_dim,
            "q_lora_rank": self.query_rank,
            "kv_lora_rank": self.kv_rank,
            "rope_interleave": self.interleaves_rotary,
        }


@dataclass(frozen=True, kw_only=True)
class DeepseekV2(_Deepseek):
    family: str = "deepseek_v2"
    model_type = "deepseek_v2"

    @classmethod
    def read(cls, config: ConfigJson) -> Self:
        config.insist("mlp_bias", False)
        is_grouped = config.text("topk_method", "greedy") == "group_limited_greedy"
        router = grouped_router(config if is_grouped else config.without("n_group", "topk_group"), 1, 1, 1)
        shape = cls._read_attention(config, longest=2048).with_experts_of(
            config, count=64, per_token=6, width=1407, shared=2, dense_layers=0, mtp=0
        )
        return replace(shape, router=replace(router, score="softmax", normalized=False, balancing_bias=False))

    @classmethod
    def usual_shapes(cls) -> list[Self]:
        common: dict[str, Any] = {"experts_per_token": 6, "shared_experts": 2, "mlp_pattern": dense_first(1)}
        common |= {"rope_theta": 1e4, "norm_eps": 1e-6, "router": Router(normalized=False, in_fp32=True)}
        lite = cls.sized(27, 2048, 1408, 16, 16, 102400, 4096, num_experts=64, dense_ffn_size=10944, **common)
        full = cls.sized(60, 5120, 1536, 128, 128, 102400, 4096, num_experts=160, dense_ffn_size=12288, **common)
        router = replace(full.router, scale=16, groups=8, groups_per_token=3)
        return [replace(lite, query_rank=None), replace(full, router=router)]

    def transformers_keys(self) -> dict[str, Any]:
        method = "group_limited_greedy" if self.routing().groups > 1 else "greedy"
        return super().transformers_keys() | {"topk_method": method}


@dataclass(frozen=True, kw_only=True)
class DeepseekV3(_Deepseek):
    family: str = "deepseek_v3"
    model_type = "deepseek_v3"

    @classmethod
    def read(cls, config: ConfigJson) -> Self:
        shape = cls._read_attention(config, longest=4096).with_experts_of(
            config, count=256, per_token=8, width=2048, shared=1, dense_layers=3, mtp=1
        )
        interleaves = config.flag("rope_interleave", True)
        return replace(shape, router=grouped_router(config, 8, 4, 2.5), interleaves_rotary=interleaves)

    @classmethod
    def usual_shapes(cls) -> list[Self]:
        full = cls.sized(
            *(61, 7168, 2048, 128, 128, 129280, 4096),
            **{"num_experts": 256, "experts_per_token": 8, "shared_experts": 1, "dense_ffn_size": 18432},
            mlp_pattern=dense_first(3),
            router=_V3_ROUTER,
            mtp_layers=1,
            rope_theta=1e4,
            rope_scaling=_V3_YARN,
            norm_eps=1e-6,
        )
        small = replace(full, mlp_pattern=dense_first(1), mtp_layers=0, rope_scaling=None, experts_per_token=2)
        toy = replace(small, num_layers=2, hidden_size=128, ffn_hidden_size=64, dense_ffn_size=256, vocab_size=1024)
        toy = replace(toy, num_heads=4, num_kv_heads=4, head_size=16, rotary_dim=16, value_dim=16, num_experts=4)
        medium = replace(small, num_layers=27, hidden_size=2048, ffn_hidden_size=1408, dense_ffn_size=10944)
        medium = replace(medium, num_heads=16, num_kv_heads=16, num_experts=64, experts_per_token=6)
        return [replace(toy, query_rank=48, kv_rank=32), medium, full]


@dataclass(frozen=True, kw_only=True)
class KimiK2(DeepseekV3):
    """transformers builds Kimi-K2 as a DeepSeek-V3. Kimi-K2.5 adds a vision tower."""

    family: str = "kimi_k2"
    other_types = ("kimi_k2",)
    vision_type = "kimi_k25"
    is_tied_with_vision = True

    @classmethod
    def usual_shapes(cls) -> list[Self]:
        shape = replace(super().usual_shapes()[-1], num_heads=64, num_kv_heads=64, vocab_size=163840, num_experts=384)
        router = replace(_V3_ROUTER, scale=2.827, groups=1, groups_per_token=1)
        return [
            replace(shape, mlp_pattern=dense_first(1), router=router, mtp_layers=0, rope_theta=5e4, rope_scaling=None)
        ]

    @classmethod
    def read_vision(cls, config: ConfigJson) -> Vision:
        tower = config.section("vision_config")

        def size(key: str, default: int, most: int = WIDEST) -> int:
            """The publisher's config has the same keys with the prefix vt_."""
            return tower.whole(key, tower.whole(f"vt_{key}", default, most), most)

        width, merged = size("hidden_size", 1152), math.prod(tower.numbers("merge_kernel_size", (2, 2), least=1))
        sizes = {"num_hidden_layers": size("num_hidden_layers", 27, MOST_LAYERS), "hidden_size": width}
        sizes |= {"intermediate_size": size("intermediate_size", 4304)}
        sizes |= {"num_attention_heads": size("num_attention_heads", 16)}
        positions = size("pos_emb_height", 64) * size("pos_emb_width", 64)
        return Vision(
            config=config.as_text(vision_config=tower.values | sizes, projection_hidden_size=width),
            depth=sizes["num_hidden_layers"],
            width=width,
            ffn_size=sizes["intermediate_size"],
            heads=sizes["num_attention_heads"],
            patch_values=3 * size("patch_size", 14) ** 2,
            patches_per_token=merged,
            projector=(merged * width,) * 2,
            small_parameters=(positions + 1 + 2 + 2) * width,  # a bias, and two norms
        )
