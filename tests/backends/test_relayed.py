"""Whole searches on a real sshd and a real Kubernetes, whose nodes cannot see the results folder."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from transformers import LlamaConfig, LlamaForCausalLM

from hpsearch.backends.kubernetes import jobs
from hpsearch.cli import main
from tests import toy_server
from tests.backends.kube import add_queue, items, kubectl
from tests.builders import read_rows
from tests.processes import assert_all_end, wait_until
from tests.real_trainers.test_own_jobs import PROGRAM

pytestmark = pytest.mark.backends
BOTH = pytest.mark.parametrize("name", ["ssh", "kubernetes"])
ON_SSH, ON_KUBERNETES = (pytest.mark.parametrize("name", [name]) for name in ("ssh", "kubernetes"))

MAIN = Path(__file__).parents[2] / "main.py"
OUT = Path("unshared/it's $(here)")
SUMMARY, FAILED, LAUNCH = (
    OUT / "final_result" / name for name in ("final_summary_2nodes.csv", "failed_jobs_2nodes.csv", "launch")
)
JOB = ["search_config=llama/tiny", "hardware=cpu", f"logs={OUT}", "num_nodes=2", "gpus_per_node=1", "poll_seconds=0.3"]
AWKWARD, SECRET = "a b $(touch ran) $HOME 'c' \"d\"", "s3cret-of-the-tests"
TWO_H100S = "for _ in 1 2; do echo 'NVIDIA H100 80GB HBM3, 81559'; done"
# TP 2 is the fastest. It waits while there is a file `hold`, and writes down what it was given.
TRAINER = """
echo $$ >>"pids$NODE_RANK"
printf '%s|' "$NODE_RANK" "$MASTER_ADDR" "${MY_TOKEN:-}" "${MINE:-}" "$@" >"given$NODE_RANK"
[ -z "${HPSEARCH_TRIAL:-}" ] || touch "$HPSEARCH_LOG_DIR/mine" || exit 9
while [ -e hold ]; do echo waiting; sleep 0.1; done
for step in $(seq 8); do echo "step_time: 0.$((5 - 2 * HPSEARCH_TP + HPSEARCH_PP)) step: $step"; done
"""
OWN = ["engine=command", "engine.command=bash train.sh", "engine.knobs=[tp,pp]", "mbs=1", "zero=0", "ckpt=0", "vp=1"]
ONE = [*OWN, "tp=2", "pp=1", "limit_search_runs=1"]


@pytest.fixture(autouse=True)
def unshared(name, keys, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.sh").write_text(TRAINER)
    (folder := tmp_path / "unshared").mkdir()
    if name == "ssh":
        request.getfixturevalue("hosts").hide(folder)
    else:
        request.getfixturevalue("kubelet").hidden = str(folder)


def pids():
    return [int(pid) for path in Path().glob("pids*") for pid in path.read_text().split()]


def held(count=2):
    wait_until(lambda: len(pids()) >= count)
    return pids()


@contextmanager
def controller(keys, *more):
    """A failed test shows what the search printed, and does not wait for it."""
    Path("hold").touch()
    command = [sys.executable, MAIN, *JOB, *keys, *ONE, *more]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as search:
        try:
            yield search
        finally:
            search.kill()
            print(search.stdout.read())


def meanwhile(mishap):
    """Once both nodes run. After that, trials are no longer held."""

    def befall():
        held()
        try:
            mishap()
            assert_all_end(pids()[:1])
        finally:
            Path("hold").unlink()

    Path("hold").touch()
    threading.Thread(target=befall, daemon=True).start()


def files():
    return {path: path.read_bytes() for path in OUT.rglob("*") if path.is_file()}


@BOTH
def test_the_built_in_engine_is_searched_over_tp_and_pp_on_two_nodes(keys):
    space = ["tp=[1,2]", "pp=[1,2]", "min_model_parallel_size=2", "mbs=2", "zero=0", "ckpt=0", "vp=1", "strategy=grid"]
    assert main([*JOB, *keys, *space, f"cluster.python={sys.executable}", "limit_search_runs=2"]) == 0
    assert {(row["TP"], row["PP"], row["Source"]) for row in read_rows(SUMMARY)} == {
        ("2", "1", "measured"),
        ("1", "2", "measured"),
    }


@BOTH
def test_a_trainer_is_timed_and_then_launched_with_text_as_text_and_its_secret_in_no_file(name, keys, monkeypatch):
    Path("activate").write_text("[ $# = 0 ]")  # conda's takes its first argument for the name of an environment
    variables = [f"environment.MINE={AWKWARD}", f"environment.MY_TOKEN={SECRET}", "cluster.setup=[source ./activate]"]
    assert main([*JOB, *keys, *OWN, "tp=[1,2]", "pp=[1,2]", "strategy=grid", "limit_search_runs=3", *variables]) == 0
    assert [(row["TP"], row["PP"], row["Time per Step"]) for row in read_rows(SUMMARY)][:2] == [
        ("2", "1", "0.2"),
        ("1", "1", "0.4"),
    ]
    assert Path("given1").read_text().split("|")[2:4] == [SECRET, AWKWARD]
    assert not any(SECRET.encode() in content for content in files().values()) and (LAUNCH / "train.sbatch").exists()
    for path in Path().glob("given*"):
        path.unlink()
    launcher = ["bash", LAUNCH / {"ssh": "train.ssh.sh", "kubernetes": "train.k8s.sh"}[name]]
    assert "MY_TOKEN" in subprocess.run(launcher, capture_output=True, text=True).stderr
    subprocess.run([*launcher, "--data", AWKWARD], check=True, env=os.environ | {"MY_TOKEN": SECRET})
    wait_until(
        lambda: all(Path(f"given{node}").exists() and "--data" in Path(f"given{node}").read_text() for node in (0, 1))
    )
    first, second = (Path(f"given{node}").read_text().split("|") for node in (0, 1))
    assert first[1:] == second[1:] and second[2:] == [SECRET, AWKWARD, "--data", AWKWARD, ""]
    assert not list(Path().rglob("ran"))


@BOTH
def test_a_users_own_script_is_timed_and_its_winner_is_launched(name, keys, capsys):
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2)).save_pretrained("model")
    Path("train.py").write_text(PROGRAM)
    Path("job.sh").write_text(
        f"{sys.executable} train.py --model_name_or_path model --block_size 16 --per_device_train_batch_size 1 "
        "--gradient_accumulation_steps 16 --use_cpu --max_steps 4 --output_dir saved\n"
    )
    search = ["from_job=job.sh", "hardware=cpu", f"logs={OUT}", "mbs=16", "ckpt=0", "poll_seconds=0.3", "prices.cpu=1"]
    brief = ["strategy=grid", "limit_search_runs=2", "max_steps_per_run=6"]  # neither layout is timed again
    assert main([*search, *keys, *brief, "environment.OMP_NUM_THREADS=1"]) == 0
    rows = read_rows(OUT / "final_result/final_summary_1nodes.csv")
    assert {(row["MBS"], row["Baseline"], row["Source"]) for row in rows} == {
        ("16", "False", "measured"),
        ("1", "True", "measured"),
    }
    output = capsys.readouterr().out
    assert "core-hours (a cost of" in output and "GPU-hours" not in output
    subprocess.run(re.search(r"(?m)^Launch .*\n +(.*)", output)[1], shell=True, check=True)
    wait_until(Path("saved/config.json").exists)


@ON_SSH
def test_a_server_of_two_hosts_is_timed_under_traffic(keys):
    toy = f"{sys.executable} {toy_server.__file__}"
    Path("serve.sh").write_text(
        f'echo $$ >"pids$NODE_RANK"; [ "$NODE_RANK" = 0 ] && exec {toy} serve "$1"; exec sleep 600'
    )
    server = ["run.engine=command", "run.command=bash serve.sh {port} {pp}", f"load_generator={toy} drive", "run.pp=2"]
    assert main([*JOB, *keys, *server, "concurrency=2", "num_requests=20", "limit_search_runs=1"]) == 0
    assert read_rows(OUT / "final_result/serving_summary.csv")[0]["TPOT [ms]"] == "10.0"
    assert_all_end(held())


@BOTH
def test_the_doctor_reaches_both_nodes(keys, capsys):
    assert main([*JOB, *keys, *OWN, f"cluster.python={sys.executable}", "action=doctor"]) == 0
    assert "across nodes" in " ".join(capsys.readouterr().out.split())


@BOTH
def test_ctrl_c_leaves_no_rank_running(name, keys, request):
    with controller(keys) as search:
        ranks = held()
        search.send_signal(signal.SIGINT)
        assert search.wait(60) == 130
    assert_all_end(ranks)
    assert name == "ssh" or not items("jobs,pods,services", request.getfixturevalue("namespace"))


@BOTH
def test_a_setup_that_fails_on_one_node_is_no_layouts_fault(keys, capsys):
    Path("setup.sh").write_text('[ "$NODE_RANK" = 0 ] || { until [ -e pids0 ]; do sleep 0.1; done; source absent.sh; }')
    assert main([*JOB, *keys, *ONE, "cluster.setup=[source setup.sh]"]) == 1
    error = " ".join(capsys.readouterr().err.split())
    assert "failed on node 1" in error and "absent.sh" in error and not FAILED.exists()


@BOTH
def test_a_mistyped_place_is_named_and_leaves_earlier_results_untouched(name, keys, capsys):
    assert main([*JOB, *keys, *ONE]) == 0
    before, slip = files(), {"ssh": "hosts=[one,down]", "kubernetes": "namespace=mistyped"}[name]
    assert main([*JOB, *keys, *ONE, slip, "seq_length=64"]) == 1
    assert ("down (" if name == "ssh" else '"mistyped" not found') in capsys.readouterr().err and files() == before


@BOTH
def test_the_cards_are_found(name, keys, request, capsys):
    for host in ("one", "two") * (name == "ssh"):
        request.getfixturevalue("hosts").install(host, "nvidia-smi", TWO_H100S)
    size = ["num_nodes=2", "gpus_per_node=2"] * (name == "kubernetes")
    assert main(["search_config=gpt3/0.126b", *keys, *size, "action=plan"]) == 0
    assert "on 2 nodes of 2 x NVIDIA H100 80GB HBM3" in capsys.readouterr().out


@ON_SSH
def test_a_host_without_its_gpus_or_with_an_old_python_is_named_before_any_trial(keys, hosts, capsys):
    hosts.install("one", "nvidia-smi", TWO_H100S)
    assert main(["search_config=llama/tiny", f"logs={OUT}", *keys, *OWN]) == 2
    assert "shows 0 on two" in " ".join(capsys.readouterr().err.split())
    for program in ("python3", "python"):
        hosts.install("two", program, "exit 1")
    assert main([*JOB, *keys, *ONE, "cluster.python=python3"]) == 1
    assert "two (it has no Python 3.8" in " ".join(capsys.readouterr().err.split()) and not OUT.exists()


@ON_SSH
def test_a_first_host_that_is_reached_on_loopback_gives_the_others_its_own_address(keys, hosts):
    hosts.install("one", "hostname", "echo 127.0.0.2 127.0.0.3")
    assert main([*JOB, *keys, *ONE]) == 0
    assert Path("given1").read_text().split("|")[1] == "127.0.0.2"


@ON_SSH
def test_hosts_log_in_a_few_at_a_time(keys, hosts, monkeypatch):
    monkeypatch.setattr("hpsearch.backends.ssh.client.LOGINS_AT_ONCE", 1)
    alone = f"mkdir {Path.cwd()}/logging_in && sleep 0.5 && rmdir {Path.cwd()}/logging_in"
    for host in ("one", "two"):
        hosts.install(host, "mine", f'{alone} && exec {sys.executable} "$@"; exit 1')
        for program in ("python3", "python"):
            hosts.install(host, program, "exit 1")
    assert main([*JOB, *keys, *ONE, "cluster.python=~/bin/mine"]) == 0


@ON_SSH
def test_a_killed_controller_leaves_no_rank_on_the_hosts(keys):
    with controller(keys) as search:
        ranks = held()
        search.kill()
    assert_all_end(ranks)


def session_of(rank):
    return next(parent for parent in psutil.Process(rank).parents() if parent.name().startswith("sshd"))


@ON_SSH
def test_a_dropped_connection_ends_the_ranks_of_both_hosts_and_the_trial_is_repeated(keys, capsys):
    meanwhile(lambda: session_of(int(Path("pids1").read_text())).kill())
    assert main([*JOB, *keys, *ONE]) == 0
    assert "1 repeat after faults" in capsys.readouterr().out
    assert_all_end(pids())


@ON_SSH
def test_a_connection_that_falls_silent_ends_its_rank(keys, monkeypatch):
    monkeypatch.setattr("hpsearch.backends.ssh.sessions.SILENCE_SECONDS", 3)

    def freeze():
        session = session_of(rank := int(Path("pids1").read_text()))
        session.suspend()
        assert_all_end([rank])
        session.kill()

    meanwhile(freeze)
    assert main([*JOB, *keys, *ONE, "retries=0"]) == 1
    assert "the connection to two was lost" in read_rows(FAILED)[0]["Error Message"]


@ON_SSH
def test_an_unknown_host_key_is_neither_accepted_nor_asked_about(keys, hosts, capsys):
    known = (hosts.home / "known_hosts").read_text()
    assert main([*JOB, *keys, *ONE, "hosts=[one,stranger]"]) == 1
    assert "stranger (Host key verification failed" in capsys.readouterr().err
    assert (hosts.home / "known_hosts").read_text() == known and not OUT.exists()


@ON_SSH
def test_hosts_that_lack_this_folder_use_their_workdir(keys, hosts, tmp_path):
    for host in ("one", "two"):
        (hosts.home_of(host) / "code").mkdir()
        (hosts.home_of(host) / "code/train.sh").write_text(TRAINER)
    hosts.hide(tmp_path.parent)
    Path("hostfile").write_text("one slots=1\ntwo slots=1\n")
    job = [one for one in (*JOB, *keys) if not one.startswith(("hosts=", "num_nodes=", "gpus_per_node="))]
    assert main([*job, "hostfile=hostfile", "workdir=~/code", *ONE]) == 0
    subprocess.run(["bash", LAUNCH / "train.ssh.sh", "mine"], check=True)
    assert (hosts.home_of("two") / "code/given1").read_text() == "1|127.0.0.11|||mine|"


@ON_SSH
def test_production_outlives_its_launcher_and_is_not_started_twice_and_can_be_stopped(keys, hosts):
    hosts.share_home()
    assert main([*JOB, *keys, *ONE]) == 0
    Path("hold").touch()
    launcher, earlier = ["bash", LAUNCH / "train.ssh.sh"], set(pids())
    with subprocess.Popen(launcher, start_new_session=True, stdout=subprocess.DEVNULL) as first:
        ranks = set(held(4)) - earlier
        os.killpg(first.pid, signal.SIGKILL)
    assert "is running this job already" in subprocess.run(launcher, capture_output=True, text=True).stderr
    assert all(map(psutil.pid_exists, ranks))
    subprocess.run([*launcher, "stop"], check=True)
    assert_all_end(ranks)


@ON_SSH
def test_a_production_job_that_fails_on_one_host_leaves_no_worker_on_any(keys):
    """As torchrun's do, the workers leave their starter's process group. 255 is also ssh's code for a lost host."""
    assert main([*JOB, *keys, *ONE]) == 0
    Path("train.sh").write_text(
        'setsid sleep 600 & echo $! >"worker$NODE_RANK"; [ "$NODE_RANK" = 0 ] && wait\n'
        "until [ -s worker0 ]; do sleep 0.1; done; exit 255"
    )
    assert subprocess.run(["bash", LAUNCH / "train.ssh.sh"], timeout=120).returncode == 1
    assert_all_end([int(Path(f"worker{node}").read_text()) for node in (0, 1)])


