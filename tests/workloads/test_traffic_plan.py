"""The cache's size against figures that are worked out from the configs, and the sizing against brute force."""

import itertools

import pytest

from hpsearch.config.compose import load_settings, parse_arguments
from hpsearch.config.traffic import build_traffic_request
from hpsearch.core.layout import Layout
from hpsearch.core.trial import Status
from hpsearch.core.units import GIB
from hpsearch.workloads.traffic.cache import Caches
from hpsearch.workloads.traffic.objective import gpus_of
from tests.builders import request
from tests.models.configs import ALL_TOYS, written
from tests.workloads.test_quantized_serving import AWQ

LLAMA = "search_config=llama/70b hardware=h100 input_len=1024 output_len=256"


def workload_of(arguments):
    return build_traffic_request(
        load_settings(parse_arguments(arguments.split())), request(*arguments.split())
    ).workload


def bytes_per_sequence(arguments, **knobs):
    workload = workload_of(f"hardware=h200 concurrency=1 {arguments}")
    layout = Layout(batched_tokens=2048, stage_layers=(workload.job.model.total_layers,), **knobs)
    caches = Caches(workload.job, workload.profile, layout, None, 2**50)
    return caches.memory(10_001)[0].activations - caches.memory(10_000)[0].activations


@pytest.mark.parametrize(
    ("arguments", "knobs", "expected"),
    [
        ("search_config=llama/70b", {}, 4096 * 80 * 2 * 8 * 128 * 2),
        ("search_config=llama/70b", {"tp": 4}, 4096 * 80 * 2 * 2 * 128 * 2),
        ("search_config=llama/70b", {"tp": 16}, 4096 * 80 * 2 * 1 * 128 * 2),  # ranks beyond the KV heads hold copies
        ("search_config=llama/70b kv_cache_dtype=fp8", {}, 4096 * 80 * 2 * 8 * 128),
        ("search_config=deepseek/v3", {"tp": 8}, 4096 * 61 * (512 + 64) * 2),  # every rank has the whole latent
        ("search_config=gpt_oss/120b", {}, (4096 + 128 + 16) * 18 * 2 * 8 * 64 * 2),  # every other layer has a window
    ],
)
def test_the_cache_of_a_sequence(arguments, knobs, expected):
    assert bytes_per_sequence(f"{arguments} input_len=4000 output_len=96", **knobs) == pytest.approx(expected)


def test_linear_attention_keeps_a_state_that_does_not_grow(tmp_path):
    config = ALL_TOYS["qwen3_next"] | {"max_position_embeddings": 4096}
    model = workload_of(f"model={written(config, tmp_path)} hardware=h200 concurrency=1").job.model
    short, long = (bytes_per_sequence(f"model={tmp_path} input_len={size - 16} output_len=16") for size in (1024, 2048))
    full = sum(any(type(block).__name__ == "Attention" for block in layer) for layer in model.layers)
    assert 0 < full < model.total_layers
    assert long - short == pytest.approx(1024 * full * 2 * model.num_kv_heads * model.head_dim * 2)
    assert 2 * short > long


@pytest.mark.parametrize("traffic", ["request_rate=8", "concurrency=600", "max_tpot_ms=500"])
def test_no_row_has_more_sequences_than_its_memory_holds(traffic):
    rows = workload_of(f"{LLAMA} {traffic} run.pp=1").plan.fitting
    for layout in (row.layout for row in rows):
        cache = layout.mbs * 1280 * 80 * 2 * 8 * 128 * 2
        assert (70.55e9 * 2 + cache) / layout.tp < 0.95 * 80 * GIB
    assert {row.layout.tp for row in rows} == {2, 4, 8}


def test_a_layout_whose_cache_cannot_hold_the_models_full_length_is_refused_unless_the_user_limits_it():
    def statuses(length):
        return workload_of(
            f"{LLAMA} concurrency=1 run.tp=2 run.pp=1 max_num_batched_tokens=2048 max_model_len={length}"
        ).plan.candidates

    ((long,), (short,)) = statuses(131072), statuses(4096)
    assert (long.status, short.status) == (Status.OOM, Status.OK) and "one request of 131,072 tokens" in long.reason


