"""Reads the model and the layout from a Megatron-LM command."""

import re
from collections.abc import Mapping
from typing import Any

from hpsearch.core.errors import InputError
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.units import Precision
from hpsearch.cost.stages import split_layers
from hpsearch.trainers.megatron.options import Options
from hpsearch.trainers.merging import matches

_OTHER_MODELS = (
    "hybrid-(layer|override)-pattern|experimental-attention-variant|quick-geglu|squared-relu|moe-latent-size"
    "|attention-output-gate|(en|de)coder-(num-layers|seq-length)|bert-no-binary-head|window-attn-skip-freq"
)
_NOT_MODELLED = (
    "cpu-offloading.*|optimizer-cpu-offload|fine-grained-activation-offloading|use-torch-fsdp2|no-.*-fusion"
    "|cross-entropy-loss-fusion|fp[48]-param-gather|first-last-layers-bf16|defer-embedding-wgrad-compute"
    "|distribute-saved-activations|reset-attention-mask|rampup-batch-size|step-batch-size-schedule|optimizer (?!adam).*"
    "|transformer-impl local|attention-backend (unfused|local)|moe-token-dispatcher-type allgather|spec|sft"
    "|moe-shared-expert-overlap|use-legacy-models|empty-unused-memory-level|cp-comm-type (?!p2p$).*"
    "|no-overlap-p2p-communication|deterministic-mode|window-size"
)
_VOCABULARIES = {"GPT2BPETokenizer": 50257, "Llama2Tokenizer": 32000}
_STAGE = re.compile(r"\(([^()]*)\)\*(\d{1,4})|(\w)\*(\d{1,4})")


def number(theirs: Options, name: str, default: int | None = None) -> int:
    if name not in theirs and default is not None:
        return default
    if not (text := theirs.get(name, "")).isdecimal():
        raise InputError(
            f"--{name} must be a whole number, and is {text!r}" if name in theirs else f"it has no --{name}"
        )
    return int(text)


def implied(theirs: Options) -> dict[str, str]:
    """Returns Megatron's defaults for the options that our launch files state explicitly."""
    hidden = number(theirs, "hidden-size", 0)
    ffn = theirs.get("ffn-hidden-size") or str(int(8 * hidden / 3 / 64) * 64 if "swiglu" in theirs else 4 * hidden)
    return {
        **{f"{axis}-parallel-size": "1" for axis in ("tensor-model", "pipeline-model", "context", "expert-model")},
        "ffn-hidden-size": ffn,
        "moe-ffn-hidden-size": ffn,
        "moe-router-topk": "2",
    }


def vocabulary(theirs: Options) -> int | None:
    if theirs.get("vocab-size", "").isdecimal():
        return int(theirs["vocab-size"])
    return _VOCABULARIES.get(theirs.get("tokenizer-type", "GPT2BPETokenizer" * ("merge-file" in theirs)))


def model_config(options: Options, vocab_size: int) -> dict[str, Any]:
    """Returns the model as the config.json of the family that has the same blocks."""
    if other := next((name for name, text in options.items() if matches(_OTHER_MODELS, name, text)), None):
        raise InputError(f"a model with --{other} cannot be read from its flags. Name it with model= or search_config=")
    theirs = implied(options) | dict(options)
    hidden, heads, layers = (number(theirs, name) for name in ("hidden-size", "num-attention-heads", "num-layers"))
    positions = number(theirs, "max-position-embeddings", number(theirs, "seq-length"))
    shared = {"vocab_size": vocab_size, "tie_word_embeddings": "untie-embeddings-and-output-weights" not in theirs}
    config = shared | {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": number(theirs, "ffn-hidden-size"),
        "num_attention_heads": heads,
        "max_position_embeddings": positions,
    }
    is_rotary = theirs.get("position-embedding-type") in ("rope", "yarn") or "use-rotary-position-embeddings" in theirs
    if "swiglu" in theirs:
        return config | _like_llama(theirs, heads)
    if theirs.keys() & {"num-experts", "group-query-attention", "multi-latent-attention"}:
        raise InputError("this model has blocks of no known family. Name it with model= or search_config=")
    if is_rotary:
        return config | {"model_type": "gpt_neox", "use_parallel_residual": False, "rotary_pct": 1}
    sizes = {"n_layer": layers, "n_embd": hidden, "n_head": heads, "n_inner": config["intermediate_size"]}
    return shared | sizes | {"model_type": "gpt2", "n_positions": positions}


