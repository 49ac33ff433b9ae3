"""What the search under traffic reports. The names of its columns are a contract with users' scripts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from hpsearch.core.estimate import Estimate
from hpsearch.core.knobs import TRAFFIC_KNOBS
from hpsearch.core.layout import Layout
from hpsearch.core.result import Candidate, Ranking, Result
from hpsearch.core.serving import TrafficEstimate
from hpsearch.core.traffic import Service
from hpsearch.core.trial import Source, Status
from hpsearch.core.units import counted, in_gib, in_ms
from hpsearch.report.page.charts import Chart, Line, Point, limit_line, scatter, with_kinds
from hpsearch.report.terminal import figure
from hpsearch.report.view import Cells, Columns, Timing, ahead_by
from hpsearch.workloads.serve.view import ServedView
from hpsearch.workloads.traffic.objective import Cheapest, gpus_of, in_words, service_of
from hpsearch.workloads.traffic.simulator import WHOLE_TRACE

_TTFT, _TPOT, _PER_GPU = "TTFT [ms]", "TPOT [ms]", "Output Tokens per Second per GPU"
_LATENCY, _PER_USER = "Latency [ms]", "Output Tokens per Second per User"
_LAYOUT = ("TP", "PP", "EP", "Replicas", "GPUs", "Max Num Seqs", "Max Num Batched Tokens")
_MORE_OF_LAYOUT = ("Attention DP", "Stage Layers")
_PREDICTED = (
    f"Predicted {_TTFT}",
    f"Predicted {_TPOT}",
    f"Predicted {_PER_GPU}",
    "Predicted KV Cache GiB",
    "Cache Admits",
)
_COLUMNS = Columns(
    candidates=(*_LAYOUT, *_MORE_OF_LAYOUT, "Status", "Reason", "Predicted Meets Limit", *_PREDICTED),
    failures=(*_LAYOUT, *_MORE_OF_LAYOUT, "Status", "Error Message", *_PREDICTED, "Source", "Config Name"),
    summary=(
        *("Rank", *_LAYOUT, _TTFT, _TPOT, "Requests per Second", _PER_GPU, "Meets Limit", "Source", "Config Name"),
        *("Held Back By", *_MORE_OF_LAYOUT, "Percentile", _PER_USER, _LATENCY, "Latency Error [ms]", "Runs"),
        *("Confirmed", "Tied With Best", *_PREDICTED),
    ),
)
_PREDICTION_ERROR = 0.85  # of a limit, beyond which the simulation's usual error could take row 1 over it
_LONG_WAIT = 2  # seconds
_CUT_TRACE = f"The trace has over {WHOLE_TRACE:,} requests, so the predicted times are those at its worst peak."
_SETTLED = 4  # a trace shows a steady load if it lasts this many times as long as its last answers take
_OFTEN = 0.02  # preemptions for each request


@dataclass(frozen=True, kw_only=True)
class TrafficView(ServedView):
    objective: Cheapest

    name = "serving"
    qualifier = "serving "
    knobs = TRAFFIC_KNOBS
    columns = _COLUMNS
    timing = Timing("request", "ms", 1000, _LATENCY, "Latency Error [ms]", "Total ms")
    if_too_large = "Allow a larger TP or PP, lower max_model_len, or set kv_cache_dtype=fp8."

    def config_name(self, layout_name: str) -> str:
        return f"{self.job.model.family}_{self.size_name}_serving_{layout_name}"

    def tokens_per_gpu(self, result: Result) -> float:
        return self._per_gpu(result.layout, service_of(result))

    def layout_cells(self, layout: Layout) -> Cells:
        return {"GPUs": gpus_of(layout)}

    def predicted_cells(self, layout: Layout, estimate: Estimate) -> Cells:
        assert isinstance(estimate, TrafficEstimate)
        if not (service := estimate.service):
            return {"Cache Admits": estimate.admitted}
        return {f"Predicted {column}": value for column, value in self._cells(layout, service).items()} | {
            "Predicted KV Cache GiB": in_gib(estimate.cache_bytes),
            "Cache Admits": estimate.admitted,
        }

    def timing_cells(self, result: Result) -> Cells:
        return {_LATENCY: in_ms(result.step_time), "Runs": result.runs if result.service else 0}

    def summary_cells(self, result: Result, ranking: Ranking) -> Cells:
        service = service_of(result)
        return self._cells(result.layout, service) | {
            "Held Back By": " and ".join(self._misses(service)),
            "Percentile": f"{self.objective.limits.percentile:g}",
            _PER_USER: 1 / service.per_token if service.per_token else None,
        }

    def _cells(self, layout: Layout, service: Service) -> Cells:
        return {
            _TTFT: in_ms(service.first_token),
            _TPOT: in_ms(service.per_token or None),
            "Requests per Second": self.objective.requests_per_second(layout, service),
            _PER_GPU: self._per_gpu(layout, service),
            "Meets Limit": self.objective.limits.are_met(service),
        }

    def _per_gpu(self, layout: Layout, service: Service) -> float:
        return self.objective.requests_per_second(layout, service) * service.output_len / gpus_of(layout)

    def figures(self, where: str) -> Mapping[str, str]:
        more = {"Requests/s": "Requests per Second", "Meets limits": "Meets Limit"} if where == "page" else {}
        return {"GPUs": "GPUs", "TTFT ms": _TTFT, "TPOT ms": _TPOT, "Tok/s/GPU": _PER_GPU} | more

    def legend(self) -> str:
        return (
            "Seqs is max-num-seqs, and Batched is max-num-batched-tokens. TTFT and TPOT are at percentile "
            f"{self.objective.limits.percentile:g}, and the other time is the mean for a whole request."
        )

    def time_parts(self, result: Result) -> dict[str, float]:
        assert isinstance(result.estimate, TrafficEstimate) and result.estimate.service
        first_token = min(result.estimate.service.first_token, result.estimate.step_time)
        return {"until the first token": first_token, "further tokens": result.estimate.step_time - first_token}

    def reference_grid(self, candidates: Sequence[Candidate]) -> list[tuple[Layout, float]]:
        return []  # bignlp-hp-tool has no such search

    def job_lines(self) -> list[str]:
        traffic, limits, generation = self.objective.traffic, self.objective.limits, self.generation
        lengths = f"{generation.input_len:,} tokens in and {generation.output_len:,} out"
        if traffic.trace:
            asked = f"A trace of {counted(len(traffic.trace), 'request')} over {figure(traffic.span)} s"
        elif traffic.rate:
            asked = f"{traffic.rate:g} requests a second, each of {lengths}"
        else:
            asked = (
                f"{counted(traffic.users, 'user') if traffic.users else 'As many users as it can take'}, with {lengths}"
            )
        pairs = ((limits.first_token, "to the first token (TTFT)"), (limits.per_token, "for each further one (TPOT)"))
        stated = " and ".join(f"{limit * 1000:g} ms {what}" for limit, what in pairs if math.isfinite(limit))
        share = f"{limits.percentile:g}% of requests"
        return [
            f"Serving under traffic: {self.title} on {self.job.hardware.device.name}",
            f"{asked}, in {self.job.precision}{' with a KV cache in fp8' * traffic.has_fp8_cache}.",
            f"{share} may take at most {stated}."
            if stated
            else f"No limit is set. TTFT and TPOT are given at percentile {limits.percentile:g}.",
            *[_CUT_TRACE] * (len(traffic.trace) > WHOLE_TRACE),
            *self.model_notes(),
        ]

    def describe(self, result: Result) -> str:
        layout = result.layout
        size = f"{counted(gpus_of(layout), self._unit)} as {counted(layout.replicas, 'replica')} of {in_words(layout)}"
        return f"{size}, max-num-seqs {layout.mbs} and max-num-batched-tokens {layout.batched_tokens}"

    def trial_figures(self, result: Result) -> str:
        if not result.service:
            return ""
        missed = " and ".join(self._misses(result.service))
        return f", {self._times(result.service)}: {f'held back by {missed}' if missed else 'within the limits'}"

    def winner_sentence(self, ranking: Ranking) -> str:
        result = (ranking.ranked or ranking.late)[0]
        service, verb = service_of(result), "It had" if result.source is Source.MEASURED else "It is predicted to have"
        if not ranking.ranked:
            why = " ".join(self._remedy(miss, service) for miss in self._misses(service))
            closest = f"The closest is {self.describe(result)}. {verb} {self._times(service)}."
            return f"No deployment meets the limits. {closest} {why.strip()}"
        rate, users = self.objective.requests_per_second(result.layout, service), self.objective.users(result.layout)
        load = f"{rate:.4g} requests a second" + (f" from {counted(users, 'user')}" if users else "")
        tokens = f"{figure(self._per_gpu(result.layout, service))} output tokens a second on each {self._unit}"
        best = "cheapest" if self.objective.traffic.is_open else "most efficient"
        return (
            f"The {best} deployment is {self.describe(result)}. {verb} {self._times(service)}, at {load} and {tokens}."
        )

    @property
    def _unit(self) -> str:
        return "CPU rank" if self.job.hardware.device.kind == "cpu" else "GPU"

    def _times(self, service: Service) -> str:
        per_token = f" and a TPOT of {figure(service.per_token * 1000)} ms" if service.per_token else ""
        return f"a TTFT of {figure(service.first_token * 1000)} ms{per_token}"

    def _misses(self, service: Service) -> list[str]:
        limits = self.objective.limits
        missed = {
            "throughput": not service.keeps_up,
            "max_ttft_ms": service.first_token > limits.first_token,
            "max_tpot_ms": service.per_token > limits.per_token,
        }
        return [name for name, is_missed in missed.items() if is_missed]

    def _remedy(self, miss: str, service: Service) -> str:
        limits = self.objective.limits
        if miss == "throughput":
            return "Its throughput holds it back: requests come faster than it answers them."
        if miss == "max_ttft_ms":
            cause, limit = "a prompt waits for its turn and is then computed", limits.first_token
        else:
            cause, limit = "each token reads the weights and the cache, and waits for others' prompts", limits.per_token
        return f"{miss}={limit * 1000:g} holds it back: {cause}." * service.keeps_up

    def lead(self, winner: Result, runner_up: Result) -> str:
        if not self.objective.traffic.is_open:
            return super().lead(winner, runner_up)
        if saved := gpus_of(runner_up.layout) - gpus_of(winner.layout):
            return f"needs {counted(saved, self._unit)} fewer than"
        faster = f"needs the same number of {self._unit}s and answers {{}} faster than"
        return ahead_by(runner_up.seconds / winner.seconds, faster, "is as cheap and as fast as")

    def doubts(self, ranking: Ranking) -> list[str]:
        winner = ranking.ranked[0]
        assert isinstance(winner.estimate, TrafficEstimate)
        found, share_used = [], self.objective.shortfall(winner)
        if winner.source is Source.PREDICTED and share_used > _PREDICTION_ERROR:
            is_ttft = service_of(winner).first_token / self.objective.limits.first_token == share_used
            found.append(
                f"The winner's {'TTFT' if is_ttft else 'TPOT'} is predicted to be {share_used:.0%} of its limit, so an "
                "error in the prediction could take it over. Measure it with run.engine=vllm before you rely on it."
            )
        service, traffic = service_of(winner), self.objective.traffic
        if 0 < traffic.span < _SETTLED * service.drain:
            inputs, outputs = (round(fmean(lengths)) for lengths in list(zip(*traffic.trace, strict=True))[1:])
            found.append(
                f"The trace is too short to show a steady load: it lasts {figure(traffic.span)} s, and its answers "
                f"take {figure(service.drain)} s more. Traffic that goes on like this can need several times the GPUs. "
                f"Give a longer trace, or request_rate={traffic.offered:.3g} input_len={inputs} output_len={outputs}."
            )
        if math.isinf(self.objective.limits.first_token) and service.first_token > max(_LONG_WAIT, service.latency / 4):
            wait = f"{figure(service.first_token)} s for their first token"
            found.append(f"The winner lets requests wait {wait}. To limit that, set max_ttft_ms.")
        if winner.estimate.preemptions > _OFTEN:
            found.append(
                "The winner's KV cache is predicted to fill up at times, so some requests are preempted and recomputed."
            )
        return found

    def provenance(self, ranking: Ranking) -> str:
        device = self.job.hardware.device
        if ranking.source is Source.PREDICTED:
            return (
                f"Nothing was run: every figure is from a simulation of {self.profile.name} on {device.name}. "
                f"{self.card_caveat}Leave a margin for error (docs/accuracy.md)."
            )
        where = "CPUs, which say nothing about a GPU" if device.kind == "cpu" else device.name
        server = "your command" if self.engine == "command" else "vLLM with dummy weights"
        return f"Each row was measured on one replica, under its share of the traffic: {server}, on {where}."

    def chart(self, ranking: Ranking) -> tuple[str, Chart, str]:
        timed = [
            (result, service_of(result), kind) for result, kind in with_kinds(ranking) if result.status is Status.OK
        ]
        points = [
            Point(1 / (service.per_token or service.latency), self._per_gpu(one.layout, service), kind, label)
            for one, service, kind in timed
            for label in [f"{self.name_of(one.layout)}: {self._times(service)}"]
        ]
        limits, frontier = self.objective.limits, list[tuple[float, float]]()
        within = (
            point
            for point, (_, service, _) in zip(points, timed, strict=True)
            if service.keeps_up and service.first_token <= limits.first_token
        )
        for point in sorted(within, key=lambda point: (-point.x, -point.y)):
            frontier += [(point.x, point.y)] * (not frontier or point.y > frontier[-1][1])
        name = f"best within max_ttft_ms={limits.first_token * 1000:g}" if math.isfinite(limits.first_token) else "best"
        lines = [Line(frontier[::-1], name)] * bool(frontier)
        if math.isfinite(limits.per_token):
            lines += limit_line(1 / limits.per_token, f"max_tpot_ms={limits.per_token * 1000:g}", points)
        chart = scatter("Tokens a second for each user", f"Output tokens a second on each {self._unit}", points, lines)
        caption = "An unranked deployment lies left of the line for max_tpot_ms, misses max_ttft_ms or is overloaded."
        return "Throughput against speed for each user", chart, caption
