"""Reads search_config.workload, which says what is fine-tuned and how."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from hpsearch.config.knob_keys import knob_keys
from hpsearch.config.samples import read_samples
from hpsearch.config.validation import unknown_choice
from hpsearch.core.errors import InputError
from hpsearch.core.fields import AnyCase, Layers, Length, Location, OrAuto, Size, Text, Texts, Whole
from hpsearch.core.finetuning import Finetuning, OptimizerName, TuningMethod, TuningObjective
from hpsearch.core.model import Model
from hpsearch.models.adapters import adapted, target_names
from hpsearch.models.blocks import Attention

_KEY = "search_config.workload."


class WorkloadSettings(knob_keys("workload")):  # type: ignore[misc]
    objective: AnyCase[TuningObjective]
    method: AnyCase[TuningMethod]
    optimizer: AnyCase[OptimizerName]
    master_weights: bool
    flash_attention: OrAuto[bool]
    lora_rank: Annotated[Size, Field(le=4096)]
    lora_alpha: Size
    lora_targets: Texts
    max_new_tokens: Length
    num_generations: Annotated[Size, Field(ge=2)]
    num_rollouts: Size
    ppo_epochs: Annotated[Size, Field(le=1000)]
    num_layers_unfrozen: OrAuto[
        Annotated[Layers | Annotated[Whole, Field(ge=-1, le=-1)], Field(union_mode="left_to_right")]
    ]
    reward_layers: Layers
    reward_hidden_size: Size
    data_file: Location | None
    text_field: OrAuto[Text]
    tokenizer: Text | None

    @property
    def is_pretraining(self) -> bool:
        return Finetuning(objective=self.objective, method=self.method, optimizer=self.optimizer).is_pretraining


def resolve_workload(
    settings: WorkloadSettings, model: Model, batch: int, hf_config: str | None, notes: list[str]
) -> Finetuning:
    values: dict[str, Any] = {key: value for key, value in settings if key in Finetuning.__dataclass_fields__}
    values["lora_targets"] = tuple(name.strip() for text in settings.lora_targets for name in str(text).split(","))
    values["num_layers_unfrozen"] = None if settings.num_layers_unfrozen == -1 else settings.num_layers_unfrozen
    if settings.data_file:
        tokenizer = settings.tokenizer or tokenizer_beside(hf_config)
        values["samples"] = samples = read_samples(settings.data_file, settings.text_field, tokenizer, model.seq_length)
        lengths = f"{sum(map(len, samples)) / len(samples):.0f} tokens on average and {max(map(len, samples))} at most"
        notes.append(f"Samples of data_file have {lengths}. Predicted memory is for all of seq_length.")
    finetuning = Finetuning(**values)
    for name in finetuning.lora_targets:
        if name not in target_names(model):
            raise unknown_choice(f"{_KEY}lora_targets", name, target_names(model))
    if (named := finetuning.lora_targets) and not any(adapted(model, layer, named) for layer in model.distinct_layers):
        raise InputError(f"{_KEY}lora_targets={list(named)} is not allowed: {model.family} has no such projection.")
    if problem := _problem(finetuning, model, batch):
        raise InputError(f"{_KEY}{problem}.")
    return finetuning


def tokenizer_beside(hf_config: str | None) -> str | None:
    """Returns the folder or repository that has the model's own tokenizer, if there is one."""
    if not hf_config or not hf_config.lower().endswith(".json"):
        return hf_config
    return str(Path(hf_config).parent) if Path(hf_config).name == "config.json" else None


def _problem(finetuning: Finetuning, model: Model, batch: int) -> str | None:
    objective, first_layer = finetuning.objective, model.distinct_layers[0]
    if objective != "lm" and not all(block.causal for block in first_layer if isinstance(block, Attention)):
        return f"objective={objective} is not allowed: it needs a decoder-only model, and {model.family} is not one"
    if finetuning.generates and finetuning.max_new_tokens >= model.seq_length:
        return f"max_new_tokens={finetuning.max_new_tokens} leaves no prompt in a seq_length of {model.seq_length}"
    if objective == "grpo" and batch % finetuning.num_generations:
        return f"num_generations={finetuning.num_generations} must divide the global batch of {batch}"
    if objective == "ppo" and finetuning.num_rollouts % batch:
        return f"num_rollouts={finetuning.num_rollouts} must be a multiple of the global batch of {batch}"
    if objective == "ppo" and finetuning.reward_hidden_size % max(finetuning.reward_hidden_size // 64, 1):
        return f"reward_hidden_size={finetuning.reward_hidden_size} must be a multiple of 64"
    if objective != "ppo" and finetuning.num_layers_unfrozen is not None:
        return "num_layers_unfrozen is allowed only with objective=ppo"
    return None
