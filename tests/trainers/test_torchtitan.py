"""torchtitan's files, those of 0.2 loaded by the real library. tests/real_trainers/ runs them, and loads 0.4's."""

import importlib.util
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from hpsearch.cli import main
from hpsearch.core.errors import InputError
from hpsearch.core.files import write_atomically
from hpsearch.core.recipe import Installation, Recipe, Version
from hpsearch.models.mistral import Mistral
from hpsearch.trainers.base import Run, TrialRun
from hpsearch.trainers.merging import option_values
from hpsearch.trainers.registry import trainer_of
from hpsearch.trainers.torchtitan import Torchtitan
from hpsearch.trainers.torchtitan.flavors import in_toml
from tests.builders import LLAMA_8B, job, layout, read_rows, request, train
from tests.trainers.launches import passed_on, render, runs

# Its package imports triton, which a CPU build of torch lacks. Its config and its mesh need none.
sys.modules["torchtitan"] = importlib.util.module_from_spec(importlib.util.find_spec("torchtitan"))
ConfigManager = importlib.import_module("torchtitan.config").ConfigManager
ParallelDims = importlib.import_module("torchtitan.distributed.parallel_dims").ParallelDims

OLD, NEW = Version(0, 2), Version(0, 4)
JOB = job(LLAMA_8B, nodes=2)
EXPERTS = job(replace(in_toml("qwen3", "30B-A3B").shape, family="mixtral", seq_length=4096).build(), nodes=2)
LLAMA = ["search_config=llama/8b", "engine=torchtitan", *train(num_nodes=1, global_batch_size=16, logs="found")]
LAUNCH = Path("found/final_result/launch")
TRAIN = ("torchrun", "-m", "torchtitan.train")
STOCK_RECIPE = (*TRAIN, "--module", "torchtitan_recipes.models.llama3", "--config", "llama3_8b")
QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "head_dim": 128, "rope_theta": 1e6, "rms_norm_eps": 1e-6}
QWEN3_32B = QWEN3 | {"num_hidden_layers": 64, "hidden_size": 5120, "intermediate_size": 25600}
QWEN3_32B |= {"num_attention_heads": 64, "num_key_value_heads": 8}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def toml_of(model, flavor):
    return f'[model]\nname = "{model}"\nflavor = "{flavor}"\n'


def offered(job, **recipe):
    return [run.layout for run in runs("torchtitan", job, 10**6, **recipe)]


def written(run, folder, tool, *more):
    script = render(run)
    for name, text in {"run.sh": script.text(), **script.files}.items():
        write_atomically(folder / name, text)
    return passed_on(folder / "run.sh", tool, folder, *more)


def titan_config(run, folder):
    words = written(run, folder, "torchrun")
    return ConfigManager().parse_args(words[words.index("torchtitan.train") + 1 :])


def test_torchtitan_loads_its_toml_and_accepts_the_mesh(tmp_path):
    sample = runs("torchtitan", JOB, 30)
    assert {run.layout.pp > 1 for run in sample} == {run.layout.cp > 1 for run in sample} == {False, True}
    for run in sample:
        asked, config = run.layout, titan_config(replace(run, trial=TrialRun(9, tmp_path)), tmp_path)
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


def test_a_malformed_config_is_named():
    with pytest.raises(InputError, match=r"production\.config"):
        runs("torchtitan", JOB, config="a = 1")


def test_experts_are_spread_over_the_sharded_replicas_and_split_by_tp(tmp_path):
    sample = runs("torchtitan", EXPERTS, 40, config=toml_of("qwen3", "30B-A3B"))
    assert {(run.layout.ep > 1, run.layout.tp > 1) for run in sample} >= {(True, True), (True, False)}
    for run in sample:
        asked, config = run.layout, titan_config(run, tmp_path)
        sizes = config.parallelism
        assert (sizes.expert_parallel_degree, config.debug.moe_force_load_balance) == (asked.ep, False)
        if asked.ep > 1:
            assert sizes.expert_tensor_parallel_degree == asked.expert_tp
            assert sizes.data_parallel_shard_degree * asked.cp * asked.tp % (asked.ep * asked.expert_tp) == 0


