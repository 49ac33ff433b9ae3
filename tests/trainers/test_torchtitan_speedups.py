"""What a ranking for torchtitan assumes is in its launch file, and the user's own speed-ups are found."""

import ast
from dataclasses import replace
from pathlib import Path

import pytest

from hpsearch.config.catalog import load_profile
from hpsearch.core import options
from hpsearch.core.files import write_atomically
from hpsearch.core.knobs import KNOBS, SEARCHED
from hpsearch.core.numerics import Numerics, Routing
from hpsearch.core.recipe import Installation, Recipe
from hpsearch.core.space import Space
from hpsearch.plan.training import TrainingPlan
from hpsearch.trainers.base import Run, TrialRun
from hpsearch.trainers.registry import trainer_of
from hpsearch.trainers.torchtitan import Torchtitan
from hpsearch.trainers.torchtitan.launch import SPLIT_SCHEDULES
from tests.builders import LLAMA_8B, job, layout, request
from tests.trainers.launches import render
from tests.trainers.test_torchtitan import EXPERTS, NEW, OLD, TRAIN, ParallelDims, titan_config, toml_of

DENSE = job(LLAMA_8B, nodes=2, card="h100")
SPARSE = job(EXPERTS.model, nodes=2, card="h100")
CAPPED = replace(SPARSE, numerics=Numerics(expert_capacity=1.5))
BLACKWELL = job(LLAMA_8B, nodes=2, card="b200", precision="mxfp8")
DEEPSEEK, LLAMA = toml_of("deepseek_v3", "ours"), toml_of("llama3", "8B")
COMPILED = LLAMA + "[compile]\nenable = true\n"
ASYNC = COMPILED + "[parallelism]\nenable_async_tensor_parallel = true\n"
FUNCTION = (*TRAIN, "--module", "mine", "--config", "base")
PIPELINE = {"pp": 2, "vp": 2, "dp": 8, "zero_stage": 1}
SPREAD = {"dp": 16, "ep": 8, "zero_stage": 3}
SPLIT = {"tp": 2, "dp": 8, "zero_stage": 3}
GRAPHS = {"cuda_graphs": options.FULL_GRAPH}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trainer(**recipe):
    return trainer_of(Recipe(trainer="torchtitan", **recipe))


def run_of(job, knobs, **recipe):
    return Run(job, layout(job.model.num_layers, **knobs), Recipe(trainer="torchtitan", **recipe))


def plan(job, listed=None, libraries=(), **recipe):
    own = trainer(**recipe)
    space = own.narrowed(job, Space(listed=listed or {}), [])
    space = replace(space, theirs=own.own_settings(job).knobs, libraries=frozenset(libraries))
    return TrainingPlan(job, load_profile("torchtitan"), space)


def constants(run):
    module = ast.parse(render(run).files["torchtitan_layout.py"])
    return {node.targets[0].id: ast.literal_eval(node.value) for node in module.body if isinstance(node, ast.Assign)}


def knobs_in_file(run, folder):
    """As the launch file has them. 0.2 reads its own, and tests/real_trainers/ has 0.4 do so."""
    if "torchtitan.toml" in render(run).files:
        config = titan_config(run, folder)
        sizes = vars(config.parallelism)
        dispatcher = sizes["expert_parallel_comm_backend"].replace("standard", "alltoall")
        overlaps = (
            sizes["enable_async_tensor_parallel"] and config.compile.enable and "model" in config.compile.components
        )
        graphs, is_folded = False, sizes["expert_parallel_degree"] > 1
        axes = {"dp_replicate": "data_parallel_replicate", "dp_shard": "data_parallel_shard", "cp": "context_parallel"}
        axes |= {"tp": "tensor_parallel", "pp": "pipeline_parallel", "ep": "expert_parallel"}
        axes |= {"etp": "expert_tensor_parallel"}
        mesh = ParallelDims(**{axis: sizes[f"{key}_degree"] for axis, key in axes.items()}, world_size=16)
        expert_tp = mesh.etp if is_folded else mesh.tp
    else:
        found = constants(run)
        sizes, dispatcher, overlaps, graphs = (
            found[key] for key in ("PARALLELISM", "DISPATCHER", "ASYNC_TP", "CUDA_GRAPHS")
        )
        expert_tp = 1 if run.job.model.num_experts else sizes["tensor_parallel_degree"]
    schedules = {name: value for value, name in SPLIT_SCHEDULES.items()}
    return {
        "expert_tp": expert_tp,
        "zero_copies": sizes["data_parallel_replicate_degree"] if run.layout.zero_stage else 1,
        "schedule": schedules.get(sizes["pipeline_parallel_schedule"], 0),
        "dispatcher": options.DISPATCHERS.index(dispatcher),
        "tp_overlap": int(overlaps),
        "cuda_graphs": options.FULL_GRAPH * graphs,
    }


