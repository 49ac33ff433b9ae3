"""The built-in engine on real ranks, with a made-up clock or a made-up OOM."""

import time

import pytest

from hpsearch.backends.launch import Launch
from hpsearch.core.protocol import SPEC_FILE, write_message
from hpsearch.core.timing import Budget
from hpsearch.core.trial import Status
from hpsearch.trainers.builtin.engine import read_outcome
from tests.builders import GPT, layout, spec
from tests.field import rigged_rank
from tests.processes import is_gone

ONE_LAYER = GPT.reshaped(num_layers=1)


def outcome_of(launcher, folder, trial):
    write_message(folder / SPEC_FILE, trial)
    limits = {"ranks": trial.layout.world_size, "max_seconds": 300, "stall_seconds": 300}
    launch = Launch(module=rigged_rank.__name__, folder=folder, share_imports=True, **limits)
    return read_outcome(trial, launch, launcher.run(launch))


@pytest.mark.parametrize(("mbs", "shortened_to", "seconds"), [(1, None, 3.2), (4, None, 2.4), (1, (2, 6), 3.2)])
def test_a_step_is_timed_with_all_the_micro_batches_of_its_32_samples(launcher, tmp_path, mbs, shortened_to, seconds):
    trial = spec(ONE_LAYER, layout(1, mbs=mbs), batch=32, budget=Budget(4, 600), shortened_to=shortened_to)
    assert outcome_of(launcher, tmp_path, trial).step_time == pytest.approx(seconds)


def test_an_oom_on_rank_1_soon_ends_rank_0_which_waits_for_its_gradients(launcher, tmp_path):
    (failed_at := tmp_path / rigged_rank.OOM_FILE).touch()
    outcome = outcome_of(launcher, tmp_path, spec(ONE_LAYER, layout(1, dp=2), batch=2))
    assert outcome.status is Status.OOM and time.time() - float(failed_at.read_text()) < 20
    assert [is_gone(int(path.read_text())) for path in tmp_path.glob("pid*")] == [True, True]
