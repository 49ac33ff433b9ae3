"""Runs kubectl with the user's own kubeconfig."""

import json
import re
import subprocess
import threading
from dataclasses import dataclass, field, replace
from typing import Any, Self

from hpsearch.backends.patience import NoAnswerError, RefusalError, patiently, run_client

_NO_ANSWER = re.compile(
    "connection to the server .* was refused|Unable to connect to the server(?!: (?:tls|x509|getting credentials))"
    "|connection refused|connection reset|i/o timeout|ServiceUnavailable|TooManyRequests|etcdserver|deadline exceeded"
    "|unexpected EOF|TLS handshake timeout|\\(Timeout\\)"
)

Manifest = dict[str, Any]


@dataclass(frozen=True)
class Kubectl:
    options: tuple[str, ...]  # --context and --namespace; without them, the kubeconfig's current ones apply
    patience_seconds: float = 0
    closing: threading.Event = field(default_factory=threading.Event)

    def pinned(self) -> Self:
        """Names the context and namespace that apply now, so that switching them in another terminal moves no job."""
        try:
            (current,) = json.loads(self.call("config", "view", "--minify", "--output=json"))["contexts"]
        except RefusalError:  # inside a pod, kubectl needs no kubeconfig
            return self
        namespace = current["context"].get("namespace") or "default"
        options = {"--context": current["name"], "--namespace": namespace}
        options |= dict(option.split("=", 1) for option in self.options)
        return replace(self, options=tuple(f"{name}={value}" for name, value in options.items()))

    def call(self, *arguments: str, manifest: Manifest | None = None) -> str:
        return patiently(lambda: self._call(arguments, manifest), self.closing, self.patience_seconds, "Kubernetes")

    def items(self, kind: str, *arguments: str) -> list[Manifest]:
        return list(json.loads(self.call("get", kind, *arguments, "--output=json"))["items"])

    def job(self, name: str) -> Manifest | None:
        found = self.call("get", "job", name, "--ignore-not-found", "--output=json")
        return dict(json.loads(found)) if found.strip() else None

    def create(self, manifest: Manifest, *options: str) -> None:
        """Our names are unique, so an object that already exists was made by an earlier call whose answer was lost."""
        try:
            self.call("create", "--filename=-", *options, manifest=manifest)
        except RefusalError as error:
            if "AlreadyExists" not in str(error):
                raise

    def follow(self, pod: str, container: str) -> "subprocess.Popen[bytes]":
        command = ["kubectl", *self.options, "logs", "--follow", pod, f"--container={container}"]
        quiet = subprocess.DEVNULL
        return subprocess.Popen(
            command, stdin=quiet, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
        )

    def _call(self, arguments: tuple[str, ...], manifest: Manifest | None) -> str:
        done = run_client(["kubectl", *self.options, *arguments], json.dumps(manifest) if manifest else "")
        if done.returncode:
            lines = [line for line in done.stderr.splitlines() if not re.match(r"[EW]\d{4} |Warning: ", line)]
            message = (
                " ".join(" ".join(lines).split())
                or done.stdout.strip()
                or f"kubectl exited with code {done.returncode}"
            )
            raise (NoAnswerError if _NO_ANSWER.search(message) else RefusalError)(message.rstrip("."))
        return done.stdout
