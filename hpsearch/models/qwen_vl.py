"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: Qwen's language models, behind a vision tower that takes images of any size."""

from dataclasses import dataclass, replace
from typing import Any, Self

from hpsearch.core.limits import MOST_LAYERS
from hpsearch.models.config_json import WIDEST, ConfigJson
from hpsearch.models.qwen import Qwen2, Qwen3
from hpsearch.models.qwen_moe import Qwen3Moe
from hpsearch.models.vision import Vision

_WHOLE = replace(Qwen2.modules, trains_whole=True)  # their rotary positions have three axes


def _vision(
    config: ConfigJson, width: int, ffn_size: int, *, depth: int, patch: int, outputs: str = "out_hidden_size"
) -> Vision:
    tower = config.section("vision_config")
    merged = tower.whole("spatial_merge_size", 2, WIDEST) ** 2
    frames, channels = tower.whole("temporal_patch_size", 2, WIDEST), tower.whole("in_channels", 3, WIDEST)
    return Vision(
        config=config.as_text(vision_config=tower.values),
        depth=tower.whole("depth", depth, MOST_LAYERS),
        width=width,
        ffn_size=ffn_size,
        heads=tower.whole("num_heads", 16, width),
        patch_values=channels * frames * tower.whole("patch_size", patch, WIDEST) ** 2,
        patches_per_token=merged,
        projector=(merged * width,) * 2,
        last_outputs=tower.whole(outputs, 3584, WIDEST),
        small_parameters=2 * width,  # the projector's norm
    )


def qwen3_vision(config: ConfigJson, feeds_several_layers: bool) -> Vision:
    tower = config.section("vision_config")
    width = tower.whole("hidden_size", 1152, WIDEST)
    vision = _vision(config, width, tower.whole("intermediate_size", 4304), depth=27, patch=16)
    further = len(tower.numbers("deepstack_visual_indexes", (8, 16, 24))) * feeds_several_layers
    table_and_bias = (tower.whole("num_position_embeddings", 2304) + 1) * width
    small = vision.small_parameters * (1 + further * vision.patches_per_token) + table_and_bias
    return replace(vision, projectors=1 + further, small_parameters=small)


class _WithVision:
    """Gives the standard shapes of a text family the vision tower that its config has by default."""

    @classmethod
    def usual_shapes(cls) -> list[Any]:
        return [shape.with_usual_vision() for shape in super().usual_shapes()]  # type: ignore[misc]


@dataclass(frozen=True, kw_only=True)
class Qwen2Vl(_WithVision, Qwen2):
    family: str = "qwen2_vl"
    model_type = "qwen2_vl_text"
    vision_type = "qwen2_vl"
    projected_key = "hidden_size"
    modules = _WHOLE

    @classmethod
    def read(cls, config: ConfigJson) -> Self:
        return super().read(config.with_defaults(num_key_value_heads=8, rope_theta=1e6, rms_norm_eps=1e-5))

    @classmethod
    def read_vision(cls, config: ConfigJson) -> Vision:
        tower = config.section("vision_config")
        width = tower.whole("embed_dim", 1280, WIDEST)
        ffn_size = int(width * (tower.positive("mlp_ratio", most=1024) or 4))
        return _vision(config, width, ffn_size, depth=32, patch=14, outputs=cls.projected_key)

    def transformers_keys(self) -> dict[str, Any]:
        """Adds the M-RoPE sections, which divide a head's rotary angles among the three position axes."""
        pairs, keys = self.head_dim // 2, super().transformers_keys()
        sections = [pairs - 2 * (spatial := pairs * 3 // 8), spatial, spatial]
        return keys | {"rope_scaling": keys.get("rope_scaling", {"rope_type": "default"}) | {"mrope_section": sections}}


@dataclass(frozen=True, kw_only=True)
class Qwen25Vl(Qwen2Vl):
    family: str = "qwen2_5_vl"
    model_type = "qwen2_5_vl_text"
    vision_type = "qwen2_5_vl"
    projected_key = "out_hidden_size"

    @classmethod
    def read_vision(cls, config: ConfigJson) -> Vision:
        tower = config.section("vision_config")
        width = tower.whole("hidden_size", 3584, WIDEST)
        return replace(
            _vision(config, width, tower.whole("intermediate_size", 3420), depth=32, patch=14),
            is_like_llama=True,
            small_parameters=width,
            window=max(tower.whole("window_size", 112) // tower.whole("patch_size", 14), 1) ** 2,
            global_layers=tower.numbers("fullatt_block_indexes", (7, 15, 23, 31)),
        )


@dataclass(frozen=True, kw_only=True)
class Qwen3Vl(_WithVision, Qwen3):
    family: str = "qwen3_vl"
    model_type = "qwen3_vl_text"
    vision_type = "qwen3_vl"
    modules = _WHOLE

    @classmethod
    def read(cls, config: ConfigJson) -> Self:
        return super().read(config.with_defaults(rope_theta=5e5))

    @classmethod
    def read_vision(cls, config: ConfigJson) -> Vision:
        return qwen3_vision(config, feeds_several_layers=True)


@dataclass(frozen=True, kw_only=True)
class Qwen3VlMoe(_WithVision, Qwen3Moe):
    family: str = "qwen3_vl_moe"
    model_type = "qwen3_vl_moe_text"
    vision_type = "qwen3_vl_moe"
    modules = _WHOLE

    @classmethod
    def read(cls, config: ConfigJson) -> Self:
        shape = super().read(config.with_defaults(num_key_value_heads=16, rope_theta=5e5, moe_intermediate_size=1408))
        return replace(shape, router=replace(shape.router, normalized=True), sliding_window=None)

    @classmethod
    def read_vision(cls, config: ConfigJson) -> Vision:
        return qwen3_vision(config, feeds_several_layers=True)