@pytest.mark.parametrize(
    "asked",
    [
        "request_rate=20 max_ttft_ms=500 max_tpot_ms=30",
        "request_rate=45 max_tpot_ms=60",
        "request_rate=12 max_ttft_ms=3000 max_tpot_ms=25",
        "concurrency=200 max_ttft_ms=1000 max_tpot_ms=35",
    ],
)
def test_no_fewer_replicas_meet_the_limits_with_any_number_of_sequences(asked):
    workload = workload_of(f"{LLAMA} {asked} run.tp=4 run.pp=1 max_num_batched_tokens=2048")
    best, plan = workload.as_planned(None).ranked[0].layout, workload.plan
    ((layout, sequences),) = plan.choices
    assert best.replicas > 1 and gpus_of(best) == 4 * best.replicas
    for replicas, count in itertools.product(range(max(best.replicas - 2, 1), best.replicas), sequences[7:]):
        assert not workload.limits.are_met(plan.simulator.service(layout.but(replicas=replicas, mbs=count))), (
            replicas,
            count,
        )


def test_no_token_comes_faster_than_the_weights_can_be_read_nor_a_prompt_than_its_arithmetic():
    for row in workload_of(f"{LLAMA} concurrency=1 max_num_batched_tokens=2048").plan.fitting:
        service, tp = row.estimate.service, row.layout.tp
        reading, arithmetic = 69.5e9 * 2 / tp / 3350e9, 2 * 68.4e9 * 1024 / tp / 989e12
        assert reading < service.per_token < 3 * reading and arithmetic < service.first_token < 8 * arithmetic


def test_experts_are_searched_under_tp_and_under_ep_with_and_without_data_parallel_attention():
    plan = workload_of("search_config=qwen3/235b_a22b hardware=h200 concurrency=64 max_num_batched_tokens=2048").plan
    weights = {
        (one.tp, one.dp, one.ep): row.estimate.memory.weights for row in plan.fitting if (one := row.layout).pp == 1
    }
    assert weights[8, 1, 1] == weights[8, 1, 8] == pytest.approx(235e9 * 2 / 8, rel=0.01)
    assert weights[1, 8, 8] == pytest.approx((227e9 / 8 + 8e9) * 2, rel=0.01)  # each rank has all of attention


def test_ep_keeps_an_experts_groups_whole_where_tp_would_cut_them(tmp_path):
    config = {"model_type": "mixtral", "hidden_size": 1024, "intermediate_size": 384, "num_hidden_layers": 2}
    config |= {"num_attention_heads": 8, "num_key_value_heads": 8, "vocab_size": 1024, "quantization_config": AWQ}
    rows = workload_of(
        f"model={written(config, tmp_path)} hardware=h100 concurrency=1 run.tp=2 run.pp=1 run.ep=[1,2]"
    ).plan.candidates
    assert {(row.layout.ep, row.status) for row in rows} == {(1, Status.INVALID), (2, Status.OK)}


SMALL = "search_config=llama/8b hardware=h100 run.tp=1 run.pp=1 max_num_batched_tokens=8192"


def gpus_for(asked):
    return gpus_of(workload_of(f"{SMALL} {asked}").as_planned(None).ranked[0].layout)


@pytest.mark.parametrize("limit", ["", "max_tpot_ms=50", "max_ttft_ms=400"])
def test_a_higher_rate_never_takes_fewer_gpus(limit):
    counts = [
        gpus_for(f"input_len=1024 output_len=256 request_rate={rate} {limit}") for rate in (*range(10, 32, 2), 100)
    ]
    assert counts == sorted(counts) and counts[0] < counts[-1]


@pytest.mark.parametrize(("lengths", "sequences"), [((1024, 256), 64), ((100, 800), 256), ((6000, 50), 32)])
def test_the_steady_capacity_is_what_a_saturated_simulation_serves(lengths, sequences):
    def service(asked):
        plan = workload_of(f"{SMALL} input_len={lengths[0]} output_len={lengths[1]} {asked}").plan
        return plan.simulator.service(plan.choices[0][0].but(mbs=sequences))

    saturated, overloaded = service(f"concurrency={2 * sequences}"), service("request_rate=1000")
    assert overloaded.requests_per_second == pytest.approx(saturated.requests_per_second, rel=0.05)


def traced(requests, tmp_path):
    lines = (",".join(map(str, request)) for request in requests)
    (tmp_path / "trace.csv").write_text("\n".join(["arrival_s,input_len,output_len", *lines]))
    return f"trace={tmp_path / 'trace.csv'}"


def gpus_for_trace(requests, tmp_path, limits=""):
    return gpus_for(f"{traced(requests, tmp_path)} {limits}")


def test_a_short_burst_needs_no_more_gpus_where_it_may_wait_wherever_it_lies(tmp_path):
    quiet = [(number, 100, 10) for number in range(1, 100)]
    for start, gap in itertools.product((0, 100), (0, 0.001)):
        assert gpus_for_trace([*quiet, *((start + number * gap, 1000, 100) for number in range(500))], tmp_path) == 1


