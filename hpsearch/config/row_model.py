"""Reads the model of a row of a layouts file, from its config.json or else from its columns."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from hpsearch.config.huggingface import read_shape
from hpsearch.config.model import check_shape
from hpsearch.config.spreadsheet import Row
from hpsearch.core.errors import InputError
from hpsearch.core.limits import MOST_LAYERS, MOST_PREDICTION_LAYERS
from hpsearch.core.model import Model
from hpsearch.models import FAMILIES
from hpsearch.models.deepseek import DeepseekExperts, dense_first
from hpsearch.models.other import Other
from hpsearch.models.sparse import SPARSE, Sparse
from hpsearch.models.transformer import Transformer

SHAPE_COLUMNS = ("num_layers", "hidden_size", "num_heads")  # required in a row without hf_config
_RELATIVES = {"gpt": ("gpt3",), "deepseek": ("deepseek_v2", "deepseek_v3")}
# Each of these columns replaces a field, in the families that have it.
_LATENT = {"q_lora_rank": "query_rank", "kv_lora_rank": "kv_rank", "qk_nope_head_dim": "head_size"}
_LATENT |= {"qk_rope_head_dim": "rotary_dim", "v_head_dim": "value_dim"}


def model_of(row: Row, folder: Path, length: int) -> tuple[Model, str]:
    """Returns the model, and a caveat if another family has to stand in for the row's."""
    caveat = ""
    if source := row.text("hf_config"):
        shape = _from_config(row, folder / source).with_length(length, row.whole("decoder_seq_length"))
    else:
        shape, caveat = _from_columns(row, length)
    if (further := row.whole("mtp_layers", least=0, most=MOST_PREDICTION_LAYERS)) is not None:
        shape = shape if isinstance(shape, Other) else replace(shape, mtp_layers=further)
    return shape.build(), caveat


@cache
def _read(path: Path) -> Transformer:
    if not path.exists():
        raise InputError(f"hf_config={path} is not allowed: there is no such file")
    return read_shape(str(path), False, [])


def _from_config(row: Row, path: Path) -> Transformer:
    shape = _read(path.absolute())
    layers, words = row.whole("num_layers", most=MOST_LAYERS), row.whole("vocab_size")
    if layers in (None, shape.num_layers) and words in (None, shape.vocab_size):
        return shape
    if isinstance(shape, Other):
        raise InputError(
            f"num_layers and vocab_size must match {path.name}, since its model_type is not a known family"
        )
    if layers and layers != shape.num_layers:  # only the row can say which kinds of layer a shorter model kept
        shape = _with_expert_layers(shape.with_layers(layers), row)
    return replace(shape, vocab_size=words or shape.vocab_size)


def _from_columns(row: Row, length: int) -> tuple[Transformer, str]:
    named, hidden, heads = (row.text("family") or "gpt").lower(), row.required("hidden_size"), row.required("num_heads")
    families = _RELATIVES.get(named) or [named if named in FAMILIES else _stand_in(row, named)]
    shapes = [shape for family in families for shape in FAMILIES[family].usual_shapes()]
    usual = min(shapes, key=lambda shape: abs(shape.hidden_size - hidden)) if shapes[-1].balances_stages else shapes[-1]
    targets = row.whole("decoder_seq_length") if hasattr(usual, "decoder_seq_length") else None
    width, tied, gated = row.whole("ffn_hidden_size"), row.flag("tied_embeddings"), row.flag("gated_mlp")
    experts = row.whole("num_experts", least=0) or usual.num_experts
    expert_width = row.whole("moe_ffn_hidden_size", least=0) if experts else None
    shape = replace(
        usual.with_layers(row.required("num_layers", MOST_LAYERS)).with_length(length, targets),
        hidden_size=hidden,
        ffn_hidden_size=expert_width or width or hidden * usual.ffn_hidden_size // usual.hidden_size,
        num_heads=heads,
        num_kv_heads=row.whole("num_kv_heads") or heads,
        vocab_size=row.whole("vocab_size") or usual.vocab_size,
        head_size=row.whole("head_dim")
        or (usual.head_size if usual.balances_stages and named in (*FAMILIES, *_RELATIVES) else None),
        num_experts=experts,
        experts_per_token=row.whole("experts_per_token", least=0) or usual.experts_per_token,
        tied_embeddings=usual.tied_embeddings if tied is None else tied,
        gated_mlp=usual.gated_mlp if gated is None else gated,
        mtp_layers=0,
    )
    shape = replace(shape, **_of_its_family(shape, row, named, dense_width=width if expert_width else None))
    check_shape(shape := _with_expert_layers(shape, row))
    if named in (*FAMILIES, *_RELATIVES):
        return shape, ""
    return shape, f"family={named} is modelled as {'a dense ' * (not experts)}{shape.family}"


def _stand_in(row: Row, named: str) -> str:
    """Returns the known family that is closest to an unknown decoder."""
    if row.whole("num_experts", least=0):
        if row.text("kv_lora_rank"):
            return "deepseek_v3"
        is_plain = row.whole("num_moe_layers") in (None, row.whole("num_layers")) and not _shared_width(row, named)
        return "mixtral" if is_plain else "glm4_moe"
    gated = row.flag("gated_mlp")
    return "llama" if gated or (gated is None and "llama" in named) else "gpt3"


def _shared_width(row: Row, named: str) -> int | None:
    """Returns the shared experts' width. In Qwen2-MoE, it defaults to the total width of a token's routed experts."""
    chosen = (row.whole("experts_per_token") or 0) * (row.whole("moe_ffn_hidden_size") or 0)
    stated = row.whole("shared_expert_ffn_size", least=0)
    return chosen if stated is None and named == "qwen2_moe" else stated


def _of_its_family(shape: Transformer, row: Row, named: str, dense_width: int | None) -> dict[str, Any]:
    stated: dict[str, Any] = {
        field: row.whole(column) for column, field in _LATENT.items() if hasattr(shape, "kv_rank")
    }
    if isinstance(shape, Sparse):
        shared = _shared_width(row, named)
        stated |= {"dense_ffn_size": dense_width, "shared_ffn_size": shared}
        if isinstance(shape, DeepseekExperts) and shared is not None:
            stated["shared_experts"] = round(shared / shape.ffn_hidden_size)
    return {field: value for field, value in stated.items() if value is not None}


def _with_expert_layers(shape: Transformer, row: Row) -> Transformer:
    """Gives the model `num_moe_layers` expert layers, which follow its dense layers."""
    count = row.whole("num_moe_layers", least=0, most=shape.num_layers)
    if not (count and isinstance(shape, DeepseekExperts)):
        return shape
    is_so = list(shape.mlp_pattern.spelled_out(shape.num_layers)).count(SPARSE) == count
    return shape if is_so else replace(shape, mlp_pattern=dense_first(shape.num_layers - count))
