"""Any causal LM that transformers can build. It runs whole, by its own code; only its layers are told apart."""

import json
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel, masking_utils
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from hpsearch.core.job import ModelSpec
from hpsearch.core.protocol import TrialSpec
from hpsearch.worker.chunk import Chunk, Span, loss_of


class Other(Chunk):
    @classmethod
    def config(cls, model: ModelSpec) -> PreTrainedConfig:
        assert model.inspected
        return read_config(model.inspected.config, model.inspected.code_from)

    @classmethod
    def build(cls, spec: TrialSpec) -> PreTrainedModel:
        assert spec.model.inspected
        return build_without_weights(cls.config(spec.model), spec.model.inspected.code_from is not None)

    @classmethod
    def build_stock(cls, model: ModelSpec, config: PreTrainedConfig, dtype: torch.dtype) -> Any:
        trusted = bool(model.inspected and model.inspected.code_from)
        return AutoModelForCausalLM.from_config(config, trust_remote_code=trusted, dtype=dtype)

    def __init__(self, whole: PreTrainedModel, spec: TrialSpec, span: Span, device: torch.device) -> None:
        if not (span.first and span.last):
            raise ValueError(f"{spec.model.family} cannot be cut into pieces: use trials.mode=trace or full")
        nn.Module.__init__(self)
        self.spec, self.span, self.device, self.whole = spec, span, device, whole
        self.layer_paths = {number: f"whole.{stack_of(whole)}.{number}" for number in span.layers}

    @property
    def tables(self) -> list[nn.Module]:
        """None is a unit of its own, since unknown code may read their weights from outside."""
        return []

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        # Sequences are never packed. A trace could not tell, and would build the mask that a real step leaves out.
        with patch.object(masking_utils, "find_packed_sequence_indices", lambda positions: None):
            return loss_of(self.whole(input_ids=inputs, use_cache=False).logits, labels)


def read_config(text: str, code_from: str | None) -> PreTrainedConfig:
    values = json.loads(text)
    own_class = values.get("auto_map", {}).get("AutoConfig") if code_from else None
    kind: Any = (
        get_class_from_dynamic_module(own_class, code_from)
        if own_class and code_from
        else CONFIG_MAPPING[values["model_type"]]
    )
    config: PreTrainedConfig = kind.from_dict(values)
    config.name_or_path = code_from or ""
    return config


def build_without_weights(config: PreTrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
    """Its buffers keep their values, which only its own code can work out. It is in eval mode, for no dropout."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        whole = AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code, dtype=torch.float32)
    model: PreTrainedModel = whole.eval()
    return model


def stack_of(whole: nn.Module) -> str:
    """The name of its list of layers: of all its lists, the one with the most parameters."""
    lists: dict[str, nn.Module] = {
        name: module for name, module in whole.named_modules() if isinstance(module, nn.ModuleList)
    }
    if not lists:
        raise ValueError("it has no list of layers")
    return max(lists, key=lambda name: parameters_in(lists[name]))


def parameters_in(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
