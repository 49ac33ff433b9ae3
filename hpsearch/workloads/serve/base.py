"""What the searches for a static batch and under traffic share."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpsearch.core.quantization import Quantization
from hpsearch.core.result import Candidate
from hpsearch.core.serving import Server
from hpsearch.core.trial import Source
from hpsearch.report.view import View
from hpsearch.workloads.base import Deployment, Workload


@dataclass(frozen=True, kw_only=True)
class Served(Workload):
    profile: Server
    checkpoint: Quantization | None = None

    lists_every_prediction = True  # since the frontier lies among them

    @property
    def plan_identity(self) -> dict[str, Any]:
        return self.identity(Source.PREDICTED, {"profile": self.profile.name})

    def _view_fields(self, deployment: Deployment) -> dict[str, Any]:
        return {
            "job": self.job,
            "profile": self.profile,
            "size_name": self.size_name,
            "memory_headroom": self.space.memory_headroom,
            "timed_with": deployment.engine.timed_with,
            "engine": deployment.engine.key,
            "checkpoint": self.checkpoint,
        }

    @property
    def _closest_to_fitting(self) -> Candidate:
        return min(self.plan.candidates, key=lambda row: row.estimate.memory.total if row.estimate else math.inf)

    def _nothing_fits(self, view: View, fix: str, candidates: Path) -> str:
        row = self._closest_to_fitting
        problem = f"No serving layout {'fits in memory' if row.estimate else 'is valid'}."
        example = f"{view.name_of(row.layout)}: {row.reason}."
        return " ".join(filter(None, [problem, example, fix, f"Every layout's reason is in {candidates}."]))
