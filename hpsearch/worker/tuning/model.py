"""Builds a transformers model with random weights, as its checkpoint would have been loaded for fine-tuning."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from hpsearch.core.finetuning import Finetuning
from hpsearch.core.tuning_spec import TuningSpec
from hpsearch.models.transformer import shape_of
from hpsearch.worker.building import build_stock, transformers_config
from hpsearch.worker.devices import DTYPES
from hpsearch.worker.weights import WEIGHT_STD


def build_model(spec: TuningSpec, device: torch.device) -> Any:
    """Builds the model, with its adapters if it has any."""
    finetuning = spec.finetuning
    model = build_base(spec, device, trained=finetuning.method == "full")
    if finetuning.method == "full":
        return model
    from peft import LoraConfig, get_peft_model

    named = finetuning.lora_targets or shape_of(spec.trial.model).modules.usual_lora_targets
    targets: Any = "all-linear" if named == ("all-linear",) else list(named) or None
    task = "SEQ_2_SEQ_LM" if spec.trial.model.num_decoder_layers else "CAUSAL_LM" if model.can_generate() else None
    adapters = LoraConfig(
        r=finetuning.lora_rank, lora_alpha=finetuning.lora_alpha, target_modules=targets, task_type=task
    )
    return get_peft_model(model, adapters)


def build_base(spec: TuningSpec, device: torch.device, trained: bool) -> Any:
    trial, finetuning = spec.trial, spec.finetuning
    config = transformers_config(trial.model)
    config.pad_token_id, config.eos_token_id, config.use_cache = 0, 1, False
    if finetuning.flash_attention is False:
        config._attn_implementation = "eager"
    if config.is_encoder_decoder:
        config.decoder_start_token_id = 0
    layout = trial.layout
    is_under_fsdp = layout.zero_stage > 0 and not spec.deepspeed_config
    # DeepSpeed keeps its own master weights. Under FSDP, Accelerate would cast each weight to fp32 on the host.
    is_wide = trained and (finetuning.master_weights or is_under_fsdp) and not spec.deepspeed_config
    dtype = torch.float32 if is_wide else DTYPES[trial.precision]
    build = partial(build_stock, trial.model, config, dtype)
    torch.manual_seed(0)
    if finetuning.is_quantised:
        return _quantised(build, finetuning, dtype, device)
    if is_under_fsdp or (layout.tp > 1 and device.type != "cpu"):
        return _to_be_sharded(build, dtype)
    # DeepSpeed shards a model as it is built under ZeRO 3, and otherwise keeps all of it on each device.
    with torch.device("cpu") if layout.zero_stage == 3 else device:
        return build()


def _to_be_sharded(build: Callable[[], Any], dtype: torch.dtype) -> Any:
    """Builds a model on the host cheaply, since it may fit neither a device nor, once for each rank, the host.

    Its matrices are overlapping views of one buffer of random numbers, so together they cost as much as the largest.
    """
    from accelerate import init_empty_weights

    with init_empty_weights():
        model = build()
    slots = [(module, *named) for module in model.modules() for named in module.named_parameters(recurse=False)]
    largest = max(empty.numel() for *_, empty in slots)
    numbers = torch.empty(largest + len(slots), dtype=dtype).normal_(std=WEIGHT_STD)
    for start, (module, name, empty) in enumerate(slots):  # Accelerate tells parameters apart by their addresses
        window = numbers[start : start + empty.numel()].view(empty.shape)
        values = window if empty.ndim > 1 else torch.full_like(window, float(name != "bias"))
        setattr(module, name, nn.Parameter(values, empty.requires_grad))
    model.tie_weights()
    return model


def _quantised(build: Callable[[], Any], finetuning: Finetuning, dtype: torch.dtype, device: torch.device) -> Any:
    """Builds and quantises one weight at a time, since the whole model may not fit in 16 bits."""
    from accelerate import init_empty_weights
    from transformers import BitsAndBytesConfig
    from transformers.integrations.bitsandbytes import replace_with_bnb_linear

    four = finetuning.method == "qlora_4bit"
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
