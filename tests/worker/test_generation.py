"""However it is laid out, the engine must write the text that stock transformers writes in a single process."""

from collections import defaultdict
from dataclasses import replace

import pytest
import torch

from hpsearch.config.catalog import load_server
from hpsearch.core.generation import Generation
from hpsearch.core.layout import Layout
from hpsearch.core.protocol import SPEC_FILE, write_message
from hpsearch.cost.stages import cut_stages
from hpsearch.worker.generation.choosing import Chooser
from tests.builders import spec
from tests.models.configs import ALL_TOYS, TOYS, as_unknown, model_of, stock
from tests.worker.ranks import _as_transformers, _run
from tests.worker.second_device import OnSecondDevice

GREEDY = Generation(input_len=7, output_len=9)  # both are longer than the toys' windows
BEAMS = replace(GREEDY, beam_width=3)


def case(name, generation=GREEDY, tp=2, pp=2, mbs=3, stage_layers=None):
    model = model_of(ALL_TOYS[name], generation.total_len)
    if model.num_decoder_layers:
        model = model.reshaped(seq_length=generation.input_len, decoder_seq_length=generation.output_len)
    layout = Layout(tp=tp, pp=pp, mbs=mbs, stage_layers=stage_layers or cut_stages(model, load_server("torch"), pp))
    return ALL_TOYS[name], spec(model, layout, mbs, even_routing=False), generation


def unknown(name):
    config, trial, generation = case(name, tp=1, pp=1)
    return config, replace(trial, model=as_unknown(trial.model, config)), generation


WHOLE = ("deepseek_v2", "deepseek_v3", "gpt_oss", "nemotron_h", "qwen3_next", "qwen3_vl")
CASES = {name: case(name) for name in TOYS if name not in ("bert", *WHOLE)} | {
    **{name: case(name, tp=1, pp=1) for name in WHOLE},
    "alone": case("gpt2", tp=1, pp=1),
    "of no known family": unknown("llama"),
    "more ranks than KV heads": case("llama", tp=4, pp=1),
    "more stages than prompts": case("gpt2", tp=1, pp=4),
    "a prompt shorter than the window": case("mistral", replace(GREEDY, input_len=2)),
    "t5 cut inside both stacks": case("t5", tp=1, pp=4, mbs=5, stage_layers=(1, 2, 1, 1)),
    "beams": case("mistral", BEAMS, tp=1, pp=4),
    "t5 with beams": case("flan-t5", BEAMS),
}


@pytest.fixture(scope="module", params=["cpu", "second_device"])
def records(request, launcher, tmp_path_factory):
    """Cases of one size share their ranks, since starting is most of their time."""
    found, launcher = {}, OnSecondDevice(launcher) if request.param == "second_device" else launcher
    for size in (1, 4):
        root = tmp_path_factory.mktemp("generation")
        folders = {name: root / str(at) for at, name in enumerate(CASES) if CASES[name][1].layout.world_size == size}
        for name, folder in folders.items():
            write_message(folder / SPEC_FILE, replace(CASES[name][1], generation=CASES[name][2]))
        ranks = _run(launcher, "tests.worker.generation_probe", CASES[name][1], root)
        found |= {name: [torch.load(at / f"probe{rank}.pt") for rank in ranks] for name, at in folders.items()}
    return found


def whole_weights(records):
    pieces, dims = defaultdict(dict), {}
    for record in records:
        for name, (dims[name], index, piece) in record["pieces"].items():
            pieces[name][index] = piece
    return {name: torch.cat(list(parts.values()), dims[name] * (parts[0].ndim > 1)) for name, parts in pieces.items()}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_the_text_equals_that_of_a_single_process(records, name):
    config, trial, generation = CASES[name]
    model, state = stock(config), _as_transformers(trial, whole_weights(records[name]))
    for key, parameter in model.named_parameters():
        parameter.data.copy_(state[key][: len(parameter)])  # the last rank's vocabulary is padded
    prompts, text = records[name][-1]["prompts"], records[name][-1]["text"]
    model.generation_config.eos_token_id = None
    expected = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=generation.output_len,
        do_sample=False,
        use_cache=False,
        output_logits=True,
        return_dict_in_generate=True,
        num_beams=generation.beam_width,
    )
    assert text.tolist() == expected.sequences[:, -generation.output_len :].tolist()
    assert text.shape == (trial.layout.mbs, generation.output_len)
    # Random weights can write the same few tokens whatever they attend to, which would hide a wrong cache.
    if generation.is_greedy and not trial.model.shape.generates_whole:
        logits = torch.cat(records[name][-1]["logits"])
        torch.testing.assert_close(logits, torch.cat(expected.logits), rtol=0, atol=1e-3)
    else:
        assert len(text.unique()) > len(text)
    if trial.layout.world_size > 1:
        held = max(sum(piece.numel() for *_, piece in record["pieces"].values()) for record in records[name])
        assert held < 0.45 * model.num_parameters()


@pytest.mark.parametrize(
    ("top_k", "top_p", "allowed"), [(3, 0, {4, 0, 2}), (0, 0.6, {4, 0}), (2, 0.5, {4}), (0, 0, {4})]
)
def test_sampling_draws_from_all_the_tokens_that_it_may_and_no_other(top_k, top_p, allowed):
    logits = torch.tensor([0.3, 0.05, 0.2, 0.05, 0.4]).log().expand(200, -1)
    tokens, _ = Chooser(replace(GREEDY, top_k=top_k, top_p=top_p), logits.device, seed=0).choose(logits)
    assert set(tokens.tolist()) == allowed
