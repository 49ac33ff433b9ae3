"""DeepSpeed, Accelerate and torchtitan files, each loaded by the real library."""

import importlib.util
import json
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from accelerate.commands.config.config_args import load_config_from_file
from accelerate.commands.launch import launch_command_parser
from deepspeed.runtime.config import DeepSpeedConfig
from transformers import HfArgumentParser, TrainingArguments

from hpsearch.core.errors import InputError
from hpsearch.core.recipe import Recipe
from hpsearch.exports.target import Rehearsal, Run
from tests.builders import LLAMA_8B, job, layout
from tests.exports.launches import passed_on, render, runs

# Its package imports triton, which a CPU build of torch lacks. Its config and its mesh need none.
sys.modules["torchtitan"] = importlib.util.module_from_spec(importlib.util.find_spec("torchtitan"))
ConfigManager = importlib.import_module("torchtitan.config").ConfigManager
ParallelDims = importlib.import_module("torchtitan.distributed.parallel_dims").ParallelDims

JOB = job(LLAMA_8B, nodes=2)
TRAINER = HfArgumentParser(TrainingArguments)


def written(run, folder, tool, *more):
    script = render(run)
    for name, text in {"run.sh": script.text(), **script.files}.items():
        (folder / name).write_text(text)
    (folder / "run.sh").chmod(0o755)
    return passed_on(folder / "run.sh", tool, folder, *more)


def check_trainer_arguments(words, run):
    """Parsed but not built, since building them looks for the GPUs."""
    parsed = TRAINER.parse_args(words)
    layers, every = range(32), json.loads(parsed.activation_checkpointing_kwargs or "{}").get("every_n_layers")
    assert sum(parsed.activation_checkpointing and n % every == 0 for n in layers) == run.layout.act_ckpt_layers
    assert parsed.per_device_train_batch_size == parsed.per_device_eval_batch_size == run.layout.mbs
    assert run.layout.mbs * parsed.gradient_accumulation_steps * run.layout.dp == 64 and parsed.bf16
    return parsed


def test_deepspeed_loads_its_json_and_the_trainer_arguments_agree_with_it(tmp_path):
    sample = runs("deepspeed", JOB, 12)
    assert {run.layout.tp > 1 for run in sample} == {False, True}
    for run in sample:
        words = written(run, tmp_path, "torchrun", "train.py")
        parsed = check_trainer_arguments(words[words.index("train.py") + 1 :], run)
        content = json.loads(Path(parsed.deepspeed).read_text())
        content = {key: value for key, value in content.items() if value != "auto"}  # the Trainer's to fill in
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("deepspeed.comm.get_rank", lambda: 0)
            config = DeepSpeedConfig(content, SimpleNamespace(get_data_parallel_world_size=lambda: run.layout.dp))  # noqa: B023
        assert (config.train_batch_size, config.zero_optimization_stage) == (64, run.layout.zero_stage)
        assert config.train_micro_batch_size_per_gpu == parsed.per_device_train_batch_size
        assert config.gradient_accumulation_steps == parsed.gradient_accumulation_steps
        assert max(config.tensor_parallel_config.autotp_size, 1) == run.layout.tp


def test_accelerate_loads_its_yaml_and_its_command_line(tmp_path):
    sample = runs("accelerate", JOB, 12)
    assert {run.layout.zero_stage for run in sample} >= {0, 2, 3}
    for run in sample:
        launch = launch_command_parser().parse_args(written(run, tmp_path, "accelerate", "train.py", "--seed", "1")[1:])
        parsed = check_trainer_arguments(launch.training_script_args, run)
        config = load_config_from_file(launch.config_file)
        assert (config.num_machines, config.num_processes, parsed.seed) == (2, 16, 1)
        assert config.distributed_type == ("FSDP" if run.layout.zero_stage else "MULTI_GPU")
        assert config.fsdp_config.get("fsdp_reshard_after_forward", False) == (run.layout.zero_stage == 3)


