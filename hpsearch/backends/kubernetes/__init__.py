"""Runs each trial on Kubernetes as an Indexed Job with a headless Service. It uses kubectl, and needs no volume."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field

from hpsearch.backends.base import Advice, Backend, OfferedGpus, ProductionRun, ProductionScript
from hpsearch.backends.kubernetes import jobs, manifests
from hpsearch.backends.kubernetes.client import Kubectl, Manifest
from hpsearch.backends.kubernetes.manifests import FILES, Pods
from hpsearch.backends.launch import Launch, Launcher
from hpsearch.backends.patience import RefusalError
from hpsearch.backends.relay.order import RelayKeys
from hpsearch.backends.relay.production import production_task, rendered
from hpsearch.core.cluster import Cluster
from hpsearch.core.errors import InputError
from hpsearch.core.fields import Amount, Location, Text
from hpsearch.core.hardware import Hardware
from hpsearch.core.identity import fingerprint

_Name = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9.-]{0,61}[a-z0-9])?$")]
_CARD_LABELS = ("nvidia.com/gpu.product", "cloud.google.com/gke-accelerator", "amd.com/gpu.product-name")
_CHECKING_SECONDS = 10  # how long to wait for a silent API server before any job has been started


class KubernetesKeys(RelayKeys):
    namespace: _Name | None = None
    context: Text | None = None
    image: Text | None = None
    queue: _Name | None = None  # a LocalQueue of Kueue
    pod_template: Location | None = None
    gpu_resource: Text = "nvidia.com/gpu"
    pending_seconds: Amount = 600


@dataclass(frozen=True)
class Kubernetes(Backend):
    template: Manifest = field(default_factory=dict)

    name = "Kubernetes"
    client = "kubectl"
    Keys = KubernetesKeys
    production_file = "train.k8s.sh"
    starts_own_scripts = False
    advice = Advice(
        no_answer="Check that `kubectl get pods` works, with your KUBECONFIG and cluster.context.",
        refused="Correct cluster.namespace or cluster.pod_template, or ask for the permissions in docs/clusters.md.",
        one_kind_of_gpu="Choose one kind of GPU with a nodeSelector in cluster.pod_template",
        whole_gpus="Ask for whole GPUs, with cluster.gpu_resource.",
        host_memory="Raise the memory limit in cluster.pod_template.",
    )

    @classmethod
    def configured(cls, cluster: Cluster, keys: Any, nodes: int, is_chosen: bool, notes: list[str]) -> Self:
        template: Manifest = {"metadata": {"labels": {}}, "spec": {}}
        if keys.pod_template:
            template = manifests.read_template(keys.pod_template.expanduser(), cluster)
        if cluster.container_mounts:
            notes.append("container_mounts has no effect on Kubernetes. Give volumes in cluster.pod_template.")
        backend = cls(
            replace(cluster, container=keys.image or cluster.container, python=keys.python or "python3"), keys, template
        )
        if not (image := backend._pods.image):
            raise InputError("cluster=kubernetes needs cluster.image, or an image in cluster.pod_template.")
        return backend.with_cluster(container=image)

    def launcher(self, local: Launcher, tell: Callable[[str], None]) -> jobs.JobLauncher:
        return self._launcher(self.cluster.patience_seconds, tell)

    @property
    def how_trials_run(self) -> str:
        return "Kubernetes runs the trials, as Jobs"

    def identity(self) -> dict[str, Any]:
        own = {"context": self.keys.context, "workdir": self.keys.workdir}
        return super().identity() | own | {"pod": fingerprint(self.template)}

    def check(self, hardware: Hardware) -> None:
        ranks, on_gpus = hardware.world_size, hardware.device.kind == "cuda"
        launch = Launch(
            folder=Path(), ranks=ranks, nodes=hardware.num_nodes, on_gpus=on_gpus, max_seconds=1, stall_seconds=1
        )
        self._launcher(_CHECKING_SECONDS, print).admit(launch)

    def offered_gpus(self) -> list[OfferedGpus]:
        try:
            nodes = self._kubectl(min(self.cluster.patience_seconds, _CHECKING_SECONDS)).items("nodes")
        except RefusalError:  # many accounts are not allowed to list nodes
            return []
        wanted, found = (self.template["spec"].get("nodeSelector") or {}).items(), dict[OfferedGpus, None]()
        for node in nodes:
            labels, count = (
                node["metadata"].get("labels", {}),
                node["status"].get("allocatable", {}).get(self.keys.gpu_resource, "0"),
            )
            if wanted <= labels.items() and count.isdecimal() and int(count):
                card = next((labels[label] for label in _CARD_LABELS if label in labels), "")
                found[OfferedGpus(card, int(count), "", int(labels.get("nvidia.com/gpu.memory", 0)))] = None
        return list(found)

    @property
    def no_gpu_found(self) -> str:
        return f"No node that your account can see has {self.keys.gpu_resource}"

    @classmethod
    def left_over(cls, logs: Path) -> list[Path]:
        return cls._folders_with(jobs.RECORD, logs)

    @classmethod
    def cancel_left_over(cls, folder: Path) -> bool:
        return jobs.cancel_left_over(folder)

    def production_script(self, run: ProductionRun) -> ProductionScript:
        hardware = run.hardware
        name = manifests.name_of(self.cluster.job_name_prefix, "train", fingerprint({"search": str(run.folder)})[:8])
        first = manifests.first_pod(name) if hardware.num_nodes > 1 else "127.0.0.1"
        task = [
            f'launch=$(mktemp -d) && tar -C "$launch" -xzf {FILES}/launch.tar.gz || exit 1',
            f"mapfile -d '' arguments <{FILES}/arguments; set -- \"${{arguments[@]}}\"",
            f'export NODE_RANK="$JOB_COMPLETION_INDEX" MASTER_ADDR={first} MASTER_PORT=29500',
            'for _ in $(seq 600); do getent hosts "$MASTER_ADDR" >/dev/null && break; sleep 1; done'
            * (hardware.num_nodes > 1),
            production_task(self.cluster, self.keys.workdir, run),
        ]
        gpus = hardware.gpus_per_node * (hardware.device.kind == "cuda")
        job = self._pods.job(name, hardware.num_nodes, gpus, ["bash", "-c", "\n".join(filter(None, task))])
        text = manifests.as_yaml([manifests.service(name), job])
        script = rendered(
            Path(__file__).with_name("train.sh.j2"),
            script=run.script,
            name=name,
            kubectl=["kubectl", *self._kubectl(0).options],
            secrets=list(self.cluster.secrets),
            manifests=text,
            end=f"END_{fingerprint({'text': text})}",
        )
        remarks = f"Runs {run.script} as a Job on Kubernetes, and passes its arguments on."
        return ProductionScript(script, ("bash",), remarks)

    @property
    def _pods(self) -> Pods:
        return Pods(
            cluster=self.cluster, template=self.template, queue=self.keys.queue, gpu_resource=self.keys.gpu_resource
        )

    def _kubectl(self, patience_seconds: float) -> Kubectl:
        chosen = {"context": self.keys.context, "namespace": self.keys.namespace}
        return Kubectl(tuple(f"--{name}={value}" for name, value in chosen.items() if value), patience_seconds)

    def _launcher(self, patience_seconds: float, tell: Callable[[str], None]) -> jobs.JobLauncher:
        return jobs.JobLauncher(
            self._pods, self._kubectl(patience_seconds).pinned(), self.keys.workdir, self.keys.pending_seconds, tell
        )
