"""Builds the Request of the serving search under traffic, for the training job's model and card."""

import math
from dataclasses import replace

from hpsearch.config.catalog import batching_servers, choose_precision, load_server
from hpsearch.config.inference_settings import InferenceSettings
from hpsearch.config.knob_keys import listed_values
from hpsearch.config.quantization import keeps_fp8_cache
from hpsearch.config.request import Request
from hpsearch.config.serving import KEYS, MOST_CANDIDATES, engine_of, largest_replica, placed
from hpsearch.config.settings import Settings
from hpsearch.config.trace import read_trace
from hpsearch.config.vllm_model import vllm_model
from hpsearch.core.errors import InputError
from hpsearch.core.generation import Generation
from hpsearch.core.job import Job
from hpsearch.core.knobs import TRAFFIC_KNOBS
from hpsearch.core.limits import MOST_GPUS
from hpsearch.core.model import Model
from hpsearch.core.recipe import Recipe
from hpsearch.core.space import Space
from hpsearch.core.traffic import Limits, Traffic
from hpsearch.trainers import vllm
from hpsearch.workloads.traffic import ServeTraffic

_KINDS = ("request_rate", "concurrency", "trace")
_TRAFFIC_ONLY = (
    "expert_parallel_sizes",
    "replicas",
    "max_num_seqs",
    "max_num_batched_tokens",
    "max_model_len",
)
_STATIC_BATCH_ONLY = (
    "run.max_latency_ms",
    "benchmark.batch_sizes",
    "benchmark.beam_width",
    "benchmark.topk",
    "benchmark.topp",
)


def asks_for_traffic(settings: Settings) -> bool:
    inference = settings.search_config.inference_settings
    stated = (
        *(getattr(inference.traffic, kind) for kind in _KINDS),
        inference.run.max_ttft_ms,
        inference.run.max_tpot_ms,
    )
    return any(stated) or settings.is_stated(f"{KEYS}run.percentile")


def refuse_keys_of_traffic(inference: InferenceSettings) -> None:
    stated = [f"run.{key}" for key in _TRAFFIC_ONLY if getattr(inference.run, key)]
    stated += ["run.kv_cache_dtype"] * (inference.run.kv_cache_dtype != "auto")
    for key in (*stated, *["traffic.num_requests"] * bool(inference.traffic.num_requests)):
        raise InputError(
            f"{KEYS}{key} needs traffic or a limit on it, such as request_rate, concurrency or max_tpot_ms."
        )


