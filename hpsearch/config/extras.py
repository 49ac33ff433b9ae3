"""Checks that optional libraries are installed, and sets up the experiment trackers."""

from importlib.util import find_spec

from hpsearch.config.files import decoded
from hpsearch.config.settings import Settings
from hpsearch.core.errors import InputError
from hpsearch.core.request import Tracker

_LONGEST_KEY_FILE = 2**20


def require(user: str, extra: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise InputError(f"{user} needs {' and '.join(missing)}. In the checkout, run: pip install -e '.[{extra}]'")


def resolve_trackers(settings: Settings) -> tuple[Tracker, ...]:
    wandb, mlflow, trackers = settings.wandb, settings.mlflow, []
    if settings.action != "search":
        return ()
    if wandb.enable:
        require("wandb.enable", "wandb", "wandb")
        key = decoded(wandb.api_key_file.expanduser(), _LONGEST_KEY_FILE).split() if wandb.api_key_file else []
        trackers.append(Tracker("wandb", wandb.project or "hpsearch", {"WANDB_API_KEY": key[0]} if key else {}))
    if mlflow.enable:
        require("mlflow.enable", "mlflow", "mlflow")
        uri = {"MLFLOW_TRACKING_URI": mlflow.tracking_uri} if mlflow.tracking_uri else {}
        trackers.append(Tracker("mlflow", mlflow.experiment or "hpsearch", uri))
    return tuple(trackers)
