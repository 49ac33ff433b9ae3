"""What a launch script says about its job: the nodes that it asks for, its set-up, and its trainer's command."""

import math
import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath

from hpsearch.core.errors import InputError
from hpsearch.core.secrets import is_secret
from hpsearch.shell import slurm
from hpsearch.shell.launcher import LOCAL, Launcher
from hpsearch.shell.trace import Call, trace
from hpsearch.shell.words import Word, as_shell, is_known, text_of

_LARGEST_SOURCED = 2**18
_NEEDED_ARGUMENT = re.compile(r"'[^']*'|\$\{?([1-9])(?!:?[-+=])")  # in single quotes, it is another program's
_SET_UP = {"module", "ml", "conda", "mamba", "micromamba", "spack", "source", "."}
_SET_UP |= {"export", "unset", "cd", "pushd", "popd", "ulimit"}
_HARMFUL = {"rm", "rmdir", "mv", "kill", "pkill", "sbatch", "srun", "scancel", "scontrol", "mpirun", "torchrun"}
_SHELL_HOOK = re.compile(r"\$\((conda|mamba|micromamba) shell[\w. -]*\)")
_ONLY_PRINT = ("echo", "printf", "eval", "cp", "cat", "test", "export")
# The variables that each trial sets for itself, or must not have.
_NOT_FOR_TRIALS = re.compile(
    r"MASTER_.*|(LOCAL_|NODE_|GROUP_)?RANK|(LOCAL_)?WORLD_SIZE|SLURM_.*|(WANDB|MLFLOW|COMET)_.*"
)
_MPI = ("mpirun", "mpiexec")
_SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH")
_PER_JOB = ("JOB_ID", "JOBID", "PROCID", "NODEID", "LOCALID", "JOB_NODELIST", "NODELIST", "JOB_NAME", "ARRAY_TASK_ID")