def build_traffic_request(settings: Settings, training: Request) -> Request:
    inference, trained, notes = settings.search_config.inference_settings, training.job.model, list[str]()
    run, headroom = inference.run, training.workload.space.memory_headroom
    if trained.num_decoder_layers:
        raise InputError(
            f"{trained.family} cannot be served under traffic: only decoders can. Remove the keys for traffic."
        )
    traffic, generation, longest = _traffic(inference, notes)
    notes += [f"{key} has no effect under traffic." for key in _STATIC_BATCH_ONLY if settings.is_stated(KEYS + key)]
    lengths = (f"benchmark.{key}" for key in ("input_len", "output_len") if traffic.trace)
    notes += [f"{key} has no effect beside a trace." for key in lengths if settings.is_stated(KEYS + key)]
    if vllm.quantizes(run.vllm_args):
        notes.append("--quantization in vllm_args is not predicted: weights are sized as config.json states them.")
    served = replace(vllm_model(settings, trained, longest, notes), memory_headroom=headroom)
    traffic = replace(traffic, has_fp8_cache=keeps_fp8_cache(run.kv_cache_dtype, served.quantization))
    length = _admitted_length(run.max_model_len, served.positions, longest)
    model = _at_length(trained, length or max(longest, trained.max_positions or trained.seq_length))
    if flag := vllm.searched_flag(run.vllm_args, under_traffic=True):
        fix = vllm.SET_BY_KEYS.get(flag, "the search sets that")
        raise InputError(f"{KEYS}run.vllm_args has {flag}, which is not allowed: {fix}.")
    recipe = Recipe(trainer="vllm", command=run.vllm_args, load_generator=run.load_generator)
    production = vllm.Vllm(recipe, served)
    engine = engine_of(run, production, training.testbed.backend.cluster)
    engine = engine.with_recipe(load_generator=run.load_generator) if engine.is_users_command else engine
    if not (server := load_server(run.profile or production.profile)).batching:
        known = ", ".join(batching_servers())
        raise InputError(f"{KEYS}run.profile={run.profile} is not allowed under traffic: it must be one of {known}.")
    hardware = training.job.hardware
    precision = choose_precision(run.data_type, hardware.device, server, f"{KEYS}run.data_type")
    job = Job(model, hardware, 1, precision, generation=generation, traffic=replace(traffic, max_model_len=length))
    is_here, is_bounded = training.calibration is not None, settings.is_stated("search_config.train_settings.num_nodes")
    roomy = job if is_here or is_bounded else job.on_nodes(MOST_GPUS)
    job = replace(job, hardware=largest_replica(roomy, run, is_here, served.quantization))
    listed = listed_values(settings.search_config, (knob for knob in TRAFFIC_KNOBS if knob.key), MOST_CANDIDATES)
    space = Space(listed=listed, memory_headroom=headroom)
    if engine.is_builtin:  # nothing runs, and the ranking is for vLLM
        if lack := production.job_refusal(job):
            raise InputError(f"This job cannot be served: vLLM {lack}.")
        space = replace(space, rules=(production,))
    else:
        space = engine.narrowed(job, space, notes)
    first_token, per_token = (limit / 1000 if limit else math.inf for limit in (run.max_ttft_ms, run.max_tpot_ms))
    workload = ServeTraffic(
        job=job,
        profile=server,
        space=space,
        size_name=training.workload.size_name,
        limits=Limits(first_token, per_token, run.percentile),
        most_gpus=hardware.world_size if is_bounded else None,
        checkpoint=served.quantization,
    )
    return placed(training, workload, run, engine, production, notes)


def _traffic(inference: InferenceSettings, notes: list[str]) -> tuple[Traffic, Generation, int]:
    """Returns the traffic, the lengths of a typical request, and the number of tokens in the longest request."""
    keys, lengths = inference.traffic, inference.benchmark
    if (stated := [kind for kind in _KINDS if getattr(keys, kind)])[1:]:
        raise InputError(f"{KEYS}traffic has both {stated[0]} and {stated[1]}. Give only one of them.")
    trace = read_trace(keys.trace.expanduser(), notes) if keys.trace else ()
    traffic = Traffic(rate=keys.request_rate, users=keys.concurrency, trace=trace, num_requests=keys.num_requests)
    if not trace:
        generation = Generation(input_len=lengths.input_len, output_len=lengths.output_len)
        return traffic, generation, generation.total_len
    # A request stays in the batch while it generates, so each one is weighted by its output length.
    tokens = sum(request.output_len for request in trace)
    usual = Generation(
        input_len=math.ceil(sum(request.input_len * request.output_len for request in trace) / tokens),
        output_len=max(sum(request.output_len**2 for request in trace) // tokens, 1),
    )
    return traffic, usual, traffic.longest


def _admitted_length(asked: int | None, positions: int | None, longest: int) -> int | None:
    """Returns the server's max_model_len, or None if only the checkpoint can tell."""
    if positions and longest > positions:
        raise InputError(f"A request has {longest:,} tokens, in and out, and the model has {positions:,} positions.")
    if asked and not longest <= asked <= (positions or asked):
        bound = f"a request has {longest:,} tokens" if asked < longest else f"the model has {positions:,} positions"
        raise InputError(f"{KEYS}run.max_model_len={asked} is not allowed: {bound}.")
    return asked or positions


def _at_length(model: Model, length: int) -> Model:
    """Sets the model's length, so that a shorter attention window is modelled as a window."""
    return model.reshaped(seq_length=length, max_positions=max(model.max_positions or model.seq_length, length))
