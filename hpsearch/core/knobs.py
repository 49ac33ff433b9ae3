"""The table of knobs. Config keys, layout names, columns, placeholders and the search space all derive from it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from hpsearch.core import auto, options
from hpsearch.core.finetuning import NO_OFFLOAD, OFFLOAD_ALL
from hpsearch.core.knob import Knob as Knob
from hpsearch.core.limits import MOST_GPUS, MOST_LAYERS, MOST_TOKENS
from hpsearch.core.units import counted


def _knob(**stated: Any) -> Any:
    return field(default=stated["off"], metadata={"knob": Knob(**stated)})


def _degree(short: str, key: str | None, **stated: Any) -> Any:
    key = key and f"train_settings.{key}"
    stated = {"is_parallelism": True, "is_a_kind": True, "splits_model": True} | stated
    return _knob(short=short, column=short.upper(), key=key, off=1, **stated)


def _worded(short: str, column: str, key: str, words: tuple[str, ...], **stated: Any) -> Any:
    return _knob(short=short, column=column, key=f"train_settings.{key}", off=0, least=0, words=words, **stated)


def _overlap(axis: str, **stated: Any) -> Any:
    name, label = f"{axis}_overlap", f"{axis.upper()} overlap"
    return _worded(name, f"{axis.upper()} Overlap", name, options.SWITCH, heading=label, tunes=True, **stated)


_ALWAYS = {"always_named": True, "always_shown": True}


@dataclass(frozen=True, order=True, kw_only=True)
class Knobs:
    """A value for each knob. Add new knobs at the end, so that existing CSV columns keep their positions."""

    tp: int = _degree("tp", "tensor_parallel_sizes", auto=auto.tensor_sizes, **_ALWAYS)
    pp: int = _degree("pp", "pipeline_parallel_sizes", auto=auto.pipeline_sizes, given=("cp",), **_ALWAYS)
    dp: int = _degree("dp", None, splits_model=False, **_ALWAYS)  # 0 if it would be fractional
    # The number of model chunks on each pipeline stage; 1 means no interleaving.
    vp: int = _degree(
        "vp",
        "virtual_pipeline_sizes",
        auto=auto.interleavings,
        given=("schedule",),
        splits_model=False,
        bounded=True,
        always_named=True,
    )
    cp: int = _degree("cp", "context_parallel_sizes", auto=auto.context_sizes)
    # The experts are distributed over this many neighbouring groups of a stage's ranks. A group splits each expert.
    ep: int = _degree("ep", "expert_parallel_sizes", auto=auto.expert_sizes, given=("etp",))
    mbs: int = _knob(
        short="mbs",
        column="MBS",
        key="train_settings.micro_batch_sizes",
        off=1,
        most=MOST_TOKENS,
        auto=auto.micro_batch_sizes,
        grows_memory=True,
        in_words="micro-batch {}".format,
        **_ALWAYS,
    )
    # This many layers at the start of each chunk are fully recomputed. Under auto, it is the fewest that fit.
    act_ckpt_layers: int = _knob(
        short="ckpt",
        column="Act Ckpt Layers",
        heading="Ckpt",
        key="train_settings.act_ckpt_layers",
        off=0,
        least=0,
        most=MOST_LAYERS,
        bounded=True,
        in_words=lambda count: counted(count, "checkpointed layer") if count else "no checkpointing",
        **_ALWAYS,
    )
    zero_stage: int = _knob(
        short="zero",
        column="ZeRO Stage",
        heading="ZeRO",
        key="train_settings.zero_stages",
        off=0,
        least=0,
        most=3,
        auto=auto.zero_stages,
        given=("offload",),
        is_a_kind=True,
        bounded=True,
        **_ALWAYS,
    )
    # 1 offloads the optimizer state to CPU memory, and 2 offloads the weights too.
    offload: int = _knob(
        short="offload",
        column="Offload",
        key="workload.offloads",
        off=NO_OFFLOAD,
        least=NO_OFFLOAD,
        most=OFFLOAD_ALL,
        auto=auto.offloads,
        in_words=lambda what: f"{'everything' if what == OFFLOAD_ALL else 'the optimizer'} offloaded",
    )
    # The number of sequences that each rank generates at once in PPO.
    rollout_chunk: int = _knob(
        short="chunk",
        column="Rollout Chunk",
        heading="Chunk",
        key="workload.rollout_chunk_sizes",
        off=0,
        auto=auto.rollout_chunks,
        in_words="rollout chunk {}".format,
    )
    # The number of ranks that split each expert.
    etp: int = _knob(
        short="etp",
        column="ETP",
        key="train_settings.expert_tensor_parallel_sizes",
        off=0,
        follows="tp",
        auto=auto.expert_tensor_sizes,
    )
    # ZeRO shards within groups of this many neighbouring replicas, as in HSDP. When off, it shards over all of them.
    zero_group: int = _knob(
        short="group",
        column="ZeRO Group",
        heading="Group",
        in_words="ZeRO groups of {}".format,
        key="train_settings.zero_group_sizes",
        off=0,
        least=0,
        auto=auto.zero_groups,
        bounded=True,
    )
    schedule: int = _worded(
        "schedule",
        "Schedule",
        "pipeline_schedules",
        options.SCHEDULES,
        auto=auto.schedules,
        is_a_kind=True,
        in_words=lambda value: f"the {options.SCHEDULES[value]} schedule",
    )
    dispatcher: int = _worded(
        "dispatcher",
        "Dispatcher",
        "dispatchers",
        options.DISPATCHERS,
        auto=auto.dispatchers,
        libraries={options.DEEPEP: "deepep", options.HYBRIDEP: "hybridep"},
        is_a_kind=True,
        in_words=lambda value: f"the {options.DISPATCHERS[value]} dispatcher",
    )
    # The modules that every layer recomputes. Under auto, the planner finds the fewest that fit.
    recompute: int = _worded(
        "recompute",
        "Recompute Modules",
        "recompute_modules",
        options.RECOMPUTE_MODULES,
        heading="Recompute",
        in_words=lambda value: f"{KNOBS['recompute'].spelled(value)} recomputed",
        is_set=True,
        auto=auto.recomputed_modules,
    )
    cuda_graphs: int = _worded(
        "graphs",
        "CUDA Graphs",
        "cuda_graphs",
        options.CUDA_GRAPHS,
        auto=auto.cuda_graphs,
        tunes=True,
        is_a_kind=True,
        in_words=lambda value: f"CUDA graphs ({options.CUDA_GRAPHS[value]})" if value else "no CUDA graphs",
    )
    tp_overlap: int = _overlap("tp", auto=auto.tp_overlaps, always_wins=True)
    dp_overlap: int = _overlap("dp", auto=auto.dp_overlaps, always_wins=True)
    ep_overlap: int = _overlap("ep", auto=auto.ep_overlaps, is_a_kind=True)

    @property
    def expert_tp(self) -> int:
        return self.etp or self.tp

    @property
    def expert_replicas(self) -> int:
        """The number of ranks that hold the same shard of the same experts."""
        return self.tp * self.dp * self.cp // (self.ep * self.expert_tp)

    @property
    def has_replicas(self) -> bool:
        return self.dp * self.cp > 1

    @property
    def zero_copies(self) -> int:
        """The number of ZeRO groups. Each holds a full copy of the sharded state."""
        return self.dp * self.cp // self.zero_group if self.zero_group else 1


KNOBS: dict[str, Knob] = {one.name: replace(one.metadata["knob"], name=one.name) for one in fields(Knobs)}
SEARCHED = tuple(knob for knob in KNOBS.values() if knob.key)
TUNING = tuple(knob for knob in SEARCHED if knob.tunes)
# Static-batch inference has only these knobs. Its `mbs` is the whole batch of prompts.
SERVING_KNOBS = (
    replace(KNOBS["tp"], key="inference_settings.run.tensor_parallel_sizes"),
    replace(KNOBS["pp"], key="inference_settings.run.pipeline_parallel_sizes"),
    replace(
        KNOBS["mbs"],
        short="bs",
        column="BS",
        key="inference_settings.benchmark.batch_sizes",
        most=MOST_GPUS,
        in_words="batch {}".format,
    ),
)
_RUN = "inference_settings.run"
# The knobs of a deployment under traffic. The last two are fields of Layout that training does not use.
TRAFFIC_KNOBS = (
    *SERVING_KNOBS[:2],
    replace(KNOBS["dp"], column="Attention DP", heading="DP", always_named=False, always_shown=False),
    replace(KNOBS["ep"], key=f"{_RUN}.expert_parallel_sizes"),
    replace(KNOBS["mbs"], short="seqs", column="Max Num Seqs", heading="Seqs", key=f"{_RUN}.max_num_seqs", most=2**14),
    Knob(
        name="batched_tokens",
        short="batched",
        column="Max Num Batched Tokens",
        heading="Batched",
        key=f"{_RUN}.max_num_batched_tokens",
        off=0,
        always_named=True,
        always_shown=True,
    ),
    Knob(
        name="replicas",
        short="replicas",
        column="Replicas",
        heading="Repl.",
        key=f"{_RUN}.replicas",
        off=1,
        always_named=True,
        always_shown=True,
    ),
)
WITH_KEYS = tuple(knob for knob in dict.fromkeys((*SEARCHED, *SERVING_KNOBS, *TRAFFIC_KNOBS)) if knob.key)


def name_of(layout: Knobs, knobs: Iterable[Knob]) -> str:
    named = (knob for knob in knobs if knob.always_named or knob.is_used_by(layout))
    return "_".join(knob.named(knob.value_in(layout)) for knob in named)


def in_words(layout: Knobs, knobs: Iterable[Knob]) -> str:
    *first, last = (knob.phrase(knob.value_in(layout)) for knob in shown_knobs([layout], knobs))
    return f"{', '.join(first)} and {last}"


def shown_knobs(layouts: Sequence[Knobs], knobs: Iterable[Knob]) -> list[Knob]:
    return [knob for knob in knobs if knob.always_shown or any(map(knob.is_used_by, layouts))]
