"""A trial's samples: random tokens or the user's, held in memory so that no cache is left on disk."""

import random
from itertools import cycle, islice
from typing import Any

from hpsearch.core.tuning_spec import TuningSpec

_SPECIAL_WORDS = ("<pad>", "<eos>")  # ids 0 and 1
_MOST_DISTINCT = 512


def token_rows(spec: TuningSpec, count: int, length: int) -> list[list[int]]:
    """Returns rows of tokens. The user's longest sample comes first, so that the first step reaches the peak memory."""
    rng, words = random.Random(0), range(len(_SPECIAL_WORDS), spec.trial.model.vocab_size)
    if not spec.finetuning.samples:
        rows = [rng.choices(words, k=length) for _ in range(min(count, _MOST_DISTINCT))]
        return list(islice(cycle(rows), count))
    rows = [[words[token % len(words)] for token in sample[:length]] for sample in spec.finetuning.samples]
    longest = [max(rows, key=len)] * min(count, 2 * spec.trial.global_batch_size)
    # Every step holds the same mix of lengths, in another order, so that steps differ no more than layouts do.
    batch = spec.trial.global_batch_size
    rows.sort(key=len)
    mix = [rows[(2 * place + 1) * len(rows) // (2 * batch)] for place in range(batch)]
    return [*longest, *(row for _ in range(count // batch) for row in rng.sample(mix, batch))][:count]


def as_text(tokens: list[int]) -> str:
    return " ".join(map(str, tokens))


def word_tokenizer(vocab_size: int) -> Any:
    """Returns a tokenizer that turns `as_text` back into the same tokens, since TRL needs text."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = [*_SPECIAL_WORDS, *map(str, range(len(_SPECIAL_WORDS), vocab_size))]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, _SPECIAL_WORDS[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=_SPECIAL_WORDS[0], eos_token=_SPECIAL_WORDS[1])
