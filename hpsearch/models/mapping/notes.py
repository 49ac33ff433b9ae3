"""Tells the user what the mapping of a model approximates, and what it rules out."""

from collections.abc import Iterator, Sequence

from hpsearch.models.blocks import Attention, GatedDeltaNet, Mamba2
from hpsearch.models.mapping.layer import Mapped, listed
from hpsearch.models.mapping.site import INDEXER
from hpsearch.models.mapping.survey import Survey

_NEAREST = {Attention: "plain attention", Mamba2: "Mamba-2", GatedDeltaNet: "Gated DeltaNet"}


def approximations(survey: Survey, layers: Sequence[Mapped]) -> Iterator[str]:
    nearest = {(path, _NEAREST[type(one.like)]) for layer in layers for path, one in layer.approximated.items()}
    for path, name in sorted(nearest):
        yield f"The design of its {path} is unknown, so it is estimated as {name} with the same projections."
    if any(INDEXER in weight.name for layer in layers for weight in layer.part.weights):
        yield (
            "The estimate for its sparse-attention indexer covers only the projections. "
            "Attention is estimated as if the indexer dropped no keys."
        )
    if left := [weight.name for layer in layers for weight in layer.matrices_left if INDEXER not in weight.name]:
        yield (
            f"No block matches {listed(left)}: those weights are replicated on every rank, and only their matrix "
            "multiplications are estimated."
        )
    if survey.streams > 1:
        yield (
            f"Its {survey.streams} residual streams are included in its activation memory and in the traffic between "
            "pipeline stages."
        )
    if survey.repeats_layers:
        yield (
            "It runs some layers several times, but they are counted once, so it needs more time and memory than "
            "predicted."
        )
    if survey.towers:
        yield (
            f"Its {survey.towers:,} parameters outside the language model, such as a vision or audio tower, "
            "are counted as weights on the first pipeline stage. Samples are assumed to be text only."
        )
    yield from survey.omissions


def exclusions(without_tp: str | None, without_cp: str | None, without_pp: str | None) -> Iterator[str]:
    if without_tp:
        yield f"Tensor and context parallelism are not searched, because {without_tp}."
    elif without_cp:
        yield f"Context parallelism is not searched, because {without_cp}."
    if without_pp:
        yield f"Pipeline parallelism is not searched, because {without_pp}."
