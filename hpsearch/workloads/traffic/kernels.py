"""Kernel times in a server, which uses CUDA graphs, its own all-reduce and quantised matmuls."""

import math
from collections.abc import Iterable
from dataclasses import replace

from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.operations import Matmul, Operation, Pointwise, Slice
from hpsearch.core.quantization import Quantization
from hpsearch.core.serving import Server
from hpsearch.core.units import ELEMENT_BYTES
from hpsearch.cost.kernels import Kernels

_INSTANT = 1e12  # GB/s
_MOST_OF_PEAK = 0.8  # the most that a 16-bit matmul reaches at the GPU's power limit


class ServerKernels:
    def __init__(self, job: Job, server: Server, layout: Layout, stored: Quantization | None) -> None:
        assert server.batching
        self._speeds, self._device, self._precision = (speeds := server.batching), job.hardware.device, job.precision
        self._part = Slice(
            profile=server, tp=layout.tp, etp=layout.tp * layout.dp, element_bytes=ELEMENT_BYTES[job.precision]
        )
        plain = replace(server, matmul_speed=1, pointwise_speed=1, attention_speed=1, vendor_attention=True)

        def kernels(gb_per_s: float, latency: float) -> Kernels:
            device = replace(
                self._device,
                memory_gb_per_s=gb_per_s,
                kernel_latency_us=latency,
                link_latency_us=self._device.link_latency_us * speeds.link_latency,
                link_gb_per_s=self._device.link_gb_per_s * speeds.link_speed,
            )
            return Kernels(replace(job, hardware=replace(job.hardware, device=device)), plain)

        self._latency_us = self._device.kernel_latency_us * speeds.kernel_latency
        self._others = kernels(self._device.memory_gb_per_s * speeds.pointwise_speed, self._latency_us)
        self._arithmetic = kernels(_INSTANT, 0)
        self._stored_speed, self._casts = self._of_stored(stored)

    def seconds(self, operations: Iterable[Operation]) -> float:
        seconds, others = 0.0, list[Operation]()
        for one in operations:
            if not isinstance(one, Matmul):
                others.append(one)
                continue
            seconds += self._product(one)
            if one.weight_bytes and self._casts:
                others.append(Pointwise(one.batch * one.m * one.k, (3, 0), (self._casts, 0)))
        return seconds + self._others.untuned(others, self._part).forward.device

    def _product(self, product: Matmul) -> float:
        """A matmul's time. Serving runs near the roofline's ridge, where compute and memory overlap only partly."""
        speeds, device, width = self._speeds, self._device, self._part.element_bytes
        speed, read_speed = min(speeds.matmul_speed, _MOST_OF_PEAK / device.matmul_efficiency), speeds.read_speed
        if product.weight_bytes:
            speed, read_speed = self._stored_speed, speeds.stored_read_speed
        if is_routed(product):
            speed, read_speed = speed * speeds.expert_speed, speeds.expert_read_speed
        arithmetic = self._arithmetic.untuned((product,), self._part).forward.device / speed
        size = product.m * (product.k + product.n) * width + product.k * product.n * (product.weight_bytes or width)
        reading = product.batch * size / (device.memory_gb_per_s * 1e9 * device.memory_efficiency * read_speed)
        both = math.pow(arithmetic**speeds.corner + reading**speeds.corner, 1 / speeds.corner)
        return both + self._latency_us * 1e-6

    def _of_stored(self, stored: Quantization | None) -> tuple[float, int]:
        """The relative speed of quantised matmuls, and the number of kernels that quantise each one's input."""
        device, speeds = self._device, self._speeds
        if not stored or stored.arithmetic is None or stored.arithmetic not in device.peak_tflops:
            return speeds.widening_speed, 0
        peak = device.peak_tflops[stored.arithmetic] / device.peak_tflops[self._precision]
        if stored.arithmetic == "nvfp4":
            return peak * device.nvfp4_efficiency * speeds.fp4_speed, 1
        is_blockwise = stored.group[0] > 1
        return peak * device.fp8_efficiency * (
            speeds.blockwise_speed if is_blockwise else speeds.fp8_speed
        ), 1 + is_blockwise


def is_routed(operation: Operation) -> bool:
    return isinstance(operation, Matmul) and operation.role == "experts"
