"""Every backend, by the value of `cluster` that chooses it."""

from pkgutil import resolve_name

from hpsearch.backends.base import Backend

_CLASSES = {
    "local": "local:Local",
    "slurm": "slurm:Slurm",
    "ssh": "ssh:Ssh",
    "kubernetes": "kubernetes:Kubernetes",
}
BACKENDS: dict[str, type[Backend]] = {name: resolve_name(f"{__package__}.{path}") for name, path in _CLASSES.items()}
USUAL_BACKEND = "slurm"  # its production script is written wherever the trials ran, and hints name it
