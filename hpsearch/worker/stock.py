"""Builds any causal LM from its config, without weights. Planning needs this, so it works on transformers 4 too."""

import json
import re
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import CONFIG_MAPPING, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module

TOWER = re.compile("vision|visual|image|audio")  # matches the path of a module that does not work on text


def read_config(text: str, code_from: str | None) -> Any:
    values = json.loads(text, object_hook=_with_special_floats)
    own_class = values.get("auto_map", {}).get("AutoConfig") if code_from else None
    kind: Any = (
        get_class_from_dynamic_module(own_class, code_from)
        if own_class and code_from
        else CONFIG_MAPPING[values["model_type"]]
    )
    config = kind.from_dict(values)
    config.name_or_path = code_from or ""
    return config


def build_without_weights(
    config: Any, trust_remote_code: bool, auto_class: str = "AutoModelForCausalLM", **options: Any
) -> PreTrainedModel:
    """Builds a model in eval mode, with meta weights.

    Its buffers are real, since only its own code can compute them.
    """

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        whole = getattr(transformers, auto_class).from_config(config, trust_remote_code=trust_remote_code, **options)
    model: PreTrainedModel = whole.eval()
    return model


def build_on_meta(config: Any, trust_remote_code: bool, auto_class: str) -> PreTrainedModel:
    """Builds a model with shapes only, so that neither its weights nor its buffers take memory."""
    try:
        # Where each expert is a module, initialising them would take most of the time, even on this device.
        with torch.device("meta"), patch.object(nn.Linear, "reset_parameters", lambda module: None):
            return build_without_weights(config, trust_remote_code, auto_class)
    except (NotImplementedError, RuntimeError):  # the model's constructor reads the values of a tensor
        return build_without_weights(config, trust_remote_code, auto_class)


def language_model_of(whole: PreTrainedModel) -> str:
    """Returns the path of the innermost model with the token embedding and a list of layers. Towers are outside it."""
    table = whole.get_input_embeddings()
    path = next((name for name, module in whole.named_modules() if module is table), "")
    while path := path.rpartition(".")[0]:
        holder = whole.get_submodule(path)
        if isinstance(holder, PreTrainedModel) and any(isinstance(one, nn.ModuleList) for one in holder.modules()):
            break
    return path


def stack_of(whole: PreTrainedModel) -> str:
    """Returns the path of the language model's list of layers."""
    path = language_model_of(whole)
    lists = _outer_lists(whole.get_submodule(path), path and f"{path}.")
    return _largest({name: module for name, module in lists if not TOWER.search(name)})


def largest_list(whole: nn.Module) -> str:
    """Returns the path of the module list with the most parameters, even if that is in a tower."""
    return _largest(dict(_outer_lists(whole, "")))


def parameters_in(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _largest(lists: dict[str, nn.Module]) -> str:
    if not lists:
        raise ValueError("it has no list of layers")
    return next(iter(lists)) if len(lists) == 1 else max(lists, key=lambda name: parameters_in(lists[name]))


def _outer_lists(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList):
            yield prefix + name, child
        else:
            yield from _outer_lists(child, f"{prefix}{name}.")


def _with_special_floats(values: dict[str, Any]) -> Any:
    """transformers saves infinity as {"__float__": "Infinity"}, since JSON has no such number."""
    return float(values["__float__"]) if values.keys() == {"__float__"} else values
