"""The rules that a fine-tuning workload imposes on a layout, on any trainer."""

from hpsearch.core.finetuning import OFFLOAD_ALL, Finetuning
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout

_PRETRAINING = Finetuning()


def workload_refusal(job: Job, layout: Layout) -> str | None:
    finetuning = job.finetuning or _PRETRAINING
    if layout.offload and layout.zero_stage < (3 if layout.offload == OFFLOAD_ALL else 1):
        return f"offload {layout.offload} needs a higher ZeRO stage than {layout.zero_stage}"
    if layout.offload and (not job.finetuning or layout.pp > 1):
        return "offload needs engine=deepspeed or accelerate, and PP 1"
    if (layout.rollout_chunk > 0) != (finetuning.objective == "ppo"):
        return "only PPO has a rollout chunk"
    if layout.pp * layout.cp * layout.ep > 1 and not finetuning.is_pretraining:
        return "PP, CP and EP are searched only for plain pretraining"
    if layout.rollout_chunk and finetuning.num_rollouts % (layout.dp * layout.rollout_chunk):
        rollouts = finetuning.num_rollouts
        return f"DP {layout.dp} x rollout chunk {layout.rollout_chunk} does not divide the {rollouts} rollouts"
    return None
