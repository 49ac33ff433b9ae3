"""One rank of one inference trial. It times whole batches, by the same rules as training steps."""

import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import hpsearch.worker.requirements  # noqa: F401

# isort: split
import torch

from hpsearch.core.protocol import RankReport, TrialSpec
from hpsearch.core.timing import Step, time_steps
from hpsearch.worker.generation.replica import replica_for
from hpsearch.worker.group import agreed_step, join_group, slowest
from hpsearch.worker.reporting import report_on, timed_report


def measure(spec: TrialSpec, folder: Path, on_progress: Callable[[], None]) -> RankReport:
    generation, host = spec.generation, join_group(spec.device)
    assert generation
    replica, random = replica_for(spec, generation, host.device), torch.Generator(host.device).manual_seed(0)
    shape, first_token = (spec.layout.mbs, generation.input_len), 0.0

    def run_batch() -> Step:
        prompts = torch.randint(spec.model.vocab_size, shape, generator=random, device=host.device)
        slowest(0, host)
        start = time.perf_counter()

        def on_token(number: int) -> None:
            nonlocal first_token
            on_progress()
            if number == 0 and replica.chunk.span.last:
                host.synchronize()
                first_token = time.perf_counter() - start

        text = replica.generate(prompts, on_token)
        host.synchronize()
        step = replace(agreed_step(time.perf_counter() - start, True, (), host), first_token=slowest(first_token, host))
        if text is not None and text.shape != (len(prompts), generation.output_len):
            raise RuntimeError(f"it generated {tuple(text.shape)} tokens, not {generation.output_len} for each prompt")
        print(f"batch of {len(prompts)}: {step.seconds:.4f} s, first token after {step.first_token:.4f} s", flush=True)
        return step

    host.limit_memory(spec.memory_bytes)
    with host.watching_memory():
        replica.materialize()
        first = run_batch()
    with host.watching_sensors():
        steps = time_steps(run_batch, spec.budget, [first])
    return timed_report(host, replica.observed_layout(), steps)


def main(arguments: list[str]) -> int:
    return report_on(measure, TrialSpec, Path(arguments[0]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
