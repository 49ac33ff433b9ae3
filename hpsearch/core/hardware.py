"""Describes a type of device with its interconnect, and a cluster of such devices."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal

import pydantic

from hpsearch.core.units import GIB, Precision, counted, divisors

Positive = Annotated[float, pydantic.Field(gt=0)]
NonNegative = Annotated[float, pydantic.Field(ge=0)]
Efficiency = Annotated[float, pydantic.Field(gt=0, le=1)]
Share = Annotated[float, pydantic.Field(ge=0, le=1)]
STRICT = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)

_FASTEST_PCIE_GB_PER_S = 64

DeviceKind = Literal["cuda", "cpu", "tpu"]  # only the user's own command runs on a TPU


def is_slice(name: str) -> bool:
    """Whether a device is a MIG slice of a GPU, such as "NVIDIA A100-SXM4-80GB MIG 3g.40gb"."""
    return re.search(r"\bMIG\b", name, re.IGNORECASE) is not None


def regular_expression(pattern: str) -> str:
    try:
        return re.compile(pattern).pattern
    except re.error as error:
        raise ValueError(f"it must be a regular expression ({error})") from None


@pydantic.dataclasses.dataclass(frozen=True, kw_only=True, config=STRICT)
class Device:
    """The contents of a file in conf/hardware/. The defaults describe a typical recent PCIe GPU."""

    name: str
    kind: DeviceKind = "cuda"
    pattern: Annotated[str, pydantic.AfterValidator(regular_expression)] = ""  # matches the names that drivers report
    fitted: bool = False  # whether its efficiencies were fitted to real runs on this GPU or a similar one
    memory_gb: Positive  # the advertised size
    usable_memory: Positive = 0.99  # the GiB that a process can use, per advertised GB
    # Set for a GPU that an earlier release had no file for. Its stored trials are keyed by the driver's memory size.
    stored_with_reported_memory: bool = False
    context_gib: NonNegative = 1.5  # held outside the allocator: CUDA context, library workspaces, NCCL buffers

    peak_tflops: Annotated[dict[Precision, Positive], pydantic.Field(min_length=1)]  # dense, for each precision
    peak_is_known: bool = True  # false if peak_tflops is only a rough rate for planning; MFU is then left empty
    memory_gb_per_s: Positive
    multiprocessors: pydantic.PositiveInt = 100
    flash_attention: bool = True

    matmul_efficiency: Efficiency = 0.75  # as a fraction of the peak, for very large matrices
    fp8_efficiency: Positive = 0.8  # multiplies matmul_efficiency for fp8
    mxfp8_efficiency: Positive = 0.8
    nvfp4_efficiency: Positive = 0.6
    matmul_ramp: NonNegative = 200  # the inner dimension at which a matmul reaches half its full rate
    attention_efficiency: Efficiency = 0.5  # as a fraction of the peak, for FlashAttention 2 on long sequences
    vendor_attention_efficiency: Efficiency | None = None  # for the vendor's own kernels, if they are faster
    memory_efficiency: Efficiency = 0.8
    kernel_latency_us: NonNegative = 3

    domain_size: pydantic.PositiveInt | None = None  # the GPUs in a scale-up (NVLink) domain; None is one node
    gpus_per_node: pydantic.PositiveInt | None = None  # set if its nodes have a fixed size other than 8
    is_mesh: bool = False  # each pair of GPUs has its own link, so a small group leaves most links idle
    link_gb_per_s: Positive = 12  # the bus bandwidth of large collectives within the scale-up domain
    link_latency_us: NonNegative = 3  # per hop
    all_to_all_efficiency: Positive = 0.8  # multiplies link_gb_per_s for NCCL's all-to-all between experts
    flex_efficiency: Positive = 0.8  # the same factor for DeepEP and HybridEP
    bridge_size: pydantic.PositiveInt = 1  # the number of PCIe GPUs that an NVLink bridge joins
    bridge_gb_per_s: Positive | None = None  # the bus bandwidth between bridged GPUs
    network_gbps_per_node: Positive = 100  # in gigabits per second
    network_efficiency: Efficiency = 0.85
    network_latency_us: NonNegative = 10  # per hop

    def is_called(self, reported_name: str) -> bool:
        pattern = self.pattern or rf"(?<!\w){re.escape(self.name)}(?!\w)"
        if reported_name == self.name:
            return True
        is_alike = is_slice(reported_name) == is_slice(self.name)  # a MIG slice's name contains its GPU's name
        return is_alike and re.search(pattern, reported_name, re.IGNORECASE) is not None

    def link_among(self, gpus: int) -> float:
        """The bus bandwidth in GB/s of a group that spans `gpus` neighbouring GPUs of a node."""
        return self.bridge_gb_per_s if self.bridge_gb_per_s and gpus <= self.bridge_size else self.link_gb_per_s

    @property
    def has_fast_links(self) -> bool:
        """Whether NVLink joins all GPUs of a node, so that kernels can write to another GPU's memory."""
        return self.kind == "cuda" and self.link_gb_per_s > _FASTEST_PCIE_GB_PER_S and not self.is_mesh

    @property
    def memory_bytes(self) -> float:
        return self.memory_gb * self.usable_memory * GIB


