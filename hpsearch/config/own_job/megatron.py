"""Reads a Megatron-LM launch script, or its log."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from hpsearch.config.huggingface import read_known
from hpsearch.config.own_job.reader import TRAIN, Asked, Reader, cannot_be_known, like, variables_for
from hpsearch.config.settings import TrainSettings
from hpsearch.config.vocabulary import vocabulary_size
from hpsearch.core.errors import InputError
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.limits import MOST_PREDICTION_LAYERS
from hpsearch.core.log import Log
from hpsearch.core.recipe import Recipe
from hpsearch.models.config_json import ConfigJson
from hpsearch.models.llama import LlamaLike
from hpsearch.models.sparse import Sparse
from hpsearch.models.transformer import Transformer, shape_of
from hpsearch.shell.edit import options_in, with_options
from hpsearch.shell.launch import LaunchScript
from hpsearch.shell.resizing import on_nodes, with_variables
from hpsearch.shell.words import Word, is_known, meaning, text_of
from hpsearch.trainers.base import OwnSettings, Run
from hpsearch.trainers.mcore.own import own_settings
from hpsearch.trainers.megatron import log as megatron_log
from hpsearch.trainers.megatron import reading, speedups
from hpsearch.trainers.megatron.options import Options
from hpsearch.trainers.megatron.program import OWN_SCRIPT
from hpsearch.trainers.megatron.trial import is_left_out_of_trials
from hpsearch.trainers.merging import merge_options, option_texts, options_of, split_command
from hpsearch.trainers.script import FURTHER_ARGUMENTS, Script

_BESIDE = ("pipeline-model-parallel-size", "tensor-model-parallel-size", "micro-batch-size")
_ONLY_MEGATRON_HAS = {"--micro-batch-size", "--num-attention-heads", "--tensor-model-parallel-size", "--seq-length"}
_KEYS = {
    **{name: name.replace("-", "_") for name in ("num-layers", "hidden-size", "ffn-hidden-size", "num-experts")},
    **{name: name.replace("-", "_") for name in ("seq-length", "global-batch-size", "vocab-size")},
    **{"num-attention-heads": "num_heads", "num-query-groups": "num_kv_heads", "max-position-embeddings": "seq_length"},
}
_TOKENIZER = re.compile(r"tokenizer-.*|vocab-file|merge-file")
_OF_THE_DATA = re.compile(r"mock-data|split|num-workers|no-load-.*|no-mmap-bin-files|no-create-attention-mask-.*")
_TAKES_A_VALUE = re.compile(
    r".*-(path|dir|file|size|type|model|iters|samples|layers|heads|length|name)|save|load|(min-)?lr"
)


class MegatronJob(Reader):
    name, log_start = "Megatron-LM", megatron_log.START

    def __init__(self, script: LaunchScript, asked: Asked) -> None:
        super().__init__(script.path, script if asked.settings.from_job else None, asked)
        self._script, where = script, f"{script.path}, line {script.line_of(script.call.at)}"
        if any(text.startswith("--deepspeed") for text in script.call.texts):
            raise InputError(
                f"{where}: Megatron-DeepSpeed is not supported by from_job, since its flags differ from those of "
                "current Megatron-LM. Search it with engine=command."
            )
        command, self._options = _command(script, self.logs, asked.train, self.notes)
        setup = self.read_cluster(*script.nodes_and_gpus, must_know=True)
        self.recipe, self.keys["engine"] = Recipe(trainer="megatron", command=command, setup=setup), "megatron"
        try:
            self.shape = shape_in(self._options, self)
            self.imply(TRAIN, **keys_of_the_run(self._options, self.global_batch(self.gpus or 1)))
        except InputError as error:
            raise InputError(f"{where}: {str(error).rstrip('.')}.") from None
        self.name_what_is_not_modelled(reading.not_modelled(self._options))

    @classmethod
    def starts(cls, command: Sequence[str]) -> bool:
        flags = {text.partition("=")[0] for text in command}
        return any(text.endswith(".py") for text in command) and bool(flags & _ONLY_MEGATRON_HAS)

    @classmethod
    def of_script(cls, script: LaunchScript, asked: Asked) -> Self:
        return cls(script, asked)

    @classmethod
    def of_log(cls, log: Log, asked: Asked) -> Self:
        program = "pretrain_gpt.py" if asked.settings.engine.path else OWN_SCRIPT
        lines = (f"    --{name} {shlex.join(value.split())}".rstrip() for name, value in log.options.items())
        text = " \\\n".join([f"torchrun {program}", *lines]) + "\n"
        return cls(LaunchScript(text, log.path, lambda call: True), asked)

    @classmethod
    def read_log(cls, path: Path, lines: list[str]) -> Log:
        return megatron_log.read_log(path, lines)

    @property
    def texts(self) -> dict[Path, str]:
        return {self.path: self._script.text}

    def global_batch(self, gpus: int) -> int:
        return reading.global_batch(self._options, gpus)

    def layout(self, job: Job) -> Layout:
        return layout_in(self._options, job)

    def run_in(self, log: Log, job: Job) -> tuple[Job, Layout]:
        options, gpus, shape = log.options, log.world_size or 1, shape_of(job.model)
        if self.shape:
            shape = _built(options, log.vocab_size or self.shape.vocab_size, log.path)
        ran = like(
            job, shape.with_length(reading.number(options, "seq-length")), gpus, reading.global_batch(options, gpus)
        )
        ran = replace(ran, precision=_tuned(options, job).precision or reading.precision(options))
        return ran, layout_in(options, ran)

    def edited(self, run: Run, launch: Script, folder: Path | None) -> dict[Path, str]:
        hardware, own_nodes = run.job.hardware, self.nodes if self.script else None  # a log does not show its launcher
        script = on_nodes(self._script, own_nodes, hardware.num_nodes, hardware.gpus_per_node)
        theirs = dict(option_texts(split_command(self.recipe.command).arguments))
        for name, words in options_in(script.call.words):  # a value may depend on the number of nodes
            if name in theirs and all(map(is_known, words)):
                theirs[name] = " ".join(map(text_of, words[1:]))
        ours = split_command([word for word in launch.words if word is not FURTHER_ARGUMENTS]).arguments
        text = with_options(script.text, lambda text: replace(script, text=text).call, _changes(theirs, ours), _BESIDE)
        return {self.path: with_variables(replace(script, text=text), variables_for(script, launch)).text}

    def checkpoint_warnings(self, before: Layout, after: Layout) -> list[str]:
        return reading.checkpoint_warnings(self._options, before, after)


def shape_in(options: Options, reader: Reader) -> Transformer | None:
    if reader.asked.names_model:
        return None
    train = reader.asked.train
    return _built(options, train.vocab_size or _vocabulary(options, reader.logs, train), reader.path)


def layout_in(options: Options, job: Job) -> Layout:
    return reading.layout_of(job, options, _tuned(options, job).knobs)


def _built(options: Options, vocab_size: int, path: Path) -> Transformer:
    shape = read_known(ConfigJson(reading.model_config(options, vocab_size), f"The model of {path}"))
    # Megatron gives any decoder these two, which its family's config.json may have no way to state.
    shared = reading.number(options, "moe-shared-expert-intermediate-size", 0)
    if isinstance(shape, Sparse) and shape.shared_width != shared:
        shape = replace(shape, shared_ffn_size=shared)
    further = reading.number(options, "mtp-num-layers", 0)
    if further > MOST_PREDICTION_LAYERS:
        raise InputError(f"--mtp-num-layers must be at most {MOST_PREDICTION_LAYERS}, and is {further}")
    return replace(shape, mtp_layers=further) if isinstance(shape, LlamaLike) else shape


def _tuned(options: Options, job: Job) -> OwnSettings:
    return own_settings(job, Recipe(trainer="megatron"), speedups.as_settings(options))


def _changes(before: Mapping[str, str], ours: Sequence[str]) -> Mapping[str, Sequence[str] | None]:
    after = option_texts(tuple(ours))
    usual = reading.implied(before) | {"expert-tensor-parallel-size": after.get("tensor-model-parallel-size", "1")}
    values = {name: words[1:] for name, words in options_of(ours)}
    changed = {name: values[name] for name, text in after.items() if text != before.get(name, usual.get(name))}
    return changed | dict.fromkeys(name for name in before if name not in after)


def _command(
    script: LaunchScript, logs: Sequence[Log], train: TrainSettings, notes: list[str]
) -> tuple[tuple[str, ...], dict[str, str]]:
    """Returns the command in a form that a trial can run, and its options.

    A value that is known only at run time comes from a key or from the log.
    """
    words = script.command
    at = next(at for at, word in enumerate(words) if text_of(word).endswith(".py"))
    for word in (words[0], words[at]):
        if not is_known(word):
            raise cannot_be_known(script, word, "the command")
    starter = [one for _, option in options_in(words[:at]) if all(map(is_known, option)) for one in option]
    kept, unknown = list[str](), dict[str, str]()
    for name, option in options_in(words[at + 1 :]):
        texts, vague = [text_of(word) for word in option], next((word for word in option if not is_known(word)), None)
        stated = getattr(train, _KEYS[name]) if name in _KEYS else None
        if not vague:
            kept += texts
        elif value := stated or next((log.options[name] for log in logs if log.options.get(name)), None):
            kept += [texts[0], *str(value).split()]
        elif is_left_out_of_trials(name) or _TOKENIZER.fullmatch(name):
            unknown[name] = " ".join(texts[1:])
        elif _TAKES_A_VALUE.fullmatch(name) or name in _KEYS or vague[0].is_known or _may_matter(vague):
            ways = [
                *[f"set {_KEYS.get(name)}"] * (name in _KEYS),
                *["add from_log"] * bool(name and not _may_matter(vague)),
            ]
            raise cannot_be_known(script, vague, f"--{name}" if name else "an argument", ways)
        else:
            kept += texts[: option.index(vague)]
            notes.append(
                f"{text_of(vague)} cannot be known without running {script.path}, and is assumed to add nothing."
            )
    options = {**option_texts(tuple(kept)), **unknown}
    if any(map(_TOKENIZER.fullmatch, unknown)):  # a trial's mock data need no tokenizer
        kept = merge_options(kept, {}, _TOKENIZER.pattern)
    command = (*map(text_of, starter), text_of(words[at]), *kept)
    try:
        split_command(command)
    except InputError:
        line = script.line_of(script.call.at)
        raise InputError(
            f"{script.path}, line {line}: from_job supports only srun and torchrun as launchers."
        ) from None
    return command, options


def _may_matter(word: Word) -> bool:
    """Returns whether any argument that an unknown word may stand for would reach a trial."""
    names = re.findall(r"(?<![\w-])--([\w-]+)", meaning(word))
    return not all(
        is_left_out_of_trials(name) or _TOKENIZER.fullmatch(name) or _OF_THE_DATA.fullmatch(name) for name in names
    )


def keys_of_the_run(options: Mapping[str, str], batch: int) -> dict[str, object]:
    length = reading.number(options, "seq-length")
    counts = (options.get(name, "") for name in ("train-samples", "train-iters"))
    samples = next((int(count) * each for count, each in zip(counts, (1, batch), strict=True) if count.isdecimal()), 0)
    keys = {
        "seq_length": length,
        "precision": None if options.keys() & {"fp8-format", "fp4-format"} else reading.precision(options),
        "num_tokens_in_b": samples * length / 1e9,
    }
    return {key: value for key, value in keys.items() if value}


def _vocabulary(options: Mapping[str, str], logs: Sequence[Log], train: TrainSettings) -> int:
    if train.vocab_file:
        return vocabulary_size(f"{TRAIN}vocab_file", train.vocab_file)
    if size := next((log.vocab_size for log in logs if log.vocab_size), None) or reading.vocabulary(options):
        return size
    tokenizer = options.get("vocab-file") or options.get("tokenizer-model") or ""
    if tokenizer and os.path.exists(tokenizer) and not tokenizer.endswith(".model"):  # noqa: PTH110 (it takes any text)
        return vocabulary_size("its tokenizer", tokenizer)
    if tokenizer and options.get("tokenizer-type") == "HuggingFaceTokenizer":
        with suppress(InputError):  # the hub may be out of reach, or the path may exist only on the nodes
            return vocabulary_size("its tokenizer", tokenizer)
    lack = f"its tokenizer, {tokenizer}, cannot be read here" if tokenizer else "it names no tokenizer"
    raise InputError(f"{lack}, so the size of its vocabulary is unknown. Give hpsearch vocab_size=N, or add from_log")
