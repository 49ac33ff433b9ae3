"""The simulation against queueing theory. tests/real_trainers/ holds its steps equal to those of vLLM."""

import random
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest

from hpsearch.core.generation import Generation
from hpsearch.core.traffic import Answer, Limits, Load, Request, growth
from hpsearch.workloads.traffic import loads
from hpsearch.workloads.traffic.peaks import Shares
from hpsearch.workloads.traffic.scheduler import BLOCK, Capacity, serve

ONE_TOKEN = Generation(input_len=1, output_len=1)


def a_second(*step):
    return 1


@pytest.mark.parametrize("load", [0.3, 0.6, 0.8])
def test_one_sequence_at_a_time_waits_as_in_an_md1_queue(load):
    answers = serve(loads.at_a_rate(ONE_TOKEN, load, 1, 40_000), Capacity(1, 1, 10), a_second).answers
    assert fmean(answer.latency - 1 for answer in answers) == pytest.approx(load / (2 * (1 - load)), rel=0.08)


@pytest.mark.parametrize("seed", range(40))
def test_every_request_is_answered_within_the_limits_of_the_server(seed):
    chance = random.Random(seed)
    requests = sorted(Request(chance.uniform(0, 50), chance.randint(1, 90), chance.randint(1, 60)) for _ in range(25))
    capacity, tokens = Capacity(chance.choice([1, 4, 16]), chance.choice([16, 64]), chance.choice([13, 20, 60]), 3), []

    def step_time(decoding, context, chunks):
        assert decoding + len(chunks) <= capacity.sequences
        assert (
            context + sum(cached + size for _, cached, size in chunks)
            <= (capacity.blocks - 3 * (decoding + len(chunks))) * BLOCK
        )
        return 0.1

    def on_step(steps, decoding, chunks):
        tokens.extend([len(decoding) + sum(size for _, _, size in chunks)] * steps)

    users, capacity = chance.choice([None, 3]), replace(capacity, chunk=chance.choice([7, 1000]))
    served = serve(Load(requests, slice(None), users), capacity, step_time, on_step=on_step)
    least = sum(request.input_len + request.output_len - 1 for request in requests)
    assert max(tokens) <= capacity.tokens and (sum(tokens) > least if served.preemptions else sum(tokens) == least)
    assert all(0 < one.first_token <= one.latency - 0.1 * (one.output_len - 1) + 1e-9 for one in served.answers)
    if users:
        assert all(
            sum(one.sent <= at.sent < one.sent + one.latency - 1e-9 for one in served.answers) <= users
            for at in served.answers
        )


@pytest.mark.parametrize("rate", [0.7, 1.1, 3])
def test_waits_grow_by_as_much_as_the_rate_exceeds_the_capacity(rate):
    load = loads.at_a_rate(ONE_TOKEN, rate, 1, 2000)
    sent, waits, _, _ = zip(*serve(load, Capacity(1, 1, 10), a_second).answers[load.counted], strict=True)
    assert growth(sent, waits) == pytest.approx(max(rate - 1, 0), abs=0.04)


def test_limits_apply_at_their_percentile():
    answers = [Answer(0, number, number + 10 * number, 11) for number in range(101)]
    for percentile in (50, 90, 99):
        service = Limits(percentile=percentile).service(answers, 1)
        assert (service.first_token, service.per_token) == pytest.approx((percentile, percentile))


def test_of_a_long_trace_the_peaks_of_prompts_and_of_answers_are_taken():
    prompts = [Request(600 + number / 10, 5000, 2) for number in range(5)]
    answers = [Request(2000 + number / 10, 10, 500) for number in range(5)]
    trace = np.array(sorted([*(Request(100 * number + 1, 10, 10) for number in range(50)), *prompts, *answers]))
    shares = Shares(trace, 1)
    load = shares.load(*shares.peaks(15, per_input=1e-4, percentile=95))
    assert [request[1:] for request in load.requests] == [request[1:] for request in (*prompts, *answers)]
    assert [load.requests[at].arrival for at in (0, 4, 5)] == pytest.approx([0, 0.4, 30.4])
    assert Shares(np.array([(0, 1, 1), (1, 9, 9), (2, 1, 1)]), 2).busiest(1, 1).tolist() == [[1, 9, 9]]


@pytest.mark.parametrize("seed", range(50))
def test_peaks_are_requests_of_the_trace_and_no_more_than_were_asked_for(seed):
    chance = np.random.default_rng(seed)
    size, most = chance.integers(1, 40, 2).tolist()
    arrivals = np.cumsum(chance.choice([0, 0.1, 100], size))
    trace = np.column_stack([arrivals, 1 + chance.permutation(size), chance.integers(1, 9, size)])
    shares = Shares(trace, int(chance.integers(1, size + 1)))
    requests = shares.load(*shares.peaks(most, per_input=0.01, percentile=90)).requests
    assert 0 < len({request.input_len for request in requests}) == len(requests) <= most
    assert requests[0].arrival == 0 and all(np.diff([request.arrival for request in requests]) >= 0)
