"""Works out the model that vLLM loads: its name, its longest request, and how its weights are quantised."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from hpsearch.config.hub import locate, read_json
from hpsearch.config.huggingface import read_known
from hpsearch.config.model import changes_weights
from hpsearch.config.quantization import quantization_of
from hpsearch.config.settings import Settings, TrainSettings
from hpsearch.core.errors import InputError
from hpsearch.core.model import Model
from hpsearch.core.serving import VllmModel
from hpsearch.models.config_json import ConfigJson
from hpsearch.trainers import vllm

_LENGTH_KEYS = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length"),
    *("max_target_positions", "max_sequence_length", "max_seq_length", "seq_len"),
)
# Under these kinds of RoPE scaling, the config states the length that results.
_ALREADY_SCALED = ("su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling")
_WITH_WHOLE_IMAGES = ("bagel", "gemma3", "molmo2", "moondream3", "paligemma", "shieldgemma2")
_MOST_POSITIONS, _MOST_MEGABYTES = 2**40, 10
_SAME_MODEL = 0.15  # the fraction of the parameters that a vision tower or a larger vocabulary may add


def vllm_model(settings: Settings, trained: Model, length: int, notes: list[str]) -> VllmModel:
    """`length` is the number of tokens in the longest request."""
    train, run = settings.search_config.train_settings, settings.search_config.inference_settings.run
    config = config_of(run.vllm_model or train.hf_config)
    stating = config or config_of(train.hf_config)
    if run.vllm_model and not config:
        weights = f"stored as {train.hf_config} says" if stating else "unquantised"
        notes.append(
            f"The config.json of vllm_model={run.vllm_model} cannot be read here, so its context length is unknown, "
            f"and its weights are taken to be {weights}."
        )
    theirs = _parameters(config) if config and run.vllm_model else None
    if theirs and abs(theirs / trained.num_parameters - 1) > _SAME_MODEL:
        notes.append(
            f"Warning: vllm_model={run.vllm_model} has {theirs / 1e9:.3g}B parameters, but the search is for a model "
            f"of {trained.num_parameters / 1e9:.3g}B, so its results do not hold for the launch file. To search for "
            f"the model that you serve, set model={run.vllm_model}."
        )
    stated = _stated_positions(stating) if stating else None
    longest = max(stated or 0, trained.max_positions or trained.seq_length)
    positions = stated if config and not vllm.changes_config(run.vllm_args) else None
    if positions is None and not trained.num_decoder_layers and length > longest:
        if trained.embedding.positions:  # a learned table is part of the shape
            positions = longest
        else:
            fix = "" if stating else " To have that checked, give that file as model=PATH."
            notes.append(
                f"Warning: a request has {length:,} tokens, and hpsearch cannot tell whether this model admits more "
                f"than {longest:,}. vLLM will not start unless the checkpoint's config.json allows them all.{fix}"
            )
    return VllmModel(
        name=run.vllm_model or _folder_of(train),
        arguments=run.vllm_args,
        positions=positions,
        quantization=quantization_of(stating) if stating else None,
        takes_images_whole=bool(stating and _takes_images_whole(stating)),
    )


def _takes_images_whole(config: ConfigJson) -> bool:
    values, text = config.values, _section(config.values, "text_config")
    is_marked = (
        values.get("is_mm_prefix_lm") or values.get("vision_n_layers") or text.get("use_bidirectional_attention")
    )
    return bool(is_marked) or values.get("model_type") in _WITH_WHOLE_IMAGES


def _folder_of(train: TrainSettings) -> str | None:
    """Returns hf_config as a hub name or a folder for vLLM, or None if that is not the model that is searched."""
    if not train.hf_config or changes_weights(train):
        return None
    if not (path := Path(train.hf_config).expanduser().absolute()).exists():
        return train.hf_config
    return str(path) if path.is_dir() else str(path.parent) if path.name == "config.json" else None


def config_of(source: str | None) -> ConfigJson | None:
    """Reads a config.json, or returns None if it cannot be read here. The model may exist only on the serving nodes."""
    if source:
        with suppress(InputError):
            return ConfigJson(read_json(locate("vllm_model", source, ["config.json"]), _MOST_MEGABYTES), source)
    return None


def _parameters(config: ConfigJson) -> int | None:
    with suppress(InputError, KeyError):  # a model_type without a family would have to be built to be counted
        return read_known(config).build().num_parameters
    return None


def _stated_positions(whole: ConfigJson) -> int | None:
    with suppress(InputError):
        config = ConfigJson(_section(whole.values, "text_config") or whole.values, whole.origin)
        overall, *others = (config.optional(key, most=_MOST_POSITIONS) for key in ("model_max_length", *_LENGTH_KEYS))
        if positions := overall or min(filter(None, others), default=None):
            return max(int(positions * _rope_factor(config)), overall or 0)
    return None


def _rope_factor(config: ConfigJson) -> float:
    rope = _section(config.values, "rope_scaling") or _section(config.values, "rope_parameters")
    factor = 1.0
    if "gemma3" not in config.text("model_type", ""):
        for values in [inner for inner in rope.values() if isinstance(inner, dict)] or [rope]:  # by kind of layer
            if values.get("rope_type", values.get("type")) not in _ALREADY_SCALED:
                factor = ConfigJson(values, config.origin).positive("factor") or factor
    return factor


def _section(values: dict[str, Any], key: str) -> dict[str, Any]:
    return section if isinstance(section := values.get(key), dict) else {}
