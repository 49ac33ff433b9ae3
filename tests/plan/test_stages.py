"""The closed forms for pipelines, against torch's own schedules played out step by step."""

from collections import Counter

import pytest
from torch.distributed.pipelining import schedules

from hpsearch.plan.stages import in_flight, split_layers


def interleaved_order(pp, vp, micro_batches, stage):
    schedule = object.__new__(schedules.ScheduleInterleaved1F1B)
    vars(schedule).update(n_local_stages=vp, pp_group_size=pp, microbatches_per_round=pp, _n_microbatches=micro_batches)
    return [action for action in schedule._calculate_single_rank_operations(stage) if action]


@pytest.mark.parametrize(("layers", "pp", "vp"), [(8, 2, 2), (30, 4, 2), (23, 2, 5), (50, 3, 4), (22, 8, 3)])
@pytest.mark.parametrize("rounds", [1, 2, 7])
def test_layers_in_flight_match_the_interleaved_schedule(layers, pp, vp, rounds):
    chunks = split_layers(layers, pp * vp)
    for stage in range(pp):
        waiting, most = Counter(), 0
        for action in interleaved_order(pp, vp, rounds * pp, stage):
            waiting[action.stage_index] += 1 if action.computation_type == schedules.FORWARD else -1
            most = max(most, sum(chunks[index] * count for index, count in waiting.items()))
        predicted = in_flight(chunks[stage::pp], stage, pp, rounds * pp)
        assert sum(size * count for size, count in predicted) == most
