"""Reading and editing scripts, against what bash does with them."""

import subprocess
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpsearch.config.own_job.megatron import MegatronJob
from hpsearch.core.errors import InputError
from hpsearch.shell.edit import with_export, with_options
from hpsearch.shell.launch import LaunchScript
from hpsearch.shell.resizing import on_nodes
from hpsearch.shell.words import is_known, text_of
from hpsearch.trainers.merging import option_texts
from tests.own_job.scripts import ALL, ARRAYS, arguments_in_bash

CHANGES = {
    "tensor-model-parallel-size": [["1"], ["16"]],
    "pipeline-model-parallel-size": [["5"], None],
    "micro-batch-size": [["4"]],
    "sequence-parallel": [[], None],
    "recompute-granularity": [["selective"], None],
    "recompute-modules": [["mlp", "moe"]],
    "pipeline-model-parallel-layout": [["Et*3|t*4|L"]],
    "bf16": [None],
    "fp16": [None],
}
TRAINS = "torchrun pretrain_gpt.py --micro-batch-size"


def script(text):
    return LaunchScript(text, Path("train.sh"), lambda call: MegatronJob.starts(call.texts))


def arguments_of(text):
    texts = script(text).call.texts
    return texts[texts.index("pretrain_gpt.py") + 1 :]


def edit(text, **changes):
    changes = {name.replace("_", "-"): value for name, value in changes.items()}
    return with_options(text, lambda text: script(text).call, changes, ["micro-batch-size"])


@pytest.mark.parametrize("style", ALL)
def test_it_reads_what_bash_runs(style, tmp_path):
    assert arguments_of(ALL[style]) == arguments_in_bash(ALL[style], tmp_path)


@pytest.mark.parametrize(
    "lines",
    [
        "A=$((-7 / 2 + 2 ** 4 % 5 + (3 > 2) + 9))",
        "B=(3 4 5); B+=(6); A=${B[1]}${#B[@]}",
        'B=; A="${B:-1}${B-2}${B:+3}${C:=4}$C"',
        "A=`expr 3 \\* 4`",
        'A=1; [[ ! -z "$A" && abc == a* ]] && A=2 || A=3',
        'A=1; if [ -z "$NOT_SET" ]; then A=2; fi',
        "A=1; f() { A=$2; return; A=9; }; f 4 5",
        'A=1; if [ ! -z "$A" -a 1 = 2 -o -z "$A" ]; then A=2; fi',
        "A=8; f() { local A=2; }; f",
        "set -- 7 8; shift; A=${1:-2}",
        "A=8; echo | A=2",
        "for size in 4; do A=$size; done",
        "A=1; if ! [ 2 -gt 3 ]; then A=2; else A=3; fi",
        "A='$B \\n'\"\\$B \\q\"",
        "A=1; (A=2); bash -c 'A=3'",
        "A=1; : <<EOF\nA=2\nEOF",
    ],
)
def test_each_expansion_gives_what_bash_gives(lines, tmp_path):
    text = f'{lines}\n{TRAINS} "$A"\n'
    assert arguments_of(text) == arguments_in_bash(text, tmp_path)


@pytest.mark.parametrize(
    "lines",
    [
        "A=$(nproc)",
        "A=$1",
        "A=1; if [ -d here ]; then A=2; fi",
        "A=1; [ -f here ] || A=2",
        "for A in 1 2; do :; done",
        "A=1; case $(hostname) in a*) A=2 ;; esac",
        "A=1; ls /nowhere && A=2",
        "A=1; read A",
        "A=1; ((A++))",
        "A=1; let A=A+1",
        "B=a/b; A=${B%/*}",
        "A=xx; " + "A=$A$A; " * 40,
    ],
)
def test_what_only_a_run_could_tell_is_never_guessed(lines):
    assert not is_known(script(f"{lines}\n{TRAINS} $A\n").call.words[-1])


def test_nothing_of_it_is_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert script(f"A=$(touch one)\ntouch two\neval 'touch three'\n{TRAINS} 1 >four\n").call
    assert list(tmp_path.iterdir()) == []


