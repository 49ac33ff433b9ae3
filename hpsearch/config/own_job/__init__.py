"""Reads from_job and from_log: finds which trainer a script, config file or log is for, and calls its reader."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from hpsearch.config.files import LARGEST_CONFIG, decoded, notes_on_encoding
from hpsearch.config.own_job.bridge import BridgeJob
from hpsearch.config.own_job.documents import SUFFIXES, read_document
from hpsearch.config.own_job.megatron import MegatronJob
from hpsearch.config.own_job.nemo import NemoJob
from hpsearch.config.own_job.reader import Asked, Reader
from hpsearch.config.own_job.torchtitan import TorchtitanJob
from hpsearch.config.own_job.tuning.axolotl import AxolotlJob
from hpsearch.config.own_job.tuning.llama_factory import LlamaFactoryJob
from hpsearch.config.own_job.tuning.trainer import TrainerJob
from hpsearch.config.own_job.tuning.trl import TrlJob
from hpsearch.config.settings import Settings
from hpsearch.core.errors import InputError
from hpsearch.shell.launch import LaunchScript
from hpsearch.shell.trace import Call
from hpsearch.trainers.own_job import OwnJob

# The first reader that recognises a file reads it.
_READERS = (MegatronJob, TorchtitanJob, BridgeJob, NemoJob, AxolotlJob, LlamaFactoryJob, TrlJob, TrainerJob)


def read_own_job(settings: Settings, typed: Collection[str]) -> OwnJob:
    """Reads the user's job. `typed` holds the keys that were given on the command line, which override the job's."""
    logs = {(path := Path(str(name)).expanduser()): _lines_of(path) for name in settings.from_log}
    asked = Asked(settings, typed, logs)
    if not settings.from_job:
        return _of_a_log(asked)
    path = settings.from_job.expanduser()
    own = _of_a_config(path, asked) if path.suffix.lower() in SUFFIXES else _of_a_script(path, asked)
    own.notes += [
        note for one, text in own.texts.items() if not text.isascii() for note in notes_on_encoding(one, "it is")
    ]
    return own


def _of_a_script(path: Path, asked: Asked) -> Reader:
    def reader_of(call: Call) -> type[Reader] | None:
        return next((reader for reader in _READERS if reader.starts(call.texts)), None)

    text = decoded(path, LARGEST_CONFIG).replace("\r\n", "\n")
    script = LaunchScript(text, path, lambda call: reader_of(call) is not None, asked.nodes)
    reader = reader_of(script.call)
    assert reader
    return reader.of_script(replace(script, is_trainer=lambda call: reader.starts(call.texts)), asked)


def _of_a_config(path: Path, asked: Asked) -> Reader:
    document = read_document(path)
    if reader := next((reader for reader in _READERS if reader.knows(document.values.keys())), None):
        return reader.of_config(document, asked)
    known = "Megatron-Bridge, NeMo, torchtitan, Axolotl, LLaMA-Factory or TRL"
    raise InputError(
        f"{path} is not a config of {known}. If it is DeepSpeed's or Accelerate's, "
        "give the script or config that names it."
    )


def _of_a_log(asked: Asked) -> Reader:
    path, lines = next(iter(asked.logs.items()))
    for reader in _READERS:
        if reader.log_start and any(reader.log_start in line for line in lines):
            return reader.of_log(reader.read_log(path, lines), asked)
    raise InputError(
        f"from_log={path} is not the whole log of a run of Megatron-LM or torchtitan, and only those logs describe "
        "their job. Add from_job with your script or config."
    )


def _lines_of(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError as error:
        raise InputError(f"from_log={path} cannot be read: {error.strerror}.") from None
