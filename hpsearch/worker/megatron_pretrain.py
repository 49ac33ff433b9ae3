"""Pretrains a GPT or a hybrid with megatron-core 0.17 or later, whose wheels have the training loop but no script.

hpsearch writes this file beside megatron.sh. It takes Megatron-LM's arguments, and needs nothing of hpsearch.
For fine-tuning or packed sequences, use pretrain_gpt.py from a checkout of Megatron-LM.
"""

# mypy: disable-error-code="import-untyped, import-not-found"

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.datasets import utils as dataset_utils
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig, MockGPTDataset
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.models.gpt import experimental_attention_variant_module_specs as variant_specs
from megatron.core.package_info import MAJOR, MINOR
from megatron.core.utils import get_attr_wrapped_model, get_batch_on_this_cp_rank
from megatron.training import argument_utils, arguments, get_args, get_tokenizer, global_vars, pretrain
from megatron.training.utils import get_blend_and_blend_per_split, is_first_or_last_pipeline_stage

VERSION = (MAJOR, MINOR)
INPUTS = ("tokens", "position_ids", "attention_mask", "labels", "loss_mask")
NEED_A_CHECKOUT = (
    *(
        "sft",
        "fim_data",
        "spec",
        "use_varlen_dataset",
        "sequence_packing_scheduler",
        "dataloader_inter_document_masking",
    ),
    *("hybrid_context_parallel", "dynamic_context_parallel", "check_for_spiky_loss"),
)


def datasets(sizes: list[int], vp_stage: int | None = None) -> Any:
    """Builds the data sets.

    Every rank of the first and last stage reads its replica's samples, so TP needs no broadcast.
    """
    args = get_args()
    if unsupported := [name for name in NEED_A_CHECKOUT if getattr(args, name, None)]:
        raise ValueError(f"--{unsupported[0].replace('_', '-')} needs a checkout of Megatron-LM: set engine.path.")
    blend, blend_per_split = get_blend_and_blend_per_split(args)
    if not (args.mock_data or blend or blend_per_split):
        raise ValueError("There is no data to train on: add --data-path, or --mock-data.")
    config = GPTDatasetConfig(
        random_seed=args.seed,
        sequence_length=args.seq_length,
        blend=blend,
        blend_per_split=blend_per_split,
        split=args.split,
        multiple_validation_sets=args.multiple_validation_sets,
        full_validation=args.full_validation,
        path_to_cache=args.data_cache_path,
        object_storage_cache_path=args.object_storage_cache_path,
        mmap_bin_files=args.mmap_bin_files,
        num_dataset_builder_threads=args.num_dataset_builder_threads,
        mid_level_dataset_surplus=args.mid_level_dataset_surplus,
        allow_ambiguous_pad_tokens=args.allow_ambiguous_pad_tokens,
        tokenizer=get_tokenizer(),
        reset_position_ids=args.reset_position_ids,
        reset_attention_mask=args.reset_attention_mask,
        eod_mask_loss=args.eod_mask_loss,
        create_attention_mask=args.create_attention_mask_in_dataloader,
    )
    kind = MockGPTDataset if args.mock_data else GPTDataset
    reads_here = partial(is_first_or_last_pipeline_stage, vp_stage)
    return BlendedMegatronDatasetBuilder(kind, sizes, reads_here, config).build()


def next_batch(samples: Iterator[dict[str, torch.Tensor]], vp_stage: int | None) -> dict[str, Any]:
    if not is_first_or_last_pipeline_stage(vp_stage):
        return dict.fromkeys(INPUTS)
    loaded = next(samples)
    batch = {name: loaded[name].cuda(non_blocking=True) if name in loaded else None for name in INPUTS}
    is_dynamic = [False] if VERSION >= (0, 18) else []
    ours: dict[str, Any] = get_batch_on_this_cp_rank(batch, *is_dynamic, parallel_state.get_context_parallel_group())
    return ours


def forward_step(samples: Any, model: Any, return_schedule_plan: bool = False) -> tuple[Any, Callable[..., Any]]:
    batch = next_batch(samples, get_attr_wrapped_model(model, "vp_stage"))
    run = model.build_schedule_plan if return_schedule_plan else model
    targets = {name: batch[name] for name in ("labels", "loss_mask")}  # multi-token prediction masks its own loss
    output = run(batch["tokens"], batch["position_ids"], batch["attention_mask"], **targets)
    return output, partial(summed_loss, batch["loss_mask"])


