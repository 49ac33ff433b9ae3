"""from_job and from_log, as a user gives them."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from hpsearch.cli import main
from hpsearch.trainers.merging import option_texts
from tests.builders import read_rows, request
from tests.own_job.scripts import ALL, ARRAYS, EVALUATED, NESTED, STRINGS, arguments_in_bash, log_of

OUT = Path("out/final_result")
# Its step is slow where the micro-batch is 1, and takes as long in all other layouts.
STAND_IN = """\
import os, sys
open("ran", "a").write(f"{os.environ.get('SET_UP')} {' '.join(sys.argv)}\\n")
is_slow = sys.argv[sys.argv.index("--micro-batch-size") + 1] == "1"
for step in range(1, 13):
    print(f" iteration {step}/ 12 | elapsed time per iteration (ms): {30 if is_slow else 20} | lm loss: 5.0 |")
"""
ON_THE_STAND_IN = """\
export SET_UP=done
rm -f precious
torchrun --nnodes 1 --nproc_per_node 1 stand_in.py --num-layers 2 --hidden-size 64 --num-attention-heads 2 \\
    --seq-length 32 --max-position-embeddings 32 --vocab-size 256 --global-batch-size 4 --micro-batch-size {mbs} \\
    --save checkpoints --wandb-project ours
touch resubmitted
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bash").mkdir()


def asked(text, *more):
    Path("job.sh").write_text(text)
    return request("from_job=job.sh", *more)


def search(text, *more, exit_code=0):
    Path("job.sh").write_bytes(text if isinstance(text, bytes) else text.encode())
    assert main(["from_job=job.sh", "logs=out", *more]) == exit_code
    return read_rows(next(OUT.glob("final_summary_*"))) if not exit_code else None


def said(capsys):
    return " ".join("".join(capsys.readouterr()).split())


@pytest.mark.parametrize(
    ("text", "parameters", "cluster", "batch", "baseline"),
    [
        (ARRAYS, 70_553_706_496, "16 nodes of 8 x H100", 512, "tp8_pp8_dp2_vp1_mbs1_ckpt10_zero1"),  # Llama 3 70B
        (NESTED.replace("--swiglu", "--swiglu --group-query-attention --num-query-groups 8 "
         "--untie-embeddings-and-output-weights"), 46_702_792_704, "4 nodes of 8 x A100", 256,  # Mixtral 8x7B
         "tp2_pp4_dp4_vp1_ep2_mbs1_ckpt0_zero1"),
        (STRINGS, 1_315_723_264, "2 nodes of 8", 256, "tp4_pp2_dp2_vp1_mbs1_ckpt0_zero0"),  # Cerebras-GPT 1.3B
    ],
    ids=["llama", "mixtral", "gpt"],
)  # fmt: skip
def test_the_model_the_cluster_and_the_layout_are_the_scripts(text, parameters, cluster, batch, baseline):
    workload = asked(text).workload
    assert (workload.job.model.num_parameters, workload.job.global_batch_size) == (parameters, batch)
    assert str(workload.job.hardware).startswith(cluster) and workload.space.baseline.name == baseline


@pytest.mark.parametrize(
    ("flags", "stages"),
    [
        ("--num-layers-per-virtual-pipeline-stage 5", (5,) * 16),
        ("--decoder-first-pipeline-num-layers 7 --decoder-last-pipeline-num-layers 7", (7, *[11] * 6, 7)),
        ("--pipeline-model-parallel-layout 'Et*8|(t*11|)*6t*6L'", (8, *[11] * 6, 6)),
        ("--num-layers 78 --account-for-embedding-in-pipeline-split "
         "--account-for-loss-in-pipeline-split", (9, *[10] * 6, 9)),
    ],
)  # fmt: skip
def test_the_baseline_has_the_users_own_stages(flags, stages):
    assert asked(ARRAYS.replace("--bf16", f"--bf16 {flags}")).workload.space.baseline.stage_layers == stages


@pytest.mark.parametrize(("folder", "is_kept"), [("run", False), ("run_tp${TP}", True)])
def test_a_variable_that_also_names_the_checkpoint_is_kept_and_the_user_is_told(folder, is_kept, capsys):
    script = (
        "TP=${TP:-8}\nLAYERS=${LAYERS:-2}\ntorchrun --nproc_per_node 8 pretrain_gpt.py --num-layers 24 --bf16 "
        "--hidden-size 2048 --num-attention-heads 16 --seq-length 2048 --max-position-embeddings 2048 "
        "--vocab-size 32000 --global-batch-size 64 --micro-batch-size 1 --tensor-model-parallel-size $TP "
        f"--recompute-granularity full --recompute-method block --recompute-num-layers $LAYERS --load {folder}\n"
    )
    search(script, "hardware=h100", "num_nodes=1", "tp=1", "pp=1", "cp=1", "mbs=1", "ckpt=0")
    edited = (OUT / "launch/job.sh").read_text()
    assert ("TP=${TP:-8}" in edited) == is_kept and "$LAYERS" not in edited
    assert re.findall("Leave (.*) unchanged", capsys.readouterr().out) == ["TP"] * is_kept