@pytest.mark.parametrize(("version", "has_pipeline"), [("0.2.2", False), ("0.4", True)])
def test_qwen3_has_a_pipeline_only_from_0_4_on(version, has_pipeline):
    Path("config.json").write_text(json.dumps(QWEN3_32B))
    qwen = ["search_config=hf/auto", "hardware=h100", *train(hf_config="config.json", num_nodes=4, logs="found")]
    assert main([*qwen, "engine=torchtitan", f"engine.version={version}"]) == 0
    valid = [row for row in read_rows(Path("found/candidates.csv")) if row["Status"] != "invalid"]
    assert any(row["PP"] != "1" for row in valid) == has_pipeline
    assert "row 1," in (LAUNCH / "torchtitan.sh").read_text()


@pytest.mark.parametrize(("name", "has_pipeline"), [("qwen3", False), ("gpt_oss", False), ("llama4", True)])
def test_a_flavor_of_the_users_has_the_limits_of_its_model(name, has_pipeline):
    assert any(one.pp > 1 for one in offered(EXPERTS, config=toml_of(name, "ours"))) == has_pipeline


@pytest.mark.parametrize(("flavor", "has_cp"), [("8B_varlen", False), ("8B_flex", True)])
def test_the_users_attention_kernel_is_kept_with_its_limits(flavor, has_cp, tmp_path):
    assert any(one.cp > 1 for one in offered(JOB, config=toml_of("llama3", flavor))) == has_cp
    [run] = runs("torchtitan", JOB, 1, config=toml_of("llama3", flavor))
    assert titan_config(run, tmp_path).model.flavor == flavor


def test_tied_embeddings_are_sharded_unless_the_torch_beside_0_2_is_known_to_refuse_that():
    tied = job(replace(in_toml("qwen3", "0.6B").shape, seq_length=4096).build())
    old, new = (Installation("0.2.2", Path(), Version(2, minor)) for minor in (10, 13))
    assert {one.zero_stage for one in offered(tied, installation=new)} == {0}
    assert all(3 in {one.zero_stage for one in offered(tied, installation=found)} for found in (old, None))
    script = render(Run(tied, layout(28, dp=8, zero_stage=3), Recipe(trainer="torchtitan")))
    assert "torch 2.13 refuses" in " ".join(script.warnings)
    assert {one.zero_stage for one in offered(tied, version=NEW)} == {0, 1, 2, 3}


