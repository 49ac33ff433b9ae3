"""Chooses the next tokens from logits: greedily, by sampling, or in a beam search."""

import torch
from torch import Tensor

from hpsearch.core.generation import Generation


class Chooser:
    """Chooses for one group of prompts. TP ranks see the same logits and draw the same numbers, so they agree."""

    def __init__(self, generation: Generation, device: torch.device, seed: int) -> None:
        self._generation, self._random = generation, torch.Generator(device).manual_seed(seed)
        self._choices: list[Tensor] = []
        self._scores: Tensor | None = None  # the running score of each prompt's beams

    def choose(self, logits: Tensor) -> Tensor:
        """Returns two rows: each sequence's next token, and the index of the sequence that it continues."""
        if self._generation.beam_width > 1:
            tokens, parents = self._best_beams(logits)
        else:
            tokens = logits.argmax(dim=-1) if self._generation.is_greedy else self._sampled(logits)
            parents = torch.arange(len(tokens), device=tokens.device)
        self._choices.append(torch.stack([tokens, parents]))
        return self._choices[-1]

    def text(self) -> Tensor:
        """Returns the tokens of each prompt's best sequence."""
        last = self._choices[-1]
        rows, columns = torch.arange(0, last.shape[1], self._generation.beam_width, device=last.device), []
        for choice in reversed(self._choices):
            tokens, rows = choice[:, rows]
            columns.append(tokens)
        return torch.stack(columns[::-1], dim=1)

    def _sampled(self, logits: Tensor) -> Tensor:
        top_k, top_p = self._generation.top_k, self._generation.top_p
        best, tokens = logits.topk(min(top_k or logits.shape[1], logits.shape[1]))
        probs = best.float().softmax(dim=-1).nan_to_num_(1.0)  # random weights can overflow in fp16
        if top_p:
            probs.masked_fill_(probs.cumsum(dim=-1) - probs >= top_p, 0)
        return tokens.gather(1, probs.multinomial(1, generator=self._random)).flatten()

    def _best_beams(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        scores, vocab = logits.float().log_softmax(dim=-1), logits.shape[1]
        if self._scores is not None:
            scores = (scores + self._scores.view(-1, 1)).view(len(self._scores), -1)
        self._scores, places = scores.topk(self._generation.beam_width)
        first_rows = torch.arange(len(scores), device=scores.device).unsqueeze(1) * (len(logits) // len(scores))
        return (places % vocab).flatten(), (first_rows + places // vocab).flatten()
