"""One way to spread a job over its devices."""

from dataclasses import dataclass


@dataclass(frozen=True, order=True, kw_only=True)
class Layout:
    """Ranks are numbered with TP fastest, then CP, DP and PP, which keeps the chattiest groups within a node."""

    tp: int = 1
    pp: int = 1
    dp: int = 1
    vp: int = 1  # chunks per pipeline stage; 1 is not interleaved
    cp: int = 1
    ep: int = 1  # so many neighbouring replicas (of DP x CP) share out the experts, each of which TP splits further
    mbs: int = 1
    act_ckpt_layers: int = 0  # the first this many layers of each chunk are recomputed whole
    zero_stage: int = 0
    offload: int = 0  # 1 keeps the optimizer in the host's memory, and 2 the weights too
    rollout_chunk: int = 0  # sequences that a rank of PPO generates at once
    sequence_parallel: bool = False
    selective_recompute: bool = False  # attention scores are recomputed in every layer
    stage_layers: tuple[int, ...]  # layers in each chunk, in model order; chunk i runs on stage i % pp

    @property
    def world_size(self) -> int:
        return self.tp * self.cp * self.dp * self.pp

    @property
    def name(self) -> str:
        optional = "".join(f"_{knob}{size}" for knob, size in (("cp", self.cp), ("ep", self.ep)) if size > 1)
        tuning = (("offload", self.offload), ("chunk", self.rollout_chunk))
        return (
            f"tp{self.tp}_pp{self.pp}_dp{self.dp}_vp{self.vp}{optional}"
            f"_mbs{self.mbs}_ckpt{self.act_ckpt_layers}_zero{self.zero_stage}"
        ) + "".join(f"_{knob}{size}" for knob, size in tuning if size)

    def micro_batches(self, global_batch_size: int) -> int:
        """How many micro-batches each data-parallel replica runs in one optimizer step."""
        return global_batch_size // (self.dp * self.mbs)

    def micro_batches_to_fill(self, stage: int = 0) -> int:
        """With this many, the pipeline is full and every chunk holds earlier gradients: memory is at its peak."""
        return 3 * self.pp if self.vp > 1 else max(self.pp - stage + 1, self.pp)

    def chunks_of(self, stage: int) -> tuple[int, ...]:
        return self.stage_layers[stage :: self.pp]
