"""Reads a trainer's output as it grows, in bounded memory."""

import math
import re
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from operator import itemgetter
from pathlib import Path

from hpsearch.core.failures import Failure, classify, first_cause
from hpsearch.core.job import Job
from hpsearch.core.recipe import LogFormat
from hpsearch.core.timing import Step
from hpsearch.core.units import GIB
from hpsearch.trainers.readings import Readings, worst_loss

_CHUNK, _LONGEST_LINE, _LONGEST_ERROR = 2**21, 2**16, 2**18
_SPARE_STEP_LINES = 10_000
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_RANK_PREFIX = re.compile(r"\[(?:rank|default) ?(\d+)\]")  # added by torchrun when ranks share a log
_A_LOSS = re.compile(r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
_BYTES_IN = {"gib": GIB, "mib": 2**20, "reserved_gib": GIB, "allocated_mib": 2**20}


@dataclass
class NodeLog:
    """What one node has printed so far. Missing numbers are never guessed.

    A log is flooded when it has far more step lines than the trial asked for. From then on, only errors, losses and
    memory are read.
    """

    path: Path
    job: Job
    log_format: LogFormat
    most_steps: int
    size: int = 0
    allocated_bytes: float | None = None
    device_bytes: float | None = None
    layouts: set[tuple[str, int]] = field(default_factory=set)  # each knob and value that the trainer says it ran
    failure: Failure | None = None  # an error with no step after it, so the trainer did not recover
    bad_reading: str | None = None
    # Step lines carry a step number or a rank, which tells the next step from another rank's line.
    has_labels: bool = False
    flooded_loss: float | None = None
    _steps: dict[str, dict[object, tuple[int, Step]]] = field(default_factory=dict)  # by rank, then by number
    _latest: int | None = None  # the index of the step on the latest line
    _has_applied: bool = False
    _memory_kind: str | None = None
    _since_step: str = ""
    _earlier_failure: Failure | None = None  # found in text that no longer fits in _since_step
    _rest: bytes = b""

    def __post_init__(self) -> None:
        self._lines_left = _SPARE_STEP_LINES + 4 * self.most_steps  # a progress bar shows a step several times
        self.losses, self.memory = Readings(worst_loss, self._lines_left), Readings(max, self._lines_left)
        self._step_pattern, self._loss_pattern, self._memory_pattern, self._layout_pattern = (
            re.compile(pattern or r"\A(?!)", re.MULTILINE)
            for pattern in (
                self.log_format.step_time,
                self.log_format.loss,
                self.log_format.peak_memory,
                self.log_format.layout,
            )
        )

    @property
    def steps_by_rank(self) -> list[list[Step]]:
        """Each rank's steps, without losses and memory, which may come from another rank or node."""
        return [[step for _, step in steps.values()] for steps in self._steps.values()]

    @property
    def is_flooded(self) -> bool:
        return not self._lines_left

    def read_more(self, is_over: bool = False) -> bool:
        """Reads the next piece of the log, and returns whether there was one."""
        with self.path.open("rb") as file:
            file.seek(self.size)
            piece = file.read(_CHUNK)
        self.size += len(piece)
        text = self._rest + piece.replace(b"\r", b"\n")  # progress bars end in \r, not in a newline
        end = len(text) if is_over and not piece else text.rfind(b"\n") + 1
        self._rest = text[end:][-_LONGEST_LINE:]
        if end:
            self._parse(_COLOUR.sub("", "\n" + text[:end].decode(errors="replace")))
        return bool(piece)

    def _parse(self, text: str) -> None:
        done, last = 0, None
        for last in islice(self._step_pattern.finditer(text), self._lines_left):
            self._lines_left -= 1
            start = max(text.rfind("\n", 0, last.start() + 1) + 1, done)
            self._between_steps(text[done:start])
            done = end if (end := text.find("\n", last.end() - 1)) >= 0 else len(text)
            self._step_line(last, text[start:done])
        self._between_steps(text[done:])
        if self.is_flooded:
            last = self._last_step(text) or last
        if last:
            self._since_step, self._earlier_failure = "", None
        self._look_for_errors(text[last.end() if last else 1 :])
        self._read_layouts(text)

    def _last_step(self, text: str) -> re.Match[str] | None:
        for start in (max(len(text) - _LONGEST_LINE, 0), 0):
            if found := deque(self._step_pattern.finditer(text, start), maxlen=1):
                return found[0]
        return None

    def _look_for_errors(self, text: str) -> None:
        """An error may arrive in pieces, so the text since the last step is scanned again with each piece."""
        text = self._since_step + text
        cut = text.find("\n", len(text) - _LONGEST_ERROR) + 1 if len(text) > 2 * _LONGEST_ERROR else 0
        self._earlier_failure = first_cause([self._earlier_failure, classify(text[:cut])])
        self._since_step = text[cut:]
        self.failure = first_cause([self._earlier_failure, classify(self._since_step)])

    def _between_steps(self, text: str) -> None:
        losses, memory = self._losses_in(text), self._memory_in(text)
        if not self.is_flooded:
            self.losses.between_steps(losses, self._latest)
            self.memory.between_steps(memory, self._latest)
        elif losses:
            self.flooded_loss = worst_loss(losses if self.flooded_loss is None else [self.flooded_loss, *losses])

    def _step_line(self, match: re.Match[str], line: str) -> None:
        rank = _RANK_PREFIX.match(line)
        # A loss may stand between the time and its label, so match again without the loss.
        groups = _named(self._step_pattern.search(self._loss_pattern.sub("", line).rstrip()) or match) | _named(match)
        try:
            step = self._step(groups, match)
        except (ValueError, TypeError, ZeroDivisionError):
            self.bad_reading = self.bad_reading or match[0][:100]
            return
        self.has_labels = bool(rank) or "step" in groups
        steps = self._steps.setdefault(rank[1] if rank else "", {})
        number = groups.get("step", len(steps))
        self._latest, known = steps.get(number, (len(steps), step))
        steps[number] = self._latest, max(known, step, key=lambda one: one.seconds)  # if several ranks report it
        self._has_applied |= step.applied
        if not self._has_applied:  # the optimizer's state does not exist yet
            self.allocated_bytes = self.device_bytes = None
        self.losses.at_step(self._latest, self._losses_in(line))
        self.memory.at_step(self._latest, self._memory_in(line))

    def _step(self, groups: dict[str, str], match: re.Match[str]) -> Step:
        if "tokens_per_second_per_gpu" in groups:
            seconds = (
                self.job.tokens_per_step / self.job.hardware.world_size / _number(groups["tokens_per_second_per_gpu"])
            )
        elif "steps_per_second" in groups:
            seconds = 1 / _number(groups["steps_per_second"])
        else:
            seconds = _number(groups["ms"]) / 1000 if "ms" in groups else _number(groups.get("seconds") or match[1])
        first_token = _number(groups["first_token_ms"]) / 1000 if "first_token_ms" in groups else None
        return Step(seconds, applied=groups.get("skipped", "0").strip() == "0", first_token=first_token)

    def _losses_in(self, text: str) -> list[float]:
        columns = _columns(self._loss_pattern, text, ("loss", "nan"))
        texts = columns.get("loss", [])
        try:
            losses = list(map(float, texts))
        except ValueError:  # a user's group may take in more than the number
            losses = [float(match[0]) for match in map(_A_LOSS.search, texts) if match]
        return [math.nan, *losses] if columns.get("nan") else losses

    def _memory_in(self, text: str) -> list[float]:
        """Updates the memory peaks, and returns the readings of the first kind that the trainer printed."""
        if self._steps and not self._has_applied:
            return []
        readings = []
        for kind, texts in _columns(self._memory_pattern, text, tuple(_BYTES_IN)).items():
            context = self.job.hardware.device.context_gib * GIB if kind == "reserved_gib" else 0
            if not (sizes := [size * _BYTES_IN[kind] + context for size in self._sizes(texts)]):
                continue
            if kind == "allocated_mib":
                self.allocated_bytes = max(self.allocated_bytes or 0, max(sizes))
                sizes = [self.allocated_bytes] * len(sizes)  # use the peak so far, since ranks race the step's line
            else:
                self.device_bytes = max(self.device_bytes or 0, max(sizes))
            self._memory_kind = self._memory_kind or kind
            if kind == self._memory_kind:
                readings = sizes
        return readings

    def _sizes(self, texts: list[str]) -> list[float]:
        with suppress(ValueError):  # the fast path, for plain numbers
            if (sizes := list(map(float, texts))) and min(sizes) > 0 and math.isfinite(sum(sizes)):
                return sizes
        sizes = []
        for text in texts:
            try:
                sizes.append(_number(text))
            except ValueError:
                self.bad_reading = self.bad_reading or f"a memory of {text[:100]}"
        return sizes

    def _read_layouts(self, text: str) -> None:
        for match in {match[0]: match for match in self._layout_pattern.finditer(text)}.values():
            if len(self.layouts) >= self.most_steps + 100:
                return
            groups = _named(match)
            pairs = re.findall(r"(\w+)=(\d+)(?![\d/]|,\d)", groups.pop("pairs", "").lower())
            try:
                self.layouts |= {(knob, int(size)) for knob, size in (*pairs, *groups.items())}
            except ValueError:
                self.bad_reading = self.bad_reading or match[0][:100]


def _columns(pattern: re.Pattern[str], text: str, names: tuple[str, ...]) -> dict[str, list[str]]:
    """Returns the matches of each named group. If the pattern has none of them, its first group stands for names[0]."""
    rows = pattern.findall(text)
    numbers = {name: pattern.groupindex[name] for name in names if name in pattern.groupindex} or {names[0]: 1}
    return {
        name: list(filter(None, map(itemgetter(number - 1), rows) if pattern.groups > 1 else rows))
        for name, number in numbers.items()
    }


def _named(match: re.Match[str]) -> dict[str, str]:
    return {name: text for name, text in match.groupdict().items() if text is not None}


def _number(text: str) -> float:
    value = float(re.sub(r",(?=\d{3}(\D|$))", "", text))
    if not 0 < value < math.inf:
        raise ValueError(text)
    return value
