"""What the readers of all trainers' jobs share: the logs, the cluster and the script's set-up."""

import math
import re
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import ClassVar, Self

from hpsearch.config.catalog import file_of, find_device
from hpsearch.config.own_job.documents import Document
from hpsearch.config.settings import Settings, TrainSettings
from hpsearch.core.errors import InputError
from hpsearch.core.hardware import Hardware
from hpsearch.core.job import Job
from hpsearch.core.log import Log
from hpsearch.core.units import counted
from hpsearch.models.transformer import Transformer
from hpsearch.shell import slurm
from hpsearch.shell.launch import LaunchScript
from hpsearch.shell.trace import OVER_ARGUMENTS
from hpsearch.shell.words import Word
from hpsearch.trainers.own_job import OwnJob
from hpsearch.trainers.script import Script, Shell

TRAIN = "search_config.train_settings."
_USUAL_GPUS = 8
_OPTIONAL_ARGUMENT = re.compile(rf"\$\{{[1-9]:?-|while .*({OVER_ARGUMENTS.pattern})")
_NAME_A_CARD = ("gres", "gpus-per-node", "gpus", "constraint", "partition")


@dataclass(frozen=True)
class Asked:
    settings: Settings  # as they are before the job's own keys are added
    typed: Collection[str]
    logs: Mapping[Path, list[str]]

    @property
    def train(self) -> TrainSettings:
        return self.settings.search_config.train_settings

    @property
    def names_model(self) -> bool:
        return "search_config" in self.typed

    @property
    def nodes(self) -> int | None:
        return max(self.train.num_nodes) if f"{TRAIN}num_nodes" in self.typed else None

    @property
    def gpus_per_node(self) -> int | None:
        return self.size("gpus_per_node")

    def size(self, key: str) -> int | None:
        """Returns a size in train_settings if the user typed it, and None if it comes from a preset."""
        size: int | None = getattr(self.train, key)
        return size if f"{TRAIN}{key}" in self.typed else None