def test_many_cheap_requests_do_not_hide_a_peak_of_long_answers(tmp_path):
    chat, cheap = [(500 + at / 25, 100, 800) for at in range(2500)], [(at / 30, 1000, 2) for at in range(4000)]
    assert (
        gpus_for_trace([*cheap, *chat], tmp_path, "max_tpot_ms=10")
        == gpus_for_trace(chat, tmp_path, "max_tpot_ms=10")
        > 1
    )


def test_a_backlog_counts_beyond_the_stretch_that_is_simulated(tmp_path):
    """The prompts alone are 8,000 x 1,000 x 14 GFLOP, which is 113 s at the card's peak."""
    assert gpus_for_trace([(0, 1000, 100)] * 8000, tmp_path, "max_ttft_ms=45000") >= 3


def test_a_model_that_takes_images_whole_gets_steps_that_hold_one(tmp_path):
    text = {"model_type": "gemma3_text", "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    config = {"model_type": "gemma3", "text_config": text | {"num_attention_heads": 4, "vocab_size": 1024}}
    plan = workload_of(f"model={written(config, tmp_path)} hardware=h100 concurrency=1 run.tp=1 run.pp=1").plan
    assert {row.layout.batched_tokens for row in plan.fitting} == {8192}


def test_data_parallel_ranks_take_long_prompts_side_by_side_and_none_takes_a_share_of_anothers():
    def service(users):
        job = "search_config=qwen3/30b_a3b hardware=h200 input_len=16000 output_len=2 run.tp=1 run.pp=1 run.ep=4"
        plan = workload_of(f"{job} max_num_batched_tokens=2048 concurrency={users}").plan
        return plan.simulator.service(plan.choices[0][0].but(mbs=8))

    alone, side_by_side = service(1), service(4)
    assert alone.first_token < side_by_side.first_token < 1.7 * alone.first_token


STEADY = [(at / 8, 1000, 20) for at in range(1500)]


@pytest.mark.parametrize(
    ("requests", "replicas"),
    [
        ([*STEADY, *((300 + 120 * (at // 50), 1000, 20) for at in range(2000))], 1),
        ([*STEADY, *((300 + 5 * at, 7000, 20) for at in range(2000))], 1),
        ([(at / 4, *((4000, 2) if at % 2 else (100, 400))) for at in range(600)], 2),
        ([(at / 4, *((4000, 2) if at % 2 else (10, 4400))) for at in range(7000)], 2),
    ],
    ids=["bursts", "long prompts", "unlike replicas", "unlike replicas for long"],
)
def test_a_trace_is_never_judged_faster_than_all_of_its_requests_are_served(requests, replicas, tmp_path):
    def first_tokens(asked, replicas):
        plan = workload_of(f"{SMALL} {asked}").plan
        layout = plan.choices[0][0].but(mbs=64, replicas=replicas)
        return [plan.simulator.service(layout, of_trial=of_trial).first_token for of_trial in (False, True)]

    # A trace of the slow requests alone is simulated whole, and they are over a tenth of all requests.
    slow = requests[1::2] if replicas == 2 else requests[len(STEADY) :]
    least = first_tokens(f"{traced(slow[:500], tmp_path)} percentile=50", 1)[0]
    assert min(first_tokens(traced(requests, tmp_path), replicas)) >= 0.99 * least


def test_num_nodes_counts_the_replicas_that_fit_within_each_node():
    plan = workload_of(f"{LLAMA} request_rate=99 num_nodes=3 run.tp=2 run.pp=[2,3,5] max_num_batched_tokens=2048").plan
    most = {
        layout.world_size: max(count for count in range(1, 9) if plan.offers(layout.but(mbs=mbs[-1], replicas=count)))
        for layout, mbs in plan.choices
    }
    assert most == {4: 6, 6: 3, 10: 1}


def test_a_cache_must_hold_the_longest_request_of_a_trace_whatever_the_model_admits(tmp_path):
    trace = traced([*((at, 100, 100) for at in range(50)), (50, 100_000, 2)], tmp_path)
    rows = workload_of(f"search_config=llama/70b hardware=h100 {trace} run.pp=1 run.tp=[2,4]").plan.candidates
    # The weights take 141 GB, and the longest request takes 33 GB.
    assert {(row.layout.tp, row.status) for row in rows} == {(2, Status.OOM), (4, Status.OK)}
