import os
from pathlib import Path

import pytest

from hpsearch.backends.ssh.client import surveys
from tests.backends import kube, sshd


@pytest.fixture(scope="session")
def ssh_daemon():
    with sshd.running(Path(os.environ["HPSEARCH_TESTS_SANDBOX"], "ssh")) as hosts:
        yield hosts


@pytest.fixture
def hosts(ssh_daemon):
    ssh_daemon.reset()
    surveys.cache_clear()
    return ssh_daemon


@pytest.fixture(scope="session")
def kubelet():
    with kube.running(Path(os.environ["HPSEARCH_TESTS_SANDBOX"], "kubernetes")) as kubelet:
        yield kubelet


@pytest.fixture
def namespace(kubelet):
    kubelet.hidden = ""
    return kube.new_namespace()


@pytest.fixture
def keys(name, request):
    """Those that choose the backend `name`, with two nodes to be had."""
    if name == "ssh":
        return [*request.getfixturevalue("hosts").keys, "hosts=[one,two]"]
    if name == "kubernetes":
        return ["cluster=kubernetes", f"namespace={request.getfixturevalue('namespace')}", "image=any"]
    return [f"cluster.type={name}"]
