"""`python -m hpsearch.worker.inspection FOLDER` builds the model of the config there, and reports its shape."""

import json
import re
import sys
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, PreTrainedModel
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from hpsearch.core.model import LONGEST_DEFAULT_SEQUENCE, Inspected, Model
from hpsearch.core.protocol import SPEC_FILE, InspectionReport, InspectionSpec, read_message, report_file, write_message
from hpsearch.models.mapping.survey import Survey
from hpsearch.models.other import Other
from hpsearch.worker.reporting import describe
from hpsearch.worker.settings import first
from hpsearch.worker.stock import build_on_meta, largest_list, parameters_in, read_config
from hpsearch.worker.survey import surveyed

_CAUSAL, _MULTIMODAL = "AutoModelForCausalLM", "AutoModelForImageTextToText"


def inspect(spec: InspectionSpec) -> Model:
    values = json.loads(spec.config)
    try:
        return _shape(spec, values).build()
    except ImportError as error:  # a tower may need a library that the language model does not
        config = read_config(spec.config, spec.code_from)
        if config.get_text_config() is config or spec.code_from:
            raise
        library = match[1] if (match := re.search(r"requires the (\S+) library", str(error))) else "another library"
    text = config.get_text_config().to_json_string(use_diff=False)
    shape = _shape(replace(spec, config=text), json.loads(text))
    lack = (
        f"Its vision or audio towers cannot be built until {library} is installed, "
        "so they are neither counted nor planned."
    )
    survey = replace(shape.survey, omissions=(*shape.survey.omissions, lack))
    return replace(shape, family=values["model_type"], survey=survey).build()


def _shape(spec: InspectionSpec, values: dict[str, Any]) -> Other:
    def built(auto_class: str) -> PreTrainedModel:
        return build_on_meta(read_config(spec.config, spec.code_from), spec.code_from is not None, auto_class)

    name, own = values["model_type"], values.get("auto_map", {}) if spec.code_from else {}
    causal = own.get(_CAUSAL) or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(name)
    multimodal = own.get(_MULTIMODAL) or (None if own else MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(name))
    auto_class = _MULTIMODAL if multimodal and not causal else _CAUSAL
    whole = built(auto_class)
    survey = surveyed(whole, auto_class)
    if values.get("vision_config") and causal and multimodal and multimodal != causal:
        lack = "The built-in engine's trials leave the towers out, as transformers' causal LM of this type does."
        survey = surveyed(built(_MULTIMODAL), auto_class, lack)
    return _identified(whole, spec, survey)


def _identified(whole: PreTrainedModel, spec: InspectionSpec, survey: Survey) -> Other:
    """Every field but the survey is part of a trial's identity, so no value here may ever change."""
    config, layers = whole.config.get_text_config(), whole.get_submodule(largest_list(whole))
    table: Any = whole.get_input_embeddings().weight
    head = whole.get_output_embeddings()
    hidden = first(config, "hidden_size") or table.shape[1]
    heads = first(config, "num_attention_heads", "num_heads") or 1
    longest = first(config, "max_position_embeddings", "max_seq_len") or LONGEST_DEFAULT_SEQUENCE
    weights = {name: weight.numel() for name, weight in layers.named_parameters()}
    return Other(
        family=whole.config.model_type,
        num_layers=len(list(layers.children())),
        hidden_size=hidden,
        ffn_hidden_size=first(config, "intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner") or 4 * hidden,
        num_heads=heads,
        num_kv_heads=first(config, "num_key_value_heads") or heads,
        vocab_size=len(table),
        seq_length=min(longest, LONGEST_DEFAULT_SEQUENCE),
        tied_embeddings=getattr(head, "weight", None) is table,
        gated_mlp=any("gate_" in name for name in weights),
        head_size=first(config, "head_dim") or max(hidden // heads, 1),
        inspected=Inspected(
            config=spec.config,
            code_from=spec.code_from,
            parameters=parameters_in(whole),
            layer_parameters=sum(weights.values()),
            idle_parameters=_idle_parameters(config, weights),
            flash_attention=config._attn_implementation != "eager" or not first(config, "num_attention_heads"),
        ),
        survey=survey,
    )


def _idle_parameters(config: object, weights: dict[str, int]) -> int:
    count = first(config, "num_local_experts", "num_experts", "n_routed_experts")
    per_token = first(config, "num_experts_per_tok", "moe_topk", "moe_k")
    in_experts = sum(size for name, size in weights.items() if ".experts." in name)
    return in_experts * (count - per_token) // count if count and per_token else 0


def _problem(spec: InspectionSpec) -> str | None:
    values = json.loads(spec.config)
    name = values["model_type"]
    is_stock = name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or name in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if spec.code_from is None and not is_stock:
        if "auto_map" in values:
            return (
                f"{name} is built by code in its repository, which is run only if you ask. "
                "If you trust it, add search_config.train_settings.trust_remote_code=true"
            )
        if name in CONFIG_MAPPING:
            return f"{name} is neither a causal language model nor a BERT or T5"
        nearest = "".join(f"; the nearest is {near}" for near in get_close_matches(name, CONFIG_MAPPING.keys(), n=1))
        return f"transformers {transformers.__version__} has no model_type {name!r}{nearest}"
    usually_both = name in CONFIG_MAPPING and getattr(CONFIG_MAPPING[name], "is_encoder_decoder", False)
    if values.get("is_encoder_decoder", usually_both):
        return f"{name} is an encoder-decoder, and of those only T5 and mT5 are supported"
    return None


def main(arguments: list[str]) -> int:
    folder = Path(arguments[0])
    spec = read_message(folder / SPEC_FILE, InspectionSpec)
    try:
        problem = _problem(spec)
        report = InspectionReport(problem=problem) if problem else InspectionReport(model=inspect(spec))
    except Exception as error:
        report = InspectionReport(problem=f"transformers cannot build it ({describe(error)[1]})")
    write_message(report_file(folder, 0), report)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