def test_it_can_be_told_every_knob_that_its_profile_has():
    profile = load_profile("torchtitan")
    abilities = {"etp": profile.folds_experts, "zero_group": profile.zero_groups, "schedule": profile.splits_backward}
    abilities |= {"dispatcher": profile.flex_dispatchers, "recompute": profile.recomputes_modules}
    abilities |= {"cuda_graphs": profile.usual_graphs != "none"}
    abilities |= {f"{axis}_overlap": getattr(profile, f"{axis}_overlap_when_on") for axis in ("tp", "dp", "ep")}
    assert {knob: bool(has) for knob, has in abilities.items()} == {one: one in Torchtitan.knobs for one in abilities}
    assert not profile.tp_overlap  # which would be assumed without its knob


@pytest.mark.parametrize(
    ("job", "listed", "recipe", "used"),
    [
        (DENSE, {"zero_group": (0, 4)}, {}, {"schedule", "zero_group"}),
        (DENSE, {}, {"config": ASYNC}, {"tp_overlap"}),
        (DENSE, {"tp_overlap": (0, 1)}, {}, {"tp_overlap", "schedule"}),
        (SPARSE, {"pp": (1,)}, {"config": DEEPSEEK}, {"etp", "dispatcher"}),
        (
            DENSE,
            {"cuda_graphs": (0, 3), "tp_overlap": (0, 1), "schedule": (0, 2)},
            {"version": NEW},
            {"cuda_graphs", "schedule", "tp_overlap", "zero_group"},
        ),
        (SPARSE, {"pp": (1,)}, {"command": FUNCTION}, {"etp", "dispatcher", "zero_group"}),
    ],
)
def test_the_launch_file_has_each_speed_up_of_a_layout_and_no_other(job, listed, recipe, used, tmp_path):
    planned = plan(job, listed | {"mbs": (1,), "cp": (1,)}, ("deepep", "hybridep"), **recipe)
    sample = [planned.best(), *(next(one for one in planned.bases if KNOBS[knob].is_used_by(one)) for knob in used)]
    for one in sample:
        assert all(knob.name in Torchtitan.knobs for knob in SEARCHED if knob.is_used_by(one))
        found = knobs_in_file(Run(job, one, Recipe(trainer="torchtitan", **recipe)), tmp_path)
        assert found == {knob: getattr(one, knob) for knob in found}


def test_a_speed_up_of_the_users_goes_where_the_layout_has_none(tmp_path):
    config = ASYNC + 'expert_parallel_comm_backend = "deepep"\npipeline_parallel_schedule = "DualPipeV"\n'
    found = knobs_in_file(run_of(DENSE, SPLIT, config=config), tmp_path)
    assert found["tp_overlap"] == found["dispatcher"] == found["schedule"] == 0


