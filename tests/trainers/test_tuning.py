"""engine=accelerate and engine=deepspeed, from presets to launch files."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hpsearch import api
from hpsearch.actions.explain import named_layout
from hpsearch.actions.trials import engine_for
from hpsearch.cli import main
from hpsearch.core.trial import Order, Source, Status
from hpsearch.search.guide.options import options_of
from hpsearch.worker.building import build_stock, transformers_config
from hpsearch.workloads.finetune.parameters import count_parameters
from tests.builders import layout, read_rows, request, train

ROOT = Path(__file__).parents[2]
SMALL = train(gpus_per_node=2, hidden_size=64, seq_length=32, vocab_size=256, max_steps_per_run=20)
SMALL += ["trials.tolerance=0.9"]


def workload(**settings):
    return [f"search_config.workload.{key}={value}" for key, value in settings.items()]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:/usr/bin:/bin")


def trial(launcher, arguments, knobs, **changes):
    asked = request(*arguments, *SMALL)
    chosen = named_layout(asked.workload.plan, knobs)
    engine = engine_for(asked.job, asked.testbed, Source.MEASURED, launcher, Path("cache"))
    return engine.run(Order(replace(chosen.layout, **changes)), chosen.estimate, Path("trial")), chosen.estimate


@pytest.mark.parametrize(
    ("preset", "more", "knobs"),
    [
        ("opt/tiny_sft", workload(optimizer="rmsprop"), {"mbs": 2, "act_ckpt_layers": 1}),
        ("llama/tiny_lora", ["engine=deepspeed"], {"mbs": 4, "zero_stage": 2}),
        ("llama/tiny_dpo", workload(optimizer="adamw_8bit"), {"mbs": 2}),
        ("llama/tiny_grpo", workload(optimizer="paged_adamw_8bit"), {"mbs": 4}),
        ("gpt_neox/tiny_qlora", workload(optimizer="lion"), {"mbs": 4}),
        ("gpt_neox/tiny_qlora", workload(method="qlora_8bit"), {"mbs": 4, "act_ckpt_layers": 2}),
        ("gpt_neox/tiny_ppo", workload(ppo_epochs=1), {"mbs": 6, "rollout_chunk": 12}),
        ("t5/tiny_adafactor", [], {"mbs": 4}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.slow
def test_each_workload_is_timed_on_two_ranks_near_its_predicted_memory(launcher, preset, more, knobs):
    outcome, estimate = trial(launcher, [f"search_config={preset}", *more], knobs)
    assert outcome.status is Status.OK, outcome.message
    assert len(outcome.losses) == outcome.steps_run and len(set(outcome.losses)) > 1
    assert 0.6 < estimate.memory.allocated / outcome.allocated_bytes < 1.3  # a toy has many small tensors


def test_deepspeeds_pipeline_reports_its_loss(launcher):
    arguments = ["search_config=llama/tiny", "engine=deepspeed", *train(pipeline_parallel_sizes=2)]
    outcome, _ = trial(launcher, arguments, {"pp": 2, "mbs": 2})
    assert outcome.status is Status.OK, outcome.message
    assert len(outcome.losses) == outcome.steps_run and min(outcome.losses) > 1


def test_accelerates_silent_fallback_from_fsdp_is_never_ranked(launcher):
    outcome, _ = trial(launcher, ["search_config=llama/tiny", "engine=accelerate"], {"mbs": 4}, zero_stage=3)
    assert outcome.status is Status.ERROR and "but it ran tp1_pp1_dp2_vp1_mbs4_ckpt0_zero0" in outcome.message


def test_a_killed_builds_lock_is_cleared_before_a_trial(launcher):
    (lock := Path("cache/builds0/py311_cpu/cpu_adam/lock")).parent.mkdir(parents=True)
    lock.touch()
    outcome, _ = trial(
        launcher, ["search_config=llama/tiny", "engine=deepspeed", *train(pipeline_parallel_sizes=2)], {"mbs": 4}
    )
    assert outcome.status is Status.OK and not lock.exists()


def test_the_users_text_is_sampled_and_no_cache_is_left(launcher):
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate("?abc")}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    lines = [json.dumps({"body": "a b c " * count}) for count in (1, 2, 3, 40)]
    Path("my data.jsonl").write_text("\ufeff" + "\r\n\r\n".join(lines))
    arguments = ["search_config=opt/tiny_sft", *workload(data_file="my data.jsonl", tokenizer=".", text_field="body")]
    assert [len(sample) for sample in request(*arguments, *SMALL).job.finetuning.samples] == [3, 6, 9, 32]
    assert trial(launcher, arguments, {"mbs": 2})[0].status is Status.OK
    assert not [*Path().rglob("*.arrow"), *Path().rglob("*.safetensors")]


@pytest.mark.parametrize(
    ("preset", "targets"),
    [("gpt_neox/tiny_qlora", "[query_key_value]"), ("llama/tiny_lora", "[]"), ("opt/tiny_sft", "[all-linear]")],
)
def test_adapters_are_counted_as_peft_counts_them(preset, targets):
    job = request(f"search_config={preset}", *workload(method="lora", lora_targets=targets)).job
    names = "all-linear" if "all" in targets else list(job.finetuning.lora_targets) or None
    model = get_peft_model(
        build_stock(job.model, transformers_config(job.model), None), LoraConfig(target_modules=names)
    )
    counts = count_parameters(job.model, job.finetuning)
    assert (counts.trained, counts.of_model) == model.get_nb_trainable_parameters()


@pytest.mark.parametrize(
    ("preset", "device", "export"),
    [
        ("opt/350m_sft", "A100 80GB PCIe", "accelerate.yaml"),
        ("gpt_neox/7b_qlora", "T4", "deepspeed.json"),
        ("gpt_neox/0.83b_ppo", "A100 40GB", "trlx.yaml"),
        ("t5/base_adafactor", "TPU v3", "command.sh"),
    ],
)
def test_each_real_job_is_ranked_for_its_own_hardware_anywhere(preset, device, export):
    best = api.search(preset)
    assert best.source == "predicted" and (best.folder / "final_result/launch" / export).exists()
    assert read_rows(best.folder / "final_result/final_summary_1nodes.csv")[0]["Device"] == device
    assert not (best.folder / "final_result/launch/megatron.sh").exists()
    if export == "trlx.yaml":
        keys = yaml.safe_load((best.folder / "final_result/launch/trlx.yaml").read_text())
        assert (keys["train"]["minibatch_size"], keys["method"]["chunk_size"]) == (best.mbs, best.rollout_chunk)


def test_qlora_is_fitted_and_searched_by_its_own_memory_and_not_that_of_full_training():
    asked = request("search_config=gpt_neox/7b_qlora")
    plan = asked.workload.plan
    assert plan.fitting[0].layout.act_ckpt_layers == 0
    assert {row.layout for row in plan.fitting} <= {one.layout for base in plan.bases for one in options_of(plan, base)}


def test_the_launch_file_trains_what_was_searched_and_says_where_theirs_differs(capsys):
    command = "production.command=python sft.py --max_length 128 --use_peft --lora_r 64"
    assert main(["search_config=opt/350m_sft", command, *train(zero_stages=3)]) == 0
    said, launch = capsys.readouterr().out, Path("results/opt/350m_sft/final_result/launch")
    assert all(words in said for words in ("max-length of 128", "method is lora", "lora-r is 64"))
    assert "--max_length 512" in (launch / "accelerate.sh").read_text()
    assert "FULL_STATE_DICT" in (launch / "accelerate.yaml").read_text()  # or save_model() writes nothing


def test_a_trl_config_file_is_compared_with_the_search_too(capsys):
    Path("sft.yaml").write_text("max_length: 96\ndtype: float32\nlora_target_modules: [v_proj, k_proj]\nlora_r: 4")
    command = "production.command=python sft.py --config sft.yaml --lora_r 8"
    assert main(["search_config=opt/350m_sft", command, *workload(method="lora")]) == 0
    said = capsys.readouterr().out
    assert all(words in said for words in ("max-length of 96", "dtype is float32", "modules is k_proj v_proj"))
    assert "lora-r" not in said


def test_frozen_weights_cost_no_time_for_each_micro_batch():
    """They have no gradients to add up, so a small micro-batch must not be charged for any."""
    asked = request("search_config=llama/8b", *workload(method="lora"), *train(num_nodes=1, global_batch_size=256))
    cost = asked.workload.plan.cost
    small, large = (cost.step_time(layout(32, dp=8, mbs=mbs)).pointwise for mbs in (1, 32))
    assert small == pytest.approx(large, rel=0.03)


@pytest.mark.parametrize("is_sharegpt", [False, True])
def test_chats_get_the_tokens_that_transformers_gives_them(is_sharegpt):
    words = ["?", "<s>", "user", "assistant", "be", "brief", "a", "b"]
    encoder = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "?"))
    encoder.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=encoder, bos_token="<s>")
    tokenizer.chat_template = (
        "{{ bos_token }} be brief {% for turn in messages %}{{ turn.role }} "
        "{% generation %}{{ turn.content }} {% endgeneration %}{% endfor %}"
    )
    tokenizer.save_pretrained("tokenizer")
    chat = [{"role": "user", "content": "a b"}, {"role": "assistant", "content": "b"}]
    turns = [{"from": "human", "value": "a b"}, {"from": "gpt", "value": "b"}]
    Path("chats.jsonl").write_text(json.dumps({"conversations": turns} if is_sharegpt else {"messages": chat}))
    asked = request("search_config=opt/tiny_sft", *workload(data_file="chats.jsonl", tokenizer="tokenizer"))
    assert asked.job.finetuning.samples == (tuple(tokenizer.apply_chat_template(chat)["input_ids"]),)


@pytest.mark.slow
def test_a_model_of_no_known_family_is_fine_tuned_and_served_with_one_table():
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 64}
    config = {"model_type": "phi", "vocab_size": 16384, "tie_word_embeddings": True, **sizes}
    Path("phi.json").write_text(json.dumps(config))
    job = train(hf_config="phi.json", gpus_per_node=1, seq_length=16, global_batch_size=1, limit_search_runs=1)
    serving = [f"search_config.inference_settings.benchmark.{key}" for key in ("batch_sizes=1", "input_len=4")]
    assert main(["search_config=hf/auto", "hardware=cpu", *job, *workload(method="lora"), "engine=accelerate"]) == 0
    assert main(["search_config=hf/auto", "hardware=cpu", *job, *serving, "run_training_hp_search=false"]) == 0
    (row,) = read_rows(Path("results/hf/phi/final_result/inference_summary.csv"))
    assert float(row["Peak Memory GiB"]) * 2**30 < 1.5 * 16384 * 64 * 4


def test_offload_is_offered_where_nothing_else_fits_one_gpu():
    layouts = api.plan(
        "llama/8b",
        {"engine": "deepspeed", "hardware": "a100"}
        | dict(a.split("=") for a in train(num_nodes=1, gpus_per_node=1, seq_length=1024)),
    )
    assert layouts and all(one.offload for one in layouts)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["search_config=gpt_neox/7b_qlora", *train(precision="bf16")], ["bf16", "T4"]),
        (["search_config=gpt_neox/7b_qlora", *workload(flash_attention="true")], ["flash_attention", "T4"]),
        (["search_config=opt/tiny_sft", "engine=torch"], ["accelerate or deepspeed"]),
        (["search_config=gpt_neox/tiny_ppo", "engine=deepspeed"], ["PPO"]),
        (["search_config=t5/tiny", *workload(objective="dpo")], ["decoder-only"]),
        (["search_config=t5/base_adafactor", "engine=accelerate"], ["TPU"]),
        (workload(method="lora", lora_targets="[q_proj]"), ["q_proj", "c_attn"]),
        (workload(objective="ppo", num_rollouts=13), ["num_rollouts=13"]),
        (workload(objective="grpo", max_new_tokens=128), ["no prompt"]),
        (workload(data_file="nowhere.txt"), ["nowhere.txt"]),
        (workload(optimizer="sgd"), ["sgd", "adafactor"]),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(capsys, arguments, words):
    assert main(arguments) == 2
    message = capsys.readouterr().err
    assert all(word in message for word in words), message
    assert list(Path().iterdir()) == []


SCRIPT = """
import json, os, pathlib, sys, torch
from transformers import HfArgumentParser, LlamaConfig, LlamaForCausalLM, Trainer
from trl import SFTConfig
if "--deepspeed" in sys.argv:
    import accelerate, deepspeed
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    accelerate.PartialState(cpu=True)
(args,) = HfArgumentParser(SFTConfig).parse_args_into_dataclasses()
model = LlamaForCausalLM(LlamaConfig(vocab_size=64, hidden_size=64, intermediate_size=32, num_hidden_layers=2))
batches = []
model.model.embed_tokens.register_forward_hook(lambda module, inputs, output: batches.append(len(output)))
trainer = Trainer(model, args, train_dataset=[{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 64)
trainer.train()
seen = {"batches": batches, "ranks": args.world_size, "length": args.max_length}
seen["zero"] = trainer.deepspeed and int(trainer.deepspeed.zero_optimization_stage())
seen["checkpointed"] = sum(layer.gradient_checkpointing for layer in model.model.layers)
pathlib.Path(f"seen{args.process_index}.json").write_text(json.dumps(seen))
torch.distributed.barrier()
os._exit(0)  # a thread of gloo's that frees a tensor while Python shuts down aborts the process
"""


@pytest.mark.slurm  # for its namespace alone: torchrun listens on every interface
@pytest.mark.parametrize("engine", ["accelerate", "deepspeed"])
def test_a_real_run_from_the_launch_files_has_the_winners_settings(engine):
    Path("train.py").write_text(SCRIPT)
    zero = 2 * (engine == "deepspeed")
    space = train(micro_batch_sizes=[1, 2], act_ckpt_layers=1, tensor_parallel_sizes=1, zero_stages=zero)
    production = "production.command=python train.py --output_dir out --max_steps 1 --per_device_train_batch_size 7"
    assert main(["search_config=llama/tiny_lora", f"engine={engine}", "strategy=grid", production, *SMALL, *space]) == 0
    best = api.load_best("results/llama/tiny_lora")
    subprocess.run([best.folder / f"final_result/launch/{engine}.sh", "--save_strategy", "no"], check=True)
    expected = {"batches": [best.mbs] * (4 // best.mbs), "ranks": 2, "zero": zero or None, "checkpointed": 1}
    expected["length"] = 32
    assert best.source == "measured" and json.loads(Path("seen1.json").read_text()) == expected


@pytest.mark.slow
def test_the_flax_example_is_tuned_on_jaxs_cpu_devices():
    Path("examples").symlink_to(ROOT / "examples")
    space = train(num_layers=1, global_batch_size=8, micro_batch_sizes=4, act_ckpt_layers=[0, 2], seq_length=256)
    assert (
        main(["search_config=t5/tiny_adafactor", "engine=flax", "strategy=grid", "hardware=cpu", *SMALL, *space]) == 0
    )
    rows = read_rows(Path("results/t5/tiny_adafactor/final_result/final_summary_1nodes.csv"))
    memory = {row["Act Ckpt Layers"]: float(row["Peak Memory GiB"]) for row in rows}
    assert {(row["Source"], row["DP"]) for row in rows} == {("measured", "2")} and memory["2"] < memory["0"]
