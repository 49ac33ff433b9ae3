"""Llama 4: one routed expert and one shared expert, and chunked attention in every layer that uses RoPE."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from hpsearch.core.limits import MOST_LAYERS
from hpsearch.models.blocks import Block, Router
from hpsearch.models.config_json import WIDEST, ConfigJson
from hpsearch.models.pattern import Pattern
from hpsearch.models.sparse import DENSE, SPARSE, Sparse, every
from hpsearch.models.vision import Vision

ROTARY, UNROTATED = "rotary", "unrotated"
_EVERY_FOURTH = every(4, UNROTATED, ROTARY)
_ROUTER = Router(score="sigmoid", normalized=False, weighs_inputs=True, balancing_loss=0.001)


@dataclass(frozen=True, kw_only=True)
class Llama4(Sparse):
    family: str = "llama4"
    model_type = "llama4_text"
    vision_type = "llama4"
    modules = replace(Sparse.modules, trains_whole=True)

    head_size: int | None = 128
    router: Router = _ROUTER
    rotary_pattern: Pattern = _EVERY_FOURTH
    chunk: int | None = 8192
    norms_heads: bool = True
    tunes_temperature: bool = True

    @classmethod
    def read(cls, config: ConfigJson) -> Self:
        shape = cls.read_common(config, kv_heads=8, head_dim=128, longest=131072, rope_theta=5e5, norm_eps=1e-5)
        mlps = every(config.whole("interleave_moe_layer_step", 1, MOST_LAYERS), SPARSE, DENSE)
        if config.values.get("moe_layers") is not None:
            mlps = Pattern(repeated=(DENSE,)).except_at(config.numbers("moe_layers", ()), SPARSE, shape.num_layers)
        rotary = every(config.whole("no_rope_layer_interval", 4, MOST_LAYERS), UNROTATED, ROTARY)
        if listed := config.numbers("no_rope_layers", ()):  # despite the name, 1 means that the layer uses RoPE
            rotary = Pattern.found_in(tuple(ROTARY if has_them else UNROTATED for has_them in listed))
        return replace(
            shape,
            **cls.experts_of(config, 16, 1),
            dense_ffn_size=config.whole("intermediate_size_mlp", 16384),
            mlp_pattern=mlps,
            rotary_pattern=rotary,
            router=replace(_ROUTER, balancing_loss=config.coefficient("router_aux_loss_coef", 0.001)),
            chunk=config.optional("attention_chunk_size", 8192),
            norms_heads=config.flag("use_qk_norm", True),
            tunes_temperature=config.values.get("attn_temperature_tuning", True) not in (False, None),  # some say 4
            attention_bias=config.flag("attention_bias", False),
        )

    @classmethod
    def read_vision(cls, config: ConfigJson) -> Vision | None:
        if not (tower := config.section("vision_config")).values:
            return None
        width, patch = tower.whole("hidden_size", 768, WIDEST), tower.whole("patch_size", 14, WIDEST)
        ffn_size, patches = tower.whole("intermediate_size", 5632), (tower.whole("image_size", 448) // patch) ** 2
        merged = round((tower.positive("pixel_shuffle_ratio", most=1) or 0.5) ** -2)
        inner = tower.whole("projector_input_dim", 4096), tower.whole("projector_output_dim", 4096)
        return Vision(
            config=config.as_text(vision_config=tower.values),
            depth=tower.whole("num_hidden_layers", 34, MOST_LAYERS),
            width=width,
            ffn_size=ffn_size,
            heads=tower.whole("num_attention_heads", 16, width),
            patch_values=tower.whole("num_channels", 3, WIDEST) * patch**2,
            patches_per_token=merged,
            tokens_per_image=max(patches // merged, 1),
            extra_patches=1,
            projector=(ffn_size, *inner),
            last_inputs=tower.whole("vision_output_dim", 7680),
            projector_bias=False,
            small_parameters=(patches + 1 + 1 + 4) * width,  # positions, the class token and two norms
        )

    @classmethod
    def usual_shapes(cls) -> list[Self]:
        scout = cls.sized(48, 5120, 8192, 40, 8, 202048, 8192, num_experts=16, experts_per_token=1, rope_theta=5e5)
        scout = replace(scout, dense_ffn_size=16384, norm_eps=1e-5)
        return [scout, replace(scout, num_experts=128, mlp_pattern=every(2, SPARSE, DENSE), norms_heads=False)]

    @property
    def shared_width(self) -> int:
        return self.ffn_hidden_size

    def attentions(self) -> Sequence[Block]:
        plain, norm = self.attention(), replace(self.head_norm(), learned=False) if self.norms_heads else None
        by_type = {
            ROTARY: replace(plain, chunk=self.chunk, head_norm=norm).at_length(self.seq_length),
            UNROTATED: replace(plain, rotary=0, tunes_temperature=self.tunes_temperature),
        }
        return [by_type[name] for name in self.rotary_pattern.spelled_out(self.num_layers)]

    def transformers_keys(self) -> dict[str, Any]:
        return super().transformers_keys() | {
            "intermediate_size_mlp": self.dense_ffn_size,
            "moe_layers": self.layers_that_are(SPARSE),
            "no_rope_layers": [int(name == ROTARY) for name in self.rotary_pattern.spelled_out(self.num_layers)],
            "attention_chunk_size": self.chunk,
            "use_qk_norm": self.norms_heads,
            "attn_temperature_tuning": self.tunes_temperature,
        }
