import pytest

from hpsearch.core.timing import Budget, Step, extrapolated, settled, standard_error, time_steps, warm_up

AMPLE = Budget(max_steps=50, max_seconds=1e6)


def steps(*seconds):
    return [Step(value) for value in seconds]


def replay(seconds, budget=AMPLE):
    return time_steps(iter(steps(*seconds)).__next__, budget)


def test_the_first_step_is_never_timed():
    assert settled(steps(0.5, 1, 1, 1)) == [1, 1, 1]


def test_warm_up_can_last_several_steps():
    assert settled(steps(9, 4, 2, 1.3, 1, 1.01, 0.99)) == [1, 1.01, 0.99]


def test_a_trial_that_ends_during_warm_up_has_too_few_steps():
    assert len(settled(steps(9, 4, 2, 1))) == 1


def test_steps_that_the_loss_scaler_skipped_do_not_count():
    skipped = [Step(0.5, applied=False)] * 3
    assert settled(skipped) == []
    assert settled([*skipped, *steps(3, 1), *skipped, *steps(1)]) == [1, 1]


def test_timing_stops_once_steady_but_not_while_still_speeding_up():
    assert len(replay([5] + [1] * 60)) == 6
    assert settled(replay([9, 7, 5, 4, 3, 2, 1.5] + [1] * 60)) == [1] * 5


def test_noisy_steps_go_on_to_the_limit():
    assert len(replay([1, 1.5] * 30, Budget(max_steps=20, max_seconds=1e6))) == 20


@pytest.mark.parametrize(("max_seconds", "count"), [(45, 4), (1, 3)])
def test_timing_stops_before_the_time_limit_once_it_has_a_spread(max_seconds, count):
    assert len(replay([10] * 60, Budget(50, max_seconds))) == count


def test_a_trial_that_is_behind_stops_early_but_never_during_warm_up():
    pruning = Budget(50, 1e6, prune_above=1.2)
    assert len(replay([9] + [2] * 60, pruning)) == 3
    assert settled(replay([9, 6, 4, 2] + [1] * 60, pruning)) == [1] * 5


def test_a_tolerance_of_zero_runs_every_step():
    assert len(replay([1] * 60, Budget(50, 1e6, tolerance=0))) == 50


def test_extrapolation_keeps_the_fixed_part_of_a_step_fixed():
    assert extrapolated({8: Step(3 + 8 * 0.5), 24: Step(3 + 24 * 0.5)}, 512).seconds == 3 + 512 * 0.5


def test_warm_up_goes_on_while_steps_speed_up_or_are_skipped():
    coming = iter([*steps(4, 2), Step(2, applied=False), *steps(1.01, 1, 7)])
    assert warm_up(coming.__next__, Step(9)) == Step(1)


def test_runs_that_disagree_widen_the_error_however_steady_each_is():
    assert standard_error([[1.0] * 9, [1.2] * 9]) == pytest.approx(0.1, rel=0.01)
    assert standard_error([[1.0] * 9] * 2) < 0.01