@pytest.mark.parametrize(
    ("job", "knobs", "recipe", "words"),
    [
        (DENSE, PIPELINE | {"schedule": options.ZBV}, {"config": COMPILED}, "under torch.compile"),
        (DENSE, PIPELINE | {"schedule": options.ZBV, "tp": 2, "dp": 4, "tp_overlap": 1}, {}, "TP overlap needs"),
        (DENSE, PIPELINE | {"schedule": options.ZBV}, {"config": toml_of("llama3", "8B_flex")}, "is compiled"),
        (DENSE, SPLIT | GRAPHS, {}, "before version 0.4"),
        (DENSE, SPLIT | {"cuda_graphs": options.LAYER_GRAPHS}, {"version": NEW}, "whole step"),
        (DENSE, {"cp": 4, "dp": 4, "zero_stage": 3, "zero_group": 2}, {}, "all ranks of CP 4"),
        (DENSE, SPLIT | {"zero_group": 1}, {}, "shards nothing"),
        (DENSE, SPLIT | {"recompute": options.CORE_ATTN}, {"version": NEW}, "core_attn recomputed"),
        *(
            (job(LLAMA_8B, nodes=2, card=card), SPLIT | GRAPHS, {"version": NEW}, "NVIDIA")
            for card in ("cpu", "mi355x")
        ),
        *(
            (job(LLAMA_8B, nodes=2, card=card), SPLIT | {"tp_overlap": 1}, {}, "NVLink")
            for card in ("cpu", "mi355x", "l4")
        ),
        (BLACKWELL, SPLIT, {"config": COMPILED}, "no TP in mxfp8"),
        (BLACKWELL, SPLIT | {"tp_overlap": 1}, {"version": NEW}, "no TP overlap in mxfp8"),
        (SPARSE, SPLIT | {"tp": 4, "dp": 4, "etp": 2, "ep": 4}, {}, "only an ETP of 1 or equal to TP"),
        (SPARSE, SPLIT | {"etp": 1}, {"command": FUNCTION}, "TP 2 to divide EP 1"),
        (SPARSE, SPREAD | {"dispatcher": options.DEEPEP}, {"config": toml_of("qwen3", "30B-A3B")}, "deepseek_v3"),
        (SPARSE, SPREAD | {"dispatcher": options.HYBRIDEP}, {"config": DEEPSEEK}, "before version 0.4"),
        (EXPERTS, SPREAD | {"dispatcher": options.DEEPEP}, {"command": FUNCTION}, "Hopper or later"),
        (SPARSE, SPREAD | GRAPHS | {"dispatcher": options.HYBRIDEP}, {"command": FUNCTION}, "expert_capacity"),
        (CAPPED, SPREAD, {"command": FUNCTION}, "only with the hybridep"),
    ],
)
def test_what_a_version_cannot_run_is_refused(job, knobs, recipe, words):
    assert words in trainer(**recipe).refusal(job, layout(job.model.num_layers, **knobs))


@pytest.mark.parametrize("version", [OLD, NEW])
def test_what_is_not_sure_to_start_or_to_pay_is_not_searched_by_itself(version):
    bases = plan(DENSE, {"cp": (1,), "mbs": (1,)}, version=version).bases
    assert not any(one.tp_overlap for one in bases)
    assert any(one.schedule for one in bases) == (version == OLD)
    assert any(one.zero_group and one.pp == 1 for one in bases) == (version == NEW)


def test_dualpipev_keeps_its_overlap_of_ep_only_where_the_user_had_it_and_nothing_is_recomputed(tmp_path):
    theirs = DEEPSEEK + '[parallelism]\npipeline_parallel_schedule = "DualPipeV"\n'
    for config, count, overlaps in ((theirs, 0, True), (theirs, 12, False), (DEEPSEEK, 0, False)):
        knobs = PIPELINE | {"ep": 8, "schedule": options.DUALPIPEV, "act_ckpt_layers": count}
        sizes = titan_config(run_of(SPARSE, knobs, config=config), tmp_path).parallelism
        assert sizes.pipeline_parallel_expert_parallel_overlap == overlaps


def test_mxfp8_gets_its_converters_unless_the_user_has_some(tmp_path):
    assert titan_config(run_of(BLACKWELL, SPLIT), tmp_path).model.converters == ["quantize.linear.mx"]
    config = titan_config(run_of(replace(BLACKWELL, model=SPARSE.model), SPREAD, config=DEEPSEEK), tmp_path)
    assert config.model.converters[1] == "quantize.grouped_mm.mx" and config.quantize.grouped_mm.mx.fqns == ["experts"]
    assert "router.gate" in config.quantize.linear.mx.filter_fqns
    theirs = LLAMA + 'converters = ["quantize.linear.mx"]\n'
    assert titan_config(run_of(BLACKWELL, SPLIT, config=theirs), tmp_path).model.converters == ["quantize.linear.mx"]
    assert "to fp8" in trainer(config=theirs.replace(".mx", ".float8")).job_refusal(BLACKWELL)


def test_numerics_that_its_file_would_leave_out_get_no_file():
    assert "bf16 gradients" in trainer().job_refusal(replace(DENSE, numerics=Numerics(gradient_precision="bf16")))
    assert "nvfp4" in trainer().job_refusal(replace(BLACKWELL, precision="nvfp4"))
    assert "expert_capacity" in trainer(config=DEEPSEEK).job_refusal(CAPPED)


@pytest.mark.parametrize("balance", ["natural", "balanced", "forced"])
def test_only_forced_routing_reaches_the_production_file_and_trials_always_force_it(balance, tmp_path):
    routed, is_forced = replace(SPARSE, routing=Routing(balance)), balance == "forced"
    run = run_of(routed, SPREAD, config=DEEPSEEK + "[debug]\nmoe_force_load_balance = true\n")
    assert titan_config(run, tmp_path).debug.moe_force_load_balance == is_forced
    assert constants(run_of(routed, SPREAD, command=FUNCTION))["FORCED_BALANCE"] == is_forced
    assert ("ignore the routers" in " ".join(render(run).warnings)) == is_forced
    assert titan_config(replace(run, trial=TrialRun(3, tmp_path)), tmp_path).debug.moe_force_load_balance