@pytest.mark.parametrize(
    "change",
    [
        *({"num_kv_heads": 32}, {"tied_embeddings": True}, {"num_heads": 64}, {"head_size": 64}, {"num_layers": 30}),
        *({"hidden_size": 2048}, {"ffn_hidden_size": 11008}, {"vocab_size": 32000}, {"rope_theta": 1e4}),
        *({"attention_bias": True}, {"mlp_bias": True}, {"activation": "gelu"}, {"norm_eps": 1e-6}),
        *({"sliding_window": 1024}, {"family": "qwen2"}, {"num_experts": 8, "experts_per_token": 2}),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "theirs",
    [
        *({}, {"version": NEW}, {"command": STOCK_RECIPE}, {"command": (*TRAIN, "--model.flavor=8B")}),
        *({"config": toml_of(*names)} for names in (("llama3", "8B"), ("llama3", "8B_flex"), ("llama3_ft", "8B"))),
    ],
)
def test_a_stock_flavor_never_stands_in_for_a_changed_shape(change, theirs):
    recipe = Recipe(trainer="torchtitan", **theirs)
    assert trainer_of(recipe).job_refusal(JOB) is None
    changed = Mistral(**vars(LLAMA_8B.shape) | change).build()  # Llama's shape, with room for a window
    reason = trainer_of(recipe).job_refusal(job(changed))
    assert "llama3 8B" in reason and f"not {next(iter(change.values()))}" in reason


def test_a_changed_shape_is_refused_by_name_and_other_searches_write_no_file_for_it(capsys):
    assert main([*LLAMA, *train(num_kv_heads=32)]) == 2
    assert "num_kv_heads 8, not 32" in " ".join(capsys.readouterr().err.split())
    assert main([*LLAMA, "engine=megatron", *train(tied_embeddings=True)]) == 0
    assert not list(LAUNCH.glob("torchtitan*")) and "tied_embeddings False" in (LAUNCH / "README.txt").read_text()


def test_a_flavor_that_only_the_user_knows_is_kept_with_a_warning():
    [run] = runs("torchtitan", job(LLAMA_8B.reshaped(num_kv_heads=32)), 1, config=toml_of("llama3", "8B_ours"))
    script = render(run)
    assert 'flavor = "8B_ours"' in script.files["torchtitan.toml"] and "llama3 8B_ours" in script.warnings[0]


def test_the_config_json_of_a_model_of_experts_is_compared_with_the_flavor():
    config = QWEN3 | {"model_type": "qwen3_moe", "num_hidden_layers": 8, "hidden_size": 256, "vocab_size": 2048}
    config |= {"num_attention_heads": 16, "num_key_value_heads": 8, "moe_intermediate_size": 768, "num_experts": 64}
    Path("config.json").write_text(json.dumps(config | {"num_experts_per_tok": 8, "norm_topk_prob": True}))
    model = request("search_config=hf/auto", *train(hf_config="config.json")).job.model
    assert in_toml("qwen3", "debugmodel_moe").differences(model) == []
    assert "num_experts 128, not 64" in in_toml("qwen3", "30B-A3B").differences(model)
    unnormalised = model.reshaped(router=replace(model.shape.router, normalized=False))
    assert in_toml("qwen3", "debugmodel_moe").differences(unnormalised) == ["norm_topk_prob True, not False"]


def test_a_command_with_module_gets_no_toml_whatever_is_installed(tmp_path):
    assert main([*LLAMA, f"production.command={' '.join(STOCK_RECIPE)} --output-dir out"]) == 0
    assert {path.name for path in LAUNCH.glob("torchtitan*")} == {"torchtitan.sh", "torchtitan_layout.py"}
    words = passed_on(LAUNCH / "torchtitan.sh", "torchrun", tmp_path)
    theirs = option_values(words[words.index("torchtitan.train") + 1 :])
    assert theirs == {"module": "torchtitan_layout", "config": "layout_config", "output-dir": "out"}
    heading = (LAUNCH / "torchtitan.sh").read_text()
    assert "For torchtitan 0.4" in heading and "Your 0.2 cannot read them" in heading


@pytest.mark.parametrize(("module", "is_old"), [("llama3", True), ("our.llama3", False)])
def test_a_module_that_is_named_as_in_0_3_gets_a_warning(module, is_old):
    [run] = runs("torchtitan", JOB, 1, command=(*TRAIN, "--module", module, "--config", "llama3_8b"))
    assert ["torchtitan 0.3" in warning for warning in render(run).warnings] == [True] * is_old


def test_a_toml_stays_a_toml_and_is_the_default():
    plain = layout(32, dp=16, zero_stage=3)
    for recipe in (Recipe(trainer="torchtitan"), Recipe(trainer="torchtitan", version=NEW, config="")):
        script = render(Run(JOB, plain, recipe))
        assert list(script.files) == ["torchtitan.toml"] and bool(script.warnings) == bool(recipe.version)
    assert trainer_of(Recipe(trainer="torchtitan")).title == "torchtitan 0.2.2"


@pytest.mark.parametrize(
    ("reader", "number", "version"),
    [
        *(("job_config", "0.2.2", OLD), ("manager", "0.2.2", Version(0, 3)), ("loader", "0.3.0", NEW)),
        *(("loader", "", NEW), ("loader", "0.5.0.dev0", Version(0, 5))),
    ],
)
def test_a_checkout_is_known_by_how_it_reads_a_config(reader, number, version):
    write_atomically(Path(f"checkout/torchtitan/config/{reader}.py"), "")
    write_atomically(Path("checkout/assets/version.txt"), number)
    assert Torchtitan.releases.of_checkout(Path("checkout")) == version
    assert Torchtitan.releases.of_checkout(Path()) is None


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["engine.version=0.3"], "version 0.3"),
        ([f"production.command={' '.join(STOCK_RECIPE)} --training.steps 5"], "--training.steps"),
        ([f"production.command={' '.join(STOCK_RECIPE)}", "production.config=my.toml"], "reads both"),
        (["production.command=./run_train.sh --module llama3 --config llama3_8b"], "-m torchtitan.train"),
        (["engine.version=0.4", *train(seq_length=2**18)], "at most 131072 tokens"),
        (["engine.version=0.4", "hardware=h100", *train(precision="fp8")], "--module and --config that sets up fp8"),
        (["production.config=my.toml", "hardware=h100", *train(precision="fp8")], "production.config that sets up fp8"),
        ([f"production.command={' '.join(STOCK_RECIPE)}", "hardware=h100", *train(precision="fp8")], "sets up fp8"),
    ],
)
def test_what_no_launch_file_could_start_is_refused(arguments, words, capsys):
    Path("my.toml").write_text("[job]\n")
    assert main([*LLAMA, *arguments]) == 2
    assert words in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize("wrapper", [(), ("PYTHONPATH=their own",)])
