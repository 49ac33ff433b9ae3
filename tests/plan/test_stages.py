from collections import Counter

import pytest

from hpsearch.config.catalog import load_trainer
from hpsearch.models import FAMILIES
from hpsearch.plan.stages import Stages, cut_stages, in_flight, split_layers
from tests.builders import layout
from tests.plan.schedules import order_of


@pytest.mark.parametrize(("layers", "pp", "vp"), [(8, 4, 1), (8, 2, 2), (30, 4, 2), (23, 2, 5), (50, 3, 4), (22, 8, 3)])
@pytest.mark.parametrize("rounds", [1, 2, 7])
def test_layers_in_flight_match_the_interleaved_schedule(layers, pp, vp, rounds):
    chunks = split_layers(layers, pp * vp)
    for stage in range(pp):
        waiting, most = Counter(), 0
        for chunk, forward, _ in order_of(pp, vp, rounds * pp, stage):
            waiting[chunk] += 1 if forward else -1
            most = max(most, sum(chunks[index] * count for index, count in waiting.items()))
        moments = in_flight(Stages((0,) * layers, layout(layers, pp=pp, vp=vp)).each[stage], rounds * pp)
        assert max(sum(len(chunk) * count for chunk, count in waiting) for waiting in moments) == most


def test_a_cut_by_cost_leaves_the_last_stage_room_for_the_head():
    assert cut_stages(FAMILIES["llama"].shape_of_size(8e9), load_trainer("nanotron"), 4) == (9, 9, 8, 6)
