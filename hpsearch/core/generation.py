"""What a served model is asked to do with each batch of prompts."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Generation:
    input_len: int
    output_len: int  # always reached: no token ends a sequence
    beam_width: int = 1  # above 1 it is a beam search, and nothing is sampled
    top_k: int = 1  # 0 is no limit
    top_p: float = 0.0  # likewise

    @property
    def total_len(self) -> int:
        return self.input_len + self.output_len

    @property
    def is_greedy(self) -> bool:
        return self.beam_width == 1 and (self.top_k == 1 or not (self.top_k or self.top_p))

    def time_per_token(self, latency: float, first_token: float | None) -> float | None:
        """Of those after the first."""
        return None if first_token is None or self.output_len == 1 else (latency - first_token) / (self.output_len - 1)


def group_sizes(batch: int, pp: int) -> list[int]:
    """A pipeline works on one group of prompts for each stage, so that no stage need wait."""
    groups = min(batch, pp)
    return [batch // groups + (number < batch % groups) for number in range(groups)]
