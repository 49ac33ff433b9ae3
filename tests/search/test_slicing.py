import pytest

from hpsearch.core.trial import Outcome, PieceTimes, Source, Status
from hpsearch.search.identity import search_identity, trial_identity
from hpsearch.search.ranking import rank
from tests.builders import job, plan
from tests.search.simulated import search


def sliced(layer):
    return Outcome(Status.OK, pieces=PieceTimes(0, layer, layer * 4 / 3, 0, 0, 0))


def test_each_slice_runs_once_and_its_times_add_up_to_whole_steps(tmp_path):
    """A micro-batch of 1 takes 0.1 s and one of 4 takes 0.3 s, so 32 sequences take 3.2 s and 2.4 s."""
    alone = plan(job(gpus=1, batch=32, memory_gb=500), mbs=(1, 4), act_ckpt_layers=(0, 32))
    ran = []

    def run(order):
        ran.append(order.layout.mbs)
        return sliced({1: 0.1, 4: 0.3}[order.layout.mbs] / 32)

    results, _ = search(alone, tmp_path, run, source=Source.PROFILED)
    times = {(result.layout.mbs, result.layout.act_ckpt_layers): result.step_time for result in results}
    assert times == pytest.approx({(1, 0): 3.2, (4, 0): 2.4, (1, 32): 3.2 * 4 / 3, (4, 32): 3.2}, rel=0.01)
    assert sorted(ran) == [1, 4]


def test_a_slice_that_fails_takes_its_layouts_out_of_the_ranking(tmp_path):
    cluster = plan(job(nodes=4, batch=256))
    results, _ = search(
        cluster,
        tmp_path,
        lambda order: Outcome(Status.OOM, "full") if order.layout.tp == 1 else sliced(0.01),
        source=Source.PROFILED,
    )
    ranking = rank(cluster, Source.PROFILED, results, 1000)
    assert {result.layout.tp for result in ranking.failed} == {1}
    assert min(result.layout.tp for result in ranking.ranked) == 2


@pytest.mark.parametrize("source", [Source.PROFILED, Source.MEASURED])
def test_only_slices_are_shared_between_node_counts(source):
    few, many = (trial_identity(search_identity(job(nodes=nodes), source, {})) for nodes in (2, 64))
    assert (few == many) == (source is Source.PROFILED)
