"""A GPU's peak memory in a fine-tuning step, which comes at the loss, a layer, the update or a rollout."""

from dataclasses import replace

from hpsearch.core.estimate import Memory
from hpsearch.core.finetuning import NO_OFFLOAD, OFFLOAD_ALL, REWARD_LENGTH, Finetuning
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.model import WHOLE_SEQUENCE
from hpsearch.core.profile import Profile
from hpsearch.core.units import ELEMENT_BYTES, GIB
from hpsearch.cost.pieces import Pieces
from hpsearch.models.adapters import adapted, projections
from hpsearch.models.blocks import Attention, Mlp, Norm
from hpsearch.workloads.finetune.parameters import Parameters, recomputed_layers

QUANTISED_BYTES = {"qlora_4bit": 0.516, "qlora_8bit": 1.0}  # NF4 with its scales quantised too
# Per parameter: the states in its own precision, the bytes of other states, and the copies that an update makes.
_OPTIMIZERS = {
    "adamw": (2, 0, 0),
    "adamw_unfused": (2, 0, 1),
    "adamw_8bit": (0, 2, 0),
    "paged_adamw_8bit": (0, 2, 0),  # counted in full, since a step that pages is slow
    "paged_adamw_32bit": (0, 8, 0),
    "adafactor": (0, 0, 0),  # a row and a column for each matrix
    "lion": (0, 4, 0),
    "rmsprop": (1, 0, 1),
}
_TILE_TOKENS, _TILE_WORDS = 4096, 32768  # TRL computes log-probabilities one tile at a time, and keeps no logits
_TILE_BYTES_WITHOUT_TRITON = 16


