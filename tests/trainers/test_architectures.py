"""Today's architectures in launch files: what each trainer is told, what it is warned of, and what it refuses."""

import subprocess
from dataclasses import dataclass, fields, replace
from pathlib import Path

import pytest
from megatron.core.transformer import MLATransformerConfig, TransformerConfig

from hpsearch.cli import main
from hpsearch.config.catalog import load_profile
from hpsearch.core.recipe import Recipe, Version
from hpsearch.cost.model import CostModel
from hpsearch.models import FAMILIES
from hpsearch.models.blocks import Attention
from hpsearch.models.llama import Llama
from hpsearch.trainers import mcore
from hpsearch.trainers.base import Run
from hpsearch.trainers.merging import option_values
from hpsearch.trainers.registry import PRODUCTION_TRAINERS, trainer_of
from tests.builders import LLAMA_8B, job, layout, train
from tests.models.configs import ALL_TOYS, as_unknown, model_of, written
from tests.trainers.test_megatron import FIELDS, of_model, overrides_of

LAUNCH = Path("out/final_result/launch")
DEEPSEEK, GPT_OSS, NEMOTRON, QWEN_NEXT = (
    FAMILIES[family].of_size(size).build()
    for family, size in (("deepseek_v3", 671e9), ("gpt_oss", 21e9), ("nemotron_h", 8e9), ("qwen3_next", 80e9))
)
LLAMA_3 = {"rope_type": "llama3", "factor": 32, "low_freq_factor": 1, "high_freq_factor": 4}
LLAMA_3 |= {"original_max_position_embeddings": 8192}
A_DEEPSEEK = (
    "python p.py --hidden-size 7168 --bf16 --disable-bias-linear --multi-latent-attention --q-lora-rank 1536 "
    "--kv-lora-rank 512 --qk-layernorm --rotary-scaling-factor 40 --mscale-all-dim 1 --moe-layer-freq [0]*3+[1]*58 "
    "--moe-shared-expert-intermediate-size 2048 --moe-router-score-function sigmoid --moe-router-num-groups 8 "
    "--moe-router-group-topk 4 --moe-router-topk-scaling-factor 2.5 --moe-router-enable-expert-bias"
)


def trainer(name="megatron", line="", minor=None, **recipe):
    return trainer_of(Recipe(trainer=name, command=tuple(line.split()), version=minor and Version(0, minor), **recipe))


def script(model, *names, **sizes):
    shape = layout(model.total_layers, zero_stage=1, dp=8, **sizes)
    return trainer(*names).script(job(model, card="h100"), shape)


def said(model, *names):
    return " ".join(script(model, *names).warnings)


@pytest.mark.parametrize("name", PRODUCTION_TRAINERS)
def test_every_trainer_writes_or_refuses_every_family(name):
    models = [model_of(config) for config in ALL_TOYS.values()]
    only_mamba = model_of(ALL_TOYS["nemotron_h"] | {"hybrid_override_pattern": "MM"})
    for model in (*models, only_mamba, as_unknown(models[4], ALL_TOYS["llama"])):
        for own in (trainer(name), trainer(name, "python mine.py")):
            shape = layout(model.total_layers, tp=2, pp=2, cp=2, zero_stage=1)
            if not own.job_refusal(job(model)):
                own.refusal(job(model), shape)
                assert not own.script(job(model), shape).refusal


@pytest.mark.parametrize(
    ("toy", "names"),
    [
        ("gemma3", ("norms after attention and the MLP", "layers that differ in RoPE base", "trainer=bridge")),
        ("olmo2", ("norms after attention and the MLP", "a QK norm over all heads")),
        ("llama4", ("attention within chunks", "temperature tuning")),
        ("minimax_m2", ("a QK norm over all heads", "trainer=bridge")),
        ("deepseek_v3", ("biases in latent attention",)),
        ("nemotron_h", ("Mamba-2 with biases",)),
    ],
)
def test_a_refusal_names_what_is_missing(toy, names):
    refusal = script(model_of(ALL_TOYS[toy])).refusal
    assert all(name in refusal for name in (*names, "production.command"))


def test_a_field_of_which_it_knows_nothing_is_named_and_refused():
    @dataclass(frozen=True, kw_only=True)
    class Odd(Llama):
        def attention(self):
            return replace(super().attention(), position_bias=True)

    assert mcore.gaps(Odd(**vars(LLAMA_8B.shape)).build()) == (f"the position_bias of its {Attention.__name__}",)
    assert mcore.is_described(LLAMA_8B) and not mcore.is_described(as_unknown(LLAMA_8B, {}))


@pytest.mark.parametrize("change", [{"attention_bias": True}, {"mlp_bias": True}, {"activation": "gelu"}], ids=str)
def test_a_llama_that_megatron_would_build_otherwise_is_refused(change):
    assert script(LLAMA_8B.reshaped(**change)).refusal


