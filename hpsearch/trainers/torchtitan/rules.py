"""The jobs and layouts that torchtitan cannot run. Each reason completes "it ..."."""

import re

from hpsearch.core.job import Job
from hpsearch.core.model import Model
from hpsearch.core.recipe import Recipe, Version
from hpsearch.models.blocks import LatentAttention, Recurrent
from hpsearch.models.transformer import shape_of
from hpsearch.trainers.base import Run
from hpsearch.trainers.limits import lacks_checkpoint_interval
from hpsearch.trainers.torchtitan.flavors import WITHOUT_PIPELINE
from hpsearch.trainers.torchtitan.setup import BETWEEN, Setup, setup_of
from hpsearch.trainers.torchtitan.speedups import is_amd, lacks_speedup
from hpsearch.trainers.torchtitan.toml_format import WITHOUT_FORCED_BALANCE, model_and_flavor, shards_tied_embeddings

_ATTENTION_BLOCK = 128  # tokens of flex attention, which context parallelism does not cut in 0.4
_MX_BLOCK = 32  # values that share a scale
_REFUSES_TIED_SHARDS = Version(2, 13)
_MOST_DIFFERENCES = 3  # with more differences, a flavor is too far from the model to be worth naming
# The families for which each version has models whose flavors are not in our table.
_IN_TOML = {"deepseek_v2": "deepseek_v3", "deepseek_v3": "deepseek_v3", "gpt_oss": "gpt_oss", "llama4": "llama4"}
_IN_PYTHON = {"deepseek_v2": "deepseek_v3", "deepseek_v3": "deepseek_v3", "gpt_oss": "gpt_oss", "kimi_k2": "kimi_k2_7"}
_IN_PYTHON |= {"qwen3_5": "qwen3_5", "qwen3_5_moe": "qwen3_5", "deepseek_v4": "deepseek_v4"}
_WITH_FLEX_ATTENTION = "deepseek_v3 (16B|236B|671B|.*flex_attn)|gpt_oss .*|llama4 .*irope"  # in 0.2


def lacks_job(job: Job, recipe: Recipe) -> str | None:
    setup = setup_of(recipe)
    if setup.version == BETWEEN:
        return "is version 0.3, and hpsearch writes configs only for 0.2 and 0.4"
    if setup.is_python and (dotted := [name for name in setup.values if "." in name]):
        return f"takes no option such as --{dotted[0]} from version 0.4 on: set it in the function that --config names"
    if lack := _lacks_model(job.model, setup):
        return lack
    if job.precision == "fp8" and not setup.may_quantise:
        return f"needs {_own_config(setup)} that sets up fp8"
    if job.precision in ("fp16", "nvfp4"):
        return "has no fp16" if job.precision == "fp16" else "cannot be launched by hpsearch in nvfp4"
    if job.forces_balance and not setup.is_python and model_and_flavor(job.model, setup)[0] == WITHOUT_FORCED_BALANCE:
        return f"cannot force balanced routing for {WITHOUT_FORCED_BALANCE} in version 0.2"
    return _lacks_numerics(job, setup) or (_lacks_mxfp8(job, setup) if job.precision == "mxfp8" else None)


def _lacks_numerics(job: Job, setup: Setup) -> str | None:
    """Refuses the numerics of a search for another trainer, which torchtitan's launch file would leave out."""
    numerics = job.numerics
    if numerics.expert_capacity and not setup.is_python:
        return "has no expert_capacity before version 0.4"
    if numerics.fp8_recipe or numerics.gradient_precision == "bf16" or numerics.is_precision_aware:
        return "cannot be launched by hpsearch with an fp8 recipe, bf16 gradients or a precision-aware optimizer"
    return None


def _lacks_mxfp8(job: Job, setup: Setup) -> str | None:
    if is_amd(job.hardware.device) and (setup.is_python or job.model.num_experts):
        return "has mxfp8 on AMD's GPUs only in version 0.2, for models without experts"
    if setup.is_python and job.model.head_dim % _MX_BLOCK:
        return f"needs {_MX_BLOCK} to divide the head size for mxfp8"
    if not setup.is_python and any("float8" in name for name in setup.listed("model.converters")):
        return "would quantise to fp8 with your model.converters, and the search is for mxfp8"
    return None


def _own_config(setup: Setup) -> str:
    return "a production.command with a --module and --config" if setup.is_python else "a production.config"


