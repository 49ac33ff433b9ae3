"""Reads the hosts from cluster.hosts, or from a DeepSpeed or MPI hostfile."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import webencodings

from hpsearch.core.errors import InputError

_HOST = re.compile(
    r"(?:ssh://)?(?:\w[\w.@-]*@)?(?:\w[\w.-]*|\[?[\da-f]*:[\da-f]*:[\da-f:.]*\]?)(?P<port>:\d+)?",
    re.ASCII | re.IGNORECASE,
)
_LINE = re.compile(r"(?P<host>\S+?)(?:(?<!:):(?P<count>\d+))?(?P<settings>(?:\s+[\w-]+\s*=\s*\S+)*)")


_MOST_SLOTS = 1024


class Host(NamedTuple):
    name: str  # as it is passed to ssh
    slots: int | None = None  # the number of GPUs to use


def listed(names: Sequence[str]) -> list[Host]:
    words = [word for name in names for word in re.split(r"[,\s]+", name) if word]
    if twice := [word for word, count in Counter(words).items() if count > 1]:
        raise InputError(f"cluster.hosts lists {twice[0]} twice. List each host once.")
    return [Host(_checked(word, "cluster.hosts")) for word in words]


def in_hostfile(path: Path) -> list[Host]:
    """Each line is `host slots=8` or `host:8`. As in MPI, a host that is repeated has a slot for each of its lines."""
    try:
        text = webencodings.decode(path.read_bytes(), "utf-8")[0]
    except OSError as error:
        raise InputError(f"Cannot read cluster.hostfile={path}: {error.strerror}.") from None
    slots: dict[str, list[int | None]] = {}
    for number, whole in enumerate(text.splitlines(), 1):
        if not (line := whole.partition("#")[0].strip()):
            continue
        where = f"{path}, line {number},"
        if not (match := _LINE.fullmatch(line)):
            raise InputError(f"{where} has {line!r}. Write a host and, optionally, its GPU count: `node1 slots=8`.")
        host, count = match["host"], match["count"]
        if count and (host.startswith("ssh://") or ":" in host):  # a port, or the end of an IPv6 address
            host, count = f"{host}:{count}", None
        count = dict(re.findall(r"([\w-]+)\s*=\s*(\S+)", match["settings"].lower())).get("slots", count)
        if count and not (count.isdecimal() and 0 < int(count) <= _MOST_SLOTS):
            raise InputError(
                f"{where} gives {host} {count} slots, but slots must be its number of GPUs, from 1 to {_MOST_SLOTS}. "
                "For a port, write ssh://host:port."
            )
        slots.setdefault(_checked(host, where), []).append(int(count) if count else None)
    return [
        Host(name, None if counts == [None] else sum(count or 1 for count in counts)) for name, counts in slots.items()
    ]


def _checked(name: str, where: str) -> str:
    match = _HOST.fullmatch(name)
    if not match or (match["port"] and not name.startswith("ssh://")):
        raise InputError(f"{where} has {name!r}, which is not a host. Write name, user@name or ssh://user@name:port.")
    return name
