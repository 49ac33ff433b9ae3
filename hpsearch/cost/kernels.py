"""Estimates how long one rank takes for the operations of some blocks."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from hpsearch.core.job import Job
from hpsearch.core.knobs import Knobs
from hpsearch.core.operations import (
    Dispatch,
    Exchange,
    FlashAttention,
    Matmul,
    Operation,
    Pointwise,
    Recomputed,
    Scope,
    Slice,
)
from hpsearch.core.options import ALLTOALL, CUDA_GRAPHS, FULL_GRAPH, LAYER_GRAPHS
from hpsearch.core.profile import Profile
from hpsearch.core.units import ELEMENT_BYTES, unquantized
from hpsearch.cost.collectives import Fabric

_TILE = 128  # a multiprocessor works on this many rows and columns of a matmul at a time
_MISALIGNED_SPEED = 0.25  # tensor cores need rows that are aligned to 16 bytes
_BLOCKWISE_SPEED = 0.85  # assumed; blockwise fp8 applies a scale to each block of 128
_JITTER = 4  # a larger value makes the transition from GPU-bound to CPU-bound sharper
_FLASH_BACKWARD = 2.5  # the backward pass repeats one of the two forward matmuls and adds four
_FLASH_RAMP = 512  # keys per query at which flash attention runs at half its rate
_PLAIN = Knobs()


@dataclass
class Pass:
    """The seconds of a forward or a backward pass."""

    matmul: float = 0.0
    attention: float = 0.0
    pointwise: float = 0.0
    tp_traffic: float = 0.0
    cp_traffic: float = 0.0
    ep_traffic: float = 0.0
    launching: float = 0.0  # on the CPU, which runs ahead of the GPU for as long as it can
    # The launch time that each kind of CUDA graph captures, beyond what the kinds before it capture.
    capturable: tuple[float, ...] = (0.0,) * len(CUDA_GRAPHS)

    @property
    def compute(self) -> float:
        return self.matmul + self.attention + self.pointwise

    @property
    def device(self) -> float:
        return self.compute + self.tp_traffic + self.cp_traffic + self.ep_traffic


@dataclass(frozen=True)
class Passes:
    forward: Pass
    backward: Pass
    recomputed: Pass  # during the backward pass
    # The GPU and CPU seconds of the part of the forward pass that follows a synchronisation with the GPU.
    after_waiting: tuple[float, float] | None = None
    is_whole: bool = False  # the whole forward pass is recomputed, so its communication overlaps as it did before


class Kernels:
    def __init__(self, job: Job, profile: Profile) -> None:
        self._job, self._profile, self._device = job, profile, (device := job.hardware.device)
        self._fabric = Fabric(job.hardware, profile)
        self._latency = device.kernel_latency_us * 1e-6
        self._bandwidth = device.memory_gb_per_s * 1e9 * device.memory_efficiency
        self._wide_peak = device.peak_tflops[unquantized(job.precision)] * 1e12
        if job.precision == "fp32" and profile.tf32:  # the cards that have bf16 run TF32 at half its rate
            self._wide_peak = max(self._wide_peak, device.peak_tflops.get("bf16", 0) * 1e12 / 2)
        shares = {"fp8": device.fp8_efficiency, "mxfp8": device.mxfp8_efficiency, "nvfp4": device.nvfp4_efficiency}
        share = shares.get(job.precision, 0) * (_BLOCKWISE_SPEED if job.numerics.fp8_recipe == "blockwise" else 1)
        self._quantized_peak = device.peak_tflops[job.precision] * 1e12 * share

    def passes(self, operations: Iterable[Operation], part: Slice) -> Passes:
        return self.tuned(self.untuned(operations, part), _PLAIN)

    def untuned(self, operations: Iterable[Operation], part: Slice) -> Passes:
        """The passes without any overlap of communication, and without CUDA graphs."""
        forward, backward, recomputed = all_three = Pass(), Pass(), Pass()
        level, before_waiting = LAYER_GRAPHS, None
        for operation in (*operations, Scope(FULL_GRAPH)):
            if isinstance(operation, Recomputed):
                self._add(operation.operation, part, recomputed, Pass())
            elif not isinstance(operation, Scope):
                self._add(operation, part, forward, backward)
            else:
                for one in all_three:
                    shares = list(one.capturable)
                    shares[level] += one.launching - sum(shares)
                    one.capturable = tuple(shares)
                level = operation.captured_from
                before_waiting = (forward.device, forward.launching) if operation.waits else before_waiting
        after_waiting = before_waiting and (forward.device - before_waiting[0], forward.launching - before_waiting[1])
        return Passes(forward, backward, recomputed, after_waiting)

    def tuned(self, passes: Passes, knobs: Knobs) -> Passes:
        """Applies overlaps and CUDA graphs. EP overlap hides one micro-batch's dispatch behind another's compute."""
        profile, graphs, forward, backward = self._profile, knobs.cuda_graphs, passes.forward, passes.backward
        hides_tp = max(profile.tp_overlap, knobs.tp_overlap * profile.tp_overlap_when_on)
        tokens, hides_ep = forward.ep_traffic + backward.ep_traffic, knobs.ep_overlap * profile.ep_overlap_when_on
        ep_left = self.exposed(tokens, forward.compute + backward.compute, hides_ep) / tokens if tokens else 1
        saved = 1 - profile.host_share_in_graphs * (graphs < FULL_GRAPH)

        def tuned(one: Pass, hides: bool = True) -> Pass:
            tp = self.exposed(one.tp_traffic, one.matmul, hides_tp * hides)
            cp = self.exposed(one.cp_traffic, one.attention, profile.cp_overlap * hides)
            launching = max(one.launching - saved * sum(one.capturable[: graphs + 1]), 0) if graphs else one.launching
            return Pass(one.matmul, one.attention, one.pointwise, tp, cp, one.ep_traffic * ep_left, launching)

        after_waiting = passes.after_waiting if graphs < FULL_GRAPH else None
        return Passes(tuned(forward), tuned(backward), tuned(passes.recomputed, passes.is_whole), after_waiting)

    def host_seconds(self, passes: Passes) -> float:
        """The seconds for which the GPU waits for the CPU. After a synchronisation, the CPU has lost its lead."""
        forward, backward, recomputed = passes.forward, passes.backward, passes.recomputed
        later = backward.device + recomputed.device, backward.launching + recomputed.launching
        if not passes.after_waiting:
            return self.waiting_for_host(forward.device + later[0], forward.launching + later[1])
        overall = self.waiting_for_host(forward.device, forward.launching)
        return max(overall, self.waiting_for_host(*passes.after_waiting)) + self.waiting_for_host(*later)

    def exposed(self, traffic: float, computation: float, overlap: float) -> float:
        """The seconds of communication that remain after overlap. On CPUs, nothing overlaps."""
        return traffic - overlap * min(traffic, computation) if self._device.kind == "cuda" else traffic

    def waiting_for_host(self, device: float, launching: float) -> float:
        """The GPU's idle time. The CPU runs ahead unevenly, so there is some even if launches are slightly faster."""
        if self._device.kind == "cpu":
            return launching
        return float((device**_JITTER + launching**_JITTER) ** (1 / _JITTER)) - device

    def streaming(self, size: float) -> float:
        """The seconds to move `size` bytes to or from GPU memory."""
        return size / self._bandwidth / self._profile.pointwise_speed

    def _add(self, operation: Operation, part: Slice, forward: Pass, backward: Pass) -> None:
        kernels: tuple[int, int] = (0, 0)
        match operation:
            case Matmul():
                kernels = self._add_product(operation, part, forward, backward)
            case FlashAttention():
                seconds = self._flash(operation)
                forward.attention += seconds
                backward.attention += seconds * _FLASH_BACKWARD
                kernels = (part.cp, 3 * part.cp)
            case Pointwise(size, passes, kernels):
                for one, times, count in zip((forward, backward), passes, kernels, strict=True):
                    one.pointwise += self.streaming(size * times) + count * self._latency
            case Exchange(axis, size):
                ranks, stride = {"tp": (part.tp, 1), "cp": (part.cp, part.tp), "etp": (part.expert_tp, 1)}[axis]
                for one, kinds in ((forward, operation.forward), (backward, operation.backward)):
                    seconds = sum(self._fabric.collective(kind, size, ranks, stride) for kind in kinds)
                    one.tp_traffic += seconds * (axis == "tp")
                    one.cp_traffic += seconds * (axis == "cp")
                    one.ep_traffic += seconds * (axis == "etp")  # TP overlap does not apply to the experts
                    one.launching += len(kinds) * self._profile.host_us_per_collective * 1e-6
            case Dispatch():
                seconds = self._fabric.dispatch(operation, part.ep, part.expert_tp, part.dispatcher != ALLTOALL)
                host = self._profile.host_us_per_collective * (part.ep > 1) + self._profile.host_us_per_routing / 2
                for one in (forward, backward):
                    one.ep_traffic += seconds
                    one.launching += host * 1e-6
        for one, count in zip((forward, backward), kernels, strict=True):
            one.launching += count * self._profile.host_us_per_kernel * 1e-6

    def _add_product(self, product: Matmul, part: Slice, forward: Pass, backward: Pass) -> tuple[int, int]:
        """Returns how many kernels it launches in each pass."""
        m, n, k = product.m, product.n, product.k
        there, back = self._matmul(product, m, n, k), self._matmul(product, m, k, n)
        is_frozen = self._job.adapters_only and product.role != "attention"
        back += 0 if is_frozen else self._matmul(product, k, n, m)
        if product.role == "attention":
            forward.attention += there
            backward.attention += back
        else:
            forward.matmul += there
            backward.matmul += back
        if is_frozen and product.role == "layer":  # memory-bound LoRA matmuls, on about half of the linear layers
            self._add(Pointwise(m * part.element_bytes / 2, (k + n, k + n), (1, 2)), part, forward, backward)
        casts = self._is_quantized(product)
        if casts:  # the input and the output's gradient are each cast twice, plain and transposed
            self._add(Pointwise(m * product.batch / (1 + is_frozen), passes=(4 * k, 4 * n)), part, forward, backward)
        if product.role == "experts":  # one call launches a matmul and a cast for each expert
            each = product.batch * self._profile.host_us_per_expert * 1e-6
            forward.launching += each * (1 + casts)
            backward.launching += each * (2 + casts)
        return 1, 2

    def _is_quantized(self, product: Matmul) -> bool:
        return bool(self._quantized_peak) and product.role in ("layer", "experts")

    def _matmul(self, product: Matmul, m: float, n: float, k: float) -> float:
        device, width = self._device, ELEMENT_BYTES[self._job.precision]
        peak = self._quantized_peak if self._is_quantized(product) else self._wide_peak
        rate = peak * device.matmul_efficiency * self._profile.matmul_speed
        rate *= self._profile.expert_speed if product.role == "experts" and product.batch > 1 else 1
        if device.kind == "cuda" and width == 2 and (product.n % 8 or product.k % 8):
            rate *= _MISALIGNED_SPEED
        # A tile costs the same however little of it is used, and has a fixed cost to start and to store.
        rows, columns = min(_TILE, _round_up(m, 32)), min(_TILE, _round_up(n, 32))
        tiles = product.batch * math.ceil(m / rows) * math.ceil(n / columns)
        flops = self._with_last_wave(tiles) * 2 * rows * columns * (k + device.matmul_ramp)
        traffic = product.batch * ((m * k + m * n) * width + k * n * (product.weight_bytes or width))
        return max(flops / rate, traffic / self._bandwidth) + self._latency

    def _flash(self, attention: FlashAttention) -> float:
        keys = attention.keys_per_query
        tiles = attention.heads * math.ceil(attention.queries / _TILE)
        # The softmax costs as much for a narrow head as for a wide one.
        width = 0.75 * _round_up(attention.head_dim, 32) + 0.25 * _TILE
        flops = self._with_last_wave(tiles) * 4 * min(_TILE, attention.queries) * (keys + _FLASH_RAMP) * width
        vendor = self._profile.vendor_attention and self._device.vendor_attention_efficiency
        rate = self._wide_peak * (vendor or self._device.attention_efficiency) * self._profile.attention_speed
        return flops / rate + self._latency

    def _with_last_wave(self, tiles: float) -> float:
        """Tiles run in waves, one on each multiprocessor, and the last wave is on average half empty."""
        return tiles + (self._device.multiprocessors - 1) / 2


def _round_up(value: float, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
