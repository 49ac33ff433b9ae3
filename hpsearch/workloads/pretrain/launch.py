"""Writes final_result/launch/: for each production trainer, the best-ranked layout that it can take."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hpsearch.backends.base import ProductionRun, ProductionScript
from hpsearch.backends.registry import BACKENDS
from hpsearch.core.files import write_atomically
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.profile import Profile
from hpsearch.core.trial import Source
from hpsearch.plan.training import TrainingPlan
from hpsearch.report.conclusion import Step
from hpsearch.report.folder import ResultsFolder
from hpsearch.report.terminal import figure, say
from hpsearch.trainers.base import Trainer
from hpsearch.trainers.registry import TRAINERS
from hpsearch.trainers.script import Script
from hpsearch.workloads.base import Deployment, Instructions, Verdict
from hpsearch.workloads.pretrain.handover import Handover
from hpsearch.workloads.pretrain.view import TrainingView

_INDEX_FILE, _NODE_SCRIPT = "README.txt", "each_node.sh"
_EVIDENCE = {
    Source.MEASURED: "was timed on {engine}",
    Source.PROFILED: "was composed from slices that were timed on {engine}",
    Source.TRACED: "is predicted for {engine}, and nothing was timed",
    Source.PREDICTED: "is predicted for {engine}, and nothing was run",
}


@dataclass(frozen=True)
class _Export:
    trainer: str
    row: int | None
    remarks: list[str]
    script: Script | None = None
    doubts: Sequence[str] = ()  # about the ranking
    # Where the ranking is for another engine: a warning, and how to time this trainer. It is lazy, as it needs a plan.
    handover: Callable[[], tuple[str, Step | None]] | None = None

    @property
    def starts(self) -> bool:
        return self.script is not None and not self.script.refusal

    @property
    def index_lines(self) -> list[str]:
        return [*self.remarks, *([self.script.refusal] if self.script and self.script.refusal else [])]

    @property
    def files(self) -> dict[str, str]:
        if not self.script:
            return {}
        return {f"{self.trainer}.sh": self.script.text([*self.remarks, *self.doubts]), **self.script.files}


@dataclass(frozen=True)
class Launches:
    view: TrainingView
    deployment: Deployment
    verdict: Verdict
    plan: TrainingPlan

    def write(self, folder: ResultsFolder) -> Instructions:
        own = self.deployment.own_trainers
        exports = {trainer.key: self._export(trainer) for trainer in self.deployment.exported}
        usable = [
            export for export in exports.values() if export.starts and export.script and export.script.on_every_node
        ]
        main = exports[own[0].key] if own else min(usable, key=lambda export: export.row or 0, default=None)
        starters = self._production_scripts(main, folder) if main and main in usable else {}

        files = {name: text for export in exports.values() for name, text in export.files.items()}
        index = [f"{name}\n{script.remarks}" for name, script in starters.items()]
        index += ["\n".join([*[", ".join(one.files)] * bool(one.files), *one.index_lines]) for one in exports.values()]
        files |= {name: script.text for name, script in starters.items()} | {_INDEX_FILE: "\n\n".join(index) + "\n"}
        for name, text in files.items():
            write_atomically(folder.launch / name, text)
        folder.set_aside(path for path in folder.launch.iterdir() if path.name not in files and _is_ours(path))
        if not own:
            _show_files_of_others(exports, main, starters)
        warnings, timing = _warnings(main) if main and own else [], None
        if main and main.handover and not self.deployment.engine.is_users_command:  # which wraps their trainer
            caution, timing = main.handover()
            warnings.append(caution)
        return Instructions(self._launch(main, starters, folder), warnings, timing)

    def _launch(self, main: _Export | None, starters: dict[str, ProductionScript], folder: ResultsFolder) -> Step:
        if not (main and main.script and main.starts and main.row == 1):
            return Step(f"No launch file is ready to start the winner. {folder.launch / _INDEX_FILE} says why.")
        launch = folder.launch.absolute() if main.script.in_checkout else folder.launch  # then it is run from elsewhere
        command, passing = [str(launch / f"{main.trainer}.sh")], []
        if starters and (self.deployment.backends[0].is_remote or self.view.job.hardware.num_nodes > 1):
            name, script = next(iter(starters.items()))
            command = [*script.starter, str(launch / name)]
            passing = [f"{name} runs it on every node, and passes its own arguments on."]
        purpose = f"{main.trainer}.sh has the winner's settings for {TRAINERS[main.trainer].name}."
        return Step(" ".join([purpose, *main.script.usage.splitlines(), *passing]), shlex.join(command))

    def _export(self, trainer: Trainer) -> _Export:
        job, ranking, reasons = self.view.job, self.verdict.ranking, list[str]()
        is_chosen = any(own.key == trainer.key for own in self.deployment.own_trainers)
        # One that the user chose has passed the search, so what is left to refuse is the model, and its script says so.
        if (lack := trainer.job_refusal(job)) and not (is_chosen and lack == trainer.lacks_model(job.model)):
            return _Export(trainer.key, None, [f"No file for {trainer.name}: it {lack}."])
        is_ranked = trainer.key == self.deployment.engine.key  # the search obeyed its rules, and has judged its memory
        if not is_ranked and (unset := _unset_numerics(job, self.deployment.profile_of(trainer))):
            return _Export(trainer.key, None, [f"No file for {trainer.name}: hpsearch cannot set {unset} there."])
        handover = None if is_ranked else Handover(self.plan, self.deployment, trainer)
        for row, result in enumerate(ranking.ranked, 1):
            layout, reason = handover.launched(result.layout) if handover else (result.layout, None)
            if reason:
                reasons.append(reason)
                continue
            evidence = _EVIDENCE[ranking.source].format(engine=f"{self.deployment.engine.name}, on {job.hardware}")
            remarks = [
                f"For {trainer.title}: row {row}, {self.view.config_name(result.layout.name)}.",
                f"Its {figure(result.seconds)} s a step {evidence}.",
                *(handover.changes(result.layout, layout) if handover else ()),
                *(f"Row 1 is passed over: {reason}." for reason in reasons[:1]),
            ]
            caution = partial(handover.caution, layout) if handover else None
            return _Export(trainer.key, row, remarks, trainer.script(job, layout), self.verdict.doubts, caution)
        assert handover
        lack = f"No file for {trainer.name}, which can take no ranked row. Row 1: {reasons[0]}."
        return _Export(trainer.key, None, [lack, handover.how_to_search()])

    def _production_scripts(self, export: _Export, folder: ResultsFolder) -> dict[str, ProductionScript]:
        layout = self.verdict.ranking.ranked[(export.row or 1) - 1].layout
        directory = export.script.directory if export.script else None
        run = production_run(self.view, self.deployment, folder, layout, f"{export.trainer}.sh", directory)
        scripts = {backend.production_file: backend.production_script(run) for backend in self.deployment.backends}
        return {name: script for name, script in scripts.items() if name and script}


def production_run(
    view: TrainingView,
    deployment: Deployment,
    folder: ResultsFolder,
    layout: Layout,
    script: str,
    directory: Path | None,
) -> ProductionRun:
    return ProductionRun(
        hardware=view.job.hardware,
        script=script,
        launch=folder.launch.absolute(),
        config_name=view.config_name(layout.name),
        folder=folder.root.absolute(),
        needs=[directory] if directory and directory.exists() else [],
        time_limit=deployment.time_limit,
    )


def for_own_job(
    view: TrainingView, deployment: Deployment, folder: ResultsFolder, layout: Layout
) -> tuple[dict[str, str], Step | None]:
    """If the user's script does not start the nodes itself, returns files that do, and how to run them."""
    backend, trainer = deployment.backends[0], deployment.production or deployment.engine
    if backend.starts_own_scripts or not (deployment.own_job and deployment.own_job.has_command):
        return {}, None
    script = trainer.script(view.job, layout)
    starter = backend.production_script(
        production_run(view, deployment, folder, layout, _NODE_SCRIPT, script.directory)
    )
    assert starter and backend.production_file
    files = {_NODE_SCRIPT: script.text(), **script.files, backend.production_file: starter.text}
    command = shlex.join([*starter.starter, str(folder.launch / backend.production_file)])
    return files, Step("This starts your command on every node, with the winner's settings:", command)


