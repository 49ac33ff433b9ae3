"""The job that a user already runs, as it was read from their launch script, their config file or its log."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

from hpsearch.core.hardware import Hardware
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.log import Log
from hpsearch.core.recipe import Recipe
from hpsearch.models.transformer import Transformer
from hpsearch.shell.launch import LaunchScript
from hpsearch.trainers.base import Run, Trainer
from hpsearch.trainers.registry import trainer_of
from hpsearch.trainers.script import Script


class OwnJob(ABC):
    """The user's job. config/own_job/ has a subclass for each trainer."""

    path: Path
    script: LaunchScript | None  # the file at `path`, or None if that is a config or a log
    logs: tuple[Log, ...]
    keys: dict[str, object]  # the config keys that the job implies
    notes: list[str]
    recipe: Recipe  # holds the job's command in a form that a trial can run
    shape: Transformer | None = None  # None if a config key names the model
    # False if a layout only approximates the job, so that its peak memory cannot calibrate predictions.
    is_described = True
    has_even_samples = True
    has_command = True  # false if the recipe's command only carries settings, and cannot be run
    names_its_files = True  # false if edited copies of its files would not be read

    @property
    def has_file(self) -> bool:
        return all(log.path != self.path for log in self.logs)

    @property
    @abstractmethod
    def texts(self) -> dict[Path, str]:
        """The text of each of the job's files. If there is only a log, it is the job that the log shows."""

    def trainer(self, recipe: Recipe) -> Trainer:
        return trainer_of(recipe)

    @abstractmethod
    def own_gpus(self, hardware: Hardware) -> int:
        """Returns the GPUs that the job has as it is written. `hardware` gives the sizes that it does not state."""

    @abstractmethod
    def notes_on(self, hardware: Hardware) -> Iterator[str]:
        """Yields warnings if the job is written for other hardware than the search is for."""

    @abstractmethod
    def global_batch(self, gpus: int) -> int: ...

    @abstractmethod
    def layout(self, job: Job) -> Layout: ...

    @abstractmethod
    def run_in(self, log: Log, job: Job) -> tuple[Job, Layout]:
        """Returns the job and layout that a log ran: this job's GPU type, with the log's model, batch and GPU count."""

    @abstractmethod
    def edited(self, run: Run, launch: Script, folder: Path | None) -> dict[Path, str]:
        """Returns the files that must change for the job to run what `launch` runs.

        If `folder` is given, the edited files refer to each other's copies in it. Raises InputError if an edit is
        unsafe.
        """

    @abstractmethod
    def checkpoint_warnings(self, before: Layout, after: Layout) -> list[str]: ...

    def warnings(self, before: Layout, run: Run) -> list[str]:
        """Returns warnings about changing from the layout `before` to the run's layout."""
        return self.checkpoint_warnings(before, run.layout)

    def name_in_a_folder(self, path: Path) -> str:
        """Returns a unique name for a file's copy, since two of the job's files may have the same name."""
        first = next(one for one in self.texts if one.name == path.name)
        return path.name if path == first else f"{list(self.texts).index(path)}_{path.name}"
