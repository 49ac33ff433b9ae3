"""Reads a job from a script or a config for transformers' Trainer."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path, PurePath
from typing import ClassVar

from hpsearch.config.files import LARGEST_CONFIG
from hpsearch.config.own_job.documents import SUFFIXES
from hpsearch.config.own_job.filed import FiledJob
from hpsearch.config.own_job.reader import TRAIN
from hpsearch.config.own_job.sources import Sources
from hpsearch.config.own_job.tuning import workload
from hpsearch.config.own_job.tuning.hosts import size_under_deepspeed
from hpsearch.config.own_job.tuning.sharding import Fsdp, Replicas, Sharding, sharding_of
from hpsearch.config.workload import tokenizer_beside
from hpsearch.core.errors import InputError
from hpsearch.core.files import tail
from hpsearch.core.log import Log
from hpsearch.core.recipe import Recipe
from hpsearch.shell.edit import Syntax
from hpsearch.shell.words import text_of
from hpsearch.trainers.huggingface import log as trainer_log

WORKLOAD = "search_config.workload."
ACCUMULATION = "gradient_accumulation_steps"
_LAUNCHERS = re.compile(r"torchrun|deepspeed|accelerate|python[\d.]*")
_SPLITS_THE_MODEL = (
    r"(.*[._])?(tp|cp|sp|autotp|dp_replicate|(tensor|context|sequence|expert)_parallel)_(size|degree) (?!1$).*"
    r"|accelerate\.distributed_type megatron_lm"
)
_OF_THE_TRAINER = r"save_(strategy|steps|total_limit)|bf16|fp16|do_train|optim|eval(uation)?_strategy|max_steps"
_OF_A_LOOP = "checkpointing_steps|with_tracking|max_train_steps|num_warmup_steps"
_NAMES_NODES = ("nnodes", "num_nodes", "num_machines", "hostfile", "include")
_NAME_A_FILE = {
    "accelerate.": ("config_file", "accelerate_config"),
    "deepspeed.": (
        "deepspeed_config",
        "deepspeed_config_file",
        "accelerate.deepspeed_config.deepspeed_config_file",
        "deepspeed",
    ),
    "fsdp_config.": ("fsdp_config",),
    "accelerator_config.": ("accelerator_config",),
}
_TARGETS = ("lora_target_modules", "target_modules")
_RANKS = ("lora_r", "lora_rank", "lora_dim")
USUAL = {"per_device_train_batch_size": "8", ACCUMULATION: "1", "lora_r": "8"}
_ADAPTS = ("use_peft", "use_lora", "use_peft_lora", "lora_enable")
_QUANTISES = {
    4: ("load_in_4bit", "q_lora", "use_qlora", "use_4bit_quantization"),
    8: ("load_in_8bit", "use_8bit_quantization"),
}


class TrainerReader(FiledJob):
    name = "the Trainer"
    syntax = Syntax(has_underscores=True, last_wins=False)
    beside = ("gradient-accumulation-steps", "per-device-train-batch-size")
    leaves_sharding_open = True  # the launcher, and not the job's config, may decide the sharding
    has_own_program = True  # the program is the user's own, so its defaults are not known
    micro_batch: ClassVar[str] = "per_device_train_batch_size"
    model_keys: ClassVar[Sequence[str]] = ("model_name_or_path", "model_name", "model_id", "base_model")
    length_keys: ClassVar[Sequence[str]] = (
        *("max_length", "max_seq_length", "max_seq_len", "model_max_length", "block_size", "seq_length"),
    )
    usual: ClassVar = USUAL | {"target_modules": "all-linear"}
    not_modelled = (
        r"torch_compile|use_unsloth.*|activation_offloading|use_(dora|galore|apollo|badam)|(lora_)?modules_to_save"
        r"|optim(izer)? (?!adamw|paged|adafactor|lion|rmsprop).*|.*(fsdp|strategy|forward) .*hybrid.*"
        r"|fp8|auto_find_batch_size|precompute_ref_log_probs"
        r"|deepspeed\.zero_optimization\.(zero_quantized_.*|mics_shard_size|offload_.*\.device nvme)"
        r"|use_vllm|lora_(mlp|qkv|o)_kernel|tiled_mlp|unfrozen_parameters|.*dynamo_backend"
    )

    @classmethod
    def starts(cls, command: Sequence[str]) -> bool:
        has_batch = any(word.replace("-", "_").startswith("__per_device_train_batch_size") for word in command)
        is_launched = any(_LAUNCHERS.fullmatch(PurePath(word).name) for word in command)
        return is_launched and (has_batch or cls._config_in(command) is not None)

    @classmethod
    def _config_in(cls, command: Sequence[str]) -> str | None:
        """Returns a config file that follows the program, which HfArgumentParser's scripts take in place of options."""
        pairs = pairwise(command)
        return next(
            (
                name
                for program, name in pairs
                if program.endswith(".py") and name.lower().endswith(SUFFIXES) and name[0] != "-"
            ),
            None,
        )

    @classmethod
    def with_config(cls, sources: Sources) -> Sources:
        name = sources.text("config") or cls._config_in(list(map(text_of, sources.words)))
        return sources.with_file(name) if name else sources

    @classmethod
    def read_log(cls, path: Path, lines: list[str]) -> Log:
        return trainer_log.read_log(path, lines)

    def logged(self, log: Log) -> Mapping[str, str]:
        names = {"micro_batch": self.micro_batch, "accumulation": ACCUMULATION}
        return {names[name]: text for name, text in log.options.items()}

    def read(self) -> None:
        logged = {
            key: text for log in self.logs[:1] for key, text in self.logged(log).items() if self.sources.unknown(key)
        }
        of_trl = {"gradient_checkpointing": "true"} if re.search(r"(from|import) trl\b", self.program_source) else {}
        sources = replace(self.sources, overlay=logged, usual={**self.usual, **of_trl})
        self._refuse_what_its_script_sets_up()
        self.sources = sources = self._with_named_files(sources)
        if split := sources.matching(_SPLITS_THE_MODEL):
            raise self.refuse(
                split[0], f"{self.name} is searched only with plain data parallelism, and this job has {split[0]}"
            )
        setup = self.read_cluster(*self._nodes_and_gpus())
        self._warn_of_gpus_without_ranks()
        self.recipe = Recipe(trainer=self.sharding.engine, command=tuple(self.command_words), setup=setup)
        model = (
            self.asked.train.hf_config if self.asked.names_model else sources.text(*self.model_keys, instead="model")
        )
        if not (model or self.asked.names_model):
            raise InputError(f"{self.path} does not name its model. Name it with model= or search_config=.")
        if not (length := self.asked.size("seq_length") or self.length):
            raise InputError(f"{self.path} does not state its sequence length. Set seq_length.")
        self.keys["engine"] = self.sharding.engine
        self.imply(
            TRAIN, hf_config=None if self.asked.names_model else model, seq_length=length, precision=self.precision
        )
        self.imply(WORKLOAD, **self.workload_keys(), **self._data_keys(model, length))
        group = sources.values.get("deepspeed.zero_optimization.zero_hpz_partition_size", "")
        self.imply(
            "engine.traits.",
            fused=workload.fused_kernels(sources),
            pads_samples=workload.pads_samples(sources),
            keeps_logits=True,
            holds_whole_gradients=isinstance(self.sharding, Fsdp) and not sources.matching(".*sync_each_batch"),
            spare_bytes=2 / int(group) if group.isdecimal() and int(group) > 1 else None,
        )

    def _refuse_what_its_script_sets_up(self) -> None:
        if not self.script:
            return
        if re.search(r"<<.*?zero_optimization", self.script.text, re.DOTALL):
            raise InputError(f"{self.path} writes its DeepSpeed JSON as it runs. Move the JSON to a file of its own.")
        for name in ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED"):
            if (self.script.exported(name) or "").lower() in ("true", "1"):
                raise InputError(
                    f"{self.path} sets its sharding with {name}, which from_job cannot read. Set it in a config."
                )

    def _with_named_files(self, sources: Sources) -> Sources:
        """Adds the files that the job names.

        production.config stands in for one that is unnamed, or unknown until run time.
        """
        given = self.asked.settings.production.config
        stands_for = given and ("accelerate." if given.suffix.lower() in (".yaml", ".yml") else "deepspeed.")
        for prefix, keys in _NAME_A_FILE.items():
            key = sources.first(*keys)
            if given and prefix == stands_for and (not key or sources.unknown(key)):
                sources, self.names_its_files = sources.with_file(str(given), prefix), False
            elif (name := sources.text(*keys, instead="production.config")).lower() not in ("", "true", "none"):
                sources = sources if name.startswith("{") else sources.with_file(name, prefix, self.shipped(name))
        uses_default = any(PurePath(text_of(word)).name == "accelerate" for word in sources.words) or not self.script
        if (
            uses_default
            and isinstance(sharding_of(sources), Replicas)
            and not self.accelerates(sources)
            and self.leaves_sharding_open
        ):
            self.notes.append(
                f"{self.path} names no Accelerate config, so every GPU is assumed to hold the whole model. If your "
                "config shards the model, give that file as production.config."
            )
        return sources

    @staticmethod
    def accelerates(sources: Sources) -> str | None:
        """Returns the path of the job's Accelerate config, if it has one."""
        return next((str(file.document.path) for file in sources.files if file.prefix == "accelerate."), None)

    def shipped(self, name: str) -> Path | None:
        """Returns the file that a name stands for, if the trainer ships named configs."""
        return None

    @property
    def _is_one_process(self) -> bool:
        """Whether each node gets only one, since neither a launcher nor srun is asked for more."""
        if not (script := self.script) or script.launcher.starts_ranks:
            return False
        return not (script.has_srun and any(name.startswith("ntasks") for name in script.header | script.srun))

    def _warn_of_gpus_without_ranks(self) -> None:
        gpus = self.script and (self.script.launcher.visible_gpus or self.script.nodes_and_gpus[1])
        if self._is_one_process and gpus and gpus > 1:
            self.notes.append(
                f"Warning: {self.path} has {gpus} GPUs but starts one process on a node, so it is searched with one "
                "GPU on each. To search it on all of them, start it with torchrun."
            )

    def _nodes_and_gpus(self) -> tuple[int | None, int | None]:
        nodes, gpus = self.script.nodes_and_gpus if self.script else (None, None)
        if self._is_one_process:
            return (nodes if self.script and self.script.has_srun else 1), 1
        if self.script and self.script.launcher.name == "deepspeed":
            nodes, gpus = size_under_deepspeed(self.sources, nodes, gpus)
        counts = {key: int(text) for key, text in self.sources.values.items() if re.fullmatch(r"[1-9]\d{0,6}", text)}
        nodes = counts.get("num_machines") or nodes or counts.get("accelerate.num_machines")
        is_open = "num_processes" in self.sources.options  # the option overrides the file, even if its value is unknown
        ranks = counts.get("num_processes") or (not is_open and counts.get("accelerate.num_processes"))
        is_local = self.sources.values.get("include", "").startswith("localhost") or not self.sources.first(
            *_NAMES_NODES
        )
        nodes = nodes or (1 if self.script and is_local and not (self.script.has_srun or self.script.header) else None)
        return nodes, (ranks and ranks // (nodes or 1)) or counts.get("nproc_per_node") or gpus

    @cached_property
    def sharding(self) -> Sharding:
        return sharding_of(self.sources)

    @property
    def length(self) -> int | None:
        is_open = self.sources.unknown(self.sources.first(*self.length_keys) or "") and self.asked.size("seq_length")
        return None if is_open else self.sources.number(*self.length_keys, instead="seq_length")

    @property
    def precision(self) -> str:
        sources = self.sources
        stated = sources.text("mixed_precision", "accelerate.mixed_precision", "dtype")
        for name in ("fp16", "bf16"):
            if sources.is_on(name) or sources.text(f"deepspeed.{name}.enabled").lower() == "true":
                return name
        return stated if stated in ("fp16", "bf16") else "fp32" if self.is_the_trainer else "bf16"

    @property
    def objective(self) -> str:
        program = next((PurePath(word).stem for word in map(text_of, self.sources.words) if word.endswith(".py")), "")
        return next(
            (
                word
                for word in re.split(r"[\W_]", program)
                if re.fullmatch("dpo|grpo|kto|orpo|cpo|ppo|rloo|reward", word)
            ),
            "grpo" if self.sources.first("num_generations") else "dpo" if self.sources.first("beta") else "sft",
        )

    @property
    def method(self) -> str:
        sources = self.sources
        bits = next((bits for bits, keys in _QUANTISES.items() if any(map(sources.is_on, keys))), None)
        bits = bits or {"4": 4, "8": 8}.get(sources.values.get("bits", ""))
        has_adapters = sources.is_on(*_ADAPTS) if sources.first(*_ADAPTS) else sources.matching("|".join(_RANKS))
        return f"qlora_{bits}bit" if bits else "lora" if has_adapters else "full"

    @property
    def lora_targets(self) -> list[str]:
        return [self.sources.text(*_TARGETS, instead="lora_targets")]

    @property
    def has_master_weights(self) -> bool:
        return "16" not in self.sources.text("dtype", "torch_dtype")

    def workload_keys(self) -> dict[str, object]:
        sources, objective, method = self.sources, self.objective, self.method
        if objective not in ("sft", "dpo", "grpo"):
            raise InputError(f"{self.path} trains with {objective}, but from_job supports only SFT, DPO and GRPO.")
        is_eager = sources.matching("attn_implementation eager|eager_attention|flash_attn disabled")
        keys: dict[str, object] = {
            "objective": objective,
            "method": method,
            "optimizer": workload.optimizer_of(sources, "optim", "optimizer"),
            "master_weights": self.has_master_weights,
            "flash_attention": False if is_eager else None,
        }
        if method != "full":
            rank = sources.number(*_RANKS, instead="lora_rank")
            if self.has_own_program and not (sources.first(*_TARGETS) and sources.first(*_RANKS)):
                self.notes.append(
                    f"LoRA's rank or targets are set inside the program, so they are assumed to be {rank} and every "
                    "projection. Set lora_rank and lora_targets."
                )
            keys |= {"lora_rank": rank, "lora_targets": workload.lora_targets(self.lora_targets)}
        if objective == "grpo":
            keys["num_generations"] = sources.number("num_generations", "trl.num_generations")
            keys["max_new_tokens"] = sources.number("max_completion_length", "trl.max_completion_length")
        return keys

    @property
    def data_files(self) -> list[str]:
        """The data files that the job names in a way that is specific to its tool."""
        return []

    def _data_keys(self, model: str | None, length: int) -> dict[str, object]:
        self.has_even_samples = workload.fills_sequences(self.sources)
        if self.has_even_samples or f"{WORKLOAD}data_file" in self.asked.typed:
            return {}
        if path := workload.readable_data(self.sources, tokenizer_beside(model), length, self.data_files):
            return {"data_file": str(path)}
        self.notes.append(
            "The job's samples are not packed, and their lengths could not be read here, so predictions assume each "
            "is of full length. That favours large micro-batches, which pad more. Set data_file, or run trials."
        )
        return {}

    @cached_property
    def is_the_trainer(self) -> bool:
        """Whether the program takes all of the Trainer's arguments.

        A custom loop may only share some of their names.
        """
        sources, source = self.sources, self.program_source
        has_own_parser = "add_argument(" in source and not re.search("HfArgumentParser|TrlParser", source)
        if has_own_parser or any(re.fullmatch(_OF_A_LOOP, key) for key in sources.options):
            return False
        has_config = any(not file.prefix for file in sources.files)
        return has_config or any(re.fullmatch(_OF_THE_TRAINER, key) for key in sources.values)

    @cached_property
    def program_source(self) -> str:
        name = next((text for text in map(text_of, self.sources.words) if text.endswith(".py")), "")
        return tail(path, LARGEST_CONFIG) if name and (path := self.sources.find(name)) else ""

    @property
    def command_words(self) -> list[str]:
        """The job's command, with a program that torchrun can start."""
        words, config = self.known_words, self.accelerates(self.sources)
        if config and "launch" in words and not self.names_its_files:
            words.insert(words.index("launch") + 1, f"--config_file={config}")
        return words
