"""Writes sbatch scripts. A trial's and a production run's differ only in what their tasks do."""

import math
import random
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from shlex import join, quote

from hpsearch.backends.base import ProductionRun
from hpsearch.backends.launch import PACKAGE_ROOT, Launch
from hpsearch.backends.rank import ENVIRONMENT
from hpsearch.backends.slurm.cluster import SlurmCluster
from hpsearch.core.errors import InputError
from hpsearch.core.files import write_atomically
from hpsearch.core.protocol import HEARTBEAT_FILE

JOB_SCRIPT = "job.sbatch"
JOB_LOG = "slurm.log"
EXIT_FILE = "exit_code"  # is still there after Slurm has forgotten the job
STARTED_FILE = "started"  # a task got as far as our own code
NEW_ATTEMPT = "hpsearch: starting"
WITHOUT_SEGMENTS = "If your Slurm refuses --segment, delete that line, or search with cluster.segment=null."
_TASK_SCRIPT = "task.sh"
_PORTS = range(20000, 30000)  # below the kernel's ephemeral ports
_CHOOSES_CONTAINER = ("--container-image", "--container-name")
_SPARE_MINUTES = 2  # our own watchdog should end a trial before Slurm's limit does


def job_script(
    cluster: SlurmCluster,
    *,
    name: str,
    nodes: int,
    ranks_per_node: int,
    on_gpus: bool,
    task: str,
    task_per_rank: bool = False,
    needs: Iterable[Path] = (),
    options: Sequence[str] = (),
    before: Sequence[str] = (),
    port: str = f"$(({_PORTS.start} + SLURM_JOB_ID % {len(_PORTS)}))",
) -> str:
    """`task` is shell, and is run once for each rank or once on each node. Every task sees all of its node's GPUs."""
    tasks = ranks_per_node if task_per_rank else 1
    gpus = (ranks_per_node if cluster.gpus_per_node is None else cluster.gpus_per_node) if on_gpus else 0
    shape = [f"--nodes={nodes}", f"--ntasks-per-node={tasks}"]
    header = [f"--job-name={name}", *shape]
    if cluster.cpus_per_gpu:
        header.append(f"--cpus-per-task={ranks_per_node // tasks * (cluster.cpus_per_gpu if on_gpus else 1)}")
    header += [
        *([f"--gpus-per-node={gpus}"] if gpus else []),
        *options,
        *cluster.racks.options(nodes),
        *cluster.sbatch_options,
    ]
    header.append("--ignore-pbs")  # or sbatch would take options from #PBS lines, wherever they stand
    srun = [*shape, f"--ntasks={nodes * tasks}", "--kill-on-bad-exit=1", "--export=ALL"]
    srun += [*_container(cluster, needs), *_with_container_env(cluster)]
    # From Slurm 22.05 to early 23.11, srun does not take this from the job.
    asks_for_cpus = any(option.startswith("--cpus-per-task") for option in header)
    cpus = ' --cpus-per-task="$SLURM_CPUS_PER_TASK"' if asks_for_cpus else ""
    lines = [
        "#!/usr/bin/env bash",
        *(f"#SBATCH {option}" for option in header),
        *[f"# {WITHOUT_SEGMENTS}"] * any(option.startswith("--segment") for option in cluster.racks.options(nodes)),
        "set -e",  # it also ends the header: Slurm reads no #SBATCH line after the first command
        *before,
        *cluster.setup,
        *(f"export {variable}={quote(value)}" for variable, value in cluster.environment.items()),
        *(f': "${{{variable}:?is secret, so export it before sbatch}}"' for variable in cluster.secrets),
        "",
        f'nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n {nodes} | paste -s -d ,)',
        "# The other nodes may know the first only by its address.",
        """address=$(scontrol show node "${nodes%%,*}" | sed -n 's/.*NodeAddr=\\([^ ]*\\).*/\\1/p')""",
        f'export MASTER_ADDR="${{address:-${{nodes%%,*}}}}" MASTER_PORT={port}',
        f'srun --nodelist="$nodes"{cpus} {join(srun)} \\\n    {task}',
    ]
    return "\n".join(lines) + "\n"


def production_script(cluster: SlurmCluster, run: ProductionRun) -> str:
    """The script copies the launch folder when the job first starts, so that a requeued job runs the same files."""
    replaced = f"A later search has replaced {run.script}. Submit the new {run.launch.name}/train.sbatch."
    lines = [
        f"cd {quote(str(Path.cwd()))}",
        f'launch={quote(str(run.folder / "production"))}/"$SLURM_JOB_ID"',
        'if [ ! -d "$launch" ]; then',
        '    mkdir -p "${launch%/*}"',
        f'    cp -R {quote(str(run.launch))} "$launch"',
        "fi",
        f"""if grep -m 1 '^# For .*: row ' "$launch/{run.script}" | grep -qvF {quote(run.config_name + ".")}; then""",
        f"    echo {quote(replaced)} >&2",
        "    exit 1",
        "fi",
        "unset NODE_RANK  # each node takes its own from Slurm",
    ]
    return job_script(
        cluster,
        name=cluster.job_name_prefix + "train",
        nodes=run.hardware.num_nodes,
        ranks_per_node=run.hardware.gpus_per_node,
        on_gpus=run.hardware.device.kind == "cuda",
        task=f'bash "$launch/{run.script}" "$@"',
        needs=[run.folder, *run.needs],
        options=[f"--time={run.time_limit}"] if run.time_limit else [],
        before=lines,
    )


