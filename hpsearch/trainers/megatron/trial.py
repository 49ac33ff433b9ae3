"""Turns a launch into a trial: a few logged steps on mock data, which read and write none of the user's files."""

import re
from collections.abc import Sequence

from hpsearch.core.job import Job
from hpsearch.core.recipe import Version
from hpsearch.trainers import mcore
from hpsearch.trainers.merging import merge_options, option_values

# Each group is removed as a whole, since Megatron refuses some of its options without the others.
_CHECKPOINTS = (
    "(no-)?save.*|load|pretrained-checkpoint|(async|non-persistent|replication).*|ckpt-(?!format).*|finetune"
    "|use-(.*-from-)?checkpoint-args|override-ckpt-iteration|moe-use-upcycling|enable-ft-package|log-progress"
)
_SCHEDULE = (
    "exit.*|train-samples|lr-(wsd-)?(decay|warmup)-(samples|iters|style)|rampup-batch-size|step-batch-size-schedule"
    "|phase-transition-iterations|iterations-to-skip|skip-train|full-validation|multiple-validation-sets"
)
_TRACKERS = "(wandb|tensorboard|profile).*|use-pytorch-profiler|record-memory-history"
_DATA = ".*data-path|.*data-args-path|data-cache-path|fim-.*|per-dataset-sequences-path|dataloader-(fast|defer)-.*"
_LOGS_MEMORY_REGULARLY = Version(0, 17)
_NULL_TOKENIZER_IS_EXACT = Version(0, 18)


def as_trial(arguments: Sequence[str], job: Job, version: Version | None, steps: int) -> list[str]:
    theirs, mock = option_values(arguments), mcore.kind_of(job.model) == "gpt"  # the other scripts have no mock data
    values: dict[str, object] = {
        "train-iters": steps,
        "global-batch-size": job.global_batch_size,
        "log-interval": 1,
        "eval-iters": 0,
        "eval-interval": 10 * steps,
        "mock-data": mock,
    }
    # Otherwise memory is logged only for the first two steps.
    if version is not None and version >= _LOGS_MEMORY_REGULARLY:
        values["log-memory-interval"] = 1
    if job.model.num_experts:  # an untrained router favours a few experts, unlike a trained one
        values["moe-router-force-load-balancing"] = True
    if "tokenizer-type" not in theirs and mock:
        adds_a_word = version is None or version < _NULL_TOKENIZER_IS_EXACT
        values |= {"tokenizer-type": "NullTokenizer", "vocab-size": job.model.vocab_size - adds_a_word}
    if "lr" not in theirs:
        values |= {"lr": 1e-5, "min-lr": None}
    if "split" not in theirs and mock:
        values["split"] = "99,1,0"
    return merge_options(arguments, values, "|".join([_CHECKPOINTS, _SCHEDULE, _TRACKERS, *[_DATA] * mock]))


def is_left_out_of_trials(name: str) -> bool:
    return (
        re.fullmatch(
            "|".join([_CHECKPOINTS, _SCHEDULE, _TRACKERS, _DATA, "train-iters|(log|eval)-(interval|iters)"]), name
        )
        is not None
    )
