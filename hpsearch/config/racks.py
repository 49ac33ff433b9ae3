"""Writes the notes for a cluster whose NVLink domain spans several nodes."""

from hpsearch.core.hardware import Hardware
from hpsearch.core.units import counted

_SMALL_SHARE = 1 / 3  # a job that uses less than this fraction of each rack gets a warning


def notes_on_racks(hardware: Hardware) -> list[str]:
    nodes, taken, most = hardware.num_nodes, hardware.nodes_per_domain, hardware.nodes_in_a_rack
    if most == 1 or nodes == 1:
        return []
    size = hardware.device.domain_size
    where = "one rack" if taken == nodes else f"each of {nodes // taken} racks"
    share = f"{hardware.domain} ({counted(taken, 'node')})"
    notes = [f"Fast links join {size} GPUs in a rack. The plan takes {share} of {where}."]
    if taken < nodes and taken < most * _SMALL_SHARE:
        step = 1 << most.bit_length() - 1
        below = nodes // step * step
        notes.append(
            f"Warning: num_nodes={nodes} leaves domains of only {hardware.domain} GPUs, since a job takes equally many "
            f"nodes of each rack. With {below} or {below + step} nodes, they have {step * hardware.gpus_per_node}."
        )
    return notes
