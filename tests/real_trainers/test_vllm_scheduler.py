"""The simulation's steps against those of vLLM's real scheduler."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from hpsearch.core.traffic import Load, Request
from hpsearch.workloads.traffic.scheduler import BLOCK, Capacity, serve
from tests.models.configs import written
from tests.real_trainers.test_vllm import config_of
from tests.real_trainers.vllms import environment_of_vllm

pytestmark = pytest.mark.trainers


def drawn(chance):
    span, longest_prompt, longest_answer = (
        chance.choice(sizes) for sizes in ([0, 30, 300], [5, 60, 300], [1, 40, 150])
    )
    lengths = (
        (chance.randint(1, longest_prompt), chance.randint(1, longest_answer)) for _ in range(chance.randint(1, 30))
    )
    requests = sorted(Request(chance.randint(0, span), *pair) for pair in lengths)
    fewest = max(-(-(one.input_len + one.output_len) // BLOCK) for one in requests)
    sequences = chance.choice([1, 3, 8, 32])
    capacity = sequences, max(sequences, chance.choice([8, 33, 128, 1024])), fewest * chance.choice([1, 1, 2, 3, 50])
    return capacity, requests


def simulated(capacity, requests):
    steps = []

    def on_step(count, decoding, chunks):
        step = {str(number): 1 for number in decoding} | {str(number): size for number, _, size in chunks}
        steps.extend([step] * count * bool(step))

    served = serve(Load(requests, slice(None)), Capacity(*capacity), lambda *_: 1, on_step=on_step)
    return {"steps": steps, "preemptions": served.preemptions}


def test_every_step_has_the_requests_and_tokens_of_vllms(tmp_path):
    cases = [drawn(random.Random(seed)) for seed in range(300)]
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    model = written(config_of("llama"), tmp_path).parent
    program = [sys.executable, Path(__file__).with_name("vllm_schedule.py"), model, "cases.json", "steps.json"]
    subprocess.run(program, cwd=tmp_path, env=os.environ | environment_of_vllm(tmp_path), check=True)
    real = json.loads((tmp_path / "steps.json").read_text())
    for case, theirs in zip(cases, real, strict=True):
        assert simulated(*case) == theirs, case
    assert sum(bool(one["preemptions"]) for one in real) > 50
