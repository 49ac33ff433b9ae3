"""For torchtitan 0.4, writes a module that calls the user's config function and sets the layout in its result."""

import re
from dataclasses import replace
from importlib.resources import files
from pprint import pformat
from string import Template

from hpsearch.core.model import Model
from hpsearch.core.options import DISPATCHERS
from hpsearch.models.blocks import LatentAttention, Recurrent
from hpsearch.trainers.base import Run
from hpsearch.trainers.merging import merge_options
from hpsearch.trainers.script import Script
from hpsearch.trainers.torchtitan import launch
from hpsearch.trainers.torchtitan.flavors import FLAVORS
from hpsearch.trainers.torchtitan.setup import Setup

MODULE = "torchtitan_layout"  # a module named torchtitan would hide the package
_ONLY_A_TEST = (
    "without a config of yours, the launch file trains on torchtitan's test data and saves no checkpoint. "
    f"To train for real, copy {MODULE}.py to mine.py, complete base_config() there, and search again with "
    "'production.command=torchrun -m torchtitan.train --module mine --config base_config'."
)


def render(run: Run, setup: Setup) -> Script:
    job, layout, flavor = run.job, run.layout, setup.flavor_for(run.job.model)
    values: dict[str, object] = {"shape": _shape(job.model), "recomputed_layers": layout.act_ckpt_layers}
    values |= {"training": _training(run), "parallelism": _parallelism(run), **_speedups(run)}
    parts = ["layout.py.in", "speedups.py.in", "own_config.py.in" if setup.names_model else "stock_config.py.in"]
    if setup.names_model:
        values |= dict(zip(("module", "function"), setup.selection, strict=True))
    elif flavor:
        values |= {"module": f"torchtitan.models.{flavor.model}", "flavor": flavor.name}
    if trial := run.trial:
        parts.append("trial.py.in")
        values |= {"steps": trial.steps, "has_data": setup.names_model, "outputs": str(trial.folder / "outputs")}
        values |= {"tokenizer": str(trial.folder / launch.MOCK_TOKENIZER), "data": str(trial.folder / launch.MOCK_DATA)}
    template = Template("\n\n".join((files(__package__) / "templates" / part).read_text("utf-8") for part in parts))
    module = template.substitute({name: _literal(value) for name, value in values.items()})

    ours = {"module": MODULE, "config": "trial_config" if trial else "layout_config"}
    arguments = merge_options(setup.command.arguments, ours, drop="output-dir|resume-step" if trial else "")
    return replace(
        launch.script(run, setup.command, arguments, imports_beside=True),
        files={f"{MODULE}.py": module, **(launch.mock_files(layout) if trial else {})},
        warnings=_named_as_in_0_3(setup.selection[0]) if setup.names_model else [_ONLY_A_TEST],
    )


def _named_as_in_0_3(module: str) -> list[str]:
    if module in {flavor.model for flavor in FLAVORS} or re.fullmatch(r"torchtitan\..*\.config_registry", module):
        return [
            f"--module {module} is a name of torchtitan 0.3, which cannot read these launch files. "
            "0.4 needs the full name of a module, such as torchtitan_recipes.models.llama3."
        ]
    return []


def _literal(value: object) -> str:
    if not isinstance(value, dict):
        return repr(value)
    entries = (f"{key!r}: {pformat(one, width=100, compact=True)}," for key, one in value.items())
    return "{\n" + "".join(f"    {line}\n" for entry in entries for line in entry.splitlines()) + "}"


def _shape(model: Model) -> dict[str, object]:
    """Returns the sizes that the generated module checks. For a model of no known family, the others are estimates."""
    keys = ["num_layers", "hidden_size", "vocab_size", "tied_embeddings"]
    if not model.inspected:
        is_ordinary = not any(isinstance(block, LatentAttention | Recurrent) for block in model.layer_blocks)
        keys += ["ffn_hidden_size", *["num_heads", "num_kv_heads", "head_dim"] * is_ordinary]
        keys += ["num_experts", "experts_per_token"]
    return {key: getattr(model, key) for key in keys}


def _speedups(run: Run) -> dict[str, object]:
    job, layout = run.job, run.layout
    return {
        "precision": job.precision,
        "splits_backward": bool(layout.schedule),
        "dispatcher": DISPATCHERS[layout.dispatcher],
        "expert_capacity": job.numerics.expert_capacity,
        "async_tp": bool(layout.tp_overlap),
        "cuda_graphs": bool(layout.cuda_graphs),
        "forced_balance": job.forces_balance,
    }


def _training(run: Run) -> dict[str, object]:
    job = run.job
    return {
        "max_context_length": job.model.seq_length,
        "num_tokens_per_train_step": job.tokens_per_step,
        "mixed_precision_param": "float32" if job.precision == "fp32" else "bfloat16",
        "num_tokens_per_microbatch_per_dp_rank": run.layout.mbs * job.model.seq_length,
        "enable_cpu_offload": False,
        "cuda_graph_per_microbatch_group": False,  # it would reduce the gradients after every micro-batch
    }


def _parallelism(run: Run) -> dict[str, object]:
    layout, pipelined = run.layout, run.layout.pp > 1
    return launch.degrees(layout) | {
        "fsdp_defer_gradient_reduction": layout.zero_stage < 2,
        "num_pp_microbatches": run.micro_batches if pipelined else 1,
        "pipeline_parallel_schedule": launch.schedule(run),
        "pipeline_parallel_module_fqns_per_model_part": launch.modules_by_stage(layout, "lm_head")
        if pipelined
        else None,
        "pipeline_parallel_layers_per_stage": None,
        "pipeline_parallel_schedule_csv": "",
        "pp_max_unsharded_active_stages": None,
        "pp_num_unshard_lookahead_factor": "auto",
    }
