"""FLOPs, peaks and memory, against figures that are known from elsewhere."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from hpsearch.config.catalog import load_device
from hpsearch.core.trial import Status, Trial
from hpsearch.core.units import GIB
from hpsearch.report.tables import summary_table
from tests.builders import layout, read_rows, request
from tests.models.configs import written
from tests.report.test_tables import LLAMA, rows
from tests.search.simulated import timed

MAIN = Path(__file__).parents[2] / "main.py"
DEEPSEEK_V3 = {"model_type": "deepseek_v3", "num_hidden_layers": 61, "hidden_size": 7168, "intermediate_size": 18432}
DEEPSEEK_V3 |= {"num_attention_heads": 128, "n_routed_experts": 256, "vocab_size": 129280}
QWEN3_235B = {"model_type": "qwen3_moe", "num_hidden_layers": 94, "hidden_size": 4096, "vocab_size": 151936}
QWEN3_235B |= {"num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128, "intermediate_size": 12288}
QWEN3_235B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536}


@pytest.mark.parametrize("checkpointed", [0, 32])
def test_recomputing_adds_nothing_to_the_model_flops_or_the_mfu(tmp_path, checkpointed):
    trial = Trial(layout(32, tp=8, act_ckpt_layers=checkpointed), timed(20))
    (row,) = rows(summary_table, tmp_path, request(*LLAMA), trial)
    tokens_per_gpu = 64 * 8192 / 20 / 8
    assert float(row["Model TFLOPS / GPU"]) == pytest.approx(57.9e-3 * tokens_per_gpu, rel=1e-3)
    assert float(row["MFU"]) == pytest.approx(57.9e9 * tokens_per_gpu / 312e12, rel=1e-3)
    assert float(row["Causal MFU"]) == pytest.approx(51.5e9 * tokens_per_gpu / 312e12, rel=1e-3)


@pytest.mark.parametrize(
    ("card", "with_sparsity"),
    [("a100", 624), ("h100", 1979), ("h200", 1979), ("b200", 4500), ("l4", 242), ("l40s", 733), ("mi300x", 2615)],
)
def test_a_cards_peak_is_half_of_the_one_that_is_advertised_with_sparsity(card, with_sparsity):
    assert load_device(card).peak_tflops["bf16"] == pytest.approx(with_sparsity / 2, rel=0.02)


def test_a_70b_that_fits_24_a100s_does_not_fit_with_deepspeeds_second_copy_of_the_weights():
    Path("ds.json").write_text(json.dumps({"zero_optimization": {"zero_hpz_partition_size": 8}}))
    search = ["search_config=llama/70b", "hardware=a100", "num_nodes=3", "global_batch_size=96", "seq_length=2048"]
    search += ["action=plan", "production.trainer=deepspeed", "tp=1", "pp=1", "mbs=4", "zero=3", "ckpt=80"]
    (plain,), (theirs,) = (
        request(*search, *more).workload.plan.candidates for more in ([], ["production.config=ds.json"])
    )
    assert (plain.status, theirs.status) == (Status.OK, Status.OOM)
    before, after = (one.estimate.memory.total / GIB for one in (plain, theirs))
    assert after - before == pytest.approx(16.4, abs=0.05) and after > 80


@pytest.mark.parametrize(
    ("config", "nodes", "parameters"),
    [(DEEPSEEK_V3, 128, 671_026_404_352), (QWEN3_235B, 32, 235_093_634_560)],
    ids=["deepseek_v3", "qwen3_235b"],
)
def test_a_huge_models_config_is_planned_within_a_login_nodes_limits(config, nodes, parameters):
    """The limit is on seconds of CPU, which a busy machine does not use up."""
    keys = [f"model={written(config, Path('model'))}", "hardware=h100", f"num_nodes={nodes}", "action=plan", "logs=out"]
    limited = ["bash", "-c", 'ulimit -v 8000000 -t 30 && exec "$@"', "bash", sys.executable, MAIN]
    done = subprocess.run([*limited, *keys], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"num_parameters: {parameters}\n" in Path("out/base_cfg.yaml").read_text()
    assert "ok" in {row["Status"] for row in read_rows(Path("out/candidates.csv"))}
