"""Whole searches on trainers that log oddly, fail once, or are fastest where that is not expected."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hpsearch.backends.launch import Launch
from hpsearch.cli import main
from hpsearch.core.trial import Outcome, Source, Status
from hpsearch.search.ranking import rank
from tests.builders import GPT, job, plan, stored_outcomes
from tests.search.simulated import search, timed
from tests.stand_in import FOLDER, STEADY, failed, on_script, ranked
from tests.trainers.test_output import NETWORK, WATCHDOG, judged


@pytest.mark.parametrize("strategy", ["guided", "tpe"])
@pytest.mark.parametrize("batch", [8, 64])
def test_a_micro_batch_of_1_wins_a_short_pipeline_although_larger_ones_ran(tmp_path, strategy, batch):
    sizes = {"tp": (1,), "pp": (4,), "vp": (1,), "mbs": (1, 2, 4), "act_ckpt_layers": (0,)}
    planned = plan(job(gpus=4, batch=batch), **sizes)
    fastest = planned.estimate(planned.best()).step_time

    def run(order):
        bubble = 3 * order.layout.mbs / batch
        return timed(fastest * (1 + bubble), round(planned.estimate(order.layout).memory.total))

    larger = plan(planned.job, **sizes | {"mbs": (2, 4)})
    assert search(larger, tmp_path, run, strategy)[0]
    results, _ = search(planned, tmp_path, run, strategy)
    assert rank(planned, Source.MEASURED, results, 1).ranked[0].layout.mbs == 1


def test_timings_that_only_a_middle_node_prints_are_read():
    outcome = judged("starting\n", "step_time: 2\n" * 7, "")
    assert (outcome.status, outcome.step_time) == (Status.OK, 2)


def test_a_layout_that_prints_no_timings_fails_and_its_neighbours_keep_their_own():
    body = """
    for _ in 1 2 3 4 5 6 7; do
        echo "[rank0]:working"
        [ $HPSEARCH_MBS = 2 ] || echo "[rank1]:step_time: $HPSEARCH_MBS"
        echo "[rank2]:working"
    done
    """
    assert main(on_script(body, ranks=3, mbs=(1, 2, 4))) == 0
    assert [(row["MBS"], row["Time per Step"]) for row in ranked()] == [("1", "1.0"), ("4", "4.0")]
    assert [(row["MBS"], row["Status"], row["Time per Step"]) for row in failed()] == [("2", "error", "")]


@pytest.mark.parametrize("memory_gb", [0.07, 80], ids=["predicted to be tight", "predicted to fit with ease"])
def test_an_oom_in_tritons_words_leads_to_the_same_micro_batch_with_checkpointing(memory_gb):
    body = """
    case $HPSEARCH_MBS/$HPSEARCH_ACT_CKPT_LAYERS in
        4/0) echo 'RuntimeError: Triton Error [CUDA]: out of memory'; exit 1;;
        4/*) seconds=1.1;;
        1/0) seconds=2.0;;
        *) seconds=2.4;;
    esac
    yes step_time: $seconds | head -n $HPSEARCH_MAX_STEPS
    """
    keys = ["engine.knobs=[mbs,act_ckpt_layers]", "strategy=guided", f"hardware.memory_gb={memory_gb}"]
    assert main(on_script(body, *keys, mbs=(1, 4))) == 0
    assert (ranked()[0]["MBS"], ranked()[0]["Time per Step"]) == ("4", "1.1")
    assert [(row["MBS"], row["Act Ckpt Layers"], row["Status"]) for row in failed()] == [("4", "0", "oom")]


@pytest.mark.parametrize(("needed", "winner"), [(10, (4, 10)), (32, (4, 32)), (33, (1, 0))])
def test_after_an_unforeseen_oom_the_fewest_checkpoints_that_fit_are_found_in_a_few_trials(tmp_path, needed, winner):
    roomy = plan(job(GPT.reshaped(num_layers=32), gpus=1, batch=24), mbs=(1, 4))

    def run(order):
        mbs, count = order.layout.mbs, order.layout.act_ckpt_layers
        seconds = {1: 2, 4: 1}[mbs] * (1 + count / 100)
        return Outcome(Status.OOM) if mbs == 4 and count < needed else timed(seconds, size=None)

    results, _ = search(roomy, tmp_path, run, "guided")
    best = rank(roomy, Source.MEASURED, results, 1).ranked[0].layout
    assert (best.mbs, best.act_ckpt_layers) == winner and len(results) <= 8


@pytest.mark.parametrize("error", [NETWORK, WATCHDOG], ids=["cause on the next line", "watchdog"])
def test_a_layout_that_meets_a_fault_of_the_network_runs_again_and_wins(error):
    Path("error").write_text(error)
    body = f"if [ $HPSEARCH_MBS = 1 ] && [ -e error ]; then cat error; rm error; exit 1; fi; {STEADY}"
    assert main(on_script(body, "strategy=guided")) == 0
    assert not Path("error").exists() and ranked()[0]["MBS"] == "1" and failed() == []


def test_another_argument_in_the_command_reuses_nothing_and_deletes_nothing():
    def winner_with(seconds):
        body = "echo $1 >>runs; yes step_time: $1 | head"
        assert main(on_script(body, f"engine.command=bash trainer.sh {seconds}", mbs=[1])) == 0
        return float(ranked()[0]["Time per Step"])

    assert [winner_with(seconds) for seconds in (1, 2, 1)] == [1, 2, 1]
    assert Path("runs").read_text().split() == list("1122") and len(stored_outcomes(FOLDER)) == 4


def test_two_trials_at_once_on_one_node_get_a_port_each(launcher, tmp_path):
    (script := tmp_path / "run.sh").write_text(
        f"echo $MASTER_PORT; echo >>'{tmp_path}/up'; until [ $(wc -l <'{tmp_path}/up') = 2 ]; do sleep 0.05; done"
    )
    launches = [
        Launch(script=script, folder=tmp_path / name, ranks=1, max_seconds=60, stall_seconds=60) for name in "ab"
    ]
    with ThreadPoolExecutor(2) as pool:
        assert [ending.reason for ending in pool.map(launcher.run, launches)] == ["finished"] * 2
    assert len({int((launch.folder / "rank0.log").read_text()) for launch in launches}) == 2
