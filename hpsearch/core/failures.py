"""Finds the cause of a failure in a trial's output or exception. Every engine's failures are classified here.

Each library words its errors differently, so a cause is recognised by its parts, such as a failed allocation together
with the mention of a GPU.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum, auto
from itertools import islice

from hpsearch.core.trial import Fault, Status


class Cause(StrEnum):
    """When ranks fail in several ways, the first in this list is the root cause, since it can trigger the others."""

    DEVICE_MEMORY = auto()
    OOM_KILLER = auto()
    HOST_MEMORY = auto()
    HARDWARE = auto()  # a GPU, a node or a file system
    DIVERGENCE = auto()
    PORT = auto()
    REFUSAL = auto()  # the trainer rejects this layout or this job
    CRASH = auto()
    NETWORK = auto()
    LOST_PEER = auto()  # a peer died or never answered

    @property
    def is_echo(self) -> bool:
        """Whether other ranks also report this error when one rank dies."""
        return self in (Cause.NETWORK, Cause.LOST_PEER)

    @property
    def fault(self) -> Fault | None:
        if self in (Cause.DEVICE_MEMORY, Cause.DIVERGENCE):
            return None
        if self in (Cause.REFUSAL, Cause.HOST_MEMORY):
            return Fault.LAYOUT
        # The OOM killer may have been triggered by another job's memory.
        return Fault.UNKNOWN if self in (Cause.CRASH, Cause.OOM_KILLER) else Fault.CLUSTER

    def status(self, on_cpu: bool) -> Status:
        if self is Cause.DEVICE_MEMORY or (self is Cause.HOST_MEMORY and on_cpu):
            return Status.OOM
        if self in (Cause.OOM_KILLER, Cause.HOST_MEMORY):
            return Status.HOST_OOM
        return Status.DIVERGED if self is Cause.DIVERGENCE else Status.ERROR

    @property
    def precedence(self) -> int:
        return list(Cause).index(self)


@dataclass(frozen=True)
class Failure:
    cause: Cause
    words: str  # the part of the error message that shows the cause


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_PLAINLY_OUT_OF_MEMORY = _any_of(  # these count even on a line that is not marked as an error
    r"\bout of (?:\w+ ){0,2}(?:memory|vram|hbm)\b|OutOf\w*Memory|(?-i:OUT_OF_\w*MEMORY|ALLOC\w*_FAILED)|bad_alloc",
    r"RESOURCE_EXHAUSTED: |ErrorMemoryAllocation|can(?:no|')t allocate memory|\b(?:CUDA|GPU) OOM\b|oom[-_]kill event",
)
_FAILED_ALLOCATION = _any_of(
    _PLAINLY_OUT_OF_MEMORY.pattern,
    r"(?-i:\bOOM)(?: (?:when|while|during|on|at|in|error)\b|\W*$)|\bout-of-memory",
    r"\b(?:fail\w*|unable|cannot|could not) (?:to )?reserve .{,200}(?:memory|vram|hbm)",
    r"\b(?:fail\w*|unable|cannot|can't|could not|couldn't) (?:to )?(?:\w+ )?\w*alloc(?:ate)?\b(?! (?:a )?port)",
    r"alloc(?:ation)?(?:\([^)]*\))? (?:of [\w. ]{1,30} )?(?:has )?fail|MemoryError\b",
    r"\b(?:insufficient|not enough|no available|no free) (?:(?!shared)\w+ ){0,2}(?:memory|vram|hbm)\b",
    r"\bmemory (?:is |was )?exhausted|(?:exceed\w*|larger than) (?:\w+ ){0,2}(?:available|free) "
    r"(?:\w+ ){0,2}(?:memory|kv cache)",
)
_OOM_KILLER = _any_of(
    r"\boom[-_ ]?kill(?:ed|er)?\b|\bkilled\b.{,200}\bmemory\b|\bmemory\b.{,200}\bkilled\b|srun: .{,200}Out Of Memory"
)
_OF_THE_HOST = _any_of(
    r"CPUAllocator|Host(?:Alloc|Register)|MallocHost|HOST_(?:MEM|ALLOC)|\b(?:pinned|host|cpu|shared) mem"
)
_OF_A_DEVICE = _any_of(r"cuda|cublas|cudnn|[nr]ccl|\bhip|rocm|[gtxn]pu|hbm|vram|\bmps\b|xla|device|triton")
_OF_MALLOC = _any_of(r"bad_alloc|(?<!OutOf)MemoryError|allocate memory|Errno 12")
_PORT = _any_of(r"address (?:is )?already in use|EADDRINUSE|\bport \d* ?is (?:already )?in use")
_NOT_FINITE = r"(?<!\w-)\b(?:nans?|infs?|infinite|non-?finite|not finite)\b(?!-\w)"  # but not inside an option's name
_OF_TRAINING = r"(?:loss|grad|\bnorm\b|logits|probabilit)"
_COMMUNICATION = (
    r"(?:[nr]ccl|gloo|c10d|\bucx\b|\bmpi|socket|store\b|rendezvous|collective|watchdog|\bDist[A-Z]\w+Error)"
)
# The first of these patterns that matches a line gives the line's cause.
_WORDINGS = {
    Cause.HARDWARE: _any_of(
        r"\bECC (?:error|fail)|ECCUncorrectable|\bXid\b|uncorrectable|fallen off the bus|GPU is lost",
        r"busy or unavailable|requires reset|system not yet initialized|hardware (?:error|exception)",
        r"stale (?:nfs )?file handle|input/output error|no space left|quota exceeded|read-only file system",
        r"GPU Hang|nvlink error|node fail|lost node|transport endpoint|\blustre\w*error",
    ),
    Cause.DIVERGENCE: _any_of(
        rf"{_NOT_FINITE}.{{,200}}{_OF_TRAINING}|{_OF_TRAINING}.{{,200}}{_NOT_FINITE}|\bdiverged\b|FloatingPointError",
        r"(?:found|detected|encountered|returned) (?:an? )?nan\b|\bnans? (?:was )?(?:found|detected|encountered)",
        r"loss scale (?:is )?already at minimum",
    ),
    Cause.CRASH: _any_of(
        r"illegal (?:memory access|instruction|address)|misaligned address|launch fail|memory access fault",
        r"segmentation fault|bus error|\bSIG(?:SEGV|KILL|BUS|ILL|FPE)\b|exitcode ?: -(?:4|7|8|9|11)\b|\d Killed\b",
        r"Unhandled ?Cuda ?Error",
    ),
    Cause.REFUSAL: _any_of(
        r"\b(?:Assertion|Value|Type|Key|Index|Attribute|Name|Syntax|Import|ModuleNotFound|NotImplemented)Error",
        r"ZeroDivisionError|[nr]cclInvalid|invalid (?:usage|device ordinal)|duplicate GPU",
    ),
    Cause.NETWORK: _any_of(
        r"network (?:error|is (?:down|unreachable))|[nr]ccl(?:System|Remote)Error|unhandled system error",
        r"\bNET/(?:IB|OFI|Socket)\b.{,200}(?:error|fail|completion)|\bibv_\w+.{,200} fail|(?-i:IBV_WC_\w+_ERR)",
        r"completion from peer|no route to host",
    ),
    Cause.LOST_PEER: _any_of(
        rf"{_COMMUNICATION}.{{,200}}(?:time[ds]? ?out|abort|stuck)",
        rf"time[ds]? ?out.{{,200}}(?:{_COMMUNICATION}|\b(?:recv|send|clients)\b)",
        r"connection (?:was )?(?:reset|closed|refused|aborted|timed out)|broken pipe|name resolution",
        r"[nr]ccl ?(?:internal ?)?error|\bDist(?:Backend|Network|Store)Error|\bRendezvous\w*Error|gloo/transport",
    ),
}
# These words are so common that they count only if no other cause matches.
_REFUSAL = _any_of(
    r"(?:FileNotFound|Permission|Validation|Config\w*|Argument)(?:Error|Exception)|OutOfResources|\bassert(?:ion)?\b",
    r"divisible|\bdivide\b|multiple of|\bshapes?\b|mismatch|\b(?:must|should) (?:be|match|have|equal)",
    r"unsupported|not[ _](?:yet )?(?:support|implemented|compatible)|only supports?|incompatible|no kernel image",
    r"\bexpected\b.{,200}\b(?:got|found)\b|invalid (?:choice|option|value)",
    r"unrecogni[sz]ed|unknown (?:option|argument|flag)|(?:is|are) required|\brequires\b",
    r"no module named|undefined symbol|cannot open shared object|can't open file|command not found|parsing error",
)

_RANK = re.compile(r"(?:\[\w+ ?\d\]: ?|\[\w+\d\]|\s*\d+: )*")  # the rank prefix that torchrun or srun adds
_EXCEPTION = re.compile(r"(?<![\w.])[\w.]*(?:\wError|Exception|OutOfResources)(?:: |$)")
_SOUNDS_FATAL = _any_of(
    r"\b(?:error|fatal|fail(?:ed|ure)|abort(?:ed|ing)?|stopping|exiting|fault|killed|unrecogni[sz]ed|Xid|timed out)\b",
    r"what\(\):|\[E\d*[ \]]|NCCL WARN|caught (?:collective|signal)|received by PID|No module named|can't open file",
    r"(?:not|must be|should be) (?:evenly )?divisible",
)
_QUOTED = re.compile(
    r"""^\s*(?:File "|frame #|│|\+ |["'][\w.-]+["']:|[\w.-]+ \.{3,} )|(?:^|\s{4})(?:raise|assert|except)\s"""
    r"|ChildFailedError|CalledProcessError|SignalException"  # these only say that another process failed
)
_SETTING = re.compile(r"\b[A-Z][A-Z\d_]+=\S*|\b\w+=|^\s*[a-z]+_[\w.]+: ")
_LOW_LEVEL = re.compile(
    r"\b(?:(?<!NCCL )WARN|INFO|DEBUG)\b|(?i:warning\b|\b(?:note|hint|tip):)|(?:^|\[|\s)[WI]\d{0,4} "
)
_SURVIVED = _any_of(
    r"\b(?:skipp(?:ed|ing)|ignor(?:ed|ing)|recovered)\b|\bcaught\b(?! (?:collective|signal))",
    r"(?:failed to|unable to|could not) (?:import|load)",  # an optional library; a required one would raise
)
_RETRIES = _any_of(r"\b(?:retrying|will retry|falling back|trying (?:again|another|a smaller))\b")
# Programs often mention these two causes in passing, so a line that is not an exception must also match here.
_ENDS_THE_RUN = {
    Cause.REFUSAL: _any_of(r"error|fatal|abort|exiting|assert|unrecogni|divisible|python[\d.]*: "),
    Cause.DIVERGENCE: _any_of(r"fatal|abort|exiting|stopping|what\(\)"),
}
_HYPOTHETICAL = _any_of(r"\b(?:if|avoid|prevent|may|might|in case)\b|\b(?:no|without) (?:\w+ )?$")
_CHAINED = re.compile("During handling of the above|was the direct cause|Exception ignored")
# Searching for these substrings first is a hundred times faster than matching every line.
_HINTS = (
    *("error", "exception", "fail", "fatal", "abort", "stopping", "exiting", "fault", "kill", "xid", "timed out"),
    *("out of", "outof", "out_of", "memory", "alloc", "oom", "exhausted", "in use", "what()", "nccl warn", "caught"),
    *("[e", "signal", "unrecogni", "no module", "divisible", "can't open"),
)
_MOST_HITS = 100  # for each hint, from each end of the text
_LONGEST_LINE, _LONGEST_QUOTE, _LINES_OF_A_MESSAGE = 4000, 400, 6


def classify(text: str) -> Failure | None:
    """Finds the root cause in a traceback or a log. Warnings, quoted source, settings and caught errors are ignored."""
    failures: list[Failure] = []
    failed_ranks, previous = set[str](), 0
    for start in _suspect_lines(text):
        rank, line = _labelled(text[start : start + _LONGEST_LINE].partition("\n")[0])
        if not (failure := _of_line(line)):
            continue
        is_exception = _EXCEPTION.search(line) is not None
        if is_exception and failure.cause is Cause.CRASH and not cause_in(line):
            failure = _with_later_lines(failure, text[start : start + _LONGEST_LINE])
        # An exception that a rank raises while it handles its first error is not a second cause.
        follows = rank in failed_ranks or (failures and _CHAINED.search(text, previous, start))
        is_vague = failure.cause in (Cause.REFUSAL, Cause.CRASH)
        if not (is_exception and is_vague and follows and not _WORDINGS[Cause.CRASH].search(line)):
            failures.append(Failure(failure.cause, f"{rank}{failure.words}".strip()))
        if is_exception:
            previous = start
            failed_ranks |= {rank} if "rank" in rank else set()
    return first_cause(failures)


def first_cause(failures: Iterable[Failure | None]) -> Failure | None:
    return min(filter(None, failures), key=lambda failure: failure.cause.precedence, default=None)


def cause_in(words: str) -> Cause | None:
    """Classifies text that is already known to be an error message."""
    found = _find(words)
    return found[0] if found else None


def _find(words: str) -> tuple[Cause, re.Match[str]] | None:
    if match := _OOM_KILLER.search(words):
        return Cause.OOM_KILLER, match
    if (match := _FAILED_ALLOCATION.search(words)) and "ibv_" not in words:  # ibv_ errors are about the memlock limit
        is_host = _OF_THE_HOST.search(words) or (_OF_MALLOC.search(words) and not _OF_A_DEVICE.search(words))
        return Cause.HOST_MEMORY if is_host else Cause.DEVICE_MEMORY, match
    for cause, wording in ((Cause.PORT, _PORT), *_WORDINGS.items(), (Cause.REFUSAL, _REFUSAL)):
        if match := wording.search(words):
            return cause, match
    return None


def _of_line(line: str) -> Failure | None:
    exception = _EXCEPTION.search(line)
    if _QUOTED.search(line) or (line.startswith("    ") and not exception):
        return None
    words = line if exception else _SETTING.sub("", line)
    preface = words[: exception.start()] if exception else words  # the exception's own message may contain any advice
    if _LOW_LEVEL.search(preface) or _SURVIVED.search(preface) or _RETRIES.search(words):
        return None
    is_fatal = exception or _SOUNDS_FATAL.search(words)
    if not (is_fatal or _PLAINLY_OUT_OF_MEMORY.search(words) or _PORT.search(words)):
        return None
    if not (found := _find(words)):
        return Failure(Cause.CRASH, _quote(line, 0)) if exception else None
    cause, match = found
    is_passing = cause in (Cause.REFUSAL, Cause.DIVERGENCE) and not _ENDS_THE_RUN[cause].search(words)
    if not exception and (is_passing or _HYPOTHETICAL.search(words, 0, match.start())):
        return None
    return Failure(cause, _quote(line, line.find(match[0])))


def _with_later_lines(failure: Failure, message: str) -> Failure:
    """Looks for the cause in the following lines, when an exception's first line does not give it."""
    for later in message.split("\n")[1:_LINES_OF_A_MESSAGE]:
        line = _labelled(later)[1]
        if "Traceback" in line or _QUOTED.search(line) or _LOW_LEVEL.search(line):
            break
        if found := _find(line):
            is_own = not _EXCEPTION.search(line) or line.startswith(("nccl", "rccl"))
            return Failure(found[0], f"{failure.words} {_quote(line, found[1].start())}") if is_own else failure
    return failure


