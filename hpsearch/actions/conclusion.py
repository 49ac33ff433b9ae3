"""Draws a search's conclusion from its ranking, and chooses what the user should do next."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

from hpsearch.backends.registry import USUAL_BACKEND
from hpsearch.config.request import Request
from hpsearch.config.short_keys import shortened
from hpsearch.core.errors import InputError
from hpsearch.core.result import Ranking
from hpsearch.core.trial import Source
from hpsearch.report.conclusion import Conclusion, Step, as_warnings
from hpsearch.report.view import View

NO_LAUNCH_FILE = Step("A plan writes no launch file.")


def conclude(view: View, ranking: Ranking, warnings: Sequence[str], launch: Step, next_step: Step) -> Conclusion:
    return Conclusion(
        config_name=view.config_name(view.name_of(ranking.ranked[0].layout)),
        winner=" ".join(filter(None, [view.winner_sentence(ranking), view.cost_sentence(ranking)])),
        gain=view.gain(ranking),
        confidence=view.confidence(ranking),
        warnings=as_warnings(warnings),
        launch=launch,
        next=with_short_keys(next_step),
        token_cost=view.cost(ranking.ranked[0]) if view.job.generation else None,
    )


def after_a_plan(request: Request) -> Step:
    instead = request.workload.another_trainer(request.deployment)
    return instead or from_a_plan(request, "To get the launch files, run the search:", request.deployment.arguments)


def from_a_plan(request: Request, purpose: str, arguments: Sequence[str]) -> Step:
    """The search that follows a plan, unless its engine cannot search with the plan's profile."""
    try:
        request.deployment.engine.profile_for(request.deployment.production, request.asked_profile, runs_trials=True)
    except InputError:
        why = "For launch files, name your trainer with engine in place of engine.profile."
        return Step.running(f"{why} To see where the winner's time and memory go:", [*arguments, "action=explain"])
    return Step.running(purpose, arguments)


def after_a_search(request: Request, ranking: Ranking, is_finished: bool, advised: Step | None) -> Step:
    """`advised` is a step that the workload knows to be better than the usual one."""
    arguments, testbed = request.deployment.arguments, request.testbed
    if not is_finished:
        return Step.running("To finish the search, run it again, with a higher limit if it reached one:", arguments)
    if step := request.workload.another_trainer(request.deployment) or advised:
        return step
    if ranking.source is Source.MEASURED:
        if request.job.generation or request.workload.space.extra_knobs:
            return Step("Nothing is left to measure, so you can launch the winner.")
        layout = f"layout={ranking.ranked[0].layout.name}"
        return Step.running("To see where its time and memory go:", [*arguments, "action=explain", layout])
    needed = request.workload.to_measure(testbed)
    arguments = (*(one for one in arguments if not one.startswith("trials.mode=")), *needed)
    if testbed.backend.is_remote and testbed.settings.mode == "auto" and not needed:
        return Step.running("To find out what keeps trials from running:", [*arguments, "action=doctor"])
    if testbed.backend.is_remote:
        return Step.running("To measure the leading layouts:", arguments)
    return Step.running(
        "To measure the leading layouts, run this on a Slurm login node. Elsewhere, use cluster=ssh or "
        "cluster=kubernetes, or hardware=local on the machine that will run the job.",
        [*(one for one in arguments if one != "cluster=local"), f"cluster={USUAL_BACKEND}"],
    )


def with_short_keys(step: Step) -> Step:
    """Spells the keys of an hpsearch command as a user would type them."""
    return replace(step, command=shlex.join(shortened(shlex.split(step.command)))) if step.command else step
