"""Runs a trainer that hpsearch does not know. The user's command gets the layout from placeholders and variables."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from hpsearch.core.errors import InputError
from hpsearch.core.job import Job
from hpsearch.core.knobs import KNOBS, SEARCHED
from hpsearch.core.recipe import Recipe
from hpsearch.core.space import Space
from hpsearch.trainers.base import Run, Trainer, TrialRun
from hpsearch.trainers.external import ExternalTrainer
from hpsearch.trainers.limits import lacks_even_stages
from hpsearch.trainers.placeholders import values_of
from hpsearch.trainers.script import FURTHER_ARGUMENTS, MASTER_ADDR, MASTER_PORT, NODE_RANK, PORT, Script, Shell, quoted

_PLACEHOLDER = re.compile(r"\{\{(\w+)\}\}|(?<!\$)\{(\w[\w.-]*)\}")  # doubled braces are literal braces
_SET_WHEN_IT_RUNS = {"node_rank": NODE_RANK, "master_addr": MASTER_ADDR, "master_port": MASTER_PORT}


_CAN_BE_OFF = {knob.name: knob.off for knob in SEARCHED if knob.off >= knob.least}
# Maps a server's placeholder to its knob, and to the values assumed if the command lacks it. Without max_num_seqs, the
# server runs as many sequences as its cache holds.
_OF_A_SERVER: dict[str, tuple[str, tuple[int, ...]]] = {name: (name, (1,)) for name in ("tp", "pp", "ep")}
_OF_A_SERVER |= {"max_num_seqs": ("mbs", ()), "max_num_batched_tokens": ("batched_tokens", (8192,))}


class Command(ExternalTrainer):
    name = "your command"
    profile = "generic"
    knobs = frozenset(KNOBS)  # the recipe says which of them the command really has
    is_users_command = serves = fine_tunes = True
    is_exported = has_checkout = needs_gpu = False

    @property
    def timed_with(self) -> str:
        return self.name

    def profile_for(self, production: Trainer | None, asked: str | None, runs_trials: bool) -> str:
        """The user's command is most likely a wrapper around the production trainer."""
        return asked or (production or self).profile

    def render(self, run: Run) -> Script:
        key = "search_config.inference_settings.run.command" if run.job.generation else "engine.command"
        values = values_of(run.job, run.layout) | ({"port": PORT} if run.job.traffic else {})
        script = _script(key, run.recipe, values, run.extras, run.trial)
        return (
            replace(script, usage="The server listens on port 8000, unless you set HPSEARCH_PORT.")
            if run.job.traffic
            else script
        )

    def with_extras(self, words: Sequence[str], run: Run) -> Sequence[str]:
        return words  # extra knobs were filled in with the other placeholders

    def lacks(self, run: Run) -> str | None:
        """Uneven stages need `stage_layers`: a command that dropped the leftover layers would win on speed."""
        if run.job.generation:
            is_told, fix = any("{stage_layers}" in word for word in self.recipe.command), "it has {stage_layers}"
        else:
            is_told, fix = "stage_layers" in self.recipe.knobs, "engine.knobs has stage_layers"
        if run.layout.dp > 1 and run.job.traffic and not any("{dp}" in word for word in self.recipe.command):
            return "cannot run data-parallel attention, unless it has {dp}"
        uneven = not is_told and lacks_even_stages(run.layout)
        return f"{uneven}, unless {fix}" if uneven else None

    def has_sequence_parallel(self, job: Job) -> bool:
        return "sequence_parallel" in self.recipe.knobs

    def narrowed(self, job: Job, space: Space, notes: list[str]) -> Space:
        """A knob that the command does not take is fixed at the one value that the user gave, or else is off."""
        if job.generation:
            return super().narrowed(job, _server_space(self.recipe, space, notes) if job.traffic else space, notes)
        notes += _missing_placeholders(self.recipe, space)
        space = super().narrowed(job, space, notes)
        fixed = {knob: space[knob] or (off,) for knob, off in _CAN_BE_OFF.items() if knob not in self.recipe.knobs}
        for knob, values in fixed.items():
            if len(values) > 1:
                raise InputError(
                    f"{list(values)} is listed for {knob}, which engine.knobs lacks. Add it to engine.knobs, "
                    "or give one value."
                )
        return replace(space.listing(**fixed), absent=space.absent | {"etp"} - self.recipe.knobs)


