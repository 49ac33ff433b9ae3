"""Decides which trainer the trials time, and which one runs in production."""

from dataclasses import replace
from pathlib import Path

from hpsearch.backends.base import Backend
from hpsearch.config.arguments import Given
from hpsearch.config.files import CONF, LARGEST_CONFIG, decoded, notes_on_encoding, read_yaml
from hpsearch.config.settings import EngineSettings, Settings
from hpsearch.config.source import usual_choices
from hpsearch.config.validation import unknown_choice
from hpsearch.config.versions import refuse_versions, with_version
from hpsearch.core.cluster import Cluster
from hpsearch.core.errors import InputError
from hpsearch.core.knobs import KNOBS
from hpsearch.core.model import Model
from hpsearch.core.recipe import LogFormat, Recipe
from hpsearch.core.secrets import refuse_secrets
from hpsearch.trainers.base import Trainer
from hpsearch.trainers.merging import option_values, split_command
from hpsearch.trainers.registry import PRODUCTION_TRAINERS, TRAINERS, trainer_of

COMMAND_KNOBS = (*KNOBS, "stage_layers", "sequence_parallel")
_CHOOSE_A_MODEL = ("search_config", "model_size_in_b", "num_layers", "hidden_size")
_SHORT_NAMES = {knob.short: knob.name for knob in KNOBS.values()}


def resolve_trainers(settings: Settings, backend: Backend, notes: list[str]) -> tuple[Trainer, Trainer | None]:
    """Returns the engine and the production trainer, which may be the same object."""
    production, own = _production(settings, backend.cluster, notes), settings.own_job
    engine = _engine(settings, production, backend.cluster)
    of_engine = {"engine.version": settings.engine.version}
    of_production = {"production.version": settings.production.version}
    if production and production.trainer == engine.trainer:
        both = (own.trainer if own else trainer_of)(with_version(engine, of_engine | of_production, backend, notes))
        return both, both
    if not production:
        refuse_versions(of_production)
    return (
        trainer_of(with_version(engine, of_engine, backend, notes)),
        trainer_of(with_version(production, of_production, backend, notes)) if production else None,
    )


def _engine(settings: Settings, production: Recipe | None, cluster: Cluster) -> Recipe:
    engine, trainer = settings.engine, TRAINERS[settings.engine.name]
    refuse_secrets("engine.command", engine.command, cluster.secrets)
    if bool(engine.command) != trainer.is_users_command:
        raise InputError(
            "engine.command is allowed only with engine=command. A known trainer takes production.command."
            if engine.command
            else 'engine=command needs engine.command, such as "python train.py --tp {tp} --mbs {mbs}".'
        )
    if engine.path and not trainer.has_checkout:
        *others, last = (name for name, other in TRAINERS.items() if other.has_checkout)
        raise InputError(f"engine.path is allowed only with engine={', '.join(others)} or {last}.")
    recipe = Recipe(trainer=engine.name, command=engine.command, python=cluster.python)
    if production and production.trainer == engine.name:
        recipe = production
    elif production and trainer.runs_our_code and trainer.is_exported:  # its trials use its own launch files
        raise InputError(f"production.trainer={production.trainer} is not allowed with engine={engine.name}.")
    return replace(
        recipe,
        path=_path(engine, cluster),
        knobs=_knobs(engine) if trainer.is_users_command else frozenset(),
        has_pipeline_script=bool(settings.search_config.train_settings.pipeline_parallel_sizes) and not recipe.command,
        log_format=_log_format(engine),
    )


def _log_format(engine: EngineSettings) -> LogFormat:
    files = (read_yaml(CONF / "config.yaml")["engine"], read_yaml(CONF / "engine" / f"{engine.name}.yaml"))
    return LogFormat(
        step_time=engine.step_time_pattern,
        peak_memory=engine.peak_memory_pattern or "",
        layout=engine.layout_pattern or "",
        loss=engine.loss_pattern or "",
        has_own_loss=all(engine.loss_pattern != keys["loss_pattern"] for keys in files if "loss_pattern" in keys),
    )


