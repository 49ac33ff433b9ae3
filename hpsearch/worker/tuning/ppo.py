"""One iteration of PPO for a language model: roll out, score, and learn from it for a few epochs."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hpsearch.core.finetuning import REWARD_LENGTH, REWARD_VOCABULARY, Finetuning
from hpsearch.core.layout import Layout

_KL_PENALTY, _GAE_LAMBDA, _CLIP, _VALUE_WEIGHT = 0.02, 0.95, 0.2, 0.5

Reward = Callable[[Tensor], Tensor]  # a score for each whole sequence


class _Experience(NamedTuple):
    tokens: Tensor
    log_probs: Tensor  # this and the next have a column for each generated token
    advantages: Tensor
    returns: Tensor
    scores: Tensor


class Policy(nn.Module):
    def __init__(self, model: Any, new_tokens: int) -> None:
        super().__init__()
        self.model, self._new_tokens = model, new_tokens
        head = model.get_output_embeddings().weight
        self.value_head = nn.Linear(head.shape[1], 1, device=head.device)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each generated token's log-probability, and the value of the state before it."""
        stock = self.model.get_base_model() if hasattr(self.model, "peft_config") else self.model
        hidden = stock.base_model(tokens[:, :-1], use_cache=False).last_hidden_state[:, -self._new_tokens :]
        log_probs = stock.get_output_embeddings()(hidden).float().log_softmax(-1)
        chosen = log_probs.gather(-1, tokens[:, -self._new_tokens :, None]).squeeze(-1)
        return chosen, self.value_head(hidden.float()).squeeze(-1).float()


def freeze_lower_layers(model: Any, unfrozen: int | None) -> None:
    """Freezes all but the top `unfrozen` layers, and the embeddings too, as trlx does."""
    if unfrozen is None:
        return
    stack = next(
        m for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) == model.config.num_hidden_layers
    )
    tables = (module for module in model.modules() if isinstance(module, nn.Embedding))
    for module in (*stack[: max(len(stack) - unfrozen, 0)], *tables):
        module.requires_grad_(False)


def reward_model(finetuning: Finetuning, dtype: torch.dtype, device: torch.device) -> Reward:
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    width = finetuning.reward_hidden_size
    shape: Any = {
        "num_labels": 1,
        "n_layers": finetuning.reward_layers,
        "dim": width,
        "hidden_dim": 4 * width,
        "n_heads": max(width // 64, 1),
    }
    classifier: Any = DistilBertForSequenceClassification._from_config(DistilBertConfig(**shape), dtype=dtype)
    classifier.to(device).eval()
    return lambda tokens: classifier(tokens[:, -REWARD_LENGTH:] % REWARD_VOCABULARY).logits.squeeze(-1).float()


class Ppo:
    def __init__(
        self,
        model: Any,
        reward: Reward,
        finetuning: Finetuning,
        accelerator: Any,
        make_optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer],
    ) -> None:
        self._reward, self._workload, self._accelerator, self._model = reward, finetuning, accelerator, model.eval()
        freeze_lower_layers(model, finetuning.num_layers_unfrozen)
        policy = Policy(model, finetuning.max_new_tokens)
        frozen = {id(weight): weight for weight in policy.parameters() if not weight.requires_grad}
        self._reference = copy.deepcopy(policy, frozen).requires_grad_(False)  # the copy shares the frozen weights
        optimizer = make_optimizer([weight for weight in policy.parameters() if weight.requires_grad])
        self.policy, self._optimizer = accelerator.prepare(policy, optimizer)

    def iterate(
        self, prompts: Tensor, layout: Layout, batch: int, on_progress: Callable[[], None]
    ) -> tuple[Tensor, int, Tensor]:
        """Returns the mean score, the count of the steps that were applied, and the sum of their losses.

        `batch` is this rank's share of an optimizer step.
        """
        chunks = []
        for chunk in prompts.split(layout.rollout_chunk):
            on_progress()
            chunks.append(self._roll_out(chunk))
        experience = _Experience(*map(torch.cat, zip(*chunks, strict=True)))
        spread, mean = torch.std_mean(experience.advantages)
        experience = experience._replace(advantages=(experience.advantages - mean) / (spread + 1e-8))
        updates = []
        for _ in range(self._workload.ppo_epochs):
            for rows in torch.randperm(len(prompts), device=prompts.device).split(batch):
                on_progress()
                updates.append(self._update(experience, rows.split(layout.mbs)))
        losses = [loss for loss, is_applied in updates if is_applied]
        return experience.scores.mean(), len(losses), torch.stack(losses or [loss for loss, _ in updates]).sum()

    @torch.no_grad()
    def _roll_out(self, prompts: Tensor) -> _Experience:
        count = self._workload.max_new_tokens
        with self._accelerator.autocast():
            sampling = {"do_sample": True, "top_k": 0, "use_cache": True, "eos_token_id": None}
            mask = torch.ones_like(prompts)
            tokens = self._model.generate(input_ids=prompts, attention_mask=mask, max_new_tokens=count, **sampling)
            scores = self._reward(tokens)
            log_probs, values = self.policy(tokens)
            rewards = -_KL_PENALTY * (log_probs - self._reference(tokens)[0])
        rewards[:, -1] += scores
        td_errors = rewards + nn.functional.pad(values[:, 1:], (0, 1)) - values
        distance = torch.arange(count, device=tokens.device)
        advantages = td_errors @ (_GAE_LAMBDA ** (distance[:, None] - distance).clamp(min=0)).tril()
        return _Experience(tokens, log_probs, advantages, advantages + values, scores)

    def _update(self, experience: _Experience, micro_batches: tuple[Tensor, ...]) -> tuple[Tensor, bool]:
        accelerator, losses = self._accelerator, []
        for rows in micro_batches:
            with nullcontext() if rows is micro_batches[-1] else accelerator.no_sync(self.policy):
                tokens, old_log_probs, advantages, returns, _ = (column[rows] for column in experience)
                log_probs, values = self.policy(tokens)
                ratio = (log_probs - old_log_probs).exp()
                gain = torch.minimum(ratio * advantages, ratio.clamp(1 - _CLIP, 1 + _CLIP) * advantages)
                loss = _VALUE_WEIGHT * (values - returns).square().mean() - gain.mean()
                accelerator.backward(loss / len(micro_batches))
                losses.append(loss.detach())
        accelerator.clip_grad_norm_(self.policy.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return torch.stack(losses).mean(), not self._optimizer.step_was_skipped