def _server_space(recipe: Recipe, space: Space, notes: list[str]) -> Space:
    """A server's knob is searched if its command has the placeholder, or the user lists values for its variable."""
    told = {name for word in recipe.command for _, name in _PLACEHOLDER.findall(word)}
    told |= {name.lower() for word in recipe.command for name in re.findall(r"HPSEARCH_(\w+)", word)}
    if "port" not in told:
        example = "--host 127.0.0.1 --port {port}"
        raise InputError(
            f'Under traffic, run.command starts a server, and must say where it listens, as in "{example}".'
        )
    told |= {"tp"} if "world_size" in told else set()
    fixed = {
        knob: values for name, (knob, values) in _OF_A_SERVER.items() if name not in told and knob not in space.listed
    }
    if unsearched := [f"{{{name}}}" for name, (knob, _) in _OF_A_SERVER.items() if knob in fixed]:
        notes.append(
            f"run.command lacks {', '.join(unsearched)}, "
            "so the server never gets the values that the results show for them."
        )
    return replace(
        space,
        listed={**space.listed, **{knob: values for knob, values in fixed.items() if values}},
        absent=frozenset(fixed),
    )


def _missing_placeholders(recipe: Recipe, space: Space) -> list[str]:
    """Warns of knobs without a placeholder. A command with no placeholder at all is assumed to read the variables."""
    searched = [knob for knob in _CAN_BE_OFF if knob in recipe.knobs and len(space[knob] or ()) != 1]
    untold = [knob for knob in searched if not any(f"{{{knob}}}" in word for word in recipe.command)]
    if not untold or untold == searched:
        return []
    return [
        f"Warning: engine.command has no placeholder for {', '.join(untold)}. Unless it reads the HPSEARCH_ variables, "
        "remove those knobs from engine.knobs, or the ranking will include layouts that never ran."
    ]


def _script(
    key: str, recipe: Recipe, values: dict[str, str], extras: Mapping[str, str], trial: TrialRun | None
) -> Script:
    of_trial = {"trial": "1", "max_steps": str(trial.steps), "log_dir": str(trial.folder)} if trial else {}
    known = values | _SET_WHEN_IT_RUNS | {"python": recipe.python, **extras}
    empty = {f"{{{name}}}" for name, value in extras.items() if not value}
    return Script(
        words=[*(_filled(key, word, known) for word in recipe.command if word not in empty), FURTHER_ARGUMENTS],
        environment={name.upper(): value for name, value in _SET_WHEN_IT_RUNS.items()}
        | {f"HPSEARCH_{name.upper()}": value for name, value in (values | of_trial).items()},
        directory=Path.cwd(),
    )


def _filled(key: str, word: str, known: dict[str, str]) -> str:
    pieces, end = [], 0
    for match in _PLACEHOLDER.finditer(word):
        if match[2] and match[2] not in known:
            if not re.fullmatch(r"[a-z]\w*", match[2]):
                continue
            nearest = "".join(f" Did you mean {{{name}}}?" for name in difflib.get_close_matches(match[2], known, n=1))
            raise InputError(
                f"{key} has {match[0]}, which is not a placeholder.{nearest} "
                f"Write {{{match[0]}}} to keep it as text. Allowed: {', '.join(known)}."
            )
        pieces += [word[end : match.start()], known[match[2]] if match[2] else f"{{{match[1]}}}"]
        end = match.end()
    pieces.append(word[end:])
    if any(isinstance(piece, Shell) for piece in pieces):
        return Shell("".join(quoted(piece) for piece in pieces if piece))
    return "".join(pieces)
