"""The cluster settings that apply to trials on every backend."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Cluster:
    time_limit: str | None = None  # for each trial's job
    job_name_prefix: str = "hpsearch-"
    setup: tuple[str, ...] = ()  # shell commands that run before each trial
    environment: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict, repr=False)  # environment variables that are never saved
    container: str | None = None
    container_mounts: tuple[str, ...] = ()
    python: str = "python"  # the interpreter's name or path on the nodes
    max_jobs: int = 1
    retries: int = 2
    poll_seconds: float = 10
    patience_seconds: float = 600  # how long to wait for a scheduler that does not answer
