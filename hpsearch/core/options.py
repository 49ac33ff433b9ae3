"""The values of the knobs that take words. Layouts store a value's index in its table, so only append to a table."""

# These are Megatron's names. A set of them is stored as a bit mask.
RECOMPUTE_MODULES = ("core_attn", "layernorm", "moe_act", "mla_up_proj", "mlp", "moe", "shared_experts")
CORE_ATTN, LAYERNORM, MOE_ACT, MLA_UP_PROJ, MLP, MOE, SHARED_EXPERTS = (1 << at for at in range(7))

DISPATCHERS = ("alltoall", "deepep", "hybridep")
ALLTOALL, DEEPEP, HYBRIDEP = range(3)

# Each captures more than the one before: the routers, then a whole layer except its experts, then the whole step.
CUDA_GRAPHS = ("none", "router", "layers", "full")
NO_GRAPHS, ROUTER_GRAPHS, LAYER_GRAPHS, FULL_GRAPH = range(4)

SCHEDULES = ("1f1b", "zero_bubble", "zbv", "dualpipev")
ONE_F_ONE_B, ZERO_BUBBLE, ZBV, DUALPIPEV = range(4)

SWITCH = ("false", "true")
