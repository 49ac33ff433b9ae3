"""vLLM's limits, and the commands for its latency benchmark and its server. Both get the same engine arguments."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hpsearch.backends.launch import Launch
from hpsearch.core.cluster import Cluster
from hpsearch.core.errors import InputError
from hpsearch.core.files import tail
from hpsearch.core.job import Job
from hpsearch.core.knobs import TRAFFIC_KNOBS
from hpsearch.core.layout import Layout
from hpsearch.core.libraries import installed_version
from hpsearch.core.request import TrialSettings
from hpsearch.core.serving import VllmModel
from hpsearch.core.space import Space
from hpsearch.core.timing import Budget, Step
from hpsearch.core.units import DTYPE_NAMES
from hpsearch.models.quantized import group_refusal
from hpsearch.trainers.base import Run, TrialRun
from hpsearch.trainers.external import ExternalTrainer, lacks_here
from hpsearch.trainers.output import Output
from hpsearch.trainers.script import FURTHER_ARGUMENTS, MASTER_ADDR, MASTER_PORT, NODE_RANK, PORT, Script, Shell

_LATENCIES_FILE = "latencies.json"
_OVERFLOW_IN_FP16 = ("gemma2", "gemma3", "glm4", "shieldgemma2")
_WEIGHTS = (".safetensors", ".bin", ".pt", ".gguf")
_VOCAB_MULTIPLE = 64
_FOR_A_WHOLE_IMAGE = 8192  # vLLM's default tokens per step, which fit any one input: a Gemma 4 video has 2,496
_PROMPT_TOKENS = 10_000  # vLLM's benchmark draws token ids below this
_MOST_UTILIZATION = 0.98  # vLLM starts only if this share of memory is free, and its CUDA context takes some first
_USUAL_LOGPROBS = 20
_BENCHMARK_RUNS, _WARM_UP_RUNS = 10, 2
_SEARCHED = (
    *("--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size", "--prefill-context-parallel-size"),
    *("-tp", "-pp", "-dp", "-pcp", "--nnodes", "--node-rank"),
    *("--dtype", "--max-num-seqs", "--batch-size", "--input-len", "--output-len", "--model"),
)
SET_BY_KEYS = {
    "--max-model-len": "set max_model_len",
    "--kv-cache-dtype": "set kv_cache_dtype",
    "--gpu-memory-utilization": "set memory_headroom",
}
_SEARCHED_UNDER_TRAFFIC = (
    *SET_BY_KEYS,
    *("--max-num-batched-tokens", "--enable-expert-parallel", "-ep", "--no-enable-chunked-prefill"),
    *("--kv-cache-memory-bytes", "--num-gpu-blocks-override", "--max-num-active-seqs"),
)
_CHANGE_THE_CONFIG = ("--hf-overrides", "--hf-config-path")
_HEADLESS = Shell(f"$([ {NODE_RANK} = 0 ] || echo --headless)")


@dataclass(frozen=True)
class Vllm(ExternalTrainer):
    served: VllmModel = field(default_factory=VllmModel)

    name = "vLLM"
    version = "0.35"
    profile = "vllm"
    knobs = frozenset(knob.name for knob in TRAFFIC_KNOBS)
    serves = True
    trains = is_exported = has_checkout = needs_gpu = False

    @property
    def timed_with(self) -> str:
        return "vLLM's latency benchmark"

    def render(self, run: Run) -> Script:
        if run.trial and not run.job.traffic:
            return _benchmark_script(run, run.trial, self.served)
        return _serve_script(run, self.served)

    def lacks_job(self, job: Job) -> str | None:
        """The job's sequence length is that of a whole request: prompt and output."""
        if job.model.num_decoder_layers:
            return f"has no {job.model.family} model"
        if job.precision == "fp16" and job.model.family in _OVERFLOW_IN_FP16:
            return f"refuses {job.model.family} in fp16"
        if (stored := self.served.quantization) and job.precision not in stored.precisions:
            return f"refuses {stored.method} weights in {job.precision}, and takes {' or '.join(stored.precisions)}"
        device, has_fp8 = (
            job.hardware.device,
            job.traffic and (job.traffic.has_fp8_cache or (stored and stored.arithmetic)),
        )
        if has_fp8 and device.kind == "cuda" and not device.flash_attention:
            return f"is searched with fp8 or fp4 only on GPUs from Ampere on, and not on {device.name}"
        if self.served.positions and job.model.seq_length > self.served.positions:
            asked = f"input_len + output_len is {job.model.seq_length:,}"
            return f"will not start, since the model has {self.served.positions:,} positions and {asked}"
        return None

    def refusal(self, job: Job, layout: Layout) -> str | None:
        """Adds vLLM's own limits to the rules on heads and the FFN, which every layout obeys."""
        padded = math.ceil(job.model.vocab_size / _VOCAB_MULTIPLE) * _VOCAB_MULTIPLE
        if padded % layout.tp:
            return f"TP {layout.tp} does not divide the vocabulary, which vLLM pads to {padded}"
        if self.served.takes_images_whole and 0 < layout.batched_tokens < _FOR_A_WHOLE_IMAGE:
            return f"vLLM takes this model's images and videos whole, so a step needs {_FOR_A_WHOLE_IMAGE} tokens"
        return group_refusal(job.model, layout, self.served.quantization) or super().refusal(job, layout)

    def narrowed(self, job: Job, space: Space, notes: list[str]) -> Space:
        """Returns the search space, restricted to what vLLM's benchmark can time."""
        lack = self.job_refusal(job)
        if not self.served.name:
            lack = (
                lack or "needs the config.json of exactly this model, so set run.vllm_model to a hub name or a folder"
            )
        if job.model.vocab_size < _PROMPT_TOKENS and not job.traffic:
            lack = lack or f"is benchmarked on prompts that need a vocabulary of {_PROMPT_TOKENS:,} tokens"
        if lack:
            raise InputError(f"search_config.inference_settings.run.engine=vllm is not allowed: vLLM {lack}.")
        return replace(space, rules=(*space.rules, self, *[_beyond_one_node] * (not job.traffic)))

    def lacks_program(self, job: Job, cluster: Cluster, is_remote: bool) -> str | None:
        return lacks_here("vllm", cluster, is_remote)

    def identity(self, job: Job, settings: TrialSettings) -> dict[str, Any]:
        # The headroom decides the size of the KV cache.
        own = {"model": self.served.name, "headroom": self.served.memory_headroom}
        return (
            super().identity(job, settings) | own | ({"version": found} if (found := installed_version("vllm")) else {})
        )

    def observer(self, job: Job, layout: Layout, launch: Launch, budget: Budget) -> Output:
        return _Latencies({}, f"it wrote no {_LATENCIES_FILE}", job, self.recipe.log_format, launch, budget)


