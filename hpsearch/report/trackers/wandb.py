"""Weights & Biases: a run for the search, with a step for each trial. Events come as lines of JSON."""

import json
import os
import sys


def main() -> None:
    events = map(json.loads, sys.stdin)
    start = next(events)
    for kind in ("DATA", "CACHE", "CONFIG"):  # or it would write under the home folder
        os.environ.setdefault(f"WANDB_{kind}_DIR", start["folder"])
    import wandb

    about, trials = start["about"], []
    settings = wandb.Settings(console="off", x_disable_stats=True, x_disable_meta=True, save_code=False)
    with wandb.init(
        project=start["project"], name=about["name"], config=about, dir=start["folder"], settings=settings
    ) as run:
        for event in events:
            if "table" in event:
                run.log({"ranking": wandb.Table(columns=event["table"][0], data=event["table"][1:])})
                continue
            run.log({"trial": event["number"], "status": event["status"], **event["layout"], **event["readings"]})
            trials += [[event["number"], event["name"], *timed] for timed in enumerate(event["step_times"], 1)]
        run.log({"step_times": wandb.Table(columns=["trial", "layout", "step", "seconds"], data=trials)})


if __name__ == "__main__":
    main()