@pytest.mark.parametrize("choice", ["engine=megatron", "production.trainer=megatron"])
def test_the_chosen_trainer_gets_a_ranking_and_a_script_that_will_not_start(choice, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    settings = train(hf_config=written(ALL_TOYS["olmo2"], tmp_path), logs="out", num_nodes=2, global_batch_size=16)
    common = ["search_config=hf/auto", "hardware=h100", "run_inference_hp_search=false"]
    assert main([*common, choice, *settings, *train(limit_search_runs=1)]) == 0
    printed = " ".join("".join(capsys.readouterr()).split())
    header = (LAUNCH / "megatron.sh").read_text().partition("set -e")[0]
    done = subprocess.run([LAUNCH / "megatron.sh"], capture_output=True, text=True)
    assert all("a QK norm over all heads" in text for text in (printed, header, done.stderr)) and done.returncode == 1
    assert (
        "No launch file is ready" in printed and "--tensor-model-parallel-size" in (LAUNCH / "megatron.sh").read_text()
    )
    assert not {"train.sbatch", "nemo.sh", "bridge.sh"} & {path.name for path in LAUNCH.iterdir()}
    assert "No file for NeMo: it has no settings" in (LAUNCH / "README.txt").read_text()


def test_no_trial_runs_another_model():
    whole = job(model_of(ALL_TOYS["olmo2"]))
    assert "a different model" in trainer(path=Path("checkout")).lacks_program(whole, None, is_remote=False)
    assert trainer(line="python mine.py").lacks_program(whole, None, is_remote=False) is None
    assert "Your command must build them" in said(whole.model, "megatron", "python mine.py")


def test_a_vision_tower_is_left_out_of_text_and_refused_with_images():
    model = model_of(ALL_TOYS["qwen3_vl"])
    for name in ("megatron", "bridge", "nemo"):
        assert "leaves out the vision tower" in said(model, name) and not script(model, name).refusal
        assert "a vision tower" in script(model.reshaped(image_tokens=4), name).refusal


def test_rope_scaling_is_set_or_warned_of():
    scaled, dynamic = (
        LLAMA_8B.reshaped(rope_scaling=model_of(ALL_TOYS["llama"] | {"rope_scaling": scaling}).shape.rope_scaling)
        for scaling in (LLAMA_3, {"rope_type": "dynamic", "factor": 2})
    )
    assert "--use-rope-scaling --rope-scaling-factor 32.0" in " ".join(script(scaled).words) and not said(scaled)
    assert "model.rope_scaling_factor=32.0" in script(scaled, "bridge").words and not said(scaled, "bridge")
    assert all("RoPE scaling" in said(scaled, name) for name in ("nemo", "torchtitan"))
    assert all("RoPE scaling (dynamic)" in said(dynamic, name) for name in ("megatron", "bridge", "nemo", "torchtitan"))
    assert "--use-rope-scaling" in said(scaled, "megatron", "python p.py --hidden-size 4096")


def test_what_a_release_lacks_is_said_with_the_releases_that_have_it():
    assert "leaves out this model's RoPE scaling" in said(GPT_OSS, "megatron", "", 18) and not said(
        GPT_OSS, "megatron", "", 19
    )
    assert "yarn" in script(GPT_OSS).words and "0.19, 0.20 or 0.21" in said(GPT_OSS)
    assert "in megatron-core 0.16. Use 0.17, " in script(NEMOTRON, "megatron", "", 16).refusal
    further = QWEN_NEXT.reshaped(mtp_layers=1)
    assert [bool(script(further, "megatron", "", minor).refusal) for minor in (18, 19, 20)] == [False, True, False]


@pytest.mark.parametrize(("minor", "name"), [(17, "mamba"), (18, "hybrid")])
def test_a_hybrid_has_its_own_program_in_a_checkout_and_its_stages_in_its_pattern(minor, name):
    own = trainer(minor=minor, path=Path("checkout"))
    words = own.script(job(NEMOTRON), layout(pp=2, dp=4, stage_layers=(50, 2))).words
    assert f"pretrain_{name}.py --spec megatron.core.models.{name}.{name}_layer_specs" in " ".join(words)
    assert (
        option_values(words)["hybrid-layer-pattern"].endswith("-|M-")
        and "--pipeline-model-parallel-layout" not in words
    )


def test_their_own_flags_stay_and_any_difference_is_said():
    def theirs(line, model=DEEPSEEK):
        return script(model, "megatron", line, pp=2, stage_layers=(31, 30))

    same, without = theirs(f"{A_DEEPSEEK} --mtp-num-layers 1"), theirs(A_DEEPSEEK)
    assert (
        not same.warnings and "Et*31|t*30mL" in same.words and A_DEEPSEEK.partition("--bf16")[2] in " ".join(same.words)
    )
    assert "Et*31|t*30L" in without.words and "set mtp_layers=0" in "".join(without.warnings)
    assert not theirs(A_DEEPSEEK, DEEPSEEK.reshaped(mtp_layers=0)).warnings
    (other,) = theirs(f"{A_DEEPSEEK} --mtp-num-layers 1 --v-head-dim 64 --moe-shared-expert-gate").warnings
    assert "has --v-head-dim 64 --moe-shared-expert-gate where the search's model has --v-head-dim 128." in other
    assert not said(QWEN_NEXT, "megatron", "python p.py --linear-attention-freq 4")
    assert "--linear-attention-freq 2" in said(QWEN_NEXT, "megatron", "python p.py --linear-attention-freq 2")


def test_cp_follows_what_transformer_engine_has_for_sinks_and_latents():
    assert option_values(script(GPT_OSS, cp=8).words)["cp-comm-type"] == "a2a"
    assert "attention sinks" in trainer().refusal(job(GPT_OSS), layout(24, cp=16))
    assert (
        option_values(script(DEEPSEEK, "megatron", "python p.py --cp-comm-type a2a", cp=2).words)["cp-comm-type"]
        == "p2p"
    )


@pytest.mark.parametrize("family", ["deepseek_v3", "kimi_k2", "glm4_moe", "gpt_oss", "qwen3_moe", "qwen3_next"])
def test_bridges_overrides_are_fields_of_the_core_and_valid_there(family):
    model = FAMILIES[family].usual_shapes()[-1].build()
    stages = (model.num_layers - 1, 1)
    run = Run(job(model), layout(pp=2, dp=4, ep=4, zero_stage=1, stage_layers=stages), Recipe(trainer="bridge"))
    values = of_model(overrides_of(run))
    kind = MLATransformerConfig if "kv_lora_rank" in values else TransformerConfig
    known = FIELDS | {field.name for field in fields(kind)}
    assert values.pop("moe_permute_fusion")  # which the core takes only beside Transformer Engine
    of_providers = ("seq_length", "share_embeddings_and_output_weights", "position_embedding_type", "rotary_", "yarn_")
    assert all(key in known or key.startswith(of_providers) for key in values)
    config = kind(**{key: value for key, value in values.items() if key in known}, pipeline_dtype="bf16")
    assert (config.num_moe_experts, config.mtp_num_layers or 0) == (model.num_experts, len(model.prediction))
    assert "NAME" not in script(model, "bridge").usage


def test_bridge_turns_off_what_its_recipe_has_and_the_search_has_not():
    words = script(DEEPSEEK.reshaped(mtp_layers=0), "bridge", pp=2).words
    assert "model.mtp_num_layers=null" in words and "mL" not in " ".join(words)
    theirs = script(DEEPSEEK, "bridge", "python run.py model.mtp_num_layers=2 model.mscale=1", pp=2)
    assert "mmL" in " ".join(theirs.words) and len(theirs.warnings) == 1 and "mtp_num_layers is 2" in theirs.warnings[0]


def test_the_other_trainers_say_what_they_lack():
    assert "latent attention; dense layers" in trainer("nemo").job_refusal(job(DEEPSEEK))
    assert "has deepseek_v3 flavors" in trainer("torchtitan").job_refusal(job(DEEPSEEK))
    assert all("without its multi-token prediction" in said(DEEPSEEK, name) for name in ("deepspeed", "accelerate"))
    own = trainer("torchtitan", config="[model]\nname = 'deepseek_v3'\nflavor = '671B'")
    assert "flex attention" in own.refusal(job(DEEPSEEK), layout(61, cp=2, dp=4, zero_stage=3))
    unknown = job(as_unknown(LLAMA_8B, {}))
    assert "no automatic TP" in trainer("deepspeed").refusal(unknown, layout(32, tp=2, dp=4, sequence_parallel=False))
    assert trainer("torchtitan").job_refusal(unknown)


def test_a_model_that_has_been_costed_has_the_same_gaps():
    """Its blocks then hold what they have cached, which is no setting."""
    model = FAMILIES["deepseek_v3"].of_size(671e9).with_layers(7).build()
    CostModel(job(model), load_profile("megatron")).estimate(layout(7, dp=8))
    assert not mcore.gaps(model)


def test_an_epsilon_of_the_latents_own_is_warned_of_since_the_core_ignores_its_flag():
    kimi = FAMILIES["kimi_k2"].usual_shapes()[-1]
    model = replace(kimi, norm_eps=0.1).build()
    assert "attention_latent_norm_epsilon=1e-06" in said(model, "megatron", "", 21)