@dataclass(frozen=True)
class Tier:
    """One level of a cluster's interconnect."""

    size: int  # the number of GPUs that it connects
    bytes_per_s: float  # the bus bandwidth of a large collective
    latency_us: float  # per hop
    shared_by: int = 1  # the GPUs that share this bandwidth, as a node's GPUs share its network cards
    is_mesh: bool = False

    def among(self, gpus: int) -> float:
        """The bandwidth in bytes per second for a group of `gpus` GPUs."""
        return self.bytes_per_s * (min(max(gpus - 1, 1) / max(self.size - 1, 1), 1) if self.is_mesh else 1)


@dataclass(frozen=True)
class Hardware:
    device: Device
    num_nodes: int
    gpus_per_node: int
    problem: str = ""  # why trials cannot be timed on this hardware, and how to fix that

    @property
    def world_size(self) -> int:
        return self.num_nodes * self.gpus_per_node

    @property
    def nodes_in_a_rack(self) -> int:
        """The number of nodes in a scale-up domain, even if the job has fewer."""
        return max((self.device.domain_size or 0) // self.gpus_per_node, 1)

    @property
    def nodes_per_domain(self) -> int:
        """The job's nodes in each rack. The job takes the same number from every rack, and as many as possible."""
        return max(count for count in divisors(self.num_nodes) if count <= self.nodes_in_a_rack)

    @cached_property
    def domain(self) -> int:
        """The number of the job's GPUs in one scale-up domain."""
        return min(self.nodes_per_domain * self.gpus_per_node, self.device.domain_size or self.gpus_per_node)

    @property
    def tiers(self) -> tuple[Tier, ...]:
        """The levels of interconnect, innermost first: any NVLink bridge, the scale-up domain, and the network."""
        device = self.device
        domain = Tier(self.domain, device.link_gb_per_s * 1e9, device.link_latency_us, is_mesh=device.is_mesh)
        per_node = device.network_gbps_per_node * 1e9 / 8 * device.network_efficiency
        network = Tier(self.world_size, per_node, device.network_latency_us, shared_by=self.gpus_per_node)
        if not device.bridge_gb_per_s:
            return domain, network
        return Tier(device.bridge_size, device.bridge_gb_per_s * 1e9, device.link_latency_us), domain, network

    def __str__(self) -> str:
        if self.device.kind == "cpu":
            return counted(self.world_size, "CPU rank")
        return f"{counted(self.num_nodes, 'node')} of {self.gpus_per_node} x {self.device.name}"


@dataclass(frozen=True)
class Machine:
    """Describes the machine on which hpsearch itself runs."""

    gpu_names: tuple[str, ...]  # whole GPUs and MIG slices
    gpu_memory_bytes: int  # the least memory among the GPUs that have the first GPU's name
    cpu_name: str
    cores: int
    host_memory_bytes: int
    backends: frozenset[str] = frozenset()  # the names of the remote backends whose client is installed
    gpu_driver: str = ""  # the driver's version
    gpu_problem: str = ""  # why the installed GPUs cannot be used
