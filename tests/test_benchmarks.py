from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")


def test_the_accuracy_check_fails_on_a_worse_or_undocumented_figure():
    from accuracy import documented, regressions

    promised = documented("| Set | hpsearch |\n|---|---|\n| bloom | 7.2% | 30% |\n| dgxc, bf16 | 1.4% | |\n")
    assert regressions([("bloom", 7.24, []), ("dgxc, bf16", 0.3, [])], promised) == []
    assert len(regressions([("bloom", 7.26, []), ("new", 0.0, [])], promised)) == 2
