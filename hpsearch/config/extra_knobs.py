"""Reads the key `extra_knobs`, and decides how each knob is passed to a trainer."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from hpsearch.config.validation import validated
from hpsearch.core.errors import InputError
from hpsearch.core.extra_knobs import ExtraKnob, is_variable, variables_of
from hpsearch.core.fields import Choices
from hpsearch.core.job import Job
from hpsearch.core.knobs import KNOBS
from hpsearch.core.layout import Layout
from hpsearch.core.recipe import Recipe
from hpsearch.core.secrets import is_secret, refuse_secrets
from hpsearch.trainers.base import Trainer
from hpsearch.trainers.own_job import OwnJob
from hpsearch.trainers.placeholders import values_of
from hpsearch.workloads.pretrain.view import OWN_COLUMNS

_TRIAL_PLACEHOLDERS = ("node_rank", "master_addr", "master_port", "python", "trial", "max_steps", "log_dir")
_RESERVED_OPTIONS = re.compile(
    r"(?<!eval_)batch_size$|accumulation_steps$|(seq|sequence|cutoff|max)_len(gth)?$|block_size$|num_layers$|hidden_size$"
    r"|parallel_(size|degree)$|checkpointing$|^recompute_|\bstage$|^(save|load|output_dir|max_steps|train_iters)$"
)
_MOST_VALUES = 100


def read_extra_knobs(
    stated: Mapping[str, object], job: Job, engine: Trainer, own: OwnJob | None
) -> tuple[ExtraKnob, ...]:
    taken = {
        *values_of(job, Layout(stage_layers=(1,))),
        *_TRIAL_PLACEHOLDERS,
        *OWN_COLUMNS,
        *(one.short for one in KNOBS.values()),
    }
    taken, knobs = set(variables_of(dict.fromkeys(map(str.lower, taken), ""))), []
    words = [*engine.recipe.command, *(own.texts.values() if own else ())]
    for name, listed in _flattened(stated):
        key = f"extra_knobs.{name}"
        values: tuple[str, ...] = validated(dict[str, Choices], {key: listed})[key]
        variable = next(iter(variables_of({name: ""})))
        if not re.fullmatch(r"[A-Za-z_][\w.-]{0,63}", name, re.ASCII) or variable in taken or is_secret(name):
            raise InputError(
                f"{key} is not allowed: its name must be a plain word, and none that hpsearch uses itself."
            )
        if not 0 < len(values) <= _MOST_VALUES:
            raise InputError(f"{key} is not allowed: it must list 1 to {_MOST_VALUES} values, as in {key}=[a,b].")
        if engine.runs_our_code and not is_variable(name):
            raise InputError(
                f"{key} is not allowed with engine={engine.key}, whose trials run no command of yours. "
                "With this engine, an extra knob must be an environment variable, in capitals."
            )
        refuse_secrets(key, values, {})
        taken.add(variable)
        has_place = _has_placeholder(words, name)
        is_option = not (has_place or is_variable(name) or engine.is_users_command)
        if is_option and _RESERVED_OPTIONS.search(name.replace("-", "_")):
            raise InputError(
                f"{key} is not allowed: it is a part of the layout, or sets how much work a step does or where "
                "checkpoints are saved. To narrow a search, list the layout's own keys, as in mbs=[1,2]."
            )
        first = None if own and not has_place else values[0]
        knobs.append(ExtraKnob(name=name, values=values, first=first, is_option=is_option))
    return tuple(knobs)


def with_extra_knobs(
    engine: Trainer, production: Trainer | None, knobs: tuple[ExtraKnob, ...]
) -> tuple[Trainer, Trainer | None]:
    told = engine.with_recipe(extra_knobs=knobs)
    if production is None or production is engine:
        return told, production and told
    return told, replace(production, recipe=for_another_trainer(production.recipe, knobs))


def for_another_trainer(recipe: Recipe, knobs: Sequence[ExtraKnob]) -> Recipe:
    """Keeps only environment variables and placeholders, since another trainer lacks the engine's options."""
    known = (knob for knob in knobs if is_variable(knob.name) or _has_placeholder(recipe.command, knob.name))
    return replace(recipe, extra_knobs=tuple(replace(knob, is_option=False) for knob in known))


def _has_placeholder(texts: Sequence[str], name: str) -> bool:
    return any(re.search(rf"(?<!\$)\{{{re.escape(name)}\}}", text) for text in texts)


def _flattened(stated: Mapping[str, object], section: str = "") -> Iterator[tuple[str, object]]:
    """Joins nested keys again, since an option's name may contain dots."""
    for name, value in stated.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{section}{name}.")
        elif value is not None:
            yield f"{section}{name}", value
