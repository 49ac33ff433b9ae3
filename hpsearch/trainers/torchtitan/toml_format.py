"""For torchtitan 0.2, writes the layout into the user's TOML file."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import Any

import tomlkit

from hpsearch.core import options
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.model import Model
from hpsearch.trainers.base import Run
from hpsearch.trainers.limits import checkpoint_interval
from hpsearch.trainers.merging import changed_job, merge_options
from hpsearch.trainers.script import Script, beside_script
from hpsearch.trainers.torchtitan import launch
from hpsearch.trainers.torchtitan.setup import Setup, read_toml

WITHOUT_FORCED_BALANCE = "gpt_oss"  # this model never reads the setting
_GROUPED_FROM_HOPPER = ("deepseek_v3", "gpt_oss", "llama4")
_FILE = "torchtitan.toml"
_FORCED_BALANCE = "debug.moe_force_load_balance"
_OLD_SWITCH = "checkpoint.enable_checkpoint"  # its name in version 0.1
_USAGE = "Add your --model.hf_assets_path, data, optimizer and checkpoint options."


def render(run: Run, setup: Setup) -> Script:
    job, config = run.job, read_toml(run.recipe.config)
    name, flavor = model_and_flavor(job.model, setup)
    fixed: dict[str, object] = {
        "model.name": name,
        "model.flavor": flavor,
        "training.global_batch_size": job.global_batch_size,
        "training.seq_len": job.model.seq_length,
        "training.mixed_precision_param": "float32" if job.precision == "fp32" else "bfloat16",
    }
    ours = fixed | ({} if run.is_baseline else layout_settings(run, setup)) | _trial(run, setup.values)
    for setting, value in ours.items():
        *sections, key = setting.split(".")
        table = reduce(lambda outer, section: outer.setdefault(section, {}), sections, config)
        table.pop(key, None)
        table.update({} if value is None else {key: value})
    # An option on the command line would override the file, and so would a switch's `no_` form.
    conflicting = dict.fromkeys([*ours, *(setting.replace(".", ".no_") for setting in ours)])
    arguments = merge_options(setup.command.arguments, conflicting | {"job.config_file": beside_script(_FILE)})
    script = launch.script(run, setup.command, arguments)
    # Otherwise a converted copy of the mock data stays in the user's home.
    if run.trial and "training.dataset_path" in ours:
        cache = {"HF_DATASETS_CACHE": str(run.trial.folder / "mock" / "cache")}
        script = replace(script, environment=script.environment | cache)
    return replace(
        script,
        files={_FILE: tomlkit.dumps(config), **(launch.mock_files(run.layout) if run.trial else {})},
        usage="\n".join(filter(None, ["" if run.recipe.config else _USAGE, gradient_scale(run)])),
        warnings=[*changed_job(setup.values, fixed), *_warnings(run, setup)],
    )


def layout_settings(run: Run, setup: Setup) -> dict[str, object]:
    """Returns the layout's settings. None stands for torchtitan's default."""
    return _layout(run) | _speedups(run, setup) | _mxfp8(run.job, setup)


def _warnings(run: Run, setup: Setup) -> Iterator[str]:
    job, (name, flavor) = run.job, model_and_flavor(run.job.model, setup)
    if not setup.flavor_for(job.model):
        yield f"hpsearch does not know the shape of {name} {flavor}. Check that it is the search's model."
    if setup.may_quantise and job.precision not in ("fp8", "mxfp8"):
        yield f"your model.converters quantise the model, but the search is for {job.precision}."
    if shards_tied_embeddings(run, name):
        yield "this layout shards tied embeddings in a way that torch 2.10 accepts and torch 2.13 refuses."
    if reduces_every_micro_batch(job, run.layout):
        yield (
            "torchtitan 0.2.2 sums gradients across the ZeRO groups after every micro-batch. "
            "Predictions count that once per step."
        )
    if run.layout.schedule == options.DUALPIPEV:
        yield "under DualPipeV, torchtitan 0.2.2 gives its trackers a loss of -1. The real loss is in rank 0's log."
    if recomputes_operators(setup) and not run.is_baseline:
        yield "your recomputation of single operators is not modelled, so this layout recomputes whole layers instead."
    if name == WITHOUT_FORCED_BALANCE:
        yield (
            f"torchtitan 0.2.2 cannot force balanced routing for {name}, "
            "so its trials are timed with an untrained router's skew."
        )
    if name in _GROUPED_FROM_HOPPER and "fp8" not in job.hardware.device.peak_tflops:
        yield f"before Hopper, torchtitan 0.2.2 runs the experts of {name} one by one, which is slower than predicted."


def recomputes_operators(setup: Setup) -> bool:
    mode, option = (setup.values.get(f"activation_checkpoint.{key}") for key in ("mode", "selective_ac_option"))
    return mode == "memory_budget" or (mode in ("selective", None) and option == "op")


def model_and_flavor(model: Model, setup: Setup) -> tuple[str, str]:
    """Returns the names to launch. A user's flavor such as 8B_flex is kept, since only its attention kernel differs."""
    stock, (name, flavor) = setup.flavor_for(model), setup.selection
    if not stock or stock is setup.named_flavor:
        return name, flavor
    is_variant = not setup.named_flavor and flavor.startswith(f"{stock.name}_")
    return stock.model, flavor if is_variant else stock.name


def shards_tied_embeddings(run: Run, name: str) -> bool:
    """0.2 wraps the embedding and the head in separate FSDP units, even when they share one weight."""
    layout = run.layout
    return name == "qwen3" and run.job.model.tied_embeddings and layout.zero_stage > 0 and layout.dp * layout.cp > 1


