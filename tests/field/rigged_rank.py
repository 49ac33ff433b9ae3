"""A rank of the built-in engine whose clock is made up, and which runs out of memory if its folder has OOM_FILE."""

import os
import time
from pathlib import Path
from types import SimpleNamespace

import torch

from hpsearch.worker import measuring, trial
from hpsearch.worker.training import Training

SECONDS_A_MICRO_BATCH = {1: 0.1, 4: 0.3}  # by its size
OOM_FILE = "oom"


def main(arguments):
    folder, passes = Path(arguments[0]), []
    (folder / f"pid{os.environ['RANK']}").write_text(str(os.getpid()))

    class Rigged(Training):
        def _observe(self, chunk, args, kwargs):
            super()._observe(chunk, args, kwargs)
            passes.append(SECONDS_A_MICRO_BATCH[len(kwargs["labels"])])
            if os.environ["RANK"] == "1" and (folder / OOM_FILE).exists():
                (folder / OOM_FILE).write_text(str(time.time()))
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    measuring.Training, measuring.time = Rigged, SimpleNamespace(perf_counter=lambda: sum(passes))
    return trial.main(arguments)