@ON_KUBERNETES
def test_the_documented_permissions_are_enough_and_delay_no_trial(keys, namespace, monkeypatch):
    monkeypatch.setattr(jobs, "_DELETING_SECONDS", 600)  # only a wait that runs out can take this long
    verbs = {"jobs.batch,services,configmaps": "create,get,delete", "pods,events": "get,list", "pods/log": "get"}
    for number, (kinds, allowed) in enumerate((verbs | {"secrets": "create,delete"}).items()):
        kubectl("create", "role", f"role{number}", f"--resource={kinds}", f"--verb={allowed}", "-n", namespace)
        kubectl("create", "rolebinding", f"role{number}", f"--role=role{number}", "--user=guest", "-n", namespace)
    start = time.monotonic()
    assert main([*JOB, *keys, *ONE, "context=guest", f"environment.MY_TOKEN={SECRET}"]) == 0
    assert time.monotonic() - start < jobs._DELETING_SECONDS and not items("jobs,pods", namespace)
    wait_until(lambda: not items("secrets", namespace))
    subprocess.run(["bash", LAUNCH / "train.k8s.sh"], check=True, env=os.environ | {"MY_TOKEN": SECRET})


@ON_KUBERNETES
def test_switching_the_current_context_does_not_move_a_running_search(keys, namespace, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", shutil.copy(os.environ["KUBECONFIG"], str(tmp_path / "kubeconfig")))

    def switch():
        held()
        kubectl("config", "use-context", "guest")
        Path("hold").unlink()

    Path("hold").touch()
    threading.Thread(target=switch, daemon=True).start()
    assert main([*JOB, *keys, *ONE]) == 0
    assert not items("jobs", namespace, "--context=admin")


@ON_KUBERNETES
def test_each_pod_with_gpus_gets_a_node_of_its_own_and_the_templates_strings_stay_strings(keys, namespace):
    """Both pods would fit on the node that the template prefers."""
    first = {"matchExpressions": [{"key": "name", "operator": "In", "values": ["n1"]}]}
    preferred = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": first}]}
    variables = [{"name": "MINE", "value": "1e-4"}, {"name": "ACCEPT", "value": "Y"}]
    template = with_template(affinity={"nodeAffinity": preferred}, containers=[{"name": "mine", "env": variables}])
    assert main([*JOB, *keys, *ONE, "hardware=h100", template]) == 0
    Path("given1").unlink()
    subprocess.run(["bash", LAUNCH / "train.k8s.sh"], check=True)
    assert wait_until(lambda: Path("given1").exists() and Path("given1").read_text().split("|")[3:4]) == ["1e-4"]
    assert {pod["spec"]["nodeName"] for pod in items("pods", namespace)} == {"n1", "n2"}


@ON_KUBERNETES
def test_a_killed_controllers_job_is_rejoined_and_nothing_else_is_deleted(keys, namespace, capsys):
    kubectl("create", "configmap", "theirs", f"--namespace={namespace}")
    with controller(keys) as search:
        ranks = held()
        search.kill()
    Path("hold").unlink()
    assert main([*JOB, *keys, *ONE]) == 0
    assert "Rejoined the job" in capsys.readouterr().out and pids() == ranks
    assert [one["metadata"]["name"] for one in items("jobs,pods,services,configmaps,secrets", namespace)] == ["theirs"]


@ON_KUBERNETES
def test_another_search_deletes_the_job_of_a_killed_one(keys, namespace, capsys):
    with controller(keys) as search:
        ranks = held()
        search.kill()
    meanwhile_gone = threading.Thread(target=lambda: (assert_all_end(ranks), Path("hold").unlink()))
    meanwhile_gone.start()
    assert main([*JOB, *keys, *ONE, "seq_length=64"]) == 0
    assert "Cancelled 1 job" in capsys.readouterr().out and not items("jobs", namespace)


def second_pod(namespace):
    return next(pod for pod in items("pods", namespace) if pod["spec"]["hostname"].endswith("-1"))


def evict(namespace, kubelet):
    name = second_pod(namespace)["metadata"]["name"]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    kubelet.api.post(f"/namespaces/{namespace}/pods/{name}/eviction", json=eviction).raise_for_status()


def preempt(namespace, kubelet):
    """An urgent pod needs all of a node's processors."""
    kubectl("create", "priorityclass", namespace, "--value=1000")
    spec = {"priorityClassName": namespace, "nodeSelector": {"name": second_pod(namespace)["spec"]["nodeName"]}}
    spec["containers"] = [{"name": "urgent", "image": "absent", "resources": {"requests": {"cpu": "64"}}}]
    kubelet.api.post(
        f"/namespaces/{namespace}/pods", json={"metadata": {"name": "urgent"}, "spec": spec}
    ).raise_for_status()


def run_out_of_memory(namespace, kubelet):
    kubelet.processes[second_pod(namespace)["metadata"]["name"]].kill()


def delete(namespace, kubelet):
    kubectl("delete", "pod", second_pod(namespace)["metadata"]["name"], f"--namespace={namespace}")


def with_template(**spec):
    Path("pod.yaml").write_text(json.dumps({"apiVersion": "v1", "kind": "Pod", "spec": spec}))
    return "pod_template=pod.yaml"


ONE_CPU = {"containers": [{"name": "mine", "resources": {"requests": {"cpu": "1"}}}]}


@ON_KUBERNETES
@pytest.mark.parametrize(
    ("mishap", "status", "words"),
    [
        (evict, "error", "was evicted"),
        (preempt, "error", "was preempted"),
        (delete, "error", "gave up after attempt 1"),
        (run_out_of_memory, "oom", "the host ran out of memory"),
    ],
)
def test_a_lost_pod_is_told_from_one_that_ran_out_of_memory(keys, namespace, kubelet, mishap, status, words):
    meanwhile(lambda: mishap(namespace, kubelet))
    assert main([*JOB, *keys, *ONE, "retries=0", with_template(**ONE_CPU)]) == 1
    kubectl("delete", "pod", "urgent", "--ignore-not-found", f"--namespace={namespace}")
    (row,) = read_rows(FAILED)
    assert status in row["Status"] and words in row["Error Message"]
    assert_all_end(pids())


@ON_KUBERNETES
def test_an_evicted_trial_is_repeated(keys, namespace, kubelet, capsys):
    meanwhile(lambda: evict(namespace, kubelet))
    assert main([*JOB, *keys, *ONE]) == 0
    assert "1 repeat after faults" in capsys.readouterr().out


@ON_KUBERNETES
@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        (lambda namespace: "image=absent", "The image absent cannot be pulled"),
        (lambda namespace: with_template(nodeSelector={"name": "n3"}), "a pod cannot be scheduled"),
        (
            lambda namespace: kubectl("create", "quota", "none", "--hard=pods=0", "-n", namespace) and "retries=0",
            "quota",
        ),
        (lambda namespace: "context=guest", "A permission is missing"),
    ],
    ids=["image", "unschedulable", "quota", "permission"],
)
def test_a_job_that_cannot_start_stops_the_search_and_blames_no_layout(keys, namespace, trouble, words, capsys):
    assert main([*JOB, *keys, *ONE, "pending_seconds=1", trouble(namespace)]) == 1
    assert words in " ".join(capsys.readouterr().err.split()) and not FAILED.exists()
    assert not items("jobs,pods,services,configmaps", namespace)


@ON_KUBERNETES
def test_a_queued_job_waits_to_be_admitted_and_has_the_users_template(keys, namespace, capsys):
    """The test does what Kueue would."""
    assert main([*JOB, *keys, *ONE, "queue=team-a"]) == 1 and "Kueue is not installed" in capsys.readouterr().err
    add_queue(namespace, "team-a")
    assert main([*JOB, *keys, *ONE, "queue=taem-a"]) == 1 and "no queue taem-a" in capsys.readouterr().err
    assert not OUT.exists()
    toleration = {"key": "gpu", "operator": "Exists"}
    with controller(
        keys, "queue=team-a", "pending_seconds=1000", with_template(tolerations=[toleration], **ONE_CPU)
    ) as search:
        (job,) = wait_until(lambda: items("jobs", namespace))
        assert job["spec"]["suspend"] and job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "team-a"
        assert job["spec"]["template"]["spec"]["tolerations"] == [toleration]
        wait_until(lambda: "has not admitted it" in search.stdout.readline())
        Path("hold").unlink()
        kubectl("patch", "job", job["metadata"]["name"], "-n", namespace, '--patch={"spec": {"suspend": false}}')
        assert search.wait(120) == 0
