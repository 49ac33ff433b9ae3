"""The YAML files of a results folder: the job as it was resolved, and the winner."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from hpsearch.core.extra_knobs import values_in
from hpsearch.core.files import write_atomically
from hpsearch.core.identity import describe_model, identity_of
from hpsearch.core.job import Job
from hpsearch.core.knobs import SEARCHED
from hpsearch.core.profile import Profile
from hpsearch.core.result import Result
from hpsearch.core.space import Space
from hpsearch.core.timing import spread
from hpsearch.core.units import GIB
from hpsearch.workloads.pretrain.view import TrainingView

BASE_FILE = "base_cfg.yaml"
_BOUNDS = ("min_model_parallel_size", "max_model_parallel_size", "memory_headroom", "sequence_parallel")


def write_config(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, yaml.safe_dump(content, sort_keys=False))


def write_base_config(path: Path, job: dict[str, Any], space: Space) -> None:
    listed = {knob.name: (values := space[knob.name]) and [*map(knob.spelled, values)] for knob in SEARCHED}
    stated = listed | {key: getattr(space, key) for key in _BOUNDS}
    write_config(path, job | {"search_space": {key: "auto" if one is None else one for key, one in stated.items()}})


def winner_description(view: TrainingView, winner: Result, engine: dict[str, Any]) -> dict[str, Any]:
    times = winner.outcome.step_times
    evidence = {
        "source": str(winner.source),
        "step_time_s": round(winner.seconds, 6),
        "step_time_is": "extrapolated" if winner.outcome.extrapolated else "measured" if times else "predicted",
        "step_time_std_s": round(spread(times), 6) if times else None,
        "timed_steps": len(times),
        "peak_memory_gib": winner.peak_bytes and round(winner.peak_bytes / GIB, 4),
        "days_to_train": float(f"{view.speed(winner.seconds).days:.4g}"),
        "config_name": view.config_name(view.name_of(winner.layout)),
    }
    if times:
        error = winner.error_bar and round(winner.error_bar, 6)
        evidence |= {"step_time_error_s": error, "runs": winner.runs, "confirmed": winner.is_confirmed}
    layout = asdict(winner.layout) | {knob.name: knob.spelled(knob.stated_in(winner.layout)) for knob in SEARCHED}
    del layout["extras"], layout["batched_tokens"], layout["replicas"]  # the last two are a server's
    layout["selective_recompute"] = bool(winner.layout.recompute)
    layout["micro_batches"] = winner.layout.micro_batches(view.job.global_batch_size)
    extras = values_in(view.extra_knobs, winner.layout)
    return {"layout": layout, **({"extra_knobs": extras} if extras else {}), "engine": engine, "evidence": evidence}


def job_description(job: Job, profile: Profile, tokens: float) -> dict[str, Any]:
    hardware = job.hardware
    return {
        "num_parameters": job.model.num_parameters,
        "model": describe_model(job.model),
        "cluster": {
            "device": hardware.device.name,
            "device_memory_gib": round(hardware.device.memory_bytes / GIB, 4),
            "num_nodes": hardware.num_nodes,
            "gpus_per_node": hardware.gpus_per_node,
            "network_gbps_per_node": hardware.device.network_gbps_per_node,
        },
        "batch": {
            "global_batch_size": job.global_batch_size,
            "tokens_per_step": job.tokens_per_step,
            "training_tokens": round(tokens),
        },
        "precision": job.precision,
        **identity_of(job.numerics),
        **({"routing": job.routing.balance} if job.model.num_experts else {}),
        "workload": job.finetuning and vars(job.finetuning) | {"samples": len(job.finetuning.samples)},
        "predicted_for": profile.name,
    }
