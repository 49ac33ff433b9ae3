"""from_job and from_log, for the trainers that have config files."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers

from hpsearch.cli import main
from hpsearch.core.units import GIB
from hpsearch.trainers.base import TrialRun
from tests.builders import layout, read_rows, request
from tests.own_job import jobs
from tests.own_job.jobs import ALL, AXOLOTL, DEEPSPEED, LLAMA_FACTORY, TORCHRUN, TORCHTITAN, arguments, changed

OUT = Path("out/final_result")
FEW = {"torchtitan": ("cp=1", "vp=1"), "nemo": ("cp=1", "mbs=[1,2]"), "bridge": ("cp=1", "mbs=1", "vp=1")}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def said(capsys):
    return " ".join("".join(capsys.readouterr()).split())


def asked(files, *more):
    return request(*arguments(files, *more))


def offered(files, *more):
    return [row.layout for row in asked(files, *more).workload.plan.candidates if row.estimate]


@pytest.mark.parametrize(
    ("name", "gpus", "length", "batch", "precision", "baseline", "workload"),
    [
        ("deepspeed", 4, 2048, 64, "bf16", "dp4_vp1_mbs1_ckpt32_zero3_offload2", "sft lora 16 q_proj v_proj adamw"),
        ("accelerate", 16, 4096, 128, "bf16", "dp16_vp1_mbs1_ckpt32_zero3_offload2", "sft full 8 adamw"),
        ("torchrun", 8, 512, 128, "fp16", "dp8_vp1_mbs2_ckpt32_zero3", "sft full 8 adamw_unfused"),
        ("trl", 4, 1024, 32, "bf16", "dp4_vp1_mbs2_ckpt32_zero2", "dpo qlora_4bit 16 q_proj k_proj adamw"),
        ("axolotl", 8, 4096, 64, "bf16", "dp8_vp1_mbs1_ckpt32_zero0", "sft lora 32 all-linear adamw_8bit"),
        ("llama_factory", 8, 1024, 128, "bf16", "dp8_vp1_mbs1_ckpt32_zero3_offload2", "sft full 8 adamw"),
        ("torchtitan", 8, 8192, 8, "bf16", "tp4_pp1_dp2_vp1_mbs4_ckpt32_zero3", None),
        ("nemo", 32, 2048, 256, "bf16", "tp8_pp2_dp2_vp1_mbs1_ckpt6_zero1", None),
        ("bridge", 8, 8192, 128, "bf16", "tp4_pp2_dp1_vp1_mbs1_ckpt16_zero0", None),
    ],
)
def test_the_job_and_its_layout_are_those_of_its_files(name, gpus, length, batch, precision, baseline, workload):
    found = asked(ALL[name])
    job, tuning = found.job, found.job.finetuning
    assert (job.hardware.world_size, job.model.seq_length, job.global_batch_size) == (gpus, length, batch)
    assert job.precision == precision and found.workload.space.baseline.name.endswith(baseline)
    assert job.model.num_parameters == (1_315_723_264 if name == "nemo" else 8_030_261_248)  # Cerebras-GPT, Llama 3
    told = tuning and [tuning.objective, tuning.method, str(tuning.lora_rank), *tuning.lora_targets, tuning.optimizer]
    assert told == (workload and workload.split())


def test_a_fine_tuning_job_is_compared_with_its_own_layout_and_its_saving_has_a_unit(capsys):
    assert main(arguments(DEEPSPEED, "prices.h100=2")) == 0
    output = said(capsys)
    assert "Speedup Samples/s" in output and "over your own layout, for a million samples." in output


def test_a_chunked_loss_is_suggested_only_until_the_user_states_it():
    def is_suggested(*more):
        files = {"job.sh": "trl sft --model_name_or_path model --max_length 1024 --bf16 --num_processes 4\n"}
        return any("add engine.traits.fused=loss" in note for note in asked(files, *more).deployment.notes)

    assert is_suggested() and not is_suggested("engine.traits.fused=loss")


def test_a_presets_batch_and_length_are_not_taken_for_the_users():
    job = asked(AXOLOTL, "search_config=gpt3/7b").job
    assert (job.model.family, job.model.seq_length, job.global_batch_size) == ("gpt3", 4096, 64)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.slow
def test_the_files_that_come_back_are_row_1_and_keep_every_comment_and_the_batch(name, capsys):
    files, main_file = ALL[name], next(iter(ALL[name]))
    before = asked(files).job
    assert main(arguments(files, *FEW.get(name, ()))) == 0
    rows = read_rows(next(OUT.glob("final_summary_*")))
    assert [row["Baseline"] for row in rows].count("True") == 1 and float(rows[0]["Speedup"]) > 1
    copy = (OUT / "launch" / main_file).read_text()
    assert [line.partition("#")[2] for line in copy.splitlines() if "#" in line] == [
        line.partition("#")[2] for line in files[main_file].splitlines() if "#" in line
    ]
    again = [request(f"from_job={OUT / 'launch' / main_file}", "hardware=h100")]
    subprocess.run(["git", "apply", "-p0", OUT / "launch/changes.diff"], check=True)
    again.append(request(f"from_job={main_file}", "hardware=h100"))
    for one in again:
        assert one.workload.space.baseline.name == rows[0]["Config Name"].partition("nodes_")[2] and one.job == before


def test_a_deepspeed_json_is_changed_with_the_arguments_that_it_must_agree_with(capsys):
    assert main(arguments(DEEPSPEED, "mbs=4", "zero=2", "ckpt=32", "offload=0")) == 0
    script, config = ((OUT / "launch" / name).read_text() for name in ("job.sh", "zero3.json"))
    assert script == DEEPSPEED["job.sh"].replace("$BATCH \\", "4 \\").replace("$((TOTAL / 4 / BATCH))", "4").replace(
        "configs/lr=1e-4/zero3.json", str((OUT / "launch/zero3.json").absolute())
    )
    wanted = jobs.ZERO_3.replace('"stage": 3', '"stage": 2').replace('"cpu"', '"none"')
    assert config == wanted.replace('gpu": 1', 'gpu": 4').replace('steps": 16', 'steps": 4')
    assert "zero_to_fp32.py" in said(capsys)


@pytest.mark.parametrize(
    ("files", "more", "knob", "values"),
    [
        (AXOLOTL, "", "act_ckpt_layers", {0, 32}),
        (AXOLOTL, "activation_offloading: true\n", "act_ckpt_layers", {32}),
        (AXOLOTL, "", "zero_stage", {0}),
        (changed(LLAMA_FACTORY, '"stage": 3', '"stage": 2'), "", "zero_stage", {1, 2, 3}),
        (changed(LLAMA_FACTORY, '"stage": 3', '"stage": 2'), "pure_bf16: true\n", "zero_stage", {1, 2}),
        (changed(LLAMA_FACTORY, '"cpu"', '"none"'), "", "offload", {0}),
        (jobs.TRL, "", "zero_stage", {2}),  # its config for Accelerate lies in TRL's package
        (changed(LLAMA_FACTORY, "type: full", "type: lora"), "quantization_bit: 4\n", "zero_stage", {3}),
        (changed(jobs.TRL, "beta: 0.1", "num_generations: 4"), "steps_per_generation: 2\n", "mbs", {2}),
    ],
)
def test_no_layout_is_offered_that_the_trainer_would_refuse_beside_the_users_options(files, more, knob, values):
    name, text = next(iter(files.items()))
    assert {getattr(one, knob) for one in offered(files | {name: text + more})} == values


def test_a_loop_of_the_users_own_is_given_no_option_that_it_lacks():
    script = "accelerate launch --num_processes 8 loop.py --model_name_or_path model --max_seq_length 512 --use_lora "
    found = offered({"job.sh": script + "--per_device_train_batch_size 4"})
    assert {(one.mbs, one.act_ckpt_layers) for one in found} == {(4, 0)}


@pytest.mark.parametrize("name", [*jobs.OF_THE_TRAINER, "axolotl", "llama_factory"])
def test_a_trial_has_the_edits_and_none_of_the_users_checkpoints_or_trackers(name):
    found, folder = asked(ALL[name]), Path("trial").absolute()
    chosen = next(one for one in offered(ALL[name]) if one.mbs == 4)
    script = found.testbed.trainer.script(found.job, chosen, TrialRun(9, folder))
    assert not {"--include", "29501", "$SLURM_PROCID"} & set(script.words)
    for file in script.files:
        assert str(folder / file) in " ".join([*script.words, *script.files.values()])
    text = " ".join([*script.words, *script.files.values()])
    assert "wandb" not in text and "save_steps" not in text and "saves_per_epoch" not in text
    assert str(folder / "outputs") in text and "1000000" in text
    assert "batch_size 4" in text or "batch_size: 4" in text


def test_ligers_loss_frees_the_logits():
    def logits(files):
        found = asked(files)
        return found.workload.plan.estimate(found.workload.space.baseline).memory.logits

    plain = changed(AXOLOTL, "liger_fused_linear_cross_entropy: true", "")
    assert logits(plain) > 4096 * 128256 * 10 and logits(AXOLOTL) < 4096 * 128256  # bytes for each logit


def test_fsdp_holds_whole_gradients_while_it_accumulates():
    plan = asked(TORCHRUN).workload.plan
    few, one = (plan.estimate(layout(32, dp=8, zero_stage=3, mbs=mbs)).memory.gradients for mbs in (2, 16))
    assert few == pytest.approx(8_030_261_248 * 4) and one <= few / 8


def test_samples_of_uneven_lengths_make_a_large_micro_batch_pad_more():
    def times(text):
        plan = asked({"job.yml": text}, "gpus_per_node=1").workload.plan
        return [plan.estimate(layout(32, mbs=mbs, act_ckpt_layers=32)).step_time for mbs in (1, 8)]

    arguments(AXOLOTL)
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 1}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("model/tokenizer.json")
    samples = [{"instruction": "a " * 250, "output": "a " * (3750 if at % 8 == 0 else 250)} for at in range(64)]
    Path("data.json").write_text(json.dumps(samples, indent=1))
    text = AXOLOTL["job.yml"].replace("org/data", "data.json")
    packed, padded = times(text), times(text.replace("sample_packing: true", ""))
    grouped = times(text.replace("sample_packing", "group_by_length"))
    # A sample has 937 tokens on average, and the longest of eight has 2,797.
    assert packed[1] < packed[0] and padded[1] > 1.5 * padded[0] and grouped[1] < grouped[0]
    assert padded[1] / packed[1] == pytest.approx(2797 / 4096, rel=0.1)


def bar(step, total, rate):
    return f"\r{step * 100 // total:3d}%|#         | {step}/{total} [01:00<10:00, {rate}]"


def test_the_trainers_progress_bar_gives_the_step_time_and_its_header_the_gpus(capsys):
    header = "***** Running training *****\n  Instantaneous batch size per device = 1\n"
    header += "  Total train batch size (w. parallel, distributed & accumulation) = 128\n"
    header += "  Gradient Accumulation steps = 8\n"
    steps = [
        bar(step, 900, f"{rate:5.2f}s/it") for step, rate in enumerate([60, 30, 20, 14.2, 14.2, 19, 14.2, 14.2], 1)
    ]
    others = "Map: 100%|###| 900/900 [00:01<00:00,  9.00it/s]\n", bar(3, 50, " 2.00it/s")
    Path("run.out").write_text(others[0] + header + others[1] + "".join(steps[:5]) + others[1] + "".join(steps[5:]))
    assert main(arguments(AXOLOTL, "from_log=run.out")) == 0
    assert "Your job takes 14.20 s a step" in said(capsys)
    assert read_rows(OUT / "final_summary_2nodes.csv")[0]["GBS"] == "128"


def test_a_log_of_torchtitans_is_enough_alone():
    lines = [
        "Starting job: Llama 3 8B training",
        "Building device mesh with parallelism: pp=1, dp_replicate=1, dp_shard=16, cp=1, tp=1, ep=1, etp=1",
        "CUDA capacity: NVIDIA H200 with 139.72GiB memory",
        "\x1b[34mModel llama3 8B \x1b[31msize: 8,030,261,248 total parameters",
        "Applied full activation checkpointing to the model",
        "Trainer is initialized with local batch size 2, global batch size 32, gradient accumulation steps 1, "
        "sequence length 8192, total steps 1000 (warmup 200)",
        *(
            f"step: {step}  loss: 9.1  memory: 44.84GiB(32.09%)  tps: {tps}"
            for step, tps in enumerate(["900", *["8,192"] * 6])
        ),
    ]
    Path("run.out").write_text("".join(f"[rank0]:[titan] INFO - {line}\n" for line in lines))
    workload = request("from_log=run.out").workload
    (run,) = workload.observed
    assert str(workload.job.hardware).startswith("2 nodes of 8 x H200") and run.job == workload.job
    assert run.layout == workload.space.baseline and run.layout.name == "tp1_pp1_dp16_vp1_mbs2_ckpt32_zero3"
    assert (run.seconds, run.reserved_bytes) == (2, 44.84 * GIB)


def test_a_file_that_only_a_run_could_name_is_given_by_its_key_and_is_patched_in_place(capsys):
    files = changed(DEEPSPEED, "configs/lr=1e-4/zero3.json \\", "$1 \\")
    assert main(arguments(files)) == 2 and "or write its value" in said(capsys)
    assert main(arguments(files, "production.config=configs/lr=1e-4/zero3.json")) == 0
    assert "patch -p0 -i out/final_result/launch/changes.diff && bash job.sh" in said(capsys)


def test_a_script_for_nemo_gets_overrides_and_its_config_stays():
    script = "torchrun --nproc_per_node 8 --nnodes 4 megatron_gpt_pretraining.py --config-path=. --config-name=job \\\n"
    files = {"job.sh": script + "    model.micro_batch_size=2\n", **jobs.NEMO}
    assert main(arguments(files, "tp=1", "pp=1", "cp=1", "mbs=4", "ckpt=0")) == 0
    assert sorted(path.name for path in (OUT / "launch").iterdir()) == ["changes.diff", "job.sh"]
    words = shlex.split((OUT / "launch/job.sh").read_text().replace("\\\n", ""))
    assert {"model.micro_batch_size=4", "++model.tensor_model_parallel_size=1"} < set(words)
    assert "++model.activations_checkpoint_granularity=null" in words


def test_a_config_as_windows_saves_it_comes_back_the_same():
    assert main(arguments(AXOLOTL)) == 0
    clean = (OUT / "launch/job.yml").read_text()
    Path("job.yml").write_bytes(AXOLOTL["job.yml"].replace("\n", "\r\n").encode("utf-16"))
    assert main(["from_job=job.yml", "hardware=h100", "logs=out"]) == 0
    assert (OUT / "launch/job.yml").read_text() == clean and yaml.safe_load(clean)["wandb_project"] == "ours"


@pytest.mark.parametrize(
    ("files", "old", "new", "words"),
    [
        (
            AXOLOTL,
            "micro_batch_size: 1",
            "micro_batch_size: many",
            "job.yml, line 16: micro_batch_size must be a whole",
        ),
        (AXOLOTL, "lora_r: 32", "lora_r: [32", "job.yml, line 13, cannot be read"),
        (AXOLOTL, "fsdp:", "context_parallel_size: 2", "only with plain data parallelism"),
        (AXOLOTL, "fsdp:", "rl: kto", "trains with kto"),
        (AXOLOTL, "base_model", "model", "is not a config of"),
        (LLAMA_FACTORY, "deepspeed: zero3.json", "deepspeed: gone.json", "names gone.json, which is not here"),
        (DEEPSPEED, "--max_length 2048", "", "Set seq_length"),
        (DEEPSPEED, "BATCH=1", "BATCH=$(cat size)", "line 2: per_device_train_batch_size has $(cat size)"),
        (DEEPSPEED, "--max_length", "--seq-length", "Megatron-DeepSpeed is not supported"),
        (DEEPSPEED, "TOTAL=64", "TOTAL=64; export ACCELERATE_USE_FSDP=true", "which from_job cannot read"),
        (
            DEEPSPEED,
            "TOTAL=64",
            'TOTAL=64\ncat >z.json <<END\n{"zero_optimization": {}}\nEND',
            "writes its DeepSpeed JSON",
        ),
        (LLAMA_FACTORY, "stage: sft", "stage: dpo\npref_loss: simpo", "trains with simpo"),
        (TORCHTITAN, '"8B"', '"9B"', "job.toml, line 4: the shape of llama3 9B is not known"),
        (TORCHTITAN, '"full"', '"Full"', "line 18: activation_checkpoint.mode must be one of"),
        (TORCHTITAN, "[training]", "[training", "is not valid TOML"),
        (jobs.BRIDGE, "  num_layers: 32\n", "", "leaves the model to its recipe"),
    ],
)
def test_what_cannot_be_read_is_named(files, old, new, words, capsys):
    assert main(arguments(changed(files, old, new))) == 2
    assert words in said(capsys) and not OUT.exists()


@pytest.mark.parametrize(
    ("trainer", "command"),
    [
        ("megatron", "torchrun pretrain_gpt.py --num-layers 80 --hidden-size 8192"),
        ("nemo", "python main.py training.model.num_layers=80"),
        ("bridge", "python run_recipe.py model.num_layers=80"),
        ("deepspeed", "deepspeed train.py --model_name_or_path org/large"),
    ],
)
def test_a_command_for_another_model_than_the_toy_points_to_from_job(trainer, command, capsys):
    theirs = ["action=plan", f"production.trainer={trainer}", f"production.command={command}"]
    assert main(theirs) == 2 and "from_job=FILE" in said(capsys)
    assert request(*theirs, "search_config=gpt3/tiny").job.model.num_layers < 80


def started_by(launcher):
    hosts = "n1 slots=8\nn2 slots=8  # the newest\nn3 slots=8\nn4 slots=8\n"
    return changed(TORCHRUN, "torchrun --nproc_per_node=8", launcher) | {"hosts": hosts}


ON_TWO_NODES = {"job.sh": "NNODES=2 NPROC_PER_NODE=8 llamafactory-cli train job.yaml\n", **LLAMA_FACTORY}
ONE_PROCESS = started_by("python")


@pytest.mark.parametrize(
    ("files", "key"),
    [
        (ON_TWO_NODES, "num_nodes=4"),
        (ON_TWO_NODES, "gpus_per_node=4"),
        (changed(ON_TWO_NODES, " NPROC_PER_NODE=8", ""), "num_nodes=4"),
        (ONE_PROCESS, "gpus_per_node=8"),
        (DEEPSPEED, "num_nodes=2"),
        (started_by("#SBATCH --nodes=1 --gres=gpu:8\ntorchrun --nproc_per_node 8"), "num_nodes=2"),
        (started_by("#SBATCH --gres=gpu:8\ntorchrun --nproc_per_node 8"), "num_nodes=2"),
        (started_by("accelerate launch --num_machines 1 --num_processes 8"), "num_nodes=2"),
        (started_by("#SBATCH --nodes=1 --gres=gpu:4\naccelerate launch --num_processes 4"), "gpus_per_node=8"),
        (started_by("CUDA_VISIBLE_DEVICES=0,1,2,3 accelerate launch --num_processes 4"), "gpus_per_node=8"),
        (started_by("accelerate launch --gpu_ids 0,1,2,3 --num_processes 4"), "gpus_per_node=8"),
    ],
)
def test_a_script_whose_gpus_cannot_be_changed_is_not_given_back_with_the_batch_of_other_ones(files, key, capsys):
    batch = asked(files).job.global_batch_size
    assert main(arguments(files, key)) == 0 and "is not given back edited" in said(capsys)
    assert not (OUT / "launch/job.sh").exists() and asked(files, key).job.global_batch_size == batch
    (script,) = (OUT / "launch").glob("*.sh")
    text = "".join(path.read_text() for path in (OUT / "launch").iterdir())
    assert all(str(path.absolute()) in text for path in (OUT / "launch").iterdir() if path != script)


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--num_gpus 4",
        "--num_nodes 3",
        "--include n1@n3",
        "--include n1:0,1,2,3@n2:4,5,6,7",
        "--exclude n4",
        "--exclude n1:0@n2:7@n3@n4:0,1,2,3,4,5,6,7",
    ],
)
def test_the_hosts_are_those_that_deepspeed_picks(options):
    from deepspeed.launcher import runner

    hardware = asked(started_by(f"deepspeed --hostfile hosts {options}")).job.hardware
    given = runner.parse_args([*options.split(), "train.py"])
    hosts = runner.parse_inclusion_exclusion(runner.fetch_hostfile("hosts"), given.include, given.exclude)
    hosts = runner.apply_num_nodes_and_gpus(hosts, given.num_nodes, given.num_gpus)
    assert [hardware.gpus_per_node] * hardware.num_nodes == list(map(len, hosts.values()))


@pytest.mark.parametrize(
    ("launcher", "words"),
    [
        ("deepspeed --hostfile hosts --exclude n1:0", "uses hosts with different numbers of GPUs"),
        ("mpirun -np 16 python", "line 1, starts its trainer with mpirun, which from_job cannot read"),
    ],
)
def test_a_launch_that_cannot_be_searched_is_refused(launcher, words, capsys):
    assert main(arguments(started_by(launcher))) == 2 and words in said(capsys)


@pytest.mark.parametrize(
    ("launcher", "keys", "gpus", "words"),
    [
        ("torchrun --nnodes $NODES_OF_THE_JOB --nproc_per_node 8", [], 8, "does not state its nodes"),
        ("deepspeed --hostfile elsewhere --num_gpus 8", [], 8, "does not state its nodes"),
        ("torchrun --nnodes ${NODES_OF_THE_JOB:-1} --nproc_per_node 8", ["num_nodes=4"], 32, "a job on 1 node"),
        ("#SBATCH -N 2\nsrun torchrun --nproc_per_node 8", [], 8, "for 2 nodes, but its launcher starts a job of one"),
        ("CUDA_VISIBLE_DEVICES=0,1,2,3 python", [], 1, "has 4 GPUs but starts one process"),
        ("#SBATCH --gres=gpu:8\npython", [], 1, "has 8 GPUs but starts one process"),
        ("#SBATCH -N 2 --gres=gpu:8\nsrun --label python", [], 2, "has 8 GPUs but starts one process"),
        ("#SBATCH -N 2\ntorchrun --nnodes 2 --nproc_per_node 8", [], 16, "without srun it may start on only the first"),
        ("#SBATCH -t 9\ntorchrun --nnodes $SLURM_NNODES --nproc 8", ["num_nodes=4"], 32, "4 nodes, but without srun"),
        ("#SBATCH -N 2\nsrun torchrun --nnodes 2 --nproc 8 --node_rank $SLURM_NODEID", [], 16, "the same node rank"),
        ("#SBATCH -t 9\nsrun torchrun --nnodes 1:4 --nproc 8", [], 8, "does not state its nodes"),
        ("#SBATCH --gres=gpu:a100:8\ntorchrun --nproc_per_node 8", [], 8, "names its card in --gres=gpu:a100:8,"),
        ("#SBATCH -p big_a100\nsrun -C a100 torchrun", [], 8, "card in --constraint=a100 and --partition=big_a100,"),
    ],
)
def test_a_size_that_may_not_be_the_one_that_was_meant_gets_a_note(launcher, keys, gpus, words):
    found = asked(started_by(launcher), *keys)
    assert found.job.hardware.world_size == gpus and words in " ".join(found.deployment.notes)
    assert words not in " ".join(asked(TORCHRUN).deployment.notes)


@pytest.mark.parametrize("srun", ["srun", "srun --label", "/usr/bin/srun"])
def test_each_task_of_srun_is_a_rank(srun):
    found = asked(started_by(f"#SBATCH -N 2 --ntasks-per-node=8 --gres=gpu:h100:8\n{srun} python"))
    assert (found.job.hardware.world_size, found.job.global_batch_size) == (16, 256)
    assert "Warning" not in " ".join(found.deployment.notes)


@pytest.mark.parametrize(
    ("header", "start", "words"),
    [
        ("-t 9", "torchrun --nnodes $SLURM_NNODES --nproc 8", "as it is, with sbatch --nodes=4."),
        ("-N 2", "torchrun --nnodes $SLURM_NNODES --nproc 8", "a copy of your script that has the changes"),
        ("-N 4 --gres=gpu:8", "python", "Start your job as it is. "),
    ],
)
def test_a_job_that_cannot_gain_still_starts_on_the_searchs_nodes(header, start, words, capsys, monkeypatch):
    monkeypatch.setattr("hpsearch.workloads.pretrain.own_file.is_no_gain", lambda ranking, baseline: True)
    assert main(arguments(started_by(f"#SBATCH {header}\nsrun {start}"), "num_nodes=4")) == 0
    assert words in " ".join(capsys.readouterr().out.split())


def test_a_job_that_states_only_its_nodes_keeps_the_batch_that_it_has_on_them():
    files = started_by("#SBATCH -N 2\nsrun torchrun --nnodes $SLURM_NNODES --nproc_per_node gpu")
    assert main(arguments(files, "num_nodes=4")) == 0
    job = request(f"from_job={OUT / 'launch/job.sh'}", "hardware=h100").job
    assert (job.hardware.world_size, job.global_batch_size) == (32, 256)


def test_a_job_with_more_gpus_on_a_node_than_the_card_has_gets_a_warning():
    notes = request(arguments(TORCHRUN)[0], "hardware=gb200").deployment.notes
    assert "uses 8 GPUs on each node, and a node of GB200 has 4" in " ".join(notes)


def test_a_script_that_counts_its_gpus_from_its_nodes_is_given_back_for_more():
    assert main(arguments(jobs.ACCELERATE, "num_nodes=4")) == 0
    job = request(f"from_job={OUT / 'launch/job.sh'}").job
    assert (job.hardware.world_size, job.global_batch_size) == (32, 128)


def test_a_key_that_the_file_is_not_changed_for_gets_a_warning():
    notes = " ".join(asked(TORCHRUN, "method=lora", "precision=bf16").deployment.notes)
    assert (
        "method=lora, but job.sh was read as full" in notes and "precision=bf16, but job.sh was read as fp16" in notes
    )


def test_a_trial_stays_on_the_users_gpus_and_away_from_all_that_their_job_writes_to():
    more = "--bf16 True --resume /me/old --final_model_dir /me/final --eval_file held.json --push_to_hub True"
    files = changed(changed(DEEPSPEED, "--bf16 True", more), "0,1,2,3", "4,5,6,7")
    found = asked(changed(files, '"bf16":', '"tensorboard": {"enabled": true, "output_path": "/me"}, "bf16":'))
    script = found.testbed.trainer.script(found.job, found.workload.space.baseline, TrialRun(9, Path("/trial")))
    words = " ".join(script.words)
    assert words.startswith("env CUDA_VISIBLE_DEVICES=4,5,6,7 ") and "/me" not in words and "push" not in words
    assert "--eval_file held.json" in words and "--final_model_dir /trial/" in words
    assert json.loads(script.files["zero3.json"])["tensorboard"]["enabled"] is False


@pytest.mark.parametrize(
    ("source", "checkpoints", "has_trials"),
    [
        ("parser = HfArgumentParser(TrainingArguments)", 0, True),
        ("from trl import SFTConfig, TrlParser", 32, True),
        ("parser.add_argument('--fp16')", 0, False),
    ],
)
def test_the_program_itself_tells_whose_arguments_and_defaults_it_has(source, checkpoints, has_trials):
    found = asked(changed(TORCHRUN, "--gradient_checkpointing True", "") | {"train.py": source})
    assert found.workload.space.baseline.act_ckpt_layers == checkpoints
    assert (found.testbed.why_no_program(found.job) is None) == has_trials


def test_a_script_that_reads_options_of_its_own_has_their_defaults():
    loop = 'while [[ $# -ge 1 ]]; do\n  case $1 in -b) BATCH="$2"; shift;; esac\n  shift\ndone\nTOTAL=64'
    found = asked(changed(DEEPSPEED, "TOTAL=64", loop))
    assert found.workload.space.baseline.mbs == 1 and "assumed to run with no arguments" in " ".join(
        found.deployment.notes
    )


def test_options_that_follow_a_redirection_count():
    assert asked(changed(TORCHRUN, "--fp16 True", "2>errors.log --fp16 True")).job.precision == "fp16"


def test_torchtitans_steps_give_the_tokens_of_the_run():
    found = asked(changed(TORCHTITAN, "seq_len = 8192", "seq_len = 8192\nsteps = 1000"))
    assert found.workload.tokens == pytest.approx(1000 * 8 * 8192)


def test_a_much_faster_layout_that_may_not_fit_is_named_and_the_next_search_can_try_it(capsys):
    files = changed(AXOLOTL, "liger_fused_linear_cross_entropy: true", "")
    assert main(arguments(files, "hardware.memory_gb=68")) == 0
    ending = said(capsys).partition(" Gain ")[2]
    assert re.search(r"_ckpt0_\S+ may take only", ending) and "ckpt=" not in ending


def test_a_safer_try_is_named_beside_the_long_shot_with_the_chance_that_a_rank_needs(capsys):
    Path("zero3.json").write_text('{"zero_optimization": {"stage": 3}, "bf16": {"enabled": true}}')
    settings = {"base_model": "Qwen/Qwen3-8B", "sequence_len": 4096, "deepspeed": "zero3.json", "bf16": True}
    settings |= {"micro_batch_size": 1, "gradient_accumulation_steps": 8, "gradient_checkpointing": True}
    Path("sft.yml").write_text(yaml.safe_dump(settings | {"flash_attention": True, "datasets": [{"path": "chat"}]}))
    assert main(["from_job=sft.yml", "search_config=qwen3/8b", "hardware=h100", "logs=out"]) == 0
    gain = said(capsys).partition(" Gain ")[2]
    (bold, low), (safer, high) = re.findall(r"(tp1\S+) (?:may take only|is a safer try).*?(\d+)%", gain)
    assert bold.endswith("ckpt0_zero2") and safer.endswith("ckpt0_zero3") and int(low) < int(high) < 90
    assert "a layout needs a chance of 90% to be ranked" in gain
