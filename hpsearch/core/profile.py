"""A trainer's profile: what it supports, and the implementation details that decide its speed and memory."""

from dataclasses import field
from typing import Literal

import pydantic

from hpsearch.core.hardware import STRICT, Efficiency, NonNegative, Share
from hpsearch.core.units import Precision

Fusion = Literal[
    "rms_norm", "swiglu", "rotary", "softmax", "qkv", "accumulation", "experts", "scan", "quantize", "loss"
]


@pydantic.dataclasses.dataclass(frozen=True, kw_only=True, config=STRICT)
class Profile:
    """The contents of a file in conf/trainer/. The defaults describe the simplest trainer; a file lists the rest."""

    name: str
    frameworks: tuple[str, ...] = ()  # its names in the `framework` column of a layouts file
    since: str = ""  # the earliest value in that file's `version` column that this profile applies to
    # Defaults for the cells that a row of a layouts file leaves empty.
    usual: dict[str, str | int | bool] = field(default_factory=dict, hash=False)
    usual_with_experts: dict[str, str | int | bool] = field(default_factory=dict, hash=False)  # overrides, for MoE
    fitted: bool = False  # the profile has been compared with real GPU runs of the trainer
    traced: bool = False  # its memory has been compared with traces of the trainer

    # What it can run.
    precisions: tuple[Precision, ...] = ("fp32", "fp16", "bf16", "fp8")
    numerics: frozenset[str] = frozenset()  # the fields of core/numerics.py that a user can set for it
    zero_stages: tuple[int, ...] = (0, 1, 2, 3)
    pipeline_zero_stages: tuple[int, ...] = (0, 1, 2, 3)
    context_parallel: bool = True
    expert_parallel: bool = True
    folds_experts: bool = False  # experts may use a smaller TP than attention (ETP)
    flex_dispatchers: bool = False  # DeepEP and HybridEP
    zero_groups: bool = False
    recomputes_modules: bool = False
    splits_backward: bool = False  # separates input gradients from weight gradients, as zero-bubble schedules need
    usual_graphs: Literal["none", "layers", "full"] = "none"  # the kind of CUDA graphs that `auto` tries
    multi_token_prediction: bool = False  # trains the multi-token prediction layers, which transformers leaves out
    copies_kv_heads: bool = True  # accepts a TP that is a multiple of the KV heads
    cuts_stages_by_cost: bool = False  # instead of by the number of layers
    vocab_multiple: pydantic.PositiveInt = 1  # each rank's vocabulary is padded to a multiple of this

    # Its kernels.
    fused: frozenset[Fusion] = frozenset()
    tf32: bool = False  # runs fp32 matmuls on tensor cores, as NVIDIA's containers do by default
    vendor_attention: bool = False  # uses the GPU vendor's attention kernels instead of FlashAttention 2
    attention_on_any_card: bool = False  # without flash attention, falls back to a similar kernel that copies KV heads
    flexible_attention: bool = True  # its flash kernel supports windows, sinks, position bias, caps and narrow values
    routes_own_tokens: bool = False  # each TP rank dispatches its own tokens, which are gathered only at the experts
    pads_samples: bool = True  # pads to the longest sample in a micro-batch, when the lengths are known
    dropout: bool = True  # applies dropout in the families that have it
    keeps_gathered_inputs: bool = True  # under sequence parallelism, instead of gathering them again for backward
    recompute_stops_early: bool = False  # skips a layer's last matmul, whose output no gradient needs
    loss_traffic_bytes: NonNegative = 40  # read and written per logit, forward and backward

    # Its memory, in bytes per logit or per parameter.
    loss_saved_bytes: NonNegative = 4
    loss_peak_bytes: NonNegative = 12
    sharded_loss_peak_bytes: NonNegative = 12
    fp32_gradients: tuple[Precision, ...] = ("fp16", "bf16")  # unquantised precisions that accumulate gradients in fp32
    keeps_logits: bool = False  # keeps all logits in SFT, DPO and GRPO; current TRL computes them tile by tile
    holds_whole_gradients: bool = False  # keeps FSDP's gradients unsharded between micro-batches, as the Trainer does
    gradient_buffers: bool = False  # gradients live in buffers that are never freed
    always_copies_weights: bool = False  # keeps a working copy beside the master weights, even when training in fp32
    optimizer_holds_master_weights: bool = False  # the model is in 16 bits, and the optimizer has an fp32 copy
    widens_sharded_weights: bool = False  # upcasts sharded weights to fp32, even if they were loaded in 16 bits
    spare_bytes: NonNegative = 0  # extra copies of weights or gradients, which ZeRO 1 does not shard
    half_master_weights: bool = False  # under bf16, keeps only the 16 bits that the working copy lacks
    widens_gradients: bool = True  # copies 16-bit gradients to fp32 for the optimizer
    gpipe_when_short: bool = False  # with fewer micro-batches than stages, runs all forward before any backward
    frees_stage_outputs: bool = False  # frees a stage's outputs once they are sent
    # Memory that the allocator reserves beyond the tensors. It releases its cache when the GPU runs short.
    fragmentation: NonNegative = 0.05  # as a fraction of the memory that is allocated and freed within a step
    allocator_cache: NonNegative = 0.1  # as a fraction of the same memory
    allocator_cache_of_state: NonNegative = 0.02  # as a share of weights, gradients and optimizer state

    # Its speed.
    matmul_speed: Efficiency = 1  # as a fraction of the speed of the GPU's best kernels
    attention_speed: Efficiency = 1
    pointwise_speed: Efficiency = 1
    host_us_per_kernel: NonNegative = 10
    host_us_per_collective: NonNegative = 50
    host_us_per_send: NonNegative = 100
    host_us_per_step: NonNegative = 0  # per layer and optimizer step, outside the micro-batches
    host_us_per_expert: NonNegative = 0  # per matmul of each expert, when one call launches them all
    host_us_per_routing: NonNegative = 0  # per pass through an MoE layer, in addition to its kernel launches
    host_share_in_graphs: Share = 0.1  # the fraction of CPU time that remains when a layer's CUDA graph is replayed
    expert_speed: Efficiency = 1  # the speed of grouped matmuls relative to plain ones
    scan_passes: NonNegative = 10  # a fused scan takes as long as moving its output through memory this many times
    optimizer_traffic_bytes: NonNegative = 40
    splits_sends: bool = False  # TP ranks that hold the same activations each send a part
    reduces_in_fp32: bool = False
    network_speed: Efficiency = 1
    tp_overlap: Share = 0  # the fraction of each kind of communication that can overlap with computation
    cp_overlap: Share = 0.8
    pp_overlap: Share = 0
    dp_overlap: Share = 0
    tp_overlap_when_on: Share = 0  # the same fraction with the tp_overlap knob on; 0 if the trainer has no such knob
    dp_overlap_when_on: Share = 0
    ep_overlap_when_on: Share = 0
    dp_overlaps_pipeline: bool = True  # false if a pipeline reduces gradients only after its last backward pass
