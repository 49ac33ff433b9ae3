"""The mapping of a model's modules to blocks, held to transformers, to torch's counter and to the known families."""

import json
import resource
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig

from hpsearch.config.catalog import load_profile
from hpsearch.config.huggingface import read_shape
from hpsearch.core.errors import InputError
from hpsearch.core.identity import describe_model, fingerprint
from hpsearch.core.model import WHOLE_SEQUENCE, parameters_of
from hpsearch.core.protocol import InspectionReport, InspectionSpec, as_json
from hpsearch.models.blocks import Experts, LatentAttention
from hpsearch.worker.inspection import inspect
from tests.builders import train
from tests.models.configs import ALL_TOYS, as_unknown, model_of, stock, written

_MEGATRON = load_profile("megatron")
_LENGTH = 64
_WORDS = {"vocab_size": 101, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
_PLAIN = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4} | _WORDS
_GROUPED = _PLAIN | {"num_key_value_heads": 2, "intermediate_size": 320}
_ROUTED = {"moe_intermediate_size": 48, "num_experts_per_tok": 2}
_LATENT = {"q_lora_rank": 40, "kv_lora_rank": 24, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 12}
_INDEXED = {"index_n_heads": 2, "index_head_dim": 16, "index_topk": 8, "n_routed_experts": 8} | _ROUTED
_SPARSE = _GROUPED | _LATENT | _INDEXED | {"num_key_value_heads": 4, "n_group": 1, "topk_group": 1}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_n_groups": 2, "mamba_chunk_size": 16}
_TOWER = {"hidden_size": 256, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 1024}

# Their blocks describe them exactly.
EXACT = {
    "bloom": _PLAIN,
    "falcon": _PLAIN,
    "gptj": _PLAIN | {"rotary_dim": 8},
    "gpt_bigcode": _PLAIN,
    "phi": _GROUPED,
    "cohere2": _GROUPED | {"sliding_window": 8},
    "olmo3": _GROUPED | {"sliding_window": 8},
    "starcoder2": _GROUPED,
    "granitemoeshared": _GROUPED | {"num_local_experts": 4, "shared_intermediate_size": 56},
    "qwen2_moe": _GROUPED | _ROUTED | {"num_experts": 8, "shared_expert_intermediate_size": 56, "mlp_only_layers": [1]},
    "ernie4_5_moe": _GROUPED | {"moe_intermediate_size": 48, "moe_num_experts": 8, "moe_k": 2},
    "bamba": _GROUPED | _MAMBA | {"attn_layer_indices": [1]},
    "llava": {"text_config": {"model_type": "llama"} | _GROUPED, "vision_config": _TOWER},
    "mistral3": {"text_config": {"model_type": "mistral", "head_dim": 32} | _GROUPED, "vision_config": _TOWER},
}
APPROXIMATED = {
    "deepseek_v32": _SPARSE | {"first_k_dense_replace": 1},
    "deepseek_v4": _PLAIN | _INDEXED | {"head_dim": 32, "q_lora_rank": 40, "o_lora_rank": 24, "o_groups": 2},
    "jamba": _GROUPED | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4, "mamba_d_state": 4},
    "lfm2": _GROUPED | {"full_attn_idxs": [1]},
    "jetmoe": _GROUPED | {"kv_channels": 32, "num_local_experts": 4},
}
UNKNOWN = {name: {"model_type": name} | sizes for name, sizes in (EXACT | APPROXIMATED).items()}
# The fingerprints that the release gave them.
RELEASED = {
    "bloom": "8e9e8a3a3c771813",
    "falcon": "b73db9ddb1149d77",
    "gptj": "6d73be7ad3af3601",
    "gpt_bigcode": "8c673e5ff382ac18",
    "phi": "a3f63336598aed23",
    "cohere2": "03774a06053cf4d2",
    "olmo3": "dcaaa99774c536cc",
    "starcoder2": "35f617f6f0842983",
    "granitemoeshared": "1e7032148edd1732",
    "qwen2_moe": "514410dbb9a7f860",
    "ernie4_5_moe": "46cfdf92b732a71f",
    "bamba": "80ad9ea4640e40d9",
    "deepseek_v32": "8ef9afb4a2aa9418",
    "deepseek_v4": "2b2570473a29ad7a",
    "jamba": "1b8e5e8a3f2cbc3b",
    "lfm2": "9cf6642553ba25b7",
    "jetmoe": "2006604811b248f1",
}


def mapped(config, length=_LENGTH):
    return inspect(InspectionSpec(config=json.dumps(config), code_from=None)).reshaped(seq_length=length)


def counted_flops(network):
    """A backward pass is twice the forward one. The counter's own figure is far too high for grouped convolutions."""
    tokens = torch.arange(_LENGTH)[None]
    with FlopCounterMode(display=False) as counter:
        network(input_ids=tokens, use_cache=False)
    return 3 * counter.get_total_flops()


@pytest.mark.parametrize("name", UNKNOWN)
def test_parameters_and_flops_are_those_of_transformers(name):
    model, network = mapped(UNKNOWN[name]), stock(UNKNOWN[name])
    assert model.num_parameters == network.num_parameters()
    assert model.flops_per_sequence == pytest.approx(counted_flops(network), rel=0 if name in EXACT else 0.06)


@pytest.mark.parametrize("name", [name for name in ALL_TOYS if "t5" not in name and name != "bert"])
def test_a_known_family_is_mapped_to_what_its_own_file_says(name):
    known = model_of(ALL_TOYS[name], 16)
    model = as_unknown(known, ALL_TOYS[name])

    def facts(model):
        splits = [(bool(model.tp_refusal(ranks, _MEGATRON)), bool(model.ep_refusal(ranks))) for ranks in range(1, 9)]
        layers = [(parameters_of(layer), model.window_of(number)) for number, layer in enumerate(model.layers)]
        return model.num_parameters, model.flops_per_sequence, model.causal_flops_per_sequence, splits, layers

    assert facts(model) == facts(known)


