"""Wall time and peak memory of action=plan, as a user starts it: python benchmarks/plan_speed.py"""

import statistics

from local_jobs import cost_of

KEYS = "search_config.train_settings"
CASES = {
    "start-up alone (gpt3/tiny)": ["search_config=gpt3/tiny"],
    "gpt3/175b on 1,024 GPUs": ["search_config=gpt3/175b"],
    "gpt3/1t on 16,384 GPUs": ["search_config=gpt3/1t", f"{KEYS}.num_nodes=2048", f"{KEYS}.global_batch_size=16384"],
}
REPEATS = 5


def main() -> None:
    rounds = [{name: cost_of("action=plan", *arguments) for name, arguments in CASES.items()} for _ in range(REPEATS)]
    start_up = statistics.median(next(iter(results.values()))[0] for results in rounds)
    for name in CASES:
        seconds, megabytes = zip(*(results[name] for results in rounds), strict=True)
        middle = statistics.median(seconds)
        spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(f"{name}: {middle:.2f} s ({spread}), {middle / start_up:.1f} x start-up, {max(megabytes):.0f} MB")


if __name__ == "__main__":
    main()
