"""What the inference search prints, and its CSV files."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from hpsearch.core.layout import Layout
from hpsearch.core.result import Candidate, Result
from hpsearch.core.serving import (
    Forecast,
    ServingRequest,
    Standing,
    are_tied,
    latency_of,
    name_of,
    per_gpu,
    replica_of,
    throughput_of,
)
from hpsearch.core.timing import spread
from hpsearch.core.trial import Source, Status, Trial
from hpsearch.core.units import GIB, counted, readable
from hpsearch.report.csvfile import Row, write_csv
from hpsearch.report.terminal import figure, say, show_table

_LAYOUT = ("TP", "PP", "BS")
_LATENCY, _THROUGHPUT = "Latency [ms]", "Throughput per GPU [samples/sec/gpu]"
_PREDICTED = ("Predicted Latency [ms]", "Predicted Peak Memory GiB", "Predicted KV Cache GiB")
_FAILURES = (*_LAYOUT, "Stage Layers", "Status", "Error Message", _LATENCY, "Peak Memory GiB", *_PREDICTED)
_CANDIDATES = (*_LAYOUT, "Stage Layers", "Status", "Reason", *_PREDICTED, f"Predicted {_THROUGHPUT}")


def write_summary(path: Path, request: ServingRequest, standings: Sequence[Standing]) -> None:
    rows = [_summary_row(request, standing, standings[0]) for standing in standings]
    write_csv(path, list(rows[0]), rows)


def write_failures(path: Path, request: ServingRequest, results: Sequence[Result]) -> None:
    def row(result: Result) -> Row:
        verdict = {"Status": result.status, "Error Message": result.message}
        return {**_layout(result.layout), **verdict, **_figures(request, result)}

    write_csv(path, (*_FAILURES, "Source", "Config Name"), map(row, results))


def write_candidates(path: Path, candidates: Sequence[Candidate]) -> None:
    def row(candidate: Candidate) -> Row:
        layout, estimate = candidate.layout, candidate.estimate
        cells = {**_layout(layout), "Status": candidate.status, "Reason": candidate.reason}
        if not isinstance(estimate, Forecast):
            return cells
        return {**cells, **_predicted(estimate), f"Predicted {_THROUGHPUT}": per_gpu(layout, estimate.step_time)}

    write_csv(path, _CANDIDATES, map(row, candidates))


def show_request(request: ServingRequest) -> None:
    heading, *lines = job_lines(request)
    say(f"\n{heading}", "bold")
    for line in (*lines, *request.notes):
        say(line)


def job_lines(request: ServingRequest) -> list[str]:
    job, generation = request.job, request.generation
    way = "greedily" if generation.is_greedy else "by sampling"
    way = f"with {generation.beam_width} beams" if generation.beam_width > 1 else way
    limit = f"A batch may take {request.max_latency * 1000:g} ms" if request.max_latency else "No max_latency_ms is set"
    return [
        f"Inference: {job.model.family}/{request.size_name} on at most {job.hardware}",
        f"{generation.input_len} tokens in and {generation.output_len} out, {way}, in {job.precision}. {limit}.",
    ]


def news(trial: Trial, result: Result | None) -> str:
    outcome = trial.outcome
    verdict = result if result and outcome.status is Status.OK else outcome
    if result is None or outcome.step_time is None or verdict.status is not Status.OK:
        return f"{verdict.status}: {verdict.message[:200]}"
    memory = f", {readable(result.peak_bytes)}" if result.peak_bytes else ""
    return f"{figure(outcome.step_time * 1000)} ms a batch{memory}{f', run {result.runs}' * (result.runs > 1)}"


def show_standings(request: ServingRequest, standings: Sequence[Standing]) -> None:
    winner, rows = standings[0].result, []
    measured, ranked = winner.source is Source.MEASURED, [standing for standing in standings if standing.rank]
    for standing in ranked[: request.search_limits.top_n]:
        result, latency = standing.result, latency_of(standing.result)
        first = _first_token(result)
        noise = f" ±{spread(result.outcome.step_times) / latency:.0%}" if measured else ""
        others = (_ms(first), _ms(request.generation.time_per_token(latency, first)), _gib(result.peak_bytes))
        rows.append(
            [
                f"{'=' * (result is not winner and are_tied(result, winner))}{standing.rank}",
                *map(str, (result.layout.tp, result.layout.pp, result.layout.mbs)),
                *(figure(latency * 1000) + noise, figure(throughput_of(result))),
                *("?" if value is None else figure(value) for value in others),
                "*" * standing.on_frontier,
            ]
        )
    latency_header = "ms/batch" if measured else "Est. ms"
    show_table(["Rank", *_LAYOUT, latency_header, "Per s/GPU", "First ms", "ms/token", "GiB", "Frontier"], rows)
    speed = f"{figure(throughput_of(winner))} samples a second on each GPU"
    say(f"The best serving layout is {describe(winner)}, so {speed}.", "bold")
    if ties := sum(are_tied(standing.result, winner) for standing in ranked[1:]):
        say(f"It is tied with {counted(ties, 'other layout')}, marked =: the timings cannot tell them apart.")


def describe(result: Result) -> str:
    layout, verb = result.layout, "takes" if result.source is Source.MEASURED else "is predicted to take"
    return f"TP {layout.tp}, PP {layout.pp} and batch {layout.mbs}, which {verb} {figure(latency_of(result) * 1000)} ms"


def provenance(request: ServingRequest, source: Source) -> str:
    device = request.job.hardware.device
    if source is Source.PREDICTED:
        return f"Nothing was run: every figure is predicted, for {request.trainer.name} on {device.name}."
    engine = {"torch": "the built-in engine", "vllm": "vLLM's latency benchmark", "command": "your command"}
    where = "CPUs, which say nothing about a GPU" if device.kind == "cpu" else device.name
    return f"Latencies were measured with {engine[request.engine]}, on {where}."


def _summary_row(request: ServingRequest, standing: Standing, first: Standing) -> Row:
    """It starts with bignlp-hp-tool's five columns."""
    result, generation = standing.result, request.generation
    layout, times, first_token = result.layout, result.outcome.step_times, _first_token(result)
    figures = _figures(request, result)
    return {
        **{column: _layout(layout)[column] for column in _LAYOUT},
        _LATENCY: figures[_LATENCY],
        _THROUGHPUT: throughput_of(result),
        "Rank": standing.rank,
        "Meets Limit": standing.rank is not None,
        "Frontier": standing.on_frontier,
        "Time to First Token [ms]": _ms(first_token),
        "Time per Token [ms]": _ms(generation.time_per_token(latency_of(result), first_token)),
        "Tokens per Second per GPU": throughput_of(result) * generation.output_len,
        "Latency Std [ms]": _ms(spread(times)) if times else None,
        "Timed Batches": len(times),
        "Runs": result.runs if times else 0,
        "Tied With Best": bool(standing.rank) and are_tied(result, first.result) if times else None,
        "GPUs": layout.world_size,
        "Nodes": replica_of(request.job, layout).hardware.num_nodes,
        "Stage Layers": _layout(layout)["Stage Layers"],
        "Input Length": generation.input_len,
        "Output Length": generation.output_len,
        "Data Type": request.job.precision,
        "Engine": request.engine,
        **figures,
    }


def _layout(layout: Layout) -> Row:
    return {"TP": layout.tp, "PP": layout.pp, "BS": layout.mbs, "Stage Layers": "/".join(map(str, layout.stage_layers))}


def _figures(request: ServingRequest, result: Result) -> Row:
    assert isinstance(result.estimate, Forecast)
    return {
        _LATENCY: _ms(result.step_time),
        "Peak Memory GiB": _gib(result.peak_bytes),
        **_predicted(result.estimate),
        "Config Name": request.config_name(name_of(result.layout)),
        "Source": result.source,
    }


def _predicted(forecast: Forecast) -> Row:
    figures = (_ms(forecast.step_time), _gib(forecast.memory.total), _gib(forecast.cache_bytes))
    return dict(zip(_PREDICTED, figures, strict=True))


def _first_token(result: Result) -> float | None:
    """A measured row never borrows the predicted one."""
    if result.source is Source.PREDICTED and isinstance(result.estimate, Forecast):
        return result.estimate.first_token
    times = result.outcome.first_token_times
    return statistics.median(times) if times else None


def _ms(seconds: float | None) -> float | None:
    return None if seconds is None else seconds * 1000


def _gib(size: float | None) -> float | None:
    return None if size is None else size / GIB
