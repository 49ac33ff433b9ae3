"""Recognises recurrent blocks. They all have a decay named A_log, and a short convolution."""

from hpsearch.models.blocks import GatedDeltaNet, Mamba2
from hpsearch.models.mapping.blocks import Approximated
from hpsearch.models.mapping.site import Found, Site, found

_USUAL_HEAD_DIM = 64
_USUAL_CHUNK = 64


def recurrent(site: Site) -> Found | None:
    decay, output = site.one("A_log", "other"), site.one("out_proj|o_proj")
    convolutions = site.all(use="convolution")
    if not (decay and output and convolutions):
        return None
    inner, convolved = output.inputs, sum(convolution.outputs for convolution in convolutions)
    heads = decay.size if decay.size < inner else max(inner // _USUAL_HEAD_DIM, 1)  # Mamba-1 has no heads
    state = site.setting("state_dim")
    kind = Mamba2 if state else GatedDeltaNet
    state = state or site.setting("key_dim") or inner // heads
    like = kind(
        length=site.length,
        hidden=site.hidden,
        heads=heads,
        head_dim=inner // heads,
        groups=max((convolved - inner) // (2 * state), 1),
        state_dim=state,
        conv_kernel=convolutions[0].inputs,
        conv_bias=site.has_bias(convolutions[0]),
        scan_chunk=site.setting("scan_chunk") or _USUAL_CHUNK,
        bias=site.has_bias(output),
        dropout=False,
    )
    matrices = site.all()
    is_exact = sum(matrix.size for matrix in matrices) == site.hidden * (like.projected_width + inner)
    shapes = tuple((matrix.outputs, matrix.inputs) for matrix in matrices)
    block = like if is_exact else Approximated(length=site.length, hidden=site.hidden, like=like, matrices=shapes)
    return found(block, *site.weights)
