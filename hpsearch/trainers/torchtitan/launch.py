"""What the launch files of both formats have in common."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from hpsearch.core import options
from hpsearch.core.layout import Layout
from hpsearch.trainers.base import Run
from hpsearch.trainers.merging import Command, merge_options
from hpsearch.trainers.script import FURTHER_ARGUMENTS, Script, Shell, quoted, search_path

MOCK_TOKENIZER, MOCK_DATA = "mock/tokenizer", "mock/data"  # folders of a trial
SPLIT_SCHEDULES = {
    options.ZERO_BUBBLE: "InterleavedZeroBubble",
    options.ZBV: "ZBVZeroBubble",
    options.DUALPIPEV: "DualPipeV",
}
_WORDS_PER_DOCUMENT, _FEWEST_DOCUMENTS = 1024, 64


def script(run: Run, command: Command, arguments: Sequence[str], *, imports_beside: bool = False) -> Script:
    """The script runs in the checkout.

    A user's own command runs in their directory instead, and imports the checkout.
    """
    recipe, environment = run.recipe, search_path(run.recipe)
    if run.trial:  # torchtitan's own script shows only one rank, but any rank may use the most memory
        command = replace(
            command, starter_options=tuple(merge_options(command.starter_options, {}, "local-ranks-filter"))
        )
    folders = ['"$here"'] * imports_beside + [quoted(str(path)) for path in [recipe.path] if path and command.program]
    if folders:
        ours = ":".join(folders)
        environment["PYTHONPATH"] = Shell(ours + '"${PYTHONPATH:+:$PYTHONPATH}"')
        command = replace(command, wrapper=tuple(_with_folders(word, ours) for word in command.wrapper))
    program = command.program or ("-m", "torchtitan.train")
    return Script(
        words=[*command.torchrun(run.job.hardware), *program, *arguments, FURTHER_ARGUMENTS],
        environment=environment,
        directory=None if command.program else recipe.path,
    )


def _with_folders(word: str, folders: str) -> str:
    """Adds our folders to a PYTHONPATH that is set in front of the user's command, which would otherwise hide them."""
    name, _, theirs = word.partition("=")
    return Shell(f"PYTHONPATH={folders}:{quoted(theirs)}") if name == "PYTHONPATH" else word


def degrees(layout: Layout) -> dict[str, object]:
    copies = layout.zero_copies if layout.zero_stage else layout.dp
    return {
        "data_parallel_replicate_degree": copies,
        "data_parallel_shard_degree": layout.dp // copies,
        "fsdp_reshard_after_forward": "always" if layout.zero_stage == 3 else "never",
        "tensor_parallel_degree": layout.tp,
        "context_parallel_degree": layout.cp,
        "expert_parallel_degree": layout.ep,
        "pipeline_parallel_degree": layout.pp,
    }


def schedule(run: Run) -> str:
    if run.layout.schedule:
        return SPLIT_SCHEDULES[run.layout.schedule]
    return "Interleaved1F1B" if run.layout.vp > 1 else "1F1B" if run.micro_batches >= run.layout.pp else "GPipe"


def modules_by_stage(layout: Layout, head: str) -> list[list[str]]:
    spans = zip(accumulate(layout.stage_layers), layout.stage_layers, strict=True)
    stages = [[f"layers.{number}" for number in range(end - size, end)] for end, size in spans]
    stages[0].insert(0, "tok_embeddings")
    stages[-1] += ["norm", head]
    return stages


def mock_files(layout: Layout) -> dict[str, str]:
    """Returns a tokenizer and a text for trials, since torchtitan has no mock data and its package ships neither."""
    words = "abcdefghijklmnop"
    vocabulary = {word: number for number, word in enumerate(["<unk>", "<s>", "</s>", *words])}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"}
    document = json.dumps({"text": " ".join(words * (_WORDS_PER_DOCUMENT // len(words)))})
    return {
        f"{MOCK_TOKENIZER}/tokenizer.json": json.dumps({"model": model, "pre_tokenizer": {"type": "Whitespace"}}),
        f"{MOCK_TOKENIZER}/tokenizer_config.json": json.dumps({"bos_token": "<s>", "eos_token": "</s>"}),
        f"{MOCK_DATA}/data.json": f"{document}\n" * max(layout.dp, _FEWEST_DOCUMENTS),  # every replica needs a document
    }
