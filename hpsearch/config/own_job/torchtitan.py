"""Reads a torchtitan TOML file, a script that starts torchtitan, or its log."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Self

from hpsearch.config.own_job.documents import Toml, Verbatim
from hpsearch.config.own_job.filed import FiledJob
from hpsearch.config.own_job.reader import TRAIN, Asked
from hpsearch.config.own_job.sources import Sources
from hpsearch.core.errors import InputError
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.log import Log
from hpsearch.core.recipe import Recipe
from hpsearch.models.transformer import Transformer
from hpsearch.shell.edit import Syntax
from hpsearch.trainers.base import Run
from hpsearch.trainers.torchtitan import flavors, toml_format
from hpsearch.trainers.torchtitan import log as torchtitan_log
from hpsearch.trainers.torchtitan.own import own_settings
from hpsearch.trainers.torchtitan.setup import setup_of

_PARALLEL, _PIPELINE, _RECOMPUTE = "parallelism.", "parallelism.pipeline_parallel_", "activation_checkpoint."
_SHARDS, _RESHARDS = f"{_PARALLEL}data_parallel_shard_degree", f"{_PARALLEL}fsdp_reshard_after_forward"
_BATCH, _STAGES = "training.global_batch_size", f"{_PARALLEL}module_fqns_per_model_part"
_MODES = ("none", "selective", "full", "memory_budget")
_AXES = {"tp": "tensor", "pp": "pipeline", "cp": "context", "ep": "expert"}
_OF_OLD_RELEASES = ("training.batch_size", "training.tensor_parallel_degree", "experimental.pipeline_parallel_degree")


class TorchtitanJob(FiledJob):
    name, log_start, syntax = "torchtitan", torchtitan_log.START, Syntax(has_underscores=True)
    usual: ClassVar = {
        **{f"{_PARALLEL}{axis}_parallel_degree": "1" for axis in (*_AXES.values(), "expert_tensor")},
        **{f"{_PIPELINE}{end}_stage_less_layers": "1" for end in ("first", "last")},
        **{f"{_PIPELINE}microbatch_size": "1", f"{_PIPELINE}schedule": "1F1B"},
        **{f"{_PARALLEL}data_parallel_replicate_degree": "1", _SHARDS: "-1", _RESHARDS: "default"},
        **{"model.name": "llama3", "model.flavor": "debugmodel", "training.seq_len": "2048"},
        **{"training.local_batch_size": "8", _BATCH: "-1", "training.enable_cpu_offload": "false"},
        **{f"{_RECOMPUTE}mode": "selective", f"{_RECOMPUTE}selective_ac_option": "2"},
    }
    not_modelled = (
        r"(training|compile)\.(compile|enable)|training\.(enable_cpu_offload|dtype bfloat16)|optimizer\.early_step.*"
        r"|parallelism\.(disable_loss_parallel|pipeline_parallel_schedule_csv)|optimizer\.name (?!adam).*"
        r"|activation_checkpoint\.(mode memory_budget|selective_ac_option op)|.*float8\.(enable|precompute)_.*"
    )

    @classmethod
    def starts(cls, command: Sequence[str]) -> bool:
        return any(
            word == "torchtitan.train" or word.replace("-", "_").startswith("__job.config_file") for word in command
        )

    @classmethod
    def knows(cls, keys: Collection[str]) -> bool:
        return "model.flavor" in keys

    @classmethod
    def with_config(cls, sources: Sources) -> Sources:
        if not (name := sources.text("job.config_file")):
            raise InputError(
                f"{sources.path} names no TOML file. From version 0.4 on, torchtitan's config is a Python function, "
                "which from_job cannot read. Give its command as production.command."
            )
        return sources.with_file(name)

    @classmethod
    def of_log(cls, log: Log, asked: Asked) -> Self:
        """A log does not say what selective recomputation covers.

        In torchtitan's own configs it is single operators.
        """
        values = {f"{_RECOMPUTE}selective_ac_option": "op", **log.options}
        return cls.of_config(Toml(log.path, "").with_values({key: Verbatim(one) for key, one in values.items()}), asked)

    @classmethod
    def read_log(cls, path: Path, lines: list[str]) -> Log:
        return torchtitan_log.read_log(path, lines)

    def read(self) -> None:
        sources = self.sources
        if old := sources.first(*_OF_OLD_RELEASES):
            raise self.refuse(old, f"{old} is a key of torchtitan before 0.1, whose configs are not supported")
        if (mode := sources.text(key := f"{_RECOMPUTE}mode")) not in _MODES:
            raise self.refuse(key, f"{key} must be one of {', '.join(_MODES)}, and is {mode!r}")
        setup = self.read_cluster(*(self.script.nodes_and_gpus if self.script else self._from_degrees()))
        config = sources.files[0].document.text
        self.recipe = Recipe(trainer="torchtitan", command=tuple(self.known_words), config=config, setup=setup)
        self.shape, self.keys["engine"] = self.read_shape(), "torchtitan"
        self.is_described = not toml_format.recomputes_operators(setup_of(self.recipe))
        converters = sources.text("model.converters")
        is_wide = sources.text("training.mixed_precision_param") == "float32"
        precision = (
            "mxfp8" if "mx" in converters else "fp8" if "float8" in converters else "fp32" if is_wide else "bf16"
        )
        self.imply(TRAIN, seq_length=self.length, precision=precision, num_tokens_in_b=self._tokens / 1e9 or None)

    @property
    def _tokens(self) -> int:
        """The tokens of the whole run, or 0 if its steps are not stated."""
        steps, train = self.sources.text("training.steps"), self.asked.train
        batch = self.global_batch(self.gpus or (self.nodes or max(train.num_nodes)) * train.gpus_per_node)
        return int(steps) * batch * (self.length or 0) if steps.isdecimal() else 0

    def _from_degrees(self) -> tuple[int | None, int | None]:
        """Returns the nodes and the GPUs per node that the parallel degrees imply, if none is left automatic."""
        if (shards := self._number(_SHARDS, -1)) < 1:
            return None, None
        gpus = shards * self._number(f"{_PARALLEL}data_parallel_replicate_degree") * self._replica
        each = min(gpus, self.asked.train.gpus_per_node)
        return gpus // each, each

    def read_shape(self) -> Transformer | None:
        name, flavor = self.sources.text("model.name"), self.sources.text("model.flavor")
        if self.asked.names_model:
            return None
        if found := flavors.in_toml(name, flavor):
            return found.shape
        raise self.refuse(
            "model.flavor", f"the shape of {name} {flavor} is not known. Name it with model= or search_config="
        )

    @property
    def length(self) -> int:
        return self._number("training.seq_len")

    @property
    def _degrees(self) -> dict[str, int]:
        return {knob: self._number(f"{_PARALLEL}{axis}_parallel_degree") for knob, axis in _AXES.items()}

    @property
    def _replica(self) -> int:
        return math.prod(self._degrees[knob] for knob in ("tp", "pp", "cp"))

    def _number(self, key: str, least: int = 1) -> int:
        return self.sources.number(key, least=least) or 0

    def global_batch(self, gpus: int) -> int:
        replicas = max(gpus // self._replica, 1)
        return max(self._number(_BATCH, -1), 0) or self._number("training.local_batch_size") * replicas

    def layout(self, job: Job) -> Layout:
        sources, degrees = self.sources, self._degrees
        dp, pp = job.hardware.world_size // self._replica, degrees["pp"]
        copies, stages = (
            self._number(f"{_PARALLEL}data_parallel_replicate_degree"),
            self._stages(job.model.total_layers),
        )
        shards, mode = dp // copies * degrees["cp"], sources.text(f"{_RECOMPUTE}mode")
        # Recomputing single operators keeps about half of the matmul outputs, so it is modelled as every second layer.
        option = sources.text(f"{_RECOMPUTE}selective_ac_option")
        interval = 1 if mode == "full" else int(option) or 1 if mode == "selective" and option.isdecimal() else 2
        tuned = {**own_settings(job, self.recipe).knobs, "zero_group": shards * (copies > 1 and shards > 1)}
        layout = Layout(
            dp=dp,
            vp=len(stages) // pp,
            mbs=self._number(f"{_PIPELINE}microbatch_size" if pp > 1 else "training.local_batch_size"),
            act_ckpt_layers=max(stages) // interval * (mode != "none"),
            zero_stage=0 if shards <= 1 else 1 if pp > 1 else 2 if sources.text(_RESHARDS) == "never" else 3,
            sequence_parallel=degrees["tp"] > 1,
            stage_layers=stages,
        )
        return layout.but(**degrees, **tuned)

    def _stages(self, layers: int) -> tuple[int, ...]:
        if (pp := self._degrees["pp"]) == 1:
            return (layers,)
        if named := [text.count("layers.") for key, text in self.sources.values.items() if key.startswith(_STAGES)]:
            return tuple(named)
        first, last = (self._number(f"{_PIPELINE}{end}_stage_less_layers", 0) for end in ("first", "last"))
        count = pp if self.sources.text(f"{_PIPELINE}schedule").lower() in ("1f1b", "gpipe") else 2 * pp
        if each := self._number(f"{_PIPELINE}layers_per_stage"):
            count = math.ceil((layers + first + last) / each)
        share, rest = divmod(layers + first + last, count)
        stages = [share + (at < rest) for at in range(count)]
        stages[0] -= first
        stages[-1] -= last
        return tuple(stages)

    def settings_for(self, run: Run) -> Mapping[str, object]:
        sources, layout = self.sources, run.layout
        ours = {} if run.is_baseline else toml_format.layout_settings(run, setup_of(run.recipe))
        if self._number(_SHARDS, -1) < 1:
            ours.pop(_SHARDS, None)
        by_default = "never" if layout.pp > 1 else "always"
        if sources.text(_RESHARDS) == "default" and (ours.get(_RESHARDS) == by_default or not layout.zero_stage):
            ours.pop(_RESHARDS, None)
        if ours.get(f"{_RECOMPUTE}mode") != "selective":
            ours.pop(f"{_RECOMPUTE}selective_ac_option", None)
        for key, value in list(ours.items()):
            is_idle = key.startswith(_PIPELINE) and layout.pp == 1 and value is None
            if is_idle or (value is None and sources.values.get(key, "").lower() in (self.usual.get(key), "false")):
                del ours[key]
        local = ours.get("training.local_batch_size", self._number("training.local_batch_size"))
        if self._number(_BATCH, -1) > 0 or local != run.job.global_batch_size // layout.dp:
            ours[_BATCH] = run.job.global_batch_size
        return ours | {"training.seq_len": run.job.model.seq_length}

    def warnings(self, before: Layout, run: Run) -> list[str]:
        scales = [toml_format.gradient_scale(one) for one in (replace(run, layout=before), run)]
        changed = [f"the scale of its gradients changes. {scales[1] or scales[0]}"] * (scales[0] != scales[1])
        return super().warnings(before, run) + changed

    def checkpoint_warnings(self, before: Layout, after: Layout) -> list[str]:
        if before.dp == after.dp or not self.sources.is_on("checkpoint.enable", "checkpoint.enable_checkpoint"):
            return []
        return [
            "torchtitan reshards a checkpoint's weights and optimizer as it loads them, but its place in the data "
            "holds only for the same DP. To resume, add --checkpoint.exclude_from_loading dataloader, and the data "
            "will start again."
        ]
