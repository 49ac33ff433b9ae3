"""The engine against a plain transformers loop, and short trials against long ones: python benchmarks/engine_speed.py

The plain loop has the same model, batches, clipping and fused AdamW. On two ranks it uses DistributedDataParallel.
"""

import json
import os
import statistics
import tempfile
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from local_jobs import ROUNDS, summary

from hpsearch.config.catalog import load_device
from hpsearch.core.hardware import Hardware
from hpsearch.core.job import Job, ModelSpec
from hpsearch.core.layout import Layout
from hpsearch.core.request import TrialSettings
from hpsearch.core.trial import Order, Source
from hpsearch.engines.pytorch import TorchEngine
from hpsearch.launchers.launch import Launch
from hpsearch.launchers.local import LocalLauncher

MODEL = ModelSpec("gpt3", 4, 256, 1024, 4, 4, 1024, 128, tied_embeddings=True, gated_mlp=False)
MBS, MICRO_BATCHES, STEPS = 4, 2, 14


def main(arguments: list[str]) -> int:
    """One rank of the plain loop."""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    from hpsearch.worker.group import join_group, slowest

    host, ranks = join_group("cpu"), int(os.environ["WORLD_SIZE"])
    config = GPT2Config(
        vocab_size=MODEL.vocab_size,
        n_positions=MODEL.seq_length,
        n_embd=MODEL.hidden_size,
        n_layer=MODEL.num_layers,
        n_head=MODEL.num_heads,
    )
    config.update({"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "use_cache": False})
    config.activation_function = "gelu_pytorch_tanh"
    model = GPT2LMHeadModel(config).train()
    model = torch.nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    optimizer, times = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True), []
    for _ in range(STEPS):
        start = time.perf_counter()
        for number in range(MICRO_BATCHES):
            tokens = torch.randint(MODEL.vocab_size, (MBS, MODEL.seq_length))
            with model.no_sync() if ranks > 1 and number < MICRO_BATCHES - 1 else nullcontext():
                (model(tokens, labels=tokens).loss / MICRO_BATCHES).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        times.append(slowest(time.perf_counter() - start, host))
    Path(arguments[0], f"times{os.environ['RANK']}.json").write_text(json.dumps(times[2:]))
    return 0


def compare(launcher: LocalLauncher, folder: Path) -> None:
    def plain(ranks: int) -> float:
        launch = Launch(
            module="engine_speed", folder=folder, ranks=ranks, max_seconds=600, stall_seconds=600, share_imports=False
        )
        assert launcher.run(launch).reason == "finished", (folder / "rank0.log").read_text()
        return statistics.median(json.loads((folder / "times0.json").read_text()))

    def engine(ranks: int, settings: TrialSettings, model: ModelSpec = MODEL) -> float:
        job = Job(model, Hardware(load_device("cpu"), 1, ranks), ranks * MBS * MICRO_BATCHES, "fp32")
        order = Order(Layout(dp=ranks, mbs=MBS, stage_layers=(model.num_layers,)))
        outcome = TorchEngine(job, Source.MEASURED, settings, launcher).run(order, None, folder)
        assert outcome.step_time, outcome.message
        return outcome.step_time

    fixed = TrialSettings(max_steps=STEPS, tolerance=0)
    for ranks, rival in ((1, "a plain loop"), (2, "plain DDP")):
        ratios = [engine(ranks, fixed) / plain(ranks) for _ in range(ROUNDS)]
        print(f"The engine's step time over that of {rival}: {summary(ratios)}", flush=True)
    narrow = replace(MODEL, hidden_size=128, ffn_hidden_size=512)
    ratios = [engine(2, TrialSettings(), narrow) / engine(2, TrialSettings(tolerance=0), narrow) for _ in range(ROUNDS)]
    print(f"A short trial's step time over a 50-step run's: {summary(ratios)}")


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)  # so that the ranks find this file
    with tempfile.TemporaryDirectory() as scratch, LocalLauncher() as local:
        compare(local, Path(scratch))
