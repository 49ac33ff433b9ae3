"""Stores finished trials in an Optuna journal, with one study for each fingerprint."""

import os
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import IntDistribution
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState
from pydantic import TypeAdapter

from hpsearch.core.errors import InputError
from hpsearch.core.files import writing
from hpsearch.core.identity import fingerprint
from hpsearch.core.knobs import SEARCHED
from hpsearch.core.trial import Status, Trial
from hpsearch.search.identity import Upgrade, as_stored, differences

FORMAT_VERSION = 1
STORE_FILE = "trials.journal"
_ANY_SIZE = IntDistribution(0, 2**31)
_TRIAL = TypeAdapter(Trial)


class Store:
    """The trials of one search. The caller must hold the folder's lock."""

    def __init__(self, folder: Path, identity: dict[str, Any], *, upgrade: Upgrade | None = None) -> None:
        """If this identity has no trials, those from before an `upgrade` are used."""
        self.was_torn = _set_aside_torn_record(folder / STORE_FILE)
        storage = _opened(folder / STORE_FILE)
        studies = {study.study_name: study for study in storage.get_all_studies()}
        used = (name for name in studies if optuna.load_study(storage=storage, study_name=name).get_trials(False))
        self._identities = [studies[name].user_attrs["identity"] for name in used]
        identity = as_stored(identity, self._identities, upgrade) if upgrade else identity
        self.identity, name = identity, fingerprint(identity)
        self._study = (optuna.load_study if name in studies else optuna.create_study)(storage=storage, study_name=name)
        for key, value in {"format_version": FORMAT_VERSION, "identity": identity}.items():
            if key not in self._study.user_attrs:
                self._study.set_user_attr(key, value)

    def nearest_differs_in(self) -> str:
        """The keys in which this search differs from the most similar search that has stored trials."""
        found = sorted((differences(self.identity, other) for other in self._identities), key=len)
        return ", ".join(found[0]) if found else ""

    def trials(self) -> list[Trial]:
        return _trials_of(self._study)

    def add(self, trial: Trial) -> None:
        """Writes the whole trial as one record, so that a killed process stores all of it or nothing."""
        timed = trial.outcome.status is Status.OK and trial.outcome.step_time is not None
        self._study.add_trial(
            optuna.trial.create_trial(
                state=TrialState.COMPLETE if timed else TrialState.FAIL,
                value=trial.outcome.step_time if timed else None,
                params={knob.name: knob.value_in(trial.layout) for knob in SEARCHED},
                distributions={knob.name: _ANY_SIZE for knob in SEARCHED},
                user_attrs={"trial": _TRIAL.dump_python(trial, mode="json")},
            )
        )


def stored_searches(path: Path) -> list[tuple[dict[str, Any], list[Trial]]]:
    """The identity and trials of each stored search. Nothing is written, so no lock is needed."""
    storage = _opened(path)
    studies = (optuna.load_study(storage=storage, study_name=one.study_name) for one in storage.get_all_studies())
    return [(study.user_attrs["identity"], trials) for study in studies if (trials := _trials_of(study))]


def _trials_of(study: optuna.Study) -> list[Trial]:
    return [_TRIAL.validate_python(stored.user_attrs["trial"]) for stored in study.get_trials(deepcopy=False)]


def _opened(path: Path) -> JournalStorage:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        storage = JournalStorage(_Journal(str(path), lock_obj=_FolderIsLocked()))
    except (ValueError, KeyError, TypeError, AssertionError) as error:
        raise InputError(f"{path} is damaged ({error}). Move or delete it to start the search again.") from None
    for study in storage.get_all_studies():
        if (version := study.user_attrs.get("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
            raise InputError(
                f"{path} has format {version}, which needs a newer hpsearch than this one. Upgrade hpsearch, or use "
                "another results folder."
            )
    return storage


class _Journal(JournalFileBackend):
    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with writing(Path(self._file_path)):
            super().append_logs(logs)


class _FolderIsLocked(optuna.storages.journal._file.BaseJournalFileLock):
    """A lock that does nothing. Optuna's own lock file would outlive a killed process and block the next run."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


def _set_aside_torn_record(path: Path) -> bool:
    """Sets aside a partial last line, left by a kill or a full disk, so that it cannot corrupt the next record."""
    content = path.read_bytes() if path.exists() else b""
    whole = content.rfind(b"\n") + 1
    if torn := content[whole:]:
        with writing(kept := path.with_suffix(".torn")), kept.open("ab") as fragments:
            fragments.write(torn + b"\n")
        os.truncate(path, whole)
    return bool(torn)
