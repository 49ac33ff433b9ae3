from dataclasses import replace
from pathlib import Path

import pytest

from hpsearch.config.files import options
from hpsearch.core.units import GIB
from tests.builders import LAPTOP, request, train


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpt3/0.126b", (12, 768, 12, 8, 256)),
        ("gpt3/5b", (24, 4096, 32, 16, 2048)),
        ("gpt3/7b", (32, 4096, 32, 16, 2048)),
        ("gpt3/20b", (44, 6144, 48, 64, 2048)),
        ("GPT3/39B", (48, 8192, 64, 2, 2048)),
        ("gpt3/40b", (48, 8192, 64, 128, 2048)),
        ("gpt3/175b", (96, 12288, 96, 128, 2048)),
        ("gpt3/unknown_size", (40, 5120, 40, 32, 2048)),
        ("gpt3/13b", (40, 5120, 40, 32, 2048)),
        ("gpt3/350m", (24, 1024, 16, 32, 256)),
        ("llama/70b", (80, 8192, 64, 64, 512)),
    ],
)
def test_a_name_gives_the_published_shape_nodes_and_batch(name, expected):
    asked = request(f"search_config={name}")
    job, model = asked.job, asked.job.model
    assert (
        model.num_layers,
        model.hidden_size,
        model.num_heads,
        job.hardware.num_nodes,
        job.global_batch_size,
    ) == expected
    assert asked.folder == Path("results", name.lower())


def test_a_file_without_a_batch_takes_its_familys_usual_one():
    batches = [
        request(f"search_config={name}", *train(global_batch_size="auto")).job.global_batch_size
        for name in ("t5/11b", "bert/20b")
    ]
    assert batches == [1920, 4096]


@pytest.mark.parametrize("name", sorted(set(options("search_config")) - {"hf/auto"}))  # which needs a config.json
@pytest.mark.slow
def test_every_preset_has_a_layout_that_fits(name):
    asked = request(f"search_config={name}")
    assert asked.workload.plan.fitting


@pytest.mark.parametrize(
    ("typed", "expected"),
    [("auto", None), ("Auto", None), ("4", (4,)), ("[1,2,2]", (1, 2)), ("1,2", (1, 2)), ("'8'", (8,))],
)
def test_a_list_key_takes_auto_a_list_or_a_number(typed, expected):
    assert request(*train(micro_batch_sizes=typed)).workload.space["mbs"] == expected


def test_a_changed_width_keeps_the_shapes_proportions():
    model = request("search_config=llama/8b", *train(hidden_size=2048)).job.model
    assert (model.ffn_hidden_size, model.num_heads, model.num_kv_heads) == (7168, 16, 8)


@pytest.mark.parametrize("folder", ["my results", "a,b=(c)", "it's", "résumé", "back\\slash\\", "123"])
def test_a_path_reaches_the_request_unchanged(folder):
    assert request(f"base_results_dir={folder}").folder == Path(folder, "gpt3/tiny")


def test_logs_sets_the_folder_with_interpolations():
    logs = "${base_results_dir}/${search_config_value}_${.gpu_memory_gb}gb"
    assert request("search_config=gpt3/5b", *train(logs=logs, gpu_memory_gb=80)).folder == Path("results/gpt3/5b_80gb")


def test_local_is_exactly_this_machine_and_auto_keeps_the_presets_size():
    box = replace(LAPTOP, gpu_names=("NVIDIA A100-SXM4-80GB",) * 3, gpu_memory_bytes=80 * GIB)
    local = request("search_config=gpt3/7b", "hardware=local", machine=box).job.hardware
    auto = request("search_config=gpt3/7b", machine=box).job.hardware
    assert (local.world_size, auto.world_size) == (3, 128)
    assert local.device.peak_tflops["bf16"] == auto.device.peak_tflops["bf16"] == 312
    assert "A100 80GB is assumed" in request("search_config=gpt3/7b").deployment.notes[0]
