"""Wall time and peak memory of action=plan, as a user starts it: python benchmarks/plan_speed.py"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MAIN = Path(__file__).parents[1] / "main.py"
KEYS = "search_config.train_settings"
CASES = {
    "start-up alone (gpt3/tiny)": ["search_config=gpt3/tiny"],
    "gpt3/175b on 1,024 GPUs": ["search_config=gpt3/175b"],
    "gpt3/1t on 16,384 GPUs": ["search_config=gpt3/1t", f"{KEYS}.num_nodes=2048", f"{KEYS}.global_batch_size=16384"],
}
REPEATS = 5


def run(arguments: list[str]) -> tuple[float, float]:
    """Seconds and megabytes."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        command = [sys.executable, str(MAIN), "action=plan", f"base_results_dir={folder}", *arguments]
        command.append("run_inference_hp_search=false")
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        if status:
            sys.exit(f"{command} failed")
        return time.perf_counter() - start, usage.ru_maxrss / 1000


def main() -> None:
    rounds = [{name: run(arguments) for name, arguments in CASES.items()} for _ in range(REPEATS)]
    start_up = statistics.median(next(iter(results.values()))[0] for results in rounds)
    for name in CASES:
        seconds, megabytes = zip(*(results[name] for results in rounds), strict=True)
        middle = statistics.median(seconds)
        spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(f"{name}: {middle:.2f} s ({spread}), {middle / start_up:.1f} x start-up, {max(megabytes):.0f} MB")


if __name__ == "__main__":
    main()
