"""Estimates a fine-tuning step's time from the pretraining times of the model's pieces."""

from dataclasses import replace

from hpsearch.core.estimate import Time, weighted_sum
from hpsearch.core.finetuning import OFFLOAD_ALL, REWARD_LENGTH, Finetuning
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.model import WHOLE_SEQUENCE
from hpsearch.core.operations import Collective
from hpsearch.core.profile import Profile
from hpsearch.core.units import ELEMENT_BYTES
from hpsearch.cost.collectives import Fabric
from hpsearch.cost.kernels import Kernels
from hpsearch.cost.pieces import Pieces
from hpsearch.models.adapters import adapted
from hpsearch.workloads.finetune.memory import QUANTISED_BYTES
from hpsearch.workloads.finetune.parameters import Parameters, recomputed_layers

_FORWARD = 1 / 3  # the forward pass's fraction of the time for forward and backward
_KERNELS_PER_ADAPTER, _KERNELS_PER_DECODED_LAYER = 16, 35
# Assumed, not fitted: PCIe 4 with pinned memory, and an optimizer that is bound by the host's memory.
_HOST_LINK_BYTES_PER_S, _HOST_PARAMETERS_PER_S = 20e9, 2e9


class TuningClock:
    def __init__(self, job: Job, finetuning: Finetuning, profile: Profile, counts: Parameters) -> None:
        self._job, self._workload, self._profile, self._counts = job, finetuning, profile, counts
        self._kernels, self._fabric = Kernels(job, profile), Fabric(job.hardware, profile)
        self._model, self._element = job.model, ELEMENT_BYTES[job.precision]

    def step(self, layout: Layout, pieces: Pieces) -> Time:
        """The time of one step. For PPO, it includes the step's share of generating the rollouts."""
        finetuning, kinds, count = (
            self._workload,
            self._model.layer_kinds,
            layout.micro_batches(self._job.global_batch_size),
        )
        recomputed = recomputed_layers(len(kinds), layout.act_ckpt_layers)
        layers = [pieces.layers[kind][at in recomputed].time for at, kind in enumerate(kinds)]
        lowest, head_share = self._counts.lowest_trained_layer, 1.0
        if finetuning.generates:
            head_share = finetuning.max_new_tokens / self._job.model.seq_length
        plain = [pieces.layers[kind][0].time for kind in kinds]
        forward = weighted_sum((_FORWARD, time) for time in (pieces.embedding.time, *plain))
        forward = weighted_sum([(1, forward), (_FORWARD * head_share, pieces.head.time)])
        training = weighted_sum(
            [*((_FORWARD, time) for time in plain[:lowest]), *((1, time) for time in layers[lowest:])]
        )
        embedding = not self._counts.frozen  # most of its time goes to its gradient
        training = weighted_sum([(1, training), (embedding, pieces.embedding.time), (head_share, pieces.head.time)])
        if finetuning.method != "full":  # frozen weights skip one of each linear layer's three matmuls
            adapters = sum(
                len(adapted(self._model, self._model.distinct_layers[kind], finetuning.lora_targets)) for kind in kinds
            )
            launching = adapters * _KERNELS_PER_ADAPTER * self._profile.host_us_per_kernel * 1e-6
            training = training._replace(
                matmul=training.matmul * 2 / 3,
                pointwise=training.pointwise + self._dequantising * (2 + layout.act_ckpt_layers / len(kinds)),
                host=self._kernels.waiting_for_host(sum(training) - training.host, training.host + launching),
            )
        # The extra forward passes for each micro-batch, including the prefill.
        forwards = {"dpo": 1.0, "grpo": 1.0, "ppo": 3 / finetuning.ppo_epochs}.get(finetuning.objective, 0)
        work = weighted_sum([(count, training), (count * forwards, forward), (1, self._generating(layout))])
        return work._replace(
            dp_traffic=self._traffic(layout, count, sum(training)), optimizer=self._updating(layout, pieces, count)
        )

    @property
    def _dequantising(self) -> float:
        stored = QUANTISED_BYTES.get(self._workload.method, 0)
        return self._kernels.streaming(self._counts.quantised * (stored + self._element))

    def _generating(self, layout: Layout) -> Time:
        """The time to generate rollouts. Each token is bound by reading the weights and KV cache, or by the CPU."""
        job, model, finetuning = self._job, self._job.model, self._workload
        if not finetuning.generates:
            return Time()
        fresh = job.global_batch_size / layout.dp / (finetuning.ppo_epochs if finetuning.objective == "ppo" else 1)
        chunk = layout.rollout_chunk or fresh
        cache = chunk * model.cache_bytes(replace(WHOLE_SEQUENCE, element_bytes=self._element)) / self._element
        reading = self._kernels.streaming((self._counts.of_model + 3 * cache) * self._element)  # it copies the cache
        launching = model.num_layers * _KERNELS_PER_DECODED_LAYER * self._profile.host_us_per_kernel * 1e-6
        tokens, device = finetuning.max_new_tokens * fresh / chunk, job.hardware.device
        judging = 2 * self._counts.reward * fresh * min(model.seq_length, REWARD_LENGTH)
        return Time(
            matmul=judging / (device.peak_tflops[job.precision] * 1e12 * device.matmul_efficiency),
            pointwise=tokens * reading,
            host=tokens * self._kernels.waiting_for_host(reading, launching),
        )

    def _traffic(self, layout: Layout, micro_batches: int, busy: float) -> float:
        counts, stage, units = self._counts, layout.zero_stage, self._job.model.total_layers
        wide = (
            4 if self._workload.master_weights and not self._profile.optimizer_holds_master_weights else self._element
        )
        is_fsdp = stage > 0 and not self._profile.optimizer_holds_master_weights

        def exposed(kind: Collective, size: float) -> float:
            seconds = self._fabric.collective(kind, size / layout.tp, layout.dp, layout.tp, units)
            return self._kernels.exposed(seconds, busy / 3, self._profile.dp_overlap)

        if stage == 0:
            return exposed("all_reduce", counts.trained * wide)
        reduces_each = stage >= 2 and not (is_fsdp and self._profile.holds_whole_gradients)
        reducing = exposed("reduce_scatter", counts.trained * wide) * (micro_batches if reduces_each else 1)
        if stage < 3 and not is_fsdp:
            return reducing + exposed("all_gather", counts.trained * self._element)
        gathers = micro_batches * (2 if stage == 3 else 1) + self._workload.generates
        return reducing + gathers * exposed("all_gather", counts.of_model * self._element)

    def _updating(self, layout: Layout, pieces: Pieces, micro_batches: int) -> float:
        counts, hardware = self._counts, self._job.hardware
        shards = layout.tp * (layout.dp if layout.zero_stage else 1)
        overhead = self._job.model.total_layers * self._profile.host_us_per_step * 1e-6
        if not layout.offload:
            return overhead + counts.trained / shards * pieces.updating
        fetched = 2 * micro_batches * counts.of_model * (layout.offload == OFFLOAD_ALL)
        moved = ((micro_batches + 1) * counts.trained + fetched) / shards * self._element
        on_host = counts.trained / shards * hardware.gpus_per_node / _HOST_PARAMETERS_PER_S
        return overhead + moved / _HOST_LINK_BYTES_PER_S + on_host
