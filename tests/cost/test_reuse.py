"""A cost model that reuses another's caches, against one that starts from nothing."""

from dataclasses import replace
from itertools import permutations

import pytest

from hpsearch.config.catalog import load_profile
from hpsearch.core.numerics import Routing
from hpsearch.cost.model import CostModel
from tests.builders import job, layout, request

MIXTRAL = request("search_config=mixtral/8x7b", "hardware=h100").job.model
MEGATRON = load_profile("megatron")
ON_A_NODE = job(MIXTRAL, gpus=6, card="h100", batch=240)
IN_A_RACK = job(MIXTRAL, gpus=4, nodes=2, card="gb200", batch=240)
TWO_NODES = job(MIXTRAL, nodes=2, card="h100", batch=240)
JOBS = [
    *(ON_A_NODE.on_nodes(nodes) for nodes in (1, 2, 4)),  # four GPUs do not tile a node of six
    *(IN_A_RACK.on_nodes(nodes) for nodes in (2, 16, 20, 32, 38)),  # which take 2, 16, 10, 16 and 2 nodes of each rack
    *(TWO_NODES, TWO_NODES.on_nodes(4), replace(TWO_NODES, global_batch_size=480)),
    *(replace(TWO_NODES, precision="fp8"), replace(TWO_NODES, routing=Routing())),
    job(MIXTRAL, nodes=2, card="a100", batch=240),
    job(MIXTRAL.reshaped(num_layers=16), nodes=2, card="h100", batch=240),
]
LAYOUTS = [
    *({"tp": 4}, {"tp": 2, "dp": 8, "ep": 8}, {"pp": 2}, {"tp": 2, "cp": 8}),
    *({"tp": 4, "tp_overlap": True}, {"dp": 8, "ep": 8, "ep_overlap": True}),
]


def estimates(cost):
    layers = cost.job.model.total_layers
    return [cost.estimate(layout(layers, **knobs)) for knobs in LAYOUTS]


def test_estimates_are_the_same_whichever_model_was_reused():
    costs = [CostModel(one, profile) for one in JOBS for profile in (MEGATRON, load_profile("generic"))]
    fresh = {cost: estimates(cost) for cost in costs}
    for earlier, later in permutations(costs, 2):
        reusing = CostModel(later.job, later.profile)
        reusing.reuse(earlier)
        assert estimates(reusing) == fresh[later]


@pytest.mark.parametrize("other", [TWO_NODES.on_nodes(4), replace(TWO_NODES, global_batch_size=480)])
def test_another_node_count_or_batch_costs_no_slice_again(other):
    earlier, later = CostModel(TWO_NODES, MEGATRON), CostModel(other, MEGATRON)
    later.reuse(earlier)
    assert later.pieces(layout(32, tp=4)) is earlier.pieces(layout(32, tp=4))
