"""Telling a device that ran out of memory from any other failure."""

import re

import torch

from hpsearch.core.trial import Status

# torch's CUDA and CPU allocators, then the libraries that allocate beside them.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|bad_alloc|(CUBLAS|CUDNN)_STATUS_ALLOC_FAILED|Failed to CUDA (calloc|malloc)",
    re.IGNORECASE,
)
_LONGEST_MESSAGE = 500


def describe(error: BaseException) -> tuple[Status, str]:
    """Pipeline stages wrap what was raised inside them, so the innermost cause is the one that counts."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = " ".join(str(error).split())
    out_of_memory = isinstance(error, torch.OutOfMemoryError | MemoryError) or _OUT_OF_MEMORY.search(text)
    return Status.OOM if out_of_memory else Status.ERROR, f"{type(error).__name__}: {text}"[:_LONGEST_MESSAGE]
