"""Decides when two runs are the same search, so that one may reuse the other's trials."""

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from hpsearch.core.identity import fingerprint, identity_of
from hpsearch.core.job import Job
from hpsearch.core.trial import Source


def job_identity(job: Job) -> dict[str, Any]:
    """Everything that a trial's outcome depends on. Constants that only predictions use are left out."""
    device = job.hardware.device
    return {
        "model": identity_of(job.model),
        "global_batch_size": job.global_batch_size,
        "precision": job.precision,
        "device": [device.kind, device.name, device.memory_gb],
        "num_nodes": job.hardware.num_nodes,
        "gpus_per_node": job.hardware.gpus_per_node,
        **identity_of(job.numerics),
    }


def search_identity(job: Job, source: Source, engine: dict[str, Any]) -> dict[str, Any]:
    return job_identity(job) | {"source": source, "engine": engine}


def serving_identity(job: Job, source: Source, engine: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the node count and the batch, since a replica uses only the nodes that its layout needs."""
    identity = search_identity(job, source, engine) | {"generation": identity_of(job.generation)}
    return {key: value for key, value in identity.items() if key not in ("num_nodes", "global_batch_size")}


def trial_identity(search: dict[str, Any]) -> dict[str, Any]:
    """Single-GPU profiles are reused when the cluster size or the batch size changes. Other trials are not."""
    if search["source"] != Source.PROFILED:
        return search
    return {
        key: value for key, value in search.items() if key not in ("num_nodes", "gpus_per_node", "global_batch_size")
    }


@dataclass(frozen=True)
class Upgrade:
    """The parts of a search's identity that a new release of hpsearch or of the trainer may have changed."""

    engine_keys: Collection[str]
    is_same_model: Callable[[dict[str, Any]], bool]


def as_stored(identity: dict[str, Any], stored: Sequence[dict[str, Any]], upgrade: Upgrade) -> dict[str, Any]:
    """Returns `identity` if it is stored, or else the latest stored identity that differs only by an upgrade."""

    def apart_from_it(one: dict[str, Any]) -> str:
        model = identity["model"] if upgrade.is_same_model(one["model"]) else one["model"]
        return fingerprint(one | {"model": model, "engine": one["engine"] | dict.fromkeys(upgrade.engine_keys)})

    alike = [one for one in stored if apart_from_it(one) == apart_from_it(identity)]
    if not alike or fingerprint(identity) in map(fingerprint, alike):
        return identity
    latest = alike[-1]
    model = latest["model"] if upgrade.is_same_model(latest["model"]) else identity["model"]
    return identity | {"model": model, "engine": latest["engine"]}


def differences(one: dict[str, Any], other: dict[str, Any]) -> list[str]:
    found = []
    for key in one | other:
        ours, theirs = one.get(key), other.get(key)
        if isinstance(ours, dict) and isinstance(theirs, dict):
            found += [f"{key}.{inner}" for inner in differences(ours, theirs)]
        elif json.dumps(ours) != json.dumps(theirs):
            found.append(key)
    return found