@pytest.mark.parametrize("style", ALL)
def test_the_edited_script_is_row_1_when_bash_runs_it_and_the_diff_gives_it(style):
    rows = search(ALL[style], "cp=1", "mbs=[1,2]")
    text = (OUT / "launch/job.sh").read_text()
    before, after = (option_texts(tuple(arguments_in_bash(one, Path("bash").absolute()))) for one in (ALL[style], text))
    names = {"TP": "tensor-model", "PP": "pipeline-model", "EP": "expert-model", "CP": "context"}
    assert all(after.get(f"{name}-parallel-size", "1") == rows[0][column] for column, name in names.items())
    assert after["micro-batch-size"] == rows[0]["MBS"]
    theirs = ("num-layers", "hidden-size", "global-batch-size", "lr", "save", "data-path", "wandb-exp-name")
    assert all(after.get(name) == before.get(name) for name in theirs)
    (own,) = (row for row in rows if row["Baseline"] == "True")
    assert float(rows[0]["Speedup"]) == pytest.approx(
        float(own["Time per Step"]) / float(rows[0]["Time per Step"]), 1e-3
    )
    assert float(rows[0]["Fit Probability"]) >= 0.9
    subprocess.run(["git", "apply", "-p0", OUT / "launch/changes.diff"], check=True)
    assert Path("job.sh").read_text() == text
    assert request("from_job=job.sh").workload.space.baseline.name == rows[0]["Config Name"].partition("nodes_")[2]


def test_a_log_gives_the_baselines_time_and_moves_every_prediction_with_it(capsys):
    def times(seconds):
        Path("run.out").write_text(log_of(seconds))
        rows = search(ARRAYS, "from_log=run.out", "tp=8", "pp=[4,8]", "mbs=1")
        assert [(row["Source"], float(row["Time per Step"])) for row in rows if row["Baseline"] == "True"] == [
            ("measured", seconds)
        ]
        return [float(rows[0][f"Time per Step{end}"]) for end in (" Low", "", " High")]

    (low, usual, high), (_, slow, _) = times(28.4), times(56.8)
    assert low < usual < high < 28.4 and slow / usual == pytest.approx(2, rel=0.1)
    text = said(capsys)
    assert "Your job takes 28.40 s a step" in text and "--dist-ckpt-optim-fully-reshardable" in text
    confirming = request(*shlex.split(text.split("login node: hpsearch ")[1].split(" cluster=slurm")[0]))
    assert len(confirming.workload.plan.fitting) == 1


def test_a_log_is_enough_alone_and_one_of_a_fuller_device_rules_layouts_out():
    def best(peak_mib):
        Path("run.out").write_text(log_of(peak_mib=peak_mib))
        assert main(["from_log=run.out", "hardware=h100", "logs=out", "mbs=1"]) == 0
        return read_rows(OUT / "final_summary_16nodes.csv")[0]

    roomy, tight = best(15000), best(60000)
    assert (roomy["Num Layers"], roomy["GBS"]) == ("80", "512")
    assert float(tight["Predicted Peak Memory GiB"]) < float(roomy["Predicted Peak Memory GiB"]) / 2
    assert [path.name for path in (OUT / "launch").iterdir()] == ["changes.diff"]


def test_a_layout_that_was_seen_to_run_out_of_memory_is_not_ranked(capsys):
    Path("run.out").write_text(
        log_of(None, ending="torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB")
    )
    assert all(row["Baseline"] == "False" for row in search(ARRAYS, "from_log=run.out", "mbs=1"))
    assert "it was seen to run out of memory" in said(capsys)


def test_keys_win_and_the_script_then_asks_for_those_nodes():
    rows = search(ARRAYS, "num_nodes=32", "hardware=b200", "tp=4", "mbs=1")
    assert (rows[0]["Nodes"], rows[0]["GBS"], rows[0]["TP"], rows[0]["Device"][:4]) == ("32", "512", "4", "B200")
    assert "#SBATCH -N 32\n" in (text := (OUT / "launch/job.sh").read_text())
    assert asked(text).job.global_batch_size == 512  # although the script works it out from its nodes
    assert asked(ARRAYS.replace("#SBATCH -N 16\n", ""), "num_nodes=8").job.global_batch_size == 256


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (ARRAYS, "Launch This starts a copy of your script that has the changes: sbatch out/"),
        (ARRAYS.replace("#SBATCH -N 16\n", ""), "changes: sbatch --nodes=16 out/"),
        (ARRAYS.replace("-N 16", "-N 8-16"), "changes: sbatch --nodes=16 out/"),
        (ARRAYS.replace("my data", "$1").replace("checkpoints", "$2"), "uses $1 and $2, so add its arguments"),
        (STRINGS, "The job has 16 nodes: run the command wherever"),
    ],
    ids=["whole", "no nodes", "a range of nodes", "arguments", "not for Slurm"],
)
def test_the_launch_command_has_or_names_what_the_script_leaves_to_it(text, words, capsys):
    search(text, "num_nodes=16", "tp=8", "pp=4", "cp=1", "mbs=2")
    assert words in said(capsys)


