"""Gemma: Llama with GELU, wide heads and a tied head. Gemma 2 and 3 add norms, and windows in most layers."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from hpsearch.core.identity import UNTIMED
from hpsearch.core.limits import MOST_LAYERS
from hpsearch.core.model import Layer
from hpsearch.models.blocks import Attention, Block, Embedding, Head, Mlp, Norm
from hpsearch.models.config_json import WIDEST, ConfigJson
from hpsearch.models.llama import LlamaLike
from hpsearch.models.pattern import Pattern
from hpsearch.models.vision import Vision
from hpsearch.models.windows import FULL, SLIDING, Windowed

_GELU = "gelu_pytorch_tanh"
_GEMMA_3_DEFAULTS = {"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26}
_GEMMA_3_DEFAULTS |= {"num_attention_heads": 8}


@dataclass(frozen=True, kw_only=True)
class Gemma(LlamaLike):
    family: str = "gemma"
    model_type = "gemma"

    head_size: int | None = 256
    tied_embeddings: bool = True
    activation: str | None = _GELU

    @classmethod
    def read(cls, config: ConfigJson) -> Self:
        return cls._read_any(config, kv_heads=16)

    @classmethod
    def _read_any(cls, config: ConfigJson, kv_heads: int) -> Self:
        config.insist("use_bidirectional_attention", False)
        shape = cls.read_common(config, kv_heads=kv_heads, head_dim=256, longest=8192)
        return replace(shape, attention_bias=config.flag("attention_bias", False), activation=_GELU)

    @classmethod
    def usual_shapes(cls) -> list[Self]:
        return [cls.sized(28, 3072, 24576, 16, 16, 256000, 8192)]

    def embedding(self) -> Embedding:
        return replace(super().embedding(), scale=self.hidden_size**0.5)

    def norm(self) -> Norm:
        return replace(super().norm(), saves_wide=True, zero_centered=True)


@dataclass(frozen=True, kw_only=True)
class Gemma2(Gemma, Windowed):
    family: str = "gemma2"
    model_type = "gemma2"

    attention_cap: float | None = None  # tanh soft caps on the attention scores and on the logits
    logit_cap: float | None = None
    score_divisor: float = field(default=256, metadata=UNTIMED)  # scores are divided by its square root

    @classmethod
    def read(cls, config: ConfigJson) -> Self:
        return replace(
            cls._read_windowed(config, period=2),
            attention_cap=config.positive("attn_logit_softcapping", 50),
            logit_cap=config.positive("final_logit_softcapping", 30),
        )

    @classmethod
    def _read_windowed(cls, config: ConfigJson, period: int) -> Self:
        shape = replace(cls._read_any(config, kv_heads=4), activation=config.activation("hidden_activation", _GELU))
        divisor = config.positive("query_pre_attn_scalar") or cls.score_divisor
        return replace(shape.with_windows_of(config, _full_every(period)), score_divisor=divisor)

    @classmethod
    def usual_shapes(cls) -> list[Self]:
        shape = cls.sized(42, 3584, 14336, 16, 8, 256000, 8192, attention_cap=50, logit_cap=30)
        return [replace(shape, sliding_window=4096, window_pattern=_full_every(2, shape.num_layers))]

    def layer(self, attention: Block, mlp: Mlp) -> Layer:
        norm = self.norm()
        return norm, attention, norm, norm, mlp, norm

    def attention(self) -> Attention:
        scale = None if self.score_divisor == self.head_dim else self.score_divisor**-0.5
        return replace(super().attention(), capped=self.attention_cap is not None, score_scale=scale)

    def head(self) -> Head:
        return replace(super().head(), cap=self.logit_cap)

    def transformers_keys(self) -> dict[str, Any]:
        keys = super().transformers_keys() | self.window_keys()
        keys["hidden_activation"] = keys.pop("hidden_act")
        return keys | {
            "query_pre_attn_scalar": round(self.score_divisor),
            "attn_logit_softcapping": self.attention_cap and float(self.attention_cap),
            "final_logit_softcapping": self.logit_cap and float(self.logit_cap),
        }


@dataclass(frozen=True, kw_only=True)
class Gemma3(Gemma2):
    family: str = "gemma3"
    model_type = "gemma3_text"
    vision_type = "gemma3"
    is_tied_with_vision = True

    # The RoPE bases of the full-attention layers and of the sliding-window layers. rope_theta overrides the first.
    rope_thetas: tuple[float, float] = field(default=(1e6, 1e4), metadata=UNTIMED)

    @classmethod
    def read(cls, config: ConfigJson) -> Self:
        by_type = config.section("rope_parameters")
        full, sliding = (by_type.section(name) for name in (FULL, SLIDING))
        flat = replace(config, values=config.values | {"rope_parameters": full.values})
        shape = cls._read_windowed(flat, config.whole("sliding_window_pattern", 6, MOST_LAYERS))
        local = sliding.positive("rope_theta") or config.positive("rope_local_base_freq") or cls.rope_thetas[1]
        thetas = flat.rope("rope_theta", "rope_theta", cls.rope_thetas[0]), local
        return replace(shape, logit_cap=config.positive("final_logit_softcapping"), rope_theta=None, rope_thetas=thetas)

    @classmethod
    def read_with_vision(cls, config: ConfigJson) -> Self:
        """Fills in the sizes that the published configs leave out because they have their default values."""
        text = config.section("text_config").with_defaults(**_GEMMA_3_DEFAULTS)
        return super().read_with_vision(replace(config, values=config.values | {"text_config": text.values}))

    @classmethod
    def read_vision(cls, config: ConfigJson) -> Vision:
        """SigLIP, whose patches are pooled to a fixed number of tokens."""
        tower, tokens = config.section("vision_config"), config.whole("mm_tokens_per_image", 256)
        width, ffn_size = tower.whole("hidden_size", 768, WIDEST), tower.whole("intermediate_size", 3072)
        patch = tower.whole("patch_size", 16, WIDEST)
        patches = (tower.whole("image_size", 224) // patch) ** 2
        unused_head = tower.flag("vision_use_head", True) * (width * (4 * width + 2 * ffn_size + 8) + ffn_size)
        return Vision(
            config=config.as_text(vision_config=tower.values, mm_tokens_per_image=tokens),
            depth=tower.whole("num_hidden_layers", 12, MOST_LAYERS),
            width=width,
            ffn_size=ffn_size,
            heads=tower.whole("num_attention_heads", 12, width),
            patch_values=tower.whole("num_channels", 3, WIDEST) * patch**2,
            patches_per_token=max(patches // tokens, 1),
            tokens_per_image=tokens,
            rotary=False,
            projector=(width,),
            projector_bias=False,
            small_parameters=(patches + 1 + 2 + 1) * width + unused_head,  # positions, a bias and two norms
        )

    @classmethod
    def usual_shapes(cls) -> list[Self]:
        shape = cls.sized(48, 3840, 15360, 16, 8, 262208, 8192)
        return [replace(shape, sliding_window=1024, window_pattern=_full_every(6, shape.num_layers))]

    def attention(self) -> Attention:
        return replace(
            super().attention(), head_norm=self.head_norm(), rope_theta=self.rope_theta or self.rope_thetas[0]
        )

    def windowed_attention(self) -> Attention:
        return replace(super().windowed_attention(), rope_theta=self.rope_thetas[1], rope_scaling=None)

    def transformers_keys(self) -> dict[str, Any]:
        thetas = {"rope_theta": self.attention().rope_theta, "rope_local_base_freq": self.rope_thetas[1]}
        return super().transformers_keys() | thetas


def _full_every(period: int, listed: int = 0) -> Pattern:
    return Pattern(repeated=(*[SLIDING] * (period - 1), FULL), listed=listed)
