"""Every key that a user can set, with its type and limits. The defaults are in conf/config.yaml."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from hpsearch.core.request import Mode, StrategyName
from hpsearch.core.timing import FEWEST_TIMED_STEPS
from hpsearch.core.units import Precision

MOST_GPUS = 2**20  # this and the other upper limits lie far above real use, and catch slips of the keyboard
MOST_LAYERS = 10_000
_KNOBS = {knob: knob for knob in ("tp", "pp", "dp", "vp", "cp", "ep", "mbs")}
_KNOBS |= {"ckpt": "act_ckpt_layers", "zero": "zero_stage"}
_MAY_BE_ZERO = ("act_ckpt_layers", "zero_stage")


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _no_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def _auto_is_none(value: object) -> object:
    return None if _lower(value) == "auto" else value


def _as_list(value: object) -> object:
    if _auto_is_none(value) is None:
        return None
    if isinstance(value, str):
        value = value.strip("[]").split(",")
    items = value if isinstance(value, list | tuple) else [value]
    if not items or any(isinstance(item, str) and not item.strip().lstrip("-").isdigit() for item in items):
        raise ValueError("it must be auto, a whole number or a list of them")
    return items


def _without_repeats(values: tuple[int, ...] | None) -> tuple[int, ...] | None:
    return values and tuple(dict.fromkeys(values))


def _not_auto(value: object) -> object:
    try:
        if items := _as_list(value):
            return items
    except ValueError:
        pass
    raise ValueError("it must be a whole number, or for action=plan a list of them")


def _knobs(name: object) -> dict[str, int]:
    """Reads a layout as Config Name spells it, whole or in part."""
    words = re.split(r"[_, ]+", re.sub(r"^.*\dnodes_", "", str(name).lower())) if name is not None else []
    matches = [re.fullmatch(rf"({'|'.join(_KNOBS)})=?(\d{{1,7}})", word) for word in words]
    knobs = {_KNOBS[match[1]]: int(match[2]) for match in matches if match}
    if len(knobs) < len(words) or any(size == 0 for knob, size in knobs.items() if knob not in _MAY_BE_ZERO):
        raise ValueError(f"it must look like tp2_pp4_mbs1, with any of {', '.join(_KNOBS)} once each")
    return knobs


def _unsupported(value: object) -> object:
    if value is not None:
        raise ValueError("it must be null: give the shape with num_layers, hidden_size and the like")
    return value


T = TypeVar("T")
AnyCase = Annotated[T, BeforeValidator(_lower)]
OrAuto = Annotated[T | None, BeforeValidator(_auto_is_none)]
Many = Annotated[tuple[T, ...] | None, BeforeValidator(_as_list), AfterValidator(_without_repeats)]
Whole = Annotated[int, BeforeValidator(_no_flag)]
Size = Annotated[Whole, Field(ge=1, le=MOST_GPUS)]
Length = Annotated[Whole, Field(ge=1, le=2**24)]
Layers = Annotated[Whole, Field(ge=1, le=MOST_LAYERS)]
Amount = Annotated[float, BeforeValidator(_no_flag), Field(gt=0, le=1e6)]
Location = Annotated[Path, BeforeValidator(lambda value: str(value) if type(value) in (int, float) else value)]
Unsupported = Annotated[Any, AfterValidator(_unsupported)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=(), coerce_numbers_to_str=True
    )


class TrainSettings(Section):
    model_size_in_b: OrAuto[Annotated[Amount, Field(le=100_000)]]
    num_layers: OrAuto[Layers]
    hidden_size: OrAuto[Size]
    ffn_hidden_size: OrAuto[Length]
    num_heads: OrAuto[Size]
    num_kv_heads: OrAuto[Size]
    vocab_size: OrAuto[Length]
    vocab_file: str | None
    head_dim: OrAuto[Size]
    num_experts: OrAuto[Size]
    experts_per_token: OrAuto[Size]
    seq_length: OrAuto[Length]
    decoder_seq_length: OrAuto[Length]
    hf_config: str | None
    trust_remote_code: bool
    custom_config: Unsupported

    global_batch_size: OrAuto[Length]
    precision: OrAuto[AnyCase[Precision]]
    num_tokens_in_b: Amount
    max_training_days: Amount
    tflops_per_gpu: Amount

    num_nodes: Annotated[tuple[Size, ...], BeforeValidator(_not_auto), AfterValidator(_without_repeats)]
    gpus_per_node: Size
    gpu_memory_gb: OrAuto[Amount]
    override_search_num_nodes: Any

    tensor_parallel_sizes: Many[Size]
    pipeline_parallel_sizes: Many[Size]
    virtual_pipeline_sizes: Many[Size]
    context_parallel_sizes: Many[Size]
    expert_parallel_sizes: Many[Size]
    micro_batch_sizes: Many[Length]
    act_ckpt_layers: Many[Annotated[Whole, Field(ge=0, le=MOST_LAYERS)]]
    zero_stages: Many[Annotated[Whole, Field(ge=0, le=3)]]
    min_model_parallel_size: OrAuto[Size]
    max_model_parallel_size: OrAuto[Size]
    memory_headroom: Annotated[float, Field(ge=0, lt=1)]

    limit_search_runs: Size
    max_gpu_hours: OrAuto[Amount]
    max_steps_per_run: Annotated[Size, Field(ge=FEWEST_TIMED_STEPS + 1)]
    max_minutes_per_run: OrAuto[Amount]
    output_top_n: Size
    logs: Location | None


class SearchConfig(Section):
    default_hardware: str
    train_settings: TrainSettings


class HardwareSettings(Section):
    """Its other keys replace those of the card's file."""

    model_config = ConfigDict(extra="allow")
    card: AnyCase[str]


class ClusterSettings(Section):
    type: Literal["local"]


class EngineSettings(Section):
    name: Literal["torch"]
    profile: AnyCase[str]
    compile: bool


class TrialsSection(Section):
    mode: AnyCase[Mode]
    stall_seconds: Amount
    tolerance: Annotated[float, Field(ge=0, lt=1)]
    retry_failed: bool


class Settings(Section):
    action: AnyCase[Literal["search", "plan", "explain", "predict", "profile", "report"]]
    strategy: AnyCase[StrategyName]
    base_results_dir: Location
    layout: Annotated[dict[str, int], BeforeValidator(_knobs)]
    layouts: Location | None
    output: Location | None
    search_config_value: str
    search_config: SearchConfig
    hardware: HardwareSettings
    cluster: ClusterSettings
    engine: EngineSettings
    trials: TrialsSection
