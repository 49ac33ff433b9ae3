"""What the inference search reports. The names of its columns are a contract with users' scripts."""

import math
import statistics
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from hpsearch.core.estimate import Estimate
from hpsearch.core.generation import Generation
from hpsearch.core.knobs import SERVING_KNOBS, in_words
from hpsearch.core.layout import Layout
from hpsearch.core.money import amount, per_million_tokens, unit_of
from hpsearch.core.quantization import Quantization
from hpsearch.core.result import Ranking, Result
from hpsearch.core.serving import Server, ServingEstimate, per_gpu, replica_of
from hpsearch.core.timing import spread
from hpsearch.core.trial import Source, Status
from hpsearch.core.units import in_gib, in_ms
from hpsearch.models.other import Other
from hpsearch.models.transformer import shape_of
from hpsearch.report.page.charts import Chart, Line, Point, limit_line, scatter, with_kinds
from hpsearch.report.terminal import figure
from hpsearch.report.view import Cells, Columns, Timing, View, ahead_by

_LAYOUT = [knob.column for knob in SERVING_KNOBS]
_LATENCY, _THROUGHPUT = "Latency [ms]", "Throughput per GPU [samples/sec/gpu]"
_FIRST_TOKEN, _PER_TOKEN = "Time to First Token [ms]", "Time per Token [ms]"
_PREDICTED = ("Predicted Latency [ms]", "Predicted Peak Memory GiB", "Predicted KV Cache GiB")
_COLUMNS = Columns(
    candidates=(*_LAYOUT, "Stage Layers", "Status", "Reason", *_PREDICTED, f"Predicted {_THROUGHPUT}"),
    failures=(
        *(*_LAYOUT, "Stage Layers", "Status", "Error Message", _LATENCY, "Peak Memory GiB", *_PREDICTED),
        *("Source", "Config Name"),
    ),
    summary=(
        *(*_LAYOUT, _LATENCY, _THROUGHPUT),  # bignlp-hp-tool's five
        *("Rank", "Meets Limit", "Frontier", _FIRST_TOKEN, _PER_TOKEN, "Tokens per Second per GPU"),
        *("Latency Std [ms]", "Timed Batches", "Runs", "Tied With Best", "GPUs", "Nodes", "Stage Layers"),
        *("Input Length", "Output Length", "Data Type", "Engine", "Peak Memory GiB", *_PREDICTED),
        *("Config Name", "Source", "Latency Error [ms]", "Confirmed"),
    ),
)
_FIGURES = {
    "Samples/s/GPU": _THROUGHPUT,
    "TTFT ms": _FIRST_TOKEN,
    "ms/token": _PER_TOKEN,
    "GiB": "Peak Memory GiB",
    "Frontier": "Frontier",
}


@dataclass(frozen=True, kw_only=True)
class ServedView(View):
    """What the views of a batch and of traffic share."""

    profile: Server
    engine: str
    checkpoint: Quantization | None = None

    cost_column = "Cost per Million Tokens"

    @abstractmethod
    def tokens_per_gpu(self, result: Result) -> float:
        """The output tokens that each GPU generates in a second."""

    def cost(self, result: Result) -> float | None:
        return per_million_tokens(self.price, self.tokens_per_gpu(result))

    def lead(self, winner: Result, runner_up: Result) -> str:
        ratio = self.tokens_per_gpu(winner) / self.tokens_per_gpu(runner_up)
        unit = unit_of(self.job.hardware.device)
        return ahead_by(ratio, f"generates {{}} more tokens on each {unit} than", "is about as efficient as")

    def cost_sentence(self, ranking: Ranking) -> str | None:
        if not (cost := self.cost(ranking.ranked[0])):
            return None
        price = f"At {self.price:g} an hour for each {unit_of(self.job.hardware.device)}"
        return f"{price}, a million output tokens cost {amount(cost)}, with their prompts."

    @property
    def generation(self) -> Generation:
        assert self.job.generation
        return self.job.generation

    def model_notes(self) -> Iterator[str]:
        """Notes on how the model that is sized differs from the one that will be served."""
        shape = shape_of(self.job.model)
        if self.checkpoint:
            yield f"The checkpoint is quantised ({self.checkpoint.method}){self._sizing(self.checkpoint)}"
        if shape.vision:
            yield "Prompts are taken to be text alone, so the vision tower takes memory but no time."
        if isinstance(shape, Other):
            yield shape.note()

    def _sizing(self, stored: Quantization) -> str:
        precision, is_loaded = self.job.precision, self.profile.loads_quantized
        parts = [part for part in stored.parts if part != "experts" or self.job.model.num_experts]
        if is_loaded and parts:
            sized = f"The matrices of its {', '.join(parts)} blocks are sized at {stored.bits:.3g} bits"
            slow = "" if self.job.traffic else f" Arithmetic is predicted at the speed of {precision}."
            return f". {sized}, and the rest in {precision}.{slow}"
        why = f"{self.profile.name} does not load it as it is stored"
        why = "its quantization_config does not show which weights are, or to what size" if is_loaded else why
        return f", but {why}, so all its weights are sized in {precision}. With vLLM it may need fewer GPUs."


