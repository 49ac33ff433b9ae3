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
from hpsearch.shell.edit import options_in
from hpsearch.shell.trace import Call, trace
from hpsearch.shell.words import Word, as_shell, is_known, text_of

_LARGEST_SOURCED = 2**18
_SHORT = {"N": "nodes", "p": "partition", "A": "account", "q": "qos", "C": "constraint", "t": "time", "n": "ntasks"}
_SHORT |= {"G": "gpus"}
_ALIASES = {"tasks-per-node": "ntasks-per-node"}
_NEEDED_ARGUMENT = re.compile(r"'[^']*'|\$\{?([1-9])(?!:?[-+=])")  # in single quotes, it is another program's
_SWITCHES_OF_SRUN = re.compile(
    r"-[luvkKQ]+|--(label|unbuffered|exclusive|overlap|exact|pty|kill-on-bad-exit|no-.*|verbose"
    r"|container-(writable|mount-home|remap-root|entrypoint|readonly))"
)
_SET_UP = {"module", "ml", "conda", "mamba", "micromamba", "spack", "source", "."}
_SET_UP |= {"export", "unset", "cd", "pushd", "popd", "ulimit"}
_HARMFUL = {"rm", "rmdir", "mv", "kill", "pkill", "sbatch", "srun", "scancel", "scontrol", "mpirun", "torchrun"}
_SHELL_HOOK = re.compile(r"\$\((conda|mamba|micromamba) shell[\w. -]*\)")
_ONLY_PRINT = ("echo", "printf", "eval", "cp", "cat", "test", "export")
# The variables that each trial sets for itself, or must not have.
_NOT_FOR_TRIALS = re.compile(
    r"MASTER_.*|(LOCAL_|NODE_|GROUP_)?RANK|(LOCAL_)?WORLD_SIZE|SLURM_.*|(WANDB|MLFLOW|COMET)_.*"
)
_STARTS_RANKS = re.compile(
    r"(^|/)(torchrun|deepspeed|accelerate|axolotl|trl|llamafactory-cli|lmf|torch\.distributed\.\w+)$"
)
_PROGRAMS = re.compile(r"(^|/)(python[\d.]*|torchrun|accelerate|deepspeed|(ba)?sh)$")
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
        return _slurm_options(words)[0]

    @cached_property
    def calls(self) -> list[Call]:
        nodes, gpus = self._asked_for(self.header)
        nodes = nodes or self.nodes
        slurm = {
            **dict.fromkeys(_PER_JOB),
            **dict.fromkeys(("NNODES", "JOB_NUM_NODES"), nodes),
            **dict.fromkeys(("GPUS_ON_NODE", "GPUS_PER_NODE"), gpus),
            "NTASKS_PER_NODE": (each := _whole(self.header.get("ntasks-per-node"))),
            "NTASKS": _whole(self.header.get("ntasks")) or (nodes and nodes * (each or 1)),
            "SUBMIT_DIR": Path.cwd(),
        }
        # A job inherits the submitting environment, but a module that it loads may change the search paths.
        inherited = {name: text for name, text in os.environ.items() if not name.startswith("SLURM_")}
        given = {f"SLURM_{name}": str(value) if value else None for name, value in slurm.items()}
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

    @cached_property
    def srun(self) -> dict[str, str]:
        words = [text_of(word) for word in (*self.call.outer, *self.call.words)]
        return _slurm_options(words[words.index("srun") + 1 :])[0] if "srun" in words else {}

    @property
    def command(self) -> list[Word]:
        """The trainer's command, without srun and its options."""
        words, texts = list(self.call.words), self.call.texts
        if "srun" not in texts:
            return words
        at = texts.index("srun")
        return words[:at] + words[at + 1 + _slurm_options(texts[at + 1 :])[1] :]

    @property
    def nodes_and_gpus(self) -> tuple[int | None, int | None]:
        """The number of nodes, and of GPUs on each node."""
        options = {name: "".join(map(text_of, words[1:2])) for name, words in options_in(self.call.words)}
        nodes, gpus = self._asked_for(self.header | self.srun)
        stated = next(filter(None, map(options.get, ("nnodes", "num-nodes", "num-machines"))), None)
        nodes = _whole(stated) or ("standalone" in options or nodes)
        if self.starts_ranks:
            chosen = options.get("include") or options.get("gpu-ids") or self.exported("CUDA_VISIBLE_DEVICES") or ""
            gpus = chosen.count(",") + 1 if re.fullmatch(r"(localhost:)?\d+(,\d+)*", chosen) else gpus
            gpus = (_whole(options.get("num-processes")) or 0) // (nodes or 1) or gpus
        else:  # without a launcher, each Slurm task is a rank
            asked = self.header | self.srun
            tasks, stated_gpus = _whole(asked.get("ntasks")), _gpus_per_node(asked)
            nodes = nodes or (tasks and stated_gpus and math.ceil(tasks / stated_gpus))
            gpus = (tasks and tasks // (nodes or self.nodes or 1)) or _whole(asked.get("ntasks-per-node")) or gpus
        gpus = _whole(options.get("nproc-per-node") or options.get("num-gpus")) or gpus
        return (int(nodes) if nodes else None), gpus

    @property
    def needed_arguments(self) -> list[str]:
        """Its own arguments that it uses and has no default for, such as $1."""
        unknown = (char for call in self.calls for word in call.words for char in word if not char.is_known)
        found = {number for char in unknown for number in _NEEDED_ARGUMENT.findall(f"{char.text} {char.basis}")}
        return [f"${number}" for number in sorted(found) if number]

    @property
    def starts_ranks(self) -> bool:
        return any(_STARTS_RANKS.search(text) for text in self.call.texts)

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

    def _asked_for(self, options: dict[str, str]) -> tuple[int | None, int | None]:
        # srun's options may be for fewer tasks than the job's, so the job's own totals come first.
        nodes = _count(options, "nodes") or _nodes_for_totals(self.header) or _nodes_for_totals(options)
        of_a_task, in_all, all_tasks = (_count(options, name) for name in ("gpus-per-task", "gpus", "ntasks"))
        tasks, known = _count(options, "ntasks-per-node"), nodes or self.nodes
        by_tasks = of_a_task and of_a_task * (tasks or (all_tasks and known and all_tasks // known) or 1)
        each = _gpus_per_node(options) or by_tasks or (in_all and in_all // (known or 1))
        return nodes, each or (tasks if tasks and tasks > 1 else None)


def _nodes_for_totals(options: dict[str, str]) -> int | None:
    """Without --nodes, Slurm takes as many as the tasks or the GPUs need."""
    tasks = _count(options, "ntasks"), _count(options, "ntasks-per-node")
    gpus = _count(options, "gpus"), _gpus_per_node(options)
    return next((math.ceil(total / each) for total, each in (tasks, gpus) if total and each), None)


def _gpus_per_node(options: dict[str, str]) -> int | None:
    gres = next((one for one in options.get("gres", "").split(",") if one.startswith("gpu")), "")
    return _count(options, "gpus-per-node") or _whole(gres.rpartition(":")[2])


def _count(options: dict[str, str], name: str) -> int | None:
    """A count may follow a type, as in h100:8."""
    return _whole(options.get(name, "").rpartition(":")[2])


def _slurm_options(words: Sequence[str]) -> tuple[dict[str, str], int]:
    """Returns the leading Slurm options, and how many words they take up."""
    options, at = {}, 0
    while at < len(words) and (word := words[at]).startswith(("-", "$")):
        if word.startswith("$"):  # the word expands to further options at run time, unless it is the program
            if not any(_PROGRAMS.search(later) for later in words[at + 1 :]):
                break
            at += 1
            continue
        name, _, value = (
            word[2:].partition("=") if word.startswith("--") else (_SHORT.get(word[1:2], word), "", word[2:])
        )
        at += 1
        if not (value or _SWITCHES_OF_SRUN.fullmatch(word)) and at < len(words) and not words[at].startswith("-"):
            value, at = words[at], at + 1
        options[_ALIASES.get(name, name)] = value
    return options, at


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


def _whole(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() else None


def _sourced(path: Path) -> str | None:
    with suppress(OSError):
        if path.is_file() and path.stat().st_size <= _LARGEST_SOURCED:
            return path.read_text(encoding="utf-8", errors="replace")
    return None
