"""Starting real ranks from a test, and the single process that they must agree with."""

import re

import torch
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from hpsearch.core.protocol import SPEC_FILE, RankReport, read_message, report_file, write_message
from hpsearch.launchers.launch import Launch
from tests.worker import probe


def _run(launcher, module, spec, folder):
    ranks = spec.layout.world_size if spec.trace_stage is None else 1
    write_message(folder / SPEC_FILE, spec)
    on_cpu = spec.device == "cpu" or spec.trace_stage is not None
    ending = launcher.run(
        Launch(module=module, folder=folder, ranks=ranks, max_seconds=300, stall_seconds=300, share_imports=on_cpu)
    )
    assert ending.reason == "finished", (folder / f"rank{ending.rank}.log").read_text()
    return range(ranks)


def run_probe(launcher, spec, folder):
    return [torch.load(folder / f"probe{rank}.pt") for rank in _run(launcher, "tests.worker.probe", spec, folder)]


def run_trial(launcher, spec, folder):
    ranks = _run(launcher, "hpsearch.worker.trial", spec, folder)
    return [read_message(report_file(folder, rank), RankReport) for rank in ranks]


def transformers_model(model):
    """Stock transformers, sharing no code with the engine."""
    if model.family == "gpt3":
        config = GPT2Config(
            vocab_size=model.vocab_size,
            n_positions=model.seq_length,
            n_embd=model.hidden_size,
            n_layer=model.num_layers,
            n_head=model.num_heads,
            n_inner=model.ffn_hidden_size,
            resid_pdrop=0,
            embd_pdrop=0,
            attn_pdrop=0,
            bos_token_id=None,
            eos_token_id=None,
            tie_word_embeddings=model.tied_embeddings,
        )
        return GPT2LMHeadModel(config)
    config = LlamaConfig(
        vocab_size=model.vocab_size,
        hidden_size=model.hidden_size,
        intermediate_size=model.ffn_hidden_size,
        num_hidden_layers=model.num_layers,
        num_attention_heads=model.num_heads,
        num_key_value_heads=model.num_kv_heads,
        tie_word_embeddings=model.tied_embeddings,
    )
    return LlamaForCausalLM(config)


def losses_and_norms(records):
    losses = [[loss for record in records for loss in record["losses"][step]] for step in range(probe.STEPS)]
    return [sum(step) / len(step) for step in losses], records[0]["norms"]


def single_process(spec, records):
    """Losses and gradient norms of a plain loop over whole batches, from the weights that the ranks began with."""
    model = transformers_model(spec.model)
    weights = {name: weight for record in records for name, weight in record["weights"].items()}
    state = dict(_as_transformers(spec, name, weight) for name, weight in weights.items())
    for name, parameter in model.named_parameters():  # a tied head is not listed, so it follows the embedding
        parameter.data.copy_(state[name])
    adamw = torch.optim.AdamW(model.parameters(), lr=probe.LEARNING_RATE)
    replicas = {record["replica"]: record["batches"] for record in records}.values()
    losses, norms = [], []
    for step in range(probe.STEPS):
        tokens, labels = (torch.cat([batches[step][part] for batches in replicas]) for part in (0, 1))
        assert len(tokens.unique(dim=0)) == spec.global_batch_size
        loss = torch.nn.functional.cross_entropy(model(tokens).logits.flatten(0, 1), labels.flatten())
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), probe.MAX_GRADIENT_NORM).item())
        adamw.step()
        adamw.zero_grad()
        losses.append(loss.item())
    return losses, norms


_NAMES = {
    "gpt3": {
        "embedding": "transformer.wte",
        "positions": "transformer.wpe",
        "layers": "transformer.h",
        "norm": "transformer.ln_f",
    },
    "llama": {"embedding": "model.embed_tokens", "layers": "model.layers", "norm": "model.norm"},
}


def _as_transformers(spec, name, weight):
    part, _, rest = name.replace("_checkpoint_wrapped_module.", "").partition(".")
    if "c_attn" in name:  # from each rank's queries, keys and values to all queries, all keys, all values
        weight = weight.unflatten(0, (spec.layout.tp, 3, -1)).transpose(0, 1).flatten(0, 2)
    if re.search(r"\.c_\w+\.weight", name):
        weight = weight.T
    return f"{_NAMES[spec.model.family].get(part, 'lm_head')}.{rest}", weight
