"""What a search prints."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from hpsearch.core.layout import Layout
from hpsearch.core.request import Request
from hpsearch.core.result import Ranking
from hpsearch.core.timing import spread
from hpsearch.core.trial import Source
from hpsearch.core.units import GIB, counted
from hpsearch.models import architecture_of
from hpsearch.report.metrics import throughput

LAYOUT_HEADERS = ("TP", "PP", "DP", "VP", "CP", "MBS", "Ckpt", "ZeRO")


def say(text: str = "", style: str | None = None) -> None:
    """Users' text stays text: nothing in it is read as markup, and no path is broken across lines."""
    Console(markup=False, highlight=False, emoji=False, soft_wrap=True).print(text, style=style)


def show_table(headers: Sequence[str], rows: Iterable[Sequence[str]], left: int = 0) -> None:
    """The first `left` columns hold text, and the rest numbers."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index < left else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False).print(table)


def layout_cells(layout: Layout) -> list[str]:
    knobs = (
        layout.tp,
        layout.pp,
        layout.dp,
        layout.vp,
        layout.cp,
        layout.mbs,
        layout.act_ckpt_layers,
        layout.zero_stage,
    )
    return [str(knob) for knob in knobs]


def figure(value: float) -> str:
    """Three or four digits, and never an exponent."""
    return f"{value:z,.{sum(abs(value) < limit for limit in (10, 100, 1000))}f}"


def describe_layout(layout: Layout) -> str:
    knobs = [f"TP {layout.tp}", f"PP {layout.pp}", f"DP {layout.dp}"]
    knobs += [f"{name} {size}" for name, size in (("VP", layout.vp), ("CP", layout.cp)) if size > 1]
    recomputed = (
        f"{counted(layout.act_ckpt_layers, 'checkpointed layer')}" if layout.act_ckpt_layers else "no checkpointing"
    )
    return f"{', '.join(knobs)}, micro-batch {layout.mbs}, ZeRO {layout.zero_stage} and {recomputed}"


def show_job(request: Request, node_counts: Sequence[int] = ()) -> None:
    job, model = request.job, request.job.model
    parameters = architecture_of(model).num_parameters
    size = f"{parameters / 1e9:.3g}B" if parameters >= 1e9 else f"{parameters / 1e6:.3g}M"
    nodes = f"nodes of {job.hardware.gpus_per_node} x {job.hardware.device.name}"
    say(f"{model.family}/{request.size_name} on {nodes if node_counts else job.hardware}", "bold")
    say(f"{size} parameters in {model.num_layers} layers of width {model.hidden_size}, in {job.precision}.")
    say(f"A step is {job.global_batch_size} sequences of {model.seq_length} tokens.")
    if max(job.hardware.num_nodes, *node_counts, 1) > 1:
        network = job.hardware.device.network_gbps_per_node
        say(f"The network is taken to be {network:g} Gb/s a node (hardware.network_gbps_per_node).")
    for note in request.notes:
        say(note)


def show_ranking(request: Request, ranking: Ranking) -> None:
    measured, rows = ranking.source is Source.MEASURED, []
    for rank, result in enumerate(ranking.ranked[: request.search_limits.top_n], 1):
        assert result.step_time is not None and result.peak_bytes is not None
        speed = throughput(request.job, result.step_time, request.training_tokens)
        noise = f" ±{spread(result.outcome.step_times) / result.step_time:.0%}" if measured else ""
        numbers = (figure(result.step_time) + noise, figure(speed.tokens_per_second), figure(result.peak_bytes / GIB))
        mark = "=" if measured and rank > 1 and result.ties_with(ranking.ranked[0]) else ""
        rows.append([mark + str(rank), *layout_cells(result.layout), *numbers])
    show_table(["Rank", *LAYOUT_HEADERS, "s/step" if measured else "Est. s/step", "Tokens/s", "GiB"], rows)

    winner = ranking.ranked[0]
    assert winner.step_time is not None
    days = throughput(request.job, winner.step_time, request.training_tokens).days
    verb = "takes" if measured else "is predicted to take"
    say(
        f"The fastest layout has {describe_layout(winner.layout)}. It {verb} {figure(winner.step_time)} s a step, "
        f"so {figure(days)} days for {request.training_tokens / 1e9:g}B tokens.",
        "bold",
    )
    if measured and (ties := sum(result.ties_with(winner) for result in ranking.ranked[1:])):
        say(f"It is tied with {counted(ties, 'other layout')}, marked =: the timings cannot tell them apart.")
    broken = [result for result in ranking.failed if result.status.may_be_a_mishap]
    if rivals := [result for result in broken if result.estimate.step_time < winner.estimate.step_time]:
        say(
            f"{rivals[0].layout.name} was predicted to be faster, but ended in {rivals[0].status}. "
            "To run it again, add trials.retry_failed=true.",
            "bold",
        )
    if winner.outcome.extrapolated:
        say("Its time is extrapolated from shortened steps: raise the search's limit to measure whole ones.")
    say(_what_was_observed(request, ranking))


def show_files(paths: Iterable[Path]) -> None:
    say("\nFiles:")
    for path in paths:
        say(f"  {path}")


def _what_was_observed(request: Request, ranking: Ranking) -> str:
    if ranking.source is Source.TRACED:
        return (
            "No time was measured: step times, and so the order, come from the cost model.\n"
            "Tensor memory was observed, by running each layout's fullest stage on fake tensors. "
            "The allocator's slack and the CUDA context are modelled."
        )
    if ranking.source is Source.PROFILED:
        return (
            f"No layout was run whole. Computation was timed on one {request.job.hardware.device.name}; "
            "communication, the pipeline and memory are modelled."
        )
    if request.job.hardware.device.kind == "cpu":
        return "Times and memory were measured on this machine's CPU. They say nothing about a GPU."
    return "Times and memory were measured on this machine's GPUs, with the built-in engine."
