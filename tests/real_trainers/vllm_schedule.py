"""python vllm_schedule.py MODEL CASES.json STEPS.json: what vLLM's own scheduler does in each step, a second long."""

import json
import sys
from pathlib import Path

import torch
from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, ManagerConfig
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

CpuPlatform.check_and_update_config = classmethod(lambda cls, config: None)  # it would ask for triton-cpu
BLOCK = 16


def scheduler_of(config, sequences, tokens, blocks):
    limits = config.scheduler_config
    limits.max_num_seqs, limits.max_num_batched_tokens, limits.max_num_scheduled_tokens = sequences, tokens, tokens
    config.cache_config.num_gpu_blocks = blocks + 1  # it keeps one as a placeholder
    spec = AttentionSpec(block_size=BLOCK, num_kv_heads=2, head_size=64, dtype=torch.bfloat16)
    group = KVCacheGroup({"layer": spec}, ManagerConfig(FullAttentionManager, FullAttentionManager.Params()), BLOCK)
    cache = KVCacheConfig(num_blocks=blocks + 1, kv_cache_tensors=[], kv_cache_groups=[group])
    return Scheduler(config, cache, StructuredOutputManager(config), BLOCK, hash_block_size=BLOCK)


def steps_of(scheduler, requests):
    coming, now, steps, preemptions = list(enumerate(requests)), 0, [], 0
    while coming or scheduler.has_unfinished_requests():
        while coming and coming[0][1][0] <= now:
            number, (_, input_len, output_len) = coming.pop(0)
            sampling = SamplingParams(max_tokens=output_len, ignore_eos=True)
            scheduler.add_request(Request(str(number), [5] * input_len, sampling, None))
        now, step = now + 1, scheduler.schedule()
        if tokens := step.num_scheduled_tokens:
            steps.append(tokens)
        preemptions += len(step.preempted_req_ids or ())
        running = [scheduler.requests[name] for name in tokens]
        sampled = [[7] * (request.num_computed_tokens >= request.num_tokens) for request in running]
        scheduler.update_from_output(step, ModelRunnerOutput(req_ids=list(tokens), sampled_token_ids=sampled))
    return {"steps": steps, "preemptions": preemptions}


if __name__ == "__main__":
    model, cases, answers = sys.argv[1:]
    config = EngineArgs(
        model=model, skip_tokenizer_init=True, block_size=BLOCK, enable_prefix_caching=False, async_scheduling=False
    ).create_engine_config()
    found = [steps_of(scheduler_of(config, *room), requests) for room, requests in json.loads(Path(cases).read_text())]
    Path(answers).write_text(json.dumps(found))