class TuningMemory:
    def __init__(
        self, job: Job, finetuning: Finetuning, profile: Profile, counts: Parameters, layout: Layout, pieces: Pieces
    ) -> None:
        self.on_cpu = job.hardware.device.kind == "cpu"
        layout = replace(layout, offload=NO_OFFLOAD) if self.on_cpu else layout  # a CPU has nowhere to offload to
        self.job, self.finetuning, self.profile, self.layout, self.pieces = job, finetuning, profile, layout, pieces
        self.counts, self.model = counts, job.model
        self.element = element = ELEMENT_BYTES[job.precision]
        self.sequences = layout.mbs * finetuning.sequences_per_sample
        # DeepSpeed trains a 16-bit model, with master weights in its optimizer. The others cast fp32 weights on use.
        is_wide = layout.zero_stage > 0 and profile.widens_sharded_weights
        is_wide |= finetuning.master_weights or finetuning.method != "full"
        is_wide &= not profile.optimizer_holds_master_weights
        self.trained_bytes = 4 if is_wide else element
        self.autocasts = self.trained_bytes > element and layout.zero_stage == 0 and finetuning.method == "full"

    def fullest(self) -> Memory:
        device, (weights, gradients, optimizer, lasting) = self.job.hardware.device, self._state()
        first_only = self.layout.micro_batches(self.job.global_batch_size) == 1 and not self.profile.gradient_buffers
        earlier = 0 if first_only else gradients  # from the micro-batches before this one
        saved, (top, bottom) = self._activations(), self._layer_scratch()
        table = self.pieces.table * self.trained_bytes * (self.counts.frozen == 0)
        moments = [
            (earlier, saved, self._logits(), self._gathered()),
            (max(earlier, min(table, gradients)), saved, 0, top + self._gathered()),
            (gradients, 0, 0, bottom + self._gathered() + table * (1 + self.job.model.tied_embeddings) * bool(earlier)),
            (gradients, 0, 0, self._updating()),
            (gradients * self.profile.gradient_buffers, *self._rollout()),
        ]
        gradients, activations, logits, buffers = max(moments, key=sum)
        slack = (activations + logits + buffers) * self.profile.fragmentation * (not self.on_cpu)
        context = device.context_gib * GIB
        return Memory(weights, gradients, optimizer, activations, logits, buffers + lasting, slack, context)

    def _state(self) -> tuple[float, float, float, float]:
        """Weights, gradients, optimizer state, and buffers that are never freed."""
        counts, layout, profile, width = self.counts, self.layout, self.profile, self.trained_bytes
        trained, stage = counts.trained / layout.tp, layout.zero_stage
        is_fsdp = stage > 0 and not profile.optimizer_holds_master_weights

        def share(from_stage: int) -> float:
            return 1 / layout.dp if stage >= from_stage or is_fsdp else 1

        frozen = counts.frozen * self.element + counts.quantised * QUANTISED_BYTES.get(self.finetuning.method, 0)
        reference = counts.reference * (width if self.finetuning.objective == "ppo" else self.element)
        if self.finetuning.num_layers_unfrozen is not None and self.finetuning.method == "full":
            frozen = counts.frozen * width  # it was loaded as one model
        weights = (trained * width + (frozen + reference) / layout.tp) * share(3) * (layout.offload < OFFLOAD_ALL)
        if is_fsdp and stage < 3:  # it gathers a working copy, and keeps that until the backward pass
            weights += counts.of_model * self.element
        wide_states, other_bytes, _ = _OPTIMIZERS[self.finetuning.optimizer]
        master = 4 * (profile.optimizer_holds_master_weights and (self.element < 4 or stage > 0))
        optimizer = (
            trained * (master + wide_states * max(width, master) + other_bytes) * share(1) * (not layout.offload)
        )
        accumulates = is_fsdp and profile.holds_whole_gradients and layout.micro_batches(self.job.global_batch_size) > 1
        gradients = trained * width * (1 if accumulates else share(2)) * (not layout.offload or stage == 1)
        weights += counts.of_model * profile.spare_bytes * (stage == 3)
        bucket = trained * width * (layout.dp > 1 and stage == 0 and not profile.optimizer_holds_master_weights)
        return weights + counts.reward * self.element, gradients, optimizer, bucket

    def _gathered(self) -> float:
        """Temporary copies of weights: those that ZeRO 3 gathers, and those that are cast or dequantised."""
        layer, element = self.pieces.largest_layer, self.element
        if self.layout.zero_stage == 3:
            tables = self.pieces.table * (1 if self.job.model.tied_embeddings else 2)
            return (2 * layer + tables) * element + layer * self.trained_bytes * (self.counts.frozen == 0)
        if self.autocasts:
            return self.counts.of_model * element
        return layer * element / 3 * self.finetuning.is_quantised

    def _updating(self) -> float:
        layout, (_, _, copies) = self.layout, _OPTIMIZERS[self.finetuning.optimizer]
        shard = self.counts.trained / layout.tp / (layout.dp if layout.zero_stage else 1) * (not layout.offload)
        if self.profile.optimizer_holds_master_weights:  # it gathers its gradients into one fp32 tensor
            return shard * 4 * (copies + (layout.zero_stage > 0 or self.element < 4))
        if self.finetuning.optimizer == "adafactor":  # it squares one matrix at a time, in fp32
            return min(shard, max(self.pieces.table, self.pieces.largest_layer / 3)) * 12
        return shard * self.trained_bytes * copies * (not self.on_cpu)

    def _saved_by(self, kind: int) -> tuple[float, float]:
        """The activations that a layer of this kind saves, without and with checkpointing."""
        plain, checkpointed = self.pieces.layers[kind]
        if self.autocasts:  # the residual stream is then in fp32
            return plain.saved + 2 * checkpointed.saved, 2 * checkpointed.saved
        if self.finetuning.method == "full":
            return plain.saved, checkpointed.saved
        # A frozen projection saves its input only if it has an adapter, and a frozen RMSNorm saves one tensor less.
        layer, spared = self.model.distinct_layers[kind], 0.0
        adapters = adapted(self.model, layer, self.finetuning.lora_targets)
        for block in layer:
            roles = {one.role for one in adapters if one.block is block}
            unneeded = block.hidden * (isinstance(block, Norm) and block.rms)
            if isinstance(block, Attention):
                unneeded = block.hidden * (not roles - {"out"})
            elif isinstance(block, Mlp):
                unneeded = block.hidden * (not roles - {"down"}) + block.width * (
                    "down" not in roles and not block.relu
                )
            spared += block.length * unneeded * self.element
        # Adapters are in fp32, so each one saves its own cast of its input.
        casts = sum(one.block.length * one.inputs for one in adapters) * self.element * (self.element < 4)
        if self.finetuning.method == "qlora_8bit":  # its matmuls keep their inputs where checkpointing cannot free them
            widths = (one.block.length * one.inputs for one in projections(layer, ("q", "out", "up", "down")))
            return plain.saved + self.sequences * casts, checkpointed.saved + self.sequences * sum(
                widths
            ) * self.element
        return plain.saved + self.sequences * (casts - spared), checkpointed.saved

    def _activations(self) -> float:
        kinds, count = self.model.layer_kinds, self.layout.act_ckpt_layers
        saved = [self._saved_by(kind) for kind in range(len(self.pieces.layers))]
        recomputed = recomputed_layers(len(kinds), count)
        trained = range(self.counts.lowest_trained_layer, len(kinds))
        return self.pieces.constant + sum(saved[kinds[at]][at in recomputed] for at in trained)

    def _layer_scratch(self) -> tuple[float, float]:
        """The temporary memory of the backward pass, in the top layer and in the bottom layer."""
        plain = max(layer.scratch for layer, _ in self.pieces.layers)
        if self.finetuning.method != "full":  # frozen weights have no gradients
            plain = max(plain - self.pieces.largest_layer * self.element, plain / 2)
        again = max(self._saved_by(kind)[0] for kind in range(len(self.pieces.layers)))
        return plain + again * (self.layout.act_ckpt_layers == len(self.model.layer_kinds)), plain + again

    def _logits(self) -> float:
        model, finetuning, pieces = self.job.model, self.finetuning, self.pieces
        head_gradient = pieces.table * 4 * (finetuning.method == "full")
        if "loss" in self.profile.fused and finetuning.objective in ("lm", "sft"):
            # Liger's chunk of logits is at most twice as large as the head's input, whose gradient it keeps too.
            return 4 * self.sequences * model.seq_length * model.hidden_size * self.element + head_gradient
        if finetuning.objective == "lm" or self.profile.keeps_logits:  # the Trainer holds on to the model's output
            return pieces.head.saved + pieces.loss_scratch + pieces.logits * self.element * (self.element < 4)
        if finetuning.objective == "ppo":
            return self.sequences * finetuning.max_new_tokens * model.vocab_size * self.profile.loss_peak_bytes
        skips_prompt = finetuning.generates and not self.on_cpu
        tokens = self.sequences * (finetuning.max_new_tokens if skips_prompt else model.seq_length)
        spelled_out = min(model.vocab_size, _TILE_WORDS) * _TILE_BYTES_WITHOUT_TRITON * self.on_cpu
        return min(tokens, _TILE_TOKENS) * (_TILE_WORDS * self.element + spelled_out) + head_gradient

    def _rollout(self) -> tuple[float, float, float]:
        """The KV cache, logits and scratch of generating and scoring. GRPO generates a rank's whole batch at once."""
        model, finetuning, layout = self.job.model, self.finetuning, self.layout
        if not finetuning.generates:
            return 0, 0, 0
        count = layout.rollout_chunk or self.job.global_batch_size // layout.dp
        cache = count * model.cache_bytes(replace(WHOLE_SEQUENCE, element_bytes=self.element))
        passing = count * model.seq_length * (3 * model.ffn_hidden_size + 4 * model.hidden_size) * self.element
        options = [(cache, count * model.vocab_size * 16, passing + self._gathered())]
        if finetuning.objective == "ppo":
            judging = count * min(model.seq_length, REWARD_LENGTH) * 11 * finetuning.reward_hidden_size * self.element
            options += [
                (0, count * finetuning.max_new_tokens * model.vocab_size * 8, self._gathered()),
                (0, 0, judging),
            ]
        return max(options, key=sum)
