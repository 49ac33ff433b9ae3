"""search_config.workload: what is fine-tuned and how, and the user's sample of text."""

import json
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from hpsearch.config.fields import AnyCase, Layers, Length, Location, Many, OrAuto, Section, Size, Text, Texts, Whole
from hpsearch.config.hub import locate
from hpsearch.config.validation import unknown_choice
from hpsearch.core.errors import InputError
from hpsearch.core.job import ModelSpec
from hpsearch.core.workload import Objective, OptimizerName, TuningMethod, Workload
from hpsearch.models import architecture_of
from hpsearch.models.adapters import target_names
from hpsearch.models.blocks import Attention

_KEY = "search_config.workload."
_MOST_SAMPLES, _MOST_CHARACTERS = 256, 2**24


class WorkloadSettings(Section):
    objective: AnyCase[Objective]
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
    text_field: Text
    tokenizer: Text | None
    offloads: Many[Annotated[Whole, Field(ge=0, le=2)]]
    rollout_chunk_sizes: Many[Size]

    @property
    def is_pretraining(self) -> bool:
        return Workload(objective=self.objective, method=self.method, optimizer=self.optimizer).is_pretraining


def resolve_workload(settings: WorkloadSettings, model: ModelSpec, batch: int, hf_config: str | None) -> Workload:
    values: dict[str, Any] = {key: value for key, value in settings if key in Workload.__dataclass_fields__}
    values["lora_targets"] = tuple(name.strip() for text in settings.lora_targets for name in str(text).split(","))
    values["num_layers_unfrozen"] = None if settings.num_layers_unfrozen == -1 else settings.num_layers_unfrozen
    if settings.data_file:
        values["samples"] = _samples(settings, settings.data_file, settings.tokenizer or hf_config, model.seq_length)
    workload = Workload(**values)
    for name in workload.lora_targets:
        if name not in target_names(model):
            raise unknown_choice(f"{_KEY}lora_targets", name, target_names(model))
    if problem := _problem(workload, model, batch):
        raise InputError(f"{_KEY}{problem}.")
    return workload


def _problem(workload: Workload, model: ModelSpec, batch: int) -> str | None:
    objective, first_layer = workload.objective, architecture_of(model).layers[0]
    if objective != "lm" and not all(block.causal for block in first_layer if isinstance(block, Attention)):
        return f"objective={objective} is not allowed: it needs a decoder-only model, and {model.family} is not one"
    if workload.generates and workload.max_new_tokens >= model.seq_length:
        return f"max_new_tokens={workload.max_new_tokens} leaves no prompt in a seq_length of {model.seq_length}"
    if objective == "grpo" and batch % workload.num_generations:
        return f"num_generations={workload.num_generations} must divide the global batch of {batch}"
    if objective == "ppo" and workload.num_rollouts % batch:
        return f"num_rollouts={workload.num_rollouts} must be a multiple of the global batch of {batch}"
    if objective == "ppo" and workload.reward_hidden_size % max(workload.reward_hidden_size // 64, 1):
        return f"reward_hidden_size={workload.reward_hidden_size} must be a multiple of 64"
    if objective != "ppo" and workload.num_layers_unfrozen is not None:
        return "num_layers_unfrozen is allowed only with objective=ppo"
    return None


def _samples(
    settings: WorkloadSettings, path: Path, tokenizer: str | None, longest: int
) -> tuple[tuple[int, ...], ...]:
    """From the head of the file: each line of text, or one field of each line of JSON."""
    try:
        with path.expanduser().open(encoding="utf-8-sig", errors="replace") as file:
            head = file.read(_MOST_CHARACTERS)
    except OSError as error:
        raise InputError(f"Cannot read {_KEY}data_file={path}: {error.strerror}.") from None
    whole_lines = head.rpartition("\n")[0] if len(head) == _MOST_CHARACTERS and "\n" in head else head
    numbered = ((number, line) for number, line in enumerate(whole_lines.split("\n"), 1) if line.strip())
    lines = list(islice(numbered, _MOST_SAMPLES))
    is_json = path.suffix.lower() in (".jsonl", ".json", ".ndjson")
    texts = [_field(path, number, line, settings.text_field) if is_json else line for number, line in lines]
    encodings = _tokenizer(tokenizer).encode_batch([text[: 64 * longest] for text in texts])
    samples = tuple(tuple(encoding.ids[:longest]) for encoding in encodings if len(encoding.ids) > 1)
    if not samples:
        raise InputError(f"{_KEY}data_file={path} holds no text of two tokens or more.")
    return samples


def _field(path: Path, number: int, line: str, name: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"Line {number} of {path} is not JSON: {error}.") from None
    value = record.get(name) if isinstance(record, dict) else None
    if isinstance(value, list) and all(isinstance(turn, dict) for turn in value):  # a conversation
        value = "\n".join(str(turn.get("content", "")) for turn in value)
    if not isinstance(value, str):
        fields = ", ".join(record) if isinstance(record, dict) else "none"
        raise InputError(f"Line {number} of {path} has no text in {name!r}. Set {_KEY}text_field to one of: {fields}.")
    return value.encode(errors="replace").decode()


def _tokenizer(name: str | None) -> Any:
    from tokenizers import Tokenizer

    if name is None:
        raise InputError(f"{_KEY}data_file needs {_KEY}tokenizer: a hub name, a folder or a tokenizer.json.")
    is_config = name.lower().endswith("config.json")  # of hf_config, with the tokenizer beside it
    file = locate(f"{_KEY}tokenizer", str(Path(name).parent) if is_config else name, ["tokenizer.json"])
    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # it raises nothing more exact
        raise InputError(f"Cannot load the tokenizer {name}: {' '.join(str(error).split())[:200]}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