def summed_loss(mask: torch.Tensor, losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, dict[str, torch.Tensor]]:
    """Returns the summed loss, which Megatron divides by the number of tokens."""
    total, tokens = (losses.float() * mask).sum(), mask.sum().int()
    return total, tokens, {"lm loss": torch.stack([total.detach(), tokens])}


def build_model(config: Any = None, vp_stage: int | None = None, **place: Any) -> Any:
    """Builds the model for releases before 0.19. Later ones build it themselves."""
    args = get_args()
    config = config or arguments.core_transformer_config_from_args(args)
    common = {
        "config": config,
        "vocab_size": args.padded_vocab_size,
        "max_sequence_length": args.max_position_embeddings,
        "fp16_lm_cross_entropy": args.fp16_lm_cross_entropy,
        "share_embeddings_and_output_weights": not args.untie_embeddings_and_output_weights,
        "position_embedding_type": args.position_embedding_type,
        "rotary_percent": args.rotary_percent,
        "rotary_base": args.rotary_base,
        "seq_len_interpolation_factor": args.rotary_seq_len_interpolation_factor,
        "vp_stage": vp_stage,
        **place,
    }
    if args.hybrid_layer_pattern:
        from megatron.core.models.mamba import MambaModel, mamba_layer_specs

        spec = mamba_layer_specs.mamba_stack_spec
        return MambaModel(mamba_stack_spec=spec, hybrid_layer_pattern=args.hybrid_layer_pattern, **common)
    scaling = {"rope_scaling": args.use_rope_scaling, "rope_scaling_factor": args.rope_scaling_factor}
    return GPTModel(**layer_specs(args, config, vp_stage), **scaling, **common)


def layer_specs(args: Namespace, config: Any, vp_stage: int | None) -> dict[str, Any]:
    """Multi-token prediction copies the model's last layer, which may lie on an earlier stage."""
    with_engine = args.transformer_impl == "transformer_engine"
    options = config, with_engine, args.normalization, args.qk_l2_norm
    if args.experimental_attention_variant:
        own = variant_specs.get_transformer_block_with_experimental_attention_variant_spec(config, vp_stage)
    else:
        own = gpt_layer_specs.get_gpt_decoder_block_spec(*options, vp_stage=vp_stage)
    if not args.mtp_num_layers:
        return {"transformer_layer_spec": own}
    last = gpt_layer_specs.get_gpt_decoder_layer_specs(*options)[-1]
    further = gpt_layer_specs.get_gpt_mtp_block_spec(config, last, with_engine, vp_stage)
    return {"transformer_layer_spec": own, "mtp_block_spec": further}


def model_config(args: Namespace) -> Any:
    if args.hybrid_layer_pattern:
        return argument_utils.hybrid_config_from_args(args)
    model = argument_utils.gpt_config_from_args(args)
    model.rope_scaling_factor = args.rope_scaling_factor  # 0.19 does not pass this on
    return model


def run_config(args: Namespace) -> Any:
    model = model_config(args) if VERSION >= (0, 19) else None
    config = argument_utils.pretrain_cfg_container_from_args(args, model)
    if VERSION >= (0, 20):
        global_vars.set_run_config(config)
    if VERSION == (0, 20):
        global_vars.initialize_runtime_services(args, training=True)
        argument_utils.resolve_tokenizer_vocab_size(config, args.padded_vocab_size)
    return config


def main() -> None:
    if not Path(dataset_utils.__file__).with_name("Makefile").exists():
        dataset_utils.compile_helpers = lambda: None  # a wheel ships them compiled, and running make in it would fail
    vars(datasets)["is_distributed"] = True  # so that it is called on every rank
    parts = {
        "train_valid_test_dataset_provider": datasets,
        "model_provider": build_model if VERSION < (0, 19) else None,
        "model_type": ModelType.encoder_or_decoder,
        "forward_step_func": forward_step,
    }
    if VERSION >= (0, 18):
        parts["cfg_container"] = run_config(arguments.parse_and_validate_args())
    pretrain(**parts)


if __name__ == "__main__":
    main()
