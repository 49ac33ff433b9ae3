"""GPT-NeoX and Pythia: GPT-3 with rotary positions on part of each head, and attention beside the MLP."""

from dataclasses import replace

from hpsearch.core.job import ModelSpec
from hpsearch.models.config_json import ConfigJson
from hpsearch.models.decoder import CLASSIC
from hpsearch.models.family import Family, even_heads_problem


def _read(config: ConfigJson) -> ModelSpec:
    longest = config.whole("max_position_embeddings", 2048)
    return replace(
        config.shape("gpt_neox", ffn=config.required("intermediate_size"), longest=longest, tied=False),
        attention_bias=config.flag("attention_bias", True),
        activation=config.activation("hidden_act", "gelu"),
        parallel_residual=config.flag("use_parallel_residual", True),
        rotary_share=config.rope("partial_rotary_factor", "rotary_pct", 0.25, most=1),
        rope_theta=config.rope("rope_theta", "rotary_emb_base", 1e4),
        norm_eps=config.positive("layer_norm_eps"),
    )


_20B = ModelSpec("gpt_neox", 44, 6144, 24576, 64, 64, 50432, 2048, tied_embeddings=False, gated_mlp=False)
FAMILY = Family(
    architecture=replace(CLASSIC, rotary=True, rotates_views=True, dropout=False).stack,
    shapes=(replace(_20B, parallel_residual=True, rotary_share=0.25),),
    model_type="gpt_neox",
    read=_read,
    shape_problem=even_heads_problem,
)
