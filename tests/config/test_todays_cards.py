"""The cards of 2025 and 2026 by their names, and the racks that some come in."""

from dataclasses import replace

import pytest

from hpsearch.config.catalog import find_device, load_device
from hpsearch.core.units import GIB
from hpsearch.search.identity import job_identity
from tests.builders import LAPTOP, request, train

LOGIN_NODE = replace(LAPTOP, backends=frozenset({"Slurm"}))
LLAMA = "search_config=llama/8b"
NAMES = {
    "gb200": ["NVIDIA GB200", "GB200 NVL72", "nvidia_gb200", "gb200nvl72", "gb200_186gb"],
    "gb300": ["NVIDIA GB300", "GB300-NVL72", "nvidia_gb300"],
    "b300": ["NVIDIA B300 SXM6 AC", "HGX B300", "nvidia_b300_sxm6_ac", "b300sxm6"],
    "b200": ["NVIDIA B200", "b200"],
    "h800": ["NVIDIA H800", "H800 SXM", "nvidia_h800", "h800-80gb"],
    "h20": ["NVIDIA H20", "H20", "nvidia_h20", "h20_96gb"],
    "h20_141gb": ["NVIDIA H20-3e", "H20 141GB", "nvidia_h20-3e", "h20-141gb"],
    "h200": ["NVIDIA H200"],
    "mi325x": ["AMD Instinct MI325X", "amd_instinct_mi325x", "mi325"],
    "mi355x": ["AMD Instinct MI355X", "mi355x_oam", "mi355"],
    "rtx_pro_6000": [
        *("NVIDIA RTX PRO 6000 Blackwell Server Edition", "nvidia_rtx_pro_6000_blackwell_server_edition"),
        *("rtxpro6000", "rtx-6000-pro", "rtx6000_blackwell"),
    ],
}


def on_slurm(monkeypatch, gres, *arguments):
    monkeypatch.setattr("hpsearch.backends.slurm.survey.call", lambda *command: f"gpu* gpu:{gres} (null)\n")
    monkeypatch.setattr("hpsearch.backends.slurm.racks.call", lambda *command: "")
    return request(LLAMA, "cluster=slurm", *arguments, machine=LOGIN_NODE)


def said(asked):
    return " ".join(asked.deployment.notes)


@pytest.mark.parametrize(("card", "name"), [(card, name) for card, names in NAMES.items() for name in names])
def test_a_card_is_found_as_a_driver_a_csv_or_slurm_spells_it(card, name, monkeypatch):
    assert find_device(name) == load_device(card)
    assert on_slurm(monkeypatch, f"{name.lower().replace(' ', '_')}:4").job.hardware.device == load_device(card)


@pytest.mark.parametrize("name", ["NVIDIA H800 PCIe", "NVIDIA RTX 6000 Ada Generation", "NVIDIA RTX PRO 6000D"])
def test_a_card_of_a_like_name_is_not_taken_for_one_of_them(name):
    assert find_device(name) is None


def test_the_memory_chooses_the_larger_h20():
    assert request("hardware=h20", *train(gpu_memory_gb=141)).job.hardware.device == load_device("h20_141gb")


@pytest.mark.parametrize(
    ("card", "gib"),
    [
        ("gb200", 185),
        ("gb300", 277.5),
        ("b300", 268.5),
        ("h800", 79.5),
        ("h20", 95.5),
        ("h20_141gb", 140.25),
        ("rtx_pro_6000", 95.5),
    ],
)
def test_trials_that_were_stored_before_a_card_had_a_file_keep_their_identity(card, gib):
    name = NAMES[card][0]
    job = request(machine=replace(LAPTOP, gpu_names=(name,) * 2, gpu_memory_bytes=int(gib * GIB))).job
    assert (job_identity(job)["device"], job.hardware.gpus_per_node) == (["cuda", name, gib], 2)
    assert job.hardware.device.memory_gb_per_s == load_device(card).memory_gb_per_s


def test_a_node_of_a_rack_has_four_gpus_and_that_is_said():
    asked = request(LLAMA, "hardware=gb200", *train(num_nodes=8))
    assert asked.job.hardware.world_size == 32
    assert "so num_nodes=8 gives 32. For 64 GPUs, set num_nodes=16." in said(asked)


@pytest.mark.parametrize(
    ("key", "gpus"), [("gpus_per_node=8", 8), ("gpus_per_node=2", 2), ("hardware.gpus_per_node=8", 8)]
)
def test_a_stated_node_size_wins_over_the_cards(key, gpus):
    asked = request(LLAMA, "hardware=gb300", key)
    assert asked.job.hardware.gpus_per_node == gpus and "A node of" not in said(asked)


def test_a_presets_own_node_size_wins_over_the_cards():
    assert request("search_config=gpt_neox/0.83b_ppo", "hardware=gb200").job.hardware.gpus_per_node == 1


def test_slurms_nodes_of_four_are_no_cause_for_a_warning(monkeypatch):
    asked = on_slurm(monkeypatch, "gb200:4")
    assert asked.job.hardware.gpus_per_node == 4 and "Warning" not in said(asked)


@pytest.mark.parametrize(
    ("keys", "words", "is_small"),
    [
        (["num_nodes=18"], "takes 72 (18 nodes) of one rack", False),
        (["num_nodes=32", "gpus_per_node=2"], "takes 32 (16 nodes) of each of 2 racks", False),
        (["num_nodes=2"], "takes 8 (2 nodes) of one rack", False),
        (["num_nodes=64"], "takes 64 (16 nodes) of each of 4 racks", False),
        (["num_nodes=19"], "only 4 GPUs, since a job takes equally many nodes of each rack. With 16 or 32", True),
        (["num_nodes=64", "hardware.domain_size=36"], "takes 32 (8 nodes) of each of 8 racks", False),
        (["num_nodes=8", "hardware=h100", "hardware.domain_size=32"], "takes 32 (4 nodes) of each of 2", False),
    ],
)
def test_the_share_of_each_rack_is_said(keys, words, is_small):
    notes = said(request(LLAMA, *["hardware=gb200"] * ("hardware=h100" not in keys), *keys))
    assert words in notes and ("Warning" in notes) == is_small


def test_nothing_is_said_of_racks_where_there_are_none():
    assert "rack" not in said(request(LLAMA, "hardware=b300", "num_nodes=19"))