def reduces_every_micro_batch(job: Job, layout: Layout) -> bool:
    """0.2 reduces across ZeRO groups after every micro-batch. Only its pipelines defer that to the end of the step."""
    return layout.zero_copies > 1 and layout.pp == 1 and layout.micro_batches(job.global_batch_size) > 1


def gradient_scale(run: Run) -> str:
    """Returns a note on 0.2.2's gradient scale.

    Its pipeline does not divide by the tokens, and its DDP averages twice.
    """
    if run.layout.pp > 1:
        fault = f"a pipeline, torchtitan 0.2.2's gradients are {run.job.tokens_per_step:,} times as large as"
    elif run.layout.dp > 1 and run.layout.zero_stage == 0:
        fault = f"ZeRO 0, torchtitan 0.2.2's gradients are 1/{run.layout.dp} of what they are"
    else:
        return ""
    return f"Under {fault} under FSDP. Scale training.max_norm by the same factor to get the same clipping."


def _layout(run: Run) -> dict[str, object]:
    layout, interval = run.layout, checkpoint_interval(run.layout) if run.layout.act_ckpt_layers else None
    pipelined = layout.pp > 1
    parallelism = launch.degrees(layout) | {
        # Without EP, TP splits the experts anyway.
        "expert_tensor_parallel_degree": layout.expert_tp if layout.ep > 1 else None,
        "pipeline_parallel_schedule": launch.schedule(run) if pipelined else None,
        "pipeline_parallel_microbatch_size": layout.mbs if pipelined else None,
        "module_fqns_per_model_part": launch.modules_by_stage(layout, "output") if pipelined else None,
        "pipeline_parallel_layers_per_stage": None,
        "pipeline_parallel_schedule_csv": None,
        "disable_loss_parallel": None,  # predictions assume that TP splits the logits
        "enable_async_tensor_parallel": True if layout.tp_overlap else None,
        "expert_parallel_comm_backend": "deepep" if layout.dispatcher else None,
    }
    return {
        # A pipeline splits the local batch into micro-batches. Without one, it is the micro-batch.
        "training.local_batch_size": layout.mbs * (run.micro_batches if pipelined else 1),
        "training.enable_cpu_offload": False,
        **{f"parallelism.{key}": value for key, value in parallelism.items()},
        "activation_checkpoint.mode": "none" if not interval else "full" if interval == 1 else "selective",
        "activation_checkpoint.selective_ac_option": str(interval) if interval and interval > 1 else None,
    }


def _speedups(run: Run, setup: Setup) -> dict[str, object]:
    """Returns the further settings that the layout's knobs need, and turns off the defaults that would break them."""
    layout, settings = run.layout, dict[str, object]()
    if layout.tp_overlap and not setup.compiles:
        settings |= {"compile.enable": True, "compile.components": ["model", *setup.compiled_parts]}
    if layout.schedule == options.DUALPIPEV:
        # DualPipeV's EP overlap runs on a second thread and refuses recomputation. Predictions do not assume it.
        is_theirs = str(setup.values.get("parallelism.pipeline_parallel_schedule")).lower() == "dualpipev"
        if not is_theirs or layout.ep == 1 or layout.act_ckpt_layers:
            settings["parallelism.pipeline_parallel_expert_parallel_overlap"] = False
    if (is_forced := run.job.forces_balance) or setup.is_on(_FORCED_BALANCE):
        settings[_FORCED_BALANCE] = is_forced
    return settings


def _mxfp8(job: Job, setup: Setup) -> dict[str, object]:
    """Returns the converters for mxfp8, unless the user has converters of their own."""
    if job.precision != "mxfp8" or setup.may_quantise:
        return {}
    converters = [*setup.listed("model.converters"), "quantize.linear.mx"]
    if not job.model.num_experts:
        return {"model.converters": converters}
    return {
        "model.converters": [*converters, "quantize.grouped_mm.mx"],
        "quantize.linear.mx.filter_fqns": ["output", "router.gate"],
        "quantize.grouped_mm.mx.fqns": ["experts"],
    }


def _trial(run: Run, theirs: dict[str, Any]) -> dict[str, object]:
    if not run.trial:
        return {}
    folder = run.trial.folder
    has_tokenizer = "model.hf_assets_path" in theirs or "model.tokenizer_path" in theirs
    has_data = "training.dataset_path" in theirs or theirs.get("training.dataset", "c4_test") != "c4_test"
    return {
        "job.dump_folder": str(folder / "outputs"),
        "job.save_config_file": "config.json",
        "training.steps": run.trial.steps,
        "lr_scheduler.warmup_steps": 1,
        "metrics.log_freq": 1,
        "metrics.disable_color_printing": True,
        **dict.fromkeys(("metrics.enable_tensorboard", "metrics.enable_wandb"), False),
        **dict.fromkeys(("profiling.enable_profiling", "profiling.enable_memory_snapshot"), False),
        **dict.fromkeys(("validation.enable", _OLD_SWITCH if _OLD_SWITCH in theirs else "checkpoint.enable"), False),
        **({"fault_tolerance.enable": False} if "fault_tolerance.enable" in theirs else {}),
        **({} if has_tokenizer else {"model.hf_assets_path": str(folder / launch.MOCK_TOKENIZER)}),
        **({} if has_data else {"training.dataset_path": str(folder / launch.MOCK_DATA)}),
        # An untrained router sends most tokens to a few experts, which a trained one does not.
        **({_FORCED_BALANCE: True} if run.job.model.num_experts else {}),
    }
