"""action=plan over several node counts: the best layout, days and GPU-hours for each."""

from hpsearch.actions.calibrate import with_own_rates
from hpsearch.core.errors import NoWinnerError
from hpsearch.core.request import Request
from hpsearch.plan.advice import cause_of_no_fit, why_nothing_fits
from hpsearch.plan.planner import Plan
from hpsearch.report.folder import TrainingFolder
from hpsearch.report.metrics import throughput
from hpsearch.report.tables import write_scaling
from hpsearch.report.terminal import figure, say, show_files, show_table
from hpsearch.report.training import LAYOUT_HEADERS, layout_cells, show_job
from hpsearch.search.identity import fingerprint, job_identity


def run(request: Request) -> None:
    """The model and the global batch stay as they are: only the cluster changes."""
    show_job(request)
    node_counts = request.node_counts
    request = with_own_rates(request, launcher=None)
    plans = [Plan(request.job.on_nodes(nodes), request.trainer, request.space) for nodes in node_counts]
    rows, reasons = [], {}
    for nodes, plan in zip(node_counts, plans, strict=True):
        if not plan.fitting:
            reasons[nodes] = cause_of_no_fit(plan)
            continue
        best = plan.fitting[0].layout
        seconds = plan.estimate(best).step_time
        days = throughput(plan.job, seconds, request.training_tokens).days
        gpu_hours = days * 24 * best.world_size
        rows.append([str(nodes), *layout_cells(best), *map(figure, (seconds, days, gpu_hours))])

    folder = TrainingFolder(request)
    with folder.locked():
        owner = fingerprint(job_identity(request.job.on_nodes(1)) | {"node_counts": list(node_counts)})
        if earlier := folder.claim([folder.scaling], owner):
            say(f"Moved an earlier comparison to {earlier}.")
        winners = [(plan.job, plan.fitting[0] if plan.fitting else None) for plan in plans]
        write_scaling(folder.scaling, winners, reasons, request.training_tokens)
    if not rows:
        raise NoWinnerError(f"On {node_counts[-1]} nodes: {why_nothing_fits(plans[-1])}")
    show_table(["Nodes", *LAYOUT_HEADERS, "Est. s/step", "Days", "GPU-hours"], rows)
    for nodes, reason in reasons.items():
        say(f"With num_nodes={nodes}: {reason}")
    tokens = f"{request.training_tokens / 1e9:g}B tokens"
    say(f"Nothing was run: every figure is predicted, for {request.trainer.name} and {tokens}.")
    show_files([folder.scaling])