def _unset_numerics(job: Job, profile: Profile) -> str:
    """The numerical settings that a trainer lacks. Without them, its file would not train as the user asked."""
    unset = [key for key, value in vars(job.numerics).items() if value and key not in profile.numerics]
    return " or ".join([*[f"precision={job.precision}"] * (job.precision not in profile.precisions), *unset])


def _is_ours(path: Path) -> bool:
    """Whether a training search may have written it."""
    trainers = {key: trainer for key, trainer in TRAINERS.items() if trainer.trains}
    others = [name for trainer in trainers.values() for name in trainer.other_files]
    return path.stem in trainers or path.name in (*others, *(backend.production_file for backend in BACKENDS.values()))


def _warnings(main: _Export) -> list[str]:
    """Returns the warnings about the launch file of the user's own trainer, and prints its notes."""
    if not main.script:
        return [" ".join(main.remarks)]
    for note in main.script.notes:
        say(note)
    other_row = [" ".join(main.remarks)] * (main.row != 1)
    return [*filter(None, [main.script.refusal]), *other_row, *main.script.warnings]


def _show_files_of_others(
    exports: dict[str, _Export], main: _Export | None, starters: dict[str, ProductionScript]
) -> None:
    rows = ", ".join(f"{name} (row {export.row})" for name, export in exports.items() if export.row)
    runs = "".join(f" {name} runs {main.trainer}." for name in starters if main)
    say(
        f"Launch files were written for these trainers: {rows or 'none'}.{runs} To search only the layouts that your "
        "trainer can run, name it with production.trainer."
    )