def test_gpt_oss_cannot_be_balanced_by_force_in_0_2():
    config = toml_of("gpt_oss", "20b")
    assert "cannot force" in trainer(config=config).job_refusal(replace(SPARSE, routing=Routing("forced")))
    assert "untrained router" in " ".join(render(run_of(SPARSE, SPREAD, config=config)).warnings)


@pytest.mark.parametrize(
    ("lines", "is_said"),
    [('selective_ac_option = "op"', True), ('mode = "memory_budget"', True), ('mode = "full"', False)],
)
def test_the_users_recomputation_of_operators_is_replaced_aloud(lines, is_said, tmp_path):
    run = run_of(DENSE, SPLIT, config=f"{LLAMA}[activation_checkpoint]\n{lines}\n")
    assert titan_config(run, tmp_path).activation_checkpoint.mode == "none"
    assert ("single operators" in " ".join(render(run).warnings)) == is_said


def test_the_loss_is_split_as_the_profile_assumes(tmp_path):
    run = run_of(DENSE, SPLIT, config=LLAMA + "[parallelism]\ndisable_loss_parallel = true\n")
    assert not titan_config(run, tmp_path).parallelism.disable_loss_parallel


@pytest.mark.parametrize(("job", "is_said"), [(EXPERTS, True), (SPARSE, False)])
def test_experts_that_run_one_by_one_are_named(job, is_said):
    assert ("one by one" in " ".join(render(run_of(job, SPREAD, config=DEEPSEEK)).warnings)) == is_said


def test_the_users_toml_and_options_give_their_knobs():
    config = """[parallelism]
        tensor_parallel_degree = 2
        expert_parallel_degree = 4
        data_parallel_replicate_degree = 2
        pipeline_parallel_degree = 2
        pipeline_parallel_schedule = "1F1B"
        expert_parallel_comm_backend = "deepep"
        enable_async_tensor_parallel = true
        [debug]
        moe_force_load_balance = true"""
    command = (*TRAIN, "--parallelism.pipeline-parallel-schedule=ZBVZeroBubble", "--compile.enable")
    own = trainer(config=config, command=command).own_settings(SPARSE)
    assert own.knobs == {"schedule": options.ZBV, "zero_group": 2, "etp": 1, "dispatcher": 1, "tp_overlap": 1}
    assert (own.libraries, own.balance) == ({"deepep"}, "forced")
    off = (*command, "--parallelism.no-enable-async-tensor-parallel")
    assert "tp_overlap" not in trainer(config=config, command=off).own_settings(SPARSE).knobs
    assert not trainer(config="[parallelism]\ntensor_parallel_degree = 'x'").own_settings(SPARSE).knobs


def test_the_source_of_the_users_function_gives_their_knobs():
    source = """
def base():
    return apply_transforms(helper(), [transform.AsyncTensorParallelTransform()])
def helper():
    return base, TokenDispatcherTransform(dispatcher=HybridEPTokenDispatcher)
def another():
    return ParallelismConfig(pipeline_parallel_schedule="DualPipeV")
"""
    Path("mine.py").write_text(source)
    space = request(
        "search_config=llama/8b", "engine=torchtitan", f"production.command={' '.join(FUNCTION)}"
    ).workload.space
    assert (space.theirs, space.libraries) == ({"tp_overlap": 1, "dispatcher": options.HYBRIDEP}, {"hybridep"})
    assert "tp_overlap" not in space.absent
    Path("mine.py").write_text("def (")
    assert not trainer(command=FUNCTION).own_settings(DENSE).knobs


@pytest.mark.parametrize(
    ("buffers", "version", "libraries"),
    [
        *(("Buffer", OLD, {"deepep"}), ("Buffer", NEW, set()), ("ElasticBuffer", OLD, set())),
        ("ElasticBuffer, HybridEPBuffer", NEW, {"deepep", "hybridep"}),
    ],
)
def test_deep_ep_counts_if_it_has_the_buffer_that_the_version_imports(buffers, version, libraries):
    found = trainer(version=version, installation=Installation(str(version), Path("packages")))
    assert not found.own_settings(SPARSE).libraries
    write_atomically(Path("packages/deep_ep/__init__.py"), f"from .buffers import {buffers}\n")
    assert found.own_settings(SPARSE).libraries == libraries
