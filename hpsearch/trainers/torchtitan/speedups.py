"""The limits of torchtitan's schedules, dispatchers, graphs and overlaps. Each reason completes "it ..."."""

import re

from hpsearch.core import options
from hpsearch.core.hardware import Device
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.units import QUANTIZED_BYTES
from hpsearch.models.transformer import shape_of
from hpsearch.trainers.base import Run
from hpsearch.trainers.torchtitan.setup import Setup
from hpsearch.trainers.torchtitan.toml_format import model_and_flavor, reduces_every_micro_batch

_AMD = re.compile(r"\b(AMD|Instinct|Radeon|MI\d{3})", re.IGNORECASE)
_WITH_COMPILED_ATTENTION = r"deepseek_v3 (16B|236B|671B)|gpt_oss .*|llama4 .*irope|.* .*(flex|varlen).*"  # in 0.2


def is_amd(device: Device) -> bool:
    return _AMD.search(device.name) is not None


def lacks_speedup(run: Run, setup: Setup) -> str | None:
    job, layout = run.job, run.layout
    if job.numerics.expert_capacity and layout.dispatcher != options.HYBRIDEP:
        return "supports an expert_capacity only with the hybridep dispatcher"
    return (
        (_lacks_group(layout) if layout.zero_group else None)
        or (_lacks_folding(layout) if layout.expert_tp != layout.tp else None)
        or (_lacks_schedule(run, setup) if layout.schedule else None)
        or (_lacks_dispatcher(run, setup) if layout.dispatcher else None)
        or (_lacks_graphs(run, setup) if layout.cuda_graphs else None)
        or (_lacks_async_tp(run, setup) if layout.tp_overlap else None)
    )


def slower_than_predicted(job: Job, layout: Layout) -> str | None:
    """A rule for 0.2, which applies unless the user asks for ZeRO groups."""
    if reduces_every_micro_batch(job, layout):
        return (
            "torchtitan 0.2 sums gradients across ZeRO groups after every micro-batch; list zero_group_sizes to try it"
        )
    return None


def _lacks_group(layout: Layout) -> str | None:
    if layout.zero_group % layout.cp:
        return f"shards over all ranks of CP {layout.cp}, which does not divide a ZeRO group of {layout.zero_group}"
    return "shards nothing in a ZeRO group of 1" if layout.zero_group == 1 and layout.has_replicas else None


def _lacks_folding(layout: Layout) -> str | None:
    if layout.expert_tp > 1:
        return "supports only an ETP of 1 or equal to TP"
    return f"needs TP {layout.tp} to divide EP {layout.ep} under an ETP of 1" if layout.ep % layout.tp else None


def _lacks_schedule(run: Run, setup: Setup) -> str | None:
    """These schedules run a layer's backward pass in two parts, which PyTorch refuses for a compiled layer."""
    layout, name = run.layout, options.SCHEDULES[run.layout.schedule]
    if layout.dispatcher:  # the first of the two parts frees the dispatcher's handles
        return (
            f"cannot be launched by hpsearch with both the {name} schedule and {options.DISPATCHERS[layout.dispatcher]}"
        )
    if setup.is_python:
        return None
    if setup.compiles or layout.tp_overlap:
        needs = "your config turns on" if setup.compiles else "TP overlap needs"
        return f"cannot run the {name} schedule under torch.compile, which {needs}"
    if re.fullmatch(_WITH_COMPILED_ATTENTION, flavor := " ".join(model_and_flavor(run.job.model, setup))):
        return f"cannot be launched by hpsearch with the {name} schedule for {flavor}, whose attention is compiled"
    return None


def _lacks_dispatcher(run: Run, setup: Setup) -> str | None:
    job, layout, name = run.job, run.layout, options.DISPATCHERS[run.layout.dispatcher]
    device = job.hardware.device
    if not device.has_fast_links or "fp8" not in device.peak_tflops:
        return f"can be launched by hpsearch with {name} only for Hopper or later GPUs with NVLink"
    if layout.ep == 1 or layout.expert_tp > 1:
        return f"has {name} only under EP, with an ETP of 1"
    if job.precision == "fp32" or (layout.dispatcher == options.DEEPEP and job.precision != "bf16"):
        return f"has no {name} in {job.precision}"
    if setup.is_python:
        return None
    if layout.dispatcher == options.HYBRIDEP:
        return "has no hybridep before version 0.4"
    if layout.tp > 1 or model_and_flavor(job.model, setup)[0] != "deepseek_v3":
        return "has deepep in version 0.2 only for deepseek_v3, without TP"
    return None


def _lacks_graphs(run: Run, setup: Setup) -> str | None:
    job, layout, device = run.job, run.layout, run.job.hardware.device
    if not setup.is_python:
        return "has no CUDA graphs before version 0.4"
    if device.kind != "cuda" or is_amd(device):
        return "captures CUDA graphs only on NVIDIA's GPUs"
    if layout.cuda_graphs != options.FULL_GRAPH:
        return "has CUDA graphs only of the whole step"
    if layout.ep > 1 and not job.numerics.expert_capacity:  # without a limit, HybridEP too waits for the token counts
        return "has CUDA graphs under EP only with hybridep and an expert_capacity"
    return (
        "cannot be launched by hpsearch with CUDA graphs for a vision tower"
        if shape_of(job.model).image_tokens
        else None
    )


def _lacks_async_tp(run: Run, setup: Setup) -> str | None:
    job, layout, hardware = run.job, run.layout, run.job.hardware
    if layout.tp == 1 or not hardware.device.has_fast_links or hardware.domain % layout.tp:
        return "overlaps TP only among GPUs that NVLink joins"
    if job.precision == "mxfp8" or (setup.is_python and job.precision in QUANTIZED_BYTES):
        return f"has no TP overlap in {job.precision}"
    if not setup.is_python and model_and_flavor(job.model, setup)[0] == "gpt_oss":
        return "has no TP overlap for gpt_oss in version 0.2"
    return None
