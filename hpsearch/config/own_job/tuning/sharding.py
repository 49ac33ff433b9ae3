"""Reads how a Trainer job is sharded, and edits the settings that change that. The library is never switched."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass

from hpsearch.config.own_job.documents import Verbatim
from hpsearch.config.own_job.sources import Sources
from hpsearch.core.finetuning import NO_OFFLOAD, OFFLOAD_ALL, OFFLOAD_OPTIMIZER
from hpsearch.trainers.base import Run

_ZERO, _OF_ACCELERATE = "deepspeed.zero_optimization.", "accelerate.deepspeed_config."
_OFFLOADS = ("offload_optimizer", "offload_param")
_STRATEGY = r"((accelerate\.)?fsdp_config\.)?(fsdp_)?(reshard_after_forward|sharding_strategy)"
_FSDP_OFFLOADS = ".*fsdp.*(offload_params|cpu_offload)"
_STAGES_2_AND_3 = (("false", "true"), ("shard_grad_op", "full_shard"), ("2", "1"))


@dataclass(frozen=True)
class Sharding(ABC):
    sources: Sources
    engine = "accelerate"

    @property
    @abstractmethod
    def stage(self) -> int: ...

    @property
    def offload(self) -> int:
        return NO_OFFLOAD

    @property
    def stages(self) -> tuple[int, ...]:
        """The ZeRO stages that an edit can give the job."""
        return (self.stage,)

    @property
    def offloads(self) -> tuple[int, ...]:
        """The offload levels that an edit can give the job.

        More offload needs host memory and kernels that it may lack.
        """
        return tuple(range(self.offload + 1))

    def settings_for(self, run: Run) -> dict[str, object]:
        return {}

    def conversion(self) -> str | None:
        """Returns how to convert a checkpoint for another stage, if that is needed."""
        return None


class Replicas(Sharding):
    stage = 0


class Fsdp(Sharding):
    @property
    def _words(self) -> dict[str, list[str]]:
        """The words of each setting that says whether FSDP reshards after the forward pass."""
        keys = [key for key in self.sources.values if key == "fsdp" or re.fullmatch(_STRATEGY, key)]
        words = {key: self.sources.text(key).lower().split() for key in keys}
        return {key: own for key, own in words.items() if key != "fsdp" or any("shard" in word for word in own)}

    @property
    def stage(self) -> int:
        words = {word for own in self._words.values() for word in own}
        return 0 if "no_shard" in words else 2 if words & {"hybrid_shard_zero2", *dict(_STAGES_2_AND_3)} else 3

    @property
    def offload(self) -> int:
        return OFFLOAD_ALL * bool(self.sources.matching(f"{_FSDP_OFFLOADS}|fsdp .*offload.*"))

    @property
    def offloads(self) -> tuple[int, ...]:
        is_switch = self.sources.matching(_FSDP_OFFLOADS) and not self.sources.matching("fsdp .*offload.*|.*pin_memory")
        return (NO_OFFLOAD, OFFLOAD_ALL) if is_switch else (self.offload,)

    @property
    def stages(self) -> tuple[int, ...]:
        known = {word for pair in _STAGES_2_AND_3 for word in pair}
        can_change = self._words and all(known & set(own) for own in self._words.values())
        return (2, 3) if can_change else (self.stage,)

    def settings_for(self, run: Run) -> dict[str, object]:
        settings: dict[str, object] = (
            {} if run.layout.offload else dict.fromkeys(self.sources.matching(_FSDP_OFFLOADS), False)
        )
        if run.layout.zero_stage == self.stage:
            return settings
        new = {word: pair[run.layout.zero_stage == 3] for pair in _STAGES_2_AND_3 for word in pair}
        for key in self._words:
            theirs = self.sources.text(key).split()
            words = [
                new.get(word.lower(), word).upper() if word.isupper() else new.get(word.lower(), word)
                for word in theirs
            ]
            settings[key] = Verbatim(" ".join(words))
        return settings


class Zero(Sharding):
    engine = "deepspeed"

    @property
    def _key(self) -> str:
        of_json = any(key.startswith("deepspeed.") for key in self.sources.values)
        return f"{_ZERO}stage" if of_json else self.sources.first("zero_stage") or f"{_OF_ACCELERATE}zero_stage"

    @property
    def stage(self) -> int:
        stage = self.sources.number(self._key, least=0)
        return stage if stage is not None else 0 if self._key.startswith(_ZERO) else 2

    def _offloading(self, what: str) -> list[str]:
        switch = f"|{_ZERO}cpu_offload|offload" * (what == _OFFLOADS[0])
        return self.sources.matching(rf"({_ZERO}|{_OF_ACCELERATE})?{what}[._]device{switch}")

    @property
    def offload(self) -> int:
        if self._offloading(_OFFLOADS[1]) and self.stage == 3:
            return OFFLOAD_ALL
        return OFFLOAD_OPTIMIZER * bool(self._offloading(_OFFLOADS[0]) and self.stage)

    @property
    def stages(self) -> tuple[int, ...]:
        """ZeRO is never turned on or off, since without it DeepSpeed keeps the optimizer's state in another form."""
        return (1, 2, 3) if self.stage and self._key in self.sources.values else (self.stage,)

    def settings_for(self, run: Run) -> dict[str, object]:
        layout, sources, settings = run.layout, self.sources, dict[str, object]()
        for what in _OFFLOADS[layout.offload : self.offload]:
            settings |= {key: "none" if key.endswith("device") else None for key in self._offloading(what)}
        if layout.zero_stage != self.stage:
            settings[self._key] = layout.zero_stage
            settings |= dict.fromkeys(sources.matching(rf"({_OF_ACCELERATE})?zero3_init_flag"), layout.zero_stage == 3)
        if layout.zero_stage == 3 and self.stage < 3:  # otherwise the saved weights cannot be loaded without DeepSpeed
            of_json = self._key.startswith(_ZERO)
            gathers = (
                f"{_ZERO}stage3_gather_16bit_weights_on_model_save"
                if of_json
                else f"{_OF_ACCELERATE}zero3_save_16bit_model"
            )
            settings |= {gathers: True} if self._key != "zero_stage" else {}
        batch = {"train_micro_batch_size_per_gpu": layout.mbs, "train_batch_size": run.job.global_batch_size}
        stated = {f"deepspeed.{key}": size for key, size in batch.items()}
        stated |= {f"{part}gradient_accumulation_steps": run.micro_batches for part in ("deepspeed.", _OF_ACCELERATE)}
        return settings | {key: size for key, size in stated.items() if sources.values.get(key, "").isdecimal()}

    def conversion(self) -> str:
        return (
            "DeepSpeed resumes a checkpoint only under the ZeRO stage that saved it. Start from its weights, which "
            "zero_to_fp32.py in the checkpoint's folder gives, or convert it with DeepSpeed's ds_to_universal.py."
        )


def sharding_of(sources: Sources) -> Sharding:
    if sources.matching(r"(use_)?deepspeed(_config)?|deepspeed\..*|accelerate\.distributed_type deepspeed"):
        return Zero(sources)
    if sources.matching(r"(use_)?fsdp|accelerate\.distributed_type fsdp"):
        return Fsdp(sources)
    return Replicas(sources)
