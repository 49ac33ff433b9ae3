"""GPT-3, as transformers' GPT-2."""

from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel
from transformers.pytorch_utils import Conv1D

from hpsearch.core.job import ModelSpec
from hpsearch.worker.families.parts import LayerPlan, Parts

_PLAN = LayerPlan(
    norms=("ln_1", "ln_2"),
    blocks=("attn", "mlp"),
    columns=("attn.c_attn", "mlp.c_fc"),
    rows=("attn.c_proj", "mlp.c_proj"),
)


def build(model: ModelSpec, tp: int, attention: str) -> Parts:
    config = GPT2Config(
        vocab_size=model.vocab_size,
        n_positions=model.seq_length,
        n_embd=model.hidden_size,
        n_layer=model.num_layers,
        n_head=model.num_heads,
        n_inner=model.ffn_hidden_size,
        activation_function="gelu_pytorch_tanh",  # GPT-2's own formula in one kernel
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        bos_token_id=None,
        eos_token_id=None,
    )
    config._attn_implementation = attention
    whole = GPT2LMHeadModel(config)
    body = whole.transformer
    for layer in body.h:
        for name, module in list(layer.named_modules()):
            if isinstance(module, Conv1D):  # torch can shard only Linear
                layer.set_submodule(name, nn.Linear(module.nx, module.nf))
        # A rank reads its slice of the fused projection as its own queries, keys and values.
        layer.get_submodule("attn").split_size = model.hidden_size // tp  # type: ignore[assignment]
    return Parts(
        embedding=body.wte,
        positions=body.wpe,
        layers=list(body.h),
        norm=body.ln_f,
        head=whole.lm_head,
        plan=_PLAN,
        layer_arguments=lambda device: lambda hidden, positions: {},
    )
