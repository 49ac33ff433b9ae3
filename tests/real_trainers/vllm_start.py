"""Takes `vllm` commands as far as they go without a GPU, and answers each line of its input on a file descriptor.

That is vLLM's own parser, its config checks, and the building of each pipeline stage on the meta device.
"""

import json
import os
import sys
import traceback
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.cli.benchmark.latency import BenchmarkLatencySubcommand
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.model_executor.layers.quantization import auto_awq, fp8
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype

CpuPlatform.check_and_update_config = classmethod(lambda cls, config: None)  # it would ask for triton-cpu
torch.ops._C.gelu_new = None  # a kernel of its CPU build, which GPT-2 looks up
registry._run_in_subprocess = lambda work: work()  # which would import vLLM anew for each family
# Its CPU kernels for quantised weights have other limits. These leave the checks of shape that a GPU makes.
auto_awq.current_platform = MagicMock(is_cpu=lambda: False, is_xpu=lambda: False, is_cuda=lambda: True)
auto_awq.check_marlin_supported = lambda *arguments: True
fp8.init_fp8_linear_kernel = MagicMock()
# It picks kernels by the host's instruction sets, and keeps a KV cache in fp8 only with AVX-512. No kernel runs here,
# so every host poses as the same processor.
torch.cpu._is_avx512_supported = lambda: True
torch.cpu._is_avx512_bf16_supported = torch.cpu._is_amx_tile_supported = lambda: False


class Parser(FlexibleArgumentParser):
    def error(self, message):
        raise ValueError(message)


def make_parser():
    """`vllm` itself would import all its other commands, and their dependencies."""
    parser = Parser()
    commands = parser.add_subparsers(dest="subparser")
    ServeSubcommand().subparser_init(commands)
    BenchmarkLatencySubcommand.add_cli_args(commands.add_parser("bench").add_subparsers().add_parser("latency"))
    return parser


def start(parser, words):
    """What vLLM understood."""
    with patch.object(sys, "argv", ["vllm", *words]):
        arguments = parser.parse_args()
    if serves := arguments.subparser == "serve":
        ServeSubcommand().validate(arguments)
        arguments.model = arguments.model_tag
    headless = getattr(arguments, "headless", False)
    config = EngineArgs.from_cli_args(arguments).create_engine_config(headless=headless)
    parallel, model = config.parallel_config, config.model_config
    return {
        "runner": model.runner_type,
        "tp": parallel.tensor_parallel_size,
        "stage_layers": [layers_built(config, stage) for stage in range(parallel.pipeline_parallel_size)],
        "node": [parallel.node_rank, parallel.nnodes],
        "headless": headless,
        "dtype": str(model.dtype),
        "max_model_len": model.max_model_len,
        "max_logprobs": model.max_logprobs,
        "max_num_seqs": config.scheduler_config.max_num_seqs,
        "traffic": {
            "max_num_batched_tokens": config.scheduler_config.max_num_batched_tokens,
            "dp": parallel.data_parallel_size,
            "ep": parallel.enable_expert_parallel,
            "cache": config.cache_config.cache_dtype,
            "address": [getattr(arguments, name, None) for name in ("host", "port")],
            "load_format": config.load_config.load_format,
        },
        "benchmark": None if serves else [arguments.input_len, arguments.output_len, arguments.batch_size, arguments.n],
    }


def layers_built(config, stage):
    parallel = config.parallel_config
    tp, pp = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    groups = {"_TP": group(0, tp), "_ETP": group(0, tp), "_EP": group(0, tp), "_PP": group(stage, pp)}
    groups |= {name: group(0, 1) for name in ("_DP", "_DCP", "_PCP")}
    config.compilation_config.static_forward_context.clear()  # it has the attention layers of one rank
    with (
        patch.multiple(parallel_state, **groups),
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
        torch.device("meta"),
    ):
        initialize_model(config)
    return sum(hasattr(layer, "kv_cache") for layer in config.compilation_config.static_forward_context.values())


def group(rank, size):
    ends = {"is_first_rank": rank == 0, "is_last_rank": rank == size - 1}
    return SimpleNamespace(rank_in_group=rank, world_size=size, device_group=SimpleNamespace(size=lambda: size), **ends)


def answer(parser, command):
    try:
        with patch.dict(os.environ, command["environment"]):
            return start(parser, command["words"])
    except Exception:
        return {"refusal": traceback.format_exc()}


if __name__ == "__main__":
    parser = make_parser()
    with os.fdopen(int(sys.argv[1]), "w") as answers:
        for line in sys.stdin:
            print(json.dumps(answer(parser, json.loads(line))), file=answers, flush=True)