class _Latencies(Output):
    """Reads the latencies that the benchmark writes to a file when it ends, since it prints only percentiles."""

    def _lines(self) -> list[Step]:
        try:
            latencies = json.loads(tail(self._launch.folder / _LATENCIES_FILE))["latencies"]
            return [Step(float(seconds)) for seconds in latencies if seconds > 0]
        except (ValueError, KeyError, TypeError):
            return []


def _beyond_one_node(replica: Job, layout: Layout) -> str | None:
    return "vLLM's latency benchmark is started on one node only" if replica.hardware.num_nodes > 1 else None


def searched_flag(arguments: Sequence[str], under_traffic: bool = False) -> str | None:
    """Returns the first flag that would make vLLM run something other than the layout."""
    return _first_of((*_SEARCHED, *(_SEARCHED_UNDER_TRAFFIC if under_traffic else ())), arguments)


def quantizes(arguments: Sequence[str]) -> bool:
    return _first_of(("--quantization", "-q"), arguments) is not None


def changes_config(arguments: Sequence[str]) -> bool:
    """Returns whether vLLM will see something other than the model's own config.json."""
    return _first_of(_CHANGE_THE_CONFIG, arguments) is not None


def _first_of(flags: Sequence[str], arguments: Sequence[str]) -> str | None:
    """vLLM accepts any prefix of a long flag, underscores for hyphens, and --flag.key for a key of a JSON value."""
    for word in arguments:
        given = re.split("[=.]", word)[0].replace("_", "-")
        for flag in flags:
            if flag == given or (given.startswith("--") and given != "--" and flag.startswith(given)):
                return flag
    return None