class Reader(OwnJob):
    name: ClassVar[str]
    log_start: ClassVar[str] = ""  # text that marks a log which describes its job without from_job
    nodes: int | None = None  # if the job's files or its log state them
    gpus: int | None = None  # the total, likewise

    def __init__(self, path: Path, script: LaunchScript | None, asked: Asked) -> None:
        self.path, self.script, self.asked, self.keys, self.notes = path, script, asked, {}, []
        self.logs = tuple(self.read_log(log, lines) for log, lines in asked.logs.items())

    @classmethod
    @abstractmethod
    def starts(cls, command: Sequence[str]) -> bool: ...

    @classmethod
    def knows(cls, keys: Collection[str]) -> bool:
        """Returns whether a config file with these keys belongs to this reader's trainer."""
        return False

    @classmethod
    @abstractmethod
    def of_script(cls, script: LaunchScript, asked: Asked) -> Self: ...

    @classmethod
    def of_config(cls, document: Document, asked: Asked) -> Self:
        raise NotImplementedError(f"{cls.name} has no config file")

    @classmethod
    def of_log(cls, log: Log, asked: Asked) -> Self:
        raise NotImplementedError(f"a log of {cls.name} is not enough")

    @classmethod
    def read_log(cls, path: Path, lines: list[str]) -> Log:
        raise InputError(
            f"from_log is not allowed for {cls.name}, whose logs hpsearch cannot read. "
            "Give your measurements in observations."
        )

    def imply(self, section: str, **values: object) -> None:
        self.keys |= {f"{section}{key}": value for key, value in values.items() if value is not None}

    def name_what_is_not_modelled(self, settings: Sequence[str]) -> None:
        if settings:
            self.notes.append(
                "These settings affect speed or memory, but only a log or a trial shows how much: "
                f"{', '.join(settings)}."
            )

    def read_cluster(self, nodes: int | None, gpus: int | None, must_know: bool = False) -> tuple[str, ...]:
        """Sets the cluster's keys from the job's nodes and GPUs per node.

        Returns the shell lines that set up a trial.
        """
        asked, ranks = self.asked, self.logs[0].world_size if self.logs else None
        gpus = gpus or (ranks and (ranks // nodes if nodes else min(ranks, asked.gpus_per_node or _USUAL_GPUS)))
        nodes = nodes or (ranks and gpus and max(ranks // gpus, 1)) or None
        self.nodes, self.gpus = nodes, gpus and gpus * (nodes or asked.nodes or 1)
        for key, value in {"num_nodes": nodes or asked.nodes, "gpus_per_node": gpus or asked.gpus_per_node}.items():
            if must_know and not value:
                raise InputError(
                    f"{self.path} does not state its {key}, or sets it only at run time. Set {key}, or add from_log."
                )
        self.notes += self._notes_on_size(nodes, gpus)
        self.imply(TRAIN, num_nodes=nodes or 1, gpus_per_node=gpus or None)
        labels = [*chain(*self._cards_asked_for.values()), *(log.device for log in self.logs if log.device)]
        card = next(filter(None, map(find_device, labels)), None)
        self.imply("", hardware=card and file_of(card))
        return self._read_surroundings(self.script) if self.script else ()

    @property
    def _cards_asked_for(self) -> dict[str, list[str]]:
        """The script's Slurm options that name cards, each with those names."""
        options = self.script.header | self.script.srun if self.script else {}
        labels = {key: re.findall(r"[^:,&|]+", re.sub(r"[_-]", " ", options.get(key, ""))) for key in _NAME_A_CARD}
        cards = {key: list(filter(find_device, names)) for key, names in labels.items()}
        return {f"--{key}={options[key]}": names for key, names in cards.items() if names}

    def own_gpus(self, hardware: Hardware) -> int:
        return self.gpus or (self.nodes or hardware.num_nodes) * hardware.gpus_per_node

    def notes_on(self, hardware: Hardware) -> Iterator[str]:
        device = hardware.device
        others = [option for option, names in self._cards_asked_for.items() if not any(map(device.is_called, names))]
        if others and device.kind != "cpu":
            yield (
                f"Warning: {self.path} names its card in {' and '.join(others)}, which hpsearch does not edit. "
                "Change that yourself before you measure or launch the job on another card."
            )
        if not self.asked.gpus_per_node and hardware.gpus_per_node > (size := device.gpus_per_node or math.inf):
            yield (
                f"Warning: {self.path} uses {hardware.gpus_per_node} GPUs on each node, and a node of {device.name} "
                f"has {size}. Set gpus_per_node={size}, with num_nodes to match."
            )
        if self.script and (cause := self.script.keeps_nodes_apart):
            # A job of one node is not edited for more, and that refusal names the cause.
            nodes = slurm.count(self.script.header, "nodes") or (hardware.num_nodes if self.nodes != 1 else 1)
            if nodes > 1:
                yield f"Warning: {self.path} is for {nodes} nodes, but {cause}. Check that before you launch it."

    def _notes_on_size(self, nodes: int | None, gpus: int | None) -> Iterator[str]:
        asked, script = self.asked, self.script
        if not (gpus or asked.gpus_per_node):
            whole = f"all of {counted(nodes or asked.nodes or 1, 'node')}"
            keys = "gpus_per_node" + " and num_nodes" * (not (nodes or asked.nodes))
            yield f"{self.path} does not state its GPUs, so it is assumed to use {whole}. If not, set {keys}."
        elif script and not (nodes or asked.nodes):
            yield f"{self.path} does not state its nodes, so it is assumed to use one. If not, set num_nodes."
        if script and nodes and asked.nodes not in (None, nodes) and not asked.size("global_batch_size"):
            yield (
                f"{self.path} was read as a job on {counted(nodes, 'node')}, and keeps the global batch that it has "
                f"there. If it already runs on {asked.nodes}, check that batch, and correct it with global_batch_size."
            )

    def _read_surroundings(self, script: LaunchScript) -> tuple[str, ...]:
        header, options = script.header, script.header | script.srun
        image, mounts = options.get("container-image"), options.get("container-mounts", "").split(",")
        if "$" in str(image) and "training_container" not in self.asked.typed:
            raise InputError(f"{script.path} names its image as {image}. Set training_container.")
        outer, inner = (tuple(script.set_up(inner)) for inner in (False, True))
        keys = {
            **{
                f"cluster.{key}": header.get(key)
                for key in ("partition", "account", "qos", "reservation", "constraint")
            },
            "cluster.sbatch_args": [f"--{key}={header[key]}" for key in ("gres",) if key in header],
            "cluster.environment": script.secrets,
            "cluster.setup": image and list(outer),  # the script's own shell runs outside the container
            "training_container": image,
            "container_mounts": [mount for mount in mounts if mount and "$" not in mount],
        }
        self.keys |= {key: value for key, value in keys.items() if value}
        self.notes += [
            f"{script.path} sources {name}, which is not here, so the variables that it sets are unknown."
            for name in script.unread
        ]
        if _OPTIONAL_ARGUMENT.search(script.text):
            self.notes.append(f"{script.path} is assumed to run with no arguments, so its defaults apply.")
        return inner if image else (*outer, *inner)


def like(job: Job, shape: Transformer, gpus: int, batch: int) -> Job:
    """Returns `job` with the model shape, GPU count and batch that a log ran."""
    model, per_node = shape.build(), min(job.hardware.gpus_per_node, gpus)
    is_same = (model.num_parameters, model.seq_length) == (job.model.num_parameters, job.model.seq_length)
    hardware = replace(job.hardware, num_nodes=gpus // per_node, gpus_per_node=per_node)
    return replace(job, model=job.model if is_same else model, hardware=hardware, global_batch_size=batch)


def variables_for(script: LaunchScript, launch: Script) -> dict[str, str]:
    """Returns the launch's environment variables that the user's script must set."""
    plain = {name: value for name, value in launch.environment.items() if not isinstance(value, Shell)}
    return {name: value for name, value in plain.items() if not name.startswith("HPSEARCH_") or name in script.text}


def cannot_be_known(script: LaunchScript, word: Word, what: str, ways: Sequence[str] = ()) -> InputError:
    char = next(char for char in word if not char.is_known)
    ways = [
        *[f"export {char.text[1:]} first"] * char.text[1:].isidentifier(),
        *ways,
        "write its value into a copy of the script",
    ]
    line = script.line_of(char.trail[0][0] if char.trail else script.call.at)
    lack = f"{what} has {char.text}, which is known only at run time"
    return InputError(f"{script.path}, line {line}: {lack}. To continue, {', or '.join(ways)}.")
