"""The presets' patterns, on lines in the form that each trainer's source prints and its users' logs show."""

import math

import pytest

from hpsearch.core.failures import Cause
from hpsearch.core.timing import Step
from hpsearch.core.units import GIB
from hpsearch.trainers.logs import NodeLog
from tests.builders import LLAMA_8B, job, request

MEGATRON = """\
using world size: 8, data-parallel size: 2, context-parallel size: 1, hierarchical context-parallel sizes: None, \
tensor-model-parallel size: 2, pipeline-model-parallel size: 2
 [2024-10-16 06:21:10] iteration        1/  500000 | consumed samples:          128 | elapsed time per iteration (ms): \
9034.0 | loss scale: 4294967296.0 | number of skipped iterations:   1 | number of nan iterations:   0 |
[Rank 0] (after 1 iterations) memory (MB) | allocated: 9.5 | max allocated: 99999.5 | reserved: 1.0 | max reserved: 1.0
 [2024-10-16 06:21:12] iteration        2/  500000 | consumed samples:          256 | elapsed time per iteration (ms): \
2034.8 | learning rate: 4.000000E-07 | grad norm: 0.489 | number of skipped iterations:   0 |
[Rank 4] (after 2 iterations) memory (MB) | allocated: 999.5 | max allocated: 2048.0 | reserved: 1.0 | max reserved: 9.0
"""
NEMO = "".join(
    f"\rEpoch 0: :  47%|████▋     | {shown}/15 [06:19<07:13, reduced_train_loss=11.50, global_step={step}, "
    f"consumed_samples=12288.0, train_step_timing in s={seconds}]"
    for shown, step, seconds in ((6, "5.000", "49.50"), (7, "5.000", "49.50"), (7, "6.000", "49.10"))
)
TORCHTITAN = """\
[titan] 2025-06-04 08:51:40,074 - root - INFO - Building device mesh with parallelism: pp=1, dp_replicate=1, \
dp_shard=4, cp=1, tp=2, ep=1, etp=1
[rank0]:[titan] 2025-06-04 08:51:48,074 - root - INFO - \x1b[31mstep:  3  \x1b[32mloss: 11.04064  grad_norm:  5.3200  \
memory: 27.34GiB(28.78%)  \x1b[34mtps: 16,384  tflops: 1,018.20  mfu: 45.25%\x1b[39m
[rank0]:[titan] 2025-06-04 08:51:49,074 - root - INFO - validate step:  4  loss:  7.1  memory:  9.38GiB(9%)  tps: 99,999
"""


def read(tmp_path, engine, text, piece=37):
    log_format = request(
        "search_config=llama/8b", f"engine={engine}", *["engine.command=a"] * (engine == "command")
    ).testbed.trainer.recipe.log_format
    log = NodeLog(tmp_path / "log", job(LLAMA_8B, gpus=8, batch=64), log_format, most_steps=50)
    data = text.encode()
    for start in range(0, len(data), piece):  # so that lines and characters arrive in pieces
        with log.path.open("ab") as file:
            file.write(data[start : start + piece])
        while log.read_more():
            pass
    log.read_more(is_over=True)
    assert log.bad_reading is None
    return log


def test_megatron(tmp_path):
    log = read(tmp_path, "megatron", MEGATRON)
    assert log.steps_by_rank == [[Step(9.034, applied=False), Step(pytest.approx(2.0348))]]
    assert log.allocated_bytes == 2 * GIB  # nothing counts before a real optimizer step
    assert dict(log.layouts) == {"world_size": 8, "dp": 2, "cp": 1, "tp": 2, "pp": 2}


def test_megatron_from_0_20_on_with_its_list_of_arguments(tmp_path):
    first = MEGATRON.splitlines()[0].replace("context-parallel size: 1", "resolved context-parallel group size: 4")
    listed = (
        "micro_batch_size ..... 2",
        "eval_micro_batch_size ..... 9",
        "virtual_pipeline_model_parallel_size .. None",
    )
    log = read(tmp_path, "megatron", "\n  ".join([first, *listed]))
    assert dict(log.layouts) == {"world_size": 8, "dp": 2, "cp": 4, "tp": 2, "pp": 2, "mbs": 2}


def test_nemo_counts_a_step_once_however_often_its_bar_shows_it(tmp_path):
    assert read(tmp_path, "nemo", NEMO).steps_by_rank == [[Step(49.5), Step(49.1)]]


def test_torchtitan_gives_tokens_a_second_for_each_gpu(tmp_path):
    log = read(tmp_path, "torchtitan", TORCHTITAN)
    assert log.steps_by_rank == [[Step(64 * 8192 / 8 / 16384)]]
    assert log.device_bytes == pytest.approx((27.34 + 1.5) * GIB)
    assert {("tp", 2), ("pp", 1)} <= log.layouts


