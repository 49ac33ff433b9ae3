"""Runs trials of a server under traffic. vLLM's load generator replays one replica's requests, and times each."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.resources import files
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from hpsearch.backends.launch import COMMAND_NOT_FOUND, Ending, Launch
from hpsearch.core.errors import SchedulerError
from hpsearch.core.estimate import Estimate
from hpsearch.core.job import Job
from hpsearch.core.protocol import HEARTBEAT_FILE, log_file
from hpsearch.core.request import TrialSettings
from hpsearch.core.serving import TrafficEstimate, job_of_trial
from hpsearch.core.traffic import Answer, Load, Request
from hpsearch.core.trial import Fault, Order, Outcome, Status
from hpsearch.trainers import outcomes
from hpsearch.trainers.attempts import USUAL_STALL_SECONDS, Attempts, time_limit
from hpsearch.trainers.base import Trainer, TrialRun
from hpsearch.trainers.script import Script

_DRIVER, _DONE, _REQUESTS, _TIMES = "drive_server.py", "driven", "requests.jsonl", "times.json"
_SLOWER_THAN_PREDICTED = 3
_WARM_UPS = 2
_TOKEN_IDS = range(256, 1280)  # prompts are drawn from these, since few tokenizers have special tokens here
# The share of an answer that must arrive; a server that reports no usage may put several tokens in a chunk.
_MIN_ANSWER_SHARE = 0.9


@dataclass(frozen=True)
class LoadTest:
    job: Job
    trainer: Trainer
    settings: TrialSettings
    attempts: Attempts

    def run(self, order: Order, estimate: Estimate | None, folder: Path) -> Outcome:
        assert isinstance(estimate, TrafficEstimate) and estimate.trial
        job, folder, load = job_of_trial(self.job, order.layout), folder.absolute(), estimate.trial
        # The generator warms up with the first request, whose prompt is then cached, so an uncounted one goes first.
        first = load.requests[0]
        requests = [Request(0, first.input_len, min(first.output_len, 4)), *load.requests]
        silence = max(after.arrival - before.arrival for before, after in pairwise(requests))
        extra = 0 if self.settings.max_minutes else _SLOWER_THAN_PREDICTED * estimate.trial_seconds
        launch = Launch(
            script=folder / "run.sh",
            folder=folder,
            ranks=job.hardware.world_size,
            nodes=job.hardware.num_nodes,
            on_gpus=job.hardware.device.kind == "cuda",
            max_seconds=time_limit(None, self.settings) + extra,
            stall_seconds=self.settings.stall_seconds
            or USUAL_STALL_SECONDS + silence + _SLOWER_THAN_PREDICTED * estimate.step_time,
        )
        generator = [*self.trainer.recipe.load_generator, *_generator_options(folder, requests, load.users)]
        written = {
            "run.sh": Script(
                words=[self.attempts.cluster.python, str(folder / _DRIVER), str(folder), *generator]
            ).text(),
            "server.sh": self.trainer.script(job, order.layout, TrialRun(0, folder)).text(),
            _DRIVER: files("hpsearch").joinpath("worker", _DRIVER).read_text(),
            _REQUESTS: "".join(_lines(requests)),
            **_tokenizer(job.model.vocab_size),
        }
        return self.attempts.run(order, launch, written, lambda: _Watcher(launch, load))


def _generator_options(folder: Path, requests: Sequence[Request], users: int | None) -> list[str]:
    options = {
        "backend": "openai",
        "model": folder / "tokenizer",
        "dataset-name": "timed_trace",
        "dataset-path": folder / _REQUESTS,
        "timed-trace-sec-multiplier": 1,
        "timed-trace-chunk-hash-size": max(request.input_len for request in requests),
        "num-prompts": len(requests),
        "num-warmups": _WARM_UPS,
        # A server may close a kept connection just as the next request is sent on it, and that request would fail.
        "header": "Connection=close",
        "result-dir": folder,
        "result-filename": _TIMES,
    } | ({"max-concurrency": users} if users else {})
    return [*(f"--{name}={value}" for name, value in options.items()), "--save-result", "--save-detailed"]


def _lines(requests: Sequence[Request]) -> Iterator[str]:
    """Each prompt has a hash of its own, so no two share a prefix."""
    for number, (arrival, input_len, output_len) in enumerate(requests):
        line = {"timestamp": arrival, "input_length": input_len, "output_length": output_len, "hash_ids": [number]}
        yield json.dumps(line) + "\n"


def _tokenizer(vocab_size: int) -> dict[str, str]:
    """Returns a stand-in tokenizer. Prompts are sent as token ids, so the generator only needs ids to draw from."""
    ids = _TOKEN_IDS if vocab_size >= _TOKEN_IDS.stop else range(vocab_size // 2, vocab_size)
    model = {"type": "WordLevel", "vocab": {f"t{number}": number for number in ids}, "unk_token": f"t{ids[0]}"}
    return {
        "tokenizer/tokenizer.json": json.dumps({"version": "1.0", "added_tokens": [], "model": model}),
        "tokenizer/tokenizer_config.json": json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}),
    }


@dataclass
class _Watcher:
    launch: Launch
    load: Load
    _size: int = 0

    def has_seen_enough(self) -> bool:
        """Counts the generator's output as progress, and stops the other nodes of a replica once the first is done."""
        with suppress(FileNotFoundError):
            if (size := log_file(self.launch.folder, 0).stat().st_size) != self._size:
                self._size = size
                (self.launch.folder / HEARTBEAT_FILE).touch()
        return self.launch.nodes > 1 and (self.launch.folder / _DONE).exists()

    def outcome(self, ending: Ending) -> Outcome:
        folder = self.launch.folder
        if (folder / _DONE).exists():  # how the server then stops does not matter
            try:
                return _outcome_of(json.loads((folder / _TIMES).read_text()), self.load)
            except (OSError, ValueError, KeyError, TypeError) as error:
                raise SchedulerError(f"The load generator left no usable {_TIMES} ({error!r}). See {folder}.") from None
        if ending.reason == "failed" and ending.exit_code == COMMAND_NOT_FOUND:
            words = outcomes.last_words(self.launch, ending.rank)
            raise SchedulerError(f"A program of the server's command was not found. {words} See {folder}.")
        failure = outcomes.from_ending(self.launch, ending) or Outcome(
            Status.ERROR, "the server ended before the load test ran"
        )
        if ending.reason == "stalled":  # the log ends in a progress bar
            return replace(failure, message=f"the server hung: {failure.message.partition(' Its last')[0]}")
        return failure


def _outcome_of(times: dict[str, list[Any]], load: Load) -> Outcome:
    """One failed request fails the trial, because rejecting requests also makes the others faster."""
    answers, failures = list[Answer](), list[str]()
    columns = (times[key][1:] for key in ("start_times", "ttfts", "latencies", "output_lens", "itls", "errors"))
    for request, sent, first_token, latency, reported, gaps, error in zip(load.requests, *columns, strict=True):
        tokens = min(max(reported, len(gaps) + 1), request.output_len)
        if error or not reported:
            failures.append(str(error).strip().rpartition("\n")[2][:200] or "no reason was given")
        elif tokens < _MIN_ANSWER_SHARE * request.output_len:
            failures.append(f"it got {tokens} of its {request.output_len} tokens. The server must obey ignore_eos")
        answers.append(Answer(sent, first_token, latency, tokens))
    if failures:
        message = f"{len(failures):,} of {len(answers):,} requests failed. The first error: {failures[0]}"
        return Outcome(Status.ERROR, message, fault=Fault.LAYOUT)
    counted = tuple(answers[load.counted])
    latency = fmean(answer.latency for answer in counted)
    return Outcome(Status.OK, step_times=(latency,), answers=counted, steps_run=len(counted), is_long=True)
