import math
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

from hpsearch.backends.launch import Ending, Launch
from hpsearch.core.failures import Cause
from hpsearch.core.protocol import RankReport, report_file, write_message
from hpsearch.core.request import TrialSettings
from hpsearch.core.timing import Step
from hpsearch.core.trial import Fault, Order, Source, Status
from hpsearch.trainers.builtin.engine import TorchEngine, read_outcome
from tests.builders import GPT, job, layout, plan, spec

ASKED = layout(dp=3)
GOOD = RankReport(
    status=Status.OK, layout=ASKED, steps=(Step(9), Step(1), Step(1.02)), allocated_bytes=5, device_bytes=7
)
LOST_PEER = RankReport(status=Status.ERROR, message="Connection reset by peer", finished_at=2)


def outcome_of(folder, reports, ending=Ending("finished")):  # noqa: B008
    for rank, report in enumerate(reports):
        if report:
            write_message(report_file(folder, rank), report)
    launch = Launch(module="", folder=folder, ranks=3, max_seconds=60, stall_seconds=5, share_imports=False)
    return read_outcome(spec(GPT, ASKED, batch=3), launch, ending)


def test_memory_is_that_of_the_fullest_rank_wherever_it_is(tmp_path):
    outcome = outcome_of(tmp_path, [GOOD, replace(GOOD, device_bytes=70), GOOD])
    assert (outcome.status, outcome.step_times, outcome.device_bytes) == (Status.OK, (1, 1.02), 70)


@pytest.mark.parametrize(
    ("reports", "ending", "status", "words"),
    [
        ([GOOD, None, GOOD], Ending("finished"), Status.ERROR, "rank 1 exited with code 0 and left no report"),
        ([GOOD, GOOD, replace(GOOD, layout=layout(dp=2))], Ending("finished"), Status.ERROR, "but it ran tp1_pp1_dp2"),
        ([replace(GOOD, steps=(Step(9), Step(4), Step(1)))] * 3, Ending("finished"), Status.ERROR, "still warming up"),
        ([replace(GOOD, steps=(Step(1, applied=False),) * 9)] * 3, Ending("finished"), Status.ERROR, "skipped"),
        ([LOST_PEER, RankReport(status=Status.OOM, finished_at=3), None], Ending("failed", 0, 1), Status.OOM, "rank 1"),
        (
            [LOST_PEER, replace(LOST_PEER, message="bug", finished_at=1), None],
            Ending("failed", 0, 1),
            Status.ERROR,
            "bug",
        ),
        ([LOST_PEER, None, None], Ending("failed", 2, -11), Status.ERROR, "rank 2 was ended by signal 11"),
        ([LOST_PEER, None, None], Ending("host_oom", 1, -9), Status.HOST_OOM, "rank 1"),
        ([None] * 3, Ending("stalled"), Status.TIMEOUT, "no progress for 5 s"),
        ([GOOD, GOOD, None], Ending("timeout"), Status.TIMEOUT, "max_minutes_per_run"),
    ],
)
def test_anything_short_of_success_on_every_rank_is_a_failure(tmp_path, reports, ending, status, words):
    outcome = outcome_of(tmp_path, reports, ending)
    assert (outcome.status, outcome.step_time, outcome.device_bytes) == (status, None, None)
    assert words in outcome.message and (outcome.fault is not None) == status.may_be_a_mishap


def test_a_loss_of_nan_survives_the_report(tmp_path):
    diverged = replace(GOOD, steps=(Step(9, loss=5), Step(1, loss=math.nan), Step(1, loss=math.inf)))
    outcome = outcome_of(tmp_path, [diverged] * 3)
    assert (outcome.status, outcome.message) == (Status.DIVERGED, "its loss was nan at step 2")


def test_the_fault_is_that_of_the_cause_even_where_an_echo_was_reported_first(tmp_path):
    echo, cause = replace(LOST_PEER, cause=Cause.LOST_PEER), replace(LOST_PEER, cause=Cause.REFUSAL, finished_at=3)
    assert outcome_of(tmp_path, [echo, cause, echo], Ending("failed", 0, 1)).fault is Fault.LAYOUT
    assert outcome_of(tmp_path, [echo, echo, echo], Ending("failed", 0, 1)).fault is Fault.CLUSTER


