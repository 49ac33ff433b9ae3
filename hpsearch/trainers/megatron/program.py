"""Finds the installed release of Megatron, and the script that trains a given model."""

import re
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

from hpsearch.core.files import tail
from hpsearch.core.job import Job
from hpsearch.core.recipe import Recipe, Version
from hpsearch.trainers import mcore
from hpsearch.trainers.base import Releases
from hpsearch.trainers.merging import split_command
from hpsearch.trainers.script import Shell, beside_script

OWN_SCRIPT = "megatron_pretrain.py"
_WHEELS_HAVE_THE_LOOP, _SCRIPTS_MOVED = Version(0, 17), Version(0, 18)


@dataclass(frozen=True)
class Program:
    words: tuple[str, ...]
    directory: Path | None = None
    environment: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)


def _of_checkout(folder: Path) -> Version | None:
    path = folder / "megatron/core/package_info.py"
    match = re.search(r"^MAJOR = (\d+)\s+MINOR = (\d+)", tail(path), re.MULTILINE) if path.is_file() else None
    return Version(int(match[1]), int(match[2])) if match else None


RELEASES = Releases(
    package="megatron-core", known=tuple(Version(0, minor) for minor in range(16, 22)), of_checkout=_of_checkout
)


def program_of(job: Job, recipe: Recipe, release: Version) -> Program:
    theirs = split_command(recipe.command).program
    if theirs and theirs != (OWN_SCRIPT,):
        in_checkout = recipe.path and not Path(theirs[0]).exists() and (recipe.path / theirs[0]).is_file()
        return Program((str(recipe.path / theirs[0]),) if recipe.path and in_checkout else theirs)
    if theirs or not (recipe.path or lacks_program(job, recipe)):
        text = files("hpsearch").joinpath("worker", OWN_SCRIPT).read_text(encoding="utf-8")
        return Program((beside_script(OWN_SCRIPT),), files={OWN_SCRIPT: text})
    if mcore.is_hybrid(job.model):  # the hybrid script needs a --spec for its layers
        name = "mamba" if release < _SCRIPTS_MOVED else "hybrid"
        spec = (f"megatron.core.models.{name}.{name}_layer_specs", f"{name}_stack_spec")
        return Program((f"pretrain_{name}.py", "--spec", *spec), recipe.path)
    kind = mcore.kind_of(job.model)
    script, examples = f"pretrain_{kind}.py", f"examples/{kind}/"
    if kind == "gpt" or _lies_at_the_top(script, recipe):
        return Program((script,), recipe.path)
    anywhere = Shell(f'"$([ -f {script} ] || echo {examples})"{script}')
    # The script imports from the top of the checkout.
    imports = {"PYTHONPATH": Shell('"$PWD${PYTHONPATH:+:$PYTHONPATH}"')}
    return Program((examples + script if recipe.version else anywhere,), recipe.path, {**imports})


def lacks_program(job: Job, recipe: Recipe) -> str | None:
    """Without a checkout, only our own script can start the training loop that the package holds."""
    where, installation = "engine.path does not say where Megatron-LM is", recipe.installation
    if not recipe.version:
        return f"{where}, and megatron-core is not installed"
    if recipe.version < _WHEELS_HAVE_THE_LOOP or (
        installation and not (installation.packages / "megatron/training").is_dir()
    ):
        return f"{where}, and megatron-core {recipe.version} is installed without megatron.training"
    return None if mcore.kind_of(job.model) == "gpt" else f"{where}, and only a checkout has a script for this model"


def _lies_at_the_top(script: str, recipe: Recipe) -> bool:
    if recipe.path and recipe.path.is_dir() and any(recipe.path.glob(f"examples/*/{script}")):
        return False
    in_checkout = recipe.path is not None and (recipe.path / script).is_file()
    return in_checkout or (recipe.version is not None and recipe.version < _SCRIPTS_MOVED)
