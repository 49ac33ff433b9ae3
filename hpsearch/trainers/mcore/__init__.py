"""What Megatron-LM, NeMo and Megatron-Bridge have in common, since all three are built on megatron-core."""

from hpsearch.trainers.mcore.features import features
from hpsearch.trainers.mcore.gaps import departures, gaps, is_built_by_bridge, is_described, no_settings_for, or_bridge
from hpsearch.trainers.mcore.layouts import (
    cp_comm_type,
    lacks,
    lacks_sharded_optimizer,
    padded_vocabulary,
    padding_warnings,
    shards_optimizer,
    stage_layout,
    stage_pattern,
)
from hpsearch.trainers.mcore.parts import blocks_of, is_hybrid, kind_of

__all__ = [
    "blocks_of",
    "cp_comm_type",
    "departures",
    "features",
    "gaps",
    "is_built_by_bridge",
    "is_described",
    "is_hybrid",
    "kind_of",
    "lacks",
    "lacks_sharded_optimizer",
    "no_settings_for",
    "or_bridge",
    "padded_vocabulary",
    "padding_warnings",
    "shards_optimizer",
    "stage_layout",
    "stage_pattern",
]
