"""Runs the system's ssh with the user's own config and keys, and surveys each host's address, Python and GPUs."""

import os
import re
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from shlex import quote

from hpsearch.backends.relay.order import path_on_node

# ssh fails instead of prompting, and host keys are checked as the user has configured. It gives up on a silent host
# only after that host has ended its ranks, or else they could still hold the GPUs when the trial is repeated.
OPTIONS = (
    "-T",
    "-o",
    "BatchMode=yes",
    "-o",
    "ConnectTimeout=15",
    "-o",
    "ServerAliveInterval=5",
    "-o",
    "ServerAliveCountMax=8",
)
UNREACHABLE = 255  # ssh's exit code for a failed connection
LOGINS_AT_ONCE = 8  # sshd drops connections once ten are logging in, and a jump host sees those of every host
_SURVEY_SECONDS = 60
_SURVEY = (
    'echo; echo "address=$SSH_CONNECTION"; echo "interfaces=$(hostname -I 2>/dev/null)"; '
    'for one in {python} python3 python; do "$one" -S -c "import sys; sys.exit(sys.version_info < (3, 8))" 2>/dev/null '
    '&& echo "python=$(command -v "$one")" && break; done; '
    "nvidia-smi --query-gpu=name,memory.total --format=csv,noheader,nounits 2>/dev/null | sed s/^/gpu=/"
)


@dataclass(frozen=True)
class Survey:
    problem: str = ""  # why the host cannot be used
    address: str = ""  # at which the other hosts can probably reach it
    python: str = ""
    gpus: tuple[tuple[str, int], ...] = ()  # the name of each GPU, and its memory in MiB


def start(host: str, arguments: Sequence[str], script: str) -> "subprocess.Popen[bytes]":
    """Starts ssh without a terminal, so that not even a jump host can prompt and only the controller gets Ctrl-C."""
    return subprocess.Popen(
        ["ssh", *OPTIONS, *arguments, "--", host, f"sh -c {quote(script)}"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"SSH_ASKPASS_REQUIRE": "never"},
        start_new_session=True,
    )


@cache
def surveys(hosts: tuple[str, ...], arguments: tuple[str, ...], python: str) -> dict[str, Survey]:
    with ThreadPoolExecutor(LOGINS_AT_ONCE) as pool:
        return dict(zip(hosts, pool.map(lambda host: _survey(host, arguments, python), hosts), strict=True))


def _survey(host: str, arguments: Sequence[str], python: str) -> Survey:
    with start(host, arguments, _SURVEY.format(python=path_on_node(python))) as ssh:
        try:
            output, errors = (text.decode(errors="replace") for text in ssh.communicate(timeout=_SURVEY_SECONDS))
        except subprocess.TimeoutExpired:
            ssh.kill()
            return Survey(f"it did not answer in {_SURVEY_SECONDS} s")
    if not (address := re.search(r"^address=(?:\S+ \S+ (\S+))?", output, re.MULTILINE)):
        return Survey(complaint(errors or output) or f"ssh exited with code {ssh.returncode}")
    pythons = re.findall(r"^python=(.+)", output, re.MULTILINE)
    gpus = tuple((name, int(size)) for name, size in re.findall(r"^gpu=(.+), (\d+)$", output, re.MULTILINE))
    problem = "" if pythons else "it has no Python 3.8 or later on its PATH. Name one with cluster.python"
    return Survey(problem, _reachable(address[1] or "", output), next(iter(pythons), ""), gpus)


def _reachable(address: str, output: str) -> str:
    """A connection from the host itself or through a tunnel arrives on loopback, which no other host can reach."""
    interface = re.search(r"^interfaces=(\S+)", output, re.MULTILINE)
    return interface[1] if interface and address.startswith(("127.", "::1")) else address


def complaint(errors: str) -> str:
    """Returns the last line of ssh's errors, with advice for the two most common ones."""
    last = errors.strip().rpartition("\n")[2].strip().rstrip(".")
    if "Host key verification failed" in last:
        return f"{last}. Log in once with ssh, and check its key"
    return f"{last}. Add your key to ssh-agent or to ~/.ssh/config" if "Permission denied" in last else last
