"""The words that a failed trial is quoted with."""

import pytest

from hpsearch.backends.launch import Launch
from hpsearch.trainers.outcomes import last_words

TORCHRUN = """
E1226 09:21:24.029000 4024 torch/distributed/elastic/multiprocessing/api.py:1002] failed (exitcode: 2) local_rank: 0
torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
============================================================
"""
BOXED = "╭─ Unrecognized options ─╮\n│ Unrecognized: --rate   │\n│ ────────────────────── │\n╰────────────────────────╯"
STACKS = "\n\nThread 0x00007fe437eb7b80 (most recent call first):\n  <no Python frame>"


@pytest.mark.parametrize(
    ("output", "words"),
    [
        ("banner\npython: can't open file 'p.py'", "python: can't open file 'p.py'"),
        (f"banner\n{BOXED}\n{BOXED}", "Unrecognized options Unrecognized: --rate"),
        ("[rank1]: ValueError: first\n[rank0]: RuntimeError: lost its peer", "ValueError: first"),
        (f"step 5\nFatal Python error: Segmentation fault{STACKS}", "Fatal Python error: Segmentation fault"),
        (
            f"step 5\nterminate called without an active exception\nFatal Python error: Aborted{STACKS}",
            "terminate called without an active exception Fatal Python error: Aborted",
        ),
    ],
)
def test_they_are_the_ranks_own_and_not_torchruns(output, words, tmp_path):
    (tmp_path / "rank0.log").write_text(output + TORCHRUN)
    launch = Launch(folder=tmp_path, ranks=2, max_seconds=1, stall_seconds=1)
    assert last_words(launch, 0) == f"Its last message: {words}"
