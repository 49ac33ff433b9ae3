"""What the user wants to train or serve, and on which hardware."""

from dataclasses import dataclass, field, replace

from hpsearch.core.finetuning import Finetuning
from hpsearch.core.generation import Generation
from hpsearch.core.hardware import Hardware
from hpsearch.core.model import Model
from hpsearch.core.numerics import Numerics, Routing
from hpsearch.core.traffic import Traffic
from hpsearch.core.units import Precision


@dataclass(frozen=True)
class Job:
    """Everything that a search holds fixed."""

    model: Model
    hardware: Hardware
    global_batch_size: int
    precision: Precision
    flash_attention: bool = True
    finetuning: Finetuning | None = None  # set for a trainer that runs an unsplit transformers model
    generation: Generation | None = None  # set for inference; `hardware` is then the most that one replica may use
    numerics: Numerics = field(default_factory=Numerics)
    routing: Routing = field(default_factory=Routing)
    adapters_only: bool = False  # LoRA on a trainer that splits the model, whose own weights are frozen
    traffic: Traffic | None = None  # set when a served model gets a stream of requests instead of one batch

    @property
    def has_flash_kernel(self) -> bool:
        """Whether flash attention can run. On GPUs it needs Ampere or later, and does not support fp32."""
        device = self.hardware.device
        return device.flash_attention and (device.kind == "cpu" or self.precision != "fp32")

    @property
    def forces_balance(self) -> bool:
        """Whether the launch files force balanced routing too, as trials always do."""
        return self.routing.balance == "forced" and self.model.num_experts > 0

    @property
    def is_unevenly_routed(self) -> bool:
        return bool(self.model.num_experts) and self.routing.balance == "natural" and not self.numerics.expert_capacity

    def as_in_trials(self) -> "Job":
        """The job with balanced routing, which trials force because an untrained router is unrealistically skewed."""
        return replace(self, routing=Routing()) if self.is_unevenly_routed else self

    def on_nodes(self, num_nodes: int) -> "Job":
        return replace(self, hardware=replace(self.hardware, num_nodes=num_nodes))

    @property
    def tokens_per_step(self) -> int:
        return self.global_batch_size * self.model.seq_length
