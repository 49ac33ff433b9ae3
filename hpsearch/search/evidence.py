"""The strongest evidence that the machine at hand can give about the target hardware."""

from hpsearch.core.errors import InputError
from hpsearch.core.hardware import Hardware, Machine
from hpsearch.core.request import Mode
from hpsearch.core.trial import Source
from hpsearch.core.units import counted, readable

_SAME_MEMORY = 1.03  # cards of one kind differ a little, with the driver and ECC


def choose_source(mode: Mode, hardware: Hardware, machine: Machine) -> tuple[Source, str]:
    """The source, and why it is that one."""
    lack = _what_is_lacking(hardware, machine)
    if mode == "full" and lack:
        raise InputError(
            f"trials.mode=full needs {hardware}, but {lack}. Use trials.mode=auto or trace, or hardware=local."
        )
    if mode == "trace":
        return Source.TRACED, "trials.mode=trace asks for it"
    return (Source.TRACED, lack) if lack else (Source.MEASURED, "this machine is the target")


def _what_is_lacking(hardware: Hardware, machine: Machine) -> str | None:
    device = hardware.device
    if device.kind == "cuda":
        if not machine.gpu_names:
            return "this machine has no GPU"
        used = machine.gpu_names[: hardware.gpus_per_node]
        if others := [name for name in used if not device.is_called(name)]:
            return f"this machine has {others[0]}"
        if device.memory_bytes > machine.gpu_memory_bytes * _SAME_MEMORY:
            return f"this machine's GPUs have {readable(machine.gpu_memory_bytes)}"
        if len(used) < hardware.gpus_per_node:
            return f"this machine has {counted(len(used), 'GPU')}"
    return "this is one machine" if hardware.num_nodes > 1 else None
