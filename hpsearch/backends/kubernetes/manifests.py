"""Builds the manifests of an Indexed Job and its headless Service from the user's pod template."""

import copy
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import webencodings
import yaml

from hpsearch.backends.kubernetes.client import Manifest
from hpsearch.core.cluster import Cluster
from hpsearch.core.errors import InputError
from hpsearch.core.secrets import find_secret, is_secret, secret_values

FILES = "/run/hpsearch"  # where a pod's ConfigMap is mounted
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
JOB_LABEL = "hpsearch/job"
INDEX = "batch.kubernetes.io/job-completion-index"
_LONGEST_NAME = 52  # a pod's host name is its job's name and its index, and may have 63 characters
_KEPT_SECONDS = 7 * 86400  # a finished job is kept this long, so that a restarted controller can find it


class _Dumper(yaml.SafeDumper):
    """Also quotes the strings that kubectl reads as booleans or numbers although PyYAML does not, such as y or 1e-4."""


_Dumper.add_implicit_resolver("!ambiguous", re.compile(r"[yYnN]$|[-+.\d][\w.+-]*$"), list("yYnN-+.0123456789"))


def as_yaml(documents: Sequence[Manifest]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=120)


def read_template(path: Path, cluster: Cluster) -> Manifest:
    """Reads a Pod, a PodTemplate, a Job or a bare pod spec.

    Returns the pod's `metadata` and `spec` and, as `queueing`, the labels that tell Kueue how to queue the job.
    """
    key = f"cluster.pod_template={path}"
    try:
        documents = list(filter(None, yaml.safe_load_all(webencodings.decode(path.read_bytes(), "utf-8")[0])))
    except OSError as error:
        raise InputError(f"Cannot read {key}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{key} is not valid YAML: {' '.join(str(error).split())}.") from None
    if len(documents) > 1:
        raise InputError(f"{key} has {len(documents)} YAML documents. Keep the pod, and apply the others with kubectl.")
    try:
        (found,) = json.loads(json.dumps(documents, default=str))  # YAML has dates, which JSON lacks
        labels = (found.get("metadata") or {}).get("labels") or {}
        found = found.get("template") or (found.get("spec") or {}).get("template") or found
        template = (
            {"metadata": found.get("metadata") or {}, "spec": found["spec"]}
            if "spec" in found
            else {"metadata": {}, "spec": found}
        )
        containers = [*(template["spec"].get("containers") or ()), *(template["spec"].get("initContainers") or ())]
        variables = {
            one["name"]: str(one["value"])
            for container in containers
            for one in container.get("env") or ()
            if one.get("value")
        }
        template["metadata"] = {part: dict(template["metadata"].get(part) or {}) for part in ("labels", "annotations")}
        template["queueing"] = {name: value for name, value in labels.items() if name.startswith("kueue.x-k8s.io/")}
        for name in template["queueing"]:  # they belong on the job
            template["metadata"]["labels"].pop(name, None)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(f"{key} is not a pod. It must hold a Pod, a PodTemplate, a Job or a pod's spec.") from None
    secrets, advice = secret_values(cluster.secrets), "Put it in a Secret, and refer to it with valueFrom.secretKeyRef."
    for name, value in variables.items():
        if (is_secret(name) and not value.startswith(("/", "$("))) or find_secret(value, secrets):
            raise InputError(f"{key} gives {name} a secret value, which would be written into manifests. {advice}")
    if secret := next(filter(None, (find_secret(text, secrets) for text in _texts(template))), None):
        raise InputError(f"{key} holds {secret}, which would be written into manifests. {advice}")
    return template


