"""Handles the keys of bignlp-hp-tool's files that hpsearch ignores or uses differently."""

from collections.abc import Iterable
from functools import reduce
from typing import Any

from hpsearch.config.files import read_yaml
from hpsearch.config.settings import TrainSettings
from hpsearch.config.validation import validated
from hpsearch.core.errors import InputError

_NO_PATH = "hpsearch needs no path to itself"
_NO_LAUNCHER = "trials need no launcher. To time NeMo itself, use engine=nemo"
_SAME_MODEL = "the inference search takes the model of train_settings"
_TOP_LEVEL = {
    "cluster_type": "cluster=NAME decides where trials run",
    "bignlp_hp_tool_path": _NO_PATH,
    "auto_configurator_path": _NO_PATH,
    "bignlp_scripts_path": _NO_LAUNCHER,
    "launcher_scripts_path": _NO_LAUNCHER,
    "fastertransformer_dir": "FasterTransformer is not used",
    "fastertransformer_path": "FasterTransformer is not used",
    "data_dir": "trials need no data",
}
UNUSED = _TOP_LEVEL | {
    "search_config.train_settings.override_search_num_nodes": "trials use num_nodes",
    "search_config.inference_settings.run.model_type": _SAME_MODEL,
    "search_config.inference_settings.run.model_train_name": _SAME_MODEL,
    "search_config.inference_settings.benchmark.triton_wait_time_s": "no Triton server is started",
}
DEFAULTS = dict.fromkeys(_TOP_LEVEL, ".")  # so that interpolations of these keys still resolve
_IN_NEMO = {
    "num_layers": "num_layers",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "ffn_hidden_size",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_query_groups",
    "head_dim": "kv_channels",
    "num_experts": "num_moe_experts",
    "experts_per_token": "moe_router_topk",
    "seq_length": "encoder_seq_length",
    "global_batch_size": "global_batch_size",
}


def notes(layers: Iterable[dict[str, Any]]) -> list[str]:
    def value(layer: object, key: str) -> object:
        return reduce(lambda tree, name: tree.get(name) if isinstance(tree, dict) else None, key.split("."), layer)

    given = {key: None for layer in layers for key in UNUSED if value(layer, key) not in (None, "???")}
    return [f"{key.rpartition('.')[2]} has no effect: {UNUSED[key]}." for key in given]


def with_custom_config(train: TrainSettings) -> TrainSettings:
    """A NeMo training config fills in the keys that are left on auto."""
    if train.custom_config is None:
        return train
    model = read_yaml(train.custom_config).get("model")
    if not isinstance(model, dict):
        raise InputError(f"custom_config={train.custom_config} is not allowed: it has no `model` section.")
    model = {"encoder_seq_length": model.get("seq_length")} | (model.get("encoder") or {}) | model
    found = {ours: model.get(theirs) for ours, theirs in _IN_NEMO.items() if getattr(train, ours) is None}
    plain = {key: value for key, value in found.items() if value is not None and "${" not in str(value)}
    return validated(TrainSettings, dict(train) | plain, f"{train.custom_config}: ")
