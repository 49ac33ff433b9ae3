"""Turns a Trainer job into a trial, which reads the user's model and data but writes only to its own folder."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from hpsearch.config.own_job.sources import Edits, Sources
from hpsearch.shell.edit import Syntax
from hpsearch.shell.words import text_of
from hpsearch.trainers.huggingface.own_command import TRIAL_STEPS
from hpsearch.trainers.merging import Command, merge_options, option_texts, split_command

_TRACKERS = "wandb|mlflow|comet|swanlab|trackio|tensorboard"
_DROPPED = (
    r"(eval|evaluation|save|logging)_strategy|eval_(steps|delay|on_start)|(evals|saves)_per_epoch|do_(.*eval|predict)"
    r"|save_(steps|total_limit|first_step)|dynamic_checkpoint\..*|(auto_)?resume.*|load_best_model_at_end"
    rf"|early_stopping_.*|push_.*|hub_(?!token).*|use_({_TRACKERS}|ray)|({_TRACKERS})_.*|run_name|disable_tqdm"
)
_WRITTEN_TO = r"(.*_)?(save|output|final|ckpt|checkpoint|log|logging)(_.*)?_(dir|path|folder)"
_MONITORS = rf"deepspeed\.({_TRACKERS}|csv_monitor)\.enabled"


def settings(sources: Sources, folder: Path) -> dict[str, object]:
    """Returns a trial's settings. An output folder is redirected and not dropped, since a script may require it."""
    return {
        **{key: None for key in sources.values if re.fullmatch(_DROPPED, key)},
        **{key: str(folder / key) for key in sources.values if re.fullmatch(_WRITTEN_TO, key)},
        **dict.fromkeys(sources.matching(_MONITORS), False),
        "output_dir": str(folder / "outputs"),
        "max_steps": TRIAL_STEPS,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }


def lacks_program(sources: Sources, command: Sequence[str], replaced: Collection[str], is_remote: bool) -> str | None:
    """Returns why a trial cannot start. The launcher's options are rewritten, so their values need not be known."""
    program, texts = split_command(command).program, list(map(text_of, sources.words))
    own = option_texts(tuple(texts[texts.index(program[-1]) if program[-1] in texts else 0 :]))
    for key in (name.replace("-", "_") for name in own):
        if key not in replaced and (word := sources.unknown(key)):
            return f"{key} has {text_of(word)}, which is known only when {sources.path} runs"
    return f"{program[0]} is not here" if program[0] != "-m" and not (is_remote or sources.find(program[0])) else None


def edited_command(words: Sequence[str], edits: Edits, syntax: Syntax) -> Command:
    def renamed(word: str) -> str:
        name, _, value = word.partition("=")
        return edits.renamed.get(word) or (f"{name}={edits.renamed[value]}" if value in edits.renamed else word)

    def changes_of(names: Collection[str]) -> dict[str, list[str] | None]:
        return {name.replace("-", "_"): edits.options[name] for name in edits.options if name in names}

    command = split_command(list(map(renamed, words)))
    of_launcher, of_program = (option_texts(part).keys() for part in (command.starter_options, command.arguments))
    changes = changes_of(edits.options.keys() - (of_launcher - of_program))
    if syntax.has_overrides:
        arguments = [word for word in command.arguments if word.partition("=")[0] not in changes]
        arguments += [f"{key}={values[0]}" for key, values in changes.items() if values]
    else:
        arguments = merge_options(command.arguments, changes)
    launcher = merge_options(command.starter_options, changes_of(of_launcher))
    return replace(command, starter_options=tuple(launcher), arguments=tuple(arguments))
