"""What every family must do, from its config.json on: agree with stock transformers, and be traced."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from hpsearch.config.catalog import load_profile
from hpsearch.core.timing import Budget
from hpsearch.cost.model import timing_key
from hpsearch.cost.stages import cut_stages
from hpsearch.models import FAMILIES
from hpsearch.models.blocks import Recurrent
from hpsearch.worker.building import transformers_config
from tests.builders import job, layout, plan, spec
from tests.models.configs import ALL_TOYS, TOYS, WHOLE_TOYS, model_of, stock, widened
from tests.worker.ranks import Probes, assert_trains_as, logits_of, run_trial

each_toy = pytest.mark.parametrize("config", ALL_TOYS.values(), ids=ALL_TOYS)


def cut(model, **knobs):
    chunks = knobs.get("pp", 1) * knobs.get("vp", 1)
    return layout(**{"stage_layers": cut_stages(model, load_profile("torch"), chunks)} | knobs)


def trial_of(name, **knobs):
    model = model_of(ALL_TOYS[name], 16)
    return ALL_TOYS[name], spec(model, cut(model, **knobs), batch=8, even_routing=False)


EP = {"dp": 2, "ep": 2}
WITHOUT_SP = {"tp": 2, "dp": 2, "mbs": 4, "sequence_parallel": False}
TRIALS = {name: trial_of(name, tp=2, pp=2, mbs=4, act_ckpt_layers=1) for name in TOYS} | {
    "t5 cut inside both stacks": trial_of("t5", pp=4, mbs=2, stage_layers=(1, 2, 1, 1)),
    "t5 cut between its stacks, interleaved": trial_of("t5", pp=2, vp=2, dp=2, mbs=2, stage_layers=(0, 2, 3, 0)),
    "t5 zero 3 without sequence parallelism": trial_of("t5", **WITHOUT_SP, zero_stage=3, act_ckpt_layers=4),
    "bert zero 1 without sequence parallelism": trial_of("bert", **WITHOUT_SP, zero_stage=1),
    "qwen3 without sequence parallelism": trial_of("qwen3", **WITHOUT_SP),
    "mixtral ep 4": trial_of("mixtral", dp=4, ep=4),
    "mixtral ep 2 of 4 replicas, zero 3": trial_of("mixtral", dp=4, ep=2, zero_stage=3, act_ckpt_layers=2),
    "mixtral ep with tp": trial_of("mixtral", tp=2, dp=2, ep=2, mbs=4, zero_stage=1),
    "mixtral ep without sequence parallelism": trial_of("mixtral", **WITHOUT_SP, ep=2),
    "mixtral ep with pp": trial_of("mixtral", pp=2, dp=2, ep=2, mbs=2, act_ckpt_layers=1),
}
for name in ("qwen3_moe", "deepseek_v3"):
    TRIALS |= {
        f"{name} ep 4, zero 3": trial_of(name, dp=4, ep=4, zero_stage=3),
        f"{name} ep with tp": trial_of(name, tp=2, dp=2, ep=2, mbs=4, zero_stage=1),
        f"{name} ep without sequence parallelism": trial_of(name, **WITHOUT_SP, ep=2),
        f"{name} ep with an uneven pp": trial_of(name, pp=2, vp=2, dp=2, ep=2, stage_layers=(1, 2, 1, 0)),
    }
TRIALS |= {name: trial_of(name, dp=2, mbs=4, zero_stage=3, act_ckpt_layers=1) for name in WHOLE_TOYS}


@pytest.fixture(scope="module")
def probes(launcher, tmp_path_factory):
    return Probes(launcher, tmp_path_factory.mktemp("probes"), [trial for _, trial in TRIALS.values()])


def test_every_family_has_a_toy():
    assert {model_of(config).family for config in ALL_TOYS.values()} == set(FAMILIES)


@each_toy
def test_parameters_and_flops_equal_transformers(config):
    model, network = model_of(config, 16), stock(config)
    tokens, labels = (torch.zeros(1, model.lengths[at], dtype=torch.long) for at in (0, -1))
    with FlopCounterMode(display=False) as counter:
        logits_of(network, tokens, labels).sum().backward()
    assert model.num_parameters == network.num_parameters()
    if not any(isinstance(block, Recurrent) for block in model.layer_blocks):
        assert model.flops_per_sequence == counter.get_total_flops()
    # The counter takes the gradient of a depthwise convolution for that of a full one, so there only this holds.
    with FlopCounterMode(display=False) as counter:
        logits_of(network, tokens, labels)
    assert model.flops_per_sequence == 3 * counter.get_total_flops()


@pytest.mark.parametrize("name", FAMILIES)
def test_a_familys_own_shapes_are_what_transformers_builds_and_saves(name):
    model = FAMILIES[name].of_size(3e9).build()
    saved = transformers_config(model).to_dict()
    with torch.device("meta"):
        assert model.num_parameters == stock(saved).num_parameters()
    assert model_of(saved).num_parameters == model.num_parameters


@pytest.mark.parametrize("case", TRIALS)
@pytest.mark.slow
def test_losses_and_gradient_norms_equal_a_single_process(probes, case):
    config, trial = TRIALS[case]
    assert_trains_as(stock(config), trial, probes[trial])


@pytest.mark.slow
def test_a_rank_holds_only_its_own_experts(probes):
    trial = TRIALS["mixtral ep 4"][1]
    experts = 4 * 4 * 3 * 32 * 88
    assert {record["held"] for record in probes[trial]} == {trial.model.num_parameters - experts * 3 / 4}


@pytest.mark.parametrize(
    ("name", "knobs", "kinds"),
    [("t5", {"tp": 2}, 2), ("mixtral", EP, 1), ("deepseek_v3", EP | {"tp": 2}, 2), ("qwen3_moe", EP, 2)],
)
def test_a_slice_times_every_kind_of_layer(launcher, tmp_path, name, knobs, kinds):
    model, part = model_of(TOYS[name], 16), layout(2, **knobs)
    (report,) = run_trial(launcher, spec(model, part, 2, task="slice", budget=Budget(3, 60)), tmp_path)
    assert report.layout == part
    cost = plan(job(model, gpus=2, batch=2)).cost.with_timings({timing_key(part): report.pieces})
    plain = [kind[0].time for kind in cost.pieces(part).layers]
    timed = [report.pieces.layer, *(seconds for seconds, _ in report.pieces.other_layers)]
    assert [sum(time) - time.tp_traffic - time.ep_traffic for time in plain] == pytest.approx(timed)
    assert len(timed) == kinds and min(timed) > 0


@pytest.mark.parametrize("config", TOYS.values(), ids=TOYS)
@pytest.mark.slow
def test_its_estimated_memory_is_within_5_percent_of_a_trace(launcher, tmp_path, config):
    toy = model_of(config, 512)
    wide = toy.reshaped(hidden_size=1024, num_heads=8, num_kv_heads=toy.num_kv_heads * 2, head_size=None)
    model = wide.reshaped(ffn_hidden_size=4096, vocab_size=32000, max_positions=None)
    if model.balances_stages:  # its other widths must keep up
        model = widened(toy, 32).reshaped(vocab_size=32000)
    assert_estimated_as_traced(launcher, tmp_path, model, cut(model, pp=2, dp=4, mbs=8, act_ckpt_layers=1))


@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3"])
def test_so_is_that_of_todays_experts_under_tp_pp_and_ep(launcher, tmp_path, name):
    model = widened(model_of(TOYS[name], 512), 32)
    assert_estimated_as_traced(launcher, tmp_path, model, cut(model, tp=2, pp=2, dp=2, ep=2, mbs=8, zero_stage=1))


@pytest.mark.parametrize("name", WHOLE_TOYS)
@pytest.mark.slow
def test_so_is_that_of_a_model_that_runs_whole(launcher, tmp_path, name):
    model = widened(model_of(WHOLE_TOYS[name], 256), 16)
    assert_estimated_as_traced(launcher, tmp_path, model, cut(model, dp=8, mbs=16, zero_stage=1))


def assert_estimated_as_traced(launcher, tmp_path, model, shape):
    estimate = plan(job(model, batch=128)).estimate(shape)
    trace = spec(model, shape, 128, precision="bf16", trace_stage=estimate.fullest_stage)
    (report,) = run_trial(launcher, trace, tmp_path)
    assert report.layout == shape
    assert estimate.memory.allocated == pytest.approx(report.allocated_bytes, rel=0.05)