def _production(settings: Settings, cluster: Cluster, notes: list[str]) -> Recipe | None:
    production, engine = settings.production, settings.engine.name
    if own := settings.own_job:
        if production.command or production.trainer not in (None, own.recipe.trainer) or engine != own.keys["engine"]:
            raise InputError(f"{own.path} names its trainer and its command. Remove engine and production.command.")
        recipe = own.recipe
        refuse_secrets(str(own.path), (*recipe.command, *recipe.setup, recipe.config or ""), cluster.secrets)
        return replace(recipe, python=cluster.python)
    name = production.trainer or (engine if TRAINERS[engine].is_exported else None)
    if name is None:
        if production.command or production.config:
            known = ", ".join(PRODUCTION_TRAINERS)
            raise InputError(f"production.command and production.config need production.trainer: one of {known}.")
        return None
    option, command = TRAINERS[name].config_option, split_command(production.command)
    if production.config and not option:
        raise InputError(f"production.config is not allowed for {name}: give its settings in production.command.")
    # The launch file will name a merged copy instead, so the config that the user's command names must be read.
    named = option_values([*command.starter_options, *command.arguments]).get(option or "")
    path = production.config or (Path(named) if named else None)
    config = decoded(path.expanduser(), LARGEST_CONFIG) if path else None
    notes += notes_on_encoding(path.expanduser(), "it is") if path else []
    refuse_secrets("production.command", production.command, cluster.secrets)
    refuse_secrets("production.config", [config or ""], cluster.secrets)
    filed = _filed_options(option_values(command.arguments).get("config", "")) if TRAINERS[name].fine_tunes else ()
    return Recipe(trainer=name, command=production.command, config=config, filed_options=filed, python=cluster.python)


def _filed_options(name: str) -> tuple[tuple[str, str], ...]:
    """Reads a --config YAML. It is only compared with the search, so a file that is not on this machine is no error."""
    if not name.endswith((".yaml", ".yml")) or not Path(name).is_file():
        return ()
    values = {key.replace("_", "-"): value for key, value in read_yaml(Path(name)).items() if value is not None}
    return tuple(
        (key, " ".join(sorted(map(str, one))) if isinstance(one, list) else str(one)) for key, one in values.items()
    )


def _path(engine: EngineSettings, cluster: Cluster) -> Path | None:
    path = engine.path and engine.path.expanduser().absolute()
    if path and not path.is_dir() and not cluster.container:
        raise InputError(f"engine.path={path} is not allowed: there is no such folder.")
    return path


def _knobs(engine: EngineSettings) -> frozenset[str]:
    names = [name.strip().lower() for text in engine.knobs for name in str(text).split(",")]
    for name in names:
        if _SHORT_NAMES.get(name, name) not in COMMAND_KNOBS:
            raise unknown_choice("engine.knobs", name, COMMAND_KNOBS)
    return frozenset(_SHORT_NAMES.get(name, name) for name in names)


def refuse_another_model(settings: Settings, given: Given, production: Trainer | None, model: Model) -> None:
    """Refuses a production.command for a real model when no model was chosen, since the default preset is a toy."""
    typed, train = {key.rpartition(".")[2] for key in given.values}, settings.search_config.train_settings
    is_usual = settings.search_config_value == usual_choices()["search_config"] and typed.isdisjoint(_CHOOSE_A_MODEL)
    has_own_files = settings.own_job or given.folders or train.custom_config
    if production and is_usual and not has_own_files and (words := production.names_another_model(model)):
        raise InputError(
            f"production.command has {words}, but no model was chosen, so the search would be for the toy "
            f"{settings.search_config_value}. Give your launch script as from_job=FILE, or name the model with "
            "search_config= or model=."
        )
