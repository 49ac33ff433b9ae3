"""DeepSpeed's losses against a single process's, and PPO on a task that it must learn."""

import json
from dataclasses import replace

import pytest
import torch
from accelerate import Accelerator
from transformers import LlamaForCausalLM

from hpsearch.core.protocol import SPEC_FILE, write_message
from hpsearch.core.recipe import Recipe
from hpsearch.core.request import TrialSettings
from hpsearch.core.trial import Order
from hpsearch.core.workload import Workload
from hpsearch.engines.tuning import TuningEngine
from hpsearch.launchers.launch import Launch
from hpsearch.worker.families import transformers_config
from hpsearch.worker.tuning.data import token_rows
from hpsearch.worker.tuning.ppo import Ppo
from tests.builders import LLAMA, job, layout
from tests.worker.tuning_probe import LEARNING_RATE, NO_CLIPPING, STEPS, set_known_weights

BATCH, MODEL = 8, replace(LLAMA, num_layers=2, vocab_size=102)


def alone(spec):
    model, piped = LlamaForCausalLM(transformers_config(spec.trial.model)), spec.trial.layout.pp > 1
    set_known_weights(model)
    optimizer, losses = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0.01 * piped), []
    rows = (
        token_rows(spec, BATCH, MODEL.seq_length + 1) * STEPS
        if piped
        else token_rows(spec, STEPS * BATCH, MODEL.seq_length)
    )
    for text in torch.tensor(rows).split(BATCH):
        (loss := model(text, labels=text).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), NO_CLIPPING if piped else 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    "knobs",
    [
        {"dp": 2},
        {"dp": 2, "zero_stage": 1, "act_ckpt_layers": 1},
        {"dp": 2, "zero_stage": 2, "offload": 1},
        {"dp": 2, "zero_stage": 3, "offload": 2, "act_ckpt_layers": 2},
        {"tp": 2, "sequence_parallel": False},
        {"pp": 2, "act_ckpt_layers": 1},
        {"pp": 2, "zero_stage": 1},
        {"dp": 2, "zero_stage": 2, "library": "accelerate"},
        {"dp": 2, "zero_stage": 3, "act_ckpt_layers": 1, "library": "accelerate"},
    ],
    ids=str,
)
def test_deepspeed_and_fsdp_have_a_single_processs_losses(launcher, tmp_path, knobs):
    library = (knobs := dict(knobs)).pop("library", "deepspeed")
    model = replace(MODEL, tied_embeddings="pp" in knobs)
    tuned = replace(job(model, gpus=2, batch=BATCH, card="cpu", precision="fp32"), workload=Workload())
    engine = TuningEngine(tuned, Recipe(trainer=library), TrialSettings(), None, tmp_path)
    spec, files = engine.spec_of(Order(layout(2, mbs=2, **knobs)), None, tmp_path)
    write_message(tmp_path / SPEC_FILE, spec)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    limits = {"max_seconds": 300, "stall_seconds": 300, "environment": {"DS_ACCELERATOR": "cpu"}}
    ending = launcher.run(
        Launch(module="tests.worker.tuning_probe", folder=tmp_path, ranks=2, share_imports=True, **limits)
    )
    assert ending.reason == "finished", (tmp_path / "rank0.log").read_text()
    assert json.loads((tmp_path / "losses0.json").read_text()) == pytest.approx(alone(spec), rel=1e-4)


def test_ppo_raises_its_reward_and_changes_only_what_is_unfrozen():
    torch.manual_seed(0)
    model = LlamaForCausalLM(transformers_config(replace(MODEL, vocab_size=16)))
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    workload = Workload(objective="ppo", max_new_tokens=4, ppo_epochs=2, num_layers_unfrozen=1)

    def share_of_sevens(tokens):
        return (tokens[:, -4:] == 7).float().mean(1)

    ppo = Ppo(model, share_of_sevens, workload, Accelerator(cpu=True), lambda weights: torch.optim.AdamW(weights, 1e-2))
    shape = layout(2, mbs=16, rollout_chunk=32)
    scores = [ppo.iterate(torch.randint(16, (64, 4)), shape, 32, lambda: None)[0].item() for _ in range(8)]
    assert scores[0] < 0.15 and scores[-1] > 0.6
    changed = {name for name, weight in model.named_parameters() if not weight.equal(before[name])}
    assert changed == {name for name in before if "layers.0" not in name and "embed" not in name}
