"""The entry point of one rank: `python -m hpsearch.backends.rank MODULE FOLDER`."""

import importlib
import os
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",  # a thread pool would not survive a fork, and ranks would fight over cores
    "OPENBLAS_NUM_THREADS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # asking whether there is a GPU must not start CUDA before a fork
    # As on a GPU, freed tensors stay with the allocator. Page faults would add a tenth to a CPU step, unevenly.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "HF_HUB_OFFLINE": "1",
    "PYTHONSAFEPATH": "1",  # so that a torch.py or hpsearch/ in the working directory is not imported
}


def run_rank(module: str, folder: str) -> NoReturn:
    code = 1
    try:
        code = importlib.import_module(module).main([folder])
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code)  # no clean-up: closing a process group can wait for ever on a dead peer


if __name__ == "__main__":
    run_rank(*sys.argv[1:])
