"""A real kube-apiserver with etcd, the controller manager and the scheduler, on loopback. kubelet.py runs its pods."""

import json
import os
import secrets
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.processes import wait_until

SERVER = "https://127.0.0.1:6443"
NODES = ("n1", "n2")


def kubectl(*arguments, manifest=None, check=True):
    done = subprocess.run(["kubectl", *arguments], input=json.dumps(manifest), capture_output=True, text=True)
    assert not (check and done.returncode), done.stderr
    return done.stdout


def items(kinds, namespace, *options):
    return json.loads(kubectl("get", kinds, f"--namespace={namespace}", "--output=json", *options))["items"]


def new_namespace():
    kubectl("create", "namespace", name := f"test-{secrets.token_hex(3)}")
    wait_until(lambda: items("serviceaccounts", name))
    return name


def add_queue(namespace, name):
    """Kueue's kind of object, without Kueue."""
    schema = {"openAPIV3Schema": {"type": "object"}}
    spec = {"group": "kueue.x-k8s.io", "scope": "Namespaced", "names": {"kind": "LocalQueue", "plural": "localqueues"}}
    spec["versions"] = [{"name": "v1beta1", "served": True, "storage": True, "schema": schema}]
    kind = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "spec": spec}
    kubectl("apply", "--filename=-", manifest=kind | {"metadata": {"name": "localqueues.kueue.x-k8s.io"}})
    queue = {"apiVersion": "kueue.x-k8s.io/v1beta1", "kind": "LocalQueue", "metadata": {"name": name}}
    wait_until(lambda: kubectl("create", "--filename=-", f"--namespace={namespace}", manifest=queue, check=False))


def _write_keys(home):
    """The context `guest` is that of an account without any permission."""
    certificate = ["-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=sandbox", "-keyout", home / "key.pem"]
    addresses = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", home / "certificate.pem"]
    subprocess.run(["openssl", "req", *certificate, *addresses], check=True, capture_output=True)
    tokens = {user: secrets.token_hex(16) for user in ("admin", "guest")}
    (home / "tokens.csv").write_text(f"{tokens['admin']},admin,1,system:masters\n{tokens['guest']},guest,2\n")
    cluster = {"server": SERVER, "certificate-authority": str(home / "certificate.pem")}
    config = {"apiVersion": "v1", "kind": "Config", "current-context": "admin"}
    config["clusters"] = [{"name": "sandbox", "cluster": cluster}]
    config["users"] = [{"name": user, "user": {"token": token}} for user, token in tokens.items()]
    config["contexts"] = [{"name": user, "context": {"cluster": "sandbox", "user": user}} for user in tokens]
    Path(os.environ["KUBECONFIG"]).write_text(json.dumps(config))
    return tokens["admin"]


@contextmanager
def running(home):
    from tests.backends.kubelet import Kubelet

    home.mkdir()
    token, key, certificate = _write_keys(home), home / "key.pem", home / "certificate.pem"
    client = [f"--kubeconfig={os.environ['KUBECONFIG']}", "--leader-elect=false", "--secure-port=0"]
    with ExitStack() as stack:

        def start(*command):
            log = stack.enter_context((home / f"{command[0]}.log").open("wb"))
            stack.callback(stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log)).kill)

        start("etcd", f"--data-dir={home}/etcd", "--unsafe-no-fsync")
        start(
            *("kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", "--bind-address=127.0.0.1"),
            *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none", "--authorization-mode=RBAC"),
            *(
                f"--tls-cert-file={certificate}",
                f"--tls-private-key-file={key}",
                f"--token-auth-file={home}/tokens.csv",
            ),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            *(f"--service-account-issuer={SERVER}", "--service-cluster-ip-range=10.0.0.0/24"),
            "--kubelet-preferred-address-types=InternalIP",
        )
        wait_until(lambda: kubectl("get", "--raw=/readyz", check=False) == "ok")
        start("kube-controller-manager", *client, "--controllers=job,garbagecollector,resourcequota,serviceaccount")
        start("kube-scheduler", *client)
        yield stack.enter_context(Kubelet(home, token))
