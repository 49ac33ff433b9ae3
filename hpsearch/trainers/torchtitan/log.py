"""Reads a torchtitan log, which names its model, its mesh and its batch, and then reports tokens per second."""

import re
import statistics
from pathlib import Path

from hpsearch.core.errors import InputError
from hpsearch.core.log import Log, ends_out_of_memory
from hpsearch.core.steady_state import steady
from hpsearch.core.units import GIB

START = "Starting job: "
_MESH = re.compile(r"device mesh with parallelism: (.*)")
_OLD_MESH = re.compile(r"device mesh with \[(.*?)\], \[(.*?)\]")
_BATCH = re.compile(r"local batch size (\d+), global batch size (\d+), .*sequence length (\d+)")
_MODEL = re.compile(r"Model (\S+) (\S+) size: ")
_RECOMPUTES = re.compile(r"Applied (\w+) activation checkpointing")
_SCHEDULE = re.compile(r"Using pipeline schedule (\w+) with (\d+) microbatches")
_DEVICE = re.compile(r" capacity: (.*) with [\d.]+GiB")
_STEP = re.compile(r"(?<!validate )step: +(\d+) .*memory: +([\d.]+)GiB.* tps: ([\d,]+)")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_AXES = {"pp": "pipeline_parallel", "cp": "context_parallel", "tp": "tensor_parallel"}
_AXES |= {"dp_replicate": "data_parallel_replicate", "dp_shard": "data_parallel_shard"}


def read_log(path: Path, lines: list[str]) -> Log:
    """Reads the last run in the log."""
    lines = [_COLOUR.sub("", line) for line in lines]
    batches = [at for at, line in enumerate(lines) if _BATCH.search(line)]
    start = max((at for at in range(batches[-1] if batches else 0) if START in lines[at]), default=0)
    text = "\n".join(lines := lines[start:])
    sizes, batch = _mesh(text), _BATCH.search(text)
    if not (sizes and batch):
        raise InputError(f"from_log={path} lacks the lines in which torchtitan states its mesh and its batch.")
    world_size, degrees = 1, {"ep": "expert_parallel", "etp": "expert_tensor_parallel", **_AXES}
    for axis in _AXES:
        world_size *= sizes.get(axis, 1)
    options = {f"parallelism.{name}_degree": str(sizes.get(axis, 1)) for axis, name in degrees.items()}
    names = ("local_batch_size", "global_batch_size", "seq_len")
    options |= {f"training.{name}": size for name, size in zip(names, batch.groups(), strict=True)}
    options["activation_checkpoint.mode"] = found[1] if (found := _RECOMPUTES.search(text)) else "none"
    if model := _MODEL.search(text):
        options |= {"model.name": model[1], "model.flavor": model[2]}
    if (schedule := _SCHEDULE.search(text)) and int(schedule[2]):
        options["parallelism.pipeline_parallel_schedule"] = schedule[1]
        options["parallelism.pipeline_parallel_microbatch_size"] = str(int(batch[1]) // int(schedule[2]))
    steps = [(at, match) for at, line in enumerate(lines) if "tps: " in line and (match := _STEP.search(line))]
    speeds = {match[1]: int(match[3].replace(",", "")) for _, match in steps}  # tokens per second per GPU
    times = [int(batch[2]) * int(batch[3]) / world_size / speed for speed in list(speeds.values())[1:] if speed]
    times = steady(times) if times else []
    return Log(
        path=path,
        options=options,
        world_size=world_size,
        seconds=statistics.fmean(times) if times else None,
        steps=len(times),
        reserved_bytes=max((float(match[2]) for _, match in steps), default=0) * GIB or None,
        ran_out_of_memory=ends_out_of_memory(lines[steps[-1][0] if steps else 0 :]),
        device=found[1] if (found := _DEVICE.search(text)) else "",
    )


def _mesh(text: str) -> dict[str, int]:
    if mesh := _MESH.search(text):
        return {axis: max(int(size), 1) for axis, size in re.findall(r"(\w+)=(\d+)", mesh[1])}
    if mesh := _OLD_MESH.search(text):
        axes, sizes = (re.findall(r"\w+", part) for part in mesh.groups())
        return {"tp": 1} | {
            axis: max(int(size), 1) for axis, size in zip(axes, sizes, strict=False) if size.isdecimal()
        }
    return {}
