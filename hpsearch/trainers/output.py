"""Follows what an external trainer prints during a trial, and judges how the trial ended."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from hpsearch.backends.launch import COMMAND_NOT_FOUND, Ending, Launch
from hpsearch.core.errors import SchedulerError
from hpsearch.core.job import Job
from hpsearch.core.protocol import HEARTBEAT_FILE, log_file
from hpsearch.core.recipe import LogFormat
from hpsearch.core.timing import FEWEST_TIMED_STEPS, Budget, Step, has_diverged, is_enough, settled
from hpsearch.core.trial import Fault, Outcome, Status
from hpsearch.trainers import outcomes
from hpsearch.trainers.arrivals import Arrivals
from hpsearch.trainers.logs import NodeLog
from hpsearch.trainers.readings import fullest, worst_loss

_LINGER_SECONDS = 1  # the wait for a memory line or a crash that follows the last step
_OOM_SECONDS = 5  # the wait for the trainer to exit, or to show that it recovered from the error
_READING_SECONDS = 0.5  # the most spent reading in one poll; enough to keep up with a fast-growing log
_LARGEST_LOG = 16 * 2**30


class Output:
    """Follows every node's log, since any rank may be the one that prints."""

    def __init__(
        self, asked: Mapping[str, str], silence: str, job: Job, log_format: LogFormat, launch: Launch, budget: Budget
    ) -> None:
        """`silence` is the error message for a trainer that ends without printing a step time."""
        self._asked, self._silence, self._launch, self._budget = asked, silence, launch, budget
        self._job, self._format = job, log_format
        ranks_per_node = launch.ranks // launch.nodes
        self._most_lines, self._arrivals = budget.max_steps * ranks_per_node, Arrivals(ranks_per_node, budget)
        self._logs: dict[int, NodeLog] = {}  # by node
        self._inodes: dict[int, int] = {}
        self._stop_at = math.inf

    def has_seen_enough(self) -> bool:
        now = time.monotonic()
        while self._read():
            (self._launch.folder / HEARTBEAT_FILE).touch()
            if time.monotonic() - now > _READING_SECONDS:
                break
        self._arrivals.see(lines := self._lines(), now)
        steps = self._steps(lines)
        if has_diverged(steps):
            self._stop_at = min(self._stop_at, now + _LINGER_SECONDS)
        elif self._logged_failure(len(steps)):
            self._stop_at = min(self._stop_at, now + _OOM_SECONDS)
        elif is_enough(steps[: self._most_lines], self._budget) and self._have_run(lines, steps, now):
            self._stop_at = min(self._stop_at, now + _LINGER_SECONDS)
        else:
            self._stop_at = math.inf
        return now >= self._stop_at

    def outcome(self, ending: Ending) -> Outcome:
        while self._read(is_over=True):
            pass
        lines, launch = self._lines(), self._launch
        if ending.reason == "failed" and ending.exit_code == COMMAND_NOT_FOUND and not lines:
            words = outcomes.last_words(launch, ending.rank)
            raise SchedulerError(f"A program of the trainer's command was not found. {words} See {launch.folder}.")
        every_step = self._steps(lines, has_finished=ending.reason == "finished")
        if diverged := self._divergence(every_step):
            return diverged
        steps, logs = every_step[: self._most_lines], self._logs.values()
        if ending.reason == "timeout" and len(settled(steps)) >= FEWEST_TIMED_STEPS:
            ending = Ending("stopped")
        if ending.reason != "host_oom" and (logged := self._logged_failure(len(every_step))):
            return logged
        failures = {node: log.failure for node, log in self._logs.items()}
        if failure := outcomes.from_ending(launch, ending, failures=failures):
            return failure
        if not steps:  # a script may lose its trainer's exit code
            words = f"{self._silence}. {outcomes.last_words(launch, 0)}".strip()
            found = outcomes.first_failure(failures)
            return Outcome(Status.ERROR, words, fault=found[1].cause.fault if found else Fault.LAYOUT)
        return replace(
            outcomes.from_steps(steps, self._budget),
            allocated_bytes=round(max(log.allocated_bytes or 0 for log in logs)) or None,
            device_bytes=round(max(log.device_bytes or 0 for log in logs)) or None,
        )

    def _read(self, is_over: bool = False) -> bool:
        progress = False
        for node in range(self._launch.nodes):
            path = log_file(self._launch.folder, node)
            try:
                inode = path.stat().st_ino
                # A new file means that the scheduler restarted the job.
                if node not in self._logs or self._inodes[node] != inode:
                    self._logs[node] = NodeLog(path, self._job, self._format, self._most_lines)
                    self._inodes[node] = inode
                progress |= self._logs[node].read_more(is_over)
            except FileNotFoundError:
                self._logs.pop(node, None)
        return progress

    def _lines(self) -> list[Step]:
        """Returns the steps of the rank that reported the most, with the losses and memory from all nodes.

        In a tie, the slowest rank is taken.
        """
        logs = self._logs.values()
        reports = (steps for log in logs for steps in log.steps_by_rank)
        lines = max(reports, key=lambda steps: (len(steps), sum(step.seconds for step in steps)), default=[])
        if not lines:
            return []
        losses = [log.losses.over(len(lines)) for log in logs]
        memory = fullest([log.memory.over(len(lines)) for log in logs])
        return [
            replace(
                line,
                loss=_of_known(worst_loss, (of_node.get(index) for of_node in losses)),
                memory_bytes=memory.get(index),
            )
            for index, line in enumerate(lines)
        ]

    @property
    def _has_labels(self) -> bool:
        return all(log.has_labels for log in self._logs.values() if log.steps_by_rank)

    def _steps(self, lines: list[Step], has_finished: bool = False) -> list[Step]:
        """Merges lines into steps, so that a step that every rank printed counts once."""
        is_plain = self._has_labels or (has_finished and len(lines) == self._budget.max_steps)
        if is_plain or (each := self._arrivals.lines_per_step(lines)) == 1:
            return lines
        return [_as_one(lines[start : start + each]) for start in range(0, len(lines), each)]

    def _have_run(self, lines: list[Step], steps: list[Step], now: float) -> bool:
        """Returns whether these are certainly distinct steps, and not the lines of several ranks for fewer steps."""
        if len(steps) < len(lines):
            return True
        is_counted = self._has_labels or self._arrivals.ranks == 1 or self._arrivals.are_surely_enough(lines, now)
        return is_counted and self._arrivals.are_successive(lines, now)

    def _divergence(self, steps: list[Step]) -> Outcome | None:
        """Returns an outcome if the loss diverged, however the trial ended.

        A non-finite loss without a step counts, since no loss scaler is known to have skipped it.
        """
        if has_diverged(steps):
            return outcomes.from_steps(steps, self._budget)
        is_matched = any(not math.isfinite(step.loss or 0) for step in steps)
        for log in self._logs.values():
            waiting = [] if is_matched and not log.steps_by_rank else log.losses.waiting
            if not math.isfinite(loss := worst_loss([log.flooded_loss or 0, *waiting])):
                when = f"after step {len(steps)}" if steps else "before any step had ended"
                return Outcome(Status.DIVERGED, f"its loss was {loss} {when}", steps_run=len(steps))
        return None

    def _logged_failure(self, steps: int) -> Outcome | None:
        """Returns the failure that the output shows, regardless of how the process ends."""
        asked, on_cpu = self._asked, self._job.hardware.device.kind == "cpu"
        if found := outcomes.first_failure({node: log.failure for node, log in self._logs.items()}):
            node, failure = found
            if failure.cause.status(on_cpu) is not Status.ERROR:
                is_known = steps and not any(log.is_flooded for log in self._logs.values())
                when = f" at step {steps + 1}" if is_known else f" after more than {steps} steps" if steps else ""
                return outcomes.from_cause(failure.cause, f"node {node}{when}: {failure.words}", on_cpu)
        for node, log in self._logs.items():
            for knob, size in sorted(log.layouts):
                if asked.get(knob, str(size)) != str(size):
                    return _layout_error(f"asked for {knob}={asked[knob]}, but it ran {knob}={size}")
            if log.bad_reading:
                return _layout_error(f"it printed {log.bad_reading!r}, which holds no positive number")
            if log.size > _LARGEST_LOG:
                return _layout_error(f"node {node} printed over {_LARGEST_LOG >> 30} GiB")
        return None


def _layout_error(message: str) -> Outcome:
    return Outcome(Status.ERROR, message, fault=Fault.LAYOUT)


def _as_one(lines: Sequence[Step]) -> Step:
    return replace(
        max(lines, key=lambda line: line.seconds),
        loss=_of_known(worst_loss, (line.loss for line in lines)),
        memory_bytes=_of_known(max, (line.memory_bytes for line in lines)),
    )


def _of_known(worst: Callable[[Sequence[float]], float], values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return worst(known) if known else None
