"""Runs each launch as a Job, which outlives a killed controller. Its pods send their files back through their logs."""

import json
import secrets
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hpsearch.backends.kubernetes import endings, manifests
from hpsearch.backends.kubernetes.client import Kubectl, Manifest
from hpsearch.backends.kubernetes.manifests import FILES, JOB_LABEL, QUEUE_LABEL, Pods
from hpsearch.backends.launch import Ending, Launch, NotStartedError, Watcher
from hpsearch.backends.patience import RefusalError
from hpsearch.backends.relay.mirror import Mirror
from hpsearch.backends.relay.node import STARTED_FILE
from hpsearch.backends.relay.order import NODE_PROGRAM, order_of
from hpsearch.backends.submitter import Submitter
from hpsearch.core.errors import SchedulerError
from hpsearch.core.files import tail, write_atomically
from hpsearch.core.units import counted

RECORD = "kubernetes_job"  # this file names the job, from before the job is created until it has been deleted
_MANIFESTS = "kubernetes.json"
_COMMAND = ("sh", "-c", f'exec "$(command -v python3 || echo python)" -I {FILES}/node.py {FILES}/order.json')
_NEEDS = (
    ("list", "pods"),
    ("get", "pods"),
    ("get", "pods", "--subresource=log"),
    ("get", "jobs.batch"),
    ("delete", "jobs.batch"),
    ("list", "events"),
)
_WATCH_SECONDS, _DELETED_POLL_SECONDS, _DELETING_SECONDS, _LAST_LINES_SECONDS = 0.1, 0.5, 90, 5
_SPARE_SECONDS = 300  # the controller and node.py should end a trial before the job's own deadline does


def cancel_left_over(folder: Path) -> bool:
    """Deletes the job that is recorded in this folder, if there is one, and waits until its pods are gone."""
    if not (record := tail(folder / RECORD)):
        return False
    options, name = (json.loads(record)[key] for key in ("options", "name"))
    kubectl = Kubectl(tuple(options), patience_seconds=10)
    # kubectl's own wait needs permission to watch jobs, and without it always lasts until its timeout.
    kubectl.call("delete", "job", name, "--ignore-not-found", "--cascade=foreground", "--wait=false")
    until = time.monotonic() + _DELETING_SECONDS  # the pods of a dead node linger
    while kubectl.job(name) and time.monotonic() < until:
        time.sleep(_DELETED_POLL_SECONDS)
    with suppress(RefusalError):  # the job owned these, so the garbage collector deletes them in any case
        kubectl.call("delete", "service,configmap", name, "--ignore-not-found", "--wait=false")
    (folder / RECORD).unlink(missing_ok=True)
    return True


