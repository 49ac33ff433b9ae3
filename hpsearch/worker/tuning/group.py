"""Joins the other ranks in a way that Accelerate and DeepSpeed take over."""

import os

from hpsearch.core.tuning_spec import TuningSpec
from hpsearch.worker.devices import Cpu, Cuda
from hpsearch.worker.group import join_group


def join(spec: TuningSpec) -> Cpu | Cuda:
    host = join_group(spec.trial.device, host_tensors_too=spec.trial.layout.offload > 0)
    # Both libraries require these variables, although the process group exists already.
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "0")
    os.environ.setdefault("LOCAL_WORLD_SIZE", os.environ.get("SLURM_NTASKS_PER_NODE", os.environ["WORLD_SIZE"]))
    if not spec.deepspeed_config:
        return host
    import deepspeed
    from accelerate import PartialState

    if spec.trial.device == "cpu":
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo will do, and this takes a minute to build
        PartialState(cpu=True)  # otherwise DeepSpeed's set-up looks for GPUs
    deepspeed.init_distributed(host.backend, auto_mpi_discovery=False)
    return host