@pytest.mark.parametrize("name", RELEASED)
def test_the_trials_that_the_release_stored_are_still_found(name):
    assert fingerprint(describe_model(mapped(UNKNOWN[name]))) == RELEASED[name]


def test_latent_attention_is_found_in_a_family_that_is_named_after_its_linear_attention():
    model = mapped(AutoConfig.for_model("kimi_linear").to_dict())
    assert {block.kv_rank for block in model.layer_blocks if isinstance(block, LatentAttention)} == {512}
    assert "No block matches" not in model.shape.note()


def test_an_indexer_leaves_tp_and_rules_out_cp():
    model = mapped(UNKNOWN["deepseek_v32"] | {"num_nextn_predict_layers": 1})
    assert not model.tp_refusal(2, _MEGATRON) and not model.ep_refusal(8) and not model.inspected.pp_refusal
    assert "self_attn.indexer" in model.cp_refusal(2, 1, True)
    assert model.balances_stages and model.layer_kinds == (0, 1, 1, 1)
    assert "sparse-attention indexer" in model.shape.note() and "multi-token prediction" in model.shape.note()


def test_attention_of_an_unknown_design_rules_out_tp_and_wide_streams_cross_stages():
    model = mapped(UNKNOWN["deepseek_v4"] | {"hc_mult": 3})
    assert "does not know how to split self_attn" in model.tp_refusal(2, _MEGATRON)
    assert not model.tp_refusal(1, _MEGATRON) and not model.ep_refusal(4) and not model.inspected.pp_refusal
    assert model.embedding.residual_bytes(WHOLE_SEQUENCE) == _LENGTH * 3 * 128 * 2


@pytest.mark.parametrize(
    ("name", "words"), [("zamba2", "share weights"), ("gemma3n_text", "keys and values"), ("xlm", "outside its list")]
)
def test_a_pipeline_is_refused_where_stages_would_need_more_than_hidden_states(name, words):
    assert words in mapped({"model_type": name}).inspected.pp_refusal


def test_a_tower_larger_than_the_language_model_is_weights_on_the_first_stage():
    model, network = mapped(UNKNOWN["llava"]), stock(UNKNOWN["llava"])
    tower = network.num_parameters() - network.model.language_model.num_parameters() - network.lm_head.weight.numel()
    assert (model.num_layers, parameters_of(model.after_embedding)) == (4, tower)
    assert f"{tower:,} parameters outside" in model.shape.note()


@pytest.mark.skipif(find_spec("timm") is not None, reason="its tower can be built")
def test_a_tower_that_needs_a_missing_library_is_left_out_with_a_note():
    model = mapped({"model_type": "gemma3n"})
    with torch.device("meta"):
        assert model.num_parameters == stock({"model_type": "gemma3n_text"}).num_parameters()
    assert model.family == "gemma3n" and "until timm is installed" in model.shape.note()


def test_a_config_that_transformers_saved_with_infinity_is_read():
    saved = json.loads(AutoConfig.for_model(**UNKNOWN["bamba"]).to_json_string())
    assert {"__float__": "Infinity"} in saved["time_step_limit"]
    assert mapped(saved).num_parameters == stock(UNKNOWN["bamba"]).num_parameters()


def test_a_deep_model_is_sent_in_as_few_bytes_as_a_shallow_one():
    shallow, deep = (mapped(UNKNOWN["phi"] | {"num_hidden_layers": layers}) for layers in (2, 200))
    assert len(as_json(InspectionReport(model=deep))) < len(as_json(InspectionReport(model=shallow))) + 50


def test_an_absurd_size_inside_a_wrapper_is_refused_before_it_is_built(tmp_path):
    config = UNKNOWN["llava"] | {"text_config": {"model_type": "llama", "num_hidden_layers": 10**9}}
    with pytest.raises(InputError, match="text_config: num_hidden_layers"):
        read_shape(str(written(config, tmp_path)), False, [])


def test_each_expert_may_be_a_module_of_its_own(monkeypatch):
    from transformers.models.qwen2_moe import modeling_qwen2_moe as modeling

    def as_a_list(config):
        each = (modeling.Qwen2MoeMLP(config, config.moe_intermediate_size) for _ in range(config.num_experts))
        return torch.nn.ModuleList(each)

    fused = mapped(UNKNOWN["qwen2_moe"])
    monkeypatch.setattr(modeling, "Qwen2MoeExperts", as_a_list)
    apart = mapped(UNKNOWN["qwen2_moe"])
    assert isinstance(apart.layers[0][-1], Experts) and apart.layers == fused.layers


@pytest.mark.skipif(torch.version.cuda is not None, reason="CUDA's libraries alone take more address space")
@pytest.mark.slow
def test_a_model_of_670_billion_parameters_is_planned_within_2_gb_of_address_space(tmp_path):
    config = written({"model_type": "deepseek_v32"}, tmp_path)
    sizes = {"tensor_parallel_sizes": 2, "pipeline_parallel_sizes": 8, "expert_parallel_sizes": 32}
    arguments = [
        "action=plan",
        "search_config=hf/auto",
        "hardware=h100",
        "num_nodes=64",
        *train(hf_config=config, **sizes),
    ]
    ended = subprocess.run(
        [sys.executable, str(Path(__file__).parents[2] / "main.py"), *arguments, f"base_results_dir={tmp_path}"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2_000_000 * 1024,) * 2),
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0 and "672B" in ended.stdout, ended.stdout + ended.stderr
