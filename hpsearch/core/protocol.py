"""The files through which the controller and a trial's ranks communicate. They are all in the trial's folder."""

from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any, Literal, TypeVar

from pydantic import ConfigDict, PlainSerializer, PlainValidator, TypeAdapter

from hpsearch.core.failures import Cause
from hpsearch.core.files import write_atomically
from hpsearch.core.generation import Generation
from hpsearch.core.hardware import DeviceKind
from hpsearch.core.layout import Layout
from hpsearch.core.model import Model, Shape
from hpsearch.core.timing import Budget, Step
from hpsearch.core.trial import GpuReadings, PieceTimes, Status
from hpsearch.core.units import Precision

SPEC_FILE = "spec.json"
HEARTBEAT_FILE = "heartbeat"  # touched while a trial makes progress
NO_GPU = "torch sees no GPU"  # part of the error message of a rank that should have had a GPU
RENDEZVOUS_VARIABLE = "HPSEARCH_RENDEZVOUS"  # torch.distributed's init_method

Message = TypeVar("Message")


def _serialize_model(model: Model) -> dict[str, Any]:
    """Serialises a model as its shape, which is small at any depth. The receiver rebuilds the model from it."""
    kind = type(model.shape)
    return {"class": f"{kind.__module__}:{kind.__name__}", "shape": TypeAdapter(kind).dump_python(model.shape)}


def _deserialize_model(sent: dict[str, Any]) -> Model:
    shape: Shape = TypeAdapter(resolve_name(sent["class"])).validate_python(sent["shape"])
    return shape.build()


_SentModel = Annotated[Model, PlainValidator(_deserialize_model), PlainSerializer(_serialize_model)]


@dataclass(frozen=True, kw_only=True)
class TrialSpec:
    version: Literal[2] = 2
    model: _SentModel
    global_batch_size: int
    precision: Precision
    layout: Layout
    device: DeviceKind
    memory_bytes: int  # a rank is limited to this, even on a larger GPU
    budget: Budget
    task: Literal["time", "profile", "slice"] = "time"
    repeats_kv_heads: bool = False  # without flash attention, grouped-query attention would otherwise keep all scores
    compile: bool = False
    even_routing: bool = True  # a randomly initialised router may favour a few experts, unlike a trained one
    shortened_to: tuple[int, int] | None = None  # the micro-batches of two short steps from which to extrapolate
    trace_stage: int | None = None  # if set, one process traces this pipeline stage on fake tensors
    generation: Generation | None = None  # if set, a step generates a batch


@dataclass(frozen=True, kw_only=True)
class RankReport:
    __pydantic_config__ = ConfigDict(ser_json_inf_nan="constants")  # otherwise a NaN loss would arrive as None

    version: Literal[1] = 1
    status: Status
    message: str = ""
    cause: Cause | None = None
    finished_at: float = 0.0  # the earliest failure is the root cause, and later ones are its consequences
    layout: Layout | None = None  # the layout that actually ran
    steps: tuple[Step, ...] = ()
    allocated_bytes: int | None = None
    device_bytes: int | None = None
    gpu: GpuReadings | None = None
    pieces: PieceTimes | None = None


@dataclass(frozen=True, kw_only=True)
class CalibrationSpec:
    version: Literal[1] = 1
    device: DeviceKind
    precision: Precision


@dataclass(frozen=True)
class Rates:
    """The rates that were measured on one device. The link's are None if there is only one device."""

    tflops: float
    memory_gb_per_s: float
    link_gb_per_s: float | None = None
    link_latency_us: float | None = None


@dataclass(frozen=True, kw_only=True)
class InspectionSpec:
    version: Literal[1] = 1
    config: str  # the text of a config.json
    code_from: str | None  # the repository or folder whose own code may run


@dataclass(frozen=True, kw_only=True)
class InspectionReport:
    model: _SentModel | None = None
    problem: str = ""  # why `model` is None


def report_file(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.json"


def log_file(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.log"


def profile_file(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.trace.json"


def as_json(message: object) -> str:
    return TypeAdapter(type(message)).dump_json(message, indent=1).decode()


def write_message(path: Path, message: object) -> None:
    write_atomically(path, as_json(message))


def read_message(path: Path, kind: type[Message]) -> Message:
    return TypeAdapter(kind).validate_json(path.read_bytes())
