"""The base for jobs whose settings may be in config files as well as in the command."""

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Self

from hpsearch.config.own_job.documents import Document, Verbatim
from hpsearch.config.own_job.reader import Asked, Reader, like, variables_for
from hpsearch.config.own_job.sources import Edits, File, Sources
from hpsearch.core.errors import InputError
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.log import Log
from hpsearch.models.transformer import Transformer, shape_of
from hpsearch.shell.edit import Syntax, options_in, with_options, with_word
from hpsearch.shell.launch import LaunchScript
from hpsearch.shell.resizing import on_nodes, with_variables
from hpsearch.shell.trace import Call
from hpsearch.shell.words import is_known, plain, text_of
from hpsearch.trainers.base import Run
from hpsearch.trainers.script import Script

_NEVER_EDITED = (".precision", ".objective", ".method", ".optimizer")


class FiledJob(Reader):
    syntax: ClassVar[Syntax]
    usual: ClassVar[Mapping[str, str]] = {}  # the trainer's defaults
    not_modelled: ClassVar[str]
    beside: ClassVar[Sequence[str]] = ()  # in a script, a new option goes after the first of these

    def __init__(self, sources: Sources, asked: Asked) -> None:
        super().__init__(sources.path, sources.script, asked)
        self.sources = replace(sources, usual=self.usual)
        self.read()
        values = self.sources.values
        settings = (f"{key} {values[key]}".removesuffix(" true") for key in self.sources.matching(self.not_modelled))
        self.name_what_is_not_modelled(list(settings))
        self._warn_of_typed_keys()
        unknown = (word for name, words in options_in(sources.words, sources.syntax)[1:] if not name for word in words)
        self.notes += [
            f"{text_of(word)} cannot be known without running {self.path}, and is assumed to add nothing."
            for word in unknown
            if not (is_known(word) or text_of(word).endswith(".py"))
        ]

    def _warn_of_typed_keys(self) -> None:
        config = self.asked.settings.search_config
        for key in (key for key in self.keys if key in self.asked.typed and key.endswith(_NEVER_EDITED)):
            section, name = key.split(".")[1:]
            if (typed := getattr(getattr(config, section), name)) != self.keys[key]:
                self.notes.append(
                    f"Warning: the search is for {name}={typed}, but {self.path} was read as {self.keys[key]}, and "
                    "hpsearch does not edit that setting. Row 1 holds only if you change it in your job too."
                )

    @classmethod
    def of_script(cls, script: LaunchScript, asked: Asked) -> Self:
        return cls(cls.with_config(Sources(script.path, script, script.command, cls.syntax)), asked)

    @classmethod
    def of_config(cls, document: Document, asked: Asked) -> Self:
        words, file = cls.command_for(document), File(document, "", str(document.path))
        return cls(Sources(document.path, None, list(map(plain, words)), cls.syntax, (file,)), asked)

    @classmethod
    @abstractmethod
    def with_config(cls, sources: Sources) -> Sources:
        """Returns the sources with the config file that the command names, if it names one."""

    @classmethod
    def command_for(cls, document: Document) -> list[str]:
        """Returns the command that starts a config file which comes without a script."""
        return []

    @abstractmethod
    def read(self) -> None:
        """Sets the job's keys, recipe and model shape."""

    @property
    @abstractmethod
    def length(self) -> int | None: ...

    @abstractmethod
    def settings_for(self, run: Run) -> Mapping[str, object]:
        """Returns the settings for a run, by key. None means that the key must not be written."""

    def read_shape(self) -> Transformer | None:
        return None

    @property
    def texts(self) -> dict[Path, str]:
        texts = {self.path: self.script.text} if self.script else {}
        return texts | {file.document.path: file.document.text for file in self.sources.files}

    @property
    def known_words(self) -> list[str]:
        """The words of the command, without the options whose values are known only at run time."""
        words = self.sources.words
        groups = (group for _, group in options_in(words, self.sources.syntax) if not all(map(is_known, group)))
        lost = {id(word[0]) for group in groups for word in group if not text_of(word).endswith(".py")}
        return [text_of(word) for word in words if not word or id(word[0]) not in lost]

    def run_in(self, log: Log, job: Job) -> tuple[Job, Layout]:
        other, gpus = copy(self), log.world_size or self.own_gpus(job.hardware)
        other.sources, other.gpus = replace(self.sources, overlay={**self.sources.overlay, **self.logged(log)}), gpus
        shape = (other.read_shape() or shape_of(job.model)).with_length(other.length or job.model.seq_length)
        ran = like(job, shape, gpus, other.global_batch(gpus))
        return ran, other.layout(ran)

    def logged(self, log: Log) -> Mapping[str, str]:
        return log.options

    def edits(self, run: Run, more: Mapping[str, object], folder: Path | None) -> Edits:
        extras = {
            self.sources.in_full(name.replace("-", "_")): Verbatim(value) for name, value in run.extra_options.items()
        }
        for key, text in self.sources.values.items():
            if match := re.fullmatch(r"\{([\w.-]+)\}", text):
                extras |= {key: Verbatim(run.extras[match[1]])} if match[1] in run.extras else {}
        changes = self.sources.differing({**self.settings_for(run), **extras, **more})
        copy_of = (lambda path: folder.absolute() / self.name_in_a_folder(path)) if folder else None
        return self.sources.edits(changes, copy_of, in_files=self.edits_files)

    @property
    def edits_files(self) -> bool:
        return True

    def edited(self, run: Run, launch: Script, folder: Path | None) -> dict[Path, str]:
        edits, hardware, syntax = self.edits(run, {}, folder), run.job.hardware, self.sources.syntax
        if not self.script:
            return edits.files
        script = replace(self.script, nodes=hardware.num_nodes)
        if (self.nodes, self.gpus) != (hardware.num_nodes, hardware.world_size):
            script = on_nodes(self.script, self.nodes, hardware.num_nodes, hardware.gpus_per_node)

        def read(text: str) -> Call:
            return replace(script, text=text).call

        text = with_options(script.text, read, edits.options, self.beside, syntax)
        for old, new in edits.renamed.items():
            text = with_word(text, read, old, new, syntax)
        return {
            self.path: with_variables(replace(script, text=text), variables_for(script, launch)).text,
            **edits.files,
        }

    def refuse(self, key: str, cause: str) -> InputError:
        return InputError(f"{self.sources.place_of(key)}: {cause}.")
