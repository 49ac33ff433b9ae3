"""The search space: the layouts that a search may choose among."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from hpsearch.core.extra_knobs import ExtraKnob
from hpsearch.core.job import Job
from hpsearch.core.knobs import KNOBS, Knob
from hpsearch.core.layout import Layout
from hpsearch.core.profile import Profile

Choices = tuple[int, ...] | None  # None is `auto`: every value that is valid
# Returns why a trainer cannot run a layout, or None. Its verdict on a number of checkpointed layers may depend only on
# the stages and on the knobs that have `tunes` set.
Rule = Callable[[Job, Layout], str | None]


@dataclass(frozen=True, kw_only=True)
class Space:
    listed: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # the values of each knob that is not on auto
    absent: frozenset[str] = frozenset()  # knobs that the trainer lacks, which auto leaves off
    theirs: Mapping[str, int] = field(default_factory=dict)  # the values in the user's own job, which auto tries too
    baseline: Layout | None = None  # the layout of the user's own job, which is included even outside the space
    extra_knobs: tuple[ExtraKnob, ...] = ()  # searched by trials after the best layout is found
    has_even_samples: bool = True  # if false, a short trial may miss the longest sample, so it cannot prove a fit
    libraries: frozenset[str] = frozenset()  # the optional libraries that the trainer has, such as DeepEP
    min_model_parallel_size: int | None = None  # of TP x PP
    max_model_parallel_size: int | None = None
    memory_headroom: float = 0.05  # the fraction of GPU memory that a ranked layout must leave free
    sequence_parallel: bool = True  # used with TP, whenever TP divides the sequence length
    rules: tuple[Rule, ...] = ()
    top_n: int = 10  # how many of the fastest layouts are wanted; a large plan may skip any that cannot be among them

    def __getitem__(self, knob: str) -> Choices:
        return self.listed.get(KNOBS[knob].name)

    def listing(self, **choices: Choices) -> "Space":
        listed = {**self.listed, **{KNOBS[knob].name: values for knob, values in choices.items()}}
        return replace(self, listed={knob: values for knob, values in listed.items() if values})

    def values(self, knob: Knob, job: Job, profile: Profile, chosen: Layout) -> Sequence[int]:
        """The values to try: those that the user listed, or else the supported auto values and the user's own."""
        values: Sequence[int] | None = self.listed.get(knob.name)
        if not values:
            assert knob.auto
            if knob.name in self.absent:
                return [knob.off]
            values = knob.auto(job, profile, chosen)
            if knob.libraries:
                values = [value for value in values if knob.libraries.get(value) in (None, *self.libraries)]
            if (own := self.theirs.get(knob.name)) is not None and own not in values:
                values = [*values, own]
        if not knob.follows:
            return values
        return list(dict.fromkeys(knob.off if value == getattr(chosen, knob.follows) else value for value in values))

    def on_auto(self) -> "Space":
        """This space with every knob on auto and no limits on the model-parallel size."""
        return replace(self, listed={}, min_model_parallel_size=None, max_model_parallel_size=None)

    def refusal(self, job: Job, layout: Layout) -> str | None:
        return next(filter(None, (rule(job, layout) for rule in self.rules)), None)
