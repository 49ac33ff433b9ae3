"""Picks the action. Each is imported only when it runs, and so loads only the libraries that it uses."""

from hpsearch.config.compose import Given, load_settings
from hpsearch.config.machine import detect_machine
from hpsearch.config.request import build_request
from hpsearch.core.errors import InputError
from hpsearch.core.request import Request


def run(given: Given) -> Request | None:
    """Returns what it ran, unless each row of a file said that."""
    settings = load_settings(given)
    if settings.action == "predict":
        from hpsearch.actions import predict

        predict.run(settings.layouts, settings.output, given.values)
        return None
    if not settings.run_training_hp_search:
        raise InputError("run_training_hp_search=false leaves nothing to do: there is no inference search.")
    request = build_request(settings, given, detect_machine())
    node_counts = settings.search_config.train_settings.num_nodes
    if settings.action == "explain":
        from hpsearch.actions import explain

        explain.run(request, settings.layout)
    elif settings.action == "profile":
        from hpsearch.actions import profile

        profile.run(request, settings.layout)
    elif settings.action == "plan":
        from hpsearch.actions import plan, scale

        scale.run(request, sorted(node_counts)) if len(node_counts) > 1 else plan.run(request)
    else:
        from hpsearch.actions import search

        search.run(request, new_trials=settings.action == "search")
    return request