def _like_llama(theirs: Options, heads: int) -> dict[str, Any]:
    has_bias, experts = "disable-bias-linear" not in theirs, number(theirs, "num-experts", 0)
    config: dict[str, Any] = {
        "num_key_value_heads": number(theirs, "num-query-groups", 1) if "group-query-attention" in theirs else heads,
        "head_dim": number(theirs, "kv-channels", number(theirs, "hidden-size") // (heads or 1)),
        "rope_theta": theirs.get("rotary-base"),
        "sliding_window": None,
    }
    if not experts and "multi-latent-attention" not in theirs:
        family = "qwen3" if "qk-layernorm" in theirs else "qwen2" if "add-qkv-bias" in theirs else "llama"
        return config | {"model_type": family, "attention_bias": has_bias, "mlp_bias": has_bias}
    width, shared = number(theirs, "moe-ffn-hidden-size"), number(theirs, "moe-shared-expert-intermediate-size", 0)
    dense_first = re.match(r"\(?\[0\](?:\*(\d+))?\+", theirs.get("moe-layer-freq", "").replace(" ", ""))
    if theirs.get("moe-layer-freq", "1") != "1" and not dense_first:
        raise InputError("this --moe-layer-freq cannot be read. Name the model with model= or search_config=")
    config |= {"num_experts_per_tok": number(theirs, "moe-router-topk"), "moe_intermediate_size": width}
    if not (shared or dense_first or "multi-latent-attention" in theirs):
        if "qk-layernorm" in theirs:
            return config | {"model_type": "qwen3_moe", "num_experts": experts}
        return config | {"model_type": "mixtral", "num_local_experts": experts, "intermediate_size": width}
    config |= {
        "n_routed_experts": experts,
        "n_shared_experts": round(shared / width),
        "first_k_dense_replace": int(dense_first[1] or 1) if dense_first else 0,
        "num_nextn_predict_layers": number(theirs, "mtp-num-layers", 0),
        "n_group": number(theirs, "moe-router-num-groups", 1),
        "topk_group": number(theirs, "moe-router-group-topk", 1),
    }
    if not experts:  # latent attention has no dense family, so all layers come before the first with experts
        config |= {
            "n_routed_experts": 1,
            "num_experts_per_tok": 1,
            "first_k_dense_replace": number(theirs, "num-layers"),
        }
    if "multi-latent-attention" not in theirs:
        attention = {"use_qk_norm": "qk-layernorm" in theirs, "attention_bias": "add-qkv-bias" in theirs}
        return config | attention | {"model_type": "glm4_moe", "partial_rotary_factor": 1}
    return config | {
        "model_type": "deepseek_v3",
        "q_lora_rank": number(theirs, "q-lora-rank", 0) or None,
        "kv_lora_rank": number(theirs, "kv-lora-rank", 32),
        "qk_nope_head_dim": number(theirs, "qk-head-dim", 128),
        "qk_rope_head_dim": number(theirs, "qk-pos-emb-head-dim", 64),
        "v_head_dim": number(theirs, "v-head-dim", 128),
    }


def global_batch(theirs: Options, gpus: int) -> int:
    replica = _degrees(theirs)
    replicas = max(gpus // (replica["tp"] * replica["pp"] * replica["cp"]), 1)
    return number(theirs, "global-batch-size", number(theirs, "micro-batch-size") * replicas)


def precision(theirs: Options) -> Precision:
    return "bf16" if "bf16" in theirs else "fp16" if "fp16" in theirs else "fp32"


def layout_of(job: Job, theirs: Options, tuned: Mapping[str, int]) -> Layout:
    """Returns the command's layout. `tuned` holds the knobs that its speed-ups set."""
    degrees = _degrees(theirs)
    stages = _stage_layers(theirs, job.model.total_layers, degrees["pp"])
    is_full = theirs.get("recompute-granularity") == "full" or "checkpoint-activations" in theirs
    counted = number(theirs, "recompute-num-layers", 0) if theirs.get("recompute-method") == "block" else max(stages)
    dp = job.hardware.world_size // (degrees["tp"] * degrees["pp"] * degrees["cp"])
    has_replicas, etp = dp * degrees["cp"] > 1, tuned.get("etp", 0)
    layout = Layout(
        dp=dp,
        vp=len(stages) // degrees["pp"],
        mbs=number(theirs, "micro-batch-size"),
        act_ckpt_layers=min(counted, max(stages)) * is_full,
        zero_stage=int("use-distributed-optimizer" in theirs and has_replicas),
        dp_overlap=int("overlap-grad-reduce" in theirs and has_replicas),
        sequence_parallel="sequence-parallel" in theirs and degrees["tp"] > 1,
        stage_layers=stages,
    )
    return layout.but(**degrees, **{**tuned, "etp": etp * (etp != degrees["tp"])})


def not_modelled(theirs: Options) -> list[str]:
    """Returns the options that affect speed or memory, but that predictions ignore."""
    return [f"--{name} {text}".strip() for name, text in theirs.items() if matches(_NOT_MODELLED, name, text)]


def checkpoint_warnings(theirs: Options, before: Layout, after: Layout) -> list[str]:
    """Warns where the new layout may not load the checkpoints of a job that saves or loads them."""
    is_resharded = any(getattr(before, name) != getattr(after, name) for name in ("tp", "pp", "vp", "ep", "expert_tp"))
    if not theirs.keys() & {"load", "save", "pretrained-checkpoint"}:
        return []
    if is_resharded and theirs.get("ckpt-format") == "torch":
        return [
            "a checkpoint in the format torch loads only in the layout that saved it. Convert yours first, by running "
            "your old script once with --ckpt-convert-format torch_dist --ckpt-convert-save FOLDER."
        ]
    if bool(before.zero_stage) != bool(after.zero_stage):
        return [
            "this layout shards the optimizer differently from yours, so it may not load the optimizer's state from "
            "your checkpoints. --no-load-optim loads the weights alone."
        ]
    if is_resharded and "use-distributed-optimizer" in theirs and "dist-ckpt-optim-fully-reshardable" not in theirs:
        return [
            "the sharded optimizer's state in your checkpoints loads only under the same model parallelism. Before you "
            "switch, have your old script save once with --dist-ckpt-optim-fully-reshardable."
        ]
    return []


def _degrees(theirs: Options) -> dict[str, int]:
    names = {"tp": "tensor-model", "pp": "pipeline-model", "cp": "context", "ep": "expert-model"}
    return {knob: number(theirs, f"{name}-parallel-size", 1) or 1 for knob, name in names.items()}


def _stage_layers(theirs: Options, layers: int, pp: int) -> tuple[int, ...]:
    if spelled := theirs.get("pipeline-model-parallel-layout"):
        for _ in range(2):  # a repeated group may hold repeated letters
            spelled = _STAGE.sub(lambda match: (match[1] or match[3] or "") * int(match[2] or match[4]), spelled)
        return tuple(stage.count("t") for stage in spelled.split("|"))
    first, last = (f"account-for-{end}-in-pipeline-split" in theirs for end in ("embedding", "loss"))
    vp = number(theirs, "num-virtual-stages-per-pipeline-rank", 1) or 1
    if each := number(theirs, "num-layers-per-virtual-pipeline-stage", 0):
        vp = max((layers + first + last) // (pp * each), 1)
    vp = vp if pp > 1 else 1
    ends = {at: number(theirs, f"decoder-{end}-pipeline-num-layers", 0) for at, end in ((0, "first"), (pp - 1, "last"))}
    if ends := {at: count for at, count in ends.items() if count and pp > 1}:
        middle = (layers - sum(ends.values())) // max(pp - len(ends), 1)
        return tuple(ends.get(stage, middle) // vp for stage in range(pp)) * vp
    chunks = list(split_layers(layers + first + last, pp * vp))
    chunks[0] -= first
    chunks[-1] -= last
    return tuple(chunks)
