"""The program that runs a launch on a pod or an SSH host."""

import json
import subprocess
import sys

from hpsearch.backends.launch import Launch
from hpsearch.backends.relay.mirror import Mirror
from hpsearch.backends.relay.order import NODE_PROGRAM, order_of
from hpsearch.core.cluster import Cluster
from tests.processes import assert_all_end

# Once the trainer runs, SIGTERM arrives before every line of the node's program and of the libraries that it calls.
PESTERED = """
import os, runpy, signal, sys

def pester(*_):
    if os.path.exists("pid"):
        signal.raise_signal(signal.SIGTERM)
    return pester

del sys.argv[0]
sys.settrace(pester)
runpy.run_path(sys.argv[0], run_name="__main__")
sys.settrace(None)
"""


def test_a_pod_that_is_deleted_ends_its_trainer_at_whichever_line_the_signal_arrives(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "trial").mkdir()
    (script := folder / "run.sh").write_text("echo $$ >new; mv new pid; exec sleep 90")
    launch = Launch(script=script, folder=folder, ranks=1, max_seconds=900, stall_seconds=900)
    (tmp_path / "order.json").write_text(json.dumps(order_of(launch, Cluster(), None, "")))
    node = subprocess.run([sys.executable, "-c", PESTERED, NODE_PROGRAM, "order.json"], capture_output=True, timeout=60)
    (mirror := Mirror(launch)).read(0, node.stdout.splitlines())
    assert (node.returncode, mirror.done) == (0, {0}), node.stderr
    assert_all_end([int((tmp_path / "pid").read_text())])