def _benchmark_script(run: Run, trial: TrialRun, served: VllmModel) -> Script:
    """The benchmark needs no weights, and needs a tokenizer only for a beam search."""
    layout, generation = run.layout, run.job.generation
    assert generation
    options = {
        "model": served.name,
        "load-format": "dummy",
        "input-len": generation.input_len,
        "output-len": generation.output_len,
        "batch-size": layout.mbs,
        "n": generation.beam_width,
        "num-iters-warmup": _WARM_UP_RUNS,
        "num-iters": min(trial.steps, max(trial.min_steps, _BENCHMARK_RUNS)),
        "output-json": trial.folder / _LATENCIES_FILE,
    }
    switches = ["--use-beam-search"] if generation.beam_width > 1 else ["--skip-tokenizer-init", "--disable-detokenize"]
    words = ["vllm", "bench", "latency", *_flags(options), *switches, *_engine_arguments(run, served)]
    return Script(words=words, environment=_environment(layout), directory=Path.cwd())


def _serve_script(run: Run, served: VllmModel) -> Script:
    layout, nodes, name = run.layout, run.job.hardware.num_nodes, served.name
    rendezvous = {"nnodes": nodes, "node-rank": NODE_RANK, "master-addr": MASTER_ADDR, "master-port": MASTER_PORT}
    return Script(
        words=[
            *("vllm", "serve", name or Shell('"${1:?give the folder or hub name of the model}"')),
            *([*_flags(rendezvous), _HEADLESS] if nodes > 1 else []),
            *_engine_arguments(run, served),
            *(_of_a_trial(name) if run.trial and name else []),
            FURTHER_ARGUMENTS if name else Shell('"${@:2}"'),
        ],
        environment=_environment(layout),
        usage=_usage(name),
        on_every_node=nodes > 1,
    )


def _usage(model: str | None) -> str:
    if not model:
        return "Pass the model as the first argument: a folder or a hub name."
    if Path(model).is_dir() and not any(path.suffix in _WEIGHTS for path in Path(model).iterdir()):
        return f"{model} holds no weights, so first put the checkpoint there, or search again with vllm_model=NAME."
    return ""


def _of_a_trial(model: str) -> list[str]:
    """A trial's prompts are token ids, so a folder with only a config.json will do."""
    has_no_tokenizer = Path(model).is_dir() and not any(Path(model).glob("*token*"))
    return [
        *_flags({"load-format": "dummy", "host": "127.0.0.1", "port": PORT}),
        *["--skip-tokenizer-init"] * has_no_tokenizer,
    ]


def _engine_arguments(run: Run, served: VllmModel) -> list[str]:
    layout, generation, model = run.layout, run.job.generation, run.job.model
    assert generation
    sequences = layout.mbs * generation.beam_width
    options = {
        "tensor-parallel-size": layout.tp,
        "pipeline-parallel-size": layout.pp,
        "dtype": DTYPE_NAMES[run.job.precision],
        "max-model-len": generation.total_len,
        "max-num-seqs": sequences,
        "max-num-batched-tokens": max(sequences, min(sequences * generation.total_len, 8192)),
        "gpu-memory-utilization": f"{min(1 - served.memory_headroom, _MOST_UTILIZATION):g}",
    }
    if traffic := run.job.traffic:
        # With auto, vLLM admits the model's full length if its cache holds that, and otherwise as much as it can.
        options |= {"max-model-len": traffic.max_model_len or "auto", "max-num-batched-tokens": layout.batched_tokens}
        options |= {"data-parallel-size": layout.dp} if layout.dp > 1 else {}
        options |= {"kv-cache-dtype": "fp8"} if traffic.has_fp8_cache else {}
    if 2 * generation.beam_width > _USUAL_LOGPROBS:  # vLLM's beam search asks for two log-probabilities per beam
        options["max-logprobs"] = 2 * generation.beam_width
    trusts = ["--trust-remote-code"] if model.inspected and model.inspected.code_from else []
    return [*_flags(options), *["--enable-expert-parallel"] * (layout.ep > 1), *trusts, *served.arguments]


def _environment(layout: Layout) -> dict[str, str]:
    is_uneven = len(set(layout.stage_layers)) > 1
    return {"VLLM_PP_LAYER_PARTITION": ",".join(map(str, layout.stage_layers))} if is_uneven else {}


def _flags(options: Mapping[str, object]) -> list[str]:
    return [
        word
        for name, value in options.items()
        for word in (f"--{name}", value if isinstance(value, Shell) else str(value))
    ]
