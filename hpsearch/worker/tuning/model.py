"""Builds a transformers model with random weights, as its checkpoint would have been loaded for fine-tuning."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from hpsearch.core.tuning_spec import TuningSpec
from hpsearch.core.workload import Workload
from hpsearch.worker.devices import DTYPES
from hpsearch.worker.families import family_of, transformers_config
from hpsearch.worker.weights import WEIGHT_STD


def build_model(spec: TuningSpec, device: torch.device) -> Any:
    """With its adapters, if it has any."""
    workload = spec.workload
    model = build_base(spec, device, trained=workload.method == "full")
    if workload.method == "full":
        return model
    from peft import LoraConfig, get_peft_model

    targets: Any = "all-linear" if workload.lora_targets == ("all-linear",) else list(workload.lora_targets) or None
    task = "SEQ_2_SEQ_LM" if spec.trial.model.num_decoder_layers else "CAUSAL_LM" if model.can_generate() else None
    adapters = LoraConfig(r=workload.lora_rank, lora_alpha=workload.lora_alpha, target_modules=targets, task_type=task)
    return get_peft_model(model, adapters)


def build_base(spec: TuningSpec, device: torch.device, trained: bool) -> Any:
    trial, workload = spec.trial, spec.workload
    config = transformers_config(trial.model)
    config.pad_token_id, config.eos_token_id, config.use_cache = 0, 1, False
    if workload.flash_attention is False:
        config._attn_implementation = "eager"
    if config.is_encoder_decoder:
        config.decoder_start_token_id = 0
    # DeepSpeed keeps master weights of its own.
    is_wide = trained and workload.master_weights and not spec.deepspeed_config
    dtype = torch.float32 if is_wide else DTYPES[trial.precision]
    build = partial(family_of(trial.model).build_stock, trial.model, config, dtype)
    torch.manual_seed(0)
    if workload.is_quantised:
        return _quantised(build, workload, dtype, device)
    # A model that is to be sharded may not fit one device. Under ZeRO 3, DeepSpeed shards it as it is built.
    with torch.device("cpu") if trial.layout.zero_stage or trial.layout.tp > 1 else device:
        return build()


def _quantised(build: Callable[[], Any], workload: Workload, dtype: torch.dtype, device: torch.device) -> Any:
    """A weight at a time, since the whole model in 16 bits is what does not fit."""
    from accelerate import init_empty_weights
    from transformers import BitsAndBytesConfig
    from transformers.integrations.bitsandbytes import replace_with_bnb_linear

    four = workload.method == "qlora_4bit"
    settings = BitsAndBytesConfig(
        load_in_4bit=four,
        load_in_8bit=not four,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    with init_empty_weights():
        model = build()
    head = next(name for name, module in model.named_modules() if module is model.get_output_embeddings())
    replace_with_bnb_linear(model, [head], settings)
    for module in model.modules():
        for name, empty in list(module.named_parameters(recurse=False)):
            values = torch.full(empty.shape, float(name != "bias"), dtype=dtype)
            values = values.normal_(std=WEIGHT_STD) if empty.ndim > 1 else values
            if type(empty) is nn.Parameter:
                setattr(module, name, nn.Parameter(values.to(device), requires_grad=False))
            else:  # bitsandbytes quantises a weight as it moves
                kept = {key: value for key, value in vars(empty).items() if not key.startswith("_")}
                setattr(module, name, type(empty)(values, requires_grad=False, **kept).to(device))
    model.tie_weights()
    model.is_loaded_in_4bit, model.is_loaded_in_8bit = four, not four
    return model.to(device)
