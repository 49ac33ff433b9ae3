"""Reads a Megatron-LM log, which lists every argument of the run and then times its steps."""

import re
import statistics
from collections.abc import Mapping
from pathlib import Path

from hpsearch.core.errors import InputError
from hpsearch.core.log import Log, ends_out_of_memory
from hpsearch.core.steady_state import steady

START = "-- arguments --"
_ARGUMENT = re.compile(r"(?<!\S)(\w+) \.{3,} (.*?)\s*$")
_STEP = re.compile(r"iteration +\d+/.*time per iteration \(ms\): (\d[\d.]*).*global batch size: +(\d+)")
_SKIPPED = re.compile(r"skipped iterations: +[1-9]")
_MEMORY = re.compile(r"\| max allocated: (\d[\d.]*)")
_VOCABULARY = re.compile(r"padded vocab \(size: (\d+)\)")
# The arguments that describe a job, and that are printed under the names of their flags.
_PLAIN = """
num_layers hidden_size ffn_hidden_size num_attention_heads kv_channels group_query_attention seq_length
max_position_embeddings position_embedding_type rotary_base normalization swiglu squared_relu quick_geglu add_qkv_bias
qk_layernorm untie_embeddings_and_output_weights hidden_dropout attention_dropout bf16 fp16 transformer_impl optimizer
micro_batch_size global_batch_size tensor_model_parallel_size pipeline_model_parallel_size context_parallel_size
sequence_parallel use_distributed_optimizer overlap_grad_reduce overlap_param_gather tp_comm_overlap use_megatron_fsdp
recompute_granularity recompute_method recompute_num_layers pipeline_model_parallel_layout grad_reduce_in_bf16
decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers account_for_embedding_in_pipeline_split
account_for_loss_in_pipeline_split use_precision_aware_optimizer num_experts multi_latent_attention mtp_num_layers
hybrid_layer_pattern hybrid_override_pattern experimental_attention_variant optimizer_cpu_offload train_iters
cross_entropy_loss_fusion fp8_param_gather load save ckpt_format dist_ckpt_optim_fully_reshardable
"""
# These are always printed, but mean something only when the argument that is their key is set.
_DEPENDENT = {
    "num_experts": "expert_model_parallel_size expert_tensor_parallel_size moe_ffn_hidden_size moe_router_topk "
    "moe_layer_freq moe_shared_expert_intermediate_size moe_router_num_groups moe_router_group_topk moe_grouped_gemm "
    "moe_token_dispatcher_type moe_permute_fusion moe_expert_capacity_factor overlap_moe_expert_parallel_comm "
    "moe_router_force_load_balancing moe_flex_dispatcher_backend",
    "multi_latent_attention": "q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim",
    "group_query_attention": "num_query_groups",
    "fp8": "fp8_recipe",
    "use_megatron_fsdp": "data_parallel_sharding_strategy",
    "use_precision_aware_optimizer": "main_grads_dtype exp_avg_dtype exp_avg_sq_dtype",
    "cuda_graph_impl": "cuda_graph_impl cuda_graph_scope cuda_graph_modules",
}
_RENAMED = {"fp8": "fp8-format", "fp4": "fp4-format"}
_TYPES = {"torch.bfloat16": "bf16", "torch.float32": "fp32", "torch.float16": "fp16"}
_OFF = ("None", "False", "none", "[]")


def read_log(path: Path, lines: list[str]) -> Log:
    """Reads the last run in the log."""
    start = next((at for at in reversed(range(len(lines))) if START in lines[at]), None)
    lines = lines[start:] if start is not None else []
    printed = {match[1]: match[2] for line in reversed(lines) if " ..." in line and (match := _ARGUMENT.search(line))}
    if not (printed.get("world_size", "").isdecimal() and "micro_batch_size" in printed):
        raise InputError(
            f"from_log={path} lacks the list of arguments with which a log of Megatron-LM starts. Give the whole log "
            "of the first rank, or of the job."
        )
    steps = [(at, match) for at, line in enumerate(lines) if "(ms)" in line and (match := _STEP.search(line))]
    whole = [(at, match) for at, match in steps[1:] if match[2] == printed.get("global_batch_size", match[2])]
    times = [float(match[1]) / 1000 for at, match in whole if not _SKIPPED.search(lines[at])]
    times = steady(times) if times else []
    text = "\n".join(lines)
    vocabulary = _VOCABULARY.search(text)
    return Log(
        path=path,
        options=_options(printed),
        world_size=int(printed["world_size"]),
        vocab_size=int(vocabulary[1]) if vocabulary else None,
        seconds=statistics.fmean(times) if times else None,
        steps=len(times),
        allocated_bytes=max(map(float, _MEMORY.findall(text)), default=0) * 2**20 or None,
        ran_out_of_memory=ends_out_of_memory(lines[steps[-1][0] if steps else 0 :]),
    )


def _options(printed: Mapping[str, str]) -> dict[str, str]:
    on = {name: value for name, value in printed.items() if value not in _OFF}
    names = [*_PLAIN.split(), *_RENAMED, *(name for key in _DEPENDENT if key in on for name in _DEPENDENT[key].split())]
    names += ["recompute_modules"] * (on.get("recompute_granularity") == "selective")
    options = {_RENAMED.get(name, name.replace("_", "-")): _as_typed(on[name]) for name in names if name in on}
    if printed.get("add_bias_linear") == "False":
        options["disable-bias-linear"] = ""
    if "virtual_pipeline_model_parallel_size" in on and "pipeline_model_parallel_layout" not in on:
        options["num-virtual-stages-per-pipeline-rank"] = on["virtual_pipeline_model_parallel_size"]
    return options


def _as_typed(value: str) -> str:
    if marks := re.fullmatch(r"\[((?:0, )+)(1(?:, 1)*)\]", value):  # dense layers, and then those with experts
        return f"([0]*{marks[1].count('0')}+[1]*{marks[2].count('1')})"
    if value.startswith("[<"):  # a list of enum members
        return " ".join(re.findall(r"\.(\w+):", value))
    if value.startswith("['"):
        return " ".join(re.findall(r"'(\w+)'", value))
    return "" if value == "True" else _TYPES.get(value, value)
