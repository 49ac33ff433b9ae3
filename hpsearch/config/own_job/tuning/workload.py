"""Reads what a Trainer job trains, and with which kernels, as keys under `workload` and `engine.traits`."""

import re
from collections.abc import Sequence
from pathlib import Path

from hpsearch.config.own_job.sources import Sources
from hpsearch.config.samples import read_samples
from hpsearch.core.errors import InputError

_OPTIMIZERS = {
    "paged_adamw_8bit": "paged_adamw_8bit",
    "paged_adamw(_32bit)?": "paged_adamw_32bit",
    "adamw.*8bit": "adamw_8bit",
    "adamw_(torch|hf)": "adamw_unfused",
    "adafactor": "adafactor",
    "(paged_)?lion.*": "lion",
    "rmsprop": "rmsprop",
}
_LIGER = r"(use|enable)_liger(_kernel)?"
_FUSED_BY = {
    "rms_norm": rf"{_LIGER}|liger_rms_norm",
    "swiglu": rf"{_LIGER}|liger_(glu_activation|swiglu)",
    "rotary": rf"{_LIGER}|liger_rope",
    "loss": rf"{_LIGER}|liger_fused_linear_cross_entropy|cut_cross_entropy|chunked_cross_entropy|loss_type chunked_nll",
}
_FILLS_SEQUENCES = r"(sample_|neat_)?packing|pad_to_(sequence_len|max_length)|block_size|stage pt|pretraining_dataset.*"
_PADS_LITTLE = r"padding_free|batch_flattening|group_by_length|train_sampling_strategy group_by_length"
_DATA = r"train_file|data_path|dataset_name|datasets\.0\.(path|data_files)"


def optimizer_of(sources: Sources, *keys: str) -> str:
    name = sources.text(*keys).lower()
    return next((ours for pattern, ours in _OPTIMIZERS.items() if re.fullmatch(pattern, name)), "adamw")


def lora_targets(names: Sequence[str]) -> list[str] | None:
    """Returns None for PEFT's default targets.

    A pattern or a path is assumed to match every projection, the worst case.
    """
    words = [word for name in names for word in re.split(r"[\s,]+", name) if word and word != "lm_head"]
    is_plain = all(re.fullmatch(r"\w+", word) and word != "all" for word in words)
    return (words or None) if is_plain else ["all-linear"]


def fused_kernels(sources: Sources) -> list[str]:
    return [kernel for kernel, pattern in _FUSED_BY.items() if sources.matching(pattern)]


def fills_sequences(sources: Sources) -> bool:
    return bool(sources.matching(_FILLS_SEQUENCES))


def pads_samples(sources: Sources) -> bool:
    return not sources.matching(_PADS_LITTLE)


def readable_data(sources: Sources, tokenizer: str | None, length: int, others: Sequence[str]) -> Path | None:
    """Returns the job's first data file that exists here and can be tokenised. `others` are further names to try."""
    names = [*others, *(sources.values[key] for key in sources.matching(_DATA))]
    for path in filter(None, map(sources.find, names)):
        try:
            read_samples(path, None, tokenizer, length)
        except InputError:
            continue
        return path
    return None
