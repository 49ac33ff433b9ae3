"""Picks the action. Each is imported only when it runs, and so loads only the libraries that it uses."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hpsearch.actions.search import Search
from hpsearch.config.compose import Given, load_settings
from hpsearch.config.machine import detect_machine
from hpsearch.config.request import Request, build_request
from hpsearch.config.serving import build_serving_request, can_generate
from hpsearch.config.settings import Settings
from hpsearch.config.short_keys import training_only
from hpsearch.config.traffic import asks_for_traffic, build_traffic_request, refuse_keys_of_traffic
from hpsearch.core.errors import HpsearchError, InputError, NoWinnerError, SchedulerError
from hpsearch.core.knobs import TRAFFIC_KNOBS
from hpsearch.core.trial import Source
from hpsearch.report.conclusion import Conclusion, show_conclusions
from hpsearch.report.terminal import muted, say
from hpsearch.trainers.registry import TRAINERS

_TURN_ON = "add run_inference_hp_search=true"


def run(given: Given, on_conclusion: Callable[[Conclusion], None] = lambda conclusion: None) -> Request | None:
    """Returns the training request, unless each row of a file said what to run."""
    settings = load_settings(given)
    if settings.action == "predict":
        from hpsearch.actions import predict

        predict.run(settings, given.values)
        return None
    if settings.action == "doctor":
        from hpsearch.actions import doctor

        return doctor.run(settings, given, detect_machine())
    if settings.hardware.cards[1:] and _wants_inference(settings):
        sweep = f"--multirun hardware={','.join(settings.hardware.cards)}"
        raise InputError(f"A list of cards is compared only for training. To plan serving on each, use {sweep}.")
    if _only_serves(settings):
        for note in training_only(given.values, TRAFFIC_KNOBS):
            say(note)
        settings = settings.model_copy(update={"run_training_hp_search": False})
    request = build_request(settings, given, detect_machine())
    if settings.action == "explain":
        from hpsearch.actions import explain

        explain.run(request, settings.layout)
    elif settings.action == "profile":
        from hpsearch.actions import profile

        profile.run(request, settings.layout)
    else:
        alike = settings.with_model_size(request.recommended_size) if request.recommended_size else settings
        others = {
            card: build_request(alike.for_card(card), given, detect_machine()) for card in settings.hardware.cards[1:]
        }
        for conclusion in _run_searches(settings, given, {settings.hardware.cards[0]: request} | others):
            on_conclusion(conclusion)
    return request


def _wants_inference(settings: Settings) -> bool | None:
    """None if the user has said nothing either way."""
    wanted = settings.run_inference_hp_search
    return (asks_for_traffic(settings) or None) if wanted is None else wanted


def _only_serves(settings: Settings) -> bool:
    """Someone who states their traffic has a trained model already, unless they ask for the training search too."""
    is_wanted = asks_for_traffic(settings) and settings.run_inference_hp_search is not False
    return (
        is_wanted
        and not settings.is_stated("run_training_hp_search")
        and settings.action in ("search", "plan", "report")
    )


def _run_searches(settings: Settings, given: Given, requests: dict[str, Request]) -> list[Conclusion]:
    """Bad input for either search stops both before they start. After that, one's failure does not stop the other."""
    request, is_extra = next(iter(requests.values())), _inference_is_an_extra(settings, given)
    try:
        inference, why_not = _inference_search(settings, request)
    except InputError as error:
        if not is_extra:
            raise
        inference, why_not = None, _not_asked_for(error)
    if not (settings.run_training_hp_search or inference):
        raise InputError(f"run_training_hp_search=false leaves nothing to do. {why_not or f'To go on, {_TURN_ON}.'}")
    if request.job.hardware.problem and _times_on_the_cluster(settings, request):
        raise InputError(f"{request.job.hardware.problem} action=doctor finds out both from a node.")
    errors: list[HpsearchError] = []
    conclusions: list[Conclusion] = []  # that of training is the last, so that it stays on the screen
    try:
        if settings.run_training_hp_search:
            with _collecting(errors):
                conclusions.append(_training_search(settings.action, requests))
        if inference and is_extra:
            _run_extra(inference)
        elif inference:
            with _collecting(errors):
                if settings.run_training_hp_search:
                    say()
                conclusions.insert(0, inference.run())
        if why_not:
            say(why_not)
    finally:  # Ctrl-C in the second search must not hide the winner of the first
        show_conclusions(conclusions)
    if errors:
        raise type(errors[0])("\nerror: ".join(map(str, errors))) if errors[1:] else errors[0]
    return conclusions


def _inference_is_an_extra(settings: Settings, given: Given) -> bool:
    """Whether only a preset brings the inference search along. The user asked for training alone."""
    has_keys = any(key.startswith("search_config.inference_settings") for key in given.values)
    is_asked_for = settings.run_inference_hp_search or has_keys or asks_for_traffic(settings)
    return settings.run_training_hp_search and not is_asked_for


def _run_extra(inference: Search) -> None:
    """Runs an inference search that the user did not ask for. It says little, and its failure is not the run's."""
    say(f"This preset also has a search for batch inference. To see all of its results, {_TURN_ON}.")
    try:
        with muted():
            conclusion = inference.run()
    except HpsearchError as error:
        say(_not_asked_for(error))
    else:
        say(conclusion.winner)


def _not_asked_for(error: HpsearchError) -> str:
    return f"The inference search has no result, which does not affect the training search. {error}"


def _times_on_the_cluster(settings: Settings, request: Request) -> bool:
    if settings.action != "search" or request.testbed.settings.mode == "trace":
        return False
    if asks_for_traffic(settings) and not settings.run_training_hp_search:
        return not TRAINERS[settings.search_config.inference_settings.run.engine].is_builtin
    if settings.run_inference_hp_search:
        return True
    return request.workload.evidence(request.testbed, new_trials=True)[0] is not Source.PREDICTED


@contextmanager
def _collecting(errors: list[HpsearchError]) -> Iterator[None]:
    try:
        yield
    except (NoWinnerError, SchedulerError) as error:
        errors.append(error)


def _training_search(action: str, requests: dict[str, Request]) -> Conclusion:
    if not (request := next(iter(requests.values()))).is_a_comparison:
        return Search(request, action).run()
    from hpsearch.actions import scale

    return scale.run(requests)


def _inference_search(settings: Settings, request: Request) -> tuple[Search | None, str | None]:
    """Returns the search, or else a note for the user. Unless it is asked for, it runs only where it costs little."""
    if (wanted := _wants_inference(settings)) is False:
        return None, None
    if not asks_for_traffic(settings):
        refuse_keys_of_traffic(settings.search_config.inference_settings)
    if settings.hardware.cards[1:]:
        return None, None
    if not can_generate(request.job.model):
        return None, f"{request.job.model.family} generates no text, so it has no inference search." if wanted else None
    if not wanted and not settings.has_inference_settings:
        return None, None
    engines = (settings.engine.name, settings.search_config.inference_settings.run.engine)
    if not wanted and not all(TRAINERS[engine].is_builtin for engine in engines):
        return None, f"To search for the best serving layout too, {_TURN_ON}."
    build = build_traffic_request if asks_for_traffic(settings) else build_serving_request
    search = Search(build(settings, request), settings.action)
    if not wanted and search.submits_jobs:
        return None, f"The inference search would submit jobs, so to run it, {_TURN_ON}."
    if settings.run_training_hp_search and search.nothing_to_report():
        return None, "No inference trials of this job are stored, so there are none to report."
    return search, None
