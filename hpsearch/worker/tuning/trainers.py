"""Builds transformers' Trainer or one of TRL's trainers, from the arguments of the launch file."""

import importlib
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from transformers import DataCollatorForSeq2Seq, HfArgumentParser, Trainer, TrainingArguments

from hpsearch.core.finetuning import NO_OFFLOAD, OFFLOAD_ALL, OFFLOAD_OPTIMIZER
from hpsearch.core.layout import Layout
from hpsearch.core.tuning_spec import TuningSpec
from hpsearch.worker.tuning.data import as_text, token_rows, word_tokenizer
from hpsearch.worker.tuning.model import build_base

_A_TRIAL = {
    "output_dir": "trainer",
    "save_strategy": "no",
    "logging_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "ddp_timeout": 86400,  # the launcher's watchdog decides that a trial hangs
}


def training_arguments(spec: TuningSpec, steps: int, **more: Any) -> Any:
    """Call this before building the model, since that is how transformers learns to build it under ZeRO 3."""
    finetuning = spec.finetuning
    kind: Any = TrainingArguments
    own: dict[str, Any] = {"train_sampling_strategy": "sequential"}
    if finetuning.objective in ("sft", "dpo", "grpo"):
        kind = getattr(importlib.import_module("trl"), f"{finetuning.objective.upper()}Config")
    if finetuning.objective == "grpo":
        whole = {"min_new_tokens": finetuning.max_new_tokens}  # a random model would stop early at unrealistic places
        own = {"generation_kwargs": whole, "shuffle_dataset": False}
    parser = HfArgumentParser(kind)
    parser.set_defaults(**_A_TRIAL | own | more, max_steps=steps)
    return parser.parse_args_into_dataclasses(list(spec.arguments), look_for_args_file=False)[0]


def build_trainer(spec: TuningSpec, arguments: Any, model: Any) -> Any:
    shape, finetuning = spec.trial.model, spec.finetuning
    count, tokenizer = arguments.max_steps * spec.trial.global_batch_size, word_tokenizer(shape.vocab_size)
    common = {"model": model, "args": arguments, "processing_class": tokenizer}
    if finetuning.objective == "lm":
        inputs = token_rows(spec, count, shape.seq_length)
        rows = [{"input_ids": row, "labels": row[: shape.lengths[-1]]} for row in inputs]
        return Trainer(**common, train_dataset=rows, data_collator=DataCollatorForSeq2Seq(tokenizer))

    from datasets import Dataset

    trl: Any = importlib.import_module("trl")

    if finetuning.objective == "sft":
        dataset = Dataset.from_dict({"input_ids": token_rows(spec, count, shape.seq_length)})
        return trl.SFTTrainer(**common, train_dataset=dataset)
    if finetuning.objective == "dpo":
        pairs = Dataset.from_list([_pair(row) for row in token_rows(spec, count, shape.seq_length - 1)])
        # With adapters, the model without them is the reference.
        reference = build_base(spec, arguments.device, trained=False) if finetuning.method == "full" else None
        return trl.DPOTrainer(**common, ref_model=reference, train_dataset=pairs)
    prompts = token_rows(spec, count // finetuning.num_generations, shape.seq_length - finetuning.max_new_tokens)
    dataset = Dataset.from_dict({"prompt": [as_text(row) for row in prompts]})
    return trl.GRPOTrainer(**common, reward_funcs=_share_of_even_tokens, train_dataset=dataset)


def observed_layout(trainer: Any, asked: Layout) -> Layout:
    """Reads the layout back from the objects that trained, since Accelerate may silently fall back to another."""
    accelerator, engine, tp = trainer.accelerator, trainer.deepspeed, trainer.get_tp_size()
    zero_stage, offload = 0, NO_OFFLOAD
    if engine is not None:
        zero_stage = int(engine.zero_optimization_stage())
        offload = OFFLOAD_ALL if engine.zero_offload_param() else OFFLOAD_OPTIMIZER * engine.zero_use_cpu_optimizer()
    elif any(isinstance(module, FSDPModule) for module in trainer.model.modules()):
        plugin = accelerator.state.fsdp_plugin
        zero_stage = 3 if plugin.reshard_after_forward else min(asked.zero_stage, 2)
        offload = OFFLOAD_ALL * (next(trainer.model.parameters()).device.type != accelerator.device.type)
    is_joined = engine or zero_stage or isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    return replace(
        asked,
        tp=tp,
        dp=accelerator.num_processes // tp if is_joined else 1,
        mbs=trainer._train_batch_size,
        zero_stage=zero_stage,
        offload=offload,
        act_ckpt_layers=_checkpointed_layers(trainer.model),
    )


def _checkpointed_layers(model: Any) -> int:
    from transformers.modeling_layers import GradientCheckpointingLayer

    layers = (module for module in model.modules() if isinstance(module, GradientCheckpointingLayer))
    return sum(layer.gradient_checkpointing for layer in layers)


def _pair(tokens: list[int]) -> dict[str, str]:
    prompt, answer = tokens[: max(len(tokens) // 2, 1)], tokens[len(tokens) // 2 :]
    return {"prompt": as_text(prompt), "chosen": f" {as_text(answer)}", "rejected": f" {as_text(answer[::-1])}"}


def _share_of_even_tokens(completion_ids: list[list[int]], **_: object) -> list[float]:
    """A reward that costs nothing to compute. It must vary, or there would be no gradient."""
    return [sum(token % 2 == 0 for token in tokens) / len(tokens) for tokens in completion_ids]