def test_a_sourced_file_is_read_and_never_edited(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sizes.sh").write_text("MBS=2\n")
    text = f'source "$(dirname "$0")/sizes.sh"\n{TRAINS} $MBS\n'
    assert arguments_of(text) == ["--micro-batch-size", "2"]
    assert edit(text, micro_batch_size=["4"]) == text.replace("$MBS", "4")


def test_a_broken_script_is_refused_with_its_line():
    with pytest.raises(InputError, match=r"train\.sh, line 3, cannot be read as bash"):
        _ = script(f'A=1\nB=2\nC="open\n{TRAINS} 1\n').call


@settings(max_examples=30)
@given(
    st.sampled_from(list(ALL)), st.fixed_dictionaries({}, optional={k: st.sampled_from(v) for k, v in CHANGES.items()})
)
def test_bash_runs_an_edited_script_with_those_changes_and_no_other(style, changes):
    with TemporaryDirectory() as name:
        before, after = (arguments_in_bash(one, Path(name)) for one in (ALL[style], edit(ALL[style], **changes)))
    wanted = {
        **option_texts(tuple(before)),
        **{name: one if one is None else " ".join(one) for name, one in changes.items()},
    }
    assert option_texts(tuple(after)) == {name: text for name, text in wanted.items() if text is not None}


def test_a_value_is_changed_where_it_was_set_unless_another_word_has_it_too():
    assert edit(ARRAYS, micro_batch_size=["2"]) == ARRAYS.replace("MBS=1", "MBS=2")
    assert edit(ARRAYS, tensor_model_parallel_size=["4"]) == ARRAYS.replace("${TP:-8}", "${TP:-4}")
    assert edit(ARRAYS, pipeline_model_parallel_size=["4"]) == ARRAYS.replace("${PP}", "4")  # it names the checkpoints
    assert edit(ARRAYS, sequence_parallel=None) == ARRAYS.replace("    --sequence-parallel\n", "")
    assert edit(ARRAYS, tp_comm_overlap=[]) == ARRAYS.replace("$MBS \\\n", "$MBS \\\n    --tp-comm-overlap \\\n")


def test_the_set_up_has_nothing_that_deletes_submits_or_installs():
    text = ARRAYS.replace("set -euo pipefail", 'conda install x\nexport HF_TOKEN=abc\neval "$(conda shell.bash hook)"')
    assert list(script(text).set_up(inner=False)) == [
        'eval "$(conda shell.bash hook)"',
        "module load cuda/12.8",
        "export CUDA_DEVICE_MAX_CONNECTIONS=1",
        'export PYTHONPATH=/opt/Megatron-LM:"${PYTHONPATH}"',
    ]


@pytest.mark.parametrize("folder", ["$(printf 'ck/%d' $MBS)", "${MBS/1/one}", "a; if [ -d b ]; then CK=b$MBS; fi"])
def test_a_variable_stays_where_a_folder_that_cannot_be_known_depends_on_it(folder):
    text = f"MBS=1\nCK={folder}\n{TRAINS} $MBS --load $CK\n"
    assert edit(text, micro_batch_size=["2"]) == text.replace("size $MBS", "size 2")


def test_an_export_is_put_before_the_whole_statement():
    launch = script(f"check_data &&\n    {TRAINS} 1\n")
    assert with_export(launch.text, launch.calls, launch.call, "A", "1") == f"export A=1\n{launch.text}"


@pytest.mark.parametrize(
    ("lines", "set_up"),
    [
        ("(cd data && export A= && python prepare.py)", []),
        ("export A=0; unset A", ["export A=0", "unset A"]),
        ("export A; A=1; set -a; B=2; set +a; C=3", ["export A=1", "export B=2"]),
        ("source plain.sh big", ["source plain.sh big"]),
        ("source cleans.sh", ["export A=1"]),
        ("source starts.sh; exit", ["export A=1"]),
    ],
)
def test_the_set_up_gives_a_trial_the_trainers_own_surroundings(lines, set_up, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {
        "plain": "export A=$1",
        "cleans": "export A=1; rm -r old",
        "starts": f"export A=1; {TRAINS} 1",
    }.items():
        Path(f"{name}.sh").write_text(text)
    assert list(script(f"{lines}\n{TRAINS} 1\n").set_up(inner=False)) == set_up


@pytest.mark.parametrize("start", ["srun $(cat options) -l {} 1", "until srun -N 2 {} 1; do sleep 1; done"])
def test_the_command_is_found_behind_srun(start):
    assert " ".join(map(text_of, script(start.format(TRAINS) + "\n").command)) == f"{TRAINS} 1"


@pytest.mark.parametrize(
    ("lines", "needed"),
    [
        ("DATA=$1; OUT=${3:?a folder}", ["$1", "$3"]),
        ('DATA=$(realpath "$2")', ["$2"]),
        ("ROOT=$1; DATA=$(find $ROOT)", ["$1"]),
        ("DATA=${1%/}", ["$1"]),
        ('cd "$1"', ["$1"]),
        ("DATA=${1:-web}; OUT=$(find ${2:-.})", []),
        ("DATA=$(hostname -I | awk '{print $1}')", []),
        ('name() { DATA=$1; }; name web; OUT="$@"', []),
    ],
)
def test_the_arguments_that_a_script_needs_are_those_without_a_default(lines, needed):
    assert script(f"{lines}\n{TRAINS} 1 --data-path $DATA --save $OUT\n").needed_arguments == needed


@pytest.mark.parametrize(
    ("asked", "start", "size"),
    [
        ("--ntasks=32 --ntasks-per-node=8", "srun python", (4, 8)),
        ("-n 32 --ntasks-per-node=8 --gres=gpu:8", "srun --ntasks-per-node=1 torchrun", (4, 8)),
        ("--ntasks=32 --gres=gpu:8", "srun python", (4, 8)),
        ("-N 4 --tasks-per-node=8", "srun python", (4, 8)),
        ("--gpus=h100:32 --gpus-per-node=h100:8", "srun torchrun", (4, 8)),
        ("-N 4 -n 16 --gpus-per-task=2", "srun torchrun", (4, 8)),
        ("--ntasks=4", "srun ft_launcher --nnodes 4 --nproc-per-node 8", (4, 8)),
        ("--exclusive", "srun -n 32 --ntasks-per-node 8 python", (4, 8)),
    ],
)
def test_a_jobs_size_may_be_given_in_total(asked, start, size):
    assert script(f"#SBATCH {asked}\n{start} pretrain_gpt.py --micro-batch-size 1\n").nodes_and_gpus == size


@pytest.mark.parametrize("asked", ["--ntasks=32", "--gpus=32"])
def test_a_total_is_shared_among_the_nodes_that_sbatch_is_given(asked):
    found = script(f"#SBATCH {asked}\nsrun python pretrain_gpt.py --micro-batch-size 1\n")
    assert replace(found, nodes=4).nodes_and_gpus == (None, 8)


@pytest.mark.parametrize(
    ("asked", "start", "follows"),
    [
        ("--gpus=32", "srun torchrun --nnodes $SLURM_NNODES --nproc-per-node 8", False),
        ("--ntasks=4", "srun torchrun", False),
        ("", "srun --nodes=4 torchrun --nnodes $SLURM_NNODES", False),
        ("--nodelist=gpu[1-4]", "srun torchrun", False),
        ("", "mpirun -np 32 bash -c 'python", False),
        ("", "srun --nodes=$SLURM_NNODES --ntasks=$SLURM_NNODES torchrun", True),
        ("", "mpirun -np $((8 * SLURM_NNODES)) bash -c 'python", True),
    ],
)
def test_a_script_is_resized_only_if_all_of_its_counts_follow(asked, start, follows):
    text = f"#SBATCH --nodes=4 --gres=gpu:8 {asked}\n{start} pretrain_gpt.py --micro-batch-size 1"
    text += "'" * start.count("'")
    assert on_nodes(script(text), 4, 4, 8).text == text
    if follows:
        assert on_nodes(script(text), 4, 6, 8).text == text.replace("--nodes=4", "--nodes=6")
    else:
        with pytest.raises(InputError, match="different number of nodes"):
            on_nodes(script(text), 4, 6, 8)


@pytest.mark.parametrize(("header", "nodes"), [("", None), ("#SBATCH -N 3\n", 3), ("#SBATCH -N 6\n", 4)])
def test_an_elastic_launcher_takes_as_many_nodes_as_it_can(header, nodes):
    own = script(f"{header}srun torchrun --nnodes 2:4 --nproc 8 pretrain_gpt.py --micro-batch-size 1\n")
    assert own.nodes_and_gpus == (nodes, 8)
    for wanted in (1, 8):
        assert f"--nnodes {wanted} " in on_nodes(own, nodes, wanted, 8).text


BY_SLURM = "--nnodes $SLURM_NNODES --nproc_per_node 8"
STATIC = f"torchrun {BY_SLURM} --master_addr $FIRST --node_rank"


@pytest.mark.parametrize(
    ("start", "grows"),
    [
        ("torchrun --nproc_per_node 8", False),
        ("torchrun --nproc 8 --nnodes 1 --node_rank 0 --master_addr localhost", False),
        ("torchrun --nproc 8 --nnodes 1 --node_rank ${RANK:-0} --master_addr $FIRST", False),
        ("torchrun --nproc 8 --nnodes 1 --node_rank $1 --master_addr $FIRST", True),
        (f"#SBATCH -N 1\ntorchrun {BY_SLURM} --rdzv_backend c10d --rdzv_endpoint $FIRST:29500", False),
        (f"#SBATCH -N 1\nsrun torchrun {BY_SLURM}", False),
        (f"#SBATCH -N 1\nsrun torchrun {BY_SLURM} --master_addr $FIRST", False),
        (f"#SBATCH -N 1\nsrun torchrun {BY_SLURM} --rdzv_backend c10d --rdzv_endpoint localhost:$JOBS_PORT", False),
        ("#SBATCH -N 1\nsrun torchrun --nproc_per_node 8 --rdzv_backend c10d --rdzv_endpoint $FIRST:29500", False),
        (f"#SBATCH -N 1\nsrun torchrun {BY_SLURM} --rdzv_endpoint $FIRST:29500", False),  # every node has rank 0
        (f"#SBATCH -N 1\nsrun torchrun {BY_SLURM} --rdzv_backend c10d --rdzv_endpoint $FIRST:29500", True),
        (f"#SBATCH -N 1\n/usr/bin/srun torchrun {BY_SLURM} --rdzv-backend=c10d --rdzv-endpoint=$FIRST", True),
        (f"#SBATCH -N 1\nsrun {STATIC} $SLURM_NODEID", False),
        (f"#SBATCH -N 1\nsrun {STATIC} 0 --rdzv_backend c10d", True),
        (f"#SBATCH -N 1\nsrun {STATIC} 0 --rdzv_backend c10d --standalone", False),
        (f"#SBATCH -N 1\nsrun torchrun {BY_SLURM} --rdzv_backend c10d --rdzv_endpoint $(hostname):29500", True),
        ("#SBATCH -N 1 --ntasks-per-node 8\nexport MASTER_ADDR=127.0.0.1\nsrun python", False),
        ("#SBATCH -N 1 --ntasks-per-node 8\nexport MASTER_ADDR=$(hostname)\nsrun python", True),
    ],
)
def test_a_script_for_one_node_gets_more_only_if_they_would_find_each_other(start, grows):
    own = script(f"{start} pretrain_gpt.py --micro-batch-size 1\n")
    assert own.nodes_and_gpus == (1, 8)
    if grows:
        assert on_nodes(own, 1, 4, 8).nodes_and_gpus == (4, 8)
    else:
        with pytest.raises(InputError, match=r"only one node|different number of nodes"):
            on_nodes(own, 1, 4, 8)


def test_a_script_with_one_process_gets_no_more_nodes_if_nothing_would_join_them():
    own = script("#SBATCH -N 1 --gres=gpu:1\nsrun python pretrain_gpt.py --micro-batch-size 1\n")
    with pytest.raises(InputError, match="does not find the first node's address"):
        on_nodes(own, 1, 4, 1)


@pytest.mark.parametrize(
    ("address", "is_its_own"),
    [
        ("$(hostname)", True),
        ("`hostname -i`", True),
        ("$SLURMD_NODENAME", True),
        ("$FIRST", False),
        ("$(scontrol show hostnames | head -1)", False),
    ],
)
def test_an_address_that_each_node_works_out_must_not_be_its_own(address, is_its_own):
    start = f"torchrun {BY_SLURM} --rdzv_backend c10d --rdzv_endpoint {address}:1 pretrain_gpt.py --micro-batch-size 1"
    own = script(f"#SBATCH -N 1\nexport FIRST=$(hostname)\nsrun bash -c '{start}'\n")
    assert own.finds_other_nodes != is_its_own == ("its own address" in own.keeps_nodes_apart)


@pytest.mark.parametrize("start", ['bash -c "TRAINS ${MORE[*]}"', "TRAINS ${MORE[*]}", 'TRAINS "${MORE[*]}"'])
def test_an_array_with_a_star_is_one_word_only_within_quotes(start, tmp_path):
    text = f"MORE=(--seq-length 8 --bf16)\n{start.replace('TRAINS', f'{TRAINS} 1')}\n"
    assert arguments_of(text) == arguments_in_bash(text, tmp_path)


@pytest.mark.parametrize(
    "lines",
    [
        "srun JOB $SLURM_NODEID REST",
        'srun bash -c "JOB $SLURM_NODEID REST"',
        'srun bash -c "JOB \\$SLURM_NODEID REST"',
        "echo $SLURM_NODEID\nsrun bash -c 'JOB $SLURM_NODEID REST'",
        "export RANK=$SLURM_NODEID\nsrun bash -c 'JOB $RANK REST'",
        "srun bash -c 'RANK=$SLURM_NODEID; JOB $RANK REST'",
        'COMMAND="JOB $SLURM_NODEID REST"\nsrun bash -c "$COMMAND"',
        'export COMMAND="JOB \\$SLURM_NODEID REST"\nsrun bash -c "$COMMAND"',
    ],
)
def test_a_script_gets_more_nodes_only_if_bash_gives_each_its_own_rank(lines):
    lines = lines.replace("JOB", STATIC).replace("REST", "pretrain_gpt.py --micro-batch-size 1")
    second_node = 'srun() { SLURM_NODEID=1 "$@"; }; torchrun() { echo "$@"; }; export -f torchrun; SLURM_NODEID=0'
    printed = subprocess.run(["bash", "-c", f"{second_node}\n{lines}"], capture_output=True, text=True, check=True)
    assert script(f"#SBATCH -N 1\n{lines}").launcher.finds_other_nodes == ("--node_rank 1" in printed.stdout)


@pytest.mark.parametrize(
    ("start", "nodes"),
    [
        ("srun torchrun --nproc_per_node 8", 1),
        ("deepspeed --num_gpus 8", 1),
        ("srun torchrun", 2),
        ("srun torchrun --nproc_per_node 8 $OF_THE_CLUSTER", 2),
        ("srun torchrun --nproc_per_node 8 --nnode $(wc -l <hosts)", 2),
        ("export PET_NNODES=$SLURM_NNODES\nsrun torchrun --nproc_per_node 8", 2),
        ("deepspeed --num_gpus 8 --hostfile $HOSTS", 2),
        ("srun accelerate launch --distributed_type deepspeed", 2),
    ],
)
def test_a_launcher_that_is_told_of_no_other_node_starts_on_one(start, nodes):
    assert script(f"#SBATCH -N 2\n{start} pretrain_gpt.py --micro-batch-size 1\n").nodes_and_gpus[0] == nodes
