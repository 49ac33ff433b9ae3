"""Reads the benchmark run that a serving row of a layouts file describes. No measured column is read."""

import math
from dataclasses import replace
from functools import cache
from pathlib import Path

from hpsearch.config.catalog import batching_servers, choose_precision, load_server
from hpsearch.config.layouts import device_of, refuse_stray_cells
from hpsearch.config.quantization import keeps_fp8_cache, quantization_of
from hpsearch.config.row_model import model_of
from hpsearch.config.serving import can_generate
from hpsearch.config.spreadsheet import Row
from hpsearch.config.vllm_model import config_of
from hpsearch.core.errors import InputError
from hpsearch.core.generation import Generation
from hpsearch.core.hardware import Hardware
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.limits import MOST_GPUS, MOST_LAYERS
from hpsearch.core.quantization import PARTS, Quantization
from hpsearch.core.serving import Server
from hpsearch.core.traffic import Traffic
from hpsearch.core.units import Precision
from hpsearch.cost.stages import split_layers
from hpsearch.workloads.traffic.published import Benchmark

SERVING_COLUMNS = ("gpu", "input_len", "output_len")
_USUAL_GPUS_PER_NODE = 8
_SHORTEST = 0.8  # the default range_ratio with a concurrency, as in the published benchmarks
_PLAIN: dict[str, Precision] = {"fp32": "fp32", "fp16": "fp16", "bf16": "bf16"}
_PLAIN |= {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_FP4 = Quantization(method="fp4", bits=4.5, parts=PARTS, arithmetic="nvfp4")
_INT4 = Quantization(method="int4", bits=4.25, parts=PARTS)
_QUANTIZED = {
    "fp8": Quantization(method="fp8", bits=8, parts=PARTS, arithmetic="fp8"),
    **dict.fromkeys(("fp4", "nvfp4"), _FP4),
    "mxfp4": Quantization(method="mxfp4", bits=4.25, parts=("experts",), arithmetic="mxfp8"),
    **dict.fromkeys(("int4", "awq", "gptq"), _INT4),
}
_ENGINES = {"tensorrt_llm": "trtllm", "tensorrtllm": "trtllm", "trt_llm": "trtllm", "trt": "trtllm"}


def read_benchmark(row: Row, folder: Path = Path()) -> Benchmark:
    """Raises InputError, naming the cell, if the row is not a valid run. `folder` is where the CSV lies."""
    refuse_stray_cells(row)
    generation = Generation(input_len=row.required("input_len"), output_len=row.required("output_len"))
    if not (row.text("hf_config") or row.text("num_layers")):
        raise InputError("hf_config is empty, and no columns give the model's shape")
    (model, caveat), server, device = model_of(row, folder, generation.total_len), _server(row), device_of(row)
    if model.num_decoder_layers or not can_generate(model):
        raise InputError(f"{server.name} cannot serve a {model.family} model")
    layout = _layout(row, server, model.total_layers, model.num_experts)
    stored = _stored(row, folder, model.num_experts)
    per_node = row.whole("gpus_per_node", most=MOST_GPUS) or device.gpus_per_node or _USUAL_GPUS_PER_NODE
    nodes = math.ceil(layout.world_size / per_node)
    kept = (row.text("kv_cache_dtype") or ("fp8" if stored and stored.arithmetic else "auto")).lower()
    if not (kept.startswith("fp8") or kept in ("auto", *_PLAIN)):
        raise InputError(f"kv_cache_dtype={kept} is not allowed: it must be auto or fp8")
    traffic = replace(_traffic(row), has_fp8_cache=keeps_fp8_cache(kept, stored))
    precision = choose_precision(_PLAIN.get((row.text("precision") or "").lower()), device, server, "precision")
    hardware = Hardware(device, nodes, math.ceil(layout.world_size / nodes))
    shortest = row.positive("range_ratio") or (_SHORTEST if traffic.users else 1)
    if shortest > 1:
        raise InputError(f"range_ratio={shortest:g} is not allowed: it must be at most 1")
    job = Job(model, hardware, 1, precision, generation=generation, traffic=traffic)
    return Benchmark(job, server, layout, stored, shortest, caveat)


def _server(row: Row) -> Server:
    name = (row.text("engine") or "vllm").lower().replace("-", "_")
    known = batching_servers()
    if (name := _ENGINES.get(name, name)) not in known:
        raise InputError(f"engine={row.text('engine')} is not allowed: it must be one of {', '.join(known)}")
    return load_server(name)


def _traffic(row: Row) -> Traffic:
    is_offline = (row.text("request_rate") or "").lower().lstrip("+") in ("inf", "infinity", "∞")
    rate, users = math.inf if is_offline else row.positive("request_rate"), row.whole("concurrency")
    if not (rate or users) or (users and rate and not is_offline):
        raise InputError("exactly one of concurrency and request_rate must be given")
    return Traffic(users=users) if users else Traffic(rate=rate)


def _layout(row: Row, server: Server, layers: int, experts: int) -> Layout:
    assert server.batching
    sizes = ("tp", "attention_dp", "moe_ep", "moe_tp", "num_gpus")
    tp, dp, ep, etp, gpus = (row.whole(column, most=MOST_GPUS) for column in sizes)
    pp, dp = row.whole("pp", most=MOST_LAYERS) or 1, dp or 1
    tp = tp or max((gpus or 1) // (pp * dp), 1)
    if gpus not in (None, tp * pp * dp):
        raise InputError(f"num_gpus={gpus} is not allowed: tp x pp x attention_dp is {tp * pp * dp}")
    ep = (ep or max(tp * dp // (etp or tp * dp), 1)) if experts else 1
    if experts and etp and etp * ep != tp * dp:
        raise InputError(f"moe_tp x moe_ep = {etp * ep} is not allowed: tp x attention_dp is {tp * dp}")
    return Layout(
        tp=tp,
        pp=pp,
        dp=dp,
        ep=ep,
        mbs=row.whole("max_num_seqs", most=2**14) or server.batching.max_num_seqs,
        batched_tokens=row.whole("max_num_batched_tokens") or server.batching.max_num_batched_tokens,
        stage_layers=split_layers(layers, pp),
    )


def _stored(row: Row, folder: Path, experts: int) -> Quantization | None:
    """Returns the quantisation of the checkpoint that ran, as the row's precision names it."""
    named, source = (row.text("precision") or "").lower(), row.text("hf_config")
    own = _quantization_in((folder / source).absolute()) if source else None
    if named in _PLAIN or not (named or own):
        return None
    if named and named not in _QUANTIZED:
        raise InputError(f"precision={named} is not allowed: it must be one of {', '.join((*_PLAIN, *_QUANTIZED))}")
    # A model in mxfp4 comes in no other form, whatever the precision of its activations.
    if own and (not named or own.method in (named, "mxfp4")):
        return own
    stored = _QUANTIZED[named]
    # Published 4-bit checkpoints of mixtures of experts leave attention unquantised.
    return replace(stored, parts=("mlp", "experts")) if experts and stored.bits < 8 else stored


@cache
def _quantization_in(path: Path) -> Quantization | None:
    config = config_of(str(path))
    return quantization_of(config) if config else None