class JobLauncher(Submitter):
    def __init__(
        self, pods: Pods, kubectl: Kubectl, workdir: str | None, pending_seconds: float, tell: Callable[[str], None]
    ) -> None:
        super().__init__(kubectl.closing, tell)
        self._pods, self._kubectl, self._workdir, self._pending_seconds = pods, kubectl, workdir, pending_seconds

    def _withdraw(self, folder: Path) -> None:
        cancel_left_over(folder)

    def _how_to_withdraw(self, folder: Path) -> str:
        return f"It is named in {folder / RECORD}."

    def admit(self, launch: Launch) -> str:
        """Checks the manifests with a server-side dry run, and then the account's permissions and the queue."""
        name = manifests.name_of(self._pods.cluster.job_name_prefix, "test", secrets.token_hex(4))
        for manifest in (*self._manifests(name, launch, {}), *self._secrets(name)):
            self._create(manifest, "--dry-run=server")
        for need in _NEEDS:
            try:
                self._kubectl.call("auth", "can-i", *need)
            except RefusalError:
                what = " ".join(need).replace(" --subresource=", "/")
                raise SchedulerError(
                    f"A permission is missing: your account is not allowed to {what} in this namespace."
                ) from None
        if queue := self._pods.queueing.get(QUEUE_LABEL):
            self._require_queue(queue)
        return f"Kubernetes accepts a trial's job of {counted(launch.nodes, 'pod')}"

    def _require_queue(self, queue: str) -> None:
        """Kubernetes accepts a job whose queue does not exist, and leaves it suspended for ever."""
        try:
            self._kubectl.call("get", "localqueues.kueue.x-k8s.io", queue)
        except RefusalError as error:
            if "doesn't have a resource type" in str(error):
                raise SchedulerError(
                    f"Kueue is not installed, so nothing would start a job in the queue {queue}. Remove cluster.queue."
                ) from None
            if "NotFound" in str(error):  # an account that may not read queues can still use them
                raise SchedulerError(
                    f"This namespace has no queue {queue}. Take cluster.queue from `kubectl get localqueues`."
                ) from None

    def can_rejoin(self, folder: Path) -> bool:
        return (folder / RECORD).exists()

    def run(self, launch: Launch, watcher: Watcher | None = None) -> Ending:
        folder = launch.folder
        folder.mkdir(parents=True, exist_ok=True)
        self._live.add(folder)
        name = self._submit(launch)
        streams: dict[int, _Stream] = {}
        try:
            mirror = Mirror(launch)
            ending = replace(self._follow(name, launch, mirror, streams, watcher), seconds=mirror.seconds)
            cancel_left_over(folder)
            for stream in streams.values():
                stream.reader.join(_LAST_LINES_SECONDS)
        finally:
            for stream in streams.values():
                stream.close()
        self._live.discard(folder)
        return ending

    def _submit(self, launch: Launch) -> str:
        """Creates the job and returns its name. If a killed controller made the job, only missing parts are added."""
        folder, kubectl = launch.folder, self._kubectl
        record = json.loads(tail(folder / RECORD) or "{}")
        name = record.get("name")
        if name and tuple(record["options"]) != kubectl.options:  # the job is in another namespace or cluster
            cancel_left_over(folder)
        if name and kubectl.job(name):
            self._tell(f"Rejoined the job {name}.")
        else:
            if name and (folder / STARTED_FILE).exists():  # the old job's files must not pass for a new job's
                return str(name)  # `_follow` reports the job as lost, and the trial is repeated in an empty folder
            name = manifests.name_of(self._pods.cluster.job_name_prefix, launch.label, secrets.token_hex(4))
            order = order_of(launch, self._pods.cluster, self._workdir, manifests.first_pod(name)) | {
                "meets": launch.nodes > 1
            }
            files = {"node.py": NODE_PROGRAM.read_text(), "order.json": json.dumps(order)}
            write_atomically(folder / _MANIFESTS, json.dumps(self._manifests(name, launch, files), indent=1))
        job, *others = json.loads((folder / _MANIFESTS).read_text())
        with self._submitting:
            write_atomically(folder / RECORD, json.dumps({"name": name, "options": kubectl.options}))
            self._create(job)
            owner = kubectl.job(name)
            for manifest in (*others, *self._secrets(name)) if owner else ():
                self._create(manifests.owned_by(owner or {}, manifest))
        return str(name)

    def _create(self, manifest: Manifest, *options: str) -> None:
        try:
            self._kubectl.create(manifest, *options)
        except RefusalError as error:
            text, kind = str(error).replace('error when creating "STDIN": ', ""), manifest["kind"]
            if "namespaces" in text and "not found" in text:
                raise SchedulerError(f"Kubernetes has no such namespace: {text}. Correct cluster.namespace.") from None
            why = (
                "A quota has no room"
                if "exceeded quota" in text
                else "A permission is missing, or cluster.namespace is mistyped"
                if "cannot create" in text
                else "Kubernetes refused it"
            )
            raise SchedulerError(f"Cannot create a trial's {kind}. {why}: {text}.") from None

    def _manifests(self, name: str, launch: Launch, files: dict[str, str]) -> list[Manifest]:
        # Without a controller, pods that wait for one that never starts would hold their GPUs for ever.
        deadline = round(self._pending_seconds + launch.startup_seconds + launch.max_seconds + _SPARE_SECONDS)
        gpus = launch.ranks // launch.nodes * launch.on_gpus
        job = self._pods.job(name, launch.nodes, gpus, _COMMAND, activeDeadlineSeconds=deadline)
        return [job, manifests.config_map(name, files), manifests.service(name)]

    def _secrets(self, name: str) -> list[Manifest]:
        return [manifests.secret(name, self._pods.cluster.secrets)] * bool(self._pods.cluster.secrets)

    def _follow(
        self, name: str, launch: Launch, mirror: Mirror, streams: dict[int, "_Stream"], watcher: Watcher | None
    ) -> Ending:
        wait, asked_at, poll_seconds = (
            _Wait(launch, self._pending_seconds, self._tell),
            -1e9,
            self._pods.cluster.poll_seconds,
        )
        while not self._closing.wait(_WATCH_SECONDS):
            ending = mirror.ending(watcher)
            if ending and ending.reason in ("finished", "stopped"):
                return ending
            is_unsure = len(mirror.started) < launch.nodes or any(
                one.is_closed and not mirror.has_ended(node) for node, one in streams.items()
            )
            if not ending and time.monotonic() - asked_at < (min(poll_seconds, 2) if is_unsure else poll_seconds):
                continue
            # A rank may have failed only because a peer was evicted, so Kubernetes is asked before the rank is blamed.
            job, asked_at = self._kubectl.job(name), time.monotonic()
            pods = self._kubectl.items("pods", f"--selector={JOB_LABEL}={name}")
            if lost := self._loss(name, job, pods, launch, mirror, streams):
                return lost
            if ending:  # the pods of a dead node look healthy for minutes, and only an event shows what happened
                dead_nodes = [event for event in self._events(name) if event.get("reason") == "NodeNotReady"]
                return endings.lost_pod((), dead_nodes, self._pods.container_name) or ending
            for pod in pods:
                node, state = endings.node_of(pod), endings.state_of(pod, self._pods.container_name)
                is_unread = node not in streams or (streams[node].is_closed and node not in mirror.done)
                if is_unread and {"running", "terminated"} & set(state):
                    streams[node] = _Stream(
                        self._kubectl.follow(pod["metadata"]["name"], self._pods.container_name), node, mirror
                    )
            if len(mirror.started) < launch.nodes:
                assert job
                is_queued = job["spec"].get("suspend")
                why = "" if is_queued else endings.why_waiting(pods, self._events(name), launch.nodes)
                wait.see(
                    name,
                    f"{_queue_of(job)} has not admitted it" if is_queued else why,
                    bool(is_queued),
                    mirror,
                )
        raise RuntimeError("the launcher is closed")

    def _loss(
        self,
        name: str,
        job: Manifest | None,
        pods: Sequence[Manifest],
        launch: Launch,
        mirror: Mirror,
        streams: dict[int, "_Stream"],
    ) -> Ending | None:
        container, present = self._pods.container_name, {endings.node_of(pod) for pod in pods}
        if not job or job["metadata"].get("deletionTimestamp"):
            return Ending("lost", detail="someone else deleted its job")
        if job["spec"].get("suspend") and streams:
            return Ending("lost", detail=f"it was preempted by {_queue_of(job)}")
        has_failed = job.get("status", {}).get("failed") or any(
            node not in present and not mirror.has_ended(node) for node in streams
        )
        if not (has_failed or endings.lost_pod(pods, (), container)):
            return None
        lost = endings.lost_pod(pods, self._events(name), container) or Ending(
            "lost", detail="one of its pods vanished"
        )
        if "exited with code" in lost.detail and not mirror.started:
            words = [self._last_words(pod) for pod in pods if pod["status"].get("phase") == "Failed"]
            raise SchedulerError(
                f"A trial could not start: {lost.detail}. {' '.join(words[:1])} The image needs bash and python3."
            )
        return replace(lost, rank=lost.rank * launch.processes // launch.nodes)

    def _last_words(self, pod: Manifest) -> str:
        with suppress(RefusalError):
            return self._kubectl.call(
                "logs", pod["metadata"]["name"], f"--container={self._pods.container_name}", "--tail=1"
            ).strip()
        return ""

    def _events(self, name: str) -> list[Manifest]:
        """Returns the events of the job and of its pods, including pods that have been deleted."""
        return [
            event for event in self._kubectl.items("events") if event["involvedObject"].get("name", "").startswith(name)
        ]


def _queue_of(job: Manifest) -> str:
    """A cluster may give a job a default queue, or suspend it without naming one."""
    return f"the queue {job['metadata'].get('labels', {}).get(QUEUE_LABEL, '')}".strip()


class _Stream:
    def __init__(self, kubectl: "subprocess.Popen[bytes]", node: int, mirror: Mirror) -> None:
        self._kubectl, self.reader = kubectl, threading.Thread(target=self._read, args=(node, mirror), daemon=True)
        self.reader.start()

    @property
    def is_closed(self) -> bool:
        return not self.reader.is_alive()

    def close(self) -> None:
        self._kubectl.kill()
        self.reader.join()

    def _read(self, node: int, mirror: Mirror) -> None:
        with self._kubectl:
            mirror.read(node, self._kubectl.stdout or ())


class _Wait:
    """Limits the wait for a job to start. Time in a queue is unlimited, but other obstacles may never go away."""

    def __init__(self, launch: Launch, pending_seconds: float, tell: Callable[[str], None]) -> None:
        self._launch, self._pending_seconds, self._tell, self._told = launch, pending_seconds, tell, set[str]()
        self._start = self._admitted = time.monotonic()

    def see(self, name: str, why: str, is_queued: bool, mirror: Mirror) -> None:
        now, launch = time.monotonic(), self._launch
        if why and (kind := why.partition(" (")[0]) not in self._told:
            self._told.add(kind)
            self._tell(f"The job {name} is waiting: {why}.")
        self._admitted = now if is_queued else self._admitted
        reason = why or next(iter(mirror.other_output.values()), "") or "its pods have not all started and connected"
        if launch.wait_seconds is not None and now - self._start > launch.wait_seconds:
            raise NotStartedError(
                f"the job had not started after {launch.wait_seconds:g} s ({reason}), and was deleted"
            )
        if now - self._admitted > self._pending_seconds + launch.startup_seconds * (not why):
            raise SchedulerError(
                f"A trial has not started after {now - self._admitted:.0f} s: {reason}. "
                "To wait longer, raise cluster.pending_seconds."
            )
