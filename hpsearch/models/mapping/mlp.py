"""Recognises MLPs and mixtures of experts."""

import re

from hpsearch.models.blocks import Experts, Mlp, Router
from hpsearch.models.mapping.site import Found, Site, found

_KINDS = "MLP|Mlp|FeedForward|FFN|Sequential"
_LOOSE = r"^(fc[12]|intermediate\.dense|output\.dense)$"  # for an MLP that is not a separate module
_DOWN = "down_proj|w2|fc2|proj_down"


def mlp(site: Site) -> Found | None:
    is_mlp = re.search(_KINDS, site.module.kind) and not re.search("norm|gate|router", site.module.path)
    matrices = site.all(_LOOSE) if site.is_layer else site.all() if is_mlp else []
    down = site.one(_DOWN) or next(reversed(matrices), None)
    if down is None or down not in matrices or down.outputs != site.hidden:
        return None
    width = down.inputs
    ups = [one for one in matrices if one != down and one.shape in ((width, site.hidden), (2 * width, site.hidden))]
    if (widened := sum(up.outputs for up in ups)) not in (width, 2 * width):
        return None
    block = Mlp(
        length=site.length,
        hidden=site.hidden,
        width=width,
        gated=widened > width,
        activation="relu" if site.setting("relu") else None,
        bias=site.has_bias(down),
        dropout=False,
    )
    return found(block, *ups, down)


def experts(site: Site) -> Found | None:
    if not (routed := site.all(use="experts")):
        return None
    count, hidden = routed[0].outputs, site.hidden
    routers = (one for one in site.all("gate|router") if not re.search("shared|_proj", one.name))
    router = next((one for one in routers if one.inputs == hidden and one.outputs >= count), None)
    if not (router or site.is_layer):  # the router belongs to an enclosing module
        return None
    # Experts that do not work at the hidden size have a projection before them and one after.
    sizes = set.intersection(*(set(weight.shape[1:]) for weight in routed))
    others = [one for one in site.all() if one != router and "shared" not in one.name and hidden not in sizes]
    latent = next((one.outputs for one in others if one.inputs == hidden and one.outputs in sizes), None)
    projections = [one for one in others if one.shape in ((latent, hidden), (hidden, latent))]
    # However the weights are fused or transposed, the smallest is the down projection.
    smallest = min(weight.inputs for weight in routed)
    width, left_over = divmod(smallest, latent or hidden)
    matrices = sum(weight.inputs for weight in routed) / smallest
    if left_over or matrices not in (2, 3):
        return None
    gate = next((one for one in site.all("shared") if one.outputs == 1), None)
    shared = [one for one in site.all("shared") if one != gate]
    block = Experts(
        length=site.length,
        hidden=hidden,
        width=width,
        gated=matrices == 3,
        bias=site.has_bias(routed[0]),
        dropout=False,
        count=count,
        per_token=min(site.setting("per_token") or count, count),
        router=Router(bias=bool(router and site.has_bias(router))),
        shared_width=round(sum(weight.size for weight in shared) / matrices / hidden),
        shared_gate=gate is not None,
        latent=latent,
    )
    return found(block, *routed, router, gate, *shared, *projections)
