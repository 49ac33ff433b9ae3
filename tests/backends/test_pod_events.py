"""Events that the tests' stand-in for the kubelet does not produce."""

import json

from hpsearch.backends.kubernetes.endings import lost_pod, why_waiting
from hpsearch.backends.launch import Launch
from hpsearch.backends.relay.mirror import Mirror
from hpsearch.backends.relay.node import MARK


def event(reason, message="", name="job-0"):
    return {"reason": reason, "message": message, "involvedObject": {"name": name}}


def test_a_volume_that_has_since_been_mounted_is_not_why_a_pod_waits():
    missed = event("FailedMount", 'configmap "job" not found')
    assert "cannot be set up" in why_waiting([], [missed, event("Pulling", name="job-1")], 2)
    assert why_waiting([], [missed, event("Pulling")], 2) == ""


def test_a_conflict_over_a_quota_is_waited_out():
    conflict = event("FailedCreate", 'Error creating: Operation cannot be fulfilled on resourcequotas "gpus"', "job")
    assert "quota" in why_waiting([], [conflict], 2)


def test_a_dead_node_is_no_layouts_fault():
    assert lost_pod([], [event("NodeNotReady")], "trainer").detail == "the pod job-0 lost its node"


def test_a_rejoined_pod_whose_first_lines_were_rotated_away_counts_as_started_and_for_all_of_its_time(tmp_path):
    mirror = Mirror(Launch(script=tmp_path / "run.sh", folder=tmp_path, ranks=1, max_seconds=900, stall_seconds=900))
    mirror.read(0, [f"{MARK}{json.dumps({'log': 'rank0.log', 'at': 0, 'text': 'a', 'seconds': 600.0})}".encode()])
    assert (mirror.started, mirror.ending(None), mirror.seconds) == ({0}, None, 600)
