"""Nemotron-H and Nemotron 3: each layer is a single block of Mamba-2, attention without RoPE, an MLP or experts."""

from dataclasses import dataclass, replace
from typing import Any, Self

from hpsearch.core.limits import MOST_LAYERS, MOST_PREDICTION_LAYERS
from hpsearch.core.model import Layer
from hpsearch.models.blocks import Attention, Embedding, Experts, Mamba2, Mlp, Norm
from hpsearch.models.config_json import WIDEST, ConfigJson
from hpsearch.models.pattern import Pattern
from hpsearch.models.sparse import Sparse, grouped_router, grouped_router_keys

MAMBA, ATTENTION, MLP, EXPERTS = "M", "*", "-", "E"
_LETTERS = {"mamba": MAMBA, "linear_attention": MAMBA, "attention": ATTENTION, "full_attention": ATTENTION}
_LETTERS |= {"mlp": MLP, "moe": EXPERTS}
_8B = "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"
_SIZES = {  # each field with its config keys: the current one, and then any older one
    "mamba_heads": ("mamba_num_heads",),
    "mamba_head_dim": ("mamba_head_dim",),
    "mamba_groups": ("n_groups", "mamba_n_groups"),
    "state_size": ("ssm_state_size",),
    "conv_kernel": ("conv_kernel", "mamba_d_conv"),
    "scan_chunk": ("chunk_size", "mamba_chunk_size"),
}


