"""Turns the way that a launch ended, and the steps that it timed, into a trial's outcome. All engines share this."""

import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hpsearch.backends.launch import Ending, Launch
from hpsearch.core.failures import Cause, Failure, classify
from hpsearch.core.files import tail
from hpsearch.core.protocol import log_file
from hpsearch.core.steady_state import steps_needed
from hpsearch.core.timing import (
    FEWEST_TIMED_STEPS,
    Budget,
    Step,
    applied_times,
    has_diverged,
    is_behind,
    is_nan,
    settled,
)
from hpsearch.core.trial import Fault, Outcome, Status

UNSETTLED = "still warming up"
_LONGEST_QUOTE = 300
_EXCEPTION = re.compile(r"^(?:\[\w+\]: ?)*([\w.]*(?:Error|Exception): \S.*)|^.*: (error: \S.*)", re.MULTILINE)
# The cause of a crash in native code, after which faulthandler prints every thread's stack.
_NATIVE_CRASH = re.compile(r"(?:terminate called .*\n(?: +what\(\): .*\n)?)?Fatal Python error: .*")
_BOX = re.compile("╭([^╭]*?)╰─*╯")  # tyro and typer draw a box around their error messages
# torchrun's report says only that a rank failed, and follows that rank's own error.
_TORCHRUNS_REPORT = re.compile(r"^.*elastic/multiprocessing/api\.py:\d+\] (?:failed|Sending process)", re.MULTILINE)
_IS_TERSE = re.compile("╭|elastic/multiprocessing/api")  # a box's title or torchrun's report; the log has more detail
# SIGABRT and SIGTERM are left out: a watchdog or a launcher uses them to end the ranks that have lost a peer.
_DEADLY_SIGNALS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


def from_steps(steps: Sequence[Step], budget: Budget) -> Outcome:
    if has_diverged(steps) or (steps and is_nan(steps[-1])):
        number, step = next((number, step) for number, step in enumerate(steps, 1) if is_nan(step))
        return Outcome(Status.DIVERGED, f"its loss was {step.loss} at step {number}", steps_run=len(steps))
    if not any(step.applied for step in steps):
        message = f"all {len(steps)} steps had gradients that were not finite, and were skipped"
        return Outcome(Status.ERROR, message, fault=Fault.LAYOUT)
    if len(times := settled(steps)) < FEWEST_TIMED_STEPS:
        fix = "raise max_steps_per_run, with trials.retry_failed=true"
        return Outcome(Status.ERROR, f"{UNSETTLED} after {len(steps)} steps; {fix}", fault=Fault.LAYOUT)
    applied = [step for step in steps if step.applied]
    needed = steps_needed(applied_times(steps))
    timed = Outcome(
        Status.OK,
        step_times=tuple(times),
        first_token_times=tuple(step.first_token for step in steps[-len(times) :] if step.first_token is not None),
        steps_run=len(steps),
        steps_needed=needed and needed + len(steps) - len(applied) + 1,
        is_long=max(budget.min_steps, len(steps)) >= budget.max_steps,
        losses=tuple(step.loss for step in applied if step.loss is not None),
        memory_by_step=tuple(step.memory_bytes for step in applied if step.memory_bytes is not None),
    )
    if is_behind(times, budget):
        message = f"stopped early: every step took over {budget.prune_above:.4g} s"
        return replace(timed, status=Status.PRUNED, message=message)
    return timed


def from_cause(cause: Cause, message: str, on_cpu: bool) -> Outcome:
    status = cause.status(on_cpu)
    return Outcome(status, message, fault=cause.fault if status.may_be_a_mishap else None)


def from_ending(
    launch: Launch, ending: Ending, missing: str = "", failures: Mapping[int, Failure | None] | None = None
) -> Outcome | None:
    """Returns the failure, if the launch failed.

    `failures` holds each process's error, if the logs were read already.
    """
    if ending.reason in ("finished", "stopped"):
        return None
    if failures is None:
        failures = {process: classify(tail(log_file(launch.folder, process))) for process in range(launch.processes)}
    kind, code = "node" if launch.script else "rank", ending.exit_code
    who, (process, failure) = f"{kind} {ending.rank}", first_failure(failures) or (ending.rank, None)
    if failure and failure.cause.is_echo and (-code in _DEADLY_SIGNALS or code - 128 in _DEADLY_SIGNALS):
        process, failure = ending.rank, None  # the other ranks' errors are only effects of this one's death
    whose = "Its last message" if process == ending.rank else f"The last message of {kind} {process}"
    words = f"{whose}: {failure.words}" if failure and not _IS_TERSE.search(failure.words) else ""
    words = words or last_words(launch, process).replace("Its last message", whose, 1)
    fault = (failure and failure.cause.fault) or Fault.UNKNOWN
    match ending.reason:
        case "host_oom":
            message = f"the kernel killed a process of {who}: the host ran out of memory"
            return from_cause(Cause.OOM_KILLER, message, not launch.on_gpus)
        case "timeout":
            limit = ending.detail or f"{launch.max_seconds / 60:.3g} minutes (max_minutes_per_run)"
            timed_out = Outcome(
                Status.TIMEOUT,
                f"not done after {limit}",
                time_limit=None if ending.detail else launch.max_seconds,
                fault=Fault.LAYOUT,
            )
            if fault is Fault.CLUSTER:
                return replace(timed_out, message=f"{timed_out.message}. {words}", fault=fault)
            return timed_out
        case "stalled":
            silence = f"no progress for {launch.stall_seconds:g} s (trials.stall_seconds)."
            return Outcome(Status.TIMEOUT, f"{silence} {words}".strip(), fault=fault)
    if ending.detail:
        return Outcome(Status.ERROR, ending.detail, fault=Fault.CLUSTER)
    how = f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
    message = f"{who} {how}{missing}. {words}".strip()
    return from_cause(failure.cause if failure else Cause.CRASH, message, not launch.on_gpus)


def first_failure(failures: Mapping[int, Failure | None]) -> tuple[int, Failure] | None:
    """Returns the failure that is most likely the root cause, with the rank or node that had it."""
    found = ((process, failure) for process, failure in failures.items() if failure)
    return min(found, key=lambda pair: pair[1].cause.precedence, default=None)


def last_words(launch: Launch, process: int) -> str:
    """Quotes the first exception near the end of a log, since torchrun and dying peers print their own after it."""
    whole = tail(log_file(launch.folder, process)).strip()
    text = _TORCHRUNS_REPORT.split(whole)[0].strip() or whole
    text = _BOX.sub(lambda box: " ".join(re.sub("[─│╮]", " ", box[1]).split()), text)
    match, crash = _EXCEPTION.search(text), _NATIVE_CRASH.search(text)
    words = (match[1] or match[2]) if match else crash[0] if crash else text.rpartition("\n")[2]
    return f"Its last message: {' '.join(words[:_LONGEST_QUOTE].split())}" if words else ""
