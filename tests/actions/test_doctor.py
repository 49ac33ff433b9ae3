"""action=doctor on this machine, with real ranks. tests/backends/test_doctor_on_slurm.py has it on Slurm."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from hpsearch.actions.doctor import inventory
from hpsearch.actions.doctor.ranks import judge_speed
from hpsearch.actions.doctor.site import Site
from hpsearch.actions.doctor.toy import small_job
from hpsearch.cli import main
from hpsearch.config.files import options
from hpsearch.core.probe import ProbeReport
from hpsearch.core.units import GIB
from tests.builders import LAPTOP, folder_of, request, train
from tests.doctor import PATIENT, examine
from tests.stand_in import FOLDER, STEADY, all_text, on_script

H100, SLICE = "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB MIG 3g.40gb"


def check_versions(asked):
    return inventory.check_versions(asked.job, asked.testbed)


def check_gpus(asked):
    return inventory.check_gpus(asked.job.hardware, asked.testbed)


def check_node_gpus(asked, reports):
    return inventory.check_node_gpus(asked.job.hardware, asked.testbed.backend.advice, reports)


def small_job_of(asked):
    return small_job(asked.workload, asked.testbed.trainer, Site(asked.workload, asked.testbed, Path(), None).hardware)


@pytest.fixture(autouse=True)
def empty_folder_and_no_gpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def only_the_trainer(monkeypatch):
    """Saves the import of torch in tests that are not about the ranks."""
    passed = inventory.Finding(inventory.Verdict.OK, "Ranks", "left out")
    monkeypatch.setattr("hpsearch.actions.doctor.check_ranks", lambda site: [passed])


@pytest.mark.slow
def test_a_machine_without_a_gpu_is_sound_even_for_a_huge_preset(capsys):
    lines = examine(capsys, 0, "search_config=gpt3/175b", PATIENT)
    assert lines["Versions"].startswith("ok") and "torch 2." in lines["Versions"]
    assert lines["GPUs"].startswith("note") and "has no GPU" in lines["GPUs"]
    assert lines["Ranks"].startswith("ok") and "2 CPU ranks" in lines["Ranks"] and "GB/s" in lines["Ranks"]
    assert lines["Trainer"].startswith("ok") and "2 layers of width 256" in lines["Trainer"]
    assert [path.name for path in Path().iterdir()] == ["results"]
    assert [path.name for path in Path("results/gpt3/175b").iterdir()] == ["doctor"]


@pytest.mark.slow
def test_a_fine_tuning_library_takes_steps(capsys, only_the_trainer):
    lines = examine(capsys, 0, "search_config=gpt_neox/7b_qlora", "search_config.workload.method=lora", PATIENT)
    assert "peft 0." in lines["Versions"] and lines["Trainer"].startswith("ok")


def test_it_runs_beside_a_search_and_changes_none_of_its_files(capsys, only_the_trainer):
    arguments = on_script(STEADY, mbs=[1])
    assert main(arguments) == 0
    before = {path: path.read_bytes() for path in FOLDER.rglob("*") if path.is_file()}
    with folder_of(request(*arguments)).locked():
        assert "step times, but no peak memory, were read" in examine(capsys, 0, *arguments)["Trainer"]
    after = {path: path.read_bytes() for path in FOLDER.rglob("*") if path.is_file() and "doctor" not in path.parts}
    assert after == before


@pytest.mark.parametrize(
    ("body", "words", "fix"),
    [
        ("echo 'ImportError: libfoo.so is missing'; exit 1", "ImportError: libfoo.so is missing", "engine.command"),
        ("nothing_of_this_name", "nothing_of_this_name: command not found", "engine.command"),
        ("echo iteration 1 took 3 ms", "iteration 1 took 3 ms", "engine.step_time_pattern"),
        (f"echo layout: mbs=7; {STEADY}", "asked for mbs=1, but it ran mbs=7", "placeholder"),
        ("echo 'CUDA out of memory.'; exit 1", "CUDA out of memory", "other process"),
    ],
)
def test_a_trainers_fault_comes_in_its_own_words_with_a_fix(capsys, only_the_trainer, body, words, fix):
    told, _, advice = examine(capsys, 1, *on_script(body))["Trainer"].partition(" Fix: ")
    assert told.startswith("FAULT") and words in told and fix in advice


def test_a_trainer_that_hangs_is_ended(capsys, only_the_trainer, monkeypatch):
    monkeypatch.setattr("hpsearch.actions.doctor.site._RUN_SECONDS", 1)
    line = examine(capsys, 1, *on_script("sleep 600"))["Trainer"]
    assert "too few steps were seen in 1 s" in line and "trials.stall_seconds" in line


@pytest.mark.parametrize(
    ("body", "settings", "verdict", "words"),
    [
        ("echo step_time: 1", [], "warning", "only 1 step of the 5"),
        ("echo 'CUDA out of memory.'; exit 1", train(num_nodes=64), "skipped", "all 64 devices"),
        ("echo 'RuntimeError: Found no NVIDIA driver'; exit 1", ["hardware=h100"], "skipped", "where the GPUs are"),
    ],
)
def test_what_a_small_run_cannot_show_is_no_fault(capsys, only_the_trainer, body, settings, verdict, words):
    line = examine(capsys, 0, *on_script(body), *settings)["Trainer"]
    assert line.startswith(verdict) and words in line


def test_a_known_trainer_is_started_on_cpus_only_on_request(capsys, only_the_trainer):
    Path("pretrain_gpt.py").write_text("raise ImportError('No module named apex')")
    Path("torchrun").write_text('#!/bin/sh\nexec python3 pretrain_gpt.py "$@"')
    Path("torchrun").chmod(0o755)
    arguments = ["engine=megatron", "engine.path=.", f"cluster.environment.PATH={Path.cwd()}:{os.environ['PATH']}"]
    assert examine(capsys, 0, *arguments)["Trainer"].startswith("skipped")
    assert "No module named apex" in examine(capsys, 1, *arguments, "trials.mode=full")["Trainer"]


def test_no_fault_hides_another_and_no_secret_is_shown(capsys, monkeypatch):
    Path("broken").mkdir()
    Path("broken/torch.py").write_text("raise ImportError('libcudnn.so.9: cannot open shared object file')")
    monkeypatch.setenv("PYTHONPATH", str(Path("broken").absolute()))
    secret = "cluster.environment.MY_TOKEN=very-secret"
    lines = examine(capsys, 1, *on_script("echo refused $MY_TOKEN; exit 3"), "cluster=slurm", secret)
    assert "sbatch is not on the PATH" in lines["Scheduler"]
    assert "libcudnn.so.9" in lines["Ranks"] and "Install torch again" in lines["Ranks"]
    assert "code 3" in lines["Trainer"] and "refused ***" in lines["Trainer"]
    assert "very-secret" not in all_text(FOLDER)


def test_ranks_that_hang_are_ended_and_the_trainer_is_still_tried(capsys, monkeypatch):
    Path("hanging").mkdir()
    Path("hanging/torch.py").write_text("import time; time.sleep(600)")
    monkeypatch.setenv("PYTHONPATH", str(Path("hanging").absolute()))
    monkeypatch.setattr("hpsearch.actions.doctor.site._RUN_SECONDS", 2)
    lines = examine(capsys, 1, *on_script(STEADY, ranks=2))
    assert "all-reduce was not done after 2 s" in lines["Ranks"] and "Trainer" in lines


def test_a_folder_that_cannot_be_written_is_a_fault(capsys):
    Path("results").touch()
    lines = examine(capsys, 1)
    assert "base_results_dir" in lines["Results folder"] and lines["Ranks"].startswith("skipped")


@pytest.mark.parametrize(
    ("torch", "fix"), [(None, "'torch>=2.10'"), ("2.8.0", "'torch>=2.10'"), ("2.10.0a0+nv25.12", "")]
)
def test_a_missing_or_old_torch_is_a_fault_only_for_an_engine_that_needs_it(monkeypatch, torch, fix):
    monkeypatch.setattr(inventory, "installed_versions", lambda names: dict.fromkeys(names, "5.27") | {"torch": torch})
    assert check_versions(request()).fix == (fix and f"Run: pip install {fix}")
    assert check_versions(request(*on_script(STEADY))).verdict == "ok"


@pytest.mark.parametrize("name", sorted(set(options("search_config")) - {"hf/auto"}))
def test_every_preset_has_a_toy(name):
    asked = request(f"search_config={name}")
    job, layout = small_job_of(asked)
    most = 1e7 if asked.testbed.trainer.runs_our_code else 5e7  # a command is told the real depth and vocabulary
    assert job.model.family == asked.job.model.family and job.model.num_parameters < most
    assert (layout.world_size, layout.tp, layout.pp) == (2, 1, 1)


@pytest.mark.parametrize(("own", "layers"), [([], 6), (["production.command=torchrun -m torchtitan.train"], 32)])
def test_torchtitan_gets_its_debug_model_or_the_users_own_on_two_of_the_nodes(own, layers):
    arguments = ["search_config=llama/8b", "engine=torchtitan", "hardware=h100", "cluster=slurm", *train(num_nodes=64)]
    asked = request(*arguments, *own, machine=replace(LAPTOP, backends=frozenset({"Slurm"})))
    job, layout = small_job_of(asked)
    assert (job.model.num_layers, job.model.seq_length, layout.world_size) == (layers, 128, 16)


@pytest.mark.parametrize(
    ("names", "gib", "arguments", "verdict", "words"),
    [
        (
            (H100,) * 8,
            79.6,
            [],
            "ok",
            f"8 x {H100}, under driver 580.82. The first GPU has 79.6 GiB and is matched to H100",
        ),
        (("NVIDIA H100 NVL",) * 2, 93.6, [], "ok", "(hardware=h100_nvl)"),
        ((H100,) * 8, 79.6, ["hardware=a100"], "note", "cannot be timed on these GPUs"),
        (("NVIDIA Z9",), 48, [], "ok", "matches no file"),
        ((SLICE,) * 2, 39.25, [], "ok", f"2 x {SLICE}"),
        ((SLICE,) * 2, 39.25, ["search_config=gpt3/7b"], "FAULT", "NCCL does not work on slices"),
    ],
)
def test_this_machines_gpus_are_named_with_their_card(names, gib, arguments, verdict, words):
    machine = replace(LAPTOP, gpu_names=names, gpu_memory_bytes=int(gib * GIB), gpu_driver="580.82")
    finding = check_gpus(request("action=doctor", *arguments, machine=machine))
    assert finding.verdict == verdict and words in finding.text


@pytest.mark.parametrize("problem", ["NVML failed: GPU is lost", "GPU 0 is in MIG mode and has no slices"])
def test_gpus_that_cannot_be_used_are_a_fault(problem):
    finding = check_gpus(request("action=doctor", machine=replace(LAPTOP, gpu_problem=problem)))
    assert (finding.verdict, finding.text) == ("FAULT", problem)


@pytest.mark.parametrize(
    ("card", "names", "gib", "verdict", "fix"),
    [
        ("h100", [H100], 79.1, "ok", ""),
        ("h100", ["NVIDIA H100 NVL"], 93.1, "FAULT", "Set hardware=h100_nvl."),
        ("a100", ["NVIDIA A100-SXM4-40GB"], 39.4, "FAULT", "Set hardware=a100_40gb."),
        (
            "a100",
            ["NVIDIA A100-SXM-64GB"],
            63.4,
            "FAULT",
            "Set hardware=a100 search_config.train_settings.gpu_memory_gb=63",
        ),
        ("a100_40gb", ["NVIDIA A100-SXM4-80GB"], 79.1, "warning", "Set hardware=a100."),
        ("a100", ["NVIDIA Z9"], 48, "FAULT", "Set hardware=unknown_gpu search_config.train_settings.gpu_memory_gb=48"),
        ("a100_40gb", [SLICE], 39.25, "FAULT", "Ask for whole GPUs"),
        ("h100", [H100, "NVIDIA H200"], 79.1, "FAULT", "Choose one kind"),
    ],
)
def test_the_nodes_gpus_are_compared_with_the_card_of_the_search(card, names, gib, verdict, fix):
    reports = [ProbeReport(versions={}, gpu_name=name, gpu_memory_bytes=int(gib * GIB)) for name in names]
    finding = check_node_gpus(request(f"hardware={card}"), reports)
    assert finding.verdict == verdict and finding.fix.startswith(fix)
    if fix.startswith("Set"):
        corrected = request(*finding.fix.removeprefix("Set ").removesuffix(".").split())
        assert check_node_gpus(corrected, reports).verdict == "ok"


@pytest.mark.parametrize(
    ("node", "network", "words", "fix"),
    [
        (441, 306, "98% of the rated 450", ""),
        (45, 306, "10% of the rated 450", "nvidia-smi topo"),
        (441, 3.4, "1% of the rated 340", "NCCL_DEBUG"),
    ],
)
def test_a_slow_all_reduce_is_a_warning(node, network, words, fix):
    report = ProbeReport(versions={}, node_gb_per_s=node, network_gb_per_s=network)
    finding = judge_speed(request("hardware=h100").job.hardware, report, "two nodes")
    assert finding.verdict == ("warning" if fix else "ok") and words in finding.text and fix in finding.fix
