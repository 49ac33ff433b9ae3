"""The limits that an fp8 scaling recipe puts on a layout."""

from hpsearch.core.options import LAYERNORM, MOE_ACT


def not_recomputable(fp8_recipe: str | None) -> int:
    """Returns the modules that cannot be recomputed under a recipe, as bits of `Layout.recompute`.

    Delayed scaling keeps a history of scales, which a second forward pass through these modules would disturb.
    """
    return LAYERNORM | MOE_ACT if fp8_recipe == "delayed" else 0
