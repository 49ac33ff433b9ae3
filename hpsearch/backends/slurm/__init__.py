"""Runs each trial on Slurm, as an sbatch job or as an srun step inside an allocation. It does not need sacct."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from hpsearch.backends.base import Advice, Backend, OfferedGpus, ProductionRun, ProductionScript
from hpsearch.backends.launch import Launcher
from hpsearch.backends.slurm import jobs, racks, survey
from hpsearch.backends.slurm.cluster import SlurmCluster, SlurmKeys, with_options
from hpsearch.backends.slurm.scripts import WITHOUT_SEGMENTS, production_script
from hpsearch.backends.slurm.steps import StepLauncher
from hpsearch.core.cluster import Cluster
from hpsearch.core.errors import SchedulerError
from hpsearch.core.hardware import Hardware

_NO_BEARING_ON_SPEED = ("--account", "--qos", "--reservation", "--mail", "--comment", "--nice")


@dataclass(frozen=True)
class Slurm(Backend):
    cluster: SlurmCluster

    name = "Slurm"
    client = "sbatch"
    Keys = SlurmKeys
    production_file = "train.sbatch"
    advice = Advice(
        no_client="Run hpsearch on a login node, or load Slurm's module. To run here, set cluster=local.",
        no_answer="Run `scontrol ping`, and show its answer to the cluster's administrators.",
        refused="Set those keys to a partition, size and time limit that `sinfo` shows.",
        long_wait="Run the doctor inside salloc, or let it wait longer with trials.stall_seconds=600.",
        one_kind_of_gpu="Choose one kind of GPU with cluster.partition, cluster.constraint or "
        "cluster.sbatch_args=[--gres=gpu:TYPE:COUNT]",
        whole_gpus="Ask for whole GPUs, with cluster.partition or cluster.sbatch_args.",
        host_memory="Give the job more host memory with cluster.mem.",
    )

    @classmethod
    def configured(cls, cluster: Cluster, keys: Any, nodes: int, is_chosen: bool, notes: list[str]) -> Self:
        allocated = survey.allocated_nodes()
        if keys.gpus_per_task:
            notes.append(
                "gpus_per_task is requested as GPUs per node, because every rank must see all of its node's GPUs."
            )
        if is_chosen and cluster.max_jobs > 1 and not keys.exclusive:
            notes.append("Without cluster.exclusive, trials may share a node and disturb each other's timings.")
        if is_chosen and 0 < allocated < nodes:
            notes.append(
                f"This allocation has {allocated} of the {nodes} nodes needed, so trials are submitted as jobs."
            )
        return cls(with_options(cluster, keys, in_allocation=allocated >= nodes), keys)

    def launcher(self, local: Launcher, tell: Callable[[str], None]) -> AbstractContextManager[Launcher]:
        if self.cluster.in_allocation:
            return nullcontext(StepLauncher(self.cluster, local))
        return jobs.JobLauncher(self.cluster, tell)

    @property
    def how_trials_run(self) -> str:
        return f"Slurm runs the trials, {'as sbatch jobs' if self.submits_jobs else 'as steps of this allocation'}"

    @property
    def submits_jobs(self) -> bool:
        return not self.cluster.in_allocation

    @property
    def includes_this_machine(self) -> bool:
        return self.cluster.in_allocation

    @property
    def most_nodes(self) -> int | None:
        return survey.allocated_nodes() or None

    def identity(self) -> dict[str, Any]:
        cluster = self.cluster
        options = (*cluster.sbatch_options, *cluster.srun_options)
        options += (f"--segment={size}",) if isinstance(size := cluster.racks.segment, int) else ()
        telling = [option for option in options if not option.startswith(_NO_BEARING_ON_SPEED)]
        return {"slurm": ["slurm", *telling], "setup": list(cluster.setup), "container": cluster.container}

    def problem_with(self, hardware: Hardware, folder: Path) -> str | None:
        asked = self.cluster.gpus_per_node
        if hardware.device.kind == "cuda" and 0 < (asked or 0) < hardware.gpus_per_node:
            return f"cluster.gpus_per_node={asked} is not allowed: the job uses {hardware.gpus_per_node} GPUs a node."
        if isinstance(size := self.cluster.racks.segment, int) and hardware.num_nodes % size:
            return f"cluster.segment={size} is not allowed: it must divide num_nodes={hardware.num_nodes}."
        if odd := set("%\\\n") & set(str(folder.absolute())):
            return f"Slurm would misread the {odd.pop()!r} in {folder.absolute()}. Set another base_results_dir."
        return None

    def check(self, hardware: Hardware) -> None:
        if self.submits_jobs and (refusal := survey.wrong_name(self.cluster)):
            asked = " ".join(self.cluster.sbatch_options)
            raise SchedulerError(f"Slurm refused a job: {refusal}\nIt asked for {asked}, from the keys under cluster.")

    def place(self, hardware: Hardware, is_asked: bool, notes: list[str]) -> None:
        cluster, nodes, planned = self.cluster, hardware.num_nodes, hardware.nodes_per_domain
        cluster.racks.hardware, size = hardware, cluster.racks.segment
        if hardware.nodes_in_a_rack == 1 or nodes == 1:
            return
        if isinstance(size, int) and size % planned:
            notes.append(
                f"Warning: cluster.segment={size} does not ensure that {planned} nodes share a rack, as the plan "
                f"assumes. To plan for that segment, set hardware.domain_size={size * hardware.gpus_per_node}."
            )
        if cluster.in_allocation:
            notes.append(f"Trials use this allocation's nodes. The plan assumes that it has --segment={planned}.")
        options = [f"--nodes={nodes}", *cluster.racks.options(nodes), *cluster.sbatch_options]
        if is_asked and size == "auto" and racks.refuses_segments(options):
            cluster.racks.has_segments = False
            notes.append(
                f"Warning: this Slurm refuses --segment, so jobs ask for {cluster.racks.options(nodes)[0]}, which does "
                "not ensure that their nodes share a rack. Choose them with cluster.constraint or cluster.reservation."
            )

    def offered_gpus(self) -> list[OfferedGpus]:
        return survey.offered_gpus(self.cluster)

    @property
    def no_gpu_found(self) -> str:
        where = f" in cluster.partition={self.keys.partition} (does it exist?)" if self.keys.partition else ""
        return super().no_gpu_found + where

    def for_short_checks(self) -> Self:
        """The doctor's checks are small enough to run inside any allocation."""
        return super().for_short_checks().with_cluster(in_allocation=survey.allocated_nodes() > 0)

    @classmethod
    def left_over(cls, logs: Path) -> list[Path]:
        return cls._folders_with(jobs.NAME_FILE, logs)

    @classmethod
    def cancel_left_over(cls, folder: Path) -> bool:
        return jobs.cancel_left_over(folder)

    def production_script(self, run: ProductionRun) -> ProductionScript:
        limit = "" if run.time_limit else " It sets no time limit: see production.time_limit."
        runs = f"Runs {run.script} on Slurm, with any edits that it has when the job starts."
        cluster = replace(self.cluster, racks=replace(self.cluster.racks, hardware=run.hardware))
        remarks = f"{runs} It passes its arguments on.{limit}"
        if placed := [one for one in cluster.racks.options(run.hardware.num_nodes) if one.startswith("--segment")]:
            remarks += f" {placed[0]} keeps that many nodes together in each rack. {WITHOUT_SEGMENTS}"
        return ProductionScript(production_script(cluster, run), ("sbatch",), remarks)
