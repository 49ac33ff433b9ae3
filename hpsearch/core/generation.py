"""The generation settings for each batch of prompts that a served model gets."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Generation:
    input_len: int
    output_len: int  # always generated in full: there is no end-of-sequence token
    beam_width: int = 1  # above 1 means beam search, without sampling
    top_k: int = 1  # 0 means no limit
    top_p: float = 0.0  # 0 means no limit

    @property
    def total_len(self) -> int:
        return self.input_len + self.output_len

    @property
    def is_greedy(self) -> bool:
        return self.beam_width == 1 and (self.top_k == 1 or not (self.top_k or self.top_p))

    def time_per_token(self, latency: float, first_token: float | None) -> float | None:
        """The mean time for each token after the first."""
        return None if first_token is None or self.output_len == 1 else (latency - first_token) / (self.output_len - 1)


def group_sizes(batch: int, pp: int) -> list[int]:
    """Splits a batch into one group of prompts for each pipeline stage, so that no stage is idle."""
    groups = min(batch, pp)
    return [batch // groups + (number < batch % groups) for number in range(groups)]
