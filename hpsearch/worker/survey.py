"""Lists the modules and weight shapes of a built model, for models/mapping/ to make blocks of."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hpsearch.models.mapping.survey import Module, Part, Survey, Weight
from hpsearch.models.pattern import Pattern
from hpsearch.worker import settings
from hpsearch.worker.stock import TOWER, language_model_of, parameters_in, stack_of

_TAKES_NO_PRODUCT = re.compile(r"bias|norm|scale|embed|A_log|(^|\.)D$", re.IGNORECASE)
_WITHOUT_PREDICTION = (
    "Its config has multi-token prediction, which transformers does not build, so the plan leaves it out."
)

Named = Iterable[tuple[str, nn.Module]]


def surveyed(whole: PreTrainedModel, auto_class: str, *omissions: str) -> Survey:
    config, stack = whole.config.get_text_config(), stack_of(whole)
    table: Any = whole.get_input_embeddings().weight
    head: Any = getattr(whole.get_output_embeddings(), "weight", table)
    before, after, towers = _around(whole, stack)
    rotates = any("Rotary" in module.kind for part in (before, after) for module in part.modules)
    layers = list(_layers(whole.get_submodule(stack), config, rotates))
    kinds = {kind: str(number) for number, kind in enumerate(dict.fromkeys(layers))}
    builds_prediction = any("mtp" in module.path for module in after.modules)
    if settings.predicts_further_tokens(config) and not builds_prediction:
        omissions += (_WITHOUT_PREDICTION,)
    return Survey(
        auto_class=auto_class,
        kinds=tuple(kinds),
        order=Pattern.found_in(tuple(kinds[layer] for layer in layers)),
        depth=len(layers),
        before=before,
        after=after,
        table=(len(table), table.shape[-1]),
        head=(len(head), head.shape[-1]),
        head_bias=getattr(whole.get_output_embeddings(), "bias", None) is not None,
        is_tied=head is table,
        parameters=parameters_in(whole),
        towers=towers,
        streams=settings.streams(config),
        repeats_layers=settings.repeats_layers(config),
        omissions=omissions,
    )


def _layers(stack: Any, config: Any, rotates: bool) -> Iterator[Part]:
    seen = set[int]()
    for number, layer in enumerate(stack):
        sizes = {id(weight): weight.numel() for weight in layer.parameters()}
        yield replace(
            _part(_inside_out(layer, "")),
            settings=settings.of_layer(layer, number, config, rotates),
            borrowed=sum(size for key, size in sizes.items() if key in seen),
        )
        seen.update(sizes)


def _around(whole: PreTrainedModel, stack: str) -> tuple[Part, Part, int]:
    """Returns the language model's parts before and after its layers, and the towers' parameter count."""
    ends, inside = (whole.get_input_embeddings(), whole.get_output_embeddings()), language_model_of(whole)
    is_multimodal = any(map(TOWER.search, whole.config.sub_configs))
    before, after, towers = list[tuple[str, nn.Module]](), list[tuple[str, nn.Module]](), dict[int, int]()
    side = before
    for path, module in _inside_out(whole, "", without=stack):
        if path == stack:
            side = after
        elif any(module is end for end in ends):
            continue
        elif TOWER.search(path) or (is_multimodal and not path.startswith(inside)):
            towers |= {id(weight): weight.numel() for weight in module.parameters(recurse=False)}
        else:
            is_table = isinstance(module, nn.Embedding)
            (before if is_table else side).append((path.removeprefix(inside).lstrip("."), module))
    return _part(before), _part(after), sum(towers.values())


def _inside_out(module: nn.Module, path: str, without: str | None = None) -> Named:
    if path != without and not _is_list_of_experts(module, path):
        for name, child in module.named_children():
            yield from _inside_out(child, _joined(path, name), without)
    yield path, module


def _part(named: Named) -> Part:
    modules, weights = [], list[Weight]()
    for path, module in named:
        modules.append(Module(path, type(module).__name__, settings.of_module(module)))
        weights += _stacked(module, path) if _is_list_of_experts(module, path) else _weights(module, path)
    return Part(modules=tuple(modules), weights=tuple(weights))


def _is_list_of_experts(module: nn.Module, path: str) -> bool:
    name = path.rpartition(".")[2]
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict) and len(module) > 1
    return is_list and "expert" in name and "shared" not in name


def _stacked(experts: nn.Module, path: str) -> Iterator[Weight]:
    """Yields a list of experts' weights as if they were stacked. There may be hundreds, so the first stands for all."""
    each = list(experts.children())
    for weight in _part(_inside_out(each[0], path)).weights:
        yield Weight(weight.name, (len(each), *weight.shape), "experts" if weight.use == "matrix" else "other")


def _weights(module: nn.Module, path: str) -> Iterator[Weight]:
    for own, parameter in module.named_parameters(recurse=False):
        name, shape = path if own == "weight" else _joined(path, own), tuple(parameter.shape)
        is_of_experts = "expert" in f"{name} {type(module).__name__}".lower() and "shared" not in name
        if own == "weight" and isinstance(module, nn.Linear | Conv1D):
            yield Weight(name, shape[::-1] if isinstance(module, Conv1D) else shape, "matrix")
        elif own == "weight" and isinstance(module, nn.Conv1d):
            yield Weight(name, shape, "convolution")
        elif isinstance(module, nn.Embedding) or _TAKES_NO_PRODUCT.search(name) or sum(size > 1 for size in shape) < 2:
            yield Weight(name, shape, "other")
        elif is_of_experts and len(shape) == 2 and (count := settings.first(module, "moe_num_experts")):
            # The experts' matrices are concatenated.
            yield Weight(name, (count, shape[0] // count, shape[1]), "experts")
        else:
            yield Weight(name, shape, "experts" if is_of_experts and len(shape) == 3 else "matrix")


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