def test_an_oom_that_was_caught_is_forgotten_once_a_step_follows(tmp_path):
    assert read(tmp_path, "megatron", "CUDA out of memory, trying another kernel\n" + MEGATRON).failure is None


def losses(log):
    return {index: str(loss) for index, loss in log.losses.by_step.items()}


@pytest.mark.parametrize(
    "form",
    [
        "loss: {}\nstep_time: 1",
        "step_time: 1\nloss: {}",
        "loss: {} step_time: 1",
        "step_time: 950ms loss: {}",
        "step_time: 1 s loss: {}, val_loss: nan",
        "[rank0]:INFO loss: {}\n[rank0]:step_time: 1\n[rank1]:INFO loss: 7\n[rank1]:step_time: 1",
        "epoch 1 | train loss:{} | eval loss: nan | aux_loss: nan | loss scale: inf | z-loss: nan\nstep_time: 1",
        "loss: tensor({}, device='cuda:0')\nval/loss: nan\nKL loss: nan\nloss: information\nstep_time: 1",
    ],
)
def test_a_loss_goes_with_its_step_wherever_it_is_printed(tmp_path, form):
    printed = ("2.5", "-1e-3", "0", "nan", "NaN", "-nan", "inf", "-Infinity")
    log = read(tmp_path, "command", "".join(form.format(loss) + "\n" for loss in printed))
    assert list(losses(log).values()) == ["2.5", "-0.001", "0.0", "nan", "nan", "nan", "inf", "-inf"]


def test_a_loss_may_stand_between_a_steps_time_and_the_words_that_go_with_it(tmp_path):
    log = read(tmp_path, "command", "step_time: 1 loss: nan step: 1 skipped\nstep_time: 2 step: 2 skipped loss: inf\n")
    assert log.steps_by_rank == [[Step(1, applied=False), Step(2, applied=False)]] and log.has_labels


def test_megatron_shows_a_nan_by_leaving_its_loss_out_or_by_counting_it(tmp_path):
    line = (
        " [2024-10-16 06:21:12] iteration {}/ 50 | elapsed time per iteration (ms): 2034.8 | global batch size:    64 |"
        "{} loss scale: 1.0 | number of skipped iterations:   {} | number of nan iterations:   {} |\n"
        "[Rank 0] (after 1 iterations) memory (MB) | allocated: 9.5 | max allocated: 102{}.0 | reserved: 1.0\n"
    )
    steps = [("", 1, 0), (" lm loss: 1.05E+01 | load_balancing_loss: 1.0E+00 |", 0, 0), (" lm loss: 0.0E+00 |", 1, 1)]
    text = "".join(line.format(number, *step, number) for number, step in enumerate([*steps, ("", 0, 0)]))
    log = read(tmp_path, "megatron", text + " validation loss at iteration 4 | lm loss value: 3.0E+00 |\n")
    assert losses(log) == {1: "10.5", 2: "nan", 3: "nan"}
    assert log.memory.by_step == {index: (1020 + index) * 2**20 for index in (1, 2, 3)}


def test_the_losses_of_nemo_and_torchtitan(tmp_path):
    assert losses(read(tmp_path, "nemo", NEMO.replace("11.50, global_step=6", "nan.0, global_step=6"))) == {
        0: "11.5",
        1: "nan",
    }
    (tmp_path / "log").unlink()
    first_stage = TORCHTITAN.splitlines()[1].replace("11.04064", "-2.00000")
    log = read(tmp_path, "torchtitan", f"{first_stage}\n{TORCHTITAN}")
    assert losses(log) == {0: "11.04064"} and log.memory.by_step == {0: pytest.approx((27.34 + 1.5) * GIB)}


def test_a_nan_a_peak_and_an_oom_are_seen_in_a_flood_of_steps(tmp_path):
    flood = "loss: 2 step_time: 1 peak_memory_gib: 3\n" * 60_000
    caught, oom = "CUDA out of memory\n", "RuntimeError: Triton Error [CUDA]: out of memory\n"
    log = read(tmp_path, "command", f"{flood}loss: nan peak_memory_gib: 9\n{caught}{flood}", piece=10**6)
    assert math.isnan(log.flooded_loss) and log.device_bytes == 9 * GIB and log.failure is None
    assert log.is_flooded and len(log.steps_by_rank[0]) < 20_000
    with log.path.open("a") as file:
        file.write(flood + oom + "shutting down\n" * 400_000)
    while log.read_more():
        pass
    assert log.failure.cause is Cause.DEVICE_MEMORY
