"""Explains why a job has not started, or why it lost a pod. Only running out of memory is the layout's fault."""

from collections.abc import Iterator, Sequence

from hpsearch.backends.kubernetes.client import Manifest
from hpsearch.backends.kubernetes.manifests import INDEX
from hpsearch.backends.launch import Ending
from hpsearch.core.errors import SchedulerError

_NO_IMAGE = ("ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_NO_ROOM = ("exceeded quota", "status unknown for quota", "Operation cannot be fulfilled on resourcequotas")
_NOT_SET_UP = ("FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox")
_DISRUPTIONS = {
    "PreemptionByScheduler": "was preempted",
    "Preempted": "was preempted",
    "Preempting": "was preempted",
    "EvictionByEvictionAPI": "was evicted",
    "DeletionByTaintManager": "was evicted",
    "TaintManagerEviction": "was evicted",
    "TerminationByKubelet": "was evicted",
    "Evicted": "was evicted",
    "DeletionByPodGC": "lost its node",
    "NodeNotReady": "lost its node",
}


def node_of(pod: Manifest) -> int:
    return int(pod["metadata"]["annotations"][INDEX])


def state_of(pod: Manifest, container: str) -> Manifest:
    return next((one.get("state") or {} for one in _statuses(pod) if one["name"] == container), {})


def why_waiting(pods: Sequence[Manifest], events: Sequence[Manifest], nodes: int) -> str:
    """Returns what holds the job up, if anything does. Raises SchedulerError if waiting cannot help."""
    for pod in pods:
        for status in _statuses(pod):
            waiting = (status.get("state") or {}).get("waiting") or {}
            if waiting.get("reason") in _NO_IMAGE:
                fix = "Correct cluster.image, or add imagePullSecrets to cluster.pod_template"
                raise SchedulerError(f"The image {status['image']} cannot be pulled: {_words(waiting)}. {fix}.")
            if waiting.get("message"):
                return f"its container cannot start ({_words(waiting)})"
        if unplaced := next((one for one in _conditions(pod) if one.get("reason") == "Unschedulable"), None):
            return f"a pod cannot be scheduled ({_words(unplaced)})"
    # A warning outlives its cause. A pod often misses its ConfigMap at first, which is created just after the job.
    set_up = {event["involvedObject"]["name"] for event in events if event.get("reason") in ("Pulling", "Pulled")}
    for event in reversed(events):
        if event.get("reason") == "FailedCreate" and len(pods) < nodes:
            if any(words in _words(event) for words in _NO_ROOM):
                return f"the namespace's quota has no room ({_words(event)})"
            raise SchedulerError(f"Kubernetes refuses a trial's pods: {_words(event)}.")
        if event.get("reason") in _NOT_SET_UP and event["involvedObject"]["name"] not in set_up:
            return f"a pod cannot be set up ({_words(event)})"
    return ""


def lost_pod(pods: Sequence[Manifest], events: Sequence[Manifest], container: str) -> Ending | None:
    """Once a pod fails, the job deletes its other pods. So a deletion is reported only if no other cause is found."""
    for pod in pods:
        if state_of(pod, container).get("terminated", {}).get("reason") == "OOMKilled":
            return Ending("host_oom", node_of(pod), -9)
    reasons = [(pod["metadata"]["name"], one) for pod in pods for one in (*_conditions(pod), pod.get("status", {}))]
    for name, found in (*reasons, *((event["involvedObject"]["name"], event) for event in events)):
        if (what := _DISRUPTIONS.get(found.get("reason", ""))) and found.get("status") != "False":
            return Ending("lost", detail=f"the pod {name} {what}")
    for pod in pods:
        if pod.get("status", {}).get("phase") == "Failed" or pod["metadata"].get("deletionTimestamp"):
            how = "was deleted" if pod["metadata"].get("deletionTimestamp") else f"failed ({_why_failed(pod)})"
            return Ending("lost", detail=f"the pod {pod['metadata']['name']} {how}")
    return None


def _why_failed(pod: Manifest) -> str:
    ends = ((one["name"], (one.get("state") or {}).get("terminated")) for one in _statuses(pod))
    codes = (
        f"{name} exited with code {end['exitCode']}: {_words(end)}" for name, end in ends if end and end["exitCode"]
    )
    return next(codes, _words(pod["status"]))


def _statuses(pod: Manifest) -> Iterator[Manifest]:
    for key in ("initContainerStatuses", "containerStatuses"):
        yield from pod.get("status", {}).get(key) or ()


def _conditions(pod: Manifest) -> list[Manifest]:
    return list(pod.get("status", {}).get("conditions") or ())


def _words(found: Manifest) -> str:
    return " ".join(str(found.get("message") or found.get("reason") or "no reason was given").split()).rstrip(".")
