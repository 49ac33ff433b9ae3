"""The engine that a request names, and what makes its trials comparable."""

from pathlib import Path
from typing import Any

from hpsearch.core.cluster import Cluster
from hpsearch.core.request import Request
from hpsearch.core.trial import Source
from hpsearch.engines import external, pytorch
from hpsearch.engines.attempts import Attempts, Engine
from hpsearch.launchers.launch import Launcher


def identity_of(request: Request) -> dict[str, Any]:
    return external.identity(request.external) if request.external else pytorch.identity(request.trial_settings)


def engine_for(request: Request, source: Source, launcher: Launcher, cluster: Cluster, cache: Path) -> Engine:
    job, settings = request.job, request.trial_settings
    if request.external:
        return external.ExternalEngine(job, request.external, settings, Attempts(launcher, cluster))
    return pytorch.TorchEngine(job, source, settings, launcher, cache, cluster)
