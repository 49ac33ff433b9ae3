"""tests/backends/test_relayed.py gives such manifests to a real API server."""

import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from hpsearch.backends.kubernetes.manifests import QUEUE_LABEL, Pods, name_of, read_template
from hpsearch.core.cluster import Cluster
from hpsearch.core.errors import InputError

MINE = {"name": "mine", "image": "theirs", "resources": {"limits": {"rdma/hca": 1}}, "args": ["sleep"]}
SPEC = {"containers": [MINE, {"name": "other"}], "volumes": [{"name": "data"}], "hostNetwork": True}


def template_of(document, tmp_path):
    (tmp_path / "pod.yaml").write_text(yaml.safe_dump(document))
    return read_template(tmp_path / "pod.yaml", Cluster())


@pytest.mark.parametrize(
    "document",
    [SPEC, {"kind": "Pod", "spec": SPEC}, {"template": {"spec": SPEC}}, {"spec": {"template": {"spec": SPEC}}}],
)
def test_a_job_keeps_what_the_template_has_and_adds_its_gpus_and_only_a_reference_to_a_secret(document, tmp_path):
    cluster = Cluster(secrets={"HF_TOKEN": "s3cret-value"})
    pods = Pods(cluster=cluster, template=template_of(document, tmp_path), queue=None, gpu_resource="nvidia.com/gpu")
    job = pods.job("name", 2, 8, ["echo", "$(HOME)"])
    spec = job["spec"]["template"]["spec"]
    first, other = spec["containers"]
    assert (first["image"], first["command"], "args" in first, other) == (
        "theirs",
        ["echo", "$$(HOME)"],
        False,
        {"name": "other"},
    )
    assert first["resources"]["limits"] == {"rdma/hca": 1, "nvidia.com/gpu": 8} and {"name": "data"} in spec["volumes"]
    assert spec["dnsPolicy"] == "ClusterFirstWithHostNet" and "HF_TOKEN" in str(job) and "s3cret" not in str(job)
    assert pods.job("name", 2, 8, ["echo", "$(HOME)"]) == job


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (["a list"], "is not a pod"),
        (None, "is not a pod"),
        ({"spec": {"containers": "one"}}, "is not a pod"),
        ({"containers": [{"env": [{"name": "WANDB_API_KEY", "value": "0123456789"}]}]}, "secretKeyRef"),
        ({"containers": [{}, {"args": ["--api-key", "0123456789"]}]}, "a value for --api-key"),
        ({"metadata": {"annotations": {"from": "https://me:pass@git"}}, "spec": {}}, "a key or token"),
    ],
)
def test_a_bad_template_is_named(document, words, tmp_path):
    with pytest.raises(InputError, match=words):
        template_of(document, tmp_path)


def test_a_template_may_refer_to_secrets_and_have_dates_and_a_closing_separator(tmp_path):
    (path := tmp_path / "pod.yaml").write_text(
        "metadata: {annotations: {made: 2026-01-02}}\n"
        "spec:\n"
        "  imagePullSecrets: [{name: registry-secret}]\n"
        "  containers: [{env: [{name: HF_TOKEN, value: $(OTHER_TOKEN)}]}]\n"
        "---\n"
    )
    assert read_template(path, Cluster())["metadata"]["annotations"] == {"made": "2026-01-02"}
    path.write_text(f"{path.read_text()}kind: PersistentVolumeClaim\n")
    with pytest.raises(InputError, match="2 YAML documents"):
        read_template(path, Cluster())


@pytest.mark.parametrize(("queue", "expected"), [(None, "theirs"), ("ours", "ours")])
def test_a_job_as_template_keeps_its_place_in_kueue(queue, expected, tmp_path):
    labels = {QUEUE_LABEL: "theirs", "kueue.x-k8s.io/priority-class": "low"}
    template = template_of({"metadata": {"labels": labels}, "spec": {"template": {"spec": SPEC}}}, tmp_path)
    job = Pods(cluster=Cluster(), template=template, queue=queue, gpu_resource="gpu").job("name", 1, 1, ["true"])
    assert job["spec"]["suspend"] and job["metadata"]["labels"].items() >= (labels | {QUEUE_LABEL: expected}).items()


@given(st.text(), st.text())
def test_any_label_gives_a_name_that_a_service_and_its_pods_can_have(prefix, label):
    assert re.fullmatch(r"[a-z][a-z0-9-]{0,61}[a-z0-9]", f"{name_of(prefix, label, '0123abcd')}-1048575")
