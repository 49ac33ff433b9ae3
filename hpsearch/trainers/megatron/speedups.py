"""Writes the flags for speed-ups and numerics, and reads the user's own under megatron-core's config names."""

from hpsearch.core import options
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.recipe import Version
from hpsearch.trainers.mcore import speedups
from hpsearch.trainers.megatron.model import has_biases
from hpsearch.trainers.megatron.options import Options, lacks_engine
from hpsearch.trainers.merging import Values

_AGAINST_DELAYED_GRADIENTS = ("no-gradient-accumulation-fusion", "add-qkv-bias")
_GROUPS_BY_DEFAULT = Version(0, 21)


def flags(job: Job, layout: Layout, theirs: Options, release: Version) -> Values:
    values = {
        **({} if lacks_engine(theirs) else speedups.always_on(job)),
        **speedups.of_model(job, layout, release),
        **speedups.of_data_parallelism(job, layout),
        **speedups.of_optimizer(job),
        **_of_gradients(job),
    }
    if layout.zero_copies == 1:
        values["num_distributed_optimizer_instances"] = None
    if speedups.uses_fsdp(layout):
        values["ckpt_format"] = speedups.FSDP_FORMAT
        # Otherwise each rank first builds the whole model.
        values["init_model_with_meta_device"] = layout.zero_stage == 3
    if layout.cuda_graphs == options.FULL_GRAPH:
        values["no_check_for_nan_in_loss_and_grad"] = True
    if theirs.keys() & _AGAINST_DELAYED_GRADIENTS or (theirs and has_biases(job, theirs, release)):
        values["delay_wgrad_compute"] = False
    if job.model.num_experts and not speedups.always_on(job) and release >= _GROUPS_BY_DEFAULT:
        values["no_moe_grouped_gemm"] = True
    if job.numerics.fp8_recipe:
        values["fp8_recipe"] = job.numerics.fp8_recipe
    return {name.replace("_", "-"): value for name, value in values.items()}


def as_settings(theirs: Options) -> dict[str, str]:
    values = {name.removesuffix("-format").replace("-", "_"): text.lower() or "true" for name, text in theirs.items()}
    summed = {"grad_reduce_in_fp32": "false"} if "grad-reduce-in-bf16" in theirs else {}
    scaling = {"fp8_recipe": speedups.DEFAULT_FP8_RECIPE} if "fp8-format" in theirs else {}
    return scaling | values | summed


def _of_gradients(job: Job) -> Values:
    if job.numerics.gradient_precision == "bf16":
        return {"grad_reduce_in_bf16": True, "accumulate_allreduce_grads_in_fp32": False}
    return dict.fromkeys(("grad_reduce_in_bf16", "main_grads_dtype")) if job.numerics.gradient_precision else {}