def _labelled(line: str) -> tuple[str, str]:
    end = match.end() if (match := _RANK.match(line)) else 0
    return line[:end], line[end:]


def _quote(line: str, at: int) -> str:
    start = at - _LONGEST_QUOTE // 4 if at > _LONGEST_QUOTE * 3 // 4 else 0
    return " ".join(line[start : start + _LONGEST_QUOTE].split())


def _suspect_lines(text: str) -> list[int]:
    """The offsets of the lines that contain a hint. A very long line is read from shortly before its hint."""
    lower = text.encode("ascii", "replace").lower()  # this keeps every offset the same

    def hits(hint: bytes) -> Iterator[int]:
        at = -1
        while (at := lower.find(hint, at + 1)) >= 0:
            yield at

    def last_hits(hint: bytes) -> Iterator[int]:
        at = len(lower)
        while (at := lower.rfind(hint, 0, at)) >= 0:
            yield at

    starts = set()
    for hint in map(str.encode, _HINTS):
        found = list(islice(hits(hint), _MOST_HITS))
        for at in (*found, *islice(last_hits(hint), _MOST_HITS * (len(found) == _MOST_HITS))):
            earliest = max(at - _LONGEST_LINE // 2, 0)
            starts.add(lower.rfind(b"\n", earliest, at) + 1 or earliest)
    return sorted(starts)
