"""Builds the Request of the static-batch inference search, for the training job's model and card."""

import math
from dataclasses import replace

from hpsearch.config.catalog import choose_precision, load_server
from hpsearch.config.cluster import check_backend
from hpsearch.config.inference_settings import InferenceRun
from hpsearch.config.knob_keys import listed_values
from hpsearch.config.request import Request
from hpsearch.config.settings import Settings
from hpsearch.config.vllm_model import vllm_model
from hpsearch.core.cluster import Cluster
from hpsearch.core.errors import InputError
from hpsearch.core.generation import Generation
from hpsearch.core.hardware import Hardware
from hpsearch.core.job import Job
from hpsearch.core.knobs import SERVING_KNOBS
from hpsearch.core.model import Model
from hpsearch.core.quantization import Quantization
from hpsearch.core.recipe import LogFormat, Recipe
from hpsearch.core.secrets import refuse_secrets
from hpsearch.core.space import Space
from hpsearch.core.units import in_seconds
from hpsearch.models.blocks import Attention
from hpsearch.models.quantized import model_bytes
from hpsearch.trainers import vllm
from hpsearch.trainers.base import Trainer
from hpsearch.trainers.registry import TRAINERS, trainer_of
from hpsearch.workloads.base import Workload
from hpsearch.workloads.serve import Serve

KEYS = "search_config.inference_settings."
_ROOM_PER_WEIGHT = 2  # On auto, a replica gets enough nodes for its weights and a KV cache of the same size.
MOST_CANDIDATES = 10**4


def can_generate(model: Model) -> bool:
    return bool(model.num_decoder_layers) or all(one.causal for one in model.layer_blocks if isinstance(one, Attention))


def build_serving_request(settings: Settings, training: Request) -> Request:
    run, benchmark = settings.search_config.inference_settings.run, settings.search_config.inference_settings.benchmark
    generation = Generation(
        input_len=benchmark.input_len,
        output_len=benchmark.output_len,
        beam_width=benchmark.beam_width,
        top_k=benchmark.topk,
        top_p=benchmark.topp,
    )
    notes, testbed = list[str](), training.testbed
    model, hardware = _served(training.job.model, generation, notes), training.job.hardware
    headroom = training.workload.space.memory_headroom
    served = replace(vllm_model(settings, training.job.model, generation.total_len, notes), memory_headroom=headroom)
    production = vllm.Vllm(Recipe(trainer="vllm", command=run.vllm_args), served)
    engine = engine_of(run, production, testbed.backend.cluster)
    server = load_server(run.profile or (engine if engine.is_builtin else production).profile)
    precision = choose_precision(run.data_type, hardware.device, server, f"{KEYS}run.data_type")
    job = Job(model, hardware, 1, precision, generation=generation)
    job = replace(
        job,
        hardware=largest_replica(job, run, is_this_machine=training.calibration is not None),
        flash_attention=job.has_flash_kernel or server.attention_on_any_card,
    )
    space = Space(
        listed=listed_values(settings.search_config, SERVING_KNOBS, MOST_CANDIDATES), memory_headroom=headroom
    )
    is_for_production = not (run.profile or production.job_refusal(job)) and hardware.device.kind == "cuda"
    workload = Serve(
        job=job,
        profile=server,
        profile_if_predicted=load_server(production.profile) if is_for_production else server,
        space=engine.narrowed(job, space, notes),
        checkpoint=served.quantization,
        script=f"{production.key}.sh",
        size_name=training.workload.size_name,
        max_latency=run.max_latency_ms / 1000 if run.max_latency_ms else math.inf,
    )
    return placed(training, workload, run, engine, production, notes)


def placed(
    training: Request, workload: Workload, run: InferenceRun, engine: Trainer, production: Trainer, notes: list[str]
) -> Request:
    """Builds a Request that uses the training search's cluster, and by default its results folder."""
    folder, testbed = run.results_dir.expanduser() if run.results_dir else training.folder, training.testbed
    check_backend(testbed.backend, workload.job.hardware, folder)
    if run.time_limit:
        limited = replace(testbed.settings, max_minutes=in_seconds(run.time_limit) / 60)
        testbed = replace(testbed, backend=testbed.backend.with_cluster(time_limit=run.time_limit), settings=limited)
    return replace(
        training,
        workload=workload,
        testbed=replace(testbed, trainer=engine, settings=replace(testbed.settings, compile=False)),
        deployment=replace(training.deployment, engine=engine, production=production, others=(), notes=tuple(notes)),
        limits=replace(training.limits, top_n=run.top_n),
        folder=folder,
    )


def _served(model: Model, generation: Generation, notes: list[str]) -> Model:
    """Gives the model the lengths of a request instead of those of training."""
    if generation.beam_width > model.vocab_size:
        allowed = f"the vocabulary has {model.vocab_size} tokens"
        raise InputError(f"{KEYS}benchmark.beam_width={generation.beam_width} is not allowed: {allowed}.")
    if model.num_decoder_layers:
        return model.reshaped(seq_length=generation.input_len, decoder_seq_length=generation.output_len)
    longest = model.max_positions or model.seq_length
    if model.embedding.positions and generation.total_len > longest:
        notes.append(f"Warning: the position table is grown from {longest:,} rows to {generation.total_len:,}.")
    return model.reshaped(seq_length=generation.total_len, max_positions=max(longest, generation.total_len))


def largest_replica(job: Job, run: InferenceRun, is_this_machine: bool, stored: Quantization | None = None) -> Hardware:
    """Returns the hardware of the largest replica to consider, which never has more nodes than the job."""
    hardware = job.hardware
    gpus = hardware.gpus_per_node if is_this_machine else math.inf  # no config can add GPUs to this machine
    gpus = int(min(gpus, run.gpus_per_node or hardware.gpus_per_node))
    stage = max(*(run.tensor_parallel_sizes or [1]), *(run.expert_parallel_sizes or [1]))
    listed, weights = stage * max(run.pipeline_parallel_sizes or [1]), model_bytes(job, stored)
    wanted = max(listed, _ROOM_PER_WEIGHT * weights / hardware.device.memory_bytes)
    return Hardware(hardware.device, min(math.ceil(wanted / gpus), hardware.num_nodes), gpus)


def engine_of(run: InferenceRun, production: Trainer, cluster: Cluster) -> Trainer:
    for key in ("command", "vllm_args"):
        refuse_secrets(f"{KEYS}run.{key}", getattr(run, key), cluster.secrets)
    takes_command = TRAINERS[run.engine].is_users_command
    if run.command and not takes_command:
        raise InputError(f"{KEYS}run.command is allowed only with {KEYS}run.engine=command.")
    if takes_command and not run.command:
        raise InputError(f'{KEYS}run.engine=command needs run.command, such as "python bench.py {{tp}} {{bs}}".')
    if flag := vllm.searched_flag(run.vllm_args):
        raise InputError(f"{KEYS}run.vllm_args has {flag}, which is not allowed: the search sets that.")
    if run.engine == production.key:
        return production
    log_format = LogFormat(run.latency_pattern, run.peak_memory_pattern or "", run.layout_pattern or "")
    return trainer_of(Recipe(trainer=run.engine, command=run.command, python=cluster.python, log_format=log_format))
