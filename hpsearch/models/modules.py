"""Says where transformers keeps each part of a model, so that the built-in engine can split, shard and adapt it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Role = Literal[  # of a projection
    "q", "k", "v", "qkv", "out", "gate", "up", "gate_up", "down",
    "q_down", "q_up", "kv_down", "kv_up", "scan_in", "scan_out",
]  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Modules:
    auto_class: str = "AutoModelForCausalLM"
    # If set, the engine runs the unsplit model with transformers' own code, and uses none of the paths below.
    trains_whole: bool = False
    generates_whole: bool = False  # the same for inference only

    # Module paths from the model's root, in execution order. A model may lack some of the paths in a tuple.
    embedding: str
    before_positions: tuple[str, ...] = ()
    positions: str | None = None  # a learned table
    token_types: str | None = None
    after_positions: tuple[str, ...] = ()
    rotary: str | None = None
    stack: str
    before_head: tuple[str, ...]
    head: str = "lm_head"

    # Patterns for the names of a layer's submodules, grouped by their role in tensor parallelism.
    norms: tuple[str, ...]
    blocks: tuple[str, ...]  # these need the whole sequence as their input
    columns: tuple[str, ...]
    rows: tuple[str, ...]
    head_norms: tuple[str, ...] = ()
    to_latents: tuple[str, ...] = ()  # latent attention's down-projections, which every rank holds in full
    latent_columns: tuple[str, ...] = ()  # its up-projections, which are split by head

    # Paths from a layer.
    divided_by_tp: tuple[str, ...] = ()  # attributes that must be divided by TP, such as the number of heads
    experts: str = "mlp"

    lora_targets: Mapping[str, tuple[Role, ...]]  # for each module name that PEFT accepts, the projections that have it
    usual_lora_targets: tuple[str, ...] = ()  # PEFT has defaults for only some model types; empty means PEFT's
