"""Checks that ranks start and can all-reduce, and measures the bandwidth."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from pydantic import ValidationError

from hpsearch.actions.doctor.inventory import check_node_gpus, check_node_versions, packages
from hpsearch.actions.doctor.site import Site
from hpsearch.backends.launch import COMMAND_NOT_FOUND, Ending, Launch
from hpsearch.core.failures import Cause, cause_in
from hpsearch.core.hardware import Hardware
from hpsearch.core.layout import Layout
from hpsearch.core.probe import PROBE_FILE, ProbeReport, ProbeSpec, probe_report_file
from hpsearch.core.protocol import RENDEZVOUS_VARIABLE, as_json, read_message
from hpsearch.core.trial import Order, Outcome, Status
from hpsearch.report.doctor import Finding, Verdict
from hpsearch.trainers import outcomes
from hpsearch.trainers.attempts import Attempts

_CHECK = "Ranks"
_BROKEN_IMPORTS = ("ImportError", "ModuleNotFoundError", "OSError")
_SLOW = 0.5  # a measured bandwidth below this share of the GPU's rated bandwidth gets a warning


@dataclass
class _Probes:
    """Collects the ranks' reports, as the observer of their launch."""

    launch: Launch
    reports: dict[int, ProbeReport] = field(default_factory=dict)
    ending: Ending | None = None

    def has_seen_enough(self) -> bool:
        return False

    def outcome(self, ending: Ending) -> Outcome:
        launch, self.ending, self.reports = self.launch, ending, {}
        for rank in range(launch.ranks):
            with suppress(OSError, ValidationError):
                self.reports[rank] = read_message(probe_report_file(launch.folder, rank), ProbeReport)
        finished = {rank: report.finished_at for rank, report in self.reports.items() if report.finished_at}
        failed = [rank for rank in finished if self.reports[rank].error]
        if failed and ending.exit_code >= 0:  # later errors come from ranks that lost the first one to fail
            first = min(failed, key=finished.__getitem__)
            error = self.reports[first].error
            return Outcome(Status.ERROR, f"rank {first}: {error}", fault=(cause_in(error) or Cause.CRASH).fault)
        if ending.reason in ("timeout", "stalled"):
            started = f"{len(self.reports)} of {launch.ranks} ranks had started"
            hang = f"the all-reduce was not done after {launch.max_seconds:g} s, when {started}"
            return Outcome(Status.TIMEOUT, f"{hang}. {outcomes.last_words(launch, ending.rank)}")
        if ending.reason == "finished" and (silent := set(range(launch.ranks)) - set(finished)):
            ending = Ending("failed", min(silent))
        return outcomes.from_ending(launch, ending) or Outcome(Status.OK)


def check_ranks(site: Site) -> Iterator[Finding]:
    """Raises SchedulerError if the ranks' job does not start."""
    job, testbed, hardware = site.workload.job, site.testbed, site.hardware
    if hardware.device.kind == "tpu":
        yield Finding(Verdict.SKIPPED, _CHECK, "torch cannot all-reduce on a TPU")
        return
    probes, outcome = _run_probes(site)
    reports = list(probes.reports.values())
    if reports and not site.is_here:
        yield check_node_versions(job, testbed, reports)
        if on_gpus := [report for report in reports if report.gpu_name]:
            yield check_node_gpus(job.hardware, testbed.backend.advice, on_gpus)
    lacks_python = not reports and probes.ending and probes.ending.exit_code == COMMAND_NOT_FOUND
    if lack := outcome.message if lacks_python else next((report.lack for report in reports if report.lack), ""):
        torch = "a torch that was built for CUDA" if hardware.device.kind == "cuda" else "torch"
        fix = (
            f"Install {torch}."
            if site.is_here
            else f"Install {torch} on the nodes, or name another Python with cluster.python."
        )
        # The user's own trainer may bring another Python, or use no torch at all.
        yield Finding(Verdict.FAULT if testbed.trainer.runs_our_code else Verdict.SKIPPED, _CHECK, lack, fix)
    elif outcome.status is not Status.OK:
        yield Finding(Verdict.FAULT, _CHECK, f"on {site.place}, {outcome.message}", _fix(site, reports))
    else:
        yield judge_speed(hardware, reports[0], site.place)


def judge_speed(hardware: Hardware, report: ProbeReport, place: str) -> Finding:
    device, link = hardware.device, hardware.device.link_gb_per_s
    network = min(link, device.network_gbps_per_node / 8 * device.network_efficiency)
    rates = [
        ("within a node", report.node_gb_per_s, link, "Check `nvidia-smi topo -m`, or set hardware.link_gb_per_s."),
        (
            "across nodes",
            report.network_gb_per_s,
            network,
            "See which network NCCL uses with cluster.environment.NCCL_DEBUG=INFO, "
            "or set hardware.network_gbps_per_node.",
        ),
    ]
    whose = "the rated" if device.peak_is_known else "the assumed"
    measured = [(where, rate, figure, fix) for where, rate, figure, fix in rates if rate]
    if not measured:
        return Finding(Verdict.OK, _CHECK, f"one rank started on {place}, so no all-reduce was timed")
    speeds = ", and ".join(
        f"{where} at {rate:.3g} GB/s, {rate / figure:.0%} of {whose} {figure:.3g} GB/s"
        for where, rate, figure, _ in measured
    )
    fixes = [fix for _, rate, figure, fix in measured if device.peak_is_known and rate < _SLOW * figure]
    text = f"the ranks started on {place}, and all-reduce {speeds}"
    return Finding(Verdict.WARNING if fixes else Verdict.OK, _CHECK, text, " ".join(fixes))


def _run_probes(site: Site) -> tuple[_Probes, Outcome]:
    hardware = site.hardware
    spec = ProbeSpec(
        on_gpus=hardware.device.kind == "cuda",
        ranks_per_node=hardware.gpus_per_node,
        packages=packages(site.workload.job, site.testbed.trainer),
        rendezvous_variable=RENDEZVOUS_VARIABLE,
    )
    launch = Launch(
        module="hpsearch.worker.probe",
        folder=site.folder / "ranks",
        ranks=hardware.world_size,
        nodes=hardware.num_nodes,
        on_gpus=spec.on_gpus,
        max_seconds=site.run_seconds,
        stall_seconds=site.run_seconds,
    )
    probes, order = _Probes(launch), Order(Layout(dp=launch.ranks, stage_layers=()))
    with site.launcher() as launcher:
        return probes, Attempts(launcher, site.backend.cluster).run(
            order, launch, {PROBE_FILE: as_json(spec)}, lambda: probes
        )


def _fix(site: Site, reports: list[ProbeReport]) -> str:
    logs, on_gpus = f"Each rank's log is in {site.folder / 'ranks'}.", site.hardware.device.kind == "cuda"
    if not reports:
        return f"Check that cluster.python exists on the nodes, and can read hpsearch's folder. {logs}"
    if any(report.error.startswith(_BROKEN_IMPORTS) for report in reports):
        return f"Install torch again, in the Python that the ranks use. {logs}"
    if on_gpus and not all(report.gpu_name for report in reports):
        return f"Check that the job is given GPUs, and that the driver is new enough for this torch. {logs}"
    backend, more = ("NCCL", ". For details, set cluster.environment.NCCL_DEBUG=INFO") if on_gpus else ("GLOO", "")
    if site.is_here:
        return f"Check the variables whose names start with {backend}_, here and in cluster.environment{more}. {logs}"
    return f"Set cluster.environment.{backend}_SOCKET_IFNAME to an interface that connects the nodes{more}. {logs}"
