import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

from hpsearch.backends.local import LocalLauncher
from hpsearch.core.files import tail

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
os.environ["OMP_NUM_THREADS"] = "1"  # idle threads spin, and so take the cores from the tests that run beside them
# A shell has its background jobs ignore Ctrl-C, and the searches that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def no_cluster_but_our_own(request, monkeypatch):
    """On a login node, a test must not reach a real cluster."""
    if not request.node.get_closest_marker("backends"):
        for backend in ("ssh.Ssh", "kubernetes.Kubernetes"):
            monkeypatch.setattr(f"hpsearch.backends.{backend}.is_installed", lambda *_: False)
    elif "HPSEARCH_TESTS_SANDBOX" not in os.environ:
        pytest.exit("These tests start servers of their own. Run them with `make test-backends`.")
    if not request.node.get_closest_marker("slurm"):
        monkeypatch.setattr("hpsearch.backends.slurm.Slurm.is_installed", lambda *_: False)
    elif "ClusterName=sandbox" not in tail(Path(os.environ.get("SLURM_CONF", "/nowhere"))):
        pytest.exit("These tests cancel every job. Run them with `make test-slurm`, on a Slurm of their own.")


@pytest.fixture(autouse=True)
def whole_sentences(monkeypatch):
    """No sentence that a test looks for is wrapped."""
    monkeypatch.setenv("COLUMNS", "10000")


@pytest.fixture
def empty_folder_without_gpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(scope="session")
def launcher():
    """Shared, so that torch is imported once for all the tests that start ranks."""
    with LocalLauncher() as launcher:
        yield launcher
