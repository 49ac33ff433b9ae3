"""What the winner gains over the user's own layout, and how sure that is."""

from collections.abc import Iterator, Sequence

from hpsearch.core.hardware import Hardware
from hpsearch.core.knobs import SEARCHED
from hpsearch.core.layout import Layout
from hpsearch.core.result import Ranking, Result
from hpsearch.core.space import Space
from hpsearch.core.trial import Source, Status
from hpsearch.report.conclusion import Step
from hpsearch.report.terminal import figure
from hpsearch.search.informed import SAFE

_WORTH_A_CHANGE = 1.03  # where no trial has shown the gain
_UNLIKELY = 0.2
_WORTH_A_TRIAL = 1.005
_SAFER = 0.05  # the least rise in the chance to fit for which a second layout is named


def is_no_gain(ranking: Ranking, baseline: Layout | None) -> bool:
    winner, own = ranking.ranked[0], ranking.of(baseline)
    is_slight = bool(own and winner.posterior and own.seconds < _WORTH_A_CHANGE * winner.seconds)
    return own is not None and (winner is own or ranking.ties_with_best(own) or is_slight)


def against_baseline(ranking: Ranking, baseline: Layout) -> str:
    winner, own = ranking.ranked[0], ranking.of(baseline)
    if not own:
        failed = next((one for one in ranking.failed if one.layout == baseline), None)
        return f"Your own layout has no time to compare with{f': {failed.message}' if failed else ''}."
    verb = "takes" if own.source is Source.MEASURED else "is predicted to take"
    yours = f"Your job {verb} {figure(own.seconds)} s a step"
    if is_no_gain(ranking, baseline):
        sure = " that is sure to fit" * bool(long_shot(ranking))
        return f"{yours}, and nothing{sure} beats that beyond the noise, so keep what you have."
    verb = "takes" if winner.source is Source.MEASURED else "should take"
    faster = f"{verb} {figure(winner.seconds)} s, which is {own.seconds / winner.seconds:.2f} times as fast"
    may_be_none = bool(winner.posterior and winner.posterior.high >= own.seconds)
    doubt = " That gain is within the prediction's error, so only trials can confirm it." * may_be_none
    return f"{yours}. With the winner's changes it {faster}.{doubt}"


def baseline_warnings(ranking: Ranking, baseline: Layout | None) -> Iterator[str]:
    own = ranking.of(baseline)
    if own and own.posterior and own.posterior.fit_chance < _UNLIKELY and own.source is not Source.MEASURED:
        yield (
            "Your job is predicted not to fit. If it does run, its card, its number of GPUs or its sharding may have "
            "been misread: check them in the description of the job, or add from_log."
        )


def how_sure(ranking: Ranking) -> Iterator[str]:
    if not (posterior := ranking.ranked[0].posterior):
        return
    yield (
        f"The 80% interval of its step time is {figure(posterior.low)} to {figure(posterior.high)} s, "
        f"and its chance to fit in memory is {min(posterior.fit_chance, 0.99):.0%}."
    )


def _hopes(ranking: Ranking) -> list[tuple[Result, float]]:
    """The layouts that are predicted to be faster than the winner but may not fit, each with its chance to fit."""
    winner = ranking.ranked[0]
    return [
        (one, one.posterior.fit_chance)
        for one in ranking.failed
        if winner.posterior and one.posterior
        if one.status is Status.NO_HEADROOM and one.seconds * _WORTH_A_TRIAL < winner.seconds
    ]


def long_shot(ranking: Ranking) -> Result | None:
    """The hope with the largest expected saving."""
    savings = {chance * (ranking.ranked[0].seconds - one.seconds): one for one, chance in _hopes(ranking)}
    return savings[max(savings)] if savings else None


def worth_a_trial(ranking: Ranking) -> Iterator[str]:
    if not ((hope := long_shot(ranking)) and hope.posterior):
        return
    why = f"it {hope.message}" if hope.message.startswith("needs") else hope.message
    yield f"{hope.layout.name} may take only {figure(hope.seconds)} s, and is worth a trial, but {why}."
    worth_it = ranking.ranked[0].seconds / _WORTH_A_CHANGE
    safer = {chance: one for one, chance in _hopes(ranking) if one.seconds < worth_it}
    if (chance := max(safer, default=0)) > hope.posterior.fit_chance + _SAFER:
        one = safer[chance]
        yield f"{one.layout.name} is a safer try: {figure(one.seconds)} s, with a chance of {int(100 * chance)}%."
    if hope.posterior.fit_chance < SAFE:
        yield f"Without a trial, a layout needs a chance of {SAFE:.0%} to be ranked, unless no layout has that."


def how_to_confirm(
    ranking: Ranking, space: Space, arguments: Sequence[str], hardware: Hardware, is_remote: bool
) -> Step | None:
    """A search of the winner alone, which also times the user's own layout, and repeats both."""
    winner = ranking.ranked[0]
    if ranking.source is Source.MEASURED or winner.layout == space.baseline or hardware.device.kind != "cuda":
        return None
    if (hope := long_shot(ranking)) and hope.seconds * _WORTH_A_CHANGE < winner.seconds:
        return None  # only the whole search would try it
    knobs = [knob for knob in SEARCHED if knob.name not in space.absent and knob.stated_in(winner.layout) >= knob.least]
    values = {f"search_config.{knob.key}": knob for knob in knobs}
    kept = [
        argument for argument in arguments if argument.partition("=")[0] not in values and argument != "cluster=local"
    ]
    listed = [f"{knob.short}={str(knob.spelled(knob.stated_in(winner.layout))).lower()}" for knob in knobs]
    purpose = f"To confirm the gain in about five short trials{', run this on a Slurm login node' * (not is_remote)}:"
    return Step.running(purpose, [*kept, *listed, *["cluster=slurm"] * (not is_remote)])