def write_trial_scripts(cluster: SlurmCluster, launch: Launch, name: str) -> Path:
    folder = quote(str(launch.folder))
    minutes = math.ceil((launch.max_seconds + launch.startup_seconds) / 60) + _SPARE_MINUTES
    script = job_script(
        cluster,
        name=name,
        nodes=launch.nodes,
        ranks_per_node=launch.ranks // launch.nodes,
        on_gpus=launch.on_gpus,
        task=f'bash "$folder/{_TASK_SCRIPT}"',
        task_per_rank=not launch.script,
        needs=[launch.folder, *launch.needs, *([] if launch.script else [PACKAGE_ROOT / "hpsearch"])],
        options=[f"--time={cluster.time_limit or minutes}", f"--output={JOB_LOG}", "--open-mode=append"],
        before=[
            f"folder={folder}",
            f'exec >>"$folder/{JOB_LOG}" 2>&1',
            f"echo {quote(NEW_ATTEMPT)}",
            "# Slurm may run this script again, and only its last attempt counts.",
            f'rm -f "$folder/{EXIT_FILE}"',
            f'if [ -e "$folder/{STARTED_FILE}" ]; then',
            f'    mv "$folder"/rank* "$folder/{STARTED_FILE}" "$(mktemp -d "$folder/requeued.XXXX")"',
            "fi",
            f"""trap 'echo $? >"$folder/{EXIT_FILE}"' EXIT""",
            f"cd {quote(str(Path.cwd()))}",
        ],
        port=str(random.SystemRandom().choice(_PORTS)),
    )
    write_atomically(launch.folder / _TASK_SCRIPT, _task_script(cluster, launch))
    write_atomically(launch.folder / JOB_SCRIPT, script)
    return launch.folder / JOB_SCRIPT


def _task_script(cluster: SlurmCluster, launch: Launch) -> str:
    folder = quote(str(launch.folder))
    given = {**({} if launch.script else ENVIRONMENT), **launch.environment}
    variables = {name: value for name, value in given.items() if name not in cluster.secrets}
    lines = [
        "#!/usr/bin/env bash",
        f'exec >>{folder}/rank"$SLURM_PROCID".log 2>&1',
        f"touch {folder}/{STARTED_FILE} {folder}/{HEARTBEAT_FILE}",
        *(f"export {name}={quote(value)}" for name, value in variables.items()),
    ]
    if launch.script:
        lines += ['export NODE_RANK="$SLURM_PROCID"', f"exec bash {quote(str(launch.script))}"]
    else:
        lines += [
            f'export RANK="$SLURM_PROCID" LOCAL_RANK="$SLURM_LOCALID" WORLD_SIZE={launch.ranks}',
            f'export PYTHONPATH={quote(str(_package_root(cluster, launch)))}"${{PYTHONPATH:+:$PYTHONPATH}}"',
            f"cd {folder}",
            f"exec {join([cluster.python, '-m', 'hpsearch.backends.rank', launch.module, str(launch.folder)])}",
        ]
    return "\n".join(lines) + "\n"


def _package_root(cluster: SlurmCluster, launch: Launch) -> Path:
    """Returns a folder for PYTHONPATH. Another Python gets a link to hpsearch alone, so that it keeps its own torch."""
    if cluster.python == sys.executable:
        return PACKAGE_ROOT
    link = launch.folder / "package" / "hpsearch"
    if not link.is_symlink():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(PACKAGE_ROOT / "hpsearch")
    return link.parent


def _with_container_env(cluster: SlurmCluster) -> list[str]:
    """Returns the user's srun options. With pyxis, the image's variables win unless --container-env names them."""
    options = list(cluster.srun_options)
    if not (cluster.container or any(option.startswith(_CHOOSES_CONTAINER) for option in options)):
        return options
    names, others, words = ["MASTER_ADDR", "MASTER_PORT", *cluster.environment, *cluster.secrets], [], iter(options)
    for word in words:  # the user's names are merged with ours, because Slurm passes on only one such option
        option, _, value = word.partition("=")
        if option == "--container-env":
            names += (value or next(words, "")).split(",")
        else:
            others.append(word)
    return [f"--container-env={','.join(filter(None, dict.fromkeys(names)))}", *others]


def _container(cluster: SlurmCluster, needs: Iterable[Path]) -> list[str]:
    """Returns the srun options for pyxis, NVIDIA's container plugin for Slurm."""
    if not cluster.container:
        return []
    folders = dict.fromkeys(map(str, [Path.cwd(), *needs]))
    for folder in folders:
        if {",", ":"} & set(folder):
            raise InputError(f"{folder} cannot be mounted in training_container: its name has a comma or a colon.")
    mounts = [*(f"{folder}:{folder}" for folder in folders), *cluster.container_mounts]
    return [
        f"--container-image={cluster.container}",
        f"--container-mounts={','.join(mounts)}",
        f"--container-workdir={Path.cwd()}",
    ]
