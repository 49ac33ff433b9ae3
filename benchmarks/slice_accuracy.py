"""Slice mode against full trials on this machine: python benchmarks/slice_accuracy.py

The two alternate, in fresh folders. The true best is the layout with the lowest median time over all rounds.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from local_jobs import ROUNDS, search, summary, train

JOB = train(hidden_size=256, micro_batch_sizes=[2, 4], act_ckpt_layers=0, max_steps_per_run=6, output_top_n=100)


def times(*arguments: str) -> dict[str, float]:
    """Fastest first."""
    with tempfile.TemporaryDirectory() as folder:
        _, rows = search(Path(folder), *JOB, *arguments)
    return {row["Config Name"].partition("nodes_")[2]: float(row["Time per Step"]) for row in rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    rounds = [(times("trials.mode=slice"), times("strategy=grid")) for _ in range(parser.parse_args().rounds)]
    names = [name for name in rounds[0][0] if all(name in full for _, full in rounds)]
    truth = {name: statistics.median(full[name] for _, full in rounds) for name in names}
    for name in sorted(names, key=truth.__getitem__):
        ratios = [sliced[name] / full[name] for sliced, full in rounds]
        print(f"{name:<36} {truth[name]:.3f} s, slice / full {summary(ratios, '.2f')}")
    errors = [statistics.median(abs(sliced[name] / full[name] - 1) for name in names) for sliced, full in rounds]
    best = min(names, key=truth.__getitem__)
    print(f"Median error over {len(names)} layouts: {summary(errors, '.1%')}")
    print(f"The true best's place in each slice ranking: {[list(sliced).index(best) + 1 for sliced, _ in rounds]}")


if __name__ == "__main__":
    main()
