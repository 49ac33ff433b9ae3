"""Counts a model's trained, frozen and quantised parameters, and those of any reference and reward models."""

from dataclasses import dataclass

from hpsearch.core.finetuning import REWARD_LENGTH, REWARD_VOCABULARY, Finetuning
from hpsearch.core.model import WHOLE_SEQUENCE, Model, parameters_of
from hpsearch.models.adapters import adapted


@dataclass(frozen=True, kw_only=True)
class Parameters:
    """Parameter counts for a whole replica."""

    trained: float
    frozen: float  # excluding the quantised ones
    quantised: float
    reference: float  # the reference model's, excluding those that it shares with the trained model
    reward: float
    lowest_trained_layer: int  # the backward pass stops at this layer

    @property
    def of_model(self) -> float:
        return self.trained + self.frozen + self.quantised


def recomputed_layers(layers: int, count: int) -> set[int]:
    """The indices of the checkpointed layers, which these trainers spread evenly over the model."""
    return {number * layers // count for number in range(count)}


def count_parameters(model: Model, finetuning: Finetuning) -> Parameters:
    layers = model.layers
    whole, unfrozen = float(model.num_parameters), finetuning.num_layers_unfrozen
    lowest = max(len(layers) - unfrozen, 0) if unfrozen is not None else 0
    trained = quantised = 0.0
    if finetuning.method != "full":
        targets = (one for layer in layers[lowest:] for one in adapted(model, layer, finetuning.lora_targets))
        trained, frozen = sum(finetuning.lora_rank * (one.inputs + one.outputs) for one in targets), whole
        if finetuning.is_quantised:  # bitsandbytes replaces linear modules, which experts are not
            blocks = [block for layer in layers for block in layer]
            quantised = parameters_of(blocks) - sum(block.expert_parameters(WHOLE_SEQUENCE) for block in blocks)
    elif unfrozen is None:
        trained, frozen = whole, 0.0
    else:
        head = 0 if model.tied_embeddings else parameters_of([model.head])
        trained = sum(map(parameters_of, layers[lowest:])) + parameters_of(model.before_head) + head
        frozen = whole - trained
    has_reference = finetuning.objective == "ppo" or (finetuning.objective == "dpo" and finetuning.method == "full")
    width = finetuning.reward_hidden_size
    reward = (12 * finetuning.reward_layers + 1) * width**2 + (REWARD_VOCABULARY + REWARD_LENGTH) * width
    return Parameters(
        trained=trained,
        frozen=frozen - quantised,
        quantised=quantised,
        reference=trained * has_reference,
        reward=reward * (finetuning.objective == "ppo"),
        lowest_trained_layer=lowest,
    )
