"""The pre-norm stack of attention and MLP that the decoder-only families share."""

from hpsearch.core.job import ModelSpec
from hpsearch.models.architecture import Architecture
from hpsearch.models.blocks import Attention, Embedding, Head, Mlp, Norm


def stack(model: ModelSpec, *, rms_norm: bool, rotary: bool, bias: bool, dropout: bool) -> Architecture:
    length, hidden = model.seq_length, model.hidden_size
    norm = Norm(length=length, hidden=hidden, rms=rms_norm)
    attention = Attention(
        length=length,
        hidden=hidden,
        heads=model.num_heads,
        kv_heads=model.num_kv_heads,
        head_dim=model.head_dim,
        rotary=rotary,
        bias=bias,
        dropout=dropout,
    )
    mlp = Mlp(
        length=length, hidden=hidden, width=model.ffn_hidden_size, gated=model.gated_mlp, bias=bias, dropout=dropout
    )
    return Architecture(
        embedding=Embedding(length=length, hidden=hidden, vocab=model.vocab_size, positions=0 if rotary else length),
        layer=(norm, attention, norm, mlp),
        num_layers=model.num_layers,
        before_head=(norm,),
        head=Head(length=length, hidden=hidden, vocab=model.vocab_size),
        tied=model.tied_embeddings,
    )
