"""Recognises attention: plain attention, latent attention, and any other design whose heads are known."""

import re
from typing import Any

from hpsearch.models.blocks import Attention, LatentAttention, Norm
from hpsearch.models.mapping.blocks import Approximated
from hpsearch.models.mapping.site import INDEXER, Found, Site, found

_QUERY = "q_proj|q_gate_proj|query|wq|q_lin|project_q"
_KEY = "k_proj|key|wk|k_lin|project_k"
_VALUE = "v_proj|value|wv|v_lin|project_v"
_FUSED = "qkv_proj|query_key_value|c_attn|wqkv|w_pack|qkv"
_OUTPUT = "o_proj|out_proj|dense|c_proj|wo|out_lin|attention_out"
_GATE = "gate_proj|g_proj|output_gate"
_NOT_SELF_ATTENTION = "Linear|Lightning|Delta|Cross|Rwkv|encoder_attn|crossattention"


def plain_attention(site: Site) -> Found | None:
    query, key, value, fused, output, gate = map(site.one, (_QUERY, _KEY, _VALUE, _FUSED, _OUTPUT, _GATE))
    if not (_attends(site) and output and output.outputs == site.hidden):
        return None
    width = output.inputs
    if query and key and value and key.shape == value.shape and query.outputs in (width, 2 * width):
        inputs, key_width, is_gated = [query, key, value], key.outputs, query.outputs > width
    elif fused and fused.outputs > width:
        inputs, key_width, is_gated = [fused], (fused.outputs - width) // 2, False
    else:
        return None
    head_dim = site.setting("head_dim") or width // (site.setting("heads") or 1)
    if not head_dim or key_width % head_dim or width % key_width or any(one.inputs != site.hidden for one in inputs):
        return None
    if gate and gate.shape == (width, site.hidden) and not is_gated:
        inputs, is_gated = [*inputs, gate], True
    norms = [site.one(f"({name})_?(layer_?)?norm", "other") for name in ("q|query", "k|key")]
    norm = norms[0] if norms[0] and norms[1] and norms[0].size in (head_dim, width) else None
    block = Attention(
        **_common(site, bias=site.has_bias(output), qkv_bias=site.has_bias(inputs[0])),
        heads=width // head_dim,
        kv_heads=key_width // head_dim,
        head_dim=head_dim,
        head_norm=Norm(length=site.length, hidden=head_dim, rms=not site.has_bias(norm)) if norm else None,
        norms_all_heads=bool(norm and norm.size > head_dim),
        output_gate=is_gated,
    )
    return found(block.at_length(site.length), *inputs, output, *(norms if norm else ()))


def latent_attention(site: Site) -> Found | None:
    names = "q_a_proj", "q_b_proj|q_proj", "kv_a_proj_with_mqa|kv_a_proj", "kv_b_proj", _OUTPUT
    query_down, query, down, up, output = map(site.one, names)
    # These weights identify it whatever its class is called. KimiLinearAttention, for one, is latent attention.
    if site.is_layer or not (query and down and up and output and (heads := site.setting("heads"))):
        return None
    head_dim, rotated = query.outputs // heads, down.outputs - up.inputs
    if up.outputs != heads * (head_dim - rotated) + output.inputs:
        return None
    block = LatentAttention(
        **_common(site, bias=site.has_bias(output), qkv_bias=site.has_bias(down), rotary=rotated / head_dim),
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
        query_rank=query_down.outputs if query_down else None,
        kv_rank=up.inputs,
        value_dim=output.inputs // heads,
        latent_norm=Norm(length=site.length, hidden=up.inputs, rms=True),
    )
    norms = (site.one(f"{name}_a_(layer)?norm", "other") for name in ("q", "kv"))
    return found(block.at_length(site.length), query_down, query, down, up, output, *norms)


def other_attention(site: Site) -> Found | None:
    matrices, heads = site.all(), site.setting("heads")
    if not (_attends(site) and matrices and heads):
        return None
    head_dim = site.setting("head_dim") or max(site.hidden // heads, 1)
    key = site.one(f"{_KEY}|kv_proj")
    like = Attention(
        **_common(site), heads=heads, kv_heads=max(key.outputs // head_dim, 1) if key else heads, head_dim=head_dim
    )
    shapes = tuple((matrix.outputs, matrix.inputs) for matrix in matrices)
    block = Approximated(length=site.length, hidden=site.hidden, like=like.at_length(site.length), matrices=shapes)
    return found(block, *matrices)


def _attends(site: Site) -> bool:
    path, kind = site.module.path, site.module.kind
    is_other = re.search(_NOT_SELF_ATTENTION, f"{kind} {path}") or site.is_layer or INDEXER in path
    return bool(re.search("Attention|Attn|MLA", kind)) and not is_other


def _common(site: Site, **own: object) -> dict[str, Any]:
    window, sinks, capped = site.setting("window"), bool(site.one("sinks", "other")), bool(site.setting("cap"))
    if window and (rate := site.setting("compression")):  # it also sees one summary per `rate` earlier tokens
        window += site.length // rate
    return {
        **{"length": site.length, "hidden": site.hidden, "bias": False, "qkv_bias": False, "dropout": False},
        **{"window": window, "chunk": site.setting("chunk"), "rotary": site.setting("rotary") or 0},
        **{"sinks": sinks, "capped": capped},
        "has_flash_kernel": site.has_flash_kernel or sinks or capped,  # the block knows which kernels support these
        **own,
    }
