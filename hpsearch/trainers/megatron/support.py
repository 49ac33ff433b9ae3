"""Which releases of Megatron-LM can build a model, and in which layouts."""

from collections.abc import Sequence
from functools import lru_cache

from hpsearch.core.layout import Layout
from hpsearch.core.model import Model
from hpsearch.core.recipe import Version
from hpsearch.models.blocks import LatentAttention
from hpsearch.trainers import mcore
from hpsearch.trainers.megatron.flags import left_out
from hpsearch.trainers.megatron.program import RELEASES

_16, _17, _18, _19, *_ = RELEASES.known
_STAGED_PATTERN = "a pattern of layers with pipeline stages in it"


@lru_cache(maxsize=64)
def release_for(model: Model, stated: Version | None) -> Version:
    """Returns the user's release, unless it is unknown or lacks a feature. Then returns the oldest that fits best."""
    nearest = _nearest(model)[0]
    return stated if stated and len(gaps(model, stated)) <= len(gaps(model, nearest)) else nearest


def gaps(model: Model, release: Version) -> list[str]:
    """Returns the parts of the model that this release lacks. Each completes "there is no setting for ..."."""
    blocks, found = mcore.blocks_of(model), list(mcore.gaps(model))
    if model.inspected:
        return found
    if mcore.is_hybrid(model) and release == _16:
        found.append(_STAGED_PATTERN)
    if blocks.linear and model.prediction and release == _19:
        found.append("multi-token prediction beside Gated DeltaNet")
    if isinstance(blocks.attention, LatentAttention) and not blocks.attention.query_rank and release >= _19:
        found.append("latent attention whose queries have neither a latent nor a norm")
    return found


def lacks_model(model: Model, stated: Version | None, has_command: bool) -> str | None:
    """The user's command can bring custom layers, but hpsearch must always be able to set the stages."""
    missing = gaps(model, release := stated or release_for(model, None))
    if not missing or (has_command and _STAGED_PATTERN not in missing):
        return None
    lack = mcore.no_settings_for(model, missing)
    if able := [one for one in RELEASES.known if not gaps(model, one)]:
        return f"{lack} in megatron-core {release}. Use {_listed(able)}, and state it in engine.version"
    fix = "so it needs custom layers: give your command, with the --spec that loads them, as production.command"
    return f"{lack}, {fix}{mcore.or_bridge(model)}"


def warnings(model: Model, stated: Version | None) -> list[str]:
    said, nearest = left_out(model, stated or release_for(model, None)), _nearest(model)
    if not stated and nearest != list(RELEASES.known):
        said.append(
            f"this model's flags are for megatron-core {_listed(nearest)}. State your release in engine.version."
        )
    return said


def lacks(model: Model, layout: Layout, stated: Version | None) -> str | None:
    blocks, release = mcore.blocks_of(model), release_for(model, stated)
    if blocks.linear and layout.cp > 1 and release < _18:
        return f"has no CP for Gated DeltaNet before megatron-core {_18}"
    if blocks.attention.output_gate and layout.tp > model.num_kv_heads and release < _17:
        return f"cannot copy the KV heads of gated attention over TP before megatron-core {_17}"
    if mcore.is_hybrid(model) and layout.act_ckpt_layers and release < _18:
        return f"recomputes no layers of a hybrid before megatron-core {_18}"
    if mcore.is_hybrid(model) and layout.vp > 1 and release == _18:
        return f"has no virtual stages for a hybrid in megatron-core {_18}"
    return None


def _nearest(model: Model) -> list[Version]:
    # A hybrid's script had another name until 0.18.
    releases = [one for one in RELEASES.known if one >= _18 or not mcore.is_hybrid(model)]
    distances = {one: (len(gaps(model, one)), len(left_out(model, one))) for one in releases}
    return [one for one, distance in distances.items() if distance == min(distances.values())]


def _listed(releases: Sequence[Version]) -> str:
    *others, last = map(str, releases)
    return f"{', '.join(others)} or {last}" if others else last
