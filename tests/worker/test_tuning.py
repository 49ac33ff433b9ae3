"""DeepSpeed's losses against a single process's, and PPO on a task that it must learn."""

import json
import math
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator
from transformers import LlamaForCausalLM

from hpsearch.backends.launch import Launch
from hpsearch.core.finetuning import Finetuning
from hpsearch.core.protocol import SPEC_FILE, write_message
from hpsearch.core.recipe import Recipe
from hpsearch.core.request import TrialSettings
from hpsearch.core.trial import Order, Source
from hpsearch.trainers.registry import trainer_of
from hpsearch.worker.building import transformers_config
from hpsearch.worker.tuning import trainers, trial
from hpsearch.worker.tuning.data import token_rows
from hpsearch.worker.tuning.model import build_model
from hpsearch.worker.tuning.ppo import Ppo
from tests.builders import LLAMA, job, layout
from tests.worker.tuning_probe import LEARNING_RATE, NO_CLIPPING, STEPS, set_known_weights

BATCH, MODEL = 8, LLAMA.reshaped(num_layers=2, vocab_size=102)
CPU = torch.device("cpu")


def alone(spec, start=None):
    model, piped = LlamaForCausalLM(transformers_config(spec.trial.model)), spec.trial.layout.pp > 1
    model.load_state_dict(start) if start else set_known_weights(model)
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
        {"dp": 2, "act_ckpt_layers": 2, "library": "accelerate"},
        {"dp": 2, "zero_stage": 2, "library": "accelerate"},
        {"dp": 2, "zero_stage": 3, "act_ckpt_layers": 1, "library": "accelerate"},
    ],
    ids=lambda knobs: str({"library": "deepspeed"} | knobs),
)
@pytest.mark.slow
def test_every_way_of_sharding_has_a_single_processs_losses(launcher, tmp_path, knobs):
    library = (knobs := dict(knobs)).pop("library", "deepspeed")
    model = MODEL.reshaped(tied_embeddings="pp" in knobs)
    tuned = replace(job(model, gpus=2, batch=BATCH, card="cpu", precision="fp32"), finetuning=Finetuning())
    engine = trainer_of(Recipe(trainer=library)).engine(tuned, Source.MEASURED, TrialSettings(), None, tmp_path)
    spec, files = engine.spec_of(Order(layout(2, mbs=2, **knobs)), None, tmp_path)
    write_message(tmp_path / SPEC_FILE, spec)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    limits = {"max_seconds": 300, "stall_seconds": 300, "environment": {"DS_ACCELERATOR": "cpu"}}
    limits["later_imports"] = (library,)
    ending = launcher.run(
        Launch(module="tests.worker.tuning_probe", folder=tmp_path, ranks=2, share_imports=True, **limits)
    )
    assert ending.reason == "finished", (tmp_path / "rank0.log").read_text()
    assert json.loads((tmp_path / "losses0.json").read_text()) == pytest.approx(alone(spec), rel=1e-4)


def test_ppo_raises_its_reward_and_changes_only_what_is_unfrozen():
    torch.manual_seed(0)
    model = LlamaForCausalLM(transformers_config(MODEL.reshaped(vocab_size=16)))
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    workload = Finetuning(objective="ppo", max_new_tokens=4, ppo_epochs=2, num_layers_unfrozen=1)

    def share_of_sevens(tokens):
        return (tokens[:, -4:] == 7).float().mean(1)

    ppo = Ppo(model, share_of_sevens, workload, Accelerator(cpu=True), lambda weights: torch.optim.AdamW(weights, 1e-2))
    shape = layout(2, mbs=16, rollout_chunk=32)
    scores = [ppo.iterate(torch.randint(16, (64, 4)), shape, 32, lambda: None)[0].item() for _ in range(8)]
    assert scores[0] < 0.15 and scores[-1] > 0.6
    changed = {name for name, weight in model.named_parameters() if not weight.equal(before[name])}
    assert changed == {name for name in before if "layers.0" not in name and "embed" not in name}


