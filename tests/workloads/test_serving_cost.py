"""The estimate_batch of generation, against figures that can be worked out by hand."""

from dataclasses import replace

import pytest

from hpsearch.config.catalog import load_server
from hpsearch.core.generation import Generation
from hpsearch.core.layout import Layout
from hpsearch.core.space import Space
from hpsearch.core.trial import Status
from hpsearch.cost.stages import split_layers
from hpsearch.models import FAMILIES
from hpsearch.workloads.serve.cost import estimate_batch
from hpsearch.workloads.serve.plan import ServingPlan
from tests.builders import LLAMA_8B, job

VLLM, CHAT = load_server("vllm"), Generation(input_len=1000, output_len=25)


def of(model=LLAMA_8B, generation=CHAT, pp=1, **knobs):
    layout = Layout(pp=pp, stage_layers=split_layers(model.total_layers, pp), **knobs)
    return estimate_batch(job(model, nodes=2), VLLM, generation, layout)


def per_token(estimate):
    return CHAT.time_per_token(estimate.step_time, estimate.first_token)


@pytest.mark.parametrize(("tp", "pp", "share"), [(1, 1, 1), (8, 1, 8), (2, 4, 8), (16, 1, 8)])
def test_llama_3_8b_caches_128_kib_a_token_and_ranks_beyond_its_kv_heads_hold_copies(tp, pp, share):
    assert of(tp=tp, pp=pp, mbs=4).cache_bytes == 4 * 1024 * 128 * 2**10 / share


def test_weights_are_counted_whole_and_each_beam_has_a_cache():
    assert of().memory.weights == 2 * 8_030_261_248
    assert of(generation=replace(CHAT, beam_width=4)).cache_bytes == 4 * of().cache_bytes


def test_an_encoder_decoder_caches_its_input_and_its_output_in_the_decoder_alone():
    t5 = FAMILIES["t5"].of_size(11e9).build().reshaped(seq_length=1000, decoder_seq_length=25)
    assert of(t5).cache_bytes == 24 * (1000 + 25) * 2 * 4096 * 2


def test_a_lone_token_takes_about_as_long_as_reading_the_weights_that_it_uses():
    mixtral = FAMILIES["mixtral"].of_size(47e9).build()
    for model, used in ((LLAMA_8B, 7.5e9), (mixtral, 12.7e9)):
        assert 1 < per_token(of(model)) / (2 * used / 2039e9) < 2
    assert per_token(of(mixtral, mbs=32)) > 2 * 46e9 / 2039e9


def test_a_pipeline_does_not_speed_up_one_prompt_but_overlaps_many():
    assert of(pp=4).step_time > of().step_time
    assert of(pp=4, mbs=64).first_token < of(mbs=64).first_token / 2


def test_a_listed_size_always_appears_with_its_reason():
    space = Space().listing(tp=(1, 3, 16), pp=(1,), mbs=(1, 4096))
    plan = ServingPlan(replace(job(LLAMA_8B), generation=CHAT), VLLM, space)
    rows = {(row.layout.tp, row.layout.mbs): row for row in plan.candidates}
    assert len(rows) == 6 and [rows[1, batch].status for batch in (1, 4096)] == [Status.OK, Status.OOM]
    assert "32 attention heads" in rows[3, 1].reason and "8 GPUs" in rows[16, 1].reason
