"""action=explain: where one layout's time and memory go, and why it is refused or beaten."""

from dataclasses import replace

from hpsearch.actions.calibrate import with_own_rates
from hpsearch.config.request import Request
from hpsearch.core.errors import InputError
from hpsearch.core.knobs import KNOBS, in_words
from hpsearch.core.result import Candidate
from hpsearch.core.space import Space
from hpsearch.core.trial import Status
from hpsearch.core.units import counted
from hpsearch.plan.training import TrainingPlan, with_checkpoints
from hpsearch.report.breakdown import show_comparison, show_stages
from hpsearch.report.search import show_job, show_warnings
from hpsearch.report.terminal import figure, say


def run(request: Request, knobs: dict[str, int]) -> None:
    """`knobs` names the layout. Those that it leaves out take their best values; with none, it is the winner."""
    show_job(request.training.view(request.deployment), request.deployment.notes)
    show_warnings(request.deployment.notes)
    plan = request.with_job(with_own_rates(request.job, request.calibration, launcher=None)).training.plan
    needed = {KNOBS[name].libraries.get(value) for name, value in knobs.items()} - {None, *plan.space.libraries}
    if needed:  # its rivals may use them too
        plan = plan.varied(space=replace(plan.space, libraries=plan.space.libraries.union(filter(None, needed))))
    chosen = named_layout(plan, knobs)
    if chosen.status is Status.INVALID:
        say(f"\nRefused: {chosen.reason}.", "bold")
        return

    say(f"\n{chosen.layout.name}: {in_words(chosen.layout, KNOBS.values())}", "bold")
    stages = range(chosen.layout.pp)
    times = [plan.cost.stage_time(chosen.layout, stage) for stage in stages]
    show_stages(chosen.layout, times, [plan.cost.stage_memory(chosen.layout, stage) for stage in stages])
    _show_verdict(plan, chosen)
    say(f"Nothing was run: every figure is predicted, for {plan.profile.name}.")


def named_layout(plan: TrainingPlan, knobs: dict[str, int]) -> Candidate:
    """Of the layouts with these knobs: the fastest that fits, or else the smallest in memory, or an invalid one."""
    rows = plan.varied(space=_pinned(plan.space, knobs)).candidates
    matching = [row for row in rows if knobs.get("dp", row.layout.dp) == row.layout.dp or not row.layout.dp]
    if not matching:
        gpus = plan.job.hardware.world_size
        raise InputError(f"layout has dp{knobs['dp']}, but no sizes that are allowed make TP x PP x CP x DP = {gpus}.")
    if matching[0].status is Status.OOM:
        return min(matching, key=lambda row: row.estimate.memory.total if row.estimate else float("inf"))
    return matching[0]


def _pinned(space: Space, knobs: dict[str, int]) -> Space:
    """The space with only these values. A whole Config Name omits the knobs that are off, so those are fixed too."""
    if all(name in knobs for name, knob in KNOBS.items() if knob.always_named):
        later = {name: knob.off for name, knob in KNOBS.items() if knob.words or name == "zero_group"}
        knobs = later | {"etp": knobs["tp"]} | knobs
    return space.listing(**{knob: (value,) for knob, value in knobs.items()})


def _show_verdict(plan: TrainingPlan, chosen: Candidate) -> None:
    layout, mine = chosen.layout, plan.estimate(chosen.layout)
    if chosen.status is Status.OOM:
        say(f"Refused: {chosen.reason}.", "bold")
        counts = range(layout.act_ckpt_layers + 1, max(layout.stage_layers) + 1)
        if layout.recompute or layout.cuda_graphs or layout.ep_overlap:
            return
        for count in counts:
            if plan.estimate(with_checkpoints(layout, count)).memory.total <= plan.memory_limit:
                say(f"It would fit with {counted(count, 'checkpointed layer')}.")
                break
        return
    faster = [row.layout for row in plan.fitting if plan.estimate(row.layout).step_time < mine.step_time]
    if not faster:
        say(f"No layout is predicted to be faster than its {figure(mine.step_time)} s a step.", "bold")
        return
    best = plan.estimate(faster[0])
    say(
        f"It ranks {len(faster) + 1:,}, and is {mine.step_time / best.step_time - 1:.1%} behind {faster[0].name}:",
        "bold",
    )
    show_comparison(mine.time, best.time)
