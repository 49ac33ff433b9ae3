"""MLflow: a run for the search, with a nested one for each trial. Events come as lines of JSON."""

import json
import os
import sys
from pathlib import Path


def main() -> None:
    events = map(json.loads, sys.stdin)
    start = next(events)
    folder = Path(start["folder"])
    uri = os.environ.setdefault("MLFLOW_TRACKING_URI", f"sqlite:///{folder / 'mlflow.db'}")
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    if not mlflow.get_experiment_by_name(start["project"]):  # a database alone would put artifacts in ./mlruns
        mlflow.create_experiment(
            start["project"], (folder / "artifacts").as_uri() if uri.startswith("sqlite") else None
        )
    mlflow.set_experiment(start["project"])
    with mlflow.start_run(run_name=start["about"]["name"]):
        mlflow.log_params(start["about"])
        for event in events:
            if "table" in event:
                mlflow.log_artifact(event["path"])
                continue
            with mlflow.start_run(run_name=event["name"], nested=True, tags={"status": event["status"]}):
                mlflow.log_params(event["layout"] | {"trial": event["number"]})
                mlflow.log_metrics(event["readings"])
                for step, seconds in enumerate(event["step_times"], 1):
                    mlflow.log_metric("step_seconds", seconds, step)


if __name__ == "__main__":
    main()
