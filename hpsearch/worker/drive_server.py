"""One trial of a server: starts it on a free loopback port, waits until it is healthy, drives it and stops it.

    python drive_server.py FOLDER LOAD_GENERATOR...

It is copied into the trial's folder and runs once on each node, so it imports nothing of hpsearch.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path

_HOST = "127.0.0.1"
_POLL_SECONDS, _ANSWER_SECONDS, _GRACE_SECONDS = 0.2, 10, 3
_QUOTED_BYTES = 2**16
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def main(folder: Path, generator: list[str]) -> None:
    node, done = int(os.environ.get("NODE_RANK") or os.environ.get("SLURM_PROCID") or 0), folder / "driven"
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    # The server logs to its own file: a hung server goes on printing, and that must not count as progress.
    with (log := folder / f"server{node}.log").open("wb") as output:
        environment = {**os.environ, "HPSEARCH_PORT": str(port)}
        server = subprocess.Popen(["bash", folder / "server.sh"], stdout=output, stderr=output, env=environment)
    children = [server]

    def pause() -> None:
        time.sleep(_POLL_SECONDS)
        if (code := server.poll()) is not None and not done.exists():
            print(f"\nThe server ended with code {code}. The end of {log.name}:", flush=True)
            sys.stdout.buffer.write(log.read_bytes()[-_QUOTED_BYTES:])
            sys.exit(128 - code if code < 0 else code or 1)

    try:
        while node and not done.exists():
            pause()
        if node:
            return
        url, size = f"http://{_HOST}:{port}", 0
        while not _is_healthy(url):
            pause()
            if size < (size := log.stat().st_size):
                print("The server is starting.", flush=True)
        print("The server is healthy.", flush=True)
        command = [*generator, f"--base-url={url}", f"--served-model-name={_model_at(url)}"]
        children.append(load := subprocess.Popen(command, env={**os.environ, "no_proxy": _HOST, "NO_PROXY": _HOST}))
        while load.poll() is None:
            pause()
        pause()
        if load.returncode:
            sys.exit(load.returncode)
        done.touch()
    finally:
        for child in children:  # the launcher ends any processes that they leave behind
            child.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(_GRACE_SECONDS)
        for child in children:
            child.kill()


def _get(url: str) -> tuple[int, bytes]:
    try:
        with _OPENER.open(url, timeout=_ANSWER_SECONDS) as answer:
            return answer.status, answer.read()
    except urllib.error.HTTPError as error:
        return error.code, b""
    except (OSError, HTTPException):
        return 0, b""


def _is_healthy(url: str) -> bool:
    """Checks /health, or /v1/models on a server that has only OpenAI's API."""
    status = _get(f"{url}/health")[0]
    return status == 200 or (status == 404 and _get(f"{url}/v1/models")[0] == 200)


def _model_at(url: str) -> str:
    try:
        return str(json.loads(_get(f"{url}/v1/models")[1])["data"][0]["id"])
    except (ValueError, LookupError, TypeError):
        return "model"


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