def tuning_spec(library, model, shape, workload, folder):
    tuned = replace(job(model, gpus=shape.world_size, batch=BATCH, card="cpu", precision="fp32"), finetuning=workload)
    return (
        trainer_of(Recipe(trainer=library))
        .engine(tuned, Source.MEASURED, TrialSettings(), None, folder)
        .spec_of(Order(shape), None, folder)[0]
    )


@pytest.mark.parametrize(
    ("library", "knobs", "workload"),
    [
        ("accelerate", {"dp": 8, "zero_stage": 3}, Finetuning()),
        ("accelerate", {"dp": 8, "zero_stage": 2}, Finetuning(master_weights=False)),
        ("accelerate", {"dp": 8, "zero_stage": 3}, Finetuning(method="lora")),
        ("deepspeed", {"dp": 8, "zero_stage": 1}, Finetuning()),
        ("deepspeed", {"dp": 8, "zero_stage": 2}, Finetuning()),
        ("deepspeed", {"tp": 8}, Finetuning()),
    ],
)
def test_a_rank_of_a_sharded_model_does_not_build_all_of_it_on_the_host(tmp_path, library, knobs, workload):
    deep = LLAMA.reshaped(num_layers=40, hidden_size=256, ffn_hidden_size=1024, num_heads=8, num_kv_heads=8)
    spec = tuning_spec(library, deep, layout(40, **knobs), workload, tmp_path)
    model = build_model(spec, torch.device("meta"))  # as a GPU is, it is no part of the host
    on_host = [weight.untyped_storage() for weight in model.parameters() if weight.device.type == "cpu"]
    whole = sum(weight.nbytes for weight in model.parameters())
    assert sum({storage.data_ptr(): storage.nbytes() for storage in on_host}.values()) < whole / 40
    assert whole >= 4 * deep.num_parameters


def test_weights_that_wait_on_the_host_are_random_and_stay_tied(tmp_path):
    tied = MODEL.reshaped(tied_embeddings=True)
    model = build_model(tuning_spec("accelerate", tied, layout(2, dp=2, zero_stage=3), Finetuning(), tmp_path), CPU)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert len({weight.data_ptr() for weight in model.parameters()}) == len(list(model.parameters()))
    tokens = torch.arange(16).unsqueeze(0)
    assert model(tokens, labels=tokens).loss.item() == pytest.approx(math.log(tied.vocab_size), rel=0.05)
    assert model.model.layers[1].mlp.up_proj.weight.std().item() == pytest.approx(0.02, rel=0.1)


def test_fsdp_gives_each_of_those_weights_memory_of_its_own(launcher, tmp_path):
    spec = tuning_spec("accelerate", MODEL, layout(2, dp=2, mbs=2, zero_stage=3), Finetuning(), tmp_path)
    write_message(tmp_path / SPEC_FILE, spec)
    limits = {"max_seconds": 300, "stall_seconds": 300, "environment": {"AS_BUILT": "1"}}
    launch = Launch(module="tests.worker.tuning_probe", folder=tmp_path, ranks=2, share_imports=True, **limits)
    assert launcher.run(launch).reason == "finished", (tmp_path / "rank0.log").read_text()
    expected = alone(spec, start=build_model(spec, CPU).state_dict())
    assert json.loads((tmp_path / "losses0.json").read_text()) == pytest.approx(expected, rel=1e-4)


def test_building_a_model_shows_progress_for_every_weight(tmp_path, monkeypatch):
    """Or the stall limit would end the trial of a large one."""
    spec, beats = tuning_spec("accelerate", MODEL.reshaped(num_layers=12), layout(12), Finetuning(), tmp_path), []
    monkeypatch.setattr(trainers, "build_trainer", lambda spec, arguments, model: sys.exit(len(beats)))
    with pytest.raises(SystemExit) as before_training:
        trial._on_trainer(spec, None, CPU, SimpleNamespace(on_progress=lambda: beats.append(None)))
    assert before_training.value.code > 12 * 9
