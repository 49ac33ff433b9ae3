"""Writes torchtitan's launch files. Up to 0.2 its config is a TOML file, and from 0.4 on a Python function."""

from collections.abc import Mapping
from dataclasses import replace

from hpsearch.core.job import Job
from hpsearch.core.model import Model
from hpsearch.core.recipe import Recipe, Version
from hpsearch.core.space import Space
from hpsearch.models.transformer import shape_of
from hpsearch.trainers.base import OwnSettings, Releases, Run
from hpsearch.trainers.external import ExternalTrainer
from hpsearch.trainers.limits import with_forced_balance
from hpsearch.trainers.merging import Values
from hpsearch.trainers.script import Script
from hpsearch.trainers.torchtitan import own, python_format, rules, speedups, toml_format
from hpsearch.trainers.torchtitan.flavors import FLAVORS
from hpsearch.trainers.torchtitan.setup import PYTHON, TOML, Setup, setup_of, version_of_checkout


class Torchtitan(ExternalTrainer):
    name = "torchtitan"
    version = "0.2.2"
    releases = Releases(package="torchtitan", known=(TOML, PYTHON), of_checkout=version_of_checkout)
    profile = "torchtitan"
    knobs = frozenset({"tp", "pp", "vp", "cp", "ep", "mbs", "act_ckpt_layers", "zero_stage"})
    knobs |= {"etp", "zero_group", "schedule", "dispatcher", "cuda_graphs", "tp_overlap"}
    revision = 3  # earlier revisions left CUDA graphs, asynchronous TP and the dispatcher as in the user's config
    other_files = (f"{python_format.MODULE}.py",)
    config_option = "job.config-file"

    @property
    def written_for(self) -> Version | None:
        setup = setup_of(self.recipe)
        return setup.version if setup.is_python or self.recipe.version else None

    def own_settings(self, job: Job) -> OwnSettings:
        return own.own_settings(job, self.recipe)

    def narrowed(self, job: Job, space: Space, notes: list[str]) -> Space:
        """Options that may not start, or may be slower than predicted, are searched only if listed or already used."""
        space, theirs = super().narrowed(job, space, notes), self.own_settings(job).knobs
        if setup_of(self.recipe).is_python:
            # torchtitan's tests run no schedule that splits the backward pass, and CUDA graphs are untested on unknown
            # models.
            unsure = {"tp_overlap", "schedule", *["cuda_graphs"] * bool(job.model.inspected)}
            return replace(space, absent=space.absent | (unsure - theirs.keys()))
        asks_for_groups = space["zero_group"] or "zero_group" in theirs
        return replace(
            space,
            absent=space.absent | ({"tp_overlap", "cuda_graphs"} - theirs.keys()),
            rules=space.rules if asks_for_groups else (*space.rules, speedups.slower_than_predicted),
        )

    def render(self, run: Run) -> Script:
        setup, version = setup_of(run.recipe), run.recipe.version
        script = python_format.render(run, setup) if setup.is_python else toml_format.render(run, setup)
        script = replace(script, warnings=[*script.warnings, *_of_model(run.job.model, setup), *_of_job(run, setup)])
        if version and version != setup.version:
            cause = "your command has --module" if setup.is_python else "your config is a TOML file"
            warning = (
                f"{cause}, so the launch files are for torchtitan {setup.version}. Your {version} cannot read them."
            )
            return replace(script, warnings=[warning, *script.warnings])
        return script

    def as_flags(self, options: Mapping[str, str]) -> Values:
        """A switch that is on in the TOML file is turned off by its `no_` form."""
        flags = super().as_flags(options)
        return {**flags, **{name.replace(".", ".no_"): True for name, value in flags.items() if value is False}}

    def lacks(self, run: Run) -> str | None:
        return rules.lacks(run)

    def lacks_job(self, job: Job) -> str | None:
        return rules.lacks_job(job, self.recipe)

    def lacks_own_program(self, job: Job, recipe: Recipe) -> str | None:
        return None if recipe.version else "torchtitan was not found, and engine.path does not say where it is"

    def small_models(self, model: Model) -> list[Model]:
        """torchtitan builds only its own flavors, or the model that the user's config names."""
        smallest = min((flavor.shape for flavor in FLAVORS), key=lambda shape: shape.num_layers * shape.hidden_size)
        return [] if self.recipe.command or self.recipe.config else [smallest.with_length(model.seq_length).build()]


def _of_job(run: Run, setup: Setup) -> list[str]:
    said = with_forced_balance(run.job)
    if run.job.precision == "mxfp8":
        said.append(f"mxfp8 needs {'a nightly build of ' * setup.is_python}torchao in torchtitan's environment.")
    return said


def _of_model(model: Model, setup: Setup) -> list[str]:
    """Warns of model settings that neither a flavor's sizes nor the launch file's check would reveal."""
    said, flavor, scaling = [], setup.flavor_for(model), shape_of(model).rope_scaling
    if scaling and not (flavor and flavor.has_scaling_of(model)):
        whose = f"{flavor} has a different one" if flavor else "your config must have it"
        said.append(f"the launch file does not set this model's RoPE scaling ({scaling.kind}), and {whose}.")
    if model.prediction:
        said.append("the launch file does not set this model's multi-token prediction, and the ranking leaves it out.")
    return said
