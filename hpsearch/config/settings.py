"""The type and limits of every key. The defaults are in conf/config.yaml and conf/inference.yaml.

Each key's meaning is in scripts/glossary/keys.yaml, from which docs/reference.md is generated.
"""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from hpsearch.backends.registry import BACKENDS
from hpsearch.config.choices import one_of
from hpsearch.config.inference_settings import InferenceSettings
from hpsearch.config.knob_keys import KNOB_DEFAULTS, knob_keys
from hpsearch.config.workload import WorkloadSettings
from hpsearch.core.fields import (
    Amount,
    AnyCase,
    Billions,
    Duration,
    ExactWords,
    HeaderWord,
    Layers,
    LayoutName,
    Length,
    Location,
    NodeCounts,
    OrAuto,
    Pattern,
    Release,
    Section,
    Size,
    Text,
    Texts,
    Whole,
    Words,
)
from hpsearch.core.limits import MOST_GPUS, MOST_PREDICTION_LAYERS
from hpsearch.core.numerics import Balance, Fp8Recipe, Width
from hpsearch.core.request import Mode, StrategyName
from hpsearch.core.timing import FEWEST_TIMED_STEPS
from hpsearch.core.units import Precision
from hpsearch.models import FAMILIES
from hpsearch.trainers.own_job import OwnJob
from hpsearch.trainers.registry import ENGINES, PRODUCTION_TRAINERS

# The defaults of the knobs' and the backends' keys, which no file of conf/ lists, by dotted key.
DECLARED_DEFAULTS = KNOB_DEFAULTS | {
    f"cluster.{key}": list(field.default) if isinstance(field.default, tuple) else field.default
    for backend in BACKENDS.values()
    for key, field in backend.Keys.model_fields.items()
}
Count = Annotated[Whole, Field(ge=0, le=MOST_GPUS)]


class TrainSettings(knob_keys("train_settings")):  # type: ignore[misc]
    model_size_in_b: OrAuto[Annotated[Billions, Field(le=100_000)]]
    num_layers: OrAuto[Layers]
    hidden_size: OrAuto[Size]
    ffn_hidden_size: OrAuto[Length]
    num_heads: OrAuto[Size]
    num_kv_heads: OrAuto[Size]
    vocab_size: OrAuto[Length]
    vocab_file: str | None
    head_dim: OrAuto[Size]
    tied_embeddings: OrAuto[bool]
    rope_theta: OrAuto[Annotated[float, Field(gt=0, le=1e15)]]
    num_experts: OrAuto[Size]
    experts_per_token: OrAuto[Size]
    seq_length: OrAuto[Length]
    decoder_seq_length: OrAuto[Length]
    mtp_layers: OrAuto[Annotated[Count, Field(le=MOST_PREDICTION_LAYERS)]]
    image_tokens: OrAuto[Annotated[Whole, Field(ge=0)]]
    architecture: OrAuto[one_of(FAMILIES)]  # type: ignore[valid-type]
    hf_config: str | None
    trust_remote_code: bool
    custom_config: Location | None

    global_batch_size: OrAuto[Length]
    precision: OrAuto[AnyCase[Precision]]
    fp8_recipe: OrAuto[AnyCase[Fp8Recipe]]
    gradient_precision: OrAuto[AnyCase[Width]]
    optimizer_precision: OrAuto[AnyCase[Width]]
    precision_aware_optimizer: OrAuto[bool]
    expert_capacity: OrAuto[Annotated[Amount, Field(le=16)]]
    routing: OrAuto[AnyCase[Balance]]
    routing_imbalance: OrAuto[Annotated[Amount, Field(ge=1, le=1024)]]
    num_tokens_in_b: Billions
    max_training_days: Amount
    tflops_per_gpu: Amount

    num_nodes: NodeCounts
    gpus_per_node: Size
    gpu_memory_gb: OrAuto[Amount]
    override_search_num_nodes: Any

    libraries: Texts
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
    default_engine: AnyCase[str]
    train_settings: TrainSettings
    workload: WorkloadSettings
    inference_settings: InferenceSettings


def _as_one_text(value: object) -> object:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