def test_the_module_and_the_checkout_are_found_beside_the_users_own_path(wrapper, tmp_path):
    write_atomically(tmp_path / "bin/torchrun", '#!/bin/sh\necho "$PYTHONPATH"\n')
    command = (*wrapper, str(tmp_path / "bin/torchrun"), *STOCK_RECIPE[1:])
    recipe = Recipe(trainer="torchtitan", command=command, path=Path("/a $checkout"))
    write_atomically(tmp_path / "run.sh", render(Run(JOB, layout(32, dp=16), recipe)).text())
    environment = os.environ | {"PYTHONPATH": "inherited" if wrapper else "their own"}
    printed = subprocess.check_output(tmp_path / "run.sh", env=environment, text=True)
    assert printed == f"{tmp_path}:/a $checkout:their own\n"


def test_a_trial_shows_every_rank_and_keeps_the_users_data(tmp_path):
    command = ("torchrun", "--local-ranks-filter", "0", "--tee", "3", *TRAIN[1:], "--training.dataset", "c4")
    run = Run(JOB, layout(32, dp=16, zero_stage=3), Recipe(trainer="torchtitan", command=command))
    trial = replace(run, trial=TrialRun(5, tmp_path))
    assert "--local-ranks-filter" in render(run).words and "--local-ranks-filter" not in render(trial).words
    training = titan_config(trial, tmp_path).training
    assert (training.dataset, training.dataset_path, training.steps) == ("c4", None, 5)


def test_fp8_is_searched_if_their_toml_quantises_and_warned_of_if_the_search_does_not():
    config = "[model]\nflavor = '8B'\nconverters = ['quantize.linear.float8']"
    assert runs("torchtitan", job(LLAMA_8B, card="h100", precision="fp8"), config=config)
    script = render(Run(JOB, layout(32, dp=16), Recipe(trainer="torchtitan", config=config)))
    assert "quantise the model, but the search is for bf16" in " ".join(script.warnings)


def test_0_4_without_a_config_says_that_it_trains_on_test_data():
    assert "test data and saves no checkpoint" in " ".join(request(*LLAMA, "engine.version=0.4").deployment.notes)


def test_when_only_its_rules_leave_nothing_that_fits_that_is_said(capsys):
    only_zero_0 = train(zero_stages=0, tensor_parallel_sizes=[1, 4], pipeline_parallel_sizes=1)
    assert main([*LLAMA, "action=plan", *only_zero_0]) == 1
    assert "would fit, but torchtitan has ZeRO 0 only without TP and PP" in " ".join(capsys.readouterr().err.split())