def _lacks_model(model: Model, setup: Setup) -> str | None:
    if flavor := setup.flavor_for(model):
        if setup.is_python and model.seq_length > flavor.shape.seq_length:
            return f"builds {flavor} for at most {flavor.shape.seq_length} tokens, not {model.seq_length}"
        return None
    if named := setup.named_flavor:
        return f"would build {named} from your config, which has {'; '.join(named.differences(model))}"
    if setup.names_model:
        return None
    if name := (_IN_PYTHON if setup.is_python else _IN_TOML).get(model.family):
        unmatched = f"has {name} flavors that hpsearch cannot compare with this model"
        return f"{unmatched}, so it needs {_own_config(setup)} that names one"
    nearest = min(setup.stock, key=lambda flavor: len(flavor.differences(model)))
    differences = nearest.differences(model)
    hint = f" ({nearest} has {'; '.join(differences)})" if 0 < len(differences) <= _MOST_DIFFERENCES else ""
    return f"has no flavor of this shape{hint}, so it needs {_own_config(setup)} that names your own"


def lacks(run: Run) -> str | None:
    model, layout, setup = run.job.model, run.layout, setup_of(run.recipe)
    if model.num_kv_heads % layout.tp:
        return f"cannot copy {model.num_kv_heads} KV heads over TP {layout.tp}"
    if layout.tp > 1 and not layout.sequence_parallel:
        return "is always launched with sequence parallelism under TP"
    if layout.pp > 1 and model.tied_embeddings:
        return "cannot tie embeddings across a pipeline"
    if layout.pp > 1 and shape_of(model).image_tokens:
        return "cannot be launched by hpsearch with a vision tower in a pipeline"
    if layout.zero_stage == 0 and layout.cp * layout.ep > 1 and layout.has_replicas:
        return f"always shards the weights under {'CP' if layout.cp > 1 else 'EP'}"
    if layout.pp > 1 and layout.zero_stage > 1:
        return f"has no ZeRO stage {layout.zero_stage} with a pipeline"
    if run.job.precision == "mxfp8" and layout.mbs * model.seq_length % (_MX_BLOCK * layout.cp):
        return f"needs {_MX_BLOCK} x CP to divide the tokens of a micro-batch for mxfp8"
    return (_lacks_in_python(run) if setup.is_python else _lacks_in_toml(run, setup)) or lacks_speedup(run, setup)


def _lacks_in_toml(run: Run, setup: Setup) -> str | None:
    model, layout = run.job.model, run.layout
    name, flavor = model_and_flavor(model, setup)
    is_split = layout.tp * layout.pp > 1
    if layout.pp > 1 and name in WITHOUT_PIPELINE:
        return f"has no pipeline for {name} in version 0.2"
    torch = run.recipe.installation and run.recipe.installation.torch
    if torch and torch >= _REFUSES_TIED_SHARDS and shards_tied_embeddings(run, name):
        return f"shards tied embeddings twice in version 0.2, which your torch {torch} refuses; version 0.4 does not"
    if layout.cp > 1 and "varlen" in flavor:
        return f"has no CP with the varlen attention of {flavor}"
    if layout.cp > 1 and re.fullmatch(_WITH_FLEX_ATTENTION, f"{name} {flavor}"):
        return f"has no CP with the flex attention of {name} {flavor} in version 0.2"
    if model.seq_length % (2 * layout.tp * layout.cp):
        return f"needs 2 x TP x CP to divide the sequence length {model.seq_length}"
    if is_split and layout.dp * layout.cp == 1 and run.job.precision != "fp32":
        return "turns mixed precision off under TP or PP when there is nothing to shard over"
    if layout.ep > 1 and not layout.has_replicas and name != "qwen3":
        return f"needs DP or CP together with EP for {name} in version 0.2"
    if layout.tp > 1 and run.job.precision == "mxfp8" and setup.compiles:
        return "has no TP in mxfp8 under torch.compile, which your config turns on"
    if is_split and layout.dp > 1 and layout.zero_stage == 0:
        return "has ZeRO 0 only without TP and PP"
    if layout.pp == 1 and layout.zero_stage == 1 and run.micro_batches > 1:
        return "has no ZeRO stage 1 without a pipeline"
    return lacks_checkpoint_interval(layout)


def _lacks_in_python(run: Run) -> str | None:
    model, layout = run.job.model, run.layout
    if model.num_experts and layout.expert_tp > 1:
        return "cannot split an expert by TP from version 0.4 on"
    if layout.cp > 1 and (
        model.inspected or any(isinstance(one, LatentAttention | Recurrent) for one in model.layer_blocks)
    ):
        return "can be launched by hpsearch with CP only for ordinary attention"
    if layout.cp > 1 and (tokens := layout.mbs * model.seq_length) % (_ATTENTION_BLOCK * layout.cp):
        return f"needs {_ATTENTION_BLOCK} x CP to divide the {tokens} tokens of a micro-batch"
    return None
