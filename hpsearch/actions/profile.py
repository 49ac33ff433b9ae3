"""action=profile: one trial, with a torch.profiler trace of one of its steps."""

from hpsearch.actions.explain import named_layout
from hpsearch.backends.local import LocalLauncher
from hpsearch.config.request import Request
from hpsearch.core.errors import InputError, NoWinnerError
from hpsearch.core.protocol import profile_file
from hpsearch.core.trial import Order, Source, Status
from hpsearch.report.search import show_job, show_warnings
from hpsearch.report.terminal import say, show_files
from hpsearch.search.evidence import choose_source
from hpsearch.trainers.builtin.engine import TorchEngine


def run(request: Request, knobs: dict[str, int]) -> None:
    """The trial is neither stored nor ranked."""
    testbed, view = request.testbed, request.training.view(request.deployment)
    if not testbed.trainer.is_builtin or testbed.backend.is_remote:
        raise InputError("action=profile is allowed only with engine=torch and cluster=local.")
    source, lack = choose_source("auto", request.job.hardware, testbed.machine)
    if source is not Source.MEASURED:
        raise InputError(f"action=profile needs {request.job.hardware}, but {lack}. Try hardware=local.")
    chosen = named_layout(request.training.plan, knobs)
    if chosen.estimate is None:
        raise InputError(f"layout={chosen.layout.name} is not allowed: {chosen.reason}.")
    show_job(view, request.deployment.notes)
    show_warnings(request.deployment.notes)
    say(f"Profiling {chosen.layout.name}.")
    folder = request.workload.folder(request.folder)
    logs = folder.root / "profiles" / view.config_name(chosen.layout.name)
    with folder.locked(), LocalLauncher() as launcher:
        folder.set_aside([logs])
        engine = TorchEngine(request.job, source, testbed.settings, launcher, folder.compiled, profile=True)
        outcome = engine.run(Order(chosen.layout, may_shorten=True), chosen.estimate, logs)
    if outcome.status is not Status.OK:
        raise NoWinnerError(f"The trial failed with {outcome.status}: {outcome.message}. Its logs are in {logs}.")
    say("Open a trace in Perfetto or chrome://tracing.")
    show_files(profile_file(logs, rank) for rank in range(chosen.layout.world_size))
