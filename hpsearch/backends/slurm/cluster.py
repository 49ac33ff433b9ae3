"""Slurm's own keys under `cluster`, and the options of sbatch and srun that follow from them."""

import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from hpsearch.backends.slurm.racks import Racks
from hpsearch.core.cluster import Cluster
from hpsearch.core.errors import InputError
from hpsearch.core.fields import AnyCase, HeaderWord, Section, Size, Texts, Whole
from hpsearch.core.limits import MOST_GPUS
from hpsearch.core.secrets import refuse_secrets

_OURS_TO_SET = re.compile(r"-[NnJoeaD].*|--(nodes|ntasks.*|job-name|output|error|array|chdir|gpus-per-task|wrap)(=.*)?")
_ONE_OPTION = re.compile(r"--[\w-]+(=[\w.,:+@/=|&*\[\]()!-]+)?", re.ASCII)
_Count = Annotated[Whole, Field(ge=0, le=MOST_GPUS)]


class SlurmKeys(Section):
    partition: HeaderWord | None = None
    account: HeaderWord | None = None
    qos: HeaderWord | None = None
    reservation: HeaderWord | None = None
    constraint: HeaderWord | None = None
    exclusive: bool | None = True  # another job on the node would disturb the timings
    mem: HeaderWord | None = None
    gpus_per_node: _Count | AnyCase[Literal["auto"]] | None = "auto"  # None on a cluster that does not schedule GPUs
    cpus_per_gpu: Size = 4  # requested when a job is not exclusive
    gpus_per_task: _Count | None = None
    segment: Size | AnyCase[Literal["auto"]] | None = "auto"  # nodes to ask for in each rack
    sbatch_args: Texts = ()
    srun_args: Texts = ()


@dataclass(frozen=True, kw_only=True)
class SlurmCluster(Cluster):
    in_allocation: bool = False  # hpsearch runs inside an allocation that is large enough for the job
    sbatch_options: tuple[str, ...] = ()  # each is one word, and safe in a header
    srun_options: tuple[str, ...] = ()
    gpus_per_node: int | None = None  # to request; None requests as many as the job uses, and 0 requests none
    cpus_per_gpu: int | None = None  # to request; None if a job gets whole nodes
    racks: Racks = field(default_factory=Racks, compare=False)


def with_options(cluster: Cluster, keys: SlurmKeys, in_allocation: bool) -> SlurmCluster:
    for key in ("srun_args", "sbatch_args"):
        refuse_secrets(f"cluster.{key}", getattr(keys, key), cluster.secrets)
    return SlurmCluster(
        **vars(cluster),
        in_allocation=in_allocation,
        sbatch_options=_sbatch_options(keys),
        srun_options=_checked("srun_args", _split(keys.srun_args)),
        gpus_per_node=_gpus_to_ask_for(keys),
        cpus_per_gpu=None if keys.exclusive else keys.cpus_per_gpu,
        racks=Racks(None if _places_itself(keys) else keys.segment),
    )


def _places_itself(keys: SlurmKeys) -> bool:
    return any(str(option).startswith(("--segment", "--switches", "--nodelist")) for option in keys.sbatch_args)


def _gpus_to_ask_for(keys: SlurmKeys) -> int | None:
    if keys.gpus_per_node is None:
        return None if keys.gpus_per_task else 0
    names_its_own = any(str(option).startswith(("--gres", "--gpus")) for option in keys.sbatch_args)
    return 0 if names_its_own else keys.gpus_per_node if isinstance(keys.gpus_per_node, int) else None


def _sbatch_options(keys: SlurmKeys) -> tuple[str, ...]:
    named = {key: getattr(keys, key) for key in ("partition", "account", "qos", "reservation", "constraint", "mem")}
    more = _checked("sbatch_args", map(str, keys.sbatch_args))
    for option in more:
        if not _ONE_OPTION.fullmatch(option):
            raise InputError(f"cluster.sbatch_args has {option!r}: each must be one word, such as --gres=gpu:a100:8.")
    options = [f"--{key}={value}" for key, value in named.items() if value]
    return (*options, *["--exclusive"] * bool(keys.exclusive), *more)


def _split(arguments: Iterable[object]) -> list[str]:
    """bignlp-hp-tool pasted these into a script, so an item there may be "--mpi pmix"."""
    texts = map(str, arguments)
    try:
        return [word for text in texts for word in (shlex.split(text) if re.match(r"-[\w-]+ ", text) else [text])]
    except ValueError as error:
        raise InputError(f"cluster.srun_args cannot be split into words: {error}.") from None


def _checked(key: str, options: Iterable[str]) -> tuple[str, ...]:
    options = tuple(options)
    if taken := [option for option in options if _OURS_TO_SET.fullmatch(option)]:
        raise InputError(f"cluster.{key} has {taken[0]}, which is not allowed: hpsearch sets that option itself.")
    return options
