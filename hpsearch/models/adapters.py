"""Finds the projections of a layer that LoRA adapts, from their module names in transformers."""

from collections.abc import Collection
from typing import NamedTuple, get_args

from hpsearch.core.model import Layer, Model
from hpsearch.models.blocks import Attention, Block, Experts, LatentAttention, Mlp, Recurrent
from hpsearch.models.modules import Role
from hpsearch.models.transformer import shape_of

_Sizes = dict[Role, tuple[int, int]]  # the inputs and outputs of each projection

_USUAL: tuple[Role, ...] = ("q", "v", "q_up", "kv_up")  # PEFT's usual targets, and their equivalents in MLA
_OF_AN_MLP: tuple[Role, ...] = ("gate", "up", "gate_up", "down")


class Projection(NamedTuple):
    block: Block
    role: Role
    inputs: int
    outputs: int


def target_names(model: Model) -> tuple[str, ...]:
    has_mlp = any(isinstance(block, Mlp) and _matrices(block) for block in model.layer_blocks)
    targets = shape_of(model).modules.lora_targets
    return ("all-linear", *(name for name, roles in targets.items() if has_mlp or not set(roles) & {*_OF_AN_MLP}))


def adapted(model: Model, layer: Layer, targets: tuple[str, ...]) -> list[Projection]:
    modules = shape_of(model).modules
    known, targets = modules.lora_targets, targets or modules.usual_lora_targets
    if "all-linear" in targets:
        absent = ("q", "k", "v", "gate", "up") if ("gate_up",) in known.values() else ("qkv", "gate_up")
        return projections(layer, [role for role in get_args(Role) if role not in absent])
    is_known = any(name in known for name in targets)
    return projections(layer, [role for name in targets for role in known.get(name, ())] if is_known else _USUAL)


def projections(layer: Layer, roles: Collection[Role]) -> list[Projection]:
    return [
        Projection(block, role, *size) for block in layer for role, size in _matrices(block).items() if role in roles
    ]


def _matrices(block: Block | None) -> _Sizes:
    match block:
        case LatentAttention(hidden=hidden, heads=heads, query_rank=rank):
            width = heads * block.head_dim
            query: _Sizes = {"q_down": (hidden, rank), "q_up": (rank, width)} if rank else {"q": (hidden, width)}
            return {
                **query,
                "kv_down": (hidden, block.kv_rank + block.rotary_dim),
                "kv_up": (block.kv_rank, heads * (block.head_dim - block.rotary_dim + block.value_dim)),
                "out": (heads * block.value_dim, hidden),
            }
        case Attention(hidden=hidden):
            width, key = block.heads * block.head_dim, (hidden, block.kv_heads * block.head_dim)
            gated = width * (1 + block.output_gate)
            fused = (hidden, gated + 2 * key[1])
            return {"q": (hidden, gated), "k": key, "v": key, "out": (width, hidden), "qkv": fused}
        case Recurrent(hidden=hidden):
            return {"scan_in": (hidden, block.projected_width), "scan_out": (block.inner_width, hidden)}
        case Experts():  # routed experts are not separate modules, so LoRA adapts only the shared expert
            return _matrices(block.shared)
        case Mlp(hidden=hidden, width=width):
            up, down = (hidden, width), (width, hidden)
            gates: _Sizes = {"gate": up, "gate_up": (hidden, 2 * width)}
            return {"up": up, "down": down, **(gates if block.gated else {})}
    return {}
