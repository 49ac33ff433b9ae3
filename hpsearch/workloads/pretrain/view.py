"""What a training search reports. The names of its columns are a contract with users' scripts."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hpsearch.core.estimate import Estimate
from hpsearch.core.extra_knobs import ExtraKnob, values_in
from hpsearch.core.knobs import KNOBS, in_words
from hpsearch.core.layout import Layout
from hpsearch.core.money import amount, unit_of
from hpsearch.core.result import Candidate, Ranking, Result
from hpsearch.core.timing import spread
from hpsearch.core.trial import Source, Status
from hpsearch.core.units import GIB, counted, in_gib
from hpsearch.report import bignlp_grid
from hpsearch.report.metrics import Throughput, throughput
from hpsearch.report.page.charts import Chart, Point, limit_line, scatter, with_kinds
from hpsearch.report.terminal import figure
from hpsearch.report.view import Cells, Columns, Timing, View, ahead_by
from hpsearch.workloads.pretrain.gain import against_baseline, baseline_warnings, how_sure, is_no_gain, worth_a_trial

# The first release's knobs stand in two groups. Any since then come last, so that no column changes its place.
_KNOB_COLUMNS = [knob.column for knob in KNOBS.values()]
_LAYOUT, _STAGES, _LATER = (
    _KNOB_COLUMNS[:9],
    ["Stage Layers", "Sequence Parallel", *_KNOB_COLUMNS[9:11]],
    _KNOB_COLUMNS[11:],
)
_PREDICTED = ("Predicted Time per Step", "Predicted Peak Memory GiB")
_TIMING = ("Time per Step Std", "Timed Steps", "Runs", "Extrapolated")

_AGAINST_BASELINE = ("Baseline", "Speedup")
_POSTERIOR = ("Time per Step Low", "Time per Step High", "Fit Probability")

SCALING_COLUMNS = (
    *("Nodes", "GPUs", *_LAYOUT, *_STAGES, *_PREDICTED, "MFU", "Days to Train", "GPU Hours", "Source", "Reason"),
    *("Predicted For", "Device", "Seq Length", "GBS", "Precision", "Training Tokens", "Causal MFU", *_LATER),
)
_COLUMNS = Columns(
    candidates=(*_LAYOUT, *_STAGES, "Status", "Reason", *_PREDICTED, "Source", *_LATER),
    failures=(
        *(*_LAYOUT, "Status", "Error Message", "Time per Step", "Peak Memory GiB", "Source", "Config Name"),
        *(*_TIMING, *_PREDICTED, *_STAGES, *_LATER),
    ),
    summary=(
        *("Rank", "Model Name", "Model Size", "Seq Length", *_LAYOUT),
        *("Num Layers", "Hidden Size", "FFN Hidden Size", "GBS", "Nodes", "GPUs per Node", "Time per Step"),
        *("Samples per Second", "Tokens per Second", "Model TFLOPS / GPU", "Model TFLOPS Aggregate"),
        *("MFU", "Peak Memory GiB", "Days to Train", "Source", "Config Name"),
        *("Tied With Best", *_TIMING, *_PREDICTED, "Peak Allocated GiB", *_STAGES),
        *("Device", "GPU Utilization %", "GPU Power W", "GPU Temperature C", "GPU Hours"),
        *("Time per Step Error", "Confirmed", "Causal MFU", *_LATER),
    ),
)
OWN_COLUMNS = (*_COLUMNS.summary, *_AGAINST_BASELINE, *_POSTERIOR)
_FIGURES = {"Tokens/s": "Tokens per Second", "GiB": "Peak Memory GiB", "MFU": "Causal MFU", "Days": "Days to Train"}
_SHOWN = {"plan": ("Days", "GiB"), "search": ("Tokens/s", "GiB"), "page": tuple(_FIGURES)}


@dataclass(frozen=True, kw_only=True)
class TrainingView(View):
    tokens: float
    node_counts: tuple[int, ...]
    own_engine: str | None  # that would time the production trainer itself
    cards: tuple[str, ...] = ()  # that a plan compares
    baseline: Layout | None = None
    extra_knobs: tuple[ExtraKnob, ...] = ()
    runs_whole: bool = False  # the layouts that split the model are left out, since the engine cannot run them

    name = "ranking"
    cost_column = "Cost"
    knobs = tuple(KNOBS.values())
    columns = _COLUMNS
    timing = Timing("step", "s", 1, "Time per Step", "Time per Step Error", "Est. s/step")
    if_too_large = "Add GPUs, shorten seq_length or lower memory_headroom."

    def speed(self, step_time: float) -> Throughput:
        return throughput(self.job, step_time, self.tokens)

    @property
    def work(self) -> str:
        return f"{_size(self.tokens)} tokens"

    @property
    def _priced_work(self) -> tuple[str, float]:
        """In words, and in steps."""
        return self.work, self.tokens / self.job.tokens_per_step

    def cost(self, result: Result) -> float | None:
        return self.price and self.price * self._priced_work[1] * result.seconds / 3600 * self.job.hardware.world_size

    def cost_sentence(self, ranking: Ranking) -> str | None:
        if not (cost := self.cost(ranking.ranked[0])):
            return None
        price = f"At {self.price:g} an hour for each {unit_of(self.job.hardware.device)}"
        return f"{price}, {self._priced_work[0]} cost {amount(cost)}."

    def lead(self, winner: Result, runner_up: Result) -> str:
        return ahead_by(runner_up.seconds / winner.seconds, "is {} faster than", "is about as fast as")

    def gain(self, ranking: Ranking) -> str:
        return " ".join([self._gain_of_the_winner(ranking), *worth_a_trial(ranking)])

    def _gain_of_the_winner(self, ranking: Ranking) -> str:
        if not self.baseline:
            return super().gain(ranking)
        gain, own = against_baseline(ranking, self.baseline), ranking.of(self.baseline)
        if not (self.price and own) or is_no_gain(ranking, self.baseline):
            return gain
        verb = "saves" if ranking.source is Source.MEASURED else "is predicted to save"
        saving = (self.cost(own) or 0) - (self.cost(ranking.ranked[0]) or 0)
        return f"{gain} That {verb} {amount(saving)} over your own layout, for {self._priced_work[0]}."

    def name_of(self, layout: Layout) -> str:
        """The user's own layout is marked, since another may differ from it only in ways that names do not show."""
        return layout.name + "_baseline" * (layout == self.baseline)

    def summary_columns(self, ranking: Ranking) -> Sequence[str]:
        has_posteriors = any(result.posterior for result in ranking.ranked)
        return (
            *_COLUMNS.summary,
            *_AGAINST_BASELINE * bool(self.baseline),
            *_POSTERIOR * has_posteriors,
            *(knob.name for knob in self.extra_knobs),
            *[self.cost_column] * bool(self.price),
        )

    def config_name(self, layout_name: str) -> str:
        return f"{self.job.model.family}_{self.size_name}_{self.job.hardware.num_nodes}nodes_{layout_name}"

    def predicted_cells(self, layout: Layout, estimate: Estimate) -> Cells:
        return {"Predicted Time per Step": estimate.step_time}

    def timing_cells(self, result: Result) -> Cells:
        times = result.outcome.step_times
        timed = {"Time per Step Std": spread(times), "Runs": result.runs} if times else {}
        extrapolated = result.outcome.extrapolated if times else None
        return {"Time per Step": result.step_time, "Timed Steps": len(times), "Extrapolated": extrapolated, **timed}

    def summary_cells(self, result: Result, ranking: Ranking) -> Cells:
        gpu, own, posterior = result.outcome.gpu, ranking.of(self.baseline), result.posterior
        return (
            self.job_cells()
            | dict(zip(_AGAINST_BASELINE, (result is own, own and own.seconds / result.seconds), strict=True))
            | dict(
                zip(
                    _POSTERIOR, (posterior.low, posterior.high, posterior.fit_chance) if posterior else (), strict=False
                )
            )
            | values_in(self.extra_knobs, result.layout)
            | self.speed_cells(result.seconds)
            | {
                "Peak Allocated GiB": in_gib(result.outcome.allocated_bytes),
                "Device": gpu.name if gpu else self.job.hardware.device.name,
                "GPU Utilization %": gpu and gpu.utilization_percent,
                "GPU Power W": gpu and gpu.power_watts,
                "GPU Temperature C": gpu and gpu.temperature_celsius,
            }
        )

    def job_cells(self) -> Cells:
        job, model, hardware = self.job, self.job.model, self.job.hardware
        return {
            "Model Name": model.family,
            "Model Size": float(f"{model.num_parameters / 1e9:.4g}"),
            "Seq Length": model.seq_length,
            "Num Layers": model.num_layers,
            "Hidden Size": model.hidden_size,
            "FFN Hidden Size": model.ffn_hidden_size,
            "GBS": job.global_batch_size,
            "Precision": job.precision,
            "Training Tokens": round(self.tokens),
            "Nodes": hardware.num_nodes,
            "GPUs per Node": hardware.gpus_per_node,
            "GPUs": hardware.world_size,
            "Device": hardware.device.name,
            "Predicted For": self.profile.name,
        }

    def speed_cells(self, step_time: float) -> Cells:
        speed = self.speed(step_time)
        return {
            "Samples per Second": speed.samples_per_second,
            "Tokens per Second": speed.tokens_per_second,
            "Model TFLOPS / GPU": speed.tflops_per_gpu,
            "Model TFLOPS Aggregate": speed.tflops,
            "MFU": speed.mfu,
            "Causal MFU": speed.causal_mfu,
            "Days to Train": speed.days,
            "GPU Hours": speed.days * 24 * self.job.hardware.world_size,
        }

    def reference_grid(self, candidates: Sequence[Candidate]) -> list[tuple[Layout, float]]:
        """Our best layout stands in for each TP, PP and micro-batch. That tool tries less checkpointing first."""
        model, jobs = self.job.model, dict[tuple[int, ...], tuple[Layout, float]]()
        for row in candidates:
            layout = row.layout
            if row.estimate and bignlp_grid.is_listed(model, layout):
                for count in bignlp_grid.checkpoint_counts(model, layout):
                    fits = row.status is Status.OK and count >= layout.act_ckpt_layers * layout.vp
                    jobs.setdefault((count, layout.tp, layout.pp, layout.mbs), (layout, row.estimate.step_time * fits))
        return [jobs[key] for key in sorted(jobs)[: bignlp_grid.MOST_JOBS]]

    def figures(self, where: str) -> Mapping[str, str]:
        return ({"Speedup": "Speedup"} if self.baseline else {}) | self._speed_and_memory(where)

    def _speed_and_memory(self, where: str) -> dict[str, str]:
        return {heading: _FIGURES[heading] for heading in _SHOWN[where]}

    def job_lines(self) -> list[str]:
        job, model = self.job, self.job.model
        size, layers = _size(model.num_parameters), counted(model.total_layers, "layer")
        nodes = f"nodes of {job.hardware.gpus_per_node} x {job.hardware.device.name}"
        where = ", ".join(self.cards) if self.cards[1:] else nodes if self.node_counts[1:] else job.hardware
        lines = [
            f"{self.title} on {where}",
            f"{size} parameters in {layers} of width {model.hidden_size}, in {job.precision}.",
            f"A step is {job.global_batch_size} sequences of {model.seq_length} tokens.",
        ]
        if model.prediction:
            further = f"Multi-token prediction adds {_size(model.prediction_parameters)} parameters"
            is_trained = self.profile.multi_token_prediction
            lines.append(f"{further} (mtp_layers)." if is_trained else f"{further}, which this ranking leaves out.")
        if job.is_unevenly_routed:
            stated = job.routing.imbalance
            excess = f"{stated:g} times" if stated else f"{job.routing.busiest(8):g} times (at EP 8)"
            lines.append(f"Routing is natural: the busiest rank gets {excess} an even share (routing_imbalance).")
        elif model.num_experts and not job.numerics.expert_capacity:
            lines.append(f"Routing is {job.routing.balance}: every expert gets the same number of tokens.")
        if self.cards[1:]:
            lines.append("Each card is taken to have its usual network (hardware.network_gbps_per_node).")
        elif max(job.hardware.num_nodes, *self.node_counts[1:], 1) > 1:
            network = job.hardware.device.network_gbps_per_node
            lines.append(f"The network is taken to be {network:g} Gb/s a node (hardware.network_gbps_per_node).")
        return lines

    def winner_sentence(self, ranking: Ranking) -> str:
        winner = ranking.ranked[0]
        verb = "takes" if ranking.source is Source.MEASURED else "is predicted to take"
        knobs = (knob for knob in self.knobs if not (winner.layout.recompute and knob.name == "act_ckpt_layers"))
        layout = in_words(winner.layout, knobs)
        fastest = f"The fastest layout has {layout}. It {verb} {figure(winner.seconds)} s a step{self._so(winner)}"
        return " ".join(filter(None, [fastest, self._of_extra_knobs(ranking)]))

    def _of_extra_knobs(self, ranking: Ranking) -> str | None:
        if not self.extra_knobs:
            return None
        values = values_in(self.extra_knobs, ranking.ranked[0].layout)
        stated = ", ".join(f"{name}={shlex.quote(value)}" for name, value in values.items())
        if ranking.source is not Source.MEASURED:
            return f"Only whole trials can compare the values of extra_knobs{f', so it has {stated}' * bool(stated)}."
        return f"Of extra_knobs, it has {stated or 'what your job has'}."

    def _so(self, winner: Result) -> str:
        """Ends the winner's sentence with what its step time means for the whole run."""
        hardware, speed = self.job.hardware, self.speed(winner.seconds)
        days, mfu = (
            speed.days,
            f" Its MFU is {speed.causal_mfu:.0%}, with causal attention." if speed.causal_mfu else "",
        )
        hours = f" and {figure(days * 24 * hardware.world_size)} GPU-hours" * (hardware.device.kind == "cuda")
        time = f"{figure(days)} days" if days >= 1 else f"{figure(days * 24)} hours"
        return f", so {time}{hours} for {self.work}.{mfu}"

    def doubts(self, ranking: Ranking) -> list[str]:
        found, device, winner = (
            [*baseline_warnings(ranking, self.baseline)],
            self.job.hardware.device,
            ranking.ranked[0],
        )
        if ranking.source is Source.MEASURED and (gpu := winner.outcome.gpu) and not device.is_called(gpu.name):
            found.append(
                f"The trials ran on {gpu.name}, not {device.name}. Set hardware to that card, or else the MFU and the "
                "memory headroom are wrong."
            )
        if self.runs_whole and self.job.hardware.world_size > 1:
            found.append(
                f"The built-in engine runs {self.job.model.family} only whole, so no layout here has TP, PP, CP or EP. "
                "To search those, use engine=megatron or engine=command, or action=plan for a prediction."
            )
        if ranking.source in (Source.MEASURED, Source.PROFILED) and self.job.is_unevenly_routed:
            found.append(
                "Trials force a balanced router, so real training will be slower than they were. Their memory figures "
                "have been raised to allow for the imbalance."
            )
        return found

    def provenance(self, ranking: Ranking) -> str:
        device, winner = self.job.hardware.device, ranking.ranked[0]
        if ranking.source is Source.TRACED:
            return (
                f"No time was measured: the step times and their order are predicted, for {self.profile.name}. "
                + f"For your trainer's own speeds, add engine={self.own_engine}. " * bool(self.own_engine)
                + "Tensor memory was traced on fake tensors, and the allocator's overhead and the CUDA context are "
                f"predicted. {self.margin}"
            )
        if ranking.source is Source.PROFILED:
            return (
                f"No layout was run whole. Computation was timed on one {device.name}, and communication, the pipeline "
                "and memory are predicted."
            )
        if ranking.source is Source.PREDICTED:
            seen = f"No trial was run. The times that you did not measure are predicted, for {self.profile.name}."
            is_seen = any(one.source is Source.MEASURED for one in ranking.ranked)
            return " ".join([seen if is_seen else self.nothing_was_run, *how_sure(ranking), self.margin]).strip()
        where = "CPUs, which say nothing about a GPU" if device.kind == "cpu" else "GPUs"
        if winner.peak_bytes:
            return f"Times and memory were measured with {self.timed_with}, on {where}."
        return (
            f"Times were measured with {self.timed_with}, on {where}. It printed no peak memory, so memory_headroom is "
            "not checked: leave room to save and evaluate."
        )

    @property
    def nothing_was_run(self) -> str:
        return f"Nothing was run: every figure is predicted, for {self.profile.name}."

    @property
    def margin(self) -> str:
        caveat = "" if self.profile.fitted else "No real run with that trainer has been compared. "
        return f"{caveat}{self.card_caveat}Leave a margin for error (docs/accuracy.md) and for downtime."

    def chart(self, ranking: Ranking) -> tuple[str, Chart, str]:
        """A layout that ran out of memory has no speed, and stands on the axis, at the limit or beyond."""
        capacity = self.job.hardware.device.memory_bytes
        points = [
            Point(
                (result.peak_bytes or max(result.estimate.memory.total, capacity * (kind == "oom"))) / GIB,
                self.job.tokens_per_step / result.step_time if result.step_time and kind != "oom" else 0,
                kind,
                result.layout.name,
            )
            for result, kind in with_kinds(ranking)
            if result.step_time or kind == "oom"
        ]
        chart = scatter(
            "Peak memory, GiB", "Tokens a second", points, limit_line(capacity / GIB, "device limit", points)
        )
        usable = figure(capacity * (1 - self.memory_headroom) / GIB)
        caption = f"A device holds {figure(capacity / GIB)} GiB, of which a ranked layout may use {usable}."
        return "Throughput against memory", chart, f"{caption} Where no peak was observed, the predicted one is drawn."


def _size(count: float) -> str:
    unit, size = ("T", 1e12) if count >= 1e12 else ("B", 1e9) if count >= 1e9 else ("M", 1e6)
    return f"{count / size:.3g}{unit}"
