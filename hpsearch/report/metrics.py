"""What a step time means in throughput, utilisation and days."""

from dataclasses import dataclass

from hpsearch.core.job import Job


@dataclass(frozen=True)
class Throughput:
    samples_per_second: float
    tokens_per_second: float
    tflops: float
    tflops_per_gpu: float
    mfu: float | None  # None where the device's peak is not known
    causal_mfu: float | None  # without the attention scores that a mask hides, as others quote it
    days: float


def throughput(job: Job, step_time: float, training_tokens: float) -> Throughput:
    """This takes no layout, because recomputation is not the model's own work and must not raise these figures."""
    samples, device = job.global_batch_size / step_time, job.hardware.device
    tflops = job.model.flops_per_sequence * samples / 1e12
    per_gpu = tflops / job.hardware.world_size
    mfu = per_gpu / device.peak_tflops[job.precision] if device.peak_is_known else None
    return Throughput(
        samples_per_second=samples,
        tokens_per_second=samples * job.model.seq_length,
        tflops=tflops,
        tflops_per_gpu=per_gpu,
        mfu=mfu,
        causal_mfu=mfu and mfu * job.model.causal_flops_per_sequence / job.model.flops_per_sequence,
        days=training_tokens / (samples * job.model.seq_length) / 86400,
    )
