"""Time and peak memory of action=plan, as a user starts it: python benchmarks/plan_speed.py [--help]"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from local_jobs import MAIN

MOST_SECONDS, MOST_MEGABYTES, MOST_TORCH_IMPORTS = 5, 300, 1.5
MIXTRAL = "search_config=mixtral/8x22b hardware=h100 seq_length=32768"
LARGE = f"{MIXTRAL} num_nodes=12600 global_batch_size=100800"
DEEP = "search_config=gpt3/175b hardware=h100 num_layers=1000"
START_UP, USUAL = "start-up alone (gpt3/tiny)", "gpt3/175b on 1,024 GPUs"
CASES = {
    START_UP: "search_config=gpt3/tiny",
    USUAL: "search_config=gpt3/175b",
    "Mixtral 8x22B on 100,800 GPUs (75,039 layouts)": f"{LARGE} engine.profile=megatron",
    "the same with Megatron's rules": f"{LARGE} engine=megatron engine.version=0.16",
    "the same on the generic trainer": f"{LARGE} engine.profile=generic",
    "the same with a batch that the GPUs do not divide": f"{MIXTRAL} num_nodes=12600 global_batch_size=252000 "
    "engine.profile=megatron",
    "the same where nothing fits": f"{LARGE} engine.profile=megatron hardware.memory_gb=2",
    "GPT with 1,000 layers": DEEP,
    "the same on too few GPUs": f"{DEEP} num_nodes=16",
    "T5 with 1,000 layers": "search_config=t5/11b hardware=h100 num_layers=500",
    "Gemma 3 with 1,000 layers": "search_config=hf/auto hf_config=gemma.json hardware=h100 engine.profile=generic "
    "num_nodes=128 global_batch_size=2048",
}
_MOST = f"{MIXTRAL} engine.profile=generic num_nodes={2**17} global_batch_size={2**24}"
_HUNDRED = str(list(range(1, 101))).replace(" ", "")
LIMITS = {
    "1,048,576 GPUs and a batch of 16,777,216": _MOST,
    "10,000 layers": "search_config=gpt3/175b hardware=h100 num_layers=10000 num_nodes=2048 global_batch_size=16384",
    "all three at once": f"{_MOST} num_layers=10000",
    "a million listed candidates": f"search_config=gpt3/175b hardware=h100 tp={_HUNDRED} pp={_HUNDRED} mbs={_HUNDRED}",
}
_CARDS = "engine=megatron hardware=[h100,h200,b200]"
MOST_SECONDS_TO_COMPARE = 10
COMPARISONS = {
    "Llama 3 70B": f"{_CARDS} search_config=llama/70b num_nodes=[4,8,16,32,64]",
    "Qwen3-30B-A3B": f"{_CARDS} search_config=qwen3/30b_a3b num_nodes=[2,4,8,16,32]",
    "DeepSeek-V3": f"{_CARDS} search_config=deepseek/v3 num_nodes=[16,32,64,128,256]",
}
GEMMA = {
    "model_type": "gemma3_text",
    "num_hidden_layers": 1000,
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "vocab_size": 262208,
    "sliding_window": 1024,
}


def run(*arguments: str) -> tuple[float, float, float]:
    """Python's wall seconds, CPU seconds and megabytes."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "gemma.json").write_text(json.dumps(GEMMA))
        start, quiet = time.perf_counter(), subprocess.DEVNULL
        process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=quiet, stderr=quiet)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status and not any(Path(folder).rglob("candidates.csv")):  # a plan in which nothing fits has them too
            sys.exit(f"{' '.join(arguments)} failed")
        return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def plan(keys: str) -> tuple[float, float, float]:
    return run(str(MAIN), "action=plan", "run_inference_hp_search=false", *keys.split())


def report(name: str, keys: str, repeats: int) -> tuple[float, float]:
    """Prints a case's medians, and returns its seconds and megabytes."""
    seconds, busy, megabytes = map(statistics.median, zip(*(plan(keys) for _ in range(repeats)), strict=True))
    print(f"{name}: {seconds:.1f} s ({busy:.1f} s of CPU), {megabytes:.0f} MB", flush=True)
    return seconds, megabytes


def usual_cases_missed(repeats: int) -> list[str]:
    figures = {name: report(name, keys, repeats) for name, keys in CASES.items()}
    missed = [name for name, (seconds, size) in figures.items() if seconds > MOST_SECONDS or size > MOST_MEGABYTES]
    pairs = [(plan(CASES[USUAL]), run("-c", "import torch")) for _ in range(repeats)]
    wall, busy = (statistics.median(ours[at] / theirs[at] for ours, theirs in pairs) for at in (0, 1))
    print(f"{USUAL} takes {wall:.2f} times as long as importing torch ({busy:.2f} times the CPU)")
    return missed + ["the ratio to importing torch"] * (wall > MOST_TORCH_IMPORTS)


def comparisons_missed(repeats: int) -> list[str]:
    report(START_UP, CASES[START_UP], repeats)
    return [name for name, keys in COMPARISONS.items() if report(name, keys, repeats)[0] > MOST_SECONDS_TO_COMPARE]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--limits", action="store_true", help="plan once at each stated limit instead")
    instead.add_argument("--comparisons", action="store_true", help="compare three cards by five node counts instead")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if options.limits:
        for name, keys in LIMITS.items():
            report(name, keys, 1)
    elif missed := (comparisons_missed if options.comparisons else usual_cases_missed)(options.repeats):
        sys.exit(f"Over the target: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
