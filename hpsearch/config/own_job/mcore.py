"""Reads the config of a trainer that is built on megatron-core, by translating it to Megatron-LM's flags."""

import re
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from hpsearch.config.own_job.filed import FiledJob
from hpsearch.config.own_job.megatron import keys_of_the_run, layout_in, shape_in
from hpsearch.config.own_job.reader import TRAIN
from hpsearch.core.errors import InputError
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.trainers.megatron import reading

_INTERPOLATION = re.compile(r"\$\{([^${}]*)\}")
_ARITHMETIC = {"multiply": int.__mul__, "sum": int.__add__, "divide_floor": int.__floordiv__}
_DEEPEST = 20
_OFF = ("false", "null", "none", "")
# These keys under `model` are named like their flags. SHARED_FLAGS adds those that are not.
_ALIKE = (
    "num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups kv_channels max_position_embeddings "
    "position_embedding_type rotary_base qk_layernorm moe_router_topk moe_ffn_hidden_size sequence_parallel "
    "tensor_model_parallel_size pipeline_model_parallel_size context_parallel_size expert_model_parallel_size"
)
SHARED_FLAGS = {f"model.{name}": name.replace("_", "-") for name in _ALIKE.split()} | {
    "model.num_moe_experts": "num-experts",
    "model.virtual_pipeline_model_parallel_size": "num-virtual-stages-per-pipeline-rank",
}


class McoreJob(FiledJob):
    flag_names: ClassVar[Mapping[str, str]]

    @abstractmethod
    def other_flags(self) -> Mapping[str, str | bool]:
        """Returns the flags that do not correspond to a single key."""

    @property
    def flags(self) -> dict[str, str]:
        sources = self.sources
        for key, flag in self.flag_names.items():
            if flag.endswith(("-size", "-layers", "-heads", "-length")) and flag != "moe-latent-size":
                sources.number(key, least=0)  # called only to raise on a bad number
        stated: dict[str, str | bool] = {
            flag: sources.text(key) for key, flag in self.flag_names.items() if key in sources.values
        }
        stated["group-query-attention"] = stated.get("num-query-groups", "") not in (
            *_OFF,
            stated.get("num-attention-heads"),
        )
        stated["untie-embeddings-and-output-weights"] = self.is_off("model.share_embeddings_and_output_weights")
        texts = {flag: str(value) for flag, value in (stated | dict(self.other_flags())).items()}
        return {
            flag: "" if text.lower() == "true" else text for flag, text in texts.items() if text.lower() not in _OFF
        }

    def is_off(self, key: str) -> bool:
        """Returns whether the key is explicitly false."""
        return self.sources.text(key).lower() == "false"

    def resolve(self) -> None:
        """Resolves OmegaConf's interpolations, and the arithmetic that NeMo adds.

        One that names no key stays as it is.
        """
        values = self.sources.values

        def resolved(key: str, depth: int = 0) -> str:
            text = values[key]
            while depth < _DEEPEST and (new := _INTERPOLATION.sub(lambda one: value_of(one, key, depth), text)) != text:
                text = new
            return text

        def value_of(match: re.Match[str], key: str, depth: int) -> str:
            if call := re.fullmatch(r"(\w+): *(\d{1,9}), *([1-9]\d{0,8})", match[1]):
                return str(_ARITHMETIC[call[1]](int(call[2]), int(call[3]))) if call[1] in _ARITHMETIC else match[0]
            name = match[1].lstrip(".")
            parents = key.split(".")[: len(name) - len(match[1])] if name != match[1] else []
            name = ".".join([*parents, name.removeprefix("training.")])
            return (
                resolved(name, depth + 1)
                if "$" not in values.get(name, "$").replace("${", "") and name != key
                else match[0]
            )

        found = {key: resolved(key) for key, text in values.items() if "${" in text and not self.sources.unknown(key)}
        self.sources = replace(self.sources, overlay=found)

    def read_flags(self) -> None:
        flags = self.flags
        if "num-layers" not in flags and not self.asked.names_model:
            raise InputError(f"{self.path} leaves the model to its recipe. Name it with model= or search_config=.")
        flags = {"seq-length": str(self.asked.size("seq_length") or "")} | flags
        if not flags["seq-length"]:
            raise InputError(f"{self.path} leaves the sequence length to its recipe. Set seq_length.")
        try:
            self.shape = shape_in(flags, self)
            self.imply(TRAIN, **keys_of_the_run(flags, int(flags.get("global-batch-size", 0))))
        except InputError as error:
            raise InputError(f"{self.path}: {str(error).replace(', or add from_log', '').rstrip('.')}.") from None

    @property
    def length(self) -> int | None:
        return reading.number(self.flags, "seq-length", 0) or None

    def global_batch(self, gpus: int) -> int:
        if not (batch := reading.number(self.flags, "global-batch-size", 0)):
            raise InputError(f"{self.path} does not state its global batch. Set global_batch_size.")
        return batch

    def layout(self, job: Job) -> Layout:
        needed = ("micro-batch-size", "tensor-model-parallel-size", "pipeline-model-parallel-size")
        if open_keys := [key for key, flag in self.flag_names.items() if flag in needed and flag not in self.flags]:
            raise InputError(f"it leaves {' and '.join(open_keys)} to its recipe")
        return layout_in(self.flags, job)

    def of_the_job(self, job: Job) -> dict[str, object]:
        """Returns the global batch and the sequence length, which a key on the command line may have changed."""
        sizes = {"global-batch-size": job.global_batch_size, "seq-length": job.model.seq_length}
        return {
            key: sizes[flag] for key, flag in self.flag_names.items() if flag in sizes and key in self.sources.values
        }
