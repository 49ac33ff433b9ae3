"""The cost model of generation against published latencies: python benchmarks/inference_accuracy.py DIR

Refits the constants of its profile, and gives the errors with each model left out. accuracy.py prints its tables.
"""

import argparse
import csv
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hpsearch.config.catalog import load_device, load_server
from hpsearch.core.generation import Generation
from hpsearch.core.hardware import Hardware
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.serving import Server, ServingEstimate
from hpsearch.cost.stages import split_layers
from hpsearch.models import FAMILIES
from hpsearch.workloads.serve.cost import estimate_batch

_FILE = "inference_fastertransformer_a100.csv"
_DGX = {"network_gbps_per_node": 1600}  # the rows do not say, and NVIDIA's own nodes have eight cards of 200 Gb/s
# For each constant, its prior and its ceiling.
_PRIORS = {
    "matmul_speed": (0.95, 1),
    "pointwise_speed": (0.8, 1),
    "wait_us_per_collective": (10, math.inf),
    "cache_speed": (0.8, 1),
    "network_speed": (0.7, 1),
    "host_us_per_token": (200, math.inf),
}
_PULL = 0.002  # towards the priors


@dataclass(frozen=True)
class Batch:
    model: str
    job: Job
    generation: Generation
    layout: Layout
    latency: float | None  # None if it ran out of memory

    def predict(self, server: Server) -> ServingEstimate:
        return estimate_batch(self.job, server, self.generation, self.layout)


def read_batches(folder: Path) -> list[Batch]:
    with (folder / _FILE).open(newline="") as file:
        return [_batch(row) for row in csv.DictReader(file)]


def _batch(row: dict[str, str]) -> Batch:
    layers, hidden, heads, vocab, tp, pp, size = (
        int(row[key]) for key in ("num_layers", "hidden_size", "num_heads", "vocab_size", "tp", "pp", "batch_size")
    )
    generation = Generation(input_len=int(row["input_length"]), output_len=int(row["output_length"]))
    shape = (layers, hidden, 4 * hidden, heads, heads, vocab, generation.total_len)
    model = FAMILIES["gpt3"].sized(*shape, max_positions=2048).build()
    job = Job(model, Hardware(replace(load_device("a100"), **_DGX), 4, 8), 1, row["precision"])
    layout = Layout(tp=tp, pp=pp, mbs=size, stage_layers=split_layers(layers, pp))
    return Batch(
        row["model"], job, generation, layout, float(row["latency_ms"]) / 1000 if row["status"] == "ok" else None
    )


def errors(batches: Sequence[Batch], server: Server) -> list[float]:
    """In percent, for those that ran."""
    return [100 * abs(one.predict(server).step_time / one.latency - 1) for one in batches if one.latency]


def tables(batches: Sequence[Batch]) -> tuple[list[tuple[str, float, list[str]]], ...]:
    """The latencies and the verdicts on memory, as lines for accuracy.py."""
    server = load_server("fastertransformer")
    parts = {"fastertransformer": batches, "fastertransformer, PP 3": [one for one in batches if one.layout.pp > 1]}
    for one in batches:
        parts.setdefault(f"fastertransformer, {one.model}", []).append(one)
    latencies = []
    for label, part in parts.items():
        found = errors(part, server)
        latencies.append((label, statistics.median(found), [str(len(found)), "12%" * (part is batches)]))
    verdicts = []
    for ran, wrong in ((True, "fitting runs refused"), (False, "OOMs missed")):
        part = [one for one in batches if bool(one.latency) is ran]
        mistakes = sum((one.predict(server).memory.total > one.job.hardware.device.memory_bytes) is ran for one in part)
        verdicts.append((f"fastertransformer: {wrong}", 100 * mistakes / len(part), [f"{mistakes} of {len(part)}", ""]))
    return latencies, verdicts


def fit(batches: Sequence[Batch], server: Server) -> Server:
    """A pattern search on the logarithms of the constants."""
    timed = [one for one in batches if one.latency]

    def loss(values: dict[str, float]) -> float:
        trial = replace(server, **values)
        misses = statistics.fmean(abs(math.log(one.predict(trial).step_time / one.latency)) for one in timed)
        return misses + _PULL * sum(math.log(value / _PRIORS[key][0]) ** 2 for key, value in values.items())

    best = {key: prior for key, (prior, _) in _PRIORS.items()}
    least = loss(best)
    for stride in (1.5, 1.5, 1.2, 1.08, 1.03):
        for key, (_, ceiling) in _PRIORS.items():
            for factor in (stride, 1 / stride):
                moved = best | {key: min(best[key] * factor, ceiling)}
                if (value := loss(moved)) < least:
                    best, least = moved, value
                    break
    return replace(server, **best)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    batches, shipped = read_batches(parser.parse_args().folder), load_server("fastertransformer")
    priors = replace(shipped, **{key: prior for key, (prior, _) in _PRIORS.items()})
    print(f"Nothing fitted: {statistics.median(errors(batches, priors)):.1f}%")
    fitted = fit(batches, shipped)
    print(
        *(f"{key}: {getattr(fitted, key):.3g}  # fitted from {prior}" for key, (prior, _) in _PRIORS.items()), sep="\n"
    )
    left_out = []
    for model in dict.fromkeys(one.model for one in batches):
        own, others = ([one for one in batches if (one.model == model) is mine] for mine in (True, False))
        left_out += (found := errors(own, fit(others, shipped)))
        print(f"{model} left out: {statistics.median(found):.1f}%")
    print(f"Model left out: {statistics.median(left_out):.1f}%")


if __name__ == "__main__":
    main()
