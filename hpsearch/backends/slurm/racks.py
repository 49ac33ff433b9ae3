"""Asks Slurm for nodes in the same NVLink rack, as the plan assumes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from hpsearch.backends.patience import RefusalError
from hpsearch.backends.slurm.client import call
from hpsearch.core.errors import SchedulerError
from hpsearch.core.hardware import Hardware


@dataclass
class Racks:
    """A backend is configured before the GPU is known, so the last two fields are set later."""

    segment: int | Literal["auto"] | None = "auto"  # the value of cluster.segment
    hardware: Hardware | None = None
    has_segments: bool = True  # until Slurm refuses --segment

    def options(self, nodes: int) -> list[str]:
        """Returns sbatch's options. A segment must divide the node count, which is smaller for some trials."""
        if self.segment is None or nodes == 1:
            return []
        if self.segment != "auto":
            return [f"--segment={math.gcd(self.segment, nodes)}"]
        if not self.hardware or self.hardware.nodes_in_a_rack == 1:
            return []
        size = replace(self.hardware, num_nodes=nodes).nodes_per_domain
        return [f"--segment={size}" if self.has_segments else f"--switches={nodes // size}"]


def refuses_segments(options: Sequence[str]) -> bool:
    """Asks with --test-only, which queues nothing. Any other problem is left for the real submission to report."""
    try:
        call("sbatch", "--test-only", *options, "--wrap=true")
    except RefusalError as error:
        return "segment" in str(error).lower()
    except SchedulerError:
        pass
    return False