@dataclass(frozen=True)
class LaunchScript:
    text: str
    path: Path
    is_trainer: Callable[[Call], bool]
    nodes: int | None = None  # the node count given to sbatch, if the script states none

    @cached_property
    def header(self) -> dict[str, str]:
        """The options of its #SBATCH lines, by their long names. Slurm reads none after the first command."""
        words = []
        for number, line in enumerate(self.text.splitlines(), 1):
            if line.strip() and not line.lstrip().startswith("#"):
                break
            try:
                words += shlex.split(line[len("#SBATCH") :], comments=True) if line.startswith("#SBATCH") else []
            except ValueError as error:
                raise InputError(f"{self.path}, line {number}, cannot be read: {str(error).lower()}.") from None
        return slurm.leading_options(words)[0]

    @cached_property
    def calls(self) -> list[Call]:
        nodes, gpus = slurm.asked_for(self.header, {}, self.nodes)
        nodes = nodes or self.nodes
        variables = {
            **dict.fromkeys(_PER_JOB),
            **dict.fromkeys(("NNODES", "JOB_NUM_NODES"), nodes),
            **dict.fromkeys(("GPUS_ON_NODE", "GPUS_PER_NODE"), gpus),
            "NTASKS_PER_NODE": (each := slurm.count(self.header, "ntasks-per-node")),
            "NTASKS": slurm.count(self.header, "ntasks") or (nodes and nodes * (each or 1)),
            "SUBMIT_DIR": Path.cwd(),
        }
        # A job inherits the submitting environment, but a module that it loads may change the search paths.
        inherited = {name: text for name, text in os.environ.items() if not name.startswith("SLURM_")}
        given = {f"SLURM_{name}": str(value) if value else None for name, value in variables.items()}
        environment = {**inherited, **dict.fromkeys(_SEARCH_PATHS), **given, "PWD": str(Path.cwd())}
        return trace(self.text, self.path, environment, _sourced)

    @cached_property
    def call(self) -> Call:
        """The command that starts the trainer."""
        if not (found := self.starts):
            other = "If another script starts the trainer, give that script, or the trainer's config file"
            raise InputError(f"{self.path} starts no trainer that from_job can read. {other}.")
        if len({tuple(_from_the_program(call.texts)) for call in found}) > 1:
            lines = " and ".join(str(self.line_of(call.at)) for call in found[:2])
            raise InputError(f"{self.path} may start a trainer in several ways, at lines {lines}. Keep one of them.")
        return found[0]

    @property
    def has_srun(self) -> bool:
        return _srun_in((*self.call.outer, *self.call.words)) is not None

    @cached_property
    def srun(self) -> dict[str, str]:
        """The options of the srun that starts the trainer. There may be none, even if it `has_srun`."""
        at = _srun_in(words := (*self.call.outer, *self.call.words))
        return {} if at is None else slurm.leading_options(list(map(text_of, words[at + 1 :])))[0]

    @property
    def command(self) -> list[Word]:
        """The trainer's command, without srun and its options."""
        words, texts = list(self.call.words), self.call.texts
        if mpi := next((text for text in texts if PurePath(text).name in _MPI), None):
            raise InputError(
                f"{self.path}, line {self.line_of(self.call.at)}, starts its trainer with {mpi}, which from_job cannot "
                "read. Give it a copy of the script that uses torchrun or srun."
            )
        if (at := _srun_in(words)) is None:
            return words
        return words[:at] + words[at + 1 + slurm.leading_options(texts[at + 1 :])[1] :]

    @cached_property
    def launcher(self) -> Launcher:
        return Launcher(self.call, self.exported, self._differs_by_node)

    def _differs_by_node(self, word: Word) -> bool:
        """What the script's own shell expands before srun starts, such as $SLURM_NODEID, is the same on every node."""
        before = (call for call in self.calls if self.has_srun and _srun_in(call.outer) is None)
        expanded = {char.trail[:1] for call in before for one in call.words for char in one if not char.is_known}
        return any(not char.is_known and char.trail[:1] not in expanded for char in word)

    @property
    def keeps_nodes_apart(self) -> str:
        """Why the job that sbatch starts on several nodes would not be one job, if the script shows that."""
        if self.has_srun or (self.header and self.launcher.is_for_one_node):
            return self.launcher.keeps_nodes_apart
        reaches_others = not self.header or self.call.outer or self.launcher.name == "deepspeed"
        return "" if reaches_others else "without srun it may start on only the first node"

    @property
    def finds_other_nodes(self) -> bool:
        """Whether the script shows that it would also run on further nodes."""
        # sbatch runs a script on its first node only. Any other script is started on each node by its user.
        if (self.header and not self.has_srun) or self.launcher.keeps_nodes_apart:
            return False
        if self.launcher.starts_ranks:
            return self.launcher.finds_other_nodes
        if address := self.exported("MASTER_ADDR"):
            return not LOCAL.match(address)
        return self.nodes_and_gpus[1] != 1  # if it has several tasks, its container or its trainer joins them

    @property
    def nodes_and_gpus(self) -> tuple[int | None, int | None]:
        """The number of nodes, and of GPUs on each node."""
        nodes, gpus = slurm.asked_for(self.header, self.srun, self.nodes)
        nodes = self.launcher.nodes(nodes, self.nodes)
        if self.launcher.starts_ranks:
            return nodes, self.launcher.gpus(nodes or self.nodes or 1) or gpus
        asked = self.header | self.srun  # without a launcher, each Slurm task is a rank
        tasks, stated = slurm.count(asked, "ntasks"), slurm.gpus_per_node(asked)
        nodes = nodes or (tasks and stated and math.ceil(tasks / stated))
        return nodes, (tasks and tasks // (nodes or self.nodes or 1)) or slurm.count(asked, "ntasks-per-node") or gpus

    @property
    def needed_arguments(self) -> list[str]:
        """Its own arguments that it uses and has no default for, such as $1."""
        unknown = (char for call in self.calls for word in call.words for char in word if not char.is_known)
        found = {number for char in unknown for number in _NEEDED_ARGUMENT.findall(f"{char.text} {char.basis}")}
        return [f"${number}" for number in sorted(found) if number]

    def exported(self, name: str) -> str | None:
        """Returns the value that the script gives the trainer for an environment variable."""
        call = self.call
        earlier = [one for one in self.calls[: self.calls.index(call)] if one.shells == call.shells[: len(one.shells)]]
        earlier = [one for one in earlier if one.is_sure or not call.is_sure]
        texts = [*(one.texts[1] for one in earlier if one.texts[0] == "export"), *call.texts]
        return next((text.partition("=")[2] for text in reversed(texts) if text.startswith(f"{name}=")), None)

    def set_up(self, inner: bool) -> Iterator[str]:
        """Yields the set-up lines before the trainer: those of srun's shell if `inner`, or else the script's own."""
        # A sourced file that does more than prepare the shell is not sourced. Its lines are judged one by one instead.
        harmful = {at for call in self.calls if _HARMFUL & set(call.texts) or call == self.call for at in call.sourced}
        for at, call in enumerate(self.calls[: self.calls.index(self.call)]):
            texts, words = call.texts, [as_shell(word) for word in call.words]
            is_in_reach = call.shells == self.call.shells[: len(call.shells)] and bool(call.outer) == inner
            if not is_in_reach or at in harmful or not harmful.issuperset(call.sourced):
                continue
            if texts[0] == "eval" and _SHELL_HOOK.fullmatch(" ".join(texts[1:])):
                yield f'eval "{texts[1]}"'
            elif texts[0] in _SET_UP and call.is_sure and all(words) and _suits_a_trial(texts):
                yield " ".join(filter(None, words))

    @property
    def secrets(self) -> dict[str, str]:
        exports = (
            call.texts[1].split("=", 1) for call in self.calls if call.texts[0] == "export" and is_known(call.words[1])
        )
        return {name: value for name, value in exports if is_secret(name) and not _NOT_FOR_TRIALS.fullmatch(name)}

    @property
    def unread(self) -> list[str]:
        """The files that the script sources, but that do not exist here."""
        read = {at for call in self.calls for at in call.sourced}
        sources = ((at, call.texts) for at, call in enumerate(self.calls) if not call.sourced)
        names = (texts[1] for at, texts in sources if texts[0] in ("source", ".") and texts[1:] and at not in read)
        return [name for name in names if not os.path.exists(name)]  # noqa: PTH110 (it takes any text)

    @property
    def starts(self) -> list[Call]:
        """The commands that may start the trainer."""
        return [call for call in self.calls if call.texts[0] not in _ONLY_PRINT and self.is_trainer(call)]

    def line_of(self, offset: int) -> int:
        return self.text.count("\n", 0, offset) + 1


def _srun_in(words: Sequence[Word]) -> int | None:
    return next((at for at, word in enumerate(words) if text_of(word).rpartition("/")[2] == "srun"), None)


def _from_the_program(texts: Sequence[str]) -> Sequence[str]:
    return texts[next((at for at, text in enumerate(texts) if PurePath(text).suffix == ".py"), 0) :]


def _suits_a_trial(texts: Sequence[str]) -> bool:
    # These tools can also install and remove packages.
    if texts[0] in ("conda", "mamba", "micromamba", "spack", "module"):
        return texts[1:2] != [] and texts[1] in (
            "activate",
            "deactivate",
            "load",
            "unload",
            "purge",
            "use",
            "swap",
            "add",
        )
    name, _, value = texts[-1].partition("=")
    return texts[0] != "export" or not (_NOT_FOR_TRIALS.fullmatch(name) or is_secret(name) or " --" in f" {value}")


def _sourced(path: Path) -> str | None:
    with suppress(OSError):
        if path.is_file() and path.stat().st_size <= _LARGEST_SOURCED:
            return path.read_text(encoding="utf-8", errors="replace")
    return None