class HardwareSettings(Section):
    """Any key besides `card` overrides the value in the card's file."""

    model_config = ConfigDict(extra="allow")
    card: Annotated[AnyCase[str], BeforeValidator(_as_one_text)]

    @property
    def cards(self) -> list[str]:
        """Returns the cards that `card` names. A plan can compare several."""
        return list(dict.fromkeys(re.findall(r"[^\[\],'\"\s]+", self.card))) or [self.card]


class ClusterSettings(*(backend.Keys for backend in BACKENDS.values() if backend.Keys is not Section)):  # type: ignore[misc]
    """The keys of every backend are allowed, whichever is chosen, so that one file can serve for all."""

    type: one_of(BACKENDS)  # type: ignore[valid-type]
    time_limit: OrAuto[Duration]
    job_name_prefix: HeaderWord | None
    setup: Texts
    environment: dict[Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")], Text] | None
    python: OrAuto[Text]
    max_jobs: Annotated[Size, Field(le=256)]
    retries: Annotated[Count, Field(le=100)]
    poll_seconds: Annotated[float, Field(ge=0.1, le=60)]


class EngineSettings(Section):
    name: one_of(ENGINES)  # type: ignore[valid-type]
    profile: OrAuto[AnyCase[str]]
    traits: dict[str, Any]
    compile: bool
    path: Location | None
    version: OrAuto[Release]
    command: Words
    knobs: Texts
    step_time_pattern: Annotated[Pattern, Field(min_length=1)]
    peak_memory_pattern: Pattern | None
    layout_pattern: Pattern | None
    loss_pattern: Pattern | None


class ProductionSettings(Section):
    trainer: OrAuto[one_of(PRODUCTION_TRAINERS)]  # type: ignore[valid-type]
    version: OrAuto[Release]
    command: ExactWords
    config: Location | None
    time_limit: Duration | None


class WandbSettings(Section):
    enable: bool
    api_key_file: Location | None
    project: Text | None


class MlflowSettings(Section):
    enable: bool
    tracking_uri: Text | None
    experiment: Text | None


class TrialsSection(Section):
    mode: AnyCase[Mode]
    stall_seconds: OrAuto[Amount]
    tolerance: Annotated[float, Field(ge=0, lt=1)]
    retry_failed: bool


class Settings(Section):
    action: AnyCase[Literal["search", "plan", "explain", "predict", "profile", "report", "doctor"]]
    strategy: AnyCase[StrategyName]
    base_results_dir: Location
    from_job: Location | None
    from_log: Texts
    observations: Location | None
    extra_knobs: dict[str, Any]
    layout: LayoutName
    layouts: Location | None
    output: Location | None
    search_config_value: str
    search_config: SearchConfig
    hardware: HardwareSettings
    prices: dict[str, Amount | None]
    cluster: ClusterSettings
    engine: EngineSettings
    trials: TrialsSection
    production: ProductionSettings
    training_container: Text | None
    container_mounts: Texts
    run_training_hp_search: bool
    run_inference_hp_search: OrAuto[bool]
    has_inference_settings: bool  # not a key: true if any file or argument has inference_settings
    wandb: WandbSettings
    mlflow: MlflowSettings
    _own_job: OwnJob | None = None
    _is_stated: Callable[[str], bool]

    def is_stated(self, key: str) -> bool:
        """Says whether this dotted key's value came from the user, and not from a shipped file."""
        return self._is_stated(key)

    def stated_by(self, is_stated: Callable[[str], bool]) -> "Settings":
        self._is_stated = is_stated
        return self

    @property
    def own_job(self) -> OwnJob | None:
        """The job that from_job and from_log describe. Its keys are already merged into these settings."""
        return self._own_job

    def for_card(self, card: str) -> "Settings":
        return self.model_copy(update={"hardware": self.hardware.model_copy(update={"card": card})})

    def with_model_size(self, billions: float) -> "Settings":
        train = self.search_config.train_settings.model_copy(update={"model_size_in_b": billions})
        config = self.search_config.model_copy(update={"train_settings": train})
        return self.model_copy(update={"search_config": config})

    def of_own_job(self, own: OwnJob) -> "Settings":
        other = self.model_copy()
        other._own_job = own
        return other