def _texts(value: object) -> Iterator[str]:
    """Yields every string in a manifest. The words of a list are joined, since an option's value is the next word."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list) and all(isinstance(word, str) for word in value):
        yield " ".join(value)
    elif isinstance(value, list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _texts(part)


def name_of(prefix: str, label: str, unique: str) -> str:
    """Returns a name for a job and its Service, which must be a DNS label that starts with a letter."""
    stem = re.sub(r"^[^a-z]+", "", re.sub(r"[^a-z0-9]+", "-", f"{prefix}{label}".lower())) or "hpsearch"
    return f"{stem[: _LONGEST_NAME - len(unique) - 1].rstrip('-')}-{unique}"


@dataclass(frozen=True, kw_only=True)
class Pods:
    """The settings that the pods of all trials and of the production job share."""

    cluster: Cluster
    template: Manifest
    queue: str | None
    gpu_resource: str

    @property
    def container(self) -> Manifest:
        """The template's first container, which runs the trainer. Any others are left as they are."""
        return dict(next(iter(self.template["spec"].get("containers") or ()), {}))

    @property
    def image(self) -> str | None:
        return self.cluster.container or self.container.get("image")

    @property
    def container_name(self) -> str:
        return str(self.container.get("name") or "trainer")

    @property
    def queueing(self) -> dict[str, str]:
        """The job's labels for Kueue."""
        return {**self.template.get("queueing", {}), **({QUEUE_LABEL: self.queue} if self.queue else {})}

    def job(self, name: str, nodes: int, gpus: int, command: Sequence[str], **settings: object) -> Manifest:
        """Returns a job that fails as soon as one of its pods does, and restarts none of them."""
        template = {part: copy.deepcopy(self.template[part]) for part in ("metadata", "spec")}
        spec, container = template["spec"], copy.deepcopy(self.container)
        # Kubernetes would expand $(NAME) in a command.
        container |= {
            "name": self.container_name,
            "image": self.image,
            "command": [word.replace("$", "$$") for word in command],
        }
        container.pop("args", None)
        if gpus:
            resources = container["resources"] = container.get("resources") or {}
            resources["limits"] = (resources.get("limits") or {}) | {self.gpu_resource: gpus}
            (resources.get("requests") or {}).pop(self.gpu_resource, None)
        mounts, volumes = (
            [{"name": "hpsearch", "mountPath": FILES}],
            list[Manifest]([{"name": "hpsearch", "configMap": {"name": name}}]),
        )
        if all(mount.get("mountPath") != "/dev/shm" for mount in container.get("volumeMounts") or ()):
            mounts.append({"name": "hpsearch-shm", "mountPath": "/dev/shm"})  # NCCL needs more than the usual 64 MiB
            volumes.append({"name": "hpsearch-shm", "emptyDir": {"medium": "Memory"}})
        secrets = [
            {"name": key, "valueFrom": {"secretKeyRef": {"name": name, "key": key}}} for key in self.cluster.secrets
        ]
        for holder, key, ours in (
            (container, "volumeMounts", mounts),
            (container, "env", secrets),
            (spec, "volumes", volumes),
        ):
            holder[key] = [*(holder.get(key) or ()), *ours]
        spec |= {
            "containers": [container, *(spec.get("containers") or ())[1:]],
            "restartPolicy": "Never",
            "subdomain": name,
        }
        spec.pop("hostname", None)
        if gpus and nodes > 1:  # two pods on one node would be timed over NVLink, and not over the network
            apart = {"labelSelector": {"matchLabels": {JOB_LABEL: name}}, "topologyKey": "kubernetes.io/hostname"}
            affinity = spec["affinity"] = spec.get("affinity") or {}
            affinity.setdefault("podAntiAffinity", {"requiredDuringSchedulingIgnoredDuringExecution": [apart]})
        if spec.get("hostNetwork"):
            spec.setdefault("dnsPolicy", "ClusterFirstWithHostNet")
        template["metadata"]["labels"] |= _metadata(name)["labels"]
        job = {"completionMode": "Indexed", "completions": nodes, "parallelism": nodes, "backoffLimit": 0}
        job |= {"ttlSecondsAfterFinished": _KEPT_SECONDS, "template": template, **settings}
        metadata = _metadata(name)
        metadata["labels"] |= self.queueing
        if QUEUE_LABEL in self.queueing:  # Kueue resumes the job when it admits it
            job["suspend"] = True
        return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": job}


def service(name: str) -> Manifest:
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {JOB_LABEL: name}}
    return {"apiVersion": "v1", "kind": "Service", "metadata": _metadata(name), "spec": spec}


def config_map(name: str, files: Mapping[str, str]) -> Manifest:
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": _metadata(name), "data": dict(files)}


def secret(name: str, values: Mapping[str, str]) -> Manifest:
    """This manifest must go straight to the API server, and never into a file."""
    return {"apiVersion": "v1", "kind": "Secret", "metadata": _metadata(name), "stringData": dict(values)}


def owned_by(job: Manifest, manifest: Manifest) -> Manifest:
    """Makes the job own an object, so that Kubernetes deletes the object together with the job."""
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": job["metadata"]["name"], "uid": job["metadata"]["uid"]}
    return manifest | {"metadata": manifest["metadata"] | {"ownerReferences": [owner]}}


def first_pod(name: str) -> str:
    return f"{name}-0.{name}"


def _metadata(name: str) -> dict[str, Any]:
    return {"name": name, "labels": {"app.kubernetes.io/managed-by": "hpsearch", JOB_LABEL: name}}
