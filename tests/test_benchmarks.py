from itertools import product
from pathlib import Path

import pytest

from tests.actions.test_predict import table


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")


def test_the_accuracy_check_fails_on_a_worse_or_undocumented_figure():
    from accuracy import documented, regressions

    promised = documented("| Set | hpsearch |\n|---|---|\n| bloom | 7.2% | 30% |\n| dgxc, bf16 | 1.4% | |\n")
    assert regressions([("bloom", 7.24, []), ("dgxc, bf16", 0.3, [])], promised) == []
    assert len(regressions([("bloom", 7.26, []), ("new", 0.0, [])], promised)) == 2


def test_a_replay_learns_nothing_from_the_rows_that_it_does_not_try(tmp_path):
    from replay import REQUIRED_COLUMNS, Handicap, read_sheet, replay

    layouts = [
        {"tp": str(tp), "pp": str(pp), "dp": "", "mbs": str(mbs)}
        for tp, pp, mbs in product((1, 2, 4, 8), (1, 2), (1, 2, 4))
    ]

    def picks(seconds_of):
        rows = [
            row | {"notes": str(n), "status": "ok", "step_time_s": str(seconds_of(n))} for n, row in enumerate(layouts)
        ]
        (tmp_path / "sweep.csv").write_text(table(*rows))
        tried = replay(read_sheet(tmp_path / "sweep.csv", REQUIRED_COLUMNS).rows, Handicap())
        return [row.whole("notes", least=0) for row in tried]

    first = picks(lambda number: 2 + number / 10)
    assert 0 < len(first) < len(layouts)
    assert picks(lambda number: 2 + number / 10 if number in first else 0.1) == first
