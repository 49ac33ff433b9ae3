"""Runs trials of the user's own Trainer script, by editing its command for each layout."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any, Protocol

from hpsearch.core.cluster import Cluster
from hpsearch.core.errors import InputError
from hpsearch.core.hardware import Hardware
from hpsearch.core.identity import fingerprint
from hpsearch.core.job import Job
from hpsearch.core.recipe import LogFormat
from hpsearch.core.request import TrialSettings
from hpsearch.core.space import Space
from hpsearch.trainers.base import Run
from hpsearch.trainers.external import ExternalTrainer
from hpsearch.trainers.huggingface import log
from hpsearch.trainers.merging import Command, merge_options, option_values
from hpsearch.trainers.script import FURTHER_ARGUMENTS, MASTER_ADDR, MASTER_PORT, NODE_RANK, Script, search_path

# A trial is stopped long before this step, so the script never saves or uploads the model.
TRIAL_STEPS = 1_000_000
LOG_FORMAT = LogFormat(
    step_time=rf"\| *(?P<step>\d+)/{TRIAL_STEPS} \[[^,\]]*, +{log.RATE}",
    peak_memory=log.RESERVED,
    layout="",
    loss=r"\{'loss': '?(?P<loss>[-+\d.e]+|nan|inf)",
)
# These make the progress bar show each step's own time, without smoothing.
_OF_A_TRIAL = {"TQDM_SMOOTHING": "1", "TQDM_MININTERVAL": "0", "TQDM_MINITERS": "1", "WANDB_MODE": "disabled"}
_VISIBLE = "CUDA_VISIBLE_DEVICES="
_OF_THE_NODES = "num-(processes|machines)|machine-rank|main-process-.*|rdzv-.*|gpu-ids|deepspeed-(hostfile|multinode.*)"


class Tuning(Protocol):
    """What this trainer needs from the reader of the user's job."""

    def launch(self, run: Run) -> tuple[Command, dict[str, str]]:
        """Returns the job's command for this run, and the edited copies of its files by name."""

    def lacks(self, run: Run) -> str | None: ...

    def lacks_program(self, is_remote: bool) -> str | None: ...

    @property
    def stages(self) -> tuple[int, ...]: ...

    @property
    def must_checkpoint(self) -> str | None: ...

    @property
    def values(self) -> dict[str, str]: ...


@dataclass(frozen=True)
class OwnCommand(ExternalTrainer):
    tuning: Tuning

    name = "your job"
    profile = "accelerate"
    knobs = frozenset({"mbs", "act_ckpt_layers", "zero_stage", "offload"})
    fine_tunes = True
    has_checkout = needs_gpu = False

    @property
    def timed_with(self) -> str:
        return "your own command"

    def narrowed(self, job: Job, space: Space, notes: list[str]) -> Space:
        chosen = {knob: space[knob] or (1,) for knob in ("tp", "pp", "cp", "ep", "vp")}
        space = space.listing(**chosen, zero_stage=space["zero_stage"] or self.tuning.stages)
        if setting := self.tuning.must_checkpoint:
            if 0 in (space["act_ckpt_layers"] or ()):
                raise InputError(
                    f"act_ckpt_layers=0 is not allowed: your job has {setting}, which needs checkpointing."
                )
            space = space.listing(act_ckpt_layers=(job.model.total_layers,))
        return self._with_own_rules(job, space)

    def has_sequence_parallel(self, job: Job) -> bool:
        return False

    def lacks(self, run: Run) -> str | None:
        return self.tuning.lacks(run)

    def lacks_program(self, job: Job, cluster: Cluster, is_remote: bool) -> str | None:
        return self.tuning.lacks_program(is_remote)

    def render(self, run: Run) -> Script:
        command, files = self.tuning.launch(run)
        return Script(
            words=[*_start(command, run.job.hardware), *command.program, *command.arguments, FURTHER_ARGUMENTS],
            environment=search_path(run.recipe) | (_OF_A_TRIAL if run.trial else {}),
            files=files,
            setup=run.recipe.setup,
        )

    def with_extras(self, words: Sequence[str], run: Run) -> Sequence[str]:
        return words  # extra knobs were applied with the other edits

    def identity(self, job: Job, settings: TrialSettings) -> dict[str, Any]:
        return super().identity(job, settings) | {"settings": fingerprint({"values": self.tuning.values})}


class OwnDeepSpeedCommand(OwnCommand):
    profile = "deepspeed"


def _start(command: Command, hardware: Hardware) -> list[str]:
    """Rewrites the launcher part of the user's command, since that holds node counts."""
    starter = PurePath(command.starter).name
    command = replace(command, wrapper=_on_their_gpus(command, hardware))
    if starter.startswith("python") and hardware.world_size == 1 and "-m" not in command.starter_options:
        return [*command.wrapper, command.starter]
    if starter != "accelerate" or hardware.device.kind == "cpu":  # on CPUs, `accelerate launch` starts only one process
        return command.torchrun(hardware)
    nodes = {"num_processes": hardware.world_size, "num_machines": hardware.num_nodes, "machine_rank": NODE_RANK}
    nodes |= {"main_process_ip": MASTER_ADDR, "main_process_port": MASTER_PORT, "rdzv_backend": "static"}
    nodes |= {"deepspeed_multinode_launcher": "standard"}
    return command.start("accelerate", *merge_options(command.starter_options, nodes, _OF_THE_NODES))


def _on_their_gpus(command: Command, hardware: Hardware) -> tuple[str, ...]:
    """Keeps the user's choice of GPUs, since the others may be in use. A list of the wrong length is dropped."""
    options, others = option_values(command.starter_options), [word for word in command.wrapper if _VISIBLE not in word]
    named = (word.partition("=")[2] for word in command.wrapper if _VISIBLE in word)
    chosen = (options.get("include") or options.get("gpu-ids") or next(named, "")).removeprefix("localhost:")
    if re.fullmatch(r"\d+(,\d+)*", chosen) and chosen.count(",") + 1 == hardware.gpus_per_node:
        return ("env", f"{_VISIBLE}{chosen}", *others)
    return tuple(others)
