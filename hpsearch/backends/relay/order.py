"""Builds the order that a node is sent: the launch's files, and the script that each of its processes runs."""

import base64
import io
import json
import random
import zipfile
from functools import cache
from pathlib import Path
from shlex import quote
from typing import Any

from hpsearch.backends.launch import PACKAGE_ROOT, Launch
from hpsearch.backends.rank import ENVIRONMENT
from hpsearch.backends.relay.node import STARTED_FILE
from hpsearch.core.cluster import Cluster
from hpsearch.core.fields import Section, Text
from hpsearch.core.files import write_atomically

NODE_PROGRAM = Path(__file__).with_name("node.py")
PORTS = range(20000, 30000)  # below the kernel's ephemeral ports
_MODULES_OF_RANKS = (
    "__init__.py",
    "backends/__init__.py",
    "backends/rank.py",
    "core/**/*.py",
    "models/**/*.py",
    "worker/**/*.py",
)
_ONLY_HERE = ("TORCHINDUCTOR_CACHE_DIR",)  # it names a folder of this machine
_SPARE_SECONDS = 60  # the controller's own watchdog should end a trial first


class RelayKeys(Section):
    workdir: Text | None = None  # on the nodes, in place of this machine's working directory


def order_of(launch: Launch, cluster: Cluster, workdir: str | None, address: str) -> dict[str, Any]:
    """Returns the order, which is the same for every node and holds no secret."""
    folder, inputs = str(launch.folder), sorted(path for path in launch.folder.rglob("*") if _is_input(path, launch))
    files = {str(path.relative_to(folder)): path.read_text("utf-8", "surrogateescape") for path in inputs}
    files = {name: text.replace(f"\n{changing_here()}\n", "\n") for name, text in files.items()}
    files["task.sh"] = _task(launch, cluster, workdir)
    write_atomically(launch.folder / "task.sh", files["task.sh"])
    spellings = {folder, json.dumps(folder)[1:-1], json.dumps(folder, ensure_ascii=False)[1:-1]}
    spellings |= {one.replace("'", "'\"'\"'") for one in spellings}
    return {
        "files": files,
        "folder": sorted(spellings, key=len, reverse=True),
        "package": "" if launch.script else _package(),
        "is_script": launch.script is not None,
        "processes": launch.processes,
        "nodes": launch.nodes,
        "node": None,
        "address": address if launch.nodes > 1 else "127.0.0.1",
        "port": random.SystemRandom().choice(PORTS),
        "meets": False,
        "secrets": {},
        "max_seconds": launch.max_seconds + _SPARE_SECONDS,
    }


def changing_here() -> str:
    """Returns a launch file's `cd` to this machine's working directory. On a node, `surroundings` replaces it."""
    return f"cd {quote(str(Path.cwd()))}"


def surroundings(cluster: Cluster, workdir: str | None, environment: dict[str, str]) -> list[str]:
    """Returns the lines of shell that enter the working directory, run cluster.setup and export the environment.

    Without a workdir, a node that lacks this machine's working directory stays in its home or its image's directory.
    """
    home = f"cd -- {path_on_node(workdir)}" if workdir else f"{changing_here()} 2>/dev/null || true"
    plain = {name: value for name, value in environment.items() if name not in (*cluster.secrets, *_ONLY_HERE)}
    return ["set -e", home, *cluster.setup, *(f"export {name}={quote(value)}" for name, value in plain.items())]


def path_on_node(path: str) -> str:
    """Quotes a path for a node's shell, but leaves a leading ~ for that shell to expand."""
    first, _, rest = path.partition("/")
    return f"~/{quote(rest)}" if first == "~" else quote(path)


def _task(launch: Launch, cluster: Cluster, workdir: str | None) -> str:
    folder, given = quote(str(launch.folder)), {**({} if launch.script else ENVIRONMENT), **launch.environment}
    lines = ["#!/usr/bin/env bash", *surroundings(cluster, workdir, given), f"touch {folder}/{STARTED_FILE}"]
    if launch.script:
        return "\n".join([*lines, f"exec bash {quote(str(launch.script))}", ""])
    lines += [
        f'export RANK="$HPSEARCH_PROCESS" LOCAL_RANK="$HPSEARCH_LOCAL_PROCESS" WORLD_SIZE={launch.ranks}',
        f'export PYTHONPATH={folder}/package"${{PYTHONPATH:+:$PYTHONPATH}}"',
        f"cd {folder}",
        f"exec {path_on_node(cluster.python)} -m hpsearch.backends.rank {quote(launch.module)} {folder}",
    ]
    return "\n".join([*lines, ""])


def _is_input(path: Path, launch: Launch) -> bool:
    first = path.relative_to(launch.folder).parts[0]
    return path.is_file() and path.suffix != ".log" and not first.startswith(("attempt", "kubernetes", "."))


@cache
def _package() -> str:
    """Returns the modules that hpsearch's own ranks import, as a zip file in base64."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as package:
        for path in (path for pattern in _MODULES_OF_RANKS for path in (PACKAGE_ROOT / "hpsearch").glob(pattern)):
            package.writestr(str(path.relative_to(PACKAGE_ROOT)), path.read_bytes())
    return base64.b64encode(archive.getvalue()).decode()
