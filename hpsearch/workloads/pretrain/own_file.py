"""Writes final_result/launch/ for a search that started from the user's own job: their files, edited, and a diff."""

import difflib
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from hpsearch.core.errors import InputError
from hpsearch.core.files import write_atomically
from hpsearch.core.job import Job
from hpsearch.core.result import Ranking
from hpsearch.core.secrets import find_secret, secret_values
from hpsearch.report.conclusion import Step
from hpsearch.report.folder import ResultsFolder
from hpsearch.report.terminal import say
from hpsearch.shell.edit import bypassed
from hpsearch.shell.launch import LaunchScript
from hpsearch.trainers.base import Trainer
from hpsearch.trainers.own_job import OwnJob
from hpsearch.trainers.script import Script, Shell
from hpsearch.workloads.base import Instructions
from hpsearch.workloads.pretrain.gain import is_no_gain

DIFF_FILE = "changes.diff"
_BY_HAND = "Put the winner's settings into your job by hand."


def write_own_file(
    own: OwnJob, trainer: Trainer, job: Job, ranking: Ranking, folder: ResultsFolder, beside: Mapping[str, str]
) -> Instructions:
    """Also writes the files of `beside`, which maps their names to their texts."""
    trainer = trainer.with_recipe(home=folder.launch)
    winner, baseline = ranking.ranked[0].layout, trainer.recipe.baseline
    run, launch = trainer.run_of(job, winner), trainer.script(job, winner)
    try:
        in_place, copies = own.edited(run, launch, None), own.edited(run, launch, folder.launch)
    except InputError as error:
        name = f"{trainer.key}.sh"
        _write({name: launch.text(), **launch.files, **beside} if own.has_command else {}, folder)
        instead = f"The winner's settings are in {folder.launch / name}." if own.has_command else _BY_HAND
        return Instructions(Step(instead), [f"{own.path} is not given back edited, since {error}."])
    diff, secrets = _diff(own, in_place, context=0), secret_values({})
    copies = {own.path: own.texts[own.path]} | copies
    is_private = any(find_secret(text, secrets) for text in copies.values())
    files = {**beside, DIFF_FILE: diff if is_private else _diff(own, in_place, context=3)}
    if own.has_file and not is_private:
        files |= {own.name_in_a_folder(path): text for path, text in copies.items()}
    _write({name: content for name, content in files.items() if not find_secret(content, secrets)}, folder)

    changed = [path for path, text in in_place.items() if text != own.texts[path]]
    nodes, is_resized = job.hardware.num_nodes, own.own_gpus(job.hardware) != job.hardware.world_size
    if changed and winner != baseline and not is_resized and is_no_gain(ranking, baseline):
        kept_changes = f"The winner's changes are in {folder.launch / DIFF_FILE} all the same."
        return Instructions(Step(f"{_as_it_is(own, nodes)} {kept_changes}"))
    for path in changed:
        lines = [
            line
            for line in _diff(own, {path: in_place[path]}, 0).splitlines()[2:]
            if line[0] in "+-" and line[1:].strip()
        ]
        say(f"To get the winner, change {f'these lines of {path}' if own.has_file else 'these settings'}:")
        say("\n".join(f"  {line[0]} {line[1:].strip()}" for line in lines if not find_secret(line, secrets)))
        if own.script and path == own.path and (kept := bypassed(own.texts[path], in_place[path])):
            say(f"Leave {' and '.join(kept)} unchanged: your script has other uses for {'them' if kept[1:] else 'it'}.")
    for note in launch.notes:
        say(note)
    warnings = [*launch.warnings, *(own.warnings(baseline, run) if baseline else ())]
    step = _how_to_launch(own, nodes, changed, folder, is_private) if changed else Step(_as_it_is(own, nodes))
    variables = _variables(own, launch, is_changed=winner != baseline)
    return Instructions(replace(step, purpose=" ".join([*variables, step.purpose])), warnings)


def _variables(own: OwnJob, launch: Script, is_changed: bool) -> list[str]:
    """Names the environment variables that the winner needs, if the job is a config file, which cannot set them."""
    plain = {name: value for name, value in launch.environment.items() if not isinstance(value, Shell)}
    stated = shlex.join(f"{name}={value}" for name, value in plain.items() if not name.startswith("HPSEARCH_"))
    return [f"First set these variables on every node: {stated}."] * bool(stated and is_changed and not own.script)


def _as_it_is(own: OwnJob, nodes: int) -> str:
    starter = _starter(own.script, nodes)[0] if own.script else []
    return f"Start your job as it is, with {shlex.join(starter)}." if starter[1:] else "Start your job as it is."


def _how_to_launch(own: OwnJob, nodes: int, changed: Sequence[Path], folder: ResultsFolder, is_private: bool) -> Step:
    diff, text, copy = str(folder.launch / DIFF_FILE), own.texts[own.path], folder.launch / own.path.name
    if not own.has_file:
        return Step(f"Start your job with the changed settings, which are also in {diff}.")
    patch = shlex.join(["patch", *map(str, changed), diff] if len(changed) == 1 else ["patch", "-p0", "-i", diff])
    in_place = is_private or not own.names_its_files
    if not own.script and in_place:
        return Step("Apply the changes with this command, and then start your job as before:", patch)
    if not own.script:
        return Step(f"Start your job as before, with {copy} in place of {own.path}.")
    starter, needs = _starter(own.script, nodes)
    if in_place or "$0" in text or "BASH_SOURCE" in text:  # a copy would look for files beside itself
        start = shlex.join([*starter, str(own.path)])
        return Step(f"{needs}This applies the changes to your script, and starts it:", f"{patch} && {start}")
    return Step(f"{needs}This starts a copy of your script that has the changes:", shlex.join([*starter, str(copy)]))


def _starter(script: LaunchScript, nodes: int) -> tuple[list[str], str]:
    """The program that starts the script, and sentences on what its user has to add."""
    names = " and ".join(script.needed_arguments)
    needs = f"Your script uses {names}, so add its arguments to the command below. " * bool(names)
    if "#SBATCH" not in script.text:
        where = f"The job has {nodes} nodes: run the command wherever you run your script. " * (nodes > 1)
        return ["bash"], needs + where
    has_nodes = nodes == 1 or script.header.get("nodes", "").isdecimal()  # without a count, sbatch gives one node
    return ["sbatch", *[f"--nodes={nodes}"] * (not has_nodes)], needs


def _diff(own: OwnJob, edited: Mapping[Path, str], context: int) -> str:
    lines: list[str] = []
    for path, text in edited.items():
        before, after = (re.findall(r".*\n|.+", one) for one in (own.texts[path], text))
        name = os.path.relpath(path)
        lines += difflib.unified_diff(before, after, name, name, n=context)
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)


def _write(files: dict[str, str], folder: ResultsFolder) -> None:
    """Any other file in the folder belongs to another layout, and is moved away."""
    if folder.launch.is_dir():
        folder.set_aside([path for path in folder.launch.iterdir() if path.name not in files])
    for name, text in files.items():
        write_atomically(folder.launch / name, text)
