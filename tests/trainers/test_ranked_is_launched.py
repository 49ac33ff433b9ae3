"""Every speed-up that a trainer's predictions assume is on in its launch file."""

import re

import pytest

from hpsearch.config.catalog import load_profile
from hpsearch.core.knobs import KNOBS
from hpsearch.core.space import Space
from hpsearch.models import FAMILIES
from hpsearch.trainers.registry import PRODUCTION_TRAINERS, TRAINERS
from tests.builders import job
from tests.trainers.launches import render, runs

EXPERTS = job(FAMILIES["qwen3_moe"].of_size(30e9).build(), nodes=4, batch=256, card="h100")
SWITCHED = ("etp", "zero_group", "schedule", "dispatcher", "recompute", "cuda_graphs")
SWITCHED += ("tp_overlap", "dp_overlap", "ep_overlap")
# What a profile assumes of every layout, and the trainer does only if it is told. The others assume their defaults.
ALWAYS = {
    "megatron": ["--moe-grouped-gemm", "--moe-permute-fusion", "--moe-token-dispatcher-type (alltoall|flex)"],
    "bridge": ["moe_grouped_gemm=true", "moe_permute_fusion=true", "moe_token_dispatcher_type=(alltoall|flex)"],
    "nemo": ["moe_grouped_gemm=true", "moe_token_dispatcher_type=alltoall", "activation=fast-swiglu"],
    "deepspeed": ['"overlap_comm": true|"stage": 0'],
}


def files_of(run):
    script = render(run)
    return " ".join([*map(str, script.words), *script.files.values()])


@pytest.mark.parametrize("name", PRODUCTION_TRAINERS)
@pytest.mark.slow
def test_each_speed_up_of_an_offered_layout_is_in_its_file(name):
    offered = runs(name, EXPERTS, 60, Space(libraries=frozenset({"deepep", "hybridep"})))
    for run in offered:
        text = files_of(run)
        assert [words for words in ALWAYS.get(name, []) if not re.search(words, text)] == []
        for knob in (knob for knob in SWITCHED if KNOBS[knob].is_used_by(run.layout)):
            without = type(run)(run.job, run.layout.but(**{knob: KNOBS[knob].off}), run.recipe)
            assert knob in TRAINERS[name].knobs and files_of(without) != text, knob


@pytest.mark.parametrize("name", [name for name in PRODUCTION_TRAINERS if name not in ALWAYS])
def test_the_other_profiles_assume_no_overlap_or_kernel_that_would_need_a_setting(name):
    profile = load_profile(TRAINERS[name].profile)
    built_in = {"torchtitan": {"rms_norm", "experts"}}.get(name, set())
    assert profile.fused == built_in and not profile.tp_overlap and not profile.vendor_attention
