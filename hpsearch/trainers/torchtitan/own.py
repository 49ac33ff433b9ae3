"""Finds the speed-ups that the user's torchtitan already has, from its config and its installed packages."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hpsearch.core import options
from hpsearch.core.files import tail
from hpsearch.core.job import Job
from hpsearch.core.knobs import KNOBS
from hpsearch.core.recipe import Recipe
from hpsearch.trainers.base import OwnSettings
from hpsearch.trainers.deep_ep import installed_libraries
from hpsearch.trainers.torchtitan.launch import SPLIT_SCHEDULES
from hpsearch.trainers.torchtitan.setup import Setup, setup_of

_SCHEDULES = {name.lower(): value for value, name in SPLIT_SCHEDULES.items()}
_NAMES_IN_PYTHON = {
    "deepeptokendispatcher": ("dispatcher", options.DEEPEP),
    "hybrideptokendispatcher": ("dispatcher", options.HYBRIDEP),
    "asynctensorparalleltransform": ("tp_overlap", 1),
    **{name: ("schedule", value) for name, value in _SCHEDULES.items()},
}
_LONGEST_SOURCE = 2**20


def own_settings(job: Job, recipe: Recipe) -> OwnSettings:
    setup = setup_of(recipe)
    knobs = _in_python(recipe, setup) if setup.is_python else _in_toml(job, setup)
    used = KNOBS["dispatcher"].libraries.get(knobs.get("dispatcher", options.ALLTOALL))
    return OwnSettings(
        balance="forced" if setup.is_on("debug.moe_force_load_balance") else None,
        knobs=knobs,
        libraries=frozenset(filter(None, [used, *_installed(recipe, setup)])),
    )


def _in_toml(job: Job, setup: Setup) -> dict[str, int]:
    def degree(axis: str, default: int = 1) -> int:
        text = str(setup.values.get(f"parallelism.{axis}_degree"))
        return int(text) if text.isdecimal() and int(text) else default

    tp, pp, cp, ep = (degree(f"{axis}_parallel") for axis in ("tensor", "pipeline", "context", "expert"))
    copies = degree("data_parallel_replicate")
    shards = degree("data_parallel_shard", default=job.hardware.world_size // (copies * tp * pp * cp))
    has_ep = ep > 1 and job.model.num_experts > 0
    schedule = str(setup.values.get("parallelism.pipeline_parallel_schedule")).lower()
    knobs = {
        "schedule": _SCHEDULES.get(schedule, 0) * (pp > 1),
        "zero_group": shards * cp * (copies > 1 and shards * cp > 1),
        "etp": int(has_ep and tp > 1 and degree("expert_tensor_parallel") == 1),
        "dispatcher": options.DEEPEP * (setup.values.get("parallelism.expert_parallel_comm_backend") == "deepep"),
        "tp_overlap": int(setup.is_on("parallelism.enable_async_tensor_parallel") and setup.compiles),
    }
    return {name: value for name, value in knobs.items() if value}


def _in_python(recipe: Recipe, setup: Setup) -> dict[str, int]:
    """The user's config function cannot be run without torchtitan, so this looks for names in its source."""
    module, function = setup.selection
    if not re.fullmatch(r"[\w.]+", module):
        return {}
    folders = [Path(), recipe.path, recipe.installation.packages if recipe.installation else None]
    for folder in filter(None, folders):
        with suppress(OSError, SyntaxError, ValueError):
            if source := tail(folder / f"{module.strip('.').replace('.', '/')}.py", _LONGEST_SOURCE):
                names = _names_used(ast.parse(source), function)
                return dict(_NAMES_IN_PYTHON[name] for name in map(str.lower, names) if name in _NAMES_IN_PYTHON)
    return {}


def _names_used(module: ast.Module, function: str) -> Iterator[str]:
    """Yields the names and strings used by a function, and by the functions of the same module that it calls."""
    unread = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}
    names = [function]
    for name in names:  # the list grows during the loop
        yield name
        for node in ast.walk(unread.pop(name)) if name in unread else ():
            match node:
                case ast.Name(id=used) | ast.Attribute(attr=used) | ast.Constant(value=str(used)):
                    names.append(used)


def _installed(recipe: Recipe, setup: Setup) -> list[str]:
    buffers = {"deepep": "ElasticBuffer", "hybridep": "HybridEPBuffer"} if setup.is_python else {"deepep": "Buffer"}
    return installed_libraries(recipe, **buffers)
