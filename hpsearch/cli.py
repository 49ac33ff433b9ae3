"""The command line: picks the action, and turns errors into exit codes."""

import io
import signal
import sys
from collections.abc import Sequence

from hpsearch.core.errors import HpsearchError

_INTERRUPTED = 130
_HELP = """\
hpsearch finds the fastest way to lay out an LLM training job.

Usage: hpsearch [KEY=VALUE ...]      (in a checkout: python main.py ...)

  hpsearch search_config=gpt3/tiny               measure layouts on this machine
  hpsearch search_config=gpt3/7b                 rank layouts for a cluster
  hpsearch search_config=llama/70b hardware=h100 action=plan      predict only
  hpsearch search_config=gpt3/13b search_config.train_settings.num_nodes=4
  hpsearch search_config=gpt3/7b action=explain layout=tp2_pp4_mbs1

  search_config     gpt3/SIZE or llama/SIZE: a preset, or any size such as 13b
  action            search, plan, explain, predict, profile, report
  hardware          auto, local, or a card such as a100 or h100
  trials.mode       auto, full, slice, trace
  strategy          guided, grid, tpe
  base_results_dir  results

Every key is in conf/config.yaml, and explained in docs/configuration.md."""


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if {"-h", "--help"} & set(arguments):
        print(_HELP)
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a plain locale must not cost a finished search its table
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _run(arguments)
    except HpsearchError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        print("\nInterrupted. Any finished trials are kept, and the same command resumes.", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:  # as under `| head`
        return HpsearchError.exit_code
    except OSError as error:
        print(f"error: {error}. Nothing that was stored is lost.", file=sys.stderr)
        return HpsearchError.exit_code
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def _run(arguments: Sequence[str]) -> None:
    # Imported here so that --help answers at once, and each action loads only the libraries that it uses.
    from hpsearch.config.compose import load_settings, parse_arguments
    from hpsearch.config.machine import detect_machine
    from hpsearch.config.request import build_request

    given = parse_arguments(arguments)
    settings = load_settings(given)
    if settings.action == "predict":
        from hpsearch.actions import predict

        return predict.run(settings.layouts, settings.output, given)
    request = build_request(settings, given, detect_machine())
    node_counts = settings.search_config.train_settings.num_nodes
    if settings.action == "explain":
        from hpsearch.actions import explain

        return explain.run(request, settings.layout)
    if settings.action == "profile":
        from hpsearch.actions import profile

        return profile.run(request, settings.layout)
    if settings.action == "plan":
        from hpsearch.actions import plan, scale

        return scale.run(request, sorted(node_counts)) if len(node_counts) > 1 else plan.run(request)
    from hpsearch.actions import search

    return search.run(request, new_trials=settings.action == "search")
