"""The settings of a fine-tuning job. A search never changes them."""

from dataclasses import dataclass, field
from typing import Literal

TuningObjective = Literal["lm", "sft", "dpo", "grpo", "ppo"]  # lm is the model's own loss, under the Trainer
TuningMethod = Literal["full", "lora", "qlora_4bit", "qlora_8bit"]
OptimizerName = Literal[
    "adamw", "adamw_unfused", "adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit", "adafactor", "lion", "rmsprop"
]

NO_OFFLOAD, OFFLOAD_OPTIMIZER, OFFLOAD_ALL = range(3)  # what is offloaded to CPU memory
REWARD_VOCABULARY, REWARD_LENGTH = 30522, 512  # the reward model is a DistilBERT


@dataclass(frozen=True, kw_only=True)
class Finetuning:
    objective: TuningObjective = "lm"
    method: TuningMethod = "full"
    optimizer: OptimizerName = "adamw"
    master_weights: bool = True  # trainable weights are kept in fp32, whatever the compute precision
    flash_attention: bool | None = None  # None picks the GPU's best kernel; False materialises the attention scores

    lora_rank: int = 8
    lora_alpha: int = 16
    lora_targets: tuple[str, ...] = ()  # module names; empty means PEFT's default for the family

    max_new_tokens: int = 40  # the generated part of each sequence
    num_generations: int = 8  # per prompt, for GRPO
    num_rollouts: int = 128  # over all ranks, for PPO
    ppo_epochs: int = 4
    num_layers_unfrozen: int | None = None  # None trains the whole model
    reward_layers: int = 6
    reward_hidden_size: int = 768

    samples: tuple[tuple[int, ...], ...] = field(default=(), repr=False, hash=False)  # the user's data, tokenised

    @property
    def is_pretraining(self) -> bool:
        return (self.objective, self.method, self.optimizer) == ("lm", "full", "adamw")

    @property
    def is_quantised(self) -> bool:
        return self.method.startswith("qlora")

    @property
    def has_bitsandbytes_optimizer(self) -> bool:
        return self.optimizer == "lion" or self.optimizer.endswith("bit")

    @property
    def adapters(self) -> str:
        """Describes the LoRA adapters, for messages."""
        return f"LoRA of rank {self.lora_rank} on {', '.join(self.lora_targets) or 'the attention queries and values'}"

    @property
    def generates(self) -> bool:
        return self.objective in ("grpo", "ppo")

    @property
    def sequences_per_sample(self) -> int:
        return 2 if self.objective == "dpo" else 1  # DPO has a chosen and a rejected sequence