@dataclass(frozen=True, kw_only=True)
class NemotronH(Sparse):
    family: str = "nemotron_h"
    model_type = "nemotron_h"
    experts_keys = ("n_routed_experts", "num_local_experts")
    modules = replace(
        Sparse.modules,
        trains_whole=True,
        lora_targets={**Sparse.modules.lora_targets, "in_proj": ("scan_in",), "out_proj": ("scan_out",)},
        usual_lora_targets=("q_proj", "k_proj", "v_proj", "o_proj"),  # PEFT's
    )

    gated_mlp: bool = False
    layer_pattern: Pattern
    prediction_pattern: str = ATTENTION + EXPERTS
    mamba_heads: int = 128
    mamba_head_dim: int = 64
    mamba_groups: int = 8
    state_size: int = 128
    conv_kernel: int = 4
    scan_chunk: int = 128
    conv_bias: bool = True
    mamba_bias: bool = False
    expert_latent: int | None = None

    @classmethod
    def read(cls, config: ConfigJson) -> Self:
        letters = _letters(config, "layers_block_type", "hybrid_override_pattern")
        if not letters:
            config.required("hybrid_override_pattern")
        sizes = replace(config, values=config.values | {"num_hidden_layers": len(letters)}).sizes(
            ffn=config.whole("intermediate_size", 21504), longest=config.longest(4096), tied=False
        )
        sizes["num_kv_heads"] = config.optional("num_key_value_heads", 8, WIDEST) or sizes["num_heads"]
        for name, keys in _SIZES.items():
            sizes[name] = config.whole(keys[-1], config.whole(keys[0], getattr(cls, name), WIDEST), WIDEST)
        shape = cls(
            **sizes,
            layer_pattern=Pattern.found_in(tuple(letters)),
            head_size=config.whole("head_dim", config.whole("attention_head_dim", 128, WIDEST), WIDEST),
            dense_ffn_size=sizes["ffn_hidden_size"],
            activation=config.activation("mlp_hidden_act", "relu2"),
            norm_eps=config.positive("layer_norm_epsilon", 1e-5),
            mlp_bias=config.flag("mlp_bias", False),
            conv_bias=config.flag("mamba_conv_bias", config.flag("use_conv_bias", True)),
            mamba_bias=config.flag("use_bias", False),
            mtp_layers=config.whole("num_nextn_predict_layers", 0, MOST_PREDICTION_LAYERS, least=0),
            prediction_pattern=_letters(config, "mtp_layers_block_type", "mtp_hybrid_override_pattern")
            or cls.prediction_pattern,
        )
        return shape._with_experts_of(config) if EXPERTS in letters else shape  # dense configs have these keys too

    def _with_experts_of(self, config: ConfigJson) -> Self:
        config.insist("mlp_bias", False)
        return replace(
            self,
            **self.experts_of(config, 8, 2),
            ffn_hidden_size=config.whole("moe_intermediate_size", 7688),
            shared_ffn_size=config.whole("moe_shared_expert_intermediate_size", 7688),
            expert_latent=config.optional("moe_latent_size", most=WIDEST),
            router=grouped_router(config, 1, 1, 1),
        )

    @classmethod
    def usual_shapes(cls) -> list[Self]:
        pattern, options = Pattern.found_in(tuple(_8B)), {"head_size": 128, "activation": "relu2", "norm_eps": 1e-5}
        return [cls.sized(52, 4096, 21504, 32, 8, 131072, 8192, layer_pattern=pattern, **options)]

    def problem(self) -> str | None:
        if self.mamba_heads % self.mamba_groups:
            return f"n_groups={self.mamba_groups} is not allowed: it must divide mamba_num_heads={self.mamba_heads}."
        return None

    def embedding(self) -> Embedding:
        return replace(super().embedding(), positions=0)

    def layers(self) -> tuple[Layer, ...]:
        by_letter = self._by_letter()
        return tuple(by_letter[letter] for letter in self.layer_pattern.spelled_out(self.num_layers))

    def prediction_layer(self) -> Layer:
        return tuple(block for letter in self.prediction_pattern for block in self._by_letter()[letter])

    def norm(self) -> Norm:
        return replace(super().norm(), saves_wide=True)

    def attention(self) -> Attention:
        return replace(super().attention(), rotary=0)

    def mlp(self) -> Mlp:
        mlp = super().mlp()
        return replace(mlp, latent=self.expert_latent) if isinstance(mlp, Experts) else mlp

    def transformers_keys(self) -> dict[str, Any]:
        keys = super().transformers_keys() | {keys[0]: getattr(self, name) for name, keys in _SIZES.items()}
        keys |= {"mlp_hidden_act": keys.pop("hidden_act"), "layer_norm_epsilon": keys.pop("rms_norm_eps", 1e-5)}
        keys |= {"use_conv_bias": self.conv_bias, "use_bias": self.mamba_bias}
        keys["hybrid_override_pattern"] = "".join(self.layer_pattern.spelled_out(self.num_layers))
        if not self.num_experts:
            return keys
        return (keys | grouped_router_keys(self.routing())) | {
            "intermediate_size": self.dense_ffn_size,
            "moe_intermediate_size": self.ffn_hidden_size,
            "moe_shared_expert_intermediate_size": self.shared_ffn_size,
            "moe_latent_size": self.expert_latent,
        }

    def _by_letter(self) -> dict[str, Layer]:
        mamba = Mamba2(
            length=self.seq_length,
            hidden=self.hidden_size,
            heads=self.mamba_heads,
            head_dim=self.mamba_head_dim,
            groups=self.mamba_groups,
            state_dim=self.state_size,
            conv_kernel=self.conv_kernel,
            conv_bias=self.conv_bias,
            scan_chunk=self.scan_chunk,
            bias=self.mamba_bias,
            dropout=False,
        )
        dense = self.dense_mlp() if self.num_experts else self.mlp()
        blocks = {MAMBA: mamba, ATTENTION: self.attention(), MLP: dense, EXPERTS: self.mlp()}
        return {letter: (self.norm(), block) for letter, block in blocks.items()}


def _letters(config: ConfigJson, list_key: str, text_key: str) -> str:
    """One letter for each layer's type. A config gives either a list of names or a string of letters."""
    if (names := config.values.get(list_key)) is not None:
        if not isinstance(names, list) or len(names) > MOST_LAYERS or any(str(name) not in _LETTERS for name in names):
            raise config.refusal(list_key, f"it must list up to {MOST_LAYERS:,} layers, from {', '.join(_LETTERS)}")
        return "".join(_LETTERS[name] for name in names)
    letters = config.text(text_key, "").upper()
    if len(letters) > MOST_LAYERS or not set(letters) <= {*_LETTERS.values()}:
        raise config.refusal(text_key, f"it must have M, *, - or E for each layer, and at most {MOST_LAYERS:,} layers")
    return letters
