"""A real sshd on loopback, as two hosts. Each session has its own empty working and home directories."""

import os
import shlex
import shutil
import socket
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.processes import wait_until

PORT = 2222
ADDRESSES = {"one": "127.0.0.11", "two": "127.0.0.12", "stranger": "127.0.0.13", "down": "127.0.0.14"}
# The folder that a test names in `hidden` is an empty one there, so that nothing is shared by mistake.
SESSION = """#!/usr/bin/env bash
set -- $SSH_CONNECTION
export HOME={home}/$3 PATH={home}/$3/bin:{path} GLOO_SOCKET_IFNAME=lo
cd ~ && exec unshare --mount bash -c '
    [ -s {home}/hidden ] && mount -t tmpfs none "$(cat {home}/hidden)"
    exec bash -c "$SSH_ORIGINAL_COMMAND"'
"""


@dataclass
class Hosts:
    home: Path
    pid: int

    @property
    def keys(self):
        return ["cluster=ssh", f"cluster.ssh_args=-F {shlex.quote(str(self.home / 'config'))}"]

    def home_of(self, host):
        return self.home / ADDRESSES[host]

    def install(self, host, program, script):
        (path := self.home_of(host) / "bin" / program).write_text(f"#!/bin/sh\n{script}")
        path.chmod(0o755)

    def share_home(self):
        shutil.rmtree(self.home_of("two"))
        self.home_of("two").symlink_to(self.home_of("one"))

    def hide(self, folder):
        (self.home / "hidden").write_text(str(folder))

    def reset(self):
        (self.home / "hidden").write_text("")
        for host in ADDRESSES:
            if self.home_of(host).is_symlink():
                self.home_of(host).unlink()
            shutil.rmtree(self.home_of(host), ignore_errors=True)
            (self.home_of(host) / "bin").mkdir(parents=True)


def is_listening(address, port):
    with socket.socket() as probe:
        return probe.connect_ex((address, port)) == 0


@contextmanager
def running(home):
    """The key of `stranger` is not known, and nothing listens at `down`."""
    home.mkdir()
    for key in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", home / key], check=True)
    (home / "session").write_text(SESSION.format(home=home, path=os.environ["PATH"]))
    (home / "session").chmod(0o755)
    public = (home / "host_key.pub").read_text()
    (home / "known_hosts").write_text("".join(f"[{ADDRESSES[host]}]:{PORT} {public}" for host in ("one", "two")))
    aliases = "".join(f"Host {host}\n  HostName {address}\n" for host, address in ADDRESSES.items())
    own = f"Port {PORT}\nIdentityFile {home}/user_key\nIdentitiesOnly yes\nUserKnownHostsFile {home}/known_hosts\n"
    (home / "config").write_text(f"{aliases}Host *\n{own}")
    listening = "".join(f"ListenAddress {ADDRESSES[host]}:{PORT}\n" for host in ("one", "two", "stranger"))
    (home / "sshd_config").write_text(
        f"{listening}HostKey {home}/host_key\nAuthorizedKeysFile {home}/user_key.pub\nPidFile none\nStrictModes no\n"
        f"PermitRootLogin prohibit-password\nPerSourcePenalties no\nForceCommand {home}/session\n"
    )
    program = Path(shutil.which("sshd")).resolve()
    with subprocess.Popen([program, "-D", "-f", home / "sshd_config", "-E", home / "log"]) as sshd:
        try:
            wait_until(lambda: sshd.poll() is not None or is_listening(ADDRESSES["one"], PORT))
            assert sshd.poll() is None, (home / "log").read_text()
            yield Hosts(home, sshd.pid)
        finally:
            sshd.terminate()
