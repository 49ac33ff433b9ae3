"""One trial of an external trainer: its losses, its memory, its length, and whose fault a failure is."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from hpsearch.actions.trials import engine_for
from hpsearch.backends.launch import Ending, Launch
from hpsearch.config.compose import load_settings, parse_arguments
from hpsearch.config.serving import build_serving_request
from hpsearch.core.protocol import log_file
from hpsearch.core.request import TrialSettings
from hpsearch.core.timing import Budget
from hpsearch.core.trial import Fault, Order, Source, Status
from hpsearch.core.units import GIB
from tests.actions.test_serving import ONLY, infer
from tests.builders import layout, request, train
from tests.models.configs import TOYS, written
from tests.stand_in import on_script

STEPS = "step_time: 1\n" * 7
OOM = "torch.OutOfMemoryError: CUDA out of memory.\n"
NETWORK = "DistBackendError: NCCL error in: NCCLUtils.hpp:275\nncclSystemError: System call failed.\n"
WATCHDOG = "[E ProcessGroupNCCL.cpp:563] Watchdog caught collective operation timeout\n"
FINISHED, FAILED = Ending("finished"), Ending("failed", 0, 1)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def judged(*logs, ending=FINISHED, more=()):
    """As if each node had printed its log."""
    asked, folder = request(*on_script("", *more)), Path()
    launch = Launch(script=folder, folder=folder, ranks=len(logs), nodes=len(logs), max_seconds=9, stall_seconds=9)
    for node, text in enumerate(logs):
        log_file(folder, node).write_text(text)
    return asked.testbed.trainer.observer(asked.job, layout(), launch, Budget(50, 60)).outcome(ending)


@pytest.fixture
def trial(launcher):
    def run(body, *more, ranks=1, min_steps=0, **settings):
        asked = request(*on_script(body, *more, ranks=ranks, **settings))
        engine = engine_for(asked.job, asked.testbed, Source.MEASURED, launcher, Path("cache"))
        return engine.run(Order(layout(dp=ranks), min_steps=min_steps), None, Path("trial"))

    return run


@pytest.mark.parametrize(
    ("logs", "ending"),
    [
        (["loss: 1 step_time: 1\n" * 7 + "loss: nan\n"], FINISHED),
        (["loss: 1\nstep_time: 1\n" * 7 + "loss: nan\n"], FAILED),
        (["step_time: 1\nloss: 1\n" * 7 + "loss: inf"], FAILED),
        (["loss: nan\n"], FAILED),
        (["loss: 1 step_time: 2\n" * 7, "loss: 1 step_time: 1\n" * 3 + "loss: nan step_time: 1\n"], FINISHED),
        (["[rank0]:loss: 1 step_time: 2\n[rank1]:loss: nan step_time: 1\n" * 7], FINISHED),
        ([STEPS, "loss: 1\n" * 6 + "loss: nan\n"], FINISHED),
        ([STEPS, "loss: nan\n"], FINISHED),
        (["loss: 1 step_time: 1\n" * 70 + "loss: nan step_time: 1\n"], FINISHED),
        (["loss: 1 step_time: 1\n" * 30_000 + "loss: nan step_time: 1\n"], FINISHED),
        ([STEPS + NETWORK, "RuntimeError: Rank 1: found NaN in local grad norm\n"], FAILED),
    ],
)
def test_no_nan_is_lost(logs, ending):
    assert judged(*logs, ending=ending).status is Status.DIVERGED


@pytest.mark.parametrize(
    "logs",
    [
        ["loss: nan\nstep_time: 1 skipped\n" + "loss: -2\nstep_time: 1\n" * 7],
        ["step_time: 1 skipped\n" + STEPS, "loss: inf\n" + "loss: -2\n" * 7],
    ],
)
def test_a_nan_that_the_loss_scaler_skipped_does_no_harm(logs):
    outcome = judged(*logs)
    assert (outcome.status, outcome.losses) == (Status.OK, (-2,) * 7)


def test_a_loss_of_another_format_is_read_and_only_the_users_own_pattern_makes_another_search():
    def identity(*more):
        asked = request(*on_script("", *more))
        return asked.testbed.trainer.identity(asked.job, asked.testbed.settings)

    own = r"engine.loss_pattern=nll=(\S+)"
    assert judged("nll=1.5, step_time: 1\n" * 7, more=[own]).losses == (1.5,) * 7
    assert judged("loss: nan step_time: 1\n" * 7, more=["engine.loss_pattern=null"]).status is Status.OK
    assert (
        "loss" not in identity() and identity() != identity(own) != identity("engine.loss_pattern=null") != identity()
    )


def test_memory_at_each_step_is_that_of_the_fullest_rank_on_any_node():
    first = "".join(f"peak_memory_gib: {gib}\npeak_memory_gib: 1\n" for gib in range(1, 8))
    outcome = judged(first, "step_time: 1\npeak_memory_gib: 3\n" * 7)
    assert [size / GIB for size in outcome.memory_by_step] == [3, 3, 3, 4, 5, 6, 7]


def test_memory_that_is_printed_only_now_and_then_still_has_its_rate_of_growth():
    outcome = judged("".join(f"step_time: 1 peak_memory_gib: {gib}\nstep_time: 1\n" for gib in (1, 3, 5, 7)))
    assert [size / GIB for size in outcome.memory_by_step] == [1, 1, 3, 3, 5, 5, 7]


def test_an_oom_after_good_steps_names_its_step():
    assert judged(STEPS + NETWORK, OOM, ending=FAILED).message.startswith("node 1 at step 8: torch.OutOfMemoryError")


@pytest.mark.parametrize(
    ("logs", "ending", "status", "fault"),
    [
        ([NETWORK, "AssertionError: 30 layers\n"], FAILED, Status.ERROR, Fault.LAYOUT),
        ([STEPS + NETWORK, ""], FAILED, Status.ERROR, Fault.CLUSTER),
        ([WATCHDOG], Ending("failed", 0, -6), Status.ERROR, Fault.CLUSTER),
        ([NETWORK, ""], Ending("failed", 1, -11), Status.ERROR, Fault.UNKNOWN),
        ([OOM + "ValueError: caught too\n" + STEPS], FAILED, Status.ERROR, Fault.UNKNOWN),
        (["NCCL_DEBUG=INFO\n"], Ending("failed", 0, 3), Status.ERROR, Fault.UNKNOWN),
        (["nothing\n"], FINISHED, Status.ERROR, Fault.LAYOUT),
        ([WATCHDOG], FINISHED, Status.ERROR, Fault.CLUSTER),
        (["layout: mbs=9\n" + STEPS], FINISHED, Status.ERROR, Fault.LAYOUT),
        ([""], Ending("timeout"), Status.TIMEOUT, Fault.LAYOUT),
        ([""], Ending("stalled"), Status.TIMEOUT, Fault.UNKNOWN),
        ([WATCHDOG], Ending("stalled"), Status.TIMEOUT, Fault.CLUSTER),
        ([""], Ending("host_oom"), Status.HOST_OOM, Fault.UNKNOWN),
        ([""], Ending("lost", detail="a node failed"), Status.ERROR, Fault.CLUSTER),
    ],
)
def test_every_failure_says_whose_fault_it_is(logs, ending, status, fault):
    outcome = judged(*logs, ending=ending)
    assert (outcome.status, outcome.fault) == (status, fault)


@pytest.mark.parametrize(
    ("error", "retries", "attempts", "fault"),
    [(NETWORK, 2, 3, None), (NETWORK, 0, 1, Fault.CLUSTER), (WATCHDOG, 2, 1, Fault.CLUSTER)],
)
def test_the_search_is_left_to_repeat_only_what_was_not_repeated_at_once(trial, error, retries, attempts, fault):
    outcome = trial(f"echo '{error}'; exit 1", f"cluster.retries={retries}")
    assert (outcome.status, outcome.attempts, outcome.fault) == (Status.ERROR, attempts, fault)


def looping(steps, lines, seconds, reported):
    step = f"echo >>steps; sleep {seconds}; yes step_time: {reported} | head -n {lines}"
    return f"for _ in $(seq {steps}); do {step}; done"


@pytest.mark.parametrize(("lines", "reported"), [(4, 0.05), (4, 0.001), (1, 0.05), (1, 1)])
@pytest.mark.slow
def test_a_long_run_takes_all_its_steps_however_many_ranks_print_each(trial, lines, reported):
    body = looping("$HPSEARCH_MAX_STEPS", lines, 0.05, reported)
    outcome = trial(body, ranks=4, min_steps=50, max_steps_per_run=50)
    assert Path("steps").read_text().count("\n") == outcome.steps_run == 50


@pytest.mark.parametrize("lines", [1, 4])
@pytest.mark.slow
def test_a_long_run_is_stopped_where_the_trainer_ignores_its_limit(trial, lines):
    outcome = trial(looping(10**4, lines, 0.15, 0.15), ranks=4, min_steps=20, max_steps_per_run=20)
    assert outcome.status is Status.OK and 20 <= Path("steps").read_text().count("\n") < 60


def test_a_long_run_that_ends_early_or_runs_out_of_time_is_timed_on_what_it_ran(trial):
    assert trial(looping(7, 1, 0, 0.1), ranks=4, min_steps=50, max_steps_per_run=50).steps_run == 7
    outcome = trial(looping(10**4, 4, 0.2, 0.2), ranks=4, min_steps=900, max_steps_per_run=900, max_minutes_per_run=0.1)
    assert outcome.status is Status.OK and outcome.steps_run <= Path("steps").read_text().count("\n")


@pytest.mark.parametrize(("min_steps", "batch_seconds", "batches"), [(0, 1, 10), (50, 1, 50), (50, 14, 20)])
def test_vllm_cannot_be_stopped_early_so_it_is_given_the_batches_that_fit_its_time(min_steps, batch_seconds, batches):
    shape = TOYS["llama"] | {"vocab_size": 32000, "max_position_embeddings": 4096}
    job = ["search_config=hf/auto", "hardware=a100", *train(hf_config=written(shape, Path("model")))]
    arguments = [*ONLY, *job, *infer(engine="vllm")]
    asked = build_serving_request(load_settings(parse_arguments(arguments)), request(*arguments))
    attempts = SimpleNamespace(run=lambda order, launch, files, observe: files["run.sh"])
    engine = asked.testbed.trainer.engine(asked.job, Source.MEASURED, TrialSettings(), attempts, Path("cache"))
    order = Order(layout(asked.job.model.num_layers), min_steps=min_steps)
    script = engine.run(order, SimpleNamespace(step_time=batch_seconds), Path("trial"))
    assert f"--num-iters {batches} " in script
