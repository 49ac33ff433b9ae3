"""The command line: picks the action, and turns errors into exit codes."""

import atexit
import gc
import importlib.metadata
import io
import signal
import sys
from collections.abc import Sequence

from hpsearch.core.errors import HpsearchError, InputError
from hpsearch.core.shipped import shipped

_INTERRUPTED = 130
_HELP = """\
hpsearch finds the fastest way to lay out an LLM training job.

Usage: hpsearch [KEY=VALUE ...]      (in a checkout: python main.py ...)

  Make your job faster:
    hpsearch from_job=train.sbatch from_log=slurm-1.out
  Plan a new job, and compare cards by cost:
    hpsearch action=plan search_config=llama/70b engine.profile=megatron \\
        'hardware=[h100,b200]' 'num_nodes=[8,16]' prices.h100=2.5 prices.b200=5
  Serve a model under traffic:
    hpsearch search_config=llama/70b hardware=h100 request_rate=20 max_ttft_ms=500
  Check a cluster, and then measure your trainer on it:
    hpsearch search_config=llama/8b cluster=slurm action=doctor
    hpsearch search_config=llama/8b cluster=slurm engine=megatron engine.path=DIR
  With no arguments, it measures a toy model on this machine.

  model               a Hugging Face name, a folder or a config.json
  search_config       FAMILY/SIZE: a preset, or any size such as gpt3/13b
  num_nodes, gpus_per_node, seq_length, global_batch_size      the job
  tp, pp, mbs, ...    the values to search: auto, a number or a list
  action              search, plan, explain, predict, profile, report, doctor
  hardware            auto, local, or a card such as a100 or h100
  cluster             local, slurm, ssh, kubernetes
  engine              torch, accelerate, deepspeed, command, megatron, nemo, ...
  production.trainer  megatron, nemo, bridge, deepspeed, accelerate, torchtitan
  mode                auto, full, slice, trace: what a trial runs
  strategy            guided, grid, tpe

  --list                      the presets and the hardware
  -c, --cfg job|hydra|all     print the config; also --resolve, --package KEY
  -i, --info [defaults]       the files that it is composed from
  -m, --multirun              sweep over a,b or range(), choice() or glob()
  -cd, --config-dir DIR       a folder like conf/, whose files win
  -cp, --config-path DIR      likewise, for an edited copy of conf/
  -cn, --config-name NAME     the file of that folder to read, if not config

A key's last part is enough, and none needs a +. ~KEY restores its default.
docs/reference.md explains every key. The manual is in {docs}"""


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:  # the process is ours
        arguments = sys.argv[1:]
        # Imports and plans keep nearly all that they make. Looking for garbage among it takes a fifth of a short run.
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
    if {"-h", "--help", "--hydra-help"} & set(arguments):
        print(_HELP.format(docs=shipped("docs")))
        return 0
    if "--version" in arguments:
        print(f"hpsearch {importlib.metadata.version('hpsearch')}")
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a plain locale must not cost a finished search its table
    # A dropped connection ends a search as Ctrl-C does, unless it runs under nohup.
    endings = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) is not signal.SIG_IGN]
    previous = {number: signal.signal(number, signal.default_int_handler) for number in endings}
    try:
        return _run(arguments)
    except HpsearchError as error:
        _complain(f"error: {error}")
        return error.exit_code
    except KeyboardInterrupt:
        print("\nInterrupted. Any finished trials are kept, and the same command resumes.", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:  # as under `| head`
        return HpsearchError.exit_code
    except OSError as error:
        _complain(f"error: {error}. Nothing that was stored is lost.")
        return HpsearchError.exit_code
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _complain(text: str) -> None:
    from hpsearch.report.terminal import columns, wrapped

    print(wrapped(text, columns()) if sys.stderr.isatty() else text, file=sys.stderr)  # in a log, it stays one line


def _run(arguments: Sequence[str]) -> int:
    # Imported here so that --help answers at once, and each task loads only what it uses.
    from hpsearch.config.arguments import parse_command_line
    from hpsearch.config.sweep import sweep_hint, sweep_jobs

    line = parse_command_line(arguments)
    flags = line.flags
    if flags.multirun:
        from hpsearch.actions import multirun

        return multirun.run(sweep_jobs(line), _complain)
    try:
        if flags.list:
            from hpsearch.actions import listing

            listing.run(flags.config_dir, flags.config_path)
        elif flags.cfg or flags.info:
            from hpsearch.actions.show_config import info, show

            show(line.given(), flags.cfg, flags.package, flags.resolve) if flags.cfg else info(line.given(), flags.info)
        else:
            from hpsearch.actions import dispatch

            dispatch.run(line.given())
    except InputError as error:
        raise InputError(f"{error}{sweep_hint(line, error)}") from None
    return 0
