"""A causal LM that has no file of its own, made of the blocks that its modules were mapped to."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from hpsearch.core.identity import UNTIMED
from hpsearch.core.model import Inspected, Model
from hpsearch.models.blocks import Head, Weights
from hpsearch.models.llama import LlamaLike
from hpsearch.models.mapping.blocks import StreamsEmbedding
from hpsearch.models.mapping.layer import Mapped, mapped
from hpsearch.models.mapping.notes import approximations, exclusions
from hpsearch.models.mapping.survey import Part, Survey


@dataclass(frozen=True, kw_only=True)
class Other(LlamaLike):
    """Its blocks come from its survey. The inherited sizes only identify it, so read sizes from the built model."""

    # It runs with its own code, so it needs no module paths, and LoRA accepts any of the usual module names.
    modules = replace(
        LlamaLike.modules,
        trains_whole=True,
        lora_targets={
            **dict.fromkeys(("q_proj", "q", "query"), ("q",)),
            **dict.fromkeys(("k_proj", "k", "key"), ("k",)),
            **dict.fromkeys(("v_proj", "v", "value"), ("v",)),
            **dict.fromkeys(("query_key_value", "c_attn", "qkv_proj"), ("qkv",)),
            **dict.fromkeys(("o_proj", "out_proj", "o", "dense"), ("out",)),
            "c_proj": ("out", "down"),
            **dict.fromkeys(("gate_proj", "wi_0"), ("gate",)),
            **dict.fromkeys(("up_proj", "fc1", "c_fc", "dense_h_to_4h", "wi", "wi_1"), ("up",)),
            **dict.fromkeys(("down_proj", "fc2", "dense_4h_to_h", "wo"), ("down",)),
            **{"q_a_proj": ("q_down",), "q_b_proj": ("q_up",), "kv_b_proj": ("kv_up",)},
            "kv_a_proj_with_mqa": ("kv_down",),
        },
        usual_lora_targets=(),
    )

    inspected: Inspected
    survey: Survey = field(metadata=UNTIMED, repr=False)  # derived from the config, which is in the identity

    def build(self) -> Model:
        survey, (rows, width), (words, inputs) = self.survey, self.survey.table, self.survey.head
        sizes: dict[str, Any] = {"length": self.seq_length, "hidden": self.hidden_size}
        kinds = [kind.layer(survey.streams) for kind in self._kinds]
        language_model = Model(
            shape=self,
            embedding=StreamsEmbedding(**sizes, vocab=rows, width=width, streams=survey.streams),
            after_embedding=self._mapped(survey.before).layer(),
            layers=tuple(kinds[int(kind)] for kind in survey.order.spelled_out(survey.depth)),
            before_head=self._mapped(survey.after).layer(),
            head=Head(length=self.seq_length, hidden=inputs, vocab=words, bias=survey.head_bias),
            tied_embeddings=survey.is_tied,
        )
        towers = Weights(**sizes, count=survey.parameters - language_model.num_parameters)
        refusal = self._without_pp and f"pipeline parallelism is not searched, because {self._without_pp}"
        return replace(
            language_model,
            after_embedding=(*language_model.after_embedding, towers),
            balances_stages=len(language_model.distinct_layers) > 1 or language_model.num_experts > 0,
            inspected=replace(self.inspected, pp_refusal=refusal),
        )

    def note(self) -> str:
        """Tells the user what was approximated, and which kinds of parallelism are not searched."""
        without_tp = next(filter(None, (kind.without_tp for kind in self._kinds)), None)
        without_cp = next(filter(None, (kind.without_cp for kind in self._kinds)), None)
        return " ".join(
            [
                f"hpsearch has no built-in description of {self.family}, so its layers were mapped to known blocks "
                "by their modules and weight shapes. Its parameter count is exact. Its time and activation memory "
                "are estimated from those blocks.",
                *approximations(self.survey, self._kinds),
                *exclusions(without_tp, without_cp, self._without_pp),
            ]
        )

    @property
    def auto_class(self) -> str:
        return self.survey.auto_class

    @cached_property
    def _kinds(self) -> list[Mapped]:
        return [self._mapped(kind) for kind in self.survey.kinds]

    @property
    def _without_pp(self) -> str | None:
        """Why PP is not searched. A stage must need only its own weights and the previous stage's hidden states."""
        survey = self.survey
        modules = [module for kind in survey.kinds for module in kind.modules]
        outside = [weight for part in (survey.before, survey.after) for weight in part.weights]
        if any(kind.borrowed for kind in survey.kinds):
            return "its layers share weights"
        if any(key == "borrows_kv" for module in modules for key, _ in module.settings):
            return "some of its layers use the keys and values of earlier ones"
        if survey.repeats_layers:
            return "it runs its layers several times"
        if any("per_layer" in weight.name for weight in outside):
            return "each of its layers takes a separate input from the embedding"
        if any("Cross" in module.kind for module in modules):
            return "some of its layers attend to a second sequence"
        if sum(one.size for one in outside if one.use != "other") > self.inspected.layer_parameters / 3:
            return "much of its computation is outside its list of layers"
        return None

    def _mapped(self, part: Part) -> Mapped:
        return mapped(part, self.seq_length, self.hidden_size, self.inspected.flash_attention)
