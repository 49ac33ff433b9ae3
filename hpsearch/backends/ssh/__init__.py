"""Runs trials on a list of hosts over ssh. The hosts need bash and Python 3.8 or later, but no shared file system."""

import sys
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from hpsearch.backends.base import Advice, Backend, OfferedGpus, ProductionRun, ProductionScript, Shape
from hpsearch.backends.launch import Launcher, SilenceError
from hpsearch.backends.relay.order import RelayKeys
from hpsearch.backends.relay.production import production_task, rendered
from hpsearch.backends.ssh.client import OPTIONS, UNREACHABLE, Survey, surveys
from hpsearch.backends.ssh.hosts import Host, in_hostfile, listed
from hpsearch.backends.ssh.sessions import SessionLauncher
from hpsearch.core.cluster import Cluster
from hpsearch.core.errors import InputError
from hpsearch.core.fields import Location, Text, Texts, Words
from hpsearch.core.hardware import Hardware
from hpsearch.core.identity import fingerprint
from hpsearch.core.secrets import refuse_secrets
from hpsearch.core.units import counted


class SshKeys(RelayKeys):
    hosts: Texts = ()
    hostfile: Location | None = None
    ssh_args: Words = ()
    master_addr: Text | None = None  # the address at which the other hosts reach the first


@dataclass(frozen=True)
class Ssh(Backend):
    hosts: tuple[Host, ...] = ()

    name = "ssh"
    client = "ssh"
    Keys = SshKeys
    production_file = "train.ssh.sh"
    starts_own_scripts = False
    advice = Advice(
        no_answer="Check that `ssh HOST true` works for each host, without a prompt.",
        refused="Correct cluster.hosts or cluster.hostfile.",
        one_kind_of_gpu="List only hosts with the same kind of GPU in cluster.hosts",
        whole_gpus="Turn MIG off on the hosts.",
        host_memory="Use hosts with more memory.",
    )

    @classmethod
    def configured(cls, cluster: Cluster, keys: Any, nodes: int, is_chosen: bool, notes: list[str]) -> Self:
        if bool(keys.hosts) == bool(keys.hostfile):
            raise InputError(
                "cluster=ssh needs either cluster.hosts=[node1,node2] or cluster.hostfile=FILE, and not both."
            )
        if not (hosts := in_hostfile(keys.hostfile.expanduser()) if keys.hostfile else listed(keys.hosts)):
            raise InputError(f"cluster.hostfile={keys.hostfile} names no host.")
        if cluster.container:
            raise InputError(
                "training_container is not allowed with cluster=ssh. Activate a Python environment in cluster.setup."
            )
        refuse_secrets("cluster.ssh_args", keys.ssh_args, cluster.secrets)
        ssh = cls(replace(cluster, max_jobs=1), keys, tuple(hosts))
        if keys.python or not cls.is_installed() or all(one.python == sys.executable for one in ssh._surveys.values()):
            return ssh
        return ssh.with_cluster(python="python3")

    def launcher(self, local: Launcher, tell: Callable[[str], None]) -> AbstractContextManager[Launcher]:
        return SessionLauncher(self.cluster, self._reached(), self.keys.ssh_args, self.keys.workdir, self._address)

    @property
    def how_trials_run(self) -> str:
        return "the trials run over ssh"

    @property
    def most_nodes(self) -> int:
        return len(self.hosts)

    @property
    def shape(self) -> Shape:
        found = self._surveys.values() if self.is_installed() else ()
        counts = [host.slots for host in self.hosts if host.slots] or [len(one.gpus) for one in found if one.gpus]
        return Shape(len(self.hosts), min(counts, default=None))

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"hosts": [host.name for host in self.hosts], "workdir": self.keys.workdir}

    def check(self, hardware: Hardware) -> None:
        if hardware.num_nodes > len(self.hosts):
            raise InputError(
                f"num_nodes={hardware.num_nodes} is not allowed: cluster=ssh has {counted(len(self.hosts), 'host')}."
            )
        counts = {name: len(found.gpus) for name, found in list(self._reached().items())[: hardware.num_nodes]}
        # If no host shows a GPU, nvidia-smi may just be missing from the PATH, or the GPUs may be another maker's.
        if hardware.device.kind == "cuda" and any(counts.values()):
            for name, count in counts.items():
                if count < hardware.gpus_per_node:
                    raise InputError(
                        f"The job needs {counted(hardware.gpus_per_node, 'GPU')} on each host (gpus_per_node), but "
                        f"nvidia-smi shows {count} on {name}. Lower gpus_per_node, or leave that host out."
                    )

    def offered_gpus(self) -> list[OfferedGpus]:
        kinds = (Counter(found.gpus).items() for found in self._reached().values())
        return list({OfferedGpus(name, count, "", size): None for kind in kinds for (name, size), count in kind})

    @property
    def no_gpu_found(self) -> str:
        return "nvidia-smi shows no GPU on the hosts"

    def production_script(self, run: ProductionRun) -> ProductionScript:
        text = rendered(
            Path(__file__).with_name("train.sh.j2"),
            script=run.script,
            hosts=[host.name for host in self.hosts[: run.hardware.num_nodes]],
            folder=f".hpsearch/{fingerprint({'search': str(run.folder)})}",
            options=[*OPTIONS, *self.keys.ssh_args],
            secrets=list(self.cluster.secrets),
            address=self._address if run.hardware.num_nodes > 1 else "127.0.0.1",
            task=production_task(self.cluster, self.keys.workdir, run),
            unreachable=UNREACHABLE,
        )
        remarks = f"Runs {run.script} on each host over ssh, and passes its arguments on. Pass `stop` to end the job."
        return ProductionScript(text, ("bash",), remarks)

    @property
    def _surveys(self) -> dict[str, Survey]:
        return surveys(tuple(host.name for host in self.hosts), self.keys.ssh_args, self.keys.python or sys.executable)

    def _reached(self) -> dict[str, Survey]:
        if problems := [f"{name} ({found.problem})" for name, found in self._surveys.items() if found.problem]:
            surveys.cache_clear()
            raise SilenceError(f"Some hosts cannot be used over ssh: {'; '.join(problems)}.")
        return self._surveys

    @property
    def _address(self) -> str:
        """The first host's address. Its name may be an alias in the user's ssh config, which the other hosts lack."""
        first = self.hosts[0].name
        found = self._surveys[first].address if self.is_installed() else ""
        name = urlsplit(first).hostname if first.startswith("ssh://") else first.rpartition("@")[2]
        return str(self.keys.master_addr or found or name)
