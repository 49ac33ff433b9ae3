"""Runs inside a rank. It trains as a trial does, but keeps what a test must compare."""

import os
from pathlib import Path

import torch

from hpsearch.core.protocol import SPEC_FILE, TrialSpec, read_message
from hpsearch.worker import optimizer
from hpsearch.worker.group import join_group, slowest, stand_in_for
from hpsearch.worker.training import Training

STEPS = 3
# Far from the engine's own, so that a wrong gradient shows in the next loss, and every step is clipped.
LEARNING_RATE, MAX_GRADIENT_NORM = 1e-2, 0.1


def main(arguments):
    """Runs the spec of each numbered folder in turn."""
    folders = sorted(Path(arguments[0]).glob("[0-9]*"))
    specs = [read_message(folder / SPEC_FILE, TrialSpec) for folder in folders]
    host = join_group(specs[0].device) if specs[0].trace_stage is None else None
    for folder, spec in zip(folders, specs, strict=True):
        print(spec, flush=True)
        torch.save(train(spec, host) if host else profile(spec), folder / f"probe{os.environ['RANK']}.pt")
    return 0


def train(spec, host):
    optimizer.LEARNING_RATE, optimizer.MAX_GRADIENT_NORM = LEARNING_RATE, MAX_GRADIENT_NORM
    training = Training(spec, host.device, lambda: None)
    training.materialize()
    whole = spec.layout.micro_batches(spec.global_batch_size)
    named = [pair for chunk in training.chunks for pair in chunk.named_parameters()]
    record = {
        "weights": {name: parameter.full_tensor().detach().cpu().clone() for name, parameter in named},
        "held": sum(parameter.to_local().numel() for _, parameter in named),
        "replica": training.mesh.get_local_rank("dp"),
        "batches": [[part.cpu() for part in training.batch(number, whole)] for number in range(STEPS)],
        "losses": [],
        "norms": [],
    }
    for number in range(STEPS):
        scale = training._optimizer.loss_scale.item()
        losses, norm = training.step(number, whole)
        record["losses"].append([loss.item() / scale for loss in losses])
        record["norms"].append(norm.item())
    record["compiled_graphs"] = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    slowest(0, host)
    return record


def profile(spec):
    """One rank's peak on real tensors by torch's own profiler, which is exact where gloo's threads are not in play."""
    stand_in_for(spec.trace_stage, spec.layout)
    training = Training(spec, torch.device("cpu"), lambda: None)
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        training.materialize()
        for number in range(2):
            training.step(number, spec.layout.micro_batches(spec.global_batch_size))
    events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    live = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        live += event.nbytes()
        peak = max(peak, live)
    return peak
