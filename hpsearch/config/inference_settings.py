"""The types of the keys of search_config.inference_settings. Their defaults are in conf/inference.yaml."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from hpsearch.config.choices import one_of
from hpsearch.config.knob_keys import knob_keys
from hpsearch.core.fields import (
    Amount,
    AnyCase,
    Duration,
    Length,
    Location,
    OrAuto,
    Pattern,
    Section,
    Size,
    Text,
    Whole,
    Words,
)
from hpsearch.trainers.registry import SERVING_ENGINES


def _without_p(value: object) -> object:
    return value.strip().lstrip("pP").rstrip("%") if isinstance(value, str) else value


def _not_a_fraction(percent: float) -> float:
    if percent <= 1:
        raise ValueError("it is in percent, as in 90 or 99.9")
    return percent


class InferenceRun(knob_keys("inference_settings.run")):  # type: ignore[misc]
    engine: one_of(SERVING_ENGINES)  # type: ignore[valid-type]
    profile: OrAuto[AnyCase[str]]
    vllm_model: OrAuto[Text]
    vllm_args: Words
    command: Words
    latency_pattern: Annotated[Pattern, Field(min_length=1)]
    peak_memory_pattern: Pattern | None
    layout_pattern: Pattern | None

    model_type: Text | None
    model_train_name: Text | None
    gpus_per_node: OrAuto[Size]
    data_type: OrAuto[AnyCase[Literal["fp32", "fp16", "bf16"]]]
    time_limit: Duration | None
    results_dir: Location | None
    top_n: Size
    max_latency_ms: OrAuto[Annotated[float, Field(gt=0, le=1e9)]]

    max_ttft_ms: OrAuto[Amount]
    max_tpot_ms: OrAuto[Amount]
    percentile: Annotated[Amount, BeforeValidator(_without_p), AfterValidator(_not_a_fraction), Field(le=100)]
    max_model_len: OrAuto[Length]
    kv_cache_dtype: AnyCase[Literal["auto", "fp8", "fp8_e4m3"]]
    load_generator: Annotated[Words, Field(min_length=1)]


class InferenceBenchmark(knob_keys("inference_settings.benchmark")):  # type: ignore[misc]
    input_len: Length
    output_len: Length
    beam_width: Annotated[Size, Field(le=1024)]
    topk: Annotated[Whole, Field(ge=0, le=2**24)]
    topp: Annotated[float, Field(ge=0, le=1)]
    triton_wait_time_s: Any


class InferenceTraffic(Section):
    request_rate: OrAuto[Amount]
    concurrency: OrAuto[Size]
    trace: Location | None
    num_requests: OrAuto[Annotated[Size, Field(ge=2)]]


class InferenceSettings(Section):
    run: InferenceRun
    benchmark: InferenceBenchmark
    traffic: InferenceTraffic