def test_a_script_as_windows_saves_it_gives_the_same_ranking():
    assert search(EVALUATED.replace("\n", "\r\n").encode("utf-8-sig"), "mbs=2") == search(EVALUATED, "mbs=2")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("--num-layers $LAYERS", "--num-layers $(cat n)", "line 27: --num-layers has $(cat n), which is known only"),
        ("MBS=1", "MBS=$SOME_SIZE", "To continue, export SOME_SIZE first"),
        ("--vocab-size 128256", "", "Give hpsearch vocab_size=N, or add from_log"),
        ("#SBATCH -N 16\n", "", "Set num_nodes, or add from_log"),
        ("pretrain_gpt.py", "train", "starts no trainer that from_job can read"),
        ("--swiglu", "--squared-relu", "Name it with model= or search_config="),
        ("rm -rf", "[ -f big ] && PARALLEL_ARGS+=(--tp-comm-overlap)\nrm -rf", "which is known only at run time"),
        ("fi\n", "\n", "cannot be read as bash"),
    ],
)  # fmt: skip
def test_what_cannot_be_read_is_named(old, new, words, capsys):
    search(ARRAYS.replace(old, new), exit_code=2)
    assert words in said(capsys) and not OUT.exists()


def test_a_value_that_only_a_run_could_tell_comes_from_its_key_or_the_log():
    Path("run.out").write_text(log_of())
    text = ARRAYS.replace("--num-layers $LAYERS", "--num-layers $1")
    assert [asked(text, key).job.model.num_layers for key in ("num_layers=40", "from_log=run.out")] == [40, 80]


def test_a_tokenizer_on_the_hub_gives_the_vocabulary(monkeypatch):
    Path("fetched.json").write_text(json.dumps({"model": {"vocab": {"a": 0}}, "added_tokens": [{"id": 1023}]}))
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *place: {("org/name", "tokenizer.json"): "fetched.json"}[place]
    )
    text = ARRAYS.replace("--vocab-size 128256", "--tokenizer-type HuggingFaceTokenizer --tokenizer-model org/name")
    assert asked(text).job.model.vocab_size == 1024


def test_row_1_suits_a_batch_that_ramps_up():
    rows = search(STRINGS.replace("--lr", "--rampup-batch-size 4 4 1000 --lr"))
    assert rows[1:] and all(4 % (int(row["DP"]) * int(row["MBS"])) == 0 for row in rows)


def test_a_script_with_a_fixed_world_size_is_not_given_back_for_other_nodes(capsys):
    search(NESTED.replace("options=", "export WORLD_SIZE=32\noptions=", 1), "num_nodes=8", "mbs=1", "tp=2", "pp=4")
    assert "is not given back edited" in said(capsys) and not (OUT / "launch/job.sh").exists()


def test_a_key_in_the_script_is_written_nowhere(capsys):
    search(STRINGS.replace("WORLD=", "export WANDB_API_KEY=0123456789abcdef\nWORLD="), "mbs=2")
    assert not any(b"0123456789abcdef" in path.read_bytes() for path in Path("out").rglob("*") if path.is_file())
    assert "patch job.sh out/final_result/launch/changes.diff && bash job.sh" in said(capsys)


@pytest.mark.parametrize(("mbs", "verdict"), [(1, "which is 1.50 times as fast"), (2, "so keep what you have")])
@pytest.mark.slow
def test_a_measured_search_starts_with_the_job_as_it_is_and_runs_nothing_else_of_its_script(mbs, verdict, capsys):
    Path("stand_in.py").write_text(STAND_IN)
    Path("precious").touch()
    Path("torchrun").write_text(f'#!/bin/bash\nuntil [[ $1 = *.py ]]; do shift; done\nexec {sys.executable} "$@"\n')
    Path("torchrun").chmod(0o755)
    text = ON_THE_STAND_IN.format(mbs=mbs).replace("torchrun", "./torchrun")
    rows = search(text, "hardware=cpu", "trials.mode=full", "mbs=4", "max_steps_per_run=12")
    first, *others = Path("ran").read_text().splitlines()
    assert f"--micro-batch-size {mbs}" in first and "--no-create-attention-mask" not in first and others
    assert all(line.startswith("done ") and "--save" not in line and "wandb" not in line for line in (first, *others))
    assert Path("precious").exists() and not Path("resubmitted").exists()
    assert {row["Source"] for row in rows} == {"measured"} and [row["Baseline"] for row in rows].count("True") == 1
    text = said(capsys)
    assert verdict in text and text.index("export SET_UP=done") < text.index("Stopped after")
