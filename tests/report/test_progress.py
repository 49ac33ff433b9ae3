from types import SimpleNamespace

from hpsearch.core.trial import Order, Outcome, Status, Trial
from hpsearch.report.progress import LiveProgress
from tests.builders import layout


def test_a_terminal_gets_an_estimate_and_a_log_plain_lines(monkeypatch, capsys):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr("hpsearch.report.progress.time", SimpleNamespace(monotonic=lambda: clock.now))
    first, second = layout(mbs=1), layout(mbs=2)
    with LiveProgress(
        lambda one: f"mbs{one.mbs}", lambda trial, result: "done", lambda number, trial: None
    ) as progress:
        progress.started([Order(first)], in_line=3)
        clock.now = 90
        assert progress.__rich__().plain == "01:30  mbs1"
        progress.finished(1, Trial(first, Outcome(Status.OK)), [])
        progress.started([Order(second)], in_line=2)
        clock.now = 100
        assert progress.__rich__().plain == "00:10 of ~01:30, ~04:20 left with 2 more trials  mbs2"
    assert capsys.readouterr().out.split() == ["1", "mbs1", "done"]
