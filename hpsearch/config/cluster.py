"""Builds the backend on which a search's trials run."""

import re
import sys
from pathlib import Path

from hpsearch.backends.base import Backend
from hpsearch.backends.registry import BACKENDS, USUAL_BACKEND
from hpsearch.config.settings import Settings
from hpsearch.core.cluster import Cluster
from hpsearch.core.errors import InputError
from hpsearch.core.hardware import Hardware
from hpsearch.core.secrets import find_secret, is_secret, refuse_secrets

_DOCTORS_PATIENCE_SECONDS = 5


def resolve_backends(settings: Settings, notes: list[str]) -> tuple[Backend, Backend]:
    """Returns the chosen backend and the default one for launch files, which may be the same."""
    keys, nodes = settings.cluster, max(settings.search_config.train_settings.num_nodes)
    cluster = _cluster(settings)
    if not BACKENDS[keys.type].is_remote and (cluster.container or cluster.setup):
        usual = BACKENDS[USUAL_BACKEND]
        notes.append(
            f"training_container and cluster.setup apply only on {usual.name}, and in launch/{usual.production_file}."
        )
    built = {
        name: BACKENDS[name].configured(cluster, keys, nodes, name == keys.type, notes)
        for name in dict.fromkeys([keys.type, USUAL_BACKEND])
    }
    return built[keys.type], built[USUAL_BACKEND]


def check_backend(backend: Backend, hardware: Hardware, folder: Path) -> None:
    if backend.cluster.container and (odd := {",", ":"} & set(f"{Path.cwd()}{folder}")):
        raise InputError(f"{folder.absolute()} cannot be mounted in training_container: its path has a {odd.pop()!r}.")
    if problem := backend.problem_with(hardware, folder):
        raise InputError(problem)


def _cluster(settings: Settings) -> Cluster:
    keys, container = settings.cluster, settings.training_container
    variables = keys.environment or {}
    secrets = {name: value for name, value in variables.items() if is_secret(name) or find_secret(value, ())}
    refuse_secrets("cluster.setup", keys.setup, secrets)
    return Cluster(
        time_limit=keys.time_limit,
        job_name_prefix=re.sub(r"[^\w.:-]", "_", keys.job_name_prefix or ""),
        setup=tuple(map(str, keys.setup)),
        environment={name: value for name, value in variables.items() if name not in secrets},
        secrets=secrets,
        container=container,
        container_mounts=tuple(
            f"{mount}" if ":" in str(mount) else f"{mount}:{mount}" for mount in settings.container_mounts
        ),
        python=keys.python or ("python" if container and BACKENDS[keys.type].is_remote else sys.executable),
        max_jobs=keys.max_jobs,
        retries=keys.retries,
        poll_seconds=keys.poll_seconds,
        patience_seconds=_DOCTORS_PATIENCE_SECONDS if settings.action == "doctor" else Cluster.patience_seconds,
    )
