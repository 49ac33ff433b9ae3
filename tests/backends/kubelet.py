"""A stand-in for the kubelets of two nodes, since no container engine runs here. A pod is a process.

It pulls any image but `absent`, mounts ConfigMaps, passes Secrets on, names pods as a headless Service would, and
serves logs. A container whose process is killed with SIGKILL is reported as OOMKilled.
"""

import base64
import json
import os
import re
import signal
import ssl
import subprocess
import threading
import time
import traceback
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import psutil

from tests.backends.kube import NODES, SERVER

PORT = 10250
# It has a /run of its own, as a container would, and an empty folder in place of $1.
CONTAINER = """
[ -n "$1" ] && mount -t tmpfs none "$1"
mount -t tmpfs none /run && mkdir -p "$3" && mount --bind "$2" "$3" && shift 3 && exec "$@"
"""


class Kubelet:
    def __init__(self, home, token):
        self.home, self.hidden, self.processes = home, "", {}
        trust = ssl.create_default_context(cafile=home / "certificate.pem")
        self.api = httpx.Client(base_url=f"{SERVER}/api/v1", verify=trust, headers={"Authorization": f"Bearer {token}"})
        self._over, self._ending = threading.Event(), {}

    def __enter__(self):
        for name in NODES:
            self._register(name)
        self._logs = ThreadingHTTPServer(("127.0.0.1", PORT), _Logs)
        self._logs.kubelet, tls = self, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self.home / "certificate.pem", self.home / "key.pem")
        self._logs.socket = tls.wrap_socket(self._logs.socket, server_side=True)
        for work in (self._logs.serve_forever, self._run):
            threading.Thread(target=work, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._over.set()
        self._logs.shutdown()

    def _register(self, name):
        labels = {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3", "nvidia.com/gpu.memory": "81559", "name": name}
        labels["kubernetes.io/hostname"] = name
        resources = {"cpu": "64", "memory": "256Gi", "pods": "50", "nvidia.com/gpu": "2"}
        status = {"capacity": resources, "allocatable": resources, "conditions": [{"type": "Ready", "status": "True"}]}
        status |= {"addresses": [{"type": "InternalIP", "address": "127.0.0.1"}]}
        status |= {"daemonEndpoints": {"kubeletEndpoint": {"Port": PORT}}}
        self.api.post(
            "/nodes", json={"metadata": {"name": name, "labels": labels}, "status": status}
        ).raise_for_status()
        self._patch(f"/nodes/{name}", {"spec": {"taints": None}})

    def _patch(self, path, changes):
        self.api.patch(path, content=json.dumps(changes), headers={"Content-Type": "application/merge-patch+json"})

    def _run(self):
        while not self._over.wait(0.2):
            try:
                for pod in self.api.get("/pods").json()["items"]:
                    if pod["spec"].get("nodeName"):
                        self._see_to(pod)
            except Exception:
                traceback.print_exc()

    def _see_to(self, pod):
        name, container = pod["metadata"]["name"], pod["spec"]["containers"][0]
        path, process = f"/namespaces/{pod['metadata']['namespace']}/pods/{name}", self.processes.get(name)

        def report(phase, **state):
            status = {"name": container["name"], "image": container["image"], "imageID": "", "restartCount": 0}
            statuses = [status | {"ready": "running" in state, "state": state}]
            self._patch(f"{path}/status", {"status": {"phase": phase, "containerStatuses": statuses}})

        is_deleted, is_over = "deletionTimestamp" in pod["metadata"], pod["status"]["phase"] in ("Succeeded", "Failed")
        if is_over:
            if is_deleted:
                self.api.delete(path, params={"gracePeriodSeconds": 0})
        elif process and (code := process.poll()) is not None:
            _kill_all_of(name)
            reason = {0: "Completed", -signal.SIGKILL: "OOMKilled"}.get(code, "Error")
            report("Failed" if code else "Succeeded", terminated={"exitCode": code % 256, "reason": reason})
        elif is_deleted and process:
            if name not in self._ending:
                self._ending[name] = process.terminate()
        elif is_deleted:
            report("Failed", terminated={"exitCode": 137, "reason": "ContainerStatusUnknown"})
        elif container["image"] == "absent":
            report("Pending", waiting={"reason": "ImagePullBackOff", "message": 'Back-off pulling image "absent"'})
        elif not process:
            with suppress(httpx.HTTPStatusError):  # until its ConfigMap and its Secret are there
                self.processes[name] = self._start(pod, container)
                report("Running", running={})

    def _start(self, pod, container):
        metadata, spec = pod["metadata"], pod["spec"]

        def get(kind, name):
            return self.api.get(f"/namespaces/{metadata['namespace']}/{kind}/{name}").raise_for_status().json()

        environment = {
            "PATH": os.environ["PATH"],
            "GLOO_SOCKET_IFNAME": "lo",
            "HOME": str(self.home),
            "POD": metadata["name"],
        }
        for variable in container.get("env", ()):
            source = variable.get("valueFrom", {})
            if secret := source.get("secretKeyRef"):
                variable["value"] = base64.b64decode(get("secrets", secret["name"])["data"][secret["key"]]).decode()
            elif field := re.fullmatch(r"metadata\.(\w+)\['(.*)'\]", source.get("fieldRef", {}).get("fieldPath", "")):
                variable["value"] = metadata[field[1]][field[2]]
            environment[variable["name"]] = variable.get("value", "")
        volume = next(one for one in spec["volumes"] if "configMap" in one)
        mount = next(one["mountPath"] for one in container["volumeMounts"] if one["name"] == volume["name"])
        files, service = get("configmaps", volume["configMap"]["name"]), get("services", spec["subdomain"])["spec"]
        (folder := self.home / metadata["name"]).mkdir()
        contents = {name: base64.b64decode(text) for name, text in files.get("binaryData", {}).items()}
        for name, content in (contents | {name: text.encode() for name, text in files.get("data", {}).items()}).items():
            (folder / name).write_bytes(content)
        if service["clusterIP"] == "None" and service["selector"].items() <= metadata["labels"].items():
            with Path("/etc/hosts").open("a") as hosts:
                hosts.write(f"127.0.0.1 {spec['hostname']}.{spec['subdomain']}\n")
        command = [_expanded(word, environment) for word in container["command"]]
        with self.log_of(metadata["name"]).open("wb") as log:
            return subprocess.Popen(
                ["unshare", "--mount", "bash", "-c", CONTAINER, "pod", self.hidden, folder, mount, *command],
                env=environment,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def log_of(self, pod):
        return self.home / f"{pod}.log"


def _expanded(word, environment):
    return re.sub(r"\$\$|\$\((\w+)\)", lambda match: environment.get(match[1], match[0]) if match[1] else "$", word)


def _kill_all_of(pod):
    """A container's processes all end with its first."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("POD") == pod:
                process.kill()


class _Logs(BaseHTTPRequestHandler):
    def do_GET(self):
        kubelet, pod = self.server.kubelet, self.path.split("/")[3]
        self.send_response(200)
        self.end_headers()
        with suppress(OSError), kubelet.log_of(pod).open("rb") as log:
            while "follow=true" in self.path and kubelet.processes[pod].returncode is None:
                self.wfile.write(log.read())
                time.sleep(0.05)
            self.wfile.write(log.read())

    def log_message(self, *arguments):
        pass
