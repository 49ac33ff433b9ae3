"""What the launcher in a trainer's command, such as torchrun, says about the nodes and GPUs that it starts."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from hpsearch.shell.edit import options_in
from hpsearch.shell.slurm import whole
from hpsearch.shell.trace import Call
from hpsearch.shell.words import Word, is_known, text_of

_TORCHRUN = re.compile(r"torchrun|torch\.distributed\.\w+")
_ANY = re.compile(rf"{_TORCHRUN.pattern}|deepspeed|accelerate|axolotl|trl|llamafactory-cli|lmf")
# torchrun also takes the start of an option's name.
_NODES, _RANKS = ("nnodes", "nnode", "num-nodes", "num-machines"), ("nproc-per-node", "nproc", "num-gpus")
_ADDRESS, _NODE_RANK = ("master-addr", "rdzv-endpoint", "main-process-ip"), ("node-rank", "machine-rank")
LOCAL = re.compile(r"localhost|127\.")
_OWN_HOST = re.compile(r"(\$\(|`)hostname\b|\$(HOSTNAME|SLURMD_NODENAME)\b")


@dataclass(frozen=True)
class Launcher:
    call: Call
    exported: Callable[[str], str | None]  # the value that the script gives an environment variable
    differs_by_node: Callable[[Word], bool]

    @cached_property
    def name(self) -> str:
        """The launcher's program. It is empty if the command has none that is known."""
        return next(filter(_ANY.fullmatch, (text.rpartition("/")[2] for text in self.call.texts)), "")

    @property
    def starts_ranks(self) -> bool:
        return bool(self.name or self._text(*_RANKS))

    def nodes(self, allocated: int | None, otherwise: int | None) -> int | None:
        """The nodes that it runs on. An elastic range such as 1:4 takes all that are allocated, or `otherwise`."""
        counts = list(map(whole, self._text(*_NODES).split(":")))
        if (fewest := counts[0]) and (most := counts[-1]):
            offered = most if fewest == most else allocated or otherwise
            return offered and min(max(offered, fewest), most)
        return 1 if self.is_for_one_node else allocated

    def gpus(self, nodes: int) -> int | None:
        """The ranks that it starts on each of this many nodes."""
        in_all = whole(self._text("num-processes")) or 0
        return whole(self._text(*_RANKS)) or in_all // nodes or self.visible_gpus

    @property
    def visible_gpus(self) -> int | None:
        chosen = self._text("include", "gpu-ids") or self.exported("CUDA_VISIBLE_DEVICES") or ""
        return chosen.count(",") + 1 if re.fullmatch(r"(localhost:)?\d+(,\d+)*", chosen) else None

    @property
    def is_for_one_node(self) -> bool:
        """Whether it starts a whole job on its own node, whatever other nodes there are."""
        if "standalone" in self._options:
            return True
        words = list(takewhile(lambda word: not text_of(word).endswith(".py"), self.call.words))
        may_have_more = any(not is_known(word) for name, group in options_in(words) if not name for word in group)
        if may_have_more or self._text(*_NODES):
            return False
        if self.name == "deepspeed":
            return "hostfile" not in self._options and bool(LOCAL.match(self._text("include") or "localhost"))
        # With neither count, torchrun may get both from its environment, as under Kubeflow.
        return bool(_TORCHRUN.fullmatch(self.name) and self._text(*_RANKS))

    @property
    def finds_other_nodes(self) -> bool:
        """Whether the first node's address and each node's rank are found at run time, as further nodes need."""
        has_rank = self._has_a_rendezvous or any(map(self.differs_by_node, self._words(*_NODE_RANK)))
        return has_rank and any(not is_known(word[:1]) for word in self._words(*_ADDRESS))

    @property
    def keeps_nodes_apart(self) -> str:
        """Why its copies on several nodes would not form one job, if its options show that."""
        ranks, addresses = self._words(*_NODE_RANK), self._words(*_ADDRESS)
        if self.is_for_one_node:
            return "its launcher starts a job of one node"
        if any(_OWN_HOST.match(text_of(word)) and self.differs_by_node(word[:1]) for word in addresses):
            return "each node takes its own address for the first node's"
        if ranks and not (self._has_a_rendezvous or any(map(self.differs_by_node, ranks))):
            return f"every node gets the same node rank, since {text_of(ranks[0])} is not worked out on each node"
        return ""

    @property
    def _has_a_rendezvous(self) -> bool:
        """Every rendezvous but the default, static one gives the nodes their ranks."""
        return self._text("rdzv-backend") not in ("", "static")

    def _words(self, *names: str) -> list[Word]:
        return [self._options[name] for name in names if name in self._options]

    @cached_property
    def _options(self) -> dict[str, Word]:
        return {name: (*words, ())[1] for name, words in options_in(self.call.words) if name}

    def _text(self, *names: str) -> str:
        """The value of the first of these options. torchrun also takes each from a variable that starts with PET_."""
        stated = (text_of(self._options.get(name, ())) for name in names)
        exported = (self.exported(f"PET_{name.upper().replace('-', '_')}") for name in names)
        return next(filter(None, (*stated, *exported)), "")