def titan_config(run, folder):
    words = written(run, folder, "torchrun")
    return ConfigManager().parse_args(words[words.index("torchtitan.train") + 1 :])


def test_torchtitan_loads_its_toml_and_accepts_the_mesh(tmp_path):
    sample = runs("torchtitan", JOB, 10)
    assert {run.layout.pp > 1 for run in sample} == {False, True}
    for run in sample:
        asked, config = run.layout, titan_config(replace(run, trial=Rehearsal(9, tmp_path)), tmp_path)
        sizes = config.parallelism
        degrees = {"dp_replicate": sizes.data_parallel_replicate_degree, "dp_shard": sizes.data_parallel_shard_degree}
        degrees |= {"cp": sizes.context_parallel_degree, "tp": sizes.tensor_parallel_degree}
        mesh = ParallelDims(**degrees, pp=sizes.pipeline_parallel_degree, ep=1, etp=1, world_size=16)
        assert (mesh.tp, mesh.pp, mesh.cp) == (asked.tp, asked.pp, asked.cp) and 8192 % mesh.seq_len_divisor == 0
        assert (config.model.flavor, config.training.global_batch_size) == ("8B", 64)
        assert 64 % (config.training.local_batch_size * asked.dp) == 0
        stages = sizes.module_fqns_per_model_part or [[f"layers.{number}" for number in range(32)]]
        assert tuple(sum("layers" in name for name in stage) for stage in stages) == asked.stage_layers
        assert (
            sizes.pipeline_parallel_microbatch_size if asked.pp > 1 else config.training.local_batch_size
        ) == asked.mbs
        recompute = config.activation_checkpoint
        every = {"none": 99, "full": 1}.get(recompute.mode) or int(recompute.selective_ac_option)
        assert max(asked.stage_layers) // every == asked.act_ckpt_layers


def test_the_users_toml_keeps_its_own_values_and_comments_and_no_option_overrules_the_layout(tmp_path):
    toml = "[optimizer]\nlr = 3e-4  # tuned\n[parallelism]\ntensor_parallel_degree = 8\n"
    command = ("torchrun", "-m", "torchtitan.train", "--job.config_file", "old.toml", "--training.local-batch-size=7")
    run = Run(JOB, layout(32, dp=16, mbs=2, zero_stage=3), Recipe(trainer="torchtitan", command=command, config=toml))
    config = titan_config(run, tmp_path)
    assert (config.optimizer.lr, config.parallelism.tensor_parallel_degree, config.training.local_batch_size) == (
        3e-4,
        1,
        2,
    )
    assert "# tuned" in (tmp_path / "torchtitan.toml").read_text()


def test_the_users_json_keeps_its_optimizer_and_loses_what_conflicts():
    theirs = {
        "optimizer": {"type": "AdamW"},
        "train_batch_size": 8,
        "zero_optimization": {"stage": 3, "overlap_comm": True},
    }
    command = ("deepspeed", "--num_gpus", "2", "train.py", "--gradient_checkpointing", "--learning_rate", "1e-5")
    script = render(
        Run(
            JOB,
            layout(32, dp=16, zero_stage=1),
            Recipe(trainer="deepspeed", command=command, config=json.dumps(theirs)),
        )
    )
    config = json.loads(script.files["deepspeed.json"])
    assert (config["optimizer"], config["zero_optimization"]) == (
        theirs["optimizer"],
        {"stage": 1, "overlap_comm": True, "reduce_bucket_size": "auto"},
    )
    assert "--gradient_checkpointing" not in script.words and "1e-5" in script.words
    assert "train_batch_size of 8" in script.warnings[0]


@pytest.mark.parametrize(
    ("trainer", "text"), [("deepspeed", "{"), ("deepspeed", "[]"), ("accelerate", "a: ["), ("torchtitan", "a = 1")]
)
def test_a_malformed_config_is_named(trainer, text):
    with pytest.raises(InputError, match=r"production\.config"):
        runs(trainer, JOB, config=text)