@dataclass(frozen=True, kw_only=True)
class ServingView(ServedView):
    max_latency: float

    name = "inference"
    qualifier = "inference "
    knobs = SERVING_KNOBS
    columns = _COLUMNS
    timing = Timing("batch", "ms", 1000, _LATENCY, "Latency Error [ms]", "Est. ms")
    if_too_large = "Allow a larger TP or PP, or a smaller batch, input_len or output_len."

    def tokens_per_gpu(self, result: Result) -> float:
        return _throughput(result) * self.generation.output_len

    def config_name(self, layout_name: str) -> str:
        return f"{self.job.model.family}_{self.size_name}_inference_{layout_name}"

    def predicted_cells(self, layout: Layout, estimate: Estimate) -> Cells:
        assert isinstance(estimate, ServingEstimate)
        return {
            "Predicted Latency [ms]": in_ms(estimate.step_time),
            "Predicted KV Cache GiB": in_gib(estimate.cache_bytes),
            f"Predicted {_THROUGHPUT}": per_gpu(layout, estimate.step_time),
        }

    def timing_cells(self, result: Result) -> Cells:
        times = result.outcome.step_times
        return {
            _LATENCY: in_ms(result.step_time),
            "Latency Std [ms]": in_ms(spread(times)) if times else None,
            "Timed Batches": len(times),
            "Runs": result.runs if times else 0,
        }

    def summary_cells(self, result: Result, ranking: Ranking) -> Cells:
        generation, first_token = self.generation, _first_token(result)
        return {
            _THROUGHPUT: _throughput(result),
            "Meets Limit": result.seconds <= self.max_latency,
            "Frontier": result.layout in ranking.frontier,
            _FIRST_TOKEN: in_ms(first_token),
            _PER_TOKEN: in_ms(generation.time_per_token(result.seconds, first_token)),
            "Tokens per Second per GPU": self.tokens_per_gpu(result),
            "GPUs": result.layout.world_size,
            "Nodes": replica_of(self.job, result.layout).hardware.num_nodes,
            "Input Length": generation.input_len,
            "Output Length": generation.output_len,
            "Data Type": self.job.precision,
            "Engine": self.engine,
        }

    def figures(self, where: str) -> Mapping[str, str]:
        return _FIGURES

    def job_lines(self) -> list[str]:
        job, generation = self.job, self.generation
        way = "greedily" if generation.is_greedy else "by sampling"
        way = f"with {generation.beam_width} beams" if generation.beam_width > 1 else way
        has_limit = math.isfinite(self.max_latency)
        limit = f"A batch may take {self.max_latency * 1000:g} ms" if has_limit else "No max_latency_ms is set"
        return [
            f"Inference: {self.title} on at most {job.hardware}",
            f"{generation.input_len} tokens in and {generation.output_len} out, {way}, in {job.precision}. {limit}.",
            *self.model_notes(),
        ]

    def describe(self, result: Result) -> str:
        verb = "takes" if result.source is Source.MEASURED else "is predicted to take"
        return f"{in_words(result.layout, self.knobs)}, which {verb} {figure(result.seconds * 1000)} ms"

    def winner_sentence(self, ranking: Ranking) -> str:
        if not ranking.ranked:
            missed = f"No serving layout meets max_latency_ms={self.max_latency * 1000:g}."
            return f"{missed} The closest is {self.describe(ranking.late[0])}."
        speed = f"{figure(_throughput(ranking.ranked[0]))} samples a second on each {unit_of(self.job.hardware.device)}"
        return f"The best serving layout is {self.describe(ranking.ranked[0])}, so {speed}."

    def doubts(self, ranking: Ranking) -> list[str]:
        doubt = "The winner's latency is within the timings' noise of max_latency_ms, so some batches will miss it."
        return [doubt] if ranking.ranked[0].is_near(self.max_latency) else []

    def provenance(self, ranking: Ranking) -> str:
        device = self.job.hardware.device
        if ranking.source is Source.PREDICTED:
            predicted = f"Nothing was run: every figure is predicted, for {self.profile.name} on {device.name}."
            return f"{predicted} {self.card_caveat}".strip()
        where = "CPUs, which say nothing about a GPU" if device.kind == "cpu" else device.name
        return f"Latencies were measured with {self.timed_with}, on {where}."

    def chart(self, ranking: Ranking) -> tuple[str, Chart, str]:
        points = {
            result.layout: Point(result.seconds * 1000, _throughput(result), kind, self.name_of(result.layout))
            for result, kind in with_kinds(ranking)
            if result.status is Status.OK
        }
        best = sorted((points[layout].x, points[layout].y) for layout in ranking.frontier)
        lines = [Line(best, "frontier"), *limit_line(self.max_latency * 1000, "latency limit", list(points.values()))]
        chart = scatter("Latency, ms", "Samples a second on each GPU", list(points.values()), lines)
        return "Throughput against latency", chart, "Layouts that meet the limit are ranked by throughput."


def _throughput(result: Result) -> float:
    return per_gpu(result.layout, result.seconds)


def _first_token(result: Result) -> float | None:
    """The time to the first token. A measured row never shows a predicted time in place of a missing one."""
    if result.source is Source.PREDICTED and isinstance(result.estimate, ServingEstimate):
        return result.estimate.first_token
    times = result.outcome.first_token_times
    return statistics.fmean(times) if times else None
