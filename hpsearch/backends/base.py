"""The interface of a backend: its config keys, its hardware, how it runs a launch, and its production script."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from hpsearch.backends.launch import Launcher
from hpsearch.core.cluster import Cluster
from hpsearch.core.fields import Section
from hpsearch.core.hardware import Hardware


class OfferedGpus(NamedTuple):
    """The GPUs of one type on a node."""

    type: str  # the cluster's name for the GPU, or empty if it gives none
    gpus: int
    features: str  # the node's Slurm features
    memory_mib: int = 0  # per GPU, or 0 if it is unknown


class Shape(NamedTuple):
    """The size of a cluster that the user has to themselves. It is the default for num_nodes and gpus_per_node."""

    nodes: int | None = None
    gpus_per_node: int | None = None


@dataclass(frozen=True, kw_only=True)
class ProductionRun:
    hardware: Hardware
    launch: Path  # the folder of launch files
    script: str  # the launch file that is run on every node
    config_name: str  # the Config Name in that file's header
    folder: Path  # the search's results folder
    needs: Sequence[Path]  # further folders that a container must be able to see
    time_limit: str | None


class ProductionScript(NamedTuple):
    text: str
    starter: tuple[str, ...]  # the command that runs the script, given its path
    remarks: str


class Advice(NamedTuple):
    """What a user of this backend can do about each kind of trouble."""

    no_client: str = "Install it, or set cluster=local to run the trials on this machine."
    no_answer: str = "Check that this machine can reach the cluster."
    refused: str = "Correct the keys under cluster."
    long_wait: str = "Let the doctor wait longer with trials.stall_seconds=600."
    one_kind_of_gpu: str = "Choose one kind of GPU with the keys under cluster"
    whole_gpus: str = "Ask for whole GPUs, with the keys under cluster."
    host_memory: str = "Give the job more host memory."


@dataclass(frozen=True)
class Backend(ABC):
    cluster: Cluster
    keys: Any = None  # the user's values for `Keys`

    name: ClassVar[str]
    client: ClassVar[str] = ""  # the program that talks to the cluster, such as sbatch
    is_remote: ClassVar[bool] = True
    Keys: ClassVar[type[Section]] = Section  # its own keys under `cluster`, with their defaults
    production_file: ClassVar[str | None] = None  # the name of its production script, if it writes one
    starts_own_scripts: ClassVar[bool] = True  # a user's script runs on it as it is, with bash or sbatch
    advice: ClassVar[Advice] = Advice()

    @classmethod
    def is_installed(cls) -> bool:
        return shutil.which(cls.client) is not None

    @classmethod
    def configured(cls, cluster: Cluster, keys: Any, nodes: int, is_chosen: bool, notes: list[str]) -> Self:
        """Builds the backend for a job of this size. If it was not chosen, it only writes its production script."""
        return cls(cluster, keys)

    @abstractmethod
    def launcher(self, local: Launcher, tell: Callable[[str], None]) -> AbstractContextManager[Launcher]:
        """Returns a context manager that, on exit, ends everything that its launcher started.

        `local` runs processes on this machine, and `tell` shows a message to the user.
        """

    @property
    def how_trials_run(self) -> str:
        return f"{self.name} runs the trials"

    @property
    def submits_jobs(self) -> bool:
        """Whether each trial is allocated its own nodes, so that several can run at once and each is paid for."""
        return self.is_remote

    @property
    def includes_this_machine(self) -> bool:
        return not self.is_remote

    @property
    def most_nodes(self) -> int | None:
        """The number of nodes that the backend already holds, or None if it must ask a scheduler for them."""
        return None

    @property
    def shape(self) -> Shape:
        return Shape()

    def check(self, hardware: Hardware) -> None:  # noqa: B027 (this machine is always there)
        """Raises an error if the cluster is sure to refuse the trials. A search calls it before writing anything."""

    def identity(self) -> dict[str, Any]:
        """Returns the settings that can change a trial's speed. Stored trials are reused only if these match."""
        return {"backend": self.name, "setup": list(self.cluster.setup), "container": self.cluster.container}

    def problem_with(self, hardware: Hardware, folder: Path) -> str | None:
        """Returns why a search cannot run on this hardware with its results in this folder, or None if it can."""
        return None

    def place(self, hardware: Hardware, is_asked: bool, notes: list[str]) -> None:  # noqa: B027 (optional)
        """Tells the backend which hardware its jobs are for. It may query its scheduler only if `is_asked`."""

    def offered_gpus(self) -> list[OfferedGpus]:
        """Returns each kind of GPU that a trial could get, or nothing if the backend cannot tell."""
        return []

    @property
    def no_gpu_found(self) -> str:
        return "No GPU was found"

    def with_cluster(self, **changes: Any) -> Self:
        return replace(self, cluster=replace(self.cluster, **changes))

    def for_short_checks(self) -> Self:
        """Returns a copy for the doctor. Without the user's time limit, its short jobs can be backfilled."""
        cluster = self.cluster
        return self.with_cluster(
            retries=min(cluster.retries, 1), time_limit=None, poll_seconds=min(cluster.poll_seconds, 1)
        )

    @classmethod
    def left_over(cls, logs: Path) -> list[Path]:
        """Returns the trial folders under `logs` whose jobs a killed controller left running."""
        return []

    @staticmethod
    def _folders_with(record: str, logs: Path) -> list[Path]:
        return sorted(path.parent for depth in ("*", "*/run*") for path in logs.glob(f"{depth}/{record}"))

    @classmethod
    def cancel_left_over(cls, folder: Path) -> bool:
        """Cancels the job that a killed controller left in this folder, and returns whether there was one."""
        return False

    def production_script(self, run: ProductionRun) -> ProductionScript | None:
        return None