def test_every_layout_reports_the_loss_of_the_whole_batch_and_runs_the_steps_that_it_must(launcher, tmp_path):
    tiny = job(GPT.reshaped(num_layers=2), gpus=2, batch=2, card="cpu", precision="fp32")
    engine = TorchEngine(tiny, Source.MEASURED, TrialSettings(max_steps=20, tolerance=10), launcher)
    first, second = (
        engine.run(Order(layout(2, **knobs), min_steps=14), None, tmp_path / "trial")
        for knobs in ({"pp": 2}, {"tp": 2})
    )
    assert first.steps_run >= 14 <= second.steps_run and first.memory_by_step == ()
    for outcome in (first, second):
        assert outcome.losses == pytest.approx([math.log(GPT.vocab_size)] * outcome.steps_run, rel=0.05)


def run(launcher, folder, job, shape):
    engine = TorchEngine(job, Source.MEASURED, TrialSettings(max_steps=8, stall_seconds=60), launcher)
    return engine.run(Order(shape), plan(job).estimate(shape), folder)


def test_a_real_oom_on_one_rank_is_an_oom_and_costs_only_its_trial(launcher, tmp_path):
    """Only the last stage has logits, so the first is left waiting for a peer that died."""
    capped = job(
        GPT.reshaped(vocab_size=60_000, seq_length=64), gpus=2, batch=32, card="cpu", precision="fp32", memory_gb=0.25
    )

    too_large = run(launcher, tmp_path, capped, layout(pp=2, mbs=32))
    assert too_large.status is Status.OOM
    assert too_large.message.startswith("rank 1") and "can't allocate memory" in too_large.message

    assert run(launcher, tmp_path, replace(capped, global_batch_size=2), layout(pp=2)).status is Status.OK


def test_a_folder_name_is_only_text(launcher, tmp_path):
    folder = tmp_path / "a b?c#d $(e) 'f'%20"
    assert (
        run(launcher, folder, job(GPT, gpus=2, batch=2, card="cpu", precision="fp32"), layout(dp=2)).status is Status.OK
    )
    assert list(tmp_path.iterdir()) == [folder]


def steps_logged(folder):
    return [int(count) for count in re.findall(r"(\d+) micro-batches", (folder / "rank0.log").read_text())]


@pytest.mark.parametrize(("shape", "warm_up"), [(layout(2, dp=2), 2), (layout(2, pp=2), 3)], ids=["dp", "pp"])
@pytest.mark.slow
def test_a_long_step_warms_up_on_a_short_one_and_is_screened_on_two(launcher, tmp_path, shape, warm_up):
    long = job(GPT.reshaped(num_layers=2), gpus=2, batch=96 * shape.dp, card="cpu", precision="fp32")
    engine = TorchEngine(long, Source.MEASURED, TrialSettings(max_steps=10, tolerance=1), launcher)
    for order, lengths in ((Order(shape, may_shorten=True), {8, 24}), (Order(shape, prune_above=1e-9), {96})):
        outcome = engine.run(order, None, tmp_path)
        assert steps_logged(tmp_path)[:2] == [warm_up] * 2 and set(steps_logged(tmp_path)) == {warm_up, *lengths}
        assert outcome.extrapolated == order.may_shorten
        assert outcome.status is (Status.PRUNED if order.prune_above else Status.OK)


def test_ranks_import_for_themselves_once_a_fork_has_broken_cuda(tmp_path):
    shared = []

    def launch(launch, watcher):
        shared.append(launch.share_imports)
        broken = RankReport(status=Status.ERROR, message="RuntimeError: Cannot re-initialize CUDA in forked subprocess")
        for rank in range(3):
            write_message(report_file(launch.folder, rank), broken if launch.share_imports else GOOD)
        return Ending("finished")

    launcher = SimpleNamespace(run=launch, can_rejoin=lambda folder: False)
    engine = TorchEngine(job(GPT, gpus=3, batch=3), Source.MEASURED, TrialSettings(), launcher)
    assert [engine.run(Order(ASKED), None, tmp_path).status for _ in range(2)] == [Status.OK] * 2
    assert shared == [True, False, False]
